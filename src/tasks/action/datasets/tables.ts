// Converts the rows of an annotation table to entries.

import { UserError } from "../../../core/errors.js";
import { createNoteEvent } from "../../../core/events.js";
import type { SplitName } from "../../../data/splits.js";
import { isTotalLabel, normalizeHeading, normalizeIntegerCell, type TableRow } from "../../../formats/table.js";
import type { VideoSource } from "../../../media/video-source.js";
import { assertColumnsUnderstood, type ClipTable, type Column } from "./columns.js";
import type { ActionDatasetOptions, AnnotationEntry } from "./dataset.js";
import { type AnnotationSource, type ClipLocator, parseSplitSynonym, resolveAnnotationPath } from "./files.js";

/** Matches the text that spreadsheets and data frames write for a missing value. */
const MISSING_VALUE_PATTERN = /^(nan|n\/a|null|#n\/a|#.+[!?])$/i;

function parseOptionalCell(cell = ""): string | undefined {
  return cell === "" || MISSING_VALUE_PATTERN.test(cell) ? undefined : cell;
}

/** Matches seconds, m:ss or h:mm:ss, with a decimal point or a decimal comma. */
const TIME_PATTERN =
  /^(?:(?:(\d+):)?(\d+):(?=[0-5]?\d(?!\d)))?((?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?)\s*(?:s|secs?|seconds?)?$/i;

function parseSeconds({ cells, location }: TableRow<Column>, column: "start" | "end"): number {
  const cell = cells[column] ?? "";
  const [, hours = 0, minutes = 0, seconds] = TIME_PATTERN.exec(cell.normalize("NFKC")) ?? [];
  if (seconds === undefined) {
    throw new UserError(`${location}: ${column} "${cell}" is not a time. Use seconds (83.5) or h:mm:ss (0:01:23.5).`);
  }
  // The comma in "1,250" could be a decimal separator or a thousands separator.
  if (/^[1-9]\d{0,2},\d{3}$/.test(cell)) {
    const alternatives = `${cell.replace(",", ".")} or ${cell.replace(",", "")}`;
    throw new UserError(`${location}: ${column} "${cell}" is ambiguous. Write it as ${alternatives} seconds.`);
  }
  return 3600 * Number(hours) + 60 * Number(minutes) + Number(seconds.replace(",", "."));
}

/** Returns the row's time range in seconds. A row with neither a start nor an end denotes the whole video. */
function parseTimeRange(row: TableRow<Column>): Omit<VideoSource, "path"> {
  const { cells, location } = row;
  if (!cells.start && !cells.end) return {};
  const start = parseSeconds(row, "start");
  const end = parseSeconds(row, "end");
  if (end <= start) throw new UserError(`${location}: end (${cells.end}) must be after start (${cells.start}).`);
  return { start, end };
}

function parseSplitCell(cell: string, location: string): SplitName {
  const split = parseSplitSynonym(cell);
  if (split) return split;
  throw new UserError(
    `${location}: "${cell}" is not a split. Use train, val or test, or ignore the column with --columns.`,
  );
}

function assertTimeColumnsPaired({ headings: { start, end } }: ClipTable, path: string): void {
  if ((start === undefined) === (end === undefined)) return;
  throw new UserError(
    `${path}: the table has no "${start === undefined ? "start" : "end"}" column. ` +
      'Segments require the columns "start" and "end", in seconds or h:mm:ss.',
  );
}

/** Returns the name that Kinetics' downloaders give to the clip that they cut from the video `id`. */
function formatTrimmedClipName(id: string, start: number, end: number): string {
  return `${[id, ...[start, end].map((seconds) => String(Math.trunc(seconds)).padStart(6, "0"))].join("_")}.mp4`;
}

/** Finds the clip of a row. If it is already cut from `video`, it has no time range, and its group is `video`. */
async function locateRowClip(
  row: TableRow<Column>,
  video: string,
  source: AnnotationSource,
  locator: ClipLocator,
  isKinetics: boolean,
): Promise<Omit<AnnotationEntry, "label" | "split" | "location">> {
  const timeRange = parseTimeRange(row);
  const { start, end } = timeRange;
  const trimmedName = start === undefined || end === undefined ? undefined : formatTrimmedClipName(video, start, end);
  const names = trimmedName ? [video, trimmedName] : [video];
  const clip = await locator.findClip(isKinetics ? names.toReversed() : names, source, row.location);
  const name = clip?.name ?? (isKinetics ? trimmedName : undefined) ?? video;
  const file = { path: clip?.path ?? resolveAnnotationPath(source.file, name), exists: clip !== undefined };
  return name === trimmedName ? { ...file, person: video } : { ...file, ...timeRange, isExcerpt: isKinetics };
}

/** Returns `rows` without a final row of sums, unless a clip has that row's name. */
async function omitTotalRow(
  rows: ClipTable["rows"],
  source: AnnotationSource,
  locator: ClipLocator,
  { notify }: ActionDatasetOptions,
): Promise<ClipTable["rows"]> {
  const lastRow = rows.at(-1);
  if (!lastRow || !Object.values(lastRow.cells).some(isTotalLabel)) return rows;
  const { video = "" } = lastRow.cells;
  if (video && (!isTotalLabel(video) || (await locator.findClip([video], source, lastRow.location)))) return rows;
  notify(createNoteEvent(`${lastRow.location} is skipped, because it has totals and names no clip.`));
  return rows.slice(0, -1);
}

/** Converts the rows of `table` to entries. `source.split` applies if the table has no split column. */
export async function readTableEntries(
  table: ClipTable,
  source: AnnotationSource,
  locator: ClipLocator,
  options: ActionDatasetOptions,
): Promise<AnnotationEntry[]> {
  const { file } = source;
  const { headings } = table;
  const { strictAnnotations = true } = options;
  const rows = strictAnnotations ? await omitTotalRow(table.rows, source, locator, options) : table.rows;
  options.onHeadings?.([...Object.values(headings), ...table.unmatchedColumns.map(({ heading }) => heading)]);
  assertColumnsUnderstood(table, file, options);
  assertTimeColumnsPaired(table, file);
  const isKinetics = /^(youtube|yt)id$/.test(normalizeHeading(headings.video ?? ""));
  const splits = rows.map(({ cells, location }) =>
    cells.split === undefined ? source.split : parseSplitCell(cells.split, location),
  );
  // The labels of a whole validation or test split may be withheld.
  const labelledSplits = new Set(["train", ...splits.filter((_, index) => parseOptionalCell(rows[index].cells.label))]);
  const entries: AnnotationEntry[] = [];
  for (const [index, row] of rows.entries()) {
    const { location, cells } = row;
    const split = splits[index];
    const video = parseOptionalCell(cells.video);
    const label = parseOptionalCell(cells.label) ?? "";
    if (!video || (!label && headings.label !== undefined && labelledSplits.has(split))) {
      throw new UserError(`${location}: the ${video ? "label" : "video"} is missing. Add it, or delete the row.`);
    }
    const clip = await locateRowClip(row, video, { file, split }, locator, isKinetics);
    const person = parseOptionalCell(strictAnnotations ? normalizeIntegerCell(cells.person ?? "") : cells.person);
    entries.push({ ...clip, label, split, location, person: person ?? clip.person });
  }
  return entries;
}
