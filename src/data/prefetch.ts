import { chunk } from "../core/collections.js";
import type { JobEventListener } from "../core/events.js";
import type { NdArray } from "../core/ndarray.js";
import { mapAcrossRanks } from "../torch/process-group.js";

const DEFAULT_PREFETCH_COUNT = 4;

/**
 * Yields `load(startIndex)` … `load(endIndex − 1)` in order. Before each is awaited, the next `prefetchCount` loads
 * are started synchronously, so that they proceed while the consumer blocks this thread in libtorch.
 */
export async function* prefetch<T>(
  startIndex: number,
  endIndex: number,
  load: (index: number) => Promise<T>,
  prefetchCount = DEFAULT_PREFETCH_COUNT,
): AsyncGenerator<[index: number, value: T]> {
  const pendingLoads: Promise<T>[] = [];
  for (let index = startIndex; index < endIndex; index++) {
    while (pendingLoads.length <= prefetchCount && index + pendingLoads.length < endIndex) {
      const pendingLoad = load(index + pendingLoads.length);
      // An error is thrown when its index is reached, and must not count as an unhandled rejection before then.
      pendingLoad.catch(() => {});
      pendingLoads.push(pendingLoad);
    }
    yield [index, await (pendingLoads.shift() as Promise<T>)];
  }
}

interface ConcurrencyOptions {
  /** The number of further loads that may run while one is awaited. */
  readonly prefetchCount?: number;
  /** Receives a progress event with this `label` after each item. */
  readonly progress?: { readonly label: string; readonly notify: JobEventListener };
}

/** Maps `items` through `load` with bounded concurrency. If several fail, it throws the error of the first item. */
export async function mapWithConcurrency<Item, Result>(
  items: readonly Item[],
  load: (item: Item) => Promise<Result>,
  { prefetchCount, progress }: ConcurrencyOptions = {},
): Promise<Result[]> {
  const results: Result[] = [];
  for await (const [, result] of prefetch(0, items.length, (index) => load(items[index]), prefetchCount)) {
    results.push(result);
    progress?.notify({ type: "progress", label: progress.label, done: results.length, total: items.length });
  }
  return results;
}

interface BatchPredictor<Sample, Prediction> {
  readonly batchSize: number;
  loadBatch(samples: readonly Sample[]): Promise<NdArray>;
  /** Returns one prediction for each of `samples`, from the `pixels` that `loadBatch` returned for them. */
  predictBatch(pixels: NdArray, samples: readonly Sample[]): Promise<Prediction[]>;
}

/** Returns one prediction for each of `samples`. They are sharded across ranks, and each rank prefetches its batches. */
export function predictInBatches<Sample, Prediction>(
  samples: readonly Sample[],
  { batchSize, loadBatch, predictBatch }: BatchPredictor<Sample, Prediction>,
  notify?: JobEventListener,
): Promise<Prediction[]> {
  return mapAcrossRanks(samples, async (localSamples) => {
    const batches = chunk(localSamples, batchSize);
    const predictions: Prediction[] = [];
    for await (const [batchIndex, pixels] of prefetch(0, batches.length, (index) => loadBatch(batches[index]))) {
      predictions.push(...(await predictBatch(pixels, batches[batchIndex])));
      notify?.({ type: "progress", label: "Predicting", done: predictions.length, total: localSamples.length });
    }
    return predictions;
  });
}
