import {
  boundingBox,
  computeDistance,
  type PersonBox,
  type Point,
  type Rectangle,
  scaleBox,
  toRectangle,
  translateRectangle,
} from "../../core/geometry.js";
import { clamp, median } from "../../core/math.js";
import { isPoseConfident } from "./estimator.js";
import { isKeypointConfident, type Keypoint } from "./skeleton.js";

const ZERO_VECTOR: Point = { x: 0, y: 0 };

/** The One Euro filter's cutoff frequency for a stationary point. */
const MIN_CUTOFF_HZ = 1;
/** The filter's beta: the cutoff increase, in hertz, per body length per second of speed. */
const CUTOFF_SPEED_COEFFICIENT = 12;
const VELOCITY_CUTOFF_HZ = 1;

function applyLowPass(previous: Point, current: Point, cutoffHz: number, elapsedSeconds: number): Point {
  const alpha = 1 / (1 + 1 / (2 * Math.PI * cutoffHz * elapsedSeconds));
  return { x: previous.x + alpha * (current.x - previous.x), y: previous.y + alpha * (current.y - previous.y) };
}

/** The One Euro filter (Casiez, Roussel and Vogel, 2012): a low-pass filter whose cutoff increases with speed. */
class OneEuroFilter {
  #position: Point;
  #velocity = ZERO_VECTOR;

  constructor(initialPosition: Point) {
    this.#position = initialPosition;
  }

  /** Returns the smoothed `point`. Speed is divided by `bodyLength`, which makes the filter scale-invariant. */
  update(point: Point, elapsedSeconds: number, bodyLength: number): Point {
    if (!(elapsedSeconds > 0)) return this.#position;
    const velocity = {
      x: (point.x - this.#position.x) / elapsedSeconds,
      y: (point.y - this.#position.y) / elapsedSeconds,
    };
    this.#velocity = applyLowPass(this.#velocity, velocity, VELOCITY_CUTOFF_HZ, elapsedSeconds);
    const speed = computeDistance(this.#velocity, ZERO_VECTOR);
    const cutoffHz = MIN_CUTOFF_HZ + (CUTOFF_SPEED_COEFFICIENT * speed) / bodyLength;
    this.#position = applyLowPass(this.#position, point, cutoffHz, elapsedSeconds);
    return this.#position;
  }
}

/** The size of a person's box relative to the bounding box of their keypoints. */
const BOX_PADDING_FACTOR = 1.1;
/** A box follows the keypoints' translation immediately, but is refitted slowly, so an outlier cannot inflate it. */
const BOX_FIT_TIME_CONSTANT_SECONDS = 1;
const VELOCITY_TIME_CONSTANT_SECONDS = 0.3;
/** A sprinter's speed, in body lengths per second. A faster displacement is a prediction error, and is clamped. */
const MAX_SPEED = 6;
/** How long two confident keypoints suffice to continue a track. It exceeds the detection interval. */
const LOW_CONFIDENCE_TIMEOUT_SECONDS = 1.5;

export function getBodyLength({ width, height }: Rectangle): number {
  return Math.max(width, height);
}

/** Applies one step of an exponential moving average to each field of `target`. */
function updateMovingAverage<T extends Record<keyof T, number>>(
  average: T,
  target: T,
  elapsedSeconds: number,
  timeConstant: number,
): T {
  const weight = 1 - Math.exp(-elapsedSeconds / timeConstant);
  const keys = Object.keys(target) as (keyof T)[];
  return Object.fromEntries(keys.map((key) => [key, average[key] + weight * (target[key] - average[key])])) as T;
}

/** Computes the median displacement of the keypoints that are confident in both poses, clamped on each axis. */
function computeMedianShift(previous: readonly Keypoint[], current: readonly Keypoint[], maxShift: number): Point {
  const joints = [...previous.keys()].filter(
    (joint) => isKeypointConfident(previous[joint]) && isKeypointConfident(current[joint]),
  );
  if (joints.length === 0) return ZERO_VECTOR;
  const computeAxisShift = (axis: keyof Point): number =>
    clamp(median(joints.map((joint) => current[joint][axis] - previous[joint][axis])), -maxShift, maxShift);
  return { x: computeAxisShift("x"), y: computeAxisShift("y") };
}

/** Returns the box of the confident keypoints of `pose`, or of all of them if fewer than two are confident. */
export function computePoseBox(pose: readonly Keypoint[]): Rectangle {
  const keypoints = pose.filter(isKeypointConfident);
  return toRectangle(scaleBox(boundingBox(keypoints.length > 1 ? keypoints : pose), BOX_PADDING_FACTOR));
}

/** Moves `box` towards the padded bounding box of the confident keypoints of `pose`. */
function fitBoxToPose(box: PersonBox, pose: readonly Keypoint[], elapsedSeconds: number): PersonBox {
  // The bounding box of only a few keypoints is a poor estimate, so it gets less weight.
  const weight = (pose.filter(isKeypointConfident).length / pose.length) ** 2;
  return {
    ...box,
    ...updateMovingAverage(box, computePoseBox(pose), weight * elapsedSeconds, BOX_FIT_TIME_CONSTANT_SECONDS),
  };
}

/** A pose that continues `track` in the current frame. `detectedBox` is present if it replaces the track's box. */
export interface Observation {
  readonly track: Track;
  readonly pose: readonly Keypoint[];
  readonly detectedBox?: PersonBox;
}

/** The state of one tracked person. Times are in seconds. */
export class Track {
  /** The ID is assigned at the first update. */
  id?: number;
  /** Whether the track was updated in the previous frame. */
  isVisible = false;
  /** The number of consecutive detector runs in which no detection matched this track. */
  missCount = 0;
  /** The unsmoothed pose of the last update. */
  pose: readonly Keypoint[] = [];
  #lastConfidentTime = -Infinity;
  #filters: OneEuroFilter[] = [];
  #velocity = ZERO_VECTOR;

  constructor(
    public box: PersonBox,
    public lastUpdateTime: number,
  ) {}

  /** Extrapolates the box to `time` at constant velocity, also during occlusion. */
  predictBox(time: number): PersonBox {
    return translateRectangle(this.box, this.#velocity, time - this.lastUpdateTime);
  }

  /** Tests whether `pose`, which was estimated in the predicted box, is confident enough to continue the track. */
  canContinue(pose: readonly Keypoint[], time: number): boolean {
    const acceptsPartialPose = this.missCount === 0 && time - this.#lastConfidentTime < LOW_CONFIDENCE_TIMEOUT_SECONDS;
    return isPoseConfident(pose) || (acceptsPartialPose && pose.filter(isKeypointConfident).length > 1);
  }

  /** Updates the track with `pose`, and with `detectedBox` if a detection matched it. Returns the smoothed pose. */
  update(pose: readonly Keypoint[], time: number, detectedBox?: PersonBox): Keypoint[] {
    const elapsedSeconds = time - this.lastUpdateTime;
    const shift = computeMedianShift(this.pose, pose, MAX_SPEED * getBodyLength(this.box) * elapsedSeconds);
    this.box = detectedBox ?? fitBoxToPose(translateRectangle(this.box, shift), pose, elapsedSeconds);
    if (detectedBox || isPoseConfident(pose)) this.#lastConfidentTime = time;
    if (elapsedSeconds > 0) {
      const velocity = { x: shift.x / elapsedSeconds, y: shift.y / elapsedSeconds };
      this.#velocity = updateMovingAverage(this.#velocity, velocity, elapsedSeconds, VELOCITY_TIME_CONSTANT_SECONDS);
    }
    // The position of a low-confidence keypoint is arbitrary, so its filter is reset.
    this.#filters = pose.map((keypoint, joint) =>
      this.isVisible && isKeypointConfident(this.pose[joint]) ? this.#filters[joint] : new OneEuroFilter(keypoint),
    );
    this.pose = pose;
    this.lastUpdateTime = time;
    this.isVisible = true;
    const bodyLength = getBodyLength(this.box);
    return pose.map((keypoint, joint) => ({
      ...keypoint,
      ...this.#filters[joint].update(keypoint, elapsedSeconds, bodyLength),
    }));
  }
}
