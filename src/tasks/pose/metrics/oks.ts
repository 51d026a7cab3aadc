import { type Box, boundingBox, computeArea, computeDistance, type Point } from "../../../core/geometry.js";
import { clamp, mean } from "../../../core/math.js";
import { applyNms } from "../../../runtime/detection/nms.js";
import { findJointIndices, SKELETONS, type Skeleton } from "../../../runtime/pose/skeleton.js";
import { type GroundTruthInstance, getLabelledJoints, type Joints, type PoseEstimate } from "../datasets/dataset.js";
import { getWholeBodySigmas } from "../datasets/wholebody.js";

/** A predicted pose with an instance score. */
export interface PoseDetection {
  readonly pose: readonly Point[];
  readonly score: number;
  /** The area in square pixels. It determines the area range in which a false positive is counted. */
  readonly area: number;
}

/** COCO's per-keypoint standard deviation between annotators, relative to the instance's scale. */
const COCO_SIGMAS = [
  0.026,
  ...[0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089].flatMap((sigma) => [sigma, sigma]),
];
/** The sigma of a joint that is not in the COCO skeleton: the mean of `COCO_SIGMAS`. */
const DEFAULT_SIGMA = 0.067;

/** Only keypoints with a higher score than this contribute to the instance score. */
const RESCORING_THRESHOLD = 0.2;
const NMS_OKS_THRESHOLD = 0.9;

export function getOksSigmas({ joints }: Skeleton): number[] {
  const wholeBodySigmas = getWholeBodySigmas(joints);
  return findJointIndices(joints, SKELETONS.coco.joints).map(
    (cocoIndex, joint) => COCO_SIGMAS[cocoIndex] ?? wholeBodySigmas.get(joints[joint]) ?? DEFAULT_SIGMA,
  );
}

/** Computes the object keypoint similarity (OKS), from 0 to 1, over the labelled joints of `reference`. */
export function computeOks(pose: readonly Point[], reference: Joints, area: number, sigmas: readonly number[]): number {
  let similaritySum = 0;
  let labelledCount = 0;
  reference.forEach((point, jointIndex) => {
    if (!point) return;
    const variance = (area + Number.EPSILON) * (2 * sigmas[jointIndex]) ** 2;
    // A NaN coordinate has similarity 0.
    similaritySum += Math.exp(-(computeDistance(point, pose[jointIndex]) ** 2) / (2 * variance)) || 0;
    labelledCount++;
  });
  return similaritySum / labelledCount;
}

/** Clamps a point to a box that is extended by its own width and height on each side. */
function clampToExtendedBox({ center, width, height }: Box, { x, y }: Point): Point {
  return {
    x: clamp(x, center.x - 1.5 * width, center.x + 1.5 * width),
    y: clamp(y, center.y - 1.5 * height, center.y + 1.5 * height),
  };
}

/** Computes the OKS with an instance's joints or, if it has no labelled joint, with its extended box. */
export function computeInstanceOks(
  pose: readonly Point[],
  { joints, box, area }: GroundTruthInstance,
  sigmas: readonly number[],
): number {
  const reference = getLabelledJoints(joints).length > 0 ? joints : pose.map((point) => clampToExtendedBox(box, point));
  return computeOks(pose, reference, area, sigmas);
}

/** Returns `items` in descending order of score. The sort is stable. */
export function sortByScore<Scored extends { readonly score: number }>(items: readonly Scored[]): Scored[] {
  return items.toSorted((a, b) => b.score - a.score);
}

/** Multiplies the box score by the mean score of the confident keypoints. */
function computeInstanceScore({ subject, keypoints }: PoseEstimate): number {
  const confidentScores = keypoints.map(({ score }) => score).filter((score) => score > RESCORING_THRESHOLD);
  return confidentScores.length > 0 ? (subject.score ?? 1) * mean(confidentScores) : 0;
}

/** Rescores one image's estimates and applies OKS-based non-maximum suppression (NMS), as the FPD code does. */
export function applyOksNms(estimates: readonly PoseEstimate[], sigmas: readonly number[]): PoseDetection[] {
  const areDuplicates = (a: PoseEstimate, b: PoseEstimate): boolean =>
    computeOks(a.keypoints, b.keypoints, (computeArea(a.crop) + computeArea(b.crop)) / 2, sigmas) > NMS_OKS_THRESHOLD;
  const rescored = sortByScore(estimates.map((estimate) => ({ ...estimate, score: computeInstanceScore(estimate) })));
  return applyNms(rescored, areDuplicates).map(({ keypoints, score }) => ({
    pose: keypoints,
    score,
    area: computeArea(boundingBox(keypoints)),
  }));
}
