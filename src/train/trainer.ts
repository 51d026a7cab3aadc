import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import { mapValues } from "../core/collections.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import type { Teacher } from "../distill/teacher.js";
import type { NamedArrays } from "../graph/weights.js";
import type { TeacherModel } from "../models/model-file.js";
import { gradients } from "../torch/autograd.js";
import type { Hardware } from "../torch/device.js";
import { copyToDevice, total } from "../torch/functional.js";
import { getProcessGroup } from "../torch/process-group.js";
import { free, scope } from "../torch/scope.js";
import type { Tensors } from "../torch/tensor.js";
import { DataLoader } from "./data-loader.js";
import type { DataModule } from "./data-module.js";
import { resolveMethod } from "./methods/registry.js";
import { type Microbatch, selectMicrobatchSamples, splitMicrobatches } from "./microbatch.js";
import type { Run } from "./run.js";
import { shutdown } from "./shutdown.js";
import {
  createStudentSetup,
  listRequiredTeacherOutputs,
  type StepInputs,
  Student,
  type StudentConfig,
  selectTeachers,
} from "./student.js";
import type { Task } from "./task.js";
import { createTeacher, type TeacherOptions } from "./teachers.js";

const LOG_INTERVAL_STEPS = 10;
const MAX_CHECKPOINT_INTERVAL_MS = 5 * 60_000;
export const DEFAULT_VALIDATION_COUNT = 10;

/** Returns the same value on every rank, because all ranks must checkpoint together. */
function shouldCheckpoint(msSinceCheckpoint: number): boolean {
  return shutdown.isRequested() || getProcessGroup().allGatherObject(msSinceCheckpoint)[0] > MAX_CHECKPOINT_INTERVAL_MS;
}

/**
 * The training loop of every task. Its students share each batch and each teacher forward pass. Supervised training
 * is the case of one student and no teacher.
 */
export class Trainer implements Disposable {
  readonly #processGroup = getProcessGroup();

  private constructor(
    readonly students: readonly Student[],
    readonly teachers: readonly Teacher[],
    readonly hardware: Hardware,
    private readonly microbatches: readonly Microbatch[],
  ) {}

  /** All `studentConfigs` must have the same input, batch size and gradient accumulation. */
  static async create(
    task: Task,
    studentConfigs: readonly StudentConfig[],
    teacherModels: readonly TeacherModel[],
    hardware: Hardware,
    options: TeacherOptions = {},
  ): Promise<Trainer> {
    const methods = await Promise.all(studentConfigs.map(({ recipe }) => resolveMethod(task, recipe.method)));
    const microbatches = splitMicrobatches(getProcessGroup(), studentConfigs[0].recipe);
    return scope(() => {
      // If a constructor throws, this disposes of the teachers and students before it.
      using resources = new DisposableStack();
      const setups = studentConfigs.map((config, index) =>
        createStudentSetup(task, methods[index], config, teacherModels, hardware),
      );
      const teachers = teacherModels.map((model, teacherIndex) =>
        resources.use(
          createTeacher(
            task,
            model,
            listRequiredTeacherOutputs(setups, teacherIndex),
            { ...studentConfigs[0], hardware },
            options,
          ),
        ),
      );
      const students = setups.map((setup) => resources.use(new Student(setup, selectTeachers(setup, teachers))));
      resources.move();
      return new Trainer(students, teachers, hardware, microbatches);
    });
  }

  /**
   * Trains each of `runs` from its checkpoint to its last step, and calls `onCheckpoint` after each checkpoint.
   * SIGINT or SIGTERM ends the process after all completed steps have been saved. If `isOutOfTime` returns true, which it
   * must do on all ranks together, training ends early with a checkpoint.
   */
  async fit(
    dataModule: DataModule,
    runs: readonly Run[],
    notify: JobEventListener,
    onCheckpoint: () => Promise<void>,
    isOutOfTime = (): boolean => false,
  ): Promise<void> {
    const { steps, validateEvery = Math.ceil(steps / DEFAULT_VALIDATION_COUNT) } = runs[0].student.setup.recipe;
    const firstStep = Math.min(...runs.map((run) => run.student.step));
    const dataLoader = new DataLoader(dataModule, firstStep, steps);
    // The runs of a resumed comparison can be at different steps. A run is active from its checkpoint's step.
    const selectRuns = (step: number): Run[] => runs.filter((run) => run.student.step === step);

    async function checkpointAndValidate(step: number): Promise<void> {
      for (const run of selectRuns(step)) await run.saveCheckpoint();
      if (shutdown.isRequested()) {
        notify(
          createNoteEvent(`Stopped at step ${step} of ${steps}, with a checkpoint. Continue with \`lissom resume\`.`),
        );
      }
      // Validation can exceed a job scheduler's SIGTERM grace period, so it follows the checkpoint and may be interrupted.
      shutdown.releaseSignals();
      for (const run of selectRuns(step)) await run.validateIfDue(dataModule, notify);
      await onCheckpoint();
    }

    for (const run of runs) await run.validateIfDue(dataModule, notify);
    let checkpointTimeMs = performance.now();
    for (let step = firstStep; step < steps; step++) {
      const startTimeMs = performance.now();
      const { batch, error } = await dataLoader.loadNextBatch();
      if (!batch) {
        if (step > firstStep) await checkpointAndValidate(step);
        throw error;
      }
      const waitedMs = performance.now() - startTimeMs;

      const activeRuns = selectRuns(step);
      const students = activeRuns.map((run) => run.student);
      const learningRates = students.map((student) => student.learningRate);
      shutdown.deferSignals();
      const losses = await this.trainStep(batch, students);
      const stepMs = performance.now() - startTimeMs;

      const completedStepCount = step + 1;
      const isValidationStep = completedStepCount % validateEvery === 0 || completedStepCount === steps;
      for (const [index, run] of activeRuns.entries()) {
        run.logger.recordStep({
          step: completedStepCount,
          lr: learningRates[index],
          losses: losses[index],
          waitedMs,
          stepMs,
        });
        if (completedStepCount % LOG_INTERVAL_STEPS === 0) run.logger.flush();
        run.isValidationDue = isValidationStep && dataModule.validate !== undefined;
      }
      // libtorch blocks the event loop, which delivers signals and loaded batches.
      await yieldToEventLoop();
      const shouldStop = completedStepCount < steps && isOutOfTime();
      if (isValidationStep || shouldStop || shouldCheckpoint(performance.now() - checkpointTimeMs)) {
        await checkpointAndValidate(completedStepCount);
        checkpointTimeMs = performance.now();
      }
      const { loss } = activeRuns[0].logger;
      notify({ type: "progress", label: "Training", done: completedStepCount, total: steps, loss });
      if (shouldStop) {
        const hint = "`lissom resume` trains the remaining steps";
        notify(createNoteEvent(`Stopped at step ${completedStepCount} of ${steps} to end within --minutes. ${hint}.`));
        return;
      }
    }
  }

  /**
   * One training step: the teachers' forward pass, then an update of each of `students`, for each micro-batch.
   * Returns each student's named losses, still on the device. The caller frees them.
   */
  async trainStep(hostBatch: NamedArrays, students = this.students): Promise<Tensors[]> {
    using stepTensors = new DisposableStack();
    const batch = mapValues(hostBatch, (array) => copyToDevice(array, this.hardware.device));
    stepTensors.adopt(batch, free);

    let losses: Tensors[] = [];
    for (const microbatch of this.microbatches) {
      using microbatchTensors = new DisposableStack();
      const samples = microbatchTensors.adopt(selectMicrobatchSamples(batch, microbatch), free);

      const stepInfo = students[0].getStepInfo(microbatch);
      const teacherOutputs = await Promise.all(this.teachers.map((teacher) => teacher.forward(samples, stepInfo)));
      microbatchTensors.adopt(teacherOutputs, free);

      losses = scope(() =>
        students.map((student) =>
          student.cudaGraphRunner.run(student.createStepInputs(microbatch, samples, teacherOutputs), (inputs) =>
            this.#updateStudent(student, microbatch, inputs),
          ),
        ),
      );
    }
    for (const student of students) student.completeStep();
    return losses;
  }

  /** Returns the step's losses after the last micro-batch, and none before it. On a GPU this is one CUDA graph. */
  #updateStudent(student: Student, microbatch: Microbatch, inputs: StepInputs): Tensors {
    // Forward pass.
    const batch = student.prepareBatch(microbatch, inputs);
    const studentOutputs = student.forward(batch);

    // Loss.
    const microbatchLosses = student.computeLosses(microbatch, { ...inputs, batch }, studentOutputs);
    const loss = total(Object.values(microbatchLosses));

    // Backward pass, with gradient accumulation.
    const microbatchGradients = gradients(loss, Object.values(student.optimizer.parameters));
    const sums = student.accumulator.add({ losses: microbatchLosses, gradients: microbatchGradients }, microbatch);
    if (!microbatch.isLast) return {};

    // Gradient all-reduce. It includes the losses, so that all ranks stop together if one is not finite.
    const definedGradients = sums.gradients.filter((gradient) => gradient !== null);
    this.#processGroup.allReduce([...definedGradients, ...Object.values(sums.losses)]);

    // Optimizer step.
    student.optimizer.step(sums.gradients, inputs.learningRate);
    return sums.losses;
  }

  [Symbol.dispose](): void {
    for (const resource of [...this.students, ...this.teachers]) resource[Symbol.dispose]();
  }
}
