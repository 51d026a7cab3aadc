import { basename, dirname, parse } from "node:path";
import { mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import { Random } from "../core/random.js";

export const SPLIT_NAMES = ["train", "validation", "test"] as const;
export type SplitName = (typeof SPLIT_NAMES)[number];
export type BySplit<T> = Readonly<Record<SplitName, T>>;

export function mapSplits<From, To>(splits: BySplit<From>, transform: (value: From) => To): BySplit<To> {
  return mapValues(splits, transform) as BySplit<To>;
}

const SPLIT_NAME_PATTERNS: BySplit<RegExp> = {
  train: /^train(ing)?\d*$/i,
  validation: /^val(id|idation)?\d*$/i,
  test: /^test(ing)?\d*$/i,
};

/** Returns the split that a word such as "val2017" names, if any. */
export function parseSplitName(word: string): SplitName | undefined {
  return SPLIT_NAMES.find((split) => SPLIT_NAME_PATTERNS[split].test(word));
}

/** Returns the last split named in the file name of `path`, else the one named by its directory, else "train". */
export function inferSplitFromPath(path: string): SplitName {
  const words = [basename(dirname(path)), ...parse(path).name.split(/[^a-z\d]+/i)];
  return words.map(parseSplitName).findLast(Boolean) ?? "train";
}

/** Opens each of `paths` as the split that its name implies. Two paths for one split are an error. */
export function openSplitsByPath<T>(
  paths: readonly string[],
  openSplit: (path: string) => T,
): Partial<Record<SplitName, T>> {
  const pathsBySplit = new Map<SplitName, string>();
  for (const path of paths) {
    const split = inferSplitFromPath(path);
    const otherPath = pathsBySplit.get(split);
    if (otherPath !== undefined) {
      throw new UserError(`${otherPath} and ${path} could both be the ${split} split. Pass the path of one to --data.`);
    }
    pathsBySplit.set(split, path);
  }
  return Object.fromEntries([...pathsBySplit].map(([split, path]) => [split, openSplit(path)]));
}

/** Returns how many of `totalCount` items to hold out: at least 1, unless `fraction` is 0 or there is only one item. */
export function computeHoldoutCount(totalCount: number, fraction: number): number {
  return fraction > 0 && totalCount > 1 ? Math.max(1, Math.round(fraction * totalCount)) : 0;
}

/** Selects a `fraction` of `groups` to hold out. The run's seed is not used, so all runs on one dataset agree. */
export function selectHoldoutGroups<T>(groups: readonly T[], fraction: number): Set<T> {
  return new Set(new Random("hold out").toShuffled(groups).slice(0, computeHoldoutCount(groups.length, fraction)));
}

/**
 * Requests an evaluation on a subset of the data that `eval` does not report on, so that int8 calibration and tuning
 * never use test data. Training data replaces validation data that is missing, or that `eval` reports on.
 */
export interface CalibrationSubset {
  readonly split: "training" | "validation";
  /** The approximate number of samples in the subset. */
  readonly maxSampleCount: number;
}

type SplitLoader<Split> = () => Split | Promise<Split>;

/** The splits of a dataset that one model can be evaluated on. Each is loaded only if it is needed. */
export interface SplitCandidates<Split> {
  readonly hasTestSplit: boolean;
  readonly loadTest: SplitLoader<Split | undefined>;
  readonly loadValidation: SplitLoader<Split | undefined>;
  /** Loads the part of the training split that the model's run held out, if this is the data that it trained on. */
  readonly loadHoldout: SplitLoader<Split | undefined>;
  /** Loads the training split without that holdout. */
  readonly loadTraining: SplitLoader<Split>;
  /** Loads the whole training split. */
  readonly loadAll: SplitLoader<Split>;
}

async function loadValidationOrHoldout<Split>(candidates: SplitCandidates<Split>): Promise<Split | undefined> {
  return (await candidates.loadValidation()) ?? (await candidates.loadHoldout());
}

/** Selects the split that `eval` reports on: test, else validation, else the model's holdout, else all the data. */
export async function selectReportedSplit<Split>(candidates: SplitCandidates<Split>): Promise<Split> {
  return (await candidates.loadTest()) ?? (await loadValidationOrHoldout(candidates)) ?? (await candidates.loadAll());
}

/** Selects the split that a calibration subset is sampled from. Without a test split, `eval` uses the validation data. */
export async function selectCalibrationSource<Split>(
  candidates: SplitCandidates<Split>,
  { split }: CalibrationSubset,
): Promise<Split> {
  const training = await candidates.loadTraining();
  if (split === "training" || !candidates.hasTestSplit) return training;
  return (await loadValidationOrHoldout(candidates)) ?? training;
}
