import { once } from "es-toolkit";
import * as z from "zod";
import type { PoseCard } from "../../core/card.js";
import { mapValues } from "../../core/collections.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { formatCombinedLayout, loadDatasetModule } from "../../data/dataset.js";
import { sampleSubset } from "../../data/sampling.js";
import {
  type BySplit,
  type CalibrationSubset,
  type SplitCandidates,
  type SplitName,
  selectCalibrationSource,
  selectReportedSplit,
} from "../../data/splits.js";
import type { FileErrors } from "../../data/unreadable-files.js";
import { isModulePath } from "../../platform/user-modules.js";
import { findJointIndices, type Skeleton } from "../../runtime/pose/skeleton.js";
import {
  type BoxCompleter,
  listImagePaths,
  type Person,
  type PoseDataOptions,
  type PoseDataset,
  type PoseEvalSplit,
  type PoseSplit,
} from "./datasets/dataset.js";
import { assertNoFileErrors } from "./datasets/files.js";
import { openPoseDataset } from "./datasets/open.js";
import { assertSkeletonApplied, resolveSkeletonOverride, type SkeletonOverride } from "./datasets/skeletons.js";
import { createHoldoutPredicate, matchesHoldoutRecord, type PoseHoldout } from "./holdout.js";

/** A dataset with the `--data` path that it was opened from. */
export interface OpenedPoseDataset extends PoseDataset {
  readonly path: string;
}

const splitReaderSchema = z
  .custom<() => Promise<PoseSplit>>((read) => typeof read === "function", "expected a function that reads the split")
  .optional();

const datasetModuleSchema = z.object({
  layout: z.string(),
  skeleton: z.custom<Skeleton>((value) => Array.isArray((value as Skeleton)?.joints), "expected makeSkeleton's result"),
  splits: z.strictObject({ train: splitReaderSchema, validation: splitReaderSchema, test: splitReaderSchema }),
});

async function openDatasetPath(
  path: string,
  skeleton: Skeleton | undefined,
  fileErrors: Partial<BySplit<FileErrors>> | undefined,
  options: PoseDataOptions,
): Promise<OpenedPoseDataset> {
  const dataset: PoseDataset = await (isModulePath(path)
    ? loadDatasetModule(path, datasetModuleSchema)
    : openPoseDataset(path, { ...options, skeleton }));
  // Each reader is memoized, because a run requests a split more than once and reading a large split takes seconds.
  const splits = mapValues(
    dataset.splits,
    (readSplit, name) => readSplit && once(() => readSplit(fileErrors?.[name as SplitName])),
  );
  return { ...dataset, path, splits };
}

/**
 * Opens each `--data` path. When a split is read, its invalid files are added to its entry of `fileErrors`; if it has
 * no entry, they are an error.
 */
export async function openPoseDatasets(
  paths: readonly string[],
  skeleton: SkeletonOverride | undefined,
  fileErrors?: Partial<BySplit<FileErrors>>,
  options: PoseDataOptions = {},
): Promise<OpenedPoseDataset[]> {
  if (options.category !== undefined && paths.length > 0 && paths.every(isModulePath)) {
    throw new UserError(
      `--category has no effect on the dataset module ${paths[0]}. Remove it, and filter in the module.`,
    );
  }
  const datasets = await Promise.all(paths.map((path) => openDatasetPath(path, skeleton, fileErrors, options)));
  assertSkeletonApplied(skeleton, datasets);
  return datasets;
}

/** Loads the split `name` of the first dataset that defines one. */
export async function loadOfficialSplit(
  datasets: readonly OpenedPoseDataset[],
  name: "validation" | "test",
): Promise<PoseEvalSplit | undefined> {
  const dataset = datasets.find(({ splits }) => splits[name]);
  const split = await dataset?.splits[name]?.();
  return dataset && split && { name, split, skeleton: dataset.skeleton };
}

async function loadTrainingSplit({ splits, path }: OpenedPoseDataset): Promise<PoseSplit> {
  if (splits.train) return splits.train();
  const problem = `no training split: the annotation file names indicate only ${Object.keys(splits).join(" and ")} data`;
  throw new UserError(`${path}: ${problem}. To train on a file, give it a name with "train" in it.`);
}

/** The first dataset defines the student's joints, so it must have a training split. */
export async function assertHasTrainingSplit([firstDataset]: readonly OpenedPoseDataset[]): Promise<void> {
  await loadTrainingSplit(firstDataset);
}

function selectHoldoutSplit(training: PoseSplit, holdout: PoseHoldout, skeleton: Skeleton): PoseEvalSplit | undefined {
  const split = training.select(createHoldoutPredicate(holdout));
  return split.people.length > 0 ? { name: "validation", split, skeleton } : undefined;
}

/** A model's `holdout` applies only if it was recorded for the training split of the first dataset. */
function listSplitCandidates(
  datasets: readonly OpenedPoseDataset[],
  holdout: PoseHoldout | undefined,
): SplitCandidates<PoseEvalSplit> {
  const [{ skeleton }] = datasets;
  const loadSplitAndHoldout = once(async () => {
    const split = await loadTrainingSplit(datasets[0]);
    return { split, matchingHoldout: holdout && matchesHoldoutRecord(split.people, holdout) ? holdout : undefined };
  });
  return {
    hasTestSplit: datasets.some(({ splits }) => splits.test),
    loadTest: () => loadOfficialSplit(datasets, "test"),
    loadValidation: () => loadOfficialSplit(datasets, "validation"),
    async loadHoldout() {
      const { split, matchingHoldout } = await loadSplitAndHoldout();
      return matchingHoldout && selectHoldoutSplit(split, matchingHoldout, skeleton);
    },
    async loadTraining() {
      const { split, matchingHoldout } = await loadSplitAndHoldout();
      if (!matchingHoldout) return { name: "training", split, skeleton };
      const isHeldOut = createHoldoutPredicate(matchingHoldout);
      return { name: "training", split: split.select((image) => !isHeldOut(image)), skeleton };
    },
    async loadAll() {
      const { split, matchingHoldout } = await loadSplitAndHoldout();
      return { name: matchingHoldout ? "training" : "all", split, skeleton };
    },
  };
}

/** Selects the split that a model with this `holdout` is reported on, by the precedence of `selectReportedSplit`. */
export function selectTestSplit(
  datasets: readonly OpenedPoseDataset[],
  holdout: PoseHoldout | undefined,
): Promise<PoseEvalSplit> {
  return selectReportedSplit(listSplitCandidates(datasets, holdout));
}

/** Samples whole images, as many as hold about `subset.maxSampleCount` people. */
async function selectCalibrationSplit(
  datasets: readonly OpenedPoseDataset[],
  holdout: PoseHoldout | undefined,
  subset: CalibrationSubset,
): Promise<PoseEvalSplit> {
  const source = await selectCalibrationSource(listSplitCandidates(datasets, holdout), subset);
  const images = listImagePaths(source.split.people);
  const imageCount = Math.ceil((subset.maxSampleCount * images.length) / source.split.people.length);
  const selectedImages = new Set(sampleSubset(images, imageCount));
  return { ...source, split: source.split.select((image) => selectedImages.has(image)) };
}

export interface PoseEvaluationRequest {
  readonly data: readonly string[];
  /** A file of detected boxes, which replace the annotated boxes for cropping. */
  readonly boxes?: string;
  /** The joint names for a dataset that has none. The default is the model's skeleton. */
  readonly skeleton?: string | string[];
  /** The name or ID of the category to read, in a dataset that has several skeletons. */
  readonly category?: string | number;
  readonly calibrationSubset?: CalibrationSubset;
}

/** Selects the split on which `eval` evaluates the model with this `card`, or the requested calibration subset. */
export async function selectEvalSplit(
  request: PoseEvaluationRequest,
  card: PoseCard,
  notify: JobEventListener,
  completeBoxes?: BoxCompleter,
): Promise<PoseEvalSplit> {
  const skeleton = await resolveSkeletonOverride(request, card.skeleton);
  // A run may have skipped invalid training files, so they are an error only if that whole split is evaluated.
  const trainingErrors: FileErrors = new Map();
  const datasets = await openPoseDatasets(
    request.data,
    skeleton,
    { train: trainingErrors },
    { category: request.category, completeBoxes, notify },
  );
  notify(createNoteEvent(`${formatCombinedLayout(datasets)} data.`));
  if (request.calibrationSubset) return selectCalibrationSplit(datasets, card.heldOut, request.calibrationSubset);

  const evalSplit = await selectTestSplit(datasets, card.heldOut);
  if (evalSplit.name === "all" || evalSplit.name === "training") {
    assertNoFileErrors(request.data[0], trainingErrors, listImagePaths(evalSplit.split.people));
  }
  if (trainingErrors.size > 0) {
    notify(createNoteEvent(`Invalid training files are skipped: ${formatTruncatedList([...trainingErrors.keys()])}.`));
  }
  return evalSplit;
}

/** Reorders the joints of `people` from `sourceSkeleton` to `targetSkeleton`. Joints that `sourceSkeleton` lacks become null. */
export function remapJoints(targetSkeleton: Skeleton, people: readonly Person[], sourceSkeleton: Skeleton): Person[] {
  const jointIndices = findJointIndices(targetSkeleton.joints, sourceSkeleton.joints);
  return people.map((person) => ({ ...person, joints: jointIndices.map((index) => person.joints[index] ?? null) }));
}

export interface PoseTrainingData {
  /** The training instances of every dataset, in the student's joint order. */
  readonly people: readonly Person[];
  readonly validation?: PoseEvalSplit;
  readonly holdout: PoseHoldout;
  /** Whether `validation` is held out from the training split. */
  readonly hasHoldout: boolean;
}

/** Loads the training data. If no dataset has a validation split, `holdoutFraction` of the first is held out as one. */
export async function loadTrainingData(
  datasets: readonly OpenedPoseDataset[],
  holdoutFraction: number,
  selectHoldout: (people: readonly Person[], fraction: number) => PoseHoldout | Promise<PoseHoldout>,
  skeleton = datasets[0].skeleton,
): Promise<PoseTrainingData> {
  const [{ path: firstPath }] = datasets;
  const trainingDatasets = datasets.filter(({ splits }) => splits.train);
  const trainingSplits = await Promise.all(trainingDatasets.map(loadTrainingSplit));
  const firstSplit = trainingSplits.at(0);
  const officialValidation = await loadOfficialSplit(datasets, "validation");
  const holdout = await selectHoldout(firstSplit?.people ?? [], officialValidation ? 0 : holdoutFraction);
  const validation =
    officialValidation ?? (firstSplit && selectHoldoutSplit(firstSplit, holdout, trainingDatasets[0].skeleton));
  const holdoutImages = new Set(officialValidation ? [] : listImagePaths(validation?.split.people ?? []));

  const people = trainingDatasets.flatMap((dataset, datasetIndex) => {
    if (findJointIndices(skeleton.joints, dataset.skeleton.joints).every((index) => index < 0)) {
      throw new UserError(
        `${dataset.path} has no joint name in common with ${firstPath}. Name its joints with --skeleton.`,
      );
    }
    const trainingPeople = trainingSplits[datasetIndex].people.filter(({ image }) => !holdoutImages.has(image));
    return remapJoints(skeleton, trainingPeople, dataset.skeleton);
  });
  return { people, validation, holdout, hasHoldout: holdoutImages.size > 0 };
}
