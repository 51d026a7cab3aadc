import { writeFileSync } from "node:fs";

const DATA_TYPES = { int8: 1, int32: 5, uint32: 6, double: 9, matrix: 14 };
const DOUBLE_CLASS = 6;

/** Encodes a typed array as a tagged data element, padded to a multiple of 8 bytes. */
export function encodeMatElement(type, { buffer, byteOffset, byteLength }) {
  const tag = Buffer.from(Uint32Array.of(type, byteLength).buffer);
  return Buffer.concat([tag, Buffer.from(buffer, byteOffset, byteLength), Buffer.alloc(-byteLength & 7)]);
}

/** Encodes an array of the MATLAB class `matClass`. `contents` are encoded data elements. */
export function encodeMatMatrix(name, matClass, shape, ...contents) {
  const flags = encodeMatElement(DATA_TYPES.uint32, Uint32Array.of(matClass, 0));
  const sizes = encodeMatElement(DATA_TYPES.int32, Int32Array.from(shape));
  return encodeMatElement(
    DATA_TYPES.matrix,
    Buffer.concat([flags, sizes, encodeMatElement(DATA_TYPES.int8, Buffer.from(name)), ...contents]),
  );
}

export function encodeMatFile(...elements) {
  return Buffer.concat([Buffer.from(`${"MATLAB 5.0 MAT-file".padEnd(124)}\0\x01IM`), ...elements]);
}

function toColumnMajor(shape, data) {
  return Float64Array.from(data, (_, index) => {
    let remainder = index;
    let sourceIndex = 0;
    for (const size of shape) {
      sourceIndex = sourceIndex * size + (remainder % size);
      remainder = Math.floor(remainder / size);
    }
    return data[sourceIndex];
  });
}

/** Writes `{ name: { shape, data } }`, with `data` in row-major order, as a MATLAB v5 file of doubles. */
export function writeMat(path, variables) {
  const matrices = Object.entries(variables).map(([name, { shape, data }]) =>
    encodeMatMatrix(name, DOUBLE_CLASS, shape, encodeMatElement(DATA_TYPES.double, toColumnMajor(shape, data))),
  );
  writeFileSync(path, encodeMatFile(...matrices));
}
