// Losses on feature maps, [B, C, …], and on feature vectors, [B, D]. Each returns one value per sample.

import { computeL2Norm } from "../../backend/kernels/linear.js";
import { range } from "../../core/math.js";
import { arange, where } from "../../torch/functional.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { averageTrailingDims, meanSquaredError } from "./reductions.js";

function poolAxis(features: Tensor, axis: number, maxSize: number): Tensor {
  if (features.shape[axis] <= maxSize) return features;
  const transposed = features.moveAxis(axis, -1);
  const pooled = F.adaptiveAvgPool1d(transposed.reshape(-1, features.shape[axis]), maxSize);
  return pooled.reshape(...transposed.shape.with(-1, maxSize)).moveAxis(-1, axis);
}

/** Along each axis after the channels, average-pools the larger of two feature maps to the size of the smaller. */
export function poolToCommonSize(first: Tensor, second: Tensor): [Tensor, Tensor] {
  const axes = range(first.shape.length).slice(2);
  const poolToShape = (features: Tensor, { shape }: Tensor): Tensor =>
    axes.reduce((pooled, axis) => poolAxis(pooled, axis, shape[axis]), features);
  return [poolToShape(first, second), poolToShape(second, first)];
}

/** Returns the channel mean of the squared features, flattened and L2-normalized. [B, C, …] → [B, positions]. */
function computeAttentionMap(features: Tensor): Tensor {
  const energy = features.square().mean(1).reshape(features.shape[0], -1);
  return energy.div(computeL2Norm(energy, 1));
}

/** The attention transfer loss. The two feature maps may have different channel counts. */
export function computeAttentionLoss(studentFeatures: Tensor, teacherFeatures: Tensor): Tensor {
  const [studentAttention, teacherAttention] = poolToCommonSize(studentFeatures, teacherFeatures).map(
    computeAttentionMap,
  );
  return meanSquaredError(studentAttention, teacherAttention);
}

const MIN_DISTANCE = 1e-6;

/** For `vectors` [B, D], returns pairwise distances over their mean, [B, B], and the cosines of all angles, [B, B, B]. */
function computeRelations(vectors: Tensor): { distances: Tensor; cosines: Tensor } {
  const batchSize = vectors.shape[0];
  const differences = vectors.unsqueeze(0).sub(vectors.unsqueeze(1));
  const squaredNorms = differences.square().sum(2);
  const norms = squaredNorms.atLeast(MIN_DISTANCE ** 2).sqrt();
  const indices = arange(batchSize, vectors);
  const distances = norms.mul(indices.unsqueeze(0).ne(indices.unsqueeze(1)));
  // Equal vectors define no direction, and dividing by their distance would give gradients in the millions.
  const isDistinct = squaredNorms.gt(MIN_DISTANCE ** 2).unsqueeze(2);
  const directions = where(isDistinct, differences.div(norms.unsqueeze(2)), 0);
  return {
    distances: distances.div(distances.sum().div(batchSize * (batchSize - 1))),
    cosines: directions.matmul(directions.permute(0, 2, 1)),
  };
}

/** RKD's `distance` and `angle` losses. `sampleWeights` weights the other samples of each relation. D may differ. */
export function computeRelationLosses(studentVectors: Tensor, teacherVectors: Tensor, sampleWeights?: Tensor): Tensors {
  const student = computeRelations(studentVectors);
  const teacher = computeRelations(teacherVectors);
  const pairWeights = sampleWeights ?? 1;
  const tripletWeights = sampleWeights ? sampleWeights.mul(sampleWeights.unsqueeze(1)) : 1;
  const options = { reduction: "none" } as const;
  return {
    distance: averageTrailingDims(F.huberLoss(student.distances, teacher.distances, options).mul(pairWeights)),
    angle: averageTrailingDims(F.huberLoss(student.cosines, teacher.cosines, options).mul(tripletWeights)),
  };
}
