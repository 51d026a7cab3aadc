import { deflateSync } from "node:zlib";
import { encodeMatElement, encodeMatMatrix } from "../support/mat.js";

export const encodeScalar = (value, name = "") =>
  encodeMatMatrix(name, 6, [1, 1], encodeMatElement(9, Float64Array.of(value)));
export const encodeText = (value, name = "") =>
  encodeMatMatrix(name, 4, [1, value.length], encodeMatElement(16, Buffer.from(value)));
export const encodeCells = (name, shape, ...items) => encodeMatMatrix(name, 1, shape, ...items);

export function encodeStructs(name, shape, fields, ...values) {
  const names = Buffer.from(fields.map((field) => field.padEnd(16, "\0")).join(""));
  return encodeMatMatrix(name, 2, shape, encodeMatElement(5, Int32Array.of(16)), encodeMatElement(1, names), ...values);
}

export function compressElement(element) {
  const deflated = deflateSync(element);
  return encodeMatElement(15, deflated).subarray(0, 8 + deflated.length);
}
