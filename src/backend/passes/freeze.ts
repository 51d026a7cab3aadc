import { mapValues } from "../../core/collections.js";
import { findFloat32Nodes, type Graph, listWeights, type Node } from "../../graph/graph.js";
import type { NamedArrays } from "../../graph/weights.js";
import { capabilities, type Hardware, releaseFreeMemory } from "../../torch/device.js";
import { scope } from "../../torch/scope.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { packOneDnnWeight } from "../kernels/conv.js";
import { canUseTiledConv, hasEnoughTiles, packTiledWeight } from "../kernels/conv-tiled.js";
import { Network } from "../network.js";
import { foldGraph } from "./fold.js";
import { fuseGraph } from "./fuse.js";
import { quantizeGraph } from "./quantize.js";
import { getNodeWeights, replaceNodeWeights, runRewritePass } from "./rewrite.js";

/** Returns a copy of `node` whose weights have the dtype and the memory layout that its kernel requires. */
function prepackWeights(node: Node, weights: Tensors, hardware: Hardware): Node {
  if (!node.weights || node.op === "affine" || "tiled" in node) return node;
  const { device, precision } = hardware;
  const nodeWeights = getNodeWeights(node, weights);
  const isInt8 = "int8" in node;
  const isLargeEnough = precision !== "float32" || hasEnoughTiles(node.shape.with(0, 1));
  if (node.op === "conv" && !isInt8 && isLargeEnough && canUseTiledConv(node, hardware)) {
    const weight = packTiledWeight(node, nodeWeights.weight, precision);
    return replaceNodeWeights({ ...node, tiled: true }, { ...nodeWeights, weight }, weights);
  }
  const castWeights = isInt8 ? nodeWeights : mapValues(nodeWeights, (weight) => weight.to(precision).channelsLast());
  const isNativePrecision = precision === "float32" || (precision === "bfloat16" && capabilities.cpuBfloat16);
  // oneDNN's int8 operators accept only prepacked weights, even where the other layers emulate bfloat16.
  const shouldPack = device === "cpu" && capabilities.oneDnn && (isInt8 || isNativePrecision);
  if (shouldPack && node.op === "conv" && !node.transposed && node.kernel.length > 1) {
    const weight = packOneDnnWeight(node, castWeights);
    return replaceNodeWeights({ ...node, packed: true }, { ...castWeights, weight }, weights);
  }
  // The fused epilogue of a convolution on a GPU takes a float32 bias.
  const keepsBias = node.op === "conv" && nodeWeights.bias && device.startsWith("cuda");
  return replaceNodeWeights(node, { ...castWeights, ...(keepsBias && { bias: nodeWeights.bias }) }, weights);
}

/**
 * Creates an inference-only network: batch norm is folded, and each weight is cast and prepacked once. With
 * `activationRanges`, one for each node of the float network, the ungrouped convolutions run in int8.
 */
export function freezeNetwork(
  graph: Graph,
  arrays: NamedArrays,
  hardware: Hardware,
  activationRanges?: readonly Tensor[],
): Network {
  const network = scope(() => {
    const folded = foldGraph(graph, arrays, hardware);
    const fused = { ...folded, graph: fuseGraph(folded.graph) };
    const module = activationRanges ? quantizeGraph(fused, activationRanges, hardware.precision) : fused;
    const float32Nodes = findFloat32Nodes(module.graph);
    const prepacked = runRewritePass(module, (node, weights, { original }) =>
      float32Nodes.has(original) ? node : prepackWeights(node, weights, hardware),
    );
    const usedWeights = listWeights(prepacked.graph).map(({ key }) => [key, prepacked.weights[key]]);
    return new Network(prepacked.graph, Object.fromEntries(usedWeights), hardware);
  });
  releaseFreeMemory();
  return network;
}
