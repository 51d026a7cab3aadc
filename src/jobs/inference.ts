// The jobs that run a model without training it. For an ONNX model, they must not import libtorch.

import { kebabCase } from "es-toolkit";
import type * as z from "zod";
import type { Predictor, TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import { createPoseModelOpener, loadPredictor, type PredictorRequest } from "../tasks/predictor-loading.js";
import { getTaskSpec, listTaskSpecs, type MergedOptionFields } from "../tasks/registry.js";
import type {
  EvaluationRequest as BaseEvaluationRequest,
  PredictionRequest,
  PredictorContext,
  ScoreRequest,
  TaskSpec,
} from "../tasks/spec.js";
import type { HardwareOptions } from "../torch/device.js";
import { assertEqualAcrossRanks, getProcessGroup } from "../torch/process-group.js";
import type { Evaluation } from "../train/data-module.js";
import type { InferenceContext } from "../train/task.js";

/** An evaluation request that may hold the options of any task. */
export type EvaluationRequest = BaseEvaluationRequest & z.output<z.ZodObject<MergedOptionFields<"evaluate">>>;

function createPredictorContext(context: InferenceContext, hardwareOptions: HardwareOptions): PredictorContext {
  return {
    ...context,
    loadPredictor: async (model) => (await loadPredictor({ ...hardwareOptions, model }, context.notify)).predictor,
    openPoseModel: createPoseModelOpener(context.hardware.device, context.notify),
  };
}

function listInferenceOptionNames({ optionFields }: TaskSpec): string[] {
  return Object.keys({ ...optionFields.dataset, ...optionFields.evaluate, ...optionFields.predict });
}

/** Throws if `request` has an option that only other tasks than `task` accept. */
export function assertOptionsApplyToTask(request: { readonly model: string }, task: TaskName): void {
  const acceptedNames = listInferenceOptionNames(getTaskSpec(task));
  const rejectedName = listTaskSpecs()
    .flatMap(listInferenceOptionNames)
    .find((name) => name in request && !acceptedNames.includes(name));
  if (rejectedName) {
    throw new UserError(
      `--${kebabCase(rejectedName)} does not apply to ${request.model}, which is a ${task} model. Remove it.`,
    );
  }
}

/** Computes the metrics that `eval` reports, for a predictor on any backend. */
export function evaluatePredictor(
  predictor: Predictor,
  request: EvaluationRequest,
  context: InferenceContext,
): Promise<Evaluation> {
  const spec = getTaskSpec(predictor.card.task);
  return spec.evaluate(predictor, request, createPredictorContext(context, context.hardware));
}

export async function runEvaluateJob(
  request: EvaluationRequest & PredictorRequest,
  notify: JobEventListener,
): Promise<Evaluation> {
  const { predictor, context, getFingerprint } = await loadPredictor(request, notify);
  const { task } = predictor.card;
  assertOptionsApplyToTask(request, task);
  if (getProcessGroup().worldSize > 1) assertEqualAcrossRanks({ model: getFingerprint() });
  return getTaskSpec(task).evaluate(predictor, request, createPredictorContext(context, request));
}

export async function runPredictJob(
  request: PredictionRequest & PredictorRequest,
  notify: JobEventListener,
): Promise<object[]> {
  const { predictor, context } = await loadPredictor(request, notify);
  const { task } = predictor.card;
  assertOptionsApplyToTask(request, task);
  return getTaskSpec(task).predict(predictor, request, createPredictorContext(context, request));
}

export function runScoreJob(
  { task, request }: { task: TaskName; request: ScoreRequest },
  notify: JobEventListener,
): Promise<Evaluation> {
  return getTaskSpec(task).scorer.score(request, notify);
}
