// Converts poses to feature vectors that do not depend on the person's position and size, or on left/right labels.

import type { Point } from "../../core/geometry.js";
import { clamp, mean, median, range } from "../../core/math.js";
import type { Person } from "../pose/estimator.js";
import { inferFlippedJoints } from "../pose/skeleton.js";

/** The decay of the vertical displacement. It retains a jump, and removes a slow tilt of the camera. */
const BOUNCE_TIME_CONSTANT_SECONDS = 0.3;
/** The vertical displacement is one feature that stands for every joint, so it is weighted up. */
const BOUNCE_WEIGHT = 1.5;
/** A standing body's length over the root mean square distance of its keypoints from their centroid, roughly. */
const BODY_LENGTH_PER_RADIUS = 3;
/** This is above the usual threshold, because a model's guesses of a hidden joint flicker around that. */
const MIN_KEYPOINT_SCORE = 0.25;
/** At a lower frame rate, a median filter would remove the peaks of a fast movement. */
const MAX_MEDIAN_INTERVAL_SECONDS = 1 / 14;
const AXES = ["x", "y"] as const;

/** The whole body's recent vertical displacement, followed by the features of its shape. The unit is a body length. */
export type Features = readonly number[];

export const getBounce = (features: Features): number => features[0];

/** Returns the unit vector of the vertical displacement, with as many entries as `features`. */
export function getBounceDirection(features: Features): Features {
  return features.map((_, index) => Number(index === 0));
}

/** Returns the length of the part of `features` that describes the body's shape, which camera motion does not change. */
export function computeShapeNorm(features: Features): number {
  return Math.hypot(...features.slice(1));
}

export class PoseFeatureExtractor {
  /** Each left/right pair of joints. A joint on the midline is paired with itself. */
  readonly #jointPairs: (readonly [number, number])[];
  #points: readonly Point[];
  #time: number;
  #bounce = 0;
  #recentFeatures: Features[] = [];

  constructor(keypoints: Person["keypoints"], time: number) {
    const flipIndices = inferFlippedJoints(keypoints.map(({ name }) => name));
    this.#jointPairs = flipIndices
      .map((flipIndex, joint) => [joint, flipIndex < 0 ? joint : flipIndex] as const)
      .filter(([joint, opposite]) => joint <= opposite);
    this.#points = keypoints;
    this.#time = time;
  }

  /** Returns undefined if none of `keypoints` is confident, or if they all coincide. */
  next(keypoints: Person["keypoints"], time: number): Features | undefined {
    const joints = range(keypoints.length).filter((joint) => keypoints[joint].score >= MIN_KEYPOINT_SCORE);
    if (joints.length === 0) return undefined;
    const elapsedSeconds = time - this.#time;
    const [shiftX, shiftY] = AXES.map((axis) =>
      median(joints.map((joint) => keypoints[joint][axis] - this.#points[joint][axis])),
    );
    // An ignored keypoint moves with the rest of the body.
    const points = this.#points.map(({ x, y }, joint) =>
      joints.includes(joint) ? keypoints[joint] : { x: x + shiftX, y: y + shiftY },
    );
    const center = { x: mean(points.map(({ x }) => x)), y: mean(points.map(({ y }) => y)) };
    const radius = Math.sqrt(mean(points.map(({ x, y }) => (x - center.x) ** 2 + (y - center.y) ** 2)));
    if (!(radius > 0)) return undefined;
    const bodyLength = BODY_LENGTH_PER_RADIUS * radius;
    this.#bounce = this.#bounce * Math.exp(-elapsedSeconds / BOUNCE_TIME_CONSTANT_SECONDS) + shiftY / bodyLength;
    this.#points = points;
    this.#time = time;

    // A pair's midpoint and half-width are the same if a model swaps its sides, or if the other side is exercised.
    const features = [BOUNCE_WEIGHT * this.#bounce];
    for (const [joint, opposite] of this.#jointPairs) {
      for (const axis of AXES) {
        const [a, b] = [points[joint][axis], points[opposite][axis]];
        features.push(((a + b) / 2 - center[axis]) / bodyLength, Math.abs(a - b) / 2 / bodyLength);
      }
    }
    // The median of three frames ignores a single-frame outlier.
    const [older = features, previous = older] = this.#recentFeatures;
    this.#recentFeatures = [previous, features];
    if (elapsedSeconds > MAX_MEDIAN_INTERVAL_SECONDS) return features;
    return features.map((value, i) => clamp(value, Math.min(older[i], previous[i]), Math.max(older[i], previous[i])));
  }
}
