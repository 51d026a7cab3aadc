import { countElements } from "../../core/ndarray.js";
import type { Node, OpNode } from "../../graph/graph.js";
import { withBackward, withoutGradients } from "../../torch/autograd.js";
import { fusedQuantize } from "../../torch/cpu-operators.js";
import { addcmul, full, stack, zerosLike } from "../../torch/functional.js";
import type { NormKernels } from "../../torch/fused-kernels.js";
import * as F from "../../torch/nn-functional.js";
import type { ProcessGroup } from "../../torch/process-group.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { applyEpilogue, applyFusedRelu, getClampBounds } from "./elementwise.js";
import { isFrozenNorm, type Kernel, type Target, usesSyncBatchNorm } from "./kernel.js";
import { broadcastChannels } from "./layout.js";

type BatchNormNode = OpNode<"batchNorm">;

/** The backward pass of `batchNormForward`. `saved` holds its input, its statistics and its output. */
export function backpropagateBatchNorm(
  kernels: NormKernels,
  node: Node,
  outputGradient: Tensor,
  [input, statistics, output]: Tensor[],
): { inputGradient: Tensor; residualGradients: Tensor[]; parameterGradients: Tensor[] } {
  const hasResidual = node.inputs.length > 1;
  const saved = { input, statistics, output: hasResidual && node.relu ? output : undefined };
  const gradients = kernels.batchNormBackward(outputGradient, saved, getClampBounds(node));
  const residualGradients = hasResidual ? [gradients[3] ?? outputGradient] : [];
  return { inputGradient: gradients[0], residualGradients, parameterGradients: [gradients[1], gradients[2]] };
}

/** Batch norm in training mode, with the node's fused epilogue. It updates the running statistics. */
function applyFusedBatchNorm(
  kernels: NormKernels,
  node: BatchNormNode,
  inputs: Tensor[],
  weights: F.BatchNormWeights,
): Tensor {
  const [x, residual] = inputs;
  const options = { momentum: node.momentum, epsilon: node.epsilon, residual, bounds: getClampBounds(node) };
  const normFunction = {
    forward() {
      const [output, statistics] = kernels.batchNormForward(x, weights, options);
      return { output, saved: [x, statistics, ...(residual && node.relu ? [output] : [])] };
    },
    backward(outputGradient: Tensor, saved: Tensor[]) {
      const gradients = backpropagateBatchNorm(kernels, node, outputGradient, saved);
      return [gradients.inputGradient, ...gradients.residualGradients, ...gradients.parameterGradients];
    },
  };
  return withBackward(normFunction, ...inputs, weights.weight, weights.bias);
}

/** Returns the per-channel element count, mean and biased variance of `x` over all ranks, in `runningMean`'s dtype. */
function allReduceMoments(x: Tensor, runningMean: Tensor, group: ProcessGroup): Tensor[] {
  // The placeholder running statistics are discarded. Without them, libtorch would return the moments in bfloat16.
  const localMoments = F.batchNormUpdateStats(x, zerosLike(runningMean), zerosLike(runningMean), 0);
  const [localMean, localVariance] = localMoments.map((moment) => moment.to("float64"));
  const localCount = countElements(x.shape) / x.shape[1];
  const localMeans = stack([full(localMean.shape, 1, localMean), localMean, localVariance.add(localMean.square())]);
  const sums = localMeans.mul(localCount);
  group.allReduce([sums]);
  const [count, valueSum, squareSum] = sums.unbind();
  const mean = valueSum.div(count);
  const variance = squareSum.div(count).sub(mean.square()).atLeast(0);
  return [count, mean, variance].map((moment) => moment.to(runningMean.dtype));
}

/** SyncBatchNorm: batch norm in training mode over the samples of all ranks, with one all-reduce in each direction. */
function applySyncBatchNorm(node: BatchNormNode, x: Tensor, weights: F.BatchNormWeights, group: ProcessGroup): Tensor {
  const { momentum, epsilon } = node;

  function forward(): { output: Tensor; saved: Tensor[] } {
    const [count, mean, variance] = allReduceMoments(x, weights.mean, group);
    weights.mean.lerp_(mean, momentum);
    weights.variance.lerp_(variance.mul(count).div(count.sub(1).atLeast(1)), momentum);
    const output = F.batchNorm(x, { ...weights, mean, variance }, { training: false, momentum: 0, epsilon });
    return { output, saved: [x, weights.weight, count, mean, variance.add(epsilon).rsqrt()] };
  }

  function backward(outputGradient: Tensor, [input, weight, count, mean, inverseStd]: Tensor[]): Tensor[] {
    const statistics = { weight, mean, inverseStd };
    const localGradients = F.batchNormParameterGradients(outputGradient, input, statistics, epsilon);
    const globalGradients = stack(localGradients);
    group.allReduce([globalGradients]);
    // inputGradient = outputGradient · scale + input · inputCoefficient + offset, with per-channel coefficients.
    const scale = weight.mul(inverseStd);
    const [varianceTerm, meanTerm] = globalGradients.mul(scale).div(count).neg().unbind();
    const inputCoefficient = varianceTerm.mul(inverseStd);
    const offset = meanTerm.sub(mean.mul(inputCoefficient));
    const inputGradient = addcmul(broadcastChannels(input, offset), input, broadcastChannels(input, inputCoefficient));
    inputGradient.addcmul_(outputGradient, broadcastChannels(input, scale));
    // The weight and bias gradients stay local, because the trainer all-reduces them with all other gradients.
    return [inputGradient.to(input.dtype), ...localGradients];
  }

  return withBackward({ forward, backward }, x, weights.weight, weights.bias);
}

/** The kernel's inputs are the norm's input and, after fusion, an optional residual. */
export function selectBatchNormKernel(node: BatchNormNode, nodeWeights: Tensors, target: Target): Kernel {
  const { processGroup } = target;
  const training = Boolean(target.training) && !isFrozenNorm(node);
  const weights = nodeWeights as F.BatchNormWeights;
  if (training && usesSyncBatchNorm(target)) {
    return ([x, residual]) =>
      applyEpilogue(node, applySyncBatchNorm(node, x, weights, processGroup as ProcessGroup), residual);
  }
  const kernels = training ? target.normKernels : undefined;
  const options = { training, momentum: node.momentum, epsilon: node.epsilon };
  const { inputBias } = nodeWeights as Partial<Tensors>;
  return (inputs) => {
    const [x, residual] = inputs;
    if (kernels?.supportsNorm(x) && inputs.every(({ dtype }) => dtype === x.dtype)) {
      const output = applyFusedBatchNorm(kernels, node, inputs, weights);
      if (inputBias) withoutGradients(() => void weights.mean.add_(inputBias, node.momentum));
      return output;
    }
    const biased = inputBias ? x.add(broadcastChannels(x, inputBias.to(x.dtype))) : x;
    return applyEpilogue(node, F.batchNorm(biased, weights, options), residual);
  };
}

/** The kernel computes x · scale + shift per channel, with the node's fused ReLU or a quantization to uint8. */
export function selectAffineKernel(node: OpNode<"affine">, { scale, shift }: Tensors, target: Target): Kernel {
  const { toBytes: toUint8 = false } = node;
  const { normKernels } = target;
  return ([x]) => {
    if (normKernels?.supportsNorm(x)) {
      if (toUint8) return fusedQuantize(x, scale, shift);
      return normKernels.affine(x, { scale, shift, bounds: getClampBounds(node) });
    }
    const dtype = toUint8 ? "float32" : x.dtype;
    const affine = addcmul(broadcastChannels(x, shift.to(dtype)), x, broadcastChannels(x, scale.to(dtype)));
    const output = applyFusedRelu(node, affine);
    return toUint8 ? output.round().clamp(0, 255).to("uint8").channelsLast() : output;
  };
}

/** Layer normalization over the last axis of `tokens`. */
export function applyLayerNorm({ epsilon }: OpNode<"layerNorm">, tokens: Tensor, { weight, bias }: Tensors): Tensor {
  return F.layerNorm(tokens, weight.shape, weight.to(tokens.dtype), bias.to(tokens.dtype), epsilon);
}
