import { cpSync, existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { parse } from "yaml";
import { distill, evaluate, predict, resume, train, UserError } from "../../dist/api/index.js";
import { launchJob } from "../../dist/launcher/launch.js";
import { resolveRecipe } from "../../dist/tasks/recipe-resolution.js";
import { readSafetensors, writeSafetensors } from "../../src/formats/safetensors.js";
import { readLog, rerunDistillationUntilFile, runCliJson } from "../support/cli.js";
import { computeRelativeError } from "../support/golden.js";
import {
  computeWeightDigest,
  createSyntheticPoseDirectory,
  getExamplePath,
  readModelCard,
  TINY_POSE_RECIPE,
} from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const data = await createSyntheticPoseDirectory();
const createOptions = (overrides) => ({ ...TINY_POSE_RECIPE, data, out: createTempDirectory(), ...overrides });
const omitTimings = (log) =>
  log.filter(({ type }) => type !== "note").map(({ time, stepMs, waitedMs, ...entry }) => entry);
const teacher = join(createTempDirectory(), "model.safetensors");

beforeAll(async () =>
  cpSync((await train("pose", createOptions({ model: "hourglass-2x32", seed: 9 }))).model, teacher),
);

const largeDataset = await createSyntheticPoseDirectory({ train: 300, validation: 20, test: 50 });
const events = [];
const longRunOptions = {
  data: largeDataset,
  model: "hourglass-1x32",
  batch: 16,
  steps: 250,
  validateEvery: 125,
  device: "auto",
};
const trainedRun = await train(
  "pose",
  createOptions({ ...longRunOptions, optimizer: { lr: 0.01 }, onEvent: (event) => events.push(event) }),
);

test("train reduces the loss on the default device, and eval reproduces its metrics", async () => {
  const losses = readLog(trainedRun.out).flatMap(({ loss }) => loss ?? []);
  expect(losses).toHaveLength(26);
  expect(losses.at(-1)).toBeLessThan(0.7 * losses[0]);
  expect(trainedRun.metrics.pck).toBeGreaterThan(40);
  expect([trainedRun.split, trainedRun.samples]).toEqual(["test", 50]);
  expect((await evaluate(trainedRun.model, { data: largeDataset })).metrics).toEqual(trainedRun.metrics);
  expect(runCliJson(["eval", trainedRun.model, "--data", largeDataset, "--no-flip"]).metrics).not.toEqual(
    trainedRun.metrics,
  );
  expect((await readModelCard(trainedRun.model)).metrics).toEqual(trainedRun.metrics);
  expect(events).toContainEqual(
    expect.objectContaining({ type: "progress", label: "Training", done: 250, total: 250 }),
  );
});

test("the seed determines the weights", async () => {
  const digests = [];
  for (const seed of [1, 1, 2])
    digests.push(await computeWeightDigest((await train("pose", createOptions({ seed }))).model));
  expect(digests[1]).toBe(digests[0]);
  expect(digests[2]).not.toBe(digests[0]);
});

test("select takes the weights with the best validation metric, or the last", async () => {
  // Halfway through, the learning rate increases enough to make training diverge.
  const schedule = { name: "step", milestones: [0.5], factor: 1e5, warmupSteps: 0 };
  const divergingOptions = {
    data: largeDataset,
    init: trainedRun.model,
    model: longRunOptions.model,
    steps: 8,
    validateEvery: 2,
    optimizer: { lr: 1e-6 },
    schedule,
  };
  const best = await train("pose", createOptions(divergingOptions));
  const last = await train("pose", createOptions({ ...divergingOptions, select: "last" }));
  const scores = readLog(best.out).filter(({ type }) => type === "validation");
  const maxAp = Math.max(...scores.map(({ metrics }) => metrics.ap));
  expect(best.selectedStep).toBeLessThan(divergingOptions.steps);
  expect(best.selectedStep).toBe(scores.findLast(({ metrics }) => metrics.ap === maxAp).step);
  expect(await computeWeightDigest(best.model)).toBe(await computeWeightDigest(join(best.out, "best.safetensors")));
  expect(await computeWeightDigest(last.model)).toBe(await computeWeightDigest(join(best.out, "last.safetensors")));
});

test("a dataset without splits is evaluated on a holdout split, by the run and by eval", async () => {
  const unsplit = await createSyntheticPoseDirectory({ train: 30, validation: 0, test: 0 }, 1);
  const run = await train("pose", createOptions({ data: unsplit }));
  expect(readLog(run.out)[0].text).toMatch(/25 people to train on, 5 to validate on/);
  expect(await evaluate(run.model, { data: unsplit })).toMatchObject({
    split: "validation",
    samples: 5,
    metrics: run.metrics,
  });
  expect(await evaluate(teacher, { data: unsplit })).toMatchObject({ split: "all", samples: 30 });

  const runWithoutHoldout = await train("pose", createOptions({ data: unsplit, holdOut: 0, steps: 0 }));
  const leakedRun = await train("pose", createOptions({ data: unsplit, init: runWithoutHoldout.model, steps: 0 }));
  expect([runWithoutHoldout.split, readLog(leakedRun.out)[0].text]).toEqual([
    "training",
    expect.stringMatching(/too high/),
  ]);

  const file = join(unsplit, "annotations/person_keypoints_train.json");
  const labels = JSON.parse(readFileSync(file, "utf8"));
  writeFileSync(file, JSON.stringify({ ...labels, annotations: labels.annotations.slice(1) }));
  expect((await evaluate(run.model, { data: unsplit })).split).toBe("validation");
});

test("images in both the training and the test split are reported", async () => {
  const leaky = await createSyntheticPoseDirectory({ train: 8, validation: 2, test: 0 });
  cpSync(join(leaky, "images/train"), join(leaky, "images/test"), { recursive: true });
  cpSync(...["train", "test"].map((split) => join(leaky, `annotations/person_keypoints_${split}.json`)));
  const { out } = await train("pose", createOptions({ data: leaky, steps: 0 }));
  expect(readLog(out)[0].text).toMatch(/1\.jpg.*: in both the training and the test data/);
});

test("a listener that throws ends the job with its own error", async () => {
  const onEvent = () => {
    throw new RangeError("listener failed");
  };
  await expect(train("pose", createOptions({ steps: 100_000, onEvent }))).rejects.toThrow(RangeError);
});

test("epochs and minutes become steps in the saved recipe", async () => {
  const inEpochs = await train("pose", createOptions({ steps: undefined, epochs: 1.5 }));
  const inMinutes = await train("pose", createOptions({ steps: undefined, minutes: 0.005, validateEvery: 1000 }));
  expect(inEpochs.steps).toBe(9);
  for (const { out, steps } of [inEpochs, inMinutes]) {
    const saved = parse(readFileSync(join(out, "recipe.yaml"), "utf8"));
    expect([saved.steps, saved.epochs, saved.minutes]).toEqual([steps, undefined, undefined]);
  }
});

describe("distill", () => {
  test("a control and a student that share batches end with the weights of separate runs", async () => {
    const recipe = await resolveRecipe("pose", undefined, { ...TINY_POSE_RECIPE, data, teacher });
    const students = [{ out: createTempDirectory(), overrides: { teacher: [] } }, { out: createTempDirectory() }];
    const jointRuns = await launchJob("train", { recipe, students }, {});
    const separateRuns = [await train("pose", createOptions()), await distill("pose", createOptions({ teacher }))];
    const [control, student, ...separateDigests] = await Promise.all(
      [...jointRuns, ...separateRuns].map(({ model }) => computeWeightDigest(model)),
    );
    expect([control, student]).toEqual(separateDigests);
    expect(student).not.toBe(control);
    expect(Object.keys(readLog(separateRuns[1].out).find(({ terms }) => terms).terms)).toEqual(["labels", "teacher"]);
  });

  test("normalized heatmaps give the confidence scores of heatmaps with a peak of 1", async () => {
    const predictScores = async (path) =>
      (await predict(path, join(data, "images/test/1.jpg"), { detector: "none" })).results[0].people[0].keypoints.map(
        ({ score }) => score,
      );
    const normalizedRun = await train(
      "pose",
      createOptions({ init: teacher, model: undefined, steps: 0, target: { normalized: true } }),
    );
    const expectedScores = (await predictScores(teacher)).map((score) => score * 2 * Math.PI);
    expect(computeRelativeError(await predictScores(normalizedRun.model), expectedScores)).toBeLessThan(1e-5);
  });

  test("accepts a teacher with another input size", async () => {
    const run = await distill("pose", createOptions({ teacher, size: "128x64", steps: 2 }));
    expect((await readModelCard(run.model)).input).toMatchObject({ height: 128, width: 64 });
  });

  test("--init sets the weights, input size and architecture", async () => {
    const frozenOptions = { steps: 1, optimizer: { lr: 1e-30 }, model: undefined, size: undefined };
    const run = await distill("pose", createOptions({ teacher, init: teacher, ...frozenOptions }));
    const [before, after] = await Promise.all([teacher, run.model].map(readSafetensors));
    for (const key of ["conv1.weight", "score.1.weight", "score_.0.weight"])
      expect(after.tensors[key]).toEqual(before.tensors[key]);
    await expect(train("pose", createOptions({ init: teacher }))).rejects.toThrow(
      /is hourglass-2x32, which cannot initialize hourglass-1x16/,
    );
  });

  test("--init loads a backbone into all layers but the head, and rejects a complete model that is not imported", async () => {
    const { tensors } = await readSafetensors(teacher);
    const [completeModel, backbone] = ["whole", "backbone"].map((name) =>
      join(createTempDirectory(), `${name}.safetensors`),
    );
    const backboneWeights = Object.fromEntries(Object.entries(tensors).filter(([key]) => !key.startsWith("score")));
    await writeSafetensors(completeModel, { tensors, metadata: {} });
    await writeSafetensors(backbone, {
      tensors: { ...backboneWeights, "fc.weight": tensors["score.0.weight"] },
      metadata: {},
    });
    const options = { model: "hourglass-2x32", steps: 0 };
    const { model } = await train("pose", createOptions({ ...options, init: backbone }));
    expect((await readSafetensors(model)).tensors).toMatchObject(backboneWeights);
    expect((await readModelCard(model)).pretrained.source).toBe("backbone.safetensors");
    await expect(train("pose", createOptions({ ...options, init: completeModel }))).rejects.toThrow(/lissom import/);
  });

  test("loads a custom dataset module", async () => {
    const module = join(createTempDirectory(), "data.ts");
    const source = `import { openPoseDataset } from "lissom/engine";
      export default async () => ({ ...(await openPoseDataset(${JSON.stringify(data)})), layout: "Custom" });`;
    writeFileSync(module, source);
    expect(readLog((await train("pose", createOptions({ data: module, steps: 1 }))).out)[0].text).toMatch(
      /^Custom data/,
    );
  });

  test("trains a custom model with a custom loss, and the model opens without its module", async () => {
    const module = join(createTempDirectory(), "model.ts");
    cpSync(getExamplePath("tiny-model.ts"), module);
    const run = await distill(
      "pose",
      createOptions({ teacher, model: module, method: getExamplePath("feature-loss.ts") }),
    );
    const { tensors } = await readSafetensors(join(run.out, "checkpoint.safetensors"));
    expect(tensors["state/objective/projection"].data.some((value) => value !== 0)).toBe(true);
    expect(Object.keys((await readSafetensors(run.model)).tensors)).not.toContain("projection");
    writeFileSync(module, "throw new Error('loaded')");
    expect(runCliJson(["eval", run.model, "--data", data, "--device", "cpu"]).metrics).toEqual(run.metrics);
  });
});

describe("resume", () => {
  test("a killed run resumes to the weights, best score and log of an uninterrupted one", async () => {
    const customModules = { model: getExamplePath("tiny-model.ts"), method: getExamplePath("feature-loss.ts") };
    const uninterrupted = await distill(
      "pose",
      createOptions({ teacher, ...customModules, steps: 100, validateEvery: 25 }),
    );
    const out = await rerunDistillationUntilFile("last.safetensors", "pose", uninterrupted);
    expect(existsSync(join(out, "model.safetensors"))).toBe(false);

    const resumed = await resume(out);
    expect(resumed).toMatchObject({ metrics: uninterrupted.metrics, selectedStep: uninterrupted.selectedStep });
    for (const name of ["model", "best", "last", "checkpoint"].map((stem) => `${stem}.safetensors`)) {
      expect(await computeWeightDigest(join(out, name)), name).toBe(
        await computeWeightDigest(join(uninterrupted.out, name)),
      );
    }
    expect(omitTimings(readLog(out))).toEqual(omitTimings(readLog(uninterrupted.out)));
  });

  test("rejects a run whose recipe has changed, and leaves it unmodified", async () => {
    const { out } = await train("pose", createOptions());
    const recipe = join(out, "recipe.yaml");
    const log = readLog(out);
    writeFileSync(recipe, readFileSync(recipe, "utf8").replace("batch: 4", "batch: 5"));
    await expect(resume(out)).rejects.toThrow(/the recipe has changed/);
    expect(readLog(out)).toEqual(log);
  });
});

describe("errors", () => {
  test("a NaN loss is reported with its name and step, and the last finite checkpoint is kept", async () => {
    const method = join(createTempDirectory(), "loss.ts");
    const out = createTempDirectory();
    writeFileSync(
      method,
      `export default () => ({
        outputs: { student: ["heatmaps"], teacher: [] },
        terms: ({ student, step }) => ({ unstable: student.heatmaps.square().mean().mul(step < 8 ? 1 : NaN) }),
      });`,
    );
    await expect(train("pose", createOptions({ method, out }))).rejects.toThrow(/"unstable" loss became NaN at step 9/);
    const { metadata, tensors } = await readSafetensors(join(out, "checkpoint.safetensors"));
    expect(JSON.parse(metadata.header).step).toBe(6);
    expect(Object.values(tensors).every(({ data }) => data.every(Number.isFinite))).toBe(true);
  });

  test("an earlier run is replaced only with overwrite, and never by a run that fails to start or reads it", async () => {
    const { out, model } = await train("pose", createOptions());
    const digest = await computeWeightDigest(model);
    await expect(train("pose", createOptions({ out }))).rejects.toThrow(UserError);
    await expect(train("pose", createOptions({ out, overwrite: true, model: "nothing" }))).rejects.toThrow(
      /no pose model/,
    );
    await expect(train("pose", createOptions({ out, overwrite: true, init: model }))).rejects.toThrow(
      /is an input of the run/,
    );
    expect(await computeWeightDigest(model)).toBe(digest);
    await train("pose", createOptions({ out, overwrite: true, seed: 1 }));
    expect(await computeWeightDigest(model)).not.toBe(digest);
  });

  test("all unreadable images are listed before training, and only training images can be skipped", async () => {
    const corruptDataset = await createSyntheticPoseDirectory();
    const truncateFile = (name) =>
      writeFileSync(join(corruptDataset, name), readFileSync(join(corruptDataset, name)).subarray(0, 1500));
    truncateFile("images/train/3.jpg");
    writeFileSync(join(corruptDataset, "images/train/11.jpg"), "");
    await expect(train("pose", createOptions({ data: corruptDataset }))).rejects.toThrow(
      /--skip-unreadable.*\/3\.jpg.*\/11\.jpg/s,
    );
    const { out } = await train("pose", createOptions({ data: corruptDataset, skipUnreadable: true }));
    expect(readLog(out)[1].text).toMatch(/22 people to train on/);
    truncateFile("images/test/2.jpg");
    await expect(train("pose", createOptions({ data: corruptDataset, skipUnreadable: true }))).rejects.toThrow(
      /evaluation files cannot be skipped/,
    );
    truncateFile("images/test/6.jpg");
    await expect(evaluate(teacher, { data: corruptDataset })).rejects.toThrow(
      /^2 of 7 images.*test\/2\.jpg: cannot be read.*test\/6\.jpg/s,
    );
  });

  test("resume cannot skip an unreadable image, and continues once it is fixed", async () => {
    const dataset = await createSyntheticPoseDirectory({ train: 4, validation: 1, test: 1 });
    const { out, metrics } = await train("pose", createOptions({ data: dataset, steps: 1 }));
    const imagePath = join(dataset, "images/train/3.jpg");
    const validBytes = readFileSync(imagePath);
    const notes = [];
    const options = { skipUnreadable: true, onEvent: ({ text }) => notes.push(text) };
    writeFileSync(imagePath, "");
    await expect(resume(out, options)).rejects.toThrow(/requires every file .* start a new run .*train\/3\.jpg/s);
    expect(notes[0]).toMatch(/--skip-unreadable has no effect/);
    writeFileSync(imagePath, validBytes);
    expect((await resume(out, options)).metrics).toEqual(metrics);
  });
});
