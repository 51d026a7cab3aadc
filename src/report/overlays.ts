import { existsSync } from "node:fs";
import { dirname, extname, join, relative, resolve } from "node:path";
import { UserError } from "../core/errors.js";
import type { Pixels } from "../core/image.js";
import { drawSvgOverlay } from "../media/canvas.js";
import { isGeneratedImage, isWritableImagePath, readImage, writeImage } from "../media/images.js";
import { isVideoPath } from "../media/video-probe.js";
import { isGeneratedVideo } from "../media/video-writer.js";
import type { Person } from "../runtime/pose/estimator.js";
import { drawPose, drawPoseOverlay, type OverlayPerson } from "../runtime/pose/overlay.js";
import { KEYPOINT_SCORE_THRESHOLD, type Keypoint, type Skeleton } from "../runtime/pose/skeleton.js";

/** Returns a copy of `image` with `poses` drawn on it: the left side in orange, the right in blue, the center in white. */
export function drawPoses(
  image: Pixels,
  poses: readonly (readonly Keypoint[])[],
  skeleton: Skeleton,
  minScore = KEYPOINT_SCORE_THRESHOLD,
): Promise<Pixels> {
  const shapes = poses.flatMap((pose) => drawPose(pose, skeleton, minScore));
  return drawSvgOverlay(image, shapes);
}

/** Like `drawPoses`, but also draws each person's box, unless the box is the whole image. */
export function drawPosesWithBoxes(
  image: Pixels,
  people: readonly OverlayPerson[],
  skeleton: Skeleton,
): Promise<Pixels> {
  return drawSvgOverlay(image, drawPoseOverlay(image, people, skeleton));
}

function getCommonDirectory(files: readonly string[]): string {
  let directory = dirname(resolve(files[0]));
  for (const file of files) while (/^\.\.(\/|$)/.test(relative(directory, file))) directory = dirname(directory);
  return directory;
}

const isMp4Path = (path: string): boolean => /\.mp4$/i.test(path);

/** Returns the extension to append to `input`. A video's overlay is an MP4. An image keeps its format if it is writable. */
function getOverlaySuffix(input: string): string {
  if (isVideoPath(input)) return isMp4Path(input) ? "" : ".mp4";
  return isWritableImagePath(input) ? "" : ".png";
}

/** Returns each input's output path: `target` if it is a file, or else the input's relative path under `target`. */
export function resolveOverlayPaths(inputs: readonly string[], target: string): string[] {
  if (inputs.length === 0) return [];
  const isFile =
    isWritableImagePath(target) || isVideoPath(target) || /^\.(gif|bmp|tiff?|svg|pdf)$/i.test(extname(target));
  if (isFile && inputs.length > 1) {
    throw new UserError(`--draw ${target} is one file, but there are ${inputs.length} inputs. Pass a directory.`);
  }
  if (isFile && isVideoPath(inputs[0]) && !isMp4Path(target)) {
    throw new UserError(`--draw ${target}: the overlay of a video is written as an MP4. Use the extension .mp4.`);
  }
  const root = getCommonDirectory(inputs);
  return isFile ? [target] : inputs.map((input) => join(target, relative(root, input) + getOverlaySuffix(input)));
}

/** Throws if writing the overlays of `inputs` to `paths` would replace any file other than an earlier overlay. */
export async function assertOverlayPathsReplaceable(
  paths: readonly string[],
  inputs: readonly string[],
): Promise<void> {
  for (const [index, path] of paths.entries()) {
    if (!existsSync(path)) continue;
    const isGenerated = await (isVideoPath(inputs[index]) ? isGeneratedVideo : isGeneratedImage)(path);
    if (isGenerated && resolve(path) !== resolve(inputs[index])) continue;
    const reason = isGenerated ? "an input" : "not an earlier --draw output";
    throw new UserError(`--draw would replace ${path}, which is ${reason}. Pass another path.`);
  }
}

/** Draws `people` on the image at `imagePath`, and writes the result to `outputPath`. */
export async function writeOverlayImage(
  imagePath: string,
  people: readonly Person[],
  skeleton: Skeleton,
  outputPath: string,
): Promise<void> {
  await writeImage(outputPath, await drawPosesWithBoxes(await readImage(imagePath), people, skeleton), {
    drawing: true,
  });
}
