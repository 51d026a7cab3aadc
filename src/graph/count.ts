import { sum } from "../core/math.js";
import { countElements, type Shape } from "../core/ndarray.js";
import { type Graph, type Layer, listNodes, listWeights, type Node } from "./graph.js";
import { computeOutputSize } from "./window.js";

/** Counts the trainable parameters. Buffers, such as running statistics, are excluded. */
export function countParameters(graph: Graph): number {
  return sum(listWeights(graph).map(({ shape, statistic }) => (statistic ? 0 : countElements(shape))));
}

/** Returns the output shape of `node` for one sample, [1, C, …], if its first input has `inputShape`. */
function inferSampleShape(node: Node, inputShape: Shape): Shape {
  const resolveShape = (frameCount: number): Shape =>
    node.shape.with(0, 1).map((size) => (Number.isNaN(size) ? frameCount : size));
  if ("kernel" in node) return resolveShape(computeOutputSize(inputShape.slice(2), node)[0]);
  if (node.op === "reshape") return resolveShape(countElements(inputShape) / countElements(resolveShape(1)));
  if (node.op === "loop") return resolveShape(Math.ceil(node.frames / inputShape[2]) * inputShape[2]);
  return resolveShape(inputShape[2]);
}

/** Returns the output shape of each node for one sample. `frameCount` resolves a symbolic time axis. */
export function inferSampleShapes(graph: Graph, frameCount: number): Map<Node, Shape> {
  const shapes = new Map<Node, Shape>();
  for (const node of listNodes(graph)) {
    shapes.set(node, inferSampleShape(node, shapes.get(node.inputs[0]) ?? [1, 1, frameCount]));
  }
  return shapes;
}

const OPS_WITH_MACS = new Set<Layer["op"]>(["conv", "linear", "windowAttention"]);

/**
 * Counts the multiply-accumulate operations (MACs) of the convolutions and linear layers in the forward pass of one
 * sample. `frameCount` resolves a symbolic time axis. As in published counts, part-wise heads and products of two
 * activations are excluded.
 */
export function countMacs(graph: Graph, frameCount = 30, shouldCount = (_node: Node): boolean => true): number {
  const shapes = inferSampleShapes(graph, frameCount);
  const macCounts = [...shapes].map(([node, outputShape]) => {
    if (!OPS_WITH_MACS.has(node.op) || !node.weights || !shouldCount(node)) return 0;
    // A transposed convolution applies its weight once per input position.
    const shape = node.op === "conv" && node.transposed ? (shapes.get(node.inputs[0]) as Shape) : outputShape;
    return countElements(node.weights.weight.shape) * countElements(shape.slice(2));
  });
  return sum(macCounts);
}
