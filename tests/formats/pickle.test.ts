import { describe, expect, test } from "vitest";
import { createFloat32Array } from "../../src/core/ndarray.js";
import { readPickle } from "../../src/formats/pickle.js";
import { isNdArray, Placeholder } from "../../src/formats/pickle-values.js";
import {
  encodeCall,
  encodeGlobal,
  encodeNumpyArray,
  encodeNumpyDtype,
  encodePickle,
  rawOpcodes,
} from "./pickle-encoder.js";
import { expectReadError, writeTempFile } from "./support.js";

const readValue = (value) => readPickle(writeTempFile(encodePickle(value)));

describe("readPickle with built-in Python types", () => {
  test("reads containers, text and bytes", async () => {
    const value = { list: [1, -2, null, true], épaule: { bytes: Buffer.of(0, 255) } };
    expect(await readValue(value)).toEqual(value);
  });

  test.each([
    [0, rawOpcodes`\x8a\0`],
    [65535, rawOpcodes`M\xff\xff`],
    [2 ** 31, rawOpcodes`\x8a\x05\0\0\0\x80\0`],
    [-(2 ** 40), rawOpcodes`\x8a\x06\0\0\0\0\0\xff`],
    [2n ** 53n + 1n, rawOpcodes`\x8a\x07\x01\0\0\0\0\0\x20`],
    [-(2n ** 64n), rawOpcodes`\x8b\x09\0\0\0\0\0\0\0\0\0\0\0\xff`],
    [-2.5, rawOpcodes`G\xc0\x04\0\0\0\0\0\0`],
  ])("reads the number %s", async (number, opcodes) => {
    expect(await readValue(opcodes)).toBe(number);
  });

  test("reads a list that contains itself", async () => {
    const list = await readValue(rawOpcodes`]\x94h\0a`);
    expect(list[0]).toBe(list);
  });

  test("reads ordered dictionaries as Python 2 and 3 write them, and counters", async () => {
    const dicts = [
      encodeCall("collections.OrderedDict", [["a", 1]]),
      rawOpcodes`${encodeCall("collections.OrderedDict")}${"a"}${1}s${{ _metadata: 0 }}b`,
      encodeCall("collections.Counter", { a: 1 }),
    ];
    expect(await readValue(dicts)).toEqual([{ a: 1 }, { a: 1 }, { a: 1 }]);
  });

  test("treats __proto__ as an ordinary key", async () => {
    const dict = await readValue(rawOpcodes`}${"__proto__"}${{ inherited: true }}s`);
    expect(Object.keys(dict)).toEqual(["__proto__"]);
    expect(dict.inherited).toBeUndefined();
  });
});

describe("readPickle with unknown classes", () => {
  test("returns a Placeholder that keeps its arguments and state, and ignores items", async () => {
    const buffer = await readValue(
      rawOpcodes`${encodeGlobal("mmengine.HistoryBuffer")}${[5]}\x81${1}a${"key"}${2}s${{ size: 3 }}b`,
    );
    expect(buffer).toBeInstanceOf(Placeholder);
    expect(buffer).toEqual({ name: "mmengine.HistoryBuffer", args: [5], state: { size: 3 } });
  });

  test("never calls a global", async () => {
    expect(await readValue(encodeCall("builtins.print", "hello"))).toStrictEqual(
      new Placeholder("builtins.print", ["hello"]),
    );
  });

  test("does not treat a dictionary with an array's keys as an NdArray", async () => {
    expect(isNdArray(await readValue({ dtype: "uint8", shape: [9], data: Buffer.of(1) }))).toBe(false);
  });
});

describe("readPickle with NumPy types", () => {
  const float32 = encodeNumpyDtype("f4");
  const values = Float32Array.of(0, 1, 2, 3, 4, 5);
  const encodeFromBuffer = (...layout) => encodeCall("numpy._core.numeric._frombuffer", values, float32, ...layout);

  test.each([
    ["column-major state", encodeNumpyArray(float32, [3, 2], values, true)],
    ["a column-major buffer", encodeFromBuffer([3, 2], "F")],
    ["a permuted buffer", encodeFromBuffer([2, 3], "K", [1, 0])],
  ])("converts %s to row-major order", async (_, array) => {
    expect(await readValue(array)).toEqual(createFloat32Array([0, 3, 1, 4, 2, 5], [3, 2]));
  });

  test("reads bytes that protocol 2 encodes as text", async () => {
    const array = await readValue(
      encodeNumpyArray(encodeNumpyDtype("u1"), [2], encodeCall("_codecs.encode", "\0ÿ", "latin1")),
    );
    expect(array).toEqual({ dtype: "uint8", shape: [2], data: Uint8Array.of(0, 255) });
  });

  test("resolves a memo reference to an array", async () => {
    const array = createFloat32Array(values);
    expect(await readValue([encodeNumpyArray(float32, [6], values), rawOpcodes`h\0`])).toEqual([array, array]);
  });

  test("reads scalars as numbers", async () => {
    expect(
      await readValue(encodeCall("numpy.core.multiarray.scalar", encodeNumpyDtype("f8"), Float64Array.of(0.875))),
    ).toBe(0.875);
  });

  test.each([encodeNumpyDtype("u4"), encodeNumpyDtype("f4", ">")])(
    "returns a Placeholder for an unsupported dtype",
    async (type) => {
      expect(await readValue(encodeNumpyArray(type, [6], values))).toBeInstanceOf(Placeholder);
    },
  );
});

test.each([
  ["a length past the end", rawOpcodes`\x96\xff\xff\xff\xff\xff\xff\xff\x7f`, /is truncated/],
  ["an unknown opcode", rawOpcodes`\xff`, /unknown opcode 0xff/],
  ["an empty stack", rawOpcodes`a`, /stack underflow/],
  ["a dangling reference", rawOpcodes`h\x07`, /undefined memo index 7/],
  ["a shape larger than its data", encodeNumpyArray(encodeNumpyDtype("u1"), [1e9], Buffer.of(1)), /do not match/],
])("readPickle rejects %s", (_, value, expectedMessage) =>
  expectReadError(readPickle, encodePickle(value), expectedMessage),
);
