import { partition } from "es-toolkit";
import { UserError } from "../../../core/errors.js";
import type { JobEventListener } from "../../../core/events.js";
import type { PersonBox } from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { mapWithConcurrency } from "../../../data/prefetch.js";
import { logSkippedFiles } from "../../../data/skipped-files.js";
import { isDirectory, listFiles } from "../../../formats/directories.js";
import { isGeneratedImage, isImagePath } from "../../../media/images.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { readTimedFrames } from "../../../media/video-reader.js";
import { isGeneratedVideo } from "../../../media/video-writer.js";
import { ensureFfmpeg } from "../../../platform/install/ffmpeg.js";
import type { PoseEstimator } from "../../../runtime/pose/estimator.js";
import { PoseTracker, type TrackedPerson, type TrackOptions } from "../../../runtime/pose/tracker.js";

export interface VideoTrackingOptions extends TrackOptions {
  /** Person boxes by frame index, to use instead of a detector. */
  readonly boxes?: ReadonlyMap<number, readonly PersonBox[]>;
}

export interface TrackedFrame {
  readonly image: Pixels;
  /** The zero-based frame index. */
  readonly frame: number;
  /** The frame's presentation timestamp in seconds. */
  readonly time: number;
  readonly people: readonly TrackedPerson[];
}

/** Yields each frame of the video at `path` with its tracked people. It holds one frame at a time, and requires ffmpeg. */
export async function* trackPeopleInVideo(
  estimator: PoseEstimator,
  path: string,
  { boxes, ...trackOptions }: VideoTrackingOptions,
): AsyncGenerator<TrackedFrame> {
  const tracker = new PoseTracker(estimator, trackOptions);
  let frame = 0;
  for await (const { time, ...image } of readTimedFrames(path)) {
    yield { image, frame, time, people: await tracker.next(image, time, boxes && (boxes.get(frame) ?? [])) };
    frame++;
  }
}

const isMediaPath = (path: string): boolean => isImagePath(path) || isVideoPath(path);

/** Lists the images and videos under `path` if it is a directory, and otherwise returns `path` itself. */
export async function listMediaFiles(path: string, notify: JobEventListener): Promise<string[]> {
  if (!(await isDirectory(path))) return [path];
  const [mediaPaths, otherPaths] = partition(await listFiles(path, () => true), isMediaPath);
  logSkippedFiles(path, otherPaths, "only the extensions of images and videos are read", notify);
  if (mediaPaths.length === 0) throw new UserError(`${path}: the directory contains no images or videos.`);
  return mediaPaths;
}

/** Expands one input to its images and videos. Earlier overlays in a directory are skipped, unless it has nothing else. */
export async function listPredictionInputs(input: string, notify: JobEventListener): Promise<string[]> {
  const paths = await listMediaFiles(input, notify);
  if (paths.some(isVideoPath)) await ensureFfmpeg(notify);
  if (paths.length === 1) return paths;
  const overlayFlags = await mapWithConcurrency(paths, (path) =>
    isVideoPath(path) ? isGeneratedVideo(path) : isGeneratedImage(path),
  );
  if (overlayFlags.every(Boolean)) return paths;
  const overlayPaths = paths.filter((_, index) => overlayFlags[index]);
  logSkippedFiles(input, overlayPaths, "the outputs of --draw are not inputs", notify);
  return paths.filter((_, index) => !overlayFlags[index]);
}
