// The metadata and the anchor grids of Ultralytics' ONNX exports (YOLOv8, YOLOv10, YOLO11 and YOLO26).

import { computeArea, type Size } from "../../core/geometry.js";
import { sum } from "../../core/math.js";

/** The metadata properties of an export. A tool that rewrites the file may have removed them. */
export interface UltralyticsMetadata {
  /** Such as "detect", "pose" or "segment". */
  readonly task: string;
  readonly classNames: readonly string[];
  readonly inputSize?: Size;
  /** Whether the output has one row for each detection, and not a column for each anchor. */
  readonly isEndToEnd: boolean;
  /** The batch size over which the NMS loop was unrolled. The outputs for further samples are zero. */
  readonly nmsBatchSize?: number;
  /** The number of keypoints, and of values for each: x, y and, if there are 3, visibility. */
  readonly keypointShape?: readonly number[];
  /** The keypoint names of the first class. */
  readonly keypointNames?: string[];
}

/** The feature map strides of the usual head, and of the P6 and P2 variants. */
const STRIDE_SETS = [
  [8, 16, 32],
  [8, 16, 32, 64],
  [4, 8, 16, 32],
];

/** Returns the strides of the YOLO head that has `anchorCount` grid cells at `inputSize`, if there is one. */
export function findAnchorStrides(anchorCount: number, inputSize: Size): readonly number[] | undefined {
  return STRIDE_SETS.find(
    (strides) => sum(strides.map((stride) => computeArea(inputSize) / stride ** 2)) === anchorCount,
  );
}

/** Returns the string literals in the `repr` of a Python value. */
function parsePythonStrings(text: string): string[] {
  return [...text.matchAll(/'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"/g)].map((match) => match[1] ?? match[2]);
}

/** Parses the values that Ultralytics writes with Python's `str`. Returns undefined for another program's metadata. */
export function parseUltralyticsMetadata(metadata: Readonly<Record<string, string>>): UltralyticsMetadata | undefined {
  const { task, names, imgsz, args = "", end2end, batch, kpt_shape, kpt_names } = metadata;
  if (!task || !names) return undefined;
  const [height, width] = imgsz?.match(/\d+/g)?.map(Number) ?? [];
  const hasNms = /'nms': True/.test(args);
  return {
    task,
    classNames: parsePythonStrings(names),
    inputSize: height && width ? { height, width } : undefined,
    isEndToEnd: hasNms || end2end === "True",
    nmsBatchSize: hasNms ? Number(batch) || 1 : undefined,
    keypointShape: kpt_shape?.match(/\d+/g)?.map(Number),
    keypointNames: kpt_names ? parsePythonStrings(kpt_names.split(/\]\s*[,}]/)[0]) : undefined,
  };
}
