import { describe, expect, test } from "vitest";
import { Network } from "../../../src/backend/network.js";
import { range, sum } from "../../../src/core/math.js";
import { batchNorm, conv, input } from "../../../src/graph/layers.js";
import { initialWeights } from "../../../src/graph/weights.js";
import { findCluster } from "../../../src/launcher/distributed.js";
import { heatmapOutputs } from "../../../src/tasks/pose/models/head.js";
import { POSE_TASK } from "../../../src/tasks/pose/task.js";
import { gradients } from "../../../src/torch/autograd.js";
import { concat, full, tensor } from "../../../src/torch/functional.js";
import { SINGLE_PROCESS_GROUP } from "../../../src/torch/process-group.js";
import { free, liveTensorCount, scope } from "../../../src/torch/scope.js";
import { findMaxBatchSize, formatBatchSizeHint } from "../../../src/train/batch-size.js";
import { getRankSampleIndices, splitMicrobatches } from "../../../src/train/microbatch.js";
import { Trainer } from "../../../src/train/trainer.js";
import { devices } from "../../support/engine.js";
import { computeRelativeError } from "../../support/golden.js";

describe("findCluster", () => {
  const slurm = { SLURM_JOB_ID: "77", SLURM_STEP_ID: "1", SLURM_PROCID: "3", SLURM_STEP_NUM_TASKS: "4" };

  test("reads the rank of a Slurm step, and takes the first node of its list as the host", async () => {
    const cluster = await findCluster({ ...slurm, SLURM_STEP_NODELIST: "127.0.0.[2-4,9],127.0.1.1" });
    expect(cluster).toEqual({ rank: 3, size: 4, host: "127.0.0.2", address: "127.0.0.2", port: 20771 });
  });

  test("uses loopback for a Slurm step on one node", async () => {
    const cluster = await findCluster({ ...slurm, SLURM_STEP_NUM_NODES: "1", SLURM_STEP_NODELIST: "127.0.0.9" });
    expect(cluster).toMatchObject({ host: "127.0.0.1", address: "127.0.0.1" });
  });

  test("returns undefined outside a Slurm step, and for a world size of 1", async () => {
    expect(await findCluster({ SLURM_JOB_ID: "77", SLURM_NTASKS: "4", SLURM_PROCID: "0" })).toBeUndefined();
    expect(await findCluster({ RANK: "0", WORLD_SIZE: "1" })).toBeUndefined();
  });

  test("takes the shell of `srun --pty` for a single copy, but not the tasks that it starts", async () => {
    const env = { ...slurm, SLURM_PTY_PORT: "40000", SLURM_STEP_NODELIST: "127.0.0.1" };
    expect(await findCluster(env, true)).toBeUndefined();
    expect(await findCluster(env, false)).toBeDefined();
  });

  test("avoids the port of torchrun's agent", async () => {
    const env = { RANK: "1", WORLD_SIZE: "2", MASTER_ADDR: "127.0.0.1", TORCHELASTIC_USE_AGENT_STORE: "True" };
    expect(await findCluster(env)).toMatchObject({ port: 29501 });
  });

  test.each([
    [{ WORLD_SIZE: "2", RANK: "0" }, /MASTER_ADDR/],
    [{ WORLD_SIZE: "2", RANK: "2", MASTER_ADDR: "127.0.0.1" }, /RANK.*must be less/],
    [{ WORLD_SIZE: "two", RANK: "0", MASTER_ADDR: "127.0.0.1" }, /WORLD_SIZE.*whole number/],
    [{ ...slurm, SLURM_STEP_NUM_NODES: "2", MASTER_ADDR: "127.0.1.1" }, /no other machine can reach/],
  ])("rejects %j", (env, message) => expect(findCluster(env)).rejects.toThrow(message));
});

test("splitMicrobatches selects the same samples for any world size, with shares that sum to 1", () => {
  const recipe = { batch: 7, unlabelledBatch: 3, accumulate: 2 };
  for (const worldSize of [1, 2, 3]) {
    const ranks = range(worldSize).map((rank) => ({ ...SINGLE_PROCESS_GROUP, rank, worldSize }));
    const listSampleIndices = (microbatchIndex) =>
      ranks
        .flatMap((processGroup) =>
          splitMicrobatches(processGroup, recipe)[microbatchIndex].localSampleIndices.map(
            (rowIndex) => getRankSampleIndices(processGroup, 10)[rowIndex],
          ),
        )
        .sort();
    expect([0, 1].map(listSampleIndices)).toEqual([
      [0, 1, 2, 3, 7, 8],
      [4, 5, 6, 9],
    ]);
    expect(
      sum(ranks.flatMap((processGroup) => splitMicrobatches(processGroup, recipe).map(({ shard }) => shard.share))),
    ).toBeCloseTo(1, 12);
  }
  expect(() => splitMicrobatches({ ...SINGLE_PROCESS_GROUP, worldSize: 4 }, recipe)).toThrow(
    "--batch (7) must be at least the process count (4) × --accumulate (2) = 8.",
  );
});

test("without batch norm, uneven micro-batches give the weights of the whole batch, and leak no tensor", async () => {
  const { recipe, student } = POSE_TASK.getBenchmarkConfig("cpu");
  const card = { ...student, input: { ...student.input, width: 64, height: 64 } };
  const heatmaps = conv(input(3, 64, 64), "conv", 16, { stride: 4 });
  const graph = heatmapOutputs([{ heatmaps: heatmaps, features: heatmaps }]);
  const initialModel = { card, graph, weights: initialWeights(graph, 0) };
  const initialTensorCount = liveTensorCount();
  const weights = [];
  for (const accumulate of [1, 3]) {
    const accumulatingRecipe = {
      ...recipe,
      batch: 5,
      accumulate,
      optimizer: { ...recipe.optimizer, name: "sgd", lr: 1 },
    };
    const hardware = { device: "cpu", precision: "float64" };
    using trainer = await Trainer.create(
      POSE_TASK,
      [{ initialModel, recipe: accumulatingRecipe, trainingSampleCount: 5 }],
      [],
      hardware,
    );
    for (const _ of range(3)) free(await trainer.trainStep(POSE_TASK.createRandomBatch(card, 5)));
    expect(trainer.students[0].step).toBe(3);
    weights.push([...trainer.students[0].toModel().weights["conv.weight"].data]);
  }
  expect(computeRelativeError(weights[0], [...initialModel.weights["conv.weight"].data])).toBeGreaterThan(1e-2);
  expect(computeRelativeError(weights[1], weights[0])).toBeLessThan(1e-12);
  expect(liveTensorCount()).toBe(initialTensorCount);
});

describe.each(devices)("on %s", (device) => {
  test.each([
    ["float32", 1e-5],
    ["bfloat16", 2e-2],
  ])("SyncBatchNorm over two identical ranks equals batch norm on the doubled batch, in %s", (precision, tolerance) => {
    const graph = { y: batchNorm(input(3, 2, 4), "bn") };
    const twoIdenticalRanks = {
      ...SINGLE_PROCESS_GROUP,
      worldSize: 2,
      allReduce: (tensors) => tensors.map((values) => values.copy_(values.mul(2))),
    };
    const createSineInput = (frequency) =>
      tensor(
        range(48).map((i) => 3 + Math.sin(i * frequency)),
        [2, 3, 2, 4],
        { device },
      );
    const results = [twoIdenticalRanks, SINGLE_PROCESS_GROUP].map((processGroup) =>
      scope(() => {
        using network = Network.load(graph, initialWeights(graph, 0), { device, precision });
        const x = createSineInput(1).requireGradient_();
        const repeatForRanks = (values) => concat(Array(2 / processGroup.worldSize).fill(values));
        const { y } = network.forward(repeatForRanks(x), { training: true, processGroup });
        const loss = y.mul(repeatForRanks(createSineInput(7))).mean();
        const values = [y.slice(0, 0, 2), ...gradients(loss, [x, ...Object.values(network.parameters)])];
        const numbers = [...values, network.weights["bn.running_mean"], network.weights["bn.running_var"]].map(
          (result) => result.numbers(),
        );
        return numbers;
      }),
    );
    for (const [index, synchronized] of results[0].entries()) {
      expect(computeRelativeError(synchronized, results[1][index])).toBeLessThan(tolerance);
    }
  });

  test("findMaxBatchSize halves the batch until the allocation succeeds", async () => {
    const createDryRunStep = (maxBatchSize) => async (batchSize) =>
      free(full([batchSize > maxBatchSize ? 2 ** 50 : 1], 0, { device }));
    expect(
      await Promise.all([64, 20, 3, 2].map((maxBatchSize) => findMaxBatchSize(64, createDryRunStep(maxBatchSize)))),
    ).toEqual([64, 16, 3, 0]);
    await expect(findMaxBatchSize(64, () => Promise.reject(new Error("Another error.")))).rejects.toThrow("Another");
  });
});

test("formatBatchSizeHint suggests sizes that keep the groups of a gait batch whole", () => {
  expect(formatBatchSizeHint({ batch: 100 }, 30, 1)).toBe(
    "Pass --batch 30, or keep the batch size with --accumulate 4",
  );
  expect(formatBatchSizeHint({ batch: 128 }, 50, 4)).toMatch(/--batch 48, .* --accumulate 4$/);
  expect(formatBatchSizeHint({ batch: 28, unlabelledBatch: 14 }, 9, 4)).toMatch(/--batch 8 --set unlabelledBatch=4$/);
  expect(formatBatchSizeHint({ batch: 128 }, 7, 4)).toMatch(/^Use a smaller model/);
});
