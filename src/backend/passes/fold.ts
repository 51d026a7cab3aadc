import { type Graph, listWeights } from "../../graph/graph.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { Hardware } from "../../torch/device.js";
import { copyToDevice } from "../../torch/functional.js";
import { computeL2Norm } from "../kernels/linear.js";
import { getFullPrecision } from "../network.js";
import { type GraphModule, getNodeWeights, type RewritePass, replaceNodeWeights, runRewritePass } from "./rewrite.js";

const removeDropout: RewritePass = (node) => (node.op === "dropout" ? node.inputs[0] : node);

/** L2-normalizes the weight columns of a `partLinear` node once, instead of in every forward pass. */
const foldColumnNormalization: RewritePass = (node, weights) => {
  if (node.op !== "partLinear" || !node.unitColumns) return node;
  const { weight } = getNodeWeights(node, weights);
  return replaceNodeWeights({ ...node, unitColumns: false }, { weight: weight.div(computeL2Norm(weight, 1)) }, weights);
};

/** Folds a batch norm into the preceding convolution or, where that is impossible, converts it to an `affine` node. */
const foldBatchNorm: RewritePass = (node, weights, { isSoleConsumer }) => {
  if (node.op !== "batchNorm") return node;
  const [producer] = node.inputs;
  const { weight, bias, mean, variance } = getNodeWeights(node, weights);
  const scale = weight.div(variance.add(node.epsilon).sqrt());
  const shift = bias.sub(mean.mul(scale));
  if (producer.op !== "conv" || !isSoleConsumer[0] || (producer.transposed && producer.groups > 1)) {
    return replaceNodeWeights({ op: "affine", inputs: [producer], shape: node.shape }, { scale, shift }, weights);
  }

  const convWeights = getNodeWeights(producer, weights);
  const outputChannelAxis = producer.transposed ? 1 : 0;
  const scaleShape = convWeights.weight.shape.map((_, axis) => (axis === outputChannelAxis ? -1 : 1));
  const foldedWeights = {
    weight: convWeights.weight.mul(scale.reshape(...scaleShape)),
    bias: convWeights.bias ? convWeights.bias.mul(scale).add(shift) : shift,
  };
  return replaceNodeWeights(producer, foldedWeights, weights);
};

/** Returns a module that equals `graph` in inference mode, and has no batch norm or dropout nodes. */
export function foldGraph(graph: Graph, arrays: NamedArrays, { device, precision }: Hardware): GraphModule {
  const dtype = getFullPrecision(precision);
  const weights = Object.fromEntries(
    listWeights(graph).map(({ key }) => [key, copyToDevice(arrays[key], device).to(dtype)]),
  );
  return [removeDropout, foldColumnNormalization, foldBatchNorm].reduce(runRewritePass, { graph, weights });
}
