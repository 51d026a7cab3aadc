import { describe, expect, test } from "vitest";
import {
  boundingBox,
  computeArea,
  computeCropToImageAffine,
  computeDistance,
  computeEnclosingRectangle,
  expandToAspectRatio,
  intersectRectangles,
  invertAffine,
  toCenterBox,
  toRectangle,
  transformPoint,
} from "../src/core/geometry.js";
import { warpAffine } from "../src/core/image.js";
import { range } from "../src/core/math.js";
import { countElements, createFloat32Array, TYPED_ARRAY_BY_DTYPE } from "../src/core/ndarray.js";
import { Random } from "../src/core/random.js";
import { readMat } from "../src/formats/mat.js";
import { readPickle } from "../src/formats/pickle.js";
import { readSafetensors, writeSafetensors } from "../src/formats/safetensors.js";
import { computeIou } from "../src/runtime/detection/nms.js";
import { computeMeanPartDistance, fromPartVectors, toPartVectors } from "../src/runtime/gait/gallery.js";
import { createAngleCalculator } from "../src/runtime/pose/angles.js";
import { decodeHeatmaps, findPeakIndex } from "../src/runtime/pose/codecs.js";
import { SKELETONS } from "../src/runtime/pose/skeleton.js";
import { computeAccuracy } from "../src/tasks/action/metrics.js";
import { scoreRetrieval } from "../src/tasks/gait/metrics/retrieval.js";
import { computeAveragePrecision } from "../src/tasks/pose/metrics/average-precision.js";
import { getOksSigmas } from "../src/tasks/pose/metrics/oks.js";
import { scorePck } from "../src/tasks/pose/metrics/pck.js";
import { encodePickle } from "./formats/pickle-encoder.js";
import { writeTempFile } from "./formats/support.js";
import { writeMat } from "./support/mat.js";

const CASE_COUNT = 50;

/** Defines a test that checks `assertProperty` on `CASE_COUNT` seeded cases. A failure reports its seed. */
function testProperty(title, assertProperty) {
  test(title, async () => {
    for (const seed of range(CASE_COUNT)) {
      try {
        await assertProperty(new Random(title, seed));
      } catch (error) {
        throw Object.assign(error, { message: `Seed ${seed}: ${error.message}` });
      }
    }
  });
}

const samplePoint = (random, max = 300) => ({ x: random.uniform(-max, max), y: random.uniform(-max, max) });
const sampleSize = (random, max = 400) => ({ width: 8 + random.integer(max), height: 8 + random.integer(max) });
const sampleRectangle = (random) => ({ ...samplePoint(random), ...sampleSize(random) });
const sampleCrop = (random) => ({
  ...toCenterBox(sampleRectangle(random)),
  degrees: random.uniform(0, 360),
  flipped: random.bernoulli(0.5),
});
/** Samples an affine transform that rotates, scales, translates and possibly flips. */
const sampleSimilarityTransform = (random) => computeCropToImageAffine(sampleCrop(random), sampleSize(random));
const sampleNormals = (random, count) => range(count).map(() => random.normal());
const toApproximateMatcher = (values) =>
  Object.fromEntries(Object.entries(values).map(([key, value]) => [key, expect.closeTo(value, 5)]));

describe("geometry", () => {
  testProperty("computeCropToImageAffine is invertible, and maps the output center to the crop center", (random) => {
    const crop = sampleCrop(random);
    const outputSize = sampleSize(random);
    const point = samplePoint(random);
    const affine = computeCropToImageAffine(crop, outputSize);
    expect(transformPoint(invertAffine(affine), transformPoint(affine, point))).toEqual(toApproximateMatcher(point));
    const outputCenter = { x: outputSize.width / 2, y: outputSize.height / 2 };
    expect(transformPoint(affine, outputCenter)).toEqual(toApproximateMatcher(crop.center));
  });

  testProperty("expandToAspectRatio enlarges only one dimension", (random) => {
    const box = sampleCrop(random);
    const targetSize = sampleSize(random);
    const { width, height } = expandToAspectRatio(box, targetSize);
    expect(width / height).toBeCloseTo(targetSize.width / targetSize.height, 9);
    expect(Math.min(width / box.width, height / box.height)).toBeCloseTo(1, 9);
  });

  testProperty("computeIou is symmetric and bounded, and an enclosing rectangle contains its inputs", (random) => {
    const a = sampleRectangle(random);
    const b = sampleRectangle(random);
    expect(toRectangle(toCenterBox(a))).toEqual(toApproximateMatcher(a));
    expect(intersectRectangles(a, computeEnclosingRectangle(a, b))).toEqual(toApproximateMatcher(a));
    expect([computeIou(a, a), computeIou(a, b)]).toEqual([expect.closeTo(1, 9), computeIou(b, a)]);
    expect(computeIou(a, b)).toBeGreaterThanOrEqual(0);
    expect(computeIou(a, b)).toBeLessThanOrEqual(computeArea(a) / computeArea(b) + 1e-9);
  });

  testProperty("warpAffine moves a pixel to where the inverse affine maps its coordinates", (random) => {
    const pixel = { x: 12 + random.integer(8), y: 12 + random.integer(8) };
    const outputSize = { width: 48, height: 64 };
    const data = new Uint8Array(32 * 32).with(32 * pixel.y + pixel.x, 255);
    const crop = { ...sampleCrop(random), center: { x: 16, y: 16 }, width: random.uniform(16, 32) };
    const affine = computeCropToImageAffine(crop, outputSize);
    const peakIndex = findPeakIndex(warpAffine({ width: 32, height: 32, channels: 1, data }, affine, outputSize).data);
    const peak = { x: peakIndex % outputSize.width, y: Math.floor(peakIndex / outputSize.width) };
    expect(computeDistance(peak, transformPoint(invertAffine(affine), pixel))).toBeLessThan(1);
  });

  testProperty("decodeHeatmaps is accurate to a quarter of a heatmap pixel in x and y", (random) => {
    const heatmapSize = sampleSize(random, 40);
    const { width, height } = heatmapSize;
    const box = expandToAspectRatio(toCenterBox(sampleRectangle(random)), heatmapSize);
    const expected = { x: random.uniform(2, width - 2), y: random.uniform(2, height - 2) };
    const computeGaussian = (index) =>
      Math.exp(-(computeDistance({ x: index % width, y: Math.floor(index / width) }, expected) ** 2) / 8);
    const heatmaps = createFloat32Array(range(width * height).map(computeGaussian), [1, height, width]);
    const [keypoint] = decodeHeatmaps(heatmaps, box);
    const { x, y } = transformPoint(invertAffine(computeCropToImageAffine(box, heatmapSize)), keypoint);
    expect(Math.max(Math.abs(x - expected.x), Math.abs(y - expected.y))).toBeLessThan(0.2501);
  });

  testProperty("joint angles are invariant to rotation, scale and flip", (random) => {
    const computeAngles = (keypoints) => createAngleCalculator(SKELETONS.coco.joints)(keypoints).angles;
    const affine = sampleSimilarityTransform(random);
    const pose = range(17).map(() => ({ ...samplePoint(random), score: 1 }));
    const transformedPose = pose.map((joint) => ({ ...transformPoint(affine, joint), score: 1 }));
    expect(computeAngles(transformedPose)).toEqual(toApproximateMatcher(computeAngles(pose)));
  });
});

describe("metrics", () => {
  const samplePoses = (random, jointCount) =>
    range(1 + random.integer(6)).map(() => range(jointCount).map(() => samplePoint(random)));
  const translate = ({ x, y }, offset) => ({ x: x + offset.x, y: y + offset.y });

  testProperty("PCK is 100 for the ground truth, decreases with error, and is similarity-invariant", (random) => {
    const groundTruth = samplePoses(random, 14);
    const affine = sampleSimilarityTransform(random);
    const errors = groundTruth.map((pose) => pose.map(() => samplePoint(random, 60)));
    const computeMetrics = (errorScale, transform = (joint) => joint) => {
      const perturb = (joint, { x, y }) => transform(translate(joint, { x: errorScale * x, y: errorScale * y }));
      const predictions = groundTruth.map((pose, poseIndex) =>
        pose.map((joint, jointIndex) => perturb(joint, errors[poseIndex][jointIndex])),
      );
      const targets = groundTruth.map((pose) => ({ joints: pose.map(transform) }));
      return scorePck(targets, predictions, SKELETONS.lsp).metrics;
    };
    expect(computeMetrics(0).pck).toBe(100);
    expect(computeMetrics(2).pck).toBeLessThanOrEqual(computeMetrics(1).pck);
    expect(computeMetrics(1).auc).toBeLessThanOrEqual(computeMetrics(1).pck);
    const transformedMetrics = computeMetrics(1, (joint) => transformPoint(affine, joint));
    expect(transformedMetrics).toEqual(toApproximateMatcher(computeMetrics(1)));
  });

  testProperty("AP is 100 for the ground truth, is order-invariant, and decreases with a false positive", (random) => {
    const posesByImage = range(3).map(() => samplePoses(random, 17));
    const sampleDetections = (maxError) =>
      posesByImage.map((poses) => ({
        instances: poses.map((joints) => ({ joints, box: boundingBox(joints), area: 1e4, crowd: false })),
        detections: poses.map((pose) => ({
          pose: pose.map((joint) => translate(joint, samplePoint(random, maxError))),
          score: random.uniform(),
          area: 1e4,
        })),
      }));
    const computeMetrics = (images) => computeAveragePrecision(images, getOksSigmas(SKELETONS.coco));
    expect(computeMetrics(sampleDetections(0))).toMatchObject(toApproximateMatcher({ ap: 100, ar: 100 }));
    const noisyImages = sampleDetections(12);
    const shuffledImages = random
      .toShuffled(noisyImages)
      .map((image) => ({ ...image, detections: random.toShuffled(image.detections) }));
    expect(computeMetrics(shuffledImages)).toEqual(computeMetrics(noisyImages));
    const falsePositive = { instances: [], detections: [{ ...noisyImages[0].detections[0], score: 2 }] };
    expect(computeMetrics([...noisyImages, falsePositive]).ap).toBeLessThan(computeMetrics(noisyImages).ap);
  });

  testProperty("scoreRetrieval is invariant to embedding scale and sequence order, with a monotonic CMC", (random) => {
    const sequences = range(24).map((index) => ({
      person: `p${index % 6}`,
      condition: `${Math.floor(index / 6)}`,
      view: "",
      embedding: Float32Array.from(sampleNormals(random, 6), (noise) => noise + (index % 6)),
    }));
    const computeScores = (inputs) => scoreRetrieval(inputs, { protocol: "default", partCount: 2 });
    const scaledSequences = random
      .toShuffled(sequences)
      .map((sequence) => ({ ...sequence, embedding: sequence.embedding.map((value) => -4 * value) }));
    expect(computeScores(scaledSequences).metrics).toEqual(toApproximateMatcher(computeScores(sequences).metrics));
    const cmcCurve = range(24).map((index) => computeScores(sequences).getRankAccuracy(index + 1));
    expect([cmcCurve, cmcCurve.at(-1)]).toEqual([cmcCurve.toSorted((a, b) => a - b), 100]);
  });

  testProperty("computeMeanPartDistance satisfies the metric axioms", (random) => {
    const [a, b, c] = range(3).map(() => Float32Array.from(sampleNormals(random, 12)));
    const measureDistance = (from, to) => computeMeanPartDistance(from, to, 3);
    expect([measureDistance(a, a), measureDistance(a, b)]).toEqual([0, measureDistance(b, a)]);
    expect(measureDistance(a, c)).toBeLessThanOrEqual(measureDistance(a, b) + measureDistance(b, c));
  });

  testProperty("top-k accuracy counts the clips with fewer than k classes above their label", (random) => {
    const predictions = range(20).map(() => ({
      scores: sampleNormals(random, 9),
      label: random.integer(9),
      className: "a",
    }));
    const labelRanks = predictions.map(({ scores, label }) => scores.filter((score) => score > scores[label]).length);
    const computeTopK = (k) => 5 * labelRanks.filter((rank) => rank < k).length;
    const expected = { top1: computeTopK(1), top5: computeTopK(5) };
    expect(computeAccuracy(predictions).metrics).toEqual(toApproximateMatcher(expected));
  });
});

describe("round trips", () => {
  const sampleShape = (random, minRank) => range(minRank + random.integer(4)).map(() => random.integer(5));
  const sampleString = (random) =>
    random
      .toShuffled([...'é"\\\n\0/😀 a,{'])
      .slice(random.integer(8))
      .join("");

  testProperty("safetensors files preserve any tensors, names and metadata", async (random) => {
    const entries = Object.entries(TYPED_ARRAY_BY_DTYPE).map(([dtype, TypedArray]) => {
      const shape = sampleShape(random, 0);
      const bytes = new Uint8Array(countElements(shape) * TypedArray.BYTES_PER_ELEMENT).map(() => random.uint32());
      return [sampleString(random), { dtype, shape, data: new TypedArray(bytes.buffer) }];
    });
    const path = writeTempFile("");
    const content = {
      tensors: Object.fromEntries(entries),
      metadata: { [sampleString(random)]: sampleString(random) },
    };
    await writeSafetensors(path, content);
    expect(await readSafetensors(path)).toEqual(content);
  });

  testProperty("MAT files preserve arrays of any shape", async (random) => {
    const path = writeTempFile("");
    const shape = sampleShape(random, 2);
    const array = { dtype: "float64", shape, data: Float64Array.from(sampleNormals(random, countElements(shape))) };
    writeMat(path, { array });
    expect(await readMat(path)).toEqual({ array });
  });

  testProperty("readPickle preserves nested values", async (random) => {
    const sampleValue = (depth) => {
      if (depth === 0) return random.toShuffled([null, true, random.uint32() | 0, sampleString(random)])[0];
      const items = range(random.integer(4)).map(() => sampleValue(random.integer(depth)));
      return random.bernoulli(0.5) ? items : Object.fromEntries(items.map((item) => [sampleString(random), item]));
    };
    const value = sampleValue(6);
    expect(await readPickle(writeTempFile(encodePickle(value)))).toEqual(value);
  });

  testProperty("fromPartVectors inverts toPartVectors", (random) => {
    const partCount = 1 + random.integer(8);
    const embedding = Float32Array.from(sampleNormals(random, partCount * (1 + random.integer(8))));
    expect(fromPartVectors(toPartVectors(embedding, partCount))).toEqual(embedding);
  });
});
