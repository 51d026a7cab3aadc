import { EigenvalueDecomposition } from "ml-matrix";
import { withPredictor } from "../../backend/predictor.js";
import type { GaitCard, Predictor } from "../../core/card.js";
import type { Point } from "../../core/geometry.js";
import { mean, range } from "../../core/math.js";
import type { Chart } from "../../core/report-data.js";
import { computeMeanPartDistance } from "../../runtime/gait/gallery.js";
import {
  describeSubset,
  memoizeTeacherPredictions,
  type ReportContext,
  type ReportFigures,
  selectEvenlySpaced,
} from "../../train/report-figures.js";
import { listSubjectIds } from "./datasets/dataset.js";
import { type CmcCurve, computeRetrievalMetrics } from "./metrics/retrieval.js";
import { type EmbeddedSplit, type EmbeddingContext, embedSplit } from "./predict/embed.js";
import type { GaitRecipe } from "./recipes.js";
import type { GaitEvalSplit } from "./splits.js";

export type GaitReportContext = ReportContext<GaitRecipe, GaitCard>;

const MIN_COMPARED_SUBJECTS = 10;
const TYPICAL_SEQUENCE_FRAMES = 100;
const MAX_CMC_RANK = 20;
const MAX_PLOTTED_SUBJECTS = 7;
const MAX_PLOTTED_SEQUENCES_PER_SUBJECT = 16;
/** A chart's width divided by its height. */
const CHART_ASPECT_RATIO = 1.5;

/** Classical multidimensional scaling (MDS): computes 2D points whose pairwise distances approximate `distances`. */
export function computeClassicalMds(distances: readonly (readonly number[])[]): Point[] {
  const squaredDistances = distances.map((row) => row.map((distance) => distance * distance));
  const rowMeans = squaredDistances.map(mean);
  const grandMean = mean(rowMeans);
  const gramMatrix = squaredDistances.map((row, i) =>
    row.map((value, j) => (rowMeans[i] + rowMeans[j] - grandMean - value) / 2),
  );
  // The decomposition throws on non-finite input, which the embeddings of a diverged model produce.
  if (!Number.isFinite(grandMean)) return distances.map(() => ({ x: Number.NaN, y: Number.NaN }));
  // The eigenvalues of a symmetric matrix are returned in ascending order.
  const { realEigenvalues, eigenvectorMatrix } = new EigenvalueDecomposition(gramMatrix, { assumeSymmetric: true });
  const getCoordinate = (pointIndex: number, component: number): number =>
    realEigenvalues[component] > 0
      ? eigenvectorMatrix.get(pointIndex, component) * Math.sqrt(realEigenvalues[component])
      : 0;
  const pointCount = distances.length;
  return range(pointCount).map((index) => ({
    x: getCoordinate(index, pointCount - 1),
    y: getCoordinate(index, pointCount - 2),
  }));
}

function createEmbeddingPlot(modelName: string, embeddedSplit: EmbeddedSplit): Chart {
  const allSubjectGroups = [...Map.groupBy(embeddedSplit.sequences, ({ person }) => person).values()];
  const subjectGroups = selectEvenlySpaced(allSubjectGroups, MAX_PLOTTED_SUBJECTS);
  const sequences = subjectGroups.flatMap((group) => selectEvenlySpaced(group, MAX_PLOTTED_SEQUENCES_PER_SUBJECT));
  const points = computeClassicalMds(
    sequences.map((a) =>
      sequences.map((b) => computeMeanPartDistance(a.embedding, b.embedding, embeddedSplit.partCount)),
    ),
  );
  // The axis ranges follow the chart's aspect ratio, so that both axes have the same scale.
  const yLimit = 1.05 * Math.max(...points.flatMap(({ x, y }) => [Math.abs(x) / CHART_ASPECT_RATIO, Math.abs(y)])) || 1;
  return {
    kind: "dots",
    title: `Embeddings: ${modelName}`,
    caption:
      `Sequences of ${subjectGroups.length} subjects, projected by multidimensional scaling of their distances. ` +
      "Each subject should form a cluster.",
    x: { range: [-CHART_ASPECT_RATIO * yLimit, CHART_ASPECT_RATIO * yLimit] },
    y: { range: [-yLimit, yLimit] },
    series: subjectGroups.map(([{ person }]) => ({
      name: person,
      points: points.filter((_, index) => sequences[index].person === person),
    })),
  };
}

/**
 * Selects the subjects on which the student and teachers are compared, within the teachers' sample budget.
 * A subject keeps all its sequences, so that each probe keeps its true matches.
 */
function selectComparedSubjects({ student, maxTeacherSamples }: GaitReportContext, split: GaitEvalSplit): Set<string> {
  const subjectIds = listSubjectIds(split.sequences);
  // The budget counts short training clips, whereas evaluation embeds entire sequences.
  const frameBudget = maxTeacherSamples * student.model.card.input.frames;
  const subjectFraction = frameBudget / (split.sequences.length * TYPICAL_SEQUENCE_FRAMES);
  const subjectCount = Math.max(Math.floor(subjectFraction * subjectIds.length), MIN_COMPARED_SUBJECTS);
  return new Set(selectEvenlySpaced(subjectIds, subjectCount));
}

/** Creates the CMC curves and an embedding plot for the student and each teacher, on the same subjects. */
export async function createReportFigures(
  reportContext: GaitReportContext,
  split: GaitEvalSplit,
  studentResult: EmbeddedSplit & CmcCurve,
  embeddingContext: EmbeddingContext,
): Promise<ReportFigures> {
  const { student, teachers } = reportContext;
  const { hardware } = embeddingContext;
  const subjectIds = selectComparedSubjects(reportContext, split);
  const sequences = split.sequences.filter(({ person }) => subjectIds.has(person));
  const embeddedSplits: EmbeddedSplit[] = [
    { ...studentResult, sequences: studentResult.sequences.filter(({ person }) => subjectIds.has(person)) },
  ];
  const embedSubset = (predictor: Predictor<GaitCard>): Promise<EmbeddedSplit> =>
    embedSplit(predictor, { ...split, sequences }, embeddingContext);
  for (const { model } of teachers) {
    embeddedSplits.push(
      await memoizeTeacherPredictions(model, sequences, () => withPredictor(model, hardware, embedSubset)),
    );
  }

  const totalSubjectCount = listSubjectIds(split.sequences).length;
  const isFullSplit = subjectIds.size === totalSubjectCount;
  const modelScores = embeddedSplits.map((embeddedSplit, index) =>
    index === 0 && isFullSplit
      ? studentResult
      : computeRetrievalMetrics(split, embeddedSplit.sequences, embeddedSplit.partCount, hardware.device),
  );
  const subsetDescription =
    describeSubset(subjectIds.size, totalSubjectCount, split.name, "subjects") +
    (isFullSplit ? "" : " (a smaller gallery gives higher accuracy)");
  const modelNames = [student, ...teachers].map(({ name }) => name);
  const ranks = range(MAX_CMC_RANK).map((index) => index + 1);
  const cmcChart: Chart = {
    kind: "lines",
    title: "CMC curves",
    caption: `On ${subsetDescription}.`,
    x: { name: "rank" },
    y: { name: "Rank-k accuracy (%)", range: [0, 100] },
    series: modelNames.map((name, index) => ({
      name,
      points: ranks.map((rank) => ({ x: rank, y: modelScores[index].getRankAccuracy(rank) })),
    })),
  };
  const embeddingPlots = modelNames.map((name, index) => createEmbeddingPlot(name, embeddedSplits[index]));
  return {
    metric: "rank1",
    basis: subsetDescription,
    scores: modelScores.map((scores) => scores.getRankAccuracy(1)),
    exhibits: [cmcChart, ...embeddingPlots],
  };
}
