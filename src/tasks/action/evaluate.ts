import { basename } from "node:path";
import * as z from "zod";
import type { ActionCard } from "../../core/card.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import type { JobEventListener } from "../../core/events.js";
import type { SampleScore } from "../../core/metrics.js";
import { validateWithSchema } from "../../core/validate.js";
import { checkTrainingRecords, type EvaluatedSamples } from "../../data/training-record.js";
import { matchesPathSuffix, normalizeSeparators } from "../../formats/files.js";
import { readJson } from "../../formats/text.js";
import { formatVideoSource, type VideoSource } from "../../media/video-source.js";
import type { DetailedEvaluation, Evaluation } from "../../train/data-module.js";
import type { ReportContext } from "../../train/report-figures.js";
import type { InferenceContext } from "../../train/task.js";
import { findClassIndices, resolveClassIndices } from "./datasets/class-names.js";
import type { ActionEvalSplit, ActionSample } from "./datasets/dataset.js";
import { getSubjectGroup } from "./datasets/subject-groups.js";
import { validateEvalSplitClips } from "./datasets/unreadable-clips.js";
import { identifyClips } from "./identities.js";
import { ClipLoader } from "./loader.js";
import { type ClipPrediction, computeAccuracy, computeTopKAccuracy } from "./metrics.js";
import { type Ensemble, predictEnsembleScores } from "./predict.js";
import type { ActionDataConfig, ActionRecipe } from "./recipes.js";
import { type ActionEvaluationRequest, selectEvalSplit } from "./splits.js";

/** Returns the index of each sample's label in the ensemble's classes. Throws if the ensemble lacks a class. */
function resolveLabelIndices({ samples }: ActionEvalSplit, { members: [{ card, path }] }: Ensemble): number[] {
  const classNames = [...new Set(samples.map(({ label }) => label))];
  const classIndices = resolveClassIndices(classNames, card.classes, path);
  return samples.map(({ label }) => classIndices[classNames.indexOf(label)]);
}

/** Classifies the center clip of each sample of `split`. */
export async function predictSplit(
  ensemble: Ensemble,
  split: ActionEvalSplit,
  loader: ClipLoader,
  notify?: JobEventListener,
): Promise<ClipPrediction[]> {
  const labelIndices = resolveLabelIndices(split, ensemble);
  const scores = await predictEnsembleScores(ensemble, split.samples, loader, notify);
  return split.samples.map(({ label }, index) => ({
    className: label,
    label: labelIndices[index],
    scores: scores[index],
  }));
}

/** Calls `predictSplit`, and computes the accuracy. */
export async function evaluateSplit(
  ensemble: Ensemble,
  split: ActionEvalSplit,
  loader: ClipLoader,
  notify?: JobEventListener,
): Promise<DetailedEvaluation> {
  const { name, samples } = split;
  const predictions = await predictSplit(ensemble, split, loader, notify);
  const getSampleScore = (sample: ActionSample, index: number): SampleScore => ({
    group: getSubjectGroup(sample),
    score: computeTopKAccuracy(1, [predictions[index]]),
    weight: 1,
  });
  const evaluateTeacher = (teacher: Ensemble, subset: ActionEvalSplit): Promise<Evaluation> =>
    evaluateSplit(teacher, subset, loader);
  return {
    split: name,
    samples: samples.length,
    ...computeAccuracy(predictions),
    getSampleScores: () => samples.map(getSampleScore),
    async createFigures(context: ReportContext<ActionRecipe, ActionCard>) {
      // The figures require libtorch, which the evaluation of an ONNX model does not load.
      const { createReportFigures } = await import("./visualization.js");
      return createReportFigures(context, { split, predictions, loader, evaluateTeacher });
    },
  };
}

/** Evaluates `ensemble` on the split that `request` selects. */
export async function evaluateActionModel(
  ensemble: Ensemble,
  request: ActionEvaluationRequest,
  { hardware, notify }: InferenceContext,
): Promise<Evaluation> {
  const split = await selectEvalSplit(request, ensemble.members[0].card, notify);
  // This call reports a missing class before the clips are decoded, which can be slow.
  resolveLabelIndices(split, ensemble);
  await using loader = new ClipLoader(hardware.device, split.framePatterns, ensemble.poseModels);
  const views = ensemble.members.map(({ card }) => card.input);
  const readClip = (sample: VideoSource): Promise<unknown> => loader.preloadViews(sample, views);
  // Only a calibration subset may omit unreadable clips.
  const options = { requireAll: !request.calibrationSubset, skipUnreadable: true };
  const readableSplit = await validateEvalSplitClips(split, options, readClip, notify);
  const evaluation = await evaluateSplit(ensemble, readableSplit, loader, notify);
  if (request.calibrationSubset) return evaluation;

  async function identifySamples(): Promise<EvaluatedSamples> {
    return {
      noun: "clips",
      identities: split.samples.map(await identifyClips(split.samples, loader, views[0], notify)),
    };
  }
  return { ...evaluation, ...(await checkTrainingRecords(ensemble.members, identifySamples, notify)) };
}

/** The output of `predict --json`. A segment's result has a `start` time. Omitted classes rank last. */
const predictionFileSchema = z.object({
  results: z.array(
    z.object({
      input: z.string().transform(normalizeSeparators),
      start: z.number().optional(),
      classes: z.array(z.object({ name: z.string(), score: z.number() })),
    }),
  ),
});

type PredictionResult = z.output<typeof predictionFileSchema>["results"][number];

/** Returns the result for each sample, and throws unless there is exactly one. `input` is a suffix of the clip's path. */
function matchResultsToSamples(
  results: readonly PredictionResult[],
  samples: readonly ActionSample[],
  file: string,
): PredictionResult[] {
  const getClipKey = (path: string, start?: number): string => `${basename(path).normalize()} ${start}`;
  const resultsByKey = Map.groupBy(results, ({ input, start }) => getClipKey(input, start));
  const matches = samples.map(
    ({ path, start }) =>
      resultsByKey.get(getClipKey(path, start))?.filter(({ input }) => matchesPathSuffix(path, input)) ?? [],
  );
  const unmatchedClips = samples.filter((_, index) => matches[index].length !== 1).map(formatVideoSource);
  if (unmatchedClips.length === 0) return matches.flat();
  throw new UserError(`${file}: expected exactly one result each for ${formatTruncatedList(unmatchedClips)}.`);
}

/** Computes the accuracy of the predictions in `file`, which another program may have written. */
export async function scoreActionPredictions(
  dataConfig: ActionDataConfig,
  file: string,
  notify: JobEventListener,
): Promise<Evaluation> {
  const { results } = validateWithSchema(predictionFileSchema, await readJson(file), file);
  const { name: split, samples } = await selectEvalSplit(dataConfig, undefined, notify);
  const sampleResults = matchResultsToSamples(results, samples, file);

  const datasetClasses = [...new Set(samples.map(({ label }) => label))];
  const predictedClasses = [...new Set(results.flatMap((result) => result.classes.map(({ name }) => name)))];
  const classIndices = findClassIndices(datasetClasses, predictedClasses);
  if (classIndices.every((index) => index < 0)) {
    throw new UserError(
      `${file}: the predicted classes (${formatTruncatedList(predictedClasses)}) include none of the dataset's ` +
        `classes (${formatTruncatedList(datasetClasses)}). Use the dataset's class names.`,
    );
  }
  const predictions = samples.map(({ label }, index) => {
    const { classes } = sampleResults[index];
    const labelInFile = predictedClasses[classIndices[datasetClasses.indexOf(label)]] ?? label;
    const classNames = classes.map(({ name }) => name);
    const [labelIndex] = findClassIndices([labelInFile], classNames);
    return { className: label, scores: classes.map(({ score }) => score), label: labelIndex };
  });
  return { split, samples: samples.length, ...computeAccuracy(predictions) };
}
