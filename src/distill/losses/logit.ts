// Losses on logits, [B, C], with int64 labels, [B]. The distillation losses also accept per-part logits, [B, C, P],
// and return one value per sample.

import { computeL2Norm } from "../../backend/kernels/linear.js";
import { arange, expectSameShape, maskedFill, stack } from "../../torch/functional.js";
import type { Operand, Tensor } from "../../torch/tensor.js";
import { averageTrailingDims, computeWeightedMean } from "./reductions.js";

/** [B] → bool [B, `classCount`]. */
export function oneHot(labels: Tensor, classCount: number): Tensor {
  return labels.unsqueeze(1).eq(arange(classCount, labels));
}

/** The mean cross-entropy of the batch. `labelSmoothing` is the probability that is spread over all classes. */
export function crossEntropy(logits: Tensor, labels: Tensor, labelSmoothing = 0, sampleWeights?: Tensor): Tensor {
  const classCount = logits.shape[1];
  const targets = oneHot(labels, classCount)
    .to(logits.dtype)
    .mul(1 - labelSmoothing)
    .add(labelSmoothing / classCount);
  return computeWeightedMean(logits.logSoftmax(1).mul(targets).sum(1), sampleWeights).neg();
}

/** KL(teacher ‖ student), from log-probabilities. */
function computeKlDivergence(studentLogProbs: Tensor, teacherLogProbs: Tensor): Tensor {
  return averageTrailingDims(teacherLogProbs.exp().mul(teacherLogProbs.sub(studentLogProbs)).sum(1));
}

/** Hinton's knowledge distillation loss: T² · KL between the two distributions at temperature T. */
export function computeSoftTargetLoss(studentLogits: Tensor, teacherLogits: Tensor, temperature: Operand): Tensor {
  expectSameShape({ studentLogits, teacherLogits });
  const toLogProbs = (logits: Tensor): Tensor => logits.div(temperature).logSoftmax(1);
  return computeKlDivergence(toLogProbs(studentLogits), toLogProbs(teacherLogits)).mul(temperature).mul(temperature);
}

/** The cross-entropy of the student's distribution, with the teacher's distribution as the target. */
export function softCrossEntropy(studentLogits: Tensor, teacherLogits: Tensor): Tensor {
  expectSameShape({ studentLogits, teacherLogits });
  return teacherLogits.softmax(1).mul(studentLogits.logSoftmax(1)).sum(1).neg();
}

/** Returns the z-score of each logit within its sample, using the unbiased standard deviation. */
export function standardizeLogits(logits: Tensor): Tensor {
  const centeredLogits = logits.sub(logits.mean(1, true));
  const standardDeviation = computeL2Norm(centeredLogits, 1).div(Math.sqrt(logits.shape[1] - 1));
  return centeredLogits.div(standardDeviation.add(1e-7));
}

/** Returns log-probabilities: `binary` of (target class, any other class), and `nonTarget` within the other classes. */
function decoupleLogits(logits: Tensor, targetMask: Tensor): { binary: Tensor; nonTarget: Tensor } {
  // The fill value is finite because 0 · ∞ is NaN. Staying in log space keeps 1 − p from underflowing.
  const nonTargetLogits = maskedFill(logits, targetMask, -1e30);
  const binaryLogits = stack([logits.mul(targetMask).sum(1), nonTargetLogits.logsumexp(1)], 1);
  return { binary: binaryLogits.logSoftmax(1), nonTarget: nonTargetLogits.logSoftmax(1) };
}

/** The DKD loss (Zhao et al., CVPR 2022): T² · (target class KL + `nonTargetWeight` · non-target class KL). */
export function computeDecoupledLoss(
  studentLogits: Tensor,
  teacherLogits: Tensor,
  labels: Tensor,
  temperature: number,
  nonTargetWeight: number,
): Tensor {
  expectSameShape({ studentLogits, teacherLogits });
  const [batchSize, classCount, ...partShape] = studentLogits.shape;
  const targetMask = oneHot(labels, classCount).reshape(batchSize, classCount, ...partShape.map(() => 1));
  const student = decoupleLogits(studentLogits.div(temperature), targetMask);
  const teacher = decoupleLogits(teacherLogits.div(temperature), targetMask);
  const nonTargetLoss = computeKlDivergence(student.nonTarget, teacher.nonTarget).mul(nonTargetWeight);
  return computeKlDivergence(student.binary, teacher.binary)
    .add(nonTargetLoss)
    .mul(temperature ** 2);
}
