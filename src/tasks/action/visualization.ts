import { basename } from "node:path";
import { createEnginePredictor, withPredictor } from "../../backend/predictor.js";
import type { ActionCard } from "../../core/card.js";
import { chunk } from "../../core/collections.js";
import type { Pixels } from "../../core/image.js";
import { range } from "../../core/math.js";
import { createLabelArray, stackArrays } from "../../core/ndarray.js";
import type { GridImage, ImageGrid, ReportFigure } from "../../core/report-data.js";
import { fromPixels, toPixels } from "../../media/canvas.js";
import { formatVideoSource } from "../../media/video-source.js";
import { copyToDevice } from "../../torch/functional.js";
import { scope } from "../../torch/scope.js";
import type { Evaluation } from "../../train/data-module.js";
import {
  describeSubset,
  encodeReportImage,
  memoizeTeacherPredictions,
  type ReportContext,
  type ReportFigures,
  type ReportModel,
  selectEvenlySpaced,
} from "../../train/report-figures.js";
import { findClassIndices, findTeacherClassIndices } from "./datasets/class-names.js";
import type { ActionEvalSplit, ActionSample } from "./datasets/dataset.js";
import type { ClipLoader } from "./loader.js";
import { computeLgkdTemporalWeights, getFeatureShape, resampleStepLogits } from "./losses.js";
import { type ClipPrediction, computeConfusionMatrix, computeTopKAccuracy, listErrors } from "./metrics.js";
import type { Ensemble } from "./predict.js";
import { loadPreviewFrames } from "./previews.js";
import type { ActionRecipe } from "./recipes.js";
import { getTeacherView } from "./transforms.js";

type ActionReportContext = ReportContext<ActionRecipe, ActionCard>;

/** The student's evaluation, from which the report's figures are created. */
interface EvaluatedSplit {
  readonly split: ActionEvalSplit;
  readonly predictions: readonly ClipPrediction[];
  readonly loader: ClipLoader;
  evaluateTeacher(teacher: Ensemble, subset: ActionEvalSplit): Promise<Evaluation>;
}

/** The minimum size of the subset on which the student is compared with its teachers. */
const MIN_COMPARISON_CLIPS = 16;
const GRID_CLIP_COUNT = 4;
const GRID_FRAMES_PER_CLIP = 8;
const GRID_IMAGE_HEIGHT = 112;

/** Concatenates RGB frames of equal size horizontally, and resizes the result to GRID_IMAGE_HEIGHT. */
function concatFramesHorizontally(frames: readonly Pixels[]): Promise<Pixels> {
  const [{ width, height }] = frames;
  const rows = range(height).flatMap((y) =>
    frames.map(({ data }) => data.subarray(3 * width * y, 3 * width * (y + 1))),
  );
  const image = { width: width * frames.length, height, channels: 3, data: Buffer.concat(rows) };
  return toPixels(fromPixels(image).resize({ height: GRID_IMAGE_HEIGHT }));
}

/** Renders one image for each time step, from an equal number of `frames`, with the step's weight. */
function renderStepImages(frames: readonly Pixels[], temporalWeights: readonly number[]): Promise<GridImage[]> {
  return Promise.all(
    chunk(frames, frames.length / temporalWeights.length).map(async (stepFrames, step) => {
      const image = await encodeReportImage(await concatFramesHorizontally(stepFrames));
      return { ...image, share: temporalWeights[step], caption: `${(100 * temporalWeights[step]).toFixed(0)}%` };
    }),
  );
}

const MAX_MISCLASSIFIED_CLIPS = 8;
const FRAMES_PER_MISCLASSIFIED_CLIP = 4;

/** Creates the figure of the most confident errors, or nothing if there are no errors. */
async function createMisclassifiedGrid(
  { input, classes }: ActionCard,
  { split, predictions, loader }: EvaluatedSplit,
): Promise<ImageGrid[]> {
  const errors = listErrors(predictions);
  if (errors.length === 0) return [];
  const rows = errors.slice(0, MAX_MISCLASSIFIED_CLIPS).map(async ({ sampleIndex, predictedClass, probability }) => {
    const sample = split.samples[sampleIndex];
    const frames = await loadPreviewFrames(
      loader,
      sample,
      input,
      Math.min(FRAMES_PER_MISCLASSIFIED_CLIP, input.frames),
    );
    const clipName = formatVideoSource({ ...sample, path: basename(sample.path) });
    const caption = `${clipName}: ${sample.label}, predicted ${classes[predictedClass]} (${(100 * probability).toFixed(0)}%)`;
    return { pictures: [{ ...(await encodeReportImage(await concatFramesHorizontally(frames))), caption }] };
  });
  const caption = `The ${rows.length} most confident of ${errors.length} errors. Check their labels first.`;
  return [{ kind: "album", title: "Misclassified clips", caption, rows: await Promise.all(rows) }];
}

/** Creates the figure of LGKD's temporal weights for one teacher, on GRID_CLIP_COUNT of `samples`. */
async function createFrameWeightGrid(
  { recipe: { loss }, student, hardware }: ActionReportContext,
  teacher: ReportModel<ActionCard>,
  samples: readonly ActionSample[],
  loader: ClipLoader,
): Promise<ImageGrid> {
  const studentInput = student.model.card.input;
  const teacherView = getTeacherView(teacher.model.card.input, studentInput);
  const stepCount = Math.min(
    getFeatureShape(student.model.graph, loss.layer, studentInput.frames)[1],
    getFeatureShape(teacher.model.graph, loss.layer, teacherView.frames)[1],
  );
  const framesPerStep = Math.max(Math.floor(Math.min(GRID_FRAMES_PER_CLIP, teacherView.frames) / stepCount), 1);
  using predictor = createEnginePredictor(teacher.model, hardware, "stepLogits");
  const rows = selectEvenlySpaced(samples, GRID_CLIP_COUNT).map(async (sample) => {
    const clip = await loader.loadClip(sample, teacherView);
    const stepLogits = await predictor.run(stackArrays([clip]));
    const labels = createLabelArray(findClassIndices([sample.label], teacher.model.card.classes));
    const temporalWeights = scope(() => {
      const resampledLogits = resampleStepLogits(copyToDevice(stepLogits), stepCount);
      return computeLgkdTemporalWeights(resampledLogits, copyToDevice(labels), loss.weights).numbers();
    });
    const name = `${sample.label}: ${basename(sample.path)}`;
    const frames = await loadPreviewFrames(loader, sample, teacherView, framesPerStep * stepCount);
    return { name, pictures: await renderStepImages(frames, temporalWeights) };
  });
  return {
    kind: "album",
    title: `LGKD frame weights: ${teacher.name}`,
    caption: "The weight of each time step in the sample-wise loss, computed from the teacher's logits for that step.",
    rows: await Promise.all(rows),
  };
}

function usesTemporalWeights({ method, loss }: ActionRecipe): boolean {
  return ["lgkd", "sample"].includes(method) && loss.alpha > 0 && loss.weights !== "uniform";
}

/** Creates the figures of the student's errors and of LGKD's frame weights, and scores all models on one subset. */
export async function createReportFigures(
  context: ActionReportContext,
  evaluatedSplit: EvaluatedSplit,
): Promise<ReportFigures> {
  const { split, predictions, loader, evaluateTeacher } = evaluatedSplit;
  const studentCard = context.student.model.card;
  const maxSampleCount = Math.max(context.maxTeacherSamples, MIN_COMPARISON_CLIPS);
  const samples = selectEvenlySpaced(split.samples, maxSampleCount);
  const scores: (number | undefined)[] = [computeTopKAccuracy(1, selectEvenlySpaced(predictions, maxSampleCount))];
  const figures: ReportFigure[] = [
    computeConfusionMatrix(predictions, studentCard.classes),
    ...(await createMisclassifiedGrid(studentCard, evaluatedSplit)),
  ];
  for (const teacher of context.teachers) {
    const { name, model } = teacher;
    const evaluateSubset = (): Promise<Evaluation> =>
      withPredictor(model, context.hardware, (predictor) =>
        evaluateTeacher({ members: [{ ...predictor, path: name }] }, { ...split, samples }),
      );
    // A teacher that is used only for its features may have other classes, and then has no score.
    const hasStudentClasses = findTeacherClassIndices(model.card, studentCard) !== undefined;
    const evaluation = hasStudentClasses ? await memoizeTeacherPredictions(model, samples, evaluateSubset) : undefined;
    scores.push(evaluation?.metrics.top1);
    if (usesTemporalWeights(context.recipe)) {
      figures.push(await createFrameWeightGrid(context, teacher, samples, loader));
    }
  }
  return {
    metric: "top1",
    basis: describeSubset(samples.length, predictions.length, split.name, "clips"),
    scores,
    exhibits: figures,
  };
}
