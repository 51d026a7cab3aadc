import { randomUUID } from "node:crypto";
import { statSync } from "node:fs";
import { type FileHandle, mkdir, open, rename, rm } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { deserialize, serialize } from "node:v8";
import { getCacheDirectory } from "./cache.js";
import { type CacheNamespace, cacheQuota, getCacheLimitBytes } from "./disk-quota.js";

const ignoreError = (): undefined => undefined;

/** Returns a line of text, for use in a cache key, that changes whenever `file` does. */
export function getFileSignature(file: string): string {
  const { size, mtimeMs, ctimeMs } = statSync(file);
  return `${resolve(file)} ${size} ${mtimeMs} ${ctimeMs}\n`;
}

/** Parses a cache entry with `read` and marks it as recently used. Returns undefined if it is missing or `read` throws. */
export async function readCacheEntry<T>(
  namespace: CacheNamespace,
  key: string,
  read: (file: FileHandle) => Promise<T>,
): Promise<T | undefined> {
  await using file = await open(join(getCacheDirectory(), namespace, key)).catch(ignoreError);
  if (!file) return undefined;
  const now = new Date();
  const [result] = await Promise.all([read(file).catch(ignoreError), file.utimes(now, now).catch(ignoreError)]);
  return result;
}

/** Creates a file that only its owner can read, because cache entries contain images of people. */
async function createPrivateFile(path: string): Promise<FileHandle> {
  await mkdir(getCacheDirectory(), { recursive: true });
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  return open(path, "w", 0o600);
}

/**
 * Writes one cache entry atomically. If the cache is full or a write fails, the entry is discarded without an error,
 * since a cache miss only costs time. Disposal discards an entry that was not committed.
 */
export class CacheEntryWriter implements AsyncDisposable {
  readonly #limitBytes = getCacheLimitBytes();
  readonly #path: string;
  readonly #temporaryPath: string;
  #file?: FileHandle;
  #reservedBytes = 0;
  #isClosed = false;

  constructor(namespace: CacheNamespace, key: string) {
    this.#path = join(getCacheDirectory(), namespace, key);
    // The suffix is unique because another process may be writing the same entry.
    this.#temporaryPath = `${this.#path}.${randomUUID()}`;
  }

  async append(bytes: Uint8Array): Promise<void> {
    if (this.#isClosed) return;
    try {
      if (!cacheQuota.reserve(bytes.length, this.#limitBytes)) return await this.discard();
      this.#reservedBytes += bytes.length;
      await this.#write(bytes).finally(() => cacheQuota.finishWrite(bytes.length));
    } catch {
      await this.discard();
    }
  }

  /** Moves the entry into the cache, and returns whether that succeeded. */
  async commit(): Promise<boolean> {
    if (this.#isClosed) return false;
    try {
      await this.#file?.close();
      await rename(this.#temporaryPath, this.#path);
      this.#isClosed = true;
      return true;
    } catch {
      await this.discard();
      return false;
    }
  }

  /** Deletes the entry, unless it has been committed. */
  async discard(): Promise<void> {
    if (this.#isClosed) return;
    this.#isClosed = true;
    await this.#file?.close().catch(ignoreError);
    await rm(this.#temporaryPath, { force: true }).catch(ignoreError);
    cacheQuota.release(this.#reservedBytes);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.discard();
  }

  async #write(bytes: Uint8Array): Promise<void> {
    this.#file ??= await createPrivateFile(this.#temporaryPath);
    await this.#file.writeFile(bytes);
  }
}

/** Returns the value cached under `key`, or computes and caches it. The value must be structured-cloneable. */
export async function getOrComputeCached<T>(
  namespace: CacheNamespace,
  key: string,
  compute: () => Promise<T>,
): Promise<T> {
  const cachedValue = await readCacheEntry(namespace, key, async (file) => deserialize(await file.readFile()) as T);
  if (cachedValue) return cachedValue;
  const value = await compute();
  await using writer = new CacheEntryWriter(namespace, key);
  await writer.append(serialize(value));
  await writer.commit();
  return value;
}

// In an entry of several items, each item follows its byte length as uint32, and a length of 0 ends the entry.
const LENGTH_PREFIX_BYTES = 4;
const encodeLengthPrefix = (byteLength: number): Uint8Array => new Uint8Array(Uint32Array.of(byteLength).buffer);

/** A corrupt length prefix may exceed what one `read` call accepts. */
const MAX_READ_BYTES = 2 ** 30;

async function readExactBytes(file: FileHandle, byteLength: number): Promise<Buffer> {
  const { buffer, bytesRead } = await file.read(Buffer.alloc(Math.min(byteLength, MAX_READ_BYTES)));
  if (bytesRead < byteLength) throw new Error(`Corrupt cache entry: expected ${byteLength} bytes, read ${bytesRead}.`);
  return buffer;
}

/**
 * The streaming form of `getOrComputeCached`, for items that do not all fit in memory. Each item is cached in full,
 * and only the result of `compactItem` is kept and returned.
 */
export async function getOrComputeCachedItems<Item, CompactItem>(
  namespace: CacheNamespace,
  key: string,
  computeItems: () => AsyncIterable<Item>,
  compactItem: (item: Item) => CompactItem,
): Promise<CompactItem[]> {
  const cachedItems = await readCacheEntry(namespace, key, async (file) => {
    const items: CompactItem[] = [];
    while (true) {
      const [byteLength] = new Uint32Array((await readExactBytes(file, LENGTH_PREFIX_BYTES)).buffer);
      if (byteLength === 0) return items;
      items.push(compactItem(deserialize(await readExactBytes(file, byteLength))));
    }
  });
  if (cachedItems) return cachedItems;

  const items: CompactItem[] = [];
  await using writer = new CacheEntryWriter(namespace, key);
  for await (const item of computeItems()) {
    const bytes = serialize(item);
    await writer.append(Buffer.concat([encodeLengthPrefix(bytes.length), bytes]));
    items.push(compactItem(item));
  }
  await writer.append(encodeLengthPrefix(0));
  await writer.commit();
  return items;
}
