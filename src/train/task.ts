// The interfaces between the `Trainer` and a task.

import type { ModelCard } from "../core/card.js";
import type { JobEventListener } from "../core/events.js";
import type { Metrics } from "../core/metrics.js";
import type { CachedOutputTransform } from "../distill/cached-teacher.js";
import type { Int8Check } from "../distill/int8-teacher.js";
import type { Objective } from "../distill/objective.js";
import type { TeacherAdapter } from "../distill/teacher.js";
import type { NamedArrays } from "../graph/weights.js";
import type { Model, NamedModel, TeacherModel } from "../models/model-file.js";
import type { Hardware } from "../torch/device.js";
import type { Device, Tensor, Tensors } from "../torch/tensor.js";
import type { DataContext, DataModule } from "./data-module.js";
import type { Recipe, ResolvedRecipe } from "./recipe.js";
import type { UnlabelledSupport } from "./unlabelled.js";

/** The hardware that inference runs on, and the listener for its progress. */
export interface InferenceContext {
  readonly hardware: Hardware;
  readonly notify: JobEventListener;
}

/** The fixed teacher, student and recipe that `bench` times. */
export interface BenchmarkConfig<R extends Recipe, Card extends ModelCard> {
  readonly recipe: ResolvedRecipe<R>;
  readonly student: Card;
  readonly teacher: Card;
}

/** The training code of a task. `TaskSpec` has the parts that do not need libtorch. */
export interface Task<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> {
  /** The task's own distillation methods, by the name in a recipe's `method`. Each receives at least one teacher. */
  readonly methods: Readonly<Record<string, Method<R, Card>>>;
  /** The name of a method that reads only the output that an ONNX teacher has. */
  readonly onnxTeacherMethod: string;
  readonly unlabelled: UnlabelledSupport<R, Card>;
  openDataModule(recipe: R, context: DataContext<Card>): Promise<DataModule<R, Card>>;
  /** Returns the weights of `untrainedModel` initialized from `init`, whose joints or classes may differ. */
  warmStart(untrainedModel: Model<Card>, init: NamedModel<Card>): NamedArrays;
  /** Returns the initial model if `recipe` adds layers to `init`, instead of warm-starting a model from it. */
  extendModel?(init: NamedModel<Card>, card: Card, recipe: ResolvedRecipe<R>): Model<Card> | undefined;
  /** Returns the loaded `batch` with the student's `input` and the targets that objectives read. */
  prepareBatch(batch: Tensors, recipe: ResolvedRecipe<R>, card: Card): Tensors;
  /** Creates the supervised loss, to which the baseline methods add their distillation losses. It must own no tensors. */
  createLabelObjective(context: MethodContext<R, Card>): Objective;
  /** Returns the teacher's index of each student class, or undefined if it lacks one. Absent in a task without classes. */
  findClassOrder?(teacher: Card, student: Card): number[] | undefined;
  /** Converts the `logits` output to softmax inputs, [B, C] or [B, C, parts]. Absent if no conversion is needed. */
  toClassScores?(logits: Tensor, recipe: ResolvedRecipe<R>): Tensor;
  createAdapter(teacher: Card, student: Card, device: Device): TeacherAdapter;
  /** If the data module caches the outputs of `teacher` and adds them to each batch, returns their reader. */
  createBatchOutputReader?(teacher: TeacherModel<Card>): ((batch: Tensors) => Tensors) | undefined;
  /** Lists the teacher outputs that a run without `bank` caches, for the one view of each sample that the next hook selects. */
  listCachedOutputs?(recipe: ResolvedRecipe<R>): readonly string[];
  /** Absent if cached teacher outputs cannot be augmented, in which case batches repeat a fixed set of views. */
  createCachedOutputTransform?(teacher: Card, outputNames: readonly string[]): CachedOutputTransform;
  /** Creates the accuracy checks of an int8 teacher's prediction output. Returns none if the run has no data for them. */
  createInt8Checks(run: { recipe: ResolvedRecipe<R>; student: Card; teacher: Card }): readonly Int8Check[];
  /** Returns the name of the entry of `metrics` that ranks models. Higher is better. */
  getPrimaryMetric(metrics: Metrics): string;
  getBenchmarkConfig(device: Device): BenchmarkConfig<R, Card>;
  /** Creates a batch of noise with the shapes of a real batch. */
  createRandomBatch(card: Card, batchSize: number): NamedArrays;
}

export interface MethodContext<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> extends Hardware {
  readonly recipe: ResolvedRecipe<R>;
  readonly student: Model<Card>;
  readonly teachers: readonly TeacherModel<Card>[];
}

/** A function that creates an objective. A custom method is a module whose default export has this type. */
export type Method<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> = {
  // Method syntax makes the parameter bivariant, so that one task's `Method` is assignable to the general type.
  createObjective(context: MethodContext<R, Card>): Objective;
}["createObjective"];
