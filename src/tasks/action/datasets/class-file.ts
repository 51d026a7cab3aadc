// Reads the file that lists a dataset's classes.

import { UserError } from "../../../core/errors.js";
import { isTotalLabel, normalizeIntegerCell } from "../../../formats/table.js";
import { parseLines, readText, type TextLine } from "../../../formats/text.js";

export const CLASS_FILE_PATTERN = /^(class(es|ind)?|(class|label)[-_]?(names|list|map\w*)|labels)\.txt$|\.names$/i;

export interface ClassFile {
  readonly path: string;
  readonly names: readonly string[];
  /** The numeric label of each name, if the file has them. */
  readonly ids?: readonly number[];
  /** The elements of `names` that have a suffix such as " (2)", because an earlier line has the same name. */
  readonly renamedDuplicates?: readonly string[];
}

const NUMBERED_LINE_PATTERNS = [/^(?<id>\d+)[\s,;:.]+(?<name>.+)$/, /^(?<name>.+?)[\s,;:]+(?<id>\d+)$/];

/** Matches two or more heading words, as in "id,name". A single word, such as "index", may be a class. */
const HEADER_PATTERN = /^(?:(?:class|label|id|index|name)[\s,;_]*){2,}$/i;

export const areDistinct = (items: readonly unknown[]): boolean => new Set(items).size === items.length;

/** Normalizes the Unicode form, case and whitespace of `name`, and removes a trailing period. */
export function normalizeName(name: string): string {
  return name.normalize("NFKC").toLowerCase().replace(/\s+/g, " ").replace(/\.$/, "");
}

/** Removes what a spreadsheet adds: a header, a row of totals, quotes, empty cells, and float notation of an ID. */
function removeSpreadsheetSyntax(lines: readonly TextLine[]): TextLine[] {
  const [firstCell, ...otherCells] = lines.at(-1)?.text.split(/[,;\t]/) ?? [];
  const hasTotalRow = otherCells.length > 0 && isTotalLabel(firstCell);
  return (hasTotalRow ? lines.slice(0, -1) : lines)
    .map(({ text, location }) => ({
      text: text
        .replace(/(^|[\s,;])"([^"]*)"(?=[\s,;]|$)/g, "$1$2")
        .replace(/[\s,;]+$/, "")
        .replace(/^[^,;\t]+(?=[,;\t])|(?<=[,;\t])[^,;\t]+$/g, normalizeIntegerCell),
      location,
    }))
    .filter(({ text }) => text !== "" && text !== "sep=")
    .filter(({ text }, index) => index > 0 || !HEADER_PATTERN.test(text));
}

/** Appends " (2)", " (3)" and so on to repeated names. FineGym, for example, has different classes with one name. */
function renameDuplicates(inputNames: readonly string[]): Pick<ClassFile, "names" | "renamedDuplicates"> {
  const occurrenceCounts = new Map<string, number>();
  const names = inputNames.map((name) => {
    const count = (occurrenceCounts.get(normalizeName(name)) ?? 0) + 1;
    occurrenceCounts.set(normalizeName(name), count);
    return count > 1 ? `${name} (${count})` : name;
  });
  return { names, renamedDuplicates: names.filter((name, index) => name !== inputNames[index]) };
}

/**
 * Reads a file whose lines have the form `name`, `id name` or `name id`. Without `isStrict`, lines are taken literally
 * unless all are numbered, as saved runs expect.
 */
export async function readClassFile(path: string, isStrict = true): Promise<ClassFile> {
  const rawLines = parseLines((await readText(path)).normalize(), path);
  const lines = isStrict ? removeSpreadsheetSyntax(rawLines) : rawLines;
  if (lines.length === 0) throw new UserError(`${path} lists no classes. Write one class per line.`);
  for (const pattern of NUMBERED_LINE_PATTERNS) {
    const matches = lines.map(({ text }) => pattern.exec(text)?.groups).filter((groups) => groups !== undefined);
    matches.sort((a, b) => Number(a.id) - Number(b.id));
    const names = matches.map(({ name }) => name);
    const ids = matches.map(({ id }) => Number(id));
    const hasConsecutiveIds = ids.every((id, index) => id === ids[0] + index);
    // In "pose 1" and "pose 2", the numbers are part of the names.
    const hasFewDuplicates = hasConsecutiveIds && new Set(names).size > Math.max(1, names.length / 2);
    if (!areDistinct(ids) || !(areDistinct(names) || (isStrict && hasFewDuplicates))) continue;
    const unnumberedLine = lines.find(({ text }) => !pattern.test(text));
    if (!unnumberedLine) return { path, ids, ...(areDistinct(names) ? { names } : renameDuplicates(names)) };
    if (isStrict && matches.length > lines.length / 2) {
      throw new UserError(
        `${unnumberedLine.location}: "${unnumberedLine.text}" has no class number, unlike most lines. ` +
          'Remove the line, or write every line as "number name".',
      );
    }
  }
  const [tableLine, secondTableLine] = lines.filter(({ text }) => /^\d+[,;\t]|[,;\t]\d+([,;\t]|$)/.test(text));
  if (isStrict && secondTableLine) {
    throw new UserError(
      `${tableLine.location}: "${tableLine.text}" has a class number, but the file is not a list of distinct numbers and names. ` +
        'Write every line as "number name", with no other columns or lines.',
    );
  }
  return { path, ...renameDuplicates(lines.map(({ text }) => text)) };
}

export async function readClassNames(path: string): Promise<readonly string[]> {
  return (await readClassFile(path)).names;
}
