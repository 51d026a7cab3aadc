import { expect, test } from "vitest";
import { toFloat64 } from "../../src/formats/arrays.js";

test.each([
  ["float16", Uint16Array.of(0x8000, 0x3c00, 0xc100, 0x7bff, 1), [-0, 1, -2.5, 65504, 2 ** -24]],
  ["float16", Uint16Array.of(0x7c00, 0xfc00, 0x7e00), [Infinity, -Infinity, NaN]],
  ["bfloat16", Uint16Array.of(0x3f80, 0xc020, 0x7f80), [1, -2.5, Infinity]],
  ["int64", BigInt64Array.of(-1n, 2n ** 40n), [-1, 2 ** 40]],
  ["int8", Int8Array.of(-128, 127), [-128, 127]],
])("toFloat64 converts %s values", (dtype, data, values) => {
  expect(toFloat64({ dtype, shape: [data.length], data })).toEqual(Float64Array.from(values));
});
