// Shape helpers of the kernels. The views preserve the channels-last memory layout of activations.

import type { Shape } from "../../core/ndarray.js";
import { type Node, type OpNode, type SlidingWindow, toReshapeSizes } from "../../graph/graph.js";
import type { ClipView } from "../../graph/window.js";
import type { ConvGeometry } from "../../torch/nn-functional.js";
import type { Tensor } from "../../torch/tensor.js";

/** Calls `callback` with the view [B, …, C] of `x` [B, C, …], and moves the result's last axis back to axis 1. */
export function withChannelsLast(x: Tensor, callback: (view: Tensor) => Tensor): Tensor {
  return callback(x.moveAxis(1, -1)).moveAxis(-1, 1);
}

/** Regroups the batch and spatial axes of `x`. One size may be −1. The result is a view if `x` is channels-last. */
export function reshapeChannelsLast(x: Tensor, [batchSize, channelCount, ...spatialShape]: Shape): Tensor {
  // Flattening first resets the strides of size-1 axes, from which libtorch could infer another memory format.
  return withChannelsLast(x, (view) => view.reshape(-1).reshape(batchSize, ...spatialShape, channelCount));
}

/** Reshapes `channelValues` [C] to [C, 1, …], which broadcasts over `x` [B, C, …]. */
export function broadcastChannels(x: Tensor, channelValues: Tensor): Tensor {
  return channelValues.reshape(-1, ...x.shape.slice(2).map(() => 1));
}

/** Slices the channels-last view of `x`, so that the gradient is channels-last too. */
export function sliceChannelsLast({ axis, start, end }: OpNode<"slice">, x: Tensor): Tensor {
  return withChannelsLast(x, (view) => view.slice(axis === 1 ? -1 : axis - 1, start, end));
}

/** Keeps every `stride`-th position. It slices the channels-last view, so that the gradient is channels-last too. */
export function subsample({ stride }: SlidingWindow, x: Tensor): Tensor {
  const subsampleAxis = (view: Tensor, step: number, axis: number): Tensor =>
    step > 1 ? view.slice(axis + 1, 0, undefined, step) : view;
  return withChannelsLast(x, (view) => stride.reduce(subsampleAxis, view).contiguous());
}

/** Returns the shape of `node` with the batch size of `x`, and with −1 for a symbolic time axis. */
export function resolveOutputShape(node: Node, x: Tensor): number[] {
  return [x.shape[0], ...toReshapeSizes(node.shape.slice(1))];
}

/** Returns the geometry of `node` as libtorch's operators take it. Graphs have no dilated convolutions. */
export function getConvGeometry({ stride, padding, groups }: OpNode<"conv">): ConvGeometry {
  return { stride, padding, dilation: stride.map(() => 1), groups };
}

/** Computes `node` with `kernel`. With a `clipView`, the kernel receives rank-4 views of the rank-5 `inputs`. */
export function runAs2d(
  clipView: ClipView | undefined,
  node: Node,
  inputs: Tensor[],
  kernel: (...inputs: Tensor[]) => Tensor,
): Tensor {
  if (!clipView) return kernel(...inputs);
  const views = inputs.map((x) => reshapeChannelsLast(x, clipView(x.shape)));
  return reshapeChannelsLast(kernel(...views), resolveOutputShape(node, inputs[0]));
}
