// Matches the parts of two gait models by the horizontal strip of the body that each part describes.

import { range } from "../../core/math.js";
import type { TeacherModel } from "../../models/model-file.js";
import { PYRAMID_PART_COUNTS } from "./models/gaitset.js";

/** A strip's rows, as fractions of the body's height from its top. */
interface BodyRegion {
  readonly top: number;
  readonly bottom: number;
}

/** Lists the region of each part. GaitSet and GaitGL have two branches that each cover the whole body. */
function listPartRegions({ card: { architecture }, graph }: TeacherModel): BodyRegion[] {
  const partCount = graph.embeddings.shape[2];
  let stripCounts = [partCount];
  if (architecture.startsWith("gaitset")) stripCounts = [...PYRAMID_PART_COUNTS, ...PYRAMID_PART_COUNTS];
  if (architecture.startsWith("gaitgl")) stripCounts = [partCount / 2, partCount / 2];
  return stripCounts.flatMap((count) =>
    range(count).map((index) => ({ top: index / count, bottom: (index + 1) / count })),
  );
}

function computeRegionIou(a: BodyRegion, b: BodyRegion): number {
  const intersection = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
  return intersection / (Math.max(a.bottom, b.bottom) - Math.min(a.top, b.top));
}

/**
 * Returns, for each part of `student`, the index of the teacher's part whose region has the highest IoU with it. A tie
 * selects the last, which in GaitSet is the global branch. Returns undefined if both models have the same parts.
 */
export function matchPartsByRegion(student: TeacherModel, teacher: TeacherModel): number[] | undefined {
  const [studentRegions, teacherRegions] = [student, teacher].map(listPartRegions);
  if (JSON.stringify(studentRegions) === JSON.stringify(teacherRegions)) return undefined;
  return studentRegions.map((studentRegion) => {
    const ious = teacherRegions.map((teacherRegion) => computeRegionIou(studentRegion, teacherRegion));
    return ious.lastIndexOf(Math.max(...ious));
  });
}
