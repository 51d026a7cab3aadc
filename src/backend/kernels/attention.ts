import { countElements, type Shape } from "../../core/ndarray.js";
import type { OpNode } from "../../graph/graph.js";
import { arange, concat, roll, total } from "../../torch/functional.js";
import * as F from "../../torch/nn-functional.js";
import type { Device, Tensor, Tensors } from "../../torch/tensor.js";
import { applyLinear } from "./linear.js";

/** The axes T, H and W of a token grid [B, T, H, W, C]. */
const GRID_AXES = [1, 2, 3];
/** The value that is added to the attention logits of masked pairs of tokens. */
export const MASKED_ATTENTION_BIAS = -100;
/** Each head of each window counts as one attention head, and a CUDA launch accepts fewer than 2¹⁶. */
const MAX_HEADS_PER_LAUNCH = 2 ** 15;

/** [B, T, H, W, C] → [B, windows, tokens, C]. */
function partitionWindows(grid: Tensor, windowSize: Shape): Tensor {
  const [batchSize, , , , channelCount] = grid.shape;
  const splitShape = windowSize.flatMap((size, axis) => [grid.shape[axis + 1] / size, size]);
  const windows = grid.reshape(batchSize, ...splitShape, channelCount).permute(0, 1, 3, 5, 2, 4, 6, 7);
  return windows.reshape(batchSize, -1, countElements(windowSize), channelCount);
}

/** The inverse of `partitionWindows`. [B, windows, tokens, C] → [B, ...gridSize, C]. */
function mergeWindows(windows: Tensor, windowSize: Shape, gridSize: Shape): Tensor {
  const [batchSize] = windows.shape;
  const windowCounts = gridSize.map((size, axis) => size / windowSize[axis]);
  const grid = windows.reshape(batchSize, ...windowCounts, ...windowSize, -1).permute(0, 1, 4, 2, 5, 3, 6, 7);
  return grid.reshape(batchSize, ...gridSize, -1);
}

/**
 * Returns the sum over the three axes of `mapCoordinates` at each grid position, [1, T, H, W, 1]. The coordinates are
 * created on the device, so that a CUDA graph can capture them.
 */
function sumOverGridAxes(
  gridSize: Shape,
  device: Device,
  mapCoordinates: (coordinates: Tensor, axis: number) => Tensor,
): Tensor {
  const axisValues = gridSize.map((size, axis) => {
    const broadcastShape = gridSize.map((_, otherAxis) => (otherAxis === axis ? size : 1));
    return mapCoordinates(arange(size, { dtype: "int64", device }).reshape(1, ...broadcastShape, 1), axis);
  });
  return total(axisValues);
}

/** Looks up the row of `table` for the offset of each query from each key. Returns [heads, tokens, tokens]. */
export function computeRelativePositionBias(table: Tensor, fullWindowSize: Shape, tokenCount: number): Tensor {
  const offsetCounts = fullWindowSize.map((size) => 2 * size - 1);
  const flatPositions = sumOverGridAxes(fullWindowSize, table.device, (coordinates, axis) =>
    coordinates.mul(countElements(offsetCounts.slice(axis + 1))),
  );
  const queryPositions = flatPositions.reshape(-1, 1).slice(0, 0, tokenCount);
  const rowIndices = queryPositions.sub(queryPositions.reshape(1, -1)).add(countElements(offsetCounts) >> 1);
  return table.indexSelect(0, rowIndices.reshape(-1)).permute(1, 0).reshape(-1, tokenCount, tokenCount);
}

/**
 * Returns a mask [windows, 1, tokens, tokens] of the pairs of tokens that share a window only because the cyclic shift
 * wrapped one of them around the border.
 */
function computeShiftedWindowMask(gridSize: Shape, windowSize: Shape, shift: Shape, device: Device): Tensor {
  const regionIds = sumOverGridAxes(gridSize, device, (coordinates, axis) =>
    coordinates.ge(gridSize[axis] - shift[axis]).mul(2 ** axis),
  );
  const queryRegionIds = partitionWindows(regionIds, windowSize).permute(1, 0, 2, 3);
  return queryRegionIds.ne(queryRegionIds.permute(0, 1, 3, 2));
}

/** `qkv` [B, windows, tokens, 3·C] → [B, windows, tokens, C]. `bias` is [windows, heads, tokens, tokens]. */
function attendWithinWindows(qkv: Tensor, bias: Tensor): Tensor {
  const [windowCount, headCount, tokenCount] = bias.shape;
  const [batchSize] = qkv.shape;
  const [queries, keys, values] = qkv
    .reshape(batchSize, windowCount, tokenCount, 3, headCount, -1)
    .permute(3, 0, 1, 4, 2, 5)
    .reshape(3, batchSize, windowCount * headCount, tokenCount, -1)
    .unbind();
  const operands = [queries, keys, values, bias.reshape(1, -1, tokenCount, tokenCount)];
  const [queryChunks, keyChunks, valueChunks, biasChunks] = operands.map((x) => x.split(MAX_HEADS_PER_LAUNCH, 1));
  const outputChunks = queryChunks.map((queryChunk, index) =>
    F.scaledDotProductAttention(queryChunk, keyChunks[index], valueChunks[index], biasChunks[index]),
  );
  return concat(outputChunks, 1)
    .reshape(batchSize, windowCount, headCount, tokenCount, -1)
    .permute(0, 1, 3, 2, 4)
    .reshape(batchSize, windowCount, tokenCount, -1);
}

/** Shifted-window attention (Liu et al., Video Swin Transformer, CVPR 2022) on a token grid [B, T, H, W, C]. */
export function applyWindowAttention(node: OpNode<"windowAttention">, grid: Tensor, weights: Tensors): Tensor {
  const gridSize = grid.shape.slice(1, 4);
  const windowSize = node.window.map((size, axis) => Math.min(size, gridSize[axis]));
  const shift = node.shift.map((size, axis) => (gridSize[axis] > windowSize[axis] ? size : 0));
  const paddedSize = gridSize.map((size, axis) => Math.ceil(size / windowSize[axis]) * windowSize[axis]);
  const shiftCyclically = (x: Tensor, direction: 1 | -1): Tensor => {
    const shifts = shift.map((size) => direction * size);
    return shifts.some(Boolean) ? roll(x, shifts, GRID_AXES) : x;
  };

  const padding = [0, 0, ...[2, 1, 0].flatMap((axis) => [0, paddedSize[axis] - gridSize[axis]])];
  const paddedGrid = padding.some(Boolean) ? F.pad(grid, padding) : grid;
  const windows = partitionWindows(shiftCyclically(paddedGrid, -1), windowSize);
  const maskBias = computeShiftedWindowMask(paddedSize, windowSize, shift, grid.device).mul(MASKED_ATTENTION_BIAS);
  const positionBias = computeRelativePositionBias(weights.table, node.window, countElements(windowSize));
  const bias = positionBias.add(maskBias).to(grid.dtype).contiguous();
  const attended = attendWithinWindows(applyLinear(windows, weights), bias);
  const paddedOutput = shiftCyclically(mergeWindows(attended, windowSize, paddedSize), 1);
  return GRID_AXES.reduce((x, axis) => x.slice(axis, 0, grid.shape[axis]), paddedOutput);
}

/** Multi-head attention over all positions. The queries, keys and values in `qkv` and the result are [B, C, …]. */
export function applyGlobalAttention({ heads, shape }: OpNode<"attention">, qkv: Tensor[]): Tensor {
  const [, channelCount, ...spatialShape] = shape;
  const splitHeads = (x: Tensor): Tensor =>
    x
      .moveAxis(1, -1)
      .reshape(x.shape[0], -1, heads, channelCount / heads)
      .permute(0, 2, 1, 3);
  const [queries, keys, values] = qkv.map(splitHeads);
  return F.scaledDotProductAttention(queries, keys, values)
    .permute(0, 2, 1, 3)
    .reshape(-1, ...spatialShape, channelCount)
    .moveAxis(-1, 1);
}

/** Returns the embeddings that `node` adds to each sample, [1, …, C]. */
export function computePositionEmbeddings(node: OpNode<"positions">, table: Tensor): Tensor {
  const [, channelCount, ...spatialShape] = node.shape;
  return table
    .slice(1, 1)
    .add(table.slice(1, 0, 1))
    .reshape(1, ...spatialShape, channelCount);
}
