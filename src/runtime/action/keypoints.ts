// The keypoint stream: video frames → the main person's poses → the input of an action model.

import type { KeypointInput, PoseCard } from "../../core/card.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import { computeDistance, type Point } from "../../core/geometry.js";
import type { Frames, Pixels } from "../../core/image.js";
import { mean, median, range } from "../../core/math.js";
import type { NdArray } from "../../core/ndarray.js";
import { findJointIndices, type Keypoint, type Skeleton } from "../pose/skeleton.js";
import type { TrackOptions } from "../pose/tracker.js";

/** The keypoints of one frame, in the order of the model's skeleton. It is empty if the frame has no person. */
export type Pose = readonly Keypoint[];

/** Returns, for each joint of `input`, its index in the pose model's skeleton, or −1 if that lacks it. */
function findPoseJointIndices({ skeleton }: KeypointInput, poseCard: PoseCard): number[] {
  return findJointIndices(skeleton.joints, poseCard.skeleton.joints);
}

/** Throws unless the pose model called `poseModelName` predicts every joint of `input`. */
export function assertSkeletonMatches(input: KeypointInput, poseCard: PoseCard, poseModelName: string): void {
  const jointIndices = findPoseJointIndices(input, poseCard);
  const missingJoints = input.skeleton.joints.filter((_, joint) => jointIndices[joint] < 0);
  if (missingJoints.length === 0) return;
  throw new UserError(
    `${poseModelName}: its skeleton lacks ${formatTruncatedList(missingJoints)}, which the action model requires. ` +
      `Use the pose model that it was trained with, ${input.poseModel.source}.`,
  );
}

/** Returns the pose model that `input` was trained with, or else the first that has its joints. */
export function findPoseModel<Candidate extends { readonly card: PoseCard; readonly fingerprint: string }>(
  input: KeypointInput,
  candidates: readonly Candidate[],
): Candidate | undefined {
  const matches = candidates.filter(({ card }) => !findPoseJointIndices(input, card).includes(-1));
  return matches.find(({ fingerprint }) => fingerprint === input.poseModel.fingerprint) ?? matches.at(0);
}

/** These are lower than the tracker's defaults, because a poor pose is more useful to a classifier than none. */
const PRESENCE_THRESHOLDS = { minDetectionScore: 0.3, minTrackingScore: 0.15 };
/** The maximum number of model runs in a frame of a recording while nobody is tracked. */
const RECORDED_SEARCH_CROP_COUNT = 4;

/** A pose model, as the keypoint stream uses it. */
export interface PoseSource {
  readonly card: PoseCard;
  track(options: TrackOptions): { next(frame: Pixels, seconds: number): Promise<readonly { keypoints: Pose }[]> };
}

/**
 * Tracks the main person through `frames`, which are at `input.frameRate`, and yields one pose for each frame. Live
 * video gets one model run a frame, so it may take a few frames to find the person.
 */
export async function* generatePoses(
  frames: Frames,
  poseSource: PoseSource,
  input: KeypointInput,
  { isLive = false } = {},
): AsyncGenerator<Pose> {
  const jointIndices = findPoseJointIndices(input, poseSource.card);
  // Smoothing would attenuate fast movements at the low frame rate of this stream.
  const tracker = poseSource.track({
    smooth: false,
    searchCropCount: isLive ? 1 : RECORDED_SEARCH_CROP_COUNT,
    ...PRESENCE_THRESHOLDS,
  });
  let frameCount = 0;
  let previousFrame: Pixels | undefined;
  let pose: Pose = [];
  for await (const frame of frames) {
    // A source that is slower than the model's frame rate repeats its frames.
    if (frame !== previousFrame) {
      const person = (await tracker.next(frame, frameCount / input.frameRate)).at(0);
      pose = person ? jointIndices.map((index) => person.keypoints[index]) : [];
    }
    previousFrame = frame;
    frameCount++;
    yield pose;
  }
}

/** Returns each joint's parent in a spanning forest of the limbs, rooted at its most central joints. A root has −1. */
export function computeParentJoints({ joints, limbs }: Skeleton): number[] {
  const listNeighbors = (joint: number): number[] =>
    limbs.flatMap(([from, to]) => (from === joint ? [to] : to === joint ? [from] : []));
  const neighbors = range(joints.length).map(listNeighbors);
  const trees = range(joints.length).map((root) => {
    // A Map's iterator visits the entries that are added during iteration, so this is a breadth-first search.
    const nodes = new Map([[root, { parent: -1, depth: 0 }]]);
    for (const [joint, { depth }] of nodes) {
      for (const neighbor of neighbors[joint]) {
        if (!nodes.has(neighbor)) nodes.set(neighbor, { parent: joint, depth: depth + 1 });
      }
    }
    return { nodes, meanDepth: mean([...nodes.values()].map(({ depth }) => depth)) };
  });
  const centralTrees = trees.toSorted((a, b) => a.meanDepth - b.meanDepth);
  return range(joints.length).map(
    (joint) => centralTrees.find(({ nodes }) => nodes.has(joint))?.nodes.get(joint)?.parent ?? -1,
  );
}

/** This is lower than the threshold for display, because an uncertain keypoint still helps a classifier. */
const MIN_KEYPOINT_SCORE = 0.1;
const MIN_KEYPOINT_COUNT = 2;

const isPresent = (keypoint?: Keypoint): keypoint is Keypoint =>
  keypoint !== undefined && keypoint.score >= MIN_KEYPOINT_SCORE && Number.isFinite(keypoint.x + keypoint.y);

/** Whether `pose` has enough keypoints for a position and a size. */
export const hasPerson = (pose: Pose): boolean => pose.filter(isPresent).length >= MIN_KEYPOINT_COUNT;

function computeCentroid(points: readonly Point[]): Point {
  return { x: mean(points.map(({ x }) => x)), y: mean(points.map(({ y }) => y)) };
}

/** Returns the centroid of the keypoints of `pose`, and their root-mean-square distance from it. */
function measurePose(pose: Pose): { center: Point; radius: number } {
  const keypoints = pose.filter(isPresent);
  const center = computeCentroid(keypoints);
  return { center, radius: Math.sqrt(mean(keypoints.map(({ x, y }) => (x - center.x) ** 2 + (y - center.y) ** 2))) };
}

const FEATURE_COUNT = 9;
/** A feature is stored as the byte ZERO_BYTE + BYTES_PER_UNIT × value, so it saturates at ±4. */
const ZERO_BYTE = 128;
const BYTES_PER_UNIT = 32;

/** The normalization that converts the bytes of `encodePoseClip` back to features. */
export const KEYPOINT_NORMALIZATION = {
  channels: "rgb",
  mean: Array<number>(FEATURE_COUNT).fill(ZERO_BYTE / 255),
  std: Array<number>(FEATURE_COUNT).fill(BYTES_PER_UNIT / 255),
} as const;

const parentJointsBySkeleton = new WeakMap<Skeleton, number[]>();

/**
 * Converts `poses` to uint8 [T, 1, V, 9]. A joint's features are its offsets (x, y) from the frame's centroid, from the
 * clip's centroid and from its previous position, the direction of its bone, and its score. Lengths are relative to the
 * clip's median body radius, so they do not depend on the resolution or on the person's distance. A missing keypoint
 * has all features zero.
 */
export function encodePoseClip(poses: readonly Pose[], { skeleton }: KeypointInput): NdArray<Uint8Array> {
  const parentJoints = parentJointsBySkeleton.get(skeleton) ?? computeParentJoints(skeleton);
  parentJointsBySkeleton.set(skeleton, parentJoints);
  const jointCount = parentJoints.length;
  const measurements = poses.map((pose) => (hasPerson(pose) ? measurePose(pose) : undefined));
  const validMeasurements = measurements.filter((measurement) => measurement !== undefined);
  const clipCenter = computeCentroid(validMeasurements.map(({ center }) => center));
  const unit = median(validMeasurements.map(({ radius }) => radius)) || 1;

  const data = new Uint8ClampedArray(poses.length * jointCount * FEATURE_COUNT).fill(ZERO_BYTE);
  function writeOffset(index: number, from: Point, to: Point, length: number): void {
    data[index] = ZERO_BYTE + (BYTES_PER_UNIT * (to.x - from.x)) / length;
    data[index + 1] = ZERO_BYTE + (BYTES_PER_UNIT * (to.y - from.y)) / length;
  }
  for (const [frame, pose] of poses.entries()) {
    const center = measurements[frame]?.center;
    if (!center) continue;
    for (const [joint, keypoint] of pose.entries()) {
      if (!isPresent(keypoint)) continue;
      const index = (frame * jointCount + joint) * FEATURE_COUNT;
      const previous = poses[frame - 1]?.[joint];
      const parent = parentJoints[joint] < 0 ? { ...center, score: 1 } : pose[parentJoints[joint]];
      writeOffset(index, center, keypoint, unit);
      writeOffset(index + 2, clipCenter, keypoint, unit);
      if (isPresent(previous)) writeOffset(index + 4, previous, keypoint, unit / 2);
      if (isPresent(parent)) writeOffset(index + 6, parent, keypoint, computeDistance(parent, keypoint) || 1);
      data[index + 8] = ZERO_BYTE + BYTES_PER_UNIT * Math.min(keypoint.score, 1);
    }
  }
  return { dtype: "uint8", shape: [poses.length, 1, jointCount, FEATURE_COUNT], data: new Uint8Array(data.buffer) };
}
