import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { decodeVideo, loadModel } from "lissom/runtime";
import sharp from "sharp";
import { describe, expect, onTestFinished, test } from "vitest";
import { enroll, identify, predict } from "../../dist/api/index.js";
import { range, sum } from "../../src/core/math.js";
import { startServer } from "../../src/launcher/server.js";
import { readImage } from "../../src/media/images.js";
import { writeVideo } from "../../src/media/video-writer.js";
import {
  getActionExport,
  getGaitExport,
  getPoseExport,
  listSortedPaths,
  matchApproximately,
} from "../support/exported-models.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { createRgbFrame, encodeClip } from "../support/video.js";
import "../support/warm-engine.js";

const pose = await getPoseExport();
const gait = await getGaitExport();
const action = await getActionExport();
const matchUserError = (message) => ({ name: "UserError", message: expect.stringMatching(message) });

test.each([pose, gait, action])(
  "loadModel reports its progress, and warms up with one inference (%#)",
  async ({ onnx }) => {
    const bytes = readFileSync(onnx);
    const site = await startServer(new Map([["/model.onnx", async () => bytes]]), 0);
    onTestFinished(site.close);
    const events = [];
    const onInference = (elapsedMs) => events.push(elapsedMs > 0);
    await loadModel(`${site.url}model.onnx`, { warmUp: true, onProgress: (event) => events.push(event), onInference });
    expect(events.slice(-4)).toEqual([
      { stage: "download", loadedBytes: bytes.length, totalBytes: bytes.length },
      { stage: "initialize" },
      { stage: "warmUp" },
      true,
    ]);
  },
);

test("onInference excludes the time that concurrent calls wait for each other", async () => {
  const durations = [];
  const model = await loadModel(pose.onnx, { onInference: (elapsedMs) => durations.push(elapsedMs) });
  const image = createRgbFrame(8, 8, () => [0, 0, 0]);
  const startMs = performance.now();
  await Promise.all(range(20).map(() => model.estimate(image, { flip: false })));
  expect(durations).toHaveLength(20);
  expect(sum(durations)).toBeLessThan(performance.now() - startMs);
});

test("decodeVideo yields timed frames, and reports its progress", async () => {
  const video = encodeClip(range(10).map(() => createRgbFrame(16, 16, () => [0, 0, 0])));
  const fractions = [];
  const frames = await Array.fromAsync(decodeVideo(video, { frameRate: 10, onProgress: (x) => fractions.push(x) }));
  expect(frames).toMatchObject([0, 0.1, 0.2, 0.3].map((seconds) => ({ seconds, image: { width: 16 } })));
  expect(fractions).toEqual(matchApproximately([0, 0.25, 0.5, 0.75, 1]));
  await expect(decodeVideo(video, { frameRate: 0 }).next()).rejects.toMatchObject(matchUserError(/frameRate must/));
});

describe("PoseModel.estimate", async () => {
  const model = await loadModel(pose.onnx);
  const imagePath = join(pose.data, "images/test/1.jpg");
  const expected = await model.estimate(imagePath);

  test("matches predict on the native and WASM backends", async () => {
    const [{ people }] = (await predict(pose.model, imagePath, { detector: "none" })).results;
    expect(expected[0].keypoints).toEqual(matchApproximately(people[0].keypoints));
    const wasm = await loadModel(readFileSync(pose.onnx), { backend: "wasm", threads: 1 });
    expect([wasm.backend, await wasm.estimate(imagePath)]).toEqual(["wasm", matchApproximately(expected)]);
  });

  test("returns the same poses for a path, URL, buffer, blob, raw bytes, canvas and EXIF-rotated file", async () => {
    const { width, height, data } = await readImage(imagePath);
    const rgba = { width, height, data: new Uint8ClampedArray(await sharp(imagePath).ensureAlpha().raw().toBuffer()) };
    const canvas = { width, height, getContext: () => ({ getImageData: () => rgba }) };
    const rotated = await sharp(imagePath).rotate(-90).withMetadata({ orientation: 6 }).png().toBuffer();
    const bytes = readFileSync(imagePath);
    for (const image of [
      pathToFileURL(imagePath),
      bytes,
      new Blob([bytes]),
      { width, height, data },
      rgba,
      canvas,
      rotated,
    ]) {
      expect(await model.estimate(image)).toEqual(expected);
    }
  });

  test("returns one person for each box", async () => {
    const boxes = [10, 40].map((x) => ({ x, y: 5, width: 30, height: 60 }));
    const singleBoxResults = await Promise.all(boxes.map((box) => model.estimate(imagePath, { boxes: [box] })));
    expect(await model.estimate(imagePath, { boxes })).toEqual(matchApproximately(singleBoxResults.flat()));
    expect(await model.estimate(imagePath, { boxes: [] })).toEqual([]);
  });

  test("rejects an invalid image, and loadModel rejects a wrong task or file type", async () => {
    await expect(model.estimate({ width: 2, height: 2, data: new Float32Array(12) })).rejects.toMatchObject(
      matchUserError(/RGBA bytes/),
    );
    await expect(loadModel(gait.onnx, { task: "pose" })).rejects.toMatchObject(
      matchUserError(/gait\.onnx.*task is "gait", but "pose" is expected/),
    );
    await expect(loadModel(pose.model)).rejects.toMatchObject(matchUserError(/not an ONNX file.*lissom export/));
  });
});

describe("GaitModel", async () => {
  const model = await loadModel(gait.onnx);
  const [annSequence, bobSequence] = listSortedPaths(gait.data).map((directory) => join(directory, "walk-1/090"));

  test("embed matches predict, ignores blank frames, and rejects photographs", async () => {
    const [{ embedding }] = (await predict(gait.model, annSequence)).results;
    const blank = { width: 64, height: 64, data: new Uint8Array(64 * 64) };
    expect(await model.embed([blank, ...listSortedPaths(annSequence)])).toEqual(matchApproximately(embedding));
    await expect(model.embed([blank])).rejects.toMatchObject(matchUserError(/is blank/));
    await expect(model.embed(listSortedPaths(join(pose.data, "images/test")))).rejects.toMatchObject(
      matchUserError(/not silhouettes/),
    );
  });

  test("embed rejects with the reason of an aborted signal", async () => {
    await expect(model.embed(listSortedPaths(annSequence), { signal: AbortSignal.abort("enough") })).rejects.toBe(
      "enough",
    );
  });

  test("gallery identifies people from a file that enroll wrote, or from in-memory enrollments", async () => {
    const file = join(createTempDirectory(), "people.gallery");
    await enroll(gait.model, gait.data, { gallery: file });
    const [{ input, ...expected }] = (await identify(gait.model, bobSequence, { gallery: file })).results;
    const annEmbedding = await model.embed(listSortedPaths(annSequence));
    const bobEmbedding = await model.embed(listSortedPaths(bobSequence));
    expect((await model.gallery(file)).identify(bobEmbedding)).toEqual(matchApproximately(expected));
    await expect(model.gallery(readFileSync(file).subarray(0, -4))).rejects.toMatchObject(matchUserError(/corrupt/));
    await expect(model.gallery(gait.model)).rejects.toMatchObject(matchUserError(/a model, not a gallery/));
    await expect(model.gallery(gait.onnx)).rejects.toMatchObject(matchUserError(/not a gallery/));

    const memoryGallery = await model.gallery();
    expect(memoryGallery.identify(annEmbedding).person).toBe(null);
    memoryGallery.enroll("Ann", annEmbedding);
    expect(
      [annEmbedding, bobEmbedding].map((embedding) => memoryGallery.identify(embedding, { threshold: 0 }).person),
    ).toEqual(["Ann", null]);
  });

  test("a gallery merges a file, removes a person, and is saved in the command line's format", async () => {
    const file = join(createTempDirectory(), "people.gallery");
    const annEmbedding = await model.embed(listSortedPaths(annSequence));
    const gallery = await model.gallery();
    writeFileSync(file, gallery.toBytes());
    await enroll(gait.onnx, bobSequence, { gallery: file, name: "Bob" });
    gallery.enroll("Zoe\u0308", annEmbedding);
    for (const _ of range(2)) await gallery.merge(file);
    expect(gallery.people).toEqual(["Bob", "Zoë"].map((person) => ({ person, walks: 1 })));

    writeFileSync(file, gallery.toBytes());
    const { results } = await identify(gait.onnx, annSequence, { gallery: file });
    expect(results[0].candidates).toEqual(matchApproximately(gallery.identify(annEmbedding).candidates));
    expect([gallery.remove("Zoe\u0308"), gallery.remove("Zoë")]).toEqual([true, false]);
    expect((await model.gallery(gallery.toBytes())).people).toEqual([{ person: "Bob", walks: 1 }]);
    expect(() => gallery.enroll(" ", annEmbedding)).toThrow(/name is empty/);
  });
});

describe("ActionModel.classify", async () => {
  const model = await loadModel(action.onnx);
  const [directory] = listSortedPaths(listSortedPaths(join(action.data, "test"))[0]);
  const frames = listSortedPaths(directory);

  test("matches predict for frames and for a video", async () => {
    const video = join(createTempDirectory(), "clip.mp4");
    await writeVideo(video, await Promise.all(frames.map(readImage)), 25);
    const { results } = await predict(action.model, [directory, video]);
    const [expectedForFrames, expectedForVideo] = results.map(({ input, ...activity }) => matchApproximately(activity));
    expect(await model.classify(frames)).toEqual(expectedForFrames);
    expect([await model.classify(video), await model.classify(readFileSync(video))]).toEqual([
      expectedForVideo,
      expectedForVideo,
    ]);
  });

  test("resamples frames to the model's frame rate, without decoding dropped ones", async () => {
    const doubled = frames.flatMap((frame) => [frame, "never read.png"]);
    const frameRate = 2 * model.card.input.frameRate;
    expect(await model.classify(doubled, { frameRate })).toEqual(await model.classify(frames));
    await expect(model.classify([])).rejects.toMatchObject(matchUserError(/no frames/));
  });

  test("classifyWindows yields results while an endless source is still producing frames", async () => {
    const { input } = model.card;
    const span = input.frames * input.stride;
    let frameCount = 0;
    function* generateFrames() {
      for (;;) yield frames[frameCount++ % frames.length];
    }
    const windows = model.classifyWindows(generateFrames(), { interval: 2 / input.frameRate });
    const { classes, timeline } = await model.classify(range(span).map((index) => frames[index % frames.length]));
    expect((await windows.next()).value).toEqual({ ...timeline[0], classes });
    expect(frameCount).toBe(span);
    expect((await windows.next()).value.start).toBe(2 / input.frameRate);
    expect(frameCount).toBe(span + 2);
    await expect(model.classify(frames, { interval: 0 })).rejects.toMatchObject(matchUserError(/interval must be/));
  });

  test("classifyWindows resamples timestamped frames, and skips a long gap", async () => {
    const { input } = model.card;
    const duration = (input.frames * input.stride) / input.frameRate;
    const createBurst = (start) =>
      range(3 * input.frames * input.stride - 2).map((index) => ({
        image: frames[0],
        seconds: start + index / (3 * input.frameRate),
      }));
    const windows = await Array.fromAsync(model.classifyWindows([...createBurst(5), ...createBurst(3600)]));
    expect(windows.map(({ start, end }) => [start, end])).toEqual(
      [5, 3600].map((start) => [expect.closeTo(start), expect.closeTo(start + duration)]),
    );
  });
});
