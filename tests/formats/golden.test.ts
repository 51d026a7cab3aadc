import { describe, expect, test } from "vitest";
import { toFloat64 } from "../../src/formats/arrays.js";
import { readPickle } from "../../src/formats/pickle.js";
import { isDict, isNdArray } from "../../src/formats/pickle-values.js";
import { readStateDict } from "../../src/formats/state-dict.js";
import { getSharedPath, hasSharedData, readSharedJson } from "../support/shared.js";
import { readPth } from "./support.js";

const files = hasSharedData ? Object.entries(readSharedJson("golden/import/expected.json")) : [];
const readGoldenFile = (name) => (name.endsWith(".pkl") ? readPickle : readPth)(getSharedPath(`golden/import/${name}`));

/** Converts `value` to the representation that `expected.json` uses. */
function toJsonValue(value) {
  if (isNdArray(value)) {
    return { ...value, data: Array.from(toFloat64(value), value.dtype === "bool" ? Boolean : Number) };
  }
  if (isDict(value)) return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, toJsonValue(item)]));
  return Array.isArray(value) ? value.map(toJsonValue) : value;
}

describe.skipIf(!hasSharedData)("files that PyTorch and NumPy wrote", () => {
  test.each(files.filter(([, { expected }]) => expected))("reads %s exactly", async (name, { expected }) => {
    expect(toJsonValue(await readGoldenFile(name))).toEqual(expected);
  });

  test("readPickle reads bytes that are outside any FRAME", async () => {
    const { shape, data } = await readGoldenFile("sequence-long.pkl");
    const sum = data.reduce((total, value) => total + value, 0);
    expect(Object.fromEntries(files)["sequence-long.pkl"]).toMatchObject({ shape, sum });
  });

  test.each([
    ["golden/import/hourglass-1x32.pth", 377, "float32"],
    ["data/pose/lsp-hourglass-4x128.pth", 1298, "float16"],
  ])("readStateDict finds the weights of %s", async (path, count, dtype) => {
    const { weights } = await readStateDict(getSharedPath(path));
    expect(Object.keys(weights)).toHaveLength(count);
    expect(weights["conv1.weight"].dtype).toBe(dtype);
  });
});
