import { cpSync, readdirSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { concatArrays, createFloat32Array, createNoiseArray, unstackArray } from "../../src/core/ndarray.js";
import { createCachedTeacher } from "../../src/distill/cached-teacher.js";
import { readCachedOutputs } from "../../src/distill/output-cache.js";
import { createOnlineTeacher } from "../../src/distill/teacher.js";
import { readSafetensors, writeSafetensors } from "../../src/formats/safetensors.js";
import { initialWeights } from "../../src/graph/weights.js";
import { createGaitCard } from "../../src/tasks/gait/defaults.js";
import { createGaitAdapter } from "../../src/tasks/gait/teacher.js";
import { buildGraph } from "../../src/tasks/model-loading.js";
import { copyToDevice } from "../../src/torch/functional.js";
import { free, liveTensorCount, scope } from "../../src/torch/scope.js";
import { computeRelativeError } from "../support/golden.js";
import { createTempDirectory } from "../support/temp-directory.js";

const card = { ...createGaitCard("gaitbase-w2", 3, 2), people: { train: ["a", "b", "c"], validation: [] } };
const createModel = (seed) => ({ card, graph: buildGraph(card), weights: initialWeights(buildGraph(card), seed) });
const clips = unstackArray(createNoiseArray([5, 1, 2, 64, 44, 1]));
const DEFAULTS = { model: createModel(0), outputs: ["embeddings", "logits"], precision: "bfloat16", student: card };

let cacheDirectory;
const listEntries = () => readdirSync(cacheDirectory).map((name) => join(cacheDirectory, name));
const listInodes = () => listEntries().map((path) => statSync(path).ino);
beforeEach(() => {
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  cacheDirectory = join(process.env.LISSOM_CACHE, "bank");
});
afterEach(() => vi.unstubAllEnvs());

/** Runs a new teacher on the clips at `clipIndices`, and returns the flattened outputs for each clip. */
async function runTeacher(clipIndices, { createTeacher = createCachedTeacher, notify = () => {}, ...overrides } = {}) {
  const { model, outputs, precision, student } = { ...DEFAULTS, ...overrides };
  const adapter = scope(() => createGaitAdapter(model.card, student, "cpu"));
  using teacher = createTeacher(model, outputs, { device: "cpu", precision }, adapter, notify);
  const batch = { frames: copyToDevice(concatArrays(clipIndices.map((index) => clips[index]))) };
  const teacherOutputs = await teacher.forward(batch);
  const hostOutputs = outputs.toReversed().map((name) => unstackArray(teacherOutputs[name].read()));
  free([batch, teacherOutputs]);
  return clipIndices.map((_, index) => hostOutputs.flatMap((output) => [...output[index].data]));
}

describe("createCachedTeacher", () => {
  test("matches the online teacher, writes one private entry per view, and leaks no tensor", async () => {
    const initialTensorCount = liveTensorCount();
    const cachedOutputs = await runTeacher([0, 1, 0], { precision: "float32" });
    const onlineOutputs = await runTeacher([0, 1, 0], { precision: "float32", createTeacher: createOnlineTeacher });
    expect(computeRelativeError(cachedOutputs.flat(), onlineOutputs.flat())).toBeLessThan(1e-5);
    expect(cachedOutputs[0]).not.toEqual(cachedOutputs[1]);
    expect(listEntries().map((path) => statSync(path).mode & 0o777)).toEqual([0o600, 0o600]);
    expect(liveTensorCount()).toBe(initialTensorCount);
  });

  test("returns identical outputs for a view that is computed, cached or recomputed in another batch", async () => {
    const computedOutputs = await runTeacher([0, 1, 2, 3]);
    const originalInodes = listInodes();
    expect(await runTeacher([3, 2, 1, 0])).toEqual(computedOutputs.toReversed());
    expect(listInodes()).toEqual(originalInodes);
    rmSync(cacheDirectory, { recursive: true });
    expect((await runTeacher([4, 2])).at(1)).toEqual(computedOutputs[2]);
  });

  test("uses separate entries for other weights, outputs, precision or card", async () => {
    await runTeacher([0]);
    const variants = [
      { model: createModel(1) },
      { outputs: ["logits"] },
      { precision: "float32" },
      { model: { ...DEFAULTS.model, card: { ...card, input: { ...card.input, frames: 3 } } } },
    ];
    for (const overrides of variants) await runTeacher([0], overrides);
    expect(listEntries()).toHaveLength(5);
  });

  test("serves a student with other classes from the same entries", async () => {
    const [[a, b, c]] = (await runTeacher([0], { outputs: ["logits"] })).map((logits) =>
      unstackArray(createFloat32Array(logits, [3, logits.length / 3])),
    );
    const student = { ...card, people: { train: ["c", "a", "b"], validation: [] } };
    expect(await runTeacher([0], { outputs: ["logits"], student })).toEqual([[...c.data, ...a.data, ...b.data]]);
    expect(listEntries()).toHaveLength(1);
  });

  test("replaces truncated and zeroed entries, and ignores a partially written one", async () => {
    const expected = await runTeacher([0, 1, 2]);
    const [truncated, zeroed, unfinished] = listEntries();
    const originalContents = listEntries().map((path) => readFileSync(path));
    truncateSync(truncated, 100);
    writeFileSync(zeroed, Buffer.from(originalContents[1]).fill(0, originalContents[1].length - 64));
    writeFileSync(`${unfinished}.${crypto.randomUUID()}`, originalContents[2].subarray(0, 300));
    rmSync(unfinished);
    expect(await runTeacher([0, 1, 2])).toEqual(expected);
    expect([truncated, zeroed, unfinished].map((path) => readFileSync(path))).toEqual(originalContents);
  });

  test("fills the cache concurrently with another teacher", async () => {
    const [first, second] = await Promise.all([runTeacher([0, 1, 2]), runTeacher([0, 1, 2])]);
    expect([second, await runTeacher([0, 1, 2])]).toEqual([first, first]);
    expect(listEntries()).toHaveLength(3);
  });

  test("returns the same outputs if the cache is not writable, and reports that once", async () => {
    const expected = await runTeacher([0, 1]);
    const notify = vi.fn();
    rmSync(cacheDirectory, { recursive: true });
    writeFileSync(cacheDirectory, "");
    expect(await runTeacher([0, 1], { notify })).toEqual(expected);
    expect(notify.mock.calls).toEqual([
      [{ type: "note", text: expect.stringMatching(/^The teacher output cache \(--bank\) is full/) }],
    ]);
  });

  test("rejects an entry of a newer format, and does not overwrite it", async () => {
    await runTeacher([0]);
    const [path] = listEntries();
    const { tensors, metadata } = await readSafetensors(path);
    await writeSafetensors(path, { tensors, metadata: { ...metadata, version: "99" } });
    await expect(runTeacher([0])).rejects.toThrow(`${path}: a newer lissom wrote this file in format 99`);
    expect((await readSafetensors(path)).metadata.version).toBe("99");
  });
});

test("readCachedOutputs reads an entry of format version 1", async () => {
  const fixture = join(import.meta.dirname, "../fixtures/bank");
  const key = "0123456789abcdef0123456789abcdef";
  const outputs = { logits: createFloat32Array([0.5, -1, 2], [1, 3]) };
  cpSync(fixture, cacheDirectory, { recursive: true });
  expect(await readCachedOutputs(key)).toEqual(outputs);
});
