import type { ModelCard } from "../core/card.js";
import type { JobEventListener } from "../core/events.js";
import { type KnownLeak, type LeakSummary, logLeaks, summarizeLeaks } from "../data/known-leaks.js";
import { SPLIT_NAMES, type SplitName } from "../data/splits.js";
import { findTrainingLeaks } from "../data/training-record.js";
import { type DatasetReport, formatLeakWarning } from "../data/validation.js";
import type { Recipe } from "./recipe.js";

export const TRAINING_SPLIT_LEAK: KnownLeak = {
  description: "No samples are held out, so the score is on the training data, and will be too high.",
  fraction: 1,
};

export interface RunLeakSources<Card extends ModelCard> {
  readonly select: Recipe["select"];
  /** The teachers and the `--init` model. */
  readonly sourceModels: readonly { readonly path: string; readonly card: Card }[];
  /** Returns whether the run of a model that has no training record did not hold out all that this run does. */
  readonly hasTrainedOnHoldout?: (card: Card) => boolean;
}

function createHoldoutLeak(modelPath: string, noun: string): KnownLeak {
  const problem = `${modelPath} was trained on ${noun} that are held out here, unless they are new, so scores will be too high`;
  const hint = "Use the holdOut of its run and, if that run's recipe.yaml has no splitVersion, --set splitVersion=1";
  return { description: `${problem}. ${hint}.`, fraction: 1 };
}

/** Collects the leaks into the split that a run reports on, and logs those that `assertDatasetUsable` does not. */
export function collectRunLeaks<Sample, Card extends ModelCard>(
  { index, readableSamples, leaks }: DatasetReport<Sample>,
  { select, sourceModels, hasTrainedOnHoldout }: RunLeakSources<Card>,
  notify: JobEventListener,
): LeakSummary {
  const reportedSplit = SPLIT_NAMES.findLast((split) => readableSamples[split].length > 0) ?? "train";
  const influencesWeights = (split: SplitName): boolean => split === "train" || select !== "last";
  const splitLeaks = leaks
    .filter(({ splits: [first, second] }) => second === reportedSplit && influencesWeights(first))
    .map((leak) => ({
      description: formatLeakWarning(leak),
      fraction: leak.sampleCount / readableSamples[reportedSplit].length,
    }));
  const evaluatedSamples = {
    noun: index.terms.samples,
    identities: readableSamples[reportedSplit].map(index.getIdentity),
    otherIdentities: readableSamples.train.map(index.getIdentity),
  };
  const modelLeaks = sourceModels.flatMap(({ path, card }) => {
    if (card.trainedOn) return findTrainingLeaks(path, card.trainedOn, evaluatedSamples);
    const isHoldoutReported = index.holdoutSplits.includes(reportedSplit);
    return isHoldoutReported && hasTrainedOnHoldout?.(card) ? createHoldoutLeak(path, index.fileKind) : [];
  });
  const runLeaks = reportedSplit === "train" ? [TRAINING_SPLIT_LEAK] : modelLeaks;
  logLeaks(runLeaks, notify);
  return summarizeLeaks([...splitLeaks, ...runLeaks]);
}
