// Adapts pretrained weights to a model with other classes, joints or input channels.

import { range, sum } from "../core/math.js";
import { countElements, createFloat32Array, isSameShape, type NdArray } from "../core/ndarray.js";
import { toFloat64 } from "../formats/arrays.js";
import { listWeights } from "../graph/graph.js";
import type { NamedArrays } from "../graph/weights.js";
import type { Model } from "./model-file.js";

/**
 * Returns a copy of `initial` in which index j along `axis` holds index `sourceIndices[j]` of `pretrained`. A negative
 * source index keeps the initial values.
 */
export function copyMatchingRows(
  initial: NdArray,
  pretrained: NdArray,
  axis: number,
  sourceIndices: readonly number[],
): NdArray {
  const pretrainedValues = toFloat64(pretrained);
  const rowLength = countElements(initial.shape.slice(axis + 1));
  const data = Float32Array.from(toFloat64(initial), (initialValue, index) => {
    const rowIndex = Math.floor(index / rowLength);
    const outerIndex = Math.floor(rowIndex / sourceIndices.length);
    const sourceIndex = sourceIndices[rowIndex % sourceIndices.length];
    if (sourceIndex < 0) return initialValue;
    return pretrainedValues[(outerIndex * pretrained.shape[axis] + sourceIndex) * rowLength + (index % rowLength)];
  });
  return { dtype: "float32", shape: initial.shape, data };
}

/**
 * Adapts the first layer of `pretrained` if its input channel count differs from that of `model`, as between RGB and
 * optical flow. The weight is summed over the old channels and divided equally among the new ones.
 */
export function adaptInputChannels(pretrained: NamedArrays, model: Model): NamedArrays {
  const [{ key, shape }] = listWeights(model.graph);
  const pretrainedShape = pretrained[key]?.shape ?? shape;
  const oldChannelCount = pretrainedShape[1];
  const newChannelCount = shape[1];
  if (oldChannelCount === newChannelCount) return pretrained;
  if (!isSameShape(pretrainedShape.toSpliced(1, 1), shape.toSpliced(1, 1))) return pretrained;

  const oldValues = toFloat64(pretrained[key]);
  const kernelVolume = countElements(shape.slice(2));
  const newValues = range(countElements(shape)).map((index) => {
    const outputChannel = Math.floor(index / kernelVolume / newChannelCount);
    const offset = outputChannel * oldChannelCount * kernelVolume + (index % kernelVolume);
    return sum(range(oldChannelCount).map((channel) => oldValues[offset + channel * kernelVolume])) / newChannelCount;
  });
  return { ...pretrained, [key]: createFloat32Array(newValues, shape) };
}
