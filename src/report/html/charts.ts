// Converts a run's log to curves, and creates the charts that the run page and the comparison page share.
// Renders line and scatter charts as inline SVG.

import { chunk } from "../../core/collections.js";
import type { Point } from "../../core/geometry.js";
import { mean, range } from "../../core/math.js";
import { selectDisplayedMetrics } from "../../core/metrics.js";
import type { Chart, ChartAxis } from "../../core/report-data.js";
import { filterLogEntries, type LogEntry } from "../../core/run-log.js";
import { html, type Markup } from "./page.js";

export type Curves = Chart["series"];

/** Averages the points that have the same x, which come from runs with different seeds, and sorts them by x. */
function averagePointsByStep(points: readonly Point[]): Point[] {
  return [...Map.groupBy(points, ({ x }) => x)]
    .map(([x, stepPoints]) => ({ x, y: mean(stepPoints.map(({ y }) => y)) }))
    .sort((a, b) => a.x - b.x);
}

/** Returns one curve over steps for each key that `getValues` returns. */
function extractCurves<Entry extends { step: number }>(
  entries: readonly Entry[],
  getValues: (entry: Entry) => Record<string, number>,
): Curves {
  const namedPoints = entries.flatMap((entry) =>
    Object.entries(getValues(entry)).map(([name, y]) => ({ name, x: entry.step, y })),
  );
  const pointsByName = Map.groupBy(namedPoints, ({ name }) => name);
  return [...pointsByName].map(([name, points]) => ({ name, points: averagePointsByStep(points) }));
}

export function extractValidationCurves(log: readonly LogEntry[]): Curves {
  const breakdown = filterLogEntries(log, "result").at(-1)?.breakdown;
  return extractCurves(filterLogEntries(log, "validation"), ({ metrics }) =>
    selectDisplayedMetrics(metrics, breakdown),
  );
}

/** Returns one curve for each named loss. */
export function extractLossCurves(log: readonly LogEntry[]): Curves {
  return extractCurves(filterLogEntries(log, "step"), ({ terms }) => terms);
}

/** Returns the curve of the total loss or of the learning rate. */
export function extractStepCurves(log: readonly LogEntry[], key: "loss" | "lr"): Curves {
  return extractCurves(filterLogEntries(log, "step"), (entry) => ({ [key]: entry[key] }));
}

/** Creates a line chart over training steps. Returns undefined if there are no `series` yet. */
export function createStepChart(title: string, y: Chart["y"], stepCount: number, series: Curves): Chart | undefined {
  if (series.length === 0) return undefined;
  return { kind: "lines", title, x: { name: "step", range: [0, stepCount] }, y, series };
}

export function createLossChart(lossName: string, stepCount: number, series: Curves): Chart | undefined {
  const values = series.flatMap(({ points }) => points.map(({ y }) => y)).filter(Number.isFinite);
  values.sort((a, b) => a - b);
  // On a linear axis, a loss that has decreased more than tenfold would appear to have converged.
  const logarithmic = values[values.length - 1] > 10 * values[0];
  return createStepChart(`Loss: ${lossName}`, { name: "loss", logarithmic }, stepCount, series);
}

/**
 * Creates a chart of one loss of several models. Each method weights its losses differently, as FPD multiplies the
 * label loss by 1 − α, so each curve is divided by its first nonzero value, which cancels the weight.
 */
export function createRelativeLossChart(lossName: string, stepCount: number, series: Curves): Chart | undefined {
  const relativeSeries = series.map(({ name, points }) => {
    const initialLoss = Math.abs(points.find(({ y }) => y)?.y ?? 1);
    return { name, points: points.map(({ x, y }) => ({ x, y: y / initialLoss })) };
  });
  const chart = createLossChart(lossName, stepCount, relativeSeries);
  const caption = "Each curve is relative to its first value, because methods weight their losses differently.";
  return chart && { ...chart, y: { ...chart.y, name: "loss / initial loss" }, caption };
}

export function createLatencyChart(metric: string, series: Curves): Chart {
  const axes = { x: { name: "latency (ms)", logarithmic: true }, y: { name: `${metric} (%)` } };
  return { kind: "dots", title: "Accuracy vs. latency", ...axes, series };
}

type Series = Chart["series"][number];

/** The size of a chart's viewBox. The width is about that of a phone screen, so that text is never scaled down. */
const CHART_WIDTH = 340;
const CHART_HEIGHT = 230;

interface Scale {
  readonly ticks: readonly number[];
  /** Maps the start of the axis to 0 and its end to 1. */
  normalize(value: number): number;
}

/** Ticks are these factors times a power of ten. */
const TICK_FACTORS = [1, 2, 5];
const MAX_TICK_COUNT = 8;

function computeLinearTicks(min: number, max: number): number[] {
  // An empty range is extended downward, because a score cannot exceed 100.
  if (min === max && min > 0) return computeLinearTicks(0, max);
  const minStep = (max - min || Math.abs(max) || 1) / 6;
  const decade = 10 ** Math.floor(Math.log10(minStep));
  const step = decade * (TICK_FACTORS.find((factor) => factor * decade >= minStep) ?? 10);
  const firstIndex = Math.floor(min / step + 1e-9);
  const intervalCount = Math.max(Math.ceil(max / step - 1e-9) - firstIndex, 1);
  return range(intervalCount + 1).map((index) => (firstIndex + index) * step);
}

function computeLogTicks(min: number, max: number): number[] {
  const minExponent = Math.floor(Math.log10(min)) - 1;
  const maxExponent = Math.ceil(Math.log10(max)) + 1;
  const factors = max / min > 100 ? [1] : TICK_FACTORS;
  const candidates = range(maxExponent - minExponent + 1).flatMap((index) =>
    factors.map((factor) => factor * 10 ** (minExponent + index)),
  );
  const firstIndex = candidates.findLastIndex((tick) => tick < min);
  const lastIndex = candidates.findIndex((tick) => tick > max);
  return candidates.slice(firstIndex, lastIndex + 1);
}

/** Creates a scale over `axis.range`, or else between round numbers. It is logarithmic only if all values are positive. */
export function createScale(axis: ChartAxis, values: readonly number[]): Scale {
  const [min, max] = axis.range ?? [Math.min(...values), Math.max(...values)];
  const isLogarithmic = axis.logarithmic && min > 0;
  const allTicks = isLogarithmic ? computeLogTicks(min, max) : computeLinearTicks(min, max);
  const transform = isLogarithmic ? Math.log : Number;
  const [start, end] = (axis.range ?? [allTicks[0], allTicks[allTicks.length - 1]]).map(transform);
  const normalize = (value: number): number => (transform(value) - start) / (end - start || 1);
  const visibleTicks = allTicks.filter((tick) => Math.abs(normalize(tick) - 0.5) < 0.501);
  const tickStride = Math.ceil(visibleTicks.length / MAX_TICK_COUNT);
  return { ticks: axis.name ? visibleTicks.filter((_, index) => index % tickStride === 0) : [], normalize };
}

/** Formats `value` compactly, with four significant digits. */
export function formatNumber(value: number): string {
  const rounded = Number(value.toPrecision(4));
  if (rounded !== 0 && Math.abs(rounded) < 1e-3) return rounded.toExponential().replace("e-", "e−");
  return Math.abs(rounded) >= 10_000 ? `${rounded / 1000}k` : String(rounded);
}

interface Axes {
  /** `toSvgX` and `toSvgY` map data values to viewBox coordinates. */
  toSvgX(x: number): number;
  toSvgY(y: number): number;
  /** The border, gridlines, tick labels and axis titles. */
  readonly grid: Markup;
}

/** The chart must have at least one point, and all points must be finite. */
function createAxes({ x: xAxis, y: yAxis, series }: Chart): Axes {
  const allPoints = series.flatMap(({ points }) => points);
  const xValues = allPoints.map(({ x }) => x);
  const yValues = allPoints.flatMap(({ y, spread }) => [y - (spread || 0), y + (spread || 0)]);
  const xScale = createScale(xAxis, xValues);
  const yScale = createScale(yAxis, yValues);

  const maxTickLength = Math.max(3, ...yScale.ticks.map((tick) => formatNumber(tick).length));
  const left = yAxis.name ? 22 + 7 * maxTickLength : 8;
  const right = CHART_WIDTH - 14;
  const top = 8;
  const bottom = CHART_HEIGHT - (xAxis.name ? 36 : 8);
  const toSvgX = (x: number): number => left + xScale.normalize(x) * (right - left);
  const toSvgY = (y: number): number => bottom - yScale.normalize(y) * (bottom - top);

  const xTicks = xScale.ticks.map(
    (tick) => html`<path class="gridline" d="M${toSvgX(tick)} ${top}V${bottom}"/>
<text x="${toSvgX(tick)}" y="${bottom + 15}">${formatNumber(tick)}</text>`,
  );
  const yTicks = yScale.ticks.map(
    (tick) => html`<path class="gridline" d="M${left} ${toSvgY(tick)}H${right}"/>
<text class="end" x="${left - 6}" y="${toSvgY(tick) + 4}">${formatNumber(tick)}</text>`,
  );
  const grid = html`<path class="gridline" d="M${left} ${top}H${right}V${bottom}H${left}z"/>${xTicks}${yTicks}
<text x="${(left + right) / 2}" y="${CHART_HEIGHT - 4}">${xAxis.name}</text>
<text transform="translate(10 ${(top + bottom) / 2}) rotate(-90)">${yAxis.name}</text>`;
  return { toSvgX, toSvgY, grid };
}

const MAX_POINTS_PER_LINE = 300;
/** A line with more points than this has no markers. */
const MAX_MARKERS_PER_LINE = 24;

// Series differ in color, dash pattern and marker. The three counts are coprime, so a combination rarely repeats.
const COLOR_COUNT = 7;
const DASH_PATTERNS = ["none", "6 3", "2 3"];
const MARKER_PATHS = [
  "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
  "m-3-3h6v6h-6z",
  "m0-4.5l4.5 7.5h-9z",
  "m0-4.5l4.5 4.5-4.5 4.5-4.5-4.5z",
  "m0 4.5l4.5-7.5h-9z",
];

const getColorClass = (seriesIndex: number): string => `c${seriesIndex % COLOR_COUNT}`;

function renderMarker({ x, y }: Point, seriesIndex: number, tooltip: string): Markup {
  const markerPath = MARKER_PATHS[seriesIndex % MARKER_PATHS.length];
  return html`<path class="marker" d="M${x} ${y}${markerPath}"><title>${tooltip}</title></path>`;
}

function renderLine(points: readonly Point[], seriesIndex: number): Markup {
  const vertices = points.map(({ x, y }) => html`${x},${y} `);
  return html`<polyline stroke-dasharray="${DASH_PATTERNS[seriesIndex % DASH_PATTERNS.length]}" points="${vertices}"/>`;
}

function renderLegendEntry({ name }: Series, seriesIndex: number, kind: Chart["kind"]): Markup {
  const endpoints = [0, 30].map((x) => ({ x, y: 6 }));
  const swatch = [
    kind === "lines" && renderLine(endpoints, seriesIndex),
    renderMarker({ x: 15, y: 6 }, seriesIndex, name),
  ];
  return html`<li><svg class="${getColorClass(seriesIndex)}" viewBox="0 0 30 12" aria-hidden="true">${swatch}</svg>${name}</li>`;
}

function renderLegend(chart: Chart): Markup {
  const entries = chart.series.map(
    (series, index) => series.points.length > 0 && renderLegendEntry(series, index, chart.kind),
  );
  return html`<ul class="legend">${entries}</ul>`;
}

/** Averages consecutive points down to at most MAX_POINTS_PER_LINE, so that a page's size does not grow with its run. */
function downsamplePoints(points: readonly Point[]): Point[] {
  const bins = chunk(points, Math.ceil(points.length / MAX_POINTS_PER_LINE) || 1);
  return bins.map((bin) => ({ x: mean(bin.map(({ x }) => x)), y: mean(bin.map(({ y }) => y)) }));
}

const MAX_BUBBLE_RADIUS = 22;

/** Renders a circle for each of `points` that has a `size`. Its area is relative to the chart's largest size. */
function renderBubbles(points: Series["points"], { series }: Chart, { toSvgX, toSvgY }: Axes): Markup[] {
  const maxSize = Math.max(...series.flatMap((entry) => entry.points.map(({ size = 0 }) => size)));
  return points.flatMap(({ x, y, size }) => {
    if (!size) return [];
    const radius = MAX_BUBBLE_RADIUS * Math.sqrt(size / maxSize);
    return html`<circle class="bubble" cx="${toSvgX(x)}" cy="${toSvgY(y)}" r="${radius}"/>`;
  });
}

function renderSeries({ name, points }: Series, seriesIndex: number, chart: Chart, axes: Axes): Markup {
  const { toSvgX, toSvgY } = axes;
  const toSvgPoint = ({ x, y }: Point): Point => ({ x: toSvgX(x), y: toSvgY(y) });
  const formatTooltip = ({ x, y }: Point): string =>
    chart.y.name ? `${name}: ${formatNumber(y)} at ${formatNumber(x)}` : name;
  const line = chart.kind === "lines" && renderLine(points.map(toSvgPoint), seriesIndex);
  const errorBars = points.map(
    ({ x, y, spread }) => !!spread && html`<path d="M${toSvgX(x)} ${toSvgY(y - spread)}V${toSvgY(y + spread)}"/>`,
  );
  const hasMarkers = chart.kind === "dots" || points.length <= MAX_MARKERS_PER_LINE;
  const markers =
    hasMarkers && points.map((point) => renderMarker(toSvgPoint(point), seriesIndex, formatTooltip(point)));
  return html`<g class="${getColorClass(seriesIndex)}">${renderBubbles(points, chart, axes)}${line}${errorBars}${markers}</g>`;
}

/** Renders a chart and its legend. Points that are not finite are omitted. */
export function renderChart(inputChart: Chart): Markup {
  const plottedSeries = inputChart.series.map(({ name, points }) => {
    const finitePoints = points.filter(({ x, y }) => Number.isFinite(x + y));
    return { name, points: inputChart.kind === "lines" ? downsamplePoints(finitePoints) : finitePoints };
  });
  if (plottedSeries.every(({ points }) => points.length === 0))
    return html`<p class="placeholder">No data to plot.</p>`;
  const chart = { ...inputChart, series: plottedSeries };
  const axes = createAxes(chart);
  return html`<svg class="chart" viewBox="0 0 ${CHART_WIDTH} ${CHART_HEIGHT}" role="img" aria-label="${chart.title}">
${axes.grid}
${plottedSeries.map((series, index) => renderSeries(series, index, chart, axes))}</svg>
${plottedSeries.length > 1 && renderLegend(chart)}`;
}
