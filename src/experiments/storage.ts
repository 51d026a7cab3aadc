import { existsSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join, posix } from "node:path";
import * as z from "zod";
import { UserError } from "../core/errors.js";
import { range } from "../core/math.js";
import { validateWithSchema } from "../core/validate.js";
import { writeAtomically } from "../formats/files.js";
import { readJson } from "../formats/text.js";
import { COMPARISON_FILES, type Comparison } from "../report/comparison.js";
import { formatComparisonCsv } from "../report/tables.js";
import { getSourceModelPaths } from "../tasks/recipe-resolution.js";
import { listTaskSpecs } from "../tasks/registry.js";
import { positiveInteger } from "../train/recipe.js";
import {
  assertNotRegularFile,
  assertRunDirectoryWritable,
  isRunDirectory,
  RESUME_OR_OVERWRITE_HINT,
  removeRunFiles,
} from "../train/run-directory.js";
import { type Arm, type ComparisonPlan, makeUniqueName } from "./plan.js";

const MAX_DIRECTORY_NAME_LENGTH = 60;

const publishedMetricsSchema = z.record(z.string(), z.number()).optional();
const armSchema = z.object({
  name: z.string(),
  recipe: z.union(listTaskSpecs().map(({ recipeSpec }) => recipeSpec.schema)),
  control: z.string().optional(),
  published: publishedMetricsSchema,
});
const planSchema = z.object({
  seeds: positiveInteger,
  arms: z.array(armSchema).min(2),
  table: z.object({ source: z.string(), note: z.string(), teacher: publishedMetricsSchema }).optional(),
});

export function listSeeds({ seeds, arms }: ComparisonPlan): number[] {
  return range(seeds).map((index) => arms[0].recipe.seed + index);
}

/**
 * Returns the directory of one run, relative to the comparison directory, such as seed-0/kd-temperature=2.
 * The directories of different arms are distinct even on a case-insensitive file system.
 */
export function getArmDirectory({ arms }: ComparisonPlan, arm: Arm, seed: number): string {
  const names: string[] = [];
  for (const { name } of arms.slice(0, arms.indexOf(arm) + 1)) {
    const sanitizedName = name
      .slice(0, MAX_DIRECTORY_NAME_LENGTH)
      .toLowerCase()
      .replace(/[^\p{L}\d=+.]+|^\.|\.$/gu, "-");
    names.push(makeUniqueName(sanitizedName, names));
  }
  return posix.join(`seed-${seed}`, names[names.length - 1].replace(" ", "_"));
}

function listComparisonFiles(directory: string): string[] {
  return Object.values(COMPARISON_FILES).map((name) => join(directory, name));
}

export function isComparisonDirectory(directory: string): boolean {
  return existsSync(join(directory, COMPARISON_FILES.plan));
}

export async function readPlan(directory: string): Promise<ComparisonPlan> {
  const path = join(directory, COMPARISON_FILES.plan);
  return validateWithSchema(planSchema, await readJson(path), path);
}

export function writePlan(directory: string, plan: ComparisonPlan): Promise<void> {
  return writeAtomically(join(directory, COMPARISON_FILES.plan), [`${JSON.stringify(plan, null, 2)}\n`]);
}

/** Lists the run directories that starting `newPlan` replaces: its own, and those of an existing comparison. */
async function listReplacedRunDirectories(directory: string, newPlan: ComparisonPlan): Promise<string[]> {
  const plans = isComparisonDirectory(directory) ? [newPlan, await readPlan(directory)] : [newPlan];
  return plans.flatMap((plan) =>
    listSeeds(plan).flatMap((seed) => plan.arms.map((arm) => join(directory, getArmDirectory(plan, arm, seed)))),
  );
}

/** Throws if starting `plan` in `directory` would replace files without `overwrite`, or replace one of its inputs. */
export async function assertComparisonDirectoryUsable(
  directory: string,
  plan: ComparisonPlan,
  overwrite: boolean,
): Promise<void> {
  assertNotRegularFile(directory);
  if (isRunDirectory(directory)) throw new UserError(`${directory} is a run directory. Choose another --out.`);
  const existingFile = listComparisonFiles(directory).find((file) => existsSync(file));
  if (existingFile && !overwrite) {
    throw new UserError(`${existingFile} belongs to an existing comparison. ${RESUME_OR_OVERWRITE_HINT}.`);
  }
  const sourceModelPaths = plan.arms.flatMap((arm) => getSourceModelPaths(arm.recipe));
  for (const runDirectory of await listReplacedRunDirectories(directory, plan)) {
    assertRunDirectoryWritable(runDirectory, overwrite, sourceModelPaths);
  }
}

export async function clearComparison(directory: string, plan: ComparisonPlan): Promise<void> {
  for (const runDirectory of await listReplacedRunDirectories(directory, plan)) await removeRunFiles(runDirectory);
  for (const file of listComparisonFiles(directory)) await rm(file, { force: true });
}

export async function writeComparison(comparison: Comparison): Promise<void> {
  const { out } = comparison;
  await writeAtomically(join(out, COMPARISON_FILES.json), [`${JSON.stringify(comparison, null, 2)}\n`]);
  await writeAtomically(join(out, COMPARISON_FILES.csv), [formatComparisonCsv(comparison)]);
}
