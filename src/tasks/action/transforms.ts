import type { ActionCard, ClipInput, KeypointInput, PixelClipInput } from "../../core/card.js";
import type { Size } from "../../core/geometry.js";
import type { Pixels } from "../../core/image.js";
import type { NdArray } from "../../core/ndarray.js";
import { Random } from "../../core/random.js";
import {
  type CropRegion,
  computeCenterCropRegion,
  cropAndResizeClip,
  getClipSpan,
  selectClipFrameIndices,
} from "../../runtime/action/clips.js";
import { encodePoseClip, type Pose } from "../../runtime/action/keypoints.js";

export interface AugmentationConfig {
  /** The possible widths and heights of a crop, as fractions of the frame's short side. */
  readonly scales: readonly number[];
  /** The probability of a horizontal flip. The default is 0. */
  readonly mirrorChance?: number;
  /** The largest factor by which playback is sped up or slowed down. The default is 1. */
  readonly speed?: number;
  /** Keypoints: the largest rotation, in degrees. The default is 0. */
  readonly rotation?: number;
  /** Keypoints: the largest factor by which the width is stretched or compressed. The default is 1. */
  readonly stretch?: number;
  /** Keypoints: the probability that a joint is missing from a whole clip. The default is 0. */
  readonly jointDropChance?: number;
}

/** The augmentation of one clip. `seedKey` alone determines its start frame, its crop and its flip. */
export interface AugmentationParams extends AugmentationConfig {
  readonly seedKey: readonly (string | number)[];
}

/** A time range, as fractions of a video's length. */
export type RelativeRange = readonly [start: number, end: number];

/** Specifies one clip of a video: a random clip if `augmentation` is set, and otherwise the center clip. */
export interface ClipSpec<Input extends ClipInput = PixelClipInput> {
  readonly input: Input;
  /** The length of the whole video source, in frames. */
  readonly sourceFrameCount: number;
  readonly augmentation?: AugmentationParams;
  /** The range that contains the clip. The default is the whole video. */
  readonly relativeRange?: RelativeRange;
}

const createOffsetGrid = (offsets: number[]): number[][] => offsets.flatMap((x) => offsets.map((y) => [x, y]));
/** The 13 possible (x, y) offsets of a crop, in quarters of the difference between the frame size and the crop size. */
const CROP_OFFSETS = [...createOffsetGrid([0, 2, 4]), ...createOffsetGrid([1, 3])];

/**
 * Samples TSN's multi-scale crop (Wang et al., ECCV 2016). The same `random` state selects the same relative region
 * at any frame size.
 */
export function sampleCropRegion(
  frameSize: Size,
  inputSize: number,
  { scales, mirrorChance = 0 }: AugmentationConfig,
  random: Random,
): CropRegion {
  const shortSide = Math.min(frameSize.width, frameSize.height);
  const lengths = scales
    .map((scale) => Math.max(Math.floor(shortSide * scale), 1))
    .map((length) => (Math.abs(length - inputSize) < 3 ? inputSize : length));
  // The width and the height come from the same scale or from adjacent ones.
  const cropSizes = lengths.flatMap((width, index) =>
    lengths.slice(Math.max(index - 1, 0), index + 2).map((height) => [width, height]),
  );
  const [width, height] = cropSizes[random.integer(cropSizes.length)];
  const [xOffset, yOffset] = CROP_OFFSETS[random.integer(CROP_OFFSETS.length)];
  const left = xOffset * ((frameSize.width - width) >> 2);
  const top = yOffset * ((frameSize.height - height) >> 2);
  return { left, top, width, height, flipped: random.bernoulli(mirrorChance) };
}

/** Draws log-uniformly from [1 / maxFactor, maxFactor]. */
const sampleFactor = (maxFactor: number, random: Random): number => maxFactor ** random.uniform(-1, 1);

/** Returns the indices of the clip's frames in its video source. */
export function getClipFrameIndices(spec: ClipSpec<ClipInput>): number[] {
  const { input, sourceFrameCount, augmentation, relativeRange = [0, 1] } = spec;
  const startFrame = Math.floor(relativeRange[0] * sourceFrameCount);
  const endFrame = Math.ceil(relativeRange[1] * sourceFrameCount);
  const position = augmentation && new Random(...augmentation.seedKey, "start").uniform();
  const speed = augmentation?.speed
    ? sampleFactor(augmentation.speed, new Random(...augmentation.seedKey, "speed"))
    : 1;
  const frameIndices = selectClipFrameIndices(
    endFrame - startFrame,
    { ...input, stride: input.stride * speed },
    position,
  );
  return frameIndices.map((index) => startFrame + index);
}

/** Crops, flips and resizes the frames selected by `getClipFrameIndices`. Returns uint8 [T, H, W, C]. */
export function transformClipFrames(frames: readonly Pixels[], { input, augmentation }: ClipSpec): NdArray {
  const [firstFrame] = frames;
  const region = augmentation
    ? sampleCropRegion(firstFrame, input.width, augmentation, new Random(...augmentation.seedKey))
    : computeCenterCropRegion(firstFrame, input);
  return cropAndResizeClip(frames, region, input);
}

/** Applies one random flip, stretch, rotation and set of missing joints to all `poses` of a clip. */
export function augmentPoses(poses: readonly Pose[], input: KeypointInput, augmentation: AugmentationParams): Pose[] {
  const { seedKey, rotation = 0, stretch = 1, jointDropChance = 0 } = augmentation;
  const { joints, mirror: flipIndices } = input.skeleton;
  const random = new Random(...seedKey);
  // Only the flip of the crop is used, so that a keypoint view and a pixel view of one sample are flipped together.
  const { flipped } = sampleCropRegion(input, input.width, augmentation, random);
  const sourceJoints = flipped && flipIndices ? flipIndices : undefined;
  const xScale = (sourceJoints ? -1 : 1) * sampleFactor(stretch, random);
  const angle = (random.uniform(-rotation, rotation) * Math.PI) / 180;
  const [cosine, sine] = [Math.cos(angle), Math.sin(angle)];
  const isDropped = joints.map(() => random.bernoulli(jointDropChance));
  return poses.map((pose) =>
    pose.map((_, joint) => {
      const { x, y, score } = pose[sourceJoints?.[joint] ?? joint];
      return {
        x: cosine * xScale * x - sine * y,
        y: sine * xScale * x + cosine * y,
        score: isDropped[joint] ? 0 : score,
      };
    }),
  );
}

/** Augments and encodes the poses selected by `getClipFrameIndices`. Returns uint8 [T, 1, V, features]. */
export function transformClipPoses(
  poses: readonly Pose[],
  input: KeypointInput,
  augmentation?: AugmentationParams,
): NdArray {
  return encodePoseClip(augmentation ? augmentPoses(poses, input, augmentation) : poses, input);
}

/** Returns the teacher's view: the student's time range, at the teacher's size, frame rate, stride and stream. */
export function getTeacherView(teacher: ClipInput, student: ClipInput): ClipInput {
  if (student.sampling === "spread") return { ...teacher, sampling: "spread" };
  const durationSeconds = getClipSpan(student) / student.frameRate;
  const frameCount = Math.max(Math.round((durationSeconds * teacher.frameRate) / teacher.stride), 1);
  return { ...teacher, frames: frameCount, sampling: "consecutive" };
}

function formatClipGeometry(input: ClipInput): string {
  const { stream, width, shortSide, frameRate, frames, stride, sampling } = input;
  const poseSource = stream === "keypoints" ? [input.poseModel.fingerprint, ...input.skeleton.joints] : [];
  return [stream, width, shortSide, frameRate, frames, stride, sampling, ...poseSource].join("-");
}

/** Returns the batch key of the clips for `view`. Views with the same geometry share one key, and so one array. */
export function getClipsKey(view: ClipInput, student: ClipInput): string {
  const geometry = formatClipGeometry(view);
  return geometry === formatClipGeometry(student) ? "clips" : `clips-${geometry}`;
}

/** Returns the views of the student and of all teachers, by batch key. */
export function getBatchViews(
  student: ClipInput,
  teachers: readonly { card: ActionCard }[],
): Record<string, ClipInput> {
  const views = [...teachers.map(({ card }) => getTeacherView(card.input, student)), student];
  return Object.fromEntries(views.map((view) => [getClipsKey(view, student), view]));
}

/** The byte value that encodes zero flow. */
export const ZERO_FLOW_VALUE = 127.5;
/** The smallest flow, in byte values, that is scaled to full intensity. A higher gain would show only rounding noise. */
const MIN_DISPLAYED_FLOW_RANGE = 8;

function computeMaxFlowMagnitude({ data }: Pixels): number {
  return data.reduce((max, value) => Math.max(max, Math.abs(value - ZERO_FLOW_VALUE)), 0);
}

/**
 * Converts flow frames to RGB for display, and returns RGB frames unchanged. The x component is red and the y component
 * is green, both normalized by the largest magnitude. Zero flow is gray.
 */
export function toRgbFrames(frames: Pixels[]): Pixels[] {
  if (frames[0].channels === 3) return frames;
  const gain = 127 / Math.max(MIN_DISPLAYED_FLOW_RANGE, ...frames.map(computeMaxFlowMagnitude));
  return frames.map(({ width, height, data: flow }) => {
    const data = new Uint8Array(3 * width * height).fill(128);
    for (let pixel = 0; pixel < width * height; pixel++) {
      data[3 * pixel] = 128 + gain * (flow[2 * pixel] - ZERO_FLOW_VALUE);
      data[3 * pixel + 1] = 128 + gain * (flow[2 * pixel + 1] - ZERO_FLOW_VALUE);
    }
    return { width, height, channels: 3, data };
  });
}
