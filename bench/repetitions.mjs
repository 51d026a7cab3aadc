// Scores RepetitionCounter against annotated cycle boundaries, and prints the table of docs/results.md:
//   node bench/repetitions.mjs MODEL.onnx ANNOTATIONS.csv KEYPOINT_DIRECTORY [tuning|held-out]
// ANNOTATIONS.csv has the columns video (relative to it), count and boundary_frames (zero-based, space-separated).
// Clips of odd UCF101 groups are for tuning. Each clip is tracked once, and its poses are kept in KEYPOINT_DIRECTORY.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { loadModel, RepetitionCounter } from "lissom/runtime";
import Papa from "papaparse";
import { readTimedFrames } from "../dist/media/video-reader.js";
import { formatTable } from "../dist/report/tables.js";

const [modelPath, annotationPath, keypointDirectory, splitName = "held-out"] = process.argv.slice(2);
const model = await loadModel(modelPath, { task: "pose", threads: 1 });
mkdirSync(keypointDirectory, { recursive: true });

async function loadTrackedFrames(video) {
  const path = join(keypointDirectory, `${basename(video, ".mp4")}.json`);
  if (!existsSync(path)) {
    const tracker = model.track();
    const trackFrame = async (frame) => ({ time: frame.time, person: (await tracker.next(frame, frame.time))[0] });
    const frames = await Array.fromAsync(readTimedFrames(join(dirname(annotationPath), video)), trackFrame);
    writeFileSync(path, JSON.stringify(frames));
  }
  return JSON.parse(readFileSync(path, "utf8"));
}

function listRepetitions(frames) {
  const counter = new RepetitionCounter();
  return [...frames.flatMap(({ person, time }) => counter.next(person, time)), ...counter.finish()];
}

/** Movement outside the annotated span is unlabelled, so the span is scored in two ways. */
async function measureCountErrors({ video, count, boundary_frames }) {
  const frames = await loadTrackedFrames(video);
  const boundaries = boundary_frames.split(" ").map(Number);
  const spanFrames = frames.slice(boundaries[0], boundaries.at(-1) + 1);
  const isInSpan = ({ start, end }) =>
    start + end >= 2 * spanFrames[0].time && start + end <= 2 * spanFrames.at(-1).time;
  return {
    className: basename(dirname(video)),
    wholeClip: listRepetitions(frames).filter(isInSpan).length - count,
    spanOnly: listRepetitions(spanFrames).length - count,
  };
}

const { data: annotations } = Papa.parse(readFileSync(annotationPath, "utf8"), { header: true, skipEmptyLines: true });
const isInSplit = ({ video }) => /_g\d[13579]_/.test(video) === (splitName === "tuning");
const errors = await Array.fromAsync(annotations.filter(isInSplit), measureCountErrors);
const rows = [...Map.groupBy(errors, ({ className }) => className), ["all", errors]].map(([name, group]) => {
  const counts = ["wholeClip", "spanOnly"].flatMap((method) =>
    [0, 1].map((tolerance) => group.filter((error) => Math.abs(error[method]) <= tolerance).length),
  );
  return [name, group.length, ...counts].map(String);
});
console.log(formatTable([["class", "clips", "exact", "within 1", "span only: exact", "within 1"], ...rows]));
