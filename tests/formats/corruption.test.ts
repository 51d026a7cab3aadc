import { truncateSync, writeFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { UserError } from "../../src/core/errors.js";
import { readMat } from "../../src/formats/mat.js";
import { readPickle } from "../../src/formats/pickle.js";
import { readSafetensors } from "../../src/formats/safetensors.js";
import { readStateDict } from "../../src/formats/state-dict.js";
import { encodeMatElement, encodeMatFile, encodeMatMatrix } from "../support/mat.js";
import {
  encodeLegacyCheckpoint,
  encodeNumpyArray,
  encodeNumpyDtype,
  encodePickle,
  encodeTensor,
  encodeZipCheckpoint,
} from "./pickle-encoder.js";
import { expectReadError, writeTempFile } from "./support.js";

const weights = { weight: encodeTensor([3, 2], [1, 3]) };
const header = '{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}';
const cell = encodeMatMatrix("a", 1, [1, 1], encodeMatMatrix("", 6, [1, 1], encodeMatElement(9, Float64Array.of(1))));

describe.each([
  ["safetensors", readSafetensors, Buffer.from(`${String.fromCharCode(header.length).padEnd(8, "\0")}${header}ab`)],
  ["MATLAB", readMat, encodeMatFile(cell)],
  ["pickle", readPickle, encodePickle(encodeNumpyArray(encodeNumpyDtype("u1"), [1, 2], Buffer.of(1, 2), true))],
  ["zip checkpoint", readStateDict, encodeZipCheckpoint(weights)],
  ["legacy checkpoint", readStateDict, encodeLegacyCheckpoint(weights)],
])("the %s reader", (_, read, validBytes) => {
  /** Counts the variants that fail to read. `crashes` lists the errors that are not a `UserError`. */
  async function readVariants(variants) {
    const path = writeTempFile(validBytes);
    await read(path);
    const errors = [];
    for (const bytes of variants) {
      writeFileSync(path, bytes);
      await read(path).catch((error) => errors.push(error));
    }
    return { errorCount: errors.length, crashes: errors.filter((error) => !(error instanceof UserError)) };
  }

  test.each([
    ["empty", "", /it is empty/],
    ["a Git LFS pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", /git lfs pull/],
    ["a web page", "\n<!DOCTYPE html><title>Quota exceeded</title>", /web page/],
    ["in another format", "some other file", /right file/],
  ])("rejects a file that is %s", (_, text, expectedMessage) => expectReadError(read, text, expectedMessage));

  test("rejects a file that is truncated at any offset", async () => {
    // A MATLAB header with no data after it is a valid file with no variables.
    const lengths = [...validBytes.keys()].filter((length) => read !== readMat || length !== encodeMatFile().length);
    const result = await readVariants(lengths.map((length) => validBytes.subarray(0, length)));
    expect(result).toEqual({ errorCount: lengths.length, crashes: [] });
  });

  test("throws only UserError when any one byte is modified", async () => {
    const variants = [...validBytes.keys()].flatMap((index) =>
      [0, 0x7f, 0xff].map((byte) => validBytes.with(index, byte)),
    );
    const { errorCount, crashes } = await readVariants(variants);
    expect(crashes).toEqual([]);
    expect(errorCount).toBeGreaterThan(0);
  });
});

test("readStateDict rejects a file over 2 GiB before reading it", async () => {
  const path = writeTempFile("");
  truncateSync(path, 2 ** 31);
  await expect(readStateDict(path)).rejects.toThrow(/limit of 2 GiB/);
});
