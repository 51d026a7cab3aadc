// Top-down pose estimation on one image: boxes → crops → model outputs → keypoints.

import type { PoseCard, Predictor } from "../../core/card.js";
import { chunk } from "../../core/collections.js";
import { UserError } from "../../core/errors.js";
import {
  type Box,
  type Crop,
  computeArea,
  computeCropToImageAffine,
  expandToAspectRatio,
  type PersonBox,
  type Rectangle,
  type Size,
  scaleBox,
  toCenterBox,
} from "../../core/geometry.js";
import { type Pixels, warpAffine } from "../../core/image.js";
import { mean } from "../../core/math.js";
import { type NdArray, stackArrays, unstackArray } from "../../core/ndarray.js";
import type { Detector } from "../detection/detector.js";
import { type AngleName, createAngleCalculator, type JointAngles } from "./angles.js";
import { getKeypointCodec } from "./codecs.js";
import { KEYPOINT_SCORE_THRESHOLD, type Keypoint } from "./skeleton.js";

/** The size of a crop relative to the tight bounding box of its person. */
export const CROP_PADDING_FACTOR = 1.25;

/** Limits the batch size, so that memory use does not grow with the number of people in an image. */
const MAX_PIXELS_PER_BATCH = 2 ** 18;

/** A pose model on any inference backend. */
export interface PoseEstimator {
  readonly joints: readonly string[];
  /** Returns the keypoints in each of `crops`. The estimator expands each crop to the model's aspect ratio. */
  estimate(image: Pixels, crops: readonly Box[]): Promise<Keypoint[][]>;
}

/** One person's predicted pose. Coordinates are in pixels of the image after EXIF rotation. */
export interface Person<Angle extends string = AngleName> extends JointAngles<Angle> {
  readonly box: Rectangle;
  /** The box score multiplied by the mean keypoint score. */
  readonly score: number;
  readonly keypoints: readonly (Keypoint & { readonly name: string })[];
}

/** A region of interest: a person's tight box, and the padded crop that is passed to the model. */
export interface PersonRoi {
  readonly box: PersonBox;
  readonly crop: Box;
}

/** Resamples `crop` of `image` to `outputSize`. Returns uint8 [H, W, C]. */
export function extractCrop(image: Pixels, crop: Crop, outputSize: Size): NdArray<Uint8Array> {
  const { data, channels } = warpAffine(image, computeCropToImageAffine(crop, outputSize), outputSize);
  return { dtype: "uint8", shape: [outputSize.height, outputSize.width, channels], data };
}

/** Flips a uint8 RGB batch [B, H, W, 3] along W. */
function flipBatchHorizontally(batch: NdArray): NdArray {
  const input = batch.data as Uint8Array;
  const rowLength = 3 * batch.shape[2];
  const data = new Uint8Array(input.length);
  for (let rowStart = 0; rowStart < input.length; rowStart += rowLength) {
    for (let source = rowStart, target = rowStart + rowLength - 3; target >= rowStart; source += 3, target -= 3) {
      data[target] = input[source];
      data[target + 1] = input[source + 1];
      data[target + 2] = input[source + 2];
    }
  }
  return { ...batch, data };
}

/**
 * Predicts keypoints in source image coordinates. `pixels` [B, H, W, 3] holds the resampled `crops`.
 * `flip` enables the flip test, if the skeleton has flip indices.
 */
export async function predictCropKeypoints(
  predictor: Predictor<PoseCard>,
  pixels: NdArray,
  crops: readonly Box[],
  flip: boolean,
): Promise<Keypoint[][]> {
  const codec = getKeypointCodec(predictor.card);
  const { mirror: flipIndices } = predictor.card.skeleton;
  let outputs = unstackArray(await predictor.run(pixels));
  if (flip && flipIndices) {
    const flippedOutputs = unstackArray(await predictor.run(flipBatchHorizontally(pixels)));
    outputs = outputs.map((output, index) => codec.mergeFlipped(output, flippedOutputs[index], flipIndices));
  }
  return outputs.map((output, index) => codec.decode(output, crops[index]));
}

export function createPoseEstimator(predictor: Predictor<PoseCard>, flip: boolean): PoseEstimator {
  const { input, skeleton } = predictor.card;
  return {
    joints: skeleton.joints,
    async estimate(image, boxes) {
      const poses: Keypoint[][] = [];
      for (const batchBoxes of chunk(boxes, Math.ceil(MAX_PIXELS_PER_BATCH / computeArea(input)))) {
        const crops = batchBoxes.map((box) => expandToAspectRatio(box, input));
        const pixels = stackArrays(crops.map((crop) => extractCrop(image, crop, input)));
        poses.push(...(await predictCropKeypoints(predictor, pixels, crops, flip)));
      }
      return poses;
    },
  };
}

export function createPersonRoi(box: PersonBox): PersonRoi {
  if (!(box.width > 0 && box.height > 0 && Number.isFinite(box.x + box.y + box.width + box.height))) {
    throw new UserError(
      `${JSON.stringify(box)} is not a box. Expected { x, y, width, height } in pixels, with a positive width and height.`,
    );
  }
  return { box, crop: scaleBox(toCenterBox(box), CROP_PADDING_FACTOR) };
}

/** Treats the whole image as one person's crop. No padding is added, since such an image already has it. */
export function createFullImageRoi({ width, height }: Size): PersonRoi {
  const box = { x: 0, y: 0, width, height };
  return { box, crop: toCenterBox(box) };
}

export async function estimateRoiPoses(
  estimator: PoseEstimator,
  image: Pixels,
  rois: readonly PersonRoi[],
): Promise<Keypoint[][]> {
  const crops = rois.map(({ crop }) => crop);
  return crops.length > 0 ? estimator.estimate(image, crops) : [];
}

function computeMeanScore(pose: readonly Keypoint[]): number {
  return mean(pose.map(({ score }) => score));
}

/** Tests whether a crop contains a person. The model also outputs peaks for a crop without one, but with low scores. */
export function isPoseConfident(pose: readonly Keypoint[]): boolean {
  return computeMeanScore(pose) >= KEYPOINT_SCORE_THRESHOLD;
}

/** Returns a function that converts a box and a pose to a `Person`, with joint names and angles. */
export function createPersonFactory(
  jointNames: readonly string[],
  minAngleScore?: number,
): (box: PersonBox, pose: readonly Keypoint[]) => Person {
  const computeAngles = createAngleCalculator(jointNames, minAngleScore);
  return ({ x, y, width, height, score = 1 }, pose) => ({
    box: { x, y, width, height },
    score: score * computeMeanScore(pose),
    keypoints: pose.map((keypoint, joint) => ({ name: jointNames[joint], ...keypoint })),
    ...computeAngles(pose),
  });
}

/**
 * Estimates the poses in `image`. With boxes, the result has one person per box, in the same order. With a detector, it
 * has the detected people, largest first. With neither, the whole image is treated as one person's crop.
 */
export async function estimateImagePoses(
  estimator: PoseEstimator,
  image: Pixels,
  boxesOrDetector?: Detector | readonly PersonBox[],
): Promise<Person[]> {
  const createPerson = createPersonFactory(estimator.joints);
  const estimatePeople = async (rois: readonly PersonRoi[]): Promise<Person[]> =>
    (await estimateRoiPoses(estimator, image, rois)).map((pose, index) => createPerson(rois[index].box, pose));

  if (typeof boxesOrDetector !== "function") {
    return estimatePeople(boxesOrDetector?.map(createPersonRoi) ?? [createFullImageRoi(image)]);
  }
  const detections = (await boxesOrDetector(image)).toSorted((a, b) => computeArea(b) - computeArea(a));
  if (detections.length > 0) return estimatePeople(detections.map(createPersonRoi));
  // A detector can miss a person who fills the image, so the whole image is the fallback.
  const fallbackPeople = await estimatePeople([createFullImageRoi(image)]);
  return fallbackPeople.filter(({ keypoints }) => isPoseConfident(keypoints));
}
