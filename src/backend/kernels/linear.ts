import type { OpNode } from "../../graph/graph.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";

/** Applies a linear layer in the dtype of `tokens`. […, I] → […, O]. */
export function applyLinear(tokens: Tensor, { weight, bias }: Tensors): Tensor {
  return F.linear(tokens, weight.to(tokens.dtype), bias?.to(tokens.dtype));
}

/**
 * Returns max(L2 norm, 1e-12) along `axis`, which is kept with size 1. libtorch's norm operator is several times slower
 * along any axis but the last.
 */
export function computeL2Norm(vectors: Tensor, axis: number): Tensor {
  return vectors.square().sum(axis, true).atLeast(1e-24).sqrt();
}

/** Applies one matrix of `weight` [P, I, O] to each part. [B, I, P] → [B, O, P]. */
export function applyPartLinear({ unitColumns }: OpNode<"partLinear">, x: Tensor, { weight }: Tensors): Tensor {
  const matrices = weight.to(x.dtype);
  const products = x.permute(2, 0, 1).contiguous().matmul(matrices);
  return (unitColumns ? products.div(computeL2Norm(matrices, 1)) : products).permute(1, 2, 0);
}
