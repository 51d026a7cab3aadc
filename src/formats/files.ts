import { appendFileSync, writeFileSync } from "node:fs";
import { access, type FileHandle, mkdir, open, readFile, rename, rm } from "node:fs/promises";
import { dirname, resolve, sep } from "node:path";
import { rethrowAsUserError } from "../core/errors.js";

/** Chunks below this size are written synchronously, which is faster than a round trip to the thread pool. */
const SYNC_WRITE_LIMIT_BYTES = 2 ** 16;

/** Returns a `catch` handler that sets `path` on a system error. Node omits it from some, or gives a temporary path. */
export function rethrowWithPath(path: string): (error: unknown) => never {
  return (error) => rethrowAsUserError(Object.assign(error as Error, { path }));
}

export async function readBytes(path: string): Promise<Uint8Array<ArrayBuffer>> {
  return readFile(path).catch(rethrowWithPath(path));
}

export async function assertPathsExist(paths: readonly string[]): Promise<void> {
  for (const path of paths) await access(path).catch(rethrowWithPath(path));
}

export function appendToFile(path: string, content: Uint8Array | string): void {
  try {
    appendFileSync(path, content);
  } catch (error) {
    rethrowWithPath(path)(error);
  }
}

/** Converts the backslashes of a Windows path to forward slashes. */
export function normalizeSeparators(path: string): string {
  return path.replaceAll("\\", "/");
}

/** Returns the temporary path that an atomic write to `path` uses. */
export function getPartialPath(path: string): string {
  return `${path}.partial`;
}

/** Removes the temporary file that an interrupted atomic write to `path` may have left. */
export function removePartialFile(path: string): Promise<void> {
  return rm(getPartialPath(path), { force: true });
}

/**
 * Calls `write` with the open file at `getPartialPath(path)`, then renames that file to `path`. A crash or a full disk
 * therefore leaves the previous file intact. `mode` sets the file's permissions.
 */
export async function withAtomicFile(
  path: string,
  write: (file: FileHandle) => Promise<void>,
  mode?: number,
): Promise<void> {
  const partialPath = getPartialPath(path);
  async function writePartialFile(): Promise<void> {
    await using file = await open(partialPath, "w", mode);
    // `open` does not change the permissions of a file that an interrupted write left.
    if (mode !== undefined) await file.chmod(mode);
    await write(file);
    await file.sync();
  }
  try {
    await mkdir(dirname(path), { recursive: true });
    await writePartialFile();
    await rename(partialPath, path);
  } catch (error) {
    await removePartialFile(path).catch(() => {});
    // If closing the file fails too, the write's error is the one to report.
    rethrowWithPath(path)(error instanceof SuppressedError ? error.suppressed : error);
  }
}

/** Atomically writes the concatenation of `chunks`. A checkpoint has thousands of small ones. */
export function writeAtomically(path: string, chunks: readonly (Uint8Array | string)[], mode?: number): Promise<void> {
  async function writeChunks(file: FileHandle): Promise<void> {
    for (const chunk of chunks) {
      if (chunk.length < SYNC_WRITE_LIMIT_BYTES) writeFileSync(file.fd, chunk);
      else await file.writeFile(chunk);
    }
  }
  return withAtomicFile(path, writeChunks, mode);
}

/** Normalizes a path that may have been written on Windows (backslashes) or macOS (decomposed Unicode accents). */
export const normalizePath = (path: string): string => normalizeSeparators(path).normalize();

/** Returns whether `name`, from another program's file, resolves to `absolutePath` or is its trailing components. */
export function matchesPathSuffix(absolutePath: string, name: string): boolean {
  const normalizedPath = absolutePath.normalize();
  const normalizedName = normalizePath(name);
  return normalizedPath.endsWith(sep + normalizedName) || normalizedPath === resolve(normalizedName).normalize();
}

/** Distinguishes a file path from the name of a built-in, for settings that accept either. */
export function isPathLike(name: string): boolean {
  return /[/\\]|\.[a-z]+$/i.test(name);
}
