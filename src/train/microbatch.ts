// Splits the global batch between ranks and between micro-batches, and accumulates gradients over micro-batches.

import { mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import { range } from "../core/math.js";
import { createShard, type Shard } from "../distill/objective.js";
import { tensor } from "../torch/functional.js";
import type { ProcessGroup } from "../torch/process-group.js";
import { free, keep, scope } from "../torch/scope.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import type { ResolvedRecipe } from "./recipe.js";

/** Returns the indices in the global batch of the samples that this rank loads. */
export function getRankSampleIndices({ rank, worldSize }: ProcessGroup, batchSize: number): number[] {
  return range(batchSize).filter((sampleIndex) => sampleIndex % worldSize === rank);
}

/** The samples of one forward and backward pass on this rank. Without gradient accumulation there is one per step. */
export interface Microbatch {
  /** Indices into the batch that this rank loaded. */
  readonly localSampleIndices: readonly number[];
  readonly shard: Shard;
  /** The leading samples, which belong to the recipe's `batch` and not to its `unlabelledBatch`. */
  readonly labelled: { readonly localCount: number; readonly globalCount: number; readonly shard: Shard };
  readonly isFirst: boolean;
  readonly isLast: boolean;
}

/** A micro-batch is a contiguous range of the global batch, so the number of ranks does not change the result. */
export function splitMicrobatches(
  processGroup: ProcessGroup,
  { batch, unlabelledBatch = 0, accumulate = 1 }: ResolvedRecipe,
): Microbatch[] {
  const { rank, worldSize } = processGroup;
  const minBatchSize = worldSize * accumulate;
  if (batch < minBatchSize) {
    throw new UserError(
      `--batch (${batch}) must be at least the process count (${worldSize}) × --accumulate (${accumulate}) = ${minBatchSize}. Increase --batch, or reduce --processes or --accumulate.`,
    );
  }
  const isLocal = (sampleIndex: number): boolean => sampleIndex % worldSize === rank;
  function createLocalShard(sampleIndices: readonly number[], stepSampleCount: number): Shard {
    const localIndices = sampleIndices.flatMap((sampleIndex, index) => (isLocal(sampleIndex) ? index : []));
    return createShard(processGroup, localIndices, sampleIndices.length, localIndices.length / stepSampleCount);
  }
  return range(accumulate).map((microbatchIndex) => {
    const selectRange = (sampleCount: number): number[] =>
      range(sampleCount).filter((index) => Math.floor((index * accumulate) / sampleCount) === microbatchIndex);
    const labelledIndices = selectRange(batch);
    const sampleIndices = [...labelledIndices, ...selectRange(unlabelledBatch).map((index) => batch + index)];
    return {
      localSampleIndices: sampleIndices.filter(isLocal).map((sampleIndex) => Math.floor(sampleIndex / worldSize)),
      shard: createLocalShard(sampleIndices, batch + unlabelledBatch),
      labelled: {
        localCount: labelledIndices.filter(isLocal).length,
        globalCount: labelledIndices.length,
        shard: createLocalShard(labelledIndices, batch),
      },
      isFirst: microbatchIndex === 0,
      isLast: microbatchIndex === accumulate - 1,
    };
  });
}

/** Returns new tensors, which the caller frees. If `microbatch` is the whole batch, they share its memory. */
export function selectMicrobatchSamples(batch: Tensors, { localSampleIndices, isFirst, isLast }: Microbatch): Tensors {
  if (isFirst && isLast) return mapValues(batch, (values) => values.detach());
  const [{ device }] = Object.values(batch);
  return scope(() => {
    const indices = tensor(localSampleIndices, undefined, { dtype: "int64", device });
    return mapValues(batch, (values) => values.indexSelect(0, indices));
  });
}

interface LossesAndGradients {
  readonly losses: Tensors;
  /** One for each parameter; null for a parameter that the loss does not depend on. */
  readonly gradients: (Tensor | null)[];
}

function addOptional(current?: Tensor | null, previous?: Tensor | null): Tensor | null {
  return current && previous ? current.add(previous) : (current ?? previous?.detach() ?? null);
}

/** Sums the losses and the gradients of one step's micro-batches. */
export class GradientAccumulator implements Disposable {
  #sums?: LossesAndGradients;

  /** Returns the sums so far, detached from autograd. The last micro-batch resets the accumulator. */
  add(current: LossesAndGradients, { isLast }: Microbatch): LossesAndGradients {
    const previous = this.#sums;
    const addLoss = (name: string): Tensor =>
      addOptional(current.losses[name]?.detach(), previous?.losses[name]) as Tensor;
    const sums = {
      losses: mapValues({ ...previous?.losses, ...current.losses }, (_, name) => addLoss(name)),
      gradients: current.gradients.map((gradient, index) => addOptional(gradient, previous?.gradients[index])),
    };
    free(previous);
    this.#sums = isLast ? undefined : keep(sums);
    return sums;
  }

  [Symbol.dispose](): void {
    free(this.#sums);
  }
}
