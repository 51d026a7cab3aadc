// Median background subtraction for video from a static camera.

import { UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import { type Frames, type GrayFrame, toRgbPlanes } from "../../core/image.js";
import { median, range } from "../../core/math.js";
import { computeMaskSize } from "../detection/segmenter.js";

type RgbPlanes = readonly Uint8Array[];

/** The number of frames that share one background estimate, which is also the number that is buffered. */
const WINDOW_FRAME_COUNT = 200;
/** The number of frames in a window from which the background is estimated. */
const BACKGROUND_SAMPLE_COUNT = 21;
/** The minimum intensity difference from the background for a foreground pixel. */
const MIN_FOREGROUND_DIFFERENCE = 24;
/** The rows and columns of the grid that distinguishes global motion from local motion. */
const MOTION_GRID_SIZE = 8;

/** Computes the per-pixel median of evenly spaced `frames`, which removes moving objects. */
function estimateBackground(frames: readonly RgbPlanes[]): RgbPlanes {
  const sampleCount = Math.min(BACKGROUND_SAMPLE_COUNT, frames.length);
  const samples = range(sampleCount).map((index) => frames[Math.floor(((index + 0.5) * frames.length) / sampleCount)]);
  const intensities = new Uint8Array(sampleCount);
  return frames[0].map((plane, channel) =>
    plane.map((_, pixel) => {
      for (let index = 0; index < sampleCount; index++) intensities[index] = samples[index][channel][pixel];
      return intensities.sort()[sampleCount >> 1];
    }),
  );
}

/** Estimates the median of `getValue` from 500 pixels, which are distributed by a golden-ratio sequence. */
function estimateMedian(pixelCount: number, getValue: (pixel: number) => number): number {
  return median(range(500).map((index) => getValue(Math.floor(((index * 0.618034) % 1) * pixelCount))));
}

/** A soft shadow dims all channels slightly, and by about the same ratio to the background. */
function isShadow(...channelRatios: number[]): boolean {
  const minRatio = Math.min(...channelRatios);
  const maxRatio = Math.max(...channelRatios);
  return minRatio > 0.7 && maxRatio < 1 && maxRatio - minRatio < 0.08;
}

/** Scales `backgroundPlane` by a global gain to match the exposure of `framePlane`. */
function matchExposure(framePlane: Uint8Array, backgroundPlane: Uint8Array): Uint8ClampedArray {
  const gain = estimateMedian(framePlane.length, (pixel) => (framePlane[pixel] + 1) / (backgroundPlane[pixel] + 1));
  const output = new Uint8ClampedArray(backgroundPlane.length);
  for (let i = 0; i < output.length; i++) output[i] = gain * backgroundPlane[i];
  return output;
}

/** Computes each pixel's largest channel difference from the background. The difference is halved in shadows. */
function computeDifference(frame: RgbPlanes, background: RgbPlanes): Uint8Array {
  const [red, green, blue] = frame;
  const [bgRed, bgGreen, bgBlue] = frame.map((plane, channel) => matchExposure(plane, background[channel]));
  const difference = new Uint8Array(red.length);
  for (let i = 0; i < difference.length; i++) {
    const maxDifference = Math.max(
      Math.abs(red[i] - bgRed[i]),
      Math.abs(green[i] - bgGreen[i]),
      Math.abs(blue[i] - bgBlue[i]),
    );
    const isInShadow =
      maxDifference > MIN_FOREGROUND_DIFFERENCE &&
      isShadow(red[i] / bgRed[i], green[i] / bgGreen[i], blue[i] / bgBlue[i]);
    difference[i] = isInShadow ? maxDifference / 2 : maxDifference;
  }
  return difference;
}

/** Thresholds `difference` and applies a 3×3 majority filter, which removes speckle noise and closes small gaps. */
function createForegroundMask(difference: Uint8Array, threshold: number, { width, height }: Size): GrayFrame {
  const data = new Uint8Array(difference.length);
  const countColumn = (i: number): number =>
    Number(difference[i - width] > threshold) +
    Number(difference[i] > threshold) +
    Number(difference[i + width] > threshold);
  for (let y = 1; y < height - 1; y++) {
    let leftCount = countColumn(y * width);
    let centerCount = countColumn(y * width + 1);
    for (let i = y * width + 1; i < (y + 1) * width - 1; i++) {
      const rightCount = countColumn(i + 1);
      if (leftCount + centerCount + rightCount > 4) data[i] = 255;
      leftCount = centerCount;
      centerCount = rightCount;
    }
  }
  return { width, height, data };
}

/** Returns the indices of the pixels that have a large gradient. */
function findEdgePixels(plane: Uint8Array, width: number): number[] {
  const getGradient = (pixel: number, stride: number): number =>
    Math.abs(plane[pixel + stride] - plane[pixel - stride]);
  return range(plane.length).filter(
    (pixel) => getGradient(pixel, 1) + getGradient(pixel, width) > MIN_FOREGROUND_DIFFERENCE,
  );
}

/** Detects camera motion: the mask has foreground in most grid cells, or on many of the background's `edgePixels`. */
function hasCameraMoved({ width, data }: GrayFrame, edgePixels: readonly number[]): boolean {
  const cellCounts = new Uint32Array(MOTION_GRID_SIZE ** 2);
  for (let i = data.indexOf(255); i >= 0; i = data.indexOf(255, i + 1)) {
    const row = Math.floor((MOTION_GRID_SIZE * i) / data.length);
    const column = Math.floor((MOTION_GRID_SIZE * (i % width)) / width);
    cellCounts[row * MOTION_GRID_SIZE + column]++;
  }
  const changedCellCount = cellCounts.filter((count) => count > (0.01 * data.length) / cellCounts.length).length;
  const changedEdgeCount = edgePixels.filter((pixel) => data[pixel]).length;
  return (
    changedCellCount > 0.5 * cellCounts.length ||
    changedEdgeCount > Math.max(0.2 * edgePixels.length, 0.002 * data.length)
  );
}

/** Yields a mask for each of `frames`, against the background of `windowFrames`, and whether the camera was static. */
function* computeWindowMasks(
  frames: readonly RgbPlanes[],
  windowFrames: readonly RgbPlanes[],
  size: Size,
): Generator<{ mask: GrayFrame; isCameraStatic: boolean }> {
  const background = estimateBackground(windowFrames);
  const edgePixels = findEdgePixels(background[1], size.width);
  for (const frame of frames) {
    const difference = computeDifference(frame, background);
    const noiseLevel = estimateMedian(difference.length, (pixel) => difference[pixel]);
    const mask = createForegroundMask(difference, Math.max(MIN_FOREGROUND_DIFFERENCE, 3 * noiseLevel), size);
    yield { mask, isCameraStatic: noiseLevel <= MIN_FOREGROUND_DIFFERENCE / 2 && !hasCameraMoved(mask, edgePixels) };
  }
}

/** Yields a foreground mask for each of `frames`, with a latency of up to one window. Errors name `videoName`. */
export async function* subtractBackground(frames: Frames, videoName: string): AsyncGenerator<GrayFrame> {
  const buffer: RgbPlanes[] = [];
  let maskSize: Size | undefined;
  let frameCount = 0;
  let cameraMotionFrameCount = 0;
  function* flushMasks(pendingCount: number, size: Size): Generator<GrayFrame> {
    for (const { mask, isCameraStatic } of computeWindowMasks(buffer.slice(-pendingCount), buffer, size)) {
      if (!isCameraStatic) {
        mask.data.fill(0);
        cameraMotionFrameCount++;
      }
      if (cameraMotionFrameCount > frameCount / 3) {
        throw new UserError(
          `${videoName}: the camera moves, or most of the scene does, in more than a third of the frames, so background ` +
            "subtraction is not possible. Record with a static camera, or use a segmenter (--segmenter).",
        );
      }
      yield mask;
    }
  }
  for await (const frame of frames) {
    maskSize ??= computeMaskSize(frame);
    if (buffer.push(toRgbPlanes(frame, maskSize)) > WINDOW_FRAME_COUNT) buffer.shift();
    if (++frameCount % WINDOW_FRAME_COUNT === 0) yield* flushMasks(WINDOW_FRAME_COUNT, maskSize);
  }
  const remainingCount = frameCount % WINDOW_FRAME_COUNT;
  if (maskSize && remainingCount > 0) yield* flushMasks(remainingCount, maskSize);
}
