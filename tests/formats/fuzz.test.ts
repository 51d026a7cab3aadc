import { writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import { UserError } from "../../src/core/errors.js";
import { Random } from "../../src/core/random.js";
import { readMat } from "../../src/formats/mat.js";
import { OPCODES, readPickle } from "../../src/formats/pickle.js";
import { readSafetensors } from "../../src/formats/safetensors.js";
import { readStateDict } from "../../src/formats/state-dict.js";
import { encodeMatFile } from "../support/mat.js";
import { compressElement, encodeCells, encodeScalar, encodeStructs, encodeText } from "./mat-encoder.js";
import {
  encodeCall,
  encodeGlobal,
  encodeLegacyCheckpoint,
  encodeNumpyArray,
  encodeNumpyDtype,
  encodePickle,
  encodeTensor,
  encodeZipCheckpoint,
  rawOpcodes,
} from "./pickle-encoder.js";
import { encodeRawSafetensors, writeTempFile } from "./support.js";

const CASE_COUNT = Number(process.env.FUZZ_CASES ?? 400);
const BOUNDARY_VALUES = [0, 1, 2, 3, 6, 8, 14, 15, 33, 255, 65_536, 2 ** 24, 2 ** 31 - 1, -1, -(2 ** 31)];
const pickRandom = (random, items) => items[random.integer(items.length)];

/** Applies random edits: changes a bit, byte or length, inserts an opcode, or deletes or copies a range. */
function mutateBytes(validBytes, random) {
  let bytes = Buffer.from(validBytes);
  do {
    const offset = random.integer(bytes.length);
    const copyOffset = random.integer(bytes.length);
    const length = 1 + random.integer(32);
    const [inserted, removedCount] = pickRandom(random, [
      [[bytes[offset] ^ (1 << random.integer(8))], 1],
      [[random.integer(256)], 1],
      [new Uint8Array(Int32Array.of(pickRandom(random, BOUNDARY_VALUES)).buffer), 4],
      [[pickRandom(random, Object.keys(OPCODES)).charCodeAt(0)], 0],
      [bytes.subarray(copyOffset, copyOffset + length), pickRandom(random, [0, length])],
      [[], length],
    ]);
    bytes = Buffer.concat([bytes.subarray(0, offset), Buffer.from(inserted), bytes.subarray(offset + removedCount)]);
  } while (random.bernoulli(0.5));
  return bytes;
}

/** Randomly substitutes `replacements` within `value`. The encoding stays valid, so it tests later checks. */
function mutateValue(value, replacements, random) {
  if (random.bernoulli(0.04)) return pickRandom(random, random.bernoulli(0.6) ? BOUNDARY_VALUES : replacements);
  if (Array.isArray(value)) {
    return value.flatMap((item) => (random.bernoulli(0.01) ? [] : [mutateValue(item, replacements, random)]));
  }
  if (value?.constructor !== Object) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, mutateValue(item, replacements, random)]));
}

const INVALID_JSON_VALUES = [
  null,
  true,
  "",
  "__proto__",
  "F",
  [],
  [[]],
  { length: 9 },
  Array(33).fill(1),
  Array(32).fill(2 ** 30),
];
const INVALID_PICKLE_VALUES = [
  ...INVALID_JSON_VALUES,
  Buffer.of(1),
  encodeGlobal("a.b"),
  encodeNumpyDtype("u1"),
  encodeTensor([6], [1]),
  rawOpcodes`]q\x09h\x09a`,
];
const values = Float32Array.of(0, 1, 2, 3, 4, 5);

function encodeArrays(mutate) {
  const encodeMutatedCall = (name, ...args) => encodeCall(name, ...[mutate(args)].flat());
  return [
    encodeNumpyArray(...[encodeNumpyDtype("f4"), [3, 2], values, true].map(mutate)),
    encodeMutatedCall("numpy._core.numeric._frombuffer", values, encodeNumpyDtype("f4"), [2, 3], "K", [1, 0]),
    encodeMutatedCall(
      "numpy.core.multiarray.scalar",
      encodeNumpyDtype("i8"),
      encodeMutatedCall("_codecs.encode", "12345678"),
    ),
    encodeMutatedCall("collections.OrderedDict", [["a", rawOpcodes`\x8a\x01\x07`]]),
  ];
}

function createCheckpoint(mutate) {
  const storage = rawOpcodes`${mutate(["storage", encodeGlobal("torch.FloatStorage"), "0", "cpu", 6])}Q`;
  const rebuildArguments = [
    encodeGlobal("torch._utils._rebuild_tensor_v2"),
    encodeGlobal("torch.Tensor"),
    [storage, 1, [2, 2], [1, 2]],
  ];
  const subclass = rawOpcodes`${encodeGlobal("torch._tensor._rebuild_from_type_v2")}${mutate(rebuildArguments)}R`;
  return mutate({ epoch: 3, state_dict: { a: encodeTensor(...[[3, 2], [1, 3], 0].map(mutate)), b: subclass } });
}

const variables = Buffer.concat([
  encodeStructs(
    "a",
    [1, 2],
    ["name", "cells"],
    encodeText("épaule"),
    encodeCells("", [1, 2], encodeScalar(1), encodeText("b")),
    encodeText(""),
    encodeScalar(2),
  ),
  encodeScalar(3, "b"),
]);
const header = {
  __metadata__: { a: "b" },
  a: { dtype: "F32", shape: [1, 2], data_offsets: [0, 8] },
  b: { dtype: "I64", shape: [], data_offsets: [8, 16] },
};
const encodeWithHeader = (entries) => encodeRawSafetensors(JSON.stringify(entries), new Uint8Array(16));
const identity = (value) => value;
const createMutator = (random) => (value) => mutateValue(value, INVALID_PICKLE_VALUES, random);

test.each([
  ["a pickle's bytes", readPickle, (random) => mutateBytes(encodePickle(encodeArrays(identity)), random)],
  ["a pickle's values", readPickle, (random) => encodePickle(encodeArrays(createMutator(random)))],
  [
    "a zip's bytes",
    readStateDict,
    (random) => mutateBytes(encodeZipCheckpoint(createCheckpoint(identity), {}, random.integer(2)), random),
  ],
  [
    "a zip's pickle",
    readStateDict,
    (random) =>
      encodeZipCheckpoint(null, { "data.pkl": mutateBytes(encodePickle(createCheckpoint(identity)), random) }),
  ],
  ["a zip's values", readStateDict, (random) => encodeZipCheckpoint(createCheckpoint(createMutator(random)))],
  [
    "a legacy checkpoint's bytes",
    readStateDict,
    (random) => mutateBytes(encodeLegacyCheckpoint(createCheckpoint(identity)), random),
  ],
  [
    "a legacy checkpoint's values",
    readStateDict,
    (random) => encodeLegacyCheckpoint(createCheckpoint(createMutator(random))),
  ],
  [
    "a MATLAB file's bytes",
    readMat,
    (random) => mutateBytes(encodeMatFile(variables, compressElement(variables)), random),
  ],
  [
    "a MATLAB file's compressed bytes",
    readMat,
    (random) => encodeMatFile(compressElement(mutateBytes(variables, random))),
  ],
  ["a safetensors file's bytes", readSafetensors, (random) => mutateBytes(encodeWithHeader(header), random)],
  [
    "a safetensors file's values",
    readSafetensors,
    (random) => encodeWithHeader(mutateValue(header, INVALID_JSON_VALUES, random)),
  ],
])(
  "mutating %s gives a result or a UserError, in bounded time and memory",
  { timeout: 0 },
  async (name, read, createBytes) => {
    const path = writeTempFile("");
    const initialPeakKib = process.resourceUsage().maxRSS;
    let errorCount = 0;
    for (let seed = 0; seed < CASE_COUNT; seed++) {
      writeFileSync(path, createBytes(new Random(name, seed)));
      const initialCpuUsage = process.cpuUsage();
      await read(path).catch((error) => {
        if (!(error instanceof UserError)) throw new Error(`Seed ${seed} crashed.`, { cause: error });
        errorCount++;
      });
      expect(process.cpuUsage(initialCpuUsage).user / 1e6, `seconds for seed ${seed}`).toBeLessThan(2);
    }
    expect((process.resourceUsage().maxRSS - initialPeakKib) / 1024, "peak memory increase in MiB").toBeLessThan(256);
    // Both outcomes occur, so the mutations are neither all harmless nor all rejected by the first check.
    expect(errorCount).toBeGreaterThan(0);
    expect(errorCount).toBeLessThan(CASE_COUNT);
  },
);
