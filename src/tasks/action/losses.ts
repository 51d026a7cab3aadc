// Label-Guided Knowledge Distillation (LGKD; Shi et al., arXiv 2609.13024): its sample-wise loss, its class-wise loss
// and the objective that combines them. Features are [B, C, N, h, w], where N is the number of time steps.

import { withChannelsLast } from "../../backend/kernels/layout.js";
import { applyLinear } from "../../backend/kernels/linear.js";
import { getFullPrecision } from "../../backend/network.js";
import type { ActionCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { countElements, type Shape } from "../../core/ndarray.js";
import { createProjectionWeight } from "../../distill/auxiliary.js";
import { poolToCommonSize } from "../../distill/losses/feature.js";
import { crossEntropy, oneHot } from "../../distill/losses/logit.js";
import {
  averageLosses,
  averageTrailingDims,
  computeSampleWeights,
  computeWeightedMean,
  isCorrect,
  mergeNumbered,
} from "../../distill/losses/reductions.js";
import { type Evidence, FULL_BATCH_SHARD, type Objective } from "../../distill/objective.js";
import { inferSampleShapes } from "../../graph/count.js";
import { type Graph, selectOutputs } from "../../graph/graph.js";
import { isOnnxModel } from "../../models/model-file.js";
import { withoutGradients } from "../../torch/autograd.js";
import { expectSameShape, full, zerosLike } from "../../torch/functional.js";
import { adaptiveAvgPool1d, interpolate } from "../../torch/nn-functional.js";
import { getProcessGroup } from "../../torch/process-group.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import type { MethodContext } from "../../train/task.js";
import { resolveClassIndices } from "./datasets/class-names.js";
import type { ActionLossConfig, ActionRecipe } from "./recipes.js";
import { getTeacherView } from "./transforms.js";

/** Resamples the teacher's logits along time. [B, classes, N] → [B, classes, stepCount]. */
export function resampleStepLogits(stepLogits: Tensor, stepCount: number): Tensor {
  const isUpsampling = stepCount > stepLogits.shape[2];
  return isUpsampling
    ? interpolate(stepLogits, [stepCount], { mode: "linear" })
    : adaptiveAvgPool1d(stepLogits, stepCount);
}

/** Weights each time step by the teacher's logit for the clip's label at that step. [B, classes, N] → [B, N]. */
export function computeLgkdTemporalWeights(
  stepLogits: Tensor,
  labels: Tensor,
  mode: ActionLossConfig["weights"],
): Tensor {
  const labelLogits = stepLogits.mul(oneHot(labels, stepLogits.shape[1]).unsqueeze(2)).sum(1);
  switch (mode) {
    case "direct":
      return labelLogits.softmax(1);
    case "masked":
      return labelLogits.relu().softmax(1).mul(labelLogits.gt(0));
    case "sum":
      return stepLogits.sum(1).softmax(1);
    case "uniform":
      return zerosLike(labelLogits).softmax(1);
  }
}

/**
 * LGKD's sample-wise loss [B]: the mean squared error of each time step, summed with `temporalWeights` [B, N], or
 * averaged over time if there are none.
 */
function computeLgkdSampleLoss(studentFeatures: Tensor, teacherFeatures: Tensor, temporalWeights?: Tensor): Tensor {
  expectSameShape({ studentFeatures, teacherFeatures });
  const stepErrors = studentFeatures.sub(teacherFeatures).square().mean([1, 3, 4]);
  return temporalWeights ? stepErrors.mul(temporalWeights).sum(1) : stepErrors.mean(1);
}

/** The running sums that define each class's prototype. The property names are checkpoint keys. */
interface Prototypes {
  /** The sum of the teacher's features for each class, [classes, C, N, h, w]. */
  readonly sums: Tensor;
  /** The number of samples in each sum, [classes]. */
  readonly counts: Tensor;
}

/** Reshapes one value per sample so that it broadcasts over features. [B] → [B, 1, 1, 1, 1]. */
const expandToFeatureRank = (values: Tensor): Tensor => values.reshape(-1, 1, 1, 1, 1);

/** Adds the `features` of the samples selected by `sampleMask` [B] to the prototypes of their classes, in place. */
function accumulatePrototypes(
  { sums, counts }: Prototypes,
  features: Tensor,
  labels: Tensor,
  sampleMask: Tensor,
): void {
  withoutGradients(() => {
    const sampleWeights = sampleMask.to(features.dtype);
    sums.indexAdd_(0, labels, features.mul(expandToFeatureRank(sampleWeights)));
    counts.indexAdd_(0, labels, sampleWeights);
  });
}

/** LGKD's class-wise loss [B]: the mean squared error from the prototype of each sample's class, or 0 if it has none. */
function computeLgkdClassLoss(studentFeatures: Tensor, { sums, counts }: Prototypes, labels: Tensor): Tensor {
  const sampleCounts = counts.indexSelect(0, labels);
  const prototypes = sums.indexSelect(0, labels).div(expandToFeatureRank(sampleCounts.atLeast(1)));
  expectSameShape({ studentFeatures, prototypes });
  return averageTrailingDims(studentFeatures.sub(prototypes).square()).mul(sampleCounts.gt(0));
}

type ActionMethodContext = MethodContext<ActionRecipe, ActionCard>;

/** Creates the supervised objective: cross-entropy on the labels. */
export function createLabelObjective(): Objective {
  return {
    outputs: { student: ["logits"], teacher: [] },
    repeatable: true,
    divisible: true,
    terms: ({ student, batch }) => ({ label: crossEntropy(student.logits, batch.labels, 0, batch.confidence) }),
  };
}

/** Returns the shape [C, N, h, w] of the output `layer` for one clip of `frameCount` frames. */
export function getFeatureShape(graph: Graph, layer: string, frameCount: number): Shape {
  const [node] = Object.values(selectOutputs(graph, [layer]));
  if (node.shape.length === 5) return (inferSampleShapes(graph, frameCount).get(node) as Shape).slice(1);
  throw new UserError(
    `loss.layer must name a feature map of rank 5, but "${layer}" has rank ${node.shape.length}. ` +
      'Use an output such as "features" or "stages.1".',
  );
}

/** Creates the parameters of a 1×1×1 convolution from student to teacher channels, or none if the counts are equal. */
function createProjection(studentChannels: number, teacherChannels: number, context: ActionMethodContext): Tensors {
  if (studentChannels === teacherChannels) return {};
  return {
    weight: createProjectionWeight("projection.weight", [teacherChannels, studentChannels], studentChannels, context),
    bias: createProjectionWeight("projection.bias", [teacherChannels], studentChannels, context),
  };
}

/** Creates LGKD's two weighted losses against the teacher at `teacherIndex`, with their parameters and state. */
function createLgkdLoss(
  context: ActionMethodContext,
  teacherIndex: number,
  config: ActionLossConfig,
): Required<Pick<Objective, "parameters" | "state" | "terms">> {
  const { student, teachers, recipe, device, precision } = context;
  const { alpha, beta, layer, pooled, warmupEpochs } = config;
  const teacher = teachers[teacherIndex];
  const teacherView = getTeacherView(teacher.card.input, student.card.input);
  const studentShape = getFeatureShape(student.graph, layer, student.card.input.frames);
  const teacherShape = getFeatureShape(teacher.graph, layer, teacherView.frames);
  // Features are compared with the teacher's channel count and the smaller size along each other axis.
  const commonShape = teacherShape.map((size, axis) => (axis === 0 ? size : Math.min(size, studentShape[axis])));
  const prototypeShape = pooled ? [commonShape[0], 1, 1, 1] : commonShape;

  const projection = createProjection(studentShape[0], teacherShape[0], context);
  const createPerClassZeros = (shape: Shape): Tensor =>
    full([student.card.classes.length, ...shape], 0, { device, dtype: getFullPrecision(precision) });
  const prototypes: Prototypes | undefined =
    beta > 0 ? { sums: createPerClassZeros(prototypeShape), counts: createPerClassZeros([]) } : undefined;

  /** Returns the factor that converts a mean over `shape` to the recipe's `loss.reduction`. */
  const getReductionFactor = (shape: Shape): number => (config.reduction === "sum" ? countElements(shape) : 1);
  const toPrototypeShape = (features: Tensor): Tensor => (pooled ? features.mean([2, 3, 4], true) : features);
  const projectFeatures = (features: Tensor): Tensor =>
    projection.weight ? withChannelsLast(features, (tokens) => applyLinear(tokens, projection)) : features;

  function computeLosses(lossInputs: Evidence): Tensors {
    const { batch, epoch, shard = FULL_BATCH_SHARD } = lossInputs;
    const { labels } = batch;
    const teacherOutputs = lossInputs.teachers[teacherIndex];
    const { logits: teacherLogits, stepLogits } = teacherOutputs;
    const [pooledStudentFeatures, teacherFeatures] = poolToCommonSize(lossInputs.student[layer], teacherOutputs[layer]);
    const studentFeatures = projectFeatures(pooledStudentFeatures);
    const teacherCorrectMask = recipe.distill?.teacherCorrect ? isCorrect(teacherLogits, labels) : undefined;
    const sampleWeights = computeSampleWeights(batch, teacherCorrectMask);
    const losses: Tensors = {};

    if (alpha > 0) {
      const temporalWeights =
        stepLogits &&
        computeLgkdTemporalWeights(resampleStepLogits(stepLogits, commonShape[1]), labels, config.weights);
      const sampleLosses = computeLgkdSampleLoss(studentFeatures, teacherFeatures, temporalWeights);
      const stepShape = commonShape.with(1, 1);
      losses.sample = computeWeightedMean(sampleLosses, sampleWeights).mul(alpha * getReductionFactor(stepShape));
    }

    if (prototypes) {
      // The mask is all zeros after the warm-up, so a distributed run then skips the all-gather. A single process
      // always accumulates, because it may be replaying a CUDA graph, which cannot branch.
      if (getProcessGroup().worldSize === 1 || epoch.lt(warmupEpochs).item()) {
        const sampleMask = isCorrect(teacherLogits, labels).mul(epoch.lt(warmupEpochs)).to(teacherFeatures.dtype);
        const gatheredFeatures = shard.gather(toPrototypeShape(teacherFeatures));
        accumulatePrototypes(prototypes, gatheredFeatures, shard.gather(labels), shard.gather(sampleMask));
      }
      const classLosses = computeLgkdClassLoss(toPrototypeShape(studentFeatures), prototypes, labels);
      const classLoss = computeWeightedMean(classLosses, sampleWeights).mul(epoch.ge(warmupEpochs));
      const globalBatchSize = Math.round(labels.shape[0] / shard.share);
      losses.class = classLoss.mul(beta * getReductionFactor([globalBatchSize, ...prototypeShape]));
    }
    return losses;
  }
  return { parameters: projection, state: { ...prototypes }, terms: computeLosses };
}

/** Throws unless every teacher has features and, if `needsLogits`, all of the student's classes. */
function assertTeachersCompatible({ student, teachers, recipe }: ActionMethodContext, needsLogits: boolean): void {
  for (const [index, teacher] of teachers.entries()) {
    const path = recipe.teacher[index];
    if (isOnnxModel(teacher)) {
      throw new UserError(
        `${path} outputs only logits, but --method ${recipe.method} requires the teacher's features. Use --method kd.`,
      );
    }
    const subject = `Only --method feature accepts a teacher with other classes, and ${path}`;
    if (needsLogits) resolveClassIndices(student.card.classes, teacher.card.classes, subject);
  }
}

/**
 * Creates the LGKD objective: cross-entropy on the labels, plus the sample-wise and class-wise losses averaged over the
 * teachers. `overrides` replace values of the recipe's `loss`. A loss whose weight is 0 is omitted.
 */
export function createActionObjective(
  context: ActionMethodContext,
  overrides: Partial<ActionLossConfig> = {},
): Objective {
  const { teachers, recipe } = context;
  const config = { ...recipe.loss, ...overrides };
  const logitOutputs: string[] = [];
  if (config.beta > 0 || recipe.distill?.teacherCorrect) logitOutputs.push("logits");
  if (config.alpha > 0 && config.weights !== "uniform") logitOutputs.push("stepLogits");
  assertTeachersCompatible(context, logitOutputs.length > 0);

  const labelObjective = createLabelObjective();
  const lgkdLosses = teachers.map((_, index) => createLgkdLoss(context, index, config));
  const parametersByTeacher = lgkdLosses.map(({ parameters }) => parameters);
  const stateByTeacher = lgkdLosses.map(({ state }) => state);
  return {
    outputs: { student: ["logits", config.layer], teacher: [config.layer, ...logitOutputs] },
    settings: ["teacherCorrect"],
    parameters: mergeNumbered("teacher", parametersByTeacher),
    state: mergeNumbered("teacher", stateByTeacher),
    repeatable: true,
    divisible: true,
    terms(lossInputs) {
      const distillationLosses = averageLosses(lgkdLosses.map((loss) => loss.terms(lossInputs)));
      return { ...labelObjective.terms(lossInputs), ...distillationLosses };
    },
  };
}
