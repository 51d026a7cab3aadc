// ONNX nodes that convert a model's outputs to keypoints [B, K, 3]: x and y in input pixels, and a score from 0 to 1.
// They run at the imported model's opset, so they use only operators that are unchanged since opset 8.

import type { Size } from "../../../core/geometry.js";
import { range } from "../../../core/math.js";
import { createFloat32Array } from "../../../core/ndarray.js";
import type { OnnxBuilder } from "../../../onnx/builder.js";

/** The roles of the values that a model outputs for one keypoint. A "logit" is a score before its sigmoid. */
export const KEYPOINT_VALUES = ["x", "y", "score", "logit", "ignore"] as const;
export type KeypointValue = (typeof KEYPOINT_VALUES)[number];

/** Coordinates span the input from 0 to its size in pixels, from 0 to 1, or from −1 to 1. */
export const KEYPOINT_UNITS = ["pixels", "normalized", "centered"] as const;
export type KeypointUnits = (typeof KEYPOINT_UNITS)[number];

export interface KeypointLayout {
  readonly values: readonly KeypointValue[];
  readonly units: KeypointUnits;
}

/** A candidate with this confidence outranks all that have less. It is Ultralytics' default threshold. */
const MIN_CANDIDATE_CONFIDENCE = 0.25;
/** The distance from the crop's center, as a fraction of its size, that halves a candidate's priority. */
const HALF_PRIORITY_DISTANCE = 0.15;

export function emitVector(onnx: OnnxBuilder, ...values: number[]): string {
  return onnx.constant(createFloat32Array(values));
}

/** Selects `indices` on the last axis of `x` [B, N, C]. */
export function emitColumns(onnx: OnnxBuilder, x: string, indices: readonly number[]): string {
  return onnx.op("Gather", [x, onnx.int64Constant(indices)], { axis: 2 });
}

/** [B, N, C] → [B, N, 1]. */
export function emitRowMax(onnx: OnnxBuilder, x: string): string {
  return onnx.op("GlobalMaxPool", [x]);
}

function emitClampToUnit(onnx: OnnxBuilder, x: string): string {
  return onnx.op("Min", [onnx.op("Relu", [x]), onnx.floatConstant(1)]);
}

/** Converts `rows` [B, K, values] to keypoints. `confidence` [B, 1, 1] is the person's, and multiplies the scores. */
export function emitKeypoints(
  onnx: OnnxBuilder,
  rows: string,
  { values, units }: KeypointLayout,
  { width, height }: Size,
  confidence?: string,
): string {
  const selectValues = (...roles: KeypointValue[]): string =>
    emitColumns(
      onnx,
      rows,
      roles.map((role) => values.indexOf(role)),
    );
  let points = selectValues("x", "y");
  if (units !== "pixels") {
    const [start, span] = units === "centered" ? [-1, 2] : [0, 1];
    points = onnx.op("Sub", [points, onnx.floatConstant(start)]);
    points = onnx.op("Mul", [points, emitVector(onnx, width / span, height / span)]);
  }
  let scores: string;
  if (values.includes("score")) scores = selectValues("score");
  else if (values.includes("logit")) scores = onnx.op("Sigmoid", [selectValues("logit")]);
  else scores = onnx.op("Add", [onnx.op("Mul", [selectValues("x"), onnx.floatConstant(0)]), onnx.floatConstant(1)]);
  if (confidence) scores = onnx.op("Mul", [scores, confidence]);
  return onnx.concat([points, emitClampToUnit(onnx, scores)], 2);
}

/** The people that a multi-person model proposes. Box values are fractions of the input's width and height. */
export interface PersonCandidates {
  readonly count: number;
  /** [B, N, C]: the values to select from. */
  readonly rows: string;
  /** [B, N, 1]. */
  readonly confidences: string;
  /** [B, N, 2]. */
  readonly centers: string;
  /** [B, N, 2]. */
  readonly sizes: string;
}

/**
 * Selects the person whom the crop is of. Among the confident candidates, or all if none is, the priority is the
 * product of the confidence, the box's longer side and its closeness to the center. Returns the person's `row`
 * [B, 1, C] and `confidence` [B, 1, 1].
 */
export function emitPersonSelection(
  onnx: OnnxBuilder,
  { count, rows, confidences, centers, sizes }: PersonCandidates,
): { row: string; confidence: string } {
  const one = onnx.floatConstant(1);
  const offsets = onnx.op("Sub", [centers, onnx.floatConstant(0.5)]);
  const distanceWeights = onnx.constant(createFloat32Array(Array(2).fill(HALF_PRIORITY_DISTANCE ** -2), [2, 1]));
  const squaredDistances = onnx.op("MatMul", [onnx.op("Mul", [offsets, offsets]), distanceWeights]);
  const extents = emitClampToUnit(onnx, emitRowMax(onnx, sizes));
  const fits = onnx.op("Div", [extents, onnx.op("Add", [squaredDistances, one])]);
  const isConfident = onnx.op("Greater", [confidences, onnx.floatConstant(MIN_CANDIDATE_CONFIDENCE)]);
  const priorities = onnx.op("Add", [onnx.op("Mul", [confidences, fits]), onnx.cast(isConfident, "float32")]);
  const bestIndex = onnx.cast(onnx.op("ArgMax", [priorities], { axis: 1 }), "float32");
  // GatherElements requires opset 11, so a one-hot row [B, 1, N] selects the candidate.
  const indexDistances = onnx.op("Abs", [onnx.op("Sub", [onnx.constant(createFloat32Array(range(count))), bestIndex])]);
  const oneHot = onnx.op("Relu", [onnx.op("Sub", [one, indexDistances])]);
  return { row: onnx.op("MatMul", [oneHot, rows]), confidence: onnx.op("MatMul", [oneHot, confidences]) };
}
