import { existsSync, readdirSync } from "node:fs";
import { basename, dirname, join, parse, resolve } from "node:path";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import type { Size } from "../../../core/geometry.js";
import { mapWithConcurrency } from "../../../data/prefetch.js";
import { inferSplitFromPath, parseSplitName, type SplitName } from "../../../data/splits.js";
import type { FileErrors } from "../../../data/unreadable-files.js";
import { normalizeSeparators } from "../../../formats/files.js";
import { type ImageHeader, readImageHeader } from "../../../media/images.js";
import { logNote, type ReaderOptions } from "./dataset.js";

const READ_CONCURRENCY = 64;

/** An unreadable image is never cropped, so any size serves for it. */
const PLACEHOLDER_SIZE = { width: 1000, height: 1000 };

/**
 * Applies `read` to each of `items`. An item that fails with a `UserError` is skipped and added to `fileErrors`, so
 * that all invalid files can be reported together.
 */
export async function readCollectingErrors<Item, Result>(
  items: readonly Item[],
  getPath: (item: Item) => string,
  read: (item: Item) => Result | Promise<Result>,
  fileErrors: FileErrors,
): Promise<Result[]> {
  async function tryRead(item: Item): Promise<Result[]> {
    try {
      return [await read(item)];
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      fileErrors.set(getPath(item), error.message);
      return [];
    }
  }
  return (await mapWithConcurrency(items, tryRead, { prefetchCount: READ_CONCURRENCY })).flat();
}

function formatMissingImages(imagePaths: readonly string[]): string[] {
  const missingPaths = imagePaths.filter((path) => !existsSync(path));
  if (missingPaths.length === 0) return [];
  const subject = missingPaths.length === 1 ? "1 image is" : `${missingPaths.length} images are`;
  return [`${subject} missing: ${formatTruncatedList(missingPaths)}. Restore the files, or remove their annotations.`];
}

function formatFileErrors(fileErrors: FileErrors): string[] {
  if (fileErrors.size === 0) return [];
  const subject = fileErrors.size === 1 ? "1 file is" : `${fileErrors.size} files are`;
  return [`${subject} invalid. Fix or remove:`, ...fileErrors.values().map((message) => `  ${message}`)];
}

/** Throws one error that lists all `fileErrors` of the dataset at `source`, and all missing `imagePaths`. */
export function assertNoFileErrors(source: string, fileErrors: FileErrors, imagePaths: readonly string[] = []): void {
  const lines = [...formatMissingImages(imagePaths), ...formatFileErrors(fileErrors)];
  if (lines.length > 0) throw new UserError(`${source}: ${lines.join("\n")}`);
}

export function findFirstDuplicate(keys: readonly string[]): string | undefined {
  const lastIndices = new Map(keys.map((key, index) => [key, index]));
  return keys.find((key, index) => lastIndices.get(key) !== index);
}

/** Strips leading zeros from a numeric id, so that "000785" equals "785". */
export function normalizeImageId(id: string): string {
  return id.replace(/^0+(?=\d+$)/, "");
}

/** Returns the `image_id` that Ultralytics writes in results: the file's stem, without leading zeros if numeric. */
export function getImageId(imagePath: string): string {
  return normalizeImageId(parse(imagePath).name);
}

/** Resolves a path from an annotation file. It accepts Windows separators, and NFC or NFD (macOS) file names. */
export function resolveAnnotationPath(directory: string, path: string): string {
  const unicodeForms = new Set([path, path.normalize("NFC"), path.normalize("NFD")]);
  const candidates = [...unicodeForms].map((form) => resolve(directory, normalizeSeparators(form)));
  return (candidates.length > 1 && candidates.find(existsSync)) || candidates[0];
}

/** Returns the last split that a word of `name` denotes, as in "Test" or "people_val2017". */
export function findSplitInName(name: string): SplitName | undefined {
  return name
    .split(/[^a-z\d]+/i)
    .map(parseSplitName)
    .findLast(Boolean);
}

/** Returns the split that the name of the file at `path` denotes, or else the name of its directory. */
export function findSplitInPath(path: string): SplitName | undefined {
  return findSplitInName(parse(path).name) ?? parseSplitName(basename(dirname(path)));
}

/**
 * Groups `subsets`, which are files or named parts of a file, by split. Those that denote no split are the training
 * split, unless another subset denotes it: then they are logged and left out, because they may contain the test data.
 */
export function groupSubsetsBySplit(
  subsets: readonly string[],
  findSplit: (subset: string) => SplitName | undefined,
  source: string,
  options: ReaderOptions,
): Map<SplitName, string[]> {
  const hasTrainingSubset = subsets.some((subset) => findSplit(subset) === "train");
  const excluded = hasTrainingSubset ? subsets.filter((subset) => !findSplit(subset)) : [];
  if (excluded.length > 0) {
    logNote(
      options,
      `${source}: not reading ${formatTruncatedList(excluded)}, because only other names denote a split. ` +
        'To read one, put "train", "val" or "test" in its name.',
    );
  }
  const included = subsets.filter((subset) => !excluded.includes(subset));
  return Map.groupBy(included, (subset) => findSplit(subset) ?? "train");
}

/** Lists the entries of `directory` whose names denote `split`, such as "val2017". */
function listSplitDirectories(directory: string, split: SplitName): string[] {
  const names = existsSync(directory) ? readdirSync(directory).sort() : [];
  return names.filter((name) => parseSplitName(name) === split).map((name) => join(directory, name));
}

/** Resolves the image `names` of `annotationFile` in the first conventional directory that contains any of them. */
export function resolveImagePaths(
  annotationFile: string,
  names: readonly string[],
  // "person_keypoints_val2017.json" annotates the directory "val2017".
  subset = basename(annotationFile, ".json").replace(/^.*keypoints_/, ""),
): string[] {
  const parent = dirname(annotationFile);
  const root = /^(annot(ations?)?|\.exports)$/i.test(basename(parent)) ? dirname(parent) : parent;
  const directories = [
    ...[join("images", subset), subset, "images", "data", "."].map((name) => join(root, name)),
    ...[join(root, "images"), root].flatMap((path) => listSplitDirectories(path, inferSplitFromPath(annotationFile))),
  ];
  // Annotation tools write the paths of their own servers. Base names are the fallback, if they are unique.
  const baseNames = names.map((name) => name.replace(/^.*[\\/]/, ""));
  const areBaseNamesUnique = new Set(baseNames).size === new Set(names).size;
  for (const paths of areBaseNamesUnique ? [names, baseNames] : [names]) {
    const directory = directories.find((candidate) =>
      paths.some((path) => existsSync(resolveAnnotationPath(candidate, path))),
    );
    if (directory) return paths.map((path) => resolveAnnotationPath(directory, path));
  }
  return names.map((name) => resolveAnnotationPath(join(root, "images"), name));
}

/** Reads image headers, by path. Unreadable images are omitted and added to `fileErrors`. */
export async function readHeaders(
  imagePaths: readonly string[],
  fileErrors: FileErrors,
): Promise<Map<string, ImageHeader>> {
  const readEntry = async (path: string): Promise<[string, ImageHeader]> => [path, await readImageHeader(path)];
  return new Map(await readCollectingErrors(imagePaths, (path) => path, readEntry, fileErrors));
}

/** Reads image headers and ignores errors, which are reported or skipped later, when the images are decoded. */
export function readValidHeaders(imagePaths: readonly string[]): Promise<Map<string, ImageHeader>> {
  return readHeaders(imagePaths, new Map());
}

/** Returns the size of an image after EXIF orientation. `header` is undefined for an unreadable image. */
export function getOrientedSize(header: ImageHeader | undefined): Size {
  return header?.orientedSize ?? PLACEHOLDER_SIZE;
}
