import { existsSync, statSync } from "node:fs";
import { basename, dirname, extname, join, relative, sep } from "node:path";
import * as z from "zod";
import { UserError } from "../../../core/errors.js";
import { validateWithSchema } from "../../../core/validate.js";
import { parseSplitName, type SplitName } from "../../../data/splits.js";
import { listFiles } from "../../../formats/directories.js";
import { normalizeSeparators } from "../../../formats/files.js";
import { hasLegacyFileRules } from "../../../formats/legacy-files.js";
import { parseLines, readText, readYaml } from "../../../formats/text.js";
import { listImages } from "../../../media/images.js";
import type { ReaderOptions } from "./dataset.js";
import { findSplitInName, groupSubsetsBySplit, resolveAnnotationPath } from "./files.js";

/** Ultralytics' `kpt_shape`. A joint has x, y and an optional visibility flag. */
export type KeypointShape = readonly [jointCount: number, valuesPerJoint: 2 | 3];

export interface YoloClass {
  readonly id: string;
  readonly name: string;
  readonly joints?: readonly string[];
}

export interface YoloConfig {
  /** The path of the YAML file or of the dataset directory, for error messages. */
  readonly source: string;
  /** The image directories or image list files of each split. */
  readonly splits: Partial<Record<SplitName, readonly string[]>>;
  readonly shape?: KeypointShape;
  /** The classes of `names`, or else of `kpt_names`. */
  readonly classes?: readonly YoloClass[];
  /** The joint names of each class that has none of its own. */
  readonly joints?: readonly string[];
  readonly mirror?: readonly number[];
}

/** The paths of an image and its label file. Either file may be missing. */
export interface YoloFiles {
  readonly imagePath: string;
  readonly labelPath: string;
}

const splitPathsSchema = z
  .union([z.string(), z.array(z.string())], "expected a directory, a .txt list, or a list of those")
  .nullish()
  .transform((paths) => [paths || []].flat());

/** Ultralytics has named unused joints "None". They are numbered, because joint names must be unique. */
const jointNamesSchema = z
  .array(z.union([z.string(), z.number(), z.null()]))
  .transform((names) => names.map((name, index) => String(name === null || name === "None" ? index + 1 : name)));

const configSchema = z.looseObject({
  path: z.string().nullish(),
  kpt_shape: z.tuple([z.int().positive(), z.literal([2, 3])]).nullish(),
  flip_idx: z.array(z.int()).nullish(),
  names: z
    .union([z.array(z.coerce.string()), z.record(z.string(), z.coerce.string())])
    .optional()
    .catch(undefined),
  kpt_names: z
    .union(
      [jointNamesSchema, z.record(z.string(), jointNamesSchema)],
      "expected a list of names, or one for each class",
    )
    .nullish(),
});

type Config = z.output<typeof configSchema>;

const STANDARD_SPLIT_KEYS = ["train", "val", "valid", "validation", "test"];

function parseClasses({ names, kpt_names }: Config): Pick<YoloConfig, "classes" | "joints"> {
  const jointsByClass = new Map(Array.isArray(kpt_names) ? [] : Object.entries(kpt_names ?? {}));
  const [first, ...others] = Array.isArray(kpt_names) ? [kpt_names] : jointsByClass.values();
  const classNames = names ? Object.entries(names) : [...jointsByClass.keys()].map((id) => [id, id]);
  return {
    classes: classNames.map(([id, name]) => ({ id, name, joints: jointsByClass.get(id) ?? jointsByClass.get(name) })),
    joints: others.every((other) => String(other) === String(first)) ? first : undefined,
  };
}

/** Resolves an `entry` of a split in the YAML `file`, whose `path` key is `datasetPath`. */
function resolveSplitPath(entry: string, file: string, datasetPath: string): string {
  const directory = dirname(file);
  const name = basename(normalizeSeparators(datasetPath));
  // `path` is often a directory on another machine. In Ultralytics' own files, it is relative to "datasets".
  const roots = [datasetPath, ".", name, `datasets/${name}`, `../datasets/${name}`].map((root) =>
    resolveAnnotationPath(directory, root),
  );
  // Roboflow writes "../train" for a directory beside the file.
  const paths = [entry, entry.replace(/^\.\.[\\/]/, "")];
  const candidates = [roots.slice(0, 2), roots.slice(2)].flatMap((rootGroup) =>
    paths.flatMap((path) => rootGroup.map((root) => resolveAnnotationPath(root, path))),
  );
  return candidates.find(existsSync) ?? candidates[0];
}

/** Lists the keys that hold images. CVAT writes the name of each subset, whatever it is, as a key. */
function listSubsetKeys(config: Config, { legacyConventions }: ReaderOptions): string[] {
  const isSubsetKey = (key: string): boolean =>
    splitPathsSchema
      .safeParse(config[key])
      .data?.some((path) => parseSplitName(key) || /\.txt$|(^|[\\/])images([\\/]|$)/.test(path)) ?? false;
  const otherKeys = Object.keys(config).filter(
    (key) => ![...STANDARD_SPLIT_KEYS, ...Object.keys(configSchema.shape), "download"].includes(key),
  );
  return [
    ...STANDARD_SPLIT_KEYS.filter((key) => config[key]),
    ...(legacyConventions ? [] : otherKeys.filter(isSubsetKey)),
  ];
}

/** Reads an Ultralytics data YAML file. */
export async function readYoloConfig(file: string, options: ReaderOptions): Promise<YoloConfig> {
  const config = validateWithSchema(configSchema, await readYaml(file), file);
  const listPaths = (key: string): string[] =>
    validateWithSchema(splitPathsSchema, config[key], `${file}: "${key}"`).map((entry) =>
      resolveSplitPath(entry, file, config.path ?? "."),
    );
  const splits = [...groupSubsetsBySplit(listSubsetKeys(config, options), findSplitInName, file, options)]
    .map(([splitName, keys]) => [splitName, [...new Set(keys.flatMap(listPaths))]] as const)
    .filter(([, paths]) => paths.length > 0);
  if (splits.length === 0) throw new UserError(`${file}: defines no split. Add a line such as "train: images/train".`);
  return {
    source: file,
    splits: Object.fromEntries(splits),
    shape: config.kpt_shape ?? undefined,
    ...parseClasses(config),
    mirror: config.flip_idx?.length ? config.flip_idx : undefined,
  };
}

/** Replaces the last segment of `path` that equals `segment`, if there is one. */
export function replacePathSegment(path: string, segment: string, replacement: string): string {
  const segments = path.split(sep);
  return segments.includes(segment) ? segments.with(segments.lastIndexOf(segment), replacement).join(sep) : path;
}

function replaceExtension(path: string, extension: string): string {
  return join(dirname(path), basename(path, extname(path)) + extension);
}

function toYoloFiles(imagePath: string): YoloFiles {
  return { imagePath, labelPath: replaceExtension(replacePathSegment(imagePath, "images", "labels"), ".txt") };
}

async function listLabelFiles(directory: string): Promise<string[]> {
  const isLabelFile = (name: string): boolean => /\.txt$/i.test(name) && basename(name) !== "classes.txt";
  return existsSync(directory) ? listFiles(directory, isLabelFile) : [];
}

/** Throws if two images, such as a.jpg and a.png, have the same label file, which can describe only one of them. */
function assertDistinctLabelFiles(files: readonly YoloFiles[]): void {
  if (hasLegacyFileRules()) return;
  for (const [labelPath, [first, ...others]] of Map.groupBy(files, (file) => file.labelPath)) {
    const second = others.find(({ imagePath }) => imagePath !== first.imagePath);
    if (!second || !existsSync(labelPath)) continue;
    throw new UserError(
      `${labelPath} could label either ${first.imagePath} or ${second.imagePath}. Rename or remove one of the images.`,
    );
  }
}

async function scanImageDirectory(directory: string): Promise<YoloFiles[]> {
  const imagePaths = existsSync(directory) ? await listImages(directory) : [];
  const files = imagePaths.map(toYoloFiles);
  assertDistinctLabelFiles(files);
  const filesByStem = new Map(files.map((file) => [replaceExtension(file.imagePath, ""), file]));
  const labelDirectory = replacePathSegment(directory, "images", "labels");
  for (const labelPath of await listLabelFiles(labelDirectory)) {
    const relativeStem = replaceExtension(relative(labelDirectory, labelPath), "");
    // `directory` may be the parent of both "images" and "labels".
    const stems = [relativeStem, replacePathSegment(relativeStem, "labels", "images")].map((path) =>
      join(directory, path),
    );
    const stem = filesByStem.has(stems[0]) ? stems[0] : stems[1];
    // A label file that has no image is kept, so that the image is reported as missing.
    filesByStem.set(stem, { imagePath: filesByStem.get(stem)?.imagePath ?? `${stem}.*`, labelPath });
  }
  return [...filesByStem.values()];
}

async function readImageList(listFile: string): Promise<YoloFiles[]> {
  const files = parseLines(await readText(listFile), listFile).map(({ text }) => {
    // A list often includes the parent directories of "images" from the machine where it was written.
    const candidates = [text, text.replace(/^.*[\\/](?=images[\\/])/, "")].map((path) =>
      resolveAnnotationPath(dirname(listFile), path),
    );
    return toYoloFiles(candidates.find(existsSync) ?? candidates[0]);
  });
  assertDistinctLabelFiles(files);
  return files;
}

function findYoloFiles(path: string): Promise<YoloFiles[]> {
  return statSync(path, { throwIfNoEntry: false })?.isFile() ? readImageList(path) : scanImageDirectory(path);
}

/** Returns whether any image at `path` has a label file that is not empty. */
export async function hasYoloLabels(path: string): Promise<boolean> {
  return (await findYoloFiles(path)).some(({ labelPath }) => statSync(labelPath, { throwIfNoEntry: false })?.size);
}

/** Lists the images and label files at `path`, which is an image directory or a text file of image paths. */
export async function listYoloFiles(path: string): Promise<YoloFiles[]> {
  const files = await findYoloFiles(path);
  const missing = files.find(({ imagePath, labelPath }) => !existsSync(labelPath) && !existsSync(imagePath));
  if (missing) {
    throw new UserError(`${path}: neither ${missing.imagePath} nor its labels exist. Correct or remove its line.`);
  }
  return files;
}
