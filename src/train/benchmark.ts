import type { ModelCard } from "../core/card.js";
import { measureMedianMs } from "../platform/timing.js";
import { synchronize } from "../torch/device.js";
import type { Device } from "../torch/tensor.js";
import type { Recipe, RecipeSpec, ResolvedRecipe } from "./recipe.js";

interface StepTiming {
  /** The end of the first step on the clock of `performance.now()`, which starts with the process. */
  readonly firstStepEndedMs: number;
  readonly stepMs: number;
}

const TIMED_ROUND_COUNT = 9;

/** Times `step` as the PyTorch baseline script does: a first step, a warm-up, then the median of the timed rounds. */
export async function timeSteps(step: () => Promise<void>, device: Device): Promise<StepTiming> {
  const warmupStepCount = device === "cpu" ? 2 : 5;
  const stepsPerRound = device === "cpu" ? 1 : 5;
  async function runSteps(stepCount: number): Promise<void> {
    for (let index = 0; index < stepCount; index++) await step();
    synchronize(device);
  }
  await runSteps(1);
  const firstStepEndedMs = performance.now();
  await runSteps(warmupStepCount);
  const roundMs = await measureMedianMs(() => runSteps(stepsPerRound), 0, { minRunCount: TIMED_ROUND_COUNT });
  return { firstStepEndedMs, stepMs: roundMs / stepsPerRound };
}

const LATENCY_ROUND_COUNT = 12;

/**
 * Returns the minimum duration of each of `steps` in milliseconds. Every round runs each step once, so that a change in
 * the machine's load affects all of them. The minimum excludes the warm-up and the runs that other processes preempted.
 */
export async function measureInterleavedMs(steps: readonly (() => Promise<unknown>)[]): Promise<number[]> {
  const durationsMs = steps.map(() => Number.POSITIVE_INFINITY);
  for (let round = 0; round < LATENCY_ROUND_COUNT; round++) {
    for (const [index, step] of steps.entries()) {
      durationsMs[index] = Math.min(durationsMs[index], await measureDurationMs(step));
    }
  }
  return durationsMs;
}

export async function measureDurationMs(callback: () => Promise<unknown>): Promise<number> {
  const startMs = performance.now();
  await callback();
  return performance.now() - startMs;
}

/** Resolves the preset recipe `presetName` for benchmarking `student` at `batchSize`. */
export function createBenchmarkRecipe<R extends Recipe>(
  { schema, presets }: RecipeSpec,
  presetName: string,
  student: ModelCard,
  batchSize: number,
): ResolvedRecipe<R> {
  return { ...(schema.parse(presets[presetName]) as R), model: student.architecture, batch: batchSize, steps: 1000 };
}
