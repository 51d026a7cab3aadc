import { cpSync, existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test, vi } from "vitest";
import {
  distill,
  enroll,
  evaluate,
  gallery,
  identify,
  importModel,
  predict,
  resume,
  score,
  train,
} from "../../dist/api/index.js";
import { runDemoJob } from "../../dist/jobs/demo.js";
import { GAIT_DEMO } from "../../dist/tasks/gait/demo/script.js";
import { addKeyPrefix } from "../../src/core/collections.js";
import { range } from "../../src/core/math.js";
import { readSafetensors, writeSafetensors } from "../../src/formats/safetensors.js";
import { initialWeights } from "../../src/graph/weights.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { buildGaitModel } from "../../src/tasks/gait/models/registry.js";
import { resolvePartition, selectEvalSplit } from "../../src/tasks/gait/splits.js";
import { readLog, runCli, runCliJson } from "../support/cli.js";
import { computeRelativeError } from "../support/golden.js";
import { computeWeightDigest, createSyntheticPoseDirectory, readModelCard } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const data = createTempDirectory();
await writeSyntheticGaitDataset(data, { subjectCount: 10, views: [60, 90], sequencesPerView: 2, frameCount: 6 });
const createTinyRecipe = (overrides) => ({
  data,
  model: "gaitbase-w4",
  batch: 4,
  walksEach: 2,
  frames: 3,
  steps: 4,
  validateEvery: 4,
  device: "cpu",
  out: createTempDirectory(),
  ...overrides,
});
const getSequencePath = (person, sequenceNumber = 1) =>
  join(data, person, `walk-${sequenceNumber}`, readdirSync(join(data, person, `walk-${sequenceNumber}`))[0]);
const teacher = await train("gait", createTinyRecipe({ model: "deepgaitv2-10-w4" }));
const partition = JSON.parse(readFileSync(join(teacher.out, "partition.json"), "utf8"));

describe("gait training", () => {
  test("saves a partition of disjoint subjects, and reports the same metrics as evaluate", async () => {
    const { TRAIN_SET, VALIDATION_SET, TEST_SET } = partition;
    expect([TRAIN_SET.length, VALIDATION_SET.length, TEST_SET.length]).toEqual([4, 3, 3]);
    expect(new Set([...TRAIN_SET, ...VALIDATION_SET, ...TEST_SET]).size).toBe(10);
    expect((await readModelCard(teacher.model)).people.train).toEqual(TRAIN_SET);
    for (const partitionPath of [undefined, join(teacher.out, "partition.json")]) {
      const { metrics, samples } = await evaluate(teacher.model, { data, partition: partitionPath, device: "cpu" });
      expect([metrics, samples]).toEqual([teacher.metrics, 6]);
    }
  });

  test("reports all unreadable sequences, and can skip those of the training split only", async () => {
    const corruptData = createTempDirectory();
    const partitionPath = join(teacher.out, "partition.json");
    cpSync(data, corruptData, { recursive: true });
    function corruptSequence(person) {
      const sequencePath = getSequencePath(person).replace(data, corruptData);
      writeFileSync(join(sequencePath, readdirSync(sequencePath)[0]), "");
    }
    const createErrorPattern = ([first, second]) => `^2 of \\d+ sequences.*${first}.*${second}`;
    const [trainIds, testIds] = [partition.TRAIN_SET, partition.TEST_SET].map((subjectIds) =>
      subjectIds.slice(0, 2).sort(),
    );
    const recipe = createTinyRecipe({ data: corruptData, partition: partitionPath, steps: 0 });
    trainIds.forEach(corruptSequence);
    await expect(train("gait", recipe)).rejects.toThrow(new RegExp(createErrorPattern(trainIds), "s"));
    expect((await train("gait", { ...recipe, skipUnreadable: true })).samples).toBe(teacher.samples);
    testIds.forEach(corruptSequence);
    const testErrorPattern = new RegExp(createErrorPattern(testIds), "s");
    await expect(evaluate(teacher.model, { data: corruptData })).rejects.toThrow(testErrorPattern);
    await expect(
      score("gait", { data: corruptData, partition: partitionPath, baseline: "energy-image" }),
    ).rejects.toThrow(testErrorPattern);
  });

  test("reduces the identity loss", async () => {
    const { out } = await train(
      "gait",
      createTinyRecipe({
        model: "gaitbase-w8",
        batch: 8,
        steps: 60,
        validateEvery: 60,
        schedule: { warmupSteps: 0 },
        device: "auto",
      }),
    );
    const losses = readLog(out).flatMap(({ terms }) => terms?.identity ?? []);
    expect(losses.at(-1)).toBeLessThan(0.6 * losses[0]);
  });

  test("reproduces its weights when resumed from the run directory alone", async () => {
    const temporaryPartitionPath = join(createTempDirectory(), "partition.json");
    writeFileSync(temporaryPartitionPath, JSON.stringify(partition));
    const { out, model } = await distill(
      "gait",
      createTinyRecipe({ teacher: teacher.model, partition: temporaryPartitionPath }),
    );
    rmSync(temporaryPartitionPath);
    const digest = await computeWeightDigest(model);
    for (const name of ["model", "checkpoint"]) rmSync(join(out, `${name}.safetensors`));
    expect(await computeWeightDigest((await resume(out)).model)).toBe(digest);
  });

  test.each([
    ["gaitkd", ["triplet", "identity", "decision", "boundary"]],
    ["decision", ["triplet", "identity", "decision"]],
    ["boundary", ["triplet", "identity", "boundary"]],
  ])("with the method %s logs the losses %j", async (method, terms) => {
    const { out } = await distill("gait", createTinyRecipe({ teacher: teacher.model, method, steps: 1 }));
    expect(Object.keys(readLog(out).find((entry) => entry.terms).terms)).toEqual(terms);
  });

  test("distills from teachers with different architectures and modalities", async () => {
    const skeletonData = createTempDirectory();
    cpSync(data, skeletonData, { recursive: true });
    const keypoints = range(6).map((frameIndex) =>
      range(17).map((joint) => [40 + (joint % 2) * (9 + frameIndex), 5 * joint + 1, 1]),
    );
    for (const frame of readdirSync(skeletonData, { recursive: true }).filter((name) => name.endsWith(".png"))) {
      writeFileSync(join(skeletonData, frame, "../keypoints.json"), JSON.stringify(keypoints));
    }
    const skeletonTeacher = await train(
      "gait",
      createTinyRecipe({ data: skeletonData, model: "skeletongait++-10-w16", steps: 1 }),
    );
    const twoTeacherOptions = { teacher: [teacher.model, skeletonTeacher.model], steps: 2 };
    const run = await distill("gait", createTinyRecipe({ data: skeletonData, ...twoTeacherOptions }));
    expect((await readModelCard(run.model)).input.modality).toBe("silhouette");
    await expect(distill("gait", createTinyRecipe(twoTeacherOptions))).rejects.toThrow(/requires skeletons/);
  });

  test("gives the same student from an imported teacher without subject IDs as from the original", async () => {
    const [file, out] = ["weights", "imported"].map((name) => join(createTempDirectory(), `${name}.safetensors`));
    await writeSafetensors(file, {
      tensors: addKeyPrefix("module.", (await readSafetensors(teacher.model)).tensors),
      metadata: {},
    });
    expect((await importModel("gait", file, { out })).card).toMatchObject({
      architecture: "deepgaitv2-10-w4",
      classes: 4,
    });
    const runs = [
      await distill("gait", createTinyRecipe({ teacher: out })),
      await distill("gait", createTinyRecipe({ teacher: teacher.model })),
    ];
    expect(await computeWeightDigest(runs[0].model)).toBe(await computeWeightDigest(runs[1].model));
  });

  test("distills the default student from a 128x88 teacher without a classifier, and resumes exactly", async () => {
    const checkpoint = join(createTempDirectory(), "gaitset.safetensors");
    await writeSafetensors(checkpoint, {
      tensors: initialWeights(buildGaitModel("gaitset-w2-d8", 0), 0),
      metadata: {},
    });
    const teacherPath = join(createTempDirectory(), "teacher.safetensors");
    await importModel("gait", checkpoint, { out: teacherPath, size: "128x88" });
    const { out, model } = await distill("gait", createTinyRecipe({ teacher: teacherPath, model: undefined }));
    expect(readFileSync(join(out, "recipe.yaml"), "utf8")).toMatch(/teacherFrames: 12.*model: gaitenergy-w16/s);
    expect(readLog(out).find((entry) => entry.terms).terms.decision).toBeGreaterThan(0);
    const digest = await computeWeightDigest(model);
    for (const name of ["model", "checkpoint"]) rmSync(join(out, `${name}.safetensors`));
    expect(await computeWeightDigest((await resume(out)).model)).toBe(digest);
    expect(Object.keys((await evaluate(model, { data })).breakdown)).toContain("threshold FAR");
  });

  test("warm-starts from the matching weights of another architecture", async () => {
    const run = await train("gait", createTinyRecipe({ model: "deepgaitv2-14-w4", init: teacher.model, steps: 0 }));
    const [initialFile, trainedFile] = await Promise.all([teacher.model, run.model].map(readSafetensors));
    expect(trainedFile.tensors).toMatchObject(initialFile.tensors);
    await expect(train("gait", createTinyRecipe({ init: teacher.model }))).rejects.toThrow(
      /cannot initialize gaitbase-w4/,
    );
  });
});

test("CASIA-B uses its official partition, in training and in evaluating a model without subject IDs", async () => {
  const subjectIds = range(124).map((index) => String(index + 1).padStart(3, "0"));
  const sequences = subjectIds.flatMap((person) =>
    ["nm-01", "nm-05", "bg-01", "cl-01"].map((condition) => ({ path: "", person, condition, view: "000" })),
  );
  const { train: trainIds, test: testIds } = await resolvePartition(
    { holdOut: 0, testShare: 0.3 },
    sequences,
    () => {},
  );
  expect([trainIds, testIds]).toEqual([subjectIds.slice(0, 74), subjectIds.slice(74)]);
  const modulePath = join(createTempDirectory(), "casia.mjs");
  writeFileSync(modulePath, `export default () => (${JSON.stringify({ layout: "list", walks: sequences })})`);
  expect((await selectEvalSplit({ data: [modulePath] }, undefined, () => {})).sequences).toEqual(
    sequences.slice(74 * 4),
  );
});

test("a warm start records the initial model's training subjects, and warns if they are evaluated", async () => {
  const initialRun = await train("gait", createTinyRecipe({ holdOut: 0, steps: 0 }));
  const { out, model } = await train("gait", createTinyRecipe({ init: initialRun.model, steps: 0 }));
  expect(readLog(out)[0].text).toContain(`was trained on people named ${partition.VALIDATION_SET.join(", ")}`);
  expect((await readModelCard(model)).people.earlier).toEqual(partition.VALIDATION_SET);
});

describe("predict", () => {
  test("gives the same embeddings in a batch of mixed lengths as for each sequence separately", async () => {
    const mixedLengthData = createTempDirectory();
    const lengths = [6, 1, 6, 4, 6, 4];
    for (const [index, length] of lengths.entries()) {
      const source = getSequencePath(readdirSync(data)[index]);
      for (const frame of readdirSync(source).slice(0, length))
        cpSync(join(source, frame), join(mixedLengthData, String(index), frame));
    }
    const { results } = await predict(teacher.model, mixedLengthData);
    for (const index of [1, 2, 5]) {
      const [singleResult] = (await predict(teacher.model, results[index].input)).results;
      expect(computeRelativeError(results[index].embedding.flat(), singleResult.embedding.flat())).toBeLessThan(1e-5);
      expect(computeRelativeError(results[0].embedding.flat(), singleResult.embedding.flat())).toBeGreaterThan(1e-3);
    }
  });

  test("writes embeddings that reproduce the model's metrics under score, which also scores energy images", async () => {
    const predictions = join(createTempDirectory(), "embeddings.json");
    const options = { data, partition: join(teacher.out, "partition.json") };
    writeFileSync(predictions, JSON.stringify(await predict(teacher.model, data, { device: "cpu" })));
    expect((await score("gait", { ...options, predictions })).metrics).toEqual(teacher.metrics);
    expect((await score("gait", { ...options, baseline: "energy-image" })).breakdown["same view"]).toBeGreaterThan(60);
  });
});

describe("enroll and identify", () => {
  const [first, second, impostor] = partition.TEST_SET;

  test("identify enrolled subjects, and reject impostors and removed subjects as unknown", async () => {
    const options = { gallery: join(createTempDirectory(), "people.gallery") };
    await enroll(teacher.model, join(data, first), { ...options, name: "First (é)" });
    const summary = await enroll(teacher.model, getSequencePath(second), { ...options, name: "second" });
    expect(summary.people).toEqual([
      { person: "First (é)", walks: 4 },
      { person: "second", walks: 1 },
    ]);

    const sequences = [getSequencePath(first), getSequencePath(second), getSequencePath(impostor)];
    const strictResult = await identify(teacher.model, sequences, { ...options, threshold: 1e-4 });
    expect(strictResult.results.map(({ person }) => person)).toEqual(["First (é)", "second", null]);
    expect(strictResult.results[1].candidates.map(({ person }) => person)).toEqual(["second", "First (é)"]);
    expect((await identify(teacher.model, sequences, options)).threshold).toBe(
      (await readModelCard(teacher.model)).threshold.distance,
    );

    await expect(enroll(teacher.model, sequences[1], { ...options, name: "third" })).rejects.toThrow(
      /enrolled as "second"/,
    );
    await gallery(options.gallery, { remove: "second" });
    expect((await identify(teacher.model, sequences[1], { ...options, threshold: 1e-4 })).results[0].person).toBeNull();
  });

  test("label a dataset by its directory names, and reject another model's gallery", async () => {
    const file = join(createTempDirectory(), "people.gallery");
    expect(runCliJson(["enroll", teacher.model, data, "--gallery", file])).toMatchObject({ walks: 40 });
    expect(runCli(["identify", teacher.model, getSequencePath(first), "--gallery", file]).stdout).toMatch(
      new RegExp(` ${first} +${first} [\\d.e-]+, `),
    );
    expect(runCli(["gallery", file, "--remove", first]).stdout).not.toContain(first);
    const otherRun = await train("gait", createTinyRecipe({ steps: 0 }));
    for (const command of [enroll, identify])
      await expect(command(otherRun.model, data, { gallery: file })).rejects.toThrow(/another model made/);
  });

  test("write no silhouettes to the cache", async () => {
    const sequencePath = createTempDirectory();
    const cacheDirectory = join(process.env.LISSOM_CACHE, "gait");
    cpSync(getSequencePath(impostor), sequencePath, { recursive: true });
    const initialEntries = readdirSync(cacheDirectory);
    const options = { gallery: join(createTempDirectory(), "people.gallery") };
    await enroll(teacher.model, sequencePath, { ...options, name: "someone" });
    await identify(teacher.model, sequencePath, options);
    expect(readdirSync(cacheDirectory)).toEqual(initialEntries);
  });
});

test("demo and bench run for gait", async () => {
  // Rendering and scoring the demo's default 5,760 frames would take longer than all other tests in this file.
  vi.spyOn(GAIT_DEMO, "writeDataset").mockImplementation((directory) =>
    writeSyntheticGaitDataset(directory, { subjectCount: 16, views: [30, 60], sequencesPerView: 2, frameCount: 3 }),
  );
  const out = createTempDirectory();
  const { models, metric } = await runDemoJob({ task: "gait", steps: 1, out, device: "auto" }, () => {});
  expect([models.length, metric, existsSync(join(out, "results.png"))]).toEqual([3, "rank1", true]);
  expect(runCliJson(["bench", teacher.model]).stepMs).toBeGreaterThan(0);
});

test.each([
  [["train", "gait", "--data", data, "--batch", 6], /--batch \(6\) must be a multiple of walksEach \(4\)/],
  [["train", "gait", "--data", data, "--batch", 64], /the training split has only 4/],
  [["train", "gait", "--data", data, "--size", 128], /--size is for pose/],
  [["train", "gait", "--data", data, "--recipe", "casia-b"], /casia-b protocol: its train set lists 001/],
  [["train", "gait", "--data", data, "--recipe", "sustech1k"], /--partition/],
  [["train", "gait", "--data", data, "--data", data], /both contain the subject "person-/],
  [["eval", teacher.model, "--data", data, "--no-flip"], /--flip does not apply/],
  [["enroll", teacher.model, getSequencePath(partition.TEST_SET[0]), "--gallery", "new.gallery"], /--name/],
  [["enroll", teacher.model, join(data, "person-01"), "--gallery", "new.gallery"], /one subject's sequences.*--name/],
  [["predict", teacher.model, join(await createSyntheticPoseDirectory(), "images/test")], /not silhouettes/],
  [["import", "gait", teacher.model, "--out", "again.safetensors"], /already a lissom model/],
  [["identify", teacher.model, data, "--gallery", "missing.gallery"], /missing.gallery: no such file/],
  [["score", "gait", "--data", data], /--predictions or --baseline/],
])("invalid command %# prints one error and exits with status 2", (args, message) => {
  const { status, stderr } = runCli(args, { cwd: createTempDirectory() });
  expect(stderr).toMatch(message);
  expect([status, stderr.match(/^error: /gm).length]).toEqual([2, 1]);
});
