import * as z from "zod";
import { UserError } from "../core/errors.js";
import { validateWithSchema } from "../core/validate.js";
import type { ExportResult } from "../jobs/export.js";
import type { JobOptions } from "../launcher/abort.js";
import { launchJob } from "../launcher/launch.js";
import { assertOutputAvailable, assertSourcesExist } from "../models/model-paths.js";
import type { ExportPrecision } from "../onnx/export/verification.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import { mergeOptionFields } from "../tasks/registry.js";
import { pathList } from "../train/recipe.js";

const exportOptionsSchema = z.strictObject({
  out: z.string().refine(isOnnxPath, "expected a path that ends in .onnx"),
  overwrite: z.boolean().default(false),
  precision: z
    .enum(["fp32", "fp16", "int8", "float32", "float16"])
    .transform((name) => name.replace("float", "fp") as ExportPrecision)
    .default("fp32"),
  /** The dataset on which the export is evaluated against the original model, and on which int8 is calibrated. */
  data: pathList.default([]),
  /** Unlabelled data to calibrate int8 on. Without `data`, the export is verified by its agreement with the model. */
  unlabelled: pathList.default([]),
  /** Pose: the person detector for `unlabelled`. */
  detector: z.string().min(1).optional(),
  /** Gait: the person segmenter for `unlabelled`. */
  segmenter: z.string().min(1).optional(),
  ...mergeOptionFields("dataset"),
});

export type ExportOptions = z.input<typeof exportOptionsSchema> & JobOptions;

/** Exports a model to ONNX. The file is written only if its outputs and metrics match those of the model. */
export async function exportModel(
  model: string,
  { onEvent, signal, ...options }: ExportOptions = {} as never,
): Promise<ExportResult> {
  const request = { model, ...validateWithSchema(exportOptionsSchema, options, "Options") };
  if (isOnnxPath(model)) throw new UserError(`${model} is already an ONNX file. Pass the .safetensors model.`);
  const { precision, data, unlabelled, detector, segmenter } = request;
  if (precision === "int8" && data.length + unlabelled.length === 0) {
    throw new UserError(
      "--precision int8 requires a dataset for calibration and verification. Pass it with --data or --unlabelled.",
    );
  }
  if ((detector || segmenter) && unlabelled.length === 0) {
    throw new UserError(
      `--${detector ? "detector" : "segmenter"} applies only to --unlabelled. Pass that too, or remove it.`,
    );
  }
  await assertSourcesExist([model, ...data, ...unlabelled]);
  assertOutputAvailable(request);
  return launchJob("export", request, { onEvent, signal });
}
