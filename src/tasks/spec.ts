import type * as z from "zod";
import type { ModelCard, Predictor, TaskName } from "../core/card.js";
import type { JobEventListener } from "../core/events.js";
import type { Metrics } from "../core/metrics.js";
import type { CalibrationSubset } from "../data/splits.js";
import type { CheckedDataset, CheckedUnlabelledData } from "../data/validation.js";
import type { StateDict } from "../formats/state-dict.js";
import type { Graph } from "../graph/graph.js";
import type { NamedArrays } from "../graph/weights.js";
import type { Model } from "../models/model-file.js";
import type { ImportedOnnxModel } from "../onnx/import/imported-model.js";
import type { OnnxImportSpec } from "../onnx/import/wrapper.js";
import type { ContactSheetRow } from "../report/contact-sheet.js";
import type { ExportedModel } from "../runtime/session.js";
import type { DataContext, Evaluation, PoseModelOpener } from "../train/data-module.js";
import type { Recipe, RecipeSpec } from "../train/recipe.js";
import type { InferenceContext, Task } from "../train/task.js";

/**
 * The interface between the commands and one task. The calling process imports every spec, so a spec must not import
 * libtorch, and imports the code of each command only when that command runs.
 *
 * To add a task, define its card in `core/card.ts`, write a spec in its directory, and list it in `TASK_SPECS`.
 */
export interface TaskSpec<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> {
  readonly name: TaskName;
  readonly recipeSpec: RecipeSpec;
  /** The tables of published results that `compare --recipe` reproduces, by name. */
  readonly publishedTables: Readonly<Record<string, PublishedTable>>;
  /** Examples of the names that `--model` accepts. */
  readonly modelNames: readonly string[];
  /** The pretrained model that `predict` runs for the task's name, and the default teacher on unlabelled data. */
  readonly defaultModel?: string;
  /** The maximum relative output error at which the int8 search accepts a candidate. */
  readonly maxInt8RelativeError: number;
  readonly optionFields: TaskOptionFields;
  /** The recipe keys, other than those of `optionFields.dataset`, that change the test split. */
  readonly testSplitKeys?: readonly string[];
  /** Whether the splits have different labels by design, so that `check` expects labels with no training samples. */
  readonly hasDisjointSplitLabels?: boolean;
  /** Another task, whose models `--init` accepts as a backbone. */
  readonly backboneTask?: TaskName;
  readonly importer: ModelImporter<Card>;
  readonly scorer: PredictionScorer;

  /** Returns the name of the entry of `metrics` that ranks models on labelled data. Higher is better. */
  getPrimaryMetric(metrics: Metrics): string;
  /** Builds the graph of the architecture that `card` names. */
  buildGraph(card: Card): Graph;
  /** Loads the training code, which imports libtorch. */
  load(): Promise<TaskImplementation<R, Card>>;
  /** `steps` is the length of each run, if the user sets it. */
  loadDemo(steps?: number): Promise<DemoScript<Card>>;
  /** Validates the dataset of `recipe` for the `check` command. */
  checkDataset(recipe: R, notify: JobEventListener, openPoseModel?: PoseModelOpener): Promise<CheckedDataset>;
  evaluate(predictor: Predictor<Card>, request: EvaluationRequest, context: PredictorContext): Promise<Evaluation>;
  /** Returns one prediction for each file or sample in `request.inputs`. */
  predict(predictor: Predictor<Card>, request: PredictionRequest, context: PredictorContext): Promise<object[]>;

  /** Reads the unlabelled data of `recipe` for the `check` command, and previews the first teacher's predictions. */
  checkUnlabelled?(recipe: R, context: DataContext<Card>): Promise<CheckedUnlabelledData>;
  /** Throws if the task's own `predict` options conflict. It runs in the calling process, before a model is opened. */
  validatePredictionRequest?(request: PredictionRequest): void;
  /** Removes the partial output files of a `predict` job that was killed. */
  removePartialPredictions?(request: PredictionRequest): Promise<void>;
  /** Whether loading the data of `recipe` needs libtorch. */
  recipeNeedsLibtorch?(recipe: R): boolean;
  /** Whether preprocessing the input of an ONNX model with this `card` needs libtorch. */
  inputNeedsLibtorch?(card: Card): boolean;
  /** Whether the student of `recipe` takes its input `size` from its first teacher. */
  inheritsTeacherInputSize?(recipe: R): boolean;
  /** Creates the step that `bench` times on an ONNX model. The default is a forward pass on one sample. */
  createOnnxBenchmarkStep?(model: ExportedModel<Card>): Promise<() => Promise<unknown>>;
}

/** The training code of a task. `loadTask` completes it with the primary metric of the task's spec. */
export type TaskImplementation<R extends Recipe, Card extends ModelCard> = Omit<Task<R, Card>, "getPrimaryMetric">;

/** The zod fields of the options that only this task accepts, by the commands that accept them. */
export interface TaskOptionFields {
  /** The options of `eval` and `export` that select how a dataset is read. */
  readonly dataset: z.ZodRawShape;
  readonly evaluate: z.ZodRawShape;
  readonly predict: z.ZodRawShape;
  readonly importCheckpoint: z.ZodRawShape;
  readonly importOnnx: z.ZodRawShape;
}

/** The values that parsing options with `Fields` returns. */
export type ParsedOptions<Fields extends z.ZodRawShape> = Readonly<z.output<z.ZodObject<Fields>>>;

export interface EvaluationRequest {
  /** The path of the model, for messages. */
  readonly model: string;
  readonly data: string[];
  /** Selects a subset of the non-test data instead of the test split, for int8 calibration. */
  readonly calibrationSubset?: CalibrationSubset;
}

export interface PredictionRequest {
  /** The path of the model, for messages. */
  readonly model: string;
  readonly inputs: readonly string[];
}

export interface PredictorContext extends InferenceContext {
  /** Loads an additional model for an ensemble, with the hardware options of the request. */
  loadPredictor(path: string): Promise<Predictor>;
  readonly openPoseModel: PoseModelOpener;
}

export interface ImportedWeights<Card extends ModelCard = ModelCard> {
  readonly card: Card;
  /** The weights, under lissom's keys. */
  readonly weights: NamedArrays;
}

/** Infers model cards for the files of other frameworks. Each `path` is only used in messages and to infer defaults. */
export interface ModelImporter<Card extends ModelCard = ModelCard> {
  /** The input sizes that `import --data` tries, most common first. It is absent if the task has one input format. */
  readonly commonInputSizes?: readonly string[];
  /** `options` are parsed with `optionFields.importCheckpoint`. */
  describeCheckpoint(checkpoint: StateDict, options: object, path: string): Promise<ImportedWeights<Card>>;
  /** Describes a published checkpoint without options. Returns undefined if its input format is ambiguous. */
  describePublishedCheckpoint(
    checkpoint: StateDict,
    path: string,
    legacyConventions?: boolean,
  ): Promise<ImportedWeights<Card> | undefined>;
  /** Describes weights in the transformers library's layout from their config.json. Returns undefined for others. */
  describeTransformersModel?(
    weights: NamedArrays,
    readConfig: () => Promise<unknown>,
    options: object,
    path: string,
  ): Promise<Card | undefined>;
  /** `options` are parsed with `optionFields.importOnnx`. */
  describeOnnx(model: ImportedOnnxModel, options: object): Promise<OnnxImportSpec>;
}

export interface ScoreRequest {
  readonly data: string;
  readonly predictions?: string;
}

/** Implements the `score` command, which scores the predictions of another program. */
export interface PredictionScorer {
  readonly optionsSchema: z.ZodType<ScoreRequest>;
  /** If true, `score` runs in a worker process. Otherwise it runs in the calling process. */
  readonly needsLibtorch: boolean;
  score(request: ScoreRequest, notify: JobEventListener): Promise<Evaluation>;
}

/** One student of a published table. Scores are in the order of the table's `metrics`. */
export type PublishedTableRow = readonly [
  /** Recipe overrides by dotted key. `teacher` holds indices into the teachers that the user passed. */
  overrides: { readonly teacher?: readonly number[] } & Readonly<Record<string, unknown>>,
  studentScores?: readonly number[],
  /** The scores of this row's control, if they differ from the table's `control`. */
  controlScores?: readonly number[],
];

/** A table of results from a paper, which `compare` reproduces. */
export interface PublishedTable {
  /** The preset recipe that the rows override. */
  readonly recipe: string;
  /** The source of the scores, as a possessive. The default is "the paper's". */
  readonly source?: string;
  /** Describes the data and teachers behind the scores, and how a run of lissom differs. */
  readonly note: string;
  readonly metrics: readonly string[];
  readonly teacher?: readonly number[];
  readonly control?: readonly number[];
  readonly rows: readonly PublishedTableRow[];
}

export const DEMO_ROLES = ["teacher", "control", "student"] as const;

/** The number of samples in each row of a demo's result image. */
export const DEMO_SAMPLE_COUNT = 8;

/** The task-specific part of the `demo` command. */
export interface DemoScript<Card extends ModelCard = ModelCard> {
  /** Recipe values for all three models. */
  readonly sharedConfig: object;
  readonly teacherConfig: object;
  /** Recipe values for the student and its control. */
  readonly studentConfig: object;
  /** Describes the training data of each model. `DemoResult` returns these strings under the same key. */
  readonly saw: Record<(typeof DEMO_ROLES)[number], string>;
  writeDataset(directory: string): Promise<void>;
  /** Returns the recipe values that select each model's data. By default, all models train on the whole `directory`. */
  getDataConfigs?(directory: string): { teacher: object; student: object };
  visualizePredictions(
    models: readonly (Model<Card> & { label: string })[],
    directory: string,
    context: InferenceContext,
  ): Promise<ContactSheetRow[]>;
}
