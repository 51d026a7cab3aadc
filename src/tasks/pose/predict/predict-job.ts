import { compact } from "es-toolkit";
import type { PoseCard, Predictor } from "../../../core/card.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { prefetch } from "../../../data/prefetch.js";
import { removePartialFile } from "../../../formats/files.js";
import { readImage } from "../../../media/images.js";
import { isVideoPath, probeVideo } from "../../../media/video-probe.js";
import type { VideoFrame } from "../../../media/video-source.js";
import { writeVideo } from "../../../media/video-writer.js";
import {
  assertOverlayPathsReplaceable,
  drawPosesWithBoxes,
  resolveOverlayPaths,
  writeOverlayImage,
} from "../../../report/overlays.js";
import type { Detector } from "../../../runtime/detection/detector.js";
import { assertAngleExists } from "../../../runtime/pose/angles.js";
import {
  createPoseEstimator,
  estimateImagePoses,
  type Person,
  type PoseEstimator,
} from "../../../runtime/pose/estimator.js";
import type { Skeleton } from "../../../runtime/pose/skeleton.js";
import type { InferenceContext } from "../../../train/task.js";
import { type InputPredictions, writeCocoResults } from "../datasets/predictions.js";
import {
  DEFAULT_DETECTOR,
  groupBoxesByFrame,
  groupBoxesByInput,
  type InputBox,
  openDetector,
  readInputBoxes,
} from "./boxes.js";
import { type TimedPredictions, writeKeypointCsv } from "./csv.js";
import { predictImagePoses } from "./estimate.js";
import { listPredictionInputs, trackPeopleInVideo } from "./inputs.js";
import { assertVideoOptionsUnused, getAngleThresholds, type PosePredictionRequest } from "./options.js";
import { assertCocoPathReplaceable, assertFilesWritable, assertPathReplaceable } from "./outputs.js";
import { countRepetitions, type TrackedRepetition } from "./repetitions.js";

/** The people in one input. Keypoints are in pixels of the image after its EXIF orientation is applied. */
export interface PosePrediction extends InputPredictions {
  /** For a video: the number of frames. */
  readonly frames?: number;
  /** For a video: the mean frame rate. */
  readonly frameRate?: number;
  /** For a video, if they are requested: the repetitions of all people, in order of end time. */
  readonly repetitions?: readonly TrackedRepetition[];
  /** The path of the overlay image or video. */
  readonly drawing?: string;
}

interface TimedPosePrediction extends TimedPredictions {
  readonly prediction: PosePrediction;
}

/** The models and options that all inputs share. */
interface PosePipeline {
  readonly estimator: PoseEstimator;
  readonly skeleton: Skeleton;
  readonly detector?: Detector;
  readonly request: PosePredictionRequest;
  readonly notify: JobEventListener;
}

/** One image or video to run on. */
interface PoseInput {
  readonly path: string;
  readonly overlayPath?: string;
  readonly boxes?: readonly InputBox[];
}

const getBoxSource = ({ boxes }: PosePredictionRequest): string => (typeof boxes === "string" ? boxes : "The boxes");

/** Returns the boxes of `request` for each of `paths`, or undefined if it has no boxes. */
async function loadInputBoxes(
  paths: string[],
  request: PosePredictionRequest,
  notify: JobEventListener,
): Promise<InputBox[][] | undefined> {
  const boxes: readonly InputBox[] | undefined =
    typeof request.boxes === "string" ? await readInputBoxes(request.boxes) : request.boxes;
  if (!boxes) return undefined;
  const boxesByInput = groupBoxesByInput(boxes, paths, getBoxSource(request));
  const matchedBoxes = new Set(boxesByInput.flat());
  const unmatchedBoxes = boxes.filter((box) => !matchedBoxes.has(box));
  const unmatchedNames = new Set(unmatchedBoxes.map(({ input, imageId }) => `"${input ?? imageId}"`));
  if (unmatchedNames.size > 0) {
    notify(createNoteEvent(`The boxes of ${formatTruncatedList([...unmatchedNames], 3)} match none of the inputs.`));
  }
  return boxesByInput;
}

async function loadDetector(
  { boxes, detector = DEFAULT_DETECTOR }: PosePredictionRequest,
  notify: JobEventListener,
): Promise<Detector | undefined> {
  if (boxes || detector === "none") return undefined;
  return openDetector(detector, notify).catch((error: unknown) => {
    const isDefaultUnavailable = error instanceof UserError && detector === DEFAULT_DETECTOR;
    throw isDefaultUnavailable ? new UserError(`${error.message} Or pass --boxes.`) : error;
  });
}

async function predictVideo(input: PoseInput, pipeline: PosePipeline): Promise<TimedPosePrediction> {
  const { path, overlayPath } = input;
  const { estimator, skeleton, detector, request, notify } = pipeline;
  const { smooth, minDetectionScore, minTrackingScore, minKeypointScore } = request;
  const { durationSeconds, frameRate } = await probeVideo(path);
  const estimatedFrameCount = Math.round(durationSeconds * frameRate);
  const boxes = input.boxes && groupBoxesByFrame(input.boxes, getBoxSource(request));
  const trackOptions = { boxes, detector, smooth, minDetectionScore, minTrackingScore, minKeypointScore };
  const people: PosePrediction["people"][number][] = [];
  const frameTimes: number[] = [];
  async function* trackFrames(): AsyncGenerator<VideoFrame> {
    for await (const tracked of trackPeopleInVideo(estimator, path, trackOptions)) {
      people.push(...tracked.people.map((person) => ({ frame: tracked.frame, time: tracked.time, ...person })));
      const frameCount = frameTimes.push(tracked.time);
      notify({ type: "progress", label: path, done: frameCount, total: Math.max(frameCount, estimatedFrameCount) });
      const image = overlayPath ? await drawPosesWithBoxes(tracked.image, tracked.people, skeleton) : tracked.image;
      yield { ...image, time: tracked.time };
    }
  }
  if (overlayPath) await writeVideo(overlayPath, trackFrames(), frameRate);
  else for await (const _ of trackFrames());
  const countingOptions = { thresholds: getAngleThresholds(request), isOnePerson: !boxes && !detector };
  const repetitions = request.repetitions || request.angle ? countRepetitions(people, countingOptions) : undefined;
  const frames = frameTimes.length;
  return { prediction: { input: path, people, frames, frameRate, repetitions, drawing: overlayPath }, frameTimes };
}

/** Estimates the poses in each image, within its input boxes or the boxes of the detector. */
async function predictImages(
  inputs: readonly PoseInput[],
  { estimator, detector, notify }: PosePipeline,
): Promise<Person[][]> {
  const peopleByImage: Person[][] = [];
  for await (const [index, image] of prefetch(0, inputs.length, (nextIndex) => readImage(inputs[nextIndex].path))) {
    peopleByImage.push(await estimateImagePoses(estimator, image, inputs[index].boxes ?? detector));
    notify({ type: "progress", label: "Predicting", done: peopleByImage.length, total: inputs.length });
  }
  return peopleByImage;
}

async function listInputFiles(inputs: readonly string[], notify: JobEventListener): Promise<string[]> {
  return (await Promise.all(inputs.map((input) => listPredictionInputs(input, notify)))).flat();
}

async function validateOutputPaths(
  { model, detector, boxes, coco, csv }: PosePredictionRequest,
  paths: readonly string[],
  overlayPaths: readonly string[],
): Promise<void> {
  await assertOverlayPathsReplaceable(overlayPaths, paths);
  await assertFilesWritable(compact([...overlayPaths, coco, csv]));
  const protectedPaths = compact([model, detector, ...paths, ...overlayPaths]);
  const boxesPath = typeof boxes === "string" ? boxes : undefined;
  if (coco) await assertCocoPathReplaceable(coco, protectedPaths, boxesPath);
  if (csv) assertPathReplaceable("--csv", csv, compact([...protectedPaths, boxesPath, coco]));
}

/** Implements `predict` for pose: estimates the poses in images, videos, and directories of them. */
export async function predictPoseInputs(
  predictor: Predictor<PoseCard>,
  request: PosePredictionRequest,
  { hardware, notify }: InferenceContext,
): Promise<PosePrediction[]> {
  const { flip = true } = request;
  const { skeleton } = predictor.card;
  if (request.angle) assertAngleExists(request.angle, skeleton.joints);
  const paths = await listInputFiles(request.inputs, notify);
  if (!paths.some(isVideoPath)) assertVideoOptionsUnused(request);
  const overlayPaths = request.draw ? resolveOverlayPaths(paths, request.draw) : [];
  await validateOutputPaths(request, paths, overlayPaths);
  const boxes = await loadInputBoxes(paths, request, notify);
  const detector = await loadDetector(request, notify);
  const estimator = createPoseEstimator(predictor, flip);
  const pipeline = { estimator, skeleton, detector, request, notify };
  const inputs = paths.map((path, index) => ({ path, boxes: boxes?.[index], overlayPath: overlayPaths[index] }));

  const imageInputs = inputs.filter(({ path }) => !isVideoPath(path));
  const imagePaths = imageInputs.map(({ path }) => path);
  // Without boxes or a detector, each image is the crop of one person, so the images can be batched.
  const peopleByImage =
    boxes || detector
      ? await predictImages(imageInputs, pipeline)
      : (await predictImagePoses(predictor, imagePaths, { hardware, notify, flip })).map((person) => [person]);
  const imagePredictions = new Map<PoseInput, TimedPosePrediction>();
  for (const [index, input] of imageInputs.entries()) {
    const { path, overlayPath } = input;
    imagePredictions.set(input, { prediction: { input: path, people: peopleByImage[index], drawing: overlayPath } });
    if (!overlayPath) continue;
    await writeOverlayImage(path, peopleByImage[index], skeleton, overlayPath);
    notify({ type: "progress", label: "Drawing", done: index + 1, total: imageInputs.length });
  }

  const results: TimedPosePrediction[] = [];
  for (const input of inputs) results.push(imagePredictions.get(input) ?? (await predictVideo(input, pipeline)));
  const predictions = results.map(({ prediction }) => prediction);
  if (request.csv) await writeKeypointCsv(request.csv, results, skeleton.joints);
  if (request.coco) await writeCocoResults(request.coco, predictions, boxes);
  return predictions;
}

/** Removes the partial overlay files that a killed job left for `inputs` at the output path `draw`. */
export async function removePartialOverlays(inputs: readonly string[], draw: string): Promise<void> {
  const paths = await listInputFiles(inputs, () => {});
  for (const overlayPath of resolveOverlayPaths(paths, draw)) await removePartialFile(overlayPath);
}
