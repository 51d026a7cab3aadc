// Skeleton maps for SkeletonGait++: reading keypoints, imputing missing joints, and rendering heatmaps.

import * as z from "zod";
import { chunk } from "../../../core/collections.js";
import { UserError } from "../../../core/errors.js";
import { boundingBox } from "../../../core/geometry.js";
import { areaFilter, resizePlane, sliceColumns, trimBlankRows } from "../../../core/image.js";
import { clamp, mean, sum } from "../../../core/math.js";
import { isSameShape, type NdArray, type Shape, unstackArray } from "../../../core/ndarray.js";
import { validateWithSchema } from "../../../core/validate.js";
import { toFloat64 } from "../../../formats/arrays.js";
import { readJson } from "../../../formats/text.js";
import { ALIGNED_SILHOUETTE_SIZE } from "../../../runtime/gait/silhouettes.js";
import { type Keypoint, SKELETONS } from "../../../runtime/pose/skeleton.js";
import { createShapeError, getOrComputeFrames, isPickleName, readPickledFrames, toGrayBytes } from "./files.js";

/** One frame's COCO keypoints, flattened: x, y and score for each joint. A coordinate of 0 is missing. */
type KeypointRow = readonly number[];
/** One frame's COCO keypoints, with null for a missing joint. */
type Pose = readonly (Keypoint | null)[];
type Segment = readonly [start: Keypoint | null, end: Keypoint | null];

const JOINT_COUNT = SKELETONS.coco.joints.length;
const KEYPOINTS_SHAPE = [JOINT_COUNT, 3];
const HEATMAPS_SHAPE = [2, ALIGNED_SILHOUETTE_SIZE.height, ALIGNED_SILHOUETTE_SIZE.width];
const IMPUTATION_NEIGHBOR_COUNT = 4;

// Skeleton maps are rendered on a square canvas and then resized. These lengths are in canvas pixels.
const CANVAS_SIZE = 128;
const CANVAS_CENTER = CANVAS_SIZE / 2;
const BODY_HEIGHT = 85;
const SIGMA = 8;

const LEFT_HIP = 11;
const RIGHT_HIP = 12;
/** Chains of COCO joint indices. Unlike in a pose overlay, the shoulders connect to the nose and not to each other. */
const JOINT_CHAINS = [
  [3, 1, 0, 2, 4],
  [9, 7, 5, 0, 6, 8, 10],
  [15, 13, 11, 12, 14, 16],
  [5, 11],
  [6, 12],
];
const LIMBS = JOINT_CHAINS.flatMap((chain) => chain.slice(1).map((joint, index) => [chain[index], joint]));

// JavaScript and pandas serialize NaN as null.
const valueSchema = z.number().nullable();
const jointSchema = z.tuple([valueSchema, valueSchema, valueSchema], "expected [x, y, score]");
const frameSchema = z
  .array(jointSchema, "expected a list of joints")
  .length(JOINT_COUNT, `expected COCO's ${JOINT_COUNT} joints`);
const keypointsFileSchema = z.array(frameSchema, `expected nested arrays [frames][${JOINT_COUNT}][x, y, score]`);

async function readKeypointsJson(path: string): Promise<KeypointRow[]> {
  const frames = validateWithSchema(keypointsFileSchema, await readJson(path), path);
  return frames.map((joints) => joints.flat().map((value) => value ?? 0));
}

/** Flattens a NumPy frame [17, 3], in which NaN also denotes a missing value. */
function toKeypointRow(frame: NdArray): KeypointRow {
  return Array.from(toFloat64(frame), (value) => (Number.isFinite(value) ? value : 0));
}

function isCoordinateColumn(column: number): boolean {
  return column % 3 !== 2;
}

/** Computes the root mean square difference over the coordinates present in both rows, or NaN if there are none. */
function computeRowDistance(a: KeypointRow, b: KeypointRow): number {
  let sumOfSquares = 0;
  let coordinateCount = 0;
  for (let column = 0; column < a.length; column++) {
    if (!isCoordinateColumn(column) || a[column] === 0 || b[column] === 0) continue;
    sumOfSquares += (a[column] - b[column]) ** 2;
    coordinateCount++;
  }
  return Math.sqrt(sumOfSquares / coordinateCount);
}

/** Fills each missing coordinate from the nearest rows that have it, weighted as in scikit-learn's KNNImputer. */
function imputeRow(row: KeypointRow, rows: readonly KeypointRow[]): KeypointRow {
  if (row.every((value, column) => value !== 0 || !isCoordinateColumn(column))) return row;
  const rowsByDistance = rows
    .map((values) => ({ values, distance: computeRowDistance(row, values) }))
    .filter(({ distance }) => !Number.isNaN(distance))
    .sort((a, b) => a.distance - b.distance);
  return row.map((value, column) => {
    if (value !== 0 || !isCoordinateColumn(column)) return value;
    const neighbors = rowsByDistance.filter(({ values }) => values[column] !== 0).slice(0, IMPUTATION_NEIGHBOR_COUNT);
    const exactMatches = neighbors.filter(({ distance }) => distance === 0);
    if (exactMatches.length > 0) return mean(exactMatches.map(({ values }) => values[column]));
    const weightedSum = sum(neighbors.map(({ values, distance }) => values[column] / distance));
    return weightedSum / sum(neighbors.map(({ distance }) => 1 / distance));
  });
}

/** Converts rows to poses and imputes missing coordinates. A joint that cannot be imputed from any frame is null. */
export function imputePoses(rows: readonly KeypointRow[]): Pose[] {
  return rows.map((row) =>
    chunk(imputeRow(row, rows), 3).map(([x, y, score]) => (Number.isNaN(x + y) ? null : { x, y, score })),
  );
}

/** Centers the mid-hip on the canvas and scales the body to BODY_HEIGHT. If a hip is missing, every joint is null. */
function normalizePose(pose: Pose): Pose {
  const leftHip = pose[LEFT_HIP];
  const rightHip = pose[RIGHT_HIP];
  const scale = BODY_HEIGHT / boundingBox(pose.filter((joint) => joint !== null)).height;
  if (!leftHip || !rightHip || !Number.isFinite(scale)) return pose.map(() => null);
  const toCanvas = (joint: Keypoint, axis: "x" | "y"): number =>
    CANVAS_CENTER + scale * (joint[axis] - (leftHip[axis] + rightHip[axis]) / 2);
  return pose.map((joint) => joint && { ...joint, x: toCanvas(joint, "x"), y: toCanvas(joint, "y") });
}

/** Computes the inclusive range of canvas pixels within 3σ of the interval between two coordinates. */
function computeGaussianSupport(a: number, b: number): [first: number, last: number] {
  const first = Math.trunc(Math.min(a, b) - 3 * SIGMA);
  const last = Math.trunc(Math.max(a, b) + 3 * SIGMA);
  return [Math.max(first, 0), Math.min(last, CANVAS_SIZE - 1)];
}

/** Raises each pixel to a Gaussian of its distance from a segment. The lower endpoint score sets the peak. */
function drawGaussianSegment(canvas: Float32Array, start: Keypoint, end: Keypoint): void {
  const peak = 255 * Math.min(start.score, end.score);
  const dx = end.x - start.x;
  const dy = end.y - start.y;
  const squaredLength = dx * dx + dy * dy || 1;
  const [left, right] = computeGaussianSupport(start.x, end.x);
  const [top, bottom] = computeGaussianSupport(start.y, end.y);
  for (let y = top; y <= bottom; y++) {
    for (let x = left; x <= right; x++) {
      const projection = clamp(((x - start.x) * dx + (y - start.y) * dy) / squaredLength, 0, 1);
      const squaredDistance = (x - start.x - projection * dx) ** 2 + (y - start.y - projection * dy) ** 2;
      const intensity = peak * Math.exp(-squaredDistance / (2 * SIGMA ** 2));
      if (intensity > canvas[y * CANVAS_SIZE + x]) canvas[y * CANVAS_SIZE + x] = intensity;
    }
  }
}

/** Renders `segments`, crops to their nonzero rows and about as many central columns, and resizes to [64, 64]. */
function renderSegments(segments: readonly Segment[]): Uint8Array {
  const canvas = new Float32Array(CANVAS_SIZE * CANVAS_SIZE);
  for (const [start, end] of segments) if (start && end) drawGaussianSegment(canvas, start, end);
  if (canvas.every((intensity) => intensity === 0)) {
    return new Uint8Array(ALIGNED_SILHOUETTE_SIZE.width * ALIGNED_SILHOUETTE_SIZE.height);
  }
  const trimmed = trimBlankRows({ width: CANVAS_SIZE, height: CANVAS_SIZE, data: canvas });
  const halfWidth = Math.floor(trimmed.height / 2);
  const width = Math.min(2 * halfWidth + 1, CANVAS_SIZE);
  const cropped = { width, height: trimmed.height, data: sliceColumns(trimmed, CANVAS_CENTER - halfWidth, width) };
  return resizePlane(cropped, ALIGNED_SILHOUETTE_SIZE, areaFilter);
}

/** Renders SkeletonGait's limb map and joint map of a COCO pose, each [64, 64]. */
export function renderSkeletonMaps(pose: Pose): [limbMap: Uint8Array, jointMap: Uint8Array] {
  const joints = normalizePose(pose);
  return [
    renderSegments(LIMBS.map(([start, end]) => [joints[start], joints[end]])),
    renderSegments(joints.map((joint) => [joint, joint])),
  ];
}

function renderSequenceMaps(path: string, rows: readonly KeypointRow[]): Uint8Array[][] {
  const skeletonMaps = imputePoses(rows).map(renderSkeletonMaps);
  if (skeletonMaps.flat().some((map) => map.some((intensity) => intensity > 0))) return skeletonMaps;
  throw new UserError(`${path}: no frame has a valid skeleton, which requires both hips and scores above 0.`);
}

/** Reads each frame's limb map and joint map, each [64, 64], from a file of heatmaps or of keypoints. */
export async function readSkeletonMaps(path: string, shouldCache: boolean): Promise<Uint8Array[][]> {
  if (!isPickleName(path)) {
    return getOrComputeFrames([path], shouldCache, async () => renderSequenceMaps(path, await readKeypointsJson(path)));
  }
  const frames = await readPickledFrames(path);
  const hasFrameShape = (shape: Shape): boolean => frames.every((frame) => isSameShape(frame.shape, shape));
  if (hasFrameShape(HEATMAPS_SHAPE)) return frames.map((frame) => unstackArray(frame).map(toGrayBytes));
  if (hasFrameShape(KEYPOINTS_SHAPE)) {
    return getOrComputeFrames([path], shouldCache, async () => renderSequenceMaps(path, frames.map(toKeypointRow)));
  }
  throw createShapeError(path, frames, "heatmaps [frames, 2, 64, 64] or keypoints [frames, 17, 3]");
}
