// Formats the results of the training, evaluation and tool commands as text.
import type {
  BenchResult,
  CheckResult,
  Comparison,
  DemoResult,
  Diagnosis,
  Evaluation,
  ExportResult,
  ImportResult,
  Metrics,
  RunResult,
} from "../api/index.js";
import { formatTruncatedList } from "../core/errors.js";
import { formatEvaluatedSplit, formatScoredJoints, selectDisplayedMetrics } from "../core/metrics.js";
import { SPLIT_NAMES } from "../data/splits.js";
import { formatLeakWarning } from "../data/validation.js";
import { formatModelSize } from "../models/model-size.js";
import { formatComparisonTables, formatLeakCautions, formatTable, formatUnusableCaution } from "../report/tables.js";

function formatMetricsTable(metrics: Metrics): string {
  return formatTable([Object.keys(metrics), Object.values(metrics).map((value) => value.toFixed(2))]);
}

export function formatEvaluation(evaluation: Evaluation): string {
  const { metrics, breakdown } = evaluation;
  const tables = [selectDisplayedMetrics(metrics, breakdown), breakdown]
    .filter((scores) => Object.keys(scores).length > 0)
    .map(formatMetricsTable);
  return [
    `In percent, on ${formatEvaluatedSplit(evaluation)}:`,
    ...tables,
    ...formatScoredJoints(evaluation),
    ...formatLeakCautions(evaluation),
  ].join("\n\n");
}

export function formatRunResult(run: RunResult): string {
  const location = `${run.model} has the weights of step ${run.selectedStep} of ${run.steps}. See report.html in the same directory.`;
  return [formatEvaluation(run), location, ...formatUnusableCaution(run)].join("\n\n");
}

export function formatComparison(comparison: Comparison): string {
  return `${formatComparisonTables(comparison)}\n\nThe models, report.html, comparison.json and comparison.csv are in ${comparison.out}.`;
}

const formatStatistic = (value: number): number => Number(value.toPrecision(4));

export function formatImportResult({ model, card, parameters, gmacs }: ImportResult): string {
  const size = ["model", `${card.architecture}, ${formatModelSize({ parameters, gmacs })}`];
  if (card.task === "gait") {
    const table = formatTable([size, ["input", card.input.modality], ["classes", String(card.classes)]]);
    return `Wrote ${model}\n\n${table}`;
  }
  const { height, width, channels, mean, std } = card.input;
  if (card.task === "action") {
    const input = ["input", `${card.input.frames} frames of ${height}x${width} ${card.input.stream}`];
    return `Wrote ${model}\n\n${formatTable([size, input, ["classes", formatTruncatedList(card.classes)]])}`;
  }
  const input = [
    "input",
    `${height}x${width} ${channels}, mean ${mean.map(formatStatistic).join(" ")}, std ${std.map(formatStatistic).join(" ")}`,
  ];
  const warning = "Some of these values are inferred. If any is wrong, see `lissom import --help`.";
  return `Wrote ${model}\n\n${formatTable([size, input, ["joints", card.skeleton.joints.join(" ")]])}\n\n${warning}`;
}

const formatThreadCount = (threads: number): string => `${threads} ${threads === 1 ? "thread" : "threads"}`;
const formatMegabytes = (bytes: number): string => (bytes / 1e6).toFixed(2);

export function formatExportResult({ precision, relativeError, int8, original, exported }: ExportResult): string {
  const { metrics = {} } = original.evaluation ?? {};
  const rows = [original, exported].map(({ path, bytes, backend, latencyMs, evaluation }) => [
    path,
    formatMegabytes(bytes),
    backend,
    latencyMs.toFixed(1),
    ...Object.values(evaluation?.metrics ?? {}).map((value) => value.toFixed(2)),
  ]);
  const floatLayerNote = int8 ? `, with ${int8.floatLayers} of ${int8.layers} layers kept in float` : "";
  const evaluationNote = original.evaluation
    ? `Scores are in percent, on ${formatEvaluatedSplit(original.evaluation)}.`
    : "Pass --data or --unlabelled to evaluate it too.";
  return [
    `Wrote ${exported.path} in ${precision}${floatLayerNote}.`,
    formatTable([["file", "MB", "runs on", "ms", ...Object.keys(metrics)], ...rows]),
    `Its outputs differ from libtorch's by a relative error of ${relativeError.toExponential(1)}. ${evaluationNote}`,
    ...formatLeakCautions(exported.evaluation ?? {}),
  ].join("\n\n");
}

export function formatBenchResult(result: BenchResult): string {
  const { job, model, batch, device, precision, threads, stepMs, samplesPerSecond, firstStepSeconds, peakMb } = result;
  const measurements = [stepMs.toFixed(1), samplesPerSecond.toFixed(1), firstStepSeconds.toFixed(1), peakMb.toFixed(0)];
  const table = formatTable([["ms per step", "samples per second", "seconds to first step", "peak MB"], measurements]);
  const size = result.bytes ? `, ${formatMegabytes(result.bytes)} MB` : "";
  const { parameters, gmacs = 0 } = result;
  const counts = parameters === undefined ? "" : `\n\nThe model has ${formatModelSize({ parameters, gmacs })}.`;
  const teacher = result.teacherPrecision ? `, the teacher in ${result.teacherPrecision}` : "";
  return `${job}: ${model}${size}, batch ${batch}, ${result.backend ?? precision} on ${device}, ${formatThreadCount(threads)}${teacher}\n\n${table}${counts}`;
}

export function formatDiagnosis({ node, libtorch, cache, threads, devices, cudaGraphs, ffmpeg }: Diagnosis): string {
  const graphs = cudaGraphs ? "yes" : "no, since CUDA's headers were not found (set CUDA_HOME)";
  return formatTable([
    ["Node", node],
    ["libtorch", `${libtorch.version}${libtorch.cuda ? " with CUDA" : ""}, in ${libtorch.root}`],
    ["cache", cache],
    ...devices.map(({ name, precision }) => [
      name,
      `runs in ${precision}${name === "cpu" ? `, ${formatThreadCount(threads)}` : ""}`,
    ]),
    ...(devices[0].name.startsWith("cuda") ? [["CUDA graphs", graphs]] : []),
    ["ffmpeg", ffmpeg ?? "not found; only video needs it"],
  ]);
}

export function formatDemoResult({ models, comparison, picture: imagePath }: DemoResult): string {
  return [
    ...models.map(({ role, saw }) => `The ${role} was trained on ${saw}.`),
    "\nResults on synthetic data that no model was trained on:",
    formatComparisonTables(comparison),
    `See each model's predictions in ${imagePath}`,
  ].join("\n");
}

/** Limits the table of sample counts, so that the summary after it stays visible. */
const MAX_TABLE_ROWS = 40;

function formatSampleCountTable({ terms, samples, heldOut, counts }: CheckResult): string {
  const splits = SPLIT_NAMES.filter((split) => samples[split] > 0);
  const countSamples = (count: (typeof counts)[number]): number => count.train + count.validation + count.test;
  const listedCounts =
    counts.length > MAX_TABLE_ROWS
      ? counts.toSorted((a, b) => countSamples(a) - countSamples(b)).slice(0, MAX_TABLE_ROWS)
      : counts;
  const rows = [...listedCounts, { name: `all ${terms.samples}`, ...samples }];
  const table = formatTable([
    [terms.category, ...splits.map((split) => (heldOut.includes(split) ? `${split} (held out)` : split))],
    ...rows.map((row) => [row.name, ...splits.map((split) => String(row[split]))]),
  ]);
  return listedCounts === counts
    ? table
    : `${table}\n\nThese are the ${MAX_TABLE_ROWS} rarest of ${counts.length}; --json has all.`;
}

function formatUnlabelledSummary({ unlabelled }: CheckResult): string[] {
  if (!unlabelled) return [];
  const { samples, files, previewed, confident } = unlabelled;
  const confidence = `The teacher is confident in ${confident} of the ${previewed} on the contact sheet.`;
  return [`${samples} unlabelled samples in ${files} files. ${confidence}`];
}

export function formatCheckResult(result: CheckResult): string {
  const { layout, problems, leaks, sheet, unlabelled } = result;
  const hasLabels = !unlabelled || result.files > 0;
  const files = `${result.files + (unlabelled?.files ?? 0)} ${unlabelled ? "files" : result.terms.files}`;
  const sheetContents = [hasLabels && "the labels on augmented samples", unlabelled && "the teacher's predictions"];
  const errorLines = problems.map(({ message }) => `\n  ${message}`).join("");
  const summaryLines = [
    errorLines ? `${problems.length} of ${files} cannot be read:${errorLines}` : `All ${files} were read.`,
    ...(hasLabels ? [leaks.map(formatLeakWarning).join("\n") || "No leak between splits was found."] : []),
    ...formatUnlabelledSummary(result),
    ...(sheet ? [`See ${sheetContents.filter(Boolean).join(" and ")} in ${sheet}`] : []),
  ];
  return [...(hasLabels ? [`Layout: ${layout}`, formatSampleCountTable(result)] : []), summaryLines.join("\n")].join(
    "\n\n",
  );
}
