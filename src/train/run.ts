import { existsSync, mkdirSync, openSync, realpathSync } from "node:fs";
import { basename, join } from "node:path";
import { mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import type { Metrics } from "../core/metrics.js";
import { type Model, writeModel } from "../models/model-file.js";
import { withoutGradients } from "../torch/autograd.js";
import { bridge } from "../torch/bridge.js";
import { stack } from "../torch/functional.js";
import { runOnRankZero } from "../torch/process-group.js";
import { type BestWeights, type Checkpoint, type RunFingerprints, writeCheckpoint } from "./checkpoint.js";
import type { DataModule, DetailedEvaluation, Evaluation } from "./data-module.js";
import { MetricsLogger, NON_FINITE_HINT } from "./logging.js";
import { getRunFiles, type RunFiles } from "./run-directory.js";
import type { Student } from "./student.js";

/** The lock file is never removed, because two processes could then each lock a different file of this name. */
const LOCK_FILE_NAME = ".lock";

const lockedPaths = new Set<string>();

/** Takes an exclusive lock on `directory`. The operating system releases it when the process ends, even by SIGKILL. */
export function lockRunDirectory(directory: string): void {
  mkdirSync(directory, { recursive: true });
  const lockPath = join(realpathSync(directory), LOCK_FILE_NAME);
  if (!lockedPaths.has(lockPath) && !bridge.tryLock(openSync(lockPath, "a"))) {
    throw new UserError(
      `${directory}: another run is using this directory. Wait for it, stop it, or choose another --out.`,
    );
  }
  lockedPaths.add(lockPath);
}

/** Creates nothing, so a job can call it first and fail before it competes for memory with the run that has the lock. */
export function lockExistingRunDirectory(directory: string | undefined): void {
  if (directory && existsSync(join(directory, LOCK_FILE_NAME))) lockRunDirectory(directory);
}

export interface RunResult extends Evaluation {
  /** The run directory. */
  readonly out: string;
  /** The path of the final model. */
  readonly model: string;
  readonly steps: number;
  /** The step whose weights the final model has. */
  readonly selectedStep: number;
  /** The reason and the fix, if the model is unusable. */
  readonly unusable?: string;
}

/** Whether `evaluation` is on a test split, which is separate from the data that a run validates on. */
export const isTestEvaluation = ({ split }: Evaluation): boolean => split === "test";

const SELECTION_LEAK = 'The weights were selected on the evaluated split, because the recipe has "select: best".';

/** One student and its run directory, which holds the log, the best weights so far and the checkpoints. */
export class Run {
  readonly logger: MetricsLogger;
  /** True if the student's current step is a validation step that has not been validated yet. */
  isValidationDue = false;
  readonly #files: RunFiles;
  #best?: BestWeights;

  /** With a `checkpoint`, the student and the log are restored to its step. */
  constructor(
    readonly directory: string,
    readonly student: Student,
    private readonly fingerprints: RunFingerprints,
    checkpoint?: Checkpoint,
  ) {
    this.#files = getRunFiles(directory);
    if (checkpoint) this.#loadCheckpoint(checkpoint);
    this.logger = new MetricsLogger(this.#files.log, checkpoint?.logBytes ?? 0);
  }

  async validateIfDue(dataModule: DataModule, notify: JobEventListener): Promise<void> {
    if (!this.isValidationDue || !dataModule.validate) return;
    const { step } = this.student;
    const model = this.student.toModel();
    const { metrics } = await dataModule.validate(model);
    this.logger.write({ type: "validation", step, metrics });
    const metric = this.student.setup.task.getPrimaryMetric(metrics);
    notify({ type: "validation", student: basename(this.directory), step, metric, metrics });
    if (!this.#isWorseThanBest(metrics)) {
      this.#best = { step, metrics, weights: model.weights };
      await runOnRankZero(() => writeModel(this.#files.best, model));
    }
    this.isValidationDue = false;
    await this.#writeCheckpoint();
  }

  /** Flushes the log, then writes last.safetensors and the checkpoint. */
  async saveCheckpoint(): Promise<void> {
    this.logger.flush();
    this.#assertFiniteState();
    await runOnRankZero(() => writeModel(this.#files.last, this.student.toModel()));
    await this.#writeCheckpoint();
  }

  /** Evaluates the selected weights on the test split, and writes them as the final model. */
  async finish(dataModule: DataModule): Promise<RunResult & DetailedEvaluation> {
    const { step: steps } = this.student;
    const { model, selectedStep, evaluation } = await this.#evaluateSelectedWeights(dataModule);
    const calibratedCard = (await dataModule.calibrate?.(model)) ?? model.card;
    const card = { ...calibratedCard, metrics: evaluation.metrics };
    await runOnRankZero(() => writeModel(this.#files.model, { ...model, card }));
    const result = { selectedStep, ...evaluation, unusable: evaluation.describeUnusable?.() };
    this.logger.write({ type: "result", ...result });
    return { out: this.directory, model: this.#files.model, steps, ...result };
  }

  /**
   * Without a test split, the reported score is that of the validation split, and selecting the best weights would bias
   * it. `select: auto` then takes the last weights, and `select: best` reports a leak.
   */
  async #evaluateSelectedWeights(
    dataModule: DataModule,
  ): Promise<{ model: Model; selectedStep: number; evaluation: DetailedEvaluation }> {
    const { step: lastStep, setup } = this.student;
    const { select } = setup.recipe;
    if (select !== "last" && this.#best && this.#best.step !== lastStep) {
      const { step: selectedStep, weights } = this.#best;
      const model = { ...setup.initialModel, weights };
      const evaluation = await dataModule.test(model);
      if (isTestEvaluation(evaluation)) return { model, selectedStep, evaluation };
      const leaks = [...(evaluation.leaks ?? []), SELECTION_LEAK];
      if (select === "best") return { model, selectedStep, evaluation: { ...evaluation, leaks } };
    }
    const model = this.student.toModel();
    return { model, selectedStep: lastStep, evaluation: await dataModule.test(model) };
  }

  #isWorseThanBest(metrics: Metrics): boolean {
    const primaryMetric = this.student.setup.task.getPrimaryMetric(metrics);
    return this.#best !== undefined && metrics[primaryMetric] < this.#best.metrics[primaryMetric];
  }

  #loadCheckpoint({ pins, state, step, best, isValidationDue = false }: Checkpoint): void {
    const changedInput = Object.keys(this.fingerprints).find((name) => this.fingerprints[name] !== pins[name]);
    if (changedInput) {
      throw new UserError(
        `${this.directory}: the ${changedInput} has changed since this run started. Restore it, or start a new run with --init ${this.#files.last}.`,
      );
    }
    this.student.loadStateDict(state);
    this.student.step = step;
    this.#best = best;
    this.isValidationDue = isValidationDue;
  }

  #writeCheckpoint(): Promise<void> {
    return runOnRankZero(() =>
      writeCheckpoint(this.#files, {
        step: this.student.step,
        logBytes: this.logger.byteLength,
        isValidationDue: this.isValidationDue,
        pins: this.fingerprints,
        best: this.#best,
        state: mapValues(this.student.stateDict(), (tensor) => tensor.read()),
      }),
    );
  }

  /** A finite loss can still produce a non-finite update, which must never overwrite a valid checkpoint. */
  #assertFiniteState(): void {
    const entries = Object.entries(this.student.stateDict());
    const sums = withoutGradients(() => stack(entries.map(([, tensor]) => tensor.sum().to("float32"))).numbers());
    const [key] = entries.find((_, index) => !Number.isFinite(sums[index])) ?? [];
    if (key) throw new UserError(`${key} contains NaN or infinity at step ${this.student.step}. ${NON_FINITE_HINT}.`);
  }
}
