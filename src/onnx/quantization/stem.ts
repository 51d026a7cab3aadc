// A faster int8 form of a network's first convolution, whose input has too few channels for the int8 kernels.

import { range } from "../../core/math.js";
import type { Node, OpNode } from "../../graph/graph.js";
import { channelsOf, extentOf } from "../../graph/layers.js";
import { computePadding, lowerWindowTo2d, toFrameShape } from "../../graph/window.js";
import { concat } from "../../torch/functional.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensors } from "../../torch/tensor.js";
import type { OnnxBuilder } from "../builder.js";
import type { QuantizedOnnxValue } from "../export/layouts.js";
import { createInt8WeightEncoder } from "../export/weight-encoding.js";
import { emitDequantize, emitQuantize, type QuantParams } from "./quant-params.js";

/** Int8 kernels process channels in groups of this size. With other channel counts, a runtime falls back to im2col. */
const PACK_SIZE = 4;

const getWidth = (node: Node): number => node.shape.at(-1) as number;

/** Whether `node` is a 2D convolution with fewer than PACK_SIZE input channels that `emitPackedStem` supports. */
export function isPackableStem(node: Node): node is OpNode<"conv"> {
  if (node.op !== "conv" || node.groups > 1 || channelsOf(node.inputs[0]) >= PACK_SIZE) return false;
  const inputWidth = getWidth(node.inputs[0]);
  const strideX = node.stride.at(-1) as number;
  const is2d = node.shape.length === 4 || lowerWindowTo2d(node).clipView === toFrameShape;
  return is2d && inputWidth % PACK_SIZE === 0 && PACK_SIZE % strideX === 0 && getWidth(node) === inputWidth / strideX;
}

/** Reinterprets each channels-last row of `x` [B, C, H, W] as `width` pixels with `channelCount` channels. */
function emitRowReshape(onnx: OnnxBuilder, x: string, width: number, channelCount: number): string {
  return onnx.transpose(onnx.reshape(onnx.transpose(x, 0, 2, 3, 1), [0, 0, width, channelCount]), 0, 3, 1, 2);
}

/**
 * Emits `node` as an int8 convolution over packs: PACK_SIZE adjacent pixels form the channels of one input position,
 * and each output position holds all outputs whose window starts in that pack. It has more multiplications than the
 * original, and takes a third of the time.
 */
export function emitPackedStem(
  onnx: OnnxBuilder,
  node: OpNode<"conv">,
  input: QuantizedOnnxValue,
  { weight, bias }: Tensors,
  outputParams: QuantParams,
): string {
  const [outputChannels, inputChannels] = weight.shape;
  const [kernelHeight, kernelWidth] = node.kernel.slice(-2);
  const [strideY, strideX] = node.stride.slice(-2);
  const { front, back } = computePadding(node, extentOf(node.inputs[0]));
  const [paddingTop, paddingLeft] = front.slice(-2);
  const [paddingBottom] = back.slice(-2);

  const leftPackCount = Math.ceil(paddingLeft / PACK_SIZE);
  // Each output of a pack uses the original kernel at its own column offset within the packed kernel.
  const columnOffsets = range(PACK_SIZE / strideX).map((i) => leftPackCount * PACK_SIZE - paddingLeft + i * strideX);
  const kernelPackCount = Math.max(
    Math.ceil((Math.max(...columnOffsets) + kernelWidth) / PACK_SIZE),
    leftPackCount + 1,
  );
  const shiftedWeights = columnOffsets.map((offset) =>
    F.pad(weight, [offset, kernelPackCount * PACK_SIZE - offset - kernelWidth])
      .reshape(outputChannels, inputChannels, kernelHeight, kernelPackCount, PACK_SIZE)
      .permute(0, 4, 1, 2, 3)
      .reshape(outputChannels, PACK_SIZE * inputChannels, kernelHeight, kernelPackCount),
  );
  const packedBias = bias && concat(columnOffsets.map(() => bias));

  const packedInput = emitRowReshape(onnx, input.name, getWidth(node.inputs[0]) / PACK_SIZE, PACK_SIZE * inputChannels);
  const weightNames = createInt8WeightEncoder(input.quantParams)(onnx, concat(shiftedWeights), 0, packedBias);
  const packedOutput = onnx.op("Conv", [emitDequantize(onnx, packedInput, input.quantParams), ...weightNames], {
    kernel_shape: [kernelHeight, kernelPackCount],
    strides: [strideY, 1],
    pads: [paddingTop, leftPackCount, paddingBottom, kernelPackCount - 1 - leftPackCount],
  });
  return emitRowReshape(onnx, emitQuantize(onnx, packedOutput, outputParams), getWidth(node), outputChannels);
}
