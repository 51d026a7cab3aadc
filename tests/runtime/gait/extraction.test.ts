import { expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { Random } from "../../../src/core/random.js";
import { createHumanSegmenter } from "../../../src/runtime/detection/segmenter.js";
import { subtractBackground } from "../../../src/runtime/gait/background.js";
import { extractGaitSequence } from "../../../src/runtime/gait/extraction.js";
import { alignSilhouette } from "../../../src/runtime/gait/silhouettes.js";
import { openSession } from "../../../src/runtime/node/session.js";
import { writeHumanSegModel } from "../../support/onnx-networks.js";
import { createBlankImage, createTiledBackground, drawWalkingPerson } from "../../support/scenes.js";

const getPersonX = (frameIndex) => 15 + 3 * frameIndex;
const createCrossingFrames = (transformFrame = (frame) => frame, personOptions = {}) =>
  range(40).map((frameIndex) =>
    transformFrame(
      drawWalkingPerson(createTiledBackground(), getPersonX(frameIndex), frameIndex, personOptions),
      frameIndex,
    ),
  );

/** Computes the IoU between each extracted silhouette and the ground-truth silhouette. */
function computeFrameIous({ silhouettes: { shape, data }, start }) {
  return range(shape[0]).map((index) => {
    const redChannel = drawWalkingPerson(createBlankImage(160, 96), 80, start.frame + index).data.filter(
      (_, i) => i % 3 === 0,
    );
    const groundTruth = alignSilhouette({
      width: 160,
      height: 96,
      data: redChannel.map((intensity) => (intensity ? 255 : 0)),
    });
    const coverages = range(4096).map((i) => Number(groundTruth[i] > 127) + Number(data[index * 4096 + i] > 127));
    return coverages.filter((coverage) => coverage === 2).length / coverages.filter(Boolean).length;
  });
}

const random = new Random(2);
const mapIntensities = (frame, transform) => ({
  ...frame,
  data: frame.data.map((intensity, i) => transform(intensity, Math.floor(i / 3))),
});

test.each([
  ["a clean video", undefined],
  ["noise", (frame) => mapIntensities(frame, (intensity) => intensity + random.integer(21) - 10)],
  [
    "changing exposure",
    (frame, frameIndex) => mapIntensities(frame, (intensity) => intensity * (0.6 + frameIndex / 100)),
  ],
  [
    "a soft shadow",
    (frame, frameIndex) =>
      mapIntensities(frame, (intensity, i) =>
        Math.abs((i % 160) - getPersonX(frameIndex)) < 14 ? 0.83 * intensity : intensity,
      ),
  ],
])("extractGaitSequence recovers the silhouettes by background subtraction, with %s", async (_, transformFrame) => {
  const sequence = await extractGaitSequence(createCrossingFrames(transformFrame), "walk.mp4");
  expect(sequence).toMatchObject({
    silhouettes: { shape: [40, 64, 64, 1] },
    start: { frame: 0, side: "left" },
    otherSequenceCount: 0,
  });
  expect(Math.min(...computeFrameIous(sequence))).toBeGreaterThan(0.8);
});

test("extractGaitSequence merges the fragments of a split body", async () => {
  const sequence = await extractGaitSequence(createCrossingFrames(undefined, { waistGap: 4 }), "walk.mp4");
  expect(sequence.otherSequenceCount).toBe(0);
  expect(Math.min(...computeFrameIous(sequence))).toBeGreaterThan(0.7);
});

test("extractGaitSequence tracks one of two crossing people, and skips frames in which they overlap", async () => {
  const frames = createCrossingFrames((frame, frameIndex) =>
    frameIndex < 34 ? drawWalkingPerson(frame, 145 - 3 * frameIndex, frameIndex, { height: 40 }) : frame,
  );
  const { silhouettes, start, otherSequenceCount } = await extractGaitSequence(frames, "two.mp4");
  expect({ start, otherSequenceCount }).toEqual({ start: { frame: 0, side: "left" }, otherSequenceCount: 1 });
  expect(silhouettes.shape[0]).toBeGreaterThan(30);
  expect(silhouettes.shape[0]).toBeLessThan(40);
  // After alignment, the shorter person's torso would be 1.5 times as wide.
  const measureTorsoWidth = (frameIndex) =>
    silhouettes.data.subarray(frameIndex * 4096 + 640, frameIndex * 4096 + 704).filter((v) => v > 127).length;
  expect(Math.max(...range(silhouettes.shape[0]).map(measureTorsoWidth))).toBeLessThan(13);
});

test("extractGaitSequence requires a segmenter for a moving camera or a stationary subject", async () => {
  const panningFrames = range(30).map((frameIndex) =>
    drawWalkingPerson(createTiledBackground(3 * frameIndex), 80, frameIndex),
  );
  await expect(extractGaitSequence(panningFrames, "pan.mp4")).rejects.toThrow(/pan.mp4: the camera moves.*segmenter/);
  const stationaryFrames = range(30).map((frameIndex) => drawWalkingPerson(createTiledBackground(), 80, frameIndex));
  await expect(extractGaitSequence(stationaryFrames, "gym.mp4")).rejects.toThrow(
    /gym.mp4: no gait sequence found.*segmenter/,
  );
  const sequence = await extractGaitSequence(
    panningFrames,
    "pan.mp4",
    createHumanSegmenter(await openSession(writeHumanSegModel())),
  );
  expect(sequence.silhouettes.shape[0]).toBe(30);
  expect(Math.min(...computeFrameIous(sequence))).toBeGreaterThan(0.8);
});

test("subtractBackground buffers at most one window of frames", async () => {
  let readCount = 0;
  let maskCount = 0;
  let maxBufferedCount = 0;
  function* generateFrames() {
    while (readCount++ < 1010) yield createBlankImage(16, 16);
  }
  for await (const _ of subtractBackground(generateFrames(), "long.mp4"))
    maxBufferedCount = Math.max(maxBufferedCount, readCount - maskCount++);
  expect({ maskCount, maxBufferedCount }).toEqual({ maskCount: 1010, maxBufferedCount: 200 });
});
