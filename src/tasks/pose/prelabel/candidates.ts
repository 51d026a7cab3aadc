// Runs a pose model on a sample of the input frames. Only each frame's predictions and descriptor stay in memory.

import { maxBy, sumBy } from "es-toolkit";
import type { JobEventListener } from "../../../core/events.js";
import { computeArea, expandToAspectRatio, type Point, type Size, toCenterBox } from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { clamp, mean, sum } from "../../../core/math.js";
import { validateFiles } from "../../../data/unreadable-files.js";
import { fromPixels } from "../../../media/canvas.js";
import { readImage, readImageHeader } from "../../../media/images.js";
import { isVideoPath, probeVideo } from "../../../media/video-probe.js";
import { readVideo } from "../../../media/video-reader.js";
import type { Detector } from "../../../runtime/detection/detector.js";
import { estimateImagePoses, extractCrop, type Person, type PoseEstimator } from "../../../runtime/pose/estimator.js";
import { PoseTracker } from "../../../runtime/pose/tracker.js";
import { DuplicateFilter } from "../datasets/unlabelled-crops.js";

/** Videos are sampled evenly, so that there are about this many candidates for each requested frame. */
const CANDIDATES_PER_FRAME = 20;
const MIN_CANDIDATE_COUNT = 300;
/** The minimum length of a person box's longer side, in pixels. The joints of a smaller person cannot be labelled. */
const MIN_BOX_SIZE = 32;
/** Sampled frames may be seconds apart, so a lost person is searched for with more crops than in live video. */
const TRACK_OPTIONS = { smooth: false, searchCropCount: 8 };
const DESCRIPTOR_CROP_SIZE = { width: 64, height: 64 };
const DESCRIPTOR_GRID_SIZE = 4;

/** The frames of the inputs that are candidates: every image, and every `frameStep`-th frame of each video. */
export interface SamplingPlan {
  readonly paths: readonly string[];
  readonly frameStep: number;
  /** The estimated number of sampled frames. */
  readonly frameCount: number;
}

export interface SampledFrame {
  readonly input: string;
  /** For a video: the zero-based frame index, and the presentation timestamp in seconds. */
  readonly frame?: number;
  readonly time?: number;
  readonly image: Pixels;
}

/** A frame that has at least one person. */
export interface Candidate extends Omit<SampledFrame, "image"> {
  readonly size: Size;
  readonly people: readonly Person[];
  /** 1 − the mean keypoint score, with each person weighted by the area of their box. */
  readonly uncertainty: number;
  /** The pose and the colors of the largest person. Similar frames have a small Euclidean distance. */
  readonly descriptor: Float32Array;
}

/** Reads the header of each of `paths`, and throws one error that lists all the unreadable ones. */
export async function planSampling(
  paths: readonly string[],
  requestedCount: number,
  notify: JobEventListener,
): Promise<SamplingPlan> {
  const videoFrameCounts: number[] = [];
  async function readHeader(path: string): Promise<unknown> {
    if (!isVideoPath(path)) return readImageHeader(path);
    const { durationSeconds, frameRate } = await probeVideo(path);
    return videoFrameCounts.push(Math.round(durationSeconds * frameRate));
  }
  const options = { fileKind: "files", evaluationFiles: [], unreadableFileHint: "Fix or remove them" };
  await validateFiles({ ...options, trainingFiles: paths, skipUnreadable: false }, readHeader, notify);
  const candidateCount = Math.max(CANDIDATES_PER_FRAME * requestedCount, MIN_CANDIDATE_COUNT);
  const frameStep = Math.max(1, Math.round(sum(videoFrameCounts) / candidateCount));
  const imageCount = paths.length - videoFrameCounts.length;
  const frameCount = imageCount + sumBy(videoFrameCounts, (count) => Math.ceil(count / frameStep));
  return { paths, frameStep, frameCount };
}

/** Yields the image at `input`, or every `frameStep`-th frame of the video. It holds one frame at a time. */
export async function* readSampledFrames(input: string, frameStep: number): AsyncGenerator<SampledFrame> {
  if (!isVideoPath(input)) return yield { input, image: await readImage(input) };
  let frame = 0;
  for await (const { time, ...image } of readVideo({ path: input }, { frameStep, timestamps: true })) {
    yield { input, frame, time, image };
    frame += frameStep;
  }
}

/** Returns the keypoints relative to the center of the person's box, in units of its longer side: −0.5 to 0.5. */
export function normalizePose({ box, keypoints }: Person): Point[] {
  const { center, width, height } = toCenterBox(box);
  const normalize = (offset: number): number => clamp(offset / Math.max(width, height), -0.5, 0.5);
  return keypoints.map(({ x, y }) => ({ x: normalize(x - center.x), y: normalize(y - center.y) }));
}

/** Each part is scaled so that its distance is a root mean square: of keypoint offsets, and of colors from 0 to 1. */
async function computeDescriptor(image: Pixels, person: Person): Promise<Float32Array> {
  const crop = expandToAspectRatio(toCenterBox(person.box), DESCRIPTOR_CROP_SIZE);
  const { data } = extractCrop(image, crop, DESCRIPTOR_CROP_SIZE);
  const colors = await fromPixels({ ...DESCRIPTOR_CROP_SIZE, channels: 3, data })
    .resize(DESCRIPTOR_GRID_SIZE, DESCRIPTOR_GRID_SIZE)
    .raw()
    .toBuffer();
  const pose = normalizePose(person);
  return Float32Array.of(
    ...pose.flatMap(({ x, y }) => [x, y]).map((value) => value / Math.sqrt(pose.length)),
    ...Array.from(colors, (value) => value / 255 / Math.sqrt(colors.length)),
  );
}

function computeUncertainty(people: readonly Person[]): number {
  const computeConfidence = ({ keypoints }: Person): number => mean(keypoints.map(({ score }) => clamp(score, 0, 1)));
  const totalArea = sumBy(people, ({ box }) => computeArea(box));
  return 1 - sumBy(people, (person) => computeConfidence(person) * computeArea(person.box)) / totalArea;
}

/** Returns the sampled frames that have a person, without those that are near-duplicates of a recent one. */
export async function collectCandidates(
  { paths, frameStep, frameCount }: SamplingPlan,
  estimator: PoseEstimator,
  detector: Detector | undefined,
  notify: JobEventListener,
): Promise<Candidate[]> {
  const candidates: Candidate[] = [];
  const duplicateFilter = new DuplicateFilter();
  let done = 0;
  for (const path of paths) {
    // A tracker drops a person whose pose is uncertain, so with a detector each frame is treated as a still image.
    const tracker = !detector && isVideoPath(path) ? new PoseTracker(estimator, TRACK_OPTIONS) : undefined;
    for await (const { image, ...source } of readSampledFrames(path, frameStep)) {
      notify({ type: "progress", label: "Predicting", done: ++done, total: Math.max(done, frameCount) });
      if (!duplicateFilter.accept(image)) continue;
      const predictions = await (tracker?.next(image, source.time as number) ??
        estimateImagePoses(estimator, image, detector));
      const people = predictions.filter(({ box }) => Math.max(box.width, box.height) >= MIN_BOX_SIZE);
      const largestPerson = maxBy(people, ({ box }) => computeArea(box));
      if (!largestPerson) continue;
      const descriptor = await computeDescriptor(image, largestPerson);
      const size = { width: image.width, height: image.height };
      candidates.push({ ...source, size, people, uncertainty: computeUncertainty(people), descriptor });
    }
  }
  return candidates;
}
