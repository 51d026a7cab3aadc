import * as z from "zod";
import type { TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { validateWithSchema } from "../core/validate.js";
import { expandSweep, findTable, planArms, planTable } from "../experiments/plan.js";
import { assertComparisonDirectoryUsable } from "../experiments/storage.js";
import { type JobOptions, runAbortable } from "../launcher/abort.js";
import type { ParallelOptions } from "../launcher/distributed.js";
import { launchJob } from "../launcher/launch.js";
import { assertSourcesExist } from "../models/model-paths.js";
import type { Comparison } from "../report/comparison.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import { getSourceModelPaths, type RawConfig, resolveRecipe } from "../tasks/recipe-resolution.js";
import { applyDefaultTeacher, type RecipeInputs } from "../tasks/registry.js";
import { positiveInteger, type Recipe } from "../train/recipe.js";
import type { RunResult } from "../train/run.js";
import { assertRunDirectoryWritable } from "../train/run-directory.js";
import { outputPathSchema } from "./options.js";

const runOptionsSchema = z.object({
  /** The name of a preset recipe, or the path of a YAML or JSON recipe. The other options override its values. */
  recipe: z.string().optional(),
  /** The run directory. The default is a new directory under runs/. */
  out: outputPathSchema.optional(),
  /** Whether to replace an existing run in `out`. */
  overwrite: z.boolean().default(false),
});

type RunOptions = z.input<typeof runOptionsSchema> & JobOptions & ParallelOptions;

export type TrainOptions<Task extends TaskName> = RunOptions & RecipeInputs[Task];

/** Splits `options` into the options of the run, the options of its job, and the overrides of its recipe. */
function splitRunOptions(
  options: RunOptions = {},
): z.output<typeof runOptionsSchema> & { jobOptions: JobOptions & ParallelOptions; overrides: RawConfig } {
  const { recipe, out, overwrite, onEvent, signal, processes, ...overrides } = options;
  const runOptions = validateWithSchema(runOptionsSchema, { recipe, out, overwrite }, "Options");
  return { ...runOptions, jobOptions: { onEvent, signal, processes }, overrides };
}

/** Checks that the data and model options of `recipe` are consistent, and that their local paths exist. */
export async function assertTrainingInputs(recipe: Recipe): Promise<void> {
  const { data, unlabelled = [], unlabelledBatch } = recipe;
  if (data.length === 0 && unlabelled.length === 0) {
    throw new UserError("There is no data to train on. Pass its path with --data.");
  }
  if (unlabelledBatch && (data.length === 0 || unlabelled.length === 0)) {
    throw new UserError(
      `"unlabelledBatch" (${unlabelledBatch}) requires both --data and --unlabelled. Use --batch instead.`,
    );
  }
  if (recipe.bank && recipe.teacherPrecision === "int8") {
    throw new UserError(
      "--bank caches the outputs of the float teacher, so it conflicts with --teacher-precision int8. Remove one of them.",
    );
  }
  await assertSourcesExist([...data, ...unlabelled, ...getSourceModelPaths(recipe)]);
}

/** Throws if `recipe` has person boxes, but no unlabelled data for them to apply to. */
export function assertBoxesApply(recipe: Recipe): void {
  if ("boxes" in recipe && !recipe.unlabelled?.length) {
    throw new UserError("--boxes locates the people in --unlabelled data. Pass that data, or remove --boxes.");
  }
}

function assertNoDistillationOptions(recipe: Recipe): void {
  if (recipe.teacher.length > 0) {
    throw new UserError("train does not accept a teacher. Use distill, or remove --teacher.");
  }
  if (recipe.unlabelled) {
    throw new UserError(
      '--unlabelled requires a teacher. Use distill, or remove "unlabelled" and "unlabelledBatch" from the recipe.',
    );
  }
  if (recipe.poseModel && recipe.stream && recipe.stream !== "keypoints") {
    throw new UserError(
      `--pose-model has no effect with --stream ${recipe.stream} and no teacher. Remove one of them.`,
    );
  }
  if (recipe.bank)
    throw new UserError("--bank caches teacher outputs, so it requires a teacher. Use distill, or remove --bank.");
}

async function launchRun(
  recipe: Recipe,
  { out, overwrite, jobOptions }: ReturnType<typeof splitRunOptions>,
): Promise<RunResult> {
  assertBoxesApply(recipe);
  await assertTrainingInputs(recipe);
  if (out) assertRunDirectoryWritable(out, overwrite, getSourceModelPaths(recipe));
  const [result] = await launchJob("train", { recipe, students: [{ out }], overwrite }, jobOptions);
  return result;
}

/** Trains a model on labels only. */
export async function train<Task extends TaskName>(task: Task, options: TrainOptions<Task>): Promise<RunResult> {
  const runOptions = splitRunOptions(options);
  const recipe = await resolveRecipe(task, runOptions.recipe, runOptions.overrides);
  assertNoDistillationOptions(recipe);
  return launchRun(recipe, runOptions);
}

/** Trains a model on labels and on the outputs of one or more teachers. */
export async function distill<Task extends TaskName>(task: Task, options: TrainOptions<Task>): Promise<RunResult> {
  const runOptions = splitRunOptions(options);
  const recipe = applyDefaultTeacher(await resolveRecipe(task, runOptions.recipe, runOptions.overrides));
  if (recipe.teacher.length === 0) throw new UserError("distill requires a teacher model. Pass one with --teacher.");
  return launchRun(recipe, runOptions);
}

export type ExtendOptions = Omit<TrainOptions<"pose">, "init" | "extend" | "model" | "size">;

/** Adds the joints of `data` that the pose `model` lacks. The predictions of its own joints do not change. */
export async function extend(model: string, options: ExtendOptions): Promise<RunResult> {
  if (isOnnxPath(model)) {
    throw new UserError(
      `${model} is an ONNX file, which cannot be trained. Pass the .safetensors model that it was exported from, ` +
        `or first distill one from it: lissom distill pose --unlabelled VIDEOS --teacher ${model}`,
    );
  }
  return train("pose", { ...options, init: model, extend: true });
}

const compareOptionsSchema = z.strictObject({
  /** The distillation methods to compare. One student is trained for each. */
  method: z.union([z.string(), z.array(z.string()).min(1)], "expected a name or a path, or a list of them").optional(),
  /** The values to sweep, by dotted recipe key or by alpha, beta and lr. One student is trained for each combination. */
  sweep: z.record(z.string(), z.array(z.unknown()).min(1)).default({}),
  /** The number of consecutive seeds, starting at `seed`. */
  seeds: positiveInteger.default(3),
  /** With `unlabelled`: gives each control more steps, so that it trains on as many samples as its students. */
  equalCompute: z.boolean().default(false),
});

export type CompareOptions<Task extends TaskName> = Omit<TrainOptions<Task>, "method"> &
  z.input<typeof compareOptionsSchema>;

/**
 * Trains distilled students and a control with the same step count, initial weights and batches, and tests whether each
 * student's gain over the control is significant.
 */
export async function compare<Task extends TaskName>(task: Task, options: CompareOptions<Task>): Promise<Comparison> {
  const { recipe: baseRecipe, out, overwrite, jobOptions, overrides: otherOptions } = splitRunOptions(options);
  const { method, sweep, seeds, equalCompute, ...overrides } = otherOptions;
  const compareOptions = validateWithSchema(compareOptionsSchema, { method, sweep, seeds, equalCompute }, "Options");
  const methodSweep = compareOptions.method && { method: [compareOptions.method].flat() };
  const variants = expandSweep({ ...methodSweep, ...compareOptions.sweep });
  const table = findTable(task, baseRecipe);
  if (table && Object.keys(variants[0].overrides).length > 0) {
    throw new UserError(
      `--recipe ${baseRecipe} is a table with fixed rows. Remove --method and --sweep, or use --recipe ${table.recipe}.`,
    );
  }
  // Planning may download a teacher in order to read its input size.
  const planWithoutSeeds = await runAbortable(jobOptions, async (notify) =>
    table
      ? planTable(task, table, overrides, notify)
      : { arms: await planArms(task, baseRecipe, overrides, variants, notify) },
  );
  const plan = { seeds: compareOptions.seeds, ...planWithoutSeeds };
  for (const { control, recipe } of plan.arms) {
    if (control && recipe.teacher.length === 0) {
      throw new UserError("compare requires a teacher model. Pass one with --teacher.");
    }
    if (recipe.data.length === 0 && recipe.unlabelled) {
      throw new UserError("compare requires labelled data, to train the control and to evaluate. Pass it with --data.");
    }
    assertBoxesApply(recipe);
    await assertTrainingInputs(recipe);
  }
  if (compareOptions.equalCompute && !plan.arms.some(({ recipe }) => recipe.unlabelled?.length)) {
    throw new UserError(
      "--equal-compute requires --unlabelled, without which students and controls already have the same samples. Remove it.",
    );
  }
  if (out) await assertComparisonDirectoryUsable(out, plan, overwrite);
  return launchJob("compare", { plan, out, overwrite, equalCompute: compareOptions.equalCompute }, jobOptions);
}
