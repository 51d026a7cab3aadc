// The public API of "lissom/engine", for custom models, losses, datasets and scripts. Importing it loads libtorch.

// The type declarations use `Disposable`, which the `lib` of a consuming project may lack.
/// <reference lib="esnext.disposable" preserve="true" />

export { Network } from "../backend/network.js";
export { boundingBox, scaleBox } from "../core/geometry.js";
export type { Evidence, Objective } from "../distill/objective.js";
export { countMacs, countParameters } from "../graph/count.js";
export { type Graph, type Node, SYMBOLIC } from "../graph/graph.js";
export {
  add,
  averagePool,
  batchNorm,
  channelsOf,
  conv,
  dropout,
  extentOf,
  input,
  maxPool,
  multiply,
  reduce,
  relu,
  relu6,
  reshape,
  resize,
  sigmoid,
  split,
} from "../graph/layers.js";
export { initialWeights } from "../graph/weights.js";
export { makeSkeleton } from "../runtime/pose/skeleton.js";
export type { ActionDataset } from "../tasks/action/datasets/dataset.js";
export { opticalFlow } from "../tasks/action/flow/tvl1.js";
export type { GaitDataset } from "../tasks/gait/datasets/dataset.js";
export { tripletLoss } from "../tasks/gait/losses.js";
export { partHead } from "../tasks/gait/models/layers.js";
export { openModel } from "../tasks/model-loading.js";
export type { Person, PoseDataset, PoseSplit } from "../tasks/pose/datasets/dataset.js";
export { openPoseDataset } from "../tasks/pose/datasets/open.js";
export { poseSplit } from "../tasks/pose/datasets/protocols.js";
export { heatmapError } from "../tasks/pose/losses.js";
export { heatmapHead, heatmapOutputs } from "../tasks/pose/models/head.js";
export { gradients, withBackward, withoutGradients } from "../torch/autograd.js";
export { arange, concat, expectSameShape, full, stack, tensor, total, where } from "../torch/functional.js";
export { free, keep, liveTensorCount, scope } from "../torch/scope.js";
export type { Tensor, Tensors } from "../torch/tensor.js";
export { call } from "../torch/tensor.js";
export type { Method } from "../train/task.js";
