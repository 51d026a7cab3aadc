// Compares tracking without a detector with a detector's boxes, and prints the table of docs/results.md:
//   node bench/tracking.mjs --detector YOLOX.onnx --model MODEL.onnx [--model …] [--frames N] FILE…
// A video shows a person. An image shows an empty scene, and becomes a video with sensor noise, then a camera pan.
import { parseArgs } from "node:util";
import { loadDetector, loadModel } from "lissom/runtime";
import { computeArea } from "../dist/core/geometry.js";
import { warpAffine } from "../dist/core/image.js";
import { clamp, range } from "../dist/core/math.js";
import { Random } from "../dist/core/random.js";
import { isImagePath, readImage } from "../dist/media/images.js";
import { readTimedFrames } from "../dist/media/video-reader.js";
import { formatTable } from "../dist/report/tables.js";

/** The detector runs on every such frame, and only those frames are scored. */
const REFERENCE_INTERVAL = 8;
const EMPTY_FRAME_SIZE = { width: 320, height: 240 };
const EMPTY_FRAME_RATE = 25;

const { values: options, positionals: paths } = parseArgs({
  allowPositionals: true,
  options: { detector: { type: "string" }, model: { type: "string", multiple: true }, frames: { type: "string" } },
});
const frameCount = Number(options.frames ?? 100);
const detector = await loadDetector(options.detector, { threads: 1 });
const models = await Promise.all(options.model.map((path) => loadModel(path, { task: "pose", threads: 1 })));
const random = new Random("tracking");

const hasKneeAngle = (person) => (person?.angles.left_knee ?? person?.angles.right_knee) !== undefined;

async function trackFrames(model, frames) {
  const tracker = model.track();
  return Array.fromAsync(frames, async (frame) => (await tracker.next(frame, frame.time))[0]);
}

/** Maps the index of each scored frame in which the detector finds somebody to the largest box. */
async function detectReferenceBoxes(frames, clipIndex) {
  const boxes = new Map();
  for (let index = clipIndex % REFERENCE_INTERVAL; index < frames.length; index += REFERENCE_INTERVAL) {
    const [box] = (await detector(frames[index])).toSorted((a, b) => computeArea(b) - computeArea(a));
    if (box) boxes.set(index, box);
  }
  return boxes;
}

/** Puts `frames` in a corner of a black 4:3 or 16:9 frame that is three times as high as the person is long. */
function padFrames(frames, boxes, clipIndex) {
  const lengths = [...boxes.values()].map(({ width, height }) => Math.max(width, height));
  const height = Math.max(frames[0].height, Math.round(3 * Math.max(...lengths)));
  const width = Math.round(height * (clipIndex % 2 ? 4 / 3 : 16 / 9));
  const left = clipIndex % 4 < 2 ? 0 : width - frames[0].width;
  const top = clipIndex % 3 ? height - frames[0].height : 0;
  return frames.map((frame) => ({ ...frame, ...warpAffine(frame, [1, 0, -left, 0, 1, -top], { width, height }) }));
}

/** Adds each model's knee angles in the scored frames to `totals[variant]`, one for each of `models`. */
async function scoreClip(frames, boxes, variant, totals) {
  for (const [modelIndex, model] of models.entries()) {
    const people = await trackFrames(model, frames);
    for (const [index, box] of boxes) {
      if (!hasKneeAngle((await model.estimate(frames[index], { boxes: [box], flip: false }))[0])) continue;
      totals[modelIndex][variant].push(hasKneeAngle(people[index]));
    }
  }
}

function createEmptyFrames(image) {
  const scale = 0.9 * Math.min(image.width / EMPTY_FRAME_SIZE.width, image.height / EMPTY_FRAME_SIZE.height);
  return range(frameCount).map((index) => {
    const pan = 0.1 * image.width * Math.max(0, (2 * index) / frameCount - 1);
    const frame = warpAffine(image, [scale, 0, pan, 0, scale, 0], EMPTY_FRAME_SIZE);
    const data = frame.data.map((value) => clamp(value + random.integer(9) - 4, 0, 255));
    return { ...frame, data, time: index / EMPTY_FRAME_RATE };
  });
}

const totals = models.map(() => ({ original: [], padded: [], fixedCamera: [], panningCamera: [] }));
for (const [clipIndex, path] of paths.entries()) {
  if (isImagePath(path)) {
    const frames = createEmptyFrames(await readImage(path));
    for (const [modelIndex, model] of models.entries()) {
      const people = await trackFrames(model, frames);
      totals[modelIndex].fixedCamera.push(!people.slice(0, frameCount / 2).some(Boolean));
      totals[modelIndex].panningCamera.push(!people.some(Boolean));
    }
  } else {
    const frames = (await Array.fromAsync(readTimedFrames(path))).slice(0, frameCount);
    const boxes = await detectReferenceBoxes(frames, clipIndex);
    if (boxes.size === 0) continue;
    await scoreClip(frames, boxes, "original", totals);
    const paddedFrames = padFrames(frames, boxes, clipIndex);
    await scoreClip(paddedFrames, await detectReferenceBoxes(paddedFrames, clipIndex), "padded", totals);
  }
  console.error(path, ...totals.map(formatTotals));
}

function formatTotals(modelTotals) {
  return Object.values(modelTotals).map((results) => `${results.filter(Boolean).length} of ${results.length}`);
}

const headings = ["model", "knee angle", "padded", "empty: nobody", "after a pan"];
console.log(formatTable([headings, ...totals.map((entry, index) => [options.model[index], ...formatTotals(entry)])]));
