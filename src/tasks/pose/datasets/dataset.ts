import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { type Box, boundingBox, boxFromCorner, computeArea, type Point } from "../../../core/geometry.js";
import type { Scores } from "../../../core/metrics.js";
import type { SplitName } from "../../../data/splits.js";
import type { FileErrors } from "../../../data/unreadable-files.js";
import type { Keypoint, Skeleton } from "../../../runtime/pose/skeleton.js";

/** One person's keypoint labels, in the skeleton's order. An unlabelled joint is null. */
export type Joints = readonly (Point | null)[];

/** A person for whom a PCK benchmark expects exactly one prediction. */
export interface PoseTarget {
  readonly joints: Joints;
  /** The length, in pixels, by which PCKh normalizes distances. */
  readonly headSize?: number;
}

/** A person or a crowd, which average precision matches with one of the image's detections. */
export interface GroundTruthInstance {
  readonly joints: Joints;
  readonly box: Box;
  /** The instance's area in square pixels. OKS normalizes distances by its square root. */
  readonly area: number;
  readonly crowd: boolean;
}

export function getLabelledJoints(joints: Joints): Point[] {
  return joints.filter((joint) => joint !== null);
}

/** Whether an instance counts towards recall. A detection that matches any other instance is ignored. */
export function isScoredInstance({ crowd, joints }: GroundTruthInstance): boolean {
  return !crowd && joints.some((joint) => joint !== null);
}

/** Estimates the area of an instance that has none annotated, with Ultralytics' ratio of person area to box area. */
export function estimateArea(box: Box): number {
  return 0.53 * computeArea(box);
}

export function isInsideBox({ x, y }: Point, { center, width, height }: Box): boolean {
  return Math.abs(x - center.x) <= width / 2 && Math.abs(y - center.y) <= height / 2;
}

/** Returns the box around the labelled `joints`, for an instance that has no annotated box. */
export function computeJointBox(joints: Joints): Box {
  const labelledJoints = getLabelledJoints(joints);
  return labelledJoints.length > 0 ? boundingBox(labelledJoints) : boxFromCorner(0, 0, 0, 0);
}

/** One person in an image. Coordinates are zero-based pixels of the image after EXIF orientation. */
export interface PersonInstance {
  /** The path of the image, or of the video that `bytes` was extracted from. */
  readonly image: string;
  /** The encoded image, if it was extracted from the file at `image` and is not a file itself. */
  readonly bytes?: Uint8Array;
  /** The region to crop, with padding. It is not yet expanded to the aspect ratio of the model's input. */
  readonly box: Box;
  /** The detector's confidence in `box`. It is absent for an annotated box. */
  readonly score?: number;
}

/** An annotated person. */
export interface Person extends PersonInstance {
  /** Keypoint labels in the skeleton's order. An unlabelled joint is null. */
  readonly joints: Joints;
}

/** A model's prediction for one person. */
export interface PoseEstimate<Instance extends PersonInstance = PersonInstance> {
  readonly subject: Instance;
  /** The image region that was the model's input. */
  readonly crop: Box;
  readonly keypoints: readonly Keypoint[];
}

/** Annotated people, and the evaluation protocol of their benchmark. */
export interface PoseSplit {
  readonly people: readonly Person[];
  /** The ground truth of each of `people`, if the protocol needs more than their `joints`, such as head sizes. */
  readonly targets?: readonly PoseTarget[];
  /**
   * Scores one estimate for each of `people`, in order, or one for each of `detections()`. With `joints`, only those
   * are scored, and the result names them.
   */
  score(estimates: readonly PoseEstimate[], joints?: readonly string[]): Scores;
  /** Returns the subset of this split whose image paths satisfy `predicate`. */
  select(predicate: (image: string) => boolean): PoseSplit;
  /** Reads a detector's boxes for this split's images. Only protocols that match detections to people define it. */
  detections?(file: string): Promise<PersonInstance[]>;
}

export interface PoseDataset {
  /** The name of the detected format, for the log: "LSP", "COCO"… */
  readonly layout: string;
  readonly skeleton: Skeleton;
  /**
   * A reader for each split. A dataset that names no split has only `train`. A reader that is passed `fileErrors` adds
   * its invalid label files there, and missing images are reported when they are decoded. Without `fileErrors`, it
   * throws one error that lists both.
   */
  readonly splits: Partial<Record<SplitName, (fileErrors?: FileErrors) => Promise<PoseSplit>>>;
}

/** A named split to evaluate on. Its joints are in the order of `skeleton`, which may differ from the model's. */
export interface PoseEvalSplit {
  readonly name: string;
  readonly split: PoseSplit;
  readonly skeleton: Skeleton;
}

/** An image and all its annotated instances. */
export interface AnnotatedImage {
  /** The `image_id` by which prediction files refer to the image. */
  readonly id: string;
  readonly image: string;
  /** The `category_id`s of the results that apply to `instances`, if the file has other categories with keypoints. */
  readonly categoryIds?: readonly string[];
  readonly instances: readonly GroundTruthInstance[];
}

/** The ground truth of a benchmark whose prediction files have one pose for each target, in the same order. */
export interface OrderedTargets {
  readonly targets: readonly PoseTarget[];
  /** The coordinate of the first pixel in the benchmark's files: 0 or 1. */
  readonly origin: number;
}

/** The readers of one split. Both skip invalid files, and add them to `fileErrors`. */
export interface SplitSource {
  /** Reads the split for training or evaluation. An image whose size contradicts its labels counts as invalid. */
  read(fileErrors: FileErrors): Promise<PoseSplit>;
  /** Reads only the labels, which are enough to score a prediction file. */
  readGroundTruth(fileErrors: FileErrors): Promise<OrderedTargets | { readonly images: readonly AnnotatedImage[] }>;
}

/** Returns the instances of `image`, with other boxes where the annotated ones miss the person. */
export type BoxCompleter = (image: AnnotatedImage, skeleton: Skeleton) => Promise<readonly GroundTruthInstance[]>;

export interface PoseDataOptions {
  /** Applies to the formats that annotate a box for each instance. */
  readonly completeBoxes?: BoxCompleter;
  /**
   * Names the joints, in the file's order, if the annotation file has no joint names or only numbers. If the file has
   * several skeletons, it selects the one with its joints.
   */
  readonly skeleton?: Skeleton;
  /** The name or id of the only category to read. */
  readonly category?: string | number;
  /** The recipe key of the same name, with which a saved run reads the same samples as when it started. */
  readonly legacyConventions?: boolean;
  /** Receives a note for each part of the dataset that is not read. */
  readonly notify?: JobEventListener;
}

export interface ReaderOptions extends PoseDataOptions {
  /** The number of joints in the predictions to score, which selects among a file's skeletons as `skeleton` does. */
  readonly jointCount?: number;
}

export function logNote({ notify }: ReaderOptions, text: string): void {
  notify?.(createNoteEvent(text));
}

/** The result of each format's loader. */
export interface PoseSource {
  readonly layout: string;
  readonly skeleton: Skeleton;
  readonly splits: Partial<Record<SplitName, SplitSource>>;
}

/** Returns the distinct image paths of `instances`, in order of first occurrence. */
export function listImagePaths(instances: readonly PersonInstance[]): string[] {
  return [...new Set(instances.map(({ image }) => image))];
}
