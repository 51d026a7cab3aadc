import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import * as z from "zod";
import type { TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { validateWithSchema } from "../core/validate.js";
import type { BenchResult } from "../experiments/benchmark.js";
import { writeReport } from "../experiments/report.js";
import { assertPathsExist, isPathLike } from "../formats/files.js";
import type { CheckResult } from "../jobs/check.js";
import type { DemoResult } from "../jobs/demo.js";
import type { Diagnosis } from "../jobs/doctor.js";
import { type JobOptions, throwIfAborted } from "../launcher/abort.js";
import { launchJob } from "../launcher/launch.js";
import { isGeneratedImage, isWritableImagePath } from "../media/images.js";
import { assertSourcesExist } from "../models/model-paths.js";
import { isModulePath } from "../platform/user-modules.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import { resolveRecipe } from "../tasks/recipe-resolution.js";
import { applyDefaultTeacher, getTaskSpec, type RecipeInputs } from "../tasks/registry.js";
import { commonFields, hardwareFields, positiveInteger } from "../train/recipe.js";
import { outputPathSchema } from "./options.js";
import { assertBoxesApply } from "./training.js";

/** Installs libtorch if necessary, and tests it on every device. */
export function doctor(options: JobOptions = {}): Promise<Diagnosis> {
  return launchJob("doctor", null, options);
}

const benchOptionsSchema = z.strictObject({
  job: z.enum(["distill", "student", "infer"]).optional(),
  batch: positiveInteger.optional(),
  teacherPrecision: commonFields.teacherPrecision,
  ...hardwareFields,
});

const onnxBenchOptionsSchema = z.strictObject({
  job: z.literal("infer").optional(),
  backend: z.enum(["native", "wasm"]).optional(),
  threads: positiveInteger.optional(),
});

export type BenchOptions = (z.input<typeof benchOptionsSchema> | z.input<typeof onnxBenchOptionsSchema>) & JobOptions;

/** Benchmarks the training step of a task, with the models and shapes of its paper, or the forward pass of a file. */
export async function bench(
  taskOrFile: string,
  { onEvent, signal, ...options }: BenchOptions = {},
): Promise<BenchResult> {
  const jobOptions = { onEvent, signal };
  if (isOnnxPath(taskOrFile)) {
    const { backend, threads } = validateWithSchema(onnxBenchOptionsSchema, options, "Options for an .onnx file");
    return launchJob("benchOnnx", { file: taskOrFile, backend, threads }, jobOptions, { needsLibtorch: false });
  }
  const { job, ...request } = validateWithSchema(benchOptionsSchema, options, "Options");
  if (!isPathLike(taskOrFile)) {
    const target = { task: getTaskSpec(taskOrFile).name };
    return launchJob("bench", { target, job: job ?? "distill", ...request }, jobOptions);
  }
  if (job && job !== "infer") {
    throw new UserError(`--job ${job} requires a task name, such as pose. For a model file, use --job infer.`);
  }
  await assertPathsExist([taskOrFile]);
  return launchJob("bench", { target: { file: taskOrFile }, job: "infer", ...request }, jobOptions);
}

const demoOptionsSchema = z.strictObject({
  /** The output directory. The default is a new directory under runs/. */
  out: outputPathSchema.optional(),
  /** The number of training steps of each model. */
  steps: positiveInteger.optional(),
  device: hardwareFields.device,
});

export type DemoOptions = z.input<typeof demoOptionsSchema> & JobOptions;

/** Trains a teacher, a control and a student on synthetic data, and renders an image of their predictions. */
export async function demo(
  task: TaskName = "pose",
  { onEvent, signal, ...options }: DemoOptions = {},
): Promise<DemoResult> {
  const request = { task: getTaskSpec(task).name, ...validateWithSchema(demoOptionsSchema, options, "Options") };
  return launchJob("demo", request, { onEvent, signal });
}

/** Runs a TypeScript or JavaScript file in a worker process, where it can import "lissom/engine". */
export async function runScript(script: string, args: readonly string[] = [], options: JobOptions = {}): Promise<void> {
  await assertPathsExist([script]);
  await launchJob("run", { script: resolve(script), args }, options);
}

export type CheckOptions<Task extends TaskName> = JobOptions &
  RecipeInputs[Task] & {
    /** The name or path of the recipe whose splits and augmentation are checked. */
    readonly recipe?: string;
    /** The path of the contact sheet, or a directory for it. The default is runs/. */
    readonly out?: string;
  };

/** Reads a whole dataset as training would. Unreadable files are listed in the result, and do not throw. */
export async function check<Task extends TaskName>(task: Task, options: CheckOptions<Task>): Promise<CheckResult> {
  const { recipe: baseRecipe, out = "runs", onEvent, signal, ...overrides } = options ?? {};
  const spec = getTaskSpec(task);
  const recipe = applyDefaultTeacher(await resolveRecipe(task, baseRecipe, overrides));
  // A distillation recipe of another task may have unlabelled data, and its labelled data can still be checked.
  const unlabelled = spec.checkUnlabelled ? (recipe.unlabelled ?? []) : [];
  if ("unlabelled" in overrides && !spec.checkUnlabelled) {
    throw new UserError(`check cannot preview unlabelled ${task} data. Remove --unlabelled.`);
  }
  if (recipe.data.length + unlabelled.length === 0) {
    throw new UserError("There is no data to check. Pass its path with --data.");
  }
  assertBoxesApply(recipe);
  await assertSourcesExist([...recipe.data, ...unlabelled, ...(unlabelled.length > 0 ? recipe.teacher : [])]);
  const sheetPath = isWritableImagePath(out) ? out : join(out, `check-${task}.png`);
  if (existsSync(sheetPath) && !(await isGeneratedImage(sheetPath))) {
    throw new UserError(`${sheetPath} already exists and was not generated by lissom. Choose another --out.`);
  }
  // A user's dataset module may import "lissom/engine".
  const needsLibtorch = spec.recipeNeedsLibtorch?.(recipe) || unlabelled.length > 0 || recipe.data.some(isModulePath);
  return launchJob("check", { recipe: { ...recipe, unlabelled }, sheetPath }, { onEvent, signal }, { needsLibtorch });
}

export interface ReportResult {
  /** The path of the HTML report. */
  readonly report: string;
}

/** Writes report.html for the run or comparison in `directory`. It reads no files outside that directory. */
export async function report(directory: string, { signal }: JobOptions = {}): Promise<ReportResult> {
  throwIfAborted(signal);
  return { report: await writeReport(directory, signal) };
}
