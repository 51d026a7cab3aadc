import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { distill, resume, train } from "../../dist/api/index.js";
import { mapValues } from "../../src/core/collections.js";
import { Int8Teacher, isLongEnoughForInt8, supportsInt8 } from "../../src/distill/int8-teacher.js";
import { createOnlineTeacher } from "../../src/distill/teacher.js";
import { relu } from "../../src/graph/layers.js";
import { createActionInt8Checks } from "../../src/tasks/action/teacher.js";
import { createGaitInt8Checks } from "../../src/tasks/gait/teacher.js";
import { buildPoseModel } from "../../src/tasks/pose/models/registry.js";
import { POSE_TASK } from "../../src/tasks/pose/task.js";
import { createPoseInt8Checks } from "../../src/tasks/pose/teacher.js";
import { capabilities } from "../../src/torch/device.js";
import { copyToDevice, full, tensor } from "../../src/torch/functional.js";
import { SINGLE_PROCESS_GROUP, withProcessGroup } from "../../src/torch/process-group.js";
import { free, liveTensorCount } from "../../src/torch/scope.js";
import { readCheckpoint } from "../../src/train/checkpoint.js";
import { getRunFiles } from "../../src/train/run-directory.js";
import { Trainer } from "../../src/train/trainer.js";
import { readLog } from "../support/cli.js";
import { withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";
import { createSyntheticPoseDirectory, TINY_POSE_RECIPE } from "../support/runs.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const createLabels = (...values) => tensor(values, undefined, { dtype: "int64" });

/** Returns the summed degradation and the item count of one check. */
function sumCheck({ measure }, ...inputs) {
  const { degradation, mask } = measure(...inputs);
  return [degradation.mul(mask), mask].map((values) => values.to("float32").sum().item());
}

test(
  "the pose check counts labelled or confident joints, and measures those that move",
  withTensorScope(() => {
    // Five heatmaps of 1×20 pixels. The teacher does not have the last joint.
    const createHeatmaps = (...peaks) =>
      tensor(
        peaks.flatMap(([index, value]) => Array(20).fill(0).with(index, value)),
        [1, 5, 1, 20],
      );
    const referenceOutputs = {
      heatmaps: createHeatmaps([3, 1], [3, 1], [3, 1], [3, 0.01], [3, 1]),
      known: tensor([1, 1, 1, 1, 0], [1, 5]),
    };
    const quantizedOutputs = { heatmaps: createHeatmaps([4, 1], [9, 1], [9, 1], [9, 1], [9, 1]) };
    const batch = {
      joints: tensor([12, 0, 12, 0, 0, 0, 0, 0, 12, 0], [1, 5, 2]),
      labelled: tensor([1, 1, 0, 0, 1], [1, 5]),
    };
    expect(sumCheck(createPoseInt8Checks()[0], referenceOutputs, quantizedOutputs, batch, 1)).toEqual([2, 3]);
  }),
);

test(
  "the gait checks count changed nearest subjects of labelled sequences, and changed signs",
  withTensorScope(() => {
    const createOutputs = (...values) => ({ embeddings: tensor(values, [5, 1, 1]) });
    const inputs = [
      createOutputs(1, 2, 10, 11, 1.1),
      createOutputs(1, 2, 4, 11, -1),
      { labels: createLabels(0, 0, 1, 1, 0) },
    ];
    expect(createGaitInt8Checks().map((check) => sumCheck(check, ...inputs, 4))).toEqual([
      [1, 4],
      [1, 5],
    ]);
  }),
);

test(
  "the action check compares labelled clips with their labels, and others with the float32 prediction",
  withTensorScope(() => {
    const [referenceOutputs, quantizedOutputs] = [
      [1, 0, 1, 0, 0, 1],
      [0, 1, 0, 1, 1, 0],
    ].map((scores) => ({ logits: tensor(scores, [3, 2]) }));
    expect(
      sumCheck(createActionInt8Checks()[0], referenceOutputs, quantizedOutputs, { labels: createLabels(0, 1, 0) }, 2),
    ).toEqual([1, 3]);
    expect(
      sumCheck(createActionInt8Checks()[0], referenceOutputs, quantizedOutputs, { labels: createLabels(0, 0, 0) }, 2),
    ).toEqual([3, 3]);
  }),
);

test("isLongEnoughForInt8 is false for a short run", () => {
  expect([isLongEnoughForInt8(100, 16), isLongEnoughForInt8(2000, 16)]).toEqual([false, true]);
});

describe.skipIf(!capabilities.cpuInt8)("Int8Teacher", () => {
  const hardware = { device: "cpu", precision: "float32" };
  const graph = buildPoseModel("hourglass-1x16", 3, { width: 64, height: 64 });
  const model = { card: { architecture: "hourglass-1x16" }, graph, weights: createDeterministicWeights(graph) };
  const adapter = { getInput: ({ x }) => x, alignOutputs: (outputs) => outputs };

  test.each([
    [0.4, 100, "int8", /in int8 from step 3.* score 0\.40 \(limit 0\.5\)/],
    [0.6, 100, "float32", /in float32 from step 3.* score 0\.60/],
    [0, 0, "float32", /score could not be measured/],
  ])("with a degradation of %f on %i items continues in %s", async (degradation, count, precision, expectedNote) => {
    const initialTensorCount = liveTensorCount();
    const measure = () => ({ degradation: full([count], degradation / 100), mask: full([count], 1) });
    const schedule = { calibrationEndStep: 1, validationEndStep: 3, checks: [{ name: "score", limit: 0.5, measure }] };
    const notes = [];
    const int8Teacher = new Int8Teacher(model, ["heatmaps"], hardware, adapter, schedule, ({ text }) =>
      notes.push(text),
    );
    const floatTeacher = createOnlineTeacher(model, ["heatmaps"], hardware, adapter);
    const batch = { x: copyToDevice(createDeterministicArray("x", [2, 3, 64, 64])) };
    const errors = [];
    for (const step of [0, 1, 2, 3, 4]) {
      const outputs = [await int8Teacher.forward(batch, { step, labelledRows: 2 }), await floatTeacher.forward(batch)];
      errors.push(computeRelativeError(outputs[0].heatmaps, outputs[1].heatmaps));
      free(outputs);
    }
    expect(errors.map((error) => error > 0)).toEqual([false, false, false, ...Array(2).fill(precision === "int8")]);
    expect(Math.max(...errors)).toBeLessThan(0.03);
    expect(notes).toEqual([expect.stringMatching(expectedNote)]);
    for (const teacher of [int8Teacher, floatTeacher]) teacher[Symbol.dispose]();
    free(batch);
    expect(liveTensorCount()).toBe(initialTensorCount);
  });

  test("supportsInt8 is false if another rank has no fast int8", async () => {
    const checkWithOtherRank = (otherRankHasInt8) =>
      withProcessGroup(
        { ...SINGLE_PROCESS_GROUP, allGatherObject: (localValue) => [localValue, otherRankHasInt8] },
        async () => supportsInt8(model.graph, hardware),
      );
    expect([await checkWithOtherRank(true), await checkWithOtherRank(false)]).toEqual([true, false]);
  });

  test.each([
    ["on a processor without fast int8", 1, { cpuInt8: false }],
    ["with another student that reads more outputs", 9, { methods: ["fpd", "fitnets"] }],
  ])("continues in float32 from a checkpoint saved %s", async (_, step, { cpuInt8 = true, methods = ["fpd"] }) => {
    const { recipe: benchmarkRecipe, student } = POSE_TASK.getBenchmarkConfig("cpu");
    const card = { ...student, input: { ...student.input, width: 64, height: 64 } };
    const graph = buildPoseModel("hourglass-1x16", 16, card.input);
    const initialModel = { card, graph, weights: createDeterministicWeights(graph) };
    // Only a method that reads the features needs their layer.
    const teacher = { ...initialModel, graph: { ...graph, features: relu(graph.heatmaps) } };
    const recipe = { ...benchmarkRecipe, teacher: ["teacher"], teacherPrecision: "int8", batch: 64 };
    const notes = [];
    function createTrainer(methodNames) {
      const studentConfigs = methodNames.map((method) => ({
        initialModel,
        recipe: { ...recipe, method },
        trainingSampleCount: 64,
      }));
      return Trainer.create(POSE_TASK, studentConfigs, [teacher], hardware, { notify: ({ text }) => notes.push(text) });
    }
    onTestFinished(() => Object.assign(capabilities, { cpuInt8: true }));
    Object.assign(capabilities, { cpuInt8 });
    using firstTrainer = await createTrainer(methods);
    free(await firstTrainer.trainStep(POSE_TASK.createRandomBatch(card, 2)));
    const savedState = mapValues(firstTrainer.students[0].stateDict(), (tensor) => tensor.read());
    expect(notes.splice(0)).toEqual(cpuInt8 ? [] : [expect.stringContaining("is not quantized to int8")]);

    Object.assign(capabilities, { cpuInt8: true });
    using resumedTrainer = await createTrainer(["fpd"]);
    resumedTrainer.students[0].loadStateDict(savedState);
    resumedTrainer.students[0].step = step;
    free(await resumedTrainer.trainStep(POSE_TASK.createRandomBatch(card, 2)));
    expect(notes).toEqual([
      expect.stringContaining(`in float32 from step ${step}, because the checkpoint has no int8 calibration`),
    ]);
  });

  test("logs its precision, calibrates equally across ranks and micro-batches, and resumes exactly", async () => {
    const options = {
      ...TINY_POSE_RECIPE,
      data: await createSyntheticPoseDirectory({ train: 8, validation: 2, test: 2 }),
      validateEvery: 100,
    };
    const { model: teacher } = await train("pose", { ...options, steps: 2, out: createTempDirectory() });
    const distillOptions = { ...options, teacher, teacherPrecision: "int8", batch: 64, steps: 14 };
    const uninterrupted = await distill("pose", { ...distillOptions, out: createTempDirectory() });
    const readPrecisionNotes = (out) => readLog(out).flatMap(({ text }) => (/runs in/.test(text) ? text : []));
    expect(readPrecisionNotes(uninterrupted.out)).toEqual([expect.stringMatching(/runs in int8 from step 8/)]);

    const distributed = await distill("pose", {
      ...distillOptions,
      steps: 9,
      processes: 2,
      accumulate: 3,
      out: createTempDirectory(),
    });
    const [singleRankState, twoRankState] = await Promise.all(
      [uninterrupted, distributed].map(async ({ out }) => (await readCheckpoint(getRunFiles(out), () => {})).state),
    );
    expect(readPrecisionNotes(distributed.out)).toEqual([expect.stringMatching(/runs in int8 from step 8/)]);
    expect(
      computeRelativeError([...twoRankState["teacher0.reaches"].data], [...singleRankState["teacher0.reaches"].data]),
    ).toBeLessThan(1e-5);
    const getItemCount = (state) => state["teacher0.tallies"].data[1];
    expect(getItemCount(twoRankState)).toBe(getItemCount(singleRankState));

    const out = createTempDirectory();
    function abortAtStep(step) {
      const controller = new AbortController();
      return {
        signal: controller.signal,
        onEvent: ({ label, done }) => label === "Training" && done >= step && controller.abort(),
      };
    }
    await expect(distill("pose", { ...distillOptions, out, ...abortAtStep(2) })).rejects.toThrow(/abort/);
    await expect(resume(out, abortAtStep(9))).rejects.toThrow(/abort/);
    await resume(out);
    expect(readFileSync(join(out, "model.safetensors"))).toEqual(readFileSync(uninterrupted.model));
    expect(readPrecisionNotes(out)).toEqual(readPrecisionNotes(uninterrupted.out));
  });
});
