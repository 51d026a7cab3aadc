import { join, relative, sep } from "node:path";
import * as z from "zod";
import { compareNatural } from "../../../core/collections.js";
import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { formatCombinedLayout, loadDatasetModule } from "../../../data/dataset.js";
import { logSkippedFiles } from "../../../data/skipped-files.js";
import { isModulePath } from "../../../platform/user-modules.js";
import { type GaitDataset, type GaitSequence, listSubjectIds } from "./dataset.js";
import { discoverSequences, throwNoSequencesFound } from "./discovery.js";
import { isGrewProbeSet, parseRawLayout, type SequenceLocation } from "./raw-layouts.js";

const LAYOUT_HINT = "Use the layout PERSON/CONDITION/VIEW or PERSON/SEQUENCE";
const ROOT_HINT = "Pass the directory that has one subdirectory per subject";
const SPLIT_NAME_PATTERN = /^(train(ing)?|val(id(ation)?)?|test(ing)?|gallery|probes?)([-_]?set)?$/i;
const CONDITION_NAME_PATTERN = /^((nm|bg|cl)-\d\d|\d\d-(nm|bg|cl|cr|ub|uf|oc|nt)\b.*|U\d_D\d.*|(walk|seq)[-_]?\d+)$/i;
const VIEW_AND_NUMBER_PATTERN = /^(.+)_(\d+)$/;

function locateSequence(root: string, path: string): SequenceLocation {
  const relativePath = relative(root, path).replace(/\.pkl$/i, "");
  return { path, segments: relativePath === "" ? [] : relativePath.split(sep) };
}

/** Returns the depth of the sequences below `root`. Throws unless all have depth 2, or all have depth 3. */
function detectLayoutDepth(root: string, locations: readonly SequenceLocation[]): number {
  const depthGroups = [...Map.groupBy(locations, ({ segments }) => segments.length).values()];
  const [largestGroup, ...otherGroups] = depthGroups.sort((a, b) => b.length - a.length);
  const examplePath = largestGroup[0].path;
  const depth = largestGroup[0].segments.length;
  const createError = (message: string): UserError => new UserError(`${root}: ${message}.`);

  if (otherGroups.length > 0) {
    const outliers = formatTruncatedList(otherGroups.flat().map(({ path }) => path));
    throw createError(
      `most sequences are at depth ${depth}, such as ${examplePath}, but not ${outliers}. ${LAYOUT_HINT} for all of them`,
    );
  }
  if (depth === 0) throw createError(`this is a single sequence, not a dataset. ${LAYOUT_HINT}`);
  if (depth === 1) throw createError(`sequences such as ${examplePath} have no subject directory. ${ROOT_HINT}`);

  // Without these checks, an extra level above PERSON/SEQUENCE would be read as subjects, and subjects as conditions.
  const topLevelNames = [...new Set(locations.map(({ segments }) => segments[0]))];
  if (depth > 2 && topLevelNames.length === 1) {
    throw createError(
      `all sequences are in ${join(root, topLevelNames[0])}. If its subdirectories are the subjects, pass it instead`,
    );
  }
  if (topLevelNames.every((name) => SPLIT_NAME_PATTERN.test(name))) {
    throw createError(
      `${formatTruncatedList(topLevelNames)} are splits, not subjects. ` +
        "Move all subjects into one directory, and define the splits with --partition",
    );
  }
  if (topLevelNames.every((name) => CONDITION_NAME_PATTERN.test(name))) {
    throw createError(`${formatTruncatedList(topLevelNames)} are one subject's sequences, not subjects. ${ROOT_HINT}`);
  }
  if (depth > 3) throw createError(`sequences such as ${examplePath} are ${depth} levels deep. ${LAYOUT_HINT}`);
  return depth;
}

/**
 * Parses sequence names such as "45_3" as view 45 and condition 3. Returns undefined unless every name has that form,
 * there are several views, and more than half of the views have more than one subject.
 */
function parseViewsFromNames(sequences: readonly GaitSequence[]): GaitSequence[] | undefined {
  const parsedSequences = sequences.flatMap((sequence) => {
    const [, view, condition] = VIEW_AND_NUMBER_PATTERN.exec(sequence.condition) ?? [];
    return view ? { ...sequence, view, condition } : [];
  });
  const viewGroups = [...Map.groupBy(parsedSequences, ({ view }) => view).values()];
  const sharedViewCount = viewGroups.filter((group) => group.some(({ person }) => person !== group[0].person)).length;
  const hasViews =
    parsedSequences.length === sequences.length && viewGroups.length > 1 && sharedViewCount > viewGroups.length / 2;
  return hasViews ? parsedSequences : undefined;
}

function compareLabels(a: GaitSequence, b: GaitSequence): number {
  return (
    compareNatural(a.person, b.person) || compareNatural(a.condition, b.condition) || compareNatural(a.view, b.view)
  );
}

/** Labels the sequences at `paths` by their path segments relative to `root`. */
export function labelSequences(root: string, paths: readonly string[]): GaitDataset {
  const allLocations = paths.map((path) => locateSequence(root, path));
  const rawDataset = parseRawLayout(allLocations);
  if (rawDataset) return { ...rawDataset, walks: rawDataset.walks.toSorted(compareLabels) };
  // OpenGait stores GREW's unlabelled probes as if they were one subject, in condition 03.
  const locations = allLocations.filter(
    ({ segments: [person, condition] }) => !(isGrewProbeSet(person) && condition === "03"),
  );
  if (locations.length === 0) throw new UserError(`${root}: GREW's probes have no subject labels. ${ROOT_HINT}.`);
  const sequences = locations.map(({ path, segments: [person, condition, view = ""] }) => ({
    path,
    person,
    condition,
    view,
  }));
  if (detectLayoutDepth(root, locations) === 3) {
    return { layout: "person/condition/view", walks: sequences.sort(compareLabels) };
  }
  const sequencesWithViews = parseViewsFromNames(sequences);
  return {
    layout: sequencesWithViews ? "person/view_number" : "person/walk",
    walks: (sequencesWithViews ?? sequences).sort(compareLabels),
  };
}

/** Indexes the silhouette sequences under `root` for training or evaluation. */
export async function openGaitDataset(root: string, onEvent: JobEventListener = () => {}): Promise<GaitDataset> {
  const { sequencePaths, videoPaths } = await discoverSequences(root, onEvent);
  if (videoPaths.length > 0) {
    const videoList = formatTruncatedList(videoPaths);
    onEvent(createNoteEvent(`Skipping videos, because training and evaluation require silhouettes: ${videoList}.`));
  }
  if (sequencePaths.length === 0) return throwNoSequencesFound(root);
  const dataset = labelSequences(root, sequencePaths);
  const labelledPaths = new Set(dataset.walks.map(({ path }) => path));
  const skippedPaths = sequencePaths.filter((path) => !labelledPaths.has(path));
  logSkippedFiles(root, skippedPaths, "they are not silhouettes of a known subject", onEvent);
  return dataset;
}

const customDatasetSchema = z.object({
  layout: z.string(),
  walks: z.array(
    z.object({ path: z.string(), person: z.string(), condition: z.string(), view: z.string().default("") }),
  ),
});

function assertDisjointSubjects(datasets: readonly GaitDataset[], paths: readonly string[]): void {
  const datasetPathBySubject = new Map<string, string>();
  for (const [index, dataset] of datasets.entries()) {
    for (const subjectId of listSubjectIds(dataset.walks)) {
      if (datasetPathBySubject.has(subjectId)) {
        throw new UserError(
          `${datasetPathBySubject.get(subjectId)} and ${paths[index]} both contain the subject "${subjectId}". ` +
            "If it is the same subject, merge the two subject directories; otherwise rename one.",
        );
      }
      datasetPathBySubject.set(subjectId, paths[index]);
    }
  }
}

/** Indexes each `--data` path, which is a directory or a custom dataset module, and concatenates the datasets. */
export async function loadGaitDatasets(paths: readonly string[], onEvent: JobEventListener): Promise<GaitDataset> {
  const datasets = await Promise.all(
    paths.map((path) =>
      isModulePath(path) ? loadDatasetModule(path, customDatasetSchema) : openGaitDataset(path, onEvent),
    ),
  );
  assertDisjointSubjects(datasets, paths);
  return { layout: formatCombinedLayout(datasets), walks: datasets.flatMap(({ walks }) => walks) };
}
