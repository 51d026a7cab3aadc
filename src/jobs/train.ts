// The worker-process side of `train`, `distill` and `resume`.

import { stringify as stringifyYaml } from "yaml";
import { createNoteEvent, type JobEvent, type JobEventListener } from "../core/events.js";
import { formatInputSpec } from "../core/input-spec.js";
import { Reporter } from "../experiments/reporter.js";
import { computeDeadlineMs, getRemainingMs, planRunLength } from "../experiments/time-limit.js";
import { TrainingContext, type TrainRequest } from "../experiments/training-context.js";
import { writeAtomically } from "../formats/files.js";
import { applyFileRules } from "../formats/legacy-files.js";
import { computeModelSize, formatModelSize } from "../models/model-size.js";
import { supportsCudaGraphs } from "../torch/cuda-graph.js";
import { assertEqualAcrossRanks, getProcessGroup, runOnRankZero } from "../torch/process-group.js";
import { type Checkpoint, computeRunFingerprints, readCheckpoint } from "../train/checkpoint.js";
import type { DataModule, DetailedEvaluation } from "../train/data-module.js";
import { findLegacyControlFingerprints } from "../train/migrations.js";
import type { ResolvedRecipe } from "../train/recipe.js";
import { lockExistingRunDirectory, lockRunDirectory, Run, type RunResult } from "../train/run.js";
import {
  assertRunDirectoryWritable,
  createRunDirectory,
  getRunFiles,
  isRunDirectory,
  removeRunFiles,
} from "../train/run-directory.js";
import { type Student, type StudentSetup, selectTeachers } from "../train/student.js";

function describeTraining({ initialModel, recipe, hardware: { device, precision } }: StudentSetup): string {
  const { card } = initialModel;
  const model = `${card.architecture} at ${formatInputSpec(card)} (${formatModelSize(computeModelSize(initialModel))})`;
  const lacksCudaGraphs = device.startsWith("cuda") && !supportsCudaGraphs(device);
  const hint = lacksCudaGraphs ? " CUDA graphs would be faster, but CUDA's headers were not found: set CUDA_HOME." : "";
  const { worldSize } = getProcessGroup();
  const deviceDescription = worldSize > 1 ? `${device.split(":")[0]} (${worldSize} processes)` : device;
  return `${model}: ${recipe.steps} steps of batch size ${recipe.batch} on ${deviceDescription} in ${precision}.${hint}`;
}

/** Returns the recipe that the run directory stores. That of a control omits the unlabelled data, which it never uses. */
function toSavedRecipe(recipe: ResolvedRecipe): ResolvedRecipe {
  const { unlabelled, unlabelledBatch, ...supervisedRecipe } = recipe;
  return recipe.teacher.length > 0 ? recipe : supervisedRecipe;
}

/** Locks the run directory, and initializes it unless it contains a run to resume. */
async function prepareRunDirectory(
  out: string | undefined,
  { initialModel, recipe }: StudentSetup,
  { partition }: DataModule,
  { resume, overwrite = false }: TrainRequest,
  notify: JobEventListener,
): Promise<{ directory: string; checkpoint?: Checkpoint }> {
  const directory = out ?? (await createRunDirectory(initialModel.card.architecture));
  const files = getRunFiles(directory);
  lockRunDirectory(directory);
  // Another run may have written to the directory since the calling process checked it.
  if (!resume) assertRunDirectoryWritable(directory, overwrite, []);
  if (!resume || !isRunDirectory(directory)) {
    await removeRunFiles(directory);
    if (partition) await writeAtomically(files.partition, [partition]);
    await writeAtomically(files.recipe, [stringifyYaml(toSavedRecipe(recipe))]);
  }
  return { directory, checkpoint: await readCheckpoint(files, notify) };
}

async function openRun(
  out: string | undefined,
  student: Student,
  { dataModule, teachers }: TrainingContext,
  request: TrainRequest,
  notify: JobEventListener,
): Promise<{ run: Run; isNew: boolean }> {
  const { setup } = student;
  const fingerprints = computeRunFingerprints(dataModule, toSavedRecipe(setup.recipe), selectTeachers(setup, teachers));
  assertEqualAcrossRanks(fingerprints);
  const { directory, checkpoint } = await runOnRankZero(() =>
    prepareRunDirectory(out, setup, dataModule, request, notify),
  );
  const legacyFingerprints = findLegacyControlFingerprints(dataModule, setup.recipe, checkpoint);
  const run = new Run(directory, student, legacyFingerprints ?? fingerprints, checkpoint);
  // The runs of a comparison also set `resume`, and are resumed through the comparison's directory.
  const hint = request.resume ? "" : " If stopped, `lissom resume` on that directory continues it.";
  notify(createNoteEvent(`Writing to ${directory} from step ${student.step}.${hint}`));
  return { run, isNew: !checkpoint };
}

/** A report's figures are skipped if less than this remains of the time limit. */
const MIN_FIGURES_MS = 2000;
const FIGURES_SKIPPED_NOTE = createNoteEvent(
  "The report has no figures of the test data, so that the run ends within --minutes. `lissom resume` adds them.",
);

/** Sets the run length that fits in `minutes`. Returns the time by which the last step must start. */
async function applyTimeLimit(
  context: TrainingContext,
  minutes: number | undefined,
  notify: JobEventListener,
): Promise<number | undefined> {
  if (!minutes) return undefined;
  const costs = await context.measureCosts(minutes * 60_000);
  context.setRunLength(planRunLength([costs], minutes, notify));
  return computeDeadlineMs(minutes) - costs.stepMs - costs.validationMs - costs.finishMs;
}

/** `jobMinutes` is the time limit of the whole job, which for the arms of a comparison is not in their recipe. */
export async function runTrainJob(
  request: TrainRequest,
  notify: JobEventListener,
  reporter = new Reporter(notify),
  jobMinutes = request.recipe.minutes,
): Promise<(RunResult & DetailedEvaluation)[]> {
  using _fileRules = applyFileRules(request.recipe);
  for (const { out } of request.students) await runOnRankZero(async () => lockExistingRunDirectory(out));
  const runs: Run[] = [];
  const setupNotes: JobEvent[] = [];
  const notifyAndLog: JobEventListener = (event) => {
    if (event.type === "note") {
      if (runs.length === 0) setupNotes.push(event);
      for (const { logger } of runs) logger.write(event);
    }
    notify(event);
  };
  await using context = await TrainingContext.open(request, notifyAndLog);
  const { dataModule, teachers } = context;
  const trainingDeadlineMs = await applyTimeLimit(context, request.recipe.minutes, notifyAndLog);
  using trainer = await context.createTrainer({ notify: notifyAndLog });
  notifyAndLog(createNoteEvent(describeTraining(trainer.students[0].setup)));

  // No run directory is modified until the data, the models and the method have all been validated.
  for (const [index, student] of trainer.students.entries()) {
    const { run, isNew } = await openRun(request.students[index].out, student, context, request, notify);
    if (isNew) for (const event of setupNotes) run.logger.write(event);
    runs.push(run);
  }

  const isOutOfTime = (): boolean => trainingDeadlineMs !== undefined && getRemainingMs(trainingDeadlineMs) < 0;
  await trainer.fit(dataModule, runs, notify, () => reporter.updateReports(runs), isOutOfTime);
  const results: (RunResult & DetailedEvaluation)[] = [];
  for (const run of runs) results.push(await run.finish(dataModule));
  // All final models are saved before any report figure is computed.
  if (jobMinutes && getRemainingMs(computeDeadlineMs(jobMinutes)) < MIN_FIGURES_MS) notifyAndLog(FIGURES_SKIPPED_NOTE);
  else for (const [index, run] of runs.entries()) await reporter.saveReportData(run, results[index], teachers);
  await reporter.updateReports(runs);
  return results;
}
