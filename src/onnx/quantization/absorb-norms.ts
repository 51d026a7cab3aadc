import { getNodeWeights, replaceNodeWeights, runRewritePass } from "../../backend/passes/rewrite.js";
import { isSameShape, type NdArray } from "../../core/ndarray.js";
import { type Graph, listNodes, type Node, type SlidingWindow } from "../../graph/graph.js";
import { channelsOf, isUngroupedConv } from "../../graph/layers.js";
import { withoutGradients } from "../../torch/autograd.js";
import { full, total } from "../../torch/functional.js";
import type { Tensor } from "../../torch/tensor.js";
import type { ExportModule } from "../export/simplify.js";
import { computeActivations } from "./calibration.js";
import { type ConsumerLookup, createConsumerLookup } from "./node-properties.js";

const isPadded = ({ padding, same }: SlidingWindow): boolean => Boolean(same) || padding.some(Boolean);

/** Whether adding a constant to one channel of an input of `node` only adds it to that channel of the output. */
function propagatesOffset(node: Node): boolean {
  if (node.op === "add") return node.inputs.every(({ shape }) => isSameShape(shape, node.shape));
  return node.op === "resize" || (node.op === "maxPool" && !isPadded(node));
}

/** Returns the nodes whose output may have a per-channel offset, because every layer that it reaches can cancel it. */
function findOffsetTolerantNodes(graph: Graph): Set<Node> {
  const getConsumers = createConsumerLookup(graph);
  const outputs = Object.values(graph);
  const tolerantNodes = new Set<Node>();
  const acceptsOffset = (consumer: Node): boolean =>
    consumer.op === "affine" ||
    (isUngroupedConv(consumer) && !isPadded(consumer as SlidingWindow)) ||
    (propagatesOffset(consumer) && tolerantNodes.has(consumer));
  for (const node of listNodes(graph).reverse()) {
    if (!outputs.includes(node) && getConsumers(node).every(acceptsOffset)) tolerantNodes.add(node);
  }
  return tolerantNodes;
}

/** Returns the path from `node` back to a convolution whose bias offsets only that path, or an empty list. */
function findPathToBias(node: Node, getConsumers: ConsumerLookup): Node[] {
  if (isUngroupedConv(node)) return [node];
  const exclusiveInputs = propagatesOffset(node) ? node.inputs.filter((input) => getConsumers(input).length === 1) : [];
  const path = exclusiveInputs.map((input) => findPathToBias(input, getConsumers)).find(({ length }) => length > 0);
  return path ? [node, ...path] : [];
}

/** Maps each `affine` node that could be removed to the offset, shift / scale, that its input would then need. */
function findAbsorbableNorms(module: ExportModule, pixels: NdArray): Map<Node, Tensor> {
  const getConsumers = createConsumerLookup(module.graph);
  const tolerantNodes = findOffsetTolerantNodes(module.graph);
  const isReluBeforeConvs = (node: Node): boolean =>
    node.op === "relu" && getConsumers(node).length > 0 && getConsumers(node).every(isUngroupedConv);
  const norms = listNodes(module.graph).filter(
    (node) => node.op === "affine" && tolerantNodes.has(node.inputs[0]) && getConsumers(node).every(isReluBeforeConvs),
  );
  const normInputs = norms.map(({ inputs }) => inputs[0]);
  const inputMagnitudes = withoutGradients(() =>
    computeActivations(module, normInputs, pixels).map((x) => x.abs().max().item()),
  );
  const requiredOffsets = new Map<Node, Tensor>();
  for (const [index, norm] of norms.entries()) {
    const { scale, shift } = getNodeWeights(norm, module.weights);
    const offset = shift.div(scale);
    const hasPositiveScale = scale.le(0).sum().item() === 0;
    // An offset larger than the activations would use up most of their quantization range.
    if (hasPositiveScale && offset.abs().max().item() <= inputMagnitudes[index]) requiredOffsets.set(norm, offset);
  }
  return requiredOffsets;
}

/** Chooses the norms to remove, and returns the total offset that the output of each affected node then has. */
function assignOffsets(
  module: ExportModule,
  pixels: NdArray,
): { offsets: Map<Node, Tensor>; absorbedNorms: Set<Node> } {
  const getConsumers = createConsumerLookup(module.graph);
  const requiredOffsets = findAbsorbableNorms(module, pixels);
  const offsets = new Map<Node, Tensor>();
  const absorbedNorms = new Set<Node>();
  for (const node of listNodes(module.graph)) {
    const inputOffsets = propagatesOffset(node) ? node.inputs.flatMap((input) => offsets.get(input) ?? []) : [];
    if (inputOffsets.length > 0) offsets.set(node, total(inputOffsets));
    const norm = getConsumers(node).find((consumer) => requiredOffsets.has(consumer));
    const path = findPathToBias(node, getConsumers);
    if (!norm || path.length === 0) continue;
    const offsetChange = (requiredOffsets.get(norm) as Tensor).sub(offsets.get(node) ?? 0);
    for (const pathNode of path) offsets.set(pathNode, offsetChange.add(offsets.get(pathNode) ?? 0));
    absorbedNorms.add(norm);
  }
  return { offsets, absorbedNorms };
}

/**
 * Returns an equivalent module with fewer pre-activation batch norms, which in int8 cost as much as convolutions. For
 * s > 0, relu(s·x + b) = s·relu(x + b/s). So the following convolutions absorb s, and the residual stream carries the
 * offset b/s, which the last bias of each block sets for the next block.
 */
export function absorbNorms(module: ExportModule, pixels: NdArray): ExportModule {
  const { offsets, absorbedNorms } = assignOffsets(module, pixels);
  const rewritten = runRewritePass(module, (node, weights, { original }) => {
    if (absorbedNorms.has(original)) return node.inputs[0];
    const nodeWeights = getNodeWeights(node, weights);
    const [input] = original.inputs;
    const inputOffset = offsets.get(input);
    if (node.op === "affine" && inputOffset) {
      const shift = nodeWeights.shift.sub(nodeWeights.scale.mul(inputOffset));
      return replaceNodeWeights(node, { ...nodeWeights, shift }, weights);
    }
    const followsAbsorbedNorm = absorbedNorms.has(input?.inputs[0]);
    if (!isUngroupedConv(node) || !(inputOffset || followsAbsorbedNorm || offsets.has(original))) return node;
    const flatWeight = nodeWeights.weight.reshape(channelsOf(node), channelsOf(input), -1);
    const scale = followsAbsorbedNorm ? getNodeWeights(input.inputs[0], weights).scale.reshape(-1, 1) : 1;
    const bias = (nodeWeights.bias ?? full([channelsOf(node)], 0))
      .add(offsets.get(original) ?? 0)
      .sub(inputOffset ? flatWeight.sum([2]).matmul(inputOffset) : 0);
    const weight = flatWeight.mul(scale).reshape(...nodeWeights.weight.shape);
    return replaceNodeWeights(node, { weight, bias }, weights);
  });
  return { ...module, ...rewritten };
}
