import type { PoseCard } from "../../../core/card.js";
import {
  findJointIndices,
  isKeypointConfident,
  KEYPOINT_SCORE_THRESHOLD,
  type Keypoint,
} from "../../../runtime/pose/skeleton.js";

/**
 * Returns a message if most predicted keypoints score under the threshold. PCK and agreement ignore scores, so they
 * do not show this. `poses` are in the order of `joints`, and have only the keypoints that are present in the image.
 * An extended model is judged by its added joints, if any of them is present.
 */
export function describeLowConfidence(
  poses: readonly (readonly (Keypoint | undefined)[])[],
  joints: readonly string[],
  { skeleton, baseJointCount = Infinity }: PoseCard,
): string | undefined {
  const modelIndices = findJointIndices(joints, skeleton.joints);
  const listKeypoints = (firstIndex: number): Keypoint[] =>
    poses.flatMap((pose) =>
      pose.flatMap((keypoint, joint) => (keypoint && modelIndices[joint] >= firstIndex ? keypoint : [])),
    );
  const addedKeypoints = listKeypoints(baseJointCount);
  const keypoints = addedKeypoints.length > 0 ? addedKeypoints : listKeypoints(0);
  const lowCount = keypoints.filter((keypoint) => !isKeypointConfident(keypoint)).length;
  if (lowCount <= keypoints.length / 2) return undefined;
  const percent = Math.round((100 * lowCount) / keypoints.length);
  return (
    `${percent}% of its ${addedKeypoints.length > 0 ? "added " : ""}keypoints score under ${KEYPOINT_SCORE_THRESHOLD}, ` +
    "and such keypoints are neither drawn nor used for angles and tracking. " +
    "Train for more --steps or --minutes, or start from a trained model with --init."
  );
}
