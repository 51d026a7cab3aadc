import { expect, test } from "vitest";
import { compileGraph } from "../../src/backend/compile.js";
import { Network } from "../../src/backend/network.js";
import { createTarget } from "../../src/backend/target.js";
import { add, batchNorm, channelsOf, conv, input, relu, relu6 } from "../../src/graph/layers.js";
import { gradients } from "../../src/torch/autograd.js";
import { copyToDevice, total } from "../../src/torch/functional.js";
import { withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

const convNorm = (x, key, channelCount, options) =>
  batchNorm(conv(x, `${key}.conv`, channelCount, { bias: false, ...options }), `${key}.norm`);

function depthwise(x, key, stride = 1) {
  const isClip = x.shape.length === 5;
  const window = isClip ? { kernel: [1, 3, 3], stride: [1, stride, stride] } : { kernel: 3, stride };
  return convNorm(x, key, channelsOf(x), { ...window, groups: channelsOf(x) });
}

function buildBlock(x, hiddenChannels, outputChannels, stride) {
  const hidden = relu6(convNorm(x, "expand", hiddenChannels));
  return convNorm(relu6(depthwise(hidden, "depthwise", stride)), "project", outputChannels);
}

function buildSharedValueGraph(x) {
  const shared = relu(depthwise(x, "a"));
  return { shared, y: relu6(depthwise(shared, "b", 2)) };
}

test.each([
  ["an unsupported element count", [3, 24, 3, 5], 7, (x) => ({ y: buildBlock(x, 16, 24, 1) })],
  ["a residual block", [3, 24, 7, 10], 2, (x) => ({ y: add(buildBlock(x, 144, 24, 1), x) })],
  ["a residual block with ReLU", [2, 8, 5, 4], 2, (x) => ({ y: relu(add(x, buildBlock(x, 40, 8, 1))) })],
  ["a strided block of even size", [2, 16, 12, 8], 2, (x) => ({ y: buildBlock(x, 64, 80, 2) })],
  ["a strided block of odd size", [5, 16, 7, 5], 2, (x) => ({ y: buildBlock(x, 24, 32, 2) })],
  ["a single line", [9, 16, 1, 3], 2, (x) => ({ y: buildBlock(x, 16, 16, 2) })],
  ["clips", [2, 16, 3, 6, 5], 2, (x) => ({ y: buildBlock(x, 48, 16, 2) })],
  ["a value with two consumers", [2, 32, 6, 6], 3, buildSharedValueGraph],
])(
  "the chain kernels match libtorch's outputs, gradients and running statistics for %s",
  withTensorScope((_, shape, instructionCount, buildGraph) => {
    const graph = buildGraph(input(...shape.slice(1)));
    const [actual, expected] = ["float32", "float64"].map((precision) => {
      const network = Network.load(graph, createDeterministicWeights(graph), { device: "cpu", precision });
      // A large scale makes both bounds of ReLU6 clamp some values.
      network.weights["expand.norm.weight"]?.detach().mul_(4);
      const { instructions } = compileGraph(graph, network.weights, {
        ...createTarget(network.hardware),
        training: true,
      });
      if (precision === "float32") expect(instructions).toHaveLength(instructionCount);
      const x = copyToDevice(createDeterministicArray("x", shape)).requireGradient_();
      const outputs = Object.values(network.forward(x, { training: true }));
      const loss = total(outputs.map((y) => y.mul(copyToDevice(createDeterministicArray("dy", y.shape))).sum()));
      const allGradients = gradients(loss, [x, ...Object.values(network.parameters)]);
      return [...outputs, ...allGradients, ...Object.values(network.weights)];
    });
    for (const [index, result] of actual.entries()) {
      expect(computeRelativeError(result, expected[index]), `tensor ${index}`).toBeLessThan(1e-4);
    }
  }),
);
