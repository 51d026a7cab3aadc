import * as z from "zod";
import { validateWithSchema } from "../core/validate.js";
import type { IdentifyResult } from "../jobs/gallery.js";
import { type JobOptions, throwIfAborted } from "../launcher/abort.js";
import { launchInferenceJob } from "../launcher/launch.js";
import { assertSourcesExist } from "../models/model-paths.js";
import { type GallerySummary, removeSubject, summarizeGallery } from "../tasks/gait/predict/gallery.js";
import { GAIT_SPEC } from "../tasks/gait/spec.js";
import { hardwareFields, pathList, positiveInteger } from "../train/recipe.js";
import { nonEmptyPathsSchema } from "./options.js";

const sharedFields = {
  /** The path of the gallery file. */
  gallery: z.string().min(1),
  device: hardwareFields.device,
  ...GAIT_SPEC.optionFields.predict,
};

const enrollOptionsSchema = z.strictObject({
  ...sharedFields,
  /** The subject of all the sequences. Without it, each input is a dataset with one directory for each subject. */
  name: z.string().trim().min(1).optional(),
});

const identifyOptionsSchema = z.strictObject({
  ...sharedFields,
  /** The number of subjects to rank for each sequence. */
  top: positiveInteger.default(5),
  /** The distance above which a sequence is reported as unknown. The default is the threshold in the model card. */
  threshold: z.number().nonnegative().optional(),
});

const galleryOptionsSchema = z.strictObject({ remove: z.string().optional() });

export type EnrollOptions = z.input<typeof enrollOptionsSchema> & JobOptions;
export type IdentifyOptions = z.input<typeof identifyOptionsSchema> & JobOptions;

/** Distances are compared across calls and against a threshold, so embeddings always use the same precision. */
const EMBEDDING_PRECISION = "float32";

/**
 * Adds gait sequences to a gallery, and creates the gallery if it does not exist.
 * Gait is biometric data: enroll only people who have consented.
 */
export async function enroll(
  model: string,
  sequences: string | readonly string[],
  { onEvent, signal, ...options }: EnrollOptions = {} as never,
): Promise<GallerySummary> {
  const inputs = validateWithSchema(nonEmptyPathsSchema, sequences, "The sequences");
  const request = { model, inputs, ...validateWithSchema(enrollOptionsSchema, options, "Options") };
  await assertSourcesExist([model, ...inputs]);
  return launchInferenceJob("enroll", { ...request, precision: EMBEDDING_PRECISION }, { onEvent, signal });
}

/** Ranks the subjects of a gallery by their distance from each gait sequence. */
export async function identify(
  model: string,
  sequences: string | readonly string[],
  { onEvent, signal, ...options }: IdentifyOptions = {} as never,
): Promise<IdentifyResult> {
  const inputs = validateWithSchema(pathList, sequences, "The sequences");
  const request = { model, inputs, ...validateWithSchema(identifyOptionsSchema, options, "Options") };
  await assertSourcesExist([model, request.gallery, ...inputs]);
  return launchInferenceJob("identify", { ...request, precision: EMBEDDING_PRECISION }, { onEvent, signal });
}

/** Lists the subjects of a gallery, after removing the subject that `remove` names. */
export async function gallery(
  path: string,
  { onEvent, signal, ...options }: z.input<typeof galleryOptionsSchema> & JobOptions = {},
): Promise<GallerySummary> {
  const { remove } = validateWithSchema(galleryOptionsSchema, options, "Options");
  throwIfAborted(signal);
  return remove === undefined ? summarizeGallery(path) : removeSubject(path, remove);
}
