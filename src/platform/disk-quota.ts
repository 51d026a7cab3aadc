import { readdirSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { UserError } from "../core/errors.js";
import { getCacheDirectory } from "./cache.js";

/** The cache subdirectories that hold derived data. They share the `LISSOM_CACHE_GB` limit. */
const CACHE_NAMESPACES = ["frames", "gait", "people", "keypoints", "bank"] as const;
export type CacheNamespace = (typeof CACHE_NAMESPACES)[number];

const DEFAULT_CACHE_GB = "20";
/** Reading an entry updates its mtime, so every thread can tell which entries this process has used without messages. */
const PROCESS_START_MS = Date.now() - 1000 * process.uptime();
/** A thread reserves this fraction of the limit per eviction scan, which is too slow to run for every entry. */
const RESERVATION_FRACTION = 0.01;
const FULL_CACHE_RESCAN_INTERVAL_MS = 60_000;
/** Matches a digest, with a UUID suffix while it is written. Other files may be the user's, and are never evicted. */
const ENTRY_NAME_PATTERN = /^[\da-f]+(\.[\da-f-]{36})?$/;

interface CacheEntryInfo {
  readonly path: string;
  readonly sizeBytes: number;
  readonly lastUsedMs: number;
}

export function getCacheLimitBytes(): number {
  const limitGb = process.env.LISSOM_CACHE_GB?.trim() || DEFAULT_CACHE_GB;
  if (Number(limitGb) >= 0) return Number(limitGb) * 1e9;
  throw new UserError(`LISSOM_CACHE_GB is "${limitGb}". Set it to a non-negative number of gigabytes, such as 20.`);
}

function listCacheEntries(namespace: CacheNamespace): CacheEntryInfo[] {
  const directory = join(getCacheDirectory(), namespace);
  if (!statSync(directory, { throwIfNoEntry: false })) return [];
  return readdirSync(directory).flatMap((name) => {
    const path = join(directory, name);
    const stats = ENTRY_NAME_PATTERN.test(name) ? statSync(path, { throwIfNoEntry: false }) : undefined;
    return stats?.isFile() ? [{ path, sizeBytes: stats.size, lastUsedMs: stats.mtimeMs }] : [];
  });
}

/** Evicts least recently used entries until `requestedBytes` of `limitBytes` are free, and returns the free bytes. */
function evictEntries(requestedBytes: number, limitBytes: number): number {
  const entries = CACHE_NAMESPACES.flatMap(listCacheEntries).sort((a, b) => a.lastUsedMs - b.lastUsedMs);
  let freeBytes = entries.reduce((remainingBytes, { sizeBytes }) => remainingBytes - sizeBytes, limitBytes);
  for (const { path, sizeBytes, lastUsedMs } of entries) {
    // Entries that this process has used are kept. Otherwise, a dataset larger than the cache would evict every entry
    // before the next epoch could reuse it.
    if (freeBytes >= requestedBytes || lastUsedMs >= PROCESS_START_MS) break;
    rmSync(path, { force: true });
    freeBytes += sizeBytes;
  }
  return freeBytes;
}

/** Tracks how many bytes one thread may still write to the cache. */
class CacheQuota {
  /** Free bytes that the last eviction scan granted to this thread, and that are not reserved yet. */
  #availableBytes = 0;
  /** Reserved bytes that are not on disk yet, and that a scan would therefore miss. */
  #unwrittenBytes = 0;
  #nextScanMs = 0;

  /** Reserves `byteCount` bytes, evicting entries if necessary. Returns false if they do not fit in `limitBytes`. */
  reserve(byteCount: number, limitBytes: number): boolean {
    if (byteCount > this.#availableBytes && Date.now() >= this.#nextScanMs) {
      const requestedBytes = Math.max(byteCount, RESERVATION_FRACTION * limitBytes);
      this.#availableBytes = Math.min(requestedBytes, evictEntries(requestedBytes, limitBytes - this.#unwrittenBytes));
      if (this.#availableBytes < requestedBytes) this.#nextScanMs = Date.now() + FULL_CACHE_RESCAN_INTERVAL_MS;
    }
    if (byteCount > this.#availableBytes) return false;
    this.#availableBytes -= byteCount;
    this.#unwrittenBytes += byteCount;
    return true;
  }

  /** Must follow each successful `reserve`, once its write has finished or failed. */
  finishWrite(byteCount: number): void {
    this.#unwrittenBytes -= byteCount;
  }

  /** Releases the bytes that were reserved for a discarded entry. */
  release(byteCount: number): void {
    this.#availableBytes += byteCount;
  }
}

export const cacheQuota = new CacheQuota();
