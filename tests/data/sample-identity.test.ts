import { describe, expect, test } from "vitest";
import { range } from "../../src/core/math.js";
import { Random } from "../../src/core/random.js";
import { selectStableHoldout, selectStableSubset } from "../../src/data/holdout.js";
import { summarizeLeaks } from "../../src/data/known-leaks.js";
import { computeImageHash, computeMotionHash } from "../../src/data/perceptual-hash.js";
import { createIdentityMatcher, groupBySharedSamples } from "../../src/data/sample-identity.js";
import { findImageSourceName } from "../../src/data/source-names.js";
import { createTrainingRecord, findTrainingLeaks } from "../../src/data/training-record.js";
import { fromPixels } from "../../src/media/canvas.js";
import { readImage } from "../../src/media/images.js";
import { createTexture, reencodeImage } from "../support/textures.js";

function createRandomHash(seed) {
  const random = new Random("hash", seed);
  return Uint32Array.of(...range(8).map(() => random.integer(2 ** 32)), 0);
}

function flipBits(hash, count, seed) {
  const random = new Random("flip", seed);
  const result = hash.slice();
  for (const bit of range(count).map(() => random.integer(256))) result[bit >> 5] ^= 1 << (bit & 31);
  return result;
}

const PERSON_BOX = { center: { x: 63.5, y: 63.5 }, width: 32, height: 32 };

/** Draws a textured figure, 32 pixels wide, on the one background of a fixed camera. */
function renderScene(figureSeed, left = 48) {
  const scene = createTexture("background", 128);
  const figure = createTexture(figureSeed, 32);
  for (const y of range(32)) scene.data.set(figure.data.subarray(y * 96, (y + 1) * 96), ((48 + y) * 128 + left) * 3);
  return scene;
}

describe("perceptual hashes", () => {
  test("match a resized and re-encoded image, and no other", async () => {
    const original = createTexture(0, 256);
    const findMatchingField = createIdentityMatcher([
      { imageHash: computeImageHash(await reencodeImage(original, 160)) },
    ]);
    const images = [original, createTexture(1, 256)];
    expect(images.map((image) => findMatchingField({ imageHash: computeImageHash(image) }))).toEqual([
      "imageHash",
      undefined,
    ]);
  });

  test("match a horizontally flipped image or clip", async () => {
    const flipImage = async (image) => readImage(await fromPixels(image).flop().png().toBuffer());
    const [clip, otherClip] = [0, 1].map((seed) => range(4).map((frame) => renderScene(seed, 20 * frame)));
    const clips = [clip, otherClip, await Promise.all(clip.map(flipImage))];
    const images = [createTexture(0, 99), createTexture(1, 99), await flipImage(createTexture(0, 99))];
    for (const getIdentity of [
      (index) => ({ sampleHash: computeMotionHash(clips[index]) }),
      (index) => ({ imageHash: computeImageHash(images[index]) }),
    ]) {
      expect(groupBySharedSamples(range(3), (index) => [getIdentity(index)])).toEqual([[0, 2], [1]]);
    }
  });

  test("distinguish people in front of a fixed camera", () => {
    const identities = [0, 1, 2, 0]
      .map((seed) => renderScene(seed))
      .map((scene) => ({ imageHash: computeImageHash(scene), sampleHash: computeImageHash(scene, PERSON_BOX) }));
    expect(groupBySharedSamples(range(4), (index) => [identities[index]])).toEqual([[0, 3], [1], [2]]);
  });

  test("match a re-encoded clip, and no other clip from its camera", async () => {
    const [clip, otherClip] = [0, 1].map((seed) => range(4).map((frame) => renderScene(seed, 20 * frame)));
    const copy = await Promise.all(clip.map((frame) => reencodeImage(frame, 96)));
    const hashes = [clip, otherClip, copy].map(computeMotionHash);
    expect(groupBySharedSamples(range(3), (index) => [{ sampleHash: hashes[index] }])).toEqual([[0, 2], [1]]);
  });

  test("distinguish one pattern in two colors", () => {
    const image = createTexture(0, 64);
    const tintedImage = { ...image, data: image.data.map((value, offset) => (offset % 3 === 0 ? value / 4 : value)) };
    const findMatchingField = createIdentityMatcher([{ imageHash: computeImageHash(image) }]);
    expect(findMatchingField({ imageHash: computeImageHash(tintedImage) })).toBeUndefined();
  });

  test("are undefined for a blank image and a static clip", () => {
    const blankImage = { width: 8, height: 8, channels: 1, data: new Uint8Array(64).fill(200) };
    expect(computeImageHash(blankImage)).toBeUndefined();
    expect(computeMotionHash([renderScene(0), renderScene(0)])).toBeUndefined();
  });
});

test("groupBySharedSamples links chains of near-duplicates, and a cluster that overflows its buckets", () => {
  const hashes = [createRandomHash("video")];
  for (const frame of range(99)) hashes.push(flipBits(hashes[frame], 16, frame));
  for (const index of range(500)) hashes.push(flipBits(createRandomHash("cluster"), 8, index));
  for (const index of range(400)) hashes.push(createRandomHash(index));
  const groups = groupBySharedSamples(hashes, (sampleHash) => [{ sampleHash }]);
  expect(groups.map(({ length }) => length)).toEqual([100, 500, ...range(400).map(() => 1)]);
});

test.each([
  ["train/gym1_jpg.rf.0a1b2c3d.jpg", "gym1"],
  ["train/gym1_png_jpg.rf.0a1b2c3d.jpg", "gym1"],
  ["valid/Squat_MP4-0012_jpg.rf.0a1b2c3d.jpg", "squat"],
  ["images/squat.mp4#t=0.4.jpg", "squat"],
  ["images/squat 2_frame_000012.png", "squat 2"],
  ["squat/frame_000012.png", "squat"],
  ["labeled-data/mouse1/img012.png", "mouse1"],
  ["images/frame_000012.jpg", undefined],
  ["train2017/frame12.jpg", undefined],
  ["photos/IMG_0012.jpg", undefined],
  ["images/the_move_12.jpg", undefined],
])("findImageSourceName(%s) is %s", (path, expectedSource) => {
  expect(findImageSourceName(`/data/${path}`)).toBe(expectedSource);
});

describe("automatic splits", () => {
  const listNames = (count) => range(count).map((index) => `subject${index}`);
  const accessors = { getName: (name) => name, listIdentities: () => [] };

  test.each([
    ["selectStableHoldout", (names) => selectStableHoldout(names, 0.1, accessors)],
    ["selectStableSubset", (names) => [...selectStableSubset(names, 0.1, "test", { minCount: 2, maxCount: 1000 })]],
  ])("%s never holds out a group that it trained on before the data grew", (_, selectHoldout) => {
    for (let count = 4; count < 60; count++) {
      const allowedNames = [...selectHoldout(listNames(count)), `subject${count}`];
      const holdout = selectHoldout(listNames(count + 1));
      expect(holdout).not.toEqual([]);
      expect(allowedNames).toEqual(expect.arrayContaining(holdout));
    }
    expect(selectHoldout(listNames(2000)).length / 2000).toBeCloseTo(0.1, 1);
  });

  test("selectStableHoldout trains on a group that has most of the data", () => {
    const listIdentities = (name) => [{ source: name === "subject7" ? "photo" : "video" }];
    expect(selectStableHoldout(listNames(20), 0.5, { ...accessors, listIdentities })).toEqual(["subject7"]);
  });
});

describe("training records", () => {
  const createIdentity = (seed, source) => ({ source, sampleHash: createRandomHash(seed) });
  const initRecord = createTrainingRecord([createIdentity(0, "ann")]);
  const record = createTrainingRecord([createIdentity(1, "ben")], initRecord);
  const listFractions = (identities) =>
    findTrainingLeaks("The model", record, { noun: "clips", identities }).map(({ fraction }) => fraction);

  test("find the content and the sources of a model and of its initial model, and store no name", () => {
    const identities = [createIdentity(0), createIdentity(1), createIdentity(2, "ann"), createIdentity(3, "cy")];
    expect(listFractions(identities)).toEqual([0.75]);
    expect(JSON.stringify(record)).not.toMatch(/"ann"|"ben"/);
  });

  test("ignore equal names in an unrelated dataset", () => {
    expect(listFractions([createIdentity(2, "ann")])).toEqual([]);
  });
});

test("summarizeLeaks separates the leaks that affect under 1% of the samples", () => {
  const knownLeaks = [0.005, 0.01].map((fraction) => ({ description: `${fraction}`, fraction }));
  expect(summarizeLeaks(knownLeaks)).toEqual({ minorLeaks: ["0.005"], minorLeakFraction: 0.005, leaks: ["0.01"] });
  expect(summarizeLeaks([])).toEqual({});
});
