// Opens a model for inference. An ONNX model must not import libtorch.

import type { Predictor } from "../core/card.js";
import { UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import { restoreExportRecord } from "../data/export-records.js";
import { fingerprintWeights } from "../formats/fingerprint.js";
import { resolveModelFile } from "../models/model-paths.js";
import { openExportedModel } from "../runtime/node/session.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import type { HardwareOptions } from "../torch/device.js";
import type { PoseModelOpener } from "../train/data-module.js";
import type { InferenceContext } from "../train/task.js";
import { openModel } from "./model-loading.js";

export interface PredictorRequest extends HardwareOptions {
  readonly model: string;
}

interface LoadedPredictor {
  readonly predictor: Predictor;
  readonly context: InferenceContext;
  /** Returns the digest of the model's weights. For an export, these are the weights that it was exported from. */
  getFingerprint(): string;
}

async function loadOnnxPredictor(
  { model, device, precision }: PredictorRequest,
  notify: JobEventListener,
): Promise<LoadedPredictor> {
  if (!["auto", "cpu"].includes(device) || !["auto", "float32"].includes(precision)) {
    throw new UserError(
      `${model} is an ONNX file, which runs on the CPU in the precision of its export. Remove --device and --precision.`,
    );
  }
  const predictor = await restoreExportRecord(await openExportedModel(await resolveModelFile(model)));
  const context: InferenceContext = { hardware: { device: "cpu", precision: "float32" }, notify };
  return { predictor, context, getFingerprint: () => predictor.fingerprint };
}

async function loadLibtorchPredictor(request: PredictorRequest, notify: JobEventListener): Promise<LoadedPredictor> {
  const { selectHardware } = await import("../torch/device.js");
  const { createEnginePredictor } = await import("../backend/predictor.js");
  const model = await openModel(request.model, notify);
  const hardware = selectHardware(request);
  return {
    predictor: createEnginePredictor(model, hardware),
    context: { hardware, notify },
    getFingerprint: () => fingerprintWeights(model.weights),
  };
}

/** Loads a .safetensors or .onnx model, which the caller may keep until the worker process exits. */
export async function loadPredictor(request: PredictorRequest, notify: JobEventListener): Promise<LoadedPredictor> {
  const isOnnx = isOnnxPath(await resolveModelFile(request.model, notify));
  return isOnnx ? loadOnnxPredictor(request, notify) : loadLibtorchPredictor(request, notify);
}

/** Creates the opener of `--pose-model`. The model runs in float32 on `device`, or on the CPU if it is an ONNX file. */
export function createPoseModelOpener(device: string, notify: JobEventListener): PoseModelOpener {
  return async (model) => {
    const isOnnx = isOnnxPath(await resolveModelFile(model, notify));
    const request = { model, device: isOnnx ? "cpu" : device, precision: "float32" } as const;
    const { predictor, getFingerprint } = await loadPredictor(request, notify);
    return { ...predictor, fingerprint: getFingerprint() };
  };
}
