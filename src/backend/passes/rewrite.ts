// Helpers for passes that rewrite a graph together with its weights.

import { mapValues } from "../../core/collections.js";
import { type Graph, type Node, type RewriteContext, rewriteGraph, type WeightSpec } from "../../graph/graph.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";

/** A graph with its weight tensors, as in `torch.fx`. It is the input and the output of a pass. */
export interface GraphModule {
  readonly graph: Graph;
  readonly weights: Tensors;
}

/** Returns the weight tensors of `node` by role. */
export function getNodeWeights(node: Node, weights: Tensors): Tensors {
  return mapValues(node.weights ?? {}, ({ key }) => weights[key]);
}

/**
 * Returns a copy of `node` that uses `nodeWeights`. They are added to `moduleWeights` under new keys, because other
 * nodes may share the old keys.
 */
export function replaceNodeWeights(node: Node, nodeWeights: Tensors, moduleWeights: Tensors): Node {
  const registerWeight = (weight: Tensor): WeightSpec => {
    const key = `derived.${weight.handle}`;
    moduleWeights[key] = weight;
    return { key, shape: weight.shape, init: { constant: 0 } };
  };
  return { ...node, weights: mapValues(nodeWeights, registerWeight) };
}

/** Returns the replacement for `node`. It may add tensors to `weights`. */
export type RewritePass = (node: Node, weights: Tensors, context: RewriteContext) => Node;

export function runRewritePass(module: GraphModule, pass: RewritePass): GraphModule {
  const weights = { ...module.weights };
  return { graph: rewriteGraph(module.graph, (node, context) => pass(node, weights, context)), weights };
}
