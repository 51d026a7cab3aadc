import type { Size } from "../../core/geometry.js";
import { bicubicFilter, type GrayFrame, resizePlane, sliceColumns, trimBlankRows } from "../../core/image.js";
import { type NdArray, stackArrays } from "../../core/ndarray.js";

/** The size at which aligned silhouettes are stored, for a model with an input of GAIT_INPUT_SIZE. */
export const ALIGNED_SILHOUETTE_SIZE: Size = { width: 64, height: 64 };

/** Returns the size of a model's input, which is the center crop of a square aligned silhouette of `height`. */
export function getCroppedSize(height: number): Size {
  return { width: (44 * height) / 64, height };
}

/** The input size of most gait models, and of every new one. */
export const GAIT_INPUT_SIZE = getCroppedSize(ALIGNED_SILHOUETTE_SIZE.height);
/** The input sizes of published models. */
export const GAIT_INPUT_SIZES: readonly Size[] = [GAIT_INPUT_SIZE, getCroppedSize(128)];

/** A frame whose intensities sum to at most this value, about 39 white pixels, is blank. */
const MAX_BLANK_INTENSITY_SUM = 10_000;

export function isLossyImagePath(path: string): boolean {
  return /\.(jpe?g|webp|avif|heic)$/i.test(path);
}

/** Rescales a mask of 0 and 1 to 0 and 255. Any other frame is returned unchanged. */
export function rescaleBinaryMask(frame: GrayFrame): GrayFrame {
  for (let i = 0; i < frame.data.length; i++) if (frame.data[i] > 1) return frame;
  return { ...frame, data: frame.data.map((intensity) => 255 * intensity) };
}

/** Distinguishes a white-on-black silhouette from a photograph or a black-on-white silhouette, by its histogram. */
export function isLikelySilhouette({ data }: GrayFrame): boolean {
  let blackCount = 0;
  let grayCount = 0;
  for (let i = 0; i < data.length; i++) {
    if (data[i] < 32) blackCount++;
    else if (data[i] < 224) grayCount++;
  }
  return blackCount > 0.2 * data.length && grayCount < 0.35 * data.length;
}

function sumIntensities(intensities: Uint8Array): number {
  let total = 0;
  for (let i = 0; i < intensities.length; i++) total += intensities[i];
  return total;
}

/** Returns the first column at which the cumulative intensity exceeds half of the total, or 0 if there is none. */
function findMedianColumn({ data, width, height }: GrayFrame): number {
  const halfTotal = sumIntensities(data) / 2;
  for (let x = 0, cumulativeSum = 0; x < width; x++) {
    for (let y = 0; y < height; y++) cumulativeSum += data[y * width + x];
    if (cumulativeSum > halfTotal) return x;
  }
  return 0;
}

/**
 * OpenGait's alignment: scales the body to `height` and centers its median column. Returns [height, height], or null if
 * the frame is blank.
 */
export function alignSilhouette(frame: GrayFrame, height = GAIT_INPUT_SIZE.height): Uint8Array | null {
  const mask = rescaleBinaryMask(frame);
  if (sumIntensities(mask.data) <= MAX_BLANK_INTENSITY_SUM) return null;
  const body = trimBlankRows(mask);
  const scaledSize = { width: Math.floor((height * body.width) / body.height), height };
  const scaledBody = { ...scaledSize, data: resizePlane(body, scaledSize, bicubicFilter) };
  const centerColumn = findMedianColumn(scaledBody);
  return centerColumn === 0 ? null : sliceColumns(scaledBody, centerColumn - height / 2, height);
}

/** Stacks aligned silhouettes into uint8 [T, H, H, 1]. */
export function stackSilhouettes(frames: readonly Uint8Array[]): NdArray<Uint8Array> {
  const height = Math.sqrt(frames[0].length);
  return stackArrays(frames.map((data) => ({ dtype: "uint8", shape: [height, height, 1], data })));
}

/** Center-crops aligned silhouettes: [T, 64, 64, C] → [T, 64, 44, C], or twice those sizes. */
export function cropSilhouetteSides({
  shape: [frameCount, height, width, channels],
  data,
}: NdArray<Uint8Array>): NdArray<Uint8Array> {
  const { width: croppedWidth } = getCroppedSize(height);
  const flattened = { width: width * channels, height: frameCount * height, data };
  return {
    dtype: "uint8",
    shape: [frameCount, height, croppedWidth, channels],
    data: sliceColumns(flattened, ((width - croppedWidth) / 2) * channels, croppedWidth * channels),
  };
}
