// Neural-network operators with the meanings of `torch.nn.functional`. Import them as `import * as F`.

import type { Shape } from "../core/ndarray.js";
import { call, type Tensor } from "./tensor.js";

/** Each list has one value per spatial axis. */
export interface ConvGeometry {
  readonly stride: readonly number[];
  readonly padding: readonly number[];
  readonly dilation: readonly number[];
  readonly groups: number;
}

/** A convolution or transposed convolution over any number of spatial axes, with no output padding. */
export function convolution(
  input: Tensor,
  weight: Tensor,
  bias: Tensor | undefined,
  { stride, padding, dilation, groups }: ConvGeometry,
  transposed = false,
): Tensor {
  const outputPadding = stride.map(() => 0);
  return call("convolution", input, weight, bias, stride, padding, dilation, transposed, outputPadding, groups);
}

export function conv2d(input: Tensor, weight: Tensor, bias?: Tensor): Tensor {
  return call("conv2d", input, weight, bias);
}

export function linear(input: Tensor, weight: Tensor, bias?: Tensor): Tensor {
  return call("linear", input, weight, bias);
}

/** `attentionMask` is added to the attention logits. */
export function scaledDotProductAttention(query: Tensor, key: Tensor, value: Tensor, attentionMask?: Tensor): Tensor {
  return call("scaled_dot_product_attention", query, key, value, attentionMask);
}

export function hardtanh(input: Tensor, min: number, max: number): Tensor {
  return call("hardtanh", input, min, max);
}

/** Returns the gradient of a clamp's input, given its output. */
export function clampBackward(outputGradient: Tensor, output: Tensor, bounds: readonly [number, number]): Tensor {
  return call("hardtanh_backward", outputGradient, output, ...bounds);
}

export function leakyRelu(input: Tensor, negativeSlope: number): Tensor {
  return call("leaky_relu", input, negativeSlope);
}

export function gelu(input: Tensor): Tensor {
  return call("gelu", input);
}

export function layerNorm(input: Tensor, shape: Shape, weight: Tensor, bias: Tensor, epsilon: number): Tensor {
  return call("layer_norm", input, shape, weight, bias, epsilon);
}

/** Each tensor is [C]. `mean` and `variance` are the running statistics, which training updates in place. */
export type BatchNormWeights = Readonly<Record<"weight" | "bias" | "mean" | "variance", Tensor>>;

export function batchNorm(
  input: Tensor,
  { weight, bias, mean, variance }: BatchNormWeights,
  { training, momentum, epsilon }: { training: boolean; momentum: number; epsilon: number },
): Tensor {
  return call("batch_norm", input, weight, bias, mean, variance, training, momentum, epsilon, /* cudnn */ true);
}

/** Returns the per-channel mean and biased variance of `input`, and updates the running statistics in place. */
export function batchNormUpdateStats(
  input: Tensor,
  runningMean: Tensor,
  runningVariance: Tensor,
  momentum: number,
): [mean: Tensor, variance: Tensor] {
  return call("batch_norm_update_stats", input, runningMean, runningVariance, momentum);
}

/** The backward pass of batch norm in training mode, without the gradient of `input`. */
export function batchNormParameterGradients(
  outputGradient: Tensor,
  input: Tensor,
  { weight, mean, inverseStd }: Readonly<Record<"weight" | "mean" | "inverseStd", Tensor>>,
  epsilon: number,
): [weightGradient: Tensor, biasGradient: Tensor] {
  const operands = [outputGradient, input, weight, null, null, mean, inverseStd, /* training */ true, epsilon];
  const outputMask = [false, true, true];
  const [, weightGradient, biasGradient] = call<Tensor[]>("native_batch_norm_backward", ...operands, outputMask);
  return [weightGradient, biasGradient];
}

interface PoolOptions {
  /** Defaults to the kernel size. */
  readonly stride?: readonly number[];
  readonly padding?: readonly number[];
}

/** Pools over as many axes as `kernel` has. `ceilMode` rounds the number of windows up. */
export function maxPool(
  input: Tensor,
  kernel: readonly number[],
  { stride, padding, ceilMode }: PoolOptions & { readonly ceilMode?: boolean } = {},
): Tensor {
  return call(`max_pool${kernel.length}d`, input, kernel, stride, padding, /* dilation */ undefined, ceilMode);
}

/** Pools over as many axes as `kernel` has. */
export function avgPool(input: Tensor, kernel: readonly number[], { stride, padding }: PoolOptions = {}): Tensor {
  return call(`avg_pool${kernel.length}d`, input, kernel, stride, padding);
}

export function adaptiveAvgPool1d(input: Tensor, outputSize: number): Tensor {
  return call("adaptive_avg_pool1d", input, [outputSize]);
}

/** Pads with a constant, 0 by default. `padding` holds (before, after) pairs, starting from the last axis. */
export function pad(input: Tensor, padding: readonly number[], value?: number): Tensor {
  return call("constant_pad_nd", input, padding, value);
}

/** Resizes the spatial axes to `size`. "linear" takes [B, C, L]; "nearest" and "bilinear" take [B, C, H, W]. */
export function interpolate(
  input: Tensor,
  size: readonly number[],
  { mode, alignCorners = false }: { mode: "nearest" | "linear" | "bilinear"; alignCorners?: boolean },
): Tensor {
  if (mode === "nearest") return call("upsample_nearest2d", input, size);
  return call(mode === "linear" ? "upsample_linear1d" : "upsample_bilinear2d", input, size, alignCorners);
}

/** Converts affine matrices [B, 2, 3] to a sampling grid [B, H, W, 2] for an output of `shape` [B, C, H, W]. */
export function affineGrid(theta: Tensor, shape: Shape, { alignCorners }: { alignCorners: boolean }): Tensor {
  return call("affine_grid_generator", theta, shape, alignCorners);
}

const GRID_SAMPLE_MODES = { bilinear: 0, nearest: 1, bicubic: 2 };
const GRID_PADDING_MODES = { zeros: 0, border: 1, reflection: 2 };

interface GridSampleOptions {
  readonly mode: keyof typeof GRID_SAMPLE_MODES;
  readonly paddingMode: keyof typeof GRID_PADDING_MODES;
  readonly alignCorners: boolean;
}

/** Samples `input` [B, C, H, W] at `grid` [B, H', W', 2], whose (x, y) coordinates are normalized to [−1, 1]. */
export function gridSample(input: Tensor, grid: Tensor, options: GridSampleOptions): Tensor {
  const { mode, paddingMode, alignCorners } = options;
  return call("grid_sampler_2d", input, grid, GRID_SAMPLE_MODES[mode], GRID_PADDING_MODES[paddingMode], alignCorners);
}

const REDUCTIONS = { none: 0, mean: 1, sum: 2 };

export function huberLoss(
  input: Tensor,
  target: Tensor,
  { reduction = "mean", delta = 1 }: { reduction?: keyof typeof REDUCTIONS; delta?: number } = {},
): Tensor {
  return call("huber_loss", input, target, REDUCTIONS[reduction], delta);
}
