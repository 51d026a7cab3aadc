// This module has what the parsers of untrusted binary files share: errors, bounds-checked reads and memory limits.
import * as z from "zod";
import { UserError } from "../core/errors.js";
import { readBytes } from "./files.js";

const MIB = 2 ** 20;
/** Values are limited separately from bytes, because Node's heap is small and one byte can create an object. */
const MAX_VALUE_COUNT = 5_000_000;
/** The approximate minimum heap size of a JavaScript object. */
const OBJECT_OVERHEAD_BYTES = 256;

export const SIZE_LIMIT_HINT = "Save only the data that is needed";
export const WRONG_FILE_HINT = "Check that it is the right file";

/** The contents that a failed download typically leaves under the expected file name. */
const FAILED_DOWNLOAD_PATTERNS: [prefix: RegExp, message: string][] = [
  [/^$/, "it is empty. Download or save it again"],
  [/^version https:\/\/git-lfs/, "it is a Git LFS pointer. Fetch its contents with `git lfs pull`"],
  [/^\s*<(!doctype|html|head|\?xml)/i, "it is a web page, probably from a failed download. Download it again"],
];

/** An error in a file's contents. `readBinary` adds the path to its message. */
export class FormatError extends Error {}

export function createCorruptFileError(reason: string): FormatError {
  return new FormatError(`${reason}. The file is corrupt: download or save it again`);
}

/** Parses `value` with `schema`. `description` names the value in the error, as in "a tensor". */
export function parseWithSchema<T>(schema: z.ZodType<T>, value: unknown, description: string): T {
  // `validate` stops at the first issue, whereas `parse` could collect millions of them.
  if (!z.validate(schema, value)) throw createCorruptFileError(`${description} is malformed`);
  return schema.parse(value);
}

/** Returns a `Buffer` that shares the memory of `bytes`. */
export function toBuffer(bytes: Uint8Array): Buffer {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
}

export function hasSignature(bytes: Buffer, signature: string, offset = 0): boolean {
  return bytes.toString("latin1", offset, offset + signature.length) === signature;
}

function rethrowFileTooLarge(error: NodeJS.ErrnoException): never {
  if (error.code !== "ERR_FS_FILE_TOO_LARGE") throw error;
  throw new FormatError(`it exceeds the limit of 2 GiB. ${SIZE_LIMIT_HINT}`);
}

/** Reads and parses a file, and converts a `FormatError` to a `UserError`. `formatName` is a phrase like "a pickle". */
export async function readBinary<T>(
  path: string,
  formatName: string,
  parse: (bytes: Buffer) => T | Promise<T>,
): Promise<T> {
  try {
    const bytes = toBuffer(await readBytes(path).catch(rethrowFileTooLarge));
    const prefix = new TextDecoder().decode(bytes.subarray(0, 256));
    for (const [pattern, message] of FAILED_DOWNLOAD_PATTERNS) if (pattern.test(prefix)) throw new FormatError(message);
    return await parse(bytes);
  } catch (error) {
    if (!(error instanceof FormatError)) throw error;
    throw new UserError(`${path}: cannot be read as ${formatName}: ${error.message}.`);
  }
}

/** Reads little-endian values sequentially, with bounds checks. */
export class ByteReader {
  #position = 0;

  constructor(private readonly bytes: Buffer) {}

  get remainingBytes(): number {
    return this.bytes.length - this.#position;
  }

  /** Returns a view of the next `byteCount` bytes. */
  readBytes(byteCount: number): Buffer {
    return this.bytes.subarray(this.#advancePosition(byteCount), this.#position);
  }

  readUint(byteCount: 1 | 2 | 4): number {
    return this.bytes.readUIntLE(this.#advancePosition(byteCount), byteCount);
  }

  /** Values above 2⁵³ are rounded, but no length within a file is that large. */
  readUint64(): number {
    return Number(this.readBytes(8).readBigUInt64LE());
  }

  /** Consumes the bytes through the next line feed, and returns them without it. */
  readLine(): Buffer {
    const end = this.bytes.indexOf("\n", this.#position);
    return this.readBytes((end < 0 ? this.bytes.length : end) + 1 - this.#position).subarray(0, -1);
  }

  /** Returns the position before the advance. */
  #advancePosition(byteCount: number): number {
    if (byteCount > this.remainingBytes) throw createCorruptFileError("it is truncated");
    this.#position += byteCount;
    return this.#position - byteCount;
  }
}

/** Limits the memory that parsing one file may allocate: 64 MiB plus 100 times the file's size, and at most 4 GiB. */
export class MemoryBudget {
  readonly #limitBytes: number;
  #usedBytes = 0;
  #valueCount = 0;

  constructor(fileBytes: Uint8Array) {
    this.#limitBytes = Math.min(64 * MIB + 100 * fileBytes.length, 4096 * MIB - 1);
  }

  get remainingBytes(): number {
    return this.#limitBytes - this.#usedBytes;
  }

  /** Call it before allocating `byteCount` bytes. */
  reserveBytes(byteCount: number): void {
    if (!(byteCount <= this.remainingBytes)) throw this.createLimitError();
    this.#usedBytes += byteCount;
  }

  /** Call it before creating `valueCount` objects or items. */
  reserveValues(valueCount: number): void {
    this.#valueCount += valueCount;
    if (this.#valueCount <= MAX_VALUE_COUNT) return;
    throw new FormatError(`it exceeds the limit of ${MAX_VALUE_COUNT / 1e6} million values. ${SIZE_LIMIT_HINT}`);
  }

  /** Reserves both values and bytes, for objects that the file does not encode individually. */
  reserveObjects(objectCount: number): void {
    this.reserveBytes(objectCount * OBJECT_OVERHEAD_BYTES);
    this.reserveValues(objectCount);
  }

  createLimitError(): FormatError {
    const limitMib = Math.round(this.#limitBytes / MIB);
    return new FormatError(`it expands to over ${limitMib} MiB, the limit for its file size. ${SIZE_LIMIT_HINT}`);
  }
}
