import { basename, dirname, extname, join, resolve, sep } from "node:path";
import * as z from "zod";
import { mapValues } from "../../../core/collections.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { openSplitsByPath, parseSplitName } from "../../../data/splits.js";
import type { FileErrors } from "../../../data/unreadable-files.js";
import { isDirectory, readDirectory } from "../../../formats/directories.js";
import { readMat } from "../../../formats/mat.js";
import { readJson, readYaml } from "../../../formats/text.js";
import { selectCategories } from "./categories.js";
import { loadCocoSource } from "./coco.js";
import {
  listImagePaths,
  logNote,
  type PoseDataOptions,
  type PoseDataset,
  type PoseSource,
  type PoseSplit,
  type ReaderOptions,
  type SplitSource,
} from "./dataset.js";
import { assertNoFileErrors, findSplitInPath, groupSubsetsBySplit } from "./files.js";
import { loadLspSource } from "./lsp.js";
import { createMpiiGroundTruthSource, createMpiiSource } from "./mpii.js";
import { loadCvatSource } from "./tools/cvat.js";
import { listDeepLabCutFiles, loadDeepLabCutSource } from "./tools/deeplabcut.js";
import { isLabelStudioExport, loadLabelStudioSource } from "./tools/label-studio.js";
import { loadYoloSource } from "./yolo.js";
import { readYoloConfig, replacePathSegment } from "./yolo-files.js";

// These schemas match just enough of each format to distinguish it from predictions, configs and other files.
const cocoSignature = z.object({ annotations: z.array(z.unknown()) });
const mpiiSignature = z.tuple([z.object({ joints: z.array(z.unknown()) })], z.unknown());
const unlabelledMpiiSignature = z.tuple([z.object({ image: z.string(), center: z.array(z.unknown()) })], z.unknown());
const deepLabCutConfigSignature = z.object({ scorer: z.unknown().nonoptional(), bodyparts: z.unknown().nonoptional() });
const yoloSignature = z.union([z.object({ kpt_shape: z.array(z.unknown()) }), z.object({ train: z.string() })]);

const SUPPORTED_FORMATS =
  "COCO keypoint JSON, YOLO-pose's data YAML or images/ and labels/, CVAT's XML, Label Studio's JSON (not JSON-MIN), " +
  "DeepLabCut's labeled-data, LSP's joints.mat, or MPII's JSON with joints";

/** Lists the paths of the entries of `directory`, sorted by name. */
async function listEntries(directory: string): Promise<{ files: string[]; subdirectories: string[] }> {
  const { files, subdirectories } = await readDirectory(directory);
  const toPaths = (names: string[]): string[] => names.sort().map((name) => join(directory, name));
  return { files: toPaths(files), subdirectories: toPaths(subdirectories) };
}

async function listSubdirectories(parents: readonly string[]): Promise<string[]> {
  return (await Promise.all(parents.map(listEntries))).flatMap(({ subdirectories }) => subdirectories);
}

function hasSplitName(path: string): boolean {
  return parseSplitName(basename(path)) !== undefined;
}

function filterByName(paths: readonly string[], pattern: RegExp): string[] {
  return paths.filter((path) => pattern.test(basename(path)));
}

function getSingleFile(files: readonly string[]): string {
  if (files.length === 1) return files[0];
  throw new UserError(`Found several datasets: ${formatTruncatedList(files)}. Pass the path of one as --data.`);
}

/** Selects the annotation files of the splits. A directory may also hold the whole export that they were split from. */
function selectSplitFiles(files: readonly string[], options: ReaderOptions): string[] {
  return [...groupSubsetsBySplit(files, findSplitInPath, dirname(files[0]), options).values()].flat();
}

function logUnreadPaths(paths: readonly string[], reason: string, options: ReaderOptions): void {
  if (paths.length > 0) logNote(options, `Not reading ${formatTruncatedList(paths)}: ${reason}.`);
}

function logOtherFormats(paths: readonly string[], layout: string, options: ReaderOptions): void {
  logUnreadPaths(
    paths,
    `the ${layout} labels take precedence. To read other labels, pass their file or YOLO's data YAML as --data`,
    options,
  );
}

// Each `detect…` function returns undefined if it finds none of its formats.

async function detectJsonFiles(files: readonly string[], options: ReaderOptions): Promise<PoseSource | undefined> {
  const cocoFiles: string[] = [];
  const mpiiFiles: string[] = [];
  const labelStudioFiles: string[] = [];
  for (const file of files) {
    const content = await readJson(file);
    if (cocoSignature.safeParse(content).success) cocoFiles.push(file);
    if (isLabelStudioExport(content)) labelStudioFiles.push(file);
    if (mpiiSignature.safeParse(content).success) mpiiFiles.push(file);
    else if (unlabelledMpiiSignature.safeParse(content).success) logUnreadPaths([file], "it has no joints", options);
  }
  if (cocoFiles.length > 0) {
    logOtherFormats([...mpiiFiles, ...labelStudioFiles], "COCO", options);
    return loadCocoSource(selectSplitFiles(cocoFiles, options), options);
  }
  if (mpiiFiles.length === 0) return undefined;
  logOtherFormats(labelStudioFiles, "MPII", options);
  return createMpiiSource(selectSplitFiles(mpiiFiles, options));
}

async function detectMatFile(file: string): Promise<PoseSource | undefined> {
  const variables = await readMat(file);
  if ("joints" in variables) return loadLspSource(file);
  return "pos_gt_src" in variables ? createMpiiGroundTruthSource(file) : undefined;
}

/** Lists the files in `directory` and in those of its subdirectories that conventionally hold annotations. */
async function listCandidateFiles(directory: string): Promise<string[]> {
  const subdirectories = (await listSubdirectories([directory])).filter(
    (path) => /^(annot|lsp)/i.test(basename(path)) || hasSplitName(path),
  );
  return (await Promise.all([directory, ...subdirectories].map(listEntries))).flatMap(({ files }) => files);
}

/** Searches `directory` for the native formats of DeepLabCut, CVAT and Label Studio. */
async function detectToolExport(directory: string, options: ReaderOptions): Promise<PoseSource | undefined> {
  const files = await listCandidateFiles(directory);
  const deepLabCutFiles = new Set([
    ...(await listDeepLabCutFiles(directory)),
    ...filterByName(files, /^CollectedData.*\.csv$/),
  ]);
  return (
    (await loadDeepLabCutSource([...deepLabCutFiles], options)) ??
    (await loadCvatSource(filterByName(files, /\.xml$/i), options)) ??
    loadLabelStudioSource(filterByName(files, /\.json$/i), options)
  );
}

async function detectFileFormat(file: string, options: ReaderOptions): Promise<PoseSource | undefined> {
  const extension = extname(file).toLowerCase();
  if (extension === ".json") return (await detectJsonFiles([file], options)) ?? loadLabelStudioSource([file], options);
  if (extension === ".xml") return loadCvatSource([file], options);
  if (extension === ".csv") return loadDeepLabCutSource([file], options);
  if (extension === ".mat") return detectMatFile(file);
  if (!/^\.ya?ml$/.test(extension)) return undefined;
  if (deepLabCutConfigSignature.safeParse(await readYaml(file)).success)
    return detectToolExport(dirname(file), options);
  return loadYoloSource(await readYoloConfig(file, options), options);
}

/** Searches `directory` and its conventional subdirectories for COCO, LSP and MPII annotation files. */
async function detectAnnotationFiles(directory: string, options: ReaderOptions): Promise<PoseSource | undefined> {
  const files = await listCandidateFiles(directory);
  // Matching by name avoids parsing the gigabyte of other annotations in the official COCO download.
  const cocoFiles = filterByName(files, /^person_keypoints.*\.json$/);
  if (cocoFiles.length > 0) {
    const otherFiles = filterByName(files, /^(?!person_keypoints|instances_|captions_|image_info_).*\.json$/i);
    logUnreadPaths(otherFiles, "person_keypoints files take precedence. Pass a file's path to read it", options);
    return loadCocoSource(selectSplitFiles(cocoFiles, options), options);
  }
  const lspFiles = filterByName(files, /^joints\.mat$/);
  if (lspFiles.length > 0) return loadLspSource(getSingleFile(lspFiles));
  // MPII's trainval.json duplicates its train.json and valid.json.
  const jsonSource = await detectJsonFiles(filterByName(files, /^(?!trainval\.).*\.json$/i), options);
  if (jsonSource) logUnreadPaths(filterByName(files, /^trainval\.json$/i), "it combines two splits", options);
  const [groundTruthFile] = filterByName(files, /^(gt_valid|detections_our_format)\.mat$/);
  return jsonSource ?? (groundTruthFile ? createMpiiGroundTruthSource(groundTruthFile) : undefined);
}

async function detectYoloConfig(directory: string, options: ReaderOptions): Promise<PoseSource | undefined> {
  const configFiles: string[] = [];
  for (const file of filterByName((await listEntries(directory)).files, /\.ya?ml$/i)) {
    if (basename(file) === "data.yaml" || yoloSignature.safeParse(await readYaml(file)).success) configFiles.push(file);
  }
  return configFiles.length > 0 ? detectFileFormat(getSingleFile(configFiles), options) : undefined;
}

/** Lists the directories of `kind` in the first structure that `root` has: KIND/SPLIT, SPLIT/KIND or KIND. */
async function listYoloDirectories(root: string, kind: "images" | "labels"): Promise<string[]> {
  const subdirectories = await listSubdirectories([root]);
  const filterByKind = (paths: readonly string[]): string[] => paths.filter((path) => basename(path) === kind);
  const kindRoots = filterByKind(subdirectories);
  const splitsInKind = (await listSubdirectories(kindRoots)).filter(hasSplitName);
  const kindInSplits = filterByKind(await listSubdirectories(subdirectories.filter(hasSplitName)));
  return [splitsInKind, kindInSplits].find((directories) => directories.length > 0) ?? kindRoots;
}

/** Detects YOLO labels that have no data YAML. `directory` may be the "labels" directory itself. */
async function detectYoloLabels(directory: string, options: ReaderOptions): Promise<PoseSource | undefined> {
  const root = basename(directory) === "labels" ? dirname(directory) : directory;
  const labelDirectories = await listYoloDirectories(root, "labels");
  if (labelDirectories.length === 0) return undefined;
  const toImageDirectory = (path: string): string => replacePathSegment(path, "labels", "images");
  const labelledDirectories = labelDirectories.map(toImageDirectory);
  const imageDirectories = await listYoloDirectories(root, "images");
  const isRead = (path: string): boolean =>
    labelledDirectories.some((parent) => `${path}${sep}`.startsWith(parent + sep));
  logUnreadPaths(
    imageDirectories.filter((path) => !isRead(path)),
    "there is no matching labels directory",
    options,
  );
  const siblings = await listSubdirectories(labelDirectories.filter(hasSplitName).slice(0, 1).map(dirname));
  logUnreadPaths(
    siblings.filter((path) => !hasSplitName(path)),
    "only directories named for a split are read",
    options,
  );
  const splits = openSplitsByPath(labelDirectories, (path) => [toImageDirectory(path)]);
  return loadYoloSource({ source: directory, splits }, options);
}

/**
 * Lists the paths in `directory` that may hold labels in a format other than `layout`. They are recognized by name,
 * because parsing them would delay every command. COCO's and MPII's detection reports the other JSON files itself.
 */
async function listOtherFormatPaths(directory: string, layout: string): Promise<string[]> {
  const files = await listCandidateFiles(directory);
  const hasReportedJson = /^(COCO|MPII)/.test(layout);
  const pathsByLayout = {
    "YOLO-pose": await listYoloDirectories(directory, "labels"),
    LSP: filterByName(files, /^joints\.mat$/),
    CVAT: filterByName(files, /\.xml$/i),
    // Label Studio's YOLO export includes a notes.json.
    "Label Studio": hasReportedJson ? [] : filterByName(files, /^(?!notes\.).*\.json$/i),
    DeepLabCut: [
      ...filterByName(await listSubdirectories([directory]), /^labeled-data$/),
      ...filterByName(files, /^CollectedData.*\.csv$/),
    ],
  };
  return Object.entries(pathsByLayout).flatMap(([name, paths]) => (layout.startsWith(name) ? [] : paths));
}

async function detectDirectoryFormat(directory: string, options: ReaderOptions): Promise<PoseSource | undefined> {
  const source =
    (await detectAnnotationFiles(directory, options)) ??
    (await detectYoloConfig(directory, options)) ??
    (await detectYoloLabels(directory, options)) ??
    (await detectToolExport(directory, options));
  if (source) logOtherFormats(await listOtherFormatPaths(directory, source.layout), source.layout, options);
  return source;
}

/** Detects the format of a dataset directory or annotation file. */
export async function detectDatasetFormat(path: string, options: ReaderOptions): Promise<PoseSource> {
  const detectFormat = (await isDirectory(path)) ? detectDirectoryFormat : detectFileFormat;
  const source = await detectFormat(resolve(path), options);
  if (!source) throw new UserError(`${path}: no pose annotations were found. Pass ${SUPPORTED_FORMATS}.`);
  // These formats have no categories, so any other `category` than "person" is an error.
  if (/^(LSP|MPII)/.test(source.layout))
    selectCategories([{ id: "1", name: "person", skeleton: source.skeleton }], options, path);
  return source;
}

/** Opens a directory or an annotation file in any of the `SUPPORTED_FORMATS`. */
export async function openPoseDataset(path: string, options: PoseDataOptions = {}): Promise<PoseDataset> {
  const { layout, skeleton, splits } = await detectDatasetFormat(path, options);

  async function readOrThrow(source: SplitSource): Promise<PoseSplit> {
    const fileErrors: FileErrors = new Map();
    const split = await source.read(fileErrors);
    assertNoFileErrors(path, fileErrors, listImagePaths(split.people));
    return split;
  }

  const createReader = (source: SplitSource) => (fileErrors?: FileErrors) =>
    fileErrors ? source.read(fileErrors) : readOrThrow(source);
  return { layout, skeleton, splits: mapValues(splits, createReader) };
}
