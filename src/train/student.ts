import { Network } from "../backend/network.js";
import type { ModelCard } from "../core/card.js";
import { addKeyPrefix, extractByKeyPrefix, mapValues } from "../core/collections.js";
import { range } from "../core/math.js";
import { isSameShape } from "../core/ndarray.js";
import { mergeNumbered } from "../distill/losses/reductions.js";
import { allGatherLossInputs, type Objective } from "../distill/objective.js";
import type { StepInfo, Teacher } from "../distill/teacher.js";
import type { NamedArrays } from "../graph/weights.js";
import type { Model, TeacherModel } from "../models/model-file.js";
import { CudaGraphRunner } from "../torch/cuda-graph.js";
import type { Hardware } from "../torch/device.js";
import { full } from "../torch/functional.js";
import { getProcessGroup } from "../torch/process-group.js";
import { free, keep } from "../torch/scope.js";
import { copyStateDict, type Stateful } from "../torch/stateful.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import { GradientAccumulator, type Microbatch } from "./microbatch.js";
import { computeLrFactor, Optimizer, WeightAverage } from "./optimizers.js";
import type { ResolvedRecipe } from "./recipe.js";
import type { Method, Task } from "./task.js";

/** Describes one student to a `Trainer`. A student whose recipe names no teacher trains on labels alone. */
export interface StudentConfig {
  readonly recipe: ResolvedRecipe;
  readonly initialModel: Model;
  /** The number of samples in one epoch. */
  readonly trainingSampleCount: number;
  /** The indices of the recipe's teachers in `Trainer.teachers`. The default is 0, 1, … */
  readonly teacherIndices?: readonly number[];
}

/** A `StudentConfig` whose method has created its objective. */
export interface StudentSetup extends Required<StudentConfig> {
  readonly task: Task;
  /** The card that the data module loads batches for. An objective may replace `initialModel`, but not this. */
  readonly dataCard: ModelCard;
  readonly objective: Objective;
  readonly hardware: Hardware;
  /** True if the student trains on the batch's unlabelled samples, which requires a teacher. */
  readonly usesPseudoLabels: boolean;
}

export function createStudentSetup(
  task: Task,
  method: Method,
  config: StudentConfig,
  teacherModels: readonly TeacherModel[],
  hardware: Hardware,
): StudentSetup {
  const { recipe, initialModel, teacherIndices = range(recipe.teacher.length) } = config;
  const teachers = selectTeachers({ teacherIndices }, teacherModels);
  const objective = method({ recipe, student: initialModel, teachers, ...hardware });
  return {
    ...config,
    initialModel: objective.model ?? initialModel,
    dataCard: initialModel.card,
    teacherIndices,
    task,
    objective,
    hardware,
    usesPseudoLabels: Boolean(recipe.unlabelled?.length) && teachers.length > 0,
  };
}

/** Given one item for each of `Trainer.teachers`, returns the items of one student's teachers. */
export function selectTeachers<T>({ teacherIndices }: Pick<StudentSetup, "teacherIndices">, items: readonly T[]): T[] {
  return teacherIndices.map((index) => items[index]);
}

/** Returns the names of the outputs that any student reads from the teacher at `teacherIndex`. */
export function listRequiredTeacherOutputs(setups: readonly StudentSetup[], teacherIndex: number): string[] {
  const names = setups
    .filter(({ teacherIndices }) => teacherIndices.includes(teacherIndex))
    .flatMap(({ task, objective, usesPseudoLabels }) => [
      ...objective.outputs.teacher,
      ...(usesPseudoLabels ? task.unlabelled.requiredOutputs : []),
    ]);
  return [...new Set(names)];
}

/** Everything that changes between steps. All of it is tensors, so that a CUDA graph can replay the step. */
export type StepInputs = {
  readonly learningRate: Tensor;
  /** The fractional number of epochs completed before this step. */
  readonly epoch: Tensor;
  readonly batch: Tensors;
  readonly teacherOutputs: readonly Tensors[];
};

/** A model in training, with its objective and its optimizer. `Trainer.trainStep` updates it. */
export class Student implements Stateful, Disposable {
  /** The number of completed steps. */
  step = 0;
  readonly optimizer: Optimizer;
  readonly accumulator = new GradientAccumulator();
  readonly cudaGraphRunner: CudaGraphRunner;
  readonly #network: Network;
  readonly #weightAverage?: WeightAverage;
  readonly #processGroup = getProcessGroup();

  /** The student's checkpoints include the state of its `teachers`, but it does not own them. */
  constructor(
    readonly setup: StudentSetup,
    private readonly teachers: readonly Teacher[],
  ) {
    const { initialModel, objective, hardware, recipe } = setup;
    this.#network = Network.load(initialModel.trainingGraph ?? initialModel.graph, initialModel.weights, hardware);
    const objectiveParameters = addKeyPrefix("objective/", keep(objective.parameters ?? {}));
    for (const parameter of Object.values(objectiveParameters)) parameter.requireGradient_();
    keep(objective.state);
    this.optimizer = new Optimizer({ ...this.#network.parameters, ...objectiveParameters }, recipe.optimizer);
    if (recipe.ema) this.#weightAverage = new WeightAverage(this.#network.weights, recipe.ema);
    // NCCL's watchdog does not monitor an all-reduce inside a CUDA graph, and micro-batches run different kernels.
    const isSinglePass = this.#processGroup.worldSize === 1 && (recipe.accumulate ?? 1) === 1;
    this.cudaGraphRunner = new CudaGraphRunner(isSinglePass && (objective.repeatable ?? false));
  }

  get learningRate(): number {
    const { optimizer, schedule, steps } = this.setup.recipe;
    return optimizer.lr * computeLrFactor(schedule, this.step, steps);
  }

  getStepInfo({ labelled }: Microbatch): StepInfo {
    return { step: this.step, labelledRows: this.#countLabelled(labelled.localCount) };
  }

  /** `teacherOutputs` has an entry for each of `Trainer.teachers`. */
  createStepInputs({ labelled }: Microbatch, samples: Tensors, teacherOutputs: readonly Tensors[]): StepInputs {
    const { hardware, recipe, trainingSampleCount, usesPseudoLabels } = this.setup;
    const { device } = hardware;
    const scalarOptions = { device, dtype: device === "cpu" ? "float64" : "float32" } as const;
    // A control shares batches with students that use unlabelled samples, and drops those samples.
    const usesAllSamples = usesPseudoLabels || recipe.data.length === 0;
    return {
      learningRate: full([], this.learningRate, scalarOptions),
      epoch: full([], (this.step * recipe.batch) / trainingSampleCount, scalarOptions),
      batch: usesAllSamples ? samples : mapValues(samples, (values) => values.slice(0, 0, labelled.localCount)),
      teacherOutputs: selectTeachers(this.setup, teacherOutputs),
    };
  }

  /** Adds the network's `input`, the targets and any pseudo-labels to the loaded batch. */
  prepareBatch({ labelled }: Microbatch, { batch, teacherOutputs }: StepInputs): Tensors {
    const { task, recipe, dataCard: card, objective, usesPseudoLabels } = this.setup;
    const preparedBatch = task.prepareBatch(batch, recipe, card);
    if (!usesPseudoLabels) return preparedBatch;
    const labelledCount = this.#countLabelled(labelled.localCount);
    const definition = { recipe, card, teacherOutputNames: objective.outputs.teacher };
    return {
      ...preparedBatch,
      ...task.unlabelled.createPseudoLabels(preparedBatch, teacherOutputs, labelledCount, definition),
    };
  }

  /** Runs the network in training mode, for the outputs that the objective reads. */
  forward({ input, seeds }: Tensors): Tensors {
    const outputs = this.setup.objective.outputs.student;
    return this.#network.forward(input, { training: true, processGroup: this.#processGroup, seeds, outputs });
  }

  /** Returns the objective's losses, scaled so that their sums over micro-batches and ranks are the step's losses. */
  computeLosses(
    microbatch: Microbatch,
    { batch, teacherOutputs, epoch }: StepInputs,
    studentOutputs: Tensors,
  ): Tensors {
    const { objective, usesPseudoLabels } = this.setup;
    const { labelled } = microbatch;
    const { shard } = usesPseudoLabels ? microbatch : labelled;
    const localInputs = { student: studentOutputs, teachers: teacherOutputs, batch };
    const lossInputs = objective.divisible
      ? { ...localInputs, shard, labelledShard: labelled.shard }
      : allGatherLossInputs(localInputs, objective, shard);
    const labelledCount = this.#countLabelled(objective.divisible ? labelled.localCount : labelled.globalCount);
    const losses = objective.terms({
      ...lossInputs,
      weights: this.#network.weights,
      labelledRows: usesPseudoLabels ? labelledCount : undefined,
      step: this.step,
      epoch,
    });
    return shard.share === 1 ? losses : mapValues(losses, (loss) => loss.mul(shard.share));
  }

  completeStep(): void {
    this.step++;
    this.#weightAverage?.update(this.step);
  }

  /** Copies the current weights, or their moving average if the recipe has `ema`, to the host. */
  toModel(): Model {
    const weights = (this.#weightAverage ?? this.#network).stateDict();
    return { ...this.setup.initialModel, weights: mapValues(weights, (weight) => weight.read()) };
  }

  stateDict(): Tensors {
    return {
      ...addKeyPrefix("model/", this.#network.stateDict()),
      ...addKeyPrefix("ema/", this.#weightAverage?.stateDict() ?? {}),
      ...addKeyPrefix("objective/", this.#objectiveState),
      ...addKeyPrefix("optimizer/", this.optimizer.stateDict()),
      ...this.#teacherState,
    };
  }

  loadStateDict(state: NamedArrays): void {
    this.#network.loadStateDict(extractByKeyPrefix("model/", state));
    this.#weightAverage?.loadStateDict(extractByKeyPrefix("ema/", state));
    copyStateDict(this.#objectiveState, extractByKeyPrefix("objective/", state));
    this.optimizer.loadStateDict(extractByKeyPrefix("optimizer/", state));
    // Teachers that ran on another kind of processor, or for other students too, saved a different state or none.
    const hasTeacherState = Object.entries(this.#teacherState).every(
      ([key, { shape }]) => key in state && isSameShape(state[key].shape, shape),
    );
    if (!hasTeacherState) return;
    for (const [index, teacher] of this.teachers.entries()) {
      teacher.loadStateDict?.(extractByKeyPrefix(`teacher${index}.`, state));
    }
  }

  [Symbol.dispose](): void {
    for (const resource of [this.cudaGraphRunner, this.accumulator, this.optimizer, this.#network])
      resource[Symbol.dispose]();
    this.#weightAverage?.[Symbol.dispose]();
    free(this.#objectiveState);
  }

  get #objectiveState(): Tensors {
    const { parameters, state } = this.setup.objective;
    return { ...parameters, ...state };
  }

  get #teacherState(): Tensors {
    return mergeNumbered(
      "teacher",
      this.teachers.map((teacher) => teacher.stateDict?.() ?? {}),
    );
  }

  /** In a run without labelled data, the samples of the recipe's `batch` are unlabelled too. */
  #countLabelled(sampleCount: number): number {
    return this.setup.recipe.data.length > 0 ? sampleCount : 0;
  }
}
