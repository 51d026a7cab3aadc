import { createEnginePredictor } from "../backend/predictor.js";
import type { ModelCard, Predictor } from "../core/card.js";
import type { JobEventListener } from "../core/events.js";
import type { SampleScore, Scores } from "../core/metrics.js";
import type { LeakSummary } from "../data/known-leaks.js";
import type { SampleIdentity } from "../data/sample-identity.js";
import type { SeedKey } from "../data/sampling.js";
import { createTrainingRecord } from "../data/training-record.js";
import { assertDatasetUsable, type DatasetReport } from "../data/validation.js";
import { fingerprint } from "../formats/fingerprint.js";
import type { NamedArrays } from "../graph/weights.js";
import type { Model, NamedModel, NamedTeacher, TeacherModel } from "../models/model-file.js";
import type { Hardware } from "../torch/device.js";
import type { Device } from "../torch/tensor.js";
import { collectRunLeaks } from "./evaluation-leaks.js";
import type { Recipe, ResolvedRecipe } from "./recipe.js";
import type { ReportContext, ReportFigures } from "./report-figures.js";

export interface Evaluation extends Scores, LeakSummary {
  /** The name of the evaluated split. */
  readonly split: string;
  /** The number of evaluated samples. */
  readonly samples: number;
}

export interface DetailedEvaluation extends Evaluation {
  /** Returns the per-sample scores that `compare` bootstraps. As a function, it is lazy and is omitted from JSON. */
  getSampleScores(): SampleScore[];
  /** Pose: scores the same predictions on `joints`, a subset of those that this evaluation scored. */
  selectJoints?(joints: readonly string[]): DetailedEvaluation;
  /** Returns the reason, if the model's predictions are of no use to an application whatever its metrics are. */
  describeUnusable?(): string | undefined;
  /** Creates a report's figures from this evaluation's predictions. Tasks import their plotting code only then. */
  createFigures(context: ReportContext): Promise<ReportFigures>;
}

/** Opens the pose model of a keypoint action model, with the digest of its weights. The caller disposes of it. */
export type PoseModelOpener = (path: string) => Promise<Predictor & { readonly fingerprint: string }>;

/** What a task needs, besides the recipe, to open its data module. */
export interface DataContext<Card extends ModelCard> {
  readonly teachers: readonly NamedTeacher<Card>[];
  readonly init?: NamedModel<Card>;
  readonly device: Device;
  readonly notify: JobEventListener;
  /** Replaces the hint in errors about unreadable files, when --skip-unreadable cannot apply to the run. */
  readonly unreadableFileHint?: string;
  readonly openPoseModel?: PoseModelOpener;
}

/** A task's training, validation and test data, opened for one recipe. */
export interface DataModule<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> extends AsyncDisposable {
  /** The recipe with the task's defaults applied. `epochs` or `minutes`, if set, takes precedence over its `steps`. */
  readonly recipe: ResolvedRecipe<R>;
  /** The student's model card. */
  readonly card: Card;
  readonly trainingSampleCount: number;
  /** Present in a run that has both labelled and unlabelled samples. */
  readonly unlabelledSampleCount?: number;
  /** Present if each batch and micro-batch must consist of at least two whole groups of this many samples. */
  readonly batchGroupSize?: number;
  /** A digest of the training and validation data. */
  readonly fingerprint: string;
  /** A digest of the unlabelled samples, in a run that also has labelled ones. */
  readonly unlabelledFingerprint?: string;
  /** The files and directories that the student is evaluated on. */
  readonly evaluationPaths?: readonly string[];
  /** The identities of the validation and test samples. */
  readonly evaluationIdentities?: readonly SampleIdentity[];
  /** The text of partition.json, if the run directory must store the split. */
  readonly partition?: string;
  /**
   * Loads the `sampleIndices` of the batch of `step`, at which the fraction `progress` of the run is complete. The
   * result depends only on these and on the recipe's seed.
   */
  loadBatch(step: number, sampleIndices: readonly number[], progress?: number): Promise<NamedArrays>;
  /** Absent if there is no validation data. */
  validate?(model: Model<Card>): Promise<Scores>;
  /** Returns the final model's card with the values that are calibrated on validation data, such as a threshold. */
  calibrate?(model: Model<Card>): Promise<Card>;
  /** Evaluates `model` as the `eval` command would. */
  test(model: TeacherModel<Card>): Promise<DetailedEvaluation>;
}

/** The validation and test splits of a run, in a task's own representation. */
export interface EvalSplits<Split> {
  readonly validation?: Split;
  readonly test: Split;
}

/** How a task loads and evaluates its samples, once they are validated and its recipe is resolved. */
export interface DataPipeline<R extends Recipe, Card extends ModelCard, Sample, Split> {
  readonly recipe: ResolvedRecipe<R>;
  /** The student's model card. */
  readonly card: Card;
  /** The validation samples that the data fingerprint covers, after the training samples. */
  readonly validationSamples: readonly Sample[];
  /** Returns a string that changes when `sample` does. Checkpoints store a digest of these, so it must stay stable. */
  getSampleId(sample: Sample): string;
  /** Returns the file or directory that `sample` is read from. */
  getSamplePath(sample: Sample): string;
  /** Returns the training samples at `sampleIndices` of the global batch of `step`. */
  sampleBatch(step: number, sampleIndices: readonly number[]): Sample[] | Promise<Sample[]>;
  /** Decodes and augments `samples`, each with its entry of `seedKeys`. */
  loadAugmentedBatch(samples: readonly Sample[], seedKeys: readonly SeedKey[], progress?: number): Promise<NamedArrays>;
  evaluateSplit(predictor: Predictor<Card>, split: Split, notify?: JobEventListener): Promise<DetailedEvaluation>;
  /** The optional members of `DataModule` that only some tasks have. */
  readonly extensions?: Pick<DataModule<R, Card>, "batchGroupSize" | "partition" | "calibrate">;
}

/** The task-specific steps of `openDataModule`, in the order in which it calls them. */
export interface DataModuleHooks<R extends Recipe, Card extends ModelCard, Sample, Split> {
  /** The worker-backed loader that the other hooks use. The data module takes ownership of it. */
  readonly loader: AsyncDisposable;
  /** Reads the dataset's files, and reports unreadable ones and leaks between splits. */
  validateDataset(): Promise<DatasetReport<Sample>>;
  /** See `RunLeakSources`. */
  readonly hasTrainedOnHoldout?: (card: Card) => boolean;
  /** Builds the evaluation splits from the readable samples. */
  selectEvalSplits(report: DatasetReport<Sample>): EvalSplits<Split> | Promise<EvalSplits<Split>>;
  logSummary(report: DatasetReport<Sample>, splits: EvalSplits<Split>): void;
  /** Applies the defaults that depend on the data, and creates the student's card and the batch sampler. */
  createPipeline(
    trainingSamples: readonly Sample[],
    splits: EvalSplits<Split>,
  ): DataPipeline<R, Card, Sample, Split> | Promise<DataPipeline<R, Card, Sample, Split>>;
}

/** Opens a task's indexed, labelled dataset for training. If any step fails, `hooks.loader` is closed. */
export async function openDataModule<R extends Recipe, Card extends ModelCard, Sample, Split>(
  { skipUnreadable, select }: R,
  context: DataContext<Card>,
  hooks: DataModuleHooks<R, Card, Sample, Split>,
): Promise<DataModule<R, Card>> {
  await using resources = new AsyncDisposableStack();
  resources.use(hooks.loader);

  const report = await hooks.validateDataset();
  assertDatasetUsable(report, skipUnreadable, context);
  const splits = await hooks.selectEvalSplits(report);
  const leakSources = {
    select,
    sourceModels: listSourceModels(context),
    hasTrainedOnHoldout: hooks.hasTrainedOnHoldout,
  };
  const leakSummary = collectRunLeaks(report, leakSources, context.notify);
  hooks.logSummary(report, splits);
  const { train, validation, test } = report.readableSamples;
  const pipeline = await hooks.createPipeline(train, splits);

  const { recipe } = pipeline;
  const { getIdentity } = report.index;
  const card = {
    ...pipeline.card,
    trainedOn: createTrainingRecord(train.map(getIdentity), context.init?.card.trainedOn),
  };
  const hardware = getEvalHardware(context.device);
  const createEvaluator = (split: Split, notify?: JobEventListener) => async (model: TeacherModel<Card>) => {
    using predictor = createEnginePredictor(model, hardware);
    return await pipeline.evaluateSplit(predictor, split, notify);
  };
  // Only the test evaluation reports its progress.
  const evaluateTestSplit = createEvaluator(splits.test, context.notify);
  return {
    ...pipeline.extensions,
    recipe,
    card,
    trainingSampleCount: train.length,
    fingerprint: fingerprint([...train, ...pipeline.validationSamples].map(pipeline.getSampleId)),
    evaluationPaths: [...new Set([...validation, ...test].map(pipeline.getSamplePath))],
    evaluationIdentities: [...validation, ...test].map(getIdentity),
    async loadBatch(step, sampleIndices, progress) {
      const seedKeys = sampleIndices.map((sampleIndex) => [recipe.seed, "augment", step, sampleIndex]);
      return pipeline.loadAugmentedBatch(await pipeline.sampleBatch(step, sampleIndices), seedKeys, progress);
    },
    validate: splits.validation && createEvaluator(splits.validation),
    test: async (model) => ({ ...(await evaluateTestSplit(model)), ...leakSummary }),
    ...transferResources(resources),
  };
}

/** Moves everything in `resources` into a disposal method, to be spread into the object that will own it. */
export function transferResources(resources: AsyncDisposableStack): AsyncDisposable {
  const ownedResources = resources.move();
  return { [Symbol.asyncDispose]: () => ownedResources.disposeAsync() };
}

/** Lists the teachers and the `--init` model, none of which may have trained on the student's evaluation data. */
export function listSourceModels<Card extends ModelCard>({
  teachers,
  init,
}: DataContext<Card>): readonly NamedTeacher<Card>[] {
  return init ? [...teachers, init] : teachers;
}

/** A run evaluates in float32 regardless of its training precision, so that its metrics equal those of `eval`. */
export const getEvalHardware = (device: Device): Hardware => ({ device, precision: "float32" });
