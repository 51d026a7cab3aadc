import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { getMatArray, readMat } from "../../src/formats/mat.js";
import { encodeMatElement, encodeMatFile, encodeMatMatrix, writeMat } from "../support/mat.js";
import { getSharedPath, hasSharedData } from "../support/shared.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { compressElement, encodeCells, encodeScalar, encodeStructs, encodeText } from "./mat-encoder.js";
import { expectReadError, writeTempFile } from "./support.js";

const readElements = (...elements) => readMat(writeTempFile(encodeMatFile(...elements)));
const createFloat64Array = (shape, values) => ({ dtype: "float64", shape, data: Float64Array.from(values) });

describe("readMat", () => {
  test("reads back what writeMat wrote", async () => {
    const path = join(createTempDirectory(), "joints.mat");
    const joints = createFloat64Array([2, 3, 4], Array(24).keys());
    writeMat(path, { joints });
    expect(await readMat(path)).toEqual({ joints });
  });

  test.each([
    [2, Uint8Array.of(1, 3, 2, 4)],
    [3, Int16Array.of(1, 3, 2, 4)],
    [7, Float32Array.of(1, 3, 2, 4)],
    [12, BigInt64Array.of(1n, 3n, 2n, 4n)],
  ])("converts column-major elements of type %i to row-major float64", async (type, stored) => {
    expect(await readElements(encodeMatMatrix("a", 6, [2, 2], encodeMatElement(type, stored)))).toEqual({
      a: createFloat64Array([2, 2], [1, 2, 3, 4]),
    });
  });

  test("reads compressed variables, and the small data element format", async () => {
    const packed = encodeMatMatrix("b", 9, [1, 2], Buffer.of(2, 0, 2, 0, 1, 0, 0, 0));
    const variables = await readElements(compressElement(encodeScalar(0.5, "a")), compressElement(packed));
    expect(variables).toEqual({ a: createFloat64Array([1, 1], [0.5]), b: createFloat64Array([1, 2], [1, 0]) });
  });

  test("reads text, cells and structs", async () => {
    const variables = await readElements(
      encodeText("épaule", "name"),
      encodeMatMatrix("rows", 4, [2, 2], encodeMatElement(4, Buffer.from("acbd", "utf16le"))),
      encodeCells("grid", [2, 2], encodeText("a"), encodeText("c"), encodeText("b"), encodeText("")),
      encodeStructs("one", [1, 1], ["id", "unset"], encodeScalar(7), encodeMatElement(14, Buffer.of())),
      encodeStructs("two", [1, 2], ["joint"], encodeText("hip"), encodeText("knee")),
    );
    expect(variables).toEqual({
      name: "épaule",
      rows: ["ab", "cd"],
      grid: ["a", "b", "c", ""],
      one: { id: createFloat64Array([1, 1], [7]), unset: createFloat64Array([0, 0], []) },
      two: [{ joint: "hip" }, { joint: "knee" }],
    });
  });

  test("returns null for sparse and complex variables, and reads the others", async () => {
    const variables = await readElements(
      encodeMatMatrix("sparse", 5, [2, 2]),
      encodeMatMatrix("complex", 0x806, [1, 1]),
      encodeText("a", "kept"),
    );
    expect(variables).toEqual({ sparse: null, complex: null, kept: "a" });
  });

  test("rejects a v7.3 file with a hint to save it as v7", () =>
    expectReadError(readMat, `${"MATLAB 7.3 MAT-file".padEnd(124)}\0\x02IM`, /v7\.3.*'-v7'/));

  test.each([
    [
      "too few values",
      encodeMatMatrix("a", 6, [1e9, 1e9], encodeMatElement(9, Float64Array.of(1))),
      /1 values do not match/,
    ],
    ["a negative size", encodeMatMatrix("a", 6, [-1, 1]), /shape is malformed/],
    ["a billion empty structs", encodeStructs("a", [1e9, 1], []), /expands to over 64 MiB/],
    [
      "deep nesting",
      Array.from({ length: 70 }).reduce((inner) => encodeCells("", [1, 1], inner), encodeText("a")),
      /64 levels/,
    ],
    ["corrupt compressed data", encodeMatElement(15, Buffer.from("not zlib")), /cannot be decompressed/],
  ])("rejects %s", (_, element, expectedMessage) => expectReadError(readMat, encodeMatFile(element), expectedMessage));
});

describe("getMatArray", () => {
  const variables = { joints: createFloat64Array([1, 1], [3]), name: "hip", sparse: null };

  test("returns a numeric variable", () => {
    expect(getMatArray(variables, "joints", "a.mat")).toBe(variables.joints);
  });

  test("lists the variables when one is absent", () => {
    expect(() => getMatArray(variables, "preds", "a.mat")).toThrow(/a\.mat: .*"preds".*joints, name, sparse/);
  });

  test.each(["name", "sparse"])("rejects the non-numeric variable %s", (name) => {
    expect(() => getMatArray(variables, name, "a.mat")).toThrow(/a\.mat: .*is not numeric/);
  });
});

describe.skipIf(!hasSharedData)("published annotations", () => {
  test("reads LSP's joints", async () => {
    const { joints } = await readMat(getSharedPath("data/pose/lsp/joints.mat"));
    expect(joints.shape).toEqual([3, 14, 2000]);
    expect(joints.data[0]).toBeCloseTo(29.746459, 5);
    expect(joints.data[14 * 2000]).toBeCloseTo(143.34544, 5);
  });

  test("reads MPII's joint names, and its flags stored as bytes", async () => {
    const groundTruth = await readMat(getSharedPath("data/pose/mpii-val/detections_our_format.mat"));
    expect(groundTruth.dataset_joints.slice(0, 3)).toEqual(["rank", "rkne", "rhip"]);
    expect(groundTruth.jnt_missing.shape).toEqual([16, 2958]);
    expect(new Set(groundTruth.jnt_missing.data)).toEqual(new Set([0, 1]));
  });
});
