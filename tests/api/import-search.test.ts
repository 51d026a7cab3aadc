import { existsSync } from "node:fs";
import { join } from "node:path";
import { beforeEach, expect, test, vi } from "vitest";
import { importModel } from "../../src/api/import.js";
import { writeSafetensors } from "../../src/formats/safetensors.js";
import { launchInferenceJob } from "../../src/launcher/launch.js";
import { openModel } from "../../src/tasks/model-loading.js";
import { buildPoseModel } from "../../src/tasks/pose/models/registry.js";
import { createDeterministicWeights } from "../support/golden.js";
import { createTempDirectory } from "../support/temp-directory.js";

vi.mock("../../src/launcher/launch.js");
beforeEach(() => void launchInferenceJob.mockReset());

/** Imports a small hourglass, whose evaluation returns `computeScore` of its input. */
async function importHourglass(computeScore, options = {}) {
  const directory = createTempDirectory();
  const file = join(directory, "weights.safetensors");
  const tensors = createDeterministicWeights(buildPoseModel("hourglass-1x16", 14, { width: 64, height: 64 }));
  await writeSafetensors(file, { tensors, metadata: {} });
  launchInferenceJob.mockImplementation(async (_, { model }) => ({
    metrics: { ap: computeScore((await openModel(model)).card.input) },
    samples: 1,
  }));
  const { model } = await importModel("pose", file, {
    out: join(directory, "out.safetensors"),
    data: directory,
    skeleton: "lsp",
    ...options,
  });
  return (await openModel(model)).card.input;
}

const scoreInput = ({ width, channels }) => (width === 128 ? 80 : 30) + (channels === "bgr" ? 2 : 0);

test("importModel chooses the size and the channel order by their score on non-test data", async () => {
  expect(await importHourglass(scoreInput)).toMatchObject({ width: 128, height: 128, channels: "bgr" });
  const [, { model, calibrationSubset }] = launchInferenceJob.mock.lastCall;
  expect([calibrationSubset.split, existsSync(model)]).toEqual(["validation", false]);
  // 256, 128, 256x192, 192 and 64 in RGB, and 128 in BGR. An hourglass rejects 128x96, and the rest are beyond a low score.
  expect(launchInferenceJob).toHaveBeenCalledTimes(6);
});

test.each([
  [{ size: 64 }, { width: 64, channels: "bgr" }],
  [{ channels: "rgb" }, { width: 128, channels: "rgb" }],
])("importModel keeps the option %j", async (options, expected) => {
  expect(await importHourglass(scoreInput, options)).toMatchObject(expected);
});

test.each([
  [{}, /scores 0 on --data/],
  [{ data: undefined }, /does not record its input size.*--size.*--data/],
  [{ model: "hourglass-1x32" }, /weights do not fit/],
])("importModel throws if it cannot choose an input format (%#)", async (options, message) => {
  await expect(importHourglass(() => 0, options)).rejects.toThrow(message);
});
