import { describe, expect, test } from "vitest";
import { Network } from "../../../src/backend/network.js";
import { createNoiseArray } from "../../../src/core/ndarray.js";
import { countMacs } from "../../../src/graph/count.js";
import { listWeights } from "../../../src/graph/graph.js";
import { initialWeights } from "../../../src/graph/weights.js";
import { makeSkeleton, SKELETONS } from "../../../src/runtime/pose/skeleton.js";
import { extendPoseModel } from "../../../src/tasks/pose/extension/model.js";
import { extendSkeleton, getFineTuningSkeleton } from "../../../src/tasks/pose/extension/skeleton.js";
import { buildPoseModel } from "../../../src/tasks/pose/models/registry.js";
import { copyToDevice } from "../../../src/torch/functional.js";
import { scope } from "../../../src/torch/scope.js";

const base = { path: "base.safetensors", card: { skeleton: SKELETONS.lsp } };
const createDataset = (joints, rest) => ({ skeleton: makeSkeleton({ joints, ...rest }, "test") });

describe("the extended skeleton", () => {
  test("appends each dataset's new joints, with their pairs and limbs", () => {
    const datasets = [
      createDataset(["LeftWrist", "left_plate", "right_plate"], { limbs: [[0, 1]] }),
      createDataset(["ball"], { mirror: [0] }),
    ];
    const { joints, mirror, limbs } = extendSkeleton(base, datasets);
    expect(joints).toEqual([...SKELETONS.lsp.joints, "left_plate", "right_plate", "ball"]);
    expect(mirror).toEqual([...SKELETONS.lsp.mirror, 15, 14, 16]);
    expect(limbs).toEqual([[11, 14], ...SKELETONS.lsp.limbs]);
  });

  test("has no flip indices if the side of a new joint is unknown", () => {
    expect(extendSkeleton(base, [createDataset(["racket"])]).mirror).toBeNull();
  });

  test("requires a new joint, and fine-tuning requires the same joints in any order", () => {
    expect(() => extendSkeleton(base, [createDataset(["neck"])])).toThrow(/already has every joint.*--init/);
    const reversed = createDataset(SKELETONS.lsp.joints.toReversed()).skeleton;
    expect(getFineTuningSkeleton(base, reversed)).toBe(SKELETONS.lsp);
    expect(() => getFineTuningSkeleton(base, SKELETONS.mpii)).toThrow(/only one of them has pelvis, thorax/);
  });
});

test("training mode changes neither the base model's heatmaps nor its batch norm statistics", () => {
  const graph = buildPoseModel("mobilenetv2", 14, { width: 32, height: 32 });
  const weights = initialWeights(graph, 0);
  const skeleton = extendSkeleton(base, [createDataset(["left_plate", "right_plate"])]);
  const model = extendPoseModel({ ...base, graph, weights }, { skeleton }, 0);
  const hardware = { device: "cpu", precision: "float32" };
  using baseNetwork = Network.load(graph, weights, hardware);
  using network = Network.load(model.trainingGraph, model.weights, hardware);
  scope(() => {
    const images = copyToDevice(createNoiseArray([2, 3, 32, 32])).to("float32");
    const { heatmaps } = network.forward(images, { training: true });
    expect(heatmaps.slice(1, 0, 14).numbers()).toEqual(baseNetwork.forward(images).heatmaps.numbers());
  });
  const statistics = network.read();
  expect(statistics["base.bn1.running_mean"].data).toEqual(weights["bn1.running_mean"].data);
  expect(statistics["extension.0.pointwise.1.running_mean"].data.some(Boolean)).toBe(true);
});

test.each(["mobilenetv2", "hourglass-2x64", "resnet18", "hrnet-w32", "vitpose-small-simple"])(
  "extending %s trains only a branch that adds at most 15% of its operations",
  (architecture) => {
    const graph = buildPoseModel(architecture, 14, { width: 192, height: 256 });
    const weights = Object.fromEntries(listWeights(graph).map(({ key }) => [key, key]));
    const skeleton = extendSkeleton(base, [createDataset(["left_plate", "right_plate"])]);
    const model = extendPoseModel({ ...base, graph, weights }, { skeleton }, 0);
    expect(model.graph.heatmaps.shape.slice(1)).toEqual([16, 64, 48]);
    expect(countMacs(model.graph) / countMacs(graph)).toBeLessThan(1.15);
    const trainedKeys = listWeights(model.trainingGraph).flatMap(({ key, statistic }) => (statistic ? [] : key));
    expect(new Set(trainedKeys.map((key) => key.split(".")[0]))).toEqual(new Set(["extension"]));
  },
);
