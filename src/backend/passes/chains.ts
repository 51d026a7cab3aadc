// Finds the runs of convolutions and batch norms that native/kernels/cpu/conv-chain.cc trains as one operation.

import { type Graph, listNodes, type Node, type OpNode } from "../../graph/graph.js";
import { channelsOf } from "../../graph/layers.js";
import { isPointwise, lowerWindowTo2d, toFrameShape } from "../../graph/window.js";
import { isFrozenNorm, type Target, usesSyncBatchNorm } from "../kernels/kernel.js";

export interface ChainLink {
  readonly conv: OpNode<"conv">;
  readonly norm: OpNode<"batchNorm">;
}

export interface ConvChain {
  readonly links: readonly ChainLink[];
  /** The input of the first convolution, and the residual of the last norm if it has one. */
  readonly inputs: readonly Node[];
  /** The last norm. No other node of the chain has a consumer outside it. */
  readonly output: Node;
}

function isDepthwise3x3(node: OpNode<"conv">): boolean {
  const { kernel, stride, padding, clipView = toFrameShape } = lowerWindowTo2d(node);
  const isDepthwise = node.groups === channelsOf(node) && node.groups === channelsOf(node.inputs[0]);
  const hasSupportedWindow = `${kernel} ${padding}` === "3,3 1,1" && ["1,1", "2,2"].includes(stride.join());
  return isDepthwise && hasSupportedWindow && clipView === toFrameShape && !node.same;
}

function isChainableConv(node: Node): node is OpNode<"conv"> {
  if (node.op !== "conv" || node.transposed || node.relu || node.inputs.length > 1 || node.weights?.bias) return false;
  if (node.shape.length < 4 || channelsOf(node) % 8 > 0 || channelsOf(node.inputs[0]) % 8 > 0) return false;
  return node.groups === 1 ? isPointwise(node) : isDepthwise3x3(node);
}

/** The last norm runs the kernels of batch-norm.cc, which need a multiple of 16 elements in a batch of any size. */
function fillsWholeVectors({ shape }: Node): boolean {
  return shape.slice(2).some((size) => size % 2 === 0) || shape[1] % 16 === 0;
}

/** Returns the chains of a fused `graph`. Without a depthwise convolution, oneDNN's kernels are as fast. */
export function findConvChains(graph: Graph, target: Target): ConvChain[] {
  const { device, precision, training } = target;
  if (device !== "cpu" || precision !== "float32" || !training || usesSyncBatchNorm(target)) return [];
  const nodes = listNodes(graph);
  const uses = Map.groupBy([...nodes.flatMap((node) => node.inputs), ...Object.values(graph)], (node) => node);
  const hasOneConsumer = (node: Node): boolean => uses.get(node)?.length === 1;

  const chainsByOutput = new Map<Node, ConvChain>();
  for (const norm of nodes) {
    const [conv, ...residuals] = norm.inputs;
    if (norm.op !== "batchNorm" || isFrozenNorm(norm) || !isChainableConv(conv) || !hasOneConsumer(conv)) continue;
    const [input] = conv.inputs;
    const previous = hasOneConsumer(input) && input.inputs.length === 1 ? chainsByOutput.get(input) : undefined;
    if (previous) chainsByOutput.delete(input);
    const links = [...(previous?.links ?? []), { conv, norm }];
    chainsByOutput.set(norm, { links, inputs: [previous?.inputs[0] ?? input, ...residuals], output: norm });
  }
  return [...chainsByOutput.values()].filter(
    ({ links, output }) => links.some(({ conv }) => conv.groups > 1) && fillsWholeVectors(output),
  );
}
