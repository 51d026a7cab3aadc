import type { FileHandle } from "node:fs/promises";
import { toUserError } from "../core/errors.js";
import type { Pixels } from "../core/image.js";
import { fingerprint } from "../formats/fingerprint.js";
import { CacheEntryWriter, getFileSignature, readCacheEntry } from "../platform/disk-cache.js";

/** Increment this version whenever decoding or the layout of a cache entry changes. */
const FORMAT_VERSION = 1;

/** A cache entry holds the pixels of its frames, followed by these four values as uint32. */
interface Trailer {
  readonly width: number;
  readonly height: number;
  readonly channels: number;
  readonly frameCount: number;
}
const TRAILER_BYTES = 16;

async function readTrailer(file: FileHandle): Promise<Trailer> {
  const pixelBytes = (await file.stat()).size - TRAILER_BYTES;
  const fields = new Uint32Array(4);
  if (pixelBytes > 0) await file.read(fields, 0, TRAILER_BYTES, pixelBytes);
  const [width, height, channels, frameCount] = fields;
  if (frameCount === 0 || width * height * channels * frameCount !== pixelBytes) {
    throw new Error(
      `Corrupt frame cache entry: its trailer (${fields.join(", ")}) does not match ${pixelBytes} bytes.`,
    );
  }
  return { width, height, channels, frameCount };
}

/** Returns the cache key of the frames decoded from the current `files` with `settings`, which must be JSON data. */
export async function computeFrameCacheKey(files: readonly string[], settings: unknown): Promise<string> {
  try {
    return fingerprint([JSON.stringify([FORMAT_VERSION, settings]), ...files.map(getFileSignature)]);
  } catch (error) {
    throw toUserError(error);
  }
}

/** Returns the number of frames cached under `key`, or undefined on a cache miss. */
export async function readCachedFrameCount(key: string): Promise<number | undefined> {
  return (await readCacheEntry("frames", key, readTrailer))?.frameCount;
}

/** Reads the frames at `frameIndices`, each into a separate buffer. Returns undefined unless all are cached. */
export function readCachedFrames(key: string, frameIndices: readonly number[]): Promise<Pixels[] | undefined> {
  return readCacheEntry("frames", key, async (file) => {
    const { frameCount, ...shape } = await readTrailer(file);
    if (!frameIndices.every((index) => index >= 0 && index < frameCount)) return undefined;
    const frameBytes = shape.width * shape.height * shape.channels;
    const readFrame = async (index: number): Promise<Pixels> => {
      const { buffer } = await file.read(new Uint8Array(frameBytes), 0, frameBytes, index * frameBytes);
      return { ...shape, data: buffer };
    };
    return Promise.all(frameIndices.map(readFrame));
  });
}

/** Consumes `frames` and returns their count. They are cached only if all have one shape and the cache has capacity. */
export async function writeCachedFrames(key: string, frames: AsyncIterable<Pixels>): Promise<number> {
  await using writer = new CacheEntryWriter("frames", key);
  let shape: number[] | undefined;
  let frameCount = 0;
  for await (const { width, height, channels, data } of frames) {
    shape ??= [width, height, channels];
    if (shape[0] !== width || shape[1] !== height || shape[2] !== channels) await writer.discard();
    await writer.append(data);
    frameCount++;
  }
  if (shape) await writer.append(new Uint8Array(Uint32Array.of(...shape, frameCount).buffer));
  await writer.commit();
  return frameCount;
}
