// The baseline methods that distill feature maps, [B, C, H, W] or [B, C, T, H, W]: FitNets, MGD, AT and RKD.

import { applyDropout } from "../../backend/kernels/elementwise.js";
import { range } from "../../core/math.js";
import { createAuxiliaryNetworks } from "../../distill/auxiliary.js";
import { computeAttentionLoss, computeRelationLosses, poolToCommonSize } from "../../distill/losses/feature.js";
import { averageTrailingDims, meanSquaredError } from "../../distill/losses/reductions.js";
import { FULL_BATCH_SHARD } from "../../distill/objective.js";
import type { Node, OpNode } from "../../graph/graph.js";
import { batchNorm, channelsOf, conv, dropout, extentOf, input, relu } from "../../graph/layers.js";
import { full, total } from "../../torch/functional.js";
import type { Tensor } from "../../torch/tensor.js";
import type { Baseline, DistillationLoss } from "./baseline.js";
import { assertFeatureMaps, assertHasOutput, type BaselineContext, throwUnmetRequirement } from "./requirements.js";

export const FEATURE_OUTPUTS = { student: ["features"], teacher: ["features"] };

const isClip = ({ shape }: Node | Tensor): boolean => shape.length === 5;

/** A 3×3 convolution. On a clip it is applied to each frame. */
export function spatialConv(features: Node, key: string, channelCount: number, bias = true): Node {
  return conv(features, key, channelCount, { kernel: 3, framewise: isClip(features), bias });
}

/** For each teacher, builds an input node with the shape of the student's features after `poolToCommonSize`. */
function buildPooledInputs(context: BaselineContext): { features: Node; teacherChannelCount: number }[] {
  assertFeatureMaps(context, "features");
  const studentFeatures = context.student.graph.features;
  return context.teachers.map(({ graph: { features: teacherFeatures } }) => {
    const spatialShape = extentOf(studentFeatures).map((size, axis) => Math.min(size, extentOf(teacherFeatures)[axis]));
    return {
      features: input(channelsOf(studentFeatures), ...spatialShape),
      teacherChannelCount: channelsOf(teacherFeatures),
    };
  });
}

/** FitNets (Romero et al., ICLR 2015), trained in one stage. */
export const fitnets: Baseline = {
  defaults: { weight: 100, labelWeight: 1 },
  createLoss(context) {
    const graphs = buildPooledInputs(context).map(({ features, teacherChannelCount }) => ({
      hint: relu(batchNorm(conv(features, "conv", teacherChannelCount), "bn")),
    }));
    const { networks: regressors, parameters, state } = createAuxiliaryNetworks(context, "regressor", graphs);
    return {
      parameters,
      state,
      outputs: FEATURE_OUTPUTS,
      computeLosses({ student, teacher, teacherIndex }) {
        const [studentFeatures, teacherFeatures] = poolToCommonSize(student.features, teacher.features);
        return { hint: meanSquaredError(regressors[teacherIndex].forward(studentFeatures).hint, teacherFeatures) };
      },
    };
  },
};

const MGD_MASK_PROBABILITY = 0.15;

/** Zeroes random channels of each sample, selected by its seed. Unlike dropout, it does not rescale the others. */
function maskChannels(features: Tensor, seeds: Tensor | undefined): Tensor {
  if (!seeds) return features;
  const maskShape = features.shape.map((size, axis) => (axis < 2 ? size : 1));
  const dropoutNode = dropout(input(), "mgd", MGD_MASK_PROBABILITY) as OpNode<"dropout">;
  return features.mul(applyDropout(dropoutNode, full(maskShape, 1, features), seeds).gt(0));
}

/** Masked generative distillation (Yang et al., ECCV 2022). */
export const mgd: Baseline = {
  defaults: { weight: 7e-5, labelWeight: 1 },
  createLoss(context) {
    const inputs = buildPooledInputs(context);
    const alignerGraphs = inputs.map(({ features, teacherChannelCount }) => ({
      features: channelsOf(features) === teacherChannelCount ? features : conv(features, "conv", teacherChannelCount),
    }));
    const generatorGraphs = inputs.map(({ features, teacherChannelCount }) => {
      const hidden = relu(spatialConv(input(teacherChannelCount, ...extentOf(features)), "0", teacherChannelCount));
      return { features: spatialConv(hidden, "2", teacherChannelCount) };
    });
    const aligners = createAuxiliaryNetworks(context, "aligner", alignerGraphs);
    const generators = createAuxiliaryNetworks(context, "generator", generatorGraphs);
    return {
      outputs: FEATURE_OUTPUTS,
      parameters: { ...aligners.parameters, ...generators.parameters },
      computeLosses({ student, teacher, teacherIndex, batch }) {
        const [studentFeatures, teacherFeatures] = poolToCommonSize(student.features, teacher.features);
        const alignedFeatures = aligners.networks[teacherIndex].forward(studentFeatures).features;
        const generated = generators.networks[teacherIndex].forward(maskChannels(alignedFeatures, batch.seeds));
        const squaredErrors = generated.features.sub(teacherFeatures).square();
        const frameCount = isClip(squaredErrors) ? squaredErrors.shape[2] : 1;
        return { generation: squaredErrors.sum(range(squaredErrors.shape.length).slice(1)).div(frameCount) };
      },
    };
  },
};

/** Compares the outputs `stages.0`, `stages.1`, … if all models have the same number of them, and otherwise `features`. */
export function createAttentionTransferLoss(context: BaselineContext): DistillationLoss {
  const [studentStages, ...teacherStages] = [context.student, ...context.teachers].map(({ graph }) =>
    Object.keys(graph).filter((name) => /^stages\.\d+$/.test(name)),
  );
  const hasMatchingStages =
    studentStages.length > 0 && teacherStages.every(({ length }) => length === studentStages.length);
  const outputNames = hasMatchingStages ? studentStages : ["features"];
  for (const name of outputNames) assertFeatureMaps(context, name);
  return {
    outputs: { student: outputNames, teacher: outputNames },
    computeLosses: ({ student, teacher }) => ({
      attention: total(outputNames.map((name) => computeAttentionLoss(student[name], teacher[name]))),
    }),
  };
}

/** Attention transfer (Zagoruyko and Komodakis, ICLR 2017). */
export const at: Baseline = { defaults: { weight: 1000, labelWeight: 1 }, createLoss: createAttentionTransferLoss };

const RKD_DISTANCE_WEIGHT = 25;
const RKD_ANGLE_WEIGHT = 50;

/** Relational knowledge distillation (Park et al., CVPR 2019). */
export const rkd: Baseline = {
  defaults: { weight: 1, labelWeight: 1 },
  createLoss(context) {
    assertHasOutput(context, [context.student, ...context.teachers], "features");
    const { batch: batchSize, accumulate = 1 } = context.recipe;
    const minBatchSize = 3 * accumulate;
    if (batchSize < minBatchSize) {
      const requirement = `--batch (${batchSize}) to be at least ${minBatchSize}, because it compares angles between samples`;
      throwUnmetRequirement(context, requirement);
    }
    return {
      outputs: FEATURE_OUTPUTS,
      computeLosses({ student, teacher, sampleWeights, shard = FULL_BATCH_SHARD }) {
        const studentVectors = shard.gather(averageTrailingDims(student.features, 2));
        const teacherVectors = shard.gather(averageTrailingDims(teacher.features, 2));
        const gatheredWeights = sampleWeights && shard.gather(sampleWeights.to(studentVectors.dtype));
        const { distance, angle } = computeRelationLosses(studentVectors, teacherVectors, gatheredWeights);
        return {
          distance: shard.own(distance).mul(RKD_DISTANCE_WEIGHT),
          angle: shard.own(angle).mul(RKD_ANGLE_WEIGHT),
        };
      },
    };
  },
};
