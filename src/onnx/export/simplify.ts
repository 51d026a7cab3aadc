// Passes that prepare a graph for ONNX runtimes. Each preserves the output of the node that it replaces.

import { foldGraph } from "../../backend/passes/fold.js";
import {
  type GraphModule,
  getNodeWeights,
  type RewritePass,
  replaceNodeWeights,
  runRewritePass,
} from "../../backend/passes/rewrite.js";
import { getPredictionOutput, type ModelCard } from "../../core/card.js";
import { mapValues } from "../../core/collections.js";
import { isSameShape } from "../../core/ndarray.js";
import { fingerprintWeights } from "../../formats/fingerprint.js";
import { listNodes, type Node, selectOutputs } from "../../graph/graph.js";
import { add, channelsOf, conv, maxPool, reshape } from "../../graph/layers.js";
import { isPointwise, lowerWindowTo2d, restrictWindowToAxes } from "../../graph/window.js";
import type { Model } from "../../models/model-file.js";
import { full } from "../../torch/functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";

/** `weight` is [output channels, input channels per group]. */
function createPointwiseConv(x: Node, weight: Tensor, bias: Tensor, weights: Tensors): Node {
  const [outputChannels, channelsPerGroup] = weight.shape;
  const node = conv(x, "", outputChannels, { groups: channelsOf(x) / channelsPerGroup });
  return replaceNodeWeights(node, { weight, bias }, weights);
}

function isUngroupedPointwiseConv(node?: Node): boolean {
  return node?.op === "conv" && node.groups === 1 && isPointwise(node);
}

function has3dWindow(node: Node): boolean {
  return "kernel" in node && lowerWindowTo2d(node).kernel.length === 3;
}

/** Merges consecutive reshapes and removes no-op ones, because a reshape converts clips out of their 2D layout. */
const removeRedundantReshape: RewritePass = (node) => {
  if (node.op !== "reshape") return node;
  const [producer] = node.inputs;
  const source = producer.op === "reshape" ? producer.inputs[0] : producer;
  return isSameShape(source.shape, node.shape) ? source : { ...node, inputs: [source] };
};

/**
 * Rewrites x + A·y + C·(B·y) as x + (A + C·B)·y, for pointwise convolutions A (direct), B (head) and C (remap). Each
 * hourglass stack ends in this pattern, where B is an intermediate heatmap head that the export does not output.
 */
const mergeParallelPointwiseConvs: RewritePass = (node, weights, { isSoleConsumer }) => {
  const [innerAdd, remapConv] = node.inputs;
  if (node.op !== "add" || innerAdd.op !== "add" || !isSoleConsumer.every(Boolean)) return node;
  const [x, directConv] = innerAdd.inputs;
  const [headConv] = remapConv.inputs;
  const convs = [directConv, headConv, remapConv];
  if (!convs.every(isUngroupedPointwiseConv) || directConv.inputs[0] !== headConv.inputs[0]) return node;
  const [direct, head, remap] = convs.map((convNode) => {
    const { weight, bias } = getNodeWeights(convNode, weights);
    return { weight: weight.reshape(channelsOf(convNode), -1), bias: bias ?? full([channelsOf(convNode)], 0) };
  });
  const mergedWeight = direct.weight.add(remap.weight.matmul(head.weight));
  const mergedBias = direct.bias.add(remap.weight.matmul(head.bias)).add(remap.bias);
  return add(x, createPointwiseConv(headConv.inputs[0], mergedWeight, mergedBias, weights));
};

/** Splits a 3D max pool into a spatial pool followed by a temporal pool. */
const splitMaxPool3d: RewritePass = (node) => {
  if (node.op !== "maxPool" || !has3dWindow(node)) return node;
  const poolAxes = (x: Node, axes: number[]): Node => {
    const window = restrictWindowToAxes(node, axes);
    return maxPool(x, node.same ? { ...window, padding: "same" } : window);
  };
  return poolAxes(poolAxes(node.inputs[0], [1, 2]), [0]);
};

/** Converts an `affine` node to a depthwise 1×1 convolution, for which runtimes have an int8 kernel. */
export const convertAffineToConv: RewritePass = (node, weights) => {
  if (node.op !== "affine") return node;
  const [x] = node.inputs;
  const { scale, shift } = getNodeWeights(node, weights);
  const createDepthwiseConv = (input: Node): Node => createPointwiseConv(input, scale.reshape(-1, 1), shift, weights);
  if (x.shape.length > 2) return createDepthwiseConv(x);
  return reshape(createDepthwiseConv(reshape(x, channelsOf(x), 1)), channelsOf(x));
};

/**
 * Converts a pointwise convolution at the graph's output to a linear layer. Quantized activations arrive channels-last,
 * which MatMul accepts, whereas a float Conv needs a transpose.
 */
export function convertHeadToLinear(module: GraphModule): GraphModule {
  const weights = { ...module.weights };
  const graph = mapValues(module.graph, (node) => {
    if (!isUngroupedPointwiseConv(node) || node.shape.length !== 4) return node;
    const convWeights = getNodeWeights(node, weights);
    const linearWeights = { ...convWeights, weight: convWeights.weight.reshape(channelsOf(node), -1) };
    return replaceNodeWeights({ op: "linear", inputs: node.inputs, shape: node.shape }, linearWeights, weights);
  });
  return { graph, weights };
}

/** The folded graph of a model's prediction output, with the metadata that the ONNX file stores. */
export interface ExportModule extends GraphModule {
  readonly card: ModelCard;
  readonly fingerprint: string;
}

/** The tensors of the result belong to the caller's scope. */
export function prepareForExport({ card, graph, weights }: Model): ExportModule {
  const predictionGraph = selectOutputs(graph, [getPredictionOutput(card)]);
  const folded = foldGraph(predictionGraph, weights, { device: "cpu", precision: "float32" });
  const passes = [removeRedundantReshape, mergeParallelPointwiseConvs];
  // Splitting a pool adds transposes, which pay off only if no 3D operator remains.
  const has3dConv = listNodes(predictionGraph).some((node) => node.op === "conv" && has3dWindow(node));
  if (!has3dConv) passes.push(splitMaxPool3d);
  return { ...passes.reduce(runRewritePass, folded), card, fingerprint: fingerprintWeights(weights) };
}
