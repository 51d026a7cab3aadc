// Assembles a training batch: the student's crops and labels, and what each teacher needs.

import type { PoseCard } from "../../core/card.js";
import { addKeyPrefix, mapValues } from "../../core/collections.js";
import { type Crop, composeAffine, invertAffine } from "../../core/geometry.js";
import { createFloat32Array } from "../../core/ndarray.js";
import { Random } from "../../core/random.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { TeacherModel } from "../../models/model-file.js";
import type { DataPipeline } from "../../train/data-module.js";
import type { StudentDefinition } from "../../train/unlabelled.js";
import { sampleAppearance } from "./appearance.js";
import type { Person } from "./datasets/dataset.js";
import { getKeypointsKey, isKeypointTeacher, KeypointCache } from "./keypoint-cache.js";
import { type CropLoader, getPixelsKey } from "./loader.js";
import type { PoseRecipe } from "./recipes.js";
import {
  computeInputToImageAffine,
  sampleAugmentedCrop,
  scheduleAugmentation,
  toLabelArrays,
  transformJointsToCrop,
} from "./transforms.js";

/** With `--bank`, the batch keys of the unaugmented crops, which are the teachers' inputs, have this prefix. */
export const CACHED_VIEW_PREFIX = "stored/";
/** With `--bank`, the batch keys of the affine transforms from augmented to unaugmented crops have this prefix. */
export const WARP_PREFIX = "warp/";

/**
 * Loads the inputs of the teacher output cache: each sample's unaugmented crop at each teacher's input size, and the
 * affine transforms [B, 2, 3] from the pixels of the augmented `crop` to those of the unaugmented one. If a teacher has
 * no left/right joint pairs, its heatmaps cannot be flipped, so the flipped crop is cached as a second view.
 */
async function loadCacheViews(
  samples: readonly (Person & { crop: Crop })[],
  teachers: readonly PoseCard[],
  loader: CropLoader,
): Promise<NamedArrays> {
  const canFlipHeatmaps = teachers.every(({ skeleton }) => skeleton.mirror);
  const unaugmentedSamples = samples.map((sample) => ({
    ...sample,
    appearance: undefined,
    crop: { ...sample.box, flipped: !canFlipHeatmaps && sample.crop.flipped },
  }));
  const sizesByKey = Object.fromEntries(teachers.map(({ input }) => [getPixelsKey(input), input]));
  const affinesByKey = mapValues(sizesByKey, (size) => {
    const computeAffine = (crop: Crop) => computeInputToImageAffine(crop, size);
    const affines = samples.flatMap(({ crop }, index) =>
      composeAffine(computeAffine(crop), invertAffine(computeAffine(unaugmentedSamples[index].crop))),
    );
    return createFloat32Array(affines, [samples.length, 2, 3]);
  });
  return {
    ...addKeyPrefix(CACHED_VIEW_PREFIX, await loader.loadBatch(unaugmentedSamples, Object.values(sizesByKey))),
    ...addKeyPrefix(WARP_PREFIX, affinesByKey),
  };
}

/**
 * Creates the function that loads an augmented crop of each of `people` at the input size of each model, and its labels.
 * `seedKeys[i]` seeds the augmentation of `people[i]`. A teacher sees the student's colors and erased region only if it
 * runs on every batch at the student's input size.
 */
export function createBatchLoader(
  { recipe, card: { skeleton, input } }: StudentDefinition<PoseRecipe, PoseCard>,
  teachers: readonly TeacherModel<PoseCard>[],
  loader: CropLoader,
): DataPipeline<PoseRecipe, PoseCard, Person, unknown>["loadAugmentedBatch"] {
  const keypointCaches = teachers.filter(isKeypointTeacher).map((teacher) => new KeypointCache(teacher, loader));
  const heatmapCards = teachers.filter((teacher) => !isKeypointTeacher(teacher)).map(({ card }) => card);
  return async (people, seedKeys, progress = 0) => {
    const config = scheduleAugmentation(recipe.augment, progress);
    const { color = 0, eraseChance = 0 } = config;
    const samples = people.map((person, index) => {
      const random = new Random(...seedKeys[index]);
      const crop = sampleAugmentedCrop(person, skeleton, input, config, random);
      return { ...person, crop, appearance: sampleAppearance(color, eraseChance, random) };
    });
    const labels = toLabelArrays(
      samples.map(({ joints, crop }) => transformJointsToCrop(joints, skeleton, crop, input)),
    );
    const pendingViews = recipe.bank
      ? [loader.loadBatch(samples, [input]), loadCacheViews(samples, heatmapCards, loader)]
      : [loader.loadBatch(samples, [input, ...heatmapCards.map((card) => card.input)])];
    const pendingKeypoints = keypointCaches.map(async (cache) => ({
      [getKeypointsKey(cache.teacher)]: await cache.loadBatch(samples),
    }));
    return Object.assign(labels, ...(await Promise.all([...pendingViews, ...pendingKeypoints])));
  };
}
