// Reads the XML export "CVAT for images 1.1".

import { parse } from "node:path";
import { maxBy } from "es-toolkit";
import { XMLParser, XMLValidator } from "fast-xml-parser";
import * as z from "zod";
import { UserError } from "../../../../core/errors.js";
import { boxFromCorner, type Point } from "../../../../core/geometry.js";
import { validateWithSchema } from "../../../../core/validate.js";
import { cocoNumberSchema } from "../../../../data/coco.js";
import { readText } from "../../../../formats/text.js";
import type { PoseSource, ReaderOptions } from "../dataset.js";
import { findSplitInName, findSplitInPath, getImageId, resolveImagePaths } from "../files.js";
import { createToolSource, logUnreadAnnotations, type ToolImage, type ToolInstance } from "./source.js";

const OTHER_SHAPE_TAGS = ["polygon", "polyline", "ellipse", "cuboid", "mask", "tag"] as const;
const REPEATED_TAGS = new Set(["image", "track", "skeleton", "points", "box", ...OTHER_SHAPE_TAGS]);

const shapeFields = { label: z.string(), group_id: z.string().optional(), outside: z.string().optional() };

const pointSchema = z
  .tuple([cocoNumberSchema, cocoNumberSchema], "expected x,y")
  .transform(([x, y]): Point => ({ x, y }));

/** The `points` attribute has the form "x,y;x,y". */
const pointsSchema = z.object({
  ...shapeFields,
  points: z.preprocess(
    (text) =>
      String(text)
        .split(";")
        .filter(Boolean)
        .map((pair) => pair.split(",")),
    z.array(pointSchema),
  ),
});

const boxSchema = z.object({
  ...shapeFields,
  xtl: cocoNumberSchema,
  ytl: cocoNumberSchema,
  xbr: cocoNumberSchema,
  ybr: cocoNumberSchema,
});

const imageSchema = z.looseObject({
  name: z.string().min(1, "it is empty"),
  subset: z.string().optional(),
  width: cocoNumberSchema,
  height: cocoNumberSchema,
  skeleton: z.array(z.object({ ...shapeFields, points: z.array(pointsSchema).default([]) })).default([]),
  points: z.array(pointsSchema).default([]),
  box: z.array(boxSchema).default([]),
});

const fileSchema = z.object({
  annotations: z.object({ image: z.array(imageSchema).default([]), track: z.array(z.unknown()).optional() }),
});

type CvatImage = z.output<typeof imageSchema>;
type PointsShape = z.output<typeof pointsSchema>;

/** The category of instances whose joints are separate shapes, each with the joint's name as its label. */
const DEFAULT_CATEGORY = "default";

/** Returns the images of `file`, or undefined if it is another kind of XML file. */
async function readCvatImages(file: string): Promise<CvatImage[] | undefined> {
  const text = await readText(file);
  if (!/<annotations[\s>]/.test(text)) return undefined;
  const validation = XMLValidator.validate(text);
  if (validation !== true) {
    throw new UserError(
      `${file}, line ${validation.err.line}: this is not valid XML: ${validation.err.msg} Export it again.`,
    );
  }
  const parser = new XMLParser({
    ignoreAttributes: false,
    attributeNamePrefix: "",
    // This decodes numeric character references, such as "&#233;".
    htmlEntities: true,
    isArray: (name, _path, _isLeaf, isAttribute) => !isAttribute && REPEATED_TAGS.has(name),
  });
  const { image, track } = validateWithSchema(fileSchema, parser.parse(text), file).annotations;
  if (!track) return image;
  throw new UserError(`${file}: this is a "CVAT for video" export. Export as "CVAT for images 1.1", with the images.`);
}

/** An occluded joint counts as labelled, as in COCO. One that is marked as outside does not. */
function toNamedPoints(shapes: readonly PointsShape[]): Map<string, Point | null> {
  return new Map(shapes.map(({ label, outside, points }) => [label, outside === "1" ? null : (points.at(0) ?? null)]));
}

/** Returns, for each label of `points` shapes, the most common number of points in a shape. */
function countPointsByLabel(images: readonly CvatImage[]): Map<string, number> {
  const shapesByLabel = Map.groupBy(
    images.flatMap(({ points }) => points),
    ({ label }) => label,
  );
  return new Map(
    [...shapesByLabel].map(([label, shapes]) => {
      const shapesByCount = [...Map.groupBy(shapes, ({ points }) => points.length)];
      return [label, maxBy(shapesByCount, ([, { length }]) => length)?.[0] ?? 0];
    }),
  );
}

/**
 * An instance is a skeleton, a `points` shape with all the joints in order, or a group of shapes with one point each.
 * A box in the same group is its box. `location` identifies the image in error messages.
 */
function parseInstances(
  image: CvatImage,
  pointCounts: ReadonlyMap<string, number>,
  location: string,
): Pick<ToolImage, "instances" | "error"> {
  const irregularShape = image.points.find(({ label, points }) => points.length !== pointCounts.get(label));
  if (irregularShape) {
    const { label, points } = irregularShape;
    const error =
      `${location}: a "${label}" shape has ${points.length} points, but most have ${pointCounts.get(label)}, so its ` +
      "joints cannot be identified. Label every joint, or use a skeleton.";
    return { instances: [], error };
  }
  const pointGroups = [
    ...Map.groupBy(
      image.points.filter(({ points }) => points.length === 1),
      ({ group_id }) => group_id,
    ),
  ];
  if (pointGroups.some(([, shapes]) => toNamedPoints(shapes).size < shapes.length)) {
    return { instances: [], error: `${location}: a joint is labelled twice. Group the points of each person in CVAT.` };
  }
  function createInstance(category: string, points: ToolInstance["points"], groupId?: string): ToolInstance {
    const box = image.box.find(({ group_id }) => groupId !== undefined && group_id === groupId);
    return { category, points, box: box && boxFromCorner(box.xtl, box.ytl, box.xbr - box.xtl, box.ybr - box.ytl) };
  }
  const instances = [
    ...image.skeleton.map(({ label, points, group_id }) => createInstance(label, toNamedPoints(points), group_id)),
    ...image.points
      .filter(({ points }) => points.length > 1)
      .map(({ label, points, group_id }) =>
        createInstance(label, new Map(points.map((point, index) => [String(index + 1), point])), group_id),
      ),
    ...pointGroups.map(([groupId, shapes]) => createInstance(DEFAULT_CATEGORY, toNamedPoints(shapes), groupId)),
  ];
  return { instances };
}

function listUnreadShapes(image: CvatImage): string[] {
  const groupIds = new Set([...image.skeleton, ...image.points].map(({ group_id }) => group_id));
  return [
    ...image.box
      .filter(({ group_id }) => !group_id || !groupIds.has(group_id))
      .map(() => "box not grouped with keypoints"),
    ...OTHER_SHAPE_TAGS.flatMap((tag) => [image[tag] ?? []].flat().map(() => tag)),
  ];
}

/** A project's export names each image's subset, and has a directory of images for each. */
function toToolImages(images: readonly CvatImage[], file: string): ToolImage[] {
  const pointCounts = countPointsByLabel(images);
  const fileSubset = findSplitInPath(file) ?? parse(file).name;
  return [...Map.groupBy(images, ({ subset }) => subset)].flatMap(([subset, subsetImages]) => {
    const imagePaths = resolveImagePaths(
      file,
      subsetImages.map(({ name }) => name),
      subset,
    );
    return subsetImages.map((image, index) => ({
      id: getImageId(imagePaths[index]),
      image: imagePaths[index],
      subset: subset ?? fileSubset,
      annotatedSize: { width: image.width, height: image.height },
      ...parseInstances(image, pointCounts, `${file}: image ${image.name}`),
    }));
  });
}

/** Loads those of the XML `files` that are CVAT exports. Returns undefined if none is. */
export async function loadCvatSource(
  files: readonly string[],
  options: ReaderOptions,
): Promise<PoseSource | undefined> {
  const imagesByFile = new Map<string, ToolImage[]>();
  for (const file of files) {
    const images = await readCvatImages(file);
    if (!images) continue;
    logUnreadAnnotations(images.flatMap(listUnreadShapes), file, options);
    imagesByFile.set(file, toToolImages(images, file));
  }
  return createToolSource({ layout: "CVAT", imagesByFile, findSplit: findSplitInName }, options);
}
