import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { readVideo } from "../../src/media/video-reader.js";
import { createTempDirectory } from "./temp-directory.js";

/** Runs ffmpeg with `args`, which are split at whitespace, and returns the path of the output file. */
export function runFfmpeg(args, name, input) {
  const path = join(createTempDirectory(), name);
  const env = { ...process.env, LD_PRELOAD: "" };
  execFileSync("ffmpeg", ["-loglevel", "error", ...args.trim().split(/\s+/), path], { input, env });
  return path;
}

/** Creates an RGB frame in which each pixel has the color `getColor(x, y)`. */
export function createRgbFrame(width, height, getColor) {
  const colors = Array.from({ length: width * height }, (_, index) =>
    getColor(index % width, Math.floor(index / width)),
  );
  return { width, height, channels: 3, data: Uint8Array.from(colors.flat()) };
}

/** Encodes `frames` and returns the path. The default codec, which `options` can override, is in every ffmpeg build. */
export function encodeClip(frames, { name = "clip.mp4", rate = 25, options = "" } = {}) {
  const source = `-f rawvideo -pixel_format rgb24 -video_size ${frames[0].width}x${frames[0].height}`;
  const bytes = Buffer.concat(frames.map(({ data }) => data));
  return runFfmpeg(`${source} -framerate ${rate} -i pipe:0 -c:v mpeg4 -q:v 1 ${options}`, name, bytes);
}

export async function readAllFrames(source, options) {
  const frames = [];
  for await (const frame of readVideo(source, options)) frames.push(frame);
  return frames;
}

/** Returns the color at a position that is given as fractions of the width and the height. */
export function getPixelColor({ width, height, data }, xFraction = 0.5, yFraction = 0.5) {
  const index = 3 * (Math.floor(yFraction * height) * width + Math.floor(xFraction * width));
  return [...data.subarray(index, index + 3)];
}

export const computeMaxColorError = (a, b) => Math.max(...a.map((value, index) => Math.abs(value - b[index])));
