import { cpSync, existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { evaluate, extend, predict, prelabel } from "../../dist/api/index.js";
import { program } from "../../dist/cli/program.js";
import { range } from "../../src/core/math.js";
import { Random } from "../../src/core/random.js";
import { writeImage } from "../../src/media/images.js";
import { writeTrainableArmModel } from "../support/arm-model.js";
import { writeArmModel, writeYoloxModel } from "../support/onnx-networks.js";
import { writeTempFiles } from "../support/pose-data.js";
import { createArmScene, createBlankImage, getArmJoints } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeClip } from "../support/video.js";
import "../support/warm-engine.js";

const detector = writeYoloxModel();
const ANNOTATIONS = "annotations/person_keypoints_default.json";
const readJson = (path) => JSON.parse(readFileSync(path, "utf8"));
const getArmPosition = (frame) => 80 + 37 * frame;

/** Replaces black with gray tiles that depend on `seed`, so that different videos are not near-duplicates. */
function addBackground(image, seed) {
  const random = new Random(seed);
  const tiles = range(20 * 12).map(() => random.integer(60));
  for (let pixel = 0; pixel < image.width * image.height; pixel++) {
    const color = image.data.subarray(3 * pixel, 3 * pixel + 3);
    if (!color.some(Boolean)) color.fill(tiles[20 * ((pixel / image.width) >> 4) + ((pixel % image.width) >> 4)]);
  }
  return image;
}

/** Stands in for the annotator: labels the last two joints of each person, beside the center of their box. */
function labelAddedJoints(directory) {
  const dataset = readJson(join(directory, ANNOTATIONS));
  for (const { keypoints, bbox } of dataset.annotations) {
    const [x, y] = [bbox[0] + bbox[2] / 2, bbox[1] + bbox[3] / 2];
    expect([keypoints.at(-4), keypoints.at(-1)]).toEqual([0, 0]);
    keypoints.splice(-6, 6, x - 9, y, 2, x + 9, y, 2);
  }
  writeFileSync(join(directory, ANNOTATIONS), JSON.stringify(dataset));
}

test("the commands of the correction tutorial run as written", async () => {
  const text = readFileSync(join(import.meta.dirname, "../../docs/correction-tutorial.md"), "utf8");
  const listCodeLines = (kind) =>
    [...text.matchAll(new RegExp(`\`\`\`${kind}\n(.*?)\n\`\`\``, "gs"))].flatMap(([, code]) => code.split("\n"));
  const originalDirectory = process.cwd();
  process.chdir(createTempDirectory());
  onTestFinished(() => process.chdir(originalDirectory));
  await writeTrainableArmModel("student.safetensors");
  for (const name of ["squat", "lunge"]) {
    const frames = range(3).map((frame) => addBackground(createArmScene([getArmPosition(frame)]), name));
    cpSync(encodeClip(frames, { rate: 1 }), `footage/${name}.mp4`);
  }

  const log = vi.spyOn(console, "log").mockImplementation(() => {});
  vi.spyOn(console, "error").mockImplementation(() => {});
  onTestFinished(() => vi.restoreAllMocks());
  const shortRun = ["--steps", 2, "--set", "batch=2", "--device", "cpu"];
  const extraOptions = { prelabel: ["--detector", detector], train: shortRun, extend: shortRun };
  const outputs = {};
  for (const [, name, ...args] of listCodeLines("sh").map((line) => line.split(" "))) {
    if (name === "extend") labelAddedJoints("barbell");
    await program.parseAsync([name, ...args, ...(extraOptions[name] ?? [])].map(String), { from: "user" });
    outputs[name] ??= log.mock.lastCall[0];
  }
  expect(listCodeLines("text").filter((path) => !existsSync(path))).toEqual([]);
  expect(outputs.prelabel).toMatch(/^Wrote \d of \d candidate frames/);
  expect(outputs.check).toMatch(/validation \(held out\).*No leak between splits/s);

  // Each image is the frame that its name states, and its labels are on the arm in that frame.
  const { images, annotations } = readJson(join("corrected", ANNOTATIONS));
  for (const { image_id, keypoints } of annotations) {
    const [, frame] = /_frame_(\d+)/.exec(images[image_id - 1].file_name);
    const joints = getArmJoints(getArmPosition(Number(frame)));
    const errors = joints.map(([x, y], joint) => Math.hypot(keypoints[3 * joint] - x, keypoints[3 * joint + 1] - y));
    expect(Math.max(...errors)).toBeLessThan(8);
  }

  const image = join("corrected/images/default", images[0].file_name);
  const predictKeypoints = async (model) => (await predict(model, image, { detector })).results[0].people[0].keypoints;
  const keypoints = await predictKeypoints("runs/barbell/model.safetensors");
  expect(keypoints.slice(0, 3)).toEqual(await predictKeypoints("runs/corrected/model.safetensors"));
  expect(keypoints.slice(3).map(({ name }) => name)).toEqual(["left_plate", "right_plate"]);
  expect(existsSync("barbell.onnx")).toBe(true);
});

test("extend learns a joint from labels of only that joint, whose box is a point, and eval crops as it does", async () => {
  const model = await writeTrainableArmModel();
  const positions = range(4).map(getArmPosition);
  const data = writeTempFiles({
    [ANNOTATIONS]: {
      categories: [{ id: 1, name: "hand", keypoints: ["palm"] }],
      images: positions.map((_, id) => ({ id, file_name: `${id}.png` })),
      annotations: positions.map((x, id) => ({ image_id: id, category_id: 1, keypoints: [x + 20, 140, 2] })),
    },
  });
  for (const [id, x] of positions.entries()) await writeImage(join(data, "images", `${id}.png`), createArmScene([x]));
  const options = { data, steps: 60, batch: 4, holdOut: 0, schedule: { warmupSteps: 0 }, device: "cpu" };
  const run = await extend(model, { ...options, out: createTempDirectory() });
  expect(run.metrics.ap50).toBe(100);
  expect((await evaluate(run.model, { data })).metrics).toEqual(run.metrics);
  await expect(extend(writeArmModel(), { data })).rejects.toThrow(/ONNX file, which cannot be trained/);
});

test("prelabel replaces no file, and writes nothing for inputs with no person", async () => {
  const model = writeArmModel();
  const inputs = createTempDirectory();
  await writeImage(join(inputs, "empty.png"), createBlankImage(320, 192));
  await expect(prelabel(model, inputs, { out: inputs, detector })).rejects.toThrow(/is not empty/);
  const out = join(inputs, "out");
  await expect(prelabel(model, inputs, { out, detector })).rejects.toThrow(/no person was found/);
  await expect(prelabel(model, inputs, { out, addJoints: "LeftWrist" })).rejects.toThrow(/already has LeftWrist/);
  expect(readdirSync(inputs)).toEqual(["empty.png"]);
});
