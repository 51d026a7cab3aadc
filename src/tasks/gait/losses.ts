// The GaitKD losses (arXiv 2604.26255), and the supervised triplet and identity losses.
// Embeddings are [B, D, P] and logits are [B, C, P], for P horizontal body parts. Labels are int64 [B].

import { UserError } from "../../core/errors.js";
import { createProjectionWeight } from "../../distill/auxiliary.js";
import { computeDecoupledLoss, computeSoftTargetLoss, crossEntropy, oneHot } from "../../distill/losses/logit.js";
import {
  computeSampleWeights,
  computeWeightedMean,
  isCorrect,
  meanSquaredError,
} from "../../distill/losses/reductions.js";
import { type Evidence, FULL_BATCH_SHARD, type Objective } from "../../distill/objective.js";
import { createPseudoLabels } from "../../distill/pseudo-labels.js";
import { arange, expectSameShape, logicalNot, logicalOr, stack, total, where } from "../../torch/functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import type { GaitLossConfig } from "./recipes.js";
import { createTeacherTargets, type GaitMethodContext, hasUsableClassifier } from "./teacher-targets.js";

const BOUNDARY_HINT = 'Use --method boundary, which requires only "embeddings".';

/** [B] → bool [B, B], true where two entries are equal. */
export function computeEqualityMask(values: Tensor): Tensor {
  return values.unsqueeze(1).eq(values.unsqueeze(0));
}

/** Euclidean distances between samples for each part, [B, D, P] → [P, B, B]. A zero distance has a zero gradient. */
export function computePairwiseDistances(embeddings: Tensor): Tensor {
  // Centering preserves distances and limits catastrophic cancellation in ‖x‖² + ‖y‖² − 2x·y.
  const centered = embeddings.sub(embeddings.mean(0).detach()).permute(2, 0, 1);
  const squaredNorms = centered.square().sum(2);
  const squaredDistances = squaredNorms
    .unsqueeze(2)
    .add(squaredNorms.unsqueeze(1))
    .sub(centered.matmul(centered.permute(0, 2, 1)).mul(2));
  const isZero = logicalOr(squaredDistances.le(0), computeEqualityMask(arange(embeddings.shape[0], embeddings)));
  return where(isZero, 0, where(isZero, 1, squaredDistances).sqrt());
}

/** Batch-all triplet loss: for each part, the mean over the triplets that violate `margin`; then the mean over parts. */
export function tripletLoss(embeddings: Tensor, labels: Tensor, margin: number): Tensor {
  const distances = computePairwiseDistances(embeddings);
  const isSameSubject = computeEqualityMask(labels);
  const isTriplet = isSameSubject.unsqueeze(2).mul(logicalNot(isSameSubject).unsqueeze(1)); // [anchor, positive, negative]
  const violations = distances.add(margin).unsqueeze(3).sub(distances.unsqueeze(2)).relu().mul(isTriplet);
  const violationCounts = violations.gt(0).sum([1, 2, 3]).atLeast(1);
  return violations.sum([1, 2, 3]).div(violationCounts).mean();
}

/** Treats each part as a separate sample. [B, C, P] → [P · B, C]. */
function flattenParts(logits: Tensor): Tensor {
  return logits.permute(2, 0, 1).reshape(-1, logits.shape[1]);
}

/** Label-smoothed cross-entropy of the scaled logits, averaged over samples and parts. [B, C, P] → scalar. */
export function computeIdentityLoss(logits: Tensor, labels: Tensor, { scale, smoothing }: GaitLossConfig): Tensor {
  return crossEntropy(flattenParts(logits).mul(scale), labels.repeat(logits.shape[2]), smoothing);
}

/** The paper's part alignment: truncates to the smallest part count. After alignment by region, it changes nothing. */
function alignParts(...tensors: Tensor[]): Tensor[] {
  const partCount = Math.min(...tensors.map(({ shape }) => shape[2]));
  return tensors.map((tensor) => tensor.slice(2, 0, partCount));
}

/** [N, C] → a one-hot mask [N, C] of the predicted class. */
function computePredictionMask(logits: Tensor): Tensor {
  return oneHot(logits.argmax(1), logits.shape[1]);
}

/** Swaps the logits [N, C] of the predicted class and the true class, which changes only misclassified samples. */
function swapMisclassifiedLogits(logits: Tensor, labels: Tensor): Tensor {
  const isPredicted = computePredictionMask(logits);
  const isLabel = oneHot(labels, logits.shape[1]);
  const selectLogit = (mask: Tensor): Tensor => logits.mul(mask).sum(1, true);
  return where(isLabel, selectLogit(isPredicted), where(isPredicted, selectLogit(isLabel), logits));
}

const SUBSTITUTE_LABEL_SMOOTHING = 0.1;

/** Replaces the logits [N, C] of misclassified samples with ones whose softmax at `temperature` is the smoothed label. */
function substituteMisclassifiedLogits(logits: Tensor, labels: Tensor, temperature: number): Tensor {
  const classCount = logits.shape[1];
  const isLabel = oneHot(labels, classCount);
  const isPredictionCorrect = computePredictionMask(logits).mul(isLabel).sum(1, true).gt(0);
  const otherClassProbability = SUBSTITUTE_LABEL_SMOOTHING / (classCount - 1);
  const labelLogit = temperature * Math.log((1 - SUBSTITUTE_LABEL_SMOOTHING) / otherClassProbability);
  return where(isPredictionCorrect, logits, isLabel.to(logits.dtype).mul(labelLogit));
}

/** GaitKD's decision-level loss, or the ablation that `decisionForm` selects. [B, C, P] → [B]. */
function computeDecisionLoss(
  studentLogits: Tensor,
  teacherLogits: Tensor,
  labels: Tensor,
  { scale, temperature, decisionForm }: GaitLossConfig,
): Tensor {
  const alignedLogits = alignParts(studentLogits, teacherLogits);
  const [student, teacher] = alignedLogits.map((logits) => flattenParts(logits).mul(scale));
  const partLabels = labels.repeat(alignedLogits[0].shape[2]);
  const lossByForm = {
    kl: () => computeSoftTargetLoss(student, teacher, temperature),
    mse: () => meanSquaredError(student, teacher),
    dkd: () => computeDecoupledLoss(student, teacher, partLabels, temperature, 1),
    swap: () => computeSoftTargetLoss(student, swapMisclassifiedLogits(teacher, partLabels), temperature),
    substitute: () =>
      computeSoftTargetLoss(student, substituteMisclassifiedLogits(teacher, partLabels, temperature), temperature),
  };
  return lossByForm[decisionForm]().reshape(-1, labels.shape[0]).mean(0);
}

/**
 * GaitKD's boundary-level loss, [B, D, P] → [B]. This activation-boundary loss pushes each student coordinate past
 * `boundaryMargin` on the teacher's side of zero. The ablation `boundaryForm: "mse"` regresses the embeddings instead.
 */
function computeBoundaryLoss(
  studentEmbeddings: Tensor,
  teacherEmbeddings: Tensor,
  { boundaryForm, boundaryMargin }: GaitLossConfig,
): Tensor {
  const [student, teacher] = alignParts(studentEmbeddings, teacherEmbeddings);
  if (boundaryForm === "mse") return meanSquaredError(student, teacher);
  expectSameShape({ student, teacher });
  const teacherSigns = where(teacher.gt(0), 1, -1);
  const violations = student.mul(teacherSigns).neg().add(boundaryMargin).relu();
  return violations.square().sum(1).mean(1);
}

function averageTeacherOutputs(outputs: readonly Tensor[]): Tensor {
  return stack(alignParts(...outputs)).mean(0);
}

/** Computes logits whose softened distribution is the mean of the teachers' softened distributions. */
function computeEnsembleLogits(
  teacherLogits: readonly Tensor[],
  { scale, temperature, decisionForm }: GaitLossConfig,
): Tensor {
  // The MSE ablation regresses the logits themselves, so its target is their mean.
  if (decisionForm === "mse") return averageTeacherOutputs(teacherLogits);
  const logProbabilities = stack(alignParts(...teacherLogits))
    .mul(scale / temperature)
    .logSoftmax(2);
  return logProbabilities.logsumexp([0]).mul(temperature / scale);
}

/** Throws if a teacher has no logits for the student's classes, and the run has no labels to build prototypes from. */
function assertTeacherLogitsAvailable({ student, teachers, recipe }: GaitMethodContext, requiredBy: string): void {
  const index = teachers.findIndex((teacher) => !hasUsableClassifier(teacher, student.card));
  if (index < 0 || recipe.data.length > 0) return;
  throw new UserError(
    `${recipe.teacher[index]} has no "logits" output for the student's subjects, which ${requiredBy} requires in a ` +
      `run without labelled --data. ${BOUNDARY_HINT}`,
  );
}

/** Returns the checkpoint key of the projection onto the boundary loss's target at `targetIndex`. */
const getProjectionKey = (targetIndex: number): string => `projection${targetIndex}`;

/** Creates a trainable linear map [P, D, targetDim] for each target whose dimension differs from the student's. */
function createProjections(targetDims: readonly number[], context: GaitMethodContext): Tensors {
  const [, studentDim, partCount] = context.student.graph.embeddings.shape;
  const projections: Tensors = {};
  for (const [targetIndex, targetDim] of targetDims.entries()) {
    if (targetDim === studentDim) continue;
    const key = getProjectionKey(targetIndex);
    projections[key] = createProjectionWeight(key, [partCount, studentDim, targetDim], studentDim, context);
  }
  return projections;
}

/** [B, D, P] → [B, targetDim, P], or the input unchanged if there is no `projection`. */
function projectEmbeddings(embeddings: Tensor, projection: Tensor | undefined): Tensor {
  return projection ? embeddings.permute(2, 0, 1).matmul(projection).permute(1, 2, 0) : embeddings;
}

/** Computes the triplet loss, and the identity loss if `hasIdentityLoss`, on the labelled samples. */
function computeSupervisedLosses(inputs: Evidence, config: GaitLossConfig, hasIdentityLoss: boolean): Tensors {
  const { student, batch, labelledRows, shard = FULL_BATCH_SHARD, labelledShard = shard } = inputs;
  if (labelledRows === 0) return {};
  const sliceLabelled = (values: Tensor): Tensor => values.slice(0, 0, labelledRows);
  const embeddings = labelledShard.gather(sliceLabelled(student.embeddings));
  const labels = labelledShard.gather(sliceLabelled(batch.labels));
  const triplet = tripletLoss(embeddings, labels, config.margin);
  if (!hasIdentityLoss) return { triplet };
  // The identity loss is a mean over the labelled samples only, so it is weighted by this shard's fraction of those.
  const identityWeight = config.identity * (labelledShard.share / shard.share);
  const identityLoss = computeIdentityLoss(sliceLabelled(student.logits), sliceLabelled(batch.labels), config);
  return { triplet, identity: identityLoss.mul(identityWeight) };
}

/**
 * Creates the GaitKD objective: the triplet and identity losses on the labels, and the decision and boundary losses on
 * the teachers' outputs. A loss whose weight is 0 is omitted.
 */
export function createGaitObjective(context: GaitMethodContext, overrides: Partial<GaitLossConfig> = {}): Objective {
  const { student, teachers, recipe } = context;
  const config = { ...recipe.loss, ...overrides };
  const hasIdentityLoss = config.identity > 0 && "logits" in student.graph;
  const hasDecisionLoss = config.decision > 0 && teachers.length > 0;
  const hasBoundaryLoss = config.boundary > 0 && teachers.length > 0;
  const masksTeacherErrors = (hasDecisionLoss || hasBoundaryLoss) && (recipe.distill?.teacherCorrect ?? false);
  const usesTeacherLogits = hasDecisionLoss || masksTeacherErrors;
  const isEnsemble = config.combine === "ensemble" && teachers.length > 1;
  const teacherWeight = config.combine === "mean" ? 1 / teachers.length : 1;

  const logitsUser = hasDecisionLoss
    ? `the decision loss (loss.decision=${config.decision})`
    : "distill.teacherCorrect";
  if (hasDecisionLoss && !student.graph.logits) {
    throw new UserError(
      `${student.card.architecture} has no "logits" output, which ${logitsUser} requires. ${BOUNDARY_HINT}`,
    );
  }
  if (usesTeacherLogits) assertTeacherLogitsAvailable(context, logitsUser);
  const teacherTargets = createTeacherTargets(context, [
    ...(hasBoundaryLoss ? (["embeddings"] as const) : []),
    ...(usesTeacherLogits ? (["logits"] as const) : []),
  ]);
  const teacherDims = hasBoundaryLoss ? teachers.map(({ graph }) => graph.embeddings.shape[1]) : [];
  if (isEnsemble && new Set(teacherDims).size > 1) {
    throw new UserError(
      `loss.combine=ensemble requires equal teacher embedding dimensions, but they are ${teacherDims.join(" and ")}. ` +
        "Pass --set loss.combine=mean.",
    );
  }
  const projections = createProjections(isEnsemble ? teacherDims.slice(0, 1) : teacherDims, context);

  /** Computes GaitKD's two losses. Each teacher is one target, or all together are one if they form an ensemble. */
  function computeDistillationLosses(inputs: Evidence): Tensors {
    const { student: studentOutputs, labelledRows } = inputs;
    const teacherOutputs = teacherTargets.compute(inputs);
    const teacherLogits = usesTeacherLogits ? teacherOutputs.map(({ logits }) => logits) : [];
    const batch =
      teacherTargets.usesPrototypes && labelledRows !== undefined
        ? createPseudoLabels(
            inputs.batch.labels,
            labelledRows,
            teacherLogits.map((logits) => logits.mul(config.scale)),
          )
        : inputs.batch;
    const targetLogits =
      isEnsemble && usesTeacherLogits ? [computeEnsembleLogits(teacherLogits, config)] : teacherLogits;
    const correctMasks = masksTeacherErrors ? targetLogits.map((logits) => isCorrect(logits, batch.labels)) : [];
    const sumOverTargets = (sampleLosses: Tensor[], confidenceSource: Tensors = {}): Tensor =>
      total(
        sampleLosses.map((loss, index) =>
          computeWeightedMean(loss, computeSampleWeights(confidenceSource, correctMasks[index])),
        ),
      );

    const losses: Tensors = {};
    if (hasDecisionLoss) {
      const sampleLosses = targetLogits.map((target) =>
        computeDecisionLoss(studentOutputs.logits, target, batch.labels, config),
      );
      // Only the decision loss is weighted by the batch's `confidence`.
      losses.decision = sumOverTargets(sampleLosses, batch).mul(config.decision * teacherWeight);
    }
    if (hasBoundaryLoss) {
      const teacherEmbeddings = teacherOutputs.map(({ embeddings }) => embeddings);
      const targetEmbeddings = isEnsemble ? [averageTeacherOutputs(teacherEmbeddings)] : teacherEmbeddings;
      const sampleLosses = targetEmbeddings.map((target, index) => {
        const studentEmbeddings = projectEmbeddings(studentOutputs.embeddings, projections[getProjectionKey(index)]);
        return computeBoundaryLoss(studentEmbeddings, target, config);
      });
      losses.boundary = sumOverTargets(sampleLosses).mul(config.boundary * teacherWeight);
    }
    return losses;
  }

  return {
    outputs: {
      student: ["embeddings", ...(hasIdentityLoss || hasDecisionLoss ? ["logits"] : [])],
      teacher: teacherTargets.outputNames,
    },
    settings: ["teacherCorrect"],
    parameters: projections,
    state: teacherTargets.state,
    repeatable: true,
    divisible: true,
    terms: (inputs) => ({
      ...computeSupervisedLosses(inputs, config, hasIdentityLoss),
      ...computeDistillationLosses(inputs),
    }),
  };
}
