import type { GaitCard } from "../../core/card.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { hasLegacySplits, selectStableSubset } from "../../data/holdout.js";
import { sampleSubset } from "../../data/sampling.js";
import { type CalibrationSubset, SPLIT_NAMES, type SplitName, selectHoldoutGroups } from "../../data/splits.js";
import { createSubjectMatcher } from "../../formats/fingerprint.js";
import {
  filterSequencesBySubject,
  type GaitDataset,
  type GaitSequence,
  listSubjectIds,
  type Partition,
  type SequenceLists,
} from "./datasets/dataset.js";
import { loadGaitDatasets } from "./datasets/open.js";
import { MIN_VALIDATION_SUBJECTS, readPartition, splitSubjects } from "./datasets/partition.js";
import { isGrewProbeSet } from "./datasets/raw-layouts.js";
import { BENCHMARKS, describeBenchmarkMismatch, detectProtocol, LIST_PROTOCOLS } from "./metrics/benchmarks.js";
import type { ProtocolName } from "./metrics/protocols.js";
import type { GaitRecipe } from "./recipes.js";

/** The sequences that a model is evaluated on, and the protocol that divides them into probes and gallery. */
export interface GaitEvalSplit {
  readonly name: string;
  readonly sequences: readonly GaitSequence[];
  readonly protocol: ProtocolName;
  readonly lists?: SequenceLists;
}

/** Returns the `listedSubjects` that have sequences, and logs the others so that no split shrinks unnoticed. */
function filterAvailableSubjects(
  listedSubjects: readonly string[],
  sequences: readonly GaitSequence[],
  splitLabel: string,
  notify: JobEventListener,
): string[] {
  const availableSubjects = new Set(listSubjectIds(sequences));
  // macOS stores accents in directory names in decomposed form.
  const subjectsByNormalizedId = new Map([...availableSubjects].map((subject) => [subject.normalize(), subject]));
  const subjects = listedSubjects
    .map((subject) => subjectsByNormalizedId.get(subject.normalize()) ?? subject)
    .filter((subject) => availableSubjects.has(subject) || !isGrewProbeSet(subject));
  const missingSubjects = subjects.filter((subject) => !availableSubjects.has(subject));
  if (missingSubjects.length === 0) return subjects;
  if (missingSubjects.length === subjects.length) {
    const problem = `${splitLabel} lists ${formatTruncatedList(subjects, 3)}, but the dataset's subjects are ${formatTruncatedList([...availableSubjects], 3)}`;
    throw new UserError(`${problem}. Pass the --partition file of this dataset, or --protocol default.`);
  }
  const summary = `${splitLabel} lists ${missingSubjects.length} subjects that are not in the dataset`;
  notify(createNoteEvent(`${summary}: ${formatTruncatedList(missingSubjects)}.`));
  return subjects.filter((subject) => availableSubjects.has(subject));
}

/** Returns the user's partition, else the benchmark's official one, or undefined if the dataset is no benchmark. */
async function findExplicitPartition(
  options: Pick<GaitRecipe, "partition" | "protocol">,
  sequences: readonly GaitSequence[],
): Promise<(Partition & { source: string }) | undefined> {
  if (options.partition) return { ...(await readPartition(options.partition)), source: options.partition };
  const protocol = options.protocol ?? detectProtocol(sequences);
  if (protocol === "default") return undefined;
  const officialPartition = BENCHMARKS[protocol]?.createPartition?.();
  if (officialPartition) return { ...officialPartition, source: `The ${protocol} protocol` };
  const hint = "Pass OpenGait's file with --partition, or use --protocol default";
  throw new UserError(`The ${protocol} protocol needs the benchmark's subject lists. ${hint}.`);
}

function selectValidationSubjects(subjects: readonly string[], recipe: GaitRecipe): Set<string> {
  if (hasLegacySplits(recipe)) {
    return selectHoldoutGroups(subjects, Math.max(recipe.holdOut, MIN_VALIDATION_SUBJECTS / subjects.length));
  }
  const limits = { minCount: MIN_VALIDATION_SUBJECTS, maxCount: subjects.length - MIN_VALIDATION_SUBJECTS };
  return selectStableSubset(subjects, recipe.holdOut, "validation", limits);
}

/**
 * Assigns the subjects to splits. As in OpenGait, the classes are the training subjects in sorted order. `heldOut`
 * names the splits that were drawn here.
 */
export async function resolvePartition(
  recipe: GaitRecipe,
  sequences: readonly GaitSequence[],
  notify: JobEventListener,
): Promise<Partition & { heldOut: SplitName[] }> {
  const explicitPartition = await findExplicitPartition(recipe, sequences);
  const partition =
    explicitPartition ?? splitSubjects(listSubjectIds(sequences), recipe.testShare, hasLegacySplits(recipe));
  const [train, validation, test] = SPLIT_NAMES.map((split) => {
    const splitLabel = `${explicitPartition?.source}: its ${split} set`;
    return filterAvailableSubjects(partition[split], sequences, splitLabel, notify).sort();
  });
  const needsHoldout = validation.length === 0 && recipe.holdOut > 0 && train.length >= 2 * MIN_VALIDATION_SUBJECTS;
  const holdoutSubjects = needsHoldout ? selectValidationSubjects(train, recipe) : new Set<string>();
  const isHeldOut = { train: false, validation: holdoutSubjects.size > 0, test: !explicitPartition };
  return {
    train: train.filter((subject) => !holdoutSubjects.has(subject)),
    validation: [...validation, ...holdoutSubjects].sort(),
    test,
    probes: partition.probes,
    gallery: partition.gallery,
    heldOut: SPLIT_NAMES.filter((split) => isHeldOut[split]),
  };
}

/** Retrieval is only meaningful with at least two subjects. */
const MIN_EVAL_SUBJECTS = 2;

function createEvalSplit(
  name: string,
  sequences: readonly GaitSequence[],
  protocol?: ProtocolName,
  lists?: SequenceLists,
): GaitEvalSplit {
  return { name, sequences, protocol: protocol ?? detectProtocol(sequences, lists), lists };
}

/** Only test sequences are in a partition's lists or have GREW's conditions, so other splits use the default protocol. */
function getValidationProtocol(testProtocol: ProtocolName): ProtocolName {
  return testProtocol === "grew" || LIST_PROTOCOLS.includes(testProtocol) ? "default" : testProtocol;
}

/** Creates the evaluation splits of a run. There is no validation split if it would have too few subjects. */
export function createEvalSplits(
  partition: Partition,
  sequences: readonly GaitSequence[],
  protocol?: ProtocolName,
): { validation?: GaitEvalSplit; test: GaitEvalSplit } {
  const test = createEvalSplit("test", filterSequencesBySubject(partition.test, sequences), protocol, partition);
  if (partition.validation.length < MIN_EVAL_SUBJECTS) return { test };
  const validationSequences = filterSequencesBySubject(partition.validation, sequences);
  return { validation: createEvalSplit("validation", validationSequences, getValidationProtocol(test.protocol)), test };
}

/** Warns if `testSplit` is scored by a benchmark's protocol, but the result is not that benchmark's. */
export function warnIfNotBenchmark({ protocol, sequences }: GaitEvalSplit, notify: JobEventListener): void {
  const mismatch = describeBenchmarkMismatch(protocol, sequences);
  if (mismatch) notify(createNoteEvent(mismatch));
}

/** Lists the subjects that a model, or any model that it was initialized from, was trained on. */
export function listTrainedSubjects(seenSubjects: GaitCard["people"]): string[] {
  return [...(seenSubjects?.train ?? []), ...(seenSubjects?.earlier ?? [])];
}

/** With fewer subjects, a model would almost never confuse them, so the subset would reveal no degradation. */
const MIN_CALIBRATION_SUBJECTS = 8;

/** Samples whole subjects from outside `testSplit`, or from all subjects if too few are outside it. */
function selectCalibrationSplit(
  sequences: readonly GaitSequence[],
  seenSubjects: GaitCard["people"],
  testSplit: GaitEvalSplit,
  { split, maxSampleCount }: CalibrationSubset,
): GaitEvalSplit {
  const testSubjects = new Set(listSubjectIds(testSplit.sequences));
  const nonTestSubjects = listSubjectIds(sequences).filter((subject) => !testSubjects.has(subject));
  const isValidationSubject = createSubjectMatcher(seenSubjects?.validation);
  const validationSubjects = nonTestSubjects.filter(isValidationSubject);
  const trainingSubjects = nonTestSubjects.filter((subject) => !isValidationSubject(subject));
  const candidateSets = [...(split === "validation" ? [validationSubjects] : []), trainingSubjects, nonTestSubjects];
  const candidates = candidateSets.find(({ length }) => length >= MIN_EVAL_SUBJECTS) ?? listSubjectIds(sequences);

  const subjectCount = (maxSampleCount * candidates.length) / filterSequencesBySubject(candidates, sequences).length;
  const subjects = sampleSubset(candidates, Math.max(MIN_CALIBRATION_SUBJECTS, subjectCount));
  const name = candidates === validationSubjects ? "validation" : "training";
  return createEvalSplit(
    name,
    filterSequencesBySubject(subjects, sequences),
    getValidationProtocol(testSplit.protocol),
  );
}

export interface GaitEvaluationRequest {
  readonly data: readonly string[];
  readonly partition?: string;
  readonly protocol?: ProtocolName;
  readonly calibrationSubset?: CalibrationSubset;
}

/** Selects the partition's test subjects, or without a partition, all subjects that are not in `seenSubjects`. */
async function selectTestSplit(
  { layout, walks: sequences }: GaitDataset,
  { partition, protocol }: GaitEvaluationRequest,
  seenSubjects: GaitCard["people"],
  notify: JobEventListener,
): Promise<GaitEvalSplit> {
  const allSubjects = listSubjectIds(sequences);
  const explicitPartition = await findExplicitPartition({ partition, protocol }, sequences);
  const isSeen = createSubjectMatcher([...listTrainedSubjects(seenSubjects), ...(seenSubjects?.validation ?? [])]);
  const subjects = explicitPartition
    ? filterAvailableSubjects(explicitPartition.test, sequences, `${explicitPartition.source}: its test set`, notify)
    : allSubjects.filter((subject) => !isSeen(subject));
  if (subjects.length < MIN_EVAL_SUBJECTS) {
    const problem = `Evaluation needs at least ${MIN_EVAL_SUBJECTS} subjects that the model has not seen, but there are ${subjects.length}`;
    const hint = partition ? `List more in ${partition}` : "Add subjects, or list them in a --partition file";
    throw new UserError(`${problem}. ${hint}.`);
  }
  warnIfSubjectsOverlap("The model", seenSubjects, subjects, notify);

  const name = subjects.length < allSubjects.length ? "test" : "all";
  const split = createEvalSplit(name, filterSequencesBySubject(subjects, sequences), protocol, explicitPartition);
  const counts = `${subjects.length} of ${allSubjects.length} people`;
  notify(createNoteEvent(`${layout}: scoring ${counts} by the ${split.protocol} protocol.`));
  warnIfNotBenchmark(split, notify);
  return split;
}

/**
 * Selects the split on which `eval` evaluates the model with this `card`, or the requested calibration subset.
 * Embeddings from other programs have no card.
 */
export async function selectEvalSplit(
  request: GaitEvaluationRequest,
  card: GaitCard | undefined,
  notify: JobEventListener,
): Promise<GaitEvalSplit> {
  const dataset = await loadGaitDatasets(request.data, notify);
  const testSplit = await selectTestSplit(dataset, request, card?.people, notify);
  if (!request.calibrationSubset) return testSplit;
  return selectCalibrationSplit(dataset.walks, card?.people, testSplit, request.calibrationSubset);
}

/** Warns if a model was trained on any of `evalSubjects`. It is no error, since datasets may reuse subject IDs. */
export function warnIfSubjectsOverlap(
  modelName: string,
  seenSubjects: GaitCard["people"],
  evalSubjects: readonly string[],
  notify: JobEventListener,
): void {
  const sharedSubjects = evalSubjects.filter(createSubjectMatcher(listTrainedSubjects(seenSubjects)));
  if (sharedSubjects.length === 0) return;
  const warning = "If the evaluation subjects with those names are the same people, their scores are too high";
  notify(
    createNoteEvent(`${modelName} was trained on people named ${formatTruncatedList(sharedSubjects)}. ${warning}.`),
  );
}
