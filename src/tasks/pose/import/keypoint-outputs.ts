// Recognizes the ONNX outputs that hold keypoint coordinates, and describes their conversion.

import type { Normalization } from "../../../core/card.js";
import { UserError } from "../../../core/errors.js";
import type { Size } from "../../../core/geometry.js";
import { range, sum } from "../../../core/math.js";
import { arePlaceholderNames } from "../../../core/names.js";
import { countElements, formatShape } from "../../../core/ndarray.js";
import type { OnnxBuilder } from "../../../onnx/builder.js";
import type { OnnxImportSpec, ProbedOutput } from "../../../onnx/import/wrapper.js";
import { findAnchorStrides, type UltralyticsMetadata } from "../../../runtime/detection/ultralytics.js";
import { SKELETONS } from "../../../runtime/pose/skeleton.js";
import { HEATMAP_STRIDE } from "../models/head.js";
import {
  emitColumns,
  emitKeypoints,
  emitPersonSelection,
  emitRowMax,
  emitVector,
  type KeypointLayout,
  type KeypointValue,
  type PersonCandidates,
} from "./keypoint-nodes.js";

export interface KeypointConversion extends Pick<OnnxImportSpec, "emitPostprocessing"> {
  readonly jointCount: number;
  /** A built-in skeleton's name or the joint names, if the format or the file determines them. */
  readonly skeleton?: string | string[];
  /** The input normalization, if the format determines it. */
  readonly normalization?: Normalization;
}

/** RGB from 0 to 1. */
const UNIT_RANGE_RGB = { channels: "rgb", mean: [0, 0, 0], std: [1, 1, 1] } as const;
/** RGB from 0 to 255. */
const BYTE_RANGE_RGB = { ...UNIT_RANGE_RGB, std: [1 / 255, 1 / 255, 1 / 255] } as const;

const COCO_JOINT_COUNT = SKELETONS.coco.joints.length;
const MOVENET_LAYOUT = { values: ["y", "x", "score"], units: "normalized" } as const;
const MOVENET_MULTIPOSE_SHAPE = [6, 3 * COCO_JOINT_COUNT + 5];

const MEDIAPIPE_LAYOUT = { values: ["x", "y", "ignore", "logit", "ignore"], units: "pixels" } as const;
/** The model outputs 6 auxiliary points after the 33 landmarks. */
const MEDIAPIPE_POINT_COUNT = 39;
const MEDIAPIPE_JOINTS = [
  "nose left_eye_inner left_eye left_eye_outer right_eye_inner right_eye right_eye_outer",
  "left_ear right_ear mouth_left mouth_right",
  "shoulder elbow wrist pinky index thumb hip knee ankle heel foot_index".replace(/\w+/g, "left_$& right_$&"),
].flatMap((names) => names.split(" "));

/** Whether `rowCount` × `columnCount` has the aspect ratio of the input size, to within one row. */
export function hasInputAspectRatio({ width, height }: Size, rowCount: number, columnCount: number): boolean {
  return columnCount > 1 && Math.abs((columnCount * height) / width - rowCount) < 1;
}

function findOutputByShape(outputs: readonly ProbedOutput[], sampleShape: readonly number[]): ProbedOutput | undefined {
  return outputs.find(({ shape }) => String(shape.slice(1)) === String(sampleShape));
}

/** Converts two opposite box corners, each [B, N, 2], to centers and sizes. */
function emitCenterBoxes(onnx: OnnxBuilder, start: string, end: string): Pick<PersonCandidates, "centers" | "sizes"> {
  const centers = onnx.op("Mul", [onnx.op("Add", [start, end]), onnx.floatConstant(0.5)]);
  return { centers, sizes: onnx.op("Sub", [end, start]) };
}

/** MoveNet SinglePose outputs [B, 1, 17, 3]. Scaled with no half-pixel shift, its mean x error on LSP is under 0.1 px. */
function findMoveNetOutput(outputs: readonly ProbedOutput[], inputSize: Size): KeypointConversion | undefined {
  const output = findOutputByShape(outputs, [1, COCO_JOINT_COUNT, 3]);
  return (
    output && {
      jointCount: COCO_JOINT_COUNT,
      skeleton: "coco",
      normalization: BYTE_RANGE_RGB,
      emitPostprocessing: (onnx, getValue) =>
        emitKeypoints(onnx, onnx.reshape(getValue(output), [0, -1, 3]), MOVENET_LAYOUT, inputSize),
    }
  );
}

/** MoveNet MultiPose outputs [B, 6, 56]: for each person, the keypoints, then top, left, bottom, right and a score. */
function findMoveNetMultiPoseOutput(outputs: readonly ProbedOutput[], inputSize: Size): KeypointConversion | undefined {
  const output = findOutputByShape(outputs, MOVENET_MULTIPOSE_SHAPE);
  if (!output) return undefined;
  const boxStart = 3 * COCO_JOINT_COUNT;
  return {
    jointCount: COCO_JOINT_COUNT,
    skeleton: "coco",
    normalization: BYTE_RANGE_RGB,
    emitPostprocessing(onnx, getValue) {
      const people = getValue(output);
      const select = (...offsets: number[]): string =>
        emitColumns(
          onnx,
          people,
          offsets.map((offset) => boxStart + offset),
        );
      const { row } = emitPersonSelection(onnx, {
        count: output.shape[1],
        rows: emitColumns(onnx, people, range(boxStart)),
        confidences: select(4),
        ...emitCenterBoxes(onnx, select(1, 0), select(3, 2)),
      });
      return emitKeypoints(onnx, onnx.reshape(row, [0, -1, 3]), MOVENET_LAYOUT, inputSize);
    },
  };
}

/** MediaPipe's pose landmark model outputs [B, 195], and the probability [B, 1] that the crop contains a person. */
function findMediaPipeOutput(outputs: readonly ProbedOutput[], inputSize: Size): KeypointConversion | undefined {
  const valueCount = MEDIAPIPE_LAYOUT.values.length;
  const landmarks = findOutputByShape(outputs, [MEDIAPIPE_POINT_COUNT * valueCount]);
  const presence = findOutputByShape(outputs, [1]);
  if (!landmarks || !presence) return undefined;
  return {
    jointCount: MEDIAPIPE_JOINTS.length,
    skeleton: MEDIAPIPE_JOINTS,
    normalization: UNIT_RANGE_RGB,
    emitPostprocessing(onnx, getValue) {
      const points = onnx.reshape(getValue(landmarks), [0, -1, valueCount]);
      const rows = onnx.op("Gather", [points, onnx.int64Constant(range(MEDIAPIPE_JOINTS.length))], { axis: 1 });
      return emitKeypoints(onnx, rows, MEDIAPIPE_LAYOUT, inputSize, onnx.reshape(getValue(presence), [0, 1, 1]));
    },
  };
}

/** Returns the names in the metadata or, for a model of people with 17 keypoints, COCO's. */
function findUltralyticsSkeleton(jointCount: number, metadata?: UltralyticsMetadata): KeypointConversion["skeleton"] {
  const { keypointNames = [], classNames = ["person"] } = metadata ?? {};
  if (keypointNames.length === jointCount && !arePlaceholderNames(keypointNames)) return keypointNames;
  return jointCount === COCO_JOINT_COUNT && /^person$/i.test(String(classNames)) ? "coco" : undefined;
}

/**
 * Ultralytics' pose models output [B, 4 + classes + keypoint values, anchors], with boxes as center and size. An
 * end-to-end export outputs [B, detections, 6 + keypoint values]: left, top, right, bottom, score and class index.
 */
function findUltralyticsOutput(
  outputs: readonly ProbedOutput[],
  inputSize: Size,
  metadata?: UltralyticsMetadata,
): KeypointConversion | undefined {
  const [output] = outputs;
  if (output?.shape.length !== 3 || (outputs.length > 1 && !metadata)) return undefined;
  const hasAnchors = findAnchorStrides(output.shape[2], inputSize) !== undefined;
  const [count, columnCount] = hasAnchors ? [output.shape[2], output.shape[1]] : output.shape.slice(1);
  const classCount = metadata?.classNames.length ?? 1;
  const keypointStart = hasAnchors ? 4 + classCount : 6;
  // Without metadata, a grid of anchors identifies the format. An end-to-end output does so only with COCO's joints.
  const [jointCount, valueCount] = metadata?.keypointShape ?? [
    hasAnchors ? Math.ceil((columnCount - keypointStart) / 3) : COCO_JOINT_COUNT,
    3,
  ];
  if (jointCount < 1 || keypointStart + jointCount * valueCount !== columnCount) return undefined;
  const layout = { values: (["x", "y", "score"] as const).slice(0, valueCount), units: "pixels" } as const;
  return {
    jointCount,
    skeleton: findUltralyticsSkeleton(jointCount, metadata),
    normalization: UNIT_RANGE_RGB,
    emitPostprocessing(onnx, getValue) {
      const people = hasAnchors ? onnx.transpose(getValue(output), 0, 2, 1) : getValue(output);
      const select = (start: number, length: number): string =>
        emitColumns(
          onnx,
          people,
          range(length).map((offset) => start + offset),
        );
      const [first, second] = [0, 2].map((start) =>
        onnx.op("Div", [select(start, 2), emitVector(onnx, inputSize.width, inputSize.height)]),
      );
      const { row, confidence } = emitPersonSelection(onnx, {
        count,
        rows: select(keypointStart, jointCount * valueCount),
        confidences: emitRowMax(onnx, select(4, hasAnchors ? classCount : 1)),
        ...(hasAnchors ? { centers: first, sizes: second } : emitCenterBoxes(onnx, first, second)),
      });
      // Keypoint visibility is trained only on people, so it is also high for a crop without one.
      return emitKeypoints(onnx, onnx.reshape(row, [0, -1, valueCount]), layout, inputSize, confidence);
    },
  };
}

/** SimCC models, such as RTMPose, output scores [B, K, bins] for x and for y. A keypoint has the lower maximum. */
function findSimccOutputs(outputs: readonly ProbedOutput[], inputSize: Size): KeypointConversion | undefined {
  const candidates = outputs.filter(({ shape }) => shape.length === 3);
  if (candidates.length !== 2 || candidates[0].shape[1] !== candidates[1].shape[1]) return undefined;
  const orderedByName = /(^|[^a-z])y$/i.test(candidates[0].name) ? candidates.toReversed() : candidates;
  const xyOutputs = [orderedByName, orderedByName.toReversed()].find(([x, y]) =>
    hasInputAspectRatio(inputSize, y.shape[2], x.shape[2]),
  );
  if (!xyOutputs || xyOutputs[0].shape[2] < inputSize.width / HEATMAP_STRIDE) return undefined;
  return {
    jointCount: xyOutputs[0].shape[1],
    emitPostprocessing(onnx, getValue) {
      const coordinates = xyOutputs.map((output, axis) => {
        const peakBin = onnx.cast(onnx.op("ArgMax", [getValue(output)], { axis: 2 }), "float32");
        const pixelsPerBin = [inputSize.width, inputSize.height][axis] / output.shape[2];
        return onnx.op("Mul", [peakBin, onnx.floatConstant(pixelsPerBin)]);
      });
      const maxScores = xyOutputs.map((output) => emitRowMax(onnx, getValue(output)));
      const rows = onnx.concat([...coordinates, onnx.op("Min", maxScores)], 2);
      return emitKeypoints(onnx, rows, { values: ["x", "y", "score"], units: "pixels" }, inputSize);
    },
  };
}

/** Finds the outputs of a known format. */
export function findKeypointOutputs(
  outputs: readonly ProbedOutput[],
  inputSize: Size,
  metadata?: UltralyticsMetadata,
): KeypointConversion | undefined {
  return (
    findUltralyticsOutput(outputs, inputSize, metadata) ??
    findMoveNetOutput(outputs, inputSize) ??
    findMoveNetMultiPoseOutput(outputs, inputSize) ??
    findMediaPipeOutput(outputs, inputSize) ??
    findSimccOutputs(outputs, inputSize)
  );
}

/** Validates the `keypointValues` and `keypointUnits` options. Returns undefined if neither is given. */
export function resolveKeypointLayout({ values, units }: Partial<KeypointLayout>): KeypointLayout | undefined {
  if (!values && !units) return undefined;
  if (!values || !units) {
    throw new UserError("--keypoint-values and --keypoint-units describe the output together. Pass both.");
  }
  const countRoles = (...roles: KeypointValue[]): number => values.filter((value) => roles.includes(value)).length;
  if (countRoles("x") !== 1 || countRoles("y") !== 1 || countRoles("score", "logit") > 1) {
    throw new UserError(
      `--keypoint-values (${values}) must have one x, one y, and at most one score or logit. Name the other values "ignore".`,
    );
  }
  return { values, units };
}

/** Normalized coordinates stay below this magnitude, and the pixel coordinates of a whole skeleton exceed it. */
const MAX_NORMALIZED_COORDINATE = 4;

/**
 * Describes `outputs` that have the user's `layout`. One output is [B, K, values] or [B, K × values]. The values of
 * several, such as coordinates [B, K, 2] and scores [B, K], are concatenated for each keypoint.
 */
export function describeCoordinateOutputs(
  modelName: string,
  outputs: readonly ProbedOutput[],
  layout: KeypointLayout,
  inputSize: Size,
): KeypointConversion {
  const { values, units } = layout;
  const sampleShapes = outputs.map(({ shape }) => shape.slice(1).filter((size) => size > 1));
  const jointCount = sum(sampleShapes.map(countElements)) / values.length;
  const hasJointRows = (shape: readonly number[]): boolean =>
    shape.length < 2 ? countElements(shape) % jointCount === 0 : shape.length === 2 && shape[0] === jointCount;
  if (outputs.length === 0 || !Number.isInteger(jointCount) || !sampleShapes.every(hasJointRows)) {
    const actual = outputs.map(({ name, shape }) => `${name} ${formatShape(shape)}`).join(", ") || "none";
    throw new UserError(
      `${modelName}: --keypoint-values requires [batch, keypoints, ${values.length}], but the outputs are ${actual}. ` +
        "Name every value of a keypoint, and select the outputs with --output.",
    );
  }
  const probedValues = outputs.flatMap(({ data, dtype }) => (dtype === "float32" ? [...(data as Float32Array)] : []));
  const isNormalized = probedValues.every((value) => Math.abs(value) < MAX_NORMALIZED_COORDINATE);
  if (units === "pixels" && probedValues.length > 0 && isNormalized && probedValues.some((value) => value > 0)) {
    throw new UserError(
      `${modelName}: --keypoint-units is pixels, but every output value is below ${MAX_NORMALIZED_COORDINATE}. Pass normalized (0 to 1) or centered (−1 to 1).`,
    );
  }
  return {
    jointCount,
    emitPostprocessing(onnx, getValue) {
      const parts = outputs.map((output) => onnx.reshape(getValue(output), [0, jointCount, -1]));
      return emitKeypoints(onnx, onnx.concat(parts, 2), layout, inputSize);
    },
  };
}
