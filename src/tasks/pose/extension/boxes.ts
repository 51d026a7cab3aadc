// An annotation tool derives an instance's box from its keypoints. If those are only the added joints, such as the ends
// of a barbell, the box misses the person, whom the model's crop has at inference. The base model finds that person.

import { maxBy } from "es-toolkit";
import type { PoseCard, Predictor } from "../../../core/card.js";
import { UserError } from "../../../core/errors.js";
import {
  type Box,
  boundingBox,
  computeArea,
  computeEnclosingRectangle,
  type Point,
  scaleBox,
  toCenterBox,
  toRectangle,
} from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { mean } from "../../../core/math.js";
import { readImage } from "../../../media/images.js";
import {
  CROP_PADDING_FACTOR,
  createFullImageRoi,
  createPoseEstimator,
  type PoseEstimator,
} from "../../../runtime/pose/estimator.js";
import { isKeypointConfident } from "../../../runtime/pose/skeleton.js";
import {
  type BoxCompleter,
  computeJointBox,
  estimateArea,
  type GroundTruthInstance,
  getLabelledJoints,
  isScoredInstance,
} from "../datasets/dataset.js";
import { listOtherJoints } from "./skeleton.js";

/** The sizes of the first crops, which are centered on the labels, as fractions of the image's longer side. */
const SEARCH_CROP_FRACTIONS = [0.7, 0.4, 0.2];
const REFINEMENT_COUNT = 2;
/** An annotated box encloses only its keypoints if its longer side is at most this many times theirs, plus a margin. */
const MAX_BOX_RATIO = 1.5;
const BOX_MARGIN_PIXELS = 4;

const getLongerSide = ({ width, height }: Box): number => Math.max(width, height);

function needsPersonBox(instance: GroundTruthInstance): boolean {
  const maxLength = MAX_BOX_RATIO * getLongerSide(computeJointBox(instance.joints)) + BOX_MARGIN_PIXELS;
  return isScoredInstance(instance) && getLongerSide(instance.box) <= maxLength;
}

/** Returns the box of `labels` and of the most confident pose whose crop contains them. */
async function findPersonBox(
  estimator: PoseEstimator,
  baseJointCount: number,
  image: Pixels,
  labels: readonly Point[],
): Promise<Box> {
  const labelBox = boundingBox(labels);
  const { crop: imageBox } = createFullImageRoi(image);
  const searchCrops = SEARCH_CROP_FRACTIONS.map((fraction) => ({
    ...scaleBox(imageBox, fraction),
    center: labelBox.center,
  }));
  let crops = [imageBox, ...searchCrops.filter((crop) => getLongerSide(crop) > getLongerSide(labelBox))];
  let proposals: { box: Box; score: number }[] = [];
  for (let iteration = 0; iteration <= REFINEMENT_COUNT; iteration++) {
    proposals = (await estimator.estimate(image, crops)).map((pose) => {
      const basePose = pose.slice(0, baseJointCount);
      const keypoints = basePose.filter(isKeypointConfident);
      if (keypoints.length < 2) return { box: imageBox, score: 0 };
      const box = boundingBox([...labels, ...keypoints]);
      // Labels far from the pose probably belong to another person.
      const coverage = computeArea(boundingBox(keypoints)) / computeArea(box) || 0;
      return { box, score: coverage * mean(basePose.map(({ score }) => score)) };
    });
    crops = proposals.map(({ box }) => scaleBox(box, CROP_PADDING_FACTOR));
  }
  return maxBy(proposals, ({ score }) => score)?.box ?? imageBox;
}

/**
 * Creates the `completeBoxes` option of the dataset readers. It changes only a dataset that has an added joint and less
 * than half of the first `baseJointCount` joints of `predictor`. Those joints are frozen, so training on the base model
 * and evaluating the extended one find the same boxes.
 */
export function createBoxCompleter(predictor: Predictor<PoseCard>, baseJointCount: number): BoxCompleter {
  const estimator = createPoseEstimator(predictor, false);
  const baseJoints = predictor.card.skeleton.joints.slice(0, baseJointCount);
  return async ({ image: path, instances }, skeleton) => {
    if (!instances.some(needsPersonBox)) return instances;
    const addedJointCount = listOtherJoints(skeleton, baseJoints).length;
    if (addedJointCount === 0 || skeleton.joints.length - addedJointCount >= baseJointCount / 2) return instances;
    // The dataset's validation reports an unreadable image, together with all the others.
    const image = await readImage(path).catch((error) =>
      error instanceof UserError ? undefined : Promise.reject(error),
    );
    if (!image) return instances;
    const completedInstances = [...instances];
    for (const [index, instance] of instances.entries()) {
      if (!needsPersonBox(instance)) continue;
      const personBox = await findPersonBox(estimator, baseJointCount, image, getLabelledJoints(instance.joints));
      const box = toCenterBox(computeEnclosingRectangle(toRectangle(personBox), toRectangle(instance.box)));
      completedInstances[index] = { ...instance, box, area: estimateArea(box) };
    }
    return completedInstances;
  };
}
