import { basename, extname, resolve } from "node:path";
import * as z from "zod";
import { chunk } from "../../../core/collections.js";
import { UserError } from "../../../core/errors.js";
import { type Box, boundingBox, computeArea } from "../../../core/geometry.js";
import { formatShape } from "../../../core/ndarray.js";
import { validateWithSchema } from "../../../core/validate.js";
import { COCO_PERSON_CATEGORY_ID, cocoBoxSchema, cocoIdSchema, cocoNumberSchema } from "../../../data/coco.js";
import { writeAtomically } from "../../../formats/files.js";
import { getMatArray, readMat } from "../../../formats/mat.js";
import { readJson } from "../../../formats/text.js";
import type { Person } from "../../../runtime/pose/estimator.js";
import type { PoseDetection } from "../metrics/oks.js";
import type { InputBox } from "../predict/boxes.js";
import type { AnnotatedImage } from "./dataset.js";
import { findFirstDuplicate, getImageId } from "./files.js";

/** The people predicted in one image or video. */
export interface InputPredictions {
  readonly input: string;
  /** In a video, a person has one entry for each `frame` in which they appear, with one track `id`. `time` is in seconds. */
  readonly people: readonly (Person & { readonly id?: number; readonly frame?: number; readonly time?: number })[];
}

const ENTRIES_PER_WRITE = 1000;

const isMatPath = (file: string): boolean => extname(file).toLowerCase() === ".mat";

const roundToThousandths = (value: number): number => Number(value.toFixed(3));

/** Formats each person as a JSON object. `id` is the image's id, which is written as a number if it is numeric. */
function formatEntries({ input, people }: InputPredictions, id = getImageId(input)): string[] {
  const imageId = /^\d{1,15}$/.test(id) ? Number(id) : id;
  return people.map(({ id: trackId, frame, box, score, keypoints }) =>
    JSON.stringify({
      image_id: frame ?? imageId,
      file_name: input,
      track_id: trackId,
      category_id: 1,
      bbox: [box.x, box.y, box.width, box.height].map(roundToThousandths),
      score,
      keypoints: keypoints.flatMap(({ x, y, score }) => [x, y, score].map(roundToThousandths)),
    }),
  );
}

/** Writes a COCO results file with one person on each line. An image keeps the `imageId` of its input boxes. */
export function writeCocoResults(
  path: string,
  predictions: readonly InputPredictions[],
  boxesByInput?: readonly (readonly InputBox[])[],
): Promise<void> {
  const entries = predictions.flatMap((prediction, index) =>
    formatEntries(prediction, boxesByInput?.[index][0]?.imageId),
  );
  const chunks = chunk(entries, ENTRIES_PER_WRITE).map(
    (lines, index) => `${index > 0 ? "," : ""}\n${lines.join(",\n")}`,
  );
  return writeAtomically(path, ["[", ...chunks, "\n]\n"]);
}

/** An entry of a COCO results file, with its `image_id` and its optional `file_name`. */
type CocoResult<Content> = Content & { readonly id: string; readonly fileName?: string };

/** Keypoints of shape [people, joints, 2 or 3]: x, y and an optional score. */
type PoseArray = number[][][];

const boxResultSchema = z.object({
  image_id: cocoIdSchema,
  category_id: cocoIdSchema.default(COCO_PERSON_CATEGORY_ID),
  bbox: cocoBoxSchema,
  score: cocoNumberSchema,
});

/** Reads the boxes of the categories `categoryIds` from a detector's COCO results. */
export async function readPersonBoxes(
  file: string,
  categoryIds: readonly string[] = [COCO_PERSON_CATEGORY_ID],
): Promise<CocoResult<{ box: Box; score: number }>[]> {
  return validateWithSchema(z.array(boxResultSchema), await readJson(file), file)
    .filter(({ category_id }) => categoryIds.includes(category_id))
    .map(({ image_id, bbox, score }) => ({ id: image_id, box: bbox, score }));
}

const poseResultsSchema = z.array(
  z.object({ category_id: cocoIdSchema.optional().catch(undefined), keypoints: z.array(z.unknown()).catch([]) }),
);

/** Returns the number of joints in the COCO results in `file`, or undefined if it varies or the file has another format. */
export async function readResultJointCount(file: string): Promise<number | undefined> {
  const results = isMatPath(file) ? [] : (poseResultsSchema.safeParse(await readJson(file)).data ?? []);
  const jointCounts = [...new Set(results.map(({ keypoints }) => keypoints.length / 3))];
  return jointCounts.length === 1 ? jointCounts[0] : undefined;
}

/** Reads a pose model's COCO results. If they have several categories, only those in `categoryIds` are returned. */
export async function readPoseDetections(
  file: string,
  jointCount: number,
  categoryIds?: readonly string[],
): Promise<CocoResult<PoseDetection>[]> {
  const content = await readJson(file);
  const resultCategoryIds = validateWithSchema(poseResultsSchema, content, file).map(({ category_id }) => category_id);
  // A model with one class writes the same `category_id`, whichever category it was trained on.
  const selectedIds = new Set(resultCategoryIds).size > 1 ? categoryIds : undefined;
  const selectedResults = (content as unknown[]).map((result, index) =>
    !selectedIds || selectedIds.includes(resultCategoryIds[index] ?? COCO_PERSON_CATEGORY_ID) ? result : null,
  );
  const resultSchema = z.object({
    image_id: cocoIdSchema,
    file_name: z.string().optional().catch(undefined),
    keypoints: z
      .array(cocoNumberSchema)
      .length(3 * jointCount, `expected x, y and a score for each of ${jointCount} joints`),
    score: cocoNumberSchema,
    // pycocotools reads an empty list as no box.
    bbox: z.preprocess((box) => (Array.isArray(box) && box.length === 0 ? undefined : box), cocoBoxSchema.nullish()),
  });
  const results = validateWithSchema(z.array(resultSchema.nullable()), selectedResults, file);
  return results
    .filter((result) => result !== null)
    .map(({ image_id, file_name, keypoints, score, bbox }) => {
      const pose = chunk(keypoints, 3).map(([x, y]) => ({ x, y }));
      // As in pycocotools, the area of a result is that of its box, if it has one.
      return { id: image_id, fileName: file_name, pose, score, area: computeArea(bbox ?? boundingBox(pose)) };
    });
}

/** Groups the `results` of `file` by the id of their image in `images`. Those ids must be unique. */
export function groupByImageId<Content>(
  results: readonly CocoResult<Content>[],
  images: readonly AnnotatedImage[],
  file: string,
): Map<string, Content[]> {
  const duplicateId = findFirstDuplicate(images.map(({ id }) => id));
  if (duplicateId) {
    throw new UserError(`${file}: image_id ${duplicateId} matches several images. Make their file names unique.`);
  }
  // A program that predicts from image files alone cannot know their ids, so `file_name` takes precedence.
  const imagesByName = Map.groupBy(images, ({ image }) => basename(image));
  return Map.groupBy(results, ({ id, fileName = "" }) => {
    const candidates = imagesByName.get(basename(fileName)) ?? [];
    const matches =
      candidates.length > 1 ? candidates.filter(({ image }) => resolve(image) === resolve(fileName)) : candidates;
    return matches[0]?.id ?? id;
  });
}

async function readMatPoses(file: string, jointCount: number): Promise<PoseArray> {
  const { shape, data } = getMatArray(await readMat(file), "preds", file);
  if (shape.length !== 3 || shape[1] !== jointCount || ![2, 3].includes(shape[2])) {
    throw new UserError(`${file}: "preds" has shape ${formatShape(shape)}. Save it as [people, ${jointCount}, 2].`);
  }
  return chunk(chunk([...data], shape[2]), jointCount);
}

async function readJsonPoses(file: string, jointCount: number): Promise<PoseArray> {
  const jointMessage = "expected [x, y]";
  const jointSchema = z.array(z.number(), jointMessage).min(2, jointMessage).max(3, jointMessage);
  const poseMessage = `expected a list of ${jointCount} joints, each [x, y]`;
  const poseSchema = z.array(jointSchema, poseMessage).length(jointCount, poseMessage);
  const fileSchema = z.array(poseSchema, "expected a list with one pose for each person");
  return validateWithSchema(fileSchema, await readJson(file), file);
}

/** Reads predictions in the format of LSP and MPII: the `preds` array of a MATLAB file, or nested JSON arrays. */
export function readPoseArray(file: string, jointCount: number): Promise<PoseArray> {
  return isMatPath(file) ? readMatPoses(file, jointCount) : readJsonPoses(file, jointCount);
}
