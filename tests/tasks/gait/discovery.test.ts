import { expect, test } from "vitest";
import { openGaitDataset } from "../../../src/tasks/gait/datasets/open.js";
import { writeTempFiles } from "../../support/pose-data.js";

test("openGaitDataset reports the files that belong to no sequence", async () => {
  const usedNames = ["ann/a/1.png", "ann/a/keypoints.json", "bo/a/1.png", "README.md"];
  const skippedNames = ["ann/a/2.ppm", "bo/stray.png", "cy/a/frames.npy"];
  const root = writeTempFiles(Object.fromEntries([...usedNames, ...skippedNames].map((name) => [name, ""])));
  const notes = [];
  await openGaitDataset(root, ({ text }) => notes.push(text));
  expect(notes).toEqual([expect.stringMatching(/skipped 3 files .*2\.ppm.*stray\.png.*frames\.npy/)]);
});
