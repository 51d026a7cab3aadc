// The data on which an export is calibrated and verified: labelled, unlabelled, or both.

import { partition, uniq } from "es-toolkit";
import type { Predictor } from "../core/card.js";
import { formatTruncatedList, UserError } from "../core/errors.js";
import { suppressNotes } from "../core/events.js";
import { sampleSubset } from "../data/sampling.js";
import type { CalibrationSubset } from "../data/splits.js";
import type { NamedModel } from "../models/model-file.js";
import { resolveRecipe } from "../tasks/recipe-resolution.js";
import { loadTask } from "../tasks/registry.js";
import { type Evaluation, transferResources } from "../train/data-module.js";
import type { InferenceContext } from "../train/task.js";
import type { UnlabelledDataset, UnlabelledSample } from "../train/unlabelled.js";
import { type EvaluationRequest, evaluatePredictor } from "./inference.js";

export interface ExportDataRequest extends EvaluationRequest {
  readonly unlabelled?: readonly string[];
  readonly detector?: string;
  readonly segmenter?: string;
}

export interface ExportData extends AsyncDisposable {
  /** The kind of the calibration samples, for the log. */
  readonly calibrationSplit: string;
  /** Runs `predictor` on about `maxSampleCount` calibration samples. */
  runCalibrationSamples(predictor: Predictor, maxSampleCount: number): Promise<unknown>;
  /** Scores `predictor` on the samples that select an int8 candidate. */
  validate(predictor: Predictor): Promise<Evaluation>;
  /** Scores `predictor` on the reported samples. Absent if the request has no data. */
  evaluate?(predictor: Predictor): Promise<Evaluation>;
}

/** The size of the subsets that select a candidate and, without labels, that verify it. */
const MAX_SUBSET_SAMPLES = 500;

function createLabelledData(request: EvaluationRequest, reference: Predictor, context: InferenceContext): ExportData {
  const quietContext = { ...context, notify: suppressNotes(context.notify) };
  const evaluateOnSubset = (predictor: Predictor, subset: CalibrationSubset): Promise<Evaluation> =>
    evaluatePredictor(predictor, { ...request, calibrationSubset: subset, flip: false }, quietContext);
  const evaluate = (predictor: Predictor): Promise<Evaluation> =>
    evaluatePredictor(predictor, request, predictor === reference ? context : quietContext);
  return {
    calibrationSplit: "training",
    runCalibrationSamples: (predictor, maxSampleCount) =>
      evaluateOnSubset(predictor, { split: "training", maxSampleCount }),
    validate: (predictor) => evaluateOnSubset(predictor, { split: "validation", maxSampleCount: MAX_SUBSET_SAMPLES }),
    evaluate: request.data.length > 0 ? evaluate : undefined,
    async [Symbol.asyncDispose]() {},
  };
}

/** Opens the unlabelled samples as distillation would, with `model` as both the teacher and the student. */
async function openUnlabelledDataset(
  model: NamedModel,
  { unlabelled = [], detector, segmenter }: ExportDataRequest,
  { hardware: { device }, notify }: InferenceContext,
): Promise<UnlabelledDataset> {
  const { card } = model;
  const support = (await loadTask(card.task)).unlabelled;
  const paths = (await support.sampleInputs?.(unlabelled, 2 * MAX_SUBSET_SAMPLES, notify)) ?? [...unlabelled];
  const recipe = await resolveRecipe(card.task, undefined, { unlabelled: paths, detector, segmenter });
  const definition = {
    card,
    recipe: { ...recipe, skipUnreadable: true, model: card.architecture, batch: 1, steps: 0 },
  };
  return support.openDataset(recipe.unlabelled as string[], definition, { teachers: [model], device, notify });
}

/** Splits `samples` into two halves, by whole groups if each half then has `minSampleCount` samples. */
export function splitInHalves<Sample extends Pick<UnlabelledSample, "group">>(
  samples: readonly Sample[],
  minSampleCount: number,
): Sample[][] {
  const groups = uniq(samples.map(({ group }) => group));
  const firstGroups = new Set(sampleSubset(groups, Math.floor(groups.length / 2)));
  const halves = partition(samples, ({ group }) => firstGroups.has(group));
  if (halves.every(({ length }) => length >= minSampleCount)) return halves;
  const middle = Math.floor(samples.length / 2);
  return [samples.slice(0, middle), samples.slice(middle)];
}

/** One half of the samples calibrates and selects. The other verifies, by the agreement with `reference`. */
function createAgreementData(
  dataset: UnlabelledDataset,
  reference: Predictor,
  { model, unlabelled = [] }: ExportDataRequest,
): Omit<ExportData, typeof Symbol.asyncDispose> {
  const { samples, minEvalSampleCount = 1 } = dataset;
  const source = formatTruncatedList(unlabelled, 3);
  if (samples.length < 2 * minEvalSampleCount) {
    throw new UserError(
      `${source}: verification needs at least ${2 * minEvalSampleCount} distinct samples, but there are ${samples.length}. Pass more to --unlabelled.`,
    );
  }
  const [tuningSamples, verificationSamples] = splitInHalves(samples, minEvalSampleCount).map((half) =>
    sampleSubset(half, MAX_SUBSET_SAMPLES),
  );

  function createEvaluator(subset: readonly UnlabelledSample[], split: string): ExportData["validate"] {
    let expected: unknown[] | undefined;
    return async (predictor) => {
      expected ??= await dataset.predict(reference, subset);
      if (dataset.computeAgreement(expected, expected) === 0) {
        throw new UserError(
          `${model} makes no confident prediction on ${source}, so there is no agreement to verify. Pass other samples, or labelled --data.`,
        );
      }
      const actual = predictor === reference ? expected : await dataset.predict(predictor, subset);
      const agreement = dataset.computeAgreement(actual, expected);
      return { metrics: { agreement }, breakdown: {}, split, samples: subset.length };
    };
  }

  return {
    calibrationSplit: "unlabelled",
    runCalibrationSamples: (predictor, maxSampleCount) =>
      dataset.predict(predictor, tuningSamples.slice(0, maxSampleCount)),
    validate: createEvaluator(tuningSamples, "unlabelled"),
    evaluate: createEvaluator(verificationSamples, "held-out unlabelled"),
  };
}

/** With both kinds of data, the unlabelled samples only calibrate. `reference` runs `model` in float32. */
export async function openExportData(
  model: NamedModel,
  reference: Predictor,
  request: ExportDataRequest,
  context: InferenceContext,
): Promise<ExportData> {
  const { unlabelled = [], detector, segmenter, ...labelledRequest } = request;
  const labelledData = createLabelledData(labelledRequest, reference, context);
  if (unlabelled.length === 0) return labelledData;
  await using resources = new AsyncDisposableStack();
  const dataset = await openUnlabelledDataset(model, request, context);
  resources.defer(() => dataset.close());
  const { validate, evaluate } = labelledData;
  return {
    ...createAgreementData(dataset, reference, request),
    ...(evaluate && { validate, evaluate }),
    ...transferResources(resources),
  };
}
