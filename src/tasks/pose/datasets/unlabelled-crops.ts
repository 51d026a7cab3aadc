import pLimit from "p-limit";
import { createEnginePredictor } from "../../../backend/predictor.js";
import type { PoseCard } from "../../../core/card.js";
import { createNoteEvent } from "../../../core/events.js";
import { type Box, type Size, scaleBox } from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { range } from "../../../core/math.js";
import { computeFrameCacheKey } from "../../../data/frame-cache.js";
import type { SpillFile, SpillReader } from "../../../data/spill-file.js";
import { type FileErrors, validateFiles } from "../../../data/unreadable-files.js";
import { fromPixels } from "../../../media/canvas.js";
import { readImage } from "../../../media/images.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { fingerprintModel } from "../../../models/model-file.js";
import { getOrComputeCached, getOrComputeCachedItems } from "../../../platform/disk-cache.js";
import { ensureFfmpeg } from "../../../platform/install/ffmpeg.js";
import { createPoseEstimator } from "../../../runtime/pose/estimator.js";
import { type DataContext, getEvalHardware } from "../../../train/data-module.js";
import { listMediaFiles, listPredictionInputs } from "../predict/inputs.js";
import type { PoseRecipe } from "../recipes.js";
import { type CropSource, type LocatingTeacher, openCropSource } from "./crop-sources.js";
import type { PersonInstance } from "./dataset.js";

/** The extracted region is this many times the crop's size, so that augmentation can rotate and enlarge the crop. */
const CONTEXT_FACTOR = 1.5;

/** The duplicate filter compares grayscale thumbnails of this width and height. */
const THUMBNAIL_SIZE = 32;
/** A thumbnail pixel has changed if its intensity differs by more than this, which exceeds sensor and codec noise. */
const INTENSITY_THRESHOLD = 10;
const MIN_CHANGED_PIXELS = 4;
/** The number of accepted images that the duplicate filter compares a new image with. */
const HISTORY_LENGTH = 32;

/** An unlabelled person. For a crop from a video, `time` is the frame's timestamp in seconds. */
export type UnlabelledCrop = PersonInstance & { readonly time?: number };
/** An `UnlabelledCrop` whose `bytes`, if it has any, are in a spill file instead of memory. */
export type SpilledCrop = Omit<UnlabelledCrop, "bytes"> & { readonly readBytes?: SpillReader };

export function readSpilledCrops(crops: readonly SpilledCrop[]): UnlabelledCrop[] {
  return crops.map(({ readBytes, ...crop }) => ({ ...crop, bytes: readBytes?.() }));
}

/** Returns the mean intensity in each cell of a `THUMBNAIL_SIZE` × `THUMBNAIL_SIZE` grid over the image. */
function computeThumbnail({ width, height, channels, data }: Pixels): Float32Array {
  const sums = new Float32Array(THUMBNAIL_SIZE ** 2);
  const counts = new Float32Array(THUMBNAIL_SIZE ** 2);
  const columns = range(width).map((x) => Math.floor((x * THUMBNAIL_SIZE) / width));
  for (let y = 0, offset = 0; y < height; y++) {
    const rowStart = THUMBNAIL_SIZE * Math.floor((y * THUMBNAIL_SIZE) / height);
    for (const column of columns) {
      for (let channel = 0; channel < channels; channel++) sums[rowStart + column] += data[offset++];
      counts[rowStart + column] += channels;
    }
  }
  return sums.map((sum, index) => sum / (counts[index] || 1));
}

function areNearDuplicates(a: Float32Array, b: Float32Array): boolean {
  const changedPixels = a.filter((intensity, index) => Math.abs(intensity - b[index]) > INTENSITY_THRESHOLD);
  return changedPixels.length < MIN_CHANGED_PIXELS;
}

/** Rejects the images of a sequence that are near-duplicates of a recently accepted one. */
export class DuplicateFilter {
  readonly #recentThumbnails: Float32Array[] = [];

  /** Returns whether `image` differs from all the recently accepted images, and if so adds it to them. */
  accept(image: Pixels): boolean {
    const thumbnail = computeThumbnail(image);
    if (this.#recentThumbnails.some((recent) => areNearDuplicates(thumbnail, recent))) return false;
    this.#recentThumbnails.push(thumbnail);
    if (this.#recentThumbnails.length > HISTORY_LENGTH) this.#recentThumbnails.shift();
    return true;
  }
}

/** Returns the range of pixels within `radius` of `center`, clipped to an axis of `axisLength` pixels. */
function computePixelRange(center: number, radius: number, axisLength: number): [start: number, length: number] {
  const start = Math.max(Math.floor(center - radius), 0);
  return [start, Math.min(Math.ceil(center + radius) + 1, axisLength) - start];
}

/**
 * Encodes the region of `frame` around `box` as a JPEG, downscaled so that the box's longer side is at most
 * `maxBoxSize` pixels. The returned `box` is in the JPEG's coordinates.
 */
async function encodeRegion(
  frame: Pixels,
  box: Box,
  maxBoxSize: number,
): Promise<Pick<PersonInstance, "box" | "bytes">> {
  const boxSize = Math.max(box.width, box.height);
  const radius = (CONTEXT_FACTOR * boxSize) / 2;
  const [left, width] = computePixelRange(box.center.x, radius, frame.width);
  const [top, height] = computePixelRange(box.center.y, radius, frame.height);
  const scale = Math.min(maxBoxSize / boxSize, 1);
  const scaleLength = (length: number): number => Math.max(Math.round(scale * length), 1);
  const bytes = await fromPixels(frame)
    .extract({ left, top, width, height })
    .resize(scaleLength(width), scaleLength(height), { fit: "fill" })
    .jpeg({ quality: 92 })
    .toBuffer();
  const center = { x: (box.center.x - left) * scale, y: (box.center.y - top) * scale };
  return { box: { ...scaleBox(box, scale), center }, bytes };
}

/** Yields a crop of each person in the sampled frames of the video at `path`. Near-duplicate frames are skipped. */
export async function* extractVideoCrops(
  path: string,
  source: CropSource,
  maxBoxSize: number,
): AsyncGenerator<UnlabelledCrop> {
  const duplicateFilter = new DuplicateFilter();
  for await (const { image, time, findCrops } of source.sampleFrames(path)) {
    if (!duplicateFilter.accept(image)) continue;
    for (const box of await findCrops()) yield { image: path, time, ...(await encodeRegion(image, box, maxBoxSize)) };
  }
}

interface ExtractedCrops {
  readonly crops: SpilledCrop[];
  readonly fileCount: number;
  /** The unreadable files, which were skipped. */
  readonly fileErrors: FileErrors;
}

/**
 * Returns a crop of each person in the images and videos at `paths`. Crops from videos are downscaled to the largest
 * input size of the student and its teachers, and written to `spillFile`. Detections are cached on disk.
 */
export async function extractPersonCrops(
  paths: readonly string[],
  recipe: PoseRecipe,
  studentInputSize: Size,
  spillFile: SpillFile,
  { teachers, device, notify, unreadableFileHint }: DataContext<PoseCard>,
): Promise<ExtractedCrops> {
  // A run with `legacyConventions` keeps the overlays from --draw that it started with.
  const listInputs = recipe.legacyConventions ? listMediaFiles : listPredictionInputs;
  const fileGroups = await Promise.all(paths.map((path) => listInputs(path, notify)));
  const files = [...new Set(fileGroups.flat())];
  if (files.some(isVideoPath)) await ensureFfmpeg(notify);
  const inputSizes = [studentInputSize, ...teachers.map(({ card }) => card.input)];
  const maxBoxSize = Math.max(...inputSizes.flatMap(({ width, height }) => [width, height]));

  using resources = new DisposableStack();
  function openTeacher(): LocatingTeacher {
    const predictor = resources.use(createEnginePredictor(teachers[0], getEvalHardware(device)));
    return { estimator: createPoseEstimator(predictor, false), fingerprint: fingerprintModel(teachers[0]) };
  }
  const source = await openCropSource(recipe, fileGroups, openTeacher, notify);
  async function findCacheKey(path: string, ...suffix: string[]): Promise<string | undefined> {
    const inputs = source.getCacheInputs(path);
    return inputs && computeFrameCacheKey([path, ...inputs.files], [inputs.settings, maxBoxSize, ...suffix]);
  }

  const spillCrop = ({ bytes, ...crop }: UnlabelledCrop): SpilledCrop => ({
    ...crop,
    readBytes: bytes && spillFile.append(bytes),
  });

  async function loadVideoCrops(path: string): Promise<SpilledCrop[]> {
    const cacheKey = (await findCacheKey(path, "each")) as string;
    return getOrComputeCachedItems("people", cacheKey, () => extractVideoCrops(path, source, maxBoxSize), spillCrop);
  }

  const duplicateFilter = new DuplicateFilter();
  let duplicateCount = 0;
  async function loadImageCrops(path: string): Promise<SpilledCrop[]> {
    const image = await readImage(path);
    if (!duplicateFilter.accept(image)) {
      duplicateCount++;
      return [];
    }
    const findCrops = (): Promise<Box[]> => source.findImageCrops(image, path);
    const cacheKey = await findCacheKey(path);
    const boxes = await (cacheKey ? getOrComputeCached("people", cacheKey, findCrops) : findCrops());
    return boxes.map((box) => ({ image: path, box }));
  }

  const cropsByFile: SpilledCrop[][] = [];
  // Files are processed sequentially, so that timing does not determine which of two near-duplicates is kept.
  const runSequentially = pLimit(1);
  const processFile = (file: string): Promise<unknown> =>
    runSequentially(async () =>
      cropsByFile.push(await (isVideoPath(file) ? loadVideoCrops(file) : loadImageCrops(file))),
    );
  const { skipUnreadable } = recipe;
  const fileErrors = await validateFiles(
    { fileKind: "files", trainingFiles: files, evaluationFiles: [], skipUnreadable, unreadableFileHint },
    processFile,
    notify,
  );
  if (duplicateCount > 0) notify(createNoteEvent(`Skipped ${duplicateCount} unlabelled images as near-duplicates.`));
  return { crops: cropsByFile.flat(), fileCount: files.length, fileErrors };
}
