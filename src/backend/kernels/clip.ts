// Kernels that only clips, [B, C, T, H, W], have.

import type { OpNode } from "../../graph/graph.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { withChannelsLast } from "./layout.js";

export function applyFrameShift({ offset }: OpNode<"shiftFrames">, x: Tensor): Tensor {
  const [frontPadding, backPadding] = [Math.max(offset, 0), Math.max(-offset, 0)];
  return withChannelsLast(x, (view) =>
    F.pad(view, [0, 0, 0, 0, 0, 0, frontPadding, backPadding]).slice(1, backPadding, backPadding + x.shape[2]),
  );
}

/** Converts adjacency matrices [K, V, V] to one matrix [V, V·K] that multiplies channels-last features [V·K, C]. */
export function toAggregationMatrix(adjacency: Tensor): Tensor {
  return adjacency.permute(2, 1, 0).reshape(adjacency.shape[2], -1);
}

export function applyJointAggregation({ shape }: OpNode<"aggregateJoints">, x: Tensor, { weight }: Tensors): Tensor {
  const matrix = toAggregationMatrix(weight).to(x.dtype);
  return withChannelsLast(x, (view) => {
    const features = view.reshape(-1, matrix.shape[1], shape[1]);
    return matrix
      .unsqueeze(0)
      .matmul(features)
      .reshape(...view.shape.with(-1, shape[1]));
  });
}
