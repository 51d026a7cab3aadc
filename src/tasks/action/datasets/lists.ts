// Parses annotation lists, which have one clip per line and no named columns.

import { UserError } from "../../../core/errors.js";
import { parseSplitName } from "../../../data/splits.js";
import { parseLines, type TextLine } from "../../../formats/text.js";
import { isVideoPath } from "../../../media/video-probe.js";
import type { ActionDatasetOptions, AnnotationEntry } from "./dataset.js";
import { type AnnotationSource, type ClipLocator, resolveAnnotationPath } from "./files.js";

const LIST_FORMAT_HINT =
  'Write each line as "path label", or use a table with a header such as "video,start,end,label"';
const SEPARATOR_PATTERN = /[\s,;]+/g;
const FRAME_COUNT_PATTERN = /^\d+[\s,;]+/;
const MULTIPLE_FIELDS_PATTERN = /^[\d.:]+[\s,;]+[\d.:]+([\s,;]|$)|\t/;
const LIST_HEADER_PATTERN = /^#?(video|path|file|clip)\w*([\s,;]+\w+)?[\s,;]+(label|class|action)\w*$|^sep=.$/i;
const LABEL_FIRST_PATTERN = /^([^,;\t/\\]+)[,;\t]\s*([^,;\t]+)$/;

/**
 * Lists the prefixes of a line that could be its path, which may contain spaces: the shortest prefix with a video
 * extension, or else every prefix of whole words, longest first.
 */
function listCandidatePaths(text: string): string[] {
  const separatorIndices = [...text.matchAll(SEPARATOR_PATTERN)].map(({ index }) => index);
  const prefixes = [...separatorIndices.map((index) => text.slice(0, index)), text].filter(Boolean);
  const videoPath = prefixes.find(isVideoPath);
  return videoPath ? [videoPath] : prefixes.reverse();
}

/** Removes the frame count that MMAction2 writes between each frame directory and its label. */
function stripFrameCounts(entries: AnnotationEntry[]): AnnotationEntry[] {
  if (!entries.every(({ path, label }) => !isVideoPath(path) && FRAME_COUNT_PATTERN.test(label))) return entries;
  return entries.map((entry) => ({ ...entry, label: entry.label.replace(FRAME_COUNT_PATTERN, "") }));
}

async function parseListLine(line: TextLine, source: AnnotationSource, locator: ClipLocator): Promise<AnnotationEntry> {
  const { location } = line;
  const { split } = source;
  const text = line.text.replaceAll('"', "");
  const candidateNames = listCandidatePaths(text);
  const clip = await locator.findClip(candidateNames, source, location);
  if (!clip) {
    const [, label, video = ""] = LABEL_FIRST_PATTERN.exec(text) ?? [];
    const trailingClip = isVideoPath(video) ? await locator.findClip([video], source, location) : undefined;
    if (trailingClip) return { path: trailingClip.path, label: label.trim(), split, location, exists: true };
  }
  // A line of an unlabelled test list may be the ID of a clip that was not downloaded.
  const missingId = split !== "train" && /^\d+$/.test(text) ? text : undefined;
  const name =
    clip?.name ??
    candidateNames.findLast((candidate) => isVideoPath(candidate) || /[/\\]/.test(candidate)) ??
    missingId;
  if (name === undefined) {
    throw new UserError(
      `${location}: "${text}" names no video or frame directory. ${LIST_FORMAT_HINT}. ` +
        "If this line is a header, name its video column with --columns NAME=video.",
    );
  }
  const path = clip?.path ?? resolveAnnotationPath(source.file, name);
  const remainder = text.slice(name.length);
  const label = remainder.replace(/^[\s,;]+|[\s,;]+$/g, "");
  const [, delimiter] = /^\s*([,;])/.exec(remainder) ?? [];
  // The delimiter after the path also separates any further columns, unless the label is quoted.
  const isDelimited = delimiter && !line.text.includes(`"${label}"`);
  const labelFields = isDelimited ? label.replaceAll(delimiter, "\t") : label;
  return { path, label: labelFields, split, location, exists: clip !== undefined };
}

/** Returns the first entry whose label includes further columns that only spaces separate, as in "fall 3 9". */
function findLabelWithExtraColumns(entries: readonly AnnotationEntry[]): AnnotationEntry | undefined {
  const fieldLists = entries.map(({ label }) => label.split(/\s+/));
  const isNumeric = (field = ""): boolean => /^-?\d[\d.:]*$/.test(field);
  const numberedLabels = [...new Set(entries.map(({ label }) => label))].filter((label) =>
    /\s-?\d[\d.:]*$/.test(label),
  );
  const labelsByStem = Map.groupBy(numberedLabels, (label) => label.replace(/\S+$/, "").trim());
  // "pose 1" and "pose 2" are classes, but several names that each have several numbers indicate a column.
  const hasNumberColumn = [...labelsByStem.values()].filter(({ length }) => length > 1).length > 1;
  const hasSplitColumn = fieldLists.every((fields) => fields.length > 1 && parseSplitName(fields[fields.length - 1]));
  const hasAlignedColumns = entries.every(({ label }) => label.includes("  "));
  return entries.find((_, index) => {
    const [, ...extraFields] = fieldLists[index];
    const endsWithNumberColumns = isNumeric(extraFields.at(-1)) && (hasNumberColumn || isNumeric(extraFields.at(-2)));
    return hasSplitColumn || hasAlignedColumns || endsWithNumberColumns;
  });
}

/** Parses lines of the forms `path label`, `path frameCount label`, `label,video` and `path`. */
export async function readListEntries(
  text: string,
  source: AnnotationSource,
  locator: ClipLocator,
  { strictAnnotations = true }: ActionDatasetOptions,
): Promise<AnnotationEntry[]> {
  const rawEntries: AnnotationEntry[] = [];
  const quotedLocations = new Set<string>();
  for (const line of parseLines(text, source.file)) {
    const isDataLine = !LIST_HEADER_PATTERN.test(line.text) && /[^\s,;"]/.test(line.text);
    if (isDataLine) rawEntries.push(await parseListLine(line, source, locator));
    if (line.text.endsWith('"')) quotedLocations.add(line.location);
  }
  const entries = stripFrameCounts(rawEntries);
  const unquotedEntries = entries.filter(({ location }) => !quotedLocations.has(location));
  const invalidEntry =
    entries.find(({ label }) => MULTIPLE_FIELDS_PATTERN.test(label)) ??
    (strictAnnotations ? findLabelWithExtraColumns(unquotedEntries) : undefined);
  if (!invalidEntry) return entries;
  throw new UserError(
    `${invalidEntry.location}: "${invalidEntry.label}" is more than one label. ${LIST_FORMAT_HINT}. ` +
      "If it is one class name, enclose it in double quotes.",
  );
}
