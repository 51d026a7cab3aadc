// Locates the one person of an unlabelled image or video with the teacher, when there is no detector. A resumed run
// must get the same crops, so this does not use the tracker, whose heuristics may change between releases.

import { type Box, boundingBox, type Size, toRectangle } from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { computeIou } from "../../../runtime/detection/nms.js";
import { createFullImageRoi, isPoseConfident, type PoseEstimator } from "../../../runtime/pose/estimator.js";
import { isKeypointConfident } from "../../../runtime/pose/skeleton.js";
import { isInsideBox } from "./dataset.js";

/** An image is already a person's crop if the keypoints span this fraction of its longer side; 0.75 in LSP. */
const MIN_CROP_COVERAGE = 0.45;
/** Keypoints that span fewer pixels have collapsed onto something that is not a person. */
const MIN_PERSON_SIZE = 24;
/** A crop's size relative to the span of the confident keypoints. It grows with the fraction that is missing. */
const PADDING_FACTOR = 1.4;
const MAX_EXTRA_PADDING = 0.6;
/** A fitted crop that overlaps the model's input crop by this much is not refined again. */
const CONVERGED_IOU = 0.5;
const MAX_FIT_COUNT = 3;

interface PersonFit {
  readonly crop: Box;
  /** The span of the keypoints, as a fraction of the image's longer side. */
  readonly coverage: number;
}

/** Runs the model on `inputCrop`, and fits a square crop to its keypoints. Returns undefined if it finds nobody. */
async function fitPerson(estimator: PoseEstimator, image: Pixels, inputCrop: Box): Promise<PersonFit | undefined> {
  const [pose] = await estimator.estimate(image, [inputCrop]);
  const keypoints = pose.filter(isKeypointConfident);
  const box = boundingBox(keypoints);
  const length = getLongerSide(box);
  const isInImage = isInsideBox(box.center, createFullImageRoi(image).crop);
  if (!isPoseConfident(pose) || !isInImage || !(length >= MIN_PERSON_SIZE)) return undefined;
  const cropSize = length * (PADDING_FACTOR + MAX_EXTRA_PADDING * (1 - keypoints.length / pose.length));
  return { crop: { center: box.center, width: cropSize, height: cropSize }, coverage: length / getLongerSide(image) };
}

function getLongerSide({ width, height }: Size): number {
  return Math.max(width, height);
}

/** Fits a crop again until it converges, since keypoints are inaccurate in a crop of the wrong size or position. */
async function refineFit(estimator: PoseEstimator, image: Pixels, initialCrop: Box): Promise<PersonFit | undefined> {
  let fit: PersonFit | undefined;
  for (let fitCount = 0; fitCount < MAX_FIT_COUNT; fitCount++) {
    const crop = fit?.crop ?? initialCrop;
    fit = await fitPerson(estimator, image, crop);
    if (!fit || computeIou(toRectangle(fit.crop), toRectangle(crop)) >= CONVERGED_IOU) break;
  }
  return fit;
}

/** Returns the crop of the person in a still image. It is the whole image if the person fills it or is not found. */
export async function locatePersonInImage(estimator: PoseEstimator, image: Pixels): Promise<Box> {
  const fullCrop = createFullImageRoi(image).crop;
  const fit = await refineFit(estimator, image, fullCrop);
  return fit && fit.coverage < MIN_CROP_COVERAGE ? fit.crop : fullCrop;
}

/** Tests whether `image` has a person who is too small for the whole image to be their crop. */
export async function hasSmallPerson(estimator: PoseEstimator, image: Pixels): Promise<boolean> {
  const fit = await fitPerson(estimator, image, createFullImageRoi(image).crop);
  return !fit || fit.coverage < MIN_CROP_COVERAGE;
}

/**
 * Returns a function that locates the person in each successive frame of one video. It starts from the previous crop,
 * and then from the whole frame, which is also the result if nobody is found.
 */
export function createVideoLocator(estimator: PoseEstimator): (frame: Pixels) => Promise<Box> {
  let previousFit: PersonFit | undefined;
  return async (frame) => {
    const fullCrop = createFullImageRoi(frame).crop;
    const continuedFit = previousFit && (await refineFit(estimator, frame, previousFit.crop));
    previousFit = continuedFit ?? (await refineFit(estimator, frame, fullCrop));
    return previousFit?.crop ?? fullCrop;
  };
}
