import { mapValues } from "../core/collections.js";
import { formatSuggestion, UserError } from "../core/errors.js";
import type { DType, Shape } from "../core/ndarray.js";

// The file of a custom model stores its nodes as JSON, so every `op`, attribute and weight role is a stored name.

/** A size that is known only at run time, such as the batch size. Arithmetic on it stays symbolic. */
export const SYMBOLIC = Number.NaN;

/** Replaces each symbolic size with −1, which a reshape operator infers. */
export function toReshapeSizes(sizes: Shape): number[] {
  return sizes.map((size) => (Number.isNaN(size) ? -1 : size));
}

/**
 * How a weight is initialized. `uniform` is the bound, `xavier` is the gain of Xavier uniform initialization, and
 * `normal` is the standard deviation. With `identity`, a convolution returns its input. `values` are in row-major order.
 */
export type Initializer =
  | { constant: number }
  | { uniform: number }
  | { xavier: number }
  | { normal: number; mean?: number }
  | { identity: true }
  | { values: readonly number[] };

/** Declares a tensor of a layer. Keys follow the reference implementations, so that their files load unchanged. */
export interface WeightSpec {
  readonly key: string;
  readonly shape: Shape;
  readonly init: Initializer;
  /** Marks a buffer in PyTorch's sense, such as a running mean: training updates it without gradients. */
  readonly statistic?: boolean;
}

/** The geometry of a convolution or pooling layer. Each list has one value per spatial axis. */
export interface SlidingWindow {
  readonly kernel: readonly number[];
  readonly stride: readonly number[];
  readonly padding: readonly number[];
  /**
   * Selects TensorFlow's SAME padding instead of `padding`: the output size is ⌈size / stride⌉, and an odd total
   * padding puts its extra element at the end.
   */
  readonly same?: boolean;
}

/** The negative slope of `leakyRelu` is 0.01, and `gelu` is the exact form. */
export type Activation = "relu6" | "leakyRelu" | "gelu" | "sigmoid";

/** A convolution. If the node has a second input, that residual is added to the result. */
interface ConvLayer extends SlidingWindow {
  op: "conv";
  groups: number;
  transposed: boolean;
  /** The weight is prepacked in oneDNN's layout. */
  packed?: boolean;
  /** The weight is prepacked for the tiled kernels in native/. */
  tiled?: boolean;
  /** The weight is int8, the input is uint8 with the zero point `zero`, and the output has the dtype `gives`. */
  int8?: { zero: number; gives: DType };
}

export type Layer =
  | { op: "input" | "relu" | "add" | "subtract" | "multiply" | "linear" | "reshape" }
  /** Upcasts bfloat16 to float32. Every node that depends on it computes in float32. */
  | { op: "widen" }
  | { op: "activation"; name: Activation }
  | ConvLayer
  | { op: "batchNorm"; epsilon: number; momentum: number }
  /** A per-channel scale and shift: a frozen batch norm or, with `toBytes`, a quantization to uint8. */
  | { op: "affine"; toBytes?: boolean }
  | { op: "layerNorm"; epsilon: number }
  /** A separate linear layer for each part. `unitColumns` L2-normalizes the columns of the weight. */
  | { op: "partLinear"; unitColumns: boolean }
  /** L2 normalization: divides the channels at each position by max(L2 norm, 1e-12). */
  | { op: "unitLength" }
  /** Includes the projection to queries, keys and values, whose bias also applies to padded positions. */
  | { op: "windowAttention"; window: Shape; shift: Shape }
  /** Global attention. The inputs are the queries, keys and values. */
  | { op: "attention"; heads: number }
  /** Adds position embeddings. Row 0 of the table is added at every position, and row i + 1 at position i. */
  | { op: "positions" }
  | ({ op: "maxPool" | "averagePool" } & SlidingWindow)
  | { op: "reduce"; by: "max" | "mean"; axis: number }
  /** Generalized mean (GeM) pooling, with the input clamped to at least `floor`. */
  | { op: "powerMean"; floor: number }
  | { op: "slice"; axis: number; start: number; end: number }
  | { op: "concat"; axis: number }
  /** Repeats a clip along time until it has at least `frames` frames. */
  | { op: "loop"; frames: number }
  /** Delays a clip by `offset` frames, or advances it if `offset` is negative. Vacated frames are zero. */
  | { op: "shiftFrames"; offset: number }
  /** Sums K learned V × V adjacency matrices, each applied to its own group of channels. */
  | { op: "aggregateJoints" }
  | { op: "resize"; mode: "nearest" | "bilinear"; alignCorners: boolean }
  | { op: "dropout"; key: string; rate: number; wholeSamples?: boolean };

/** A layer applied to other nodes. Shapes are [batch, channels, …]; clips are [B, C, T, H, W]. */
export type Node = Layer & {
  readonly inputs: readonly Node[];
  readonly shape: Shape;
  /** The layer's weights by role, such as "weight" or "bias". */
  readonly weights?: Readonly<Record<string, WeightSpec>>;
  /** Set by `fuseGraph`: the layer applies a ReLU to its result. */
  readonly relu?: boolean;
};

export type OpNode<Op extends Layer["op"]> = Node & { op: Op };

/** A graph maps output names to nodes. It contains every node that an output depends on. */
export type Graph = Readonly<Record<string, Node>>;

/** Returns the nodes of `graph` in topological order. */
export function listNodes(graph: Graph): Node[] {
  const orderedNodes = new Set<Node>();
  const visitNode = (node: Node): void => {
    if (orderedNodes.has(node)) return;
    node.inputs.forEach(visitNode);
    orderedNodes.add(node);
  };
  Object.values(graph).forEach(visitNode);
  return [...orderedNodes];
}

/** Returns the weights of `graph`. A weight that several nodes share is listed once. */
export function listWeights(graph: Graph): WeightSpec[] {
  const weights = listNodes(graph).flatMap((node) => Object.values(node.weights ?? {}));
  return [...new Map(weights.map((weight) => [weight.key, weight])).values()];
}

/** Returns the nodes that compute in float32 even when the network's precision is bfloat16. */
export function findFloat32Nodes(graph: Graph): Set<Node> {
  const float32Nodes = new Set<Node>();
  for (const node of listNodes(graph)) {
    if (node.op === "widen" || node.inputs.some((input) => float32Nodes.has(input))) float32Nodes.add(node);
  }
  return float32Nodes;
}

/** A final `*` in `pattern` matches an index: "heatmaps.*" matches "heatmaps.0", "heatmaps.1" and so on. */
export function matchesOutputPattern(pattern: string, outputName: string): boolean {
  return outputName === pattern || outputName.replace(/\d+$/, "*") === pattern;
}

/** Returns the subgraph whose outputs match `patterns`; see `matchesOutputPattern`. */
export function selectOutputs(graph: Graph, patterns: readonly string[]): Graph {
  const outputNames = Object.keys(graph);
  const selectedNames = patterns.flatMap((pattern) => {
    const matches = outputNames.filter((name) => matchesOutputPattern(pattern, name));
    if (matches.length > 0) return matches;
    throw new UserError(`The model has no output "${pattern}". ${formatSuggestion(pattern, outputNames)}`);
  });
  return Object.fromEntries(selectedNames.map((name) => [name, graph[name]]));
}

/** Describes a node as it is in the graph that is being rewritten. */
export interface RewriteContext {
  readonly original: Node;
  /** For each input, whether this node is its only consumer, so that the two can be merged. */
  readonly isSoleConsumer: readonly boolean[];
}

/**
 * Rebuilds `graph` in topological order. `replaceNode` receives a copy of each node whose inputs are already
 * rewritten, and returns its replacement.
 */
export function rewriteGraph(graph: Graph, replaceNode: (node: Node, context: RewriteContext) => Node): Graph {
  const nodes = listNodes(graph);
  const useCounts = new Map<Node, number>();
  for (const usedNode of [...nodes.flatMap((node) => node.inputs), ...Object.values(graph)]) {
    useCounts.set(usedNode, (useCounts.get(usedNode) ?? 0) + 1);
  }
  const replacements = new Map<Node, Node>();
  const getReplacement = (node: Node): Node => replacements.get(node) as Node;
  for (const node of nodes) {
    const isSoleConsumer = node.inputs.map((input) => useCounts.get(input) === 1);
    const copy = { ...node, inputs: node.inputs.map(getReplacement) };
    replacements.set(node, replaceNode(copy, { original: node, isSoleConsumer }));
  }
  return mapValues(graph, getReplacement);
}
