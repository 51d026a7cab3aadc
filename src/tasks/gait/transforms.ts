// Temporal frame sampling and spatial augmentation of training clips. Loader worker threads run both.

import { computeCropToImageAffine, type Point, type Size, transformPoint } from "../../core/geometry.js";
import { range } from "../../core/math.js";
import type { NdArray } from "../../core/ndarray.js";
import type { Random } from "../../core/random.js";
import { cropSilhouetteSides, getCroppedSize } from "../../runtime/gait/silhouettes.js";

/** The recipe's `sampling` section, which selects the frames of a training clip from a sequence. */
export interface FrameSamplingConfig {
  readonly order: "ordered" | "unordered";
  /** Ordered frames are sampled from a window of the clip length plus `slack` frames. With 0 they are consecutive. */
  readonly slack: number;
  /** If set, each clip samples a random number of frames, at least this many, and repeats them to the clip length. */
  readonly fewestFrames?: number;
}

/** The recipe's `augment` section. Each `…Chance` is the probability of applying one transform to a clip. */
export interface AugmentationConfig {
  readonly perspectiveChance: number;
  readonly mirrorChance: number;
  readonly rotateChance: number;
  /** The maximum rotation angle in either direction. */
  readonly degrees: number;
  readonly eraseChance: number;
}

/** uint8 [T, H, W, C]. */
type Clip = NdArray<Uint8Array>;
/** Maps an output pixel to its position in the source frame. */
type InverseWarp = (outputPixel: Point) => Point;

const TAPS_PER_PIXEL = 4;
const ERASE_AREA_FRACTION_RANGE = [0.05, 0.2] as const;
const ERASE_ASPECT_RATIO_RANGE = [0.3, 1 / 0.3] as const;

/** Samples `count` indices below `length`: without replacement, or with replacement if `length` is below `count`. */
export function sampleIndices(length: number, count: number, random: Random): number[] {
  return length < count
    ? range(count).map(() => random.integer(length))
    : random.toShuffled(range(length)).slice(0, count);
}

/** Samples frames in temporal order from a random window. A sequence shorter than the window is repeated. */
function sampleOrderedIndices(sequenceLength: number, frameCount: number, slack: number, random: Random): number[] {
  const windowLength = frameCount + slack;
  const repeatedLength = sequenceLength * Math.ceil(windowLength / sequenceLength);
  const windowStart = random.integer(repeatedLength - windowLength + 1);
  const offsets = sampleIndices(windowLength, frameCount, random).sort((a, b) => a - b);
  return offsets.map((offset) => (windowStart + offset) % sequenceLength);
}

/** Samples the `frameCount` frame indices of one training clip. */
export function sampleFrameIndices(
  sequenceLength: number,
  frameCount: number,
  { order, slack, fewestFrames = frameCount }: FrameSamplingConfig,
  random: Random,
): number[] {
  const sampledCount =
    fewestFrames < frameCount ? fewestFrames + random.integer(frameCount - fewestFrames + 1) : frameCount;
  const frameIndices =
    order === "ordered"
      ? sampleOrderedIndices(sequenceLength, sampledCount, slack, random)
      : sampleIndices(sequenceLength, sampledCount, random);
  return range(frameCount).map((index) => frameIndices[index % sampledCount]);
}

export function getLeadingFrameIndices(sequenceLength: number, maxFrameCount: number): number[] {
  return range(Math.min(sequenceLength, maxFrameCount));
}

/** The frames of a central clip are at most this far apart, so that a teacher with temporal layers still sees motion. */
const MAX_CENTRAL_CLIP_STRIDE = 2;

/** Returns `frameCount` evenly spaced indices around the middle of a sequence. A shorter sequence repeats frames. */
export function getCentralFrameIndices(sequenceLength: number, frameCount: number): number[] {
  const windowLength = Math.min(sequenceLength, MAX_CENTRAL_CLIP_STRIDE * frameCount);
  const windowStart = (sequenceLength - windowLength) >> 1;
  return range(frameCount).map((index) => windowStart + Math.floor((index * windowLength) / frameCount));
}

/** Computes, for each output pixel, the offsets of its four source pixels within a frame and their bilinear weights. */
function computeBilinearTaps(
  [, height, width, channelCount]: Clip["shape"],
  toSource: InverseWarp,
): { offsets: Int32Array; weights: Float32Array } {
  const { width: outputWidth } = getCroppedSize(height);
  const outputPixelCount = outputWidth * height;
  const offsets = new Int32Array(TAPS_PER_PIXEL * outputPixelCount);
  const weights = new Float32Array(TAPS_PER_PIXEL * outputPixelCount);
  for (let pixel = 0; pixel < outputPixelCount; pixel++) {
    const { x, y } = toSource({ x: pixel % outputWidth, y: Math.floor(pixel / outputWidth) });
    for (let corner = 0; corner < TAPS_PER_PIXEL; corner++) {
      const column = Math.floor(x) + (corner & 1);
      const row = Math.floor(y) + (corner >> 1);
      if (column < 0 || column >= width || row < 0 || row >= height) continue;
      offsets[TAPS_PER_PIXEL * pixel + corner] = (row * width + column) * channelCount;
      weights[TAPS_PER_PIXEL * pixel + corner] = (1 - Math.abs(x - column)) * (1 - Math.abs(y - row));
    }
  }
  return { offsets, weights };
}

/** Resamples every frame to the cropped size bilinearly, with zero padding. The taps are computed once for the clip. */
function warpClip({ shape, data: source }: Clip, toSource: InverseWarp): Clip {
  const [frameCount, height, width, channelCount] = shape;
  const { offsets, weights } = computeBilinearTaps(shape, toSource);
  const { width: outputWidth } = getCroppedSize(height);
  const outputPixelCount = outputWidth * height;
  const data = new Uint8Array(frameCount * outputPixelCount * channelCount);
  for (let frame = 0; frame < frameCount; frame++) {
    for (let channel = 0; channel < channelCount; channel++) {
      const base = frame * height * width * channelCount + channel;
      let outputIndex = frame * outputPixelCount * channelCount + channel;
      for (let tap = 0; tap < offsets.length; tap += TAPS_PER_PIXEL, outputIndex += channelCount) {
        const top = weights[tap] * source[base + offsets[tap]] + weights[tap + 1] * source[base + offsets[tap + 1]];
        const bottom =
          weights[tap + 2] * source[base + offsets[tap + 2]] + weights[tap + 3] * source[base + offsets[tap + 3]];
        data[outputIndex] = top + bottom + 0.5;
      }
    }
  }
  return { dtype: "uint8", shape: [frameCount, height, outputWidth, channelCount], data };
}

/**
 * Samples a perspective transform that maps a trapezoid to the aligned frame, followed by the side crop.
 * The trapezoid's corners are on the frame's top and bottom edges, within the cropped columns.
 */
function samplePerspectiveWarp([, height, width]: Clip["shape"], random: Random): InverseWarp {
  const sideCropWidth = (width - getCroppedSize(height).width) / 2;
  function sampleEdge(): { left: number; length: number } {
    const left = random.integer(sideCropWidth);
    const right = width - sideCropWidth + random.integer(sideCropWidth);
    return { left, length: right - left };
  }
  const top = sampleEdge();
  const bottom = sampleEdge();
  return ({ x, y }) => {
    // The longer edge is nearer to the camera, so the source rows are spaced more widely toward it.
    const heightFraction = (y * top.length) / (y * top.length + (height - y) * bottom.length);
    const rowLeft = top.left + heightFraction * (bottom.left - top.left);
    const rowLength = top.length + heightFraction * (bottom.length - top.length);
    return { x: rowLeft + (rowLength * (x + sideCropWidth)) / width, y: heightFraction * height };
  };
}

/** Creates the warp that optionally flips a cropped frame horizontally, and then rotates it about its center. */
function createFlipRotateWarp(size: Size, flipped: boolean, degrees: number): InverseWarp {
  const center = { x: (size.width - 1) / 2, y: (size.height - 1) / 2 };
  const affine = computeCropToImageAffine({ ...size, center, degrees, flipped }, size);
  // The affine puts the crop's center at size / 2, which is half a pixel more than (size − 1) / 2.
  return ({ x, y }) => transformPoint(affine, { x: x + 0.5, y: y + 0.5 });
}

/** Flips a clip horizontally, in place. It gives the same pixels as `warpClip`, several times faster. */
function flipClip({ shape: [, , width, channelCount], data }: Clip): void {
  const rowLength = width * channelCount;
  for (let rowStart = 0; rowStart < data.length; rowStart += rowLength) {
    for (let channel = 0; channel < channelCount; channel++) {
      let right = rowStart + rowLength - channelCount + channel;
      for (let left = rowStart + channel; left < right; left += channelCount, right -= channelCount) {
        const intensity = data[left];
        data[left] = data[right];
        data[right] = intensity;
      }
    }
  }
}

/** Random erasing, in place: zeroes one rectangle in every frame of a cropped clip. Every sampled size fits. */
function eraseRandomRectangle({ shape, data }: Clip, random: Random): void {
  const [frameCount, outputHeight, outputWidth, channelCount] = shape;
  const outputPixelCount = outputWidth * outputHeight;
  const area = outputPixelCount * random.uniform(...ERASE_AREA_FRACTION_RANGE);
  const aspectRatio = random.uniform(...ERASE_ASPECT_RATIO_RANGE);
  const width = Math.round(Math.sqrt(area / aspectRatio));
  const height = Math.round(Math.sqrt(area * aspectRatio));
  const left = random.integer(outputWidth - width + 1);
  const top = random.integer(outputHeight - height + 1);
  for (let frame = 0; frame < frameCount; frame++) {
    for (let y = top; y < top + height; y++) {
      const firstPixel = frame * outputPixelCount + y * outputWidth + left;
      data.fill(0, firstPixel * channelCount, (firstPixel + width) * channelCount);
    }
  }
}

/** [T, 64, 64, C] → [T, 64, 44, C], or twice those sizes. All frames and channels use the same augmentation parameters. */
export function augmentClip(alignedClip: Clip, config: AugmentationConfig, random: Random): Clip {
  const croppedClip = random.bernoulli(config.perspectiveChance)
    ? warpClip(alignedClip, samplePerspectiveWarp(alignedClip.shape, random))
    : cropSilhouetteSides(alignedClip);
  const flipped = random.bernoulli(config.mirrorChance);
  const degrees = random.bernoulli(config.rotateChance) ? config.degrees * random.uniform(-1, 1) : 0;
  const size = getCroppedSize(alignedClip.shape[1]);
  const clip = degrees === 0 ? croppedClip : warpClip(croppedClip, createFlipRotateWarp(size, flipped, degrees));
  if (flipped && degrees === 0) flipClip(clip);
  if (random.bernoulli(config.eraseChance)) eraseRandomRectangle(clip, random);
  return clip;
}
