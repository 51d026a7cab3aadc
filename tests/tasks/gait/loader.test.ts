import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, it, vi } from "vitest";
import { SequenceLoader } from "../../../dist/tasks/gait/loader.js";
import { range } from "../../../src/core/math.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import {
  BLANK_FRAME,
  createStrideKeypoints,
  drawFrame,
  drawTestSilhouette,
  pickleFrames,
  writeImageSequence,
  writeTestFile,
} from "./sequence-fixtures.js";

const FULL_AUGMENTATION = { perspectiveChance: 1, mirrorChance: 1, rotateChance: 1, degrees: 10, eraseChance: 1 };

describe("SequenceLoader", () => {
  const clipConfig = { frameCount: 4, sampling: { order: "ordered", slack: 4 }, augment: FULL_AUGMENTATION };
  const silhouetteLoader = new SequenceLoader("cpu", "silhouette", true);
  const skeletonLoader = new SequenceLoader("cpu", "skeleton+silhouette", false);
  let path;
  beforeAll(async () => {
    vi.stubEnv("LISSOM_CACHE", createTempDirectory());
    path = await writeImageSequence([BLANK_FRAME, ...range(12).map((frameIndex) => drawTestSilhouette(frameIndex))]);
    writeTestFile(join(path, "keypoints.json"), JSON.stringify(range(13).map(createStrideKeypoints)));
  });
  afterAll(() => Promise.all([silhouetteLoader.close(), skeletonLoader.close()]));
  const loadClips = (loader: SequenceLoader, sampleIndices: number[]) =>
    loader.loadBatch(
      sampleIndices.map((sampleIndex) => ({ path, seedKey: ["clip", sampleIndex] })),
      clipConfig,
    );

  it("preloadSequence counts frames, and reports the path of a blank sequence", async () => {
    expect(await silhouetteLoader.preloadSequence(path)).toMatchObject({ frameCount: 12, blankFrameCount: 1 });
    const blankPath = await writeImageSequence([BLANK_FRAME]);
    await expect(silhouetteLoader.preloadSequence(blankPath)).rejects.toMatchObject({
      name: "UserError",
      message: expect.stringContaining(blankPath),
    });
  });

  it("loadBatch returns clips that depend only on their seed keys", async () => {
    const twoClips = await loadClips(silhouetteLoader, [0, 1]);
    const secondClip = await loadClips(silhouetteLoader, [1]);
    expect([twoClips.dtype, twoClips.shape]).toEqual(["uint8", [2, 4, 64, 44, 1]]);
    expect(twoClips.data.slice(secondClip.data.length)).toEqual(secondClip.data);
    expect(twoClips.data.slice(0, secondClip.data.length)).not.toEqual(secondClip.data);
  });

  it("loadBatch returns the same silhouettes with and without skeletons", async () => {
    const { shape, data } = await loadClips(skeletonLoader, [0, 1]);
    expect(shape).toEqual([2, 4, 64, 44, 3]);
    expect(data.filter((_, i) => i % 3 === 2)).toEqual((await loadClips(silhouetteLoader, [0, 1])).data);
  });

  it("loadSequence returns the first 720 frames, cropped and not augmented, on every call", async () => {
    const frames = range(725).map((frameIndex) => drawFrame(64, 64, (x) => 2 + ((x + frameIndex) % 250)));
    const longPath = writeTestFile(join(createTempDirectory(), "long.pkl"), pickleFrames(frames));
    const expected = Buffer.concat(
      range(720).map((frameIndex) => drawFrame(44, 64, (x) => 2 + ((x + 10 + frameIndex) % 250)).data),
    );
    for (const { shape, data } of [
      await silhouetteLoader.loadSequence(longPath),
      await silhouetteLoader.loadSequence(longPath),
    ]) {
      expect([shape, expected.equals(data)]).toEqual([[720, 64, 44, 1], true]);
    }
  });
});
