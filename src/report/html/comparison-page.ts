import type { Point } from "../../core/geometry.js";
import type { Chart, ReportFigure } from "../../core/report-data.js";
import { filterLogEntries } from "../../core/run-log.js";
import type { ComparedModel, Comparison } from "../comparison.js";
import { createComparisonTables, formatVerdict, listComparisonNotes, type TableCells } from "../tables.js";
import {
  type Curves,
  createLatencyChart,
  createRelativeLossChart,
  createStepChart,
  extractLossCurves,
  extractValidationCurves,
} from "./charts.js";
import { renderFigure } from "./figures.js";
import {
  type Content,
  html,
  renderCard,
  renderDefinitionList,
  renderPage,
  renderSection,
  renderTable,
} from "./page.js";
import { type RunRecord, renderNotesCard } from "./run-page.js";

interface SeedRun {
  /** The relative path of the run's report. */
  readonly report: string;
  /** This is undefined until the run starts. */
  readonly record?: RunRecord;
}

/** One training configuration, with its run for each seed. */
interface ArmRecord {
  readonly name: string;
  readonly runs: readonly SeedRun[];
}

/** The contents of a comparison's directory, during or after training. */
export interface ComparisonRecord {
  readonly name: string;
  readonly seeds: readonly number[];
  readonly arms: readonly ArmRecord[];
  /** The contents of comparison.json, which is first written when a seed has finished. */
  readonly comparison?: Comparison;
}

function renderResultCards(comparison: Comparison): Content[] {
  const { heading, scores, published, profiles } = createComparisonTables(comparison);
  const renderCells = ([headings, ...rows]: TableCells): Content => renderTable(headings, rows);
  const verdicts = Object.fromEntries(comparison.students.map((row) => [row.name, formatVerdict(row, comparison)]));
  const warnings = listComparisonNotes(comparison).map((text) => html`<p>${text}</p>`);
  return [
    renderCard("Compared with the control", [renderDefinitionList(verdicts, "large"), warnings]),
    renderCard(heading, renderCells(scores)),
    published && renderCard("Compared with published results", renderCells(published)),
    renderCard("Models", renderCells(profiles)),
  ];
}

/** Creates the charts of each model's primary metric against its latency, and against its operations and parameters. */
function createTradeOffCharts({ teachers, controls, students, metric }: Comparison): Chart[] {
  const models: (ComparedModel & { spread?: number | null })[] = [...controls, ...students, ...teachers];
  const createSeries = (getPoint: (model: ComparedModel) => { x: number; size?: number }): Curves =>
    models
      .filter(({ metrics }) => metric in metrics)
      .map((model) => ({
        name: model.name,
        points: [{ ...getPoint(model), y: model.metrics[metric], spread: model.spread ?? 0 }],
      }));
  const latencyChart = createLatencyChart(
    metric,
    createSeries(({ latencyMs }) => ({ x: latencyMs })),
  );
  const operationsChart = {
    ...latencyChart,
    title: "Accuracy vs. operations",
    caption: "The area of a bubble is proportional to the model's parameter count.",
    x: { name: "GMACs", logarithmic: true },
    series: createSeries(({ gmacs, parameters }) => ({ x: gmacs, size: parameters })),
  };
  return [{ ...latencyChart, caption: "Error bars are ±1 standard deviation over the seeds." }, operationsChart];
}

/**
 * Merges charts with the same title and caption, which are computed on the same samples. The first series of a chart is
 * its run's model. The others are teachers, which are deduplicated by name.
 */
function mergeCharts(charts: readonly Chart[]): Chart[] {
  return [...Map.groupBy(charts, ({ title, caption }) => title + caption).values()].map((group) => {
    const allSeries = [...group.map(({ series }) => series[0]), ...group.flatMap(({ series }) => series.slice(1))];
    const seriesByName = new Map(allSeries.map((series) => [series.name, series]));
    return { ...group[0], series: [...seriesByName.values()] };
  });
}

/**
 * Returns figures of the first seed: the merged line charts of all arms, each arm's scatter plot of its own model, which
 * is its first, and the selected student's other figures.
 */
function collectFirstSeedFigures(arms: readonly ArmRecord[], { students, selected }: Comparison): ReportFigure[] {
  const armFigures = arms.flatMap(
    ({ name, runs }) => runs[0].record?.reportData?.exhibits.map((figure) => ({ name, figure })) ?? [],
  );
  const lineCharts = armFigures.flatMap(({ name, figure }) =>
    figure.kind === "lines" ? { ...figure, series: figure.series.with(0, { ...figure.series[0], name }) } : [],
  );
  const studentName = selected ?? students[0].name;
  const scatterPlots = arms.flatMap(
    (arm) => armFigures.find(({ name, figure }) => name === arm.name && figure.kind === "dots") ?? [],
  );
  const studentFigures = armFigures.filter(({ name, figure }) => name === studentName && figure.kind !== "lines");
  const otherFigures = [...new Set([...scatterPlots, ...studentFigures])];
  return [
    ...mergeCharts(lineCharts).map((chart) => ({ ...chart, title: `${chart.title} (first seed)` })),
    ...otherFigures.map(({ name, figure }) => ({ ...figure, title: `${figure.title} (${name}, first seed)` })),
  ];
}

const isFinished = (record: RunRecord): boolean => filterLogEntries(record.log, "result").length > 0;

/** Regroups each arm's curves by curve name. Each result has one series per arm, which may be empty. */
function groupCurvesByName(arms: readonly ArmRecord[], curvesByArm: readonly Curves[]): [string, Curves][] {
  const curveNames = [...new Set(curvesByArm.flat().map(({ name }) => name))];
  const getPoints = (armIndex: number, curveName: string): Point[] =>
    curvesByArm[armIndex].find(({ name }) => name === curveName)?.points ?? [];
  return curveNames.map((curveName) => [
    curveName,
    arms.map(({ name }, armIndex) => ({ name, points: getPoints(armIndex, curveName) })),
  ]);
}

function createTrainingCharts(arms: readonly ArmRecord[], primaryMetric?: string): Chart[] {
  // An unfinished seed would cause a discontinuity in the mean curve, so it is included only if it is the first.
  const logs = arms.map(({ runs }) =>
    runs.flatMap(({ record }, seedIndex) => (record && (seedIndex === 0 || isFinished(record)) ? record.log : [])),
  );
  const stepCount = Math.max(...arms.map(({ runs }) => runs[0].record?.steps ?? 0));
  const validationCurves = groupCurvesByName(arms, logs.map(extractValidationCurves));
  const primaryMetricCurves = validationCurves.filter(
    ([metric]) => metric === (primaryMetric ?? validationCurves[0][0]),
  );
  const lossCurves = groupCurvesByName(arms, logs.map(extractLossCurves));
  return [
    ...primaryMetricCurves.map(([metric, series]) =>
      createStepChart("Validation", { name: `${metric} (%)` }, stepCount, series),
    ),
    ...lossCurves.map(([lossName, series]) => createRelativeLossChart(lossName, stepCount, series)),
  ].filter((chart) => chart !== undefined);
}

/** Renders a link to the run's report, labelled with its primary metric or its progress. */
function renderRunLink({ report, record }: SeedRun, primaryMetric?: string): Content {
  if (!record) return "pending";
  const result = filterLogEntries(record.log, "result").at(-1);
  const lastStep = filterLogEntries(record.log, "step").at(-1);
  const score = result?.metrics[primaryMetric ?? Object.keys(result.metrics)[0]];
  const text = score?.toFixed(2) ?? `step ${lastStep?.step ?? 0} of ${record.steps}`;
  return html`<a href="${report.split("/").map(encodeURIComponent).join("/")}">${text}</a>`;
}

export function renderComparisonPage({ name, seeds, arms, comparison }: ComparisonRecord): string {
  const finishedSeedCount = comparison?.seeds.length ?? 0;
  const status =
    finishedSeedCount < seeds.length
      ? `Not finished: ${finishedSeedCount} of ${seeds.length} seeds. Reload this page for updates.`
      : "Finished.";
  const runTable = renderTable(
    ["", ...seeds.map((seed) => `seed ${seed}`)],
    arms.map((arm) => [arm.name, ...arm.runs.map((run) => renderRunLink(run, comparison?.metric))]),
  );
  const figures = comparison ? [...createTradeOffCharts(comparison), ...collectFirstSeedFigures(arms, comparison)] : [];
  return renderPage(name, [
    html`<p>Distilled students compared with a control that has the same initial weights and labelled batches. ${status}</p>`,
    renderSection("Results", [
      ...(comparison ? renderResultCards(comparison) : []),
      renderNotesCard(arms.flatMap(({ runs }) => runs[0].record?.log ?? [])),
    ]),
    renderSection("Analysis", figures.map(renderFigure)),
    renderSection("Training, averaged over seeds", createTrainingCharts(arms, comparison?.metric).map(renderFigure)),
    renderSection("Runs", [renderCard("Report of each run", runTable)]),
  ]);
}
