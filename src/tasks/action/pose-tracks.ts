import type { KeypointInput } from "../../core/card.js";
import type { Pixels } from "../../core/image.js";
import { range } from "../../core/math.js";
import { computeFrameCacheKey } from "../../data/frame-cache.js";
import {
  computeMotionHash,
  createHashedFrame,
  listHashedFrameIndices,
  type PerceptualHash,
} from "../../data/perceptual-hash.js";
import type { VideoSource } from "../../media/video-source.js";
import { getOrComputeCached } from "../../platform/disk-cache.js";
import { generatePoses, hasPerson, type Pose } from "../../runtime/action/keypoints.js";
import { createFrameReader, type DecodingOptions } from "./datasets/decoding.js";
import type { OpenPoseModel } from "./pose-models.js";

/** Increment this version whenever tracking or the layout of a track changes. */
const FORMAT_VERSION = 2;
const VALUES_PER_KEYPOINT = 3;

/** The poses of a whole video, packed as (x, y, score) in `values` [T, V, 3]. A frame with no person is all zeros. */
export interface PoseTrack {
  readonly frameCount: number;
  readonly values: Float32Array;
  /** The motion hash of the video's frames. It is computed during extraction, so that they are decoded only once. */
  readonly hash?: PerceptualHash;
}

export function getTrackPose({ frameCount, values }: PoseTrack, frameIndex: number): Pose {
  const frameLength = values.length / frameCount;
  return range(frameLength / VALUES_PER_KEYPOINT).map((joint) => {
    const offset = frameIndex * frameLength + joint * VALUES_PER_KEYPOINT;
    return { x: values[offset], y: values[offset + 1], score: values[offset + 2] };
  });
}

/** Whether fewer than half of the frames of `track` have a person. */
export function isMostlyEmpty(track: PoseTrack): boolean {
  return 2 * range(track.frameCount).filter((index) => hasPerson(getTrackPose(track, index))).length < track.frameCount;
}

/** Returns the main person's poses in `source`, from the cache if they have been extracted before. */
export async function loadPoseTrack(
  source: VideoSource,
  decoding: DecodingOptions,
  input: KeypointInput,
  poseModel: OpenPoseModel,
): Promise<PoseTrack> {
  const { joints } = input.skeleton;
  const reader = await createFrameReader(source, decoding);
  const settings = [FORMAT_VERSION, source.start, source.end, decoding, poseModel.fileDigest, joints];
  return getOrComputeCached("keypoints", await computeFrameCacheKey(reader.files, settings), async () => {
    const hashedFrames: Pixels[] = [];
    async function* readFrames(): AsyncGenerator<Pixels> {
      for await (const frame of reader.readFrames()) {
        hashedFrames.push(createHashedFrame(frame));
        yield frame;
      }
    }
    const poses = await Array.fromAsync(generatePoses(readFrames(), poseModel, input));
    const frameLength = joints.length * VALUES_PER_KEYPOINT;
    const values = new Float32Array(poses.length * frameLength);
    for (const [index, pose] of poses.entries()) {
      const frameValues = pose.flatMap(({ x, y, score }) => [x, y, score]);
      values.set(frameValues, index * frameLength);
    }
    const hash = computeMotionHash(listHashedFrameIndices(poses.length).map((index) => hashedFrames[index]));
    return { frameCount: poses.length, values, hash };
  });
}
