import { basename, resolve } from "node:path";
import * as z from "zod";
import { formatTruncatedList, rethrowWithHint, UserError } from "../../../core/errors.js";
import type { JobEventListener } from "../../../core/events.js";
import { computeArea, type PersonBox, toRectangle } from "../../../core/geometry.js";
import { validateWithSchema } from "../../../core/validate.js";
import {
  COCO_PERSON_CATEGORY_ID,
  cocoBoxSchema,
  cocoCrowdSchema,
  cocoIdSchema,
  cocoNumberSchema,
} from "../../../data/coco.js";
import { matchesPathSuffix, normalizePath } from "../../../formats/files.js";
import { readJson } from "../../../formats/text.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { createDetector, type Detector } from "../../../runtime/detection/detector.js";
import { openThirdPartyModel } from "../../../runtime/node/hub-models.js";
import { getImageId, normalizeImageId } from "../datasets/files.js";

// This module provides person boxes from two sources: a detector, and boxes that the caller provides.

export const DEFAULT_DETECTOR = "hf:opencv/object_detection_yolox";

export function resolveDetectorFile(name: string): string {
  return name === DEFAULT_DETECTOR ? `${name}/object_detection_yolox_2022nov.onnx` : name;
}

/** Opens a YOLOX or Ultralytics ONNX detector by its path or `hf:` name. */
export async function openDetector(name: string, notify: JobEventListener): Promise<Detector> {
  const pendingModel = openThirdPartyModel(resolveDetectorFile(name), notify);
  const hint =
    "Pass a YOLOX or Ultralytics ONNX file as --detector, or --detector none if each image is the crop of one person.";
  const rethrow = rethrowWithHint("The default person detector", hint);
  return createDetector(await (name === DEFAULT_DETECTOR ? pendingModel.catch(rethrow) : pendingModel));
}

/** A caller's person box, without padding. */
export const inputBoxSchema = z.object({
  /** The path, or a suffix of the path, of the box's image or video. It is required only with several inputs. */
  input: z.string().optional(),
  /** The zero-based frame index in a video. The default is 0. */
  frame: z.int().nonnegative().optional(),
  x: z.number(),
  y: z.number(),
  width: z.number().positive(),
  height: z.number().positive(),
  score: z.number().optional(),
});

/** `imageId` is the `image_id` in a COCO file: a video's frame index, or the id of an image if `input` is absent. */
export type InputBox = z.output<typeof inputBoxSchema> & { readonly imageId?: string };

const cocoBoxEntrySchema = z.object({
  image_id: cocoIdSchema.optional(),
  file_name: z.string().trim().nullish(),
  category_id: cocoIdSchema.default(COCO_PERSON_CATEGORY_ID),
  bbox: cocoBoxSchema,
  score: cocoNumberSchema.optional(),
  iscrowd: cocoCrowdSchema,
});

const annotationFileSchema = z.object({
  images: z.array(z.object({ id: cocoIdSchema, file_name: z.string() })),
  annotations: z.array(cocoBoxEntrySchema.required({ image_id: true })),
  categories: z.array(
    z.object({ id: cocoIdSchema, name: z.string().default(""), keypoints: z.array(cocoIdSchema).nullish() }),
  ),
});

/** Returns the person entries of a COCO results file (an array) or annotation file (an object). */
function parsePersonEntries(content: unknown, file: string): z.output<typeof cocoBoxEntrySchema>[] {
  if (Array.isArray(content)) {
    const results = validateWithSchema(z.array(cocoBoxEntrySchema), content, file);
    return results.filter(({ category_id }) => category_id === COCO_PERSON_CATEGORY_ID);
  }
  const { images, annotations, categories } = validateWithSchema(annotationFileSchema, content, file);
  const fileNameById = new Map(images.map(({ id, file_name }) => [id, file_name]));
  const personCategories = categories.filter(
    ({ name, keypoints }) => categories.length === 1 || keypoints?.length || /^person$/i.test(name),
  );
  return annotations
    .filter(({ category_id }) => personCategories.some(({ id }) => id === category_id))
    .map((annotation) => ({ ...annotation, file_name: fileNameById.get(annotation.image_id) }));
}

/** Reads the person boxes in a COCO results or annotation file. Crowds and empty boxes are skipped. */
export async function readInputBoxes(file: string): Promise<InputBox[]> {
  return parsePersonEntries(await readJson(file), file)
    .filter(({ iscrowd, bbox }) => !iscrowd && bbox.width > 0 && computeArea(bbox) > 0)
    .map(({ image_id, file_name, bbox, score }) => ({
      ...toRectangle(bbox),
      score,
      input: file_name || undefined,
      imageId: image_id,
    }));
}

/** Maps each of the file `names` in the boxes to the `paths` that it may refer to. */
function matchNamesToPaths(names: readonly string[], paths: readonly string[]): Map<string, readonly string[]> {
  const pathsByBaseName = Map.groupBy(paths, (path) => basename(path).normalize());
  const matches = names.map((name) => {
    const baseNameMatches = pathsByBaseName.get(basename(normalizePath(name))) ?? [];
    return { name, baseNameMatches, suffixMatches: baseNameMatches.filter((path) => matchesPathSuffix(path, name)) };
  });
  // A match by base name alone allows for moved files, but excludes any path that another name matches as a suffix.
  const suffixMatchedPaths = new Set(matches.flatMap(({ suffixMatches }) => suffixMatches));
  return new Map(
    matches.map(({ name, baseNameMatches, suffixMatches }) => [
      name,
      suffixMatches.length > 0 ? suffixMatches : baseNameMatches.filter((path) => !suffixMatchedPaths.has(path)),
    ]),
  );
}

/** Returns the boxes of each of `inputs`, and ignores those of other files. Error messages refer to `boxes` as `source`. */
export function groupBoxesByInput(boxes: readonly InputBox[], inputs: readonly string[], source: string): InputBox[][] {
  const paths = [...new Set(inputs.map((input) => resolve(input)))];
  const pathsByName = matchNamesToPaths([...new Set(boxes.flatMap(({ input }) => input ?? []))], paths);
  const pathsByImageId = Map.groupBy(paths, getImageId);
  const areAllVideos = paths.every(isVideoPath);

  function findCandidatePaths({ input, imageId }: InputBox): readonly string[] {
    if (input !== undefined) return pathsByName.get(input) ?? [];
    return imageId === undefined || areAllVideos ? paths : (pathsByImageId.get(normalizeImageId(imageId)) ?? []);
  }

  const boxesByPath = Map.groupBy(boxes, (box) => {
    const candidates = findCandidatePaths(box);
    if (candidates.length < 2) return candidates[0];
    throw new UserError(
      `${source}: a box could belong to any of ${formatTruncatedList(candidates)}. Set each box's file path.`,
    );
  });
  if (boxes.length > 0 && !paths.some((path) => boxesByPath.has(path))) {
    throw new UserError(`${source}: no box belongs to ${formatTruncatedList(inputs, 3)}. Set each box's file name.`);
  }
  return inputs.map((input) => {
    const inputBoxes = boxesByPath.get(resolve(input)) ?? [];
    const names = [...new Set(inputBoxes.flatMap((box) => box.input ?? []))];
    if (names.length < 2 || names.every((name) => matchesPathSuffix(resolve(input), name))) return inputBoxes;
    throw new UserError(`${source}: ${input} could be any of ${formatTruncatedList(names)}. Set each box's file path.`);
  });
}

/** Groups the boxes of one video by frame index. Error messages refer to `boxes` as `source`. */
export function groupBoxesByFrame(boxes: readonly InputBox[], source: string): Map<number, PersonBox[]> {
  return Map.groupBy(boxes, ({ frame, imageId = "0" }) => {
    if (/^\d+$/.test(imageId)) return frame ?? Number(imageId);
    throw new UserError(`${source}: for a video, image_id must be a zero-based frame index, not "${imageId}".`);
  });
}
