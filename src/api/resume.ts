import { existsSync } from "node:fs";
import * as z from "zod";
import { UserError } from "../core/errors.js";
import { createNoteEvent } from "../core/events.js";
import { validateWithSchema } from "../core/validate.js";
import { isComparisonDirectory, readPlan } from "../experiments/storage.js";
import { readYaml } from "../formats/text.js";
import type { JobOptions } from "../launcher/abort.js";
import type { ParallelOptions } from "../launcher/distributed.js";
import { launchJob } from "../launcher/launch.js";
import type { Comparison } from "../report/comparison.js";
import { readSavedRecipe } from "../tasks/recipe-resolution.js";
import { getTaskSpec } from "../tasks/registry.js";
import { migrateSavedRecipe } from "../train/migrations.js";
import { positiveInteger } from "../train/recipe.js";
import type { RunResult } from "../train/run.js";
import { getRunFiles, isRunDirectory } from "../train/run-directory.js";
import { assertTrainingInputs } from "./training.js";

const resumeOptionsSchema = z.strictObject({
  device: z.string().optional(),
  /** For a comparison: the total number of seeds. Seeds that have finished are not trained again. */
  seeds: positiveInteger.optional(),
  /** Action: whether a run that validates its clips lazily continues without the unreadable ones. */
  skipUnreadable: z.boolean().optional(),
});

export type ResumeOptions = z.input<typeof resumeOptionsSchema> & JobOptions & ParallelOptions;

const recipeTaskSchema = z.object({ task: z.string() });

const SKIP_IGNORED_NOTE = createNoteEvent(
  "--skip-unreadable has no effect: this run requires every file that it started with.",
);

async function resumeRun(
  directory: string,
  { device, seeds, skipUnreadable, ...jobOptions }: ResumeOptions,
): Promise<RunResult> {
  if (seeds !== undefined) {
    throw new UserError(`${directory} is a single run, but --seeds applies only to a comparison. Remove --seeds.`);
  }
  const files = getRunFiles(directory);
  const { task } = validateWithSchema(recipeTaskSchema, await readYaml(files.recipe), files.recipe);
  const savedRecipe = await readSavedRecipe(getTaskSpec(task).name, files.recipe, {
    device,
    partition: existsSync(files.partition) ? files.partition : undefined,
  });
  const recipe = migrateSavedRecipe(savedRecipe, skipUnreadable);
  await assertTrainingInputs(recipe);
  if (skipUnreadable && !recipe.skipUnreadable) jobOptions.onEvent?.(SKIP_IGNORED_NOTE);
  const [result] = await launchJob("train", { recipe, students: [{ out: directory }], resume: true }, jobOptions);
  return result;
}

async function resumeComparison(
  directory: string,
  { device, seeds, skipUnreadable, ...jobOptions }: ResumeOptions,
): Promise<Comparison> {
  const savedPlan = await readPlan(directory);
  const seedsSchema = z.object({ seeds: z.int().min(savedPlan.seeds).default(savedPlan.seeds) });
  const arms = savedPlan.arms.map((arm) => ({
    ...arm,
    recipe: { ...migrateSavedRecipe(arm.recipe, skipUnreadable), ...(device && { device }) },
  }));
  const plan = { ...savedPlan, ...validateWithSchema(seedsSchema, { seeds }, "Options"), arms };
  for (const { recipe } of arms) await assertTrainingInputs(recipe);
  if (skipUnreadable && !arms[0].recipe.skipUnreadable) jobOptions.onEvent?.(SKIP_IGNORED_NOTE);
  return launchJob("compare", { plan, out: directory, resume: true }, jobOptions);
}

/**
 * Resumes the run or comparison in `directory`. On a CPU, the final weights equal those of an uninterrupted run.
 * For a comparison, call it as `resume<Comparison>`.
 */
export async function resume<Result extends RunResult | Comparison = RunResult>(
  directory: string,
  options: ResumeOptions = {},
): Promise<Result> {
  const { onEvent, signal, processes, ...resumeOptions } = options;
  validateWithSchema(resumeOptionsSchema, resumeOptions, "Options");
  if (isRunDirectory(directory)) return (await resumeRun(directory, options)) as Result;
  if (isComparisonDirectory(directory)) return (await resumeComparison(directory, options)) as Result;
  throw new UserError(
    `${directory}: there is no run here. Pass the directory that contains the recipe.yaml or plan.json.`,
  );
}
