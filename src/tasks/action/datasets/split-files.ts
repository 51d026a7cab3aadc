// Reads the official split files of UCF101 and HMDB51.

import { basename, dirname, join, posix } from "node:path";
import { compareNatural } from "../../../core/collections.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { logSkippedFiles } from "../../../data/skipped-files.js";
import { parseSplitName, type SplitName } from "../../../data/splits.js";
import { isDirectory, isPossibleDataFile, readDirectory } from "../../../formats/directories.js";
import { normalizeSeparators } from "../../../formats/files.js";
import { parseLines, readText, type TextLine } from "../../../formats/text.js";
import { readClassNames } from "./class-file.js";
import { type ActionDataset, type ActionDatasetOptions, assembleDataset, type ClipEntry } from "./dataset.js";
import { ANNOTATION_DIRECTORY_PATTERN, ClipIndex, getRelativeName, listVideoPaths } from "./files.js";

const UCF101_FILE_PATTERN = /^(train|test)list0(\d)\.txt$/;
const HMDB51_FILE_PATTERN = /^(.+)_test_split(\d)\.txt$/;
const HMDB51_SPLIT_BY_FLAG: Record<string, SplitName | undefined> = { 0: undefined, 1: "train", 2: "test" };
const UCF101_CLASS_FILE = "classInd.txt";

interface SplitFileEntry {
  /** The clip's name, as "class/video". */
  readonly name: string;
  /** It is undefined for a clip that HMDB51 flags as unused. */
  readonly split?: SplitName;
  /** The file and line number, for error messages. */
  readonly location: string;
}

const isSplitFileName = (name: string): boolean => UCF101_FILE_PATTERN.test(name) || HMDB51_FILE_PATTERN.test(name);
const isSplitDirectoryFile = (name: string): boolean => isSplitFileName(name) || name === UCF101_CLASS_FILE;
const hasUcf101Files = (fileNames: readonly string[]): boolean =>
  fileNames.some((name) => UCF101_FILE_PATTERN.test(name));

/** Returns whether `name` is an official split file, or a list that MMAction2 generates from one. */
export function isOfficialSplitFileName(name: string): boolean {
  return isSplitFileName(name) || /^(ucf101|hmdb51)_\w+_split_\d/.test(name);
}

function parseSplitFileLine({ text, location }: TextLine, fileName: string): SplitFileEntry {
  const [, ucf101Split] = UCF101_FILE_PATTERN.exec(fileName) ?? [];
  const [, name, flag] = /^(.*?)(?:\s+(\d+))?$/s.exec(normalizeSeparators(text)) as RegExpExecArray;
  if (ucf101Split) {
    if (name.includes("/")) return { name, split: ucf101Split as SplitName, location };
    throw new UserError(`${location}: "${text}" has no class. Expected a line like "Archery/v_Archery_g01_c01.avi".`);
  }
  const [, label] = HMDB51_FILE_PATTERN.exec(fileName) ?? [];
  if (flag in HMDB51_SPLIT_BY_FLAG) return { name: `${label}/${name}`, split: HMDB51_SPLIT_BY_FLAG[flag], location };
  throw new UserError(`${location}: "${text}" must end in 1 (train), 2 (test) or 0 (unused).`);
}

async function readSplitFiles(
  directory: string,
  fileNames: readonly string[],
  splitNumber: number,
): Promise<SplitFileEntry[]> {
  const toHmdb51FileName = (name: string): string =>
    name.replace(HMDB51_FILE_PATTERN, `$1_test_split${splitNumber}.txt`);
  const requiredNames = hasUcf101Files(fileNames)
    ? [`trainlist0${splitNumber}.txt`, `testlist0${splitNumber}.txt`]
    : new Set(fileNames.filter(isSplitFileName).map(toHmdb51FileName));
  const entriesByFile: SplitFileEntry[][] = [];
  for (const fileName of [...requiredNames].sort(compareNatural)) {
    const path = join(directory, fileName);
    const lines = parseLines(await readText(path), path);
    if (lines.length === 0) throw new UserError(`${path} lists no clips. Download the file again.`);
    entriesByFile.push(lines.map((line) => parseSplitFileLine(line, fileName)));
  }
  return entriesByFile.flat();
}

async function listAnnotationDirectories(directory: string): Promise<string[]> {
  // `directory` may be the dataset's parent, for which the user may have no read permission.
  const { subdirectories } = await readDirectory(directory).catch(() => ({ subdirectories: [] }));
  return subdirectories.filter((name) => ANNOTATION_DIRECTORY_PATTERN.test(name)).map((name) => join(directory, name));
}

/** Lists the directories to search for split files. Without `partition`, a dataset with split directories has none. */
async function listSearchDirectories(root: string, partition: string | undefined): Promise<string[]> {
  if (partition !== undefined) {
    if (await isDirectory(partition)) return [partition, ...(await listAnnotationDirectories(partition))];
    throw new UserError(
      `${partition} is not a directory. For the action task, --partition is the directory of UCF101's or HMDB51's split files.`,
    );
  }
  if ((await readDirectory(root)).subdirectories.some(parseSplitName)) return [];
  return [root, ...(await listAnnotationDirectories(root)), ...(await listAnnotationDirectories(dirname(root)))];
}

/** Loads the clips under `root` with the split files in `directory`. Returns undefined if those list none of them. */
async function loadSplitDirectory(
  directory: string,
  root: string,
  splitNumber: number,
  notify: JobEventListener,
): Promise<ActionDataset | undefined> {
  const { files } = await readDirectory(directory);
  if (!files.some(isSplitFileName)) return undefined;
  const splitFileEntries = await readSplitFiles(directory, files, splitNumber);
  const otherFiles: string[] = [];
  const clipPaths = await listVideoPaths(root, undefined, otherFiles);
  const clipIndex = new ClipIndex(root, clipPaths);
  const listedPaths = new Set<string | undefined>();
  const entries: ClipEntry[] = [];
  const missingNames: string[] = [];
  for (const { name, split, location } of splitFileEntries) {
    const path = clipIndex.findPath(name, location) ?? clipIndex.findPath(posix.basename(name), location);
    listedPaths.add(path);
    if (!split) continue;
    const label = posix.basename(posix.dirname(name));
    if (path) entries.push({ path, name: getRelativeName(root, path), label, split });
    else missingNames.push(name);
  }
  if (entries.length === 0) return undefined;
  if (missingNames.length > 0) {
    const examples = formatTruncatedList(missingNames, 3);
    notify(
      createNoteEvent(`${directory} lists ${missingNames.length} clips that are not in the dataset: ${examples}.`),
    );
  }
  const strayFiles = otherFiles.filter((path) => dirname(path) !== directory || !isSplitDirectoryFile(basename(path)));
  const unusedPaths = [...clipPaths.filter((path) => !listedPaths.has(path)), ...strayFiles.filter(isPossibleDataFile)];
  logSkippedFiles(root, unusedPaths, `only the clips that ${directory} lists are read`, notify);
  const labels = new Set(entries.map(({ label }) => label));
  const classNames = files.includes(UCF101_CLASS_FILE) ? await readClassNames(join(directory, UCF101_CLASS_FILE)) : [];
  const classOrder = classNames.filter((name) => labels.has(name));
  return assembleDataset(`${hasUcf101Files(files) ? "UCF101" : "HMDB51"} split ${splitNumber}`, entries, classOrder);
}

/** Loads the clips under `root` with the first split files that list any of them. */
export async function loadOfficialSplit(
  root: string,
  options: ActionDatasetOptions,
): Promise<ActionDataset | undefined> {
  const { partition, defaultSplit = 1, split = defaultSplit, notify } = options;
  for (const directory of await listSearchDirectories(root, partition)) {
    const dataset = await loadSplitDirectory(directory, root, split, notify);
    if (dataset) return dataset;
  }
  if (partition === undefined) return undefined;
  throw new UserError(
    `${partition} has no split file that lists a clip in ${root}. ` +
      "Pass the directory of UCF101's trainlist01.txt, or of HMDB51's brush_hair_test_split1.txt.",
  );
}
