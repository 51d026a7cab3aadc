import { range } from "../core/math.js";
import { Random } from "../core/random.js";

/** The values that seed a `Random`, such as the one that draws a sample's augmentation. */
export type SeedKey = (string | number)[];

/** Returns the samples at `sampleIndices` of the global batch of `step`. */
export type BatchSampler<Sample> = (step: number, sampleIndices: readonly number[]) => Sample[];

/** Returns a function from a position to its item, in an infinite sequence of `items` that is reshuffled every epoch. */
export function createShuffledSampler<T>(items: readonly T[], seed: number): (position: number) => T {
  let cachedEpoch = -1;
  let permutation: number[] = [];
  return (position) => {
    const epoch = Math.floor(position / items.length);
    if (epoch !== cachedEpoch) {
      cachedEpoch = epoch;
      permutation = new Random(seed, "order", epoch).toShuffled(range(items.length));
    }
    return items[permutation[position % items.length]];
  };
}

/** Creates a sampler whose batches are contiguous ranges of `batchSize` samples in the shuffled stream. */
export function createShuffledBatchSampler<Sample>(
  samples: readonly Sample[],
  batchSize: number,
  seed: number,
): BatchSampler<Sample> {
  const getSample = createShuffledSampler(samples, seed);
  return (step, sampleIndices) => sampleIndices.map((sampleIndex) => getSample(step * batchSize + sampleIndex));
}

/**
 * Returns the seed key of a sample's augmentation. With a teacher output cache (`--bank`), `seedKey` only selects one
 * of `viewCount` fixed views of the sample. A view does not depend on the run's seed, so all seeds share one cache.
 */
export function createViewSeedKey(seedKey: SeedKey, sampleId: string, viewCount?: number): SeedKey {
  return viewCount ? ["view", sampleId, new Random(...seedKey).integer(viewCount)] : seedKey;
}

/** Returns up to `maxCount` of `items`: a pseudo-random subset that is the same in every run. */
export function sampleSubset<T>(items: readonly T[], maxCount: number): T[] {
  return new Random("rehearsal").toShuffled(items).slice(0, maxCount);
}
