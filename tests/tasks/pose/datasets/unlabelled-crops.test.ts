import { readdirSync, statSync, truncateSync } from "node:fs";
import { basename, join } from "node:path";
import { afterEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { toUserError } from "../../../../src/core/errors.js";
import { range } from "../../../../src/core/math.js";
import { createFloat32Array } from "../../../../src/core/ndarray.js";
import { Random } from "../../../../src/core/random.js";
import { SpillFile } from "../../../../src/data/spill-file.js";
import { readImage, writeImage } from "../../../../src/media/images.js";
import { createDetectorSource, FULL_IMAGE_SOURCE } from "../../../../src/tasks/pose/datasets/crop-sources.js";
import {
  DuplicateFilter,
  extractPersonCrops,
  extractVideoCrops,
  readSpilledCrops,
} from "../../../../src/tasks/pose/datasets/unlabelled-crops.js";
import { writeTempFiles } from "../../../support/pose-data.js";
import { createTempDirectory } from "../../../support/temp-directory.js";
import { createRgbFrame, encodeClip } from "../../../support/video.js";

/** Draws a white block of 20 × 40 pixels at x = `left`, on a noisy gray background. */
function drawBlockFrame(left, seed = 0) {
  const random = new Random(seed);
  const isBlock = (x, y) => x >= left && x < left + 20 && y >= 30 && y < 70;
  return createRgbFrame(160, 96, (x, y) => Array(3).fill(isBlock(x, y) ? 255 : 60 + random.integer(12)));
}

test("DuplicateFilter accepts a frame with motion, and rejects noise and repeats of earlier frames", () => {
  const filter = new DuplicateFilter();
  const frames = [drawBlockFrame(10), drawBlockFrame(10, 1), drawBlockFrame(14), drawBlockFrame(10, 2)];
  expect(frames.map((frame) => filter.accept(frame))).toEqual([true, false, true, false]);
});

test("extractVideoCrops crops detected people from the frames that have changed", async () => {
  const video = encodeClip(
    [10, 10, 10, 100, 100].map((left) => drawBlockFrame(left)),
    { rate: 3 },
  );
  const detector = async ({ data }) => {
    const x = range(160).find((column) => data[3 * (50 * 160 + column)] > 200);
    return [
      { x, y: 30, width: 20, height: 40 },
      { x: 0, y: 0, width: 8, height: 8 },
    ];
  };
  const crops = [];
  for await (const crop of extractVideoCrops(video, createDetectorSource(detector, "mock"), 25)) crops.push(crop);
  expect(crops.map(({ time, box }) => [time, box.height])).toEqual([
    [0, 25],
    [1, 25],
  ]);
  for (const { bytes, box } of crops) {
    const { data, width } = await readImage(bytes);
    const getIntensity = (xOffset) => data[3 * (Math.round(box.center.y) * width + Math.round(box.center.x + xOffset))];
    expect([-7, -3, 3, 7].map((xOffset) => getIntensity(xOffset) > 160)).toEqual([false, true, true, false]);
  }
});

describe("extractPersonCrops", () => {
  const video = encodeClip([drawBlockFrame(10), drawBlockFrame(50), drawBlockFrame(100)], { rate: 3 });
  async function extractCrops(recipe = { detector: "none" }, paths = [video], context = {}) {
    const spillFile = new SpillFile();
    onTestFinished(() => spillFile[Symbol.dispose]());
    const fullContext = { teachers: [], notify() {}, ...context };
    const size = { width: 25, height: 25 };
    return (await extractPersonCrops(paths, { ...recipe, skipUnreadable: true }, size, spillFile, fullContext)).crops;
  }
  afterEach(() => vi.unstubAllEnvs());

  test("spills crops to an unlinked file, and gives equal crops with a valid, truncated or unusable cache", async () => {
    vi.stubEnv("TMPDIR", createTempDirectory());
    const expected = [];
    for await (const { bytes, ...crop } of extractVideoCrops(video, FULL_IMAGE_SOURCE, 25))
      expected.push({ ...crop, bytes: new Uint8Array(bytes) });
    const crops = await extractCrops();
    expect([crops.map(({ bytes }) => bytes), readdirSync(process.env.TMPDIR)]).toEqual([Array(3).fill(undefined), []]);
    expect(readSpilledCrops(crops)).toEqual(expected);

    const cacheDirectory = join(process.env.LISSOM_CACHE, "people");
    const entryPath = join(cacheDirectory, readdirSync(cacheDirectory)[0]);
    const { ino, size } = statSync(entryPath);
    expect([readSpilledCrops(await extractCrops()), statSync(entryPath).ino]).toEqual([expected, ino]);
    truncateSync(entryPath, size - 4);
    expect([readSpilledCrops(await extractCrops()), statSync(entryPath).size]).toEqual([expected, size]);
    vi.stubEnv("LISSOM_CACHE", entryPath);
    expect(readSpilledCrops(await extractCrops())).toEqual(expected);
  });

  async function writeImageDirectory(frames) {
    const directory = createTempDirectory();
    for (const [index, frame] of frames.entries()) await writeImage(join(directory, `${index}.png`), frame);
    return directory;
  }
  const writeBoxFile = (entries) => join(writeTempFiles({ "boxes.json": entries }), "boxes.json");

  /** Whether the white block is in the center of a crop, and spans more than half of its height. */
  async function isBlockCropped({ image, bytes, box }) {
    const { data, width } = await readImage(bytes ?? image);
    const isWhite = (offset) =>
      data[3 * (Math.round(box.center.y + offset * box.height) * width + Math.round(box.center.x))] > 160;
    return isWhite(-0.25) && isWhite(0.25);
  }
  const checkBlockCrops = (crops) => Promise.all(readSpilledCrops(crops).map(isBlockCropped));

  test("crops by the given boxes, and skips the frames and images without one", async () => {
    const directory = await writeImageDirectory([drawBlockFrame(10), drawBlockFrame(50)]);
    const boxes = writeBoxFile([
      { file_name: basename(video), image_id: 2, bbox: [100, 30, 20, 40] },
      { file_name: basename(video), image_id: 0, bbox: [400, 30, 20, 40] },
      { file_name: "1.png", bbox: [50, 30, 20, 40] },
    ]);
    const notes = [];
    const crops = await extractCrops({ boxes }, [video, directory], { notify: ({ text }) => text && notes.push(text) });
    expect(crops.map(({ image, time }) => [basename(image), time])).toEqual([
      [basename(video), expect.closeTo(2 / 3)],
      ["1.png", undefined],
    ]);
    expect(await checkBlockCrops(crops)).toEqual([true, true]);
    expect(notes).toEqual([expect.stringMatching(/^1 of 3 unlabelled files have no box/)]);
    await expect(extractCrops({ boxes, detector: "none" })).rejects.toThrow(/mutually exclusive/);
  });

  describe("with a teacher that locates people", () => {
    const input = { width: 64, height: 64 };
    /** Its two keypoints are the first and the last white pixel. */
    function createTeacher() {
      const run = vi.fn(async ({ data }) => {
        const whitePixels = range(64 * 64).filter((pixel) => data[3 * pixel] > 200);
        const toKeypoint = (pixel) => (pixel === undefined ? [0, 0, 0] : [pixel % 64, Math.floor(pixel / 64), 1]);
        return createFloat32Array([whitePixels.at(0), whitePixels.at(-1)].flatMap(toKeypoint), [1, 2, 3]);
      });
      const card = { task: "pose", codec: "keypoints", input, skeleton: { joints: ["top", "bottom"] } };
      return { card, predictor: { run }, fingerprint: "block" };
    }
    const locateCrops = (paths, teacher = createTeacher()) =>
      extractCrops({ detector: "none", locatePeople: true }, paths, { teachers: [teacher] });

    test("a small person is cropped in videos and images, and an empty image stays whole", async () => {
      const directory = await writeImageDirectory([drawBlockFrame(120), drawBlockFrame(-99)]);
      const crops = await locateCrops([video, directory]);
      expect(await checkBlockCrops(crops)).toEqual([true, true, true, true, false]);
      expect(crops[4].box.width).toBe(160);
    });

    test("images that are already crops stay whole, and only a sample of them runs the teacher", async () => {
      const drawCrop = (left) =>
        createRgbFrame(48, 48, (x, y) => Array(3).fill(x >= left && x < left + 9 && y > 4 ? 255 : 0));
      const teacher = createTeacher();
      const crops = await locateCrops([await writeImageDirectory(range(20).map(drawCrop))], teacher);
      expect(crops.map(({ box }) => box.width)).toEqual(Array(20).fill(48));
      expect(teacher.predictor.run).toHaveBeenCalledTimes(16);
    });
  });

  test("reports a missing TMPDIR instead of skipping the video as unreadable", async () => {
    vi.stubEnv("TMPDIR", join(createTempDirectory(), "absent"));
    expect(toUserError(await extractCrops().catch((error) => error)).message).toMatch(/^\S+absent \(TMPDIR\): no such/);
  });
});
