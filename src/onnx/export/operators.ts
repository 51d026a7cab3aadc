// Translates graph nodes to ONNX operators.

import { computePositionEmbeddings } from "../../backend/kernels/attention.js";
import { toAggregationMatrix } from "../../backend/kernels/clip.js";
import { range } from "../../core/math.js";
import { createFloat32Array } from "../../core/ndarray.js";
import { type Activation, type Node, type OpNode, type SlidingWindow, toReshapeSizes } from "../../graph/graph.js";
import { channelsOf, extentOf } from "../../graph/layers.js";
import { computePadding, isPointwise, lowerWindowTo2d, toFrameShape } from "../../graph/window.js";
import { full } from "../../torch/functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import type { OnnxAttributes, OnnxBuilder } from "../builder.js";
import { emitGlobalAttention, emitWindowAttention } from "./attention.js";
import { getAxisIndex, type TensorLayout } from "./layouts.js";
import type { WeightEncoder } from "./weight-encoding.js";

type WindowNode = Node & SlidingWindow;

/** Returns the layout in which the window of `node` is 2D, if there is one. A pointwise window is 2D in both. */
function selectWindowLayout(node: WindowNode, currentLayout: TensorLayout): TensorLayout {
  const { clipView } = lowerWindowTo2d(node);
  if (!clipView) return "channelsFirst";
  if (isPointwise(node) && (currentLayout === "channelsFirst" || currentLayout === "temporal")) return "temporal";
  return clipView === toFrameShape ? "frames" : "temporal";
}

/** Returns the layout that `node` requires of its inputs. If it accepts any, that is its first input's layout. */
export function selectInputLayout(node: Node, currentLayout: TensorLayout): TensorLayout {
  const rank = node.inputs[0].shape.length;
  if ("kernel" in node) return selectWindowLayout(node, currentLayout);
  switch (node.op) {
    case "linear":
    case "layerNorm":
    case "attention":
    case "positions":
    case "windowAttention":
    case "aggregateJoints":
      return "channelsLast";
    case "shiftFrames":
      return currentLayout === "frames" ? "sequence" : currentLayout;
    case "resize":
      return rank === 5 ? "frames" : "channelsFirst";
    case "affine":
      return getAxisIndex(1, currentLayout, rank) === 1 ? currentLayout : "channelsFirst";
    case "slice":
    case "concat":
      return getAxisIndex(node.axis, currentLayout, rank) < 0 ? "channelsFirst" : currentLayout;
    case "reduce":
      return currentLayout === "frames" && node.axis === 2 ? "sequence" : "channelsFirst";
    case "partLinear":
    case "powerMean":
    case "reshape":
    case "loop":
      return "channelsFirst";
    default:
      return currentLayout;
  }
}

/** Returns the kernel, stride and padding attributes of a convolution or pooling node. */
function getWindowAttributes(node: WindowNode): OnnxAttributes {
  const inputSize = extentOf(node.inputs[0]);
  const { front, back } = computePadding(node, inputSize);
  const frontWindow = lowerWindowTo2d({ ...node, padding: front });
  const backWindow = lowerWindowTo2d({ ...node, padding: back });
  const attributes = { kernel_shape: frontWindow.kernel, strides: frontWindow.stride };
  const hasDynamicPadding = (size: number, axis: number): boolean =>
    Number.isNaN(size) && node.kernel[axis] > 1 && node.stride[axis] > 1;
  if (node.same && inputSize.some(hasDynamicPadding)) return { ...attributes, auto_pad: "SAME_UPPER" };
  return { ...attributes, pads: [...frontWindow.padding, ...backWindow.padding] };
}

/**
 * Emits a nearest-neighbor resize as channels-last gathers with libtorch's source indices. Runtimes round differently
 * for a non-integer scale factor, and their Resize is ten times slower than this on uint8.
 */
export function emitNearestResize(onnx: OnnxBuilder, node: OpNode<"resize">, x: string): string {
  const inputSize = node.inputs[0].shape.slice(-2);
  const outputSize = node.shape.slice(-2);
  const resizeAxis = (images: string, axis: number): string => {
    const step = Math.fround(inputSize[axis] / outputSize[axis]);
    const sourceIndices = range(outputSize[axis]).map((index) => Math.floor(Math.fround(index * step)));
    return onnx.op("Gather", [images, onnx.int64Constant(sourceIndices)], { axis: axis + 1 });
  };
  return onnx.transpose([1, 0].reduce(resizeAxis, onnx.transpose(x, 0, 2, 3, 1)), 0, 3, 1, 2);
}

function emitResize(onnx: OnnxBuilder, node: OpNode<"resize">, x: string): string {
  const inputSize = node.inputs[0].shape.slice(-2);
  const outputSize = node.shape.slice(-2);
  const scaleFactors = outputSize.map((size, axis) => size / inputSize[axis]);
  const hasIntegerFactors = scaleFactors.every(Number.isInteger);
  if (node.mode === "nearest" && !hasIntegerFactors) return emitNearestResize(onnx, node, x);
  const scalesOrSizes = hasIntegerFactors
    ? [onnx.constant(createFloat32Array([1, 1, ...scaleFactors]))]
    : ["", onnx.concat([onnx.shape(x, 0, 2), onnx.int64Constant(outputSize)])];
  const attributes: OnnxAttributes =
    node.mode === "nearest"
      ? { mode: "nearest", nearest_mode: "floor", coordinate_transformation_mode: "asymmetric" }
      : { mode: "linear", coordinate_transformation_mode: node.alignCorners ? "align_corners" : "half_pixel" };
  const name = onnx.op("Resize", [x, "", ...scalesOrSizes], attributes);
  // Unless the batch size is declared unchanged, ONNX Runtime reshapes both operands of every later Add. Only the
  // nearest mode is declared, because a bilinear `x` may be uint8, whereas a nearest one is always float32.
  if (node.shape.length === 4 && node.mode === "nearest") {
    onnx.declareValueInfo({ name, dtype: "float32", shape: ["batch", ...node.shape.slice(1)] });
  }
  return name;
}

const ACTIVATION_EMITTERS: Record<Activation, (onnx: OnnxBuilder, x: string) => string> = {
  relu6: (onnx, x) => onnx.op("Clip", [x, onnx.floatConstant(0), onnx.floatConstant(6)]),
  leakyRelu: (onnx, x) => onnx.op("LeakyRelu", [x], { alpha: { float: 0.01 } }),
  sigmoid: (onnx, x) => onnx.op("Sigmoid", [x]),
  gelu(onnx, x) {
    const erf = onnx.op("Erf", [onnx.op("Div", [x, onnx.floatConstant(Math.SQRT2)])]);
    const gate = onnx.op("Add", [erf, onnx.floatConstant(1)]);
    return onnx.op("Mul", [onnx.op("Mul", [x, gate]), onnx.floatConstant(0.5)]);
  },
};

/** Emits one node of a folded graph, whose `inputs` are in `layout`. It mirrors `computeNode` in the backend. */
export function emitNode(
  onnx: OnnxBuilder,
  node: Node,
  inputs: string[],
  layout: TensorLayout,
  weights: Tensors,
  encodeWeights: WeightEncoder,
): string {
  const [x] = inputs;
  const toOnnxAxis = (axis: number): number => getAxisIndex(axis, layout, node.inputs[0].shape.length);
  const emitConstants = (...tensors: Tensor[]): string[] => tensors.map((tensor) => onnx.constant(tensor.read()));
  const emitLinear = (tokens: string): string => {
    const [weight, bias] = encodeWeights(onnx, weights.weight.permute(1, 0), 1, weights.bias);
    const products = onnx.op("MatMul", [tokens, weight]);
    return bias ? onnx.op("Add", [products, bias]) : products;
  };
  switch (node.op) {
    case "input":
    case "batchNorm":
    case "dropout":
    case "widen":
      return x;
    case "conv": {
      const weight = weights.weight.reshape(...weights.weight.shape.slice(0, 2), ...lowerWindowTo2d(node).kernel);
      const operands = [x, ...encodeWeights(onnx, weight, node.transposed ? 1 : 0, weights.bias)];
      const attributes = { ...getWindowAttributes(node), group: node.groups };
      return onnx.op(node.transposed ? "ConvTranspose" : "Conv", operands, attributes);
    }
    case "linear":
      return emitLinear(x);
    case "partLinear": {
      const products = onnx.op("MatMul", [onnx.transpose(x, 2, 0, 1), ...encodeWeights(onnx, weights.weight, 2)]);
      return onnx.transpose(products, 1, 2, 0);
    }
    case "windowAttention":
      return emitWindowAttention(onnx, node, x, weights.table, emitLinear);
    case "attention":
      return emitGlobalAttention(onnx, node, inputs);
    case "positions":
      return onnx.op("Add", [x, ...emitConstants(computePositionEmbeddings(node, weights.table))]);
    case "layerNorm": {
      const operands = [x, ...emitConstants(weights.weight, weights.bias)];
      return onnx.op("LayerNormalization", operands, { epsilon: { float: node.epsilon } });
    }
    case "unitLength": {
      const norm = onnx.op("ReduceL2", [x], { axes: [toOnnxAxis(1)] });
      return onnx.op("Div", [x, onnx.op("Max", [norm, onnx.floatConstant(1e-12)])]);
    }
    case "affine": {
      // Runtimes fuse a BatchNormalization with the following ReLU, but not a Mul and an Add.
      const zeroMean = full([channelsOf(node)], 0);
      const unitVariance = full([channelsOf(node)], 1);
      const operands = [x, ...emitConstants(weights.scale, weights.shift, zeroMean, unitVariance)];
      return onnx.op("BatchNormalization", operands, { epsilon: { float: 0 } });
    }
    case "relu":
      return onnx.op("Relu", inputs);
    case "activation":
      return ACTIVATION_EMITTERS[node.name](onnx, x);
    case "add":
      return onnx.op("Add", inputs);
    case "subtract":
      return onnx.op("Sub", inputs);
    case "multiply":
      return onnx.op("Mul", inputs);
    case "maxPool":
      return onnx.op("MaxPool", inputs, getWindowAttributes(node));
    case "averagePool":
      return onnx.op("AveragePool", inputs, { ...getWindowAttributes(node), count_include_pad: 1 });
    case "resize":
      return emitResize(onnx, node, x);
    case "reduce": {
      const opType = node.by === "max" ? "ReduceMax" : "ReduceMean";
      return onnx.op(opType, inputs, { axes: [toOnnxAxis(node.axis)], keepdims: 0 });
    }
    case "powerMean": {
      const exponent = weights.power.item();
      const clamped = onnx.op("Max", [x, onnx.floatConstant(node.floor)]);
      const powers = onnx.op("Pow", [clamped, onnx.floatConstant(exponent)]);
      const mean = onnx.op("ReduceMean", [powers], { axes: [-1], keepdims: 0 });
      return onnx.op("Pow", [mean, onnx.floatConstant(1 / exponent)]);
    }
    case "reshape":
      return onnx.reshape(x, toReshapeSizes(node.shape).with(0, 0));
    case "slice": {
      const end = Number.isNaN(node.end) ? Number.MAX_SAFE_INTEGER : node.end;
      return onnx.slice(x, toOnnxAxis(node.axis), node.start, end);
    }
    case "concat":
      return onnx.concat(inputs, toOnnxAxis(node.axis));
    case "shiftFrames": {
      const axis = toOnnxAxis(2);
      const rank = layout === "temporal" ? 4 : 5;
      // ONNX lists the front padding of every axis, and then the back padding of every axis.
      const pads = Array<number>(2 * rank).fill(0);
      pads[node.offset > 0 ? axis : rank + axis] = Math.abs(node.offset);
      const [start, end] = node.offset > 0 ? [0, -node.offset] : [-node.offset, Number.MAX_SAFE_INTEGER];
      return onnx.slice(onnx.op("Pad", [x, onnx.int64Constant(pads)]), axis, start, end);
    }
    case "aggregateJoints": {
      const matrix = toAggregationMatrix(weights.weight);
      const features = onnx.reshape(x, [0, 0, 0, matrix.shape[1], channelsOf(node)]);
      return onnx.op("MatMul", [...emitConstants(matrix), features]);
    }
    case "loop": {
      const frameCount = onnx.shape(x, 2);
      const dividend = onnx.op("Add", [frameCount, onnx.int64Constant([node.frames - 1])]);
      const repeatCount = onnx.op("Div", [dividend, frameCount]);
      return onnx.op("Tile", [x, onnx.concat([onnx.int64Constant([1, 1]), repeatCount, onnx.int64Constant([1, 1])])]);
    }
  }
}
