import { stat } from "node:fs/promises";
import { createEnginePredictor } from "../backend/predictor.js";
import type { ModelCard, Predictor } from "../core/card.js";
import { UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import { saveExportRecord } from "../data/export-records.js";
import { writeAtomically } from "../formats/files.js";
import { fingerprintWeights } from "../formats/fingerprint.js";
import type { Model } from "../models/model-file.js";
import { assertOutputAvailable, getProvenance, resolveModelFile } from "../models/model-paths.js";
import { createNoiseInput } from "../models/model-size.js";
import {
  computeRelativeError,
  EXPORT_TOLERANCES,
  type ExportCandidate,
  type ExportPrecision,
  getMaxMetricDrop,
} from "../onnx/export/verification.js";
import { encodeFloat16Weights, encodeFloat32Weights } from "../onnx/export/weight-encoding.js";
import { toOnnx } from "../onnx/export/writer.js";
import { openExportedModel } from "../runtime/node/session.js";
import type { Backend } from "../runtime/session.js";
import { openModel } from "../tasks/model-loading.js";
import { getPrimaryMetric } from "../tasks/registry.js";
import { selectHardware } from "../torch/device.js";
import { measureInterleavedMs } from "../train/benchmark.js";
import type { Evaluation } from "../train/data-module.js";
import { type ExportData, type ExportDataRequest, openExportData } from "./export-data.js";
import { selectInt8Candidate } from "./export-int8.js";
import { assertOptionsApplyToTask } from "./inference.js";

interface ExportRequest extends ExportDataRequest {
  readonly out: string;
  readonly overwrite: boolean;
  readonly precision: ExportPrecision;
}

interface FileReport {
  readonly path: string;
  readonly bytes: number;
  readonly backend: Backend | "engine";
  /** The latency of one sample on the CPU. */
  readonly latencyMs: number;
  /** The result of `eval` on `data`, or else the agreement with the original on `unlabelled`. */
  readonly evaluation?: Evaluation;
}

export interface ExportResult {
  readonly precision: ExportPrecision;
  /** ‖exported − original‖ / ‖original‖, over the outputs of the two models. */
  readonly relativeError: number;
  /** For int8: of the quantizable `layers`, `floatLayers` were too sensitive and stay in float. */
  readonly int8?: { readonly floatLayers: number; readonly layers: number };
  readonly original: FileReport;
  readonly exported: FileReport;
}

/** The names under which `eval` reports on data that has no other split to calibrate on. */
const UNSPLIT_DATA_NAMES = ["all", "training"];
const CALIBRATION_LEAK = "The data has no validation or test split, so int8 was calibrated on the evaluated samples.";

const VERIFICATION_HINTS: Record<ExportPrecision, string> = {
  int8: "Try --precision fp16",
  fp16: "Try --precision fp32",
  fp32: "Check that its weights are valid",
};

function createVerificationError({ model, out, precision }: ExportRequest, reason: string): UserError {
  const hint = VERIFICATION_HINTS[precision];
  return new UserError(`${out} was not written: in ${precision}, ${model} ${reason}. ${hint}.`);
}

function createFloatCandidate(model: Model, precision: ExportPrecision): ExportCandidate {
  const encodeWeights = precision === "fp16" ? encodeFloat16Weights : encodeFloat32Weights;
  return {
    serialize: (card: ModelCard) => toOnnx({ ...model, card }, encodeWeights),
    batches: [createNoiseInput(model.card, 2)],
  };
}

/** Evaluates both predictors once on the reported samples. Returns nothing if the request has no data. */
async function evaluatePredictors(
  originalPredictor: Predictor,
  exportedPredictor: Predictor,
  request: ExportRequest,
  { evaluate, calibrationSplit }: ExportData,
): Promise<[original?: Evaluation, exported?: Evaluation]> {
  if (!evaluate) return [];
  const original = await evaluate(originalPredictor);
  const exported = await evaluate(exportedPredictor);
  const isCalibratedOnData = request.precision === "int8" && calibrationSplit === "training";
  if (!isCalibratedOnData || !UNSPLIT_DATA_NAMES.includes(exported.split)) return [original, exported];
  return [original, { ...exported, leaks: [...(exported.leaks ?? []), CALIBRATION_LEAK] }];
}

/** Throws unless the outputs and metrics of `candidate` are within `EXPORT_TOLERANCES`. */
async function verifyCandidate(
  originalPredictor: Predictor,
  candidate: ExportCandidate,
  request: ExportRequest,
  data: ExportData,
): Promise<ExportResult> {
  const { model, out, precision } = request;
  const tolerance = EXPORT_TOLERANCES[precision];
  const bytes = candidate.serialize(originalPredictor.card);
  await using exportedPredictor = await openExportedModel(bytes);
  const relativeError = await computeRelativeError(originalPredictor, exportedPredictor, candidate.batches);
  // The negated comparisons also reject NaN.
  if (!(relativeError <= tolerance.error)) {
    const reason = `has a relative output error of ${relativeError.toPrecision(2)}, where the limit is ${tolerance.error}`;
    throw createVerificationError(request, reason);
  }
  const [original, exported] = await evaluatePredictors(originalPredictor, exportedPredictor, request, data);
  if (original && exported) {
    const { samples, split, metrics } = original;
    const metric = getPrimaryMetric(originalPredictor.card.task, metrics);
    const points = metrics[metric] - exported.metrics[metric];
    const maxPoints = getMaxMetricDrop(precision, metric);
    if (!(points < maxPoints)) {
      const reason = `loses ${points.toFixed(2)} points of ${metric} on ${samples} ${split} samples, where the limit is ${maxPoints}`;
      throw createVerificationError(request, reason);
    }
  }
  const input = createNoiseInput(originalPredictor.card, 1);
  const steps = [originalPredictor, exportedPredictor].map((predictor) => () => predictor.run(input));
  const [originalMs, exportedMs] = await measureInterleavedMs(steps);
  const originalFile = await stat(await resolveModelFile(model));
  return {
    precision,
    relativeError,
    int8: candidate.int8,
    original: { path: model, bytes: originalFile.size, backend: "engine", evaluation: original, latencyMs: originalMs },
    exported: {
      path: out,
      bytes: bytes.length,
      backend: exportedPredictor.backend,
      evaluation: exported,
      latencyMs: exportedMs,
    },
  };
}

/** An export is meant for other machines, so it identifies its pose model only by file name and fingerprint. */
function removeLocalPaths(card: ModelCard): ModelCard {
  if (card.task !== "action" || card.input.stream !== "keypoints") return card;
  const { source } = getProvenance(card.input.poseModel.source);
  return { ...card, input: { ...card.input, poseModel: { ...card.input.poseModel, source } } };
}

/** Verifies the export in memory, so that a file that fails verification is never written. */
export async function runExportJob(request: ExportRequest, notify: JobEventListener): Promise<ExportResult> {
  const model = await openModel(request.model, notify);
  // Every task accepts `overwrite` here, although it is a task-specific option of `predict`.
  const { overwrite, ...evaluationRequest } = request;
  assertOptionsApplyToTask(evaluationRequest, model.card.task);
  const context = { hardware: selectHardware({ device: "cpu", precision: "float32" }), notify };
  using predictor = createEnginePredictor(model, context.hardware);
  await using data = await openExportData(model, predictor, request, context);
  const candidate =
    request.precision === "int8"
      ? await selectInt8Candidate(model, predictor, data, notify)
      : createFloatCandidate(model, request.precision);
  // A failed verification is final. Trying another candidate would select it by the score that is reported.
  const result = await verifyCandidate(predictor, candidate, request, data);
  const metrics = request.data.length > 0 ? result.exported.evaluation?.metrics : model.card.metrics;
  const bytes = candidate.serialize({ ...removeLocalPaths(model.card), metrics });
  assertOutputAvailable(request);
  await writeAtomically(request.out, [bytes]);
  await saveExportRecord(model.card, fingerprintWeights(model.weights));
  return { ...result, exported: { ...result.exported, bytes: bytes.length } };
}
