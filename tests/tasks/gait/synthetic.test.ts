import { readFileSync } from "node:fs";
import { relative } from "node:path";
import { expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { listImages, readImage } from "../../../src/media/images.js";
import { writeSyntheticGaitDataset } from "../../../src/tasks/gait/demo/synthetic.js";
import { computeGaitEnergyImage } from "../../../src/tasks/gait/evaluate.js";
import { createTempDirectory } from "../../support/temp-directory.js";

async function writeDataset(options, seed) {
  const directory = createTempDirectory();
  await writeSyntheticGaitDataset(
    directory,
    { subjectCount: 1, views: [90], sequencesPerView: 1, frameCount: 1, ...options },
    seed,
  );
  return { directory, files: await listImages(directory) };
}

/** Reads a binary frame and returns the coordinates of its foreground pixels. */
async function readForegroundPixels(file) {
  const { width, height, channels, data } = await readImage(file);
  expect({ width, height, intensities: new Set(data) }).toEqual({
    width: 96,
    height: 96,
    intensities: new Set([0, 255]),
  });
  const foreground = range(width * height).filter((pixel) => data[pixel * channels] > 0);
  return foreground.map((pixel) => ({ x: pixel % width, y: Math.floor(pixel / width) }));
}

test("writeSyntheticGaitDataset writes distinct frames in a subject/sequence/view layout", async () => {
  const { directory, files } = await writeDataset({
    subjectCount: 2,
    views: [0, 90],
    sequencesPerView: 2,
    frameCount: 2,
  });
  const names = files.map((file) => relative(directory, file));
  expect([names[0], names.at(-1)]).toEqual(["person-01/walk-1/000/001.png", "person-02/walk-2/090/002.png"]);
  expect(new Set(files.map((file) => readFileSync(file, "hex"))).size).toBe(16);
});

test("a synthetic sequence depends on the seed, and not on the dataset's size", async () => {
  const readFirstFrame = async (options, seed) => readFileSync((await writeDataset(options, seed)).files[0]);
  expect(await readFirstFrame({ subjectCount: 2, frameCount: 3 }, 1)).toEqual(await readFirstFrame({}, 1));
  expect(await readFirstFrame({}, 2)).not.toEqual(await readFirstFrame({}, 1));
});

test("every synthetic body is fully inside the frame, with its feet on the ground line", async () => {
  for (const file of (await writeDataset({ subjectCount: 12, views: [0, 90, 225], frameCount: 6 })).files) {
    const foreground = await readForegroundPixels(file);
    expect(foreground.filter(({ x, y }) => Math.min(x, y) === 0 || Math.max(x, y) === 95)).toEqual([]);
    expect(foreground[0].y).toBeLessThan(20);
    expect(foreground.at(-1).y).toBeGreaterThan(88);
  }
});

test("in the side view, the distance between the feet varies over the gait cycle", async () => {
  const frames = await Promise.all((await writeDataset({ frameCount: 24 })).files.map(readForegroundPixels));
  const strideWidths = frames.map((foreground) => {
    const xs = foreground.filter(({ y }) => y > 76).map(({ x }) => x);
    return Math.max(...xs) - Math.min(...xs);
  });
  expect(Math.max(...strideWidths)).toBeGreaterThan(1.5 * Math.min(...strideWidths));
});

test("computeGaitEnergyImage averages the last channel over time", () => {
  const createClip = (shape, ...values) => ({ dtype: "uint8", shape, data: new Uint8Array(values) });
  expect([...computeGaitEnergyImage(createClip([2, 1, 3, 1], 255, 255, 0, 255, 0, 0))]).toEqual([1, 0.5, 0]);
  expect([...computeGaitEnergyImage(createClip([2, 1, 2, 3], 9, 9, 255, 9, 9, 0, 9, 9, 0, 9, 9, 0))]).toEqual([0.5, 0]);
});
