import { describe, expect, test, vi } from "vitest";
import { mapValues } from "../../src/core/collections.js";
import { range } from "../../src/core/math.js";
import { prefetch } from "../../src/data/prefetch.js";
import { createShuffledSampler } from "../../src/data/sampling.js";
import { makeSkeleton } from "../../src/runtime/pose/skeleton.js";
import { buildGraph } from "../../src/tasks/model-loading.js";
import { POSE_TASK } from "../../src/tasks/pose/task.js";
import { free, liveTensorCount } from "../../src/torch/scope.js";
import { getRankSampleIndices } from "../../src/train/microbatch.js";
import { Trainer } from "../../src/train/trainer.js";
import { devices } from "../support/engine.js";
import { computeRelativeError, createDeterministicWeights } from "../support/golden.js";

const { recipe, student } = POSE_TASK.getBenchmarkConfig("cpu");

function createModel(architecture, skeleton = student.skeleton) {
  const card = { ...student, architecture, skeleton, input: { ...student.input, width: 64, height: 64 } };
  return { card, graph: buildGraph(card), weights: createDeterministicWeights(buildGraph(card)) };
}

const initialModel = createModel("hourglass-1x32");
const teacher = createModel("hourglass-2x32");
const batch = POSE_TASK.createRandomBatch(initialModel.card, 4);

function createTrainer(hardware, overrides = {}, task = POSE_TASK) {
  return Trainer.create(
    task,
    [{ initialModel, recipe: { ...recipe, teacher: ["teacher"], ...overrides }, trainingSampleCount: 16 }],
    [teacher],
    hardware,
  );
}

test("Trainer.create leaks no tensor if a later student cannot be constructed", async () => {
  const initialTensorCount = liveTensorCount();
  const configs = [initialModel, { ...initialModel, weights: {} }].map((model) => ({
    initialModel: model,
    recipe: { ...recipe, teacher: ["teacher"] },
    trainingSampleCount: 16,
  }));
  await expect(
    Trainer.create(POSE_TASK, configs, [teacher], { device: "cpu", precision: "float32" }),
  ).rejects.toThrow();
  expect(liveTensorCount()).toBe(initialTensorCount);
});

describe.each(devices)("on %s", (device) => {
  test("trainStep leaks no tensor, and a disposed Trainer holds none", async () => {
    const initialTensorCount = liveTensorCount();
    const trainer = await createTrainer({ device, precision: "bfloat16" });
    const counts = [];
    for (const _ of range(8)) {
      free(await trainer.trainStep(batch));
      counts.push(liveTensorCount());
    }
    expect(new Set(counts.slice(3)).size).toBe(1);
    trainer[Symbol.dispose]();
    expect(liveTensorCount()).toBe(initialTensorCount);
  });

  test.each(["adam", "sgd", "rmsprop"])(
    "steps with %s give the same losses as CUDA graph replays and eagerly",
    async (name) => {
      const eagerTask = {
        ...POSE_TASK,
        methods: { fpd: (context) => ({ ...POSE_TASK.methods.fpd(context), repeatable: false }) },
      };
      const overrides = {
        optimizer: { ...recipe.optimizer, name, lr: 1e-5 },
        schedule: { ...recipe.schedule, warmupSteps: 6 },
      };
      const histories = [];
      const warnings = vi.spyOn(process, "emitWarning");
      for (const task of [POSE_TASK, eagerTask]) {
        using trainer = await createTrainer({ device, precision: "float32" }, overrides, task);
        const losses = [];
        for (const step of range(7)) {
          const [stepLosses] = await trainer.trainStep({
            ...batch,
            joints: { ...batch.joints, data: batch.joints.data.map((x) => x + step) },
          });
          losses.push(...Object.values(stepLosses).map((loss) => loss.item()));
          free(stepLosses);
        }
        histories.push(losses);
      }
      expect(warnings).not.toHaveBeenCalled();
      expect(new Set(histories[0]).size).toBe(14);
      expect(computeRelativeError(histories[0], histories[1])).toBeLessThan(1e-3);
    },
  );
});

test("trainStep does not modify the teacher", async () => {
  const trainer = await createTrainer({ device: "cpu", precision: "float32" });
  const recordedOutputs = [];
  const [onlineTeacher] = trainer.teachers;
  const forward = onlineTeacher.forward.bind(onlineTeacher);
  onlineTeacher.forward = async (deviceBatch) => {
    const outputs = await forward(deviceBatch);
    recordedOutputs.push(mapValues(outputs, (output) => output.read()));
    return outputs;
  };
  for (const _ of range(3)) free(await trainer.trainStep(batch));
  trainer[Symbol.dispose]();
  expect(recordedOutputs[2]).toEqual(recordedOutputs[0]);
  expect(teacher.weights).toEqual(createDeterministicWeights(teacher.graph));
});

test("warmStart copies head weights by joint name, and leaves new joints initialized randomly", () => {
  const init = createModel("hourglass-2x16", makeSkeleton({ joints: ["nose", "tail", "paw"] }, "test"));
  const untrainedModel = createModel("hourglass-2x16", makeSkeleton({ joints: ["Paw", "ear"] }, "test"));
  const weights = POSE_TASK.warmStart(untrainedModel, init);
  const sliceWeight = (source, key, first, count) => [...source[key].data.slice(first, first + count)];
  expect(sliceWeight(weights, "score.1.weight", 0, 16)).toEqual(sliceWeight(init.weights, "score.1.weight", 32, 16));
  expect(sliceWeight(weights, "score.1.weight", 16, 16)).toEqual(
    sliceWeight(untrainedModel.weights, "score.1.weight", 16, 16),
  );
  expect(sliceWeight(weights, "score_.0.weight", 2, 1)).toEqual(sliceWeight(init.weights, "score_.0.weight", 5, 1));
});

test("createShuffledSampler visits each sample once per epoch, in a new order, independently of access order", () => {
  const items = range(10);
  const stream = range(30).map(createShuffledSampler(items, 7));
  const epochs = [0, 10, 20].map((first) => stream.slice(first, first + 10));
  for (const epoch of epochs) expect(epoch.toSorted()).toEqual(items);
  expect(epochs[1]).not.toEqual(epochs[0]);
  expect(range(30).reverse().map(createShuffledSampler(items, 7)).reverse()).toEqual(stream);
});

test("getRankSampleIndices assigns each sample of the global batch to one rank", () => {
  const indicesByRank = range(3).map((rank) => getRankSampleIndices({ rank, worldSize: 3 }, 7));
  expect(indicesByRank.flat().sort()).toEqual(range(7));
});

test("prefetch loads a bounded number of batches ahead, and throws errors in order", async () => {
  const started = [];
  const consumed = [];
  const load = async (index) => {
    started.push(index);
    if (index === 3) throw new Error("third");
  };
  const consumeBatches = async () => {
    for await (const [index] of prefetch(1, 100, load, 2)) consumed.push([index, started.at(-1)]);
  };
  await expect(consumeBatches()).rejects.toThrow("third");
  expect(consumed).toEqual([
    [1, 3],
    [2, 4],
  ]);
});
