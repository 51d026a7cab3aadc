import { once } from "es-toolkit";
import type { GaitCard, Predictor } from "../../../core/card.js";
import { getByteView, type NdArray, stackArrays, unstackArray } from "../../../core/ndarray.js";
import { computeKeyPrefix, readCachedOutputs, writeCachedOutputs } from "../../../distill/output-cache.js";
import { fingerprint } from "../../../formats/fingerprint.js";

/**
 * Wraps a teacher's predictor so that each sequence's embedding is stored in the teacher output cache. A teacher's pass
 * over the test split can cost more than training a student, and every comparison and report repeats it.
 */
export function createCachedPredictor(predictor: Predictor<GaitCard>, modelDigest: string): Predictor<GaitCard> {
  const getKeyPrefix = once(() => computeKeyPrefix(predictor.card, predictor, modelDigest));
  async function run(clips: NdArray): Promise<NdArray<Float32Array>> {
    const keyPrefix = await getKeyPrefix();
    const keys = unstackArray(clips).map((clip) => keyPrefix + fingerprint([clip.shape.join(), getByteView(clip)]));
    const entries = await Promise.all(keys.map(readCachedOutputs));
    const cachedEmbeddings = entries.flatMap((entry) => entry?.embeddings ?? []);
    if (cachedEmbeddings.length === keys.length) return stackArrays(cachedEmbeddings) as NdArray<Float32Array>;
    const batchEmbeddings = await predictor.run(clips);
    for (const [index, embeddings] of unstackArray(batchEmbeddings).entries()) {
      await writeCachedOutputs(keys[index], { embeddings });
    }
    return batchEmbeddings;
  }
  return { card: predictor.card, run, dispose() {} };
}
