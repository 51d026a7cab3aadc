import { cpSync, existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { evaluate, exportModel, train } from "../../dist/api/index.js";
import { createEnginePredictor } from "../../dist/backend/predictor.js";
import { UserError } from "../../dist/core/errors.js";
import { runExportJob } from "../../dist/jobs/export.js";
import { splitInHalves } from "../../dist/jobs/export-data.js";
import { evaluatePredictor } from "../../dist/jobs/inference.js";
import { EXPORT_TOLERANCES } from "../../dist/onnx/export/verification.js";
import { unstackArray } from "../../src/core/ndarray.js";
import { listFiles } from "../../src/formats/directories.js";
import { writeImage } from "../../src/media/images.js";
import { writeModel } from "../../src/models/model-file.js";
import { openExportedModel } from "../../src/runtime/node/session.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { openModel } from "../../src/tasks/model-loading.js";
import { createTempOnnxPath } from "../onnx/third-party-models.js";
import { writeTrainableArmModel } from "../support/arm-model.js";
import { runCli, runCliJson } from "../support/cli.js";
import { TINY_POSE_RECIPE } from "../support/runs.js";
import { createArmScene } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { getTrainedRun } from "../support/trained-run.js";
import "../support/warm-engine.js";

const pose = await getTrainedRun("pose");
const gait = await getTrainedRun("gait");
const data = { pose: pose.data, gait: gait.data, action: createTempDirectory() };
await writeSyntheticActionDataset(data.action, { train: 12, validation: 6, test: 6 }, { size: 32, frames: 6 });

const ACTION_RECIPE = { model: "top-i3d-w4", size: 24, frames: 4, stride: 1, batch: 4, steps: 4, device: "cpu" };
const action = await train("action", { ...ACTION_RECIPE, data: data.action, out: createTempDirectory() });
const runs = { pose, gait, action };
const { model } = pose;

/** Writes a copy of the pose model whose weights `editWeights` has modified, and returns its path. */
async function writeEditedModel(editWeights) {
  const copy = await openModel(model);
  const path = join(createTempDirectory(), "model.safetensors");
  editWeights(copy.weights);
  await writeModel(path, copy);
  return path;
}

describe.each(Object.keys(runs))("%s", (task) => {
  test("exportModel evaluates both models as `eval` does, and stores the metrics in the card", async () => {
    const out = createTempOnnxPath();
    const { relativeError, original, exported } = await exportModel(runs[task].model, { out, data: data[task] });
    expect(relativeError).toBeLessThan(1e-4);
    expect(original.evaluation).toMatchObject({ split: "test", metrics: runs[task].metrics });
    expect(exported).toMatchObject({
      bytes: statSync(out).size,
      evaluation: await evaluate(out, { data: data[task] }),
    });
    expect((await openExportedModel(out)).card.metrics).toEqual(exported.evaluation.metrics);
  });

  test("int8 calibration, int8 validation and the reported evaluation use disjoint samples", async () => {
    const { exported } = await exportModel(runs[task].model, { out: createTempOnnxPath() });
    const predictor = await openExportedModel(exported.path);
    async function recordEvaluatedSamples(subset) {
      const samples = new Set();
      const run = (pixels) => {
        for (const sample of unstackArray(pixels)) samples.add(sample.data.join());
        return predictor.run(pixels);
      };
      const request = { data: [data[task]], calibrationSubset: subset };
      const context = { hardware: { device: "cpu" }, notify: () => {} };
      const { split } = await evaluatePredictor({ ...predictor, run }, request, context);
      return { split, samples: [...samples] };
    }
    const evaluations = [];
    for (const split of ["training", "validation", undefined]) {
      evaluations.push(await recordEvaluatedSamples(split && { split, maxSampleCount: 100 }));
    }
    expect(evaluations.map(({ split }) => split)).toEqual(["training", "validation", "test"]);
    const allSamples = evaluations.flatMap(({ samples }) => samples);
    expect(new Set(allSamples).size).toBe(allSamples.length);
  });

  test("int8 calibration skips an unreadable training file", async () => {
    const taskModel = await openModel(runs[task].model);
    const corruptData = createTempDirectory();
    cpSync(data[task], corruptData, { recursive: true });
    const trainDirectory = { pose: "images/train", gait: taskModel.card.people?.train[0], action: "train" }[task];
    writeFileSync((await listFiles(join(corruptData, trainDirectory), () => true))[0], "not an image");
    const context = { hardware: { device: "cpu", precision: "float32" }, notify: () => {} };
    const subset = { split: "training", maxSampleCount: 100 };
    using predictor = createEnginePredictor(taskModel, context.hardware);
    async function countCalibrationSamples(dataPath) {
      let sampleCount = 0;
      const run = (pixels) => {
        sampleCount += pixels.shape[0];
        return predictor.run(pixels);
      };
      await evaluatePredictor(
        { ...predictor, run },
        { data: [dataPath], calibrationSubset: subset, flip: false },
        context,
      );
      return sampleCount;
    }
    expect(await countCalibrationSamples(corruptData)).toBe((await countCalibrationSamples(data[task])) - 1);
  });
});

test("an export with a non-default normalization is evaluated with that normalization", async () => {
  const copy = await openModel(model);
  const path = join(createTempDirectory(), "model.safetensors");
  const input = { ...copy.card.input, channels: "bgr", mean: [0.9, 0.1, 0.3], std: [0.02, 1, 0.1] };
  await writeModel(path, { ...copy, card: { ...copy.card, input } });
  const { original, exported } = await exportModel(path, { out: createTempOnnxPath(), data: data.pose });
  expect(exported.evaluation).toEqual(original.evaluation);
  expect(exported.evaluation.metrics).not.toEqual(runs.pose.metrics);
});

test("exportModel accepts float16 as fp16", async () => {
  const { precision } = await exportModel(model, { out: createTempOnnxPath(), precision: "float16" });
  expect(precision).toBe("fp16");
});

test("a gait export contains no subject names", async () => {
  const { card } = await openModel(runs.gait.model);
  const { exported } = await exportModel(runs.gait.model, { out: createTempOnnxPath() });
  const contents = readFileSync(exported.path, "latin1");
  expect(card.people.train.length).toBeGreaterThan(0);
  expect([...card.people.train, ...card.people.validation].filter((name) => contents.includes(name))).toEqual([]);
});

test("`lissom export --precision int8` prints the size, latency and metrics of both files", () => {
  const out = createTempOnnxPath();
  const { status, stdout, stderr } = runCli([
    "export",
    runs.action.model,
    "--out",
    out,
    "--precision",
    "int8",
    "--data",
    data.action,
  ]);
  expect([status, stderr]).toEqual([0, expect.stringContaining("Calibrating on 12 training samples.")]);
  expect(stdout).toMatch(/in int8, with \d+ of \d+ layers kept in float/);
  expect(stdout).toMatch(/MB +runs on +ms +top1 +top5\n.*safetensors .* engine .*\n.*model\.onnx .* native /);
  const { top1, top5 } = runCliJson(["eval", out, "--data", data.action]).metrics;
  expect(/model\.onnx .* native .*/.exec(stdout)[0].split(/ +/).slice(-2).map(Number)).toEqual(
    [top1, top5].map((score) => expect.closeTo(score, 1)),
  );
  expect(runCliJson(["bench", out]).bytes).toBe(statSync(out).size);
});

test("an int8 export requires training data, and never calibrates on the test split", async () => {
  await expect(exportModel(model, { out: createTempOnnxPath(), precision: "int8" })).rejects.toThrow(
    "Pass it with --data",
  );
  const testOnly = createTempDirectory();
  cpSync(data.action, testOnly, { recursive: true });
  rmSync(join(testOnly, "train"), { recursive: true });
  const exporting = exportModel(runs.action.model, { out: createTempOnnxPath(), precision: "int8", data: testOnly });
  await expect(exporting).rejects.toThrow("there are no training clips");
});

test("an existing file is replaced only with --overwrite, and only by a verified export", async () => {
  const out = createTempOnnxPath();
  writeFileSync(out, "existing");
  const { status, stderr } = runCli(["export", model, "--out", out]);
  expect([status, stderr]).toEqual([2, expect.stringContaining("pass --overwrite")]);

  const nanModel = await writeEditedModel((weights) => weights["score.0.bias"].data.fill(Number.NaN));
  await expect(exportModel(nanModel, { out, overwrite: true })).rejects.toThrow(`${out} was not written`);
  expect([readdirSync(join(out, "..")), readFileSync(out, "utf8")]).toEqual([["model.onnx"], "existing"]);

  await exportModel(model, { out, overwrite: true, precision: "fp16" });
  expect((await openExportedModel(out)).card.architecture).toBe(TINY_POSE_RECIPE.model);
});

test("a file that is created during the export is not overwritten", async () => {
  const out = createTempOnnxPath();
  const onEvent = () => existsSync(out) || writeFileSync(out, "concurrent");
  await expect(exportModel(model, { out, data: data.pose, onEvent })).rejects.toThrow("already exists");
  expect(readFileSync(out, "utf8")).toBe("concurrent");
});

test("an fp16 export fails verification if the weights underflow", async () => {
  // float16 rounds these weights to zero.
  const underflowingModel = await writeEditedModel((weights) => {
    weights["score.0.bias"].data.fill(0);
    weights["score.0.weight"].data.fill(1e-9);
  });
  const out = createTempOnnxPath();
  await expect(exportModel(underflowingModel, { out, precision: "fp16" })).rejects.toThrow(
    /relative output error of 1\.0.*Try --precision fp32/,
  );
  expect(existsSync(out)).toBe(false);
});

test.each([
  [[model, "--out", "model.bin"], "ends in .onnx"],
  [[model, "--out", createTempOnnxPath(), "--precision", "int4"], "int8"],
  [[model, "--out", createTempOnnxPath(), "--protocol", "default"], "--protocol does not apply"],
  [["model.onnx", "--out", createTempOnnxPath()], "already an ONNX file"],
  [["absent.safetensors", "--out", createTempOnnxPath()], "absent.safetensors: no such file"],
])("`lissom export` reports an invalid argument (%#)", (args, message) => {
  expect(runCli(["export", ...args])).toMatchObject({ status: 2, stderr: expect.stringContaining(message) });
});

test("an int8 export that fails verification on the test split tries no other candidate", async () => {
  const { points } = EXPORT_TOLERANCES.int8;
  onTestFinished(() => Object.assign(EXPORT_TOLERANCES.int8, { points }));
  EXPORT_TOLERANCES.int8.points = Number.NEGATIVE_INFINITY;
  const out = createTempOnnxPath();
  const notes = [];
  const request = { model: runs.action.model, out, precision: "int8", data: [data.action] };
  const error = await runExportJob(request, ({ text }) => text && notes.push(text)).catch((reason) => reason);
  expect(error).toBeInstanceOf(UserError);
  expect(error.message).toMatch(/was not written: .* on 6 test samples/);
  expect(notes.filter((text) => text.includes("6 clips to score"))).toHaveLength(1);
  expect(existsSync(out)).toBe(false);
});

describe("export with unlabelled data", () => {
  async function writeArmImages() {
    const directory = createTempDirectory();
    for (const x of [60, 100, 140, 180, 220, 260]) await writeImage(join(directory, `${x}.png`), createArmScene([x]));
    return directory;
  }

  test("int8 is calibrated on one half of the samples, and verified by agreement on the other", async () => {
    const notes = [];
    const options = { precision: "int8", unlabelled: await writeArmImages(), detector: "none" };
    const onEvent = ({ text }) => notes.push(text);
    const armModel = await writeTrainableArmModel();
    const out = createTempOnnxPath();
    const { exported } = await exportModel(armModel, { ...options, out, onEvent });
    expect(notes).toContain("Calibrating on 3 unlabelled samples.");
    expect(exported.evaluation).toMatchObject({
      metrics: { agreement: 100 },
      split: "held-out unlabelled",
      samples: 3,
    });
    await using file = await openExportedModel(out);
    expect(file.card.metrics).toBeUndefined();

    const unconfidentModel = await writeEditedModel((weights) => weights["score.0.bias"].data.fill(-9));
    await expect(exportModel(unconfidentModel, { ...options, out: createTempOnnxPath() })).rejects.toThrow(
      /no confident prediction/,
    );
  });

  test.each(["gait", "action"])("a %s model is verified by agreement", async (task) => {
    const unlabelled = task === "gait" ? data.gait : join(data.action, "test");
    const { exported } = await exportModel(runs[task].model, { unlabelled, out: createTempOnnxPath() });
    expect(exported.evaluation.metrics).toEqual({ agreement: 100 });
  });

  test("the halves keep groups together, unless there is only one", () => {
    const splitGroups = (groups) =>
      splitInHalves(
        [...groups].map((group) => ({ group })),
        1,
      ).map((half) => half.map(({ group }) => group).join(""));
    expect(splitGroups("abab").sort()).toEqual(["aa", "bb"]);
    expect(splitGroups("aaaaa")).toEqual(["aa", "aaa"]);
  });
});
