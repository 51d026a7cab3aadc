import { readdirSync, readFileSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import sharp from "sharp";
import { beforeEach, describe, expect, it, vi } from "vitest";
import { mean, range } from "../../../src/core/math.js";
import { alignSilhouette } from "../../../src/runtime/gait/silhouettes.js";
import { getOrComputeFrames } from "../../../src/tasks/gait/datasets/files.js";
import { readSequence } from "../../../src/tasks/gait/datasets/sequence.js";
import { imputePoses, renderSkeletonMaps } from "../../../src/tasks/gait/datasets/skeletons.js";
import { encodeNumpyArray, encodeNumpyDtype, encodePickle } from "../../formats/pickle-encoder.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import {
  BLANK_FRAME,
  createStrideKeypoints,
  drawFrame,
  drawTestSilhouette,
  pickleArray,
  pickleFrames,
  splitChannelPlanes,
  writeImageSequence,
  writeTestFile,
} from "./sequence-fixtures.js";

beforeEach(() => {
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
});

const drawSilhouettes = (count) => range(count).map((frameIndex) => drawTestSilhouette(frameIndex));
const readSilhouettePlanes = async (path) => splitChannelPlanes(await readSequence(path, "silhouette")).flat();
const writePickleFile = (bytes) => writeTestFile(join(createTempDirectory(), "sequence.pkl"), bytes);

describe("readSequence on images", () => {
  it("aligns frames in numeric order and drops blank frames", async () => {
    const sequence = await readSequence(
      await writeImageSequence([BLANK_FRAME, ...drawSilhouettes(11), BLANK_FRAME]),
      "silhouette",
    );
    expect([sequence.shape, sequence.blankFrameCount]).toEqual([[11, 64, 64, 1], 2]);
    expect(splitChannelPlanes(sequence).flat()).toEqual(drawSilhouettes(11).map((frame) => alignSilhouette(frame)));
  });

  const whiteImageOptions = { create: { width: 100, height: 90, channels: 3, background: "white" } };
  const createAlphaMask = () =>
    sharp(whiteImageOptions).joinChannel(drawTestSilhouette(2).data, { raw: { width: 100, height: 90, channels: 1 } });
  it.each([
    ["a 0/1 mask", [[drawTestSilhouette(2, 1)]]],
    ["a JPEG", [[drawTestSilhouette(2)], "JPG"]],
    ["a 16-bit PNG", [[drawTestSilhouette(2)], "png", (image) => image.toColourspace("grey16")]],
    ["a palette PNG", [[drawTestSilhouette(2)], "png", (image) => image.png({ palette: true })]],
    ["an alpha mask", [[BLANK_FRAME], "png", createAlphaMask]],
  ])("reads %s like an 8-bit mask", async (_, writeArguments) => {
    expect(await readSilhouettePlanes(await writeImageSequence(...writeArguments))).toEqual([
      alignSilhouette(drawTestSilhouette(2)),
    ]);
  });

  it("reports the path of an all-blank sequence and of a corrupt frame", async () => {
    const directory = await writeImageSequence([BLANK_FRAME, BLANK_FRAME]);
    await expect(readSilhouettePlanes(directory)).rejects.toThrow(
      `${directory}: every frame of this sequence is blank`,
    );
    const corruptPath = writeTestFile(join(directory, "3.png"), "not an image");
    await expect(readSilhouettePlanes(directory)).rejects.toThrow(`${corruptPath}: cannot be read as an image`);
  });
});

describe("readSequence on .pkl files", () => {
  const drawMarkerFrame = (width, left, intensity = 255) =>
    drawFrame(width, 64, (x, y) => (x === left && y < 5 ? intensity : 0));

  it.each([
    ["64×64", pickleFrames([drawMarkerFrame(64, 12), drawMarkerFrame(64, 12, 0)])],
    ["64×44", pickleFrames([drawMarkerFrame(44, 2)])],
    ["0 and 1", pickleFrames([drawMarkerFrame(64, 12, 1)])],
    [
      "floats, with a channel axis",
      pickleArray([1, 1, 64, 64], Float32Array.from(drawMarkerFrame(64, 12, 1).data), "f4"),
    ],
  ])("treats frames of %s as already aligned", async (_, bytes) => {
    expect(await readSilhouettePlanes(writePickleFile(bytes))).toEqual([drawMarkerFrame(64, 12).data]);
  });

  it("aligns frames of other sizes, from one array or a list of arrays", async () => {
    const pickledList = encodePickle(
      drawSilhouettes(2).map(({ data }) => encodeNumpyArray(encodeNumpyDtype("u1"), [90, 100], data)),
    );
    for (const bytes of [pickleFrames(drawSilhouettes(2)), pickledList]) {
      expect(await readSilhouettePlanes(writePickleFile(bytes))).toEqual(
        drawSilhouettes(2).map((frame) => alignSilhouette(frame)),
      );
    }
  });

  it.each([
    [encodePickle({ frames: 1 }), /sequence.pkl: expected a NumPy array of frames/],
    [pickleArray([2, 17, 3], new Uint8Array(102)), /shape \[2, 17, 3\], but expected silhouettes/],
    [pickleArray([1, 8, 8, 3], new Uint8Array(192)), /shape \[1, 8, 8, 3\], but expected silhouettes/],
  ])("rejects content that is not silhouettes (%#)", async (bytes, message) => {
    await expect(readSilhouettePlanes(writePickleFile(bytes))).rejects.toThrow(message);
  });
});

describe("getOrComputeFrames", () => {
  const getCacheDirectory = () => join(process.env.LISSOM_CACHE, "gait");
  const listEntryPaths = () => readdirSync(getCacheDirectory()).map((name) => join(getCacheDirectory(), name));
  let files;
  const getCachedFrames = (computedFrames) => getOrComputeFrames(files, true, async () => computedFrames);
  beforeEach(() => {
    const directory = createTempDirectory();
    files = ["1.png", "2.png"].map((name) => writeTestFile(join(directory, name), "a"));
  });

  it("returns the cached value on the second call, from an entry that only its owner can read", async () => {
    expect([await getCachedFrames("old"), await getCachedFrames("new")]).toEqual(["old", "old"]);
    expect([getCacheDirectory(), ...listEntryPaths()].map((path) => statSync(path).mode & 0o777)).toEqual([
      0o700, 0o600,
    ]);
  });

  it.each([
    ["changes", () => writeFileSync(files[1], "bb")],
    ["is added", () => files.push(writeTestFile(`${files[1]}.png`))],
    ["is touched", () => utimesSync(files[1], 0, 0)],
  ])("replaces the entry when a file %s", async (_, modifyFiles) => {
    await getCachedFrames("old");
    modifyFiles();
    expect([await getCachedFrames("new"), listEntryPaths().length]).toEqual(["new", 1]);
  });

  it.each([
    ["truncated", (bytes) => bytes.subarray(0, 20)],
    ["corrupt", (bytes) => bytes.map((byte, i) => (i === bytes.length - 12 ? byte ^ 1 : byte))],
  ])("rebuilds an entry that is %s", async (_, corruptBytes) => {
    await getCachedFrames("old");
    writeFileSync(listEntryPaths()[0], corruptBytes(readFileSync(listEntryPaths()[0])));
    expect([await getCachedFrames("new"), await getCachedFrames("newer")]).toEqual(["new", "new"]);
  });

  it("leaves one valid entry after concurrent writes", async () => {
    const frames = drawSilhouettes(20);
    await Promise.all(range(8).map(() => getCachedFrames(frames)));
    expect([(await getCachedFrames([])).length, listEntryPaths().length]).toEqual([20, 1]);
  });

  it("recomputes the frames if the cache directory is not writable", async () => {
    vi.stubEnv("LISSOM_CACHE", files[0]);
    expect([await getCachedFrames("old"), await getCachedFrames("new")]).toEqual(["old", "new"]);
  });
});

describe("skeleton maps", () => {
  const renderMaps = (joints) => renderSkeletonMaps(imputePoses([joints.flat()])[0]);
  const readWithSkeletons = async (name, content) => {
    const directory = await writeImageSequence([drawTestSilhouette(0), BLANK_FRAME, drawTestSilhouette(2)]);
    writeTestFile(join(directory, name), content);
    return splitChannelPlanes(await readSequence(directory, "skeleton+silhouette"));
  };

  it("are invariant to the subject's position and scale", () => {
    expect(renderMaps(createStrideKeypoints(4).map(([x, y, score]) => [2 * x + 64, 2 * y + 8, score]))).toEqual(
      renderMaps(createStrideKeypoints(4)),
    );
  });

  it("are Gaussians whose peak is the lower score of a limb's two joints", () => {
    // The hips are at (64, 64) and the left knee is 17 pixels below them. Rows 40 to 105 and 67 columns from 31 are kept.
    const pose = range(17).map(() => null);
    pose[11] = pose[12] = { x: 0, y: 0, score: 1 };
    pose[13] = { x: 0, y: 17, score: 0.5 };
    pose[0] = { x: 0, y: -68, score: 0 };
    const computeGaussian = (squaredDistance) => 255 * Math.exp(-squaredDistance / 128);
    const [limbs, joints] = renderSkeletonMaps(pose);
    for (const [column, row] of [
      [32, 23],
      [40, 20],
      [30, 36],
      [25, 46],
    ]) {
      const [x, y] = [((column + 0.5) * 67) / 64 - 33.5, ((row + 0.5) * 66) / 64 - 24.5];
      const [hips, knee] = [computeGaussian(x ** 2 + y ** 2), computeGaussian(x ** 2 + (y - 17) ** 2) / 2];
      const thigh = y > 0 && y < 17 ? computeGaussian(x ** 2) / 2 : 0;
      expect(Math.abs(joints[64 * row + column] - Math.max(hips, knee))).toBeLessThan(1.5);
      expect(Math.abs(limbs[64 * row + column] - Math.max(hips, knee, thigh))).toBeLessThan(1.5);
    }
  });

  it("impute a missing coordinate from the four nearest frames, weighted by inverse distance", () => {
    const rows = [
      [10, 0],
      [11, 100],
      [12, 200],
      [6, 300],
      [18, 400],
      [50, 900],
    ].map(([x, y]) => [x, y, 1]);
    expect(imputePoses(rows)[0][0].y).toBeCloseTo((100 + 200 / 2 + 300 / 4 + 400 / 8) / (1 + 1 / 2 + 1 / 4 + 1 / 8));
    expect(imputePoses([...rows, [10, 70, 1]])[0][0].y).toBe(70);
  });

  it("omit a joint that is missing in every frame, and are blank for a frame without joints", () => {
    const incompletePose = createStrideKeypoints(0).with(9, [0, 0, 1]);
    expect(renderMaps(incompletePose)).toEqual(renderMaps(createStrideKeypoints(0).with(9, [226, 95, 0])));
    expect(renderMaps(createStrideKeypoints(0).fill([0, 0, 0])).map(mean)).toEqual([0, 0]);
  });

  it("treat null and NaN as missing, like 0", async () => {
    const createKeypoints = (missingValue) =>
      range(3).map((frameIndex) =>
        frameIndex === 0
          ? createStrideKeypoints(0).with(15, [missingValue, missingValue, 1])
          : createStrideKeypoints(frameIndex),
      );
    const expected = await readWithSkeletons("keypoints.json", JSON.stringify(createKeypoints(0)));
    expect(await readWithSkeletons("keypoints.json", JSON.stringify(createKeypoints(null)))).toEqual(expected);
    const values = Float32Array.from(createKeypoints(Number.NaN).flat(2));
    expect(await readWithSkeletons("keypoints.pkl", pickleArray([3, 17, 3], values, "f4"))).toEqual(expected);
  });

  it.each([
    ["keypoints.json", JSON.stringify(range(3).map(createStrideKeypoints))],
    ["keypoints.pkl", pickleArray([3, 17, 3], Float32Array.from(range(3).map(createStrideKeypoints).flat(2)), "f4")],
    [
      "0_heatmap.pkl",
      pickleArray([3, 2, 64, 64], Buffer.concat(range(3).map(createStrideKeypoints).flatMap(renderMaps))),
    ],
  ])("are read from %s for the non-blank frames", async (name, content) => {
    const expected = [0, 2].map((frameIndex) => [
      ...renderMaps(createStrideKeypoints(frameIndex)),
      alignSilhouette(drawTestSilhouette(frameIndex)),
    ]);
    expect(await readWithSkeletons(name, content)).toEqual(expected);
  });

  it.each([
    ["notes.txt", "", /requires skeletons .* keypoints.json/],
    [
      "keypoints.json",
      JSON.stringify([createStrideKeypoints(0)]),
      /frame count \(1\) must equal the silhouette count \(3\)/,
    ],
    ["keypoints.json", JSON.stringify([createStrideKeypoints(0).slice(1)]), /"\[0\]": expected COCO's 17 joints/],
    ["keypoints.json", JSON.stringify([createStrideKeypoints(0).fill([0, 0, 0])]), /no frame has a valid skeleton/],
    ["pose.pkl", pickleArray([3, 17, 2], new Uint8Array(102)), /shape \[3, 17, 2\], but expected heatmaps/],
  ])("report a specific error for an invalid %s (%#)", async (name, content, message) => {
    await expect(readWithSkeletons(name, content)).rejects.toThrow(message);
  });
});
