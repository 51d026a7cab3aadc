import type { Point } from "../../../core/geometry.js";
import { mean, range } from "../../../core/math.js";
import type { Metrics, Scores } from "../../../core/metrics.js";
import type { Skeleton } from "../../../runtime/pose/skeleton.js";
import { type GroundTruthInstance, isScoredInstance, type PoseTarget } from "../datasets/dataset.js";
import { computeInstanceOks, getOksSigmas, type PoseDetection, sortByScore } from "./oks.js";
import { scorePck } from "./pck.js";

/** One image's ground truth and detections. */
export interface ImageDetections {
  readonly instances: readonly GroundTruthInstance[];
  readonly detections: readonly PoseDetection[];
}

/** A ground-truth person and the pose predicted for them, which is undefined if they were not detected. */
export interface MatchedPose extends PoseTarget {
  readonly pose: readonly Point[] | undefined;
}

interface RankedDetection extends Pick<PoseDetection, "score" | "area"> {
  /** The instances that the detection can match at the lowest threshold, by descending OKS, then descending index. */
  readonly candidates: readonly { readonly instanceIndex: number; readonly oks: number }[];
}

/** Average precision and recall at one OKS threshold, in percent. */
interface PrecisionRecall {
  readonly precision: number;
  readonly recall: number;
}

const MAX_DETECTIONS_PER_IMAGE = 20;
const OKS_THRESHOLDS = range(10).map((step) => 0.5 + 0.05 * step);
// These are multiplied as in NumPy: `step / 100` differs in the last bit, which decides ties with a recall value.
const RECALL_LEVELS = range(101).map((step) => step * 0.01);

/** Returns the detections of all images by descending score. Instance indices are global over all `images`. */
function rankDetections(images: readonly ImageDetections[], sigmas: readonly number[]): RankedDetection[] {
  const rankedDetections: RankedDetection[] = [];
  let indexOffset = 0;
  for (const { instances, detections } of images) {
    for (const { pose, score, area } of sortByScore(detections).slice(0, MAX_DETECTIONS_PER_IMAGE)) {
      const candidates = instances
        .map((instance, index) => ({
          instanceIndex: indexOffset + index,
          oks: computeInstanceOks(pose, instance, sigmas),
        }))
        .filter(({ oks }) => oks >= OKS_THRESHOLDS[0])
        .sort((a, b) => b.oks - a.oks || b.instanceIndex - a.instanceIndex);
      rankedDetections.push({ score, area, candidates });
    }
    indexOffset += instances.length;
  }
  return sortByScore(rankedDetections);
}

/** Computes 101-point interpolated precision, and recall, from true-positive flags in descending order of score. */
function computePrecisionRecall(truePositiveFlags: readonly boolean[], groundTruthCount: number): PrecisionRecall {
  // `precisions[i]` is the precision at true positive i + 1, interpolated as the maximum at any higher recall.
  const precisions: number[] = [];
  for (const [index, isTruePositive] of truePositiveFlags.entries()) {
    if (isTruePositive) precisions.push((precisions.length + 1) / (index + 1));
  }
  for (let i = precisions.length - 2; i >= 0; i--) precisions[i] = Math.max(precisions[i], precisions[i + 1]);
  let truePositiveCount = 1;
  const precisionByLevel = RECALL_LEVELS.map((level) => {
    while (truePositiveCount / groundTruthCount < level) truePositiveCount++;
    return precisions[truePositiveCount - 1] ?? 0;
  });
  return { precision: 100 * mean(precisionByLevel), recall: (100 * precisions.length) / groundTruthCount };
}

/** Returns the result at each of `OKS_THRESHOLDS`, or an empty list if no scored instance is in the area range. */
function evaluateAreaRange(
  detections: readonly RankedDetection[],
  instances: readonly GroundTruthInstance[],
  isInRange: (area: number) => boolean,
): PrecisionRecall[] {
  const isCounted = instances.map((instance) => isScoredInstance(instance) && isInRange(instance.area));
  const groundTruthCount = isCounted.filter(Boolean).length;
  if (groundTruthCount === 0) return [];
  return OKS_THRESHOLDS.map((threshold) => {
    // Greedy matching: each detection takes the unmatched instance of highest OKS, and prefers a counted one. A
    // detection is ignored if its match is not counted, or if it has no match and its area is out of range.
    const isMatched = new Uint8Array(instances.length);
    const truePositiveFlags: boolean[] = [];
    for (const { area, candidates } of detections) {
      const unmatched = candidates.filter(({ instanceIndex, oks }) => oks >= threshold && !isMatched[instanceIndex]);
      const match = unmatched.find(({ instanceIndex }) => isCounted[instanceIndex]) ?? unmatched.at(0);
      if (match && !instances[match.instanceIndex].crowd) isMatched[match.instanceIndex] = 1;
      if (match ? isCounted[match.instanceIndex] : isInRange(area)) truePositiveFlags.push(Boolean(match));
    }
    return computePrecisionRecall(truePositiveFlags, groundTruthCount);
  });
}

/**
 * Computes COCO's keypoint AP and AR. A metric whose area range has no ground truth is omitted. Detections with equal
 * scores are ranked in input order.
 */
export function computeAveragePrecision(images: readonly ImageDetections[], sigmas: readonly number[]): Metrics {
  const detections = rankDetections(images, sigmas);
  const instances = images.flatMap((image) => image.instances);
  const all = evaluateAreaRange(detections, instances, () => true);
  const medium = evaluateAreaRange(detections, instances, (area) => area >= 32 ** 2 && area <= 96 ** 2);
  const large = evaluateAreaRange(detections, instances, (area) => area >= 96 ** 2);
  const averageResults = (metric: string, key: keyof PrecisionRecall, results: PrecisionRecall[]): Metrics =>
    results.length > 0 ? { [metric]: mean(results.map((result) => result[key])) } : {};
  return {
    ...averageResults("ap", "precision", all),
    ...averageResults("ap50", "precision", all.slice(0, 1)),
    ...averageResults("ap75", "precision", all.slice(5, 6)),
    ...averageResults("apMedium", "precision", medium),
    ...averageResults("apLarge", "precision", large),
    ...averageResults("ar", "recall", all),
  };
}

/** Matches each scored instance with the detection of highest OKS. */
function matchByOks({ instances, detections }: ImageDetections, sigmas: readonly number[]): MatchedPose[] {
  return instances.filter(isScoredInstance).map((instance) => {
    const candidates = detections.map(({ pose }) => ({ pose, score: computeInstanceOks(pose, instance, sigmas) }));
    return { joints: instance.joints, pose: sortByScore(candidates).at(0)?.pose };
  });
}

/** Computes AP and, if any torso is labelled, PCK. PCK uses `knownMatches` if provided, and otherwise matches by OKS. */
export function scoreDetections(
  images: readonly ImageDetections[],
  skeleton: Skeleton,
  knownMatches?: readonly MatchedPose[],
  sigmas = getOksSigmas(skeleton),
): Scores {
  const matches = knownMatches ?? images.flatMap((image) => matchByOks(image, sigmas));
  const poses = matches.map(({ pose }) => pose);
  const { pck } = scorePck(matches, poses, skeleton).metrics;
  return { metrics: { ...computeAveragePrecision(images, sigmas), ...(pck !== undefined && { pck }) }, breakdown: {} };
}
