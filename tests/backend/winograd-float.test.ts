import { expect, test } from "vitest";
import { canUseTiledConv, hasEnoughTiles } from "../../src/backend/kernels/conv-tiled.js";
import { Network } from "../../src/backend/network.js";
import { freezeNetwork } from "../../src/backend/passes/freeze.js";
import { listNodes } from "../../src/graph/graph.js";
import { add, conv, input, relu } from "../../src/graph/layers.js";
import { gradients } from "../../src/torch/autograd.js";
import { copyToDevice } from "../../src/torch/functional.js";
import { withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

const FLOAT32 = { device: "cpu", precision: "float32" };

test.each([
  [[2, 32, 30, 31], 112, { kernel: 3 }, false],
  [[1, 48, 29, 32], 48, { kernel: 3, bias: false }, true],
  [[2, 64, 11, 7, 10], 32, { kernel: [1, 3, 3] }, false],
  [[2, 48, 16, 7, 8], 48, { kernel: 3 }, true],
])(
  "the float32 Winograd kernel matches libtorch for %j to %i channels with %j (residual: %s)",
  withTensorScope((shape, channelCount, options, hasResidual) => {
    const inputNode = input(...shape.slice(1));
    const convNode = conv(inputNode, "conv", channelCount, options);
    expect([canUseTiledConv(convNode, FLOAT32), hasEnoughTiles(shape)]).toEqual([true, true]);
    const graph = { y: hasResidual ? add(convNode, inputNode) : convNode };
    const weights = createDeterministicWeights(graph);
    const x = copyToDevice(createDeterministicArray("x", shape)).requireGradient_();
    const outputGradient = copyToDevice(createDeterministicArray("dy", shape.with(1, channelCount)));
    const [actual, expected] = ["float32", "float64"].map((precision) => {
      const network = Network.load(graph, weights, { device: "cpu", precision });
      const { y } = network.forward(x, { training: true });
      return [y, ...gradients(y.mul(outputGradient).sum(), [x, ...Object.values(network.parameters)])];
    });
    for (const [index, result] of actual.entries()) {
      expect(computeRelativeError(result, expected[index])).toBeLessThan(1e-5);
    }

    using frozen = freezeNetwork({ y: relu(graph.y) }, weights, FLOAT32);
    expect(listNodes(frozen.graph).map((node) => Boolean(node.tiled))).toEqual([false, true]);
    expect(computeRelativeError(frozen.forward(x.detach()).y, expected[0].relu())).toBeLessThan(1e-5);
  }),
);
