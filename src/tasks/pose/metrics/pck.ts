import { pick } from "es-toolkit";
import { mapValues } from "../../../core/collections.js";
import { boundingBox, computeDistance, type Point } from "../../../core/geometry.js";
import { computePercentAtMost, mean, range } from "../../../core/math.js";
import type { Metrics, Scores } from "../../../core/metrics.js";
import { findJointIndices, type Skeleton } from "../../../runtime/pose/skeleton.js";
import { getLabelledJoints, type Joints, type PoseTarget } from "../datasets/dataset.js";

/** One predicted pose for each target, in order. It is undefined for a person who was not detected. */
type Poses = readonly (readonly Point[] | undefined)[];

/** For each joint name, the normalized error in every target that has the joint labelled. */
type JointErrors = Record<string, number[]>;

/** For each column of a benchmark's results table, the names of the joints that it averages. */
type JointGroups = Record<string, string[]>;

const LIMB_GROUPS: JointGroups = Object.fromEntries(
  ["shoulder", "elbow", "wrist", "hip", "knee", "ankle"].map((part) => [part, [`left_${part}`, `right_${part}`]]),
);

const PCK_THRESHOLD = 0.2;
const PCKH_THRESHOLD = 0.5;
const BOX_PCK_THRESHOLD = 0.1;

const EMPTY_SCORES: Scores = { metrics: {}, breakdown: {} };

/** Divides each target's errors by its entry in `referenceLengths`. A target whose length is 0 is skipped. */
function computeNormalizedErrors(
  targets: readonly PoseTarget[],
  poses: Poses,
  referenceLengths: number[],
  skeleton: Skeleton,
): JointErrors {
  const computeJointErrors = (jointIndex: number): number[] =>
    targets.flatMap(({ joints }, targetIndex) => {
      const label = joints[jointIndex];
      const prediction = poses[targetIndex]?.[jointIndex];
      const referenceLength = referenceLengths[targetIndex];
      if (!label || !(referenceLength > 0)) return [];
      return prediction ? computeDistance(label, prediction) / referenceLength : Infinity;
    });
  const entries = skeleton.joints.map((name, jointIndex) => [name, computeJointErrors(jointIndex)] as const);
  return Object.fromEntries(entries.filter(([, errors]) => errors.length > 0));
}

/** Normalizes errors by the torso diagonal, from the left shoulder to the right hip. */
function computeTorsoNormalizedErrors(targets: readonly PoseTarget[], poses: Poses, skeleton: Skeleton): JointErrors {
  const [shoulderIndex, hipIndex] = findJointIndices(["left_shoulder", "right_hip"], skeleton.joints);
  const computeTorsoSize = ({ [shoulderIndex]: shoulder, [hipIndex]: hip }: Joints): number =>
    shoulder && hip ? computeDistance(shoulder, hip) : 0;
  const torsoSizes = targets.map(({ joints }) => computeTorsoSize(joints));
  return computeNormalizedErrors(targets, poses, torsoSizes, skeleton);
}

/** Normalizes errors by the head size. As in MPII's protocol, the pelvis and thorax are excluded. */
function computeHeadNormalizedErrors(targets: readonly PoseTarget[], poses: Poses, skeleton: Skeleton): JointErrors {
  const headSizes = targets.map(({ headSize = 0 }) => headSize);
  const { pelvis, thorax, ...errors } = computeNormalizedErrors(targets, poses, headSizes, skeleton);
  return errors;
}

/** Computes the mean of the PCK curve over thresholds from 0 to `maxThreshold`, by the trapezoidal rule at step 0.01. */
function computeAuc(errors: readonly number[], maxThreshold: number): number {
  const curve = range(Math.round(100 * maxThreshold) + 1).map((step) => computePercentAtMost(errors, step / 100));
  return mean(curve.slice(1).map((pck, step) => (curve[step] + pck) / 2));
}

function averageByGroup(pckByJoint: Metrics, groups: JointGroups): Metrics {
  const entries = Object.entries(groups).flatMap(([group, jointNames]) => {
    const scoredNames = jointNames.filter((name) => name in pckByJoint);
    return scoredNames.length > 0 ? [[group, mean(scoredNames.map((name) => pckByJoint[name]))]] : [];
  });
  return Object.fromEntries(entries);
}

function hasHeadSizes(targets: readonly PoseTarget[]): boolean {
  return targets.some(({ headSize }) => headSize !== undefined);
}

/** Computes PCK@0.2 (percentage of correct keypoints), LSP's protocol. It has no metrics if no torso is labelled. */
export function scorePck(
  targets: readonly PoseTarget[],
  poses: Poses,
  skeleton: Skeleton,
  joints = skeleton.joints,
): Scores {
  const errorsByJoint = pick(computeTorsoNormalizedErrors(targets, poses, skeleton), joints);
  const allErrors = Object.values(errorsByJoint).flat();
  if (allErrors.length === 0) return EMPTY_SCORES;
  const pckByJoint = mapValues(errorsByJoint, (errors) => computePercentAtMost(errors, PCK_THRESHOLD));
  return {
    metrics: { pck: computePercentAtMost(allErrors, PCK_THRESHOLD), auc: computeAuc(allErrors, PCK_THRESHOLD) },
    breakdown: averageByGroup(pckByJoint, { head: ["neck", "upper_neck", "head_top"], ...LIMB_GROUPS }),
  };
}

/** Computes PCKh@0.5, MPII's protocol. */
function scorePckh(targets: readonly PoseTarget[], poses: Poses, skeleton: Skeleton, joints = skeleton.joints): Scores {
  const errorsByJoint = pick(computeHeadNormalizedErrors(targets, poses, skeleton), joints);
  const allErrors = Object.values(errorsByJoint).flat();
  if (allErrors.length === 0) return EMPTY_SCORES;
  const pckByJoint = mapValues(errorsByJoint, (errors) => computePercentAtMost(errors, PCKH_THRESHOLD));
  return {
    metrics: {
      pckh: computePercentAtMost(allErrors, PCKH_THRESHOLD),
      pckhJointMean: mean(Object.values(pckByJoint)),
      auc: computeAuc(allErrors, PCKH_THRESHOLD),
      pckh01: computePercentAtMost(allErrors, 0.1),
      // The FPD code prints this value as "Mean@0.1", because of an off-by-one index.
      pckh011: computePercentAtMost(allErrors, 0.11),
    },
    breakdown: averageByGroup(pckByJoint, { head: ["head_top"], ...LIMB_GROUPS }),
  };
}

/**
 * Scores one pose for each target: by PCKh if the targets have head sizes, and otherwise by PCK. With
 * `joints`, only those are scored, but any label can determine the reference length.
 */
export function scoreTargets(
  targets: readonly PoseTarget[],
  poses: Poses,
  skeleton: Skeleton,
  joints?: readonly string[],
): Scores {
  const scores = (hasHeadSizes(targets) ? scorePckh : scorePck)(targets, poses, skeleton, joints);
  return joints ? { ...scores, joints } : scores;
}

export interface PckCurve {
  readonly metric: string;
  /** The name of the reference length that distances are divided by, for the axis label. */
  readonly unit: string;
  readonly threshold: number;
  /** The curve's value at `threshold`. */
  readonly score: number;
  readonly points: Point[];
}

/**
 * Computes the PCK curve of the metric that `scoreTargets` uses, over `jointNames`. If the targets have neither head
 * sizes nor torsos, distances are normalized by the longer side of the bounding box of the labels.
 */
export function computePckCurve(
  targets: readonly PoseTarget[],
  poses: Poses,
  skeleton: Skeleton,
  jointNames: string[],
): PckCurve {
  function createCurve(errorsByJoint: JointErrors, metric: string, unit: string, threshold: number): PckCurve {
    const allErrors = Object.entries(errorsByJoint).flatMap(([name, errors]) =>
      jointNames.includes(name) ? errors : [],
    );
    const points = range(51).map((step) => ({ x: step / 100, y: computePercentAtMost(allErrors, step / 100) }));
    return { metric, unit, threshold, score: computePercentAtMost(allErrors, threshold), points };
  }

  if (hasHeadSizes(targets)) {
    return createCurve(computeHeadNormalizedErrors(targets, poses, skeleton), "pckh", "head size", PCKH_THRESHOLD);
  }
  const torsoErrors = computeTorsoNormalizedErrors(targets, poses, skeleton);
  if (Object.keys(torsoErrors).length > 0) return createCurve(torsoErrors, "pck", "torso size", PCK_THRESHOLD);
  const boxSizes = targets
    .map(({ joints }) => boundingBox(getLabelledJoints(joints)))
    .map(({ width, height }) => Math.max(width, height));
  const boxErrors = computeNormalizedErrors(targets, poses, boxSizes, skeleton);
  return createCurve(boxErrors, "pck by box", "bounding box size", BOX_PCK_THRESHOLD);
}
