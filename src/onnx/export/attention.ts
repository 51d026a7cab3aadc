import { computeRelativePositionBias, MASKED_ATTENTION_BIAS } from "../../backend/kernels/attention.js";
import { countElements, type Shape } from "../../core/ndarray.js";
import type { OpNode } from "../../graph/graph.js";
import { channelsOf, extentOf } from "../../graph/layers.js";
import type { Tensor } from "../../torch/tensor.js";
import type { OnnxBuilder } from "../builder.js";

/** ONNX values that partition one grid axis into windows. They are computed at run time, as time may be dynamic. */
interface AxisPartition {
  /** The padding that makes the axis a multiple of the window size, [1]. */
  readonly padding: string;
  /** The gather indices that cyclically shift the padded axis. */
  readonly shiftIndices: string;
  /** The gather indices that undo the shift and remove the padding. */
  readonly unshiftIndices: string;
  /** A region ID for each shifted position, broadcastable over the grid. Attention between regions is masked. */
  readonly regionIds: string;
}

function emitAxisPartition(
  onnx: OnnxBuilder,
  grid: string,
  axis: number,
  windowSize: number,
  shiftSize: number,
): AxisPartition {
  const op = (opType: string, ...inputs: (string | number)[]): string =>
    onnx.op(
      opType,
      inputs.map((input) => (typeof input === "number" ? onnx.int64Constant(input) : input)),
    );
  const size = op("Squeeze", onnx.shape(grid, axis + 1));
  const paddedSize = op("Mul", op("Div", op("Add", size, windowSize - 1), windowSize), windowSize);
  const shift = op("Where", op("Greater", size, windowSize), shiftSize, 0);
  const indices = op("Range", 0, paddedSize, 1);
  // The libtorch kernel shrinks the window to fit a short clip. Masking the padding as a region is equivalent.
  const regionBoundary = op("Where", op("Less", size, windowSize), size, op("Sub", paddedSize, shift));
  const regionIds = op("Where", op("Less", indices, regionBoundary), 0, 2 ** axis);
  return {
    padding: onnx.reshape(op("Sub", paddedSize, size), [1]),
    shiftIndices: op("Mod", op("Add", indices, shift), paddedSize),
    unshiftIndices: op("Mod", op("Add", op("Range", 0, size, 1), op("Sub", paddedSize, shift)), paddedSize),
    regionIds: onnx.reshape(regionIds, [1, 1, 1, 1, 1].with(axis + 1, -1)),
  };
}

/** Emits `applyWindowAttention` on `grid` [B, T, H, W, C]. `emitQkv` projects tokens to queries, keys and values. */
export function emitWindowAttention(
  onnx: OnnxBuilder,
  node: OpNode<"windowAttention">,
  grid: string,
  biasTable: Tensor,
  emitQkv: (tokens: string) => string,
): string {
  const gridSize = extentOf(node);
  const windowSize = node.window.map((size, axis) => Math.min(size, gridSize[axis] || size));
  const [, rowCount, columnCount] = gridSize.map((size, axis) => Math.ceil(size / windowSize[axis]));
  const tokenCount = countElements(windowSize);
  const channelCount = channelsOf(node);
  const headCount = biasTable.shape[1];
  const partitions = windowSize.map((size, axis) => emitAxisPartition(onnx, grid, axis, size, node.shift[axis]));

  const gatherAlongGrid = (x: string, indices: "shiftIndices" | "unshiftIndices"): string =>
    partitions.reduce((y, partition, axis) => onnx.op("Gather", [y, partition[indices]], { axis: axis + 1 }), x);
  const permuteBlocks = (x: string, splitShape: Shape, permutation: number[], mergedShape: Shape): string =>
    onnx.reshape(onnx.transpose(onnx.reshape(x, splitShape), ...permutation), mergedShape);
  const partitionWindows = (x: string, lastAxisSize: number): string => {
    const splitShape = [0, -1, windowSize[0], rowCount, windowSize[1], columnCount, windowSize[2], lastAxisSize];
    return permuteBlocks(x, splitShape, [0, 1, 3, 5, 2, 4, 6, 7], [0, -1, tokenCount, lastAxisSize]);
  };

  const endPadding = partitions.map((partition) => partition.padding);
  const padding = onnx.concat([onnx.int64Constant([0, 0, 0, 0, 0, 0]), ...endPadding, onnx.int64Constant([0])]);
  const windows = partitionWindows(gatherAlongGrid(onnx.op("Pad", [grid, padding]), "shiftIndices"), channelCount);
  const qkv = onnx.transpose(onnx.reshape(emitQkv(windows), [0, 0, 0, 3 * headCount, -1]), 0, 1, 3, 2, 4);
  const [queries, keys, values] = [0, 1, 2].map((i) => onnx.slice(qkv, 2, i * headCount, (i + 1) * headCount));

  const regionIds = partitions.map((partition) => partition.regionIds).reduce((a, b) => onnx.op("Add", [a, b]));
  const queryRegionIds = onnx.reshape(partitionWindows(regionIds, 1), [1, -1, 1, tokenCount, 1]);
  const keyRegionIds = onnx.reshape(queryRegionIds, [1, -1, 1, 1, tokenCount]);
  const isSameRegion = onnx.op("Equal", [queryRegionIds, keyRegionIds]);
  const maskBias = onnx.op("Where", [isSameRegion, onnx.floatConstant(0), onnx.floatConstant(MASKED_ATTENTION_BIAS)]);
  const positionBias = onnx.constant(computeRelativePositionBias(biasTable, node.window, tokenCount).read());
  const bias = onnx.op("Add", [positionBias, maskBias]);

  const products = onnx.op("MatMul", [queries, onnx.transpose(keys, 0, 1, 2, 4, 3)]);
  const scaledProducts = onnx.op("Mul", [products, onnx.floatConstant(Math.sqrt(headCount / channelCount))]);
  const probabilities = onnx.op("Softmax", [onnx.op("Add", [scaledProducts, bias])]);
  const attended = onnx.transpose(onnx.op("MatMul", [probabilities, values]), 0, 1, 3, 2, 4);
  const windowedShape = [0, -1, rowCount, columnCount, ...windowSize, channelCount];
  const paddedShape = [0, -1, rowCount * windowSize[1], columnCount * windowSize[2], channelCount];
  const paddedOutput = permuteBlocks(attended, windowedShape, [0, 1, 4, 2, 5, 3, 6, 7], paddedShape);
  return gatherAlongGrid(paddedOutput, "unshiftIndices");
}

/** Emits `applyGlobalAttention`. The queries, keys and values in `qkv` and the result are [B, …, C]. */
export function emitGlobalAttention(onnx: OnnxBuilder, node: OpNode<"attention">, qkv: string[]): string {
  const headSize = channelsOf(node) / node.heads;
  const [queries, keys, values] = qkv.map((x) => onnx.reshape(x, [0, -1, node.heads, headSize]));
  const products = onnx.op("MatMul", [onnx.transpose(queries, 0, 2, 1, 3), onnx.transpose(keys, 0, 2, 3, 1)]);
  const probabilities = onnx.op("Softmax", [onnx.op("Mul", [products, onnx.floatConstant(headSize ** -0.5)])]);
  const attended = onnx.op("MatMul", [probabilities, onnx.transpose(values, 0, 2, 1, 3)]);
  return onnx.reshape(onnx.transpose(attended, 0, 2, 1, 3), [0, ...extentOf(node), channelsOf(node)]);
}
