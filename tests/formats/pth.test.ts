import { join } from "node:path";
import { zipSync } from "fflate";
import { describe, expect, test } from "vitest";
import { createFloat32Array } from "../../src/core/ndarray.js";
import { writeSafetensors } from "../../src/formats/safetensors.js";
import { readStateDict } from "../../src/formats/state-dict.js";
import { createTempDirectory } from "../support/temp-directory.js";
import {
  encodeCall,
  encodeGlobal,
  encodeLegacyCheckpoint,
  encodePickle,
  encodeTensor,
  encodeZipCheckpoint,
  rawOpcodes,
} from "./pickle-encoder.js";
import { expectReadError, readPth, writeTempFile } from "./support.js";

const firstTensor = encodeTensor([1], [1]);
const secondTensor = encodeTensor([1], [1], 1);

describe.each([
  ["zip", encodeZipCheckpoint],
  ["legacy", encodeLegacyCheckpoint],
])("parsePth with the %s format", (_, encodeCheckpoint) => {
  test.each([
    ["a matrix", encodeTensor([2, 3], [3, 1]), [0, 1, 2, 3, 4, 5], [2, 3]],
    ["a transposed view", encodeTensor([3, 2], [1, 3]), [0, 3, 1, 4, 2, 5], [3, 2]],
    ["a strided view", encodeTensor([3], [2], 1), [1, 3, 5], [3]],
    ["an expanded view", encodeTensor([2, 2], [0, 1], 4), [4, 5, 4, 5], [2, 2]],
    ["a scalar", encodeTensor([], [], 5), [5], []],
    ["an empty tensor", encodeTensor([0, 3], [1, 1]), [], [0, 3]],
    ["a parameter", encodeCall("torch._utils._rebuild_parameter", secondTensor, true, {}), [1], [1]],
  ])("reads %s", async (_, value, values, shape) => {
    expect(await readPth(writeTempFile(encodeCheckpoint(value)))).toEqual(createFloat32Array(values, shape));
  });

  test("does not copy a shared storage for each tensor", async () => {
    const [a, b] = await readPth(writeTempFile(encodeCheckpoint([firstTensor, secondTensor])));
    expect(a.data.buffer).toBe(b.data.buffer);
  });

  test.each([
    ["a view past its storage", encodeTensor([4], [2]), /does not fit its storage/],
    ["an oversized expanded view", encodeTensor([1e6, 1e6], [0, 0]), /expands to over/],
    ["complex numbers", encodeTensor([1], [1], 0, "torch.ComplexFloatStorage"), /unsupported type.*ComplexFloat/],
  ])("rejects %s", (_, value, expectedMessage) => expectReadError(readPth, encodeCheckpoint(value), expectedMessage));
});

describe("readStateDict", () => {
  const weights = { "conv.weight": createFloat32Array([0]) };
  const stateDict = { "conv.weight": firstTensor };
  const otherStateDict = { "conv.weight": secondTensor };

  test.each([
    ["bare", stateDict, []],
    ["prefixed by wrapper modules", { "module._orig_mod.conv.weight": firstTensor }, []],
    [
      "under state_dict",
      { model: "hourglass", best_state_dict: otherStateDict, state_dict: stateDict },
      ["model", "best_state_dict"],
    ],
    ["under model", { model: stateDict, args: encodeCall("argparse.Namespace"), loss: secondTensor }, ["args", "loss"]],
    [
      "under the only key with tensors",
      { student: stateDict, optimizer: { state: { 0: otherStateDict } } },
      ["optimizer"],
    ],
  ])("finds weights that are %s", async (_, value, otherKeys) => {
    expect(await readStateDict(writeTempFile(encodeZipCheckpoint(value)))).toEqual({ weights, otherKeys: otherKeys });
  });

  test("detects a safetensors file by its contents", async () => {
    const path = join(createTempDirectory(), "model.pth");
    await writeSafetensors(path, { tensors: { "module.conv.weight": createFloat32Array([0]) }, metadata: {} });
    expect(await readStateDict(path)).toEqual({ weights, otherKeys: [], metadata: {} });
  });

  test.each([
    ["no weights", encodeZipCheckpoint({ epoch: 3 }), /no named weights/],
    ["two sets of weights", encodeZipCheckpoint({ teacher: stateDict, student: otherStateDict }), /teacher, student/],
    [
      "a pickled module",
      encodeZipCheckpoint(rawOpcodes`${encodeGlobal("models.Net")})\x81${{ _modules: {} }}b`),
      /pickled nn\.Module/,
    ],
    ["TorchScript", encodeZipCheckpoint(stateDict, { "constants.pkl": encodePickle([]) }), /TorchScript/],
    ["big-endian data", encodeZipCheckpoint(stateDict, { byteorder: Buffer.from("big") }), /big-endian/],
    ["a truncated storage", encodeZipCheckpoint(stateDict, { "data/0": new Uint8Array(4) }), /4 bytes do not match/],
    ["a nested zip", zipSync({ "model.pth": encodeZipCheckpoint(stateDict) }), /Extract it/],
    ["a plain pickle", encodePickle({}), /plain pickle/],
  ])("rejects a file with %s", (_, bytes, expectedMessage) => expectReadError(readStateDict, bytes, expectedMessage));
});
