import { basename, dirname, join, parse, sep } from "node:path";
import { compareNatural } from "../../../core/collections.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { logSkippedFiles } from "../../../data/skipped-files.js";
import { parseSplitName, type SplitName } from "../../../data/splits.js";
import { isPossibleDataFile, readDirectory } from "../../../formats/directories.js";
import { readText } from "../../../formats/text.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { formatVideoSource } from "../../../media/video-source.js";
import { CLASS_FILE_PATTERN, type ClassFile, normalizeName, readClassFile } from "./class-file.js";
import { createSpellingNormalizer, findUnlabelledSplits, resolveEntryClasses } from "./class-names.js";
import { parseLabelledTable, parseUnlabelledTable } from "./columns.js";
import { type ActionDataset, type ActionDatasetOptions, type AnnotationEntry, assembleDataset } from "./dataset.js";
import {
  ANNOTATION_DIRECTORY_PATTERN,
  ClipLocator,
  findSplitInName,
  getDatasetRoot,
  getRelativeName,
} from "./files.js";
import { readListEntries } from "./lists.js";
import { resolveSegments } from "./segments.js";
import { isOfficialSplitFileName } from "./split-files.js";
import { readTableEntries } from "./tables.js";

export const hasAnnotationExtension = (path: string): boolean => /\.(csv|tsv|txt|list|lst)$/i.test(path);

function findSplitInFileName(path: string, { strictAnnotations = true }: ActionDatasetOptions): SplitName | undefined {
  return findSplitInName(parse(path).name, strictAnnotations ? undefined : parseSplitName);
}

/** An annotation file has a split in its name or a recognized header, so unrelated text files and tables are ignored. */
async function isAnnotationFile(path: string, options: ActionDatasetOptions): Promise<boolean> {
  const name = basename(path);
  // Excel creates a lock file named "~$…" next to an open file.
  if (!hasAnnotationExtension(name) || name.startsWith("~$") || isOfficialSplitFileName(name)) return false;
  if (findSplitInFileName(path, options)) return true;
  return /sv$/i.test(name) && parseLabelledTable(await readText(path), path, options) !== undefined;
}

function assertOneFilePerSplit(paths: readonly string[], options: ActionDatasetOptions): void {
  for (const [split, [first, second]] of Map.groupBy(paths, (path) => findSplitInFileName(path, options) ?? "train")) {
    if (second) throw new UserError(`${first} and ${second} could both be the ${split} split. Pass the path of one.`);
  }
}

/** Lists `root` and its subdirectories such as "annotations". */
async function listAnnotationDirectories(root: string): Promise<string[]> {
  const { subdirectories } = await readDirectory(root);
  return [
    root,
    ...subdirectories.filter((name) => ANNOTATION_DIRECTORY_PATTERN.test(name)).map((name) => join(root, name)),
  ];
}

/** Lists the annotation files in `root`, or else those in its first subdirectory such as "annotations" that has any. */
export async function listAnnotationFiles(root: string, options: ActionDatasetOptions): Promise<string[]> {
  for (const directory of await listAnnotationDirectories(root)) {
    const { files } = await readDirectory(directory);
    const annotationFiles: string[] = [];
    for (const name of files.sort(compareNatural)) {
      const path = join(directory, name);
      if (await isAnnotationFile(path, options)) annotationFiles.push(path);
    }
    if (annotationFiles.length === 0) continue;
    // Per-split files take precedence, because they are usually derived from a file that lists every clip.
    const splitFiles = annotationFiles.filter((path) => findSplitInFileName(path, options));
    const hasTrainingFile = splitFiles.some((path) => findSplitInFileName(path, options) === "train");
    const selectedFiles = hasTrainingFile ? splitFiles : annotationFiles;
    assertOneFilePerSplit(selectedFiles, options);
    return selectedFiles;
  }
  return [];
}

/** Reads the class file next to `annotationFiles` or in the dataset root, if there is one. */
async function findClassFile(
  annotationFiles: readonly string[],
  { strictAnnotations }: ActionDatasetOptions,
): Promise<ClassFile | undefined> {
  for (const directory of new Set([dirname(annotationFiles[0]), getDatasetRoot(annotationFiles[0])])) {
    const { files } = await readDirectory(directory);
    const classFilePath = files
      .filter((name) => CLASS_FILE_PATTERN.test(name))
      .sort(compareNatural)
      .map((name) => join(directory, name))
      .find((path) => !annotationFiles.includes(path));
    if (classFilePath) return readClassFile(classFilePath, strictAnnotations);
  }
  return undefined;
}

async function readAnnotationFile(
  file: string,
  locator: ClipLocator,
  options: ActionDatasetOptions,
): Promise<AnnotationEntry[]> {
  const text = await readText(file);
  const source = { file, split: findSplitInFileName(file, options) ?? "train" };
  const table = parseLabelledTable(text, file, options);
  // A table that the legacy headings do not match cannot belong to a saved run, so the current rules apply to it.
  const tableOptions = table ? options : { ...options, strictAnnotations: true };
  const resolvedTable =
    table ?? parseLabelledTable(text, file, tableOptions) ?? parseUnlabelledTable(text, file, tableOptions);
  const entries = await (resolvedTable
    ? readTableEntries(resolvedTable, source, locator, tableOptions)
    : readListEntries(text, source, locator, options));
  if (entries.length === 0) throw new UserError(`${file} lists no clips. Add clips to the file, or remove it.`);
  return entries;
}

function assertAnyClipExists(file: string, entries: readonly AnnotationEntry[]): void {
  if (entries.length === 0 || entries.some(({ exists }) => exists)) return;
  const missingPaths = formatTruncatedList([...new Set(entries.map(({ path }) => path))], 2);
  throw new UserError(
    `${file}: none of the listed clips exists, such as ${missingPaths}. Paths are relative to this file's directory.`,
  );
}

/** Reads the entries of `files`, except those of a split whose labels are withheld. */
async function readLabelledEntries(
  files: readonly string[],
  classFile: ClassFile | undefined,
  options: ActionDatasetOptions,
): Promise<AnnotationEntry[]> {
  const { strictAnnotations = true, notify } = options;
  const locator = new ClipLocator(getDatasetRoot(files[0]));
  const entriesByFile: AnnotationEntry[][] = [];
  for (const file of files) entriesByFile.push(await readAnnotationFile(file, locator, options));
  const unlabelledSplits = strictAnnotations ? findUnlabelledSplits(entriesByFile.flat(), classFile) : [];
  return files.flatMap((file, index) => {
    const entries = entriesByFile[index].filter(({ split }) => !unlabelledSplits.includes(split));
    assertAnyClipExists(file, entries);
    for (const split of unlabelledSplits) {
      const clipCount = entriesByFile[index].filter((entry) => entry.split === split).length;
      if (clipCount === 0) continue;
      notify(createNoteEvent(`${file}: the ${split} split has no labels, so its clips (${clipCount}) are not used.`));
    }
    return entries;
  });
}

/** Reports the annotation files in `root` that are not among `usedFiles`, and split directories without `entries`. */
async function reportUnusedData(
  root: string,
  usedFiles: readonly (string | undefined)[],
  entries: readonly AnnotationEntry[],
  notify: JobEventListener,
): Promise<void> {
  const unusedFiles: string[] = [];
  for (const directory of await listAnnotationDirectories(root)) {
    const names = (await readDirectory(directory)).files.filter(
      (name) => !isVideoPath(name) && isPossibleDataFile(name),
    );
    for (const name of names) if (!usedFiles.includes(join(directory, name))) unusedFiles.push(join(directory, name));
  }
  const usedNames = usedFiles.flatMap((path) => (path ? basename(path) : []));
  logSkippedFiles(root, unusedFiles, `the labels are read from ${usedNames.join(", ")}`, notify);
  const unusedDirectories = (await readDirectory(root)).subdirectories
    .filter((name) => findSplitInName(name) && !ANNOTATION_DIRECTORY_PATTERN.test(name))
    .map((name) => join(root, name))
    .filter((directory) => !entries.some(({ path }) => path.startsWith(directory + sep)));
  if (unusedDirectories.length === 0) return;
  notify(createNoteEvent(`Skipped ${formatTruncatedList(unusedDirectories)}: the annotations label no clip there.`));
}

function reportRenamedClasses(
  classFile: ClassFile | undefined,
  classes: readonly string[],
  notify: JobEventListener,
): void {
  const renamedClasses = classFile?.renamedDuplicates?.filter((name) => classes.includes(name)) ?? [];
  if (renamedClasses.length === 0) return;
  const names = formatTruncatedList(renamedClasses.map((name) => `"${name}"`));
  notify(
    createNoteEvent(
      `${classFile?.path} repeats a class name. Each line is a separate class, so these were renamed: ${names}.`,
    ),
  );
}

/** Keeps one entry per clip and split. Throws if a clip has two different labels. */
function deduplicateEntries(entries: readonly AnnotationEntry[]): AnnotationEntry[] {
  return [...Map.groupBy(entries, formatVideoSource)].flatMap(([clipName, clipEntries]) => {
    const [first] = clipEntries;
    const conflict = clipEntries.find(({ label }) => label !== first.label);
    if (!conflict) return [...new Map(clipEntries.map((entry) => [entry.split, entry])).values()];
    const problem = `${clipName} has the label "${conflict.label}" here, but "${first.label}" in ${first.location}`;
    throw new UserError(`${conflict.location}: ${problem}. A clip must have exactly one class.`);
  });
}

/** Returns the existing class whose normalized name equals that of `background`, or else `background` itself. */
function resolveBackgroundClass(background: string | null, classes: readonly string[]): string | null {
  return background && (classes.find((name) => normalizeName(name) === normalizeName(background)) ?? background);
}

/** Loads annotation `files` from one directory as one dataset. The unused data in `scannedDirectory` is reported. */
export async function loadAnnotatedDataset(
  files: readonly string[],
  options: ActionDatasetOptions,
  scannedDirectory?: string,
): Promise<ActionDataset> {
  const { background = "background", evalSplitOnly, notify } = options;
  const root = getDatasetRoot(files[0]);
  const classFile = await findClassFile(files, options);
  const { entries, classOrder } = resolveEntryClasses(await readLabelledEntries(files, classFile, options), classFile);
  reportRenamedClasses(classFile, classOrder, notify);
  if (scannedDirectory) await reportUnusedData(scannedDirectory, [...files, classFile?.path], entries, notify);

  const hasSegments = entries.some(({ start }) => start !== undefined);
  const classes = [...new Set([...classOrder, ...entries.map(({ label }) => label)])];
  const uniqueEntries = deduplicateEntries(entries);
  const clips = hasSegments
    ? await resolveSegments(uniqueEntries, resolveBackgroundClass(background, classes), options)
    : uniqueEntries;

  const normalizePerson = createSpellingNormalizer(clips.flatMap(({ person }) => person ?? []));
  const clipEntries = clips.map((clip) => ({
    ...clip,
    name: getRelativeName(root, clip.path),
    person: clip.person && normalizePerson(clip.person),
  }));
  const dataset = assembleDataset(hasSegments ? "Segments" : "Listed clips", clipEntries, classOrder);
  if (dataset.classes.length > 1 || dataset.train.length === 0 || evalSplitOnly) return dataset;
  throw new UserError(
    `${formatTruncatedList(files)}: all clips have the class "${dataset.classes[0]}". Label at least two classes.`,
  );
}
