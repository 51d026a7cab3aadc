import * as z from "zod";
import type { TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { validateWithSchema } from "../core/validate.js";
import { assertPathsExist } from "../formats/files.js";
import { type JobOptions, runAbortable } from "../launcher/abort.js";
import type { ParallelOptions } from "../launcher/distributed.js";
import { launchInferenceJob, launchJob } from "../launcher/launch.js";
import { assertSourcesExist } from "../models/model-paths.js";
import { getTaskSpec, listTaskSpecs, mergeOptionFields, type Predictions, type TaskSpecs } from "../tasks/registry.js";
import type { PredictionRequest } from "../tasks/spec.js";
import type { Evaluation } from "../train/data-module.js";
import { hardwareFields, pathList } from "../train/recipe.js";
import { nonEmptyPathsSchema } from "./options.js";

const inferenceHardwareFields = {
  device: hardwareFields.device,
  /** The default is float32, so that a model gives the same outputs on every machine. */
  precision: hardwareFields.precision.unwrap().default("float32"),
};

const evaluateOptionsSchema = z.strictObject({
  data: nonEmptyPathsSchema,
  ...inferenceHardwareFields,
  ...mergeOptionFields("evaluate"),
  ...mergeOptionFields("dataset"),
});

export type EvaluateOptions = z.input<typeof evaluateOptionsSchema> & JobOptions & ParallelOptions;

/** Evaluates a model on the test split of `data`, or on the validation split if there is no test split. */
export async function evaluate(
  model: string,
  { onEvent, signal, processes, ...options }: EvaluateOptions = {} as never,
): Promise<Evaluation> {
  const request = { model, ...validateWithSchema(evaluateOptionsSchema, options, "Options") };
  await assertSourcesExist([model, ...request.data]);
  return launchInferenceJob("evaluate", request, { onEvent, signal, processes });
}

export type ScoreOptions<Task extends TaskName> = z.input<TaskSpecs[Task]["scorer"]["optionsSchema"]> & JobOptions;

/** Scores the predictions of another program against the labels of `data`. */
export async function score<Task extends TaskName>(
  task: Task,
  { onEvent, signal, ...options }: ScoreOptions<Task> = {} as never,
): Promise<Evaluation> {
  const { scorer } = getTaskSpec(task);
  const request = validateWithSchema(scorer.optionsSchema, options, "Options");
  await assertPathsExist(request.predictions ? [request.data, request.predictions] : [request.data]);
  if (scorer.needsLibtorch) return launchJob("score", { task, request }, { onEvent, signal });
  return runAbortable({ onEvent, signal }, (notify) => scorer.score(request, notify));
}

const predictOptionsSchema = z.strictObject({ ...inferenceHardwareFields, ...mergeOptionFields("predict") });

export type PredictOptions = z.input<typeof predictOptionsSchema> & JobOptions;

/** Resolves the name of a task to its default model. Any other `name` is returned unchanged. */
export function resolveModelName(name: string): string {
  const spec = listTaskSpecs().find((candidate) => candidate.name === name);
  if (!spec) return name;
  if (spec.defaultModel) return spec.defaultModel;
  throw new UserError(`There is no default ${name} model. Pass the path of a model instead of "${name}".`);
}

/** Cleans up after a worker process that was killed or aborted, and so could not remove its own partial files. */
async function removePartialPredictions(request: PredictionRequest): Promise<void> {
  await Promise.allSettled(listTaskSpecs().map((spec) => spec.removePartialPredictions?.(request)));
}

/** Runs a model on images, gait sequences, videos, or directories of them. `Task` is the task of the model. */
export async function predict<Task extends TaskName = "pose">(
  model: string,
  inputs: string | readonly string[],
  { onEvent, signal, ...options }: PredictOptions = {},
): Promise<{ results: Predictions[Task][] }> {
  const request = {
    model: resolveModelName(model),
    inputs: validateWithSchema(pathList, inputs, "The inputs"),
    ...validateWithSchema(predictOptionsSchema, options, "Options"),
  };
  await assertSourcesExist([request.model, ...request.inputs]);
  // The task is unknown until the worker opens the model, so every task validates its own options.
  for (const spec of listTaskSpecs()) spec.validatePredictionRequest?.(request);
  try {
    const results = await launchInferenceJob("predict", request, { onEvent, signal });
    return { results: results as Predictions[Task][] };
  } catch (error) {
    if (!(error instanceof UserError)) await removePartialPredictions(request);
    throw error;
  }
}
