import type { ClipInput, PixelClipInput } from "../../core/card.js";
import type { Size } from "../../core/geometry.js";
import type { Pixels } from "../../core/image.js";
import { clamp, range } from "../../core/math.js";
import type { NdArray } from "../../core/ndarray.js";
import { encodePoseClip, hasPerson, type Pose } from "./keypoints.js";

/** One frame of a model's stream: an RGB or flow image, or a pose. */
export type StreamFrame = Pixels | Pose;

/** The frame rate at which video is decoded for pixel streams by default. */
export const DEFAULT_FRAME_RATE = 25;

/** Returns the frame rate that is assumed for images without timestamps. Keypoints use only some of a video's frames. */
export function getImageFrameRate({ stream, frameRate }: Pick<ClipInput, "stream" | "frameRate">): number {
  return stream === "keypoints" ? Math.max(DEFAULT_FRAME_RATE, frameRate) : frameRate;
}

/** The region that is cropped from every frame of a clip, in integer pixels. */
export interface CropRegion extends Size {
  readonly left: number;
  readonly top: number;
  readonly flipped?: boolean;
}

/** Returns the number of video frames that one clip covers. */
export function getClipSpan({ frames, stride }: Pick<ClipInput, "frames" | "stride">): number {
  return frames * stride;
}

/** Selects a clip from `frameCount` frames. `position` in [0, 1) sets its temporal offset. A short video is looped. */
export function selectClipFrameIndices(frameCount: number, input: ClipInput, position = 0.5): number[] {
  const { frames, stride, sampling } = input;
  if (sampling === "spread") return range(frames).map((i) => Math.floor(((i + position) * frameCount) / frames));
  const start = Math.floor(position * (Math.max(frameCount - getClipSpan(input), 0) + 1));
  return range(frames).map((i) => Math.floor(start + i * stride) % frameCount);
}

/** Returns the region of `frame` that is the center crop after scaling to `input.shortSide`. */
export function computeCenterCropRegion(frame: Size, input: PixelClipInput): CropRegion {
  const scale = Math.min(frame.width, frame.height) / input.shortSide;
  const width = Math.round(scale * input.width);
  const height = Math.round(scale * input.height);
  return { left: (frame.width - width) >> 1, top: (frame.height - height) >> 1, width, height };
}

/** Interpolation weights are fixed-point numbers with this many fractional bits. */
const WEIGHT_BITS = 11;
const WEIGHT_ONE = 1 << WEIGHT_BITS;
const ROUNDING_OFFSET = 1 << (2 * WEIGHT_BITS - 1);

/**
 * Computes the linear interpolation taps of one axis, [outputSize, 3]: the byte offsets of each output pixel's two source
 * pixels, and the fixed-point weight of the second. `byteStride` is the distance between source pixels on this axis.
 */
function computeLinearTaps(
  start: number,
  sourceSize: number,
  outputSize: number,
  byteStride: number,
  reversed = false,
): Int32Array {
  const taps = range(outputSize).map((index) => {
    const position = clamp(((index + 0.5) * sourceSize) / outputSize - 0.5, 0, sourceSize - 1);
    const lower = Math.floor(position);
    const upper = Math.ceil(position);
    return [(start + lower) * byteStride, (start + upper) * byteStride, Math.round((position - lower) * WEIGHT_ONE)];
  });
  return Int32Array.from((reversed ? taps.reverse() : taps).flat());
}

function resampleFrame({ data, channels }: Pixels, yTaps: Int32Array, xTaps: Int32Array, output: Uint8Array): void {
  for (let y = 0, outputOffset = 0; y < yTaps.length; y += 3) {
    const top = yTaps[y];
    const bottom = yTaps[y + 1];
    const yWeight = yTaps[y + 2];
    for (let x = 0; x < xTaps.length; x += 3) {
      const left = xTaps[x];
      const right = xTaps[x + 1];
      const xWeight = xTaps[x + 2];
      for (let k = 0; k < channels; k++) {
        const topValue = data[top + left + k] * (WEIGHT_ONE - xWeight) + data[top + right + k] * xWeight;
        const bottomValue = data[bottom + left + k] * (WEIGHT_ONE - xWeight) + data[bottom + right + k] * xWeight;
        const weightedSum = topValue * (WEIGHT_ONE - yWeight) + bottomValue * yWeight;
        output[outputOffset++] = (weightedSum + ROUNDING_OFFSET) >> (2 * WEIGHT_BITS);
      }
    }
  }
}

/** Crops `region` from each frame and resizes it bilinearly. Returns uint8 [T, H, W, C]. */
export function cropAndResizeClip(
  frames: readonly Pixels[],
  region: CropRegion,
  { width, height, stream }: ClipInput,
): NdArray<Uint8Array> {
  const [{ channels, width: frameWidth }] = frames;
  const yTaps = computeLinearTaps(region.top, region.height, height, frameWidth * channels);
  const xTaps = computeLinearTaps(region.left, region.width, width, channels, region.flipped);
  const frameBytes = height * width * channels;
  const data = new Uint8Array(frames.length * frameBytes);
  for (const [index, frame] of frames.entries()) resampleFrame(frame, yTaps, xTaps, data.subarray(index * frameBytes));
  // A horizontal flip negates the x channel of optical flow.
  if (stream === "flow" && region.flipped) for (let i = 0; i < data.length; i += 2) data[i] = 255 - data[i];
  return { dtype: "uint8", shape: [frames.length, height, width, channels], data };
}

/**
 * Returns the model input for the center clip of `frames`, which must be of the model's stream and at its frame rate.
 * Returns undefined for keypoints if the clip has no person.
 */
export function createCenterClip(frames: readonly StreamFrame[], input: ClipInput): NdArray | undefined {
  const clipFrames = selectClipFrameIndices(frames.length, input).map((index) => frames[index]);
  if (input.stream === "keypoints") {
    const poses = clipFrames as Pose[];
    return poses.some(hasPerson) ? encodePoseClip(poses, input) : undefined;
  }
  const images = clipFrames as Pixels[];
  return cropAndResizeClip(images, computeCenterCropRegion(images[0], input), input);
}
