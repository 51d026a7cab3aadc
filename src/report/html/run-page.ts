import { formatEvaluatedSplit, formatScoredJoints, selectDisplayedMetrics } from "../../core/metrics.js";
import type { Chart, ReportData } from "../../core/report-data.js";
import { filterLogEntries, type LogEntry } from "../../core/run-log.js";
import { formatLeakCautions, formatUnusableCaution } from "../tables.js";
import {
  createLatencyChart,
  createLossChart,
  createStepChart,
  extractLossCurves,
  extractStepCurves,
  extractValidationCurves,
  formatNumber,
} from "./charts.js";
import { renderFigure } from "./figures.js";
import { type Content, html, renderCard, renderMetricList, renderPage, renderSection, renderTable } from "./page.js";

/** The contents of a run's directory, during or after training. */
export interface RunRecord {
  readonly name: string;
  /** A one-line description, such as "hourglass-2x64 for pose, distilled by fpd". */
  readonly summary: string;
  /** The total number of training steps. */
  readonly steps: number;
  /** The text of recipe.yaml. */
  readonly recipe: string;
  readonly log: readonly LogEntry[];
  /** The contents of findings.json, which is written when the run finishes. */
  readonly reportData?: ReportData;
}

function createTrainingCharts({ log, steps }: RunRecord): Chart[] {
  const lossCurves = extractLossCurves(log);
  return [
    createStepChart("Validation", { name: "percent" }, steps, extractValidationCurves(log)),
    lossCurves.length > 1 ? createLossChart("total", steps, extractStepCurves(log, "loss")) : undefined,
    ...lossCurves.map((curve) => createLossChart(curve.name, steps, [curve])),
    createStepChart("Learning rate", { name: "learning rate" }, steps, extractStepCurves(log, "lr")),
  ].filter((chart) => chart !== undefined);
}

function formatStatus({ log, steps, summary }: RunRecord): string {
  const result = filterLogEntries(log, "result").at(-1);
  if (result) return `${summary}. Finished, with the weights of step ${result.selectedStep} of ${steps}.`;
  const lastStep = filterLogEntries(log, "step").at(-1);
  const timestamp = lastStep ? ` at ${lastStep.time.slice(0, 16).replace("T", " ")} UTC` : "";
  return `${summary}. Not finished: step ${lastStep?.step ?? 0} of ${steps}${timestamp}. Reload this page for updates.`;
}

/** Renders the final metrics, or those of the latest validation while the run is training. */
function renderMetricsCard(log: readonly LogEntry[]): Content {
  const result = filterLogEntries(log, "result").at(-1);
  if (!result) {
    const validation = filterLogEntries(log, "validation").at(-1);
    if (!validation) return undefined;
    return renderCard(
      `Validation at step ${validation.step}, in percent`,
      renderMetricList(selectDisplayedMetrics(validation.metrics), "large"),
    );
  }
  const [primaryMetric] = Object.keys(result.metrics);
  const breakdown =
    Object.keys(result.breakdown).length > 0 &&
    html`<h4>Breakdown of ${primaryMetric}</h4>${renderMetricList(result.breakdown, "small")}`;
  const title = `In percent, on ${formatEvaluatedSplit(result)}`;
  const cautions = [...formatUnusableCaution(result), ...formatLeakCautions(result)].map(
    (text) => html`<p><strong>${text}</strong></p>`,
  );
  const joints = formatScoredJoints(result).map((text) => html`<p>${text}</p>`);
  return renderCard(title, [
    renderMetricList(selectDisplayedMetrics(result.metrics, result.breakdown), "large"),
    joints,
    cautions,
    breakdown,
  ]);
}

function renderModelsCard({ standings: models, metric, basis, device }: ReportData): Content {
  const caption = `Scores are on ${basis}. Latency is for one sample at each model's input size, in float32 on ${device}.`;
  const rows = models.map(({ name, architecture, parameters, gmacs, latencyMs, score }) => [
    name,
    architecture,
    score?.toFixed(2),
    latencyMs.toFixed(1),
    parameters.toLocaleString("en"),
    formatNumber(gmacs),
  ]);
  return renderCard("Models", renderTable(["", "model", metric, "ms", "parameters", "GMACs"], rows), caption);
}

function renderAnalysisFigures({ standings: models, metric, exhibits: figures }: ReportData): Content[] {
  const series = models.flatMap(({ name, latencyMs, score }) =>
    score === undefined ? [] : { name, points: [{ x: latencyMs, y: score }] },
  );
  return [series.length > 0 && renderFigure(createLatencyChart(metric, series)), ...figures.map(renderFigure)];
}

/** Renders the log's distinct notes. They are shown next to the metrics, because they warn of optimistic bias. */
export function renderNotesCard(log: readonly LogEntry[]): Content {
  const notes = [...new Set(filterLogEntries(log, "note").map(({ text }) => text))];
  const paragraphs = notes.map((text) => html`<p>${text}</p>`);
  return notes.length > 0 && renderCard("Notes", paragraphs);
}

export function renderRunPage(run: RunRecord): string {
  const { name, log, reportData, recipe } = run;
  return renderPage(name, [
    html`<p>${formatStatus(run)}</p>`,
    renderSection("Metrics", [
      renderMetricsCard(log),
      reportData && renderModelsCard(reportData),
      renderNotesCard(log),
    ]),
    reportData && renderSection("Analysis", renderAnalysisFigures(reportData)),
    renderSection("Training", createTrainingCharts(run).map(renderFigure)),
    html`<details><summary>Recipe</summary><pre>${recipe}</pre></details>`,
  ]);
}
