import type { ModelCard } from "../core/card.js";
import type { Pixels } from "../core/image.js";
import { range } from "../core/math.js";
import type { GridImage, ReportFigure } from "../core/report-data.js";
import { fromPixels } from "../media/canvas.js";
import type { TeacherModel } from "../models/model-file.js";
import type { Hardware } from "../torch/device.js";
import type { Recipe, ResolvedRecipe } from "./recipe.js";

/** A model, with its name in the report. */
export interface ReportModel<Card extends ModelCard = ModelCard> {
  readonly name: string;
  readonly model: TeacherModel<Card>;
}

/** The models that a report's figures show. */
export interface ReportContext<R extends Recipe = Recipe, Card extends ModelCard = ModelCard> {
  readonly recipe: ResolvedRecipe<R>;
  /** The model that was evaluated. */
  readonly student: ReportModel<Card>;
  readonly teachers: readonly ReportModel<Card>[];
  /** The approximate number of samples on which each teacher may be run. */
  readonly maxTeacherSamples: number;
  readonly hardware: Hardware;
}

/** A task's contribution to findings.json, which stores the keys `metric`, `basis` and `exhibits`. */
export interface ReportFigures {
  /** The student's score, then each teacher's, all on the same samples. Undefined if a teacher cannot be evaluated. */
  readonly scores: readonly (number | undefined)[];
  readonly metric: string;
  /** A description of those samples. */
  readonly basis: string;
  readonly exhibits: ReportFigure[];
}

export function selectEvenlySpaced<T>(items: readonly T[], maxCount: number): T[] {
  const count = Math.min(maxCount, items.length);
  return range(count).map((index) => items[Math.floor((index * items.length) / count)]);
}

/** Returns a phrase such as "all 90 test clips" or "30 of the 90 test clips". */
export function describeSubset(subsetCount: number, totalCount: number, split: string, sampleNoun: string): string {
  const quantifier = subsetCount < totalCount ? `${subsetCount} of the` : "all";
  return `${quantifier} ${totalCount} ${split === "all" ? "" : `${split} `}${sampleNoun}`;
}

const predictionsByTeacher = new WeakMap<TeacherModel, Map<string, Promise<unknown>>>();

/** Calls `predict` once for each `teacher` and `cacheKey`, because students that share a teacher request the same. */
export function memoizeTeacherPredictions<T>(
  teacher: TeacherModel,
  cacheKey: readonly unknown[],
  predict: () => Promise<T>,
): Promise<T> {
  const predictions = predictionsByTeacher.getOrInsert(teacher, new Map());
  return predictions.getOrInsertComputed(JSON.stringify(cacheKey), predict) as Promise<T>;
}

export async function encodeReportImage(pixels: Pixels): Promise<GridImage> {
  const jpeg = await fromPixels(pixels).jpeg({ quality: 85 }).toBuffer();
  return { jpeg: jpeg.toString("base64"), width: pixels.width, height: pixels.height };
}
