// Geometry of convolution and pooling windows, shared by the layer builders, the kernels and the ONNX exporter.
import { countElements, type Shape } from "../core/ndarray.js";
import type { SlidingWindow } from "./graph.js";

/** Returns the spatial shape that `window` produces from an input with the spatial shape `inputSize`. */
export function computeOutputSize(inputSize: Shape, window: SlidingWindow & { transposed?: boolean }): number[] {
  const { kernel, stride, padding, same, transposed } = window;
  return inputSize.map((size, axis) => {
    if (same) return Math.ceil(size / stride[axis]);
    const unpaddedKernel = kernel[axis] - 2 * padding[axis];
    if (transposed) return (size - 1) * stride[axis] + unpaddedKernel;
    return Math.floor((size - unpaddedKernel) / stride[axis]) + 1;
  });
}

/** Returns the padding at the start (`front`) and at the end (`back`) of each axis of `inputSize`. */
export function computePadding(window: SlidingWindow, inputSize: Shape): { front: Shape; back: Shape } {
  const { kernel, stride, padding, same } = window;
  if (!same) return { front: padding, back: padding };
  const totals = inputSize.map((size, axis) => Math.max(kernel[axis] - (size % stride[axis] || stride[axis]), 0));
  return { front: totals.map((total) => total >> 1), back: totals.map((total) => (total + 1) >> 1) };
}

/** Whether the kernel size is 1 and the padding is 0 on every axis. The stride may have any value. */
export function hasUnitKernel({ kernel, padding }: SlidingWindow): boolean {
  return Math.max(...kernel) === 1 && Math.max(...padding) === 0;
}

/** Whether `window` has a unit kernel and a stride of 1. */
export function isPointwise(window: SlidingWindow): boolean {
  return hasUnitKernel(window) && Math.max(...window.stride) === 1;
}

/** Returns a window that equals `window` on `axes` and is the identity on the other axes. */
export function restrictWindowToAxes(window: SlidingWindow, axes: readonly number[]): SlidingWindow {
  const restrictSizes = (sizes: Shape, identity: number): Shape =>
    sizes.map((size, axis) => (axes.includes(axis) ? size : identity));
  return {
    kernel: restrictSizes(window.kernel, 1),
    stride: restrictSizes(window.stride, 1),
    padding: restrictSizes(window.padding, 0),
  };
}

/** Maps the shape of a batch of clips, [B, C, T, H, W], to a rank-4 shape that 2D operators accept. */
export type ClipView = (clipShape: Shape) => Shape;

/** [B, C, T, H, W] → [B·T, C, H, W]. */
export function toFrameShape([batchSize, channelCount, frameCount, height, width]: Shape): Shape {
  return [batchSize * frameCount, channelCount, height, width];
}

/** [B, C, T, H, W] → [B, C, T, H·W]. */
export function toTemporalShape([batchSize, channelCount, frameCount, ...frameSize]: Shape): Shape {
  return [batchSize, channelCount, frameCount, countElements(frameSize)];
}

type LoweredWindow = SlidingWindow & { readonly clipView?: ClipView };

/**
 * Converts a 3D window that is purely spatial or purely temporal to a 2D window over `clipView`, because 2D operators
 * are much faster. Any other window is returned without a `clipView`.
 */
export function lowerWindowTo2d({ kernel, stride, padding }: SlidingWindow): LoweredWindow {
  const isIdentity = (axis: number): boolean => kernel[axis] === 1 && stride[axis] === 1 && padding[axis] === 0;
  const selectTwoAxes = (firstAxis: number, clipView: ClipView): LoweredWindow => ({
    kernel: kernel.slice(firstAxis, firstAxis + 2),
    stride: stride.slice(firstAxis, firstAxis + 2),
    padding: padding.slice(firstAxis, firstAxis + 2),
    clipView,
  });
  if (kernel.length === 3 && isIdentity(0)) return selectTwoAxes(1, toFrameShape);
  if (isIdentity(1) && isIdentity(2)) return selectTwoAxes(0, toTemporalShape);
  return { kernel, stride, padding };
}
