// The geometric augmentation of a person's crop, and of its labels.

import {
  type Affine,
  type Box,
  boundingBox,
  type Crop,
  computeCropToImageAffine,
  expandToAspectRatio,
  invertAffine,
  type Point,
  type Size,
  scaleBox,
  transformPoint,
} from "../../core/geometry.js";
import { clamp, mean } from "../../core/math.js";
import { createFloat32Array } from "../../core/ndarray.js";
import type { Random } from "../../core/random.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { Skeleton } from "../../runtime/pose/skeleton.js";
import type { Person } from "./datasets/dataset.js";
import type { PoseRecipe } from "./recipes.js";

const LOWER_BODY_PATTERN = /hip|pelvis|knee|ankle|heel|foot|toe/i;
/** The half-body augmentation applies only to a person with at least this many labelled joints. */
const HALF_BODY_MIN_JOINTS = 9;

/** Samples a box around the upper or the lower body. Returns undefined if too few joints are labelled. */
function sampleHalfBodyBox({ joints }: Person, skeleton: Skeleton, random: Random): Box | undefined {
  const selectJoints = (isLower: boolean): Point[] =>
    joints.filter(
      (joint, index): joint is Point => joint !== null && LOWER_BODY_PATTERN.test(skeleton.joints[index]) === isLower,
    );
  const upperJoints = selectJoints(false);
  const lowerJoints = selectJoints(true);
  if (upperJoints.length + lowerJoints.length < HALF_BODY_MIN_JOINTS) return undefined;
  // The authors' code compares a standard normal sample with 0.5, so it selects the upper body 69% of the time.
  const usesUpperBody = (random.normal() < 0.5 && upperJoints.length > 2) || lowerJoints.length <= 2;
  const selectedJoints = usesUpperBody ? upperJoints : lowerJoints;
  const center = { x: mean(selectedJoints.map(({ x }) => x)), y: mean(selectedJoints.map(({ y }) => y)) };
  const box = scaleBox({ ...boundingBox(selectedJoints), center }, 1.5);
  return Math.max(box.width, box.height) > 0 ? box : undefined;
}

/** Samples the augmentation of `person` (half-body, scale, rotation, flip and shift), as a crop for a model of `inputSize`. */
export function sampleAugmentedCrop(
  person: Person,
  skeleton: Skeleton,
  inputSize: Size,
  config: PoseRecipe["augment"],
  random: Random,
): Crop {
  const sampleNoise = (normalLimit: number): number =>
    config.distribution === "uniform" ? random.uniform(-1, 1) : clamp(random.normal(), -normalLimit, normalLimit);
  const box = (random.bernoulli(config.halfBodyChance) && sampleHalfBodyBox(person, skeleton, random)) || person.box;
  const crop = {
    ...scaleBox(expandToAspectRatio(box, inputSize), 1 + config.scale * sampleNoise(1)),
    degrees: random.bernoulli(config.rotateChance) ? config.degrees * sampleNoise(2) : 0,
    flipped: skeleton.mirror !== null && random.bernoulli(config.mirrorChance),
  };
  const { shift = 0 } = config;
  const x = crop.center.x + shift * crop.width * sampleNoise(2);
  const y = crop.center.y + shift * crop.height * sampleNoise(2);
  return { ...crop, center: { x, y } };
}

/** Returns the augmentation at the fraction `progress` of a run. It is weakened in the last `config.weakFraction`. */
export function scheduleAugmentation(config: PoseRecipe["augment"], progress: number): PoseRecipe["augment"] {
  const { weakFraction = 0, scale, degrees, shift = 0, color = 0 } = config;
  if (progress < 1 - weakFraction) return config;
  const halved = { scale: scale / 2, degrees: degrees / 2, shift: shift / 2, color: color / 2 };
  return { ...config, ...halved, halfBodyChance: config.halfBodyChance / 2, eraseChance: 0 };
}

/** Maps the input pixels of a model of `inputSize` to the image, for `crop` expanded to the model's aspect ratio. */
export function computeInputToImageAffine(crop: Crop, inputSize: Size): Affine {
  return computeCropToImageAffine(expandToAspectRatio(crop, inputSize), inputSize);
}

/** Converts `joints` from image pixels to pixels of `crop` at `inputSize`. A flip swaps the left and right joints. */
export function transformJointsToCrop(
  joints: Person["joints"],
  { mirror }: Skeleton,
  crop: Crop,
  inputSize: Size,
): Person["joints"] {
  const imageToCrop = invertAffine(computeCropToImageAffine(crop, inputSize));
  const orderedJoints = crop.flipped && mirror ? mirror.map((flipIndex) => joints[flipIndex]) : joints;
  return orderedJoints.map((joint) => joint && transformPoint(imageToCrop, joint));
}

/** Returns the coordinates `joints` [B, K, 2], and their mask `labelled` [B, K]. */
export function toLabelArrays(poses: readonly Person["joints"][]): NamedArrays {
  const shape = [poses.length, poses[0].length];
  const joints = poses.flat();
  const coordinates = joints.flatMap((joint) => [joint?.x ?? 0, joint?.y ?? 0]);
  const mask = joints.map((joint) => (joint ? 1 : 0));
  return { joints: createFloat32Array(coordinates, [...shape, 2]), labelled: createFloat32Array(mask, shape) };
}
