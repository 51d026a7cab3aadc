// Searches for the int8 export that keeps the fewest layers in float while staying close to the float model.

import { uniqBy } from "es-toolkit";
import type { Predictor } from "../core/card.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { getInputSpec } from "../core/input-spec.js";
import { clamp } from "../core/math.js";
import { type NdArray, stackArrays, unstackArray } from "../core/ndarray.js";
import { sampleSubset } from "../data/sampling.js";
import type { Model } from "../models/model-file.js";
import { computeModelSize } from "../models/model-size.js";
import { computeRelativeError, type ExportCandidate, getMaxMetricDrop } from "../onnx/export/verification.js";
import { type Int8Candidate, OnnxQuantizer } from "../onnx/quantization/quantizer.js";
import { openExportedModel } from "../runtime/node/session.js";
import { getPrimaryMetric, getTaskSpec } from "../tasks/registry.js";
import type { Evaluation } from "../train/data-module.js";
import type { ExportData } from "./export-data.js";

/** For each candidate, the fraction of the total sensitivity that it removes by keeping layers in float. */
const FLOAT_FRACTIONS = [0, 0.3, 0.55, 0.75, 0.9, 0.97, 0.995];
/** Calibration uses as many samples as fit in this compute budget, within the two bounds below. */
const CALIBRATION_BUDGET_GMACS = 200;
const MIN_CALIBRATION_SAMPLES = 8;
const MAX_CALIBRATION_SAMPLES = 64;

/**
 * Returns the metric drop, in percentage points, that is accepted on validation data. It is half of the export
 * tolerance, which leaves a margin for the test data, unless a single wrong prediction would exceed that.
 */
function computeMaxSearchDrop({ samples: sampleCount }: Evaluation, metric: string): number {
  const points = getMaxMetricDrop("int8", metric);
  return clamp(101 / sampleCount, points / 2, points);
}

/** Keeps the central `frameCount` frames, because a whole gait sequence may be too long for a backward pass. */
function cropCenterFrames(clip: NdArray, frameCount: number): NdArray {
  const start = Math.max(0, (clip.shape[0] - frameCount) >> 1);
  return stackArrays(unstackArray(clip).slice(start, start + frameCount));
}

/** Returns every sample that `callback` passes to `predictor`, each as a batch of one. */
async function recordInputs(
  predictor: Predictor,
  callback: (recordingPredictor: Predictor) => Promise<unknown>,
): Promise<NdArray[]> {
  const { frameCount } = getInputSpec(predictor.card);
  const batches: NdArray[] = [];
  const run: Predictor["run"] = (pixels) => {
    for (const sample of unstackArray(pixels)) {
      batches.push(stackArrays([frameCount ? cropCenterFrames(sample, frameCount) : sample]));
    }
    return predictor.run(pixels);
  };
  await callback({ ...predictor, run });
  return batches;
}

/**
 * Calibrates, then keeps more and more layers in float until the degradation on validation data is acceptable.
 * Returns that candidate, or the last if none is acceptable. The samples that verify the export are never read. The
 * quantizer is not disposed, because the caller serializes the candidate.
 */
export async function selectInt8Candidate(
  model: Model,
  reference: Predictor,
  data: ExportData,
  notify: JobEventListener,
): Promise<ExportCandidate> {
  const affordableCount = Math.round(CALIBRATION_BUDGET_GMACS / computeModelSize(model).gmacs);
  const maxSampleCount = clamp(affordableCount, MIN_CALIBRATION_SAMPLES, MAX_CALIBRATION_SAMPLES);
  const inputs = await recordInputs(reference, (predictor) => data.runCalibrationSamples(predictor, maxSampleCount));
  const batches = sampleSubset(inputs, maxSampleCount);
  notify(createNoteEvent(`Calibrating on ${batches.length} ${data.calibrationSplit} samples.`));
  const quantizer = OnnxQuantizer.calibrate(model, batches);

  const baseline = await data.validate(reference);

  async function meetsTolerances({ floatLayers, layers }: Int8Candidate, exported: Predictor): Promise<boolean> {
    const relativeError = await computeRelativeError(reference, exported, batches);
    const summary = `With ${floatLayers} of ${layers} layers in float: relative error ${relativeError.toPrecision(2)}`;
    // A metric may be saturated on the validation data, and then only the outputs show the degradation.
    if (!(relativeError <= getTaskSpec(model.card.task).maxInt8RelativeError)) {
      notify(createNoteEvent(`${summary}.`));
      return false;
    }
    const metric = getPrimaryMetric(model.card.task, baseline.metrics);
    const points = baseline.metrics[metric] - (await data.validate(exported)).metrics[metric];
    const change = `${metric} ${points > 0 ? "−" : "+"}${Math.abs(points).toFixed(2)}`;
    notify(createNoteEvent(`${summary}, ${change} on ${baseline.samples} ${baseline.split} samples.`));
    return points < computeMaxSearchDrop(baseline, metric);
  }

  async function isAcceptable(candidate: Int8Candidate): Promise<boolean> {
    await using exported = await openExportedModel(candidate.serialize(model.card));
    return await meetsTolerances(candidate, exported);
  }

  const allCandidates = FLOAT_FRACTIONS.map((fraction) => quantizer.createCandidate(fraction));
  const candidates = uniqBy(allCandidates, ({ floatLayers }) => floatLayers);
  let index = 0;
  while (index < candidates.length - 1 && !(await isAcceptable(candidates[index]))) index++;
  const { serialize, ...layerCounts } = candidates[index];
  return { serialize, batches, int8: layerCounts };
}
