import { describe, expect, test } from "vitest";
import { selectAffineKernel } from "../../src/backend/kernels/norm.js";
import { freezeNetwork } from "../../src/backend/passes/freeze.js";
import { observeActivationRanges, selectCalibrationRange } from "../../src/backend/passes/quantize.js";
import { createTarget } from "../../src/backend/target.js";
import { mapValues } from "../../src/core/collections.js";
import { listNodes } from "../../src/graph/graph.js";
import { add, conv, input, maxPool, relu } from "../../src/graph/layers.js";
import { buildActionModel } from "../../src/tasks/action/models/registry.js";
import { buildGaitModel } from "../../src/tasks/gait/models/registry.js";
import { buildPoseModel } from "../../src/tasks/pose/models/registry.js";
import { capabilities } from "../../src/torch/device.js";
import { copyToDevice, tensor } from "../../src/torch/functional.js";
import { keep } from "../../src/torch/scope.js";
import { hasOperator } from "../../src/torch/tensor.js";
import { withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

const FLOAT32 = { device: "cpu", precision: "float32" };
const INPUT_SPEC = { width: 64, height: 64, mean: [0, 0, 0] };

/** Calibrates on `x`, and returns the float32 outputs, the int8 outputs and the nodes of the int8 network. */
function runQuantized(graph, weights, x, precision) {
  const ranges = [];
  using floatNetwork = freezeNetwork(graph, weights, FLOAT32);
  const observe = (output) => ranges.push(keep(observeActivationRanges(output).max(0)));
  const expected = floatNetwork.forward(x, { observe });
  using int8Network = freezeNetwork(graph, weights, { device: "cpu", precision }, ranges);
  return { expected, actual: int8Network.forward(x), nodes: listNodes(int8Network.graph) };
}

describe.skipIf(!capabilities.cpuInt8)("quantizeGraph", () => {
  test.each([
    ["hourglass-2x32", buildPoseModel("hourglass-2x32", 5, INPUT_SPEC), [2, 3, 64, 64]],
    ["mobilenetv2", buildPoseModel("mobilenetv2", 5, INPUT_SPEC), [1, 3, 64, 64]],
    ["resnet50", buildPoseModel("resnet50", 5, INPUT_SPEC), [1, 3, 64, 64]],
    ["deepgaitv2-10-w8", buildGaitModel("deepgaitv2-10-w8", 5), [2, 1, 3, 64, 44]],
    ["i3d-w8", buildActionModel("i3d-w8", 5, INPUT_SPEC), [1, 3, 8, 64, 64]],
  ])(
    "keeps every output of %s close to float32",
    withTensorScope((_, graph, shape) => {
      const weights = createDeterministicWeights(graph);
      const x = copyToDevice(createDeterministicArray("x", shape));
      for (const precision of ["float32", "bfloat16"]) {
        const { expected, actual, nodes } = runQuantized(graph, weights, x, precision);
        for (const name of Object.keys(graph)) {
          expect(computeRelativeError(actual[name], expected[name]), name).toBeLessThan(0.03);
        }
        const ungroupedConvs = nodes.filter((node) => node.op === "conv" && node.groups === 1);
        expect(ungroupedConvs.filter((node) => node.int8).length).toBeGreaterThan(0.8 * ungroupedConvs.length);
      }
    }),
  );

  test.runIf(hasOperator("lissom::pointwise_integers")).each([[[3, 80, 7, 5]], [[2, 48, 3, 9, 9]]])(
    "selects fused 1×1 kernels for %j that match oneDNN within bfloat16 rounding",
    withTensorScope((shape) => {
      const inputNode = input(...shape.slice(1));
      const hidden = relu(conv(inputNode, "a", 144));
      const sum = relu(add(conv(hidden, "b", shape[1], { bias: false }), inputNode));
      const branches = { sum: add(sum, sum), signed: add(conv(inputNode, "c", 32), conv(inputNode, "d", 32)) };
      const graph = mapValues(branches, (node) => maxPool(node, { kernel: 1 }));
      const weights = createDeterministicWeights(graph);
      const x = copyToDevice(createDeterministicArray("x", shape)).to("bfloat16").to("float32");
      const reference = runQuantized(graph, weights, x, "float32");
      const fused = runQuantized(graph, weights, x, "bfloat16");
      const countFusedNodes = ({ nodes }) => nodes.filter((node) => node.int8 && node.tiled).length;
      expect([reference, fused].map(countFusedNodes)).toEqual([0, 4]);
      for (const name of Object.keys(graph)) {
        expect(computeRelativeError(fused.actual[name], reference.actual[name]), name).toBeLessThan(2 ** -7);
      }
    }),
  );

  test(
    "preserves a channel whose magnitude is 50 times smaller than the other's",
    withTensorScope(() => {
      const convRelu = (x, key) => relu(conv(x, key, 2, { bias: false }));
      const graph = { y: ["a", "b", "c"].reduce(convRelu, input(2, 8, 8)) };
      const createWeight = (...values) => ({ dtype: "float32", shape: [2, 2, 1, 1], data: Float32Array.from(values) });
      const weights = {
        "a.weight": createWeight(1, 0, 0, 0.02),
        "b.weight": createWeight(1, 0, 0, 50),
        "c.weight": createWeight(0, 1, 0, 1),
      };
      const x = copyToDevice(createDeterministicArray("x", [2, 2, 8, 8], Math.abs));
      const { expected, actual } = runQuantized(graph, weights, x, "float32");
      // A per-tensor scale would leave the small channel five quantization levels, and an error of 10%.
      expect(computeRelativeError(actual.y, expected.y)).toBeLessThan(0.03);
    }),
  );
});

test(
  "selectCalibrationRange ignores the two largest samples of a channel, unless no other sample is nonzero",
  withTensorScope(() => {
    const samples = tensor([1, 0, 900, 0, 2, -4, 3, 0, 70, 0], [5, 2, 1, 1]);
    expect(selectCalibrationRange(observeActivationRanges(samples)).numbers().map(Math.abs)).toEqual([0, 4, 3, 0]);
  }),
);

test.each([16, 7])(
  "the affine kernel rounds %i values to the nearest uint8, with or without the fused kernel",
  withTensorScope((valueCount) => {
    const values = [-300, -0.4, 0.24, 0.26, 63.74, 127.4, 1e9];
    const x = tensor([...values, ...Array(valueCount - values.length).fill(0)], [1, 1, 1, valueCount]);
    const weights = { scale: tensor([2]), shift: tensor([1]) };
    const output = selectAffineKernel({ op: "affine", toBytes: true }, weights, createTarget(FLOAT32))([x]);
    expect([output.dtype, ...output.numbers().slice(0, 7)]).toEqual(["uint8", 0, 0, 1, 2, 128, 255, 255]);
  }),
);
