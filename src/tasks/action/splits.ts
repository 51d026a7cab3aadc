import { statSync } from "node:fs";
import { basename } from "node:path";
import type { ActionCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { Random } from "../../core/random.js";
import { formatCombinedLayout } from "../../data/dataset.js";
import { selectStableHoldout } from "../../data/holdout.js";
import { sampleSubset } from "../../data/sampling.js";
import {
  type CalibrationSubset,
  type SplitCandidates,
  selectCalibrationSource,
  selectReportedSplit,
} from "../../data/splits.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { assertColumnsExist } from "./datasets/columns.js";
import type { ActionDataset, ActionDatasetOptions, ActionEvalSplit, ActionSample } from "./datasets/dataset.js";
import { openActionDataset } from "./datasets/open.js";
import { getSubjectGroup } from "./datasets/subject-groups.js";
import type { ClipIdentifier } from "./identities.js";
import type { ActionDataConfig } from "./recipes.js";

/**
 * Opens each `--data` path, and concatenates their splits into one dataset. Unlike `columns`, `defaultColumns` may name
 * columns that the data does not have.
 */
export async function loadActionSplits(
  { data, ...options }: { readonly data: readonly string[] } & Omit<ActionDatasetOptions, "notify">,
  notify: JobEventListener,
  defaultColumns?: ActionDatasetOptions["columns"],
): Promise<Required<ActionDataset>> {
  const datasets: ActionDataset[] = [];
  const headings: string[] = [];
  const onHeadings = (tableHeadings: readonly string[]): number => headings.push(...tableHeadings);
  const columns = { ...defaultColumns, ...options.columns };
  for (const path of data) datasets.push(await openActionDataset(path, { ...options, columns, onHeadings, notify }));
  assertColumnsExist(options, headings, data);
  return {
    layout: formatCombinedLayout(datasets),
    classes: [...new Set(datasets.flatMap(({ classes }) => classes))],
    train: datasets.flatMap(({ train }) => train),
    validation: datasets.flatMap(({ validation = [] }) => validation),
    test: datasets.flatMap(({ test = [] }) => test),
  };
}

/**
 * The holdout record in a model card. `groups` are the digests of the groups that the model was not trained on, and
 * `samples` are digests that identify the dataset even after clips are added or removed.
 */
export type ActionHoldout = NonNullable<ActionCard["heldOut"]>;

const HOLDOUT_DIGEST_COUNT = 16;

function computeGroupDigest({ group }: ActionSample): string {
  return fingerprint([group]);
}

function computeSampleDigest({ path, start, label }: ActionSample): string {
  const stats = statSync(path, { throwIfNoEntry: false });
  return fingerprint([JSON.stringify([basename(path), start, label, stats?.isFile() && stats.size])]);
}

function countByClass(samples: readonly ActionSample[]): Map<string, number> {
  return new Map([...Map.groupBy(samples, ({ label }) => label)].map(([label, { length }]) => [label, length]));
}

/** Holds out about `fraction` of each class, and keeps each subject's clips and the copies of a clip together. */
export function selectHoldoutSamples(
  samples: readonly ActionSample[],
  fraction: number,
  getIdentity: ClipIdentifier,
): ActionSample[] {
  return selectStableHoldout(samples, fraction, {
    getName: getSubjectGroup,
    listIdentities: (sample) => [{ ...getIdentity(sample), source: getSubjectGroup(sample) }],
    getClass: ({ label }) => label,
  });
}

/** Split version 1: holds out shuffled groups until `fraction` of each class is held out, but never a whole class. */
export function selectLegacyHoldoutSamples(samples: readonly ActionSample[], fraction: number): ActionSample[] {
  const totalCounts = countByClass(samples);
  const holdoutCounts = new Map<string, number>();
  const samplesByGroup = Map.groupBy(samples, getSubjectGroup);
  const holdoutGroups = new Set<string>();
  for (const group of new Random("hold out").toShuffled([...samplesByGroup.keys()].sort())) {
    const classCounts = [...countByClass(samplesByGroup.get(group) ?? [])].map(([label, groupCount]) => {
      const countBefore = holdoutCounts.get(label) ?? 0;
      return { label, countBefore, countAfter: countBefore + groupCount, totalCount: totalCounts.get(label) ?? 0 };
    });
    const isNeeded = classCounts.some(({ countBefore, totalCount }) => countBefore < fraction * totalCount);
    const wouldEmptyClass = classCounts.some(({ countAfter, totalCount }) => countAfter === totalCount);
    if (!isNeeded || wouldEmptyClass) continue;
    for (const { label, countAfter } of classCounts) holdoutCounts.set(label, countAfter);
    holdoutGroups.add(group);
  }
  return samples.filter((sample) => holdoutGroups.has(getSubjectGroup(sample)));
}

/** Records the groups of `holdoutSamples`, and the digests of the first few `evalSamples`. */
export function createHoldoutRecord(
  holdoutSamples: readonly ActionSample[],
  evalSamples = holdoutSamples,
): ActionHoldout {
  const samples = evalSamples.slice(0, HOLDOUT_DIGEST_COUNT).map(computeSampleDigest);
  return { groups: [...new Set(holdoutSamples.map(computeGroupDigest))], samples };
}

/** Returns whether `samples` include the data that `holdout` was created from. */
function matchesHoldoutRecord(samples: readonly ActionSample[], holdout: ActionHoldout | undefined): boolean {
  return holdout !== undefined && samples.some((sample) => holdout.samples.includes(computeSampleDigest(sample)));
}

/** Returns those of `samples` that `holdout` records, or none if it was created from another dataset. */
export function restoreHoldout(samples: readonly ActionSample[], holdout: ActionHoldout | undefined): ActionSample[] {
  const holdoutGroups = new Set(holdout?.groups);
  const holdoutSamples = samples.filter((sample) => holdoutGroups.has(computeGroupDigest(sample)));
  return matchesHoldoutRecord(holdoutSamples, holdout) ? holdoutSamples : [];
}

/** Returns whether the model with `modelHoldout` was trained on any of `holdoutSamples`, a subset of `allSamples`. */
export function hasTrainedOnHoldout(
  holdoutSamples: readonly ActionSample[],
  allSamples: readonly ActionSample[],
  modelHoldout: ActionHoldout | undefined,
): boolean {
  const unseenGroups = new Set(modelHoldout?.groups);
  return (
    matchesHoldoutRecord(allSamples, modelHoldout) &&
    holdoutSamples.some((sample) => !unseenGroups.has(computeGroupDigest(sample)))
  );
}

/** Returns undefined if `samples` is empty. */
export function createEvalSplit(name: string, samples: readonly ActionSample[]): ActionEvalSplit | undefined {
  return samples.length > 0 ? { name, samples } : undefined;
}

export function createNoTrainingClipsError({ data }: ActionDataConfig): UserError {
  return new UserError(
    `${data.join(", ")}: there are no training clips. Pass a dataset with a training split to --data.`,
  );
}

function listSplitCandidates(
  { train, validation, test }: Required<ActionDataset>,
  holdout: ActionHoldout | undefined,
): SplitCandidates<ActionEvalSplit> {
  return {
    hasTestSplit: test.length > 0,
    loadTest: () => createEvalSplit("test", test),
    loadValidation: () => createEvalSplit("validation", validation),
    loadHoldout: () => createEvalSplit("held-out", restoreHoldout(train, holdout)),
    loadTraining() {
      const holdoutSamples = new Set(restoreHoldout(train, holdout));
      return { name: "training", samples: train.filter((sample) => !holdoutSamples.has(sample)) };
    },
    loadAll: () => ({ name: "all", samples: train }),
  };
}

export interface ActionEvaluationRequest extends ActionDataConfig {
  readonly calibrationSubset?: CalibrationSubset;
}

/**
 * Selects the split on which `eval` evaluates the model with this `card`, or the requested calibration subset. The
 * dataset is read with the options of the model's run by default. Predictions from other programs have no card.
 */
export async function selectEvalSplit(
  { calibrationSubset, ...config }: ActionEvaluationRequest,
  card: ActionCard | undefined,
  notify: JobEventListener,
): Promise<ActionEvalSplit & Pick<ActionDataConfig, "framePatterns">> {
  const { reading: runOptions = {}, heldOut: holdout } = card ?? {};
  const { background = runOptions.background } = config;
  // A trained model without `columns` predates that option, and its holdout depends on the columns that it ignored.
  const strictAnnotations = !holdout || Boolean(runOptions.columns ?? config.columns);
  const dataset = await loadActionSplits(
    {
      ...config,
      background,
      strictAnnotations,
      defaultSplit: runOptions.split,
      evalSplitOnly: !calibrationSubset,
    },
    notify,
    runOptions.columns,
  );
  const canReusePatterns =
    runOptions.framePatterns &&
    matchesHoldoutRecord([...dataset.test, ...dataset.validation, ...dataset.train], holdout);
  const { framePatterns = canReusePatterns ? runOptions.framePatterns : undefined } = config;

  const candidates = listSplitCandidates(dataset, holdout);
  if (calibrationSubset) {
    const { name, samples } = await selectCalibrationSource(candidates, calibrationSubset);
    if (samples.length === 0) throw createNoTrainingClipsError(config);
    return { name, samples: sampleSubset(samples, calibrationSubset.maxSampleCount), framePatterns };
  }
  const split = await selectReportedSplit(candidates);
  notify(createNoteEvent(`${dataset.layout}: ${split.samples.length} clips to score.`));
  return { ...split, framePatterns };
}
