// Converts lissom's uint8 pixels to the input of an imported model. The emitted nodes run at that model's opset, so
// they use only operators that are unchanged since opset 7.

import type { Normalization } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import { range } from "../../core/math.js";
import { createFloat32Array } from "../../core/ndarray.js";
import { UnknownInputSizeError } from "../../models/input-size.js";
import type { OnnxBuilder } from "../builder.js";
import { type ImportedOnnxModel, toImportedName } from "./imported-model.js";

/** The axes of an imported model's input. A dynamic or absent axis has no size. */
interface InputAxes {
  /** One letter per axis: N batch, C channels, T time, H height, W width, and 1 for an axis of size 1. */
  readonly layout: string;
  readonly batchSize?: number;
  readonly frameCount?: number;
  readonly channelCount: number;
  readonly height?: number;
  readonly width?: number;
}

/** `height` and `width` are those of the wrapper's input. */
export interface PreprocessingSpec extends Size {
  readonly axes: InputAxes;
  readonly normalization: Normalization;
  /** The imported model's input size, if it differs. Frames are scaled to this height and centered. */
  readonly resizeTo?: Size;
}

/** The model's input is (pixel · range / 255 − mean) / std. `mean` and `std` have one value, or one per channel. */
export interface NormalizationOptions {
  readonly channels?: Normalization["channels"];
  readonly range?: number;
  readonly mean?: readonly number[];
  readonly std?: readonly number[];
}

/**
 * Without `range`, `mean` or `std` in `options`, a model with an integer input receives unscaled pixels, and any other
 * model uses `defaults`.
 */
export function resolveNormalization(
  { name, input }: ImportedOnnxModel,
  options: NormalizationOptions,
  defaults: Normalization,
): Normalization {
  const hasIntegerInput = input.dtype.includes("int");
  const { channels = defaults.channels, range: maxValue = hasIntegerInput ? 255 : 1, mean = [0], std = [1] } = options;
  if (!(hasIntegerInput || options.range || options.mean || options.std)) return { ...defaults, channels };
  if (Math.max(...mean) > maxValue) {
    throw new UserError(`--mean (${mean}) must not exceed --range (${maxValue}). Add --range 255.`);
  }
  const channelCount = defaults.mean.length;
  const toUnitRange = (values: readonly number[], optionName: string): number[] => {
    if (values.length !== 1 && values.length !== channelCount) {
      throw new UserError(
        `--${optionName} has ${values.length} values, but ${name} has ${channelCount} channels. Pass one value, or one per channel.`,
      );
    }
    return range(channelCount).map((channel) => (values[channel] ?? values[0]) / maxValue);
  };
  return { channels, mean: toUnitRange(mean, "mean"), std: toUnitRange(std, "std") };
}

/** Returns the axes under the first of `layouts` in which the model's input has one of `channelCounts`. */
export function detectInputAxes(
  { name, input: { shape } }: ImportedOnnxModel,
  layouts: readonly string[],
  channelCounts: readonly number[],
): InputAxes {
  for (const layout of layouts.filter(({ length }) => length === shape.length)) {
    const getSize = (axis: string): number | undefined => shape[layout.indexOf(axis)];
    const channelCount = layout.includes("C") ? getSize("C") : 1;
    if (!channelCount || !channelCounts.includes(channelCount) || (getSize("1") ?? 1) !== 1) continue;
    const [batchSize, frameCount, height, width] = [..."NTHW"].map(getSize);
    return { layout, batchSize, frameCount, channelCount, height, width };
  }
  const actual = `[${shape.map((size) => size ?? "?").join(", ")}]`;
  const expected = `${layouts.join(" or ")}, with ${channelCounts.join(" or ")} channels`;
  throw new UserError(`${name}: the input shape is ${actual}, but this task requires ${expected}.`);
}

/** Returns the model's fixed input size or, if the size is dynamic, `requestedSize`. */
export function resolveImportedInputSize(
  { name }: ImportedOnnxModel,
  { height, width }: InputAxes,
  requestedSize?: Size,
): Size {
  if (!height || !width) {
    if (requestedSize) return requestedSize;
    throw new UnknownInputSizeError(name);
  }
  if (!requestedSize || (requestedSize.height === height && requestedSize.width === width)) return { height, width };
  throw new UserError(
    `${name}: the input size is fixed at ${height}x${width}, but --size is ${requestedSize.height}x${requestedSize.width}. Omit --size.`,
  );
}

/** Samples `frameCount` frames uniformly from `clips` [B, T, H, W, C], for any T. */
function emitUniformFrameSampling(onnx: OnnxBuilder, clips: string, frameCount: number): string {
  const clipLength = onnx.cast(onnx.op("Gather", [onnx.op("Shape", [clips]), onnx.int64Constant(1)]), "float32");
  const fractions = onnx.constant(createFloat32Array(range(frameCount).map((index) => (index + 0.5) / frameCount)));
  const frameIndices = onnx.cast(onnx.op("Mul", [fractions, clipLength]), "int64");
  return onnx.op("Gather", [clips, frameIndices], { axis: 1 });
}

/** Scales `clips` [B, T, H, W, C] to the target height by bilinear interpolation, centered, with zero padding. */
function emitCenteredResize(onnx: OnnxBuilder, clips: string, source: Size, target: Size): string {
  const resizeLastAxis = (x: string, dimension: keyof Size): string => {
    const sourceLength = source[dimension];
    const targetLength = target[dimension];
    const sourceCoordinates = range(targetLength).map(
      (index) => ((index + 0.5 - targetLength / 2) * source.height) / target.height + sourceLength / 2 - 0.5,
    );
    const weights = range(sourceLength).flatMap((index) =>
      sourceCoordinates.map((coordinate) => Math.max(0, 1 - Math.abs(coordinate - index))),
    );
    return onnx.op("MatMul", [x, onnx.constant(createFloat32Array(weights, [sourceLength, targetLength]))]);
  };
  const widthResized = resizeLastAxis(onnx.transpose(clips, 0, 1, 4, 2, 3), "width");
  const resized = resizeLastAxis(onnx.transpose(widthResized, 0, 1, 2, 4, 3), "height");
  return onnx.transpose(resized, 0, 1, 4, 3, 2);
}

/** Emits the nodes from the wrapper's input to the imported model's input. */
export function emitPreprocessing(onnx: OnnxBuilder, { input }: ImportedOnnxModel, spec: PreprocessingSpec): void {
  const { layout: modelLayout, frameCount } = spec.axes;
  const { channels, mean, std } = spec.normalization;
  const toPixelScale = (values: readonly number[]): string =>
    onnx.constant(createFloat32Array(values.map((value) => 255 * value)));

  let layout = modelLayout.includes("T") ? "NTHWC" : "NHWC";
  let x = onnx.input.name;
  if (frameCount) x = emitUniformFrameSampling(onnx, x, frameCount);
  x = onnx.cast(x, "float32");
  if (spec.resizeTo) x = emitCenteredResize(onnx, x, spec, spec.resizeTo);
  if (channels === "bgr") {
    x = onnx.op("Gather", [x, onnx.int64Constant(range(mean.length).reverse())], { axis: layout.length - 1 });
  }
  x = onnx.op("Div", [onnx.op("Sub", [x, toPixelScale(mean)]), toPixelScale(std)]);
  if (!modelLayout.includes("C")) {
    x = onnx.op("Gather", [x, onnx.int64Constant(0)], { axis: 4 });
    layout = "NTHW";
  }
  if (modelLayout.includes("1")) {
    x = onnx.reshape(x, [...Array(layout.length).fill(0), 1]);
    layout += "1";
  }
  x = onnx.transpose(x, ...[...modelLayout].map((axis) => layout.indexOf(axis)));
  onnx.op("Identity", [onnx.cast(x, input.dtype)], {}, toImportedName(input.name));
}
