import { existsSync } from "node:fs";
import { mkdir, rm, writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { dirname, join, resolve } from "node:path";
import lockfile from "proper-lockfile";

/** Retries the lock every 500 ms for one hour. */
const LOCK_RETRY_OPTIONS = { retries: 7200, minTimeout: 500, maxTimeout: 500 };
const STALE_LOCK_MS = 20_000;

export function getCacheDirectory(): string {
  const { LISSOM_CACHE, XDG_CACHE_HOME } = process.env;
  return resolve(LISSOM_CACHE || join(XDG_CACHE_HOME || join(homedir(), ".cache"), "lissom"));
}

/**
 * Returns the path of the cache's subdirectory `name`, calling `create` if it is not complete yet. Concurrent
 * processes wait on a lock, and the partial output of an interrupted `create` is deleted.
 */
export async function ensureCachedDirectory(
  name: string,
  create: (directory: string) => Promise<void>,
): Promise<string> {
  const directory = join(getCacheDirectory(), name);
  const markerPath = join(directory, ".finished");
  if (existsSync(markerPath)) return directory;
  await mkdir(dirname(directory), { recursive: true });
  const unlock = await lockfile.lock(directory, { realpath: false, stale: STALE_LOCK_MS, retries: LOCK_RETRY_OPTIONS });
  try {
    if (!existsSync(markerPath)) {
      await rm(directory, { recursive: true, force: true });
      await create(directory);
      await writeFile(markerPath, "");
    }
    return directory;
  } finally {
    await unlock();
  }
}
