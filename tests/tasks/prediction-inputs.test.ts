import { copyFileSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { IMAGENET_NORMALIZATION } from "../../src/core/card.js";
import { writeImage } from "../../src/media/images.js";
import { readTimedFrames } from "../../src/media/video-reader.js";
import { SKELETONS } from "../../src/runtime/pose/skeleton.js";
import { PoseTracker } from "../../src/runtime/pose/tracker.js";
import { listVideoSources } from "../../src/tasks/action/datasets/decoding.js";
import { listPredictionPaths } from "../../src/tasks/gait/predict/inputs.js";
import { extractPersonCrops } from "../../src/tasks/pose/datasets/unlabelled-crops.js";
import { listPredictionInputs } from "../../src/tasks/pose/predict/inputs.js";
import { predictPoseInputs } from "../../src/tasks/pose/predict/predict-job.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { createRgbFrame, encodeClip } from "../support/video.js";

const frame = createRgbFrame(32, 32, () => [90, 90, 90]);

/** Creates a directory of empty files. */
function createFiles(names) {
  const directory = createTempDirectory();
  for (const name of names) {
    mkdirSync(dirname(join(directory, name)), { recursive: true });
    writeFileSync(join(directory, name), "");
  }
  return directory;
}

const listPosePaths = listPredictionInputs;
const listActionPaths = async (input, notify) => (await listVideoSources([input], notify)).map(({ path }) => path);
const listGaitPaths = (input, notify) => listPredictionPaths([input], notify);

test.each([
  ["pose", listPosePaths, ["a.mp4", "b.mov", "thumbnail.jpg", "walk/1.png"], /2 files \(.rmvb, .txt\)/],
  ["action", listActionPaths, ["a.mp4", "b.mov", "walk"], /3 files \(.rmvb, .jpg, .txt\)/],
  ["gait", listGaitPaths, ["a.mp4", "b.mov", "walk"], /3 files \(.rmvb, .jpg, .txt\)/],
])("each file in a directory is an input for %s, or is logged", async (_, listPaths, expectedNames, message) => {
  const directory = createFiles(["a.mp4", "b.mov", "c.rmvb", "thumbnail.jpg", "walk/1.png", "walk/a.txt", ".DS_Store"]);
  const notify = vi.fn();
  expect((await listPaths(`${directory}/`, notify)).map((path) => relative(directory, path))).toEqual(expectedNames);
  expect(notify.mock.calls).toEqual([[{ type: "note", text: expect.stringMatching(message) }]]);
});

test("a thumbnail beside videos is not a gait sequence", async () => {
  const directory = createFiles(["a.mp4", "b.mp4", "thumbnail.jpg"]);
  const notify = vi.fn();
  expect(await listGaitPaths(`${directory}/`, notify)).toEqual(["a.mp4", "b.mp4"].map((name) => join(directory, name)));
  expect(notify.mock.calls[0][0].text).toMatch(/skipped 1 file.*thumbnail.jpg/);
});

test.each([
  [undefined, ["a.png"]],
  [true, ["a.png", "drawn/a.png"]],
])("with legacyConventions %s, the unlabelled images are %j", async (legacyConventions, expectedNames) => {
  const directory = createTempDirectory();
  await writeImage(join(directory, "a.png"), frame);
  await writeImage(
    join(directory, "drawn/a.png"),
    createRgbFrame(32, 32, () => [200, 0, 0]),
    { drawing: true },
  );
  const recipe = { detector: "none", legacyConventions };
  const { crops } = await extractPersonCrops([directory], recipe, frame, undefined, { teachers: [], notify: () => {} });
  expect(crops.map(({ image }) => relative(directory, image))).toEqual(expectedNames);
});

describe("predictPoseInputs", () => {
  const skeleton = SKELETONS.mpii;
  const card = { task: "pose", input: { width: 16, height: 16, ...IMAGENET_NORMALIZATION }, skeleton };
  const run = async ({ shape: [batchSize] }) => ({
    shape: [batchSize, 16, 4, 4],
    data: new Float32Array(batchSize * 16 * 4 * 4),
  });
  const context = { hardware: { device: "cpu" }, notify: () => {} };
  const predict = (input, options) =>
    predictPoseInputs({ card, run }, { model: "model.onnx", inputs: [input], detector: "none", ...options }, context);

  /** Five frames at 25 per second, then three at 5 per second. */
  const times = [0, 0.04, 0.08, 0.12, 0.16, 0.2, 0.4, 0.6];
  const createVideo = (name) =>
    encodeClip(Array(8).fill(frame), { name, options: "-vf setpts='if(lt(N,5),N,5*(N-4))' -fps_mode passthrough" });

  test.each(["irregular.mp4", "irregular.mts"])("tracks, reports and draws %s at its timestamps", async (name) => {
    const next = vi.spyOn(PoseTracker.prototype, "next");
    onTestFinished(() => next.mockRestore());
    const draw = join(createTempDirectory(), "overlay.mp4");
    const boxes = times.map((_, frame) => ({ frame, x: 2, y: 2, width: 8, height: 8 }));
    const [{ people }] = await predict(createVideo(name), { draw, boxes });
    expect(people.map(({ time }) => time)).toEqual(times);
    expect(next.mock.calls.map(([, time]) => time)).toEqual(times);
    expect(await Array.fromAsync(readTimedFrames(draw), ({ time }) => time)).toEqual(times);
  });

  test("does not read earlier overlays in an input directory", async () => {
    const directory = createTempDirectory();
    await writeImage(join(directory, "a.jpg"), frame);
    copyFileSync(createVideo("b.mp4"), join(directory, "b.mp4"));
    await predict(directory, { draw: join(directory, "drawn"), detector: undefined, boxes: [] });
    expect(readdirSync(join(directory, "drawn"))).toEqual(["a.jpg", "b.mp4"]);
    const notify = vi.fn();
    expect(await listPosePaths(directory, notify)).toEqual(["a.jpg", "b.mp4"].map((name) => join(directory, name)));
    expect(notify.mock.calls[0][0].text).toMatch(/skipped 2 files.*--draw/);
  });

  test.each([
    [{ coco: "a.png/results.json" }, /results.json: a component of this path is a file/],
    [{ draw: "a.png/drawn" }, /a component of this path is a file/],
    [{ coco: "." }, /this is a directory/],
    [{ coco: "x".repeat(250) }, /name is too long/],
    [{ coco: "a.png" }, /--coco would replace .*a.png/],
    [{ coco: "link/a.png" }, /--coco would replace .*a.png/],
    [{ coco: "model.onnx", model: "model.onnx" }, /--coco would replace .*model.onnx/],
    [{ coco: "labels.json", boxes: "labels.json" }, /--coco would replace .*labels.json/],
    [{ csv: "link/a.png" }, /--csv would replace .*a.png/],
    [{ csv: "out", coco: "out" }, /--csv would replace .*out/],
    [{ coco: "b.png", draw: "b.png" }, /--coco would replace .*b.png/],
  ])("rejects invalid output paths before inference %#", async (names, message) => {
    const directory = createFiles(["a.png", "model.onnx"]);
    writeFileSync(join(directory, "labels.json"), "{}");
    symlinkSync(directory, join(directory, "link"));
    const options = Object.fromEntries(Object.entries(names).map(([key, name]) => [key, join(directory, name)]));
    await expect(predict(join(directory, "a.png"), options)).rejects.toThrow(message);
    expect(readdirSync(directory)).toEqual(["a.png", "labels.json", "link", "model.onnx"]);
    expect(readFileSync(join(directory, "a.png"), "utf8")).toBe("");
  });
});
