// Typed wrappers of lissom's CPU kernels, in native/kernels/cpu.

import { countElements } from "../core/ndarray.js";
import type { ClampBounds, NormKernels, PoolKernels } from "./fused-kernels.js";
import type { BatchNormWeights } from "./nn-functional.js";
import { call, hasOperator, type Tensor } from "./tensor.js";

// Batch norm and max pooling: batch-norm.cc and max-pool.cc.

export const CPU_KERNELS: NormKernels & PoolKernels = {
  supportsNorm: ({ dtype, shape }) => dtype !== "float64" && countElements(shape) % 16 === 0,
  affine: (input, { scale, shift, residual, bounds }) =>
    call("lissom::affine", input, scale, shift, residual, ...bounds, /* toUint8 */ false),
  batchNormForward: (input, { weight, bias, mean, variance }, { momentum, epsilon, residual, bounds }) =>
    call("lissom::norm_forward", input, weight, bias, mean, variance, momentum, epsilon, residual, ...bounds),
  batchNormBackward: (outputGradient, { input, statistics, output }, bounds) =>
    call("lissom::norm_backward", outputGradient, input, statistics, output, ...bounds),

  supportsPool: ({ dtype, shape }) => dtype !== "float64" && shape[1] >= 16,
  maxPoolForward: (input, outputSize, { kernel, stride, frontPadding }) =>
    call("lissom::pool_forward", input, outputSize, kernel, stride, frontPadding),
  maxPoolBackward: (outputGradient, indices, inputSize, { kernel, stride, frontPadding }) =>
    call("lissom::pool_backward", outputGradient, indices, inputSize, kernel, stride, frontPadding),
};

/** Computes input · scale + shift per channel, and rounds the result to uint8 with saturation. */
export function fusedQuantize(input: Tensor, scale: Tensor, shift: Tensor): Tensor {
  return call("lissom::affine", input, scale, shift, null, 0, 255, /* toUint8 */ true);
}

// Chains of convolutions and batch norms in float32: conv-chain.cc.

/** The previous convolution's output with its norm's statistics and clamp or, without statistics, the chain's input. */
export interface ChainInput {
  readonly values: Tensor;
  readonly statistics?: Tensor;
  readonly bounds: ClampBounds;
}

interface ChainConv {
  readonly weight: Tensor;
  readonly stride: number;
}

/** Returns the convolution's output before its norm, and updates the norm's running statistics. */
export function chainConvForward(
  { values, statistics, bounds }: ChainInput,
  conv: ChainConv,
  { weight, bias, mean, variance }: BatchNormWeights,
  { momentum, epsilon }: { momentum: number; epsilon: number },
): [output: Tensor, statistics: Tensor] {
  const norm = [weight, bias, mean, variance, momentum, epsilon];
  return call("lissom::chain_forward", values, statistics, ...bounds, conv.weight, conv.stride, ...norm);
}

/**
 * `output` has the gradient and the coefficients that the next convolution's call returned or, without coefficients,
 * the gradient of `output.values`. The last two results are the parameter gradients of the input's norm.
 */
export function chainConvBackward(
  { values, statistics, bounds }: ChainInput,
  { weight, stride }: ChainConv,
  output: { values: Tensor; gradient: Tensor; coefficients?: Tensor },
): [gradient: Tensor, coefficients: Tensor, weightGradient: Tensor, normWeight: Tensor, normBias: Tensor] {
  const outputTensors = [output.values, output.gradient, output.coefficients];
  return call("lissom::chain_backward", values, statistics, ...bounds, weight, stride, ...outputTensors);
}

// Tiled convolutions: convolution.cc and winograd-float.cc. Weights are float32.

/** 3×3 and 1×1 convolutions of bfloat16 activations, and 3×3 convolutions of float32 activations. */
export type TiledConvAlgorithm = "winograd" | "pointwise" | "floatWinograd";

/** The bfloat16 kernels are registered only on CPUs where they are faster than oneDNN's convolution. */
export function hasTiledConv(algorithm: TiledConvAlgorithm): boolean {
  return hasOperator(`lissom::${algorithm}_pack`);
}

/** With `reversed`, the packed weight maps the output's gradient to the input's gradient. */
export function packTiledConvWeight(algorithm: TiledConvAlgorithm, weight: Tensor, reversed = false): Tensor {
  return call(`lissom::${algorithm}_pack`, weight, reversed);
}

export function tiledConv(
  algorithm: TiledConvAlgorithm,
  input: Tensor,
  packedWeight: Tensor,
  outputChannels: number,
  { bias, residual, relu = false }: { bias?: Tensor; residual?: Tensor; relu?: boolean } = {},
): Tensor {
  return call(`lissom::${algorithm}_convolve`, input, packedWeight, outputChannels, bias, residual, relu);
}

export function tiledConvWeightGradients(
  algorithm: TiledConvAlgorithm,
  input: Tensor,
  outputGradient: Tensor,
  weight: Tensor,
): [weightGradient: Tensor, biasGradient: Tensor] {
  return call(`lissom::${algorithm}_weight_gradients`, input, outputGradient, weight);
}

interface Int8PointwiseWeights {
  /** With `inputShift`, quantizes a bfloat16 input per channel. Both are absent for a uint8 input. */
  readonly inputScale?: Tensor;
  readonly inputShift?: Tensor;
  /** int8, [panels, inputChannels / 4, 64, 4]. */
  readonly weight: Tensor;
  /** With `shift`, converts the int32 accumulators to the output per channel. */
  readonly scale: Tensor;
  readonly shift: Tensor;
}

/** An int8 1×1 convolution. If there is a `residual`, the result overwrites it. */
export function fusedInt8PointwiseConv(
  input: Tensor,
  { inputScale, inputShift, weight, scale, shift }: Int8PointwiseWeights,
  { residual, relu, toUint8 }: { residual?: Tensor; relu: boolean; toUint8: boolean },
): Tensor {
  const weights = [inputScale, inputShift, weight, scale, shift];
  return call("lissom::pointwise_integers", input, ...weights, residual, relu, toUint8);
}
