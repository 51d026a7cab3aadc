import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gunzipSync } from "node:zlib";
import { describe, expect, test } from "vitest";
import { gallery, identify, resume } from "../../dist/api/index.js";
import { createEnginePredictor } from "../../src/backend/predictor.js";
import { FORMAT_VERSION } from "../../src/core/file-metadata.js";
import { readSafetensors, writeSafetensors } from "../../src/formats/safetensors.js";
import { createNoiseInput } from "../../src/models/model-size.js";
import { readGallery } from "../../src/tasks/gait/predict/gallery.js";
import { openModel } from "../../src/tasks/model-loading.js";
import { readCheckpoint } from "../../src/train/checkpoint.js";
import { getRunFiles } from "../../src/train/run-directory.js";
import { computeRelativeError } from "../support/golden.js";
import { copyReleasedFixtures, getFixturePath, TASKS } from "../support/released-fixtures.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const readTensors = async (path) => (await readSafetensors(path)).tensors;

describe.each(TASKS)("released files of %s", (task) => {
  test("openModel loads models that give their recorded outputs", async () => {
    const builtInPath = join(createTempDirectory(), "model.safetensors");
    writeFileSync(builtInPath, gunzipSync(readFileSync(getFixturePath(task, "built-in.safetensors.gz"))));
    const expected = await readTensors(getFixturePath(task, "outputs.safetensors"));
    for (const [name, path] of Object.entries({
      "built-in": builtInPath,
      custom: getFixturePath(task, "custom.safetensors"),
    })) {
      const model = await openModel(path);
      const hardware = { device: "cpu", precision: "float32" };
      using predictor = createEnginePredictor(model, hardware);
      const { data } = await predictor.run(createNoiseInput(model.card, 1));
      expect(computeRelativeError([...data.slice(0, 512)], expected[name]), name).toBeLessThan(1e-5);
    }
  });

  test("resume continues the run with the recorded weight updates", async () => {
    const getPath = await copyReleasedFixtures(task);
    const messages = [];
    const { model } = await resume(getPath("run"), { onEvent: ({ text }) => messages.push(text) });
    expect(messages).toContainEqual(expect.stringContaining("from step 3"));
    const files = [getFixturePath(task, "run/checkpoint.safetensors"), model, getPath("custom.safetensors")];
    const [checkpoint, ...finalWeights] = await Promise.all(files.map(readTensors));
    const [actualUpdate, expectedUpdate] = finalWeights.map((weights) =>
      [...weights["conv.weight"].data].map((value, index) => value - checkpoint["state/model/conv.weight"].data[index]),
    );
    expect(computeRelativeError(actualUpdate, expectedUpdate)).toBeLessThan(1e-3);
  });
});

test("resume continues a released control whose recipe names its students' unlabelled data", async () => {
  const getPath = await copyReleasedFixtures("pose");
  const messages = [];
  const { model } = await resume(getPath("control"), { onEvent: ({ text }) => messages.push(text) });
  expect(messages).toContainEqual(expect.stringContaining("from step 3"));
  // The control is the same run as that of custom.safetensors, since it ignores the unlabelled data.
  const [actual, expected] = await Promise.all([model, getPath("custom.safetensors")].map(readTensors));
  expect(computeRelativeError([...actual["conv.weight"].data], expected["conv.weight"])).toBeLessThan(1e-5);
});

test("gallery lists the subjects of a released gallery, and identify recognizes their sequences", async () => {
  const getPath = await copyReleasedFixtures("gait");
  expect(await gallery(getPath("people.gallery"))).toMatchObject({ walks: 16, people: { length: 8 } });
  const options = { gallery: getPath("people.gallery"), device: "cpu" };
  const { results } = await identify(getPath("custom.safetensors"), getPath("data/person-05/walk-2/090"), options);
  expect(results[0].candidates[0].person).toBe("person-05");
});

test.each([
  ["model", "custom.safetensors", (files) => openModel(files.checkpoint)],
  ["gallery", "people.gallery", (files) => readGallery(files.checkpoint)],
  ["checkpoint", "run/checkpoint.safetensors", (files) => readCheckpoint(files, () => {})],
])("opening a %s of a newer format throws, without falling back to an older file", async (_, name, openFile) => {
  const files = getRunFiles(createTempDirectory());
  const { tensors, metadata } = await readSafetensors(getFixturePath("gait", name));
  await writeSafetensors(files.previousCheckpoint, { tensors, metadata });
  await writeSafetensors(files.checkpoint, { tensors, metadata: { ...metadata, version: `${FORMAT_VERSION + 1}` } });
  await expect(openFile(files)).rejects.toThrow(
    /a newer lissom wrote this file in format \d+, .* Upgrade lissom to open it\.$/,
  );
});
