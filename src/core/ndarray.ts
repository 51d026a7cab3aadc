import { sum } from "./math.js";
import { Random } from "./random.js";

/** The typed array that stores each dtype. 16-bit floats are stored as raw bits. */
export const TYPED_ARRAY_BY_DTYPE = {
  float64: Float64Array,
  float32: Float32Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  bool: Uint8Array,
} as const;

export type DType = keyof typeof TYPED_ARRAY_BY_DTYPE;
export type Shape = readonly number[];
export type TypedArray = (typeof TYPED_ARRAY_BY_DTYPE)[DType]["prototype"];

/** A row-major array in host memory: the exchange format between files, data loaders and inference backends. */
export interface NdArray<Data extends TypedArray = TypedArray> {
  readonly dtype: DType;
  readonly shape: Shape;
  readonly data: Data;
}

export function countElements(shape: Shape): number {
  return shape.reduce((count, size) => count * size, 1);
}

export function formatShape(shape: Shape): string {
  return `[${shape.join(", ")}]`;
}

export function isSameShape(a: Shape, b: Shape): boolean {
  return a.length === b.length && a.every((size, axis) => Object.is(size, b[axis]));
}

export function createFloat32Array(values: ArrayLike<number>, shape: Shape = [values.length]): NdArray<Float32Array> {
  return { dtype: "float32", shape, data: new Float32Array(values) };
}

export function createLabelArray(labels: readonly number[]): NdArray {
  return { dtype: "int64", shape: [labels.length], data: BigInt64Array.from(labels, BigInt) };
}

/** Creates uniform uint8 noise from a fixed seed. */
export function createNoiseArray(shape: Shape): NdArray<Uint8Array> {
  const random = new Random("noise");
  return { dtype: "uint8", shape, data: new Uint8Array(countElements(shape)).map(() => random.integer(256)) };
}

export function getByteView({ data }: NdArray): Uint8Array {
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

/** Concatenates `arrays` along axis 0. Their other dimensions must be equal. */
export function concatArrays<Data extends TypedArray>(arrays: readonly NdArray<Data>[]): NdArray<Data> {
  const { dtype } = arrays[0];
  const shape = arrays[0].shape.with(0, sum(arrays.map(({ shape: [length] }) => length)));
  const result = { dtype, shape, data: new TYPED_ARRAY_BY_DTYPE[dtype](countElements(shape)) as Data };
  const bytes = getByteView(result);
  let byteOffset = 0;
  for (const array of arrays) {
    bytes.set(getByteView(array), byteOffset);
    byteOffset += array.data.byteLength;
  }
  return result;
}

/** Stacks arrays of equal dtype and shape along a new axis 0. */
export function stackArrays<Data extends TypedArray>(arrays: readonly NdArray<Data>[]): NdArray<Data> {
  return concatArrays(arrays.map((array) => ({ ...array, shape: [1, ...array.shape] })));
}

/** Splits an array along axis 0 into views that share its memory. */
export function unstackArray<Data extends TypedArray>({ dtype, shape, data }: NdArray<Data>): NdArray<Data>[] {
  const [count, ...itemShape] = shape;
  const length = countElements(itemShape);
  const getView = (index: number): Data => data.subarray(index * length, (index + 1) * length) as Data;
  return Array.from({ length: count }, (_, index) => ({ dtype, shape: itemShape, data: getView(index) }));
}
