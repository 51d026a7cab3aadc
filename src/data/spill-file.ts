import { randomUUID } from "node:crypto";
import { closeSync, fstatSync, openSync, readSync, unlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

/** Reads back a copy of one blob that was appended to a `SpillFile`. */
export type SpillReader = () => Uint8Array;

/**
 * Temporary disk storage for data that grows with the dataset and is slow to recompute. The file is unlinked as soon
 * as it is created, so a crash cannot leave it behind.
 */
export class SpillFile implements Disposable {
  #descriptor?: number;
  #isClosed = false;

  append(bytes: Uint8Array): SpillReader {
    this.#assertOpen();
    const descriptor = this.#write(bytes);
    // The reader captures only the length, so that `bytes` can be garbage collected.
    const { length } = bytes;
    const offset = fstatSync(descriptor).size - length;
    return () => {
      this.#assertOpen();
      const copy = new Uint8Array(length);
      readSync(descriptor, copy, 0, length, offset);
      return copy;
    };
  }

  close(): void {
    if (this.#descriptor !== undefined && !this.#isClosed) closeSync(this.#descriptor);
    this.#isClosed = true;
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** After `close`, the operating system may have reused the descriptor for another file. */
  #assertOpen(): void {
    if (this.#isClosed) throw new Error("The spill file has been closed.");
  }

  /** Appends `bytes`, creating the file on first use, and returns its descriptor. */
  #write(bytes: Uint8Array): number {
    try {
      if (this.#descriptor === undefined) {
        const path = join(tmpdir(), `lissom-${randomUUID()}`);
        this.#descriptor = openSync(path, "ax+", 0o600);
        unlinkSync(path);
      }
      writeFileSync(this.#descriptor, bytes);
      return this.#descriptor;
    } catch (error) {
      // A UserError here would mark the input file as unreadable, and --skip-unreadable would then skip it.
      throw Object.assign(error as Error, { path: `${tmpdir()} (TMPDIR)` });
    }
  }
}
