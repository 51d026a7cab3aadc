import { rmSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { evaluate, train } from "../../../../dist/api/index.js";
import { range } from "../../../../src/core/math.js";
import { makeSkeleton, SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { openPoseDataset } from "../../../../src/tasks/pose/datasets/open.js";
import { createHoldoutPredicate } from "../../../../src/tasks/pose/holdout.js";
import { remapJoints } from "../../../../src/tasks/pose/splits.js";
import { readLog } from "../../../support/cli.js";
import { writeMat } from "../../../support/mat.js";
import {
  createBlankJpeg,
  createCocoAnnotation,
  createCocoFile,
  createMpiiEntry,
  createMpiiGroundTruth,
  writeTempFiles,
} from "../../../support/pose-data.js";
import { readModelCard, TINY_POSE_RECIPE } from "../../../support/runs.js";
import { createTempDirectory } from "../../../support/temp-directory.js";
import "../../../support/warm-engine.js";

const jpegs = await Promise.all(range(5).map((index) => createBlankJpeg(200 + index, 100)));
const createTrainOptions = (data, overrides) => ({
  ...TINY_POSE_RECIPE,
  data,
  out: createTempDirectory(),
  steps: 2,
  ...overrides,
});

test("train lists all invalid YOLO label files, and skips them with skipUnreadable", async () => {
  const row = "0 0.5 0.5 0.5 0.5 0.5 0.3 2 0.4 0.4 2 0.6 0.4 2 0.4 0.7 1 0 0 0";
  const labels = { "train/a": row, "train/b": row, "train/short": "0 0.5", "train/binary": "\0", "valid/c": row };
  const data = writeTempFiles({
    "data.yaml": "train: ../train/images\nval: ../valid/images\nkpt_shape: [5, 3]\nflip_idx: [0, 2, 1, 4, 3]",
    ...Object.fromEntries(
      Object.entries(labels).flatMap(([name, text], index) => [
        [`${name.replace("/", "/labels/")}.txt`, text],
        [`${name.replace("/", "/images/")}.jpg`, jpegs[index]],
      ]),
    ),
  });
  await expect(train("pose", createTrainOptions(data))).rejects.toThrow(
    /2 of 5 .*--skip-unreadable.*binary\.txt.*short\.txt, line 1/s,
  );
  const { model, metrics, out } = await train("pose", createTrainOptions(data, { skipUnreadable: true }));
  expect(readLog(out)[1].text).toBe("YOLO-pose data with 5 joints: 2 people to train on, 1 to validate on.");
  expect((await readModelCard(model)).skeleton.mirror).toEqual([0, 2, 1, 4, 3]);
  expect(await evaluate(model, { data, device: "cpu" })).toMatchObject({ metrics, samples: 1 });
});

test("evaluate on the holdout split ignores the invalid files that training skipped", async () => {
  const row = "0 0.5 0.5 0.5 0.5 0.5 0.3 2 0.4 0.4 2 0.6 0.4 2";
  const files = range(5).flatMap((index) => [
    [`labels/${index}.txt`, index < 4 ? row : "0 0.5"],
    [`images/${index}.jpg`, jpegs[index]],
  ]);
  const data = writeTempFiles(Object.fromEntries(files));
  const messages = [];
  const { model, metrics } = await train(
    "pose",
    createTrainOptions(data, { skipUnreadable: true, holdOut: 0.25, steps: 0 }),
  );
  const { heldOut } = await readModelCard(model);
  const images = range(4).map((index) => join(data, `images/${index}.jpg`));
  rmSync(images.find((image) => !createHoldoutPredicate(heldOut)(image)));
  const evaluation = await evaluate(model, { data, device: "cpu", onEvent: ({ text }) => messages.push(text) });
  expect(evaluation).toMatchObject({ metrics, split: "validation", samples: 1 });
  expect(messages).toContainEqual(expect.stringMatching(/skipped.*4\.txt/));
});

test("train logs that flip is disabled for a skeleton with no left/right pairs", async () => {
  const data = writeTempFiles({ "a.jpg": jpegs[0], "labels.json": createCocoFile() });
  const { out } = await train("pose", createTrainOptions(data, { holdOut: 0, steps: 0 }));
  expect(readLog(out).map(({ text }) => text)).toContainEqual(expect.stringMatching(/^Horizontal flip is disabled/));
});

test("train and evaluate score MPII by PCKh", async () => {
  const data = writeTempFiles({
    ...Object.fromEntries(range(4).map((index) => [`images/${index}.jpg`, jpegs[index]])),
    "annot/train.json": [0, 1].map((index) => createMpiiEntry({ image: `${index}.jpg` })),
    "annot/valid.json": [2, 3].map((index) => createMpiiEntry({ image: `${index}.jpg` })),
  });
  writeMat(join(data, "annot/gt_valid.mat"), createMpiiGroundTruth(2));
  const { model, metrics, samples } = await train("pose", createTrainOptions(data));
  expect([Object.keys(metrics)[0], samples, (await readModelCard(model)).skeleton.joints.length]).toEqual([
    "pckh",
    2,
    16,
  ]);
  expect((await evaluate(model, { data: join(data, "annot/valid.json"), device: "cpu" })).metrics).toEqual(metrics);
});

test.each([
  ["21 joints of a hand", range(21).map((joint) => `knuckle_${joint}`)],
  ["COCO's 17 in another order", SKELETONS.coco.joints.toSorted()],
])("flip pairs and joint matching depend only on names: %s", async (_, keypoints) => {
  const annotations = [createCocoAnnotation({ keypoints: keypoints.flatMap((_, joint) => [10 + joint, 20, 2]) })];
  const file = createCocoFile({ annotations, categories: [{ id: 1, keypoints }] });
  const { skeleton, splits } = await openPoseDataset(writeTempFiles({ "a.jpg": jpegs[0], "labels.json": file }));
  const [person] = (await splits.train()).people;
  const swapSide = (name) => name.replace(/left|right/, (side) => (side === "left" ? "right" : "left"));
  const hasFlipPairs = keypoints.length === 17;
  expect(skeleton.mirror).toEqual(hasFlipPairs ? keypoints.map((name) => keypoints.indexOf(swapSide(name))) : null);
  const reversed = makeSkeleton({ joints: keypoints.toReversed() }, "test");
  expect(remapJoints(reversed, [person], skeleton)[0].joints).toEqual(person.joints.toReversed());
});
