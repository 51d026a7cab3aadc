// Identifies, validates and decodes the outputs of YOLO detectors.

import { type PersonBox, type Rectangle, type Size, toRectangle } from "../../core/geometry.js";
import { mean, range } from "../../core/math.js";
import type { NdArray } from "../../core/ndarray.js";
import { findAnchorStrides, type UltralyticsMetadata } from "./ultralytics.js";

interface DecodingContext {
  readonly inputSize: Size;
  readonly personClass: number;
  /** `reason` is a clause that says what is wrong with the output. */
  throwInvalidOutput(reason: string): never;
}

export interface DetectorFormat {
  /** The name in error messages. */
  readonly name: string;
  /** The channel order of the input, and the value of a white pixel. */
  readonly pixels: { readonly channels: "rgb" | "bgr"; readonly range: 1 | 255 };
  /** Returns the people that reach `SCORE_THRESHOLD`, in input pixels and before NMS. */
  decode(output: NdArray<Float32Array>, context: DecodingContext): Required<PersonBox>[];
}

/** Returns one value of every candidate. Columns 0 to 3 are the box. */
type ColumnReader = (column: number) => Float32Array;

const SCORE_THRESHOLD = 0.35;
/** A quantized probability can be this far outside [0, 1]. */
const PROBABILITY_TOLERANCE = 0.1;
/** The logarithm of a box's size in grid cells stays below this, and the size in pixels of some box exceeds it. */
const MAX_LOG_SIZE = 10;
const ULTRALYTICS_PIXELS = { channels: "rgb", range: 1 } as const;

/** The values of a candidate in an export with COCO's classes or keypoints, which identify it without metadata. */
const ANCHOR_COLUMN_COUNTS = [4 + 1, 4 + 80, 4 + 1 + 3 * 17];
const END_TO_END_COLUMN_COUNTS = [6, 6 + 3 * 17];
const YOLOV5_ANCHORS_PER_CELL = 3;

/** `candidateAxis` is 1 for an output [1, candidates, columns], and 2 for [1, columns, candidates]. */
function createColumnReader(
  { data, shape }: NdArray<Float32Array>,
  candidateAxis: 1 | 2,
  { throwInvalidOutput }: DecodingContext,
): ColumnReader {
  const [candidateStride, columnStride] = candidateAxis === 1 ? [shape[2], 1] : [1, shape[2]];
  return (column) => {
    const values = new Float32Array(shape[candidateAxis]);
    for (let index = 0; index < values.length; index++)
      values[index] = data[index * candidateStride + column * columnStride];
    return values.some(Number.isNaN) ? throwInvalidOutput("its values include NaN") : values;
  };
}

/** Applies the sigmoid if `scores` are logits. Most candidates are background, whose logits are negative. */
function toProbabilities(scores: Float32Array, { throwInvalidOutput }: DecodingContext): Float32Array {
  if (scores.some((score) => score < -PROBABILITY_TOLERANCE)) return scores.map((logit) => 1 / (1 + Math.exp(-logit)));
  const excessiveScore = scores.find((score) => score > 1 + PROBABILITY_TOLERANCE);
  if (excessiveScore === undefined) return scores;
  return throwInvalidOutput(
    `its scores reach ${excessiveScore.toPrecision(3)}, and are neither probabilities nor logits`,
  );
}

function selectConfidentBoxes(scores: Float32Array, getBox: (index: number) => Rectangle): Required<PersonBox>[] {
  const boxes: Required<PersonBox>[] = [];
  scores.forEach((score, index) => {
    if (score >= SCORE_THRESHOLD) boxes.push({ ...getBox(index), score: Math.min(score, 1) });
  });
  return boxes;
}

const hasPixelSizes = ([, , widths, heights]: readonly Float32Array[]): boolean =>
  [widths, heights].some((sizes) => sizes.some((size) => size > MAX_LOG_SIZE));

/** Decodes `boxColumns` that are in pixels: left, top, right and bottom if `hasCorners`, otherwise center and size. */
function decodePixelBoxes(
  boxColumns: readonly Float32Array[],
  scores: Float32Array,
  hasCorners: boolean,
  { throwInvalidOutput }: DecodingContext,
): Required<PersonBox>[] {
  const boxes = selectConfidentBoxes(scores, (index) => {
    const [x, y, third, fourth] = boxColumns.map((column) => column[index]);
    if (hasCorners) return { x, y, width: third - x, height: fourth - y };
    return toRectangle({ center: { x, y }, width: third, height: fourth });
  });
  if (boxes.length > 0 && !hasPixelSizes(boxColumns)) throwInvalidOutput("its boxes are not in pixels");
  if (boxes.some(({ width, height }) => width < 0 || height < 0)) throwInvalidOutput("a box has a negative size");
  return boxes;
}

/** Decodes a box for each anchor. With centers and sizes, the boxes near the right edge have a size below their x. */
function decodeAnchorBoxes(
  boxColumns: readonly Float32Array[],
  scores: Float32Array,
  context: DecodingContext,
): Required<PersonBox>[] {
  const hasCorners = [0, 1].every((axis) =>
    boxColumns[axis].every((start, index) => boxColumns[axis + 2][index] > start),
  );
  return decodePixelBoxes(boxColumns, scores, hasCorners, context);
}

/** Returns the grid cell of `anchor`. Anchors are ordered by stride, then by row. */
function locateAnchor(
  anchor: number,
  strides: readonly number[],
  inputSize: Size,
): { column: number; row: number; stride: number } {
  const [stride, ...coarserStrides] = strides;
  const columnCount = inputSize.width / stride;
  const cellCount = (columnCount * inputSize.height) / stride;
  if (anchor >= cellCount) return locateAnchor(anchor - cellCount, coarserStrides, inputSize);
  return { column: anchor % columnCount, row: Math.floor(anchor / columnCount), stride };
}

/** Decodes `boxColumns` that hold the center's offset from the anchor and the log size, both in grid cells. */
function decodeGridBoxes(
  boxColumns: readonly Float32Array[],
  scores: Float32Array,
  strides: readonly number[],
  { inputSize, throwInvalidOutput }: DecodingContext,
): Required<PersonBox>[] {
  // Offsets do not increase along a row of the finest grid, but centers that are normalized to [0, 1] do.
  const firstRow = boxColumns[0].subarray(0, inputSize.width / strides[0]);
  const errors = Array.from(firstRow, (x, column) => Math.abs(x - (column + 0.5) / firstRow.length));
  if (mean(errors) < 0.1) throwInvalidOutput("its boxes are normalized to the range 0 to 1");
  return selectConfidentBoxes(scores, (anchor) => {
    const { column, row, stride } = locateAnchor(anchor, strides, inputSize);
    const [dx, dy, logWidth, logHeight] = boxColumns.map((values) => values[anchor]);
    const center = { x: (column + dx) * stride, y: (row + dy) * stride };
    return toRectangle({ center, width: Math.exp(logWidth) * stride, height: Math.exp(logHeight) * stride });
  });
}

/** Multiplies the objectness in column 4 by the person's class score. */
function readObjectScores(readColumn: ColumnReader, context: DecodingContext): Float32Array {
  const classScores = toProbabilities(readColumn(5 + context.personClass), context);
  return toProbabilities(readColumn(4), context).map((objectness, index) => objectness * classScores[index]);
}

/** [1, anchors, 5 + classes]. With `--decode_in_inference`, the boxes are in pixels. */
function createYoloxFormat(strides: readonly number[]): DetectorFormat {
  return {
    name: "YOLOX",
    pixels: { channels: "bgr", range: 255 },
    decode(output, context) {
      const readColumn = createColumnReader(output, 1, context);
      const boxColumns = range(4).map(readColumn);
      const scores = readObjectScores(readColumn, context);
      if (hasPixelSizes(boxColumns)) return decodeAnchorBoxes(boxColumns, scores, context);
      return decodeGridBoxes(boxColumns, scores, strides, context);
    },
  };
}

/** [1, 3 × grid cells, 5 + classes]. */
const YOLOV5_FORMAT: DetectorFormat = {
  name: "YOLOv5",
  pixels: ULTRALYTICS_PIXELS,
  decode(output, context) {
    const readColumn = createColumnReader(output, 1, context);
    return decodeAnchorBoxes(range(4).map(readColumn), readObjectScores(readColumn, context), context);
  },
};

/** [1, 4 + classes + any keypoints or mask coefficients, anchors], or its transpose if `anchorAxis` is 1. */
function createUltralyticsFormat(anchorAxis: 1 | 2): DetectorFormat {
  return {
    name: "an Ultralytics export",
    pixels: ULTRALYTICS_PIXELS,
    decode(output, context) {
      const readColumn = createColumnReader(output, anchorAxis, context);
      const scores = toProbabilities(readColumn(4 + context.personClass), context);
      return decodeAnchorBoxes(range(4).map(readColumn), scores, context);
    },
  };
}

/** [1, detections, 6 + any keypoints or mask coefficients]: left, top, right, bottom, score and class index. */
const END_TO_END_FORMAT: DetectorFormat = {
  name: "an end-to-end Ultralytics export",
  pixels: ULTRALYTICS_PIXELS,
  decode(output, context) {
    const readColumn = createColumnReader(output, 1, context);
    const classIndices = readColumn(5);
    if (!classIndices.every(Number.isInteger)) context.throwInvalidOutput("its sixth value is not a class index");
    const scores = toProbabilities(readColumn(4), context).map((score, index) =>
      classIndices[index] === context.personClass ? score : 0,
    );
    return decodePixelBoxes(range(4).map(readColumn), scores, true, context);
  },
};

/** Returns the format of an output of this `shape`, if it is a detector's. */
export function findDetectorFormat(
  shape: readonly number[],
  inputSize: Size,
  metadata?: UltralyticsMetadata,
): DetectorFormat | undefined {
  const [, rowCount, columnCount] = shape;
  if (shape.length !== 3 || columnCount < 5) return undefined;
  if (metadata?.isEndToEnd && columnCount > 5) return END_TO_END_FORMAT;
  if (rowCount >= 5 && findAnchorStrides(columnCount, inputSize)) return createUltralyticsFormat(2);
  const strides = findAnchorStrides(rowCount, inputSize);
  if (strides) {
    return metadata || ANCHOR_COLUMN_COUNTS.includes(columnCount)
      ? createUltralyticsFormat(1)
      : createYoloxFormat(strides);
  }
  if (columnCount > 5 && findAnchorStrides(rowCount / YOLOV5_ANCHORS_PER_CELL, inputSize)) return YOLOV5_FORMAT;
  return END_TO_END_COLUMN_COUNTS.includes(columnCount) ? END_TO_END_FORMAT : undefined;
}
