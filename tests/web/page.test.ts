import { spawn } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, cpSync, globSync, readFileSync, writeFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import { loadDetector, loadModel } from "lissom/runtime";
import sharp from "sharp";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { enroll, serve, train } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { readImage } from "../../src/media/images.js";
import { writeVideo } from "../../src/media/video-writer.js";
import { toOnnx } from "../../src/onnx/export/writer.js";
import { openModel } from "../../src/tasks/model-loading.js";
import { CHROMIUM, launchChromium } from "../support/chromium.js";
import { runCli } from "../support/cli.js";
import {
  getActionExport,
  getGaitExport,
  getPoseExport,
  listSortedPaths,
  matchApproximately,
} from "../support/exported-models.js";
import { writeArmModel, writeYoloxModel } from "../support/onnx-networks.js";
import { openServedPage, readResultJson } from "../support/page.js";
import { createArmScene } from "../support/scenes.js";
import { getSharedPath, hasSharedData } from "../support/shared.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeClip } from "../support/video.js";
import "../support/warm-engine.js";

const pose = await getPoseExport();
const gait = await getGaitExport();
const action = await getActionExport();
const MARKUP = "<img src=x onerror=alert(1)>";

describe("serve", () => {
  test("serves only the page and the models, and only to loopback host names", async () => {
    const cliPath = join(import.meta.dirname, "../../dist/cli/main.js");
    const server = spawn(process.execPath, [cliPath, "serve", pose.onnx, "--json"]);
    onTestFinished(() => void server.kill());
    const url = new URL(JSON.parse((await once(server.stdout, "data"))[0]).url);
    const getStatusCode = async (options) =>
      (await once(request(url, options).end(), "response"))[0].resume().statusCode;

    expect(url.hostname).toBe("127.0.0.1");
    const {
      models: [model],
    } = await (await fetch(new URL("models.json", url))).json();
    expect(
      Buffer.from(await (await fetch(new URL(model.url, url))).arrayBuffer()).equals(readFileSync(pose.onnx)),
    ).toBe(true);
    expect(await getStatusCode({ headers: { host: `localhost:${url.port}` } })).toBe(200);
    expect(await getStatusCode({ headers: { host: `localhost.example:${url.port}` } })).toBe(403);
    expect(await getStatusCode({ method: "POST" })).toBe(405);
    for (const path of ["/../../package.json", "/models/1.onnx", "/models/../model.safetensors", pose.onnx, "/%"]) {
      expect(await getStatusCode({ path })).toBe(404);
    }
    await expect(serve(pose.onnx, { port: Number(url.port) })).rejects.toThrow(/is in use/);
  });

  test("exports a .safetensors model before serving it", async () => {
    const site = await serve(pose.model);
    onTestFinished(site.close);
    expect((await loadModel(`${site.url}models/0.onnx`)).card.metrics).toEqual(pose.metrics);
  });

  test("fails to start if a file is not a model", () => {
    const file = join(createTempDirectory(), "empty.onnx");
    writeFileSync(file, "");
    const { status, stderr } = runCli(["serve", pose.onnx, file]);
    expect([status, stderr]).toEqual([2, expect.stringContaining(`${file}: this is not an ONNX file`)]);
  });
});

describe.skipIf(!CHROMIUM)("in Chromium, the page", () => {
  let browser;
  beforeAll(async () => {
    browser = await launchChromium();
  });
  afterAll(() => browser.close());

  test.each([
    ["WASM", ""],
    ["WebGPU", "?backend=webgpu"],
  ])("matches Node's keypoints for an EXIF-rotated image, on %s", async (backend, query) => {
    const imagePath = join(createTempDirectory(), "rotated.jpg");
    await sharp(join(pose.data, "images/test/1.jpg")).rotate(-90).withMetadata({ orientation: 6 }).toFile(imagePath);
    const page = await openServedPage(browser, pose.onnx, query);
    await page.setInputFiles("#files", imagePath);
    expect(await readResultJson(page)).toEqual(
      matchApproximately(await (await loadModel(pose.onnx)).estimate(imagePath)),
    );
    expect(await page.textContent(".backend")).toBe(backend);

    // Dragging the photo over the page does not make it a new input.
    await page.dragAndDrop("#image", "h1");
    expect(await page.isVisible("#image")).toBe(true);
    expect(await page.isVisible("summary")).toBe(true);
  });

  test("estimates several poses with a detector", async () => {
    const imagePath = join(createTempDirectory(), "two.png");
    const detector = writeYoloxModel();
    const markers = [160, 480].map((x) => `<rect x="${x}" y="320" width="16" height="16" fill="#ff9900"/>`);
    await sharp(Buffer.from(`<svg width="640" height="640">${markers.join("")}</svg>`))
      .flatten()
      .toFile(imagePath);
    const page = await openServedPage(browser, pose.onnx, "", { detector });
    await page.setInputFiles("#files", imagePath);
    const expected = await (await loadModel(pose.onnx)).estimate(imagePath, { detector: await loadDetector(detector) });
    expect(expected).toHaveLength(2);
    expect((await readResultJson(page)).map(({ box }) => box)).toEqual(
      matchApproximately(expected.map(({ box }) => box)),
    );
  });

  test("identifies a gait sequence as Node does, and escapes markup in names", async () => {
    const gallery = join(createTempDirectory(), "people.gallery");
    const markupModelPath = join(createTempDirectory(), `${MARKUP}.onnx`);
    const [sequence, otherSequence] = listSortedPaths(gait.data).map((directory) => join(directory, "walk-1/090"));
    await enroll(gait.model, otherSequence, { gallery, name: MARKUP });
    copyFileSync(gait.onnx, markupModelPath);
    const page = await openServedPage(browser, markupModelPath);
    await page.setInputFiles("[name=gallery]", gallery);
    await page.getByText("people.gallery is open").waitFor();
    await page.setInputFiles("#files", listSortedPaths(sequence).reverse());

    const model = await loadModel(gait.onnx);
    const embedding = await model.embed(listSortedPaths(sequence));
    expect(await readResultJson(page)).toEqual(
      matchApproximately({ ...(await model.gallery(gallery)).identify(embedding), embedding }),
    );
    await page.fill("[name=person]", "Ann");
    await page.getByRole("button", { name: "Enroll" }).click();
    expect(await page.locator(".panel h2, .name, .caption, .person").allTextContents()).toEqual([
      "Ann",
      `${MARKUP}.onnx`,
      ...["Ann", MARKUP],
      ...[MARKUP, "Ann"],
    ]);
  });

  test("classifies frames and a video as Node does", async () => {
    const frames = listSortedPaths(listSortedPaths(listSortedPaths(join(action.data, "test"))[0])[0]);
    const video = join(createTempDirectory(), "clip.mp4");
    await writeVideo(video, await Promise.all(frames.map(readImage)), 25);
    const page = await openServedPage(browser, action.onnx);
    const model = await loadModel(action.onnx);
    await page.setInputFiles("#files", frames);
    expect(await readResultJson(page)).toEqual(matchApproximately(await model.classify(frames)));

    await page.setInputFiles("#files", video);
    const actual = await readResultJson(page);
    const expected = await model.classify(video);
    const summarizeActivity = ({ classes, timeline }) => [
      Object.fromEntries(classes.map(({ name, score }) => [name, score])),
      timeline.map(({ end }) => end),
    ];
    // Chromium and ffmpeg round colors differently.
    expect(summarizeActivity(actual)).toEqual(matchApproximately(summarizeActivity(expected), 2));
    expect(await page.locator(".segments span").allTextContents()).toEqual(
      actual.timeline
        .map(({ name, unknown }) => (unknown ? "unknown" : name))
        .filter((name, index, names) => name !== names[index - 1]),
    );
  });

  test.skipIf(!hasSharedData)("finds the people in a photograph with YOLOX-Nano, as Node does", async () => {
    const detector = getSharedPath("data/pose/yolox-nano.onnx");
    // A PNG gives both sides the same pixels, whatever their JPEG decoders.
    const imagePath = join(createTempDirectory(), "people.png");
    await sharp(globSync(getSharedPath("data/pose/coco-sample/**/*197388.jpg"))[0]).toFile(imagePath);
    const page = await openServedPage(browser, pose.onnx, "", { detector });
    await page.setInputFiles("#files", imagePath);
    const expected = await (await loadModel(pose.onnx)).estimate(imagePath, { detector: await loadDetector(detector) });
    expect(expected).toHaveLength(5);
    expect((await readResultJson(page)).map(({ box }) => box)).toEqual(
      matchApproximately(
        expected.map(({ box }) => box),
        0,
      ),
    );
  });

  test("runs a keypoint action model beside its pose model, which serve requires", async () => {
    const poseModel = writeArmModel();
    const createFrames = (startX, speed) => range(6).map((time) => createArmScene([startX + speed * time]));
    const data = createTempDirectory();
    for (const [label, speed] of Object.entries({ approach: 8, retreat: -8 })) {
      for (const [index, split] of ["train", "train", "val"].entries()) {
        cpSync(
          encodeClip(createFrames(140 + 20 * index, speed), { rate: 8 }),
          join(data, split, label, `${label}${index}.mp4`),
        );
      }
    }
    const clip = join(createTempDirectory(), "clip.mp4");
    await writeVideo(clip, createFrames(150, 8), 6);
    const recipe = { model: "tcn-w16", frames: 6, batch: 4, steps: 1, device: "cpu" };
    const run = await train("action", { ...recipe, poseModel, data, out: createTempDirectory() });
    const actionModel = join(createTempDirectory(), "action.onnx");
    writeFileSync(actionModel, toOnnx(await openModel(run.model)));
    await expect(serve([actionModel, gait.onnx])).rejects.toThrow(/action.onnx: .* Serve that pose model beside it/);

    const page = await openServedPage(browser, [actionModel, poseModel]);
    await page.setInputFiles("#files", clip);
    const { timeline } = await readResultJson(page, ".action");
    const expected = await (await loadModel(actionModel, { poseModel: await loadModel(poseModel) })).classify(clip);
    expect(timeline).toMatchObject(expected.timeline.map(({ start, end }) => ({ start, end })));
  });

  test("runs all three tasks on the camera, and reports a file that it cannot decode", async () => {
    const page = await openServedPage(browser, [pose.onnx, gait.onnx, action.onnx]);
    await page.getByText("Start camera").click();
    await page.locator(".pose .frame-rate", { hasText: /\d/ }).waitFor();
    await page.locator(".action .status", { hasText: "In the last" }).waitFor();
    await page.locator(".gait .status", { hasText: "walk across" }).waitFor();
    await page.setInputFiles("#files", { name: "notes.mp4", mimeType: "video/mp4", buffer: Buffer.from("no video") });
    await page.getByText("notes.mp4: this browser cannot decode it").waitFor();
    expect([await page.textContent("#camera"), ...(await page.locator(".status").allTextContents())]).toEqual([
      "Start camera",
      "Ready.",
      "Ready.",
      "Ready.",
    ]);
  });
});
