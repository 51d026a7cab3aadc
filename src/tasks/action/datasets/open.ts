import { dirname, resolve } from "node:path";
import * as z from "zod";
import { formatSuggestion, formatTruncatedList, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { loadDatasetModule } from "../../../data/dataset.js";
import { parseSplitName } from "../../../data/splits.js";
import { assertNotArchive, isDirectory } from "../../../formats/directories.js";
import { isModulePath } from "../../../platform/user-modules.js";
import { hasAnnotationExtension, listAnnotationFiles, loadAnnotatedDataset } from "./annotations.js";
import { type ActionDataset, type ActionDatasetOptions, assembleDataset } from "./dataset.js";
import { getRelativeName, listVideoPaths } from "./files.js";
import { loadOfficialSplit } from "./split-files.js";

/** Detects the dataset format at `path` and lists its samples. Only videos with segments are opened, to probe them. */
export async function openActionDataset(path: string, options: ActionDatasetOptions): Promise<ActionDataset> {
  const root = resolve(path);
  if (!(await isDirectory(root))) return loadDatasetFile(root, options);
  const annotationFiles = options.partition === undefined ? await listAnnotationFiles(root, options) : [];
  const officialSplit = annotationFiles.length === 0 && (await loadOfficialSplit(root, options));
  if (officialSplit) return officialSplit;
  assertNoOfficialSplitRequested(root, options);
  if (annotationFiles.length > 0) return loadAnnotatedDataset(annotationFiles, options, root);
  return loadClassDirectories(root, await listVideoPaths(root, options.notify), options.notify);
}

function assertNoOfficialSplitRequested(path: string, { partition, split = 1 }: ActionDatasetOptions): void {
  if (partition === undefined && split === 1) return;
  const option = partition === undefined ? `split ${split}` : `partition ${partition}`;
  throw new UserError(`${path}: ${option} requires a directory of clips with UCF101's or HMDB51's split files.`);
}

function loadDatasetFile(path: string, options: ActionDatasetOptions): Promise<ActionDataset> {
  assertNoOfficialSplitRequested(path, options);
  if (isModulePath(path)) return loadCustomDataset(path);
  if (hasAnnotationExtension(path)) return loadAnnotatedDataset([path], options);
  assertNotArchive(path);
  throw new UserError(`${path} is not a dataset. Pass a directory of classes, a .txt list, or a .csv table.`);
}

const CLASS_DIRECTORY_HINT = "Put the clips in one directory per class, or pass a list or table of their labels";
/** Matches the names of directories that hold the same clips in different representations. */
const REPRESENTATION_DIRECTORY_PATTERN = /^(videos?|(raw)?frames|jpegs?|rgb|flow|flow_?[xy]|[uv])$/i;

interface ClipPath {
  readonly path: string;
  /** The components of `path` relative to the dataset root. */
  readonly components: readonly string[];
}

/**
 * Returns whether the top-level directories are splits. A single directory such as "training" that holds clips instead
 * of class directories is a class.
 */
function hasSplitDirectories(root: string, clips: readonly ClipPath[]): boolean {
  const nestedClips = clips.filter(({ components }) => components.length > 1);
  const topLevelDirectories = [...Map.groupBy(nestedClips, ({ components }) => components[0])];
  const splits = topLevelDirectories.filter(([name]) => parseSplitName(name));
  if (splits.length < 2 && !splits[0]?.[1].some(({ components }) => components.length > 2)) return false;
  const otherNames = topLevelDirectories.map(([name]) => name).filter((name) => !parseSplitName(name));
  if (otherNames.length === 0) return true;
  throw new UserError(
    `${root}: ${splits[0][0]} is a split, but not ${formatTruncatedList(otherNames)}. ` +
      "Name the splits train, val and test, and move other directories out of the dataset.",
  );
}

/** Loads a dataset of the form `root/[split/]class/…/clip`. */
function loadClassDirectories(root: string, clipPaths: readonly string[], notify: JobEventListener): ActionDataset {
  const clips = clipPaths.map((path) => ({ path, components: getRelativeName(root, path).split("/") }));
  const classDepth = hasSplitDirectories(root, clips) ? 1 : 0;
  const isInClassDirectory = ({ path, components }: ClipPath): boolean =>
    path !== root && components.length > classDepth + 1;
  const skippedPaths = clips.filter((clip) => !isInClassDirectory(clip)).map(({ path }) => path);
  if (skippedPaths.length === clips.length) {
    throw new UserError(`${root}: clips such as ${skippedPaths[0]} have no class. ${CLASS_DIRECTORY_HINT}.`);
  }
  if (skippedPaths.length > 0) {
    notify(createNoteEvent(`Skipped clips that are not in a class directory: ${formatTruncatedList(skippedPaths)}.`));
  }

  const entries = clips.filter(isInClassDirectory).map(({ path, components }) => ({
    path,
    name: components.join("/"),
    label: components[classDepth],
    split: (classDepth > 0 && parseSplitName(components[0])) || "train",
  }));
  // The layout name is a value in the JSON result of `check`.
  const dataset = assembleDataset("Class folders", entries);
  const { classes } = dataset;
  if (classes.length < 2) {
    throw new UserError(
      `${root}: all clips are in "${classes[0]}". If that directory contains the classes, pass it instead. ` +
        `${CLASS_DIRECTORY_HINT}.`,
    );
  }
  if (classes.every((name) => REPRESENTATION_DIRECTORY_PATTERN.test(name))) {
    throw new UserError(
      `${root}: ${formatTruncatedList(classes)} are not classes. Pass the directory that contains the classes.`,
    );
  }
  return dataset;
}

/** Runs a user's module and validates the dataset that it returns. Paths are relative to the module's directory. */
async function loadCustomDataset(modulePath: string): Promise<ActionDataset> {
  const sampleSchema = z
    .object({
      path: z.string().transform((path) => resolve(dirname(modulePath), path)),
      start: z.number().nonnegative().optional(),
      end: z.number().optional(),
      label: z.string(),
      group: z.string(),
    })
    .refine(({ start = 0, end = Infinity }) => start < end, "end must be after start");
  const splitSchema = z.array(sampleSchema);
  const datasetSchema = z.strictObject({
    layout: z.string(),
    classes: z.array(z.string()).refine((names) => new Set(names).size === names.length, "names must be distinct"),
    train: splitSchema,
    validation: splitSchema.optional(),
    test: splitSchema.optional(),
  });
  const dataset = await loadDatasetModule(modulePath, datasetSchema);
  const { classes, train, validation = [], test = [] } = dataset;
  const classNames = new Set(classes);
  const invalidSample = [...train, ...validation, ...test].find(({ label }) => !classNames.has(label));
  if (!invalidSample) return dataset;
  const { label } = invalidSample;
  throw new UserError(`${modulePath}: "${label}" is not in the dataset's classes. ${formatSuggestion(label, classes)}`);
}
