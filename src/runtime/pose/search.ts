// Finds a person with the pose model alone, by scanning the frame and refining the crops that score well.

import { type Box, type PersonBox, type Size, scaleBox, toCenterBox, toRectangle } from "../../core/geometry.js";
import type { Pixels } from "../../core/image.js";
import { mean, range } from "../../core/math.js";
import { CROP_PADDING_FACTOR, createFullImageRoi, type PoseEstimator } from "./estimator.js";
import type { MotionDetector } from "./motion.js";
import { isKeypointConfident, type Keypoint } from "./skeleton.js";
import { computePoseBox, getBodyLength } from "./track.js";

/** The height and the maximum stride of the scan's windows at each scale, as fractions of the frame's shorter side. */
const SCAN_SCALES = [
  { height: 1, stride: 0.45 },
  { height: 0.55, stride: 0.3 },
];
const WINDOW_ASPECT_RATIO = 0.75;
/** Motion may cover one limb only, so its crop is at least this fraction of the frame's shorter side. */
const MIN_MOTION_CROP_FRACTION = 0.45;
const MAX_REFINEMENT_COUNT = 3;
/**
 * The body length, as a fraction of the frame's shorter side, to which the detection threshold applies. Pose models
 * find small bodies in clutter more often than large ones, so the threshold scales with the length's inverse root.
 */
const REFERENCE_BODY_FRACTION = 1 / 3;
/** No body is accepted below this fraction of the frame's shorter side. */
const MIN_BODY_FRACTION = 0.08;
/** The extra padding of a crop whose pose has no confident keypoint. It lets a crop grow to include cut-off limbs. */
const MAX_EXTRA_PADDING = 0.8;

/** Thresholds on the presence score. */
export interface PresenceThresholds {
  /** Starts a track on a person who is not seen to move. */
  readonly detection: number;
  /** Starts a track on a moving person, and continues the track of a static one. */
  readonly intermediate: number;
  /** Continues the track of a moving person. */
  readonly tracking: number;
}

export interface SearchResult {
  readonly box: PersonBox;
  readonly pose: readonly Keypoint[];
}

/** The mean score of the better half of the keypoints, so that a half-visible body scores as high as a whole one. */
export function computePresenceScore(pose: readonly Keypoint[]): number {
  const scores = pose.map(({ score }) => score).sort((a, b) => b - a);
  return mean(scores.slice(0, Math.ceil(scores.length / 2)));
}

function expandToMinLength(box: Box, minLength: number): Box {
  return {
    ...box,
    width: Math.max(box.width, WINDOW_ASPECT_RATIO * minLength),
    height: Math.max(box.height, minLength),
  };
}

/** Returns the crop in which to look for the person whose `box` and `pose` were last seen in `frame`. */
export function computeNextCrop(box: PersonBox, pose: readonly Keypoint[], frame: Size): Box {
  const missingFraction = 1 - pose.filter(isKeypointConfident).length / pose.length;
  const crop = scaleBox(toCenterBox(box), CROP_PADDING_FACTOR + MAX_EXTRA_PADDING * missingFraction);
  return expandToMinLength(crop, 2 * MIN_BODY_FRACTION * Math.min(frame.width, frame.height));
}

/** Returns evenly spaced centers of windows of `windowLength` that cover `frameLength`, from the middle outwards. */
function listWindowCenters(frameLength: number, windowLength: number, maxStride: number): number[] {
  const travel = Math.max(0, frameLength - windowLength);
  const count = Math.ceil(travel / maxStride) + 1;
  const offsets = range(count).map((index) => (count > 1 ? travel * (index / (count - 1) - 0.5) : 0));
  return offsets.sort((a, b) => Math.abs(a) - Math.abs(b)).map((offset) => frameLength / 2 + offset);
}

/** Lists the crops of one scan, largest first, so that the most prominent person is found first. */
function listScanCrops(frame: Size): Box[] {
  const shortSide = Math.min(frame.width, frame.height);
  const windows = SCAN_SCALES.flatMap((scale) => {
    const [height, stride] = [scale.height * shortSide, scale.stride * shortSide];
    const width = WINDOW_ASPECT_RATIO * height;
    return listWindowCenters(frame.height, height, stride).flatMap((y) =>
      listWindowCenters(frame.width, width, stride).map((x) => ({ center: { x, y }, width, height })),
    );
  });
  return [createFullImageRoi(frame).crop, ...windows];
}

/** A crop to run the model on. Unless it is a starting crop, it was fitted to a pose that scored `previousScore`. */
interface Probe {
  readonly crop: Box;
  readonly refinementCount: number;
  readonly previousScore: number;
}

/** A search that advances by one model run at a time, so that its cost can be spread over the frames of a video. */
export class PersonSearch {
  #scanIndex = 0;
  #isMotionNext = true;
  #pendingProbe?: Probe;

  constructor(
    private readonly estimator: PoseEstimator,
    private readonly motion: MotionDetector,
    private readonly thresholds: PresenceThresholds,
  ) {}

  /** Runs the model at most `maxRunCount` times, and stops early at a person or at the end of a scan. */
  async advance(frame: Pixels, maxRunCount: number): Promise<SearchResult | undefined> {
    const scanCrops = listScanCrops(frame);
    for (let runCount = 0; runCount < maxRunCount; runCount++) {
      if (!this.#pendingProbe && this.#scanIndex >= scanCrops.length) {
        this.#scanIndex = 0;
        if (runCount > 0) break;
      }
      const probe = this.#pendingProbe ?? this.#createStartingProbe(frame, scanCrops);
      const [pose] = await this.estimator.estimate(frame, [probe.crop]);
      const box = computePoseBox(pose);
      const score = computePresenceScore(pose);
      this.#pendingProbe = undefined;
      if (this.#isPerson(frame, probe, box, score)) {
        this.#scanIndex = 0;
        this.#isMotionNext = true;
        return { box, pose };
      }
      if (this.#shouldRefine(probe, score)) {
        const crop = computeNextCrop(box, pose, frame);
        this.#pendingProbe = { crop, refinementCount: probe.refinementCount + 1, previousScore: score };
      }
    }
    return undefined;
  }

  /** Alternates between the region that moves, if there is one, and the next crop of the scan. */
  #createStartingProbe(frame: Size, scanCrops: readonly Box[]): Probe {
    const region = this.#isMotionNext ? this.motion.findMotionRegion() : undefined;
    this.#isMotionNext = !region;
    const minLength = MIN_MOTION_CROP_FRACTION * Math.min(frame.width, frame.height);
    const crop = region
      ? expandToMinLength(scaleBox(toCenterBox(region), CROP_PADDING_FACTOR), minLength)
      : scanCrops[this.#scanIndex++];
    return { crop, refinementCount: 0, previousScore: 0 };
  }

  #isPerson(frame: Size, { refinementCount, previousScore }: Probe, box: PersonBox, score: number): boolean {
    const { detection, intermediate } = this.thresholds;
    const bodyFraction = getBodyLength(box) / Math.min(frame.width, frame.height);
    if (refinementCount === 0 || score < intermediate || !(bodyFraction >= MIN_BODY_FRACTION)) return false;
    const motion = this.motion.classifyMotion(toRectangle(scaleBox(toCenterBox(box), CROP_PADDING_FACTOR)));
    if (motion === "object") return true;
    const scaledThreshold = detection * Math.sqrt(REFERENCE_BODY_FRACTION / bodyFraction);
    // Two crops in a row must pass, because refinement would otherwise select a background's best score.
    return Math.min(score, previousScore) >= Math.max(scaledThreshold, motion === "none" ? detection : intermediate);
  }

  #shouldRefine({ refinementCount, previousScore }: Probe, score: number): boolean {
    const { intermediate, tracking } = this.thresholds;
    return refinementCount < MAX_REFINEMENT_COUNT && score >= Math.min(intermediate, Math.max(tracking, previousScore));
  }
}
