import { readdirSync } from "node:fs";
import { join } from "node:path";
import { afterAll, afterEach, expect, test, vi } from "vitest";
import { IMAGENET_NORMALIZATION } from "../../../dist/core/card.js";
import { mapValues } from "../../../dist/core/collections.js";
import { range, sum } from "../../../dist/core/math.js";
import { createFloat32Array, unstackArray } from "../../../dist/core/ndarray.js";
import { createCachedTeacher } from "../../../dist/distill/cached-teacher.js";
import { writeImage } from "../../../dist/media/images.js";
import { findPeakIndex } from "../../../dist/runtime/pose/codecs.js";
import { makeSkeleton } from "../../../dist/runtime/pose/skeleton.js";
import { createBatchLoader } from "../../../dist/tasks/pose/batches.js";
import { CropLoader } from "../../../dist/tasks/pose/loader.js";
import { POSE_RECIPE_SPEC } from "../../../dist/tasks/pose/recipes.js";
import { POSE_TASK } from "../../../dist/tasks/pose/task.js";
import { copyToDevice } from "../../../dist/torch/functional.js";
import { createTempDirectory } from "../../support/temp-directory.js";
import { createRgbFrame } from "../../support/video.js";

const JOINT_NAMES = ["left_wrist", "right_wrist", "neck"];
const JOINT_POSITIONS = [
  { x: 130, y: 90 },
  { x: 72, y: 115 },
  { x: 96, y: 70 },
];
const image = join(createTempDirectory(), "blobs.png");
const getGaussianColor = (x, y) =>
  JOINT_POSITIONS.map((center) => 255 * Math.exp(-((x - center.x) ** 2 + (y - center.y) ** 2) / 128));
await writeImage(image, createRgbFrame(200, 200, getGaussianColor));
const person = { image, joints: JOINT_POSITIONS, box: { center: { x: 100, y: 95 }, width: 150, height: 150 } };

const loader = new CropLoader("cpu", true);
afterAll(() => loader.close());
afterEach(() => vi.unstubAllEnvs());

const createCard = (joints, width, height, udp) => ({
  task: "pose",
  input: { width, height, ...IMAGENET_NORMALIZATION },
  skeleton: makeSkeleton({ joints }, "test"),
  udp,
});

/** Creates a teacher whose heatmaps are the input's RGB channels, sampled at stride 4 or, with UDP, corner-aligned. */
function createColorTeacher(card) {
  const { width, height } = card.input;
  const toInputPixel = (index, length) => Math.round(card.udp ? (index * (length - 1)) / (length / 4 - 1) : 4 * index);
  const [xs, ys] = [width, height].map((length) => range(length / 4).map((index) => toInputPixel(index, length)));
  const sampleChannel = (data, channel) => ys.flatMap((y) => xs.map((x) => data[3 * (y * width + x) + channel] / 255));
  const run = async ({ data }) =>
    createFloat32Array(
      range(3).flatMap((channel) => sampleChannel(data, channel)),
      [1, 3, height / 4, width / 4],
    );
  return { card, graph: { heatmaps: { op: "input", inputs: [] } }, weights: {}, predictor: { card, run } };
}

const student = createCard(JOINT_NAMES, 96, 96);

/** Returns the labels and the cached teacher's heatmaps for 12 augmentations, and the number of cache entries. */
async function runCachedTeacher(card) {
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  const model = createColorTeacher(card);
  const recipe = POSE_RECIPE_SPEC.schema.parse({ bank: true });
  const seedKeys = range(12).map((sampleIndex) => [sampleIndex]);
  const arrays = await createBatchLoader({ recipe, card: student }, [model], loader)(Array(12).fill(person), seedKeys);
  const adapter = POSE_TASK.createAdapter(card, student, "cpu");
  const outputTransform = POSE_TASK.createCachedOutputTransform(card, ["heatmaps"]);
  const teacher = createCachedTeacher(
    model,
    ["heatmaps"],
    { device: "cpu", precision: "float32" },
    adapter,
    vi.fn(),
    outputTransform,
  );
  const { heatmaps } = await teacher.forward(mapValues(arrays, (array) => copyToDevice(array)));
  const entryCount = readdirSync(join(process.env.LISSOM_CACHE, "bank")).length;
  return { labels: unstackArray(arrays.joints), heatmaps: unstackArray(heatmaps.read()), entryCount };
}

/** Computes the distance from a heatmap's centroid to a label, in the student's input pixels. */
function computeCentroidError({ data: heatmap }, { data: [x, y] }) {
  const computeWeightedSum = (getWeight) =>
    heatmap.reduce((total, value, index) => total + value * getWeight(index), 0);
  const mass = computeWeightedSum(() => 1);
  return Math.hypot(
    (4 * computeWeightedSum((index) => index % 24)) / mass - x,
    (4 * computeWeightedSum((index) => Math.floor(index / 24))) / mass - y,
  );
}

test.each([
  ["of the student's size", student],
  ["of another aspect ratio", createCard(JOINT_NAMES, 96, 128)],
  ["with UDP encoding", createCard(JOINT_NAMES, 192, 256, true)],
])("createHeatmapWarp maps one cached output of a teacher %s to every rotation, scale and flip", async (_, card) => {
  const { labels, heatmaps, entryCount } = await runCachedTeacher(card);
  expect(entryCount).toBe(1);
  for (const [sampleIndex, sampleHeatmaps] of heatmaps.entries()) {
    for (const [joint, heatmap] of unstackArray(sampleHeatmaps).entries()) {
      expect(computeCentroidError(heatmap, unstackArray(labels[sampleIndex])[joint])).toBeLessThan(0.25);
      expect(heatmap.data[findPeakIndex(heatmap.data)]).toBeGreaterThan(0.75);
    }
  }
});

test("createBatchLoader caches a flipped view too if the teacher has no left/right pairs", async () => {
  const { labels, heatmaps, entryCount } = await runCachedTeacher(createCard(["left_wrist", "nose", "neck"], 96, 96));
  expect(entryCount).toBe(2);
  for (const [sampleIndex, sampleHeatmaps] of heatmaps.entries()) {
    expect(computeCentroidError(unstackArray(sampleHeatmaps)[2], unstackArray(labels[sampleIndex])[2])).toBeLessThan(
      0.25,
    );
  }
});

test("the pose teacher output cache rejects feature outputs and a view count above 1", () => {
  expect(() => POSE_TASK.createCachedOutputTransform(student, ["heatmaps", "features"])).toThrow(
    /requires "features". Omit --bank/,
  );
  expect(() => POSE_RECIPE_SPEC.schema.parse({ bank: 4 })).toThrow(/one view of each person/);
});

/** Creates a teacher whose keypoints are the centroids of the input's RGB channels, with the given scores. */
function createCentroidTeacher(card, scores) {
  const run = vi.fn(async ({ data }) => {
    const keypoints = scores.flatMap((score, channel) => {
      const intensities = range(data.length / 3).map((index) => data[3 * index + channel]);
      const computeMean = (getValue) =>
        sum(intensities.map((value, index) => value * getValue(index))) / sum(intensities);
      const { width } = card.input;
      return [computeMean((index) => index % width), computeMean((index) => Math.floor(index / width)), score];
    });
    return createFloat32Array(keypoints, [1, 3, 3]);
  });
  return { card: { ...card, codec: "keypoints" }, fingerprint: "centroids", predictor: { run } };
}

/** Returns the labels and the heatmaps that are rendered from the keypoint teacher `model`, for 12 augmentations. */
async function runKeypointTeacher(model) {
  const card = { ...student, codec: "subpixel" };
  const recipe = POSE_RECIPE_SPEC.schema.parse({ augment: { shift: 0.05, color: 0.5, eraseChance: 1 } });
  const seedKeys = range(12).map((sampleIndex) => [sampleIndex]);
  const arrays = await createBatchLoader({ recipe, card }, [model], loader)(Array(12).fill(person), seedKeys);
  const outputs = POSE_TASK.createBatchOutputReader(model)(mapValues(arrays, (array) => copyToDevice(array)));
  const { heatmaps } = POSE_TASK.createAdapter(model.card, card, "cpu").alignOutputs(outputs);
  return { labels: unstackArray(arrays.joints), heatmaps: unstackArray(heatmaps.read()) };
}

test("a keypoint teacher runs once for each person, and its keypoints follow every augmentation", async () => {
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  const model = createCentroidTeacher(createCard(JOINT_NAMES, 96, 128), [0.9, 0.9, 0.1]);
  const { labels, heatmaps } = await runKeypointTeacher(model);
  // The other call is on the noise input of the cache key.
  expect(model.predictor.run).toHaveBeenCalledTimes(2);
  for (const [sampleIndex, sampleHeatmaps] of heatmaps.entries()) {
    for (const [joint, heatmap] of unstackArray(sampleHeatmaps).entries()) {
      expect(computeCentroidError(heatmap, unstackArray(labels[sampleIndex])[joint])).toBeLessThan(0.25);
      expect(sum([...heatmap.data]) / (2 * Math.PI)).toBeCloseTo(joint === 2 ? 0.25 : 1, 1);
    }
  }
  expect((await runKeypointTeacher(model)).heatmaps).toEqual(heatmaps);
  expect(model.predictor.run).toHaveBeenCalledTimes(3);
});

test("a keypoint teacher without left/right pairs also runs on the flipped crop", async () => {
  vi.stubEnv("LISSOM_CACHE", createTempDirectory());
  const model = createCentroidTeacher(createCard(["left_wrist", "nose", "neck"], 64, 64), [1, 1, 1]);
  const { labels, heatmaps } = await runKeypointTeacher(model);
  expect(model.predictor.run).toHaveBeenCalledTimes(3);
  for (const [sampleIndex, sampleHeatmaps] of heatmaps.entries()) {
    const [, missing, neck] = unstackArray(sampleHeatmaps);
    expect(Math.max(...missing.data)).toBe(0);
    expect(computeCentroidError(neck, unstackArray(labels[sampleIndex])[2])).toBeLessThan(0.25);
  }
});

test("createBatchLoader changes the student's colors and erases a region, until the weak part of the run", async () => {
  const teacher = createColorTeacher(createCard(JOINT_NAMES, 64, 64));
  const loadBatch = (augment, progress) => {
    const recipe = POSE_RECIPE_SPEC.schema.parse({ augment });
    return createBatchLoader({ recipe, card: student }, [teacher], loader)([person], [[0]], progress);
  };
  const countGrayValues = (batch) => batch.pixels96x96.data.filter((value) => value === 128).length;
  const plain = await loadBatch({});
  const jittered = await loadBatch({ color: 0.5 });
  expect(jittered.pixels96x96).not.toEqual(plain.pixels96x96);
  expect({ ...jittered, pixels96x96: plain.pixels96x96 }).toEqual(plain);
  const erasing = { eraseChance: 1, weakFraction: 0.1 };
  expect(countGrayValues(await loadBatch(erasing, 0.89))).toBeGreaterThan(3 * (0.2 * 96) ** 2);
  expect(countGrayValues(await loadBatch(erasing, 0.91))).toBeLessThan(100);
});
