// Converts the time limit of `minutes` to a step count. The count is fixed before training and saved in the recipe, so
// the learning rate schedule, and therefore resuming, never depends on the clock.

import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { clamp, range, sum } from "../core/math.js";
import { getProcessGroup } from "../torch/process-group.js";
import { DEFAULT_VALIDATION_COUNT } from "../train/trainer.js";

/** The measured durations of one run of all the students that share its batches. */
export interface RunCosts {
  /** One training step, including the wait for its batch. */
  readonly stepMs: number;
  /** The additional time of each of the first `stepCount` steps, in which a cache of teacher outputs fills. */
  readonly cacheFill?: { readonly stepMs: number; readonly stepCount: number };
  /** One validation, with its checkpoints. */
  readonly validationMs: number;
  /** The final evaluation and the report. */
  readonly finishMs: number;
  /** Opening the data and the models, if that is still to be done. */
  readonly setupMs?: number;
  /** The recipe's `validateEvery`, if it sets one. */
  readonly validateEvery?: number;
}

export type StepCosts = Pick<RunCosts, "stepMs" | "cacheFill">;

/** Returns the duration of `stepCount` steps of each of `runs`. */
export function computeTrainingMs(runs: readonly StepCosts[], stepCount: number): number {
  const computeFillMs = ({ cacheFill: fill }: StepCosts): number =>
    fill ? fill.stepMs * Math.min(stepCount, fill.stepCount) : 0;
  return sum(runs.map((run) => stepCount * run.stepMs + computeFillMs(run)));
}

/** Returns the costs of `runCount` seeds. They share the cache of teacher outputs, so only the first one fills it. */
export function repeatRunCosts<Costs extends StepCosts>(costs: Costs, runCount: number): Costs[] {
  return range(runCount).map((index) => (index === 0 ? costs : { ...costs, cacheFill: undefined }));
}

export interface RunLength {
  readonly steps: number;
  /** The validation interval of a recipe that sets none. */
  readonly validateEvery?: number;
}

/** The time that the calling process needs to start the worker process, and to print the result. */
const LAUNCHER_MS = 1500;
/** The fraction of the remaining time that is planned. The rest absorbs errors of the estimates. */
const PLANNED_FRACTION = 0.9;
/** By default, a run validates less often if validation would exceed this fraction of its time. */
const MAX_VALIDATION_FRACTION = 0.2;

/** Returns the time at which a job of `minutes` must end, on the clock of `performance.now()`, which starts with the process. */
export const computeDeadlineMs = (minutes: number): number => minutes * 60_000 - LAUNCHER_MS;

/** Returns the time until `deadlineMs` on rank 0, so that all ranks make the same decision. */
export function getRemainingMs(deadlineMs: number): number {
  return deadlineMs - getProcessGroup().allGatherObject(performance.now())[0];
}

/** Returns the one length at which all of `runs` fit in `remainingMs`. `steps` is below 1 if none does. */
export function computeRunLength(runs: readonly RunCosts[], remainingMs: number): RunLength {
  const availableMs = PLANNED_FRACTION * remainingMs - sum(runs.map(({ setupMs = 0, finishMs }) => setupMs + finishMs));
  const validationMs = sum(runs.map((run) => run.validationMs));
  const affordableCount = Math.floor((MAX_VALIDATION_FRACTION * availableMs) / validationMs);
  const validationCount = clamp(affordableCount, 1, DEFAULT_VALIDATION_COUNT);
  // A run with its own `validateEvery` validates in proportion to its steps, and once more at the end.
  const fixedMs = sum(runs.map((run) => run.validationMs * (run.validateEvery ? 1 : validationCount)));
  const stepMs = sum(runs.map((run) => run.stepMs + run.validationMs / (run.validateEvery ?? Infinity)));
  const cacheFills = runs.flatMap((run) => run.cacheFill ?? []);
  const trainingMs = availableMs - fixedMs;
  // The first is the length if the run ends before the caches are full, and the second if it does not.
  const steps = Math.floor(
    Math.max(
      trainingMs / (stepMs + sum(cacheFills.map((fill) => fill.stepMs))),
      (trainingMs - sum(cacheFills.map((fill) => fill.stepMs * fill.stepCount))) / stepMs,
    ),
  );
  return { steps, validateEvery: Math.ceil(steps / validationCount) };
}

/** Returns the length at which `runs` end within `minutes` of the start of the job. It is at least one step. */
export function planRunLength(runs: readonly RunCosts[], minutes: number, notify: JobEventListener): RunLength {
  const length = computeRunLength(runs, getRemainingMs(computeDeadlineMs(minutes)));
  if (length.steps >= 1) return length;
  notify(
    createNoteEvent(
      `--minutes (${minutes}) is less than start-up and evaluation need, so only one step is trained and the limit may be exceeded. Increase --minutes.`,
    ),
  );
  return { steps: 1 };
}
