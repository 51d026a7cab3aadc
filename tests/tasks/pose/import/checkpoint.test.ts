import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { importModel } from "../../../../src/api/import.js";
import { freezeNetwork } from "../../../../src/backend/passes/freeze.js";
import { addKeyPrefix } from "../../../../src/core/collections.js";
import { readSafetensors, writeSafetensors } from "../../../../src/formats/safetensors.js";
import { listWeights } from "../../../../src/graph/graph.js";
import { SKELETONS } from "../../../../src/runtime/pose/skeleton.js";
import { openModel } from "../../../../src/tasks/model-loading.js";
import {
  describePoseCheckpoint,
  describePublishedPoseCheckpoint,
} from "../../../../src/tasks/pose/import/checkpoint.js";
import { buildPoseModel } from "../../../../src/tasks/pose/models/registry.js";
import { copyToDevice } from "../../../../src/torch/functional.js";
import { scope } from "../../../../src/torch/scope.js";
import { computeRelativeError, createDeterministicWeights } from "../../../support/golden.js";
import { getSharedPath, hasSharedData } from "../../../support/shared.js";
import { createTempDirectory } from "../../../support/temp-directory.js";

const SIZE = { width: 64, height: 64 };
const COCO_OPTIONS = { size: SIZE, channels: "rgb", skeleton: "coco" };
const createModelPath = () => join(createTempDirectory(), "model.safetensors");

/** Creates weights with no data, since `describePoseCheckpoint` reads only keys and shapes. */
function createWeightShapes(name, joints, renameKey = (key) => key) {
  return Object.fromEntries(
    listWeights(buildPoseModel(name, joints, SIZE)).map(({ key, shape }) => [renameKey(key), { shape }]),
  );
}
const inferCard = async (weights, otherKeys = [], options = {}) =>
  (await describePoseCheckpoint({ weights, otherKeys }, { ...COCO_OPTIONS, ...options }, "f")).card;

async function writeWeightsFile(tensors) {
  const path = join(createTempDirectory(), "weights.safetensors");
  await writeSafetensors(path, { tensors, metadata: {} });
  return path;
}

test.each([
  "hourglass-8x256",
  "hourglass-2x64-b2",
  "pyranet-4x128",
  "hrnet-w32",
  "hrnet-w48",
  "resnet18",
  "resnet34",
  "resnet50",
  "resnet101",
  "resnet152",
])("describePoseCheckpoint infers %s from its weight keys", async (name) =>
  expect((await inferCard(createWeightShapes(name, 17))).architecture).toBe(name),
);

test("describePoseCheckpoint infers the normalization from the origin, and options override it", async () => {
  const hourglass = createWeightShapes("hourglass-2x256", 17);
  const inferInput = async (otherKeys, channels) => (await inferCard(hourglass, otherKeys, { channels })).input;
  expect(await inferInput([], "bgr")).toMatchObject({ channels: "bgr", std: [0.229, 0.224, 0.225] });
  expect(await inferInput(["arch", "epoch"])).toMatchObject({ channels: "rgb", std: [1, 1, 1] });
  expect(await inferInput(["arch", "epoch"], "bgr")).toMatchObject({ channels: "bgr" });
  await expect(inferInput([])).rejects.toThrow(/does not record its channel order \(--channels.*--data/);
});

describe("the skeleton of a checkpoint with 17 joints", () => {
  const weights = createWeightShapes("hrnet-w32", 17, (key) => `backbone.${key}`);
  const animalJoints = SKELETONS.coco.joints.map((name) => name.replace("wrist", "paw"));

  function inferCardOnData(keypoints) {
    const file = join(createTempDirectory(), "train.json");
    const annotation = { id: 1, image_id: 1, category_id: 1, keypoints: keypoints.flatMap(() => [5, 5, 2]) };
    const images = [{ id: 1, file_name: "a.jpg", width: 9, height: 9 }];
    const categories = [{ id: 1, name: "subject", keypoints }];
    writeFileSync(file, JSON.stringify({ images, annotations: [{ ...annotation, bbox: [0, 0, 9, 9] }], categories }));
    return inferCard(weights, [], { skeleton: undefined, data: [file] });
  }

  test("is not assumed to be COCO's", async () => {
    const name = "hrnet_w32_ap10k_256x256-18aac840_20211029.pth";
    await expect(describePoseCheckpoint({ weights, otherKeys: [] }, {}, name)).rejects.toThrow(
      /input size .* or the names of its 17 joints \(--skeleton coco, or/,
    );
  });

  test.each([
    ["the dataset's, if that has 17 joints", animalJoints, animalJoints],
    ["COCO's, if the dataset has fewer", ["nose", "left_eye"], SKELETONS.coco.joints],
  ])("is %s", async (_, datasetJoints, expectedJoints) => {
    expect((await inferCardOnData(datasetJoints)).skeleton.joints).toEqual(expectedJoints);
  });

  test("is required if the dataset has COCO's joints in another order", async () => {
    await expect(inferCardOnData(SKELETONS.coco.joints.toReversed())).rejects.toThrow(/--skeleton/);
  });
});

test("describePoseCheckpoint requires the input size unless the file has a published name", async () => {
  const checkpoint = { weights: createWeightShapes("resnet18", 17), otherKeys: [] };
  await expect(describePoseCheckpoint(checkpoint, {}, "best.pth")).rejects.toThrow(/best.pth: .*--size.*--data/);
  const { card } = await describePoseCheckpoint(checkpoint, {}, "pose_resnet_18_128x96.pth");
  expect(card.input).toMatchObject({ height: 128, width: 96 });
});

test.each([
  ["pose_resnet_101_384x288.pth", "", false, "bgr"],
  ["pose_resnet_101_384x288.pth", "", true, "rgb"],
  ["pose_hrnet_w32_384x288.pth", "", false, "rgb", "hrnet-w32"],
  ["res101_coco_384x288-8c71bdc9_20200709.pth", "backbone.", false, "rgb"],
])(
  "describePublishedPoseCheckpoint infers the channel order of %s (%#)",
  async (name, prefix, isLegacy, channels, architecture = "resnet101") => {
    const weights = createWeightShapes(architecture, 17, (key) => prefix + key);
    const { card } = await describePublishedPoseCheckpoint({ weights, otherKeys: [] }, name, isLegacy);
    expect(card).toMatchObject({ architecture, input: { height: 384, width: 288, channels } });
  },
);

test.each(["head", "keypoint_head"])(
  "describePoseCheckpoint strips MMPose's backbone and %s prefixes",
  async (head) => {
    const renameKey = (key) => `${/^(deconv|final)/.test(key) ? head : "backbone"}.${key}`;
    const weights = { ...createWeightShapes("resnet50", 17, renameKey), "data_preprocessor.mean": { shape: [3] } };
    const described = await describePoseCheckpoint({ weights, otherKeys: [] }, { size: SIZE, skeleton: "coco" }, "f");
    expect(described.weights).toEqual(createWeightShapes("resnet50", 17));
  },
);

test("importModel keeps the weights, a custom skeleton and the licence", async () => {
  const weights = createDeterministicWeights(buildPoseModel("hourglass-1x16", 3, SIZE));
  const file = await writeWeightsFile(addKeyPrefix("module.", weights));
  const out = createModelPath();
  await expect(importModel("pose", file, { out })).rejects.toThrow(/--size.*--channels.*3 joints \(--skeleton a list/);
  const options = { out, skeleton: ["left_ear", "right_ear", "tail"], size: "128x64", channels: "rgb", licence: "CC0" };
  await importModel("pose", file, options);
  expect(await openModel(out)).toMatchObject({
    weights,
    card: { skeleton: { mirror: [1, 0, 2] }, input: { height: 128, width: 64 }, pretrained: { licence: "CC0" } },
  });
  await expect(importModel("pose", file, options)).rejects.toThrow(/already exists/);
  const mismatchedOptions = { ...options, out: createModelPath(), model: "hourglass-1x32" };
  await expect(importModel("pose", file, mismatchedOptions)).rejects.toThrow(
    /conv1.weight has shape \[4, 3, 7, 7\] instead of \[8, 3, 7, 7\]/,
  );
  await expect(openModel(file)).rejects.toThrow(/lissom import/);
});

test("openModel rejects a newer format version", async () => {
  const path = createModelPath();
  await writeSafetensors(path, { tensors: {}, metadata: { lissom: "model", version: "99", header: "{}" } });
  await expect(openModel(path)).rejects.toThrow(/a newer lissom wrote this file in format 99/);
});

describe.skipIf(!hasSharedData)("importModel on files saved by PyTorch", () => {
  test("a full checkpoint reproduces PyTorch's heatmaps", async () => {
    const { model } = await importModel("pose", getSharedPath("golden/import/hourglass-1x32.pth"), {
      out: createModelPath(),
      size: 64,
      channels: "rgb",
      skeleton: "mpii",
    });
    const { graph, weights } = await openModel(model);
    const { tensors } = await readSafetensors(getSharedPath("golden/import/hourglass-1x32.safetensors"));
    scope(() => {
      const { heatmaps } = freezeNetwork(graph, weights, { device: "cpu", precision: "float32" }).forward(
        copyToDevice(tensors.input),
      );
      expect(computeRelativeError(heatmaps, tensors["heatmaps.0"])).toBeLessThan(1e-4);
    });
  });
});
