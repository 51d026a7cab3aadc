import { describe, expect, test } from "vitest";
import { Network } from "../../src/backend/network.js";
import { freezeNetwork } from "../../src/backend/passes/freeze.js";
import { mean } from "../../src/core/math.js";
import { SYMBOLIC } from "../../src/graph/graph.js";
import { conv, dropPath, input, partCosineLinear, reduce } from "../../src/graph/layers.js";
import { gradients } from "../../src/torch/autograd.js";
import { arange, copyToDevice, full } from "../../src/torch/functional.js";
import { call } from "../../src/torch/tensor.js";
import { devices, withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

describe.each(devices)("on %s", (device) => {
  const hardware = { device, precision: "float32" };
  const clips = input(4, SYMBOLIC, 6, 5);
  const createInput = () => copyToDevice(createDeterministicArray("x", [2, 4, 7, 6, 5]), device).requireGradient_();

  function expectSameValuesAndGradients(actual, expected, inputs) {
    expect(actual.shape).toEqual(expected.shape);
    const appendGradients = (y) => [y, ...gradients(y.square().sum(), inputs)];
    const expectedTensors = appendGradients(expected);
    for (const [index, tensor] of appendGradients(actual).entries()) {
      expect(computeRelativeError(tensor, expectedTensors[index])).toBeLessThan(1e-5);
    }
  }

  test.each([
    { framewise: true, kernel: 3, stride: 2 },
    { kernel: 1, stride: [1, 2, 2] },
    { kernel: [3, 1, 1] },
    { kernel: [3, 1, 1], stride: [3, 1, 1], padding: 0 },
    { kernel: 3 },
  ])(
    "conv with %j matches libtorch's conv3d",
    withTensorScope((options) => {
      const y = conv(clips, "conv", 8, options);
      const weights = createDeterministicWeights({ y });
      using network = Network.load({ y }, weights, hardware);
      using frozen = freezeNetwork({ y }, weights, hardware);
      const x = createInput();
      const [weight, bias] = Object.values(network.parameters);
      const expected = call("conv3d", x, weight.reshape(8, 4, ...y.kernel), bias, y.stride, y.padding);
      expect(computeRelativeError(frozen.forward(x.detach()).y, expected)).toBeLessThan(1e-5);
      expectSameValuesAndGradients(network.forward(x).y, expected, [x, weight, bias]);
    }),
  );

  test(
    "reduce by max over time matches libtorch's amax",
    withTensorScope(() => {
      const network = Network.load({ y: reduce(clips, "max", 2) }, {}, hardware);
      const x = createInput();
      expectSameValuesAndGradients(network.forward(x).y, x.max(2), [x]);
    }),
  );

  test(
    "dropPath keeps or zeroes whole samples",
    withTensorScope(() => {
      const network = Network.load({ y: dropPath(input(3, 2), "drop", 0.25) }, {}, hardware);
      const seeds = arange(4000, { dtype: "int64", device });
      const sampleSums = network.forward(full([4000, 3, 2], 3, { device }), { seeds }).y.sum([1, 2]);
      expect(new Set(sampleSums.numbers())).toEqual(new Set([0, 24]));
      expect(mean(sampleSums.numbers()) / 18).toBeCloseTo(1, 1);
    }),
  );

  test(
    "partCosineLinear returns 0 and a finite gradient for a zero vector",
    withTensorScope(() => {
      const graph = { y: partCosineLinear(input(4, 2), "classes", 3) };
      const x = full([1, 4, 2], 0, { device }).requireGradient_();
      using network = Network.load(graph, createDeterministicWeights(graph), hardware);
      const { y } = network.forward(x);
      expect(y.abs().max().item()).toBe(0);
      expect(gradients(y.sum(), [x])[0].numbers().every(Number.isFinite)).toBe(true);
    }),
  );
});

test.each([
  [2, { kernel: 3 }],
  [4, { kernel: 7, stride: 2, padding: "same" }],
  [4, { kernel: 7, stride: 2 }],
])(
  "on %i frames, the bfloat16 weight gradient of conv with %j matches float64",
  withTensorScope((frameCount, options) => {
    const graph = { y: conv(input(4, SYMBOLIC, 8, 8), "conv", 8, options) };
    const [actual, expected] = ["bfloat16", "float64"].map((precision) => {
      using network = Network.load(graph, createDeterministicWeights(graph), { device: "cpu", precision });
      const { y } = network.forward(copyToDevice(createDeterministicArray("x", [4, 4, frameCount, 8, 8])));
      return gradients(y.square().sum(), [network.weights["conv.weight"]])[0];
    });
    expect(computeRelativeError(actual, expected)).toBeLessThan(0.02);
  }),
);
