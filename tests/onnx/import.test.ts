import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { StringStringEntryProtoSchema, ValueInfoProtoSchema } from "onnx-buf";
import { expect, test } from "vitest";
import { importModel } from "../../src/api/import.js";
import {
  boxFromCorner,
  computeCropToImageAffine,
  expandToAspectRatio,
  scaleBox,
  transformPoint,
} from "../../src/core/geometry.js";
import { mean, range } from "../../src/core/math.js";
import { countElements, createFloat32Array, stackArrays, unstackArray } from "../../src/core/ndarray.js";
import { readImage } from "../../src/media/images.js";
import { softmax } from "../../src/runtime/action/timeline.js";
import { openExportedModel } from "../../src/runtime/node/session.js";
import { findPeakIndex } from "../../src/runtime/pose/codecs.js";
import { extractCrop, predictCropKeypoints } from "../../src/runtime/pose/estimator.js";
import { scorePosePredictions } from "../../src/tasks/pose/score.js";
import { computeMaxAbsError } from "../support/golden.js";
import { writeTempFiles } from "../support/pose-data.js";
import { getSharedPath, hasSharedData } from "../support/shared.js";
import { createTempOnnxPath, writeThirdPartyOnnx } from "./third-party-models.js";

const CHANNEL_NAMES = ["red", "green", "blue"];
/** The test models output one heatmap for each color channel. */
const skeleton = CHANNEL_NAMES;
const channels = "rgb";
const POOL_4X4 = { kernel_shape: [4, 4], strides: [4, 4] };
const COLORS = [
  [10, 20, 30],
  [200, 100, 0],
  [0, 51, 255],
];

const emitPooledHeatmaps = (onnx, x) => ({ heatmaps: onnx.op("AveragePool", [x], POOL_4X4) });
const emitMean = (onnx, x, ...axes) => onnx.op("ReduceMean", [x], { axes, keepdims: 0 });

async function importAndOpen(task, path, options) {
  const { model } = await importModel(task, path, {
    out: createTempOnnxPath(),
    ...(task !== "gait" && { channels }),
    ...options,
  });
  return openExportedModel(model);
}

/** Returns a batch with one uniformly colored sample for each of `colors`. */
function createSolidPixels(colors, ...size) {
  const data = Uint8Array.from(colors.flatMap((color) => Array(countElements(size)).fill(color).flat()));
  return { dtype: "uint8", shape: [colors.length, ...size, colors[0].length], data };
}

/** Returns the top-left value of each heatmap in a batch of three samples with three joints. */
const getTopLeftValues = ({ data, shape }) => range(9).map((index) => data[index * shape[2] * shape[3]]);

test.each([1, 2])(
  "an opset 8 model with a fixed batch size of %i accepts any batch size and is normalized",
  async (batchSize) => {
    const emitOutputs = (onnx, x) => {
      const normWeights = [2, 0, 0, 1].map((value) => onnx.constant(createFloat32Array([value, value, value])));
      const attributes = { spatial: 0, epsilon: { float: 0 } };
      return emitPooledHeatmaps(onnx, onnx.op("BatchNormalization", [x, ...normWeights], attributes));
    };
    const editModel = (model) => {
      model.irVersion = 3n;
      model.opsetImport[0].version = 8n;
      model.graph.input.unshift(...model.graph.initializer.map(({ name }) => create(ValueInfoProtoSchema, { name })));
    };
    const path = writeThirdPartyOnnx([batchSize, 3, 16, 8], emitOutputs, { editModel });
    const model = await importAndOpen("pose", path, { skeleton, channels: "bgr", range: 255, mean: [1, 2, 3], std: 4 });
    expect(model.card.input).toMatchObject({ height: 16, width: 8, channels: "bgr" });
    const heatmaps = await model.run(createSolidPixels(COLORS, 16, 8));
    expect(heatmaps.shape).toEqual([3, 3, 4, 2]);
    const expected = COLORS.flatMap((color) => color.toReversed().map((value, i) => (2 * (value - i - 1)) / 4));
    expect(computeMaxAbsError(getTopLeftValues(heatmaps), expected)).toBeLessThan(1e-4);
  },
);

test("a model with a channels-last uint8 input receives unscaled pixels", async () => {
  const emitOutputs = (onnx, x) => {
    const { heatmaps } = emitPooledHeatmaps(onnx, onnx.transpose(onnx.cast(x, "float32"), 0, 3, 1, 2));
    return { maps: onnx.transpose(heatmaps, 0, 2, 3, 1) };
  };
  const path = writeThirdPartyOnnx(["n", "h", "w", 3], emitOutputs, { dtype: "uint8" });
  const model = await importAndOpen("pose", path, { skeleton, size: "16x8" });
  const heatmaps = await model.run(createSolidPixels(COLORS, 16, 8));
  expect([heatmaps.shape, getTopLeftValues(heatmaps)]).toEqual([[3, 3, 4, 2], COLORS.flat()]);
});

test("importModel inlines external data and counts MACs", async () => {
  const emitOutputs = (onnx, x) => ({
    maps: onnx.op("Conv", [x, onnx.constant(createFloat32Array(Array(144).fill(1), [3, 3, 4, 4]))], POOL_4X4),
  });
  const editModel = ({ graph: { initializer } }, directory) => {
    writeFileSync(join(directory, "weights.data"), Buffer.concat([Buffer.alloc(8), initializer[0].rawData]));
    const entries = Object.entries({ location: "weights.data", offset: "8", length: "576" });
    const externalData = entries.map(([key, value]) => create(StringStringEntryProtoSchema, { key, value }));
    Object.assign(initializer[0], { rawData: new Uint8Array(), dataLocation: 1, externalData });
  };
  const path = writeThirdPartyOnnx(["n", 3, 16, 8], emitOutputs, { editModel });
  const { model, gmacs } = await importModel("pose", path, {
    out: createTempOnnxPath(),
    skeleton,
    channels,
    range: 255,
  });
  const heatmaps = await (await openExportedModel(model)).run(createSolidPixels(COLORS, 16, 8));
  expect(getTopLeftValues(heatmaps)[0]).toBeCloseTo(16 * 60, 2);
  expect(gmacs).toBe((144 * 4 * 2) / 1e9);
});

test.each([64, 96])("SimCC outputs in the order y, x decode to their keypoints at a width of %i", async (width) => {
  const emitMax = (onnx, x, axis) => onnx.op("ReduceMax", [x], { axes: [axis], keepdims: 0 });
  const path = writeThirdPartyOnnx(["n", 3, 64, width], (onnx, x) => ({
    simcc_y: emitMax(onnx, x, 3),
    simcc_x: emitMax(onnx, x, 2),
  }));
  const model = await importAndOpen("pose", path, { skeleton, std: 0.5 });
  const pixels = createSolidPixels([[0, 0, 0]], 64, width);
  const peaks = [
    { x: 21, y: 42, intensity: 255 },
    { x: 50, y: 19, intensity: 102 },
    { x: 32, y: 31, intensity: 51 },
  ];
  for (const [joint, { x, y, intensity }] of peaks.entries()) pixels.data[3 * (y * width + x) + joint] = intensity;
  const [keypoints] = await predictCropKeypoints(model, pixels, [boxFromCorner(0, 0, width, 64)], false);
  const toCoordinates = (points) => points.flatMap(({ x, y }) => [x, y]);
  expect(computeMaxAbsError(toCoordinates(keypoints), toCoordinates(peaks))).toBeLessThan(0.05);
  expect(keypoints.map(({ score }) => score)).toEqual([1, 0.8, 0.4].map((score) => expect.closeTo(score, 5)));
});

test.each([
  [
    "channels first",
    ["n", 3, 4, 8, 8],
    (onnx, x) => ({ logits: emitMean(onnx, x, 2, 3, 4), other: emitMean(onnx, x, 1, 2, 3) }),
  ],
  [
    "time first and a softmax",
    [1, 4, 3, 8, 8],
    (onnx, x) => ({ out: onnx.op("Softmax", [emitMean(onnx, x, 1, 3, 4)]) }),
  ],
  ["per-frame scores", ["n", 3, "t", 8, 8], (onnx, x) => ({ out: emitMean(onnx, x, 3, 4) })],
  ["a clip axis", ["n", 1, 3, 4, 8, 8], (onnx, x) => ({ out: emitMean(onnx, x, 1, 3, 4, 5) })],
])("an action model with %s returns logits for any frame count", async (_, inputShape, emitOutputs) => {
  const path = writeThirdPartyOnnx(inputShape, emitOutputs);
  const model = await importAndOpen("action", path, { classes: CHANNEL_NAMES, frames: 4, range: 1 });
  const { data, shape } = await model.run(createSolidPixels(COLORS, 7, 8, 8));
  expect(shape).toEqual([3, 3]);
  const expected = softmax(COLORS[1].map((value) => value / 255));
  expect(computeMaxAbsError(softmax([...data.slice(3, 6)]), expected)).toBeLessThan(1e-5);
});

test("a gait model receives silhouettes at its fixed size and frame count", async () => {
  const path = writeThirdPartyOnnx(["n", 2, 64, 64], (onnx, x) => ({ features: emitMean(onnx, x, 2, 3) }));
  const frames = createSolidPixels([[0], [255], [0], [51]], 64, 44);
  const model = await importAndOpen("gait", path);
  const { shape, data } = await model.run({ ...frames, shape: [1, ...frames.shape] });
  expect(shape).toEqual([1, 2, 1]);
  expect(computeMaxAbsError([...data], [44 / 64, 44 / 64 / 5])).toBeLessThan(1e-5);
});

const emitOneVector = (onnx, x) => ({ out: emitMean(onnx, x, 2, 3) });
const emitTwoVectors = (onnx, x) => ({ a: emitMean(onnx, x, 2, 3, 4), b: emitMean(onnx, x, 1, 2, 3) });

test.each([
  [
    "pose",
    ["n", 3, "h", "w"],
    emitPooledHeatmaps,
    {},
    /third-party.onnx: the file does not record its input size.*--size/,
  ],
  ["pose", ["n", 3, 16, 8], emitPooledHeatmaps, { size: 32 }, /fixed at 16x8, but --size is 32x32/],
  ["pose", ["n", 3, 16, 8], emitPooledHeatmaps, {}, /3 joints.*--skeleton/],
  ["pose", ["n", 3, 16, 8], emitPooledHeatmaps, { mean: [124, 116, 104] }, /Add --range 255/],
  ["pose", ["n", 3, 16, 8], emitPooledHeatmaps, { output: "heatmap" }, /Did you mean "heatmaps"/],
  ["pose", ["n", 3, 16, 8], emitOneVector, {}, /must output heatmaps.*out \[2, 3\]/],
  ["action", ["n", 3, 16, 8], emitPooledHeatmaps, {}, /shape is \[\?, 3, 16, 8\], but this task requires NCTHW/],
  [
    "action",
    ["n", 3, 4, 8, 8],
    emitTwoVectors,
    { output: "a", channels: undefined },
    /does not record its channel order/,
  ],
  ["action", ["n", 3, 4, 8, 8], emitTwoVectors, {}, /a \[2, 3\], b \[2, 8\]. Select with --output/],
])(
  "importModel rejects an ambiguous or unsupported %s model of %j (%#)",
  (task, shape, emitOutputs, options, message) =>
    expect(importAndOpen(task, writeThirdPartyOnnx(shape, emitOutputs), options)).rejects.toThrow(message),
);

test("a model without a card must be imported, and a model with a card cannot be imported again", async () => {
  const path = writeThirdPartyOnnx(["n", 3, 16, 8], emitPooledHeatmaps);
  await expect(openExportedModel(path)).rejects.toThrow(/lissom import/);
  const { model } = await importModel("pose", path, { out: createTempOnnxPath(), skeleton, channels });
  await expect(importAndOpen("pose", model)).rejects.toThrow(/already a lissom model/);
  await expect(importModel("pose", path, { out: model, skeleton, channels })).rejects.toThrow(/already exists/);
});

test.skipIf(!hasSharedData)("Ultralight-SimplePose reaches its reference AP with argmax decoding", async () => {
  const model = await importAndOpen("pose", getSharedPath("data/pose/ultralight-simplepose/deploy.onnx"), {
    skeleton: "coco",
  });
  const annotationPath = getSharedPath("data/pose/coco-mini/annotations/person_keypoints_val2017.json");
  const { images, annotations } = JSON.parse(readFileSync(annotationPath, "utf8"));
  const results = [];
  for (const { image_id, bbox } of annotations.filter((annotation) => annotation.num_keypoints > 0)) {
    const fileName = images.find(({ id }) => id === image_id).file_name;
    const image = await readImage(getSharedPath(`data/pose/coco-mini/images/val2017/${fileName}`));
    const crop = scaleBox(expandToAspectRatio(boxFromCorner(...bbox), model.card.input), 1.25);
    const [heatmaps] = unstackArray(await model.run(stackArrays([extractCrop(image, crop, model.card.input)])));
    const heatmapToImage = computeCropToImageAffine(crop, { width: 48, height: 64 });
    const keypoints = unstackArray(heatmaps).map(({ data: heatmap }) => {
      const peakIndex = findPeakIndex(heatmap);
      const { x, y } = transformPoint(heatmapToImage, { x: peakIndex % 48, y: Math.floor(peakIndex / 48) });
      return [x, y, heatmap[peakIndex]];
    });
    const score = mean(keypoints.map((keypoint) => keypoint[2]));
    results.push({ image_id, category_id: 1, keypoints: keypoints.flat(), score });
  }
  const resultsPath = join(writeTempFiles({ "results.json": results }), "results.json");
  const { metrics } = await scorePosePredictions(annotationPath, resultsPath);
  expect(metrics.ap).toBeCloseTo(48.8, 1);
});
