import { readFileSync } from "node:fs";
import { basename } from "node:path";
import { loadModel } from "lissom/runtime";
import { expect, onTestFinished, test } from "vitest";
import { serve } from "../../dist/api/index.js";
import { range } from "../../src/core/math.js";
import { FIREFOX, openInFirefox } from "../support/firefox.js";
import { writeArmModel, writeGaitEnergyModel } from "../support/onnx-networks.js";
import { createCurlFrames, createTiledBackground, drawWalkingPerson } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeClip } from "../support/video.js";

/** Runs in the page. */
function selectFile(name, type, base64) {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.fromBase64(base64)], name, { type }));
  Object.assign(document.querySelector("#files"), { files: transfer.files }).dispatchEvent(new Event("change"));
}

test.skipIf(!FIREFOX)("in Firefox, the page runs on an image, a video and the camera", async () => {
  const poseModel = writeArmModel();
  const site = await serve([poseModel, writeGaitEnergyModel()]);
  const page = await openInFirefox(site.url, createTempDirectory());
  onTestFinished(() => page.close().then(site.close));
  const openFile = (path, type) => page.evaluate(selectFile, basename(path), type, readFileSync(path, "base64"));
  const pollText = (selector) =>
    expect.poll(() => page.evaluate((query) => document.querySelector(query)?.textContent, selector), {
      timeout: 120_000,
    });

  const image = encodeClip(createCurlFrames().slice(10, 11), { name: "arm.png", options: "-c:v png" });
  const [{ angles }] = await (await loadModel(poseModel)).estimate(image);
  await openFile(image, "image/png");
  await pollText(".pose .value").toBe(`${angles.left_elbow.toFixed(0)}°`);

  const frames = range(18).map((index) => drawWalkingPerson(createTiledBackground(), 20 + 5 * index, index));
  await openFile(encodeClip(frames, { name: "walk.webm", options: "-c:v libvpx-vp9 -pix_fmt yuv420p" }), "video/webm");
  await pollText(".gait .status").toContain("Gait sequence from walk.webm");

  await page.evaluate(() => document.querySelector("#camera").click());
  await pollText("#camera").toBe("Stop camera");
  await pollText(".pose .latency").toMatch(/\d/);
});
