// The JavaScript values that a pickle decodes to, and the allowlist of Python and NumPy callables that build them.

import * as z from "zod";
import { countElements, type DType, type NdArray } from "../core/ndarray.js";
import { copyBytesToArray, createColumnMajorView, shapeSchema, toContiguousArray, toFloat64 } from "./arrays.js";
import { createCorruptFileError, type MemoryBudget, parseWithSchema } from "./binary.js";

/** Inert data that represents a Python class or function, or the result of calling one. */
export class Placeholder {
  /** The value that Python would pass to `__setstate__`. */
  state: unknown;

  constructor(
    readonly name: string,
    readonly args: readonly unknown[] = [],
  ) {}
}

/** JavaScript implementations of Python callables, by qualified name. */
export type Rebuilders = Readonly<Record<string, (args: unknown[], budget: MemoryBudget) => unknown>>;

/** A Python dictionary. It has no prototype, so `__proto__` is an ordinary key. */
export type Dict = Record<string, unknown>;

export function createDict(): Dict {
  return Object.create(null);
}

export function isDict(value: unknown): value is Dict {
  return typeof value === "object" && value !== null && Object.getPrototypeOf(value) === null;
}

/** Converts `key` to a string. An item whose key is a tuple or an object is dropped. */
export function setItem(dict: Dict, key: unknown, value: unknown): void {
  if (key === null || typeof key !== "object") dict[String(key)] = value;
}

/** A `Dict` with a "dtype" key does not match, because it has no prototype. */
export function isNdArray(value: unknown): value is NdArray {
  return value instanceof Object && "dtype" in value;
}

const keyValuePairsSchema = z.array(z.tuple([z.unknown(), z.unknown()]));

export const PYTHON_REBUILDERS: Rebuilders = {
  "collections.OrderedDict": ([items], budget) => rebuildDict(items, budget),
  "collections.Counter": ([counts], budget) => rebuildDict(counts, budget),
  "collections.defaultdict": createDict,
  // Protocol 2 has no opcode for bytes, so it encodes them as calls.
  "_codecs.encode": ([text], budget) => rebuildBytes(text, budget),
  "__builtin__.bytes": () => Buffer.alloc(0),
};

function rebuildDict(items: unknown, budget: MemoryBudget): Dict {
  const pairs = isDict(items)
    ? Object.entries(items)
    : parseWithSchema(keyValuePairsSchema, items ?? [], "a dictionary");
  budget.reserveObjects(pairs.length);
  const dict = createDict();
  for (const [key, value] of pairs) setItem(dict, key, value);
  return dict;
}

/** Python 2 and protocol 2 store bytes as Latin-1 text. */
function rebuildBytes(value: unknown, budget: MemoryBudget): Buffer {
  const textOrBytes = parseWithSchema(z.union([z.string(), z.instanceof(Buffer)]), value, "a byte string");
  budget.reserveBytes(textOrBytes.length);
  return typeof textOrBytes === "string" ? Buffer.from(textOrBytes, "latin1") : textOrBytes;
}

const DTYPES_BY_NUMPY_CODE = new Map<unknown, DType>([
  ["f8", "float64"],
  ["f4", "float32"],
  ["f2", "float16"],
  ["i8", "int64"],
  ["i4", "int32"],
  ["i2", "int16"],
  ["i1", "int8"],
  ["u1", "uint8"],
  ["b1", "bool"],
]);

const NDARRAY_CLASS = "numpy.ndarray";
const arrayStateSchema = z.tuple([z.unknown(), z.unknown(), z.unknown(), z.coerce.boolean(), z.unknown()]);

/** NumPy 2 renamed `numpy.core` to `numpy._core`. */
export const NUMPY_REBUILDERS: Rebuilders = Object.fromEntries(
  ["numpy.core", "numpy._core"].flatMap((module) => [
    [`${module}.multiarray._reconstruct`, () => new Placeholder(NDARRAY_CLASS)],
    [`${module}.multiarray.scalar`, rebuildScalar],
    [`${module}.numeric._frombuffer`, rebuildFromBuffer],
  ]),
);

/** Before protocol 5, a NumPy array is created empty and then given its state. Other placeholders give undefined. */
export function rebuildFromState({ name, state }: Placeholder, budget: MemoryBudget): NdArray | undefined {
  if (name !== NDARRAY_CLASS) return undefined;
  const [, shape, numpyDtype, isColumnMajor, data] = parseWithSchema(arrayStateSchema, state, "a NumPy array");
  return rebuildArray({ numpyDtype, shape, data, isColumnMajor }, budget);
}

function rebuildFromBuffer(args: unknown[], budget: MemoryBudget): NdArray | Placeholder {
  const [data, numpyDtype, shape, order, axes] = args;
  const array = rebuildArray({ numpyDtype, shape, data, isColumnMajor: order === "F" }, budget);
  if (!array) return new Placeholder(NDARRAY_CLASS);
  if (order !== "K") return array;
  // Order "K" stores a transposed array in its memory order, with the permutation that restores it.
  return permuteAxes(array, parseWithSchema(shapeSchema, axes, "a NumPy array's axis order"), budget);
}

function permuteAxes(array: NdArray, axes: number[], budget: MemoryBudget): NdArray {
  if (axes.length !== array.shape.length || !axes.every((_, axis) => axes.includes(axis))) {
    throw createCorruptFileError("a NumPy array's axes do not match its shape");
  }
  const shape = axes.map((axis) => array.shape[axis]);
  const strides = axes.map((axis) => countElements(array.shape.slice(axis + 1)));
  return toContiguousArray(array, { shape, strides, offset: 0 }, budget);
}

function rebuildScalar([numpyDtype, data]: unknown[], budget: MemoryBudget): number | boolean | Placeholder {
  const array = rebuildArray({ numpyDtype, shape: [], data, isColumnMajor: false }, budget);
  if (!array) return new Placeholder("numpy.generic", [numpyDtype, data]);
  const [value] = toFloat64(array);
  return array.dtype === "bool" ? value !== 0 : value;
}

interface PickledArray {
  numpyDtype: unknown;
  shape: unknown;
  data: unknown;
  isColumnMajor: boolean;
}

/** Returns undefined for unsupported dtypes (text, objects, big-endian), which occur in a checkpoint's RNG state. */
function rebuildArray(pickled: PickledArray, budget: MemoryBudget): NdArray | undefined {
  const dtype = findDtype(pickled.numpyDtype);
  if (!dtype) return undefined;
  const shape = parseWithSchema(shapeSchema, pickled.shape, "a NumPy array's shape");
  const array = copyBytesToArray(dtype, shape, rebuildBytes(pickled.data, budget));
  return pickled.isColumnMajor ? toContiguousArray(array, createColumnMajorView(shape), budget) : array;
}

function findDtype(numpyDtype: unknown): DType | undefined {
  if (!(numpyDtype instanceof Placeholder) || !Array.isArray(numpyDtype.state)) return undefined;
  const [, byteOrder] = numpyDtype.state;
  return byteOrder === ">" ? undefined : DTYPES_BY_NUMPY_CODE.get(numpyDtype.args[0]);
}
