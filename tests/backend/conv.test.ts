import { expect, test } from "vitest";
import { Network } from "../../src/backend/network.js";
import { conv, input } from "../../src/graph/layers.js";
import { gradients } from "../../src/torch/autograd.js";
import { copyToDevice } from "../../src/torch/functional.js";
import { scope } from "../../src/torch/scope.js";
import { call } from "../../src/torch/tensor.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

const SPATIAL_SIZES = [1, 2, 3, 4];

function computeOutputAndGradients(graph, x, precision) {
  using network = Network.load(graph, createDeterministicWeights(graph), { device: "cpu", precision });
  const { y } = network.forward(x);
  return [y, ...gradients(y.square().sum(), [x, ...Object.values(network.parameters)])];
}

test.each([
  { kernel: 3 },
  { kernel: 3, groups: 2 },
  { kernel: 3, stride: 2 },
  { kernel: 7, stride: 2 },
  { kernel: [3, 1], stride: [2, 1] },
  { kernel: 3, groups: 32 },
  { kernel: 3, groups: 32, stride: 2 },
  { kernel: 3, framewise: true, stride: 2 },
])("on tiny feature maps, conv with %j has the same output and gradients in bfloat16 and float64", (options) => {
  for (const size of SPATIAL_SIZES.flatMap((height) => SPATIAL_SIZES.map((width) => [height, width]))) {
    const sampleShape = [32, ...(options.framewise ? [2] : []), ...size];
    const graph = { y: conv(input(...sampleShape), "conv", 32, options) };
    scope(() => {
      const x = copyToDevice(createDeterministicArray("x", [4, ...sampleShape])).requireGradient_();
      const actual = computeOutputAndGradients(graph, x, "bfloat16");
      const expected = computeOutputAndGradients(graph, x, "float64");
      for (const [index, tensor] of actual.entries()) {
        expect(computeRelativeError(tensor, expected[index]), `${size}`).toBeLessThan(0.02);
      }
    });
  }
});

test("a strided 1×1 conv with 4 input channels matches libtorch's conv2d", () => {
  const graph = { y: conv(input(4, 5, 6), "conv", 8, { stride: 2 }) };
  scope(() => {
    const x = copyToDevice(createDeterministicArray("x", [3, 4, 5, 6])).requireGradient_();
    const weights = Object.values(createDeterministicWeights(graph)).map((array) =>
      copyToDevice(array).requireGradient_(),
    );
    const y = call("conv2d", x, ...weights, [2, 2]);
    const expected = [y, ...gradients(y.square().sum(), [x, ...weights])];
    for (const [index, tensor] of computeOutputAndGradients(graph, x, "float32").entries()) {
      expect(computeRelativeError(tensor, expected[index])).toBeLessThan(1e-5);
    }
  });
});
