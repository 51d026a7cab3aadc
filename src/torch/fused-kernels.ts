// The fused operations that lissom implements both for CPUs and for NVIDIA GPUs. Activations are [B, C, …].

import type { Shape } from "../core/ndarray.js";
import type { BatchNormWeights } from "./nn-functional.js";
import type { Tensor } from "./tensor.js";

/** The bounds of a fused activation: [0, ∞] is ReLU, [0, 6] is ReLU6 and [−∞, ∞] is none. */
export type ClampBounds = readonly [lowerBound: number, upperBound: number];

/** The operations that follow a per-channel scale and shift in the same pass: an addition, then a clamp. */
export interface Epilogue {
  readonly residual?: Tensor;
  readonly bounds: ClampBounds;
}

export interface NormKernels {
  /** Whether the kernels accept the dtype and the shape of `input`. */
  supportsNorm(input: Tensor): boolean;
  /** Computes input · scale + shift per channel, then the epilogue. Only a GPU accepts a missing scale or shift. */
  affine(input: Tensor, options: Epilogue & { scale?: Tensor; shift?: Tensor }): Tensor;
  /** Batch norm in training mode, then the epilogue. `statistics` [4, C] is the scale, shift, mean and 1 / std. */
  batchNormForward(
    input: Tensor,
    weights: BatchNormWeights,
    options: Epilogue & { momentum: number; epsilon: number },
  ): [output: Tensor, statistics: Tensor];
  /** `output` is required if the forward pass clamped a residual sum. `residualGradient` is null without it. */
  batchNormBackward(
    outputGradient: Tensor,
    saved: { input: Tensor; statistics: Tensor; output?: Tensor },
    bounds: ClampBounds,
  ): [inputGradient: Tensor, weightGradient: Tensor, biasGradient: Tensor, residualGradient: Tensor | null];
}

/** Each list has one value per spatial axis. The padding at the far end follows from the output size. */
export interface MaxPoolGeometry {
  readonly kernel: readonly number[];
  readonly stride: readonly number[];
  readonly frontPadding: readonly number[];
}

export interface PoolKernels {
  /** Whether the kernels accept the dtype and the shape of `input`. A window may have up to 256 elements. */
  supportsPool(input: Tensor): boolean;
  /** `indices` holds each maximum's uint8 index within its window, for `maxPoolBackward`. */
  maxPoolForward(input: Tensor, outputSize: Shape, geometry: MaxPoolGeometry): [output: Tensor, indices: Tensor];
  maxPoolBackward(outputGradient: Tensor, indices: Tensor, inputSize: Shape, geometry: MaxPoolGeometry): Tensor;
}
