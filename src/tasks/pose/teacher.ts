import { normalizePixels } from "../../backend/predictor.js";
import type { PoseCard } from "../../core/card.js";
import { extractByKeyPrefix, mapValues } from "../../core/collections.js";
import { UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import type { CachedOutputTransform } from "../../distill/cached-teacher.js";
import type { Int8Check } from "../../distill/int8-teacher.js";
import type { TeacherAdapter } from "../../distill/teacher.js";
import { getHeatmapStride } from "../../runtime/pose/codecs.js";
import { findJointIndices, KEYPOINT_SCORE_THRESHOLD } from "../../runtime/pose/skeleton.js";
import { arange, concat, floorDivide, remainder, stack, tensor, where } from "../../torch/functional.js";
import { affineGrid, gridSample } from "../../torch/nn-functional.js";
import type { Device, Tensor, Tensors } from "../../torch/tensor.js";
import { CACHED_VIEW_PREFIX, WARP_PREFIX } from "./batches.js";
import { getPixelsKey } from "./loader.js";
import { createGaussianTargets } from "./losses.js";
import { HEATMAP_STRIDE } from "./models/head.js";

/** The PCK threshold of the int8 check, as a fraction of the crop's longer side. The FPD code's training accuracy uses it. */
const INT8_PCK_THRESHOLD = 0.05;

/** A teacher's keypoint with at least this score becomes a Gaussian of full height. A lower score lowers the peak. */
const FULL_CONFIDENCE_SCORE = 2 * KEYPOINT_SCORE_THRESHOLD;

/** Returns the central `fraction` of `features` along `axis`. */
function sliceCenter(features: Tensor, axis: number, fraction: number): Tensor {
  const margin = Math.floor((features.shape[axis] * (1 - fraction)) / 2 + 1e-6);
  return features.slice(axis, margin, features.shape[axis] - margin);
}

/**
 * Creates the adapter between a teacher and a student that may differ in input size and skeleton. The teacher's input
 * is the student's crop, expanded to the teacher's aspect ratio and resized to its input size. The aligned outputs are:
 * - `heatmaps`, in the student's joint order, resolution and peak value. A joint that the teacher lacks is all zeros.
 *   For a teacher that outputs keypoints, they are Gaussians like the student's targets.
 * - `known` [1, K], the mask of the joints that the teacher has.
 * - `features`, at the teacher's resolution, cropped to the region of the student's input.
 */
export function createPoseAdapter(teacher: PoseCard, student: PoseCard, device: Device): TeacherAdapter {
  const pixelsKey = getPixelsKey(teacher.input);
  // The length of one student input pixel, in teacher input pixels.
  const scale = Math.min(teacher.input.width / student.input.width, teacher.input.height / student.input.height);
  const teacherJointIndices = findJointIndices(student.skeleton.joints, teacher.skeleton.joints);
  const gatherIndices = teacherJointIndices.map((index) => Math.max(index, 0));
  const jointMask = teacherJointIndices.map((index) => Number(index >= 0));
  const constants = {
    joints: tensor(gatherIndices, undefined, { dtype: "int64", device }),
    known: tensor(jointMask, [1, jointMask.length], { device }),
  };

  /** Returns the matrix [student length, teacher length] that resamples one `dimension` of `heatmaps` linearly. */
  function createInterpolationMatrix(heatmaps: Tensor, dimension: keyof Size): Tensor {
    const teacherLength = heatmaps.shape[dimension === "height" ? 2 : 3];
    const offsetsFromCenter = arange(student.input[dimension] / HEATMAP_STRIDE, heatmaps)
      .mul(HEATMAP_STRIDE)
      .sub(student.input[dimension] / 2);
    const teacherCoordinates = offsetsFromCenter
      .mul(scale)
      .add(teacher.input[dimension] / 2)
      .div(getHeatmapStride(teacher, dimension, teacherLength));
    return arange(teacherLength, heatmaps)
      .sub(teacherCoordinates.clamp(0, teacherLength - 1).unsqueeze(1))
      .abs()
      .neg()
      .add(1)
      .relu();
  }

  function alignHeatmaps(heatmaps: Tensor): Tensors {
    const known = constants.known.to(heatmaps.dtype).clone();
    const jointScales = known.reshape(1, -1, 1, 1).mul((student.peak ?? 1) / (teacher.peak ?? 1));
    const reordered = heatmaps.indexSelect(1, constants.joints).mul(jointScales);
    const hasStudentResolution =
      pixelsKey === getPixelsKey(student.input) &&
      getHeatmapStride(teacher, "width", heatmaps.shape[3]) === HEATMAP_STRIDE;
    const resampled = hasStudentResolution
      ? reordered
      : createInterpolationMatrix(heatmaps, "height")
          .matmul(reordered)
          .matmul(createInterpolationMatrix(heatmaps, "width").permute(1, 0));
    return { heatmaps: resampled.channelsLast(), known };
  }

  /** `keypoints` [B, K, 3] are in pixels of the teacher's input. */
  function renderKeypoints(keypoints: Tensor): Tensors {
    const known = constants.known.to(keypoints.dtype).clone();
    const [x, y, scores] = keypoints.indexSelect(1, constants.joints).unbind(2);
    const toStudentPixels = (coordinates: Tensor, dimension: keyof Size): Tensor =>
      coordinates
        .sub(teacher.input[dimension] / 2)
        .div(scale)
        .add(student.input[dimension] / 2);
    const joints = stack([toStudentPixels(x, "width"), toStudentPixels(y, "height")], 2);
    const peaks = scores
      .div(FULL_CONFIDENCE_SCORE)
      .clamp(0, 1)
      .mul(known)
      .mul(student.peak ?? 1);
    const { target } = createGaussianTargets(joints, peaks, student, { sigma: student.sigma, normalized: false });
    return { heatmaps: target, known };
  }

  function cropFeatures(features: Tensor): Tensor {
    const heightFraction = (student.input.height * scale) / teacher.input.height;
    const widthFraction = (student.input.width * scale) / teacher.input.width;
    return sliceCenter(sliceCenter(features, 2, heightFraction), 3, widthFraction);
  }

  return {
    constants,
    getPixels: (batch) => batch[pixelsKey],
    getInput: (batch) => normalizePixels(batch[pixelsKey], teacher.input),
    alignOutputs: ({ heatmaps, keypoints, features, ...otherOutputs }) => ({
      ...otherOutputs,
      ...(heatmaps && alignHeatmaps(heatmaps)),
      ...(keypoints && renderKeypoints(keypoints)),
      ...(features && { features: cropFeatures(features) }),
    }),
  };
}

/**
 * Approximates the teacher's heatmaps of the augmented crops from its `heatmaps` [B, K, h, w] of the unaugmented crops.
 * `affines` [B, 2, 3] map the input pixels of each augmented crop to those of its unaugmented crop.
 */
function warpHeatmaps(heatmaps: Tensor, affines: Tensor, teacher: PoseCard): Tensor {
  const [, , height, width] = heatmaps.shape;
  // Grid coordinates are −1 at the first heatmap pixel and 1 at the last, so one unit is half that span in input pixels.
  const halfSpans = Object.entries({ width, height }).map(
    ([dimension, length]) => (getHeatmapStride(teacher, dimension as keyof Size, length) * (length - 1)) / 2,
  );
  const pixelsPerUnit = tensor(halfSpans, [2, 1], heatmaps);
  const linear = affines.slice(2, 0, 2).mul(pixelsPerUnit.permute(1, 0)).div(pixelsPerUnit);
  const translation = affines.slice(2, 2).div(pixelsPerUnit).add(linear.sum(2, true)).sub(1);
  const grid = affineGrid(concat([linear, translation], 2), heatmaps.shape, { alignCorners: true });
  // Bilinear interpolation would lower a peak with a sigma of one heatmap pixel by up to a fifth.
  const warped = gridSample(heatmaps.contiguous(), grid, { mode: "bicubic", paddingMode: "zeros", alignCorners: true });
  const { mirror } = teacher.skeleton;
  if (!mirror) return warped;

  // A negative determinant (a·d < b·c) means that the crop is flipped, so its left and right joints are swapped.
  const [firstRow, secondRow] = [0, 1].map((row) => linear.slice(1, row, row + 1));
  const diagonalProducts = firstRow.mul(secondRow.flip(2));
  const isFlipped = diagonalProducts.slice(2, 0, 1).lt(diagonalProducts.slice(2, 1)).unsqueeze(3);
  const flipIndices = tensor(mirror, undefined, { dtype: "int64", device: heatmaps.device });
  return where(isFlipped, warped.indexSelect(1, flipIndices), warped);
}

/**
 * Creates the transform of the teacher output cache (`--bank`). Heatmaps are equivariant to the augmentation, so one
 * forward pass of `teacher` on a person's unaugmented crop is warped to every augmented crop.
 */
export function createHeatmapWarp(teacher: PoseCard, outputs: readonly string[]): CachedOutputTransform {
  const unsupportedOutput = outputs.find((name) => name !== "heatmaps");
  if (unsupportedOutput) {
    throw new UserError(
      `The pose teacher output cache (--bank) stores only "heatmaps", but this method requires "${unsupportedOutput}". ` +
        "Omit --bank, or use --method fpd.",
    );
  }
  const affinesKey = WARP_PREFIX + getPixelsKey(teacher.input);
  return {
    selectCachedViews: (batch) => extractByKeyPrefix(CACHED_VIEW_PREFIX, batch),
    transformOutputs: (cachedOutputs, batch) =>
      mapValues(cachedOutputs, (heatmaps) => warpHeatmaps(heatmaps, batch[affinesKey], teacher)),
  };
}

/** Returns the (x, y) of each heatmap's maximum, in heatmap pixels. [B, K, h, w] → [B, K, 2]. */
function findHeatmapPeaks(heatmaps: Tensor): Tensor {
  const [batchSize, jointCount, , width] = heatmaps.shape;
  const flatIndices = heatmaps.reshape(batchSize, jointCount, -1).argmax(2);
  return stack([remainder(flatIndices, width), floorDivide(flatIndices, width)], 2).to("float32");
}

/**
 * Creates the accuracy check of an int8 teacher: its PCK drop from the float teacher. The ground truth of an unlabelled
 * joint is the float teacher's prediction, if that is confident. `peak` is the peak value of the aligned heatmaps.
 */
export function createPoseInt8Checks(peak = 1): Int8Check[] {
  const measure: Int8Check["measure"] = (floatOutputs, quantizedOutputs, { joints, labelled }) => {
    const floatPeaks = findHeatmapPeaks(floatOutputs.heatmaps);
    const quantizedPeaks = findHeatmapPeaks(quantizedOutputs.heatmaps);
    const groundTruth = where(labelled.unsqueeze(2).gt(0), joints.div(HEATMAP_STRIDE), floatPeaks);
    const maxDistance = INT8_PCK_THRESHOLD * Math.max(...floatOutputs.heatmaps.shape.slice(2));
    const isCorrect = (peaks: Tensor): Tensor =>
      peaks
        .sub(groundTruth)
        .square()
        .sum(2)
        .le(maxDistance * maxDistance)
        .to("float32");
    const isConfident = floatOutputs.heatmaps.max([2, 3]).ge(KEYPOINT_SCORE_THRESHOLD * peak);
    return {
      degradation: isCorrect(floatPeaks).sub(isCorrect(quantizedPeaks)),
      mask: labelled.add(isConfident).gt(0).mul(floatOutputs.known),
    };
  };
  return [{ name: "PCK drop", limit: 0.5, measure }];
}
