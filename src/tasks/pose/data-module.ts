import type { PoseCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { createNoteEvent } from "../../core/events.js";
import { range } from "../../core/math.js";
import { createShuffledBatchSampler } from "../../data/sampling.js";
import type { DatasetReport } from "../../data/validation.js";
import { toCardSkeleton } from "../../runtime/pose/skeleton.js";
import {
  type DataContext,
  type DataModule,
  type EvalSplits,
  getEvalHardware,
  openDataModule,
} from "../../train/data-module.js";
import { createBatchLoader } from "./batches.js";
import { listImagePaths, type Person, type PoseEvalSplit } from "./datasets/dataset.js";
import { assertHasCommonJoints, logFlipSupport } from "./datasets/skeletons.js";
import { applyPoseDefaults, createPoseCard } from "./defaults.js";
import { evaluateSplit } from "./evaluate.js";
import { openExtension } from "./extension/setup.js";
import { createHoldoutPredicate, matchesHoldoutRecord } from "./holdout.js";
import { computePersonDigest, PersonIdentifier } from "./identities.js";
import { CropLoader } from "./loader.js";
import { resolveScoredJoints } from "./metrics/scored-joints.js";
import type { PoseRecipe } from "./recipes.js";
import { assertHasTrainingSplit, selectTestSplit } from "./splits.js";
import { indexPoseDataset, type PoseDatasetIndex, validatePoseDataset } from "./validation.js";

/** Returns whether the run of `card` had this dataset, and did not hold out all the images that this run does. */
function hasTrainedOnHoldout({ people, validation }: PoseDatasetIndex, { heldOut }: PoseCard): boolean {
  if (!heldOut || !validation || !matchesHoldoutRecord([...people, ...validation.split.people], heldOut)) return false;
  return !listImagePaths(validation.split.people).every(createHoldoutPredicate(heldOut));
}

async function selectReadableSplits(
  { datasets, validation, holdout }: PoseDatasetIndex,
  { problems }: DatasetReport<Person>,
): Promise<EvalSplits<PoseEvalSplit>> {
  const filterReadableImages = (evalSplit: PoseEvalSplit): PoseEvalSplit => ({
    ...evalSplit,
    split: evalSplit.split.select((image) => !problems.has(image)),
  });
  return {
    validation: validation && filterReadableImages(validation),
    test: filterReadableImages(await selectTestSplit(datasets, holdout)),
  };
}

/**
 * Repeats the people of the first dataset, on which a run is validated, √(other people / its people) times. A larger
 * dataset of other poses would otherwise take nearly all of the training steps.
 */
async function oversampleFirstDataset(people: readonly Person[], { datasets }: PoseDatasetIndex): Promise<Person[]> {
  const images = new Set(listImagePaths((await datasets[0].splits.train?.())?.people ?? []));
  const firstPeople = people.filter(({ image }) => images.has(image));
  const repeatCount = Math.round(Math.sqrt(people.length / Math.max(1, firstPeople.length) - 1));
  return [people, ...range(Math.max(0, repeatCount - 1)).map(() => firstPeople)].flat();
}

export async function openPoseDataModule(
  inputRecipe: PoseRecipe,
  context: DataContext<PoseCard>,
): Promise<DataModule<PoseRecipe, PoseCard>> {
  const { teachers, device, notify } = context;
  await using resources = new AsyncDisposableStack();
  const loader = resources.use(new CropLoader(device, true));
  const identifier = new PersonIdentifier(loader);
  using extension = openExtension(inputRecipe, context);
  const index = await indexPoseDataset(inputRecipe, identifier, notify, extension);
  const { skeleton } = index;
  for (const { card, path } of teachers) assertHasCommonJoints(skeleton, card.skeleton, `The teacher ${path}`, notify);
  await assertHasTrainingSplit(index.datasets);
  const joints = await resolveScoredJoints(inputRecipe.joints, skeleton, skeleton);

  return await openDataModule<PoseRecipe, PoseCard, Person, PoseEvalSplit>(inputRecipe, context, {
    loader: resources.move(),
    validateDataset: () => validatePoseDataset(index, identifier, notify),
    hasTrainedOnHoldout: (card) => hasTrainedOnHoldout(index, card),
    selectEvalSplits(report) {
      if (report.readableSamples.train.length === 0) {
        const paths = inputRecipe.data.join(", ");
        throw new UserError(`${paths}: the training split has no annotated people. Pass other data to --data.`);
      }
      return selectReadableSplits(index, report);
    },
    logSummary(report, { validation }) {
      const validationCount = validation?.split.people.length ?? 0;
      const counts = `${report.readableSamples.train.length} people to train on, ${validationCount} to validate on`;
      notify(createNoteEvent(`${report.index.layout} data with ${skeleton.joints.length} joints: ${counts}.`));
      logFlipSupport(toCardSkeleton(skeleton, inputRecipe.legacyConventions), notify);
    },
    async createPipeline(trainingSamples, { validation }) {
      const recipe = await applyPoseDefaults({ ...inputRecipe, ...extension?.recipe }, trainingSamples.length, context);
      const card = { ...createPoseCard(recipe, skeleton, context), ...extension?.card, heldOut: index.holdout };
      const sampledPeople = recipe.oversample ? await oversampleFirstDataset(trainingSamples, index) : trainingSamples;
      const estimator = { loader, hardware: getEvalHardware(device), flip: true, joints };
      return {
        recipe,
        card,
        validationSamples: validation?.split.people ?? [],
        getSampleId: computePersonDigest,
        getSamplePath: ({ image }) => image,
        sampleBatch: createShuffledBatchSampler(sampledPeople, recipe.batch, recipe.seed),
        loadAugmentedBatch: createBatchLoader({ recipe, card }, teachers, loader),
        evaluateSplit: (predictor, split, onProgress) =>
          evaluateSplit(predictor, split, { ...estimator, notify: onProgress }),
      };
    },
  });
}
