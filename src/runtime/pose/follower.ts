// Follows one person through a video without a detector.

import { computeEnclosingRectangle, toRectangle } from "../../core/geometry.js";
import type { Pixels } from "../../core/image.js";
import { computeIou } from "../detection/nms.js";
import type { PoseEstimator } from "./estimator.js";
import { MotionDetector } from "./motion.js";
import { computeNextCrop, computePresenceScore, PersonSearch, type PresenceThresholds } from "./search.js";
import { computePoseBox, type Observation, Track } from "./track.js";

/** The first frame gets a whole scan, up to this many model runs, so that a person who is already there is reported. */
const FIRST_FRAME_RUN_COUNT = 32;
/** While the track is unverified and something moves, the search continues with one model run per interval. */
const BACKGROUND_SEARCH_INTERVAL_SECONDS = 0.2;
/** A track is lost when its score falls below this fraction of its recent average, as it does when the person leaves. */
const MIN_RELATIVE_SCORE = 0.4;
const SCORE_TIME_CONSTANT_SECONDS = 1;

export interface FollowOptions {
  /** The score that starts a track on a person who is not seen to move. The default is 0.55. */
  readonly minDetectionScore?: number;
  /** The score below which a person is lost, even while moving. The default is 0.25. */
  readonly minTrackingScore?: number;
  /** The most model runs in one frame while nobody is tracked. The default is 1. */
  readonly searchCropCount?: number;
}

export class PersonFollower {
  readonly #motion = new MotionDetector();
  readonly #thresholds: PresenceThresholds;
  readonly #search: PersonSearch;
  readonly #searchCropCount: number;
  #frameCount = 0;
  #lastSearchTime = -Infinity;
  #averageScore = 0;
  /** Whether the track has both moved and reached the detection threshold. Until then, it may be a poster or a pet. */
  #isVerified = false;

  constructor(
    private readonly estimator: PoseEstimator,
    { minDetectionScore = 0.55, minTrackingScore = 0.25, searchCropCount = 1 }: FollowOptions,
  ) {
    const tracking = Math.min(minTrackingScore, minDetectionScore);
    const detection = Math.max(minTrackingScore, minDetectionScore);
    this.#thresholds = { detection, intermediate: (detection + tracking) / 2, tracking };
    this.#search = new PersonSearch(estimator, this.#motion, this.#thresholds);
    this.#searchCropCount = searchCropCount;
  }

  /** Returns the person in `frame`, if there is one. `track` is the current track, which may be lost. */
  async observe(frame: Pixels, time: number, track?: Track): Promise<Observation | undefined> {
    this.#motion.update(frame, time);
    const frameIndex = this.#frameCount++;
    if (track?.isVisible) {
      const observation = await this.#continueTrack(frame, time, track);
      return (await this.#findReplacement(frame, time, track)) ?? observation;
    }
    // The frames after a loss alternate between the track's predicted position and the search.
    if (track && frameIndex % 2 === 0) return this.#continueTrack(frame, time, track);
    const result = await this.#search.advance(frame, frameIndex > 0 ? this.#searchCropCount : FIRST_FRAME_RUN_COUNT);
    if (!result) return undefined;
    this.#averageScore = computePresenceScore(result.pose);
    this.#isVerified &&= track !== undefined;
    return { track: track ?? new Track(result.box, time), pose: result.pose, detectedBox: result.box };
  }

  async #continueTrack(frame: Pixels, time: number, track: Track): Promise<Observation | undefined> {
    // The track's box adapts slowly, so the crop also covers the last pose, whose limbs may extend beyond it.
    const box = computeEnclosingRectangle(track.predictBox(time), computePoseBox(track.pose));
    const crop = computeNextCrop(box, track.pose, frame);
    const [pose] = await this.estimator.estimate(frame, [crop]);
    const score = computePresenceScore(pose);
    const motion = this.#motion.classifyMotion(toRectangle(crop));
    const { detection, intermediate, tracking } = this.#thresholds;
    const minMovingScore = Math.min(intermediate, Math.max(tracking, MIN_RELATIVE_SCORE * this.#averageScore));
    if (!(score >= (motion === "none" ? intermediate : minMovingScore))) return undefined;
    const weight = 1 - Math.exp((track.lastUpdateTime - time) / SCORE_TIME_CONSTANT_SECONDS);
    this.#averageScore += weight * (score - this.#averageScore);
    this.#isVerified ||= motion === "object" && score >= detection;
    return { track, pose };
  }

  /** Returns a moving, confident person elsewhere in the frame, who takes over from an unverified `track`. */
  async #findReplacement(frame: Pixels, time: number, track: Track): Promise<Observation | undefined> {
    const isSearchDue = !this.#isVerified && time - this.#lastSearchTime >= BACKGROUND_SEARCH_INTERVAL_SECONDS;
    const region = isSearchDue && this.#motion.findMotionRegion();
    if (!region || computeIou(region, track.box) > 0) return undefined;
    this.#lastSearchTime = time;
    const result = await this.#search.advance(frame, 1);
    if (!result || computeIou(result.box, track.box) > 0) return undefined;
    const score = computePresenceScore(result.pose);
    if (score < this.#thresholds.detection) return undefined;
    this.#averageScore = score;
    return { track: new Track(result.box, time), pose: result.pose, detectedBox: result.box };
  }
}
