import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import sharp from "sharp";
import { range } from "../../../src/core/math.js";
import { encodeNumpyArray, encodeNumpyDtype, encodePickle } from "../../formats/pickle-encoder.js";
import { createTempDirectory } from "../../support/temp-directory.js";

export function drawFrame(width, height, getIntensity) {
  const data = new Uint8Array(width * height).map((_, i) => getIntensity(i % width, Math.floor(i / width)));
  return { width, height, data };
}

/** Draws an "L" whose base widens with `frameIndex`, so all frames and their horizontal flips are distinct. */
export function drawTestSilhouette(frameIndex, intensity = 255) {
  const isBody = (x, y) => y >= 10 && y < 80 && x >= 30 && x < (y < 65 ? 44 : 48 + frameIndex);
  return drawFrame(100, 90, (x, y) => (isBody(x, y) ? intensity : 0));
}

export const BLANK_FRAME = drawTestSilhouette(0, 0);

export function writeTestFile(path, content = "") {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, content);
  return path;
}

/** Creates a temporary directory with an empty file at each of `paths`. */
export function createFileTree(paths) {
  const root = createTempDirectory();
  for (const path of paths) writeTestFile(join(root, path));
  return root;
}

export const toSharpImage = ({ width, height, data }) => sharp(data, { raw: { width, height, channels: 1 } });

/** Writes `frames` to a temporary directory, as 1.png, 2.png and so on. */
export async function writeImageSequence(frames, extension = "png", transformImage = (image) => image) {
  const directory = createTempDirectory();
  for (const [frameIndex, frame] of frames.entries()) {
    await transformImage(toSharpImage(frame)).toFile(join(directory, `${frameIndex + 1}.${extension}`));
  }
  return directory;
}

export const pickleArray = (shape, data, dtype = "u1") =>
  encodePickle(encodeNumpyArray(encodeNumpyDtype(dtype), shape, data));

export function pickleFrames(frames) {
  const [{ width, height }] = frames;
  return pickleArray([frames.length, height, width], Buffer.concat(frames.map(({ data }) => data)));
}

/** Creates COCO keypoints, as [x, y, score], of a subject whose stride widens with `frameIndex`. */
export function createStrideKeypoints(frameIndex) {
  const jointYs = [14, 16, 40, 70, 95, 100, 140, 180];
  const jointOffsets = [3, 7, 18, 24, 26, 10, 12 + frameIndex, 12 + 2 * frameIndex];
  const pairs = jointYs.flatMap((y, pairIndex) => [1, -1].map((sign) => [200 + sign * jointOffsets[pairIndex], y, 1]));
  return [[200, 20, 1], ...pairs];
}

/** Splits a clip [T, H, W, C] into planes, indexed [T][C]. */
export function splitChannelPlanes({ shape: [frameCount, height, width, channelCount], data }) {
  const extractPlane = (frameIndex, channel) =>
    new Uint8Array(height * width).map(
      (_, pixel) => data[(frameIndex * height * width + pixel) * channelCount + channel],
    );
  return range(frameCount).map((frameIndex) => range(channelCount).map((channel) => extractPlane(frameIndex, channel)));
}
