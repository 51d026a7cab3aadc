import { basename, dirname, parse } from "node:path";
import { parseSplitName } from "./splits.js";

/** Roboflow names each export and augmentation of "gym1.jpg" "gym1_jpg.rf.HASH.jpg", and repeats that on re-upload. */
const ROBOFLOW_SUFFIX = /(_(jpe?g|png|bmp|webp|avif|heic))*\.rf\.[\da-z]+.*$/i;

/** Each captures the video in a frame's name: "squat_mp4-0012", "squat.mp4#t=0.4", "squat_frame_000012". */
const FRAME_NAME_PATTERNS = [
  /^(.+?)[._-](?:mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv)(?:[^a-z\d].*)?\d$/,
  /^(.+?)[ ._-]+frame[ _-]?\d+$/,
];

/** The names of directories that hold the frames of any number of videos. */
const GENERIC_DIRECTORY_NAME = /^(images?|imgs?|frames?|data|default|obj_\w+_data)?$/;

/** Returns the video that a directory of frames is named after: "squat/frame_12.jpg", or DeepLabCut's layout. */
function findVideoDirectory(path: string, stem: string): string | undefined {
  const directory = basename(dirname(path)).toLowerCase();
  if (basename(dirname(dirname(path))) === "labeled-data") return directory;
  const isVideoName = !GENERIC_DIRECTORY_NAME.test(directory) && !parseSplitName(directory);
  return isVideoName && /^frame[ _-]?\d+$/.test(stem) ? directory : undefined;
}

/** Returns the `source` that the frames of the video at `path` have. */
export function getVideoSourceName(path: string): string {
  return parse(path).name.normalize().toLowerCase();
}

/** Returns the video or the original image that the image at `path` is derived from, if its name reveals one. */
export function findImageSourceName(path: string): string | undefined {
  const exportedStem = getVideoSourceName(path);
  const stem = exportedStem.replace(ROBOFLOW_SUFFIX, "");
  const video = FRAME_NAME_PATTERNS.map((pattern) => pattern.exec(stem)?.[1]).find(Boolean);
  // A prefix such as "train_frame_12" names a split, and no video.
  if (video && !parseSplitName(video)) return video;
  return stem === exportedStem ? findVideoDirectory(path, stem) : stem;
}
