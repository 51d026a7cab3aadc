import { join } from "node:path";
import type { TaskName } from "../core/card.js";
import { createNoteEvent, deduplicateNotes, type JobEventListener } from "../core/events.js";
import { filterLogEntries } from "../core/run-log.js";
import { profileModels } from "../experiments/benchmark.js";
import type { Arm, ComparisonPlan } from "../experiments/plan.js";
import { readRunRecord } from "../experiments/report.js";
import { Reporter } from "../experiments/reporter.js";
import { type ArmRecord, type ModelProfile, testSignificance } from "../experiments/significance.js";
import {
  assertComparisonDirectoryUsable,
  clearComparison,
  getArmDirectory,
  listSeeds,
  writeComparison,
  writePlan,
} from "../experiments/storage.js";
import { computeDeadlineMs, getRemainingMs } from "../experiments/time-limit.js";
import { openInputModels } from "../experiments/training-context.js";
import { applyFileRules } from "../formats/legacy-files.js";
import type { Comparison } from "../report/comparison.js";
import { getPrimaryMetric } from "../tasks/registry.js";
import { selectHardware } from "../torch/device.js";
import { getProcessGroup, runOnRankZero } from "../torch/process-group.js";
import type { Device } from "../torch/tensor.js";
import type { Evaluation } from "../train/data-module.js";
import { isTestEvaluation, lockExistingRunDirectory, lockRunDirectory, type RunResult } from "../train/run.js";
import { createRunDirectory, getRunFiles } from "../train/run-directory.js";
import {
  createTrainRequest,
  groupArmsByBatch,
  preflightComparison,
  restrictToJoints,
  toModelScores,
} from "./preflight.js";
import { runTrainJob } from "./train.js";

interface CompareRequest {
  readonly plan: ComparisonPlan;
  readonly out?: string;
  /** Whether to keep the runs in `out`, and resume them from their checkpoints. */
  readonly resume?: boolean;
  readonly overwrite?: boolean;
  /** Whether each control trains on as many samples as its students. A saved plan already has those step counts. */
  readonly equalCompute?: boolean;
}

/** Locks the comparison directory, clears it unless the comparison is resumed, and writes `plan` to it. */
async function prepareComparisonDirectory(request: CompareRequest, plan: ComparisonPlan): Promise<string> {
  const directory = request.out ?? (await createRunDirectory(`compare-${plan.arms[0].recipe.task}`));
  lockRunDirectory(directory);
  if (!request.resume) {
    // Another job may have written to the directory since the calling process checked it.
    await assertComparisonDirectoryUsable(directory, plan, request.overwrite ?? false);
    await clearComparison(directory, plan);
  }
  await writePlan(directory, plan);
  return directory;
}

/** Returns the primary metric of the run's final weights on its validation split, unless that is the reported split. */
async function readValidationScore(task: TaskName, result: RunResult): Promise<number | undefined> {
  if (!isTestEvaluation(result)) return undefined;
  const { log } = await readRunRecord(result.out);
  const validation = filterLogEntries(log, "validation").findLast(({ step }) => step === result.selectedStep);
  return validation?.metrics[getPrimaryMetric(task, validation.metrics)];
}

/** Profiles the models at `paths` together, so that their latencies are comparable. */
async function profileModelFiles(task: TaskName, paths: string[], device: Device): Promise<ModelProfile[]> {
  await using resources = new AsyncDisposableStack();
  const { teachers: models } = await openInputModels({ task, teacher: paths }, resources, () => {});
  return await profileModels(models, device);
}

export async function runCompareJob(request: CompareRequest, listener: JobEventListener): Promise<Comparison> {
  using _fileRules = applyFileRules(request.plan.arms[0].recipe);
  await runOnRankZero(async () => lockExistingRunDirectory(request.out));
  // The dataset is opened once for each seed, and would log the same notes each time.
  const notify = deduplicateNotes(listener);
  const { task, minutes, ...hardwareOptions } = request.plan.arms[0].recipe;
  const { device } = selectHardware(hardwareOptions);
  const resumeDirectory = request.resume ? request.out : undefined;
  const { equalCompute } = request;
  const { plan, teachers, joints } = await preflightComparison(request.plan, { resumeDirectory, equalCompute }, notify);
  const out = await runOnRankZero(() => prepareComparisonDirectory(request, plan));
  notify(
    createNoteEvent(
      `Writing to ${out}. If interrupted, run \`lissom resume\` on that directory to continue the comparison.`,
    ),
  );

  const reporter = new Reporter(notify, out);
  const runsByArm = new Map<Arm, ArmRecord["runs"]>();
  let profiles: ModelProfile[] | undefined;

  /** Trains `arms` on shared batches. A run that has already finished is only verified and evaluated again. */
  async function trainArms(arms: readonly Arm[], seed: number): Promise<Evaluation> {
    const relativeDirectories = arms.map((arm) => getArmDirectory(plan, arm, seed));
    const directories = relativeDirectories.map((directory) => join(out, directory));
    const trainRequest = { ...createTrainRequest(arms, seed, directories), resume: true };
    const runResults = await runTrainJob(trainRequest, notify, reporter, minutes);
    const results = runResults.map((result) => restrictToJoints(result, joints));
    for (const [index, result] of results.entries()) {
      const arm = arms[index];
      const { metrics, leaks, minorLeaks, minorLeakFraction, unusable } = result;
      const validationScore = await runOnRankZero(() => readValidationScore(task, result));
      const run = {
        seed,
        folder: relativeDirectories[index],
        metrics,
        leaks,
        minorLeaks,
        minorLeakFraction,
        unusable,
        validationScore,
      };
      runsByArm.set(arm, [...(runsByArm.get(arm) ?? []), { ...run, ...toModelScores(task, result) }]);
    }
    return results[0];
  }

  /** Trains every arm with `seed`, and writes the comparison of all seeds up to it. */
  async function runSeed(seed: number): Promise<Comparison> {
    const evaluations: Evaluation[] = [];
    for (const arms of groupArmsByBatch(plan)) evaluations.push(await trainArms(arms, seed));
    const [{ split, samples, metrics, joints: scoredJoints }] = evaluations;
    const modelPaths = [
      ...teachers.map(({ row }) => row.model),
      ...plan.arms.map((arm) => getRunFiles(join(out, getArmDirectory(plan, arm, seed))).model),
    ];
    profiles ??= await runOnRankZero(() => profileModelFiles(task, modelPaths, device));
    const [teacherProfiles, armProfiles] = [profiles.slice(0, teachers.length), profiles.slice(teachers.length)];
    const { cautions, ...significance } = testSignificance(
      teachers.map((teacher, index) => ({ ...teacher, row: { ...teacher.row, ...teacherProfiles[index] } })),
      plan.arms.map((arm, index) => ({ arm, profile: armProfiles[index], runs: runsByArm.get(arm) ?? [] })),
    );
    const comparison: Comparison = {
      version: 1,
      task,
      out,
      metric: getPrimaryMetric(task, metrics),
      split,
      samples,
      ...(scoredJoints && { joints: scoredJoints }),
      seeds: listSeeds(plan).filter((plannedSeed) => plannedSeed <= seed),
      device,
      ...significance,
      publishedBy: plan.table?.source,
      cautions: plan.table ? [...cautions, plan.table.note] : cautions,
    };
    await runOnRankZero(() => writeComparison(comparison));
    await reporter.updateReports([]);
    return comparison;
  }

  const seeds = listSeeds(plan);
  for (const [index, seed] of seeds.slice(0, -1).entries()) {
    const startMs = performance.now();
    const comparison = await runSeed(seed);
    // A seed is never stopped early, because its arms would then have different step counts.
    const [seedMs] = getProcessGroup().allGatherObject(performance.now() - startMs);
    if (minutes && getRemainingMs(computeDeadlineMs(minutes)) < seedMs) {
      const hint = "`lissom resume` trains the remaining seeds";
      notify(createNoteEvent(`Stopped after ${index + 1} of ${seeds.length} seeds to end within --minutes. ${hint}.`));
      return comparison;
    }
  }
  return runSeed(seeds[seeds.length - 1]);
}
