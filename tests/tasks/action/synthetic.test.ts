import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { readImage } from "../../../src/media/images.js";
import { listFrameFiles } from "../../../src/tasks/action/datasets/files.js";
import { openActionDataset } from "../../../src/tasks/action/datasets/open.js";
import { EXERCISES, writeSyntheticActionDataset } from "../../../src/tasks/action/demo/synthetic.js";
import { createTempDirectory } from "../../support/temp-directory.js";

async function createDataset(counts, options) {
  const directory = createTempDirectory();
  await writeSyntheticActionDataset(directory, { train: 0, validation: 0, test: 0, ...counts }, options);
  return directory;
}

const readFrameFiles = (directory) =>
  readdirSync(directory, { recursive: true })
    .filter((name) => name.endsWith(".jpg"))
    .sort()
    .map((name) => readFileSync(join(directory, name), "base64"));

test("writeSyntheticActionDataset writes class directories, with one group per clip", async () => {
  const directory = await createDataset({ train: 12, test: 6 }, { size: 32, frames: 3 });
  const dataset = await openActionDataset(directory, { notify: expect.unreachable });
  expect(dataset.classes).toEqual(Object.keys(EXERCISES));
  expect(dataset.test.map(({ label }) => label)).toEqual(dataset.classes);
  expect(dataset.validation).toBeUndefined();
  expect(new Set([...dataset.train, ...dataset.test].map(({ group }) => group)).size).toBe(18);
  const { rgb } = await listFrameFiles(dataset.train[0].path);
  expect(rgb).toHaveLength(3);
  expect(await readImage(rgb[2])).toMatchObject({ width: 32, height: 32 });
});

test("writeSyntheticActionDataset is deterministic for a seed, and only the freeze class repeats a frame", async () => {
  const generateFrames = async (seed) =>
    readFrameFiles(await createDataset({ train: 6, validation: 6 }, { seed, frames: 2 }));
  const first = await generateFrames(1);
  expect(await generateFrames(1)).toEqual(first);
  expect(new Set([...first, ...(await generateFrames(2))]).size).toBe(2 * (24 - 2));
});

test("EXERCISES has two pairs of classes with equal postures, which differ only in motion", () => {
  for (const phase of [0.125, 0.25, 0.625]) {
    expect(EXERCISES["circles-outwards"](-phase)).toEqual(EXERCISES["circles-inwards"](phase));
    expect(EXERCISES["circles-outwards"](phase)).not.toEqual(EXERCISES["circles-inwards"](phase));
    expect(EXERCISES.freeze(0.9, phase)).toEqual(EXERCISES.squats(phase));
  }
});
