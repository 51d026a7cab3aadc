// Classifies graph nodes by how they behave under int8 quantization.
import { findFloat32Nodes, type Graph, listNodes, type Node } from "../../graph/graph.js";

/** Returns `max` for a ReLU or ReLU6, which clamps its input to [0, max], and undefined for any other node. */
export function getClampMax(node: Node): number | undefined {
  if (node.op === "activation" && node.name === "relu6") return 6;
  return node.op === "relu" ? Number.POSITIVE_INFINITY : undefined;
}

const RANGE_PRESERVING_OPS = new Set<Node["op"]>(["maxPool", "resize", "slice", "reshape", "loop"]);

/** Whether the output of `node` stays within its input's range, so that it can run on uint8 without requantizing. */
export function preservesQuantParams(node: Node): boolean {
  const isMaxReduction = node.op === "reduce" && node.by === "max";
  return RANGE_PRESERVING_OPS.has(node.op) || getClampMax(node) !== undefined || isMaxReduction;
}

const OPS_WITH_INT8_KERNEL = new Set<Node["op"]>(["add", "multiply", "concat", "averagePool"]);

/** Whether ONNX Runtime has a kernel for `node` with uint8 inputs and a uint8 output. */
export function hasInt8Kernel(node: Node): boolean {
  if (node.op === "conv") return !node.transposed;
  return OPS_WITH_INT8_KERNEL.has(node.op) || (node.op === "activation" && node.name !== "gelu");
}

/** Returns the nodes that have `node` as an input. */
export type ConsumerLookup = (node: Node) => Node[];

export function createConsumerLookup(graph: Graph): ConsumerLookup {
  const edges = listNodes(graph).flatMap((consumer) => consumer.inputs.map((input) => ({ input, consumer })));
  const edgesByInput = Map.groupBy(edges, ({ input }) => input);
  return (node) => (edgesByInput.get(node) ?? []).map(({ consumer }) => consumer);
}

/** Returns the node whose range quantizes the output of `node`: its only consumer if that clamps, else `node`. */
export function getQuantizationPoint(node: Node, getConsumers: ConsumerLookup): Node {
  const consumers = getConsumers(node);
  return consumers.length === 1 && getClampMax(consumers[0]) && !getClampMax(node) ? consumers[0] : node;
}

/** Returns the nodes that never run in int8: those after a `widen`, and those from the last weighted layer on. */
export function findFloatOnlyNodes(graph: Graph): Set<Node> {
  const headNodes = new Set(Object.values(graph));
  for (const node of headNodes) {
    if (!node.weights) for (const input of node.inputs) headNodes.add(input);
  }
  return findFloat32Nodes(graph).union(headNodes);
}
