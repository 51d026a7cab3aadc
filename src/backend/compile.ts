// Lowers a graph to an execution plan: a list of instructions whose fusions and kernels are chosen for one target.

import { type Graph, listNodes, type Node } from "../graph/graph.js";
import { hasUnitKernel } from "../graph/window.js";
import type { Tensors } from "../torch/tensor.js";
import { createChainKernel } from "./kernels/conv-chain.js";
import { type Kernel, type Target, usesSyncBatchNorm } from "./kernels/kernel.js";
import { selectKernel } from "./operators.js";
import { type ConvChain, findConvChains } from "./passes/chains.js";
import { deferConvBiases, fuseConvRelu6, fuseGraph } from "./passes/fuse.js";
import { getNodeWeights } from "./passes/rewrite.js";

export interface Instruction {
  /** The node whose value the kernel returns. */
  readonly node: Node;
  readonly inputs: readonly Node[];
  readonly kernel: Kernel;
  /** The inputs that no later instruction reads. */
  readonly deadInputs: readonly Node[];
}

export interface ExecutionPlan {
  readonly instructions: readonly Instruction[];
  readonly outputs: Graph;
}

const VIEW_OPS = new Set<Node["op"]>(["input", "widen", "reshape", "slice", "dropout"]);

/** Whether the output of `node` may share memory with its input. */
function isView(node: Node): boolean {
  return VIEW_OPS.has(node.op) || ("kernel" in node && !node.weights && hasUnitKernel(node));
}

/** Returns the residual input that the kernel of `node` overwrites with its result, if any. */
function findOverwrittenResidual(node: Node): Node | undefined {
  return node.op === "conv" && (node.packed || node.int8) ? node.inputs[1] : undefined;
}

/** Lowers `graph` as it is, to one instruction for each of `chains` and one for every other node. */
export function lowerGraph(
  graph: Graph,
  weights: Tensors,
  target: Target,
  chains: readonly ConvChain[] = [],
): ExecutionPlan {
  const chainsByOutput = new Map(chains.map((chain) => [chain.output, chain]));
  const chainedNodes = new Set<Node>(chains.flatMap(({ links }) => links.flatMap(({ conv, norm }) => [conv, norm])));
  const nodes = listNodes(graph).filter((node) => chainsByOutput.has(node) || !chainedNodes.has(node));
  const getInputs = (node: Node): readonly Node[] => chainsByOutput.get(node)?.inputs ?? node.inputs;
  const lastConsumers = new Map(nodes.flatMap((node) => getInputs(node).map((input) => [input, node])));
  for (const output of Object.values(graph)) lastConsumers.delete(output);
  const aliasedNodes = new Set(nodes.filter(isView).flatMap((view) => [view, ...view.inputs]));

  const instructions = nodes.map((node): Instruction => {
    const inputs = getInputs(node);
    const deadInputs = inputs.filter((input) => lastConsumers.get(input) === node);
    const chain = chainsByOutput.get(node);
    const kernel = chain
      ? createChainKernel(chain, weights)
      : selectKernel(node, getNodeWeights(node, weights), target);
    const residual = findOverwrittenResidual(node);
    if (residual && (!deadInputs.includes(residual) || aliasedNodes.has(residual) || residual === inputs[0])) {
      return { node, inputs, deadInputs, kernel: ([x, addend]) => kernel([x, addend.clone()]) };
    }
    return { node, inputs, deadInputs, kernel };
  });
  return { instructions, outputs: graph };
}

/** Applies the fusions that `target` supports to `graph`, and lowers the result. */
export function compileGraph(graph: Graph, weights: Tensors, target: Target): ExecutionPlan {
  const { training, epilogueKernels, isObserved } = target;
  let fusedGraph = fuseGraph(graph);
  if (training && epilogueKernels && !usesSyncBatchNorm(target)) fusedGraph = deferConvBiases(fusedGraph);
  if (!training && !isObserved) fusedGraph = fuseConvRelu6(fusedGraph);
  return lowerGraph(fusedGraph, weights, target, findConvChains(fusedGraph, target));
}
