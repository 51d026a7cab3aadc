// The batch size finder: rejects a batch that would run out of memory, before training starts.

import { UserError } from "../core/errors.js";
import { getInputSpec } from "../core/input-spec.js";
import { range, sum } from "../core/math.js";
import { countElements } from "../core/ndarray.js";
import { getMemoryBudgetBytes } from "../data/worker-pool.js";
import { inferSampleShapes } from "../graph/count.js";
import type { Model } from "../models/model-file.js";
import type { Hardware } from "../torch/device.js";
import { getProcessGroup } from "../torch/process-group.js";
import type { ResolvedRecipe } from "./recipe.js";

/** Runs one training step on `batchSize` samples, on this rank alone, with students that are then discarded. */
type DryRunStep = (batchSize: number) => Promise<void>;

/** RKD requires three samples. */
const MIN_BATCH_SIZE = 3;
/** The activation memory of the smaller dry run. It must be large compared with the allocator's variation. */
const DRY_RUN_BYTES = 2 ** 28;
/** A suggested batch uses this fraction of the memory budget, because the data loaders' cache may use a quarter. */
const SUGGESTED_MEMORY_FRACTION = 0.6;
const BYTES_PER_ELEMENT = { bfloat16: 2, float32: 4, float64: 8 };

/** Halves `batchSize` until a step does not run out of memory. Returns 0 if every size does. */
export async function findMaxBatchSize(batchSize: number, dryRunStep: DryRunStep): Promise<number> {
  try {
    await dryRunStep(batchSize);
    return batchSize;
  } catch (error) {
    if (!/out of memory|can't allocate memory|not enough memory/i.test((error as Error).message)) throw error;
    return batchSize > MIN_BATCH_SIZE ? findMaxBatchSize(Math.max(batchSize >> 1, MIN_BATCH_SIZE), dryRunStep) : 0;
  }
}

/** On a CPU the kernel kills a process that runs out of memory, so peak memory is extrapolated from two small batches. */
async function estimateMaxBatchSize(
  batchSize: number,
  bytesPerSample: number,
  dryRunStep: DryRunStep,
): Promise<number> {
  const budgetBytes = getMemoryBudgetBytes();
  const probeSize = Math.max(MIN_BATCH_SIZE, Math.ceil(DRY_RUN_BYTES / bytesPerSample));
  if (batchSize * bytesPerSample < budgetBytes / 3 || batchSize <= 2 * probeSize) return batchSize;
  async function measurePeakBytes(size: number): Promise<number> {
    await dryRunStep(size);
    return process.resourceUsage().maxRSS * 1024;
  }
  const smallPeakBytes = await measurePeakBytes(probeSize);
  const largePeakBytes = await measurePeakBytes(2 * probeSize);
  const extrapolateBatchSize = (bytes: number): number =>
    Math.floor(2 * probeSize + ((bytes - largePeakBytes) * probeSize) / (largePeakBytes - smallPeakBytes));
  if (batchSize <= extrapolateBatchSize(budgetBytes)) return batchSize;
  return Math.max(probeSize, extrapolateBatchSize(SUGGESTED_MEMORY_FRACTION * budgetBytes));
}

/** If `groupSize` is above 1, a suggested batch or micro-batch consists of at least two whole groups. */
export function formatBatchSizeHint(
  { batch, unlabelledBatch }: ResolvedRecipe,
  maxBatchSize: number,
  groupSize: number,
): string {
  const isValidSize = (size: number): boolean => groupSize === 1 || (size % groupSize === 0 && size >= 2 * groupSize);
  const suggestedSize = maxBatchSize - (maxBatchSize % groupSize);
  if (suggestedSize === 0 || !isValidSize(suggestedSize))
    return "Use a smaller model, a smaller input or fewer --frames";
  const microbatchCount = range(batch + 1).find((count) => batch / count <= maxBatchSize && isValidSize(batch / count));
  const unlabelledOption = unlabelledBatch
    ? ` --set unlabelledBatch=${Math.ceil((unlabelledBatch * suggestedSize) / batch)}`
    : "";
  const accumulationHint = microbatchCount ? `, or keep the batch size with --accumulate ${microbatchCount}` : "";
  return `Pass --batch ${suggestedSize}${unlabelledOption}${accumulationHint}`;
}

/** Throws if one micro-batch of `recipe` would run out of memory on any rank, and suggests a size that fits. */
export async function assertBatchFitsMemory(
  { graph, card }: Model,
  recipe: ResolvedRecipe,
  { device, precision }: Hardware,
  dryRunStep: DryRunStep,
  groupSize = 1,
): Promise<void> {
  const { batch, unlabelledBatch = 0, accumulate = 1 } = recipe;
  const { worldSize, allGatherObject } = getProcessGroup();
  const microbatchSize = Math.max(Math.ceil(batch / accumulate / worldSize), Math.min(batch, MIN_BATCH_SIZE));
  const activationShapes = inferSampleShapes(graph, getInputSpec(card).frameCount ?? 1);
  const bytesPerSample = sum([...activationShapes.values()].map(countElements)) * BYTES_PER_ELEMENT[precision];
  const localMaxSize = await (device === "cpu"
    ? estimateMaxBatchSize(microbatchSize, bytesPerSample * (1 + unlabelledBatch / batch), dryRunStep)
    : findMaxBatchSize(microbatchSize, dryRunStep));
  const maxSize = Math.min(...allGatherObject(localMaxSize));
  if (maxSize === microbatchSize) return;
  const memory = device === "cpu" ? `${(getMemoryBudgetBytes() / 1e9).toFixed(1)} GB of memory` : "GPU memory";
  const problem = `--batch (${batch}) does not fit in ${memory}${worldSize > 1 ? " per process" : ""}`;
  throw new UserError(`${problem}. ${formatBatchSizeHint(recipe, maxSize * worldSize, groupSize)}.`);
}
