// Typed wrappers of libtorch's fused operators: oneDNN's convolutions and the optimizer steps.
// A trailing underscore marks a function that overwrites one of its arguments.

import type { DType, Shape } from "../core/ndarray.js";
import type { ClampBounds } from "./fused-kernels.js";
import type { ConvGeometry } from "./nn-functional.js";
import { call, SCALAR_TYPES, type Tensor } from "./tensor.js";

// oneDNN's floating-point convolutions, whose weights are prepacked.

export function packConvWeight(weight: Tensor, geometry: ConvGeometry, inputShape: Shape): Tensor {
  const { padding, stride, dilation, groups } = geometry;
  return call("mkldnn::_reorder_convolution_weight", weight, padding, stride, dilation, groups, inputShape);
}

export function packedConv(
  input: Tensor,
  packedWeight: Tensor,
  bias: Tensor | undefined,
  { padding, stride, dilation, groups }: ConvGeometry,
  bounds?: ClampBounds,
): Tensor {
  const operands = [input, packedWeight, bias, padding, stride, dilation, groups];
  const postOp = !bounds ? ["none", []] : Number.isFinite(bounds[1]) ? ["hardtanh", bounds] : ["relu", []];
  return call("mkldnn::_convolution_pointwise", ...operands, ...postOp, null);
}

/** Adds the convolution to the channels-last `residual` in place, then applies the optional ReLU. */
export function packedConvAdd_(
  residual: Tensor,
  input: Tensor,
  packedWeight: Tensor,
  bias: Tensor | undefined,
  { padding, stride, dilation, groups }: ConvGeometry,
  relu: boolean,
): Tensor {
  const operands = [residual, input, packedWeight, bias, padding, stride, dilation, groups];
  return call("mkldnn::_convolution_pointwise_.binary", ...operands, "add", null, relu ? "relu" : null, [], null);
}

// oneDNN's int8 operators. All scales are folded into `weightScale`, so the input and the output have a scale of 1.

export interface QuantizedOperands {
  readonly inputZeroPoint: number;
  /** From `packQuantizedConvWeight` or `packQuantizedLinearWeight`. */
  readonly weight: Tensor;
  readonly weightScale: Tensor;
  readonly weightZeroPoints: Tensor;
  readonly bias?: Tensor;
  readonly outputDtype: DType;
}

/** The scale and the zero point of an output or a residual. */
const IDENTITY_QUANTIZATION = [1, 0];

function listQuantizedOperands(operands: QuantizedOperands): (Tensor | number)[] {
  const { inputZeroPoint, weight, weightScale, weightZeroPoints } = operands;
  return [/* input scale */ 1, inputZeroPoint, weight, weightScale, weightZeroPoints];
}

/** `weight` is int8, [outputs, inputs]. */
export function packQuantizedLinearWeight(weight: Tensor): Tensor {
  return call("onednn::qlinear_prepack", weight, null);
}

export function packQuantizedConvWeight(
  weight: Tensor,
  weightScale: Tensor,
  inputZeroPoint: number,
  { stride, padding, dilation, groups }: ConvGeometry,
  inputShape: Shape,
): Tensor {
  const geometry = [stride, padding, dilation, groups, inputShape];
  return call("onednn::qconv_prepack", weight, weightScale, /* input scale */ 1, inputZeroPoint, ...geometry);
}

/** Adds the product of `input` [N, inputs] and the weight to `residual` [N, outputs] in place. */
export function quantizedLinearAdd_(
  residual: Tensor,
  input: Tensor,
  operands: QuantizedOperands,
  relu: boolean,
): Tensor {
  const inputs = [input, ...listQuantizedOperands(operands), residual, operands.bias];
  const output = [...IDENTITY_QUANTIZATION, SCALAR_TYPES[operands.outputDtype]];
  const postOps = [...IDENTITY_QUANTIZATION, "sum", 1, relu ? "relu" : "none", [], ""];
  return call("onednn::qlinear_pointwise.binary", ...inputs, ...output, ...postOps);
}

export function quantizedConv(
  input: Tensor,
  operands: QuantizedOperands,
  { stride, padding, dilation, groups }: ConvGeometry,
  relu: boolean,
): Tensor {
  const inputs = [input, ...listQuantizedOperands(operands), operands.bias];
  const output = [...IDENTITY_QUANTIZATION, SCALAR_TYPES[operands.outputDtype]];
  const postOps = [relu ? "relu" : "none", [], ""];
  return call("onednn::qconv_pointwise", ...inputs, stride, padding, dilation, groups, ...output, ...postOps);
}

/** Adds a 2D convolution to the channels-last `residual` in place, then applies the optional ReLU. */
export function quantizedConvAdd_(
  residual: Tensor,
  input: Tensor,
  operands: QuantizedOperands,
  { stride, padding, dilation, groups }: ConvGeometry,
  relu: boolean,
): Tensor {
  const inputs = [input, ...listQuantizedOperands(operands), residual, operands.bias];
  const output = [...IDENTITY_QUANTIZATION, SCALAR_TYPES[operands.outputDtype]];
  const postOps = [...IDENTITY_QUANTIZATION, "sum", null, relu ? "relu" : null, [], null];
  return call("onednn::qconv2d_pointwise.binary", ...inputs, stride, padding, dilation, groups, ...output, ...postOps);
}

// Optimizer steps. Each list has one tensor per parameter.

type TensorList = readonly Tensor[];

interface AdamOptions {
  /** A scalar: the number of steps taken, including this one. */
  readonly step: Tensor;
  readonly learningRate: Tensor;
  readonly betas: readonly [number, number];
  readonly weightDecay: number;
  readonly epsilon: number;
  /** True selects AdamW. */
  readonly decoupledWeightDecay: boolean;
}

/** Updates `parameters` and the moment estimates `means` and `meanSquares` in place. */
export function fusedAdam_(
  parameters: TensorList,
  gradients: TensorList,
  means: TensorList,
  meanSquares: TensorList,
  { step, learningRate, betas, weightDecay, epsilon, decoupledWeightDecay }: AdamOptions,
): void {
  const operator = decoupledWeightDecay ? "_fused_adamw_.tensor_lr" : "_fused_adam_.tensor_lr";
  const state = [means, meanSquares, /* AMSGrad maxima */ [], parameters.map(() => step)];
  const flags = [/* amsgrad */ false, /* maximize */ false];
  call(operator, parameters, gradients, ...state, learningRate, ...betas, weightDecay, epsilon, ...flags);
}

/** Updates `parameters` in place, and `velocities` too if `momentum` is positive. */
export function fusedSgd_(
  parameters: TensorList,
  gradients: TensorList,
  velocities: TensorList,
  { learningRate, momentum, weightDecay }: { learningRate: Tensor; momentum: number; weightDecay: number },
): void {
  const tensors = [parameters, gradients, momentum > 0 ? velocities : []];
  const flags = [/* nesterov */ false, /* maximize */ false, /* is_first_step */ false];
  call("_fused_sgd_.tensor_lr", ...tensors, weightDecay, momentum, learningRate, /* dampening */ 0, ...flags);
}

/** Returns tensors[i] + alpha · others[i]. */
export function foreachAdd(tensors: TensorList, others: TensorList, alpha: number): Tensor[] {
  return call("_foreach_add.List", tensors, others, alpha);
}

/** Returns the L2 norm of each tensor. */
export function foreachNorm(tensors: TensorList): Tensor[] {
  return call("_foreach_norm.Scalar", tensors, 2);
}

/** tensors[i] += weight · (ends[i] − tensors[i]). */
export function foreachLerp_(tensors: TensorList, ends: TensorList, weight: number): void {
  call("_foreach_lerp_.Scalar", tensors, ends, weight);
}

export function foreachSqrt(tensors: TensorList): Tensor[] {
  return call("_foreach_sqrt", tensors);
}

export function foreachAdd_(tensors: TensorList, value: number): void {
  call("_foreach_add_.Scalar", tensors, value);
}

export function foreachMul_(tensors: TensorList, factor: Tensor | number): void {
  call(typeof factor === "number" ? "_foreach_mul_.Scalar" : "_foreach_mul_.Tensor", tensors, factor);
}

/** tensors[i] += value · left[i] · right[i]. */
export function foreachAddcmul_(tensors: TensorList, left: TensorList, right: TensorList, value: number): void {
  call("_foreach_addcmul_.Scalar", tensors, left, right, value);
}

/** tensors[i] += value · dividends[i] / divisors[i]. */
export function foreachAddcdiv_(tensors: TensorList, dividends: TensorList, divisors: TensorList, value: number): void {
  call("_foreach_addcdiv_.Scalar", tensors, dividends, divisors, value);
}
