import { existsSync } from "node:fs";
import { chunk, mapValues } from "../../../core/collections.js";
import { UserError } from "../../../core/errors.js";
import type { Point, Size } from "../../../core/geometry.js";
import type { FileErrors } from "../../../data/unreadable-files.js";
import { parseLines, readText } from "../../../formats/text.js";
import type { ImageHeader } from "../../../media/images.js";
import { SKELETONS, type Skeleton } from "../../../runtime/pose/skeleton.js";
import { type KeypointCategory, selectCategories } from "./categories.js";
import {
  estimateArea,
  type GroundTruthInstance,
  logNote,
  type PoseSource,
  type ReaderOptions,
  type SplitSource,
} from "./dataset.js";
import {
  assertNoFileErrors,
  getImageId,
  getOrientedSize,
  readCollectingErrors,
  readHeaders,
  readValidHeaders,
} from "./files.js";
import { createApSplit, type SizedImage } from "./protocols.js";
import { createNumberedJointNames, resolveJointNames } from "./skeletons.js";
import {
  hasYoloLabels,
  type KeypointShape,
  listYoloFiles,
  type YoloClass,
  type YoloConfig,
  type YoloFiles,
} from "./yolo-files.js";

/** One line of a label file: a class, a box's center and size, then the joints, as fractions of the image size. */
interface LabelRow {
  /** The file and line number, for error messages. */
  readonly location: string;
  readonly fields: readonly string[];
}

type YoloImage = YoloFiles & { readonly rows: readonly LabelRow[] };

/** The class and the four box values precede the joints in a row. */
const FIRST_JOINT_FIELD = 5;

const getLabelPath = ({ labelPath }: YoloFiles): string => labelPath;

async function readLabelRows(file: string): Promise<LabelRow[]> {
  return parseLines(await readText(file), file).map(({ text, location }) => ({ location, fields: text.split(/\s+/) }));
}

/** Infers from `rows` the number of joints, and whether each joint has a visibility flag. */
function inferKeypointShape(rows: readonly LabelRow[]): KeypointShape {
  // The most common row length is used, so that one malformed row does not invalidate all the others.
  const rowsByLength = Map.groupBy(rows, (row) => row.fields.length);
  const [[{ location, fields }]] = [...rowsByLength.values()].sort((a, b) => b.length - a.length);
  const valueCount = fields.length - FIRST_JOINT_FIELD;
  const fitsPairs = valueCount > 0 && valueCount % 2 === 0;
  const fitsTriples = valueCount > 0 && valueCount % 3 === 0;
  const hasIntegerFlags = (row: LabelRow): boolean =>
    chunk(row.fields.slice(FIRST_JOINT_FIELD), 3).every(([, , flag]) => Number.isInteger(Number(flag)));
  if (fitsTriples && (!fitsPairs || rows.filter(hasIntegerFlags).length > rows.length / 2)) return [valueCount / 3, 3];
  if (fitsPairs) return [valueCount / 2, 2];
  throw new UserError(
    `${location}: has ${fields.length} values. Provide a class, a box, and 2 or 3 numbers for each joint.`,
  );
}

/** Parses one label row, and converts its coordinates to pixels of an image of `imageSize`. */
function parseInstance(
  { location, fields }: LabelRow,
  [jointCount, valuesPerJoint]: KeypointShape,
  imageSize: Size,
): GroundTruthInstance {
  const expectedFieldCount = FIRST_JOINT_FIELD + jointCount * valuesPerJoint;
  if (fields.length !== expectedFieldCount) {
    throw new UserError(
      `${location}: has ${fields.length} values, expected ${expectedFieldCount}. ` +
        `Provide a class, a box, and ${valuesPerJoint} numbers for each of ${jointCount} joints, separated by spaces.`,
    );
  }

  function parseNumber(text: string): number {
    const value = Number(text);
    if (Number.isFinite(value)) return value;
    throw new UserError(`${location}: "${text}" is not a number. Use decimal notation, such as 0.25.`);
  }

  function parseFraction(text: string): number {
    // A joint may be outside the image, but a value beyond these limits is probably in pixels.
    const value = parseNumber(text);
    if (value >= -1 && value <= 2) return value;
    throw new UserError(
      `${location}: ${text} is far outside 0 to 1. Divide coordinates by the image's width and height.`,
    );
  }

  function isLabelled([x, y, flag]: string[]): boolean {
    if (flag !== undefined) return parseNumber(flag) > 0;
    // Without visibility flags, tools mark an unlabelled joint with a negative coordinate or with 0 0.
    return Math.min(parseNumber(x), parseNumber(y)) >= 0 && parseNumber(x) + parseNumber(y) > 0;
  }

  const parsePoint = ([x, y]: string[]): Point => ({
    x: parseFraction(x) * imageSize.width,
    y: parseFraction(y) * imageSize.height,
  });
  const [center, { x: width, y: height }] = chunk(fields.slice(1, FIRST_JOINT_FIELD), 2).map(parsePoint);
  if (width <= 0 || height <= 0) {
    throw new UserError(`${location}: the box is empty. Its width and height must be positive.`);
  }
  const box = { center, width, height };
  const joints = chunk(fields.slice(FIRST_JOINT_FIELD), valuesPerJoint).map((values) =>
    isLabelled(values) ? parsePoint(values) : null,
  );
  return { joints, box, area: estimateArea(box), crowd: false };
}

/** Reads the label rows of each image in a directory or image list. An image with no label file has no people. */
async function readLabels(path: string, source: string, fileErrors: FileErrors): Promise<YoloImage[]> {
  const readImageLabels = async (files: YoloFiles): Promise<YoloImage> => ({
    ...files,
    rows: existsSync(files.labelPath) ? await readLabelRows(files.labelPath) : [],
  });
  const files = await listYoloFiles(path);
  const images = await readCollectingErrors(files, getLabelPath, readImageLabels, fileErrors);
  if (images.length < files.length || images.some(({ rows }) => rows.length > 0)) return images;
  throw new UserError(
    existsSync(path)
      ? `${source}: there are no labels for ${path}. Put the labels of images/NAME.jpg in labels/NAME.txt.`
      : `${source}: ${path} does not exist. Correct "path" or that split, or remove the split.`,
  );
}

function listLabelledImagePaths(images: readonly YoloImage[]): string[] {
  return images.filter(({ rows }) => rows.length > 0).map(({ imagePath }) => imagePath);
}

function parseImages(
  images: readonly YoloImage[],
  headers: ReadonlyMap<string, ImageHeader>,
  shape: KeypointShape,
  jointCount: number,
  fileErrors: FileErrors,
): Promise<SizedImage[]> {
  function parseImage({ imagePath, rows }: YoloImage): SizedImage {
    const size = getOrientedSize(headers.get(imagePath));
    const instances = rows
      .map((row) => parseInstance(row, shape, size))
      // The rows of a class with fewer joints than `kpt_shape` are padded.
      .map((instance) => ({ ...instance, joints: instance.joints.slice(0, jointCount) }));
    return { id: getImageId(imagePath), image: imagePath, size, instances };
  }
  return readCollectingErrors(images, getLabelPath, parseImage, fileErrors);
}

/** Reads the rows of the first split, from which the keys that a dataset's YAML lacks are inferred. */
async function readFirstSplitRows({ splits, source }: YoloConfig): Promise<LabelRow[]> {
  const [path] = Object.values(splits).flat();
  const fileErrors: FileErrors = new Map();
  const rows = (await readLabels(path, source, fileErrors)).flatMap((image) => image.rows);
  // If at least one file is readable, the invalid files are reported later, when their split is read.
  if (rows.length === 0) assertNoFileErrors(source, fileErrors);
  return rows;
}

/** Some tools write the class as a float, such as "0.0". */
const getClassId = ({ fields }: LabelRow): string => String(Number(fields[0]));

function listCategories(
  config: YoloConfig,
  rows: readonly LabelRow[],
  [jointCount]: KeypointShape,
): KeypointCategory[] {
  const classIds = rows.length > 0 ? [...new Set(rows.map(getClassId))] : ["0"];
  const classes: readonly YoloClass[] = config.classes?.length
    ? config.classes
    : classIds.map((id) => ({ id, name: id }));
  const categories = classes.map(({ id, name, joints = config.joints ?? createNumberedJointNames(jointCount) }) => ({
    id,
    name,
    skeleton: { joints },
  }));
  const nameCount = Math.max(...categories.map(({ skeleton }) => skeleton.joints.length));
  if (nameCount === jointCount) return categories;
  throw new UserError(
    `${config.source}: "kpt_names" has ${nameCount} names for ${jointCount} joints. Provide one name for each joint.`,
  );
}

function resolveYoloSkeleton(
  config: YoloConfig,
  categories: readonly KeypointCategory[],
  { skeleton: { joints } }: KeypointCategory,
  options: ReaderOptions,
): Skeleton {
  // A file has one `flip_idx`, which cannot be attributed to one of several skeletons.
  const hasOneSkeleton = categories.every(({ skeleton }) => String(skeleton.joints) === String(joints));
  if (config.mirror && !hasOneSkeleton) {
    logNote(options, `${config.source}: "flip_idx" is not used, because the classes have different joints.`);
  }
  const mirror = hasOneSkeleton ? config.mirror : undefined;
  const hasCocoFlipIndices =
    joints.length === SKELETONS.coco.joints.length && String(mirror) === String(SKELETONS.coco.mirror);
  const fallback = options.skeleton ?? (hasCocoFlipIndices ? SKELETONS.coco : undefined);
  return resolveJointNames({ joints, mirror }, fallback, config.source);
}

/** Ultralytics does not need the test split, so its files often name one that is absent or has no labels. */
async function omitUnlabelledTestSplit(
  { splits, source }: YoloConfig,
  options: ReaderOptions,
): Promise<YoloConfig["splits"]> {
  const { test, ...otherSplits } = splits;
  if (!test || Object.keys(otherSplits).length === 0) return splits;
  if ((await Promise.all(test.map(hasYoloLabels))).includes(true)) return splits;
  const reasons = test.map((path) => `${path} ${existsSync(path) ? "has no labels" : "does not exist"}`);
  logNote(options, `${source}: the test split is left out, because ${reasons.join(" and ")}.`);
  return otherSplits;
}

/** Loads a YOLO-pose dataset. */
export async function loadYoloSource(config: YoloConfig, options: ReaderOptions): Promise<PoseSource> {
  const { source } = config;
  const splits = await omitUnlabelledTestSplit(config, options);
  const needsRows = !config.shape || (options.category !== undefined && !config.classes?.length);
  const firstRows = needsRows ? await readFirstSplitRows({ ...config, splits }) : [];
  const shape = config.shape ?? inferKeypointShape(firstRows);
  const categories = listCategories(config, firstRows, shape);
  const selectedCategories = selectCategories(categories, options, source);
  const skeleton = resolveYoloSkeleton(config, categories, selectedCategories[0], options);
  const selectedIds = new Set(selectedCategories.map(({ id }) => id));
  const readsAllClasses = options.category === undefined && selectedIds.size === categories.length;

  async function readSplitLabels(paths: readonly string[], fileErrors: FileErrors): Promise<YoloImage[]> {
    const images = (await Promise.all(paths.map((path) => readLabels(path, source, fileErrors)))).flat();
    if (readsAllClasses) return images;
    return images.map((image) => ({ ...image, rows: image.rows.filter((row) => selectedIds.has(getClassId(row))) }));
  }

  const createSplitSource = (paths: readonly string[]): SplitSource => ({
    async read(fileErrors) {
      const images = await readSplitLabels(paths, fileErrors);
      const headers = await readValidHeaders(listLabelledImagePaths(images));
      const sizedImages = await parseImages(images, headers, shape, skeleton.joints.length, fileErrors);
      return createApSplit(sizedImages, skeleton, source, fileErrors, options);
    },
    async readGroundTruth(fileErrors) {
      const images = await readSplitLabels(paths, fileErrors);
      // Labels are fractions of the image size, so an unreadable header is an error even though no image is decoded.
      const headers = await readHeaders(listLabelledImagePaths(images), fileErrors);
      return { images: await parseImages(images, headers, shape, skeleton.joints.length, fileErrors) };
    },
  });
  return { layout: "YOLO-pose", skeleton, splits: mapValues(splits, createSplitSource) };
}
