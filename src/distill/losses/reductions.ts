// Reductions over axes, samples and teachers. A distillation loss returns one value per sample, [B], so that samples
// can be weighted or masked.

import { addKeyPrefix, mapValues } from "../../core/collections.js";
import { range } from "../../core/math.js";
import { expectSameShape, total } from "../../torch/functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";

/** Merges one record for each teacher, with the key prefixes `${name}0.`, `${name}1.`, … */
export function mergeNumbered(name: string, records: readonly Tensors[]): Tensors {
  return Object.assign({}, ...records.map((record, index) => addKeyPrefix(`${name}${index}.`, record)));
}

/** Averages each named loss over the teachers. */
export function averageLosses(lossesByTeacher: readonly Tensors[]): Tensors {
  return mapValues(lossesByTeacher[0], (_, name) =>
    total(lossesByTeacher.map((losses) => losses[name])).div(lossesByTeacher.length),
  );
}

/** Averages over all axes except the first `leadingDimCount`. */
export function averageTrailingDims(values: Tensor, leadingDimCount = 1): Tensor {
  const axes = range(values.shape.length).slice(leadingDimCount);
  return axes.length > 0 ? values.mean(axes) : values;
}

/** The mean squared error of each sample. [B, …] → [B]. */
export function meanSquaredError(student: Tensor, teacher: Tensor): Tensor {
  expectSameShape({ student, teacher });
  return averageTrailingDims(student.sub(teacher).square());
}

/** Returns whether each sample's label has the highest logit: bool [B]. Per-part logits, [B, C, P], are averaged first. */
export function isCorrect(logits: Tensor, labels: Tensor): Tensor {
  return averageTrailingDims(logits, 2).argmax(1).eq(labels);
}

/** Returns the product of the batch's pseudo-label `confidence` and `correctMask`, or undefined if there is neither. */
export function computeSampleWeights({ confidence }: Tensors, correctMask?: Tensor): Tensor | undefined {
  return confidence && correctMask ? confidence.mul(correctMask) : (confidence ?? correctMask);
}

/** Returns the mean of `losses` × `sampleWeights`. The denominator is the batch size, not the sum of the weights. */
export function computeWeightedMean(losses: Tensor, sampleWeights?: Tensor): Tensor {
  if (!sampleWeights) return losses.mean();
  expectSameShape({ losses, sampleWeights });
  return losses.mul(sampleWeights).mean();
}
