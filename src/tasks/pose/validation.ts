import type { JobEventListener } from "../../core/events.js";
import { unstackPixels } from "../../core/image.js";
import { range } from "../../core/math.js";
import { Random } from "../../core/random.js";
import { formatCombinedLayout } from "../../data/dataset.js";
import { hasLegacySplits } from "../../data/holdout.js";
import type { BySplit } from "../../data/splits.js";
import type { FileErrors } from "../../data/unreadable-files.js";
import { type CheckedDataset, type DatasetReport, openCheckedDataset, validateDataset } from "../../data/validation.js";
import type { Skeleton } from "../../runtime/pose/skeleton.js";
import type { Person, PoseDataOptions, PoseEvalSplit } from "./datasets/dataset.js";
import { logFlipSupport, matchJoints, resolveSkeletonOverride } from "./datasets/skeletons.js";
import { resolvePoseInputSize } from "./defaults.js";
import { createHoldoutRecord, createLegacyHoldoutRecord, type PoseHoldout } from "./holdout.js";
import { PersonIdentifier } from "./identities.js";
import { CropLoader } from "./loader.js";
import type { PoseRecipe } from "./recipes.js";
import {
  loadOfficialSplit,
  loadTrainingData,
  type OpenedPoseDataset,
  openPoseDatasets,
  type PoseTrainingData,
  remapJoints,
} from "./splits.js";
import { sampleAugmentedCrop, transformJointsToCrop } from "./transforms.js";

export interface PoseDatasetIndex extends PoseTrainingData {
  /** The student's skeleton. Unless the recipe has an extended model, it is that of the first dataset. */
  readonly skeleton: Skeleton;
  /** One dataset for each `--data` path. */
  readonly datasets: readonly OpenedPoseDataset[];
  readonly test?: PoseEvalSplit;
  /** The errors of invalid annotation files, and of images that do not match their annotations. */
  readonly fileErrors: BySplit<FileErrors>;
}

/** Adapts the datasets of a recipe to its initial model. */
export interface DatasetAdapter extends Pick<PoseDataOptions, "completeBoxes"> {
  /** Returns the student's skeleton. */
  readonly resolveSkeleton?: (datasets: readonly OpenedPoseDataset[]) => Skeleton;
}

/** Reads the annotations and assigns them to splits. Images are decoded only to select a holdout. */
export async function indexPoseDataset(
  recipe: PoseRecipe,
  identifier: PersonIdentifier,
  notify: JobEventListener,
  { completeBoxes, resolveSkeleton = ([first]) => first.skeleton }: DatasetAdapter = {},
): Promise<PoseDatasetIndex> {
  const fileErrors = { train: new Map(), validation: new Map(), test: new Map() };
  const options = { category: recipe.category, legacyConventions: recipe.legacyConventions, completeBoxes, notify };
  const datasets = await openPoseDatasets(recipe.data, await resolveSkeletonOverride(recipe), fileErrors, options);
  const skeleton = resolveSkeleton(datasets);
  const selectHoldout = async (people: readonly Person[], fraction: number): Promise<PoseHoldout> => {
    if (hasLegacySplits(recipe)) return createLegacyHoldoutRecord(people, fraction);
    if (fraction > 0) await identifier.read(people, notify);
    return createHoldoutRecord(people, fraction, (person) => identifier.getIdentity(person));
  };
  const trainingData = await loadTrainingData(datasets, recipe.holdOut, selectHoldout, skeleton);
  const test = await loadOfficialSplit(datasets, "test");
  const [{ path }] = datasets;
  for (const evalSplit of [trainingData.validation, test]) {
    // This throws unless the student's skeleton has every joint that the split evaluates.
    if (evalSplit) matchJoints(evalSplit.skeleton, skeleton, path);
  }
  return { ...trainingData, skeleton, datasets, test, fileErrors };
}

/** Decodes every image. The samples of all splits in the report have the student's joint order. */
export async function validatePoseDataset(
  { skeleton, datasets, people, validation, test, hasHoldout, fileErrors }: PoseDatasetIndex,
  identifier: PersonIdentifier,
  notify: JobEventListener,
): Promise<DatasetReport<Person>> {
  const listSamples = (evalSplit?: PoseEvalSplit): Person[] =>
    evalSplit ? remapJoints(skeleton, evalSplit.split.people, evalSplit.skeleton) : [];
  const splits = { train: people, validation: listSamples(validation), test: listSamples(test) };
  await identifier.read(Object.values(splits).flat(), notify);
  return validateDataset<Person>(
    {
      layout: formatCombinedLayout(datasets),
      terms: { samples: "people", files: "pictures", category: "joint" },
      fileKind: "images",
      splits,
      holdoutSplits: hasHoldout ? ["validation"] : [],
      categories: skeleton.joints,
      fileErrors,
      getCategories: ({ joints }) => skeleton.joints.filter((_, jointIndex) => joints[jointIndex]),
      getFileName: ({ image }) => image,
      getSourcePath: ({ image }) => image,
      getIdentity: (person) => identifier.getIdentity(person),
      readSample: ({ image }) => identifier.assertReadable(image),
    },
    notify,
  );
}

const PREVIEW_CROP_COUNT = 4;

/** Validates a dataset for `check`. A preview is several augmented crops of one person, with their keypoints. */
export async function checkPoseDataset(recipe: PoseRecipe, notify: JobEventListener): Promise<CheckedDataset<Person>> {
  await using resources = new AsyncDisposableStack();
  const loader = resources.use(new CropLoader("cpu", false));
  const identifier = new PersonIdentifier(loader);
  const index = await indexPoseDataset(recipe, identifier, notify);
  const [{ skeleton }] = index.datasets;
  logFlipSupport(skeleton, notify);
  const inputSize = resolvePoseInputSize(recipe, { teachers: [], device: "cpu", notify });
  return openCheckedDataset(
    resources.move(),
    () => validatePoseDataset(index, identifier, notify),
    async (person, seedKey) => {
      const samples = range(PREVIEW_CROP_COUNT).map((cropIndex) => ({
        ...person,
        crop: sampleAugmentedCrop(person, skeleton, inputSize, recipe.augment, new Random(...seedKey, cropIndex)),
      }));
      const cropJoints = samples.map(({ joints, crop }) => transformJointsToCrop(joints, skeleton, crop, inputSize));
      return {
        label: `${person.joints.filter(Boolean).length}/${person.joints.length} joints`,
        file: person.image,
        images: unstackPixels(await loader.loadPixels(samples, inputSize)),
        poses: { skeleton, joints: cropJoints },
      };
    },
  );
}
