import { posix } from "node:path";
import type { ColumnRole } from "../../../core/card.js";
import { compareNatural } from "../../../core/collections.js";
import type { JobEventListener } from "../../../core/events.js";
import type { SplitName } from "../../../data/splits.js";
import type { VideoSource } from "../../../media/video-source.js";
import { stripVideoExtension } from "./files.js";

export interface ActionSample extends VideoSource {
  /** The name of one of the dataset's classes. */
  readonly label: string;
  /** Samples of one person or one recording share a group, which automatic splits keep together. */
  readonly group: string;
}

/** A dataset without splits has all of its samples in `train`. */
export interface ActionDataset {
  /** The name of the dataset format in the log, such as "Segments". */
  readonly layout: string;
  readonly classes: readonly string[];
  readonly train: readonly ActionSample[];
  readonly validation?: readonly ActionSample[];
  readonly test?: readonly ActionSample[];
}

export interface ActionDatasetOptions {
  /** The roles of a table's columns, by heading. */
  readonly columns?: Readonly<Record<string, ColumnRole>>;
  /** Receives the headings of each table that is read. */
  readonly onHeadings?: (headings: readonly string[]) => void;
  /** False for a run or model of an earlier release, which recognized fewer headings and ignored unknown columns. */
  readonly strictAnnotations?: boolean;
  /** The directory of UCF101's or HMDB51's split files. */
  readonly partition?: string;
  /** The number of the official UCF101 or HMDB51 split. */
  readonly split?: 1 | 2 | 3;
  /** The default for `split`. Unlike `split`, it is ignored for a dataset that has no split files. */
  readonly defaultSplit?: 1 | 2 | 3;
  /** The class assigned to the gaps between annotated segments. With null, gaps are not used. */
  readonly background?: string | null;
  /** Whether only the test split (or else the validation split) is used, so that other videos need not be probed. */
  readonly evalSplitOnly?: boolean;
  readonly notify: JobEventListener;
}

/** A named set of samples on which a model is evaluated. */
export interface ActionEvalSplit {
  readonly name: string;
  readonly samples: readonly ActionSample[];
}

/** A sample as a dataset format describes it, before it is assigned to a group. */
export interface ClipEntry extends VideoSource {
  /** The path relative to the dataset root, with forward slashes. */
  readonly name: string;
  readonly label: string;
  readonly split: SplitName;
  readonly person?: string;
}

/** A line of a list or a row of a table. `label` is the unparsed text, and is empty if the line has none. */
export interface AnnotationEntry extends Omit<ClipEntry, "name"> {
  /** The file and line number, for error messages. */
  readonly location: string;
  /** Whether the clip exists. A missing clip stays in its split, and is reported with the unreadable clips. */
  readonly exists: boolean;
  /** Whether the rest of the video is not annotated, as in Kinetics. The file may already be cut to the time range. */
  readonly isExcerpt?: boolean;
}

/** Matches the file name prefix of one source video and class, which UCF101's and HMDB51's splits keep together. */
const OFFICIAL_GROUP_PATTERN = /^v_\w+_g\d\d(?=_c\d\d)|^.+(?=_[a-z]_[cn]m_np\d+_)/;

/** Returns the subject that precedes the class in a file name such as "daria_walk.mp4". */
function findSubjectPrefix({ name, label }: ClipEntry): string | undefined {
  const fileName = posix.basename(name);
  const prefixLength = fileName.lastIndexOf(`_${label}`);
  return prefixLength > 0 ? fileName.slice(0, prefixLength) : undefined;
}

/** Returns the clip's name without its extension and class directory, so that walk/ann.mp4 and run/ann.mp4 match. */
function getClassIndependentName({ name, label }: ClipEntry): string {
  const components = stripVideoExtension(name).split("/");
  return components.filter((component, index) => component !== label || index === components.length - 1).join("/");
}

function inferGroup(entry: ClipEntry, subjectPrefix: string | undefined): string {
  if (entry.person !== undefined) return entry.person;
  if (entry.start !== undefined) return entry.name;
  const officialGroup = OFFICIAL_GROUP_PATTERN.exec(posix.basename(entry.name))?.[0];
  return officialGroup ?? subjectPrefix ?? getClassIndependentName(entry);
}

/** Returns the group of each entry. Groups do not depend on the path of the dataset root. */
function inferGroups(entries: readonly ClipEntry[]): string[] {
  const prefixes = entries.map(findSubjectPrefix);
  // A prefix that all clips share, as in "clip_walk_1", is not a subject.
  const hasSubjectPrefixes = !prefixes.includes(undefined) && new Set(prefixes).size > 1;
  return entries.map((entry, index) => inferGroup(entry, hasSubjectPrefixes ? prefixes[index] : undefined));
}

/** Assigns `entries` to splits and groups. The classes are `classOrder`, then any other labels in natural order. */
export function assembleDataset(
  layout: string,
  entries: readonly ClipEntry[],
  classOrder: readonly string[] = [],
): ActionDataset {
  const labels = [...new Set(entries.map(({ label }) => label))].sort(compareNatural);
  const groups = inferGroups(entries);
  const classes = [...new Set([...classOrder, ...labels])];
  const splits: Partial<Record<SplitName, ActionSample[]>> = {};
  for (const [index, { path, start, end, label, split }] of entries.entries()) {
    splits[split] ??= [];
    splits[split].push({ path, ...(start !== undefined && { start, end }), label, group: groups[index] });
  }
  return { layout, classes, train: [], ...splits };
}
