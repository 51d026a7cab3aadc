import type { Tensor } from "../../torch/tensor.js";
import type { OnnxBuilder } from "../builder.js";

const UINT8_MAX = 255;

/** Per-tensor affine quantization parameters: a uint8 value q represents (q − zeroPoint) · scale. */
export interface QuantParams {
  readonly scale: number;
  readonly zeroPoint: number;
}

/** The range is extended to include 0, which must be exactly representable for padding. */
export function computeQuantParams(min: number, max: number): QuantParams {
  const rangeMin = Math.min(min, 0);
  const rangeMax = Math.max(max, 0);
  const scale = Math.fround(Math.max((rangeMax - rangeMin) / UINT8_MAX, 1e-8));
  return { scale, zeroPoint: Math.round(-rangeMin / scale) };
}

/** Returns dequantize(quantize(x)) − x. */
export function computeQuantizationError(x: Tensor, { scale, zeroPoint }: QuantParams): Tensor {
  const levels = x.div(scale).round_();
  levels.clamp_(-zeroPoint, UINT8_MAX - zeroPoint);
  return levels.mul_(scale).sub_(x);
}

function emitUint8Constant(onnx: OnnxBuilder, value: number): string {
  return onnx.constant({ dtype: "uint8", shape: [], data: Uint8Array.of(value) });
}

export function emitQuantize(onnx: OnnxBuilder, x: string, { scale, zeroPoint }: QuantParams): string {
  return onnx.op("QuantizeLinear", [x, onnx.floatConstant(scale), emitUint8Constant(onnx, zeroPoint)]);
}

/** Dequantizes the input of an int8 operator. Runtimes fuse the QDQ pattern (dequantize, operator, quantize). */
export function emitDequantize(onnx: OnnxBuilder, x: string, { scale, zeroPoint }: QuantParams): string {
  return onnx.op("DequantizeLinear", [x, onnx.floatConstant(scale), emitUint8Constant(onnx, zeroPoint)]);
}

/**
 * Dequantizes the input of an operator that must stay in float. It avoids DequantizeLinear, after which ONNX Runtime
 * would quantize that operator's weights.
 */
export function emitFloatDequantize(onnx: OnnxBuilder, x: string, { scale, zeroPoint }: QuantParams): string {
  const levels = onnx.cast(x, "float32");
  const centered = zeroPoint === 0 ? levels : onnx.op("Sub", [levels, onnx.floatConstant(zeroPoint)]);
  return onnx.op("Mul", [centered, onnx.floatConstant(scale)]);
}

/** Clamps the uint8 value `x` to the real range [0, max]. It emits nothing if `x` can only represent that range. */
export function emitQuantizedClip(onnx: OnnxBuilder, x: string, params: QuantParams, max: number): string {
  const { scale, zeroPoint } = params;
  const maxLevel = Math.min(zeroPoint + Math.round(max / scale), UINT8_MAX);
  if (zeroPoint === 0 && maxLevel === UINT8_MAX) return x;
  return onnx.op("Clip", [x, emitUint8Constant(onnx, zeroPoint), emitUint8Constant(onnx, maxLevel)]);
}
