import type { ClipInput } from "../../core/card.js";
import { type Pixels, unstackPixels } from "../../core/image.js";
import { range } from "../../core/math.js";
import { fromPixels, toPixels } from "../../media/canvas.js";
import type { VideoSource } from "../../media/video-source.js";
import { drawPoses } from "../../report/overlays.js";
import { createFrameReader, selectFrames } from "./datasets/decoding.js";
import type { ClipLoader } from "./loader.js";
import { getTrackPose } from "./pose-tracks.js";
import { type AugmentationParams, getClipFrameIndices, toRgbFrames } from "./transforms.js";

const KEYPOINT_PREVIEW_HEIGHT = 144;

/**
 * Returns `frameCount` evenly spaced RGB frames of the clip that a model gets. For keypoints, they are the video's
 * frames with the tracked pose drawn on them, and `augmentation` selects only their times.
 */
export async function loadPreviewFrames(
  loader: ClipLoader,
  source: VideoSource,
  input: ClipInput,
  frameCount: number,
  augmentation?: AugmentationParams,
): Promise<Pixels[]> {
  const selectDisplayed = <Frame>(frames: readonly Frame[]): Frame[] =>
    range(frameCount).map((index) => frames[Math.floor(((index + 0.5) * frames.length) / frameCount)]);
  if (input.stream !== "keypoints") {
    return toRgbFrames(selectDisplayed(unstackPixels(await loader.loadClip(source, input, augmentation))));
  }
  const track = await loader.loadPoseTrack(source, input);
  const frameIndices = selectDisplayed(
    getClipFrameIndices({ input, sourceFrameCount: track.frameCount, augmentation }),
  );
  const reader = await createFrameReader(source, loader.getDecodingOptions(input));
  const frames = await selectFrames(reader.readFrames(), frameIndices, source);
  return Promise.all(
    frames.map(async (frame, index) => {
      const scale = KEYPOINT_PREVIEW_HEIGHT / frame.height;
      const image = await toPixels(fromPixels(frame).resize({ height: KEYPOINT_PREVIEW_HEIGHT }));
      const pose = getTrackPose(track, frameIndices[index]).map(({ x, y, score }) => ({
        x: scale * x,
        y: scale * y,
        score,
      }));
      return drawPoses(image, [pose], input.skeleton);
    }),
  );
}
