import { existsSync } from "node:fs";
import { basename, join, posix, resolve } from "node:path";
import * as z from "zod";
import { UserError } from "../core/errors.js";
import { reportDataSchema } from "../core/report-data.js";
import { parseLog } from "../core/run-log.js";
import { validateWithSchema } from "../core/validate.js";
import { readBytes, writeAtomically } from "../formats/files.js";
import { readJson, readText, readYaml } from "../formats/text.js";
import { type JobOptions, throwIfAborted } from "../launcher/abort.js";
import { COMPARISON_FILES, type Comparison } from "../report/comparison.js";
import { type ComparisonRecord, renderComparisonPage } from "../report/html/comparison-page.js";
import { REPORT_GENERATOR_TAG } from "../report/html/page.js";
import { type RunRecord, renderRunPage } from "../report/html/run-page.js";
import { getRunFiles, isRunDirectory } from "../train/run-directory.js";
import { getArmDirectory, isComparisonDirectory, listSeeds, readPlan } from "./storage.js";

export interface ReportResult {
  /** The page's path. */
  readonly report: string;
}

const savedRecipe = z.object({
  task: z.string(),
  model: z.string(),
  steps: z.int(),
  method: z.string(),
  teacher: z.array(z.string()),
});
const rows = z.array(z.looseObject({ name: z.string(), latencyMs: z.number(), metrics: z.looseObject({}) }));
const savedComparison = z.looseObject({ version: z.literal(1), teachers: rows, controls: rows, students: rows });

const nameOf = (folder: string): string => basename(resolve(folder));

/** A power cut can leave zeros in a log, so it is not read as strictly as other text. */
const readLoosely = async (path: string): Promise<string> =>
  existsSync(path) ? new TextDecoder().decode(await readBytes(path)) : "";

async function readOptional<Schema extends z.ZodType>(
  schema: Schema,
  path: string,
): Promise<z.output<Schema> | undefined> {
  return existsSync(path) ? validateWithSchema(schema, await readJson(path), path) : undefined;
}

async function readRun(folder: string): Promise<RunRecord> {
  const files = getRunFiles(folder);
  const { task, model, steps, method, teacher } = validateWithSchema(
    savedRecipe,
    await readYaml(files.recipe),
    files.recipe,
  );
  const how = teacher.length > 0 ? `distilled by ${basename(method)}` : "trained on labels alone";
  return {
    name: nameOf(folder),
    summary: `${basename(model)} for ${task}, ${how}`,
    steps,
    recipe: await readText(files.recipe),
    log: parseLog(await readLoosely(files.log)),
    findings: await readOptional(reportDataSchema, files.findings),
  };
}

async function readComparison(out: string): Promise<ComparisonRecord> {
  const plan = await readPlan(out);
  const seeds = listSeeds(plan);
  const runAt = async (folder: string): Promise<{ report: string; record?: RunRecord }> => ({
    report: posix.join(folder, basename(getRunFiles(folder).report)),
    record: isRunDirectory(join(out, folder)) ? await readRun(join(out, folder)) : undefined,
  });
  const arms = plan.arms.map(async (arm) => ({
    name: arm.name,
    runs: await Promise.all(seeds.map((seed) => runAt(getArmDirectory(plan, arm, seed)))),
  }));
  const comparison = await readOptional(savedComparison, join(out, COMPARISON_FILES.json));
  return { name: nameOf(out), seeds, arms: await Promise.all(arms), comparison: comparison as Comparison | undefined };
}

/** Writes report.html for the run or the comparison in `folder`, from what is in that folder alone. */
export async function report(folder: string, { signal }: JobOptions = {}): Promise<ReportResult> {
  if (!isComparisonDirectory(folder) && !isRunDirectory(folder)) {
    throw new UserError(`${folder}: there is no run or comparison here. Give the folder that was its --out.`);
  }
  const path = getRunFiles(folder).report;
  if (existsSync(path) && !(await readLoosely(path)).includes(REPORT_GENERATOR_TAG.text)) {
    throw new UserError(`${path}: this is not a report of lissom's, so it is left alone. Move it elsewhere.`);
  }
  const page = isRunDirectory(folder)
    ? renderRunPage(await readRun(folder))
    : renderComparisonPage(await readComparison(folder));
  throwIfAborted(signal);
  await writeAtomically(path, [page]);
  return { report: path };
}
