import { deserializeError, type SerializedError, serializeError } from "../core/errors.js";
import { Random } from "../core/random.js";
import { prefetch } from "../data/prefetch.js";
import type { NamedArrays } from "../graph/weights.js";
import { getProcessGroup } from "../torch/process-group.js";
import type { DataModule } from "./data-module.js";
import { getRankSampleIndices } from "./microbatch.js";
import { getTotalBatchSize } from "./recipe.js";

/** Loads the `sampleIndices` of the batch of `step`, by default this rank's, and adds a dropout seed for each sample. */
export async function loadBatch(
  dataModule: DataModule,
  step: number,
  sampleIndices = getRankSampleIndices(getProcessGroup(), getTotalBatchSize(dataModule.recipe)),
  progress = 0,
): Promise<NamedArrays> {
  const seeds = BigInt64Array.from(sampleIndices, (sampleIndex) =>
    BigInt(new Random(dataModule.recipe.seed, "drop", step, sampleIndex).uint32()),
  );
  const batch = await dataModule.loadBatch(step, sampleIndices, progress);
  return { ...batch, seeds: { dtype: "int64", shape: [sampleIndices.length], data: seeds } };
}

/** Prefetches this rank's batches. A batch is a pure function of the seed and the step, so there is no state to save. */
export class DataLoader {
  readonly #batches: AsyncGenerator<[step: number, batch: NamedArrays]>;

  constructor(dataModule: DataModule, firstStep: number, endStep: number) {
    this.#batches = prefetch(firstStep, endStep, (step) => loadBatch(dataModule, step, undefined, step / endStep));
  }

  /**
   * If loading fails on any rank, as it does on a corrupt file or when a signal reaches a decoder, every rank receives
   * that `error` and no `batch`. All ranks can then save a checkpoint of the same step before they stop.
   */
  async loadNextBatch(): Promise<{ batch?: NamedArrays; error?: Error }> {
    const [result] = await Promise.allSettled([this.#batches.next()]);
    const localError = result.status === "rejected" ? serializeError(result.reason) : undefined;
    const firstError = getProcessGroup().allGatherObject(localError).find(Boolean);
    if (result.status === "rejected" || firstError) return { error: deserializeError(firstError as SerializedError) };
    const [, batch] = result.value.value;
    return { batch };
  }
}
