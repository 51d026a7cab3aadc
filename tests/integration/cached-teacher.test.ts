import { mkdirSync, readdirSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeEach, expect, onTestFinished, test, vi } from "vitest";
import { compare, distill, resume, train } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { createViewSeedKey } from "../../src/data/sampling.js";
import { planArms } from "../../src/experiments/plan.js";
import { readPlan } from "../../src/experiments/storage.js";
import { initialWeights } from "../../src/graph/weights.js";
import { groupArmsByBatch } from "../../src/jobs/preflight.js";
import { writeModel } from "../../src/models/model-file.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { createGaitCard } from "../../src/tasks/gait/defaults.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { buildGraph } from "../../src/tasks/model-loading.js";
import { POSE_TASK } from "../../src/tasks/pose/task.js";
import { writeArmModel } from "../support/onnx-networks.js";
import { computeWeightDigest, createSyntheticPoseDirectory, TINY_POSE_RECIPE } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const cacheDirectory = join(process.env.LISSOM_CACHE, "bank");
const listEntries = () => readdirSync(cacheDirectory).map((name) => join(cacheDirectory, name));
beforeEach(() => rmSync(cacheDirectory, { recursive: true, force: true }));

async function writeUntrainedModel(card) {
  const path = join(createTempDirectory(), "teacher.safetensors");
  const graph = buildGraph(card);
  await writeModel(path, { card, graph, weights: initialWeights(graph, 1) });
  return path;
}

function writePoseTeacher(inputSize) {
  const { student } = POSE_TASK.getBenchmarkConfig("cpu");
  const input = { ...student.input, width: inputSize, height: inputSize };
  return writeUntrainedModel({ ...student, architecture: "hourglass-1x16", input });
}

const runDistill = (task, options) =>
  distill(task, { device: "cpu", holdOut: 0, ...options, out: options.out ?? createTempDirectory() });

test("pose: a run with two teachers, one of them ONNX, and unlabelled data resumes exactly from a half-empty cache", async () => {
  const data = await createSyntheticPoseDirectory({ train: 4, validation: 1, test: 1 });
  const unlabelled = await createSyntheticPoseDirectory({ train: 1, validation: 1, test: 1 }, 1);
  const teacher = [await writePoseTeacher(64), writeArmModel()];
  const options = {
    ...TINY_POSE_RECIPE,
    data,
    unlabelled,
    detector: "none",
    teacher,
    bank: true,
    steps: 6,
    validateEvery: 2,
  };
  const referenceRun = await runDistill("pose", options);
  // The joints of the ONNX teacher have no left-right pairs, so flipped crops are cached too.
  expect(listEntries().length).toBeGreaterThan(2 * 7);
  expect(listEntries().length).toBeLessThanOrEqual(2 * 2 * 7);

  const out = createTempDirectory();
  const onEvent = ({ type, step }) => {
    if (type === "validation" && step === 4) throw new Error("stop");
  };
  await expect(runDistill("pose", { ...options, out, onEvent })).rejects.toThrow("stop");
  for (const path of listEntries().filter((_, index) => index % 2)) rmSync(path);
  expect(await computeWeightDigest((await resume(out)).model)).toBe(await computeWeightDigest(referenceRun.model));
});

test("gait: each sequence has a fixed set of views, and a cache that is too small does not change the weights", async () => {
  const data = createTempDirectory();
  await writeSyntheticGaitDataset(data, { subjectCount: 4, views: [90], sequencesPerView: 2, frameCount: 8 });
  const teacher = await writeUntrainedModel(createGaitCard("gaitbase-w2", 2, 2));
  const tinyOptions = {
    data,
    teacher,
    method: "boundary",
    model: "gaitbase-w2",
    batch: 4,
    walksEach: 2,
    frames: 2,
    steps: 8,
  };
  const referenceRun = await runDistill("gait", { ...tinyOptions, bank: 2 });
  const entryPaths = listEntries();
  expect(entryPaths).toHaveLength(2 * 4);

  const cacheLimitBytes = 3.5 * statSync(entryPaths[0]).size;
  rmSync(cacheDirectory, { recursive: true });
  vi.stubEnv("LISSOM_CACHE_GB", String(cacheLimitBytes / 1e9));
  onTestFinished(vi.unstubAllEnvs);
  const onEvent = vi.fn();
  const limitedRun = await runDistill("gait", { ...tinyOptions, bank: 2, onEvent });
  mkdirSync(cacheDirectory, { recursive: true });
  expect(listEntries().length).toBeLessThanOrEqual(3);
  expect(onEvent).toHaveBeenCalledWith({
    type: "note",
    text: expect.stringMatching(/^The teacher output cache \(--bank\) is full/),
  });
  expect(await computeWeightDigest(limitedRun.model)).toBe(await computeWeightDigest(referenceRun.model));
});

test("with --minutes, a student with cached teacher outputs takes as many steps as its control", async () => {
  const { steps, ...tinyOptions } = TINY_POSE_RECIPE;
  const options = {
    ...tinyOptions,
    data: await createSyntheticPoseDirectory({ train: 4, validation: 1, test: 1 }),
    teacher: await writePoseTeacher(64),
  };
  const method = join(createTempDirectory(), "slow.mjs");
  writeFileSync(
    method,
    `export default () => ({
      outputs: { student: ["heatmaps"], teacher: ["heatmaps"] },
      terms({ student, teachers }) {
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50);
        return { teacher: student.heatmaps.sub(teachers[0].heatmaps).square().mean() };
      },
    });`,
  );
  const { out } = await compare("pose", {
    ...options,
    method,
    bank: true,
    minutes: 0.002,
    seeds: 1,
    out: createTempDirectory(),
  });
  const [control, student] = (await readPlan(out)).arms.map(({ recipe }) => recipe.steps);
  expect(student).toBe(control);
});

test("action: each labelled and unlabelled clip has one cached view", async () => {
  const [data, unlabelled] = [createTempDirectory(), createTempDirectory()];
  await writeSyntheticActionDataset(data, { train: 6, validation: 0, test: 6 }, { size: 32, frames: 4 });
  await writeSyntheticActionDataset(unlabelled, { train: 2, validation: 0, test: 0 }, { size: 32, frames: 4, seed: 1 });
  const tinyOptions = { data, model: "edgenet-w4", size: 24, frames: 2, stride: 1, batch: 3, precision: "float32" };
  const teacher = (
    await train("action", { ...tinyOptions, size: 28, steps: 0, holdOut: 0, out: createTempDirectory() })
  ).model;
  await runDistill("action", { ...tinyOptions, teacher, unlabelled, bank: 1, steps: 6 });
  expect(listEntries()).toHaveLength(6 + 2);
});

test("createViewSeedKey gives a sample the same views for all seeds, and other samples other views", () => {
  const collectViewKeys = (seed, name) =>
    new Set(range(50).map((step) => createViewSeedKey([seed, step], name, 3).join()));
  expect(collectViewKeys(0, "a").size).toBe(3);
  expect(collectViewKeys(1, "a")).toEqual(collectViewKeys(0, "a"));
  expect(new Set([...collectViewKeys(0, "a"), ...collectViewKeys(0, "b")]).size).toBe(6);
});

test("a control does not use --bank, and train and int8 teachers reject it", async () => {
  const variants = [false, true, 4].map((views) => ({ overrides: { bank: views } }));
  const arms = await planArms("gait", undefined, { teacher: "/a.onnx" }, variants);
  expect(arms.map(({ name, recipe }) => [name, recipe.bank])).toEqual([
    ["control", undefined],
    ["gaitkd bank=false", undefined],
    ["gaitkd bank=true", 16],
    ["gaitkd bank=4", 4],
  ]);
  expect(groupArmsByBatch({ arms }).map(({ length }) => length)).toEqual([2, 1, 1]);
  await expect(train("gait", { data: "walks", bank: true })).rejects.toThrow(
    "--bank caches teacher outputs, so it requires a teacher",
  );
  const int8Options = { data: "walks", teacher: "a.onnx", bank: true, teacherPrecision: "int8" };
  await expect(distill("gait", int8Options)).rejects.toThrow("conflicts with --teacher-precision int8");
});

test("each swept pose teacher sets the input size of its student and of that control", async () => {
  const variants = [];
  for (const inputSize of [64, 128, 64]) variants.push({ overrides: { teacher: await writePoseTeacher(inputSize) } });
  const planSizes = async (overrides) =>
    (await planArms("pose", undefined, overrides, variants)).map(({ control, recipe }) => [
      control,
      recipe.size?.width,
    ]);
  expect(await planSizes({ model: "hourglass-1x16" })).toEqual([
    [undefined, 64],
    ["control", 64],
    [undefined, 128],
    ["control 2", 128],
    ["control", 64],
  ]);
  for (const overrides of [{}, { model: "hourglass-1x16", init: variants[0].overrides.teacher }]) {
    expect((await planSizes(overrides)).map(([, width]) => width)).toEqual(Array(4).fill(undefined));
  }
});
