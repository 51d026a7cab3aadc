// The kernels of native/kernels/cpu/convolution.cc for bfloat16, and of winograd-float.cc for float32.

import type { DType, Shape } from "../../core/ndarray.js";
import type { OpNode } from "../../graph/graph.js";
import { channelsOf } from "../../graph/layers.js";
import { withBackward } from "../../torch/autograd.js";
import {
  hasTiledConv,
  packTiledConvWeight,
  type TiledConvAlgorithm,
  tiledConv,
  tiledConvWeightGradients,
} from "../../torch/cpu-operators.js";
import { capabilities, type Hardware, type Precision } from "../../torch/device.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { applyFusedRelu } from "./elementwise.js";

type ConvNode = OpNode<"conv">;

const ALGORITHM_BY_KERNEL_SIZE: Readonly<Record<string, TiledConvAlgorithm>> = {
  "1,1": "pointwise",
  "1,1,1": "pointwise",
  "3,3": "winograd",
  "1,3,3": "winograd",
  "3,3,3": "winograd",
};

/** When input channels × output channels is below this value, oneDNN's convolution is faster. */
const MIN_CHANNEL_PRODUCT = { bfloat16: 32 * 32, float32: 32 * 64 };
/** The float32 kernel transforms its weights in every call, which this many 4×4 tiles amortize. */
const MIN_FLOAT_TILE_COUNT = 64;
/** On smaller feature maps, most of a 4×4 tile is padding. */
const MIN_PIXELS_PER_FLOAT_TILE = 10;
/** The length that is assumed for a clip whose time axis is symbolic. */
const TYPICAL_FRAME_COUNT = 16;

function getAlgorithm({ kernel }: ConvNode, dtype: DType): TiledConvAlgorithm | undefined {
  const algorithm = ALGORITHM_BY_KERNEL_SIZE[kernel.join()];
  if (dtype === "float32") return algorithm === "winograd" ? "floatWinograd" : undefined;
  return dtype === "bfloat16" && capabilities.cpuBfloat16 ? algorithm : undefined;
}

/** Whether a float32 input of `shape` is large enough for the Winograd kernel to be faster than oneDNN's. */
export function hasEnoughTiles(shape: Shape): boolean {
  const [height, width] = shape.slice(-2);
  const frameTileCount = Math.ceil(height / 4) * Math.ceil(width / 4);
  const frameCount = shape[0] * (shape.length === 5 ? shape[2] || TYPICAL_FRAME_COUNT : 1);
  return (
    frameCount * frameTileCount >= MIN_FLOAT_TILE_COUNT && height * width >= MIN_PIXELS_PER_FLOAT_TILE * frameTileCount
  );
}

export function canUseTiledConv(node: ConvNode, { device, precision }: Hardware): boolean {
  const algorithm = device === "cpu" ? getAlgorithm(node, precision) : undefined;
  if (!algorithm) return false;
  const { kernel, stride, padding, groups, transposed } = node;
  const inputChannels = channelsOf(node.inputs[0]);
  const outputChannels = channelsOf(node);
  const minChannelProduct = MIN_CHANNEL_PRODUCT[precision === "float32" ? precision : "bfloat16"];
  const preservesSize = kernel.every((size, axis) => stride[axis] === 1 && padding[axis] === size >> 1);
  const hasSupportedChannels =
    inputChannels % 16 === 0 && outputChannels % 16 === 0 && inputChannels * outputChannels >= minChannelProduct;
  const hasSupportedWeight = node.weights?.weight.shape.length !== 3 && groups === 1 && !transposed;
  return hasSupportedWeight && preservesSize && hasSupportedChannels && hasTiledConv(algorithm);
}

/** Transformed float32 weights take four times the memory, so a frozen network keeps them as they are. */
export function packTiledWeight(node: ConvNode, weight: Tensor, precision: Precision): Tensor {
  if (precision === "float32") return weight.channelsLast();
  return packTiledConvWeight(getAlgorithm(node, precision) as TiledConvAlgorithm, weight);
}

/** The inference path, with a weight from `packTiledWeight`. */
export function applyPackedTiledConv(node: ConvNode, [x, residual]: Tensor[], { weight, bias }: Tensors): Tensor {
  const algorithm = getAlgorithm(node, x.dtype) as TiledConvAlgorithm;
  const packedWeight = algorithm === "floatWinograd" ? packTiledConvWeight(algorithm, weight) : weight;
  return tiledConv(algorithm, x, packedWeight, channelsOf(node), { bias, residual, relu: node.relu });
}

/** The differentiable path, which packs the weight on every call. */
export function applyTiledConv(node: ConvNode, inputs: Tensor[], { weight, bias }: Tensors): Tensor {
  const [x, residual] = inputs;
  const algorithm = getAlgorithm(node, x.dtype) as TiledConvAlgorithm;
  const convFunction = {
    forward: () => ({
      output: tiledConv(algorithm, x, packTiledConvWeight(algorithm, weight), channelsOf(node), { bias, residual }),
      saved: [x, weight],
    }),
    backward(outputGradient: Tensor, [savedInput, savedWeight]: Tensor[]): Tensor[] {
      const reversedWeight = packTiledConvWeight(algorithm, savedWeight, true);
      const inputGradient = tiledConv(algorithm, outputGradient, reversedWeight, channelsOf(node.inputs[0]));
      const [weightGradient, biasGradient] = tiledConvWeightGradients(
        algorithm,
        savedInput,
        outputGradient,
        savedWeight,
      );
      return [inputGradient, ...(residual ? [outputGradient] : []), weightGradient, ...(bias ? [biasGradient] : [])];
    },
  };
  return applyFusedRelu(node, withBackward(convFunction, ...inputs, weight, ...(bias ? [bias] : [])));
}
