import { readFileSync } from "node:fs";
import { join } from "node:path";
import { loadModel } from "lissom/runtime";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { range } from "../../src/core/math.js";
import { writeVideo } from "../../src/media/video-writer.js";
import { CHROMIUM, launchChromium } from "../support/chromium.js";
import { writeArmModel, writeGaitEnergyModel, writeHumanSegModel } from "../support/onnx-networks.js";
import { openServedPage } from "../support/page.js";
import { createCurlFrames, createTiledBackground, drawWalkingPerson } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeClip, runFfmpeg } from "../support/video.js";

describe.skipIf(!CHROMIUM)("in Chromium, the page", () => {
  const walkFrames = range(100).map((index) => drawWalkingPerson(createTiledBackground(), 15 + 1.3 * index, index));
  let browser;
  beforeAll(async () => {
    const options = "-c:v wrapped_avframe -pix_fmt yuv420p";
    browser = await launchChromium({ cameraPath: encodeClip(walkFrames, { name: "camera.y4m", options }) });
  });
  afterAll(() => browser.close());

  test("counts and plots repetitions in a video, and reports ignored and truncated files", async () => {
    const video = join(createTempDirectory(), "curls.mp4");
    const frames = range(4)
      .flatMap(() => createCurlFrames({ upperArmLength: 70, forearmLength: 20 }))
      .filter((_, index) => index % 4 === 0);
    await writeVideo(video, frames, 8);
    const page = await openServedPage(browser, writeArmModel());
    const bytes = readFileSync(video);
    const notes = { name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from("") };
    await page.setInputFiles("#files", [notes, { name: "curls.mp4", mimeType: "video/mp4", buffer: bytes }]);
    await page.getByText("Ignored notes.txt").waitFor();
    // Playback drops frames on a busy machine, so the test steps through them.
    await page.evaluate(async (frameCount) => {
      while (video.currentTime < 0.5) await new Promise(requestAnimationFrame);
      video.pause();
      for (let index = 0; index < frameCount; index++) {
        video.currentTime = (index + 0.5) / 8;
        await new Promise((resolve) => video.addEventListener("seeked", resolve, { once: true }));
        for (const _ of [0, 1]) await new Promise(requestAnimationFrame);
      }
      video.currentTime = video.duration;
    }, frames.length);
    await page.locator(".count", { hasText: "4" }).waitFor();
    expect(await page.getAttribute(".line", "d")).toMatch(/^M[\d. ]+L/);
    expect(await page.textContent(".summary")).toMatch(/Last repetition: .* from \d+° to \d+°/);

    const faststartBytes = readFileSync(runFfmpeg(`-i ${video} -t 2 -c copy -movflags faststart`, "short.mp4"));
    await page.setInputFiles("#files", {
      name: "cut.mp4",
      mimeType: "video/mp4",
      buffer: faststartBytes.subarray(0, -300),
    });
    await page.getByText(/cut.mp4: playback failed after/).waitFor();
  });

  test("enrolls from the camera, and keeps, merges, removes and saves people", async () => {
    const modelPath = writeGaitEnergyModel();
    const model = await loadModel(modelPath);
    const otherGallery = await model.gallery();
    otherGallery.enroll("Bob", await model.embed(walkFrames, { footage: true }));
    const page = await openServedPage(browser, modelPath);
    const listPeople = () => page.locator(".person").allTextContents();
    await page.getByText("Start camera").click();
    await page.fill("[name=person]", "Ann");
    await page.getByRole("button", { name: "Enroll" }).click();
    await page.evaluate('video.srcObject.getTracks()[0].dispatchEvent(new Event("ended"))');
    await page.getByText("The camera stopped").waitFor();
    expect([await page.textContent("#camera"), await page.isDisabled("[type=submit]")]).toEqual(["Start camera", true]);

    page.on("dialog", (dialog) => dialog.accept());
    await page.reload();
    const buffer = Buffer.from(otherGallery.toBytes());
    await page.locator(".status", { hasText: "Ready." }).waitFor();
    await page.setInputFiles("[name=gallery]", { name: "bob.gallery", mimeType: "", buffer });
    await page.getByText("bob.gallery is open, and merged").waitFor();
    expect(await listPeople()).toEqual(["Ann", "Bob"]);
    await page.getByLabel("Remove Bob").click();
    const [download] = await Promise.all([page.waitForEvent("download"), page.click(".save")]);
    expect((await model.gallery(await download.path())).people).toEqual([{ person: "Ann", walks: 1 }]);
  });

  test("segments a video from a moving camera, and disables Enroll after a refused file", async () => {
    const video = join(createTempDirectory(), "pan.mp4");
    await writeVideo(
      video,
      range(14).map((index) => drawWalkingPerson(createTiledBackground(3 * index), 80, index)),
      25,
    );
    const page = await openServedPage(browser, writeGaitEnergyModel(), "", { segmenter: writeHumanSegModel() });
    await page.setInputFiles("#files", video);
    await page.getByText("Gait sequence from pan.mp4").waitFor();
    expect(await page.isEnabled("[type=submit]")).toBe(true);
    await page.setInputFiles("#files", { name: "notes.mp4", mimeType: "video/mp4", buffer: Buffer.from("no video") });
    await page.getByText("notes.mp4: this browser cannot decode it").waitFor();
    expect(await page.isEnabled("[type=submit]")).toBe(false);
  });
});
