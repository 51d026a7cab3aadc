import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { probeVideo } from "../../src/media/video-probe.js";
import { readTimedFrames } from "../../src/media/video-reader.js";
import { isGeneratedVideo as isOurVideo, writeVideo } from "../../src/media/video-writer.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { computeMaxColorError, createRgbFrame, encodeClip, getPixelColor, readAllFrames } from "../support/video.js";

const COLORS = [
  [220, 40, 40],
  [40, 200, 60],
  [30, 60, 210],
];
const frames = COLORS.map((color) => createRgbFrame(47, 33, () => color));

test("writeVideo preserves the frame rate and colors, and pads odd dimensions", async () => {
  const path = join(createTempDirectory(), "new", "-pipe:1 %d.mp4");
  await writeVideo(path, frames, 12.5);
  expect(await probeVideo(path)).toEqual({ durationSeconds: expect.closeTo(0.24), frameRate: 12.5 });
  const decodedFrames = await readAllFrames({ path });
  expect(decodedFrames.map(({ width, height }) => [width, height])).toEqual(COLORS.map(() => [48, 34]));
  const colors = decodedFrames.flatMap((frame) => getPixelColor(frame));
  expect(computeMaxColorError(colors, COLORS.flat())).toBeLessThanOrEqual(5);
});

test("writeVideo accepts an 8×8 grayscale frame, and isGeneratedVideo recognizes its output", async () => {
  const path = join(createTempDirectory(), "gray.mp4");
  await writeVideo(path, [{ width: 8, height: 8, channels: 1, data: new Uint8Array(64).fill(128) }], 25);
  const [frame] = await readAllFrames({ path });
  expect(computeMaxColorError(getPixelColor(frame, 0.2, 0.2), [128, 128, 128])).toBeLessThanOrEqual(5);
  expect(await Promise.all([path, encodeClip(frames), `${path}.none`].map(isOurVideo))).toEqual([true, false, false]);
});

test.each([2, 4])("writeVideo accepts frames of %i channels", async (channels) => {
  const path = join(createTempDirectory(), "alpha.mp4");
  await writeVideo(path, [{ width: 18, height: 18, channels, data: new Uint8Array(18 * 18 * channels).fill(128) }], 25);
  const [frame] = await readAllFrames({ path });
  expect(computeMaxColorError(getPixelColor(frame), [128, 128, 128])).toBeLessThanOrEqual(5);
});

test("writeVideo preserves irregular timestamps, and separates equal ones", async () => {
  const path = join(createTempDirectory(), "irregular.mp4");
  const times = [0, 0.02, 0.04, 0.04, 0.5, 0.52, 0.54, 0.56, 2, 4];
  await writeVideo(
    path,
    times.map((time) => ({ ...frames[0], time })),
    2.5,
  );
  const decodedTimes = await Array.fromAsync(readTimedFrames(path), ({ time }) => time);
  expect(decodedTimes).toEqual(times.map((time) => expect.closeTo(time, 3)));
});

function* generateFramesThenThrow() {
  yield* frames;
  throw new Error("the source failed");
}

test.each([
  ["no frames", [], /no frames to write/],
  ["a change of size", [...frames, createRgbFrame(8, 8, () => COLORS[0])], /a frame of 8×8×3 follows 47×33×3/],
  ["a source that fails", generateFramesThenThrow(), /the source failed/],
])("writeVideo leaves the existing file unchanged after %s", async (_, source, message) => {
  const directory = createTempDirectory();
  const path = join(directory, "out.mp4");
  writeFileSync(path, "earlier");
  await expect(writeVideo(path, source, 25)).rejects.toThrow(message);
  expect([readdirSync(directory), readFileSync(path, "utf8")]).toEqual([["out.mp4"], "earlier"]);
});
