import { isSameShape } from "../../core/ndarray.js";
import { findFloat32Nodes, type Graph, type Layer, type Node, rewriteGraph } from "../../graph/graph.js";

/** A node whose fused ReLU may have an upper bound, as ReLU6 has. */
export type FusedNode = Node & { readonly reluLimit?: number };

const OPS_WITH_FUSED_RELU = new Set<Layer["op"]>(["conv", "batchNorm", "affine", "add"]);

/** The batch norm kernels neither broadcast a residual nor convert its dtype. */
function canFuseResidual(node: Node, residual: Node, hasMixedDtypes: boolean): boolean {
  if (node.inputs.length !== 1 || node.relu) return false;
  return node.op === "conv" || (node.op === "batchNorm" && isSameShape(node.shape, residual.shape) && !hasMixedDtypes);
}

function canFuseRelu6(node: Node, isSoleConsumer: readonly boolean[]): boolean {
  return node.op === "activation" && node.name === "relu6" && isSoleConsumer[0] && node.inputs[0].inputs.length === 1;
}

function fuseRelu6(producer: Node): FusedNode {
  return { ...producer, relu: true, reluLimit: 6 };
}

/**
 * Fuses each ReLU into the preceding layer, each ReLU6 into a preceding batch norm, and each addition into a
 * convolution or batch norm that produces one of its operands. The saved activation ranges of an int8 teacher are
 * indexed by the nodes of the result, so a new fusion must not change a folded graph.
 */
export function fuseGraph(graph: Graph): Graph {
  const float32Nodes = findFloat32Nodes(graph);
  return rewriteGraph(graph, (node, { original, isSoleConsumer }): FusedNode => {
    const [producer] = node.inputs;
    if (node.op === "relu" && isSoleConsumer[0] && OPS_WITH_FUSED_RELU.has(producer.op)) {
      return { ...producer, relu: true };
    }
    if (canFuseRelu6(node, isSoleConsumer) && producer.op === "batchNorm") return fuseRelu6(producer);
    if (node.op !== "add") return node;
    const hasMixedDtypes = float32Nodes.has(original.inputs[0]) !== float32Nodes.has(original.inputs[1]);
    const targetIndex = node.inputs.findIndex(
      (operand, index) => isSoleConsumer[index] && canFuseResidual(operand, node.inputs[1 - index], hasMixedDtypes),
    );
    if (targetIndex < 0) return node;
    const target = node.inputs[targetIndex];
    return { ...target, inputs: [target.inputs[0], node.inputs[1 - targetIndex]] };
  });
}

/**
 * For training, moves the bias of a convolution to the batch norm that follows it, as `inputBias`. The norm subtracts
 * the batch mean, so the bias only shifts the running mean, and has no gradient.
 */
export function deferConvBiases(graph: Graph): Graph {
  return rewriteGraph(graph, (node, { isSoleConsumer }) => {
    const [conv] = node.inputs;
    if (node.op !== "batchNorm" || conv.op !== "conv" || conv.relu || !isSoleConsumer[0]) return node;
    const { bias, ...weights } = conv.weights ?? {};
    if (!bias) return node;
    return {
      ...node,
      inputs: node.inputs.with(0, { ...conv, weights }),
      weights: { ...node.weights, inputBias: bias },
    };
  });
}

/** For inference, fuses each ReLU6 into a preceding float convolution that oneDNN or a GPU runs. */
export function fuseConvRelu6(graph: Graph): Graph {
  return rewriteGraph(graph, (node, { isSoleConsumer }) => {
    const [conv] = node.inputs;
    const isFusable = canFuseRelu6(node, isSoleConsumer) && conv.op === "conv" && !conv.tiled && !conv.int8;
    return isFusable ? fuseRelu6(conv) : node;
  });
}
