import { relative, resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import * as z from "zod";
import type { GaitCard, Predictor } from "../../core/card.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import type { NdArray } from "../../core/ndarray.js";
import { validateWithSchema } from "../../core/validate.js";
import { mapWithConcurrency } from "../../data/prefetch.js";
import { checkTrainingRecords, type EvaluatedSamples } from "../../data/training-record.js";
import { validateCalibrationFiles } from "../../data/unreadable-files.js";
import { normalizeSeparators } from "../../formats/files.js";
import { readJson } from "../../formats/text.js";
import { fromPartVectors } from "../../runtime/gait/gallery.js";
import type { DetailedEvaluation, Evaluation } from "../../train/data-module.js";
import type { InferenceContext } from "../../train/task.js";
import { SequenceLoader } from "./loader.js";
import { computeRetrievalMetrics } from "./metrics/retrieval.js";
import {
  createUnreadableSequenceHandler,
  type EmbeddedSplit,
  type EmbeddingContext,
  embedSplit,
} from "./predict/embed.js";
import { type GaitEvalSplit, type GaitEvaluationRequest, selectEvalSplit } from "./splits.js";
import type { GaitReportContext } from "./visualization.js";

/** Embeds and scores the sequences of `split`. The report figures are created on demand. */
export async function evaluateSplit(
  predictor: Predictor<GaitCard>,
  split: GaitEvalSplit,
  context: EmbeddingContext,
): Promise<DetailedEvaluation> {
  const embeddedSplit = await embedSplit(predictor, split, context);
  const { getRankAccuracy, ...evaluation } = computeRetrievalMetrics(
    split,
    embeddedSplit.sequences,
    embeddedSplit.partCount,
    context.hardware.device,
    predictor.card.threshold?.distance,
  );
  return {
    ...evaluation,
    async createFigures(reportContext: GaitReportContext) {
      const { createReportFigures } = await import("./visualization.js");
      return createReportFigures(reportContext, split, { ...embeddedSplit, getRankAccuracy }, context);
    },
  };
}

async function identifySequences({ sequences }: GaitEvalSplit, loader: SequenceLoader): Promise<EvaluatedSamples> {
  const identities = await mapWithConcurrency(sequences, async ({ path, person }) => ({
    ...(await loader.preloadSequence(path)).identity,
    source: person,
  }));
  return { noun: "walks", identities };
}

/** Evaluates a model on the test split, or on a calibration subset if the request specifies one. */
export async function evaluateGaitModel(
  predictor: Predictor<GaitCard>,
  request: GaitEvaluationRequest,
  context: InferenceContext,
): Promise<Evaluation> {
  const split = await selectEvalSplit(request, predictor.card, context.notify);
  const isCalibration = Boolean(request.calibrationSubset);
  // Calibration sequences are cached: training caches them too, and each candidate export reads them again.
  await using loader = new SequenceLoader(context.hardware.device, predictor.card.input.modality, isCalibration);
  if (!isCalibration) {
    const evaluation = await evaluateSplit(predictor, split, { ...context, loader });
    const models = [{ path: "The model", card: predictor.card }];
    const leakSummary = await checkTrainingRecords(models, () => identifySequences(split, loader), context.notify);
    return { ...evaluation, ...leakSummary };
  }

  const paths = split.sequences.map(({ path }) => path);
  const unreadablePaths = await validateCalibrationFiles(
    "sequences",
    paths,
    (path) => loader.loadSequence(path),
    context.notify,
  );
  const sequences = split.sequences.filter(({ path }) => !unreadablePaths.has(path));
  return await evaluateSplit(predictor, { ...split, sequences }, { ...context, loader });
}

/**
 * Computes the gait energy image (GEI) of Han and Bhanu, which is the mean silhouette.
 * uint8 [T, H, W, C], with the silhouette as the last channel → H·W values in [0, 1].
 */
export function computeGaitEnergyImage({ shape, data }: NdArray): Float32Array {
  const [frameCount, height, width, channelCount] = shape;
  const pixelSums = new Float32Array(height * width);
  for (let pixel = 0; pixel < frameCount * pixelSums.length; pixel++) {
    pixelSums[pixel % pixelSums.length] += Number(data[(pixel + 1) * channelCount - 1]);
  }
  return pixelSums.map((pixelSum) => pixelSum / (255 * frameCount));
}

/** Scores the baseline that needs no training: each sequence's gait energy image is its embedding, with one part. */
export async function scoreEnergyImages(
  request: GaitEvaluationRequest,
  context: InferenceContext,
): Promise<Evaluation> {
  const split = await selectEvalSplit(request, undefined, context.notify);
  const paths = split.sequences.map(({ path }) => path);
  await using loader = new SequenceLoader(context.hardware.device, "silhouette", false);
  const energyImages = await mapWithConcurrency(paths, (path) =>
    loader.loadSequence(path).then(computeGaitEnergyImage),
  ).catch(createUnreadableSequenceHandler(paths, { ...context, loader }));
  const sequences = split.sequences.map((sequence, index) => ({ ...sequence, embedding: energyImages[index] }));
  return computeRetrievalMetrics(split, sequences, 1, context.hardware.device);
}

/** The output of `predict --json`, in which each embedding is indexed [part][dimension]. */
const predictionsFileSchema = z.object({
  results: z.array(z.object({ input: z.string(), embedding: z.array(z.array(z.number()).min(1)).min(1) })).min(1),
});

/** Reads the embeddings of `split`. An `input` path may be relative to the working directory or to `datasetRoot`. */
async function readEmbeddings(
  predictionsPath: string,
  split: GaitEvalSplit,
  datasetRoot: string,
): Promise<EmbeddedSplit> {
  const { results } = validateWithSchema(predictionsFileSchema, await readJson(predictionsPath), predictionsPath);
  const partCount = results[0].embedding.length;
  const embeddingDim = results[0].embedding[0].length;
  const mismatchedResult = results.find(
    ({ embedding }) => embedding.length !== partCount || embedding.some(({ length }) => length !== embeddingDim),
  );
  if (mismatchedResult) {
    throw new UserError(
      `${predictionsPath}: the embedding of ${mismatchedResult.input} must have the same shape as the first ` +
        `embedding: ${partCount} parts of ${embeddingDim} values.`,
    );
  }

  const embeddingByPath = new Map<string, number[][]>();
  for (const { input, embedding } of results) {
    for (const baseDirectory of [".", datasetRoot]) {
      const path = resolve(baseDirectory, normalizeSeparators(input)).normalize();
      if (!isDeepStrictEqual(embeddingByPath.get(path) ?? embedding, embedding)) {
        throw new UserError(`${predictionsPath}: ${input} has two different embeddings. Provide one per sequence.`);
      }
      embeddingByPath.set(path, embedding);
    }
  }
  const embeddings = split.sequences.map(({ path }) => embeddingByPath.get(resolve(path).normalize()));
  const missingPaths = split.sequences
    .filter((_, index) => !embeddings[index])
    .map(({ path }) => relative(datasetRoot, path));
  if (missingPaths.length > 0) {
    throw new UserError(
      `${predictionsPath}: there is no embedding for ${formatTruncatedList(missingPaths)}. ` +
        "Provide one for every sequence of the evaluation split.",
    );
  }
  const sequences = split.sequences.map((sequence, index) => ({
    ...sequence,
    embedding: fromPartVectors(embeddings[index] as number[][]),
  }));
  return { sequences: sequences, partCount: partCount };
}

/** Scores the embeddings in a JSON file, which any program may have computed. */
export async function scoreGaitPredictions(
  request: GaitEvaluationRequest,
  predictionsPath: string,
  { hardware, notify }: InferenceContext,
): Promise<Evaluation> {
  const split = await selectEvalSplit(request, undefined, notify);
  const embeddedSplit = await readEmbeddings(predictionsPath, split, request.data[0]);
  return computeRetrievalMetrics(split, embeddedSplit.sequences, embeddedSplit.partCount, hardware.device);
}
