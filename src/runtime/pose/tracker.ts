import { assertFiniteTime, UserError } from "../../core/errors.js";
import { computeDistance, type PersonBox } from "../../core/geometry.js";
import type { Pixels } from "../../core/image.js";
import { median } from "../../core/math.js";
import type { Detector } from "../detection/detector.js";
import { applyNms, matchBoxesByIou } from "../detection/nms.js";
import type { AngleName } from "./angles.js";
import {
  createPersonFactory,
  createPersonRoi,
  estimateRoiPoses,
  type Person,
  type PersonRoi,
  type PoseEstimator,
} from "./estimator.js";
import { type FollowOptions, PersonFollower } from "./follower.js";
import type { Keypoint } from "./skeleton.js";
import { getBodyLength, type Observation, Track } from "./track.js";

const DETECTION_INTERVAL_SECONDS = 1;
/** The detection interval while there is no track, or while any track is lost. */
const REDETECTION_INTERVAL_SECONDS = 0.2;
/** The maximum time since its last update for which a lost track is retained. */
const MAX_TRACK_AGE_SECONDS = 1;
/** A pose model can keep predicting keypoints on the background, so a track ends after this many missed detections. */
const MAX_MISS_COUNT = 2;
const MIN_MATCH_IOU = 0.15;
/** Two poses are duplicates if their median keypoint distance is below this fraction of the body length. */
const POSE_NMS_THRESHOLD = 0.04;

export interface TrackedPerson<Angle extends string = AngleName> extends Person<Angle> {
  /** The track ID, which starts at 1 and is stable across frames. */
  readonly id: number;
}

export interface TrackOptions extends FollowOptions {
  /** Without a detector or boxes, the pose model itself finds and follows one person. */
  readonly detector?: Detector;
  /** Whether to smooth keypoints with a One Euro filter. The default is true. */
  readonly smooth?: boolean;
  /** An angle is omitted if one of its keypoints has a lower score. The default is 0.2. */
  readonly minKeypointScore?: number;
}

function validateTrackOptions(options: TrackOptions): void {
  for (const name of ["minDetectionScore", "minTrackingScore", "minKeypointScore"] as const) {
    const { [name]: score = 0 } = options;
    if (!(score >= 0 && score <= 1)) throw new UserError(`${name} must be between 0 and 1, but is ${score}.`);
  }
  const { searchCropCount = 1 } = options;
  if (!(Number.isInteger(searchCropCount) && searchCropCount > 0)) {
    throw new UserError(`searchCropCount must be a positive integer, but is ${searchCropCount}.`);
  }
}

/** A region in which to estimate a pose for `track` in the current frame. */
interface Candidate extends PersonRoi {
  readonly track: Track;
  /** True if the box came from the detector or the caller, and false if it was predicted from the track. */
  readonly isDetection: boolean;
}

interface PoseCandidate extends Candidate {
  readonly pose: readonly Keypoint[];
}

function isDuplicatePose(a: PoseCandidate, b: PoseCandidate): boolean {
  const medianDistance = median(a.pose.map((keypoint, joint) => computeDistance(keypoint, b.pose[joint])));
  return medianDistance < POSE_NMS_THRESHOLD * Math.min(getBodyLength(a.box), getBodyLength(b.box));
}

/** Tracks the people in one video. Between detections, each frame's crops are derived from the previous keypoints. */
export class PoseTracker {
  readonly #createPerson: ReturnType<typeof createPersonFactory>;
  #follower: PersonFollower;
  #tracks: Track[] = [];
  #lastTrackId = 0;
  #frameTimeSeconds = -Infinity;
  #lastDetectionTime = -Infinity;

  constructor(
    private readonly estimator: PoseEstimator,
    private readonly options: TrackOptions = {},
  ) {
    validateTrackOptions(options);
    this.#createPerson = createPersonFactory(estimator.joints, options.minKeypointScore);
    this.#follower = new PersonFollower(estimator, options);
  }

  /**
   * Returns the people in the frame at `time`, in seconds. `boxes` replace the detector's output, and an empty list
   * only continues the existing tracks. Await each call before the next. A decrease in `time` discards all tracks.
   */
  async next(frame: Pixels, time: number, boxes?: readonly PersonBox[]): Promise<TrackedPerson[]> {
    assertFiniteTime(time);
    if (time < this.#frameTimeSeconds) {
      this.#tracks = [];
      this.#lastDetectionTime = -Infinity;
      this.#follower = new PersonFollower(this.estimator, this.options);
    }
    this.#frameTimeSeconds = time;
    this.#tracks = this.#tracks.filter(
      (track) => track.isVisible || time - track.lastUpdateTime <= MAX_TRACK_AGE_SECONDS,
    );

    const hasDetections = boxes !== undefined || this.options.detector !== undefined;
    const observations = await (hasDetections
      ? this.#observeDetectedPeople(frame, boxes)
      : this.#observeOnePerson(frame));
    const people = observations.map(({ track, pose, detectedBox }) => {
      const smoothedPose = track.update(pose, time, detectedBox);
      track.id ??= ++this.#lastTrackId;
      return { id: track.id, ...this.#createPerson(track.box, this.options.smooth === false ? pose : smoothedPose) };
    });

    this.#tracks = this.#tracks.filter(({ id }) => id !== undefined);
    for (const track of this.#tracks) track.isVisible = people.some(({ id }) => id === track.id);
    return people.sort((a, b) => a.id - b.id);
  }

  async #observeOnePerson(frame: Pixels): Promise<Observation[]> {
    const observation = await this.#follower.observe(frame, this.#frameTimeSeconds, this.#tracks.at(0));
    this.#tracks = observation ? [observation.track] : this.#tracks.slice(0, 1);
    return observation ? [observation] : [];
  }

  async #observeDetectedPeople(frame: Pixels, boxes?: readonly PersonBox[]): Promise<Observation[]> {
    const candidates = await this.#proposeCandidates(frame, boxes);
    const poses = await estimateRoiPoses(this.estimator, frame, candidates);
    const confidentCandidates = candidates
      .map((candidate, index) => ({ ...candidate, pose: poses[index] }))
      .filter(({ track, pose, isDetection }) => isDetection || track.canContinue(pose, this.#frameTimeSeconds));
    return applyNms(confidentCandidates, isDuplicatePose).map(({ track, pose, box, isDetection }) => ({
      track,
      pose,
      detectedBox: isDetection ? box : undefined,
    }));
  }

  /** Returns the candidates for the current frame, in descending order of NMS priority. */
  async #proposeCandidates(frame: Pixels, boxes?: readonly PersonBox[]): Promise<Candidate[]> {
    const { detector } = this.options;
    const areAllVisible = this.#tracks.length > 0 && this.#tracks.every(({ isVisible }) => isVisible);
    const interval = areAllVisible ? DETECTION_INTERVAL_SECONDS : REDETECTION_INTERVAL_SECONDS;
    const isDetectionDue = this.#frameTimeSeconds - this.#lastDetectionTime >= interval;
    if (boxes?.length) return this.#associateDetections(boxes);
    if (!boxes && detector && isDetectionDue) return this.#associateDetections(await detector(frame));
    return this.#tracks.map((track) => this.#predictCandidate(track));
  }

  #predictCandidate(track: Track): Candidate {
    return { ...createPersonRoi(track.predictBox(this.#frameTimeSeconds)), isDetection: false, track };
  }

  /** Matches `detections` to tracks, starts a track for each unmatched one, and drops repeatedly missed tracks. */
  #associateDetections(detections: readonly PersonBox[]): Candidate[] {
    const time = this.#frameTimeSeconds;
    this.#lastDetectionTime = time;
    const predictedBoxes = this.#tracks.map((track) => track.predictBox(time));
    const matches = matchBoxesByIou(detections, predictedBoxes, MIN_MATCH_IOU);
    const detectedCandidates = detections.map((box, index) => ({
      ...createPersonRoi(box),
      isDetection: true,
      track: this.#tracks[matches[index]] ?? new Track(box, time),
    }));
    for (const [index, track] of this.#tracks.entries()) {
      track.missCount = matches.includes(index) ? 0 : track.missCount + 1;
    }
    const unmatchedTracks = this.#tracks.filter(
      ({ missCount, isVisible }) => missCount > 0 && (missCount < MAX_MISS_COUNT || !isVisible),
    );
    const candidates = [...detectedCandidates, ...unmatchedTracks.map((track) => this.#predictCandidate(track))];
    this.#tracks = candidates.map(({ track }) => track);
    // Visible tracks precede new ones, so that NMS keeps the existing ID when a person is detected twice.
    return candidates.sort((a, b) => Number(b.track.isVisible) - Number(a.track.isVisible));
  }
}
