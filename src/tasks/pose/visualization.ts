import { basename } from "node:path";
import { uniqBy } from "es-toolkit";
import { withPredictor } from "../../backend/predictor.js";
import type { PoseCard } from "../../core/card.js";
import { computeDistance, type Point } from "../../core/geometry.js";
import { mean, range } from "../../core/math.js";
import type { Chart, ImageGrid } from "../../core/report-data.js";
import { findJointIndices, type Skeleton } from "../../runtime/pose/skeleton.js";
import {
  describeSubset,
  memoizeTeacherPredictions,
  type ReportContext,
  type ReportFigures,
  selectEvenlySpaced,
} from "../../train/report-figures.js";
import type { Joints, PersonInstance, PoseEstimate, PoseEvalSplit } from "./datasets/dataset.js";
import { createHeatmapGrid, createLabelDifferenceGrid } from "./heatmap-figures.js";
import type { CropLoader } from "./loader.js";
import { computePckCurve } from "./metrics/pck.js";
import { type EstimationContext, estimatePoses } from "./predict/estimate.js";
import type { PoseRecipe } from "./recipes.js";
import { createSkeletonThumbnail, FIGURE_SAMPLE_COUNT } from "./thumbnails.js";

export type PoseReportContext = ReportContext<PoseRecipe, PoseCard>;

/** The minimum number of people on which the PCK curves compare the student with its teachers. */
const MIN_COMPARISON_SAMPLES = 16;

/** One person's predicted keypoints, and the labels or the teacher's keypoints that they are compared with. */
export interface PoseComparison {
  /** For a crop from a video, `time` is the frame's timestamp in seconds. */
  readonly instance: PersonInstance & { readonly time?: number };
  readonly predicted: readonly Point[];
  readonly reference: Joints;
  /** Comparisons of one group look alike, so a figure prefers different groups. */
  readonly group?: string;
}

/** Computes the mean keypoint error relative to the box's longer side, since a torso or head may be unlabelled. */
function computeMeanError({ instance: { box }, predicted, reference }: PoseComparison): number {
  const distances = reference.flatMap((label, joint) => (label ? computeDistance(label, predicted[joint]) : []));
  // The keypoint of a joint that the model lacks is NaN.
  return mean(distances.filter(Number.isFinite)) / Math.max(box.width, box.height);
}

/** Creates one row with both skeletons of the `comparisons` that have the largest mean error. */
export async function createLargestErrorRows(
  comparisons: readonly PoseComparison[],
  limbs: Skeleton["limbs"],
  loader: CropLoader,
): Promise<ImageGrid["rows"]> {
  const ranked = comparisons
    .map((comparison) => ({ ...comparison, error: computeMeanError(comparison) }))
    .filter(({ error }) => Number.isFinite(error))
    .sort((a, b) => b.error - a.error);
  const firstOfEachGroup = uniqBy(ranked, (comparison) => comparison.group ?? comparison);
  const selected = new Set([...new Set([...firstOfEachGroup, ...ranked])].slice(0, FIGURE_SAMPLE_COUNT));
  const pendingImages = ranked
    .filter((comparison) => selected.has(comparison))
    .map(async ({ instance, predicted, reference, error }) => {
      const time = instance.time === undefined ? "" : ` at ${instance.time.toFixed(1)} s`;
      const caption = `${basename(instance.image)}${time}: ${(100 * error).toFixed(0)}%`;
      return { ...(await createSkeletonThumbnail(instance, { predicted, reference, limbs }, loader)), caption };
    });
  return [{ pictures: await Promise.all(pendingImages) }];
}

/** Creates the report's PCK curves, worst predictions and heatmaps. `estimates` are the student's, on all of `split`. */
export async function createReportFigures(
  { student, teachers, maxTeacherSamples }: PoseReportContext,
  { name: splitName, split, skeleton }: PoseEvalSplit,
  estimates: readonly PoseEstimate[],
  context: EstimationContext,
): Promise<ReportFigures> {
  const sampleIndices = selectEvenlySpaced(
    range(estimates.length),
    Math.max(maxTeacherSamples, MIN_COMPARISON_SAMPLES),
  );
  const people = sampleIndices.map((index) => split.people[index]);
  const jointIndicesByTeacher = teachers.map(({ model }) =>
    findJointIndices(skeleton.joints, model.card.skeleton.joints),
  );
  const posesByModel = [sampleIndices.map((index) => estimates[index].keypoints)];
  for (const [teacherIndex, { model }] of teachers.entries()) {
    const teacherEstimates = await memoizeTeacherPredictions(model, people, () =>
      withPredictor(model, context.hardware, (predictor) => estimatePoses(predictor, people, context)),
    );
    const jointIndices = jointIndicesByTeacher[teacherIndex];
    posesByModel.push(teacherEstimates.map(({ keypoints }) => jointIndices.map((jointIndex) => keypoints[jointIndex])));
  }

  const commonJoints = skeleton.joints.filter((_, jointIndex) =>
    jointIndicesByTeacher.every((jointIndices) => jointIndices[jointIndex] >= 0),
  );
  const targets = sampleIndices.map((index) => (split.targets ?? split.people)[index]);
  const curves = posesByModel.map((poses) => computePckCurve(targets, poses, skeleton, commonJoints));
  const [{ metric, unit, threshold }] = curves;
  const jointsSuffix =
    commonJoints.length < skeleton.joints.length ? `, by the ${commonJoints.length} joints that every model has` : "";
  const basis = describeSubset(people.length, estimates.length, splitName, "people") + jointsSuffix;
  const models = [student, ...teachers];
  const chart: Chart = {
    kind: "lines",
    title: "PCK curves",
    caption: `On ${basis}. The score, ${metric}, is the curve's value at ${threshold}.`,
    x: { name: `distance threshold, as a fraction of ${unit}` },
    y: { name: "correct keypoints (%)", range: [0, 100] },
    series: models.map(({ name }, index) => ({ name, points: curves[index].points })),
  };
  const comparisons = split.people.map((person, index) => ({
    instance: person,
    predicted: estimates[index].keypoints,
    reference: person.joints,
  }));
  const grids: ImageGrid[] = [
    {
      kind: "album",
      title: "Worst predictions",
      caption:
        "Labels are blue, and predictions are orange. Each percentage is the mean keypoint error relative to the crop size.",
      rows: await createLargestErrorRows(comparisons, skeleton.limbs, context.loader),
    },
    await createHeatmapGrid(models, people, context),
  ];
  if (teachers.length > 0) {
    const samples = { people, teacherPoses: posesByModel[1] };
    grids.push(await createLabelDifferenceGrid(teachers[0], samples, skeleton, context));
  }
  return { metric, basis, scores: curves.map(({ score }) => score), exhibits: [chart, ...grids] };
}
