// Assigns a role to each column of an annotation table, and rejects a column that has none.

import type { ColumnRole } from "../../../core/card.js";
import { mapValues } from "../../../core/collections.js";
import { UserError } from "../../../core/errors.js";
import { createNoteEvent } from "../../../core/events.js";
import { normalizeHeading, parseTable, type Table, type UnmatchedColumn } from "../../../formats/table.js";
import { isVideoPath } from "../../../media/video-probe.js";
import type { ActionDatasetOptions } from "./dataset.js";

export type Column = Exclude<ColumnRole, "ignore">;
export type ClipTable = Table<Column>;
type ColumnHeadings = Readonly<Record<Column, readonly string[]>>;

/** Returns each of `words`, alone and with each of `suffixes`. */
function expandHeadings(words: readonly string[], suffixes: readonly string[]): string[] {
  return words.flatMap((word) => ["", ...suffixes].map((suffix) => word + suffix));
}

const TIME_SUFFIXES = ["s", "sec", "secs", "seconds", "time", "times", "timesec", "timeseconds", "timestamp"];

/** The headings that are recognized without `strictAnnotations`. Saved runs depend on them, so they must not change. */
const LEGACY_HEADINGS: ColumnHeadings = {
  video: expandHeadings(["video", "path", "file", "clip"], ["path", "file", "name", "id"]),
  label: expandHeadings(["label", "class", "action", "activity", "exercise", "category"], ["name", "id"]),
  start: expandHeadings(["start", "begin", "from", "timestart", "onset"], TIME_SUFFIXES),
  end: expandHeadings(["end", "stop", "to", "timeend", "offset"], TIME_SUFFIXES),
  person: expandHeadings(["person", "subject", "participant", "actor", "group"], ["id", "name"]),
  split: ["split", "subset", "set"],
};

const LABEL_WORDS = ["label", "class", "action", "activity", "exercise", "category", "gesture", "gloss", "tag"];
const PERSON_WORDS = "person subject subj participant actor athlete patient player performer signer user volunteer";

/** These have a lower priority than `LEGACY_HEADINGS`. */
const ADDITIONAL_HEADINGS: ColumnHeadings = {
  video: [
    ...expandHeadings(
      ["video", "clip", "vid", "recording"],
      ["s", "path", "file", "name", "id", "filename", "filepath"],
    ),
    ...["youtubeid", "ytid", "framedir", "relativepath"],
  ],
  label: [
    ...expandHeadings(LABEL_WORDS, ["s", "name", "label", "class", "type", "id", "idx", "index"]),
    "classes",
    "target",
  ],
  start: expandHeadings(["tstart", "segmentstart", "clipstart"], TIME_SUFFIXES),
  end: expandHeadings(["tend", "segmentend", "clipend", "finish"], TIME_SUFFIXES),
  person: expandHeadings(PERSON_WORDS.split(" "), ["id", "name", "no", "number"]),
  split: expandHeadings(["split", "partition", "datasplit", "datasetsplit", "traintest"], ["name"]),
};

/** Matches the normalized headings of free text, and of the licence flag of Kinetics. */
const COMMENT_HEADING_PATTERN = /^((note|comment|remark)s?|description|iscc)$/;
/** pandas writes its index without a heading, and names it "Unnamed: 0" when it reads the file again. */
const ROW_ID_HEADING_PATTERN = /^(column1|unnamed0\d*|id|idx|index|row|no)$/;
const TIME_HEADING_PATTERN = /start|begin|(end|stop)(ms|frame|$)|duration/;

/** Returns the entries of the `columns` option by normalized heading. */
function normalizeColumnRoles({ columns = {} }: ActionDatasetOptions): Map<string, ColumnRole> {
  return new Map(Object.entries(columns).map(([heading, role]) => [normalizeHeading(heading), role]));
}

/** Returns the accepted headings of each column. The `columns` option overrides the built-in headings. */
function resolveHeadings(options: ActionDatasetOptions): ColumnHeadings {
  const { strictAnnotations = true } = options;
  const roles = normalizeColumnRoles(options);
  return mapValues(LEGACY_HEADINGS, (legacyHeadings, column) => {
    const builtInHeadings = [...legacyHeadings, ...(strictAnnotations ? ADDITIONAL_HEADINGS[column as Column] : [])];
    const mappedHeadings = [...roles.keys()].filter((heading) => roles.get(heading) === column);
    return [...mappedHeadings, ...builtInHeadings.filter((heading) => !roles.has(heading))];
  }) as Record<Column, string[]>;
}

/** Parses `text` as a table. Returns undefined unless it has a header with a video column and a label column. */
export function parseLabelledTable(text: string, path: string, options: ActionDatasetOptions): ClipTable | undefined {
  return parseTable(text, path, resolveHeadings(options), ["video", "label"]);
}

/** Parses `text` as a table whose first row is a header with a video column. Returns undefined for a list. */
export function parseUnlabelledTable(text: string, path: string, options: ActionDatasetOptions): ClipTable | undefined {
  const table = parseTable(text, path, resolveHeadings(options), ["video"], 1);
  // "clip,a.mp4" is a line of a list whose labels come first.
  return table?.unmatchedColumns.some(({ heading }) => isVideoPath(heading)) ? undefined : table;
}

/** Returns whether each of `values` always occurs with the same one of `otherValues`, and vice versa. */
function isOneToOne(values: readonly string[], otherValues: readonly (string | undefined)[]): boolean {
  const pairCount = new Set(values.map((value, index) => `${value}\0${otherValues[index]}`)).size;
  return pairCount === new Set(values).size && pairCount === new Set(otherValues).size;
}

/** Returns whether a column has comments or row IDs, or repeats a column that is read, as "class_id" repeats "class". */
function isRedundantColumn(
  { heading, values }: UnmatchedColumn,
  { rows }: ClipTable,
  headings: ColumnHeadings,
): boolean {
  const name = normalizeHeading(heading);
  if (COMMENT_HEADING_PATTERN.test(name)) return true;
  if (ROW_ID_HEADING_PATTERN.test(name)) return new Set(values).size === values.length;
  const column = (["video", "label", "person"] as const).find((role) => headings[role].includes(name));
  return (
    column !== undefined &&
    isOneToOne(
      values,
      rows.map(({ cells }) => cells[column]),
    )
  );
}

function createUnknownColumnsError(path: string, headings: readonly string[]): UserError {
  const names = headings.map((heading) => (/^[\p{L}\w]+$/u.test(heading) ? heading : normalizeHeading(heading)));
  const quotedHeadings = headings.map((heading) => `"${heading}"`).join(", ");
  const timeHint = headings.some((heading) => TIME_HEADING_PATTERN.test(normalizeHeading(heading)))
    ? " Segments require start and end in seconds or h:mm:ss, so first convert frames, milliseconds or durations."
    : "";
  return new UserError(
    `${path}: cannot interpret the ${headings.length > 1 ? "columns" : "column"} ${quotedHeadings}. ` +
      `Pass --columns ${names.map((name) => `${name}=ignore`).join(",")}, ` +
      `or replace "ignore" with the column's role: video, label, start, end, person or split.${timeHint}`,
  );
}

/**
 * Throws for a column that has values but no role, because it may define splits, subjects or segments. Redundant
 * columns are only reported, and so is every column without `strictAnnotations`.
 */
export function assertColumnsUnderstood(table: ClipTable, path: string, options: ActionDatasetOptions): void {
  const { strictAnnotations = true, notify } = options;
  const roles = normalizeColumnRoles(options);
  const headings = resolveHeadings(options);
  const unreadColumns = table.unmatchedColumns.filter(
    ({ heading, values }) => values.some(Boolean) && roles.get(normalizeHeading(heading)) !== "ignore",
  );
  const unknownColumns = unreadColumns.filter((column) => !isRedundantColumn(column, table, headings));
  const duplicate = unknownColumns.find(({ heading }) => roles.has(normalizeHeading(heading)));
  if (duplicate) {
    const role = roles.get(normalizeHeading(duplicate.heading));
    throw new UserError(
      `${path}: --columns gives "${duplicate.heading}" and another column the role ${role}. Ignore one.`,
    );
  }
  const unknownHeadings = unknownColumns.map(({ heading }) => heading);
  const hasUnreadSegments =
    !table.headings.start && unknownHeadings.some((heading) => /(^|[^a-z])(start|begin)/i.test(heading));
  if (unknownHeadings.length > 0 && (strictAnnotations || hasUnreadSegments))
    throw createUnknownColumnsError(path, unknownHeadings);
  if (unreadColumns.length === 0) return;
  const quotedHeadings = unreadColumns.map(({ heading }) => `"${heading}"`).join(", ");
  notify(createNoteEvent(`${path}: ignored columns: ${quotedHeadings}. To read one, pass --columns NAME=ROLE.`));
}

/** Throws if the `columns` option names a column that is not among `headings`, which are those of the tables in `data`. */
export function assertColumnsExist(
  { columns = {} }: Pick<ActionDatasetOptions, "columns">,
  headings: readonly string[],
  data: readonly string[],
): void {
  const normalizedHeadings = headings.map(normalizeHeading);
  const missingName = Object.keys(columns).find((name) => !normalizedHeadings.includes(normalizeHeading(name)));
  if (missingName === undefined) return;
  const reason =
    headings.length > 0
      ? `its columns are ${[...new Set(headings)].join(", ")}. Correct or remove the name`
      : "no table is read from it. Remove --columns, or pass a table with a video column and a label column";
  throw new UserError(`--columns names "${missingName}", which ${data.join(", ")} does not have: ${reason}.`);
}
