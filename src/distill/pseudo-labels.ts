import { concat, full, total } from "../torch/functional.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import { averageTrailingDims } from "./losses/reductions.js";

/** Returns `confidence` with the first `labelledCount` samples set to 1. */
export function overrideLabelledConfidence(confidence: Tensor, labelledCount: number): Tensor {
  return concat([full(confidence.shape.with(0, labelledCount), 1, confidence), confidence.slice(0, labelledCount)]);
}

/**
 * Returns `labels` and `confidence`, both [B]. After the first `labelledCount` samples, the label is the class with the
 * highest mean probability over the teachers, and the confidence is that probability.
 */
export function createPseudoLabels(labels: Tensor, labelledCount: number, teacherLogits: readonly Tensor[]): Tensors {
  const teacherProbabilities = teacherLogits.map((logits) => averageTrailingDims(logits.softmax(1), 2));
  const probabilities = total(teacherProbabilities).div(teacherProbabilities.length);
  return {
    labels: concat([labels.slice(0, 0, labelledCount), probabilities.argmax(1).slice(0, labelledCount)]),
    confidence: overrideLabelledConfidence(probabilities.max(1), labelledCount),
  };
}
