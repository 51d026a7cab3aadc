import { existsSync, readFileSync, rmSync, statSync } from "node:fs";
import { dirname, join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { compare, distill, evaluate, exportModel, importModel, resume, train } from "../../dist/api/index.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { createTempOnnxPath, writeConstantOnnx } from "../onnx/third-party-models.js";
import { runCli } from "../support/cli.js";
import { computeWeightDigest, createSyntheticPoseDirectory, getExamplePath } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const listModelPaths = ({ out, controls, students }, seed = 0) =>
  [...controls, ...students].map(({ runs }) => join(out, runs[seed].folder, "model.safetensors"));
const computeDigests = (models) => Promise.all(models.map(computeWeightDigest));
const listNames = (rows) => rows.map(({ name }) => name);

describe("pose", () => {
  const out = createTempDirectory();
  const method = ["fpd", getExamplePath("feature-loss.ts")];
  let recipe;
  let teacher;
  let comparison;

  beforeAll(async () => {
    const data = await createSyntheticPoseDirectory();
    recipe = { data, model: "hourglass-1x16", size: 64, batch: 4, steps: 4, validateEvery: 2, device: "cpu" };
    teacher = await train("pose", { ...recipe, model: "hourglass-1x32", steps: 0, out: createTempDirectory() });
    comparison = await compare("pose", { ...recipe, teacher: teacher.model, method, seeds: 1, out });
  });

  test("compare gives each arm the weights and metrics of a separate run", async () => {
    const separateRuns = [await train("pose", { ...recipe, out: createTempDirectory() })];
    for (const methodName of method) {
      separateRuns.push(
        await distill("pose", { ...recipe, teacher: teacher.model, method: methodName, out: createTempDirectory() }),
      );
    }
    const armDigests = await computeDigests(listModelPaths(comparison));
    expect(armDigests).toEqual(await computeDigests(separateRuns.map(({ model }) => model)));
    expect(new Set(armDigests).size).toBe(3);
    const { teachers, controls, students } = comparison;
    const listMetrics = (rows) => rows.map(({ metrics }) => metrics);
    expect(listMetrics([...teachers, ...controls, ...students])).toEqual(listMetrics([teacher, ...separateRuns]));
    expect(JSON.parse(readFileSync(join(out, "comparison.json"), "utf8"))).toEqual(comparison);
    expect(separateRuns[0]).not.toHaveProperty("getSampleScores");
  });

  test("compare scores every row on the joints of a teacher that lacks some", async () => {
    const joints = ["left_knee", "right_knee"];
    const { model } = await importModel(
      "pose",
      writeConstantOnnx([1, 3, 64, 64], {
        points: [
          [2, 2],
          [0.4, 0.7, 0.6, 0.7],
        ],
      }),
      {
        ...{ skeleton: joints, channels: "rgb", keypointValues: ["x", "y"], keypointUnits: "normalized" },
        out: createTempOnnxPath(),
      },
    );
    const result = await compare("pose", { ...recipe, steps: 1, teacher: model, seeds: 1, out: createTempDirectory() });
    expect(result.joints.toSorted()).toEqual(joints);
    expect(result.teachers[0].metrics).toHaveProperty("ap");
    const { metrics } = await evaluate(listModelPaths(result)[0], { data: recipe.data, joints: model, device: "cpu" });
    expect(result.controls[0].metrics).toEqual(metrics);
    expect(readFileSync(join(result.out, "report.html"), "utf8")).toMatch(/Scored joints: \w+_knee, \w+_knee\./);
  });

  test("compare warns about an untrained teacher", () => {
    expect(comparison.cautions[0]).toMatch(/^teacher was never trained/);
  });

  test("resume completes an interrupted seed with the weights of a separate run, and skips finished seeds", async () => {
    const getCheckpointTimeMs = () => statSync(join(out, "seed-0/fpd/checkpoint.safetensors")).mtimeMs;
    const initialCheckpointTimeMs = getCheckpointTimeMs();
    const onEvent = ({ type, student, step }) => {
      if (type === "validation" && student === "feature-loss" && step === 4) throw new Error("stop");
    };
    await expect(resume(out, { seeds: 2, onEvent })).rejects.toThrow("stop");
    rmSync(join(out, "seed-1/control"), { recursive: true });
    const { status, stdout } = runCli(["resume", out]);
    expect(status).toBe(0);
    expect(stdout).toMatch(/the mean of 2 seeds.*\nteacher .*\ncontrol .*\nfpd .*\nfeature-loss /s);
    expect(getCheckpointTimeMs()).toBe(initialCheckpointTimeMs);
    const separateRun = await distill("pose", {
      ...recipe,
      teacher: teacher.model,
      method: method[1],
      seed: 1,
      out: createTempDirectory(),
    });
    expect(await computeWeightDigest(join(out, "seed-1/feature-loss/model.safetensors"))).toBe(
      await computeWeightDigest(separateRun.model),
    );
  });

  test("compare --recipe <table> --overwrite estimates its duration, replaces the old runs and prints the published scores", () => {
    const flags = Object.entries({
      ...recipe,
      validateEvery: undefined,
      steps: 1,
      teacher: teacher.model,
      seeds: 1,
      out,
    }).flatMap(([flag, value]) => (value ? [`--${flag}`, value] : []));
    const { stdout, stderr } = runCli(["compare", "pose", "--recipe", "table-loss", "--overwrite", ...flags]);
    expect(stderr).toMatch(/3 models with one seed: .* of training.*Writing to/s);
    expect(stdout).toMatch(/the paper's pckh.*\nfpd form=crossEntropy +90.7 .*scores are on MPII/s);
    expect(existsSync(join(out, "seed-1/fpd/model.safetensors"))).toBe(false);
  });

  test("the control is unaffected by an ONNX teacher and unlabelled images", async () => {
    const onnx = join(createTempDirectory(), "teacher.onnx");
    await exportModel(teacher.model, { out: onnx });
    const unlabelled = join(
      await createSyntheticPoseDirectory({ train: 4, validation: 0, test: 0 }, 1),
      "images/train",
    );
    const onnxComparison = await compare("pose", {
      ...recipe,
      teacher: onnx,
      unlabelled,
      detector: "none",
      seeds: 1,
      out: createTempDirectory(),
    });
    expect(onnxComparison.teachers[0]).toMatchObject({ metrics: { ap: expect.any(Number) } });
    expect(onnxComparison.teachers[0].gmacs).toBe(comparison.teachers[0].gmacs);
    const separateRun = await train("pose", { ...recipe, out: createTempDirectory() });
    const runFromSavedRecipe = await train("pose", {
      recipe: join(dirname(listModelPaths(onnxComparison)[0]), "recipe.yaml"),
      out: createTempDirectory(),
    });
    const digests = await Promise.all(
      [listModelPaths(onnxComparison)[0], runFromSavedRecipe.model].map(computeWeightDigest),
    );
    expect(digests).toEqual(Array(2).fill(await computeWeightDigest(separateRun.model)));
  });

  test.each([
    [{ out }, /belongs to an existing comparison/],
    [{ teacher: undefined }, /requires a teacher model/],
    [{ sweep: { holdOut: [0, 0.2] } }, /"holdOut" cannot be swept/],
    [{ sweep: { "loss.alfa": [0] } }, /Did you mean "alpha"/],
    [{ recipe: "table-alpha", method: "kd" }, /is a table with fixed rows/],
    [{ recipe: "table-alfa" }, /Did you mean "table-alpha"/],
    [{ equalCompute: true }, /--equal-compute requires --unlabelled/],
    [{ seeds: 0 }, /"seeds"/],
  ])("compare rejects %j", async (options, message) => {
    await expect(compare("pose", { ...recipe, teacher: teacher.model, ...options })).rejects.toThrow(message);
  });
});

test("gait: students of different teachers share a control, and each swept batch size has its own", async () => {
  const data = createTempDirectory();
  await writeSyntheticGaitDataset(data, { subjectCount: 10, views: [60, 90], sequencesPerView: 2, frameCount: 4 });
  const recipe = { data, model: "gaitbase-w2", walksEach: 2, frames: 2, steps: 2, holdOut: 0, device: "cpu" };
  const teacher = [];
  for (const seed of [1, 2])
    teacher.push((await train("gait", { ...recipe, batch: 4, seed, out: createTempDirectory() })).model);
  const comparison = await compare("gait", {
    ...recipe,
    sweep: { batch: [4, 6], teacher },
    seeds: 1,
    out: createTempDirectory(),
  });
  const controls = ["control batch=4", "control batch=6"];
  expect(listNames(comparison.controls)).toEqual(controls);
  expect(comparison.students.map(({ control }) => control)).toEqual([0, 0, 1, 1].map((index) => controls[index]));
  expect(comparison).toMatchObject({ metric: "rank1", groups: 3, teachers: teacher.map((model) => ({ model })) });
  const separateRun = await distill("gait", { ...recipe, batch: 6, teacher: teacher[1], out: createTempDirectory() });
  expect(await computeWeightDigest(listModelPaths(comparison)[5])).toBe(await computeWeightDigest(separateRun.model));
});

test("action: SimKD's larger student trains with the other arms, for a duration in epochs", async () => {
  const data = createTempDirectory();
  await writeSyntheticActionDataset(data, { train: 6, validation: 0, test: 6 }, { size: 40, frames: 8 });
  const recipe = {
    data,
    model: "top-i3d-w4",
    size: 32,
    frames: 8,
    stride: 1,
    batch: 3,
    epochs: 1,
    holdOut: 0,
    device: "cpu",
  };
  const separateRun = await train("action", { ...recipe, out: createTempDirectory() });
  const distillRecipe = { ...recipe, teacher: separateRun.model };
  const comparison = await compare("action", {
    ...distillRecipe,
    method: ["simkd", "lgkd"],
    seeds: 1,
    out: createTempDirectory(),
  });
  const simkdRun = await distill("action", { ...distillRecipe, method: "simkd", out: createTempDirectory() });
  expect((await computeDigests(listModelPaths(comparison))).slice(0, 2)).toEqual(
    await computeDigests([separateRun.model, simkdRun.model]),
  );
  const [simkd, lgkd] = comparison.students;
  expect(simkd.parameters).toBeGreaterThan(lgkd.parameters);
  expect(lgkd).toMatchObject({ steps: 2, parameters: comparison.controls[0].parameters, gapRecovered: null });
});
