// The sources of the person crops in unlabelled data: given boxes, a detector, the teacher, or the whole image.

import { isAbsolute } from "node:path";
import { UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { type Box, intersectRectangles, type PersonBox, type Size } from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { readImage } from "../../../media/images.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { readTimedFrames, readVideo } from "../../../media/video-reader.js";
import type { Detector } from "../../../runtime/detection/detector.js";
import { createFullImageRoi, createPersonRoi, type PoseEstimator } from "../../../runtime/pose/estimator.js";
import { selectEvenlySpaced } from "../../../train/report-figures.js";
import {
  DEFAULT_DETECTOR,
  groupBoxesByFrame,
  groupBoxesByInput,
  openDetector,
  readInputBoxes,
} from "../predict/boxes.js";
import type { PoseRecipe } from "../recipes.js";
import { createVideoLocator, hasSmallPerson, locatePersonInImage } from "./person-locator.js";

/** The rate at which video frames are sampled, per second. Poses that are closer in time add little information. */
const SAMPLING_FRAME_RATE = 3;
/** The minimum length of a person box's longer side, in pixels. The joints of a smaller person are not resolvable. */
const MIN_BOX_SIZE = 32;
/** This many images of each path decide whether its images are already crops, which saves a teacher run on each. */
const PROBE_IMAGE_COUNT = 16;
const MAX_SMALL_PERSON_FRACTION = 0.5;

/** A sampled video frame at `time`, in seconds. `findCrops` is called only for the frames that are used. */
export interface SampledFrame {
  readonly image: Pixels;
  readonly time: number;
  findCrops(): Promise<Box[]>;
}

/** Finds the padded box of each person. */
export interface CropSource {
  /**
   * The files and the settings that determine the crops of the file at `path`. Absent only for an image whose crops
   * are too cheap to cache.
   */
  getCacheInputs(path: string): { readonly files: readonly string[]; readonly settings: unknown } | undefined;
  findImageCrops(image: Pixels, path: string): Promise<Box[]>;
  sampleFrames(path: string): AsyncIterable<SampledFrame>;
}

/** The teacher that locates people, with the digest of its weights. */
export interface LocatingTeacher {
  readonly estimator: PoseEstimator;
  readonly fingerprint: string;
}

function toPersonCrops(boxes: readonly PersonBox[]): Box[] {
  const isLargeEnough = ({ width, height }: Size): boolean =>
    Math.min(width, height) > 0 && Math.max(width, height) >= MIN_BOX_SIZE;
  return boxes.filter(isLargeEnough).map((box) => createPersonRoi(box).crop);
}

async function* sampleFramesAtFixedRate(
  path: string,
  findCrops: (frame: Pixels) => Promise<Box[]>,
): AsyncGenerator<SampledFrame> {
  let frameIndex = 0;
  for await (const image of readVideo({ path }, { frameRate: SAMPLING_FRAME_RATE })) {
    yield { image, time: frameIndex++ / SAMPLING_FRAME_RATE, findCrops: () => findCrops(image) };
  }
}

export function createDetectorSource(detector: Detector, name: string): CropSource {
  const findCrops = async (image: Pixels): Promise<Box[]> => toPersonCrops(await detector(image));
  return {
    // Entries without this version may hold the boxes of a misread output format.
    getCacheInputs: () => ({ files: isAbsolute(name) ? [name] : [], settings: [name, "version 2"] }),
    findImageCrops: findCrops,
    sampleFrames: (path) => sampleFramesAtFixedRate(path, findCrops),
  };
}

const findFullImageCrop = async (image: Pixels): Promise<Box[]> => [createFullImageRoi(image).crop];

export const FULL_IMAGE_SOURCE: CropSource = {
  getCacheInputs: (path) => (isVideoPath(path) ? { files: [], settings: "none" } : undefined),
  findImageCrops: findFullImageCrop,
  sampleFrames: (path) => sampleFramesAtFixedRate(path, findFullImageCrop),
};

/** Tests on a sample of `imagePaths` whether they need cropping. An unreadable image is reported when all are read. */
async function needsCropping(estimator: PoseEstimator, imagePaths: readonly string[]): Promise<boolean> {
  const sampledPaths = selectEvenlySpaced(imagePaths, PROBE_IMAGE_COUNT);
  let smallPersonCount = 0;
  for (const path of sampledPaths) {
    const image = await readImage(path).catch(() => undefined);
    if (image && (await hasSmallPerson(estimator, image))) smallPersonCount++;
  }
  return smallPersonCount > MAX_SMALL_PERSON_FRACTION * sampledPaths.length;
}

async function createTeacherSource(
  { estimator, fingerprint }: LocatingTeacher,
  fileGroups: readonly (readonly string[])[],
): Promise<CropSource> {
  const croppedImagePaths = new Set<string>();
  for (const files of fileGroups) {
    const imagePaths = files.filter((path) => !isVideoPath(path));
    if (!(await needsCropping(estimator, imagePaths))) for (const path of imagePaths) croppedImagePaths.add(path);
  }
  return {
    getCacheInputs: (path) => (croppedImagePaths.has(path) ? undefined : { files: [], settings: fingerprint }),
    findImageCrops: async (image, path) =>
      croppedImagePaths.has(path) ? findFullImageCrop(image) : [await locatePersonInImage(estimator, image)],
    sampleFrames(path) {
      const locatePerson = createVideoLocator(estimator);
      return sampleFramesAtFixedRate(path, async (frame) => [await locatePerson(frame)]);
    },
  };
}

/** Reads the boxes of `files` from the COCO file `boxFile`. */
async function createBoxSource(
  boxFile: string,
  files: readonly string[],
  notify: JobEventListener,
): Promise<CropSource> {
  const boxGroups = groupBoxesByInput(await readInputBoxes(boxFile), files, boxFile);
  const boxesByPath = new Map(files.map((path, index) => [path, boxGroups[index]]));
  const frameBoxesByPath = new Map(
    files.filter(isVideoPath).map((path) => [path, groupBoxesByFrame(boxesByPath.get(path) ?? [], boxFile)]),
  );
  const unusedCount = boxGroups.filter(({ length }) => length === 0).length;
  if (unusedCount > 0) {
    notify(
      createNoteEvent(
        `${unusedCount} of ${files.length} unlabelled files have no box in ${boxFile}, and are not used.`,
      ),
    );
  }
  const clipToCrops = (boxes: readonly PersonBox[], image: Size): Box[] =>
    toPersonCrops(boxes.map((box) => intersectRectangles(box, { ...image, x: 0, y: 0 })));
  return {
    getCacheInputs: (path) => (isVideoPath(path) ? { files: [], settings: boxesByPath.get(path) } : undefined),
    findImageCrops: async (image, path) => clipToCrops(boxesByPath.get(path) ?? [], image),
    // Any frame may be the one with boxes, so the first such frame of each sampling interval is used.
    async *sampleFrames(path) {
      const boxesByFrame = frameBoxesByPath.get(path);
      if (!boxesByFrame?.size) return;
      let frameIndex = 0;
      let lastInterval = -1;
      for await (const { time, ...image } of readTimedFrames(path)) {
        const boxes = boxesByFrame.get(frameIndex++);
        const interval = Math.floor(time * SAMPLING_FRAME_RATE + 0.01);
        if (!boxes || interval === lastInterval) continue;
        lastInterval = interval;
        yield { image, time, findCrops: async () => clipToCrops(boxes, image) };
      }
    },
  };
}

/** Opens the source that `recipe` selects. `fileGroups` has the files of each `--unlabelled` path. */
export async function openCropSource(
  { boxes, detector, locatePeople }: PoseRecipe,
  fileGroups: readonly (readonly string[])[],
  openTeacher: () => LocatingTeacher,
  notify: JobEventListener,
): Promise<CropSource> {
  if (boxes && detector) throw new UserError("--boxes and --detector are mutually exclusive. Pass only one of them.");
  if (boxes) return createBoxSource(boxes, [...new Set(fileGroups.flat())], notify);
  if (detector === "none") return locatePeople ? createTeacherSource(openTeacher(), fileGroups) : FULL_IMAGE_SOURCE;
  const name = detector ?? DEFAULT_DETECTOR;
  return createDetectorSource(await openDetector(name, notify), name);
}
