import { getNodeWeights, replaceNodeWeights, runRewritePass } from "../../backend/passes/rewrite.js";
import { mean, range } from "../../core/math.js";
import type { NdArray } from "../../core/ndarray.js";
import { type Graph, listNodes, type Node } from "../../graph/graph.js";
import { channelsOf } from "../../graph/layers.js";
import { withoutGradients } from "../../torch/autograd.js";
import { tensor } from "../../torch/functional.js";
import type { Tensor } from "../../torch/tensor.js";
import type { ExportModule } from "../export/simplify.js";
import { computeActivations } from "./calibration.js";
import { createConsumerLookup, getQuantizationPoint } from "./node-properties.js";

/** This bounds the gain of a channel, since other data may exceed its calibrated magnitude. */
const MIN_RELATIVE_MAGNITUDE = 1 / 32;
/**
 * A channel's gain is its relative magnitude to the power −exponent. Scaling an input channel up shrinks its weights,
 * which then quantize less precisely unless the convolution is depthwise, so other convolutions equalize only partly.
 */
const EQUALIZATION_EXPONENTS = { depthwise: 1, other: 0.5 };

const SCALE_EQUIVARIANT_OPS = new Set<Node["op"]>([
  "relu",
  "add",
  "subtract",
  "maxPool",
  "averagePool",
  "resize",
  "loop",
]);

/** Whether scaling one channel of every input of `node` only scales that channel of its output. */
function isScaleEquivariant(node: Node): boolean {
  if ("axis" in node) return node.axis > 1;
  return SCALE_EQUIVARIANT_OPS.has(node.op) || (node.op === "activation" && node.name === "leakyRelu");
}

const isDepthwise = (node: Node): boolean => node.weights?.weight.shape[1] === 1;
const canAbsorbScale = (node: Node): boolean => node.op === "conv" && !node.transposed;

/**
 * Returns the groups of nodes whose outputs share their channels, such as a residual stream, and that only
 * convolutions produce and consume.
 */
function findScalableGroups(graph: Graph): Node[][] {
  const getConsumers = createConsumerLookup(graph);
  const visitedNodes = new Set<Node>();
  const groups: Node[][] = [];
  for (const startNode of listNodes(graph)) {
    if (visitedNodes.has(startNode)) continue;
    const group = new Set([startNode]);
    for (const node of group) {
      visitedNodes.add(node);
      const linkedInputs = isScaleEquivariant(node) ? node.inputs : [];
      for (const neighbor of [...linkedInputs, ...getConsumers(node).filter(isScaleEquivariant)]) group.add(neighbor);
    }
    groups.push([...group]);
  }
  const outputs = Object.values(graph);
  const isScalable = (node: Node): boolean =>
    !outputs.includes(node) &&
    [node, ...getConsumers(node)].every((layer) => isScaleEquivariant(layer) || canAbsorbScale(layer));
  return groups.filter((group) => group.every(isScalable));
}

/** Returns, for each of `nodes`, the largest magnitude of each channel as a fraction of the largest of all channels. */
function computeChannelMagnitudes(
  module: ExportModule,
  nodes: readonly Node[],
  batches: readonly NdArray[],
): Map<Node, number[]> {
  const magnitudes = nodes.map((node) => range(channelsOf(node)).fill(Number.MIN_VALUE));
  const readChannelMaxima = (x: Tensor): number[] => x.abs().max(range(x.shape.length).toSpliced(1, 1)).numbers();
  for (const pixels of batches) {
    const batchMaxima = withoutGradients(() => computeActivations(module, nodes, pixels).map(readChannelMaxima));
    for (const [index, maxima] of batchMaxima.entries()) {
      magnitudes[index] = maxima.map((value, channel) => Math.max(value, magnitudes[index][channel]));
    }
  }
  return new Map(
    nodes.map((node, index) => {
      const maxMagnitude = Math.max(...magnitudes[index]);
      return [node, magnitudes[index].map((magnitude) => magnitude / maxMagnitude)];
    }),
  );
}

/** Returns the per-channel gain, [C], for the output of each node that is rescaled. */
function computeChannelGains(module: ExportModule, batches: readonly NdArray[]): Map<Node, Tensor> {
  const getConsumers = createConsumerLookup(module.graph);
  const groups = findScalableGroups(module.graph);
  const observedNodes = groups.flat().filter((node) => getQuantizationPoint(node, getConsumers) === node);
  const magnitudesByNode = computeChannelMagnitudes(module, observedNodes, batches);
  const gains = new Map<Node, Tensor>();
  for (const group of groups) {
    const nodeMagnitudes = group.map((node) => magnitudesByNode.get(node)).filter((entry) => entry !== undefined);
    const meanMagnitudes = range(channelsOf(group[0])).map((channel) =>
      mean(nodeMagnitudes.map((magnitudes) => magnitudes[channel])),
    );
    const consumerConvs = group.flatMap(getConsumers).filter(canAbsorbScale);
    const exponent = mean(
      consumerConvs.map((node) => EQUALIZATION_EXPONENTS[isDepthwise(node) ? "depthwise" : "other"]),
    );
    const gain = tensor(meanMagnitudes.map((magnitude) => Math.max(magnitude, MIN_RELATIVE_MAGNITUDE) ** -exponent));
    for (const node of group) gains.set(node, gain);
  }
  return gains;
}

/**
 * Cross-layer equalization: returns an equivalent module in which the channels with small magnitudes are scaled up.
 * Activations are quantized per tensor, so those channels would otherwise use only a few quantization levels.
 */
export function equalizeChannels(module: ExportModule, batches: readonly NdArray[]): ExportModule {
  const gains = computeChannelGains(module, batches);
  const equalized = runRewritePass(module, (node, weights, { original }) => {
    if (node.op !== "conv" || node.transposed) return node;
    const outputGain = gains.get(original);
    const inputGain = gains.get(original.inputs[0]);
    const { weight, bias } = getNodeWeights(node, weights);
    const [outputChannels, channelsPerGroup] = weight.shape;
    const scaledWeight = weight
      .reshape(node.groups, outputChannels / node.groups, channelsPerGroup, -1)
      .mul(outputGain?.reshape(node.groups, -1, 1, 1) ?? 1)
      .div(inputGain?.reshape(node.groups, 1, -1, 1) ?? 1)
      .reshape(...weight.shape);
    return replaceNodeWeights(
      node,
      { weight: scaledWeight, ...(bias && { bias: bias.mul(outputGain ?? 1) }) },
      weights,
    );
  });
  return { ...module, ...equalized };
}
