// Finds videos and frame directories on disk, and resolves the clip names in annotation files to them.

import { existsSync } from "node:fs";
import { basename, dirname, join, parse, relative, resolve, sep } from "node:path";
import { compareNatural } from "../../../core/collections.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import type { JobEventListener } from "../../../core/events.js";
import { mapWithConcurrency } from "../../../data/prefetch.js";
import { logSkippedFiles } from "../../../data/skipped-files.js";
import { parseSplitName, type SplitName } from "../../../data/splits.js";
import {
  assertNoArchives,
  assertNotArchive,
  isDirectory,
  isPossibleDataFile,
  readDirectory,
} from "../../../formats/directories.js";
import { normalizeSeparators } from "../../../formats/files.js";
import { isImagePath } from "../../../media/images.js";
import { isVideoPath } from "../../../media/video-probe.js";

/** The paths of a frame directory's RGB images and of its two flow components, each in temporal order. */
interface FrameFiles {
  readonly rgb: string[];
  readonly x: string[];
  readonly y: string[];
}

/** Regular expressions that select the files of each stream by name. */
export type FramePatterns = Partial<Readonly<Record<keyof FrameFiles, string>>>;

/** For `axis` "x", the pattern matches x_00001.jpg, flow_x_00001.jpg, video-000001x.jpg and flow_x/1.jpg. */
const getDefaultFlowPattern = (axis: string): string =>
  `(^|/)(flow[-_]?)?${axis}[-_]?\\d+\\.\\w+$|\\d[-_]?${axis}\\.\\w+$|^flow[-_]?${axis}/`;

/** Returns whether `name` is a subdirectory in which a clip stores one stream. */
const isStreamDirectoryName = (name: string): boolean => /^(rgb|flow([-_]?[xy])?)$/i.test(name);

function filterByPattern(names: readonly string[], pattern: string): string[] {
  try {
    const expression = new RegExp(pattern, "i");
    return names.filter((name) => expression.test(name));
  } catch (error) {
    throw new UserError(`framePatterns: ${(error as Error).message}. Use a regular expression, such as "^img_".`);
  }
}

/** Returns the only numbered image sequence in `names`. Unnumbered images, such as a thumbnail, are excluded from it. */
function selectSingleSequence(directory: string, names: readonly string[]): readonly string[] {
  const numberedNames = names.filter((name) => /\d/.test(name));
  const getSequenceKey = (name: string): string => parse(name).name.replace(/\d/g, "").toLowerCase();
  const sequences = [...Map.groupBy(numberedNames, getSequenceKey).values()];
  if (sequences.length <= 1) return sequences[0] ?? names;
  throw new UserError(
    `${directory} contains several image sequences, such as ${sequences[0][0]} and ${sequences[1][0]}. ` +
      "Put each clip in its own directory, or select the frames with the recipe key framePatterns.",
  );
}

/** Lists the images in `directory` and in its stream subdirectories, as relative paths in natural order. */
async function listImageNames(directory: string): Promise<string[]> {
  const { files, subdirectories } = await readDirectory(directory);
  const listStreamFiles = async (stream: string): Promise<string[]> =>
    (await readDirectory(join(directory, stream))).files.map((name) => `${stream}/${name}`);
  const streamFiles = await Promise.all(subdirectories.filter(isStreamDirectoryName).map(listStreamFiles));
  return [files, ...streamFiles].flat().filter(isImagePath).sort(compareNatural);
}

export async function listFrameFiles(directory: string, patterns: FramePatterns = {}): Promise<FrameFiles> {
  const imageNames = await listImageNames(directory);
  const x = filterByPattern(imageNames, patterns.x ?? getDefaultFlowPattern("x"));
  const y = filterByPattern(imageNames, patterns.y ?? getDefaultFlowPattern("y"));
  if (x.length !== y.length) {
    throw new UserError(
      `${directory}: the optical flow has ${x.length} x frames but ${y.length} y frames. Extract the flow again.`,
    );
  }
  const flowNames = new Set([...x, ...y]);
  const otherNames = imageNames.filter((name) => !flowNames.has(name));
  const rgb =
    patterns.rgb === undefined
      ? selectSingleSequence(directory, otherNames)
      : filterByPattern(otherNames, patterns.rgb);
  if (rgb.length + flowNames.size === 0) {
    const cause =
      imageNames.length > 0
        ? `framePatterns matches none of ${formatTruncatedList(imageNames, 2)}`
        : "the directory has no images";
    throw new UserError(`${directory}: no frames found, because ${cause}.`);
  }
  const toPaths = (names: readonly string[]): string[] => names.map((name) => join(directory, name));
  return { rgb: toPaths(rgb), x: toPaths(x), y: toPaths(y) };
}

/** Removes the extension from the name or path of a video. Any other name is returned unchanged. */
export function stripVideoExtension(name: string): string {
  return isVideoPath(name) ? name.slice(0, name.lastIndexOf(".")) : name;
}

/** Lists the videos and frame directories at or under `directory`, in natural order. Adds other files to `skippedPaths`. */
async function scanVideoPaths(directory: string, skippedPaths: string[] = []): Promise<string[]> {
  const { files, subdirectories } = await readDirectory(directory);
  const videoNames = files.filter(isVideoPath).sort(compareNatural);
  subdirectories.sort(compareNatural);
  // A directory with the name of a video next to it holds that video's extracted frames, and is not another clip.
  const extractedDirectories = new Set(videoNames.map((name) => join(directory, stripVideoExtension(name))));
  const nestedPaths = await mapWithConcurrency(subdirectories, (name) =>
    scanVideoPaths(join(directory, name), skippedPaths),
  );
  const paths = [
    ...videoNames.map((name) => join(directory, name)),
    ...nestedPaths.flat().filter((path) => !extractedDirectories.has(path)),
  ];
  const isStreamDirectory = (path: string): boolean => isStreamDirectoryName(relative(directory, path));
  const isFrameDirectory = paths.length === 0 ? files.some(isImagePath) : paths.every(isStreamDirectory);
  for (const name of files) {
    if (!isVideoPath(name) && !(isFrameDirectory && isImagePath(name))) skippedPaths.push(join(directory, name));
  }
  return isFrameDirectory ? [directory] : paths;
}

/**
 * Lists the videos and frame directories at or under `input`, without opening any file. Throws if there are none.
 * Other files are reported to `notify`, and added to `skippedPaths`.
 */
export async function listVideoPaths(
  input: string,
  notify: JobEventListener = () => {},
  skippedPaths: string[] = [],
): Promise<string[]> {
  if (!(await isDirectory(input))) {
    if (isVideoPath(input)) return [input];
    assertNotArchive(input);
    throw new UserError(`${input} is not a video. Pass a video, or a directory of videos or frames.`);
  }
  const paths = await scanVideoPaths(input, skippedPaths);
  const dataPaths = skippedPaths.filter(isPossibleDataFile).sort(compareNatural);
  logSkippedFiles(input, dataPaths, "a clip is a video or a directory of frames", notify);
  if (paths.length > 0) return paths;
  await assertNoArchives(input, "videos");
  throw new UserError(`${input} contains no videos or frame directories. Check the path.`);
}

/** Matches the name of a directory that holds annotation files, next to the directories of their clips. */
export const ANNOTATION_DIRECTORY_PATTERN = /^(annotations?|labels|lists)$|splits?$|^ucfTrainTestlist$/i;

/** Like `parseSplitName`, but also accepts "validate", which Kinetics-700 uses, "dev", and forms such as "trainset". */
export function parseSplitSynonym(word: string): SplitName | undefined {
  return parseSplitName(word.replace(/\s*(set|data|split)$/i, "").replace(/^(validate|dev)$/i, "val"));
}

/** Returns the split that a word in `name` denotes, as in "trainlist01" or "videos_val". */
export function findSplitInName(name: string, parseWord = parseSplitSynonym): SplitName | undefined {
  return name
    .split(/[^a-z\d]+|list/i)
    .map(parseWord)
    .findLast(Boolean);
}

/** Returns `path` relative to `root`, with forward slashes. A path outside `root` is not shortened. */
export function getRelativeName(root: string, path: string): string {
  const prefix = join(root, sep);
  // macOS stores file names in a decomposed Unicode form.
  return (path.startsWith(prefix) ? path.slice(prefix.length) : path).normalize().replaceAll(sep, "/");
}

/** Returns the directory that is searched for the clips of `annotationFile`. */
export function getDatasetRoot(annotationFile: string): string {
  const directory = dirname(annotationFile);
  return ANNOTATION_DIRECTORY_PATTERN.test(basename(directory)) ? dirname(directory) : directory;
}

/** Resolves a clip's `name` relative to the directory of `annotationFile`. */
export function resolveAnnotationPath(annotationFile: string, name: string): string {
  return resolve(dirname(annotationFile), normalizeSeparators(name));
}

function toIndexKey(name: string): string {
  return stripVideoExtension(normalizeSeparators(name).normalize("NFKC")).replace(/^\.\/|\/$/g, "");
}

/** Returns the `paths` that satisfy `predicate`, or all of them if none does. */
function filterPreferred(paths: string[], predicate: (path: string) => boolean): string[] {
  return paths.some(predicate) ? paths.filter(predicate) : paths;
}

/** An index of the clips under a root directory by path suffix, ignoring file extensions. */
export class ClipIndex {
  readonly #root: string;
  readonly #pathsBySuffix = new Map<string, string[]>();

  constructor(root: string, clipPaths: readonly string[]) {
    this.#root = root;
    for (const path of clipPaths) {
      const components = toIndexKey(getRelativeName(root, path)).split("/");
      for (const start of components.keys()) {
        this.#pathsBySuffix.getOrInsert(components.slice(start).join("/"), []).push(path);
      }
    }
  }

  /**
   * Returns the clip whose path ends in `name`. Ties are broken by the directory of `split`, then by the extension.
   * A remaining tie is an error that starts with `location`.
   */
  findPath(name: string, location: string, split?: SplitName): string | undefined {
    const candidates = this.#pathsBySuffix.get(toIndexKey(name)) ?? [];
    if (candidates.length < 2) return candidates[0];
    const isInSplit = (path: string): boolean => findSplitInName(dirname(getRelativeName(this.#root, path))) === split;
    const hasSameExtension = (path: string): boolean => parse(path).ext === parse(name).ext;
    const [first, second] = filterPreferred(filterPreferred(candidates, isInSplit), hasSameExtension);
    if (second === undefined) return first;
    throw new UserError(
      `${location}: "${name}" is ambiguous: it matches ${first} and ${second}. Use a longer path, or move one of them.`,
    );
  }
}

/** An annotation file, with the split of the clips that it lists. */
export interface AnnotationSource {
  readonly file: string;
  readonly split: SplitName;
}

/** Resolves the clip names in annotation files. `root` is scanned at most once, when a relative path does not exist. */
export class ClipLocator {
  readonly #root: string;
  #index?: ClipIndex;

  constructor(root: string) {
    this.#root = root;
  }

  /** Returns the first of `candidateNames` that denotes a clip, and the clip's path. */
  async findClip(
    candidateNames: readonly string[],
    { file, split }: AnnotationSource,
    location: string,
  ): Promise<{ name: string; path: string } | undefined> {
    for (const name of candidateNames) {
      const path = resolveAnnotationPath(file, name);
      // For a long list, sequential asynchronous checks would be several times slower.
      if (existsSync(path)) return { name, path };
    }
    this.#index ??= new ClipIndex(this.#root, await scanVideoPaths(this.#root));
    for (const name of candidateNames) {
      const path = this.#index.findPath(name, location, split);
      if (path) return { name, path };
    }
    return undefined;
  }
}
