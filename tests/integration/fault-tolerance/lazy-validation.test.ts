import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { resume, train } from "../../../dist/api/index.js";
import { sum } from "../../../src/core/math.js";
import { sampleSubset } from "../../../src/data/sampling.js";
import { spawnFfmpeg } from "../../../src/media/ffmpeg.js";
import { writeSyntheticActionDataset } from "../../../src/tasks/action/demo/synthetic.js";
import { isLargeDataset } from "../../../src/tasks/action/validation.js";
import { readLog } from "../../support/cli.js";
import { getFixturePath } from "../../support/released-fixtures.js";
import { computeWeightDigest } from "../../support/runs.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import "../../support/warm-engine.js";

const data = createTempDirectory();
await writeSyntheticActionDataset(data, { train: 24, validation: 2, test: 0 }, { size: 16, frames: 2 });
const listClips = (split) =>
  readdirSync(join(data, split))
    .sort()
    .flatMap((label) => readdirSync(join(data, split, label)).map((clip) => join(data, split, label, clip)))
    .sort(new Intl.Collator("en", { numeric: true }).compare);
const createTrainOptions = (overrides) => ({
  data,
  model: getFixturePath("action/network.ts"),
  size: 16,
  frames: 2,
  batch: 2,
  steps: 12,
  device: "cpu",
  validateEvery: 12,
  readFirst: false,
  out: createTempDirectory(),
  ...overrides,
});

/** Corrupts one frame of `clip` until the test ends, and returns a function that restores it earlier. */
function corruptClip(clip) {
  const framePath = join(clip, "1.jpg");
  const originalBytes = readFileSync(framePath);
  writeFileSync(framePath, "not an image");
  const restoreClip = () => writeFileSync(framePath, originalBytes);
  onTestFinished(restoreClip);
  return restoreClip;
}

test("isLargeDataset is true for Kinetics and false for UCF101", () => {
  expect([240_000, 13_320].map(isLargeDataset)).toEqual([true, false]);
});

test("lazy decoding through a small frame cache gives the same weights as eager decoding", async () => {
  const cacheDirectory = join(process.env.LISSOM_CACHE, "frames");
  const eagerRun = await train("action", createTrainOptions({ readFirst: true }));
  rmSync(cacheDirectory, { recursive: true });
  vi.stubEnv("LISSOM_CACHE_GB", "1e-5");
  onTestFinished(() => vi.unstubAllEnvs());
  const lazyRun = await train("action", createTrainOptions());
  expect(await computeWeightDigest(lazyRun.model)).toBe(await computeWeightDigest(eagerRun.model));
  const cachedBytes = sum(readdirSync(cacheDirectory).map((name) => statSync(join(cacheDirectory, name)).size));
  expect([cachedBytes > 0, cachedBytes <= 1e4]).toEqual([true, true]);
});

test("a corrupt clip stops the run after a checkpoint, and resume skips it unless it is evaluation data", async () => {
  const clips = listClips("train");
  const corruptClipPath = clips.find((clip) => !sampleSubset(clips, 16).includes(clip));
  corruptClip(corruptClipPath);
  const skippingRun = await train("action", createTrainOptions({ skipUnreadable: true }));
  const out = createTempDirectory();
  await expect(train("action", createTrainOptions({ out }))).rejects.toThrow(
    new RegExp(`${corruptClipPath}.*resume with --skip-unreadable`),
  );
  expect(readLog(out).at(-1).step).toBeGreaterThan(0);

  const restoreClip = corruptClip(listClips("val")[0]);
  await expect(resume(out, { skipUnreadable: true })).rejects.toThrow(
    /1 of 2 clips.*evaluation files cannot be skipped/,
  );
  restoreClip();
  expect(await computeWeightDigest((await resume(out)).model)).toBe(await computeWeightDigest(skippingRun.model));
});

test.each(["SIGTERM", "SIGKILL"])("ffmpeg killed by %s is not reported as an unreadable file", async (signal) => {
  const ffmpeg = spawnFfmpeg("ffmpeg", ["-f", "lavfi", "-i", "testsrc", "-f", "rawvideo", "pipe:1"]);
  await once(ffmpeg.output, "data");
  const ffmpegPid = execFileSync("pgrep", ["-P", `${process.pid}`, "-x", "ffmpeg"], { encoding: "utf8" });
  process.kill(Number(ffmpegPid), signal);
  await expect(ffmpeg.succeeded).rejects.toMatchObject({ name: "Error", message: "ffmpeg was stopped by a signal." });
});
