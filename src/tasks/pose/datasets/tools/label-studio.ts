// Reads Label Studio's JSON export: a list of tasks, whose regions have coordinates in percent of the image size.

import { existsSync } from "node:fs";
import { unescape as decodePercentEscapes } from "node:querystring";
import { partition } from "es-toolkit";
import * as z from "zod";
import { type Box, boxFromCorner, type Point, type Size } from "../../../../core/geometry.js";
import { validateWithSchema } from "../../../../core/validate.js";
import { cocoIdSchema, cocoNumberSchema } from "../../../../data/coco.js";
import { readJson } from "../../../../formats/text.js";
import { isImagePath } from "../../../../media/images.js";
import { isInsideBox, type PoseSource, type ReaderOptions } from "../dataset.js";
import { findSplitInPath, getImageId, resolveImagePaths } from "../files.js";
import { createToolSource, logUnreadAnnotations, type ToolImage } from "./source.js";

const labelsSchema = z.array(cocoIdSchema).optional();

const resultSchema = z.object({
  type: z.string(),
  id: cocoIdSchema.optional(),
  parentID: cocoIdSchema.nullish(),
  from_id: cocoIdSchema.optional(),
  to_id: cocoIdSchema.optional(),
  original_width: cocoNumberSchema.optional(),
  original_height: cocoNumberSchema.optional(),
  value: z
    .object({
      x: cocoNumberSchema.nullish(),
      y: cocoNumberSchema.nullish(),
      width: cocoNumberSchema.nullish(),
      height: cocoNumberSchema.nullish(),
      rotation: cocoNumberSchema.nullish(),
      keypointlabels: labelsSchema,
      rectanglelabels: labelsSchema,
      labels: labelsSchema,
    })
    .default({}),
});

const annotationSchema = z.object({
  was_cancelled: z.boolean().nullish(),
  ground_truth: z.boolean().nullish(),
  result: z.array(resultSchema),
});

/** Removes the server's prefix for local files, and the query of a signed URL. */
const toImageName = (url: string): string =>
  decodePercentEscapes(url.replace(/^.*\/local-files\/?\?d=/, "").replace(/\?.*/, ""));

const taskSchema = z.object({
  // The labelling configuration chooses the key of the image.
  data: z
    .record(z.string(), z.unknown())
    .transform((data) => [data.image, ...Object.values(data)].map((url) => toImageName(String(url))).find(isImagePath))
    .pipe(z.string("expected the path or URL of an image")),
  annotations: z.array(annotationSchema),
});

const fileSignature = z.tuple([z.object({ data: z.object({}), annotations: z.array(z.unknown()) })], z.unknown());

export function isLabelStudioExport(content: unknown): boolean {
  return fileSignature.safeParse(content).success;
}

type Result = z.output<typeof resultSchema>;
type Task = z.output<typeof taskSchema>;

interface Region {
  readonly id?: string;
  readonly label: string;
}

type KeypointRegion = Region & { readonly point: Point; readonly parentId?: string | null };

/** A rotated rectangle has no `box`. It can still be the parent of keypoints. */
type RectangleRegion = Region & { readonly box: Box | undefined };

interface TaskRegions {
  readonly size?: Size;
  readonly keypoints: readonly KeypointRegion[];
  readonly rectangles: readonly RectangleRegion[];
  /** The ids of the two regions of each relation. */
  readonly relations: readonly (readonly (string | undefined)[])[];
  /** The kind of each annotation that is not read. */
  readonly unreadKinds: readonly string[];
}

type TaskLabels = Pick<ToolImage, "instances" | "error">;

/** The category of instances that have no rectangle. */
const DEFAULT_CATEGORY = "default";

function parseRegion({ id, parentID, value }: Result, size: Size): KeypointRegion | RectangleRegion | undefined {
  const label = (value.keypointlabels ?? value.rectanglelabels ?? value.labels)?.at(0);
  if (label === undefined || typeof value.x !== "number" || typeof value.y !== "number") return undefined;
  const toPixels = (x: number, y: number): Point => ({ x: (x * size.width) / 100, y: (y * size.height) / 100 });
  const point = toPixels(value.x, value.y);
  if (value.keypointlabels || !value.height) return { id, label, point, parentId: parentID };
  const extent = toPixels(value.width ?? 0, value.height);
  return { id, label, box: value.rotation ? undefined : boxFromCorner(point.x, point.y, extent.x, extent.y) };
}

/** Of several annotations of a task, the one marked as ground truth is read, or else the last. */
function parseRegions({ annotations }: Task): TaskRegions {
  const submitted = annotations.filter(({ was_cancelled }) => !was_cancelled);
  const results = (submitted.find(({ ground_truth }) => ground_truth) ?? submitted.at(-1))?.result ?? [];
  const { original_width: width, original_height: height } = results.find((result) => result.original_width) ?? {};
  const size = width && height ? { width, height } : undefined;
  const regions = results.map((result) => size && parseRegion(result, size));
  // With separate <KeyPoint> and <Labels> tags, a region has two results with one id.
  const regionIds = new Set(regions.map((region) => region?.id).filter(Boolean));
  const unreadResults = results.filter(
    ({ id, type }, index) => !regions[index] && !regionIds.has(id) && type !== "relation",
  );
  return {
    size,
    keypoints: regions.filter((region) => region !== undefined && "point" in region),
    rectangles: regions.filter((region) => region !== undefined && "box" in region),
    relations: results.filter(({ type }) => type === "relation").map(({ from_id, to_id }) => [from_id, to_id]),
    unreadKinds: [
      ...unreadResults.map(({ type }) => type),
      ...submitted.slice(1).map(() => "another annotation of the same task"),
    ],
  };
}

const hasRepeatedLabel = (regions: readonly Region[]): boolean =>
  new Set(regions.map(({ label }) => label)).size < regions.length;

function findLinkedRectangle(
  keypoint: KeypointRegion,
  { rectangles, relations }: TaskRegions,
): RectangleRegion | undefined {
  const relatedIds = relations.filter((ids) => ids.includes(keypoint.id)).flat();
  return rectangles.find(({ id }) => id !== undefined && (id === keypoint.parentId || relatedIds.includes(id)));
}

/**
 * Lists the labels of a second skeleton that has no rectangles, such as DeepLabCut's unique body parts. They occur beside
 * several instances with linked keypoints, but are never linked themselves, and never occur twice in an image.
 */
function listUnboxedLabels(tasks: readonly TaskRegions[]): Set<string> {
  const candidateLabels = new Set<string>();
  const instanceLabels = new Set<string>();
  for (const task of tasks) {
    const linkedRectangles = new Set(task.keypoints.flatMap((keypoint) => findLinkedRectangle(keypoint, task) ?? []));
    for (const [label, [first, second]] of Map.groupBy(task.keypoints, (keypoint) => keypoint.label)) {
      if (second || findLinkedRectangle(first, task)) instanceLabels.add(label);
      else if (linkedRectangles.size > 1) candidateLabels.add(label);
    }
  }
  return candidateLabels.difference(instanceLabels);
}

/** Assigns each keypoint to its parent or related rectangle, or else to the only one that contains it. */
function groupKeypoints(task: TaskRegions, unboxedLabels: ReadonlySet<string>, location: string): TaskLabels {
  const { rectangles } = task;
  const [unboxedKeypoints, keypoints] = partition(task.keypoints, ({ label }) => unboxedLabels.has(label));
  const listContainers = (members: readonly KeypointRegion[]): RectangleRegion[] =>
    rectangles.filter(({ box }) => box && members.every(({ point }) => isInsideBox(point, box)));
  const getOnly = (candidates: RectangleRegion[]): RectangleRegion | undefined =>
    candidates.length === 1 ? candidates[0] : undefined;

  const linkedRectangles = [...new Set(keypoints.map((keypoint) => findLinkedRectangle(keypoint, task)))].filter(
    (rectangle) => rectangle !== undefined,
  );
  const isOnePerson = !hasRepeatedLabel(keypoints) && !hasRepeatedLabel(rectangles) && linkedRectangles.length <= 1;
  const personRectangle = linkedRectangles.at(0) ?? getOnly(listContainers(keypoints));
  const groups = Map.groupBy(keypoints, (keypoint) =>
    isOnePerson ? personRectangle : (findLinkedRectangle(keypoint, task) ?? getOnly(listContainers([keypoint]))),
  );
  const allGroups = unboxedKeypoints.length > 0 ? [...groups, [undefined, unboxedKeypoints] as const] : [...groups];
  if ((!isOnePerson && groups.has(undefined)) || allGroups.some(([, members]) => hasRepeatedLabel(members))) {
    const error =
      `${location}: its keypoints cannot be assigned to people. In Label Studio's Regions panel, ` +
      "drag each keypoint onto the rectangle of its person, with each joint at most once.";
    return { instances: [], error };
  }
  const instances = allGroups.map(([rectangle, members]) => ({
    category: rectangle?.label ?? DEFAULT_CATEGORY,
    points: new Map(members.map(({ label, point }) => [label, point])),
    box: rectangle?.box,
  }));
  return { instances };
}

/** Label Studio prefixes the name of an upload with eight hexadecimal digits, which the user's own copy lacks. */
function resolveUploadedImages(file: string, names: readonly string[]): string[] {
  const paths = resolveImagePaths(file, names);
  if (paths.some(existsSync)) return paths;
  return resolveImagePaths(
    file,
    names.map((name) => name.replace(/^.*\/upload\/\d+\/([\da-f]{8}-)?/, "")),
  );
}

function toToolImages(tasks: readonly Task[], file: string, options: ReaderOptions): ToolImage[] {
  const imagePaths = resolveUploadedImages(
    file,
    tasks.map(({ data }) => data),
  );
  const taskRegions = tasks.map(parseRegions);
  const unboxedLabels = listUnboxedLabels(taskRegions);
  const images = taskRegions.map((regions, index) => ({
    id: getImageId(imagePaths[index]),
    image: imagePaths[index],
    subset: file,
    annotatedSize: regions.size,
    hasOrientedLabels: true,
    ...groupKeypoints(regions, unboxedLabels, `${file}: ${imagePaths[index]}`),
  }));
  const unreadKinds = taskRegions.flatMap(({ rectangles, unreadKinds }, index) => {
    const { instances, error } = images[index];
    const usedCount = instances.filter(({ category }) => category !== DEFAULT_CATEGORY).length;
    return [
      ...unreadKinds,
      ...rectangles.slice(error ? rectangles.length : usedCount).map(() => "rectangle without keypoints"),
    ];
  });
  logUnreadAnnotations(unreadKinds, file, options);
  return images;
}

/** Loads those of the JSON `files` that are Label Studio exports. Returns undefined if none is. */
export async function loadLabelStudioSource(
  files: readonly string[],
  options: ReaderOptions,
): Promise<PoseSource | undefined> {
  const imagesByFile = new Map<string, ToolImage[]>();
  for (const file of files) {
    const content = await readJson(file);
    if (!isLabelStudioExport(content)) continue;
    imagesByFile.set(file, toToolImages(validateWithSchema(z.array(taskSchema), content, file), file, options));
  }
  return createToolSource({ layout: "Label Studio", imagesByFile, findSplit: findSplitInPath }, options);
}
