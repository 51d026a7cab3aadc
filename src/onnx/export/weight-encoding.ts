import { range } from "../../core/math.js";
import { maximum } from "../../torch/functional.js";
import type { Tensor } from "../../torch/tensor.js";
import type { OnnxBuilder } from "../builder.js";
import type { QuantParams } from "../quantization/quant-params.js";

/**
 * Stores the weight and the optional bias of a layer in the ONNX graph, and returns the names of their float32 values.
 * `outputAxis` is the output channel axis of `weight`.
 */
export type WeightEncoder = (onnx: OnnxBuilder, weight: Tensor, outputAxis: number, bias?: Tensor) => string[];

const FLOAT16_MAX = 65504;
const INT8_MAX = 127;
/**
 * The largest weight magnitude for int8 kernels. Without VNNI, x86 adds pairs of products in 16 bits. 7-bit weights
 * cannot saturate that sum, so every CPU computes the same result.
 */
export const INT8_KERNEL_WEIGHT_MAX = 64;

/** Emits an initializer for each defined tensor. */
function emitConstants(onnx: OnnxBuilder, ...tensors: (Tensor | undefined)[]): string[] {
  return tensors.flatMap((tensor) => (tensor ? onnx.constant(tensor.read()) : []));
}

/** Returns the per-output-channel scales that map `weight` to ±`maxLevel`. They broadcast over `weight`. */
export function computeWeightScales(weight: Tensor, outputAxis: number, maxLevel: number): Tensor {
  const reducedAxes = range(weight.shape.length).filter((axis) => axis !== outputAxis);
  return weight.abs().max(reducedAxes, true).div(maxLevel).atLeast(1e-12);
}

/** Returns round(values / scales), still in a float dtype. */
export function quantizeSymmetric(values: Tensor, scales: Tensor): Tensor {
  return values.div(scales).round();
}

export const encodeFloat32Weights: WeightEncoder = (onnx, weight, _, bias) => emitConstants(onnx, weight, bias);

/** Stores the weight in float16 unless it would overflow. A runtime upcasts it once, when it loads the model. */
export const encodeFloat16Weights: WeightEncoder = (onnx, weight, outputAxis, bias) => {
  if (weight.abs().max().item() > FLOAT16_MAX) return encodeFloat32Weights(onnx, weight, outputAxis, bias);
  return [onnx.cast(onnx.constant(weight.to("float16").read()), "float32"), ...emitConstants(onnx, bias)];
};

/** Stores the weight in int8 for a layer without an int8 kernel. A runtime dequantizes it when it loads the model. */
export const encodeWeightOnlyInt8: WeightEncoder = (onnx, weight, outputAxis, bias) => {
  const scales = computeWeightScales(weight, outputAxis, INT8_MAX);
  const levels = onnx.cast(onnx.constant(quantizeSymmetric(weight, scales).to("int8").read()), "float32");
  return [onnx.op("Mul", [levels, ...emitConstants(onnx, scales)]), ...emitConstants(onnx, bias)];
};

/** Returns the encoder for an int8 convolution whose input is quantized with `inputParams`. */
export function createInt8WeightEncoder(inputParams: QuantParams): WeightEncoder {
  return (onnx, weight, outputAxis, bias) => {
    const emitQuantizedTensor = (values: Tensor, scales: Tensor, dtype: "int8" | "int32"): string => {
      const flatScales = scales.reshape(-1);
      const zeroPoints = flatScales.mul(0).to(dtype);
      const operands = emitConstants(onnx, quantizeSymmetric(values, scales).to(dtype), flatScales, zeroPoints);
      return onnx.op("DequantizeLinear", operands, { axis: outputAxis });
    };
    const weightScales = computeWeightScales(weight, outputAxis, INT8_KERNEL_WEIGHT_MAX);
    if (!bias) return [emitQuantizedTensor(weight, weightScales, "int8")];
    // The bias has the scale (input scale · weight scale), and must fit in int32 even where the weights are near zero.
    const minScales = bias.abs().div(inputParams.scale * 2 ** 30);
    const scales = maximum(weightScales, minScales.reshape(...weightScales.shape));
    const biasScales = scales.reshape(-1).mul(inputParams.scale);
    return [emitQuantizedTensor(weight, scales, "int8"), emitQuantizedTensor(bias, biasScales, "int32")];
  };
}
