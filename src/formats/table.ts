// A reader for CSV and similar delimited text, which detects the delimiter and the header row.
import Papa from "papaparse";
import { UserError } from "../core/errors.js";
import { normalizeLineEndings } from "./text.js";

const DELIMITERS = [",", ";", "\t", "|"];
/** The header is searched for in this many rows, because a title and notes may precede it. */
const HEADER_SEARCH_ROW_COUNT = 20;

/** The accepted headings of each column in order of preference, in lower case and without spaces or punctuation. */
type ColumnHeadings<Key extends string> = Readonly<Record<Key, readonly string[]>>;

export interface TableRow<Key extends string> {
  /** The file's path and the 1-based row number, for error messages. */
  readonly location: string;
  /** Values are trimmed. A column that the table lacks is undefined. */
  readonly cells: Partial<Record<Key, string>>;
}

/** A column that matches none of the requested headings. */
export interface UnmatchedColumn {
  readonly heading: string;
  /** One value per row. */
  readonly values: readonly string[];
}

export interface Table<Key extends string> {
  readonly rows: readonly TableRow<Key>[];
  /** The heading of each requested column that the table has. */
  readonly headings: Partial<Record<Key, string>>;
  readonly unmatchedColumns: readonly UnmatchedColumn[];
}

export function normalizeHeading(heading: string): string {
  return heading.toLowerCase().replace(/[^\p{L}\d]/gu, "");
}

/** Removes whitespace and enclosing quotes. Papa Parse keeps quotes that follow a space. */
function trimCell(cell: string): string {
  return cell
    .trim()
    .replace(/^"(.*)"$/s, "$1")
    .trim();
}

/** Names a column whose heading is blank or only punctuation by its 1-based position, as in "column 1". */
function nameColumns(header: readonly string[]): string[] {
  return header.map((heading, index) => (normalizeHeading(heading) ? heading : `column ${index + 1}`));
}

function findColumnIndices<Key extends string>(
  header: readonly string[],
  columns: ColumnHeadings<Key>,
): Map<Key, number> {
  const headings = nameColumns(header).map(normalizeHeading);
  const indices = new Map<Key, number>();
  for (const key of Object.keys(columns) as Key[]) {
    const heading = columns[key].find((name) => headings.includes(name));
    if (heading !== undefined) indices.set(key, headings.indexOf(heading));
  }
  return indices;
}

function parseRecords(text: string, delimiter: string, path: string): string[][] {
  const { data, errors } = Papa.parse<string[]>(text, { delimiter });
  const [error] = errors;
  if (error) throw new UserError(`${path}, row ${(error.row ?? 0) + 1}: unmatched quotation mark. Close or remove it.`);
  return data.map((cells) => cells.map(trimCell));
}

function createTable<Key extends string>(
  records: string[][],
  headerIndex: number,
  columns: ColumnHeadings<Key>,
  path: string,
): Table<Key> {
  const header = records[headerIndex];
  const columnNames = nameColumns(header);
  const headings = columnNames.map(normalizeHeading);
  const columnIndices = [...findColumnIndices(header, columns)];
  const duplicate = columnIndices.find(([, index]) => headings.lastIndexOf(headings[index]) > index);
  if (duplicate) throw new UserError(`${path}: two columns are named "${header[duplicate[1]]}". Rename one.`);
  const dataRecords = records.flatMap((cells, rowIndex) => {
    const isHeader = columnIndices.every(([, index]) => cells[index] === header[index]);
    if (rowIndex < headerIndex || isHeader || !cells.some(Boolean)) return [];
    const location = `${path}, row ${rowIndex + 1}`;
    if (cells.findLastIndex(Boolean) >= header.length) {
      throw new UserError(
        `${location}: it has more cells than the header (${header.length}). Quote cells that contain the delimiter.`,
      );
    }
    return { location, cells };
  });
  const selectCells = (cells: readonly string[]): Partial<Record<Key, string>> =>
    Object.fromEntries(columnIndices.map(([key, index]) => [key, cells[index] ?? ""])) as Record<Key, string>;
  const unmatchedColumns = columnNames.flatMap((heading, columnIndex) =>
    columnIndices.some(([, index]) => index === columnIndex)
      ? []
      : { heading, values: dataRecords.map(({ cells }) => cells[columnIndex] ?? "") },
  );
  const rows = dataRecords.map(({ location, cells }) => ({ location, cells: selectCells(cells) }));
  return { rows, headings: selectCells(columnNames), unmatchedColumns };
}

/** Parses the `text` of the file at `path`. Returns undefined if no header row has all of the `requiredColumns`. */
export function parseTable<Key extends string>(
  text: string,
  path: string,
  columns: ColumnHeadings<Key>,
  requiredColumns: readonly NoInfer<Key>[],
  searchRowCount = HEADER_SEARCH_ROW_COUNT,
): Table<Key> | undefined {
  const normalizedText = normalizeLineEndings(text);
  const isHeader = (cells: string[]): boolean =>
    requiredColumns.every((key) => findColumnIndices(cells, columns).has(key));
  for (const delimiter of DELIMITERS) {
    const preview = Papa.parse<string[]>(normalizedText, { delimiter, preview: searchRowCount });
    const headerIndex = preview.data.findIndex(isHeader);
    if (headerIndex >= 0) return createTable(parseRecords(normalizedText, delimiter, path), headerIndex, columns, path);
  }
  return undefined;
}

/** Whether `cell` is the label of the row of sums that a spreadsheet appends. */
export function isTotalLabel(cell: string): boolean {
  return /^((grand )?totals?|sum):?$/i.test(cell);
}

/** Rewrites an integer that a spreadsheet or a data frame saved as "12.0" or "1.2E+01". Other text is unchanged. */
export function normalizeIntegerCell(cell: string): string {
  const isFloatNotation = /^\d+(\.0+|(\.\d+)?e\+\d+)$/i.test(cell);
  return isFloatNotation && Number.isSafeInteger(Number(cell)) ? String(Number(cell)) : cell;
}
