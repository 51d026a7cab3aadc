import type { Layer, Node, OpNode } from "../graph/graph.js";
import { alias, concat } from "../torch/functional.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import { applyGlobalAttention, applyWindowAttention, computePositionEmbeddings } from "./kernels/attention.js";
import { applyFrameShift, applyJointAggregation } from "./kernels/clip.js";
import { selectConvKernel } from "./kernels/conv.js";
import { ACTIVATIONS, applyDropout, applyFusedRelu } from "./kernels/elementwise.js";
import type { Kernel, Target } from "./kernels/kernel.js";
import { resolveOutputShape, sliceChannelsLast, withChannelsLast } from "./kernels/layout.js";
import { applyLinear, applyPartLinear, computeL2Norm } from "./kernels/linear.js";
import { applyLayerNorm, selectAffineKernel, selectBatchNormKernel } from "./kernels/norm.js";
import { applyPowerMean, applyReduce, applyResize, selectPoolKernel } from "./kernels/pool.js";

/** Selects the kernel of a node for `target`. `weights` holds the node's tensors by role. */
type Lowering<LayerNode> = (node: LayerNode, weights: Tensors, target: Target) => Kernel;

/** The lowering of an operator that has one input, and one kernel for all targets. */
function lowerUnary<LayerNode>(apply: (node: LayerNode, x: Tensor, weights: Tensors) => Tensor): Lowering<LayerNode> {
  return (node, weights) => (inputs) => apply(node, inputs[0], weights);
}

/** Like `lowerUnary`, for an operator on tokens [B, …, C]. */
function lowerTokenwise<LayerNode>(
  apply: (node: LayerNode, x: Tensor, weights: Tensors) => Tensor,
): Lowering<LayerNode> {
  return lowerUnary((node, x, weights) => withChannelsLast(x, (tokens) => apply(node, tokens, weights)));
}

const LOWERINGS: { readonly [Op in Layer["op"]]: Lowering<OpNode<Op>> } = {
  input: lowerUnary((_, x) => x.channelsLast()),
  widen: lowerUnary((_, x) => x.to(x.dtype === "bfloat16" ? "float32" : x.dtype)),
  conv: selectConvKernel,
  linear: lowerTokenwise((_, tokens, weights) => applyLinear(tokens, weights)),
  partLinear: lowerUnary(applyPartLinear),
  windowAttention: lowerTokenwise(applyWindowAttention),
  attention: (node) => (inputs) => applyGlobalAttention(node, inputs),
  positions: lowerTokenwise((node, x, { table }) => x.add(computePositionEmbeddings(node, table).to(x.dtype))),
  batchNorm: selectBatchNormKernel,
  layerNorm: lowerTokenwise(applyLayerNorm),
  unitLength: lowerUnary((_, x) => x.div(computeL2Norm(x, 1))),
  affine: selectAffineKernel,
  relu: lowerUnary((_, x) => x.relu()),
  activation: lowerUnary(({ name }, x) => ACTIVATIONS[name](x)),
  add: (node) => (inputs) => applyFusedRelu(node, inputs[0].add(inputs[1])),
  subtract: () => (inputs) => inputs[0].sub(inputs[1]),
  multiply: () => (inputs) => inputs[0].mul(inputs[1]),
  maxPool: selectPoolKernel,
  averagePool: selectPoolKernel,
  resize: lowerUnary(applyResize),
  reduce: lowerUnary(applyReduce),
  powerMean: lowerUnary(applyPowerMean),
  reshape: lowerUnary((node, x) => x.reshape(...resolveOutputShape(node, x))),
  slice: lowerUnary(sliceChannelsLast),
  concat: (node) => (inputs) => concat(inputs, node.axis),
  loop: lowerUnary(({ frames }, x) => concat(Array(Math.ceil(frames / x.shape[2])).fill(x), 2)),
  shiftFrames: lowerUnary(applyFrameShift),
  aggregateJoints: lowerUnary(applyJointAggregation),
  dropout: (node) => (inputs, seeds) => (seeds ? applyDropout(node, inputs[0], seeds) : alias(inputs[0])),
};

export function selectKernel(node: Node, weights: Tensors, target: Target): Kernel {
  return (LOWERINGS[node.op] as Lowering<Node>)(node, weights, target);
}
