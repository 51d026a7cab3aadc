import { existsSync } from "node:fs";
import { resolve } from "node:path";
import type { GaitCard, Predictor } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { type Identity, resolveIdentity } from "../runtime/gait/gallery.js";
import { predictEmbeddings } from "../tasks/gait/predict/embed.js";
import { enrollSequences, type GallerySummary, loadGallery } from "../tasks/gait/predict/gallery.js";
import { listLabelledInputs, listPredictionPaths } from "../tasks/gait/predict/inputs.js";
import { loadPredictor, type PredictorRequest } from "../tasks/predictor-loading.js";
import type { InferenceContext } from "../train/task.js";

interface GalleryRequest extends PredictorRequest {
  readonly inputs: readonly string[];
  readonly gallery: string;
  readonly segmenter?: string;
}

interface Identification extends Identity {
  readonly input: string;
}

export interface IdentifyResult {
  /** Null if neither the model card nor the options have a threshold. No sequence is then reported as unknown. */
  readonly threshold: number | null;
  /** The error rates on validation data, in percent. They are present only if the threshold is that of the card. */
  readonly errorRates?: { readonly falseAccepts: number; readonly falseRejects: number };
  readonly results: readonly Identification[];
}

async function loadGaitPredictor(
  request: PredictorRequest,
  notify: JobEventListener,
): Promise<{ predictor: Predictor<GaitCard>; context: InferenceContext; fingerprint: string }> {
  const { predictor, context, getFingerprint } = await loadPredictor(request, notify);
  const { card } = predictor;
  if (card.task === "gait") return { predictor: { ...predictor, card }, context, fingerprint: getFingerprint() };
  throw new UserError(`${request.model} is a ${card.task} model, but a gallery requires a gait model.`);
}

/** Lists the sequences in `input`. Without `subjectName`, the directory names in `input` identify the subjects. */
async function listEnrollmentInputs(
  input: string,
  subjectName: string | undefined,
  notify: JobEventListener,
): ReturnType<typeof listLabelledInputs> {
  if (subjectName !== undefined) {
    return (await listPredictionPaths([input], notify)).map((path) => ({ person: subjectName, path }));
  }
  return listLabelledInputs(input, notify).catch((error: Error) => {
    throw error instanceof UserError ? new UserError(`${error.message} To enroll one subject, pass --name.`) : error;
  });
}

export async function runEnrollJob(
  request: GalleryRequest & { name?: string },
  notify: JobEventListener,
): Promise<GallerySummary> {
  const { predictor, context, fingerprint } = await loadGaitPredictor(request, notify);
  // Embedding can be slow, so the gallery of another model is rejected first.
  if (existsSync(request.gallery)) await loadGallery(request.gallery, { fingerprint });
  const sequences = (
    await Promise.all(request.inputs.map((input) => listEnrollmentInputs(input, request.name, notify)))
  ).flat();
  const paths = sequences.map(({ path }) => path);
  const { embeddings, partCount } = await predictEmbeddings(predictor, paths, context, request.segmenter);
  const entries = sequences.map(({ person, path }, index) => ({
    person,
    source: resolve(path),
    embedding: embeddings[index],
  }));
  return enrollSequences(request.gallery, { fingerprint, parts: partCount }, entries);
}

export async function runIdentifyJob(
  request: GalleryRequest & { top: number; threshold?: number },
  notify: JobEventListener,
): Promise<IdentifyResult> {
  const { predictor, context, fingerprint } = await loadGaitPredictor(request, notify);
  const gallery = await loadGallery(request.gallery, { fingerprint });
  const cardThreshold = request.threshold === undefined ? predictor.card.threshold : undefined;
  const threshold = request.threshold ?? cardThreshold?.distance ?? null;
  if (threshold === null) {
    notify(
      createNoteEvent(
        `${request.model} has no distance threshold, since it had no validation subjects, so an unknown subject is matched to the nearest enrolled one. Pass --threshold to set one.`,
      ),
    );
  }
  const paths = await listPredictionPaths(request.inputs, notify);
  const { embeddings } = await predictEmbeddings(predictor, paths, context, request.segmenter);
  const results = paths.map((input, index) => ({
    input,
    ...resolveIdentity(gallery.rank(embeddings[index], request.top), threshold),
  }));
  const errorRates = cardThreshold && {
    falseAccepts: cardThreshold.falseAccepts,
    falseRejects: cardThreshold.falseRejects,
  };
  return { threshold, errorRates, results };
}
