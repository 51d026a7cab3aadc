// The entries of the teacher output cache. Reading and writing them needs no libtorch.

import { join } from "node:path";
import type { ModelCard, Predictor } from "../core/card.js";
import { createFileMetadata, parseFileHeader } from "../core/file-metadata.js";
import { getByteView } from "../core/ndarray.js";
import { fingerprint, fingerprintWeights } from "../formats/fingerprint.js";
import { encodeSafetensors, parseSafetensors } from "../formats/safetensors.js";
import type { NamedArrays } from "../graph/weights.js";
import { createNoiseInput } from "../models/model-size.js";
import { getCacheDirectory } from "../platform/cache.js";
import { CacheEntryWriter, readCacheEntry } from "../platform/disk-cache.js";

const CACHE_NAMESPACE = "bank";
const FILE_KIND = "bank entry";

/**
 * Returns the prefix of a model's cache keys. It covers the output for a noise input, because `modelDigest` is the same
 * for every precision, import option and processor.
 */
export async function computeKeyPrefix(card: ModelCard, predictor: Predictor, modelDigest: string): Promise<string> {
  return fingerprint([modelDigest, getByteView(await predictor.run(createNoiseInput(card, 1)))]);
}

/** Reads a teacher's outputs for one view. Entries are not fsynced, so one that fails its digest is a cache miss. */
export async function readCachedOutputs(key: string): Promise<NamedArrays | undefined> {
  const entry = await readCacheEntry(CACHE_NAMESPACE, key, async (file) => parseSafetensors(await file.readFile()));
  if (!entry) return undefined;
  const path = join(getCacheDirectory(), CACHE_NAMESPACE, key);
  const header = parseFileHeader(entry.metadata, FILE_KIND, path) as { digest?: string } | undefined;
  return header?.digest === fingerprintWeights(entry.tensors) ? entry.tensors : undefined;
}

/** Returns false if the cache had no capacity for `tensors`. */
export async function writeCachedOutputs(key: string, tensors: NamedArrays): Promise<boolean> {
  const metadata = createFileMetadata(FILE_KIND, { digest: fingerprintWeights(tensors) });
  const writer = new CacheEntryWriter(CACHE_NAMESPACE, key);
  await writer.append(Buffer.concat(encodeSafetensors({ tensors, metadata })));
  return writer.commit();
}
