import { basename } from "node:path";
import type { ClipInput } from "../../core/card.js";
import { formatTruncatedList } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { hasLegacySplits } from "../../data/holdout.js";
import { sampleSubset } from "../../data/sampling.js";
import { type CheckedDataset, type DatasetReport, openCheckedDataset, validateDataset } from "../../data/validation.js";
import { formatVideoSource } from "../../media/video-source.js";
import type { PoseModelOpener } from "../../train/data-module.js";
import { type ActionContext, createRunPoseModels, openActionContext } from "./context.js";
import type { ActionDataset, ActionEvalSplit, ActionSample } from "./datasets/dataset.js";
import { findSuspectedSubjectLeaks, inferSubjectGroups } from "./datasets/subject-groups.js";
import { assertClipExists, ensureVideoDecoder } from "./datasets/unreadable-clips.js";
import { applyActionDefaults } from "./defaults.js";
import { type ClipIdentifier, identifyClips } from "./identities.js";
import { ClipLoader } from "./loader.js";
import { isMostlyEmpty } from "./pose-tracks.js";
import { loadPreviewFrames } from "./previews.js";
import { type ActionRecipe, selectsKeypoints } from "./recipes.js";
import {
  type ActionHoldout,
  createEvalSplit,
  createHoldoutRecord,
  loadActionSplits,
  selectHoldoutSamples,
  selectLegacyHoldoutSamples,
} from "./splits.js";

interface ActionDatasetIndex extends Pick<ActionDataset, "layout" | "classes" | "train"> {
  readonly validation?: ActionEvalSplit;
  readonly test: readonly ActionSample[];
  readonly holdout: ActionHoldout;
  /** If false, only a few training clips are decoded before training, and the others are only checked to exist. */
  readonly readFirst: boolean;
  readonly getIdentity: ClipIdentifier;
}

/**
 * A dataset with more clips is decoded lazily by default, since decoding all of Kinetics takes a day. UCF101, with
 * 13,320 clips, is still decoded before training.
 */
const MAX_EAGER_CLIP_COUNT = 20_000;

export const isLargeDataset = (clipCount: number): boolean => clipCount > MAX_EAGER_CLIP_COUNT;

function warnOfSubjectLeaks(
  holdoutSamples: readonly ActionSample[],
  trainingSamples: readonly ActionSample[],
  notify: JobEventListener,
): void {
  const suspectedPairs = findSuspectedSubjectLeaks(holdoutSamples, trainingSamples);
  if (suspectedPairs.length === 0) return;
  const problem = `${formatTruncatedList(suspectedPairs, 3)}: one is scored and the other trained on, so scores will be too high if they show one person`;
  notify(createNoteEvent(`${problem}. List the clips in a .csv table with the columns video, label and person.`));
}

/**
 * Lists the clips and, if they are decoded before training, hashes them. If the dataset has no validation split, whole
 * groups are held out as one.
 */
export async function indexActionDataset(
  recipe: ActionRecipe,
  loader: ClipLoader,
  context: ActionContext,
): Promise<ActionDatasetIndex> {
  const { notify } = context;
  const dataset = await loadActionSplits(recipe, notify);
  const allSamples = [...dataset.train, ...dataset.validation, ...dataset.test];
  const { readFirst = !isLargeDataset(allSamples.length) } = recipe;
  // The input does not depend on the sample count. The caller logs the defaults, once it has that count.
  const [, input] = applyActionDefaults(recipe, 0, dataset.classes, { ...context, notify() {} });
  const getIdentity = await identifyClips(readFirst ? allSamples : [], loader, input, notify);

  const groupedSamples = recipe.groupNamesakes === false ? dataset.train : inferSubjectGroups(dataset.train);
  const selectHoldout = hasLegacySplits(recipe) ? selectLegacyHoldoutSamples : selectHoldoutSamples;
  const holdoutSamples =
    dataset.validation.length > 0 ? [] : selectHoldout(groupedSamples, recipe.holdOut, getIdentity);
  const holdoutSet = new Set(holdoutSamples);
  const train = groupedSamples.filter((sample) => !holdoutSet.has(sample));
  const validation = createEvalSplit("validation", dataset.validation) ?? createEvalSplit("held-out", holdoutSamples);
  const reportedSplit = createEvalSplit("test", dataset.test) ?? validation;
  const reportedHoldout = reportedSplit?.name === "held-out" ? holdoutSamples : [];
  warnOfSubjectLeaks(reportedHoldout, train, notify);

  // The card records a partition's test clips too, because `eval` could not identify them without the partition.
  const recordedSamples = recipe.partition && reportedSplit ? reportedSplit.samples : reportedHoldout;
  const holdout = createHoldoutRecord(recordedSamples, reportedSplit?.samples ?? train);
  const { layout, classes, test } = dataset;
  return { layout, classes, train, validation, test, holdout, readFirst, getIdentity };
}

/** Lazy validation decodes this many clips: enough to estimate their length, and to find an error that all share. */
const SPOT_CHECK_COUNT = 16;

interface ClipValidationOptions {
  /** The student's input, for which the clips of every split are decoded. */
  readonly input: ClipInput;
  /** The inputs of the student and the teachers, for which the training clips are decoded too. */
  readonly views: readonly ClipInput[];
  /** Receives the length of each decoded clip in frames of `input`, keyed by `formatVideoSource`. */
  readonly frameCounts?: Map<string, number>;
}

export async function validateActionDataset(
  { layout, classes, train, validation, test, readFirst, getIdentity }: ActionDatasetIndex,
  loader: ClipLoader,
  { input, views, frameCounts }: ClipValidationOptions,
  notify: JobEventListener,
): Promise<DatasetReport<ActionSample>> {
  const splits = { train, validation: validation?.samples ?? [], test };
  await ensureVideoDecoder(Object.values(splits).flat(), notify);
  const spotCheckSamples = readFirst ? undefined : new Set(sampleSubset(train, SPOT_CHECK_COUNT));
  const emptyClipNames = new Set<string>();
  const report = await validateDataset<ActionSample>(
    {
      layout,
      terms: { samples: "clips", files: "clips", category: "class" },
      fileKind: "clips",
      splits,
      holdoutSplits: validation?.name === "held-out" ? ["validation"] : [],
      categories: classes,
      getCategories: ({ label }) => [label],
      getFileName: formatVideoSource,
      getSourcePath: ({ path, start }) => (readFirst && start === undefined ? path : undefined),
      getIdentity,
      async readSample(sample, split) {
        if (spotCheckSamples && !spotCheckSamples.has(sample)) return assertClipExists(sample);
        const { frameCount } = await loader.preload(sample, input);
        frameCounts?.set(formatVideoSource(sample), frameCount);
        if (input.stream === "keypoints" && isMostlyEmpty(await loader.loadPoseTrack(sample, input))) {
          emptyClipNames.add(formatVideoSource({ ...sample, path: basename(sample.path) }));
        }
        if (split === "train") for (const view of views) await loader.preload(sample, view);
      },
    },
    notify,
  );
  if (emptyClipNames.size > 0) {
    const names = formatTruncatedList([...emptyClipNames].sort(), 3);
    notify(createNoteEvent(`The pose model finds no person in most frames of ${emptyClipNames.size} clips: ${names}.`));
  }
  return report;
}

const PREVIEW_FRAME_COUNT = 8;

/** Validates a dataset for `check`. A preview is evenly spaced frames of one augmented clip. */
export async function checkActionDataset(
  recipe: ActionRecipe,
  notify: JobEventListener,
  openPoseModel?: PoseModelOpener,
): Promise<CheckedDataset<ActionSample>> {
  await using resources = new AsyncDisposableStack();
  const dataContext = { teachers: [], device: "cpu", notify, openPoseModel } as const;
  const poseModels = createRunPoseModels(recipe, dataContext);
  const loader = resources.use(new ClipLoader("cpu", recipe.framePatterns, poseModels));
  // Pixel streams need no context, and opening one could download initial weights.
  const context = selectsKeypoints(recipe) ? await openActionContext(recipe, dataContext, poseModels) : dataContext;
  const index = await indexActionDataset({ ...recipe, readFirst: true }, loader, context);
  const [{ augment }, input] = applyActionDefaults(recipe, index.train.length, index.classes, context);
  return openCheckedDataset(
    resources.move(),
    () => validateActionDataset(index, loader, { input, views: [] }, notify),
    async (sample, seedKey) => {
      const frameCount = Math.min(PREVIEW_FRAME_COUNT, input.frames);
      const images = await loadPreviewFrames(loader, sample, input, frameCount, { ...augment, seedKey });
      return { label: sample.label, file: formatVideoSource(sample), images };
    },
  );
}
