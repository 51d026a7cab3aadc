// The conventions by which a pose model's output encodes keypoints.

import type { PoseCard } from "../../core/card.js";
import { type Box, computeCropToImageAffine, type Point, type Size, transformPoint } from "../../core/geometry.js";
import { clamp, range, sum } from "../../core/math.js";
import { type NdArray, unstackArray } from "../../core/ndarray.js";
import type { Keypoint } from "./skeleton.js";

/** One person's heatmaps, [joints, height, width]. */
export type Heatmaps = NdArray<Float32Array>;

/** Converts one person's model output to keypoints. */
export interface KeypointCodec {
  /** Returns the keypoints in the image that `crop` was extracted from. A score of 1 is full confidence. */
  decode(output: NdArray<Float32Array>, crop: Box): Keypoint[];
  /** The flip test: merges `output` with the output for the horizontally flipped crop. */
  mergeFlipped(
    output: NdArray<Float32Array>,
    flippedOutput: NdArray<Float32Array>,
    flipIndices: readonly number[],
  ): NdArray<Float32Array>;
}

/** Returns the number of input pixels per heatmap pixel along `axis`, on which the heatmap has `heatmapSize` pixels. */
export function getHeatmapStride(
  { input, udp }: Pick<PoseCard, "input" | "udp">,
  axis: keyof Size,
  heatmapSize: number,
): number {
  return udp ? (input[axis] - 1) / (heatmapSize - 1) : input[axis] / heatmapSize;
}

/**
 * Averages `heatmaps` with the heatmaps of the horizontally flipped crop, after flipping those back, swapping joints by
 * `flipIndices`, and shifting them right by `columnShift` (0 to 1), the misalignment that flipping back leaves.
 */
export function averageFlipTest(
  heatmaps: Heatmaps,
  flippedHeatmaps: Heatmaps,
  flipIndices: readonly number[],
  columnShift = 1,
): Heatmaps {
  const [jointCount, height, width] = heatmaps.shape;
  const data = new Float32Array(heatmaps.data.length);
  for (let joint = 0; joint < jointCount; joint++) {
    for (let y = 0; y < height; y++) {
      const rowOffset = (joint * height + y) * width;
      const flippedRowOffset = (flipIndices[joint] * height + y) * width;
      for (let x = 0; x < width; x++) {
        const unshifted = flippedHeatmaps.data[flippedRowOffset + width - 1 - x];
        const shifted = flippedHeatmaps.data[flippedRowOffset + width - Math.max(x, 1)];
        data[rowOffset + x] =
          (heatmaps.data[rowOffset + x] + (1 - columnShift) * unshifted + columnShift * shifted) / 2;
      }
    }
  }
  return { ...heatmaps, data };
}

/** Returns the argmax of `heatmap`. Ties resolve to the lowest index. */
export function findPeakIndex(heatmap: Float32Array): number {
  let peakIndex = 0;
  for (let i = 1; i < heatmap.length; i++) if (heatmap[i] > heatmap[peakIndex]) peakIndex = i;
  return peakIndex;
}

/** MSRA decoding: takes each heatmap's peak, shifts it a quarter pixel towards its higher neighbors, and maps it to image coordinates. */
export function decodeHeatmaps({ shape, data }: Heatmaps, crop: Box): Keypoint[] {
  const [jointCount, height, width] = shape;
  const heatmapToImage = computeCropToImageAffine(crop, { width, height });
  return range(jointCount).map((joint) => {
    const heatmap = data.subarray(joint * height * width, (joint + 1) * height * width);
    const peakIndex = findPeakIndex(heatmap);
    const score = heatmap[peakIndex];
    let x = score > 0 ? peakIndex % width : 0;
    let y = score > 0 ? Math.floor(peakIndex / width) : 0;
    if (x > 1 && x < width - 1 && y > 1 && y < height - 1) {
      x += Math.sign(heatmap[peakIndex + 1] - heatmap[peakIndex - 1]) / 4;
      y += Math.sign(heatmap[peakIndex + width] - heatmap[peakIndex - width]) / 4;
    }
    return { ...transformPoint(heatmapToImage, { x, y }), score };
  });
}

// The Gaussian blur and the clamp range match the ViTPose post-processing of the transformers library.
const BLUR_RADIUS = 5;
const BLUR_SIGMA = 0.8;
const BLUR_KERNEL = range(2 * BLUR_RADIUS + 1).map((tap) =>
  Math.exp(-((tap - BLUR_RADIUS) ** 2) / (2 * BLUR_SIGMA ** 2)),
);
const BLUR_KERNEL_SUM_2D = sum(BLUR_KERNEL) ** 2;
const BLURRED_VALUE_RANGE = [0.001, 50] as const;

/** Maps `index` into [0, size) by symmetric padding. */
function reflectIndex(index: number, size: number): number {
  return clamp(index < 0 ? -1 - index : Math.min(index, 2 * size - 1 - index), 0, size - 1);
}

/** DARK refinement (Zhang et al.): one Newton step from `peak` on the logarithm of one blurred heatmap [H, W]. */
function refineKeypointDark({ shape: [height, width], data }: NdArray<Float32Array>, peak: Point): Point {
  const computeLogValue = (offsetX: number, offsetY: number): number => {
    const x = clamp(peak.x + offsetX, 0, width - 1);
    const y = clamp(peak.y + offsetY, 0, height - 1);
    let blurred = 0;
    for (let i = 0; i < BLUR_KERNEL.length; i++) {
      const rowOffset = reflectIndex(y + i - BLUR_RADIUS, height) * width;
      for (let j = 0; j < BLUR_KERNEL.length; j++) {
        blurred += BLUR_KERNEL[i] * BLUR_KERNEL[j] * data[rowOffset + reflectIndex(x + j - BLUR_RADIUS, width)];
      }
    }
    return Math.log(clamp(blurred / BLUR_KERNEL_SUM_2D, ...BLURRED_VALUE_RANGE));
  };
  const center = computeLogValue(0, 0);
  const right = computeLogValue(1, 0);
  const left = computeLogValue(-1, 0);
  const bottom = computeLogValue(0, 1);
  const top = computeLogValue(0, -1);
  const dx = (right - left) / 2;
  const dy = (bottom - top) / 2;
  const dxx = right - 2 * center + left;
  const dyy = bottom - 2 * center + top;
  const dxy = (computeLogValue(1, 1) + computeLogValue(-1, -1) - 2 * center - dxx - dyy) / 2;
  const determinant = dxx * dyy - dxy ** 2;
  if (determinant === 0) return peak;
  return { x: peak.x - (dyy * dx - dxy * dy) / determinant, y: peak.y - (dxx * dy - dxy * dx) / determinant };
}

/** Decodes the heatmaps of a model whose card sets `udp` (unbiased data processing) to image coordinates. */
export function decodeUdpHeatmaps(heatmaps: Heatmaps, crop: Box, card: PoseCard): Keypoint[] {
  const [, height, width] = heatmaps.shape;
  const cropToImage = computeCropToImageAffine(crop, card.input);
  return unstackArray(heatmaps).map((heatmap) => {
    const peakIndex = findPeakIndex(heatmap.data);
    const { x, y } = refineKeypointDark(heatmap, { x: peakIndex % width, y: Math.floor(peakIndex / width) });
    const cropPoint = {
      x: x * getHeatmapStride(card, "width", width),
      y: y * getHeatmapStride(card, "height", height),
    };
    return { ...transformPoint(cropToImage, cropPoint), score: heatmap.data[peakIndex] };
  });
}

const MEAN_SHIFT_ITERATIONS = 6;
/** The standard deviation of the mean shift's Gaussian window, as a fraction of the heatmap's longer side. */
const MEAN_SHIFT_BANDWIDTH = 1.5 / 32;

/**
 * Moves `start` to the nearest mode of one smoothed heatmap [H, W], by mean shift on its squared values. Unlike a fit
 * at the argmax, the result varies continuously with the heatmap, also when the peak is a flat ridge along a limb.
 */
function findHeatmapMode({ shape: [height, width], data }: NdArray<Float32Array>, start: Point): Point {
  const bandwidth = MEAN_SHIFT_BANDWIDTH * Math.max(width, height, 32);
  const radius = 3 * bandwidth;
  const columnWeights = new Float64Array(width);
  let { x: modeX, y: modeY } = start;
  for (let iteration = 0; iteration < MEAN_SHIFT_ITERATIONS; iteration++) {
    const left = Math.max(0, Math.ceil(modeX - radius));
    const right = Math.min(width - 1, modeX + radius);
    for (let x = left; x <= right; x++) columnWeights[x] = Math.exp(-0.5 * ((x - modeX) / bandwidth) ** 2);
    let weightSum = 0;
    let xSum = 0;
    let ySum = 0;
    for (let y = Math.max(0, Math.ceil(modeY - radius)); y <= Math.min(height - 1, modeY + radius); y++) {
      const rowWeight = Math.exp(-0.5 * ((y - modeY) / bandwidth) ** 2);
      for (let x = left; x <= right; x++) {
        const value = Math.max(0, data[y * width + x]);
        const weight = rowWeight * columnWeights[x] * value * value;
        weightSum += weight;
        xSum += weight * x;
        ySum += weight * y;
      }
    }
    if (!(weightSum > 0)) break;
    modeX = xSum / weightSum;
    modeY = ySum / weightSum;
  }
  return { x: modeX, y: modeY };
}

/** Decodes heatmaps whose targets were centered on the unrounded keypoints, to image coordinates. */
function decodeSubpixelHeatmaps(heatmaps: Heatmaps, crop: Box): Keypoint[] {
  const [, height, width] = heatmaps.shape;
  const heatmapToImage = computeCropToImageAffine(crop, { width, height });
  return unstackArray(heatmaps).map((heatmap) => {
    const peakIndex = findPeakIndex(heatmap.data);
    const mode = findHeatmapMode(heatmap, { x: peakIndex % width, y: Math.floor(peakIndex / width) });
    return { ...transformPoint(heatmapToImage, mode), score: heatmap.data[peakIndex] };
  });
}

/** Creates the codec of heatmaps [K, h, w]. `getColumnShift` maps their width to `averageFlipTest`'s `columnShift`. */
function createHeatmapCodec(
  card: PoseCard,
  decode: (heatmaps: Heatmaps, crop: Box, card: PoseCard) => Keypoint[],
  getColumnShift: (heatmapWidth: number) => number,
): KeypointCodec {
  const { peak = 1 } = card;
  return {
    decode: (heatmaps, crop) =>
      decode(heatmaps, crop, card).map((keypoint) => ({ ...keypoint, score: keypoint.score / peak })),
    mergeFlipped: (heatmaps, flippedHeatmaps, flipIndices) =>
      averageFlipTest(heatmaps, flippedHeatmaps, flipIndices, getColumnShift(heatmaps.shape[2])),
  };
}

/** The flip test averages two predictions of a keypoint only within this fraction of the input's longer side. */
const MAX_FLIP_DISTANCE = 0.06;

/** Creates the codec of keypoints [K, 3]: x and y in pixels of the model's input, and a score. */
function createCoordinateCodec({ input }: PoseCard): KeypointCodec {
  const maxDistance = MAX_FLIP_DISTANCE * Math.max(input.width, input.height);
  return {
    decode(output, crop) {
      const cropToImage = computeCropToImageAffine(crop, input);
      return unstackArray(output).map(({ data: [x, y, score] }) => ({
        ...transformPoint(cropToImage, { x, y }),
        score,
      }));
    },
    mergeFlipped(output, flippedOutput, flipIndices) {
      const merged = flipIndices.flatMap((flipIndex, joint) => {
        const [x, y, score] = output.data.subarray(3 * joint);
        const [flippedX, otherY, otherScore] = flippedOutput.data.subarray(3 * flipIndex);
        const otherX = input.width - 1 - flippedX;
        // The midpoint of two distant predictions is on neither limb, so the more confident one is kept.
        const otherWeight = Math.hypot(otherX - x, otherY - y) <= maxDistance ? 0.5 : Number(otherScore > score);
        return [x + otherWeight * (otherX - x), y + otherWeight * (otherY - y), (score + otherScore) / 2];
      });
      return { ...output, data: Float32Array.from(merged) };
    },
  };
}

/** Returns the codec of the model that `card` describes. */
export function getKeypointCodec(card: PoseCard): KeypointCodec {
  switch (card.codec) {
    case "keypoints":
      return createCoordinateCodec(card);
    case "subpixel":
      return createHeatmapCodec(card, decodeSubpixelHeatmaps, (width) => 1 - width / card.input.width);
    case undefined:
      return card.udp
        ? createHeatmapCodec(card, decodeUdpHeatmaps, () => 0)
        : createHeatmapCodec(card, decodeHeatmaps, () => 1);
  }
}
