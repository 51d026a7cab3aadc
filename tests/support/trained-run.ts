import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import lockfile from "proper-lockfile";
import { inject } from "vitest";
import { train } from "../../dist/api/index.js";
import { writeSyntheticActionDataset } from "../../src/tasks/action/demo/synthetic.js";
import { writeSyntheticGaitDataset } from "../../src/tasks/gait/demo/synthetic.js";
import { writeSyntheticPoseDataset } from "../../src/tasks/pose/demo/synthetic.js";
import { TINY_POSE_RECIPE } from "./runs.js";

const DATASET_WRITERS = {
  pose: (data) => writeSyntheticPoseDataset(data, { train: 24, validation: 6, test: 7 }),
  gait: (data) =>
    writeSyntheticGaitDataset(data, { subjectCount: 10, views: [60, 90], sequencesPerView: 2, frameCount: 6 }),
  action: (data) => writeSyntheticActionDataset(data, { train: 6, validation: 0, test: 6 }, { size: 32, frames: 10 }),
};

const RECIPES = {
  pose: TINY_POSE_RECIPE,
  gait: { model: "gaitbase-w4", batch: 4, walksEach: 2, frames: 3, steps: 4 },
  action: { model: "top-i3d-w4", size: 32, shortSide: 32, frames: 4, stride: 1, batch: 4, steps: 30, holdOut: 0 },
};

/** Returns the result of a short run and its `data`. It is trained once for all test files, so none may modify it. */
export async function getTrainedRun(task) {
  const taskDirectory = join(inject("suiteDirectory"), task);
  const data = join(taskDirectory, "data");
  const out = join(taskDirectory, "run");
  const resultPath = join(taskDirectory, "result.json");
  mkdirSync(taskDirectory, { recursive: true });
  const unlock = await lockfile.lock(taskDirectory, {
    stale: 600_000,
    retries: { retries: 6000, factor: 1, minTimeout: 100 },
  });
  try {
    if (!existsSync(resultPath)) {
      await DATASET_WRITERS[task](data);
      writeFileSync(resultPath, JSON.stringify(await train(task, { ...RECIPES[task], device: "cpu", data, out })));
    }
  } finally {
    await unlock();
  }
  return { ...JSON.parse(readFileSync(resultPath, "utf8")), data };
}
