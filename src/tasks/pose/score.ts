import { formatTruncatedList, UserError } from "../../core/errors.js";
import type { Scores } from "../../core/metrics.js";
import type { SplitName } from "../../data/splits.js";
import type { FileErrors } from "../../data/unreadable-files.js";
import type { Skeleton } from "../../runtime/pose/skeleton.js";
import {
  type AnnotatedImage,
  isScoredInstance,
  type OrderedTargets,
  type PoseDataOptions,
  type SplitSource,
} from "./datasets/dataset.js";
import { assertNoFileErrors } from "./datasets/files.js";
import { detectDatasetFormat } from "./datasets/open.js";
import { groupByImageId, readPoseArray, readPoseDetections, readResultJointCount } from "./datasets/predictions.js";
import { scoreDetections } from "./metrics/average-precision.js";
import { scoreTargets } from "./metrics/pck.js";

interface CountedScores extends Scores {
  /** The number of annotated people that were scored. */
  readonly samples: number;
}

export interface PoseScores extends CountedScores {
  readonly layout: string;
  readonly split: SplitName;
}

/** Scores a file in the format of LSP or MPII, which has one pose for each target, in order. */
async function scoreOrderedPoses(
  { targets, origin }: OrderedTargets,
  file: string,
  skeleton: Skeleton,
): Promise<CountedScores> {
  const poseArray = await readPoseArray(file, skeleton.joints.length);
  if (poseArray.length !== targets.length) {
    throw new UserError(
      `${file}: has ${poseArray.length} poses for ${targets.length} people. Provide one pose for each person, in order.`,
    );
  }
  const poses = poseArray.map((pose) => pose.map(([x, y]) => ({ x: x - origin, y: y - origin })));
  return { ...scoreTargets(targets, poses, skeleton), samples: targets.length };
}

async function scoreCocoResults(
  images: readonly AnnotatedImage[],
  file: string,
  skeleton: Skeleton,
): Promise<CountedScores> {
  const results = await readPoseDetections(file, skeleton.joints.length, images.at(0)?.categoryIds);
  const detectionsByImageId = groupByImageId(results, images, file);
  const imageIds = new Set(images.map(({ id }) => id));
  const unknownIds = [...detectionsByImageId.keys()].filter((id) => !imageIds.has(id));
  if (unknownIds.length > 0) {
    throw new UserError(
      `${file}: the ground truth has no image_id ${formatTruncatedList(unknownIds)}. ` +
        "Pass the annotation file of the predicted images as --data.",
    );
  }
  const imageDetections = images.map(({ id, instances }) => ({
    instances,
    detections: detectionsByImageId.get(id) ?? [],
  }));
  const scoredInstances = images.flatMap(({ instances }) => instances.filter(isScoredInstance));
  return { ...scoreDetections(imageDetections, skeleton), samples: scoredInstances.length };
}

/**
 * Implements `lissom score` for pose. It scores `predictionFile` without rescoring or NMS, against the dataset's test
 * split, else its validation split, else its training split.
 */
export async function scorePosePredictions(
  dataPath: string,
  predictionFile: string,
  options: PoseDataOptions = {},
): Promise<PoseScores> {
  const jointCount = await readResultJointCount(predictionFile);
  const { layout, skeleton, splits } = await detectDatasetFormat(dataPath, { ...options, jointCount });
  const split = (["test", "validation"] as const).find((name) => splits[name]) ?? "train";
  const fileErrors: FileErrors = new Map();
  const groundTruth = await (splits[split] as SplitSource).readGroundTruth(fileErrors);
  assertNoFileErrors(dataPath, fileErrors);
  const scores = await ("images" in groundTruth
    ? scoreCocoResults(groundTruth.images, predictionFile, skeleton)
    : scoreOrderedPoses(groundTruth, predictionFile, skeleton));
  if (Object.keys(scores.metrics).length === 0) {
    throw new UserError(
      `${dataPath}: no person in the ${split} split has the labels that the metrics require. Check the annotations.`,
    );
  }
  return { ...scores, layout, split };
}
