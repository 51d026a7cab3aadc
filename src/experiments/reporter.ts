import { existsSync } from "node:fs";
import { toUserError } from "../core/errors.js";
import { createNoteEvent, deduplicateNotes, type JobEventListener } from "../core/events.js";
import type { ReportData } from "../core/report-data.js";
import { writeAtomically } from "../formats/files.js";
import type { NamedTeacher } from "../models/model-file.js";
import { openModel } from "../tasks/model-loading.js";
import { runOnRankZero } from "../torch/process-group.js";
import type { DetailedEvaluation } from "../train/data-module.js";
import type { Run } from "../train/run.js";
import { getRunFiles } from "../train/run-directory.js";
import { profileModels } from "./benchmark.js";
import { writeReport } from "./report.js";

/** The teachers evaluate at most this fraction of the run's training samples for its report. */
const MAX_TEACHER_SAMPLE_FRACTION = 0.05;

async function collectReportData(
  run: Run,
  evaluation: DetailedEvaluation,
  jobTeachers: readonly NamedTeacher[],
): Promise<ReportData> {
  const { recipe, hardware } = run.student.setup;
  const { device } = hardware;
  const runTeachers = jobTeachers.filter(({ path }) => recipe.teacher.includes(path));
  const teachers = runTeachers.map((model, index) => ({
    name: runTeachers.length > 1 ? `teacher ${index + 1}` : "teacher",
    model,
  }));
  const student = {
    name: teachers.length > 0 ? "student" : "model",
    model: await openModel(getRunFiles(run.directory).model),
  };
  // A control has the same limit as its students, so that their curves use the same samples.
  const maxTeacherSamples =
    jobTeachers.length > 0 ? Math.floor(MAX_TEACHER_SAMPLE_FRACTION * recipe.steps * recipe.batch) : Infinity;
  const { scores, ...figures } = await evaluation.createFigures({
    recipe,
    student,
    teachers,
    maxTeacherSamples,
    hardware: { device, precision: "float32" },
  });
  const namedModels = [student, ...teachers];
  const models = namedModels.map(({ model }) => model);
  const profiles = await profileModels(models, device);
  const standings = namedModels.map(({ name }, index) => ({ name, score: scores[index], ...profiles[index] }));
  return { ...figures, standings, device };
}

/** Updates the HTML reports of a job on rank 0. A failure is logged once, and never stops the run. */
export class Reporter {
  readonly #notify: JobEventListener;
  readonly #comparisonDirectory?: string;

  /** `comparisonDirectory` is set if the runs are the arms of a comparison. */
  constructor(notify: JobEventListener, comparisonDirectory?: string) {
    this.#notify = deduplicateNotes(notify);
    this.#comparisonDirectory = comparisonDirectory;
  }

  async updateReports(runs: readonly Run[]): Promise<void> {
    const directories = runs.map(({ directory }) => directory);
    if (this.#comparisonDirectory) directories.push(this.#comparisonDirectory);
    for (const directory of directories) {
      await this.#runAndLogFailure("The report was not written", () => writeReport(directory));
    }
  }

  /** Saves the report data that depends on the dataset and the models, so that `writeReport` needs neither. */
  async saveReportData(run: Run, evaluation: DetailedEvaluation, jobTeachers: readonly NamedTeacher[]): Promise<void> {
    const path = getRunFiles(run.directory).findings;
    await this.#runAndLogFailure("The report has no figures of the test data", async () => {
      // A resumed comparison evaluates its finished runs again, and those already have the file.
      if (this.#comparisonDirectory && existsSync(path)) return;
      await writeAtomically(path, [JSON.stringify(await collectReportData(run, evaluation, jobTeachers))]);
    });
  }

  async #runAndLogFailure(consequence: string, callback: () => Promise<unknown>): Promise<void> {
    await runOnRankZero(async () => {
      try {
        await callback();
      } catch (error) {
        this.#notify(createNoteEvent(`${consequence}, which does not affect the run: ${toUserError(error).message}`));
      }
    });
  }
}
