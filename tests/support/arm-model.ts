import { join } from "node:path";
import { createFloat32Array } from "../../src/core/ndarray.js";
import { averagePool, batchNorm, conv, input } from "../../src/graph/layers.js";
import { initialWeights } from "../../src/graph/weights.js";
import { writeModel } from "../../src/models/model-file.js";
import { makeSkeleton } from "../../src/runtime/pose/skeleton.js";
import { heatmapOutputs } from "../../src/tasks/pose/models/head.js";
import { ARM_JOINTS } from "./onnx-networks.js";
import { createTempDirectory } from "./temp-directory.js";

/** Writes a trainable model for `createArmScene`: each heatmap is the excess of one color over the other two. */
export async function writeTrainableArmModel(path = join(createTempDirectory(), "arm.safetensors")) {
  const features = batchNorm(averagePool(input(3, 96, 96), { kernel: 5, stride: 4, padding: 2 }), "norm");
  const graph = heatmapOutputs([{ features, heatmaps: conv(features, "head", 3, { bias: false }) }]);
  const headWeight = createFloat32Array([1, -1, -1, -1, 1, -1, -1, -1, 1], [3, 3, 1, 1]);
  const card = {
    task: "pose",
    architecture: "custom",
    input: { width: 96, height: 96, channels: "rgb", mean: [0], std: [0.25] },
    skeleton: makeSkeleton({ joints: ARM_JOINTS }, "arm"),
  };
  await writeModel(path, { card, graph, weights: { ...initialWeights(graph, 0), "head.weight": headWeight } });
  return path;
}
