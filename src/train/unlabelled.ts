import { createEnginePredictor } from "../backend/predictor.js";
import type { ModelCard, Predictor } from "../core/card.js";
import { mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { mean } from "../core/math.js";
import { concatArrays } from "../core/ndarray.js";
import type { ReportFigure } from "../core/report-data.js";
import { findDuplicateFiles } from "../data/duplicates.js";
import { hasLegacySplits, SPLIT_VERSION, selectStableHoldout } from "../data/holdout.js";
import { summarizeLeaks } from "../data/known-leaks.js";
import { createIdentityMatcher, type SampleIdentity } from "../data/sample-identity.js";
import { createShuffledBatchSampler, type SeedKey } from "../data/sampling.js";
import { selectHoldoutGroups } from "../data/splits.js";
import { fingerprint } from "../formats/fingerprint.js";
import type { NamedArrays } from "../graph/weights.js";
import type { TeacherModel } from "../models/model-file.js";
import type { Tensors } from "../torch/tensor.js";
import {
  type DataContext,
  type DataModule,
  type DetailedEvaluation,
  getEvalHardware,
  transferResources,
} from "./data-module.js";
import { TRAINING_SPLIT_LEAK } from "./evaluation-leaks.js";
import { computeDefaultStepCount, type DefaultRunLength, type Recipe, selectByDevice } from "./recipe.js";
import type { ReportContext } from "./report-figures.js";

export interface UnlabelledSample {
  /** The file or directory that the sample is read from. */
  readonly path: string;
  /** Distinguishes the sample from others with the same `path`, and changes when its content does. */
  readonly detail: string;
  /** Correlated samples have the same group, and are held out together. */
  readonly group: string;
  /** The identity of the whole file or directory. */
  readonly identity: SampleIdentity;
}

/** The predictions of a student and of its first teacher for the same samples. */
export interface AgreementPredictions<Prediction> {
  readonly student: readonly Prediction[];
  readonly teacher: readonly Prediction[];
}

/** Unlabelled data, opened for one student. A `Prediction` is a model's decoded output for one sample. */
export interface UnlabelledDataset<
  Sample extends UnlabelledSample = UnlabelledSample,
  Card extends ModelCard = ModelCard,
  Prediction = unknown,
> {
  readonly samples: readonly Sample[];
  /** Loads the same arrays as a labelled batch, with placeholder labels. `seedKeys` determine the augmentation. */
  loadBatch(samples: readonly Sample[], seedKeys: readonly SeedKey[], progress?: number): Promise<NamedArrays>;
  predict(predictor: Predictor<Card>, samples: readonly Sample[]): Promise<Prediction[]>;
  /** The minimum number of samples for which `predict` is meaningful. The default is 1. */
  readonly minEvalSampleCount?: number;
  /** Returns the agreement between two models' predictions for the same samples, in percent. */
  computeAgreement(studentPredictions: readonly Prediction[], teacherPredictions: readonly Prediction[]): number;
  /** See `DetailedEvaluation`. */
  describeUnusable?(predictions: AgreementPredictions<Prediction>): string | undefined;
  /** Creates the report figures for `samples` that need no labels. */
  createReportFigures?(
    context: ReportContext<Recipe, Card>,
    samples: readonly Sample[],
    predictions: AgreementPredictions<Prediction>,
  ): Promise<ReportFigure[]>;
  close(): Promise<void>;
}

/** A student's resolved recipe and its model card. */
export type StudentDefinition<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> = Pick<
  DataModule<R, Card>,
  "recipe" | "card"
>;

/** The task-specific steps of distillation on unlabelled data. */
export interface UnlabelledSupport<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> {
  /** Defines the student of a run without labelled data, which takes its joints or classes from the first teacher. */
  defineStudent(recipe: R, context: DataContext<Card>): Promise<StudentDefinition<R, Card>>;
  /** Determines the default step count of a run without labelled data, from its number of samples. */
  readonly defaultLengths: Readonly<Record<"cpu" | "gpu", DefaultRunLength>>;
  openDataset(
    paths: readonly string[],
    student: StudentDefinition<R, Card>,
    context: DataContext<Card>,
  ): Promise<UnlabelledDataset<UnlabelledSample, Card>>;
  /** Lists enough files of `paths` for about `sampleCount` samples, if opening all of them would be slow. */
  sampleInputs?(paths: readonly string[], sampleCount: number, notify: JobEventListener): Promise<string[]>;
  /** The teacher outputs that `createPseudoLabels` requires. */
  readonly requiredOutputs: readonly string[];
  /**
   * Returns the tensors to add to a batch whose first `labelledCount` samples have labels: `confidence` [B], and any
   * pseudo-labels. `student.teacherOutputNames` names the teacher outputs that this student's method uses; `teacherOutputs` may
   * have more, for other students of the same run.
   */
  createPseudoLabels(
    batch: Tensors,
    teacherOutputs: readonly Tensors[],
    labelledCount: number,
    student: StudentDefinition<R, Card> & { readonly teacherOutputNames: readonly string[] },
  ): Tensors;
}

/** The members of `Task` that `openTrainingData` uses. */
interface TaskDataSources {
  openDataModule(recipe: Recipe, context: DataContext<ModelCard>): Promise<DataModule>;
  readonly unlabelled: UnlabelledSupport;
}

/** A data module before it is given ownership of its loaders. */
type UnownedDataModule = Omit<DataModule, typeof Symbol.asyncDispose>;

const MAX_HOLDOUT_SAMPLES = 1000;
/** By default, a batch has at most this many unlabelled samples for each labelled one. */
const MAX_UNLABELLED_RATIO = 2;

/** Drops samples that duplicate evaluation data. Training on them would bias the metrics, even without their labels. */
async function excludeEvaluationSamples(
  samples: readonly UnlabelledSample[],
  { recipe, evaluationPaths = [], evaluationIdentities = [] }: DataModule,
  { notify }: DataContext<ModelCard>,
): Promise<UnlabelledSample[]> {
  const samplePaths = samples.map(({ path }) => path);
  const duplicatePaths = await findDuplicateFiles(evaluationPaths, samplePaths);
  const findMatchingField = createIdentityMatcher(hasLegacySplits(recipe) ? [] : evaluationIdentities);
  const remainingSamples = samples.filter(
    ({ path, identity }) => !duplicatePaths.has(path) && !findMatchingField(identity),
  );
  const excludedCount = samples.length - remainingSamples.length;
  if (excludedCount > 0) {
    notify(createNoteEvent(`${excludedCount} unlabelled samples are excluded, because they are also evaluation data.`));
  }
  return remainingSamples;
}

function createUnlabelledBatchLoader(
  dataset: UnlabelledDataset,
  samples: readonly UnlabelledSample[],
  batchSize: number,
  seed: number,
): DataModule["loadBatch"] {
  const sampleBatch = createShuffledBatchSampler(samples, batchSize, seed);
  return (step, sampleIndices, progress) => {
    const seedKeys = sampleIndices.map((sampleIndex) => [seed, "unlabelled", step, sampleIndex]);
    return dataset.loadBatch(sampleBatch(step, sampleIndices), seedKeys, progress);
  };
}

function computeUnlabelledFingerprint(samples: readonly UnlabelledSample[]): string {
  return fingerprint(samples.map(({ detail }) => `${detail}\n`));
}

/** Each batch is the labelled batch followed by unlabelled samples. A control trains on the labelled part only. */
function createSemiSupervisedDataModule(
  labelledModule: DataModule,
  dataset: UnlabelledDataset,
  samples: readonly UnlabelledSample[],
): UnownedDataModule {
  const { recipe, trainingSampleCount } = labelledModule;
  const proportionalBatchSize = Math.ceil((recipe.batch * samples.length) / trainingSampleCount);
  const unlabelledBatch =
    recipe.unlabelledBatch ?? Math.min(MAX_UNLABELLED_RATIO * recipe.batch, proportionalBatchSize);
  const loadUnlabelledBatch = createUnlabelledBatchLoader(dataset, samples, unlabelledBatch, recipe.seed);
  return {
    ...labelledModule,
    recipe: { ...recipe, unlabelledBatch },
    unlabelledSampleCount: samples.length,
    unlabelledFingerprint: computeUnlabelledFingerprint(samples),
    async loadBatch(step, sampleIndices, progress) {
      const labelledIndices = sampleIndices.filter((index) => index < recipe.batch);
      const unlabelledIndices = sampleIndices
        .filter((index) => index >= recipe.batch)
        .map((index) => index - recipe.batch);
      if (unlabelledIndices.length === 0) return labelledModule.loadBatch(step, labelledIndices, progress);
      const [labelledArrays, unlabelledArrays] = await Promise.all([
        labelledModule.loadBatch(step, labelledIndices, progress),
        loadUnlabelledBatch(step, unlabelledIndices, progress),
      ]);
      return mapValues(labelledArrays, (array, key) => concatArrays([array, unlabelledArrays[key]]));
    },
  };
}

/** Holds out whole groups. The segments of one video are separate groups, so that one long video has a holdout too. */
function selectHoldoutSamples(samples: readonly UnlabelledSample[], recipe: Recipe): UnlabelledSample[] {
  const fraction = Math.min(recipe.holdOut, MAX_HOLDOUT_SAMPLES / samples.length);
  if (hasLegacySplits(recipe)) {
    const holdoutGroups = selectHoldoutGroups([...new Set(samples.map(({ group }) => group))], fraction);
    return samples.filter(({ group }) => holdoutGroups.has(group));
  }
  const lastGroupByPath = new Map(samples.map(({ path, group }) => [path, group]));
  const segmentedPaths = new Set(
    samples.filter(({ path, group }) => lastGroupByPath.get(path) !== group).map(({ path }) => path),
  );
  return selectStableHoldout(samples, fraction, {
    getName: ({ detail }) => detail,
    listIdentities: ({ path, group, identity }) => [{ digest: group }, segmentedPaths.has(path) ? {} : identity],
  });
}

/** Without labels, the student is evaluated by its agreement with the teacher, on a holdout if there is enough data. */
function createUnlabelledDataModule(
  { recipe, card }: StudentDefinition,
  dataset: UnlabelledDataset,
  samples: readonly UnlabelledSample[],
  context: DataContext<ModelCard>,
): UnownedDataModule {
  const { minEvalSampleCount = 1 } = dataset;
  if (samples.length < minEvalSampleCount) {
    throw new UserError(
      `Evaluation without labels needs at least ${minEvalSampleCount} samples, but --unlabelled has ${samples.length}. Add more samples.`,
    );
  }
  const holdoutSamples = selectHoldoutSamples(samples, recipe);
  const holdoutGroups = new Set(holdoutSamples.map(({ group }) => group));
  const hasHoldout = holdoutSamples.length >= minEvalSampleCount;
  const trainingSamples = hasHoldout ? samples.filter(({ group }) => !holdoutGroups.has(group)) : samples;
  const evalSamples = (hasHoldout ? holdoutSamples : trainingSamples).slice(0, MAX_HOLDOUT_SAMPLES);
  const splitName = hasHoldout ? "held-out unlabelled" : "training";
  const evaluateAgreement = createAgreementEvaluator(dataset, splitName, evalSamples, context);
  const leakSummary = summarizeLeaks(hasHoldout ? [] : [TRAINING_SPLIT_LEAK]);
  context.notify(createNoteEvent(`With no labels, the score is agreement with the teacher, on ${splitName} samples.`));
  return {
    recipe,
    card,
    trainingSampleCount: trainingSamples.length,
    fingerprint: computeUnlabelledFingerprint(samples),
    loadBatch: createUnlabelledBatchLoader(dataset, trainingSamples, recipe.batch, recipe.seed),
    validate: hasHoldout ? evaluateAgreement : undefined,
    test: async (model) => ({ ...(await evaluateAgreement(model)), ...leakSummary }),
  };
}

/** Opens the data module of a run: on the recipe's labelled `data`, its `unlabelled` data, or both. */
export async function openTrainingData(
  task: TaskDataSources,
  inputRecipe: Recipe,
  context: DataContext<ModelCard>,
): Promise<DataModule> {
  const recipe = { ...inputRecipe, splitVersion: inputRecipe.splitVersion ?? SPLIT_VERSION };
  const { data: labelledPaths, unlabelled: unlabelledPaths = [] } = recipe;
  if (unlabelledPaths.length === 0) return task.openDataModule(recipe, context);

  await using resources = new AsyncDisposableStack();
  const labelledModule = labelledPaths.length > 0 ? await task.openDataModule(recipe, context) : undefined;
  resources.use(labelledModule);
  const student = labelledModule ?? (await task.unlabelled.defineStudent(recipe, context));
  const dataset = await task.unlabelled.openDataset(unlabelledPaths, student, context);
  resources.defer(() => dataset.close());

  const samples = labelledModule
    ? await excludeEvaluationSamples(dataset.samples, labelledModule, context)
    : dataset.samples;
  if (samples.length === 0) {
    throw new UserError(
      `${unlabelledPaths.join(", ")}: no usable unlabelled samples. Pass other data to --unlabelled.`,
    );
  }
  context.notify(createNoteEvent(`${samples.length} unlabelled samples.`));
  if (labelledModule) {
    return { ...createSemiSupervisedDataModule(labelledModule, dataset, samples), ...transferResources(resources) };
  }
  const defaultLength = selectByDevice(task.unlabelled.defaultLengths, context.device);
  const steps = recipe.steps ?? computeDefaultStepCount(defaultLength, samples.length, student.recipe.batch);
  const resolvedStudent = { ...student, recipe: { ...student.recipe, steps } };
  return { ...createUnlabelledDataModule(resolvedStudent, dataset, samples, context), ...transferResources(resources) };
}

/** Returns the percentage of samples for which the student and the teacher predict the same index. */
export function computeAgreementPercent(
  studentPredictions: readonly number[],
  teacherPredictions: readonly number[],
): number {
  return 100 * mean(studentPredictions.map((prediction, index) => Number(prediction === teacherPredictions[index])));
}

/** Creates an evaluator for runs without labels. It measures a model's agreement with the first teacher. */
export function createAgreementEvaluator(
  dataset: UnlabelledDataset,
  split: string,
  samples: readonly UnlabelledSample[],
  { teachers, device }: DataContext<ModelCard>,
): (model: TeacherModel) => Promise<DetailedEvaluation> {
  async function predictSamples(model: TeacherModel): Promise<unknown[]> {
    using predictor = createEnginePredictor(model, getEvalHardware(device));
    return await dataset.predict(predictor, samples);
  }
  let teacherPredictions: unknown[] | undefined;
  return async (model) => {
    teacherPredictions ??= await predictSamples(teachers[0]);
    const predictions = { student: await predictSamples(model), teacher: teacherPredictions };
    const agreement = dataset.computeAgreement(predictions.student, predictions.teacher);
    return {
      metrics: { agreement },
      breakdown: {},
      split,
      samples: samples.length,
      getSampleScores: () => [],
      describeUnusable: () => dataset.describeUnusable?.(predictions),
      createFigures: async (context) => ({
        metric: "agreement",
        scores: [agreement, 100],
        basis: `${samples.length} ${split} samples, against the first teacher's predictions and not labels`,
        exhibits: (await dataset.createReportFigures?.(context, samples, predictions)) ?? [],
      }),
    };
  };
}
