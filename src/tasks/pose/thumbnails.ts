// The square crops of people that a report's figures are drawn on.

import {
  type Affine,
  computeCropToImageAffine,
  expandToAspectRatio,
  invertAffine,
  type Point,
  transformPoint,
} from "../../core/geometry.js";
import { type Pixels, unstackPixels } from "../../core/image.js";
import type { GridImage } from "../../core/report-data.js";
import type { Skeleton } from "../../runtime/pose/skeleton.js";
import { encodeReportImage } from "../../train/report-figures.js";
import type { Joints, PersonInstance } from "./datasets/dataset.js";
import type { CropLoader } from "./loader.js";

export const THUMBNAIL_SIZE = { width: 192, height: 192 };
/** The number of people in each figure. */
export const FIGURE_SAMPLE_COUNT = 8;

export interface Thumbnail {
  readonly pixels: Pixels;
  readonly imageToThumbnail: Affine;
}

export async function loadThumbnail({ image, bytes, box }: PersonInstance, loader: CropLoader): Promise<Thumbnail> {
  const crop = expandToAspectRatio(box, THUMBNAIL_SIZE);
  const [pixels] = unstackPixels(await loader.loadPixels([{ image, bytes, crop }], THUMBNAIL_SIZE));
  return { pixels, imageToThumbnail: invertAffine(computeCropToImageAffine(crop, THUMBNAIL_SIZE)) };
}

/** Creates a thumbnail with a `predicted` skeleton over a `reference` one. Both are in image coordinates. */
export async function createSkeletonThumbnail(
  instance: PersonInstance,
  { predicted, reference, limbs }: { predicted: readonly Point[]; reference: Joints; limbs: Skeleton["limbs"] },
  loader: CropLoader,
): Promise<GridImage> {
  const { pixels, imageToThumbnail } = await loadThumbnail(instance, loader);
  const joints = reference.map((label, jointIndex) => ({
    found: transformPoint(imageToThumbnail, predicted[jointIndex]),
    label: label && transformPoint(imageToThumbnail, label),
  }));
  return { ...(await encodeReportImage(pixels)), pose: { joints, limbs } };
}
