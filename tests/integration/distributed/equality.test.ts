import { readdirSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { compare, distill, evaluate, train } from "../../../dist/api/index.js";
import { writeSyntheticActionDataset } from "../../../src/tasks/action/demo/synthetic.js";
import { writeSyntheticGaitDataset } from "../../../src/tasks/gait/demo/synthetic.js";
import { readLog } from "../../support/cli.js";
import { createSyntheticPoseDirectory } from "../../support/runs.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import {
  computeCheckpointDistance,
  createNetworkNamespaces,
  FLOAT64_RECIPE,
  hasNamespaces,
  startCli,
  writeRecipeFile,
} from "./support.js";

/** Each batch size is odd, and so is the size of each test split: 5 images, 9 sequences and 7 clips. */
const TASK_OPTIONS = {
  async pose() {
    const data = await createSyntheticPoseDirectory({ train: 8, validation: 3, test: 5 });
    return { data, model: "hourglass-1x16", size: 64, batch: 3 };
  },
  async gait() {
    const [data, unlabelled] = [createTempDirectory(), createTempDirectory()];
    await writeSyntheticGaitDataset(data, { subjectCount: 6, views: [90], sequencesPerView: 3, frameCount: 4 });
    await writeSyntheticGaitDataset(unlabelled, { subjectCount: 2, views: [60], sequencesPerView: 1, frameCount: 4 });
    // Rank 0 has 5 of the 9 labelled sequences, and not the unlabelled one.
    return {
      data,
      model: "gaitbase-w1",
      batch: 9,
      walksEach: 3,
      frames: 1,
      holdOut: 0,
      testShare: 0.5,
      unlabelled,
      unlabelledBatch: 1,
    };
  },
  async action() {
    const data = createTempDirectory();
    await writeSyntheticActionDataset(data, { train: 12, validation: 0, test: 7 }, { size: 32, frames: 2 });
    return { data, model: "edgenet-w4", size: 24, frames: 2, stride: 1, batch: 7, holdOut: 0 };
  },
};
const LOSSES = { action: { warmupEpochs: 1, reduction: "sum", alpha: 0.01, beta: 0.001 } };

const readLosses = (run) => readLog(run).flatMap(({ terms }) => (terms ? Object.values(terms) : []));

describe.each(Object.keys(TASK_OPTIONS))("%s", async (task) => {
  const { unlabelled, unlabelledBatch, ...taskOptions } = await TASK_OPTIONS[task]();
  const teacher = (await train(task, { ...taskOptions, device: "cpu", steps: 0, seed: 1, out: createTempDirectory() }))
    .model;
  const loss = LOSSES[task];
  const options = {
    ...taskOptions,
    ...FLOAT64_RECIPE,
    unlabelled,
    unlabelledBatch,
    loss,
    teacher,
    steps: 4,
    validateEvery: 4,
  };
  const singleProcessRun = await distill(task, { ...options, out: createTempDirectory() });

  async function distillOnOneMachine() {
    return distill(task, { ...options, processes: 2, out: createTempDirectory() });
  }

  async function distillInTwoNamespaces() {
    const { getRankOptions, close } = await createNetworkNamespaces();
    const command = ["distill", task, "--recipe", writeRecipeFile(options), "--json"];
    const ranks = [0, 1].map((rank) => startCli(command, getRankOptions(rank)));
    const exits = await Promise.all(ranks.map(({ ended }) => ended)).finally(close);
    expect(exits).toMatchObject([{ status: 0 }, { status: 0 }]);
    const [first, second] = exits.map(({ stdout }) => JSON.parse(stdout));
    expect(second).toEqual(first);
    // Only rank 0 writes files.
    expect(readdirSync(ranks[1].cwd)).toEqual([]);
    return { ...first, out: join(ranks[0].cwd, first.out) };
  }

  const topology = hasNamespaces ? "in two network namespaces" : "on one machine, because namespaces are unavailable,";
  test(`two processes ${topology} give the same weights and metrics as one`, async () => {
    const { out, metrics, samples } = await (hasNamespaces ? distillInTwoNamespaces : distillOnOneMachine)();
    expect({ metrics, samples }).toEqual({ metrics: singleProcessRun.metrics, samples: singleProcessRun.samples });
    expect(await computeCheckpointDistance(out, singleProcessRun.out)).toBeLessThan(1e-6);
    expect(readLosses(out)).not.toContain(0);
    expect(readLosses(out)).toEqual(readLosses(singleProcessRun.out).map((value) => expect.closeTo(value, 6)));
  });

  describe.runIf(task === "action")("on one machine", () => {
    test("eval counts each sample once", async () => {
      const scores = await evaluate(singleProcessRun.model, { data: taskOptions.data, device: "cpu", processes: 2 });
      expect(singleProcessRun).toMatchObject({ ...scores, samples: 7 });
    });

    test("compare gives the same weights with two processes, with micro-batches and unlabelled samples", async () => {
      const unlabelledDirectory = createTempDirectory();
      await writeSyntheticActionDataset(
        unlabelledDirectory,
        { train: 2, validation: 0, test: 0 },
        { size: 32, frames: 2, seed: 1 },
      );
      const method = ["rkd", "fitnets", join(import.meta.dirname, "whole-batch.mjs")];
      const compareOptions = {
        ...options,
        method,
        seeds: 1,
        steps: 2,
        accumulate: 2,
        unlabelled: unlabelledDirectory,
        unlabelledBatch: 3,
      };
      const one = await compare(task, { ...compareOptions, out: createTempDirectory() });
      const two = await compare(task, { ...compareOptions, out: createTempDirectory(), processes: 2 });
      const directories = [...one.controls, ...one.students].map(({ runs }) => runs[0].folder);
      expect(directories).toHaveLength(4);
      for (const directory of directories) {
        expect(await computeCheckpointDistance(join(one.out, directory), join(two.out, directory))).toBeLessThan(1e-6);
      }
    });
  });
});
