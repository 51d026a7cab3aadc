import { readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect } from "vitest";
import { compareNatural } from "../../src/core/collections.js";
import { toOnnx } from "../../src/onnx/export/writer.js";
import { openModel } from "../../src/tasks/model-loading.js";
import { createTempDirectory } from "./temp-directory.js";
import { getTrainedRun } from "./trained-run.js";

/** Exports a briefly trained model. Returns its metrics and the paths of its data, weights and ONNX file. */
async function exportTrainedModel(task) {
  const { data, model, metrics } = await getTrainedRun(task);
  const onnx = join(createTempDirectory(), `${task}.onnx`);
  writeFileSync(onnx, toOnnx(await openModel(model)));
  return { data, model, onnx, metrics };
}

/** Matches `value`, comparing its numbers to `digits` decimal digits. */
export const matchApproximately = (value, digits = 3) =>
  JSON.parse(JSON.stringify(value), (_, x) => (typeof x === "number" ? expect.closeTo(x, digits) : x));

export const listSortedPaths = (directory) =>
  readdirSync(directory)
    .sort(compareNatural)
    .map((name) => join(directory, name));

export const getPoseExport = () => exportTrainedModel("pose");
export const getActionExport = () => exportTrainedModel("action");

export async function getGaitExport() {
  const gait = await exportTrainedModel("gait");
  return {
    ...gait,
    getSequencePath: (subject, sequenceNumber = 1) => join(gait.data, subject, `walk-${sequenceNumber}`, "090"),
  };
}
