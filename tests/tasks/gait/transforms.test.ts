import { describe, expect, it } from "vitest";
import { range, sum } from "../../../src/core/math.js";
import { Random } from "../../../src/core/random.js";
import { cropSilhouetteSides } from "../../../src/runtime/gait/silhouettes.js";
import { augmentClip, getLeadingFrameIndices, sampleFrameIndices } from "../../../src/tasks/gait/transforms.js";
import { drawFrame, splitChannelPlanes } from "./sequence-fixtures.js";

const NO_AUGMENTATION = { perspectiveChance: 0, mirrorChance: 0, rotateChance: 0, degrees: 10, eraseChance: 0 };
const FULL_AUGMENTATION = { perspectiveChance: 1, mirrorChance: 1, rotateChance: 1, degrees: 10, eraseChance: 1 };

const sampleClips = (sequenceLength, frameCount, sampling) =>
  range(300).map((seed) => sampleFrameIndices(sequenceLength, frameCount, sampling, new Random(seed)));
const toSortedUnique = (values) => [...new Set(values)].sort((a, b) => a - b);

describe("sampleFrameIndices", () => {
  it("samples ordered frames in ascending order from a window at any position", () => {
    const clips = sampleClips(20, 6, { order: "ordered", slack: 4 });
    for (const clip of clips) expect(clip).toEqual(toSortedUnique(clip));
    expect(toSortedUnique(clips.map((clip) => clip[5] - clip[0] + 1))).toEqual([6, 7, 8, 9, 10]);
    expect(toSortedUnique(clips.flat())).toEqual(range(20));
  });

  it("samples consecutive frames when slack is 0, and repeats a short sequence", () => {
    for (const clip of sampleClips(3, 8, { order: "ordered", slack: 0 })) {
      expect(clip).toEqual(range(8).map((offset) => (clip[0] + offset) % 3));
    }
  });

  it("samples unordered frames with replacement only if the sequence is too short", () => {
    const unordered = { order: "unordered", slack: 0 };
    for (const clip of sampleClips(8, 8, unordered)) expect(toSortedUnique(clip)).toEqual(range(8));
    expect(toSortedUnique(sampleClips(3, 8, unordered).flat())).toEqual([0, 1, 2]);
  });

  it.each(["ordered", "unordered"])("repeats a one-frame sequence with %s sampling", (order) => {
    expect(sampleFrameIndices(1, 4, { order, slack: 4 }, new Random(0))).toEqual([0, 0, 0, 0]);
  });

  it("samples a frame count per clip with fewestFrames, and repeats frames to the clip length", () => {
    const clips = sampleClips(50, 6, { order: "unordered", slack: 0, fewestFrames: 3 });
    expect(toSortedUnique(clips.map((clip) => clip.length))).toEqual([6]);
    expect(toSortedUnique(clips.map((clip) => new Set(clip).size))).toEqual([3, 4, 5, 6]);
  });
});

it("getLeadingFrameIndices is limited by the sequence length", () => {
  expect([getLeadingFrameIndices(5, 3), getLeadingFrameIndices(2, 3)]).toEqual([range(3), range(2)]);
});

describe("augmentClip", () => {
  const createClip = (getIntensity) => ({
    dtype: "uint8",
    shape: [1, 64, 64, 1],
    data: drawFrame(64, 64, getIntensity).data,
  });
  const sampleAugmentations = (getIntensity, overrides) =>
    range(200).map(
      (seed) => augmentClip(createClip(getIntensity), { ...NO_AUGMENTATION, ...overrides }, new Random(seed)).data,
    );
  const horizontalRamp = (x) => 4 * x;

  it("only crops the sides when every probability is 0", () => {
    expect(sampleAugmentations(horizontalRamp, {})[0]).toEqual(cropSilhouetteSides(createClip(horizontalRamp)).data);
  });

  it("flips horizontally without interpolation error", () => {
    expect(sampleAugmentations(horizontalRamp, { mirrorChance: 1 })[0]).toEqual(
      drawFrame(44, 64, (x) => horizontalRamp(53 - x)).data,
    );
  });

  it("rotates about the frame center in both directions, up to the maximum angle", () => {
    const rotatedFrames = sampleAugmentations(horizontalRamp, { rotateChance: 1 });
    const sines = rotatedFrames.map((data) => (data[44 * 52 + 22] - data[44 * 12 + 22]) / horizontalRamp(40));
    const degrees = sines.map((sine) => (Math.asin(sine) * 180) / Math.PI);
    expect([Math.min(...degrees), Math.max(...degrees)].map((angle) => Math.round(angle / 2) * 2)).toEqual([-10, 10]);
    for (const data of rotatedFrames) expect(data[44 * 31 + 21] + data[44 * 32 + 22]).toBe(2 * horizontalRamp(31.5));
  });

  it("samples a perspective warp whose top corners are within the cropped columns", () => {
    const topRows = sampleAugmentations(horizontalRamp, { perspectiveChance: 1 }).map((data) => [
      ...data.subarray(0, 44),
    ]);
    const computeExpectedRow = (left, right) =>
      range(44).map((x) => Math.round(horizontalRamp(left + ((right - left) * (x + 10)) / 64)));
    const expectedRows = range(10).flatMap((left) => range(10).map((right) => computeExpectedRow(left, 54 + right)));
    for (const topRow of topRows) expect(expectedRows).toContainEqual(topRow);
    expect(new Set(topRows.map(String)).size).toBeGreaterThan(20);
  });

  it("keeps a diagonal line straight under a perspective warp", () => {
    const [xs, ys] = [horizontalRamp, (_, y) => 4 * y].map((getIntensity) =>
      sampleAugmentations(getIntensity, { perspectiveChance: 1 }),
    );
    for (const seed of xs.keys()) {
      const [a, b, c] = [0, 21, 42].map((step) => [xs, ys].map((axis) => axis[seed][44 * (step + 10) + step] / 4));
      const crossProduct = (c[0] - a[0]) * (b[1] - a[1]) - (c[1] - a[1]) * (b[0] - a[0]);
      expect(Math.abs(crossProduct) / Math.hypot(c[0] - a[0], c[1] - a[1])).toBeLessThan(0.36);
    }
  });

  it("erases one rectangle of 5% to 20% of the area, up to rounding", () => {
    for (const data of sampleAugmentations(() => 255, { eraseChance: 1 })) {
      const erasedPixels = range(data.length).filter((pixel) => data[pixel] === 0);
      const [width, height] = [(i) => i % 44, (i) => Math.floor(i / 44)].map(
        (axis) => new Set(erasedPixels.map(axis)).size,
      );
      expect(erasedPixels.length).toBe(width * height);
      expect((width + 0.5) * (height + 0.5)).toBeGreaterThanOrEqual(0.05 * data.length);
      expect((width - 0.5) * (height - 0.5)).toBeLessThanOrEqual(0.2 * data.length);
    }
  });

  it("applies the same transform to all frames and channels", () => {
    const data = new Uint8Array(2 * 64 * 64 * 3).map((_, i) => (7 * Math.floor(i / 3)) % 256);
    const planes = splitChannelPlanes(
      augmentClip({ dtype: "uint8", shape: [2, 64, 64, 3], data }, FULL_AUGMENTATION, new Random(1)),
    ).flat();
    expect(sum(planes[0])).toBeGreaterThan(0);
    for (const plane of planes) expect(plane).toEqual(planes[0]);
  });
});
