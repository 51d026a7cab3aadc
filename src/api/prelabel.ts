import * as z from "zod";
import { validateWithSchema } from "../core/validate.js";
import type { PrelabelResult } from "../jobs/prelabel.js";
import type { JobOptions } from "../launcher/abort.js";
import { launchInferenceJob } from "../launcher/launch.js";
import { assertSourcesExist } from "../models/model-paths.js";
import { hardwareFields, positiveInteger } from "../train/recipe.js";
import { resolveModelName } from "./inference.js";
import { nonEmptyPathsSchema, outputPathSchema } from "./options.js";

const jointNameSchema = z.string().trim().min(1, "expected a joint name");

const prelabelOptionsSchema = z.strictObject({
  /** The dataset directory to create. It must be absent or empty. */
  out: outputPathSchema,
  /** The number of frames to select. */
  count: positiveInteger.default(100),
  /** The names of joints to append to the model's skeleton, without labels. */
  addJoints: z
    .union([jointNameSchema.transform((name) => [name]), z.array(jointNameSchema)], "expected a list of joint names")
    .default([]),
  /** The person detector, by path or `hf:` name, or "none". */
  detector: z.string().min(1).optional(),
  device: hardwareFields.device,
});

export type PrelabelOptions = z.input<typeof prelabelOptionsSchema> & JobOptions;

/**
 * Selects diverse frames of `inputs` on which a pose model is least certain, and writes them with the model's
 * predictions as a COCO keypoints dataset, to be corrected in an annotation tool.
 */
export async function prelabel(
  model: string,
  inputs: string | readonly string[],
  { onEvent, signal, ...options }: PrelabelOptions = {} as never,
): Promise<PrelabelResult> {
  const request = {
    model: resolveModelName(model),
    inputs: validateWithSchema(nonEmptyPathsSchema, inputs, "The inputs"),
    ...validateWithSchema(prelabelOptionsSchema, options, "Options"),
  };
  await assertSourcesExist([request.model, ...request.inputs]);
  return launchInferenceJob("prelabel", { ...request, precision: "float32" }, { onEvent, signal });
}
