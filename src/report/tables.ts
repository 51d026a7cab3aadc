import Papa from "papaparse";
import { formatEvaluatedSplit, formatScoredJoints } from "../core/metrics.js";
import type { LeakSummary } from "../data/known-leaks.js";
import { type ComparedModel, type ComparedStudent, type Comparison, computeSampleRatio } from "./comparison.js";

/** Formats `rows`, the first of which holds the headings, as aligned text. Numeric columns are right-aligned. */
export function formatTable(rows: readonly (readonly string[])[]): string {
  const columns = rows[0].map((_, columnIndex) => rows.map((row) => row[columnIndex]));
  const paddedColumns = columns.map((cells) => {
    const width = cells.reduce((maxLength, cell) => Math.max(maxLength, cell.length), 0);
    const isNumeric = cells.length > 1 && cells.slice(1).every((cell) => /^([-+]?[\d,.]+)?$/.test(cell));
    return cells.map((cell) => (isNumeric ? cell.padStart(width) : cell.padEnd(width)));
  });
  const lines = rows.map((_, rowIndex) => paddedColumns.map((cells) => cells[rowIndex]).join("  "));
  return lines.map((line) => line.trimEnd()).join("\n");
}

type ModelRow = ComparedModel & Partial<ComparedStudent> & { readonly role: string };
/** A row of headings, followed by the data rows. */
export type TableCells = string[][];

interface ComparisonTables {
  /** The title of `scores`. */
  readonly heading: string;
  readonly scores: TableCells;
  /** Measured and published metrics side by side, if the recipe is a published table. */
  readonly published?: TableCells;
  /** Parameter counts, MACs and latencies. */
  readonly profiles: TableCells;
}

function listModelRows({ teachers, controls, students }: Comparison): ModelRow[] {
  const modelsByRole = Object.entries({ teacher: teachers, control: controls, student: students });
  return modelsByRole.flatMap(([role, models]) => models.map((model) => ({ ...model, role })));
}

function listPublishedMetricNames(rows: readonly ModelRow[]): string[] {
  return [...new Set(rows.flatMap(({ published = {} }) => Object.keys(published)))];
}

const formatFixed = (value: number | null | undefined, digitCount: number): string => value?.toFixed(digitCount) ?? "";
const formatSigned = (value: number): string => `${value < 0 ? "" : "+"}${value.toFixed(2)}`;

/** Creates a table from a cell formatter for each heading. Columns that are empty in every row are omitted. */
function createTable(rows: readonly ModelRow[], formatters: Record<string, (row: ModelRow) => string>): TableCells {
  const columns = Object.entries(formatters).filter(([, formatCell]) => rows.some(formatCell));
  return [columns.map(([heading]) => heading), ...rows.map((row) => columns.map(([, formatCell]) => formatCell(row)))];
}

function createPublishedTable(rows: readonly ModelRow[], publishedBy?: string): TableCells | undefined {
  const publishedValues = rows.flatMap(({ published = {} }) => Object.values(published));
  if (publishedValues.length === 0) return undefined;
  const digitCount = Math.max(...publishedValues.map((value) => String(value).split(".")[1]?.length ?? 0));
  const formatters = listPublishedMetricNames(rows).flatMap((name) => [
    [`${name} here`, ({ metrics }: ModelRow) => formatFixed(metrics[name], 2)],
    [`${publishedBy} ${name}`, ({ published }: ModelRow) => formatFixed(published?.[name], digitCount)],
  ]);
  return createTable(rows, { "": ({ name }) => name, ...Object.fromEntries(formatters) });
}

export function formatLeakCautions({ leaks = [], minorLeaks = [] }: LeakSummary): string[] {
  return [...leaks.map((leak) => `Known leak: ${leak}`), ...minorLeaks.map((leak) => `Minor leak: ${leak}`)];
}

export function formatUnusableCaution({ unusable }: { readonly unusable?: string }, modelName = "The model"): string[] {
  return unusable ? [`${modelName} is unusable: ${unusable}`] : [];
}

/** Formats the verdict of `student`, with its control if there are several, and any excess of training samples. */
export function formatVerdict(student: ComparedStudent, { controls }: Comparison): string {
  const control = controls.find(({ name }) => name === student.control);
  const sampleRatio = control ? computeSampleRatio(student, control) : 1;
  const qualifiers = [
    controls.length > 1 && `against ${student.control}`,
    student.verdict === "withheld" && "known leak",
    sampleRatio > 1 && `with ${Number(sampleRatio.toPrecision(3))}× the control's samples`,
  ].filter(Boolean);
  return qualifiers.length > 0 ? `${student.verdict} (${qualifiers.join(", ")})` : student.verdict;
}

/** Creates the tables that both the terminal output and the HTML report show. */
export function createComparisonTables(comparison: Comparison): ComparisonTables {
  const { metric, seeds, students, selected, device, publishedBy } = comparison;
  const rows = listModelRows(comparison);
  const scores = createTable(rows, {
    "": ({ name }) => name,
    validation: ({ validationScore }) => (selected ? formatFixed(validationScore, 2) : ""),
    [metric]: ({ metrics }) => formatFixed(metrics[metric], 2),
    "±": ({ spread }) => formatFixed(spread, 2),
    gain: ({ gain }) => (gain === undefined ? "" : formatSigned(gain)),
    "95% interval": ({ interval }) => interval?.map(formatSigned).join(" to ") ?? "",
    "% of gap": ({ gapRecovered }) => formatFixed(gapRecovered, 0),
    verdict: ({ name, leaks }) => {
      const student = students.find((row) => row.name === name);
      if (student) return formatVerdict(student, comparison);
      return leaks ? "known leak" : "";
    },
  });
  const profiles = createTable(rows, {
    "": ({ name }) => name,
    model: ({ architecture }) => architecture,
    parameters: ({ parameters }) => parameters.toLocaleString("en"),
    GMACs: ({ gmacs }) => formatFixed(gmacs, 3),
    [`ms on ${device}`]: ({ latencyMs }) => latencyMs.toFixed(1),
  });
  const seedSummary = seeds.length > 1 ? `the mean of ${seeds.length} seeds` : "with one seed";
  const heading = `In percent, on ${formatEvaluatedSplit(comparison)}, ${seedSummary}`;
  return { heading, scores, published: createPublishedTable(rows, publishedBy), profiles };
}

export function formatComparisonTables(comparison: Comparison): string {
  const { heading, scores, published, profiles } = createComparisonTables(comparison);
  const tables = [scores, published, profiles].filter((table) => table !== undefined);
  return [`${heading}:`, ...tables.map(formatTable), ...listComparisonNotes(comparison)].join("\n\n");
}

/** Lists the paragraphs that accompany the verdicts: the scored joints, the selected student and the cautions. */
export function listComparisonNotes({ selected, joints, cautions }: Comparison): string[] {
  const selection = selected ? [`Selected by its validation score: ${selected}.`] : [];
  return [...formatScoredJoints({ joints }), ...selection, ...cautions];
}

/** The byte order mark makes Excel read a CSV file as UTF-8. */
export const BYTE_ORDER_MARK = "\ufeff";

/** Formats CSV lines. Text that a spreadsheet would run as a formula is escaped with an apostrophe; numbers are not. */
export function formatCsvRows(rows: object[]): string {
  return `${Papa.unparse(rows, { escapeFormulae: /^\s*[=+\-@]|^[\t\r]/ })}\r\n`;
}

/** Formats comparison.csv. */
export function formatComparisonCsv(comparison: Comparison): string {
  const rows = listModelRows(comparison);
  const metricNames = Object.keys(comparison.controls[0].metrics);
  const publishedMetricNames = listPublishedMetricNames(rows);
  const records = rows.map(({ name, role, metrics, published, interval, ...row }) => ({
    name,
    role,
    architecture: row.architecture,
    seeds: row.runs?.length,
    steps: row.steps,
    ...Object.fromEntries(metricNames.map((metric) => [metric, metrics[metric]])),
    ...Object.fromEntries(publishedMetricNames.map((metric) => [`published ${metric}`, published?.[metric]])),
    spread: row.spread,
    control: row.control,
    gain: row.gain,
    low: interval?.[0],
    high: interval?.[1],
    gapRecovered: row.gapRecovered,
    verdict: row.verdict,
    parameters: row.parameters,
    gmacs: row.gmacs,
    latencyMs: row.latencyMs,
    samplesPerStep: row.samplesPerStep,
    validationScore: row.validationScore,
    leaks: row.leaks?.join(" "),
  }));
  return BYTE_ORDER_MARK + formatCsvRows(records);
}
