import { randomInt } from "node:crypto";
import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import { UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import { range } from "../core/math.js";
import { UNCHECKED_INT8_SCHEDULE } from "../distill/int8-teacher.js";
import { isOnnxModel, type Model, type NamedModel, type NamedTeacher } from "../models/model-file.js";
import { openTeacher, tryOpenModel } from "../tasks/model-loading.js";
import { createPoseModelOpener } from "../tasks/predictor-loading.js";
import { getTaskSpec, loadTask } from "../tasks/registry.js";
import { type Hardware, selectHardware, synchronize } from "../torch/device.js";
import { getProcessGroup, SINGLE_PROCESS_GROUP, withProcessGroup } from "../torch/process-group.js";
import { free } from "../torch/scope.js";
import { assertBatchFitsMemory } from "../train/batch-size.js";
import { measureDurationMs } from "../train/benchmark.js";
import { DataLoader, loadBatch } from "../train/data-loader.js";
import type { DataModule } from "../train/data-module.js";
import { getTotalBatchSize, type Recipe, type ResolvedRecipe, selectByDevice } from "../train/recipe.js";
import type { Task } from "../train/task.js";
import { shouldTryInt8, type TeacherOptions } from "../train/teachers.js";
import { Trainer } from "../train/trainer.js";
import { openTrainingData } from "../train/unlabelled.js";
import { createInitialModel } from "./initial-model.js";
import type { RunCosts, RunLength, StepCosts } from "./time-limit.js";

/** The warm-up covers the switch to an int8 teacher, and on a GPU the capture of the CUDA graph. */
const WARMUP_STEP_COUNTS = { cpu: 3, gpu: 6 };
const MIN_TIMED_STEP_COUNT = 6;
/** Steps are timed for this fraction of a time limit, up to `MAX_STEP_TIMING_MS`. */
const STEP_TIMING_FRACTION = 0.02;
const MAX_STEP_TIMING_MS = 5000;
/** The allowances for what is not timed: one student's checkpoints at a validation, and its report. */
const CHECKPOINT_MS = 200;
const REPORT_MS = 1000;
/** The allowance for running the teachers for the report's figures, as a fraction of the run's time limit. */
const TEACHER_REPORT_FRACTION = 0.05;

/** The recipe keys that may differ between students that share their batches and their initial weights. */
export const PER_STUDENT_KEYS = [
  "teacher",
  "method",
  "distill",
  "loss",
  "optimizer",
  "schedule",
  "ema",
  "select",
] as const;

export interface TrainRequest {
  /** The shared recipe. Its `teacher` lists the teachers of all students. */
  readonly recipe: Recipe;
  /** The students that train together, each with its run directory and its overrides of the recipe. */
  readonly students: readonly {
    readonly out?: string;
    readonly overrides?: Partial<Pick<Recipe, (typeof PER_STUDENT_KEYS)[number]>>;
  }[];
  /** If true, runs that exist in the directories are resumed. */
  readonly resume?: boolean;
  readonly overwrite?: boolean;
}

/** Opens the recipe's teachers and `init` model, and adds what must be closed to `resources`. */
export async function openInputModels(
  recipe: Pick<Recipe, "task" | "teacher" | "init" | "legacyConventions">,
  resources: AsyncDisposableStack,
  notify: JobEventListener,
): Promise<{ teachers: NamedTeacher[]; init?: NamedModel }> {
  const teachers = await Promise.all(
    recipe.teacher.map((path) => openTeacher(recipe.task, path, notify, recipe.legacyConventions)),
  );
  for (const teacher of teachers) if (isOnnxModel(teacher)) resources.defer(() => teacher.predictor.dispose());
  const initModel = recipe.init ? await tryOpenModel(recipe.init, notify) : undefined;
  // Without `init`, `createInitialModel` reads the file as a backbone's weights.
  const init = initModel?.card.task === getTaskSpec(recipe.task).backboneTask ? undefined : initModel;
  const mismatch = [...teachers, init].find((model) => model && model.card.task !== recipe.task);
  if (mismatch) throw new UserError(`${mismatch.path} is a ${mismatch.card.task} model, not a ${recipe.task} one.`);
  return { teachers, init };
}

/**
 * Returns the hint for unreadable files on resume. Only a run with `readFirst: false` can substitute a fallback sample.
 * In any other, skipping a file would change the batch order.
 */
function getUnreadableFileHint({ resume, recipe }: TrainRequest): string | undefined {
  if (!resume || recipe.readFirst === false) return undefined;
  return "Resuming requires every file that the run started with. Fix them, or start a new run with --skip-unreadable and --init set to this run's last.safetensors";
}

/**
 * The opened data, teachers and initial model of a request, from which it creates trainers. If the recipe has `minutes`,
 * the caller plans the length from `measureCosts`, and passes it to `setRunLength`.
 */
export class TrainingContext implements AsyncDisposable {
  /** The recipe that all students share. `setRunLength` resolves its length and its teachers' precision. */
  #sharedRecipe: ResolvedRecipe;

  private constructor(
    readonly dataModule: DataModule,
    readonly teachers: readonly NamedTeacher[],
    private readonly task: Task,
    private readonly initialModel: Model,
    private readonly hardware: Hardware,
    private readonly request: TrainRequest,
    private readonly resources: AsyncDisposableStack,
  ) {
    const { epochs, minutes, ...recipe } = dataModule.recipe;
    this.#sharedRecipe = { ...recipe, precision: hardware.precision };
  }

  static async open(request: TrainRequest, notify: JobEventListener): Promise<TrainingContext> {
    await using resources = new AsyncDisposableStack();
    const task = await loadTask(request.recipe.task);
    const hardware = selectHardware(request.recipe);
    const { teachers, init } = await openInputModels(request.recipe, resources, notify);
    const unreadableFileHint = getUnreadableFileHint(request);
    const openPoseModel = createPoseModelOpener(hardware.device, notify);
    const dataContext = { teachers, init, device: hardware.device, notify, unreadableFileHint, openPoseModel };
    const dataModule = resources.use(await openTrainingData(task, request.recipe, dataContext));
    const initialModel = await createInitialModel(task, dataModule.card, dataModule.recipe, init, notify);
    const context = new TrainingContext(dataModule, teachers, task, initialModel, hardware, request, resources.move());
    try {
      await context.#resolveRecipe();
      return context;
    } catch (error) {
      await context[Symbol.asyncDispose]();
      throw error;
    }
  }

  /** The resolved recipe of each student. */
  get recipes(): ResolvedRecipe[] {
    return this.#listStudentRecipes(this.#sharedRecipe);
  }

  createTrainer(options: TeacherOptions = {}, sharedRecipe = this.#sharedRecipe): Promise<Trainer> {
    const studentConfigs = this.#listStudentRecipes(sharedRecipe).map((recipe) => ({
      recipe,
      initialModel: this.initialModel,
      trainingSampleCount: this.dataModule.trainingSampleCount,
      teacherIndices: recipe.teacher.map((path) => sharedRecipe.teacher.indexOf(path)),
    }));
    return Trainer.create(this.task, studentConfigs, this.teachers, this.hardware, options);
  }

  /**
   * Returns the mean time of a step on rank 0, including data loading, over about `durationMs`. It trains temporary
   * students, so the run itself stays reproducible.
   */
  async measureStepCosts(durationMs = 0): Promise<StepCosts> {
    using trainer = await this.createTrainer({ int8Schedule: UNCHECKED_INT8_SCHEDULE });
    const { device } = this.hardware;
    const measureSteps = async (stepCount: number, firstStep = 0): Promise<number> => {
      const dataLoader = new DataLoader(this.dataModule, firstStep, firstStep + stepCount);
      const startMs = performance.now();
      for (let step = 0; step < stepCount; step++) {
        const { batch, error } = await dataLoader.loadNextBatch();
        if (!batch) throw error;
        free(await trainer.trainStep(batch));
        await yieldToEventLoop();
      }
      synchronize(device);
      return getProcessGroup().allGatherObject(performance.now() - startMs)[0] / stepCount;
    };
    await measureSteps(selectByDevice(WARMUP_STEP_COUNTS, device));
    const fillStepCount = this.#countCacheFillSteps();
    // An earlier attempt may have cached the first batches and no others, so a cache is timed on arbitrary ones.
    const [firstStep] = getProcessGroup().allGatherObject(fillStepCount > 0 ? randomInt(2 ** 20) : 0);
    const firstPassMs = await measureSteps(MIN_TIMED_STEP_COUNT, firstStep);
    if (fillStepCount > 0) {
      const stepMs = await measureSteps(MIN_TIMED_STEP_COUNT, firstStep);
      return { stepMs, cacheFill: { stepMs: Math.max(0, firstPassMs - stepMs), stepCount: fillStepCount } };
    }
    const stepCount = Math.floor(durationMs / firstPassMs);
    return { stepMs: stepCount > MIN_TIMED_STEP_COUNT ? await measureSteps(stepCount) : firstPassMs };
  }

  /** Times each stage of the run on rank 0 with the initial model, for a run that is limited to about `limitMs`. */
  async measureCosts(limitMs: number): Promise<RunCosts> {
    const { dataModule, initialModel, teachers } = this;
    const studentCount = this.request.students.length;
    const stepCosts = await this.measureStepCosts(Math.min(STEP_TIMING_FRACTION * limitMs, MAX_STEP_TIMING_MS));
    const validationMs = await measureDurationMs(async () => dataModule.validate?.(initialModel));
    const testMs = await measureDurationMs(() => dataModule.test(initialModel));
    const reportMs = REPORT_MS * studentCount + (teachers.length > 0 ? TEACHER_REPORT_FRACTION * limitMs : 0);
    const costs = {
      ...stepCosts,
      validationMs: studentCount * (validationMs + CHECKPOINT_MS),
      // Finishing may evaluate or calibrate on the validation split too.
      finishMs: studentCount * (validationMs + testMs) + reportMs,
      validateEvery: this.#sharedRecipe.validateEvery,
    };
    return getProcessGroup().allGatherObject(costs)[0];
  }

  /** Sets the run length of all students, and selects int8 teachers if the run is long enough for them. */
  setRunLength({ steps, validateEvery }: RunLength): void {
    const { initialModel, hardware } = this;
    const recipe = { ...this.#sharedRecipe, steps };
    if (validateEvery) recipe.validateEvery ??= validateEvery;
    // The recipe of a resumed run has an explicit precision, so its teachers keep the precision that they started with.
    const isAutomatic = this.request.recipe.precision === "auto";
    if (isAutomatic && shouldTryInt8(this.task, this.teachers, { recipe, initialModel, hardware })) {
      recipe.teacherPrecision ??= "int8";
    }
    this.#sharedRecipe = recipe;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.resources.disposeAsync();
  }

  /** Returns the number of steps whose samples fill the cache of teacher outputs, or 0 if the run caches none. */
  #countCacheFillSteps(): number {
    const { trainingSampleCount, unlabelledSampleCount = 0, recipe } = this.dataModule;
    const isCached = (model: NamedTeacher): boolean =>
      Boolean(this.task.createBatchOutputReader?.(model) ?? this.task.listCachedOutputs?.(recipe).length);
    const viewCount = recipe.bank ?? Number(this.teachers.some(isCached));
    return Math.ceil((viewCount * (trainingSampleCount + unlabelledSampleCount)) / getTotalBatchSize(recipe));
  }

  #listStudentRecipes(sharedRecipe: ResolvedRecipe): ResolvedRecipe[] {
    return this.request.students.map(({ overrides }) => ({ ...sharedRecipe, ...overrides }));
  }

  /** Checks that the batch fits in memory, and sets the run length unless the recipe has `minutes`. */
  async #resolveRecipe(): Promise<void> {
    const { dataModule, initialModel, hardware } = this;
    const { epochs, minutes, steps, batch } = dataModule.recipe;
    const dryRunStep = (batchSize: number): Promise<void> =>
      withProcessGroup(SINGLE_PROCESS_GROUP, () => this.#dryRunStep(batchSize));
    await assertBatchFitsMemory(initialModel, this.#sharedRecipe, hardware, dryRunStep, dataModule.batchGroupSize);
    if (minutes) return;
    this.setRunLength({ steps: epochs ? Math.ceil((epochs * dataModule.trainingSampleCount) / batch) : steps });
  }

  async #dryRunStep(batchSize: number): Promise<void> {
    const recipe = this.#sharedRecipe;
    const unlabelledBatch = Math.ceil((batchSize * (recipe.unlabelledBatch ?? 0)) / recipe.batch);
    const sampleIndices = [...range(batchSize), ...range(unlabelledBatch).map((index) => recipe.batch + index)];
    using trainer = await this.createTrainer({}, { ...recipe, batch: batchSize, unlabelledBatch, accumulate: 1 });
    free(await trainer.trainStep(await loadBatch(this.dataModule, 0, sampleIndices)));
  }
}
