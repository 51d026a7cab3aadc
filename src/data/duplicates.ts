import { createHash } from "node:crypto";
import { closeSync, createReadStream, openSync, readSync, realpathSync, statSync } from "node:fs";
import { fingerprint } from "../formats/fingerprint.js";

const SAMPLE_BLOCK_BYTES = 2 ** 14;
const sampleBlockBuffer = new Uint8Array(SAMPLE_BLOCK_BYTES);

interface PathInfo {
  readonly path: string;
  /** The size of a file in bytes; undefined for a directory. */
  readonly size?: number;
}

/** The two sets of paths that are compared. */
interface PathSets {
  readonly originals: readonly PathInfo[];
  readonly candidates: readonly PathInfo[];
}

function readPathInfo(path: string): PathInfo {
  const stats = statSync(path);
  return { path, size: stats.isFile() ? stats.size : undefined };
}

/** Hashes a block from the middle of a file, since uncompressed files can have equal sizes and headers. */
function computeMiddleBlockDigest({ path, size = 0 }: PathInfo): string {
  const descriptor = openSync(path, "r");
  try {
    const offset = Math.max(0, Math.floor((size - SAMPLE_BLOCK_BYTES) / 2));
    const bytesRead = readSync(descriptor, sampleBlockBuffer, 0, SAMPLE_BLOCK_BYTES, offset);
    return fingerprint([sampleBlockBuffer.subarray(0, bytesRead)]);
  } finally {
    closeSync(descriptor);
  }
}

async function computeFileDigest({ path }: PathInfo): Promise<string> {
  const hash = createHash("sha256");
  for await (const chunk of createReadStream(path)) hash.update(chunk);
  return hash.digest("hex");
}

/** Keeps the paths of each set whose key also occurs in the other set. Keys are computed one at a time. */
async function filterBySharedKey(
  { originals, candidates }: PathSets,
  computeKey: (info: PathInfo) => unknown,
): Promise<PathSets> {
  const originalKeys = await Array.fromAsync(originals, computeKey);
  const candidateKeys = await Array.fromAsync(candidates, computeKey);
  const sharedKeys = new Set(originalKeys).intersection(new Set(candidateKeys));
  return {
    originals: originals.filter((_, index) => sharedKeys.has(originalKeys[index])),
    candidates: candidates.filter((_, index) => sharedKeys.has(candidateKeys[index])),
  };
}

/**
 * Returns those of `candidatePaths` that resolve to a directory in `originalPaths`, or have the content of a file in
 * it. A file is read in full only if its size and its middle block match another file's.
 */
export async function findDuplicateFiles(
  originalPaths: readonly string[],
  candidatePaths: readonly string[],
): Promise<Set<string>> {
  if (originalPaths.length === 0 || candidatePaths.length === 0) return new Set();
  const originals = [...new Set(originalPaths)].map(readPathInfo);
  const candidates = [...new Set(candidatePaths)].map(readPathInfo);
  const filterPaths = (predicate: (info: PathInfo) => boolean): PathSets => ({
    originals: originals.filter(predicate),
    candidates: candidates.filter(predicate),
  });

  const allDirectories = filterPaths(({ size }) => size === undefined);
  const directories = await filterBySharedKey(allDirectories, ({ path }) => realpathSync.native(path));
  let files = filterPaths(({ size }) => size !== undefined);
  for (const computeKey of [({ size }: PathInfo) => size, computeMiddleBlockDigest, computeFileDigest]) {
    files = await filterBySharedKey(files, computeKey);
  }
  return new Set([...directories.candidates, ...files.candidates].map(({ path }) => path));
}
