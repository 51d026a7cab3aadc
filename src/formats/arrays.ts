// Converts the raw bytes and strided views in a file to row-major arrays.
import * as z from "zod";
import {
  countElements,
  type DType,
  formatShape,
  type NdArray,
  type Shape,
  TYPED_ARRAY_BY_DTYPE,
  type TypedArray,
} from "../core/ndarray.js";
import { createCorruptFileError, type MemoryBudget } from "./binary.js";

export const MAX_AXIS_COUNT = 32;

export const sizeSchema = z.int().nonnegative();
export const shapeSchema = z.array(sizeSchema).max(MAX_AXIS_COUNT);

/** The positions of an array's elements in a flat storage. `strides` and `offset` count elements, not bytes. */
interface StridedView {
  shape: Shape;
  strides: readonly number[];
  offset: number;
}

/** Copies little-endian, row-major `bytes` into a new array with aligned memory. */
export function copyBytesToArray(dtype: DType, shape: Shape, bytes: Uint8Array): NdArray {
  return viewBytesAsArray(dtype, shape, new Uint8Array(bytes));
}

/** Returns an array that shares the memory of `bytes`, which must be aligned for `dtype`. */
export function viewBytesAsArray(dtype: DType, shape: Shape, bytes: Uint8Array): NdArray {
  const ArrayType = TYPED_ARRAY_BY_DTYPE[dtype];
  const elementCount = countElements(shape);
  if (elementCount * ArrayType.BYTES_PER_ELEMENT !== bytes.length) {
    throw createCorruptFileError(`${bytes.length} bytes do not match dtype ${dtype} and shape ${formatShape(shape)}`);
  }
  return { dtype, shape, data: new ArrayType(bytes.buffer as ArrayBuffer, bytes.byteOffset, elementCount) };
}

export function createColumnMajorView(shape: Shape): StridedView {
  return { shape, strides: shape.map((_, axis) => countElements(shape.slice(0, axis))), offset: 0 };
}

/** Copies the elements of a view of `storage` into `output` in row-major order, and returns `output`. */
export function gatherElements<Output extends { length: number; [index: number]: unknown }>(
  storage: ArrayLike<Output[number]>,
  { shape, strides, offset }: StridedView,
  output: Output,
): Output {
  // Axes of size 1 are dropped, because each would add one recursive call per element.
  const axes = shape.map((size, axis) => ({ size, stride: strides[axis] })).filter(({ size }) => size > 1);
  let outputIndex = 0;
  const copyAxis = (axis: number, position: number): void => {
    const { size, stride } = axes[axis] ?? { size: 1, stride: 0 };
    if (axis < axes.length - 1) {
      for (let index = 0; index < size; index++) copyAxis(axis + 1, position + index * stride);
    } else {
      for (let index = 0; index < size; index++) output[outputIndex++] = storage[position + index * stride];
    }
  };
  if (output.length > 0) copyAxis(0, offset);
  return output;
}

/** Returns `view` of a storage as a row-major array, which shares the storage's memory if the view is contiguous. */
export function toContiguousArray({ dtype, data }: NdArray, view: StridedView, budget: MemoryBudget): NdArray {
  const { shape, strides, offset } = view;
  const elementCount = countElements(shape);
  const lastIndex = shape.reduce((position, size, axis) => position + (size - 1) * strides[axis], offset);
  if (elementCount !== 0 && !(lastIndex < data.length)) {
    throw createCorruptFileError(`a tensor of shape ${formatShape(shape)} does not fit its storage`);
  }
  const isRowMajor = shape.every((size, axis) => size === 1 || strides[axis] === countElements(shape.slice(axis + 1)));
  if (isRowMajor) return { dtype, shape, data: data.subarray(offset, offset + elementCount) };
  budget.reserveBytes(elementCount * data.BYTES_PER_ELEMENT);
  return { dtype, shape, data: gatherElements<TypedArray>(data, view, new TYPED_ARRAY_BY_DTYPE[dtype](elementCount)) };
}

/** Converts the values of an array of any dtype. 64-bit integers above 2⁵³ are rounded. */
export function toFloat64({ dtype, data }: NdArray): Float64Array {
  if (data instanceof BigInt64Array) return Float64Array.from(data, Number);
  if (dtype === "float16") return new Float64Array(new Float16Array(new Uint16Array(data).buffer));
  if (dtype === "bfloat16") return new Float64Array(upcastBfloat16(data));
  return new Float64Array(data);
}

/** A bfloat16 is the upper 16 bits of a float32. */
function upcastBfloat16(bitPatterns: ArrayLike<number>): Float32Array {
  return new Float32Array(new Uint32Array(bitPatterns).map((bits) => bits << 16).buffer);
}
