import { dirname } from "node:path";
import { UserError } from "../../../core/errors.js";
import { binarizeFrame, type GrayFrame, sliceColumns } from "../../../core/image.js";
import type { NdArray } from "../../../core/ndarray.js";
import { prefetch } from "../../../data/prefetch.js";
import { readGrayImage } from "../../../media/images.js";
import {
  alignSilhouette,
  GAIT_INPUT_SIZE,
  getCroppedSize,
  isLikelySilhouette,
  isLossyImagePath,
  rescaleBinaryMask,
} from "../../../runtime/gait/silhouettes.js";
import type { Modality } from "./dataset.js";
import {
  createShapeError,
  getOrComputeFrames,
  isPickleName,
  readPickledFrames,
  resolveSequenceFiles,
  toGrayBytes,
} from "./files.js";
import { readSkeletonMaps } from "./skeletons.js";

/** A sequence's aligned frames, uint8 [T, H, H, C]. */
export interface AlignedSequence extends NdArray<Uint8Array> {
  /** The number of blank frames that were dropped. */
  readonly blankFrameCount: number;
}

/** One [H, H] plane for each recorded frame, or null for a blank frame. */
type Silhouettes = (Uint8Array | null)[];

async function readAndAlignImages(paths: readonly string[], height: number): Promise<Silhouettes> {
  const silhouettes: Silhouettes = [];
  let nonSilhouetteCount = 0;
  for await (const [index, frame] of prefetch(0, paths.length, (pathIndex) => readGrayImage(paths[pathIndex]))) {
    if (!isLikelySilhouette(frame)) nonSilhouetteCount++;
    silhouettes.push(alignSilhouette(isLossyImagePath(paths[index]) ? binarizeFrame(frame) : frame, height));
  }
  if (nonSilhouetteCount <= paths.length / 2) return silhouettes;
  throw new UserError(
    `${dirname(paths[0])}: ${nonSilhouetteCount} of ${paths.length} images are not silhouettes. ` +
      "Segment the subject first, as a white mask on a black background.",
  );
}

function toGrayFrames(path: string, frames: readonly NdArray[]): GrayFrame[] {
  return frames.map((frame) => {
    const [height, width, ...extraDims] = frame.shape.filter((size) => size !== 1);
    // An array with three columns contains keypoints, and would otherwise be read as a blank frame.
    if (!(width > 3) || extraDims.length > 0)
      throw createShapeError(path, frames, "silhouettes [frames, height, width]");
    return { width, height, data: toGrayBytes(frame) };
  });
}

function hasAlignedSize({ width, height }: GrayFrame, alignedHeight: number): boolean {
  return height === alignedHeight && (width === height || width === getCroppedSize(height).width);
}

/** Pads a frame that is already aligned to a square, if its sides were cropped. Returns null for a blank frame. */
function padAlignedFrame(frame: GrayFrame): Uint8Array | null {
  const { width, height, data } = frame;
  if (data.every((intensity) => intensity === 0)) return null;
  const mask = rescaleBinaryMask(frame);
  return width === height ? mask.data : sliceColumns(mask, (width - height) / 2, height);
}

/** Reads images or one .pkl file, and aligns the frames unless they are already aligned. */
async function readSilhouettes(paths: readonly string[], height: number, shouldCache: boolean): Promise<Silhouettes> {
  const [firstPath] = paths;
  const readCached = (align: () => Promise<Silhouettes>): Promise<Silhouettes> =>
    getOrComputeFrames(paths, shouldCache, align, height === GAIT_INPUT_SIZE.height ? "" : `\n${height}`);
  if (!isPickleName(firstPath)) return readCached(() => readAndAlignImages(paths, height));
  const frames = toGrayFrames(firstPath, await readPickledFrames(firstPath));
  if (frames.every((frame) => hasAlignedSize(frame, height))) return frames.map(padAlignedFrame);
  return readCached(async () => frames.map((frame) => alignSilhouette(frame, height)));
}

/** Interleaves planes, indexed [T][C], into one array [T, height, height, C]. */
function interleavePlanes(frames: readonly (readonly Uint8Array[])[], height: number): NdArray<Uint8Array> {
  const channelCount = frames[0].length;
  const pixelCount = height * height;
  const data = new Uint8Array(frames.length * pixelCount * channelCount);
  for (const [frameIndex, planes] of frames.entries()) {
    for (const [channel, plane] of planes.entries()) {
      const offset = frameIndex * pixelCount * channelCount + channel;
      if (channelCount === 1) data.set(plane, offset);
      else for (let pixel = 0; pixel < pixelCount; pixel++) data[offset + pixel * channelCount] = plane[pixel];
    }
  }
  return { dtype: "uint8", shape: [frames.length, height, height, channelCount], data };
}

async function readRequiredSkeletonMaps(
  sequencePath: string,
  skeletonPath: string | undefined,
  frameCount: number,
  shouldCache: boolean,
): Promise<Uint8Array[][]> {
  if (!skeletonPath) {
    throw new UserError(
      `${sequencePath}: the model requires skeletons in addition to silhouettes. Add OpenGait's 0_heatmap.pkl to the ` +
        "sequence directory, or COCO keypoints [frames][17][x, y, score] as keypoints.json or keypoints.pkl.",
    );
  }
  const skeletonMaps = await readSkeletonMaps(skeletonPath, shouldCache);
  if (skeletonMaps.length === frameCount) return skeletonMaps;
  throw new UserError(
    `${skeletonPath}: the skeleton frame count (${skeletonMaps.length}) must equal the silhouette count ` +
      `(${frameCount}). Provide one skeleton for each silhouette, including blank ones.`,
  );
}

/**
 * Reads the sequence in a directory or a single .pkl file, and drops its blank frames. With skeletons, the channels
 * are the limb map, the joint map and the silhouette. `shouldCache` stores the aligned frames in the disk cache.
 */
export async function readSequence(
  path: string,
  modality: Modality,
  shouldCache = false,
  height = GAIT_INPUT_SIZE.height,
): Promise<AlignedSequence> {
  const files = await resolveSequenceFiles(path);
  const silhouettes = await readSilhouettes(files.silhouettes, height, shouldCache);
  if (silhouettes.every((silhouette) => silhouette === null)) {
    throw new UserError(`${path}: every frame of this sequence is blank. Silhouettes must be white on black.`);
  }
  const skeletonMaps =
    modality === "silhouette"
      ? []
      : await readRequiredSkeletonMaps(path, files.skeletons, silhouettes.length, shouldCache);
  const frames = silhouettes.flatMap((silhouette, frameIndex) =>
    silhouette ? [[...(skeletonMaps[frameIndex] ?? []), silhouette]] : [],
  );
  return { ...interleavePlanes(frames, height), blankFrameCount: silhouettes.length - frames.length };
}
