// Formats the results of `predict`, `enroll`, `identify` and `gallery` as text.
import { maxBy } from "es-toolkit";
import type { GallerySummary, IdentifyResult, Person, Predictions, TaskName } from "../api/index.js";
import { mean } from "../core/math.js";
import { formatTable } from "../report/tables.js";
import { describeEmptyOverlay } from "../runtime/pose/overlay.js";

type Timeline = Predictions["action"]["timeline"];

/** Merges consecutive windows of one class. The last window may overlap, so a segment starts where the previous ends. */
function mergeTimelineWindows(timeline: Timeline): Timeline {
  const startIndices = [...timeline.keys()].filter((index) => timeline[index].name !== timeline[index - 1]?.name);
  return startIndices.map((startIndex, segmentIndex) => {
    const windows = timeline.slice(startIndex, startIndices[segmentIndex + 1]);
    const { name, end } = windows[windows.length - 1];
    const start = timeline[startIndex - 1]?.end ?? windows[0].start;
    return { name, start, end, score: mean(windows.map(({ score }) => score)) };
  });
}

const UNKNOWN_LABEL = "(unknown)";

function formatActionPrediction({ input, classes, timeline: windows, unknown }: Predictions["action"]): string {
  const timeline = windows.map((window) => (window.unknown ? { ...window, name: UNKNOWN_LABEL } : window));
  const topClasses = classes.slice(0, 3).map(({ name, score }) => `${name} ${score.toFixed(2)}`);
  const summary = `${input}: ${topClasses.join(", ")}`;
  if (unknown) return `${input}: unknown (closest: ${topClasses.join(", ")})`;
  if (timeline.every(({ name }) => name === classes[0].name)) return summary;
  const rows = mergeTimelineWindows(timeline).map(({ start, end, name, score }) => [
    name,
    start.toFixed(2),
    end.toFixed(2),
    score.toFixed(2),
  ]);
  return `${summary}\n${formatTable([["class", "from (s)", "to (s)", "score"], ...rows])}\n`;
}

function formatKeypointTable({ keypoints, angles }: Person<string>): string {
  const rows = keypoints.map(({ name, x, y, score }) => [
    name,
    x.toFixed(1),
    y.toFixed(1),
    score.toFixed(2),
    Object.hasOwn(angles, name) ? `${angles[name]?.toFixed(0)}` : "",
  ]);
  return formatTable([["joint", "x", "y", "score", "angle"], ...rows]);
}

function formatTrackTable({ input, people, frames }: Predictions["pose"]): string {
  const rows = [...Map.groupBy(people, ({ id }) => id)].map(([id, track]) => [
    String(id),
    ...[track[0], track[track.length - 1]].map(({ time = 0 }) => time.toFixed(2)),
    String(track.length),
  ]);
  const table = formatTable([["person", "from (s)", "to (s)", "frames"], ...rows]);
  return `${input}: ${frames} frames, whose joints and angles --json prints\n${table}\n`;
}

/** Lists each repetition with the angle that has the largest range of motion in it. */
function formatRepetitionTable(repetitions: NonNullable<Predictions["pose"]["repetitions"]>): string {
  const summary = `${repetitions.length} ${repetitions.length === 1 ? "repetition" : "repetitions"}`;
  if (repetitions.length === 0) return summary;
  const rows = repetitions.map(({ id, start, end, angles }) => {
    const [name = "", degrees] = maxBy(Object.entries(angles), ([, { range }]) => range) ?? [];
    const extremes = [degrees?.min, degrees?.max].map((value) => value?.toFixed(0) ?? "");
    return [String(id), start.toFixed(2), end.toFixed(2), name, ...extremes];
  });
  return `${summary}\n${formatTable([["person", "from (s)", "to (s)", "widest angle", "min", "max"], ...rows])}`;
}

function formatPosePrediction(prediction: Predictions["pose"]): string {
  const { input, people, drawing, frames } = prediction;
  if (drawing) return `${input} → ${drawing}\n${describeEmptyOverlay(people) ?? ""}`.trimEnd();
  if (people.length === 0) return `${input}: no person detected\n`;
  if (frames !== undefined) return formatTrackTable(prediction);
  return people
    .map((person, index) => {
      const title = people.length > 1 ? `${input}, person ${index + 1}` : input;
      return `${title}\n${formatKeypointTable(person)}\n`;
    })
    .join("\n");
}

function formatPrediction(prediction: Predictions[TaskName]): string {
  if ("timeline" in prediction) return formatActionPrediction(prediction);
  if ("people" in prediction) {
    const { repetitions } = prediction;
    return formatPosePrediction(prediction) + (repetitions ? `\n${formatRepetitionTable(repetitions)}\n` : "");
  }
  const { input, embedding } = prediction;
  return `${input}: ${embedding.length} parts of ${embedding[0].length} values, which --json prints`;
}

export function formatPredictions({ results }: { results: readonly Predictions[TaskName][] }): string {
  return results.map(formatPrediction).join("\n").trimEnd();
}

export function formatGallerySummary({ people }: GallerySummary): string {
  if (people.length === 0) return "The gallery is empty.";
  return formatTable([["person", "sequences"], ...people.map(({ person, walks }) => [person, String(walks)])]);
}

export function formatIdentifyResult({ results, threshold, errorRates }: IdentifyResult): string {
  const rows = results.map(({ input, person, candidates }) => [
    input,
    person ?? "unknown",
    candidates.map((candidate) => `${candidate.person} ${candidate.distance.toPrecision(3)}`).join(", "),
  ]);
  const table = formatTable([["sequence", "person", "nearest, by distance"], ...rows]);
  if (threshold === null) return table;
  const errorRateText = errorRates
    ? ` On the validation split, the false accept rate was ${errorRates.falseAccepts.toFixed(0)}% ` +
      `and the false reject rate was ${errorRates.falseRejects.toFixed(0)}%.`
    : "";
  return `${table}\n\nA person is unknown above a distance of ${threshold.toPrecision(3)}.${errorRateText}`;
}
