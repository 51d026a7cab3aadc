// A reader for MATLAB's v5 MAT-file format, which `save -v6`, `save -v7` and SciPy also write.

import { inflateSync } from "node:zlib";
import { formatTruncatedList, UserError } from "../core/errors.js";
import { countElements, formatShape, type NdArray, type Shape } from "../core/ndarray.js";
import { createColumnMajorView, gatherElements, MAX_AXIS_COUNT, shapeSchema } from "./arrays.js";
import {
  ByteReader,
  createCorruptFileError,
  FormatError,
  hasSignature,
  MemoryBudget,
  parseWithSchema,
  readBinary,
  WRONG_FILE_HINT,
} from "./binary.js";

/**
 * - Numeric and logical arrays are row-major float64, with MATLAB's shape.
 * - A row of characters is a string, and a struct is a record. An array of several of either is a list.
 * - A cell array is a list. Lists are flat, in row-major order.
 * - Other types (sparse, complex, objects, functions) are `null`, so that the file's other variables remain readable.
 */
type MatValue = NdArray<Float64Array> | string | null | MatValue[] | { [field: string]: MatValue };

/** A type tag and its payload. A MAT-file is a sequence of data elements, which may be nested. */
interface DataElement {
  type: number;
  bytes: Buffer;
}

/** A matrix element whose header has been read. `reader` is positioned at its data. */
interface MatrixContext {
  shape: Shape;
  reader: ByteReader;
  budget: MemoryBudget;
  depth: number;
}

const HEADER_BYTES = 128;
const MAX_NESTING_DEPTH = 64;
const MAX_NAME_LENGTH = 2048;
const RESAVE_HINT = "Load it in MATLAB and save it again with save(filename, '-v7')";

const ELEMENT_TYPES = { matrix: 14, compressed: 15, utf8: 16 };
const ARRAY_CLASSES = { cell: 1, struct: 2, char: 4, firstNumeric: 6, lastNumeric: 15, opaque: 17 };
const COMPLEX_FLAG = 0x800;

/** Element types 17 and 18 are UTF-16 and UTF-32 text. */
const TYPED_ARRAY_BY_ELEMENT_TYPE = {
  1: Int8Array,
  2: Uint8Array,
  3: Int16Array,
  4: Uint16Array,
  5: Int32Array,
  6: Uint32Array,
  7: Float32Array,
  9: Float64Array,
  12: BigInt64Array,
  13: BigUint64Array,
  17: Uint16Array,
  18: Uint32Array,
} as const;

/** Returns the variables of a MAT-file by name. */
export function readMat(path: string): Promise<Record<string, MatValue>> {
  return readBinary(path, "a MATLAB file", parseMat);
}

/** Returns the numeric variable `name`. `path` is the file that `variables` came from, for error messages. */
export function getMatArray(variables: Record<string, MatValue>, name: string, path: string): NdArray<Float64Array> {
  if (!Object.hasOwn(variables, name)) {
    const names = formatTruncatedList(Object.keys(variables), 10) || "none";
    throw new UserError(`${path}: there is no variable "${name}" (it has ${names}). ${WRONG_FILE_HINT}.`);
  }
  const value = variables[name];
  if (isNumeric(value)) return value;
  throw new UserError(`${path}: the variable "${name}" is not numeric. Save it as a dense array of real numbers.`);
}

function isNumeric(value: MatValue): value is NdArray<Float64Array> {
  return (value as Partial<NdArray> | null)?.data instanceof Float64Array;
}

function parseMat(bytes: Buffer): Record<string, MatValue> {
  assertSupportedVersion(bytes);
  const budget = new MemoryBudget(bytes);
  const reader = new ByteReader(bytes.subarray(HEADER_BYTES));
  const variables: [string, MatValue][] = [];
  while (reader.remainingBytes > 0) {
    const element = readElement(reader);
    const isCompressed = element.type === ELEMENT_TYPES.compressed;
    variables.push(parseMatrix(isCompressed ? decompressElement(element, budget) : element, budget));
  }
  // MATLAB stores the internal data of its objects in an unnamed variable.
  return Object.fromEntries(variables.filter(([name]) => name !== ""));
}

/** The header ends with a version number and a two-character byte-order mark. */
function assertSupportedVersion(bytes: Buffer): void {
  const hasHeaderSuffix = (suffix: string): boolean => hasSignature(bytes, suffix, HEADER_BYTES - suffix.length);
  if (hasHeaderSuffix("\0\x01IM")) return;
  if (hasHeaderSuffix("\0\x02IM") || hasSignature(bytes, "\x89HDF")) {
    throw new FormatError(`it is in the v7.3 (HDF5) format. ${RESAVE_HINT}`);
  }
  if (hasHeaderSuffix("MI")) throw new FormatError(`it is big-endian. ${RESAVE_HINT}`);
  throw new FormatError(`it has no MATLAB v5 header. ${WRONG_FILE_HINT}, saved with '-v7'`);
}

function readElement(reader: ByteReader): DataElement {
  const type = reader.readUint(2);
  // In the small data element format, the tag holds the type, the length and up to four bytes of payload.
  const inlineLength = reader.readUint(2);
  if (inlineLength > 0) return { type, bytes: reader.readBytes(4).subarray(0, inlineLength) };
  const bytes = reader.readBytes(reader.readUint(4));
  const paddingByteCount = type === ELEMENT_TYPES.compressed ? 0 : -bytes.length & 7;
  reader.readBytes(Math.min(paddingByteCount, reader.remainingBytes));
  return { type, bytes };
}

function decompressElement({ bytes }: DataElement, budget: MemoryBudget): DataElement {
  let inflated: Buffer;
  try {
    inflated = inflateSync(bytes, { maxOutputLength: budget.remainingBytes });
  } catch (error) {
    if (error instanceof RangeError) throw budget.createLimitError();
    throw createCorruptFileError("a compressed variable cannot be decompressed");
  }
  budget.reserveBytes(inflated.length);
  return readElement(new ByteReader(inflated));
}

function decodeNumbers({ type, bytes }: DataElement, budget: MemoryBudget): ArrayLike<number> {
  const ArrayType = TYPED_ARRAY_BY_ELEMENT_TYPE[type as keyof typeof TYPED_ARRAY_BY_ELEMENT_TYPE];
  if (!ArrayType || bytes.length % ArrayType.BYTES_PER_ELEMENT !== 0) {
    throw createCorruptFileError("a numeric data element is malformed");
  }
  budget.reserveBytes(bytes.length);
  const values = new ArrayType(new Uint8Array(bytes).buffer);
  const isBigInt = values instanceof BigInt64Array || values instanceof BigUint64Array;
  return isBigInt ? new Float64Array(values.length).map((_, index) => Number(values[index])) : values;
}

function decodeCodePoints(element: DataElement, budget: MemoryBudget): ArrayLike<number> {
  if (element.type !== ELEMENT_TYPES.utf8) return decodeNumbers(element, budget);
  budget.reserveObjects(element.bytes.length);
  return Uint32Array.from(element.bytes.toString(), (character) => character.codePointAt(0) ?? 0);
}

/** Variable and field names are padded with NUL bytes. */
function decodeName(bytes: Buffer): string {
  return bytes.toString("utf8", 0, MAX_NAME_LENGTH).split("\0", 1)[0];
}

function parseMatrix({ type, bytes }: DataElement, budget: MemoryBudget, depth = 0): [name: string, value: MatValue] {
  if (type !== ELEMENT_TYPES.matrix) throw createCorruptFileError("a variable is malformed");
  if (depth > MAX_NESTING_DEPTH) {
    throw new FormatError(`it is nested more than ${MAX_NESTING_DEPTH} levels deep. Save a flatter variable`);
  }
  budget.reserveObjects(1);
  if (bytes.length === 0) return ["", { dtype: "float64", shape: [0, 0], data: new Float64Array() }];

  const reader = new ByteReader(bytes);
  const flags = new ByteReader(readElement(reader).bytes).readUint(4);
  const arrayClass = flags & 0xff;
  const shape = arrayClass === ARRAY_CLASSES.opaque ? [] : readShape(reader, budget);
  const name = decodeName(readElement(reader).bytes);
  return [name, flags & COMPLEX_FLAG ? null : readValue(arrayClass, { shape, reader, budget, depth })];
}

function readShape(reader: ByteReader, budget: MemoryBudget): Shape {
  const sizes = decodeNumbers(readElement(reader), budget);
  return parseWithSchema(shapeSchema, sizes.length <= MAX_AXIS_COUNT && Array.from(sizes), "an array's shape");
}

function readValue(arrayClass: number, matrix: MatrixContext): MatValue {
  if (arrayClass === ARRAY_CLASSES.cell) return readList(matrix, () => readChild(matrix));
  if (arrayClass === ARRAY_CLASSES.struct) return readStructs(matrix);
  if (arrayClass === ARRAY_CLASSES.char) return readStrings(matrix);
  if (arrayClass < ARRAY_CLASSES.firstNumeric || arrayClass > ARRAY_CLASSES.lastNumeric) return null;
  const { shape, reader, budget } = matrix;
  return { dtype: "float64", shape, data: toRowMajor(decodeNumbers(readElement(reader), budget), matrix) };
}

function readChild({ reader, budget, depth }: MatrixContext): MatValue {
  const [, value] = parseMatrix(readElement(reader), budget, depth + 1);
  return value;
}

function readList({ shape, budget }: MatrixContext, readItem: () => MatValue): MatValue[] {
  const length = countElements(shape);
  budget.reserveObjects(length);
  return gatherElements(Array.from({ length }, readItem), createColumnMajorView(shape), new Array<MatValue>(length));
}

function readStructs(matrix: MatrixContext): MatValue {
  const nameLength = new ByteReader(readElement(matrix.reader).bytes).readUint(4);
  const nameReader = new ByteReader(readElement(matrix.reader).bytes);
  const fieldNames: string[] = [];
  while (nameReader.remainingBytes > 0) {
    matrix.budget.reserveObjects(1);
    fieldNames.push(decodeName(nameReader.readBytes(nameLength)));
  }
  const structs = readList(matrix, () => Object.fromEntries(fieldNames.map((name) => [name, readChild(matrix)])));
  return structs.length === 1 ? structs[0] : structs;
}

function readStrings(matrix: MatrixContext): MatValue {
  const { shape, reader, budget } = matrix;
  if (countElements(shape) === 0) return "";
  budget.reserveObjects(countElements(shape));
  const codePoints = toRowMajor(decodeCodePoints(readElement(reader), budget), matrix);
  if (!codePoints.every((codePoint) => codePoint >>> 0 === codePoint && codePoint <= 0x10ffff)) {
    throw createCorruptFileError("a character array is malformed");
  }
  const width = shape.at(-1) ?? 1;
  const strings = Array.from({ length: codePoints.length / width }, (_, rowIndex) => {
    const row = codePoints.subarray(rowIndex * width, (rowIndex + 1) * width);
    return Array.from(row, (codePoint) => String.fromCodePoint(codePoint)).join("");
  });
  return strings.length === 1 ? strings[0] : strings;
}

function toRowMajor(values: ArrayLike<number>, { shape, budget }: MatrixContext): Float64Array {
  if (values.length !== countElements(shape)) {
    throw createCorruptFileError(`${values.length} values do not match the shape ${formatShape(shape)}`);
  }
  budget.reserveBytes(values.length * Float64Array.BYTES_PER_ELEMENT);
  return gatherElements(values, createColumnMajorView(shape), new Float64Array(values.length));
}
