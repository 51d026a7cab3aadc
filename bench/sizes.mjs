// Times commands and the runtime on synthetic inputs, small and ten times as large, and prints the table of
// docs/results.md. It needs GNU time: node bench/sizes.mjs DIRECTORY
import { execFileSync } from "node:child_process";
import { linkSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { loadModel } from "lissom/runtime";
import { range } from "../dist/core/math.js";
import { Random } from "../dist/core/random.js";
import { formatTable } from "../dist/report/tables.js";
import { writeSyntheticActionDataset } from "../dist/tasks/action/demo/synthetic.js";
import { writeSyntheticGaitDataset } from "../dist/tasks/gait/demo/synthetic.js";
import { writeSyntheticPoseDataset } from "../dist/tasks/pose/demo/synthetic.js";

const MAIN = join(import.meta.dirname, "../dist/cli/main.js");
const random = new Random("sizes");
mkdirSync(process.argv[2]);
process.chdir(process.argv[2]);
process.env.OMP_NUM_THREADS = "1";

function measureCommand(commandLine) {
  const command = ["-o", "usage", "-f", "%U %S %M", process.execPath, MAIN, ...commandLine.split(" "), "--json"];
  execFileSync("time", command, { stdio: ["ignore", "ignore", 2] });
  const [user, system, kilobytes] = readFileSync("usage", "utf8").split(" ").map(Number);
  return { seconds: user + system, mb: Math.round(kilobytes / 1024) };
}

async function measureCpuSeconds(callback) {
  await callback();
  const start = process.cpuUsage();
  await callback();
  const { user, system } = process.cpuUsage(start);
  return { seconds: (user + system) / 1e6 };
}

function writeTestPattern(name, size, frameCount) {
  execFileSync("ffmpeg", ["-v", "error", "-f", "lavfi", "-i", `testsrc2=${size}`, "-frames:v", frameCount, name]);
  return name;
}

/** Creates `count` hard links to `file` in `directory`. */
function createHardLinks(directory, file, count, getName) {
  for (const name of range(count).map((index) => join(directory, getName(index)))) {
    mkdirSync(dirname(name), { recursive: true });
    linkSync(file, name);
  }
  return directory;
}

function writeJson(name, value) {
  writeFileSync(name, JSON.stringify(value));
  return name;
}

await writeSyntheticPoseDataset("pose", { train: 8, validation: 2, test: 2 });
await writeSyntheticGaitDataset("gait", { subjectCount: 8, views: [0, 90], sequencesPerView: 2, frameCount: 30 });
await writeSyntheticActionDataset("action", { train: 12, validation: 0, test: 6 });
const models = {};
for (const task of ["pose", "gait", "action"]) {
  measureCommand(`train ${task} --data ${task} --steps 1 --device cpu --out ${task}-run`);
  measureCommand(`export ${task}-run/model.safetensors --out ${task}.onnx`);
  models[task] = await loadModel(`${task}.onnx`, { threads: 1 });
}

const crop = writeTestPattern("crop.jpg", "160x200", 1);
const photograph = writeTestPattern("photograph.jpg", "4000x3000", 1);
const clip = writeTestPattern("clip.mp4", "320x240", 100);
const sequenceDirectory = "gait/person-01/walk-1/090";
const silhouettes = readdirSync(sequenceDirectory).map((name) => join(sequenceDirectory, name));
const frame = { width: 640, height: 480, data: new Uint8Array(640 * 480 * 3).map(() => random.uniform(0, 256)) };
const embedding = await models.gait.embed(silhouettes);
const createRandomEmbedding = () => embedding.map((part) => Array.from(part, () => Math.fround(random.uniform(-1, 1))));

function scorePose(count) {
  const joints = range(17).map((joint) => `joint ${joint}`);
  const createAnnotation = (id) => ({
    image_id: id,
    category_id: 1,
    keypoints: joints.flatMap(() => [random.uniform(1, 99), random.uniform(1, 99), 2]),
  });
  const images = range(count).map((id) => ({ id, file_name: `${id}.jpg`, width: 100, height: 100 }));
  const annotations = range(count).map((id) => ({ id, ...createAnnotation(id), bbox: [0, 0, 100, 100], area: 1e4 }));
  const data = writeJson("labels.json", { images, annotations, categories: [{ id: 1, keypoints: joints }] });
  const results = range(4 * count).map((index) => ({
    ...createAnnotation(index % count),
    score: random.uniform(0, 1),
  }));
  return measureCommand(`score pose --data ${data} --predictions ${writeJson("results.json", results)}`);
}

function scoreGait(count) {
  const getSequencePath = (index) =>
    `person-${Math.floor(index / 4)}/walk-${index % 2}/${index % 4 < 2 ? "000" : "090"}`;
  const data = createHardLinks(
    `sequences-${count}`,
    silhouettes[0],
    count,
    (index) => `${getSequencePath(index)}/1.png`,
  );
  const results = range(count).map((index) => ({ input: getSequencePath(index), embedding: createRandomEmbedding() }));
  return measureCommand(`score gait --data ${data} --predictions ${writeJson("results.json", { results })}`);
}

function scoreAction(count) {
  const getClipPath = (index) => `class-${index % 100}/${index}.mp4`;
  const data = createHardLinks(`labelled-${count}`, clip, count, getClipPath);
  const createClassScores = () => range(100).map((index) => ({ name: `class-${index}`, score: random.uniform(0, 1) }));
  const results = range(count).map((index) => ({
    input: join(data, getClipPath(index)),
    classes: createClassScores(),
  }));
  return measureCommand(`score action --data ${data} --predictions ${writeJson("results.json", { results })}`);
}

async function measureIdentify(count) {
  const gallery = await models.gait.gallery();
  for (const index of range(count)) gallery.enroll(`person ${index}`, createRandomEmbedding());
  return measureCpuSeconds(() => gallery.identify(embedding));
}

async function measureEnroll(count) {
  await writeSyntheticGaitDataset(`people-${count}`, {
    subjectCount: count,
    views: [90],
    sequencesPerView: 1,
    frameCount: 80,
  });
  return measureCommand(`enroll gait.onnx people-${count} --gallery ${count}.gallery`);
}

const PREDICT_POSE = "predict pose.onnx --detector none";
const createCopies = (file, count) => createHardLinks(`${file}-${count}`, file, count, (index) => `${index}-${file}`);
const repeatItems = (items, count) => range(count).map((index) => items[index % items.length]);
const box = { x: 40, y: 10, width: 120, height: 300 };

const CASES = [
  ["`score pose`", "images, 4 results each", 2000, scorePose],
  ["`score gait`", "sequences", 200, scoreGait],
  ["`score action`", "clips, 100 classes", 2000, scoreAction],
  ["`predict`, pose", "crops", 100, (count) => measureCommand(`${PREDICT_POSE} ${createCopies(crop, count)}`)],
  [
    "",
    "photographs of 12 megapixels",
    3,
    (count) => measureCommand(`${PREDICT_POSE} ${createCopies(photograph, count)}`),
  ],
  [
    "",
    "frames of 1080p",
    30,
    (count) => measureCommand(`${PREDICT_POSE} ${writeTestPattern(`${count}.mp4`, "1920x1080", count)}`),
  ],
  [
    "`predict --draw`",
    "frames of 1080p",
    30,
    (count) => measureCommand(`${PREDICT_POSE} ${count}.mp4 --draw drawn-${count}.mp4`),
  ],
  [
    "`predict`, action",
    "videos of 100 frames",
    5,
    (count) => measureCommand(`predict action.onnx ${createCopies(clip, count)}`),
  ],
  ["`enroll`", "sequences of 80 frames", 2, measureEnroll],
  [
    "`estimate`",
    "boxes",
    5,
    (count) => measureCpuSeconds(() => models.pose.estimate(frame, { boxes: repeatItems([box], count) })),
  ],
  ["`embed`", "PNG files", 30, (count) => measureCpuSeconds(() => models.gait.embed(repeatItems(silhouettes, count)))],
  ["`gallery.identify`", "sequences enrolled", 1000, measureIdentify],
  [
    "`classify`",
    "frames of 640×480",
    50,
    (count) => measureCpuSeconds(() => models.action.classify(repeatItems([frame], count))),
  ],
];

const rows = [["", "small input", "CPU seconds", "with ten times the input", "peak MB"]];
for (const [name, unit, count, run] of CASES) {
  const small = await run(count);
  const large = await run(10 * count);
  rows.push([
    name,
    `${count} ${unit}`,
    small.seconds.toPrecision(2),
    large.seconds.toPrecision(2),
    `${large.mb ?? ""}`,
  ]);
}
console.log(formatTable(rows));
