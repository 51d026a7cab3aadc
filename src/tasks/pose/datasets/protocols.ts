import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { type Box, boxFromCorner, type Size, scaleBox } from "../../../core/geometry.js";
import type { Scores } from "../../../core/metrics.js";
import { COCO_PERSON_CATEGORY_ID } from "../../../data/coco.js";
import { mapWithConcurrency } from "../../../data/prefetch.js";
import type { FileErrors } from "../../../data/unreadable-files.js";
import { CROP_PADDING_FACTOR } from "../../../runtime/pose/estimator.js";
import { findJointIndices, type Skeleton } from "../../../runtime/pose/skeleton.js";
import { scoreDetections } from "../metrics/average-precision.js";
import { applyOksNms, getOksSigmas } from "../metrics/oks.js";
import { scoreTargets } from "../metrics/pck.js";
import {
  type AnnotatedImage,
  isScoredInstance,
  listImagePaths,
  logNote,
  type Person,
  type PersonInstance,
  type PoseEstimate,
  type PoseSplit,
  type PoseTarget,
  type ReaderOptions,
} from "./dataset.js";
import { assertNoFileErrors, findFirstDuplicate } from "./files.js";
import { groupByImageId, readPersonBoxes } from "./predictions.js";

// The two evaluation protocols: PCK (LSP and MPII), and average precision (COCO and YOLO-pose).

/** An annotated image whose labels and `size` are in the EXIF-oriented frame. */
export interface SizedImage extends AnnotatedImage {
  readonly size: Size;
}

/** Returns the keypoints of `estimates`, which must correspond one-to-one to `people`. */
function getOrderedPoses(people: readonly Person[], estimates: readonly PoseEstimate[]): PoseEstimate["keypoints"][] {
  if (estimates.length !== people.length) {
    throw new Error(`Expected one estimate for each of ${people.length} people, but got ${estimates.length}.`);
  }
  return estimates.map(({ keypoints }) => keypoints);
}

/** Creates a split that scores the estimate of `people[i]` against `targets[i]`, by PCK or PCKh. */
export function createPckSplit(
  people: readonly Person[],
  targets: readonly PoseTarget[],
  skeleton: Skeleton,
): PoseSplit {
  return {
    people,
    targets,
    score: (estimates, joints) => scoreTargets(targets, getOrderedPoses(people, estimates), skeleton, joints),
    select(predicate) {
      const mask = people.map(({ image }) => predicate(image));
      const isSelected = (_: unknown, index: number): boolean => mask[index];
      return createPckSplit(people.filter(isSelected), targets.filter(isSelected), skeleton);
    },
  };
}

/** Creates a split that is scored by PCK against the `joints` of `people`. */
export function poseSplit(people: readonly Person[], skeleton: Skeleton): PoseSplit {
  return createPckSplit(people, people, skeleton);
}

/**
 * Clips a box as the FPD code does: the result spans from its first pixel to its last, and a box that starts outside
 * the image is shifted inside and keeps its size.
 */
function clipBox({ center, width, height }: Box, imageSize: Size): Box {
  const left = Math.max(0, center.x - width / 2);
  const top = Math.max(0, center.y - height / 2);
  const right = Math.min(imageSize.width - 1, left + Math.max(0, width - 1));
  const bottom = Math.min(imageSize.height - 1, top + Math.max(0, height - 1));
  return boxFromCorner(left, top, right - left, bottom - top);
}

function hasNonEmptyBox({ box: { width, height } }: PersonInstance): boolean {
  return width >= 0 && height >= 0 && width + height > 0;
}

function listAnnotatedPeople({ image, size, instances }: SizedImage): Person[] {
  return instances
    .filter((instance) => isScoredInstance(instance) && instance.area > 0)
    .map(({ joints, box }) => ({ image, joints, box: scaleBox(clipBox(box, size), CROP_PADDING_FACTOR) }))
    .filter(hasNonEmptyBox);
}

/** Reads the person boxes of `images` from a detector's COCO results, and pads them for cropping. */
async function readDetectedInstances(file: string, images: readonly AnnotatedImage[]): Promise<PersonInstance[]> {
  const categoryIds = images.at(0)?.categoryIds ?? [COCO_PERSON_CATEGORY_ID];
  const boxesByImageId = groupByImageId(await readPersonBoxes(file, categoryIds), images, file);
  const instances = images
    .flatMap(({ id, image }) =>
      (boxesByImageId.get(id) ?? []).map(({ box, score }) => ({
        image,
        box: scaleBox(box, CROP_PADDING_FACTOR),
        score,
      })),
    )
    .filter(hasNonEmptyBox);
  if (instances.length === 0) {
    throw new UserError(
      `${file}: no box has category_id ${categoryIds.join(" or ")} and the image_id of an image in this split. ` +
        "Pass this split's detections.",
    );
  }
  assertNoFileErrors(file, new Map(), listImagePaths(instances));
  return instances;
}

function createUncheckedApSplit(images: readonly SizedImage[], skeleton: Skeleton): PoseSplit {
  const people = images.flatMap(listAnnotatedPeople);
  return {
    people,
    score(allEstimates, joints): Scores {
      const jointIndices = findJointIndices(joints ?? skeleton.joints, skeleton.joints);
      const selectJoints = <T>(values: readonly T[]): T[] => jointIndices.map((jointIndex) => values[jointIndex]);
      const sigmas = selectJoints(getOksSigmas(skeleton));
      const estimates = allEstimates.map((estimate) => ({ ...estimate, keypoints: selectJoints(estimate.keypoints) }));
      const estimatesByImage = Map.groupBy(estimates, ({ subject }) => subject.image);
      const imageDetections = images.map(({ image, instances }) => ({
        instances: instances.map((instance) => ({ ...instance, joints: selectJoints(instance.joints) })),
        detections: applyOksNms(estimatesByImage.get(image) ?? [], sigmas),
      }));
      const usesDetectorBoxes = estimates.every(({ subject }) => subject.score !== undefined);
      const matches = usesDetectorBoxes
        ? undefined
        : getOrderedPoses(people, estimates).map((pose, index) => ({
            pose,
            joints: selectJoints(people[index].joints),
          }));
      const scoredSkeleton = { joints: selectJoints(skeleton.joints), mirror: null, limbs: [] };
      return { ...scoreDetections(imageDetections, scoredSkeleton, matches, sigmas), ...(joints && { joints }) };
    },
    select(predicate) {
      const selectedImages = images.filter(({ image }) => predicate(image));
      return createUncheckedApSplit(selectedImages, skeleton);
    },
    detections: (file) => readDetectedInstances(file, images),
  };
}

/** Logs how many of the instances in `images` are not among the `personCount` that are cropped, and why. */
function logUnusedInstances(
  images: readonly SizedImage[],
  personCount: number,
  source: string,
  options: ReaderOptions,
): void {
  const instances = images.flatMap((image) => image.instances);
  if (personCount === instances.length) return;
  const crowdCount = instances.filter(({ crowd }) => crowd).length;
  const scoredCount = instances.filter(isScoredInstance).length;
  const reasons = Object.entries({
    "marked as a crowd": crowdCount,
    "with no labelled joint": instances.length - crowdCount - scoredCount,
    "with an area of 0 or a box outside the image": scoredCount - personCount,
  }).flatMap(([reason, count]) => (count > 0 ? `${count} ${reason}` : []));
  const unusedCount = instances.length - personCount;
  logNote(
    options,
    `${source}: ${unusedCount} of ${instances.length} instances are not cropped: ${reasons.join(", ")}.`,
  );
}

async function completeImageBoxes(
  images: readonly SizedImage[],
  skeleton: Skeleton,
  { completeBoxes, notify }: ReaderOptions,
): Promise<readonly SizedImage[]> {
  if (!completeBoxes) return images;
  const completeImage = async (image: SizedImage): Promise<SizedImage> => ({
    ...image,
    instances: await completeBoxes(image, skeleton),
  });
  const progress = notify && { label: "Locating people", notify };
  return mapWithConcurrency(images, completeImage, { prefetchCount: 0, progress });
}

/** Creates a split that is scored by average precision. It throws if `images`, read from `source`, have no people. */
export async function createApSplit(
  annotatedImages: readonly SizedImage[],
  skeleton: Skeleton,
  source: string,
  fileErrors: FileErrors,
  options: ReaderOptions,
): Promise<PoseSplit> {
  const images = await completeImageBoxes(annotatedImages, skeleton, options);
  const duplicatePath = findFirstDuplicate(images.map(({ image }) => image));
  if (duplicatePath) throw new UserError(`${source}: ${duplicatePath} is listed twice. List each image once.`);
  const split = createUncheckedApSplit(images, skeleton);
  if (split.people.length > 0) {
    logUnusedInstances(images, split.people.length, source, options);
    return split;
  }
  if (fileErrors.size === 0) {
    throw new UserError(
      `${source}: no annotation has a labelled joint, a box inside the image and an area above 0. Check the export.`,
    );
  }
  // If every file is invalid, the cause is probably the same, so only the first error is reported in full.
  const [[, firstError], ...otherErrors] = fileErrors;
  const otherFiles = otherErrors.map(([file]) => file);
  const suffix = otherFiles.length > 0 ? ` The other files are invalid too: ${formatTruncatedList(otherFiles)}.` : "";
  throw new UserError(firstError + suffix);
}
