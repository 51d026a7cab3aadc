import { readFileSync, writeFileSync } from "node:fs";
import { expect, onTestFinished, test, vi } from "vitest";
import { createActionCard } from "../../../dist/tasks/action/defaults.js";
import { ClipLoader } from "../../../dist/tasks/action/loader.js";
import { runFfmpeg } from "../../support/video.js";

test.each([1, 8, 10_000])(
  "ClipLoader loads a full-length center clip from a video of %i frames",
  async (frameCount) => {
    const { input } = createActionCard("edgenet-w16", [], { size: { width: 8, height: 8 }, shortSide: 8, frames: 16 });
    const brightCenterFilter = `geq=lum='if(between(N,${frameCount / 2 - 9},${frameCount / 2 + 8}),235,16)':cb=128:cr=128`;
    const path = runFfmpeg(
      `-f lavfi -i color=s=8x8 -vf ${brightCenterFilter} -frames:v ${frameCount} -c:v ffv1`,
      "clip.mkv",
    );
    await using loader = new ClipLoader("cpu");
    const { shape, data } = await loader.loadClip({ path }, input);
    expect([(await loader.preload({ path }, input)).frameCount, shape]).toEqual([frameCount, [16, 8, 8, 3]]);
    expect(Math.min(...data)).toBeGreaterThan(250);
  },
);

test("ClipLoader does not hold a video of 10,000 frames in memory", async () => {
  const { input } = createActionCard("edgenet-w16", [], { size: { width: 8, height: 8 }, shortSide: 128, frames: 2 });
  const path = runFfmpeg("-f lavfi -i color=s=128x128:r=1/4:d=400 -c:v ffv1", "slides.mkv");
  vi.stubEnv("LISSOM_CACHE_GB", "0");
  onTestFinished(() => vi.unstubAllEnvs());
  const initialMaxRss = process.resourceUsage().maxRSS;
  expect((await new ClipLoader("cpu").preload({ path }, input)).frameCount).toBe(10_000);
  expect(1024 * (process.resourceUsage().maxRSS - initialMaxRss)).toBeLessThan((10_000 * 128 * 128 * 3) / 2);
});

test.each([
  ["at 60 frames per second", 60, 0],
  ["whose header claims two frames more than it has", 25, 2],
])("ClipLoader resamples one second of video %s to the model's 25 frames", async (_, frameRate, extraFrameCount) => {
  const { input } = createActionCard("edgenet-w16", [], { size: { width: 8, height: 8 }, shortSide: 8, frames: 16 });
  const path = runFfmpeg(`-f lavfi -i testsrc=s=16x16:r=${frameRate}:d=1 -c:v mpeg4`, "clip.avi");
  const bytes = readFileSync(path);
  for (const offset of [bytes.indexOf("avih") + 24, bytes.indexOf("strh") + 40]) {
    expect(bytes.readUInt32LE(offset)).toBe(frameRate);
    bytes.writeUInt32LE(frameRate + extraFrameCount, offset);
  }
  writeFileSync(path, bytes);
  expect((await new ClipLoader("cpu").preload({ path }, input)).frameCount).toBe(25);
});
