import { readdirSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { enroll, identify, predict } from "../../dist/api/index.js";
import { evaluatePredictor } from "../../dist/jobs/inference.js";
import { openExportedModel } from "../../dist/runtime/node/session.js";
import { runCli, runCliJson } from "../support/cli.js";
import { getActionExport, getGaitExport, getPoseExport, matchApproximately } from "../support/exported-models.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

const pose = await getPoseExport();
const gait = await getGaitExport();
const action = await getActionExport();

/** Returns spawn options with an empty cache and PATH, so that libtorch can be neither found nor built. */
const createIsolatedSpawnOptions = () => ({
  env: { LISSOM_CACHE: createTempDirectory(), PATH: "", OMP_NUM_THREADS: "1" },
});

test.each([
  ["pose", pose],
  ["gait", gait],
  ["action", action],
])("eval of the %s export matches its source model's metrics, and installs nothing", (_, { onnx, data, metrics }) => {
  const spawnOptions = createIsolatedSpawnOptions();
  expect(runCliJson(["eval", onnx, "--data", data], spawnOptions).metrics).toEqual(matchApproximately(metrics));
  expect(readdirSync(spawnOptions.env.LISSOM_CACHE).filter((name) => name !== "frames")).toEqual([]);
});

test.each([
  ["pose", pose],
  ["gait", gait],
])("evaluatePredictor evaluates a %s export on the validation split", async (_, { onnx, data }) => {
  const calibrationSubset = { split: "validation", maxSampleCount: 100 };
  const context = { hardware: { device: "cpu" }, notify: () => {} };
  const scores = await evaluatePredictor(
    await openExportedModel(onnx),
    { data: [data], calibrationSubset: calibrationSubset },
    context,
  );
  expect(scores).toMatchObject({ split: "validation", samples: 6 });
});

test("predict with an export matches its source model's keypoints", async () => {
  const imagePath = join(pose.data, "images/test/1.jpg");
  const expected = await predict(pose.model, imagePath, { detector: "none" });
  expect(runCliJson(["predict", pose.onnx, imagePath, "--detector", "none"], createIsolatedSpawnOptions())).toEqual(
    matchApproximately(expected),
  );
});

test("a model and its export share a gallery", async () => {
  const gallery = join(createTempDirectory(), "people.gallery");
  const [ann, bob] = readdirSync(gait.data);
  await enroll(gait.model, gait.getSequencePath(ann), { gallery, name: "Ann" });
  expect(
    runCliJson(
      ["enroll", gait.onnx, gait.getSequencePath(bob), "--gallery", gallery, "--name", "Bob"],
      createIsolatedSpawnOptions(),
    ).walks,
  ).toBe(2);
  const expected = await identify(gait.model, gait.getSequencePath(bob), { gallery });
  expect(expected.results[0].person).toBe("Bob");
  expect(
    runCliJson(["identify", gait.onnx, gait.getSequencePath(bob), "--gallery", gallery], createIsolatedSpawnOptions()),
  ).toEqual(matchApproximately(expected));
});

test("bench times an export on the requested backend and thread count", () => {
  const result = runCliJson(["bench", pose.onnx, "--backend", "wasm", "--threads", 1], createIsolatedSpawnOptions());
  expect(result).toMatchObject({ backend: "wasm", threads: 1, samplesPerSecond: 1000 / result.stepMs });
  expect(Math.min(result.parameters, result.gmacs)).toBeGreaterThan(0);
});

test("eval rejects --device for an export", () => {
  const { status, stderr } = runCli(["eval", pose.onnx, "--data", pose.data, "--device", "cuda"]);
  expect([status, stderr]).toEqual([2, expect.stringContaining("Remove --device")]);
});

test("predict returns all results in order, when they span several batches and IPC chunks", async () => {
  const imagePath = join(pose.data, "images/test/1.jpg");
  const boxes = Array.from({ length: 150 }, (_, index) => ({ x: index % 3, y: 0, width: 40, height: 60 }));
  const [{ people }] = (await predict(pose.onnx, imagePath, { boxes, flip: false })).results;
  expect(JSON.stringify(people).length).toBeGreaterThan(2 ** 16);
  expect(people.map(({ box }) => box)).toEqual(boxes);
  expect(people.slice(-3)).toEqual(matchApproximately(people.slice(0, 3)));
});
