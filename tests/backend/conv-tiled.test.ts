import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { canUseTiledConv } from "../../src/backend/kernels/conv-tiled.js";
import { Network } from "../../src/backend/network.js";
import { freezeNetwork } from "../../src/backend/passes/freeze.js";
import { countElements } from "../../src/core/ndarray.js";
import { listNodes, listWeights } from "../../src/graph/graph.js";
import { add, conv, input, relu } from "../../src/graph/layers.js";
import { gradients } from "../../src/torch/autograd.js";
import { copyToDevice } from "../../src/torch/functional.js";
import { liveTensorCount, scope } from "../../src/torch/scope.js";
import { call, hasOperator } from "../../src/torch/tensor.js";

const BFLOAT16 = { device: "cpu", precision: "bfloat16" };

/** Returns −1, 0 and 1, mostly 0. Every partial sum is then exact in bfloat16, so any indexing error is visible. */
function createSparseArray(name, shape) {
  const data = Float32Array.from({ length: countElements(shape) }, (_, index) => {
    const hash = Math.sin(12.9898 * (index + name.length)) * 43758.5453;
    return [1, -1][Math.floor((hash - Math.floor(hash)) * 24)] ?? 0;
  });
  return { shape, dtype: "float32", data };
}

const createSparseWeights = (graph) =>
  Object.fromEntries(listWeights(graph).map(({ key, shape }) => [key, createSparseArray(key, shape)]));

function computeOutputAndGradients(graph, weights, x, precision) {
  using network = Network.load(graph, weights, { device: "cpu", precision });
  const { y } = network.forward(x);
  const loss = y.mul(copyToDevice(createSparseArray("gradient", y.shape))).sum();
  return [y, ...gradients(loss, [x, ...Object.values(network.parameters)])];
}

const computeMaxDifference = (actual, expected) => actual.to("float64").sub(expected).abs().max().item();

/** Each case is [input shape, output channels, convolution options]. */
const CASES = [
  [[1, 32, 1, 1], 32, { kernel: 3 }],
  [[3, 48, 5, 7], 80, { kernel: 3 }],
  [[2, 80, 22, 19], 144, { kernel: 3, bias: false }],
  [[2, 32, 3, 6, 5], 48, { kernel: 3, framewise: true }],
  [[2, 16, 1, 4, 3], 64, { kernel: 3 }],
  [[3, 48, 4, 7, 7], 32, { kernel: 3, padding: "same" }],
  [[1, 64, 1, 1], 16, {}],
  [[3, 80, 13, 11], 144, {}],
  [[2, 32, 3, 6, 5], 48, { framewise: true }],
  [[2, 144, 3, 6, 5], 32, { bias: false }],
];

test.runIf(process.platform === "linux" && !process.env.CXX)(
  "the tiled kernels are registered only on a CPU with bfloat16 and without AMX",
  () => {
    const cpuInfo = readFileSync("/proc/cpuinfo", "utf8");
    const isExpected = /\bavx512_bf16\b/.test(cpuInfo) && !/\bamx_bf16\b/.test(cpuInfo);
    expect(hasOperator("lissom::winograd_pack")).toBe(isExpected);
  },
);

describe.runIf(hasOperator("lissom::winograd_pack"))("the tiled convolution", () => {
  test.each(CASES)("of %j to %i channels with %j equals float64 on small integers", (shape, channelCount, options) => {
    const inputNode = input(...shape.slice(1));
    const convNode = conv(inputNode, "conv", channelCount, options);
    expect(canUseTiledConv(convNode, BFLOAT16)).toBe(true);
    for (const y of [convNode, relu(add(convNode, conv(inputNode, "other", channelCount)))]) {
      const graph = { y };
      const initialTensorCount = liveTensorCount();
      scope(() => {
        const weights = createSparseWeights(graph);
        const x = copyToDevice(createSparseArray("x", shape)).requireGradient_();
        const actual = computeOutputAndGradients(graph, weights, x, "bfloat16");
        const expected = computeOutputAndGradients(graph, weights, x, "float64");
        const differences = actual.map((tensor, index) => computeMaxDifference(tensor, expected[index]));
        expect(differences).toEqual(expected.map(() => 0));

        using frozen = freezeNetwork(graph, weights, BFLOAT16);
        expect(listNodes(frozen.graph).some((node) => node.tiled)).toBe(true);
        expect(computeMaxDifference(frozen.forward(x.detach()).y, expected[0])).toBe(0);
      });
      expect(liveTensorCount()).toBe(initialTensorCount);
    }
  });

  test.each([
    [
      "a weight that a strided layer shares",
      2,
      (x) => conv(conv(x, "k", 32, { kernel: 3 }), "k", 32, { kernel: 3, stride: 2 }),
    ],
    ["a rank-3 weight", 2, (x) => conv(x, "k", 32, { framewise: true })],
    ["an empty batch", 0, (x) => conv(x, "k", 32, { kernel: 3 })],
  ])("falls back to libtorch for %s", (_, batchSize, buildOutput) => {
    const graph = { y: buildOutput(input(32, 4, 4)) };
    scope(() => {
      const weights = createSparseWeights(graph);
      const x = copyToDevice(createSparseArray("x", [batchSize, 32, 4, 4])).requireGradient_();
      const actual = computeOutputAndGradients(graph, weights, x, "bfloat16");
      const expected = computeOutputAndGradients(graph, weights, x, "float64");
      using frozen = freezeNetwork(graph, weights, BFLOAT16);
      // Adding 0 converts −0 to 0.
      const toValues = (tensor) => tensor.numbers().map((value) => value + 0);
      expect([...actual, frozen.forward(x.detach()).y].map(toValues)).toEqual([...expected, expected[0]].map(toValues));
    });
  });

  test("has less than twice the error of libtorch's bfloat16 convolution", () => {
    const graph = { y: conv(input(64, 20, 20), "conv", 64, { kernel: 3, bias: false }) };
    scope(() => {
      const x = call("randn", [4, 64, 20, 20]).relu().to("bfloat16");
      const weight = call("randn", [64, 64, 3, 3]);
      const runReferenceConv = (dtype) => call("conv2d", x.to(dtype), weight.to(dtype), null, [1, 1], [1, 1]);
      const computeRmsError = (y) => y.to("float64").sub(runReferenceConv("float64")).square().mean().sqrt().item();
      using network = Network.load(graph, { "conv.weight": weight.read() }, BFLOAT16);
      expect(computeRmsError(network.forward(x).y)).toBeLessThan(2 * computeRmsError(runReferenceConv("bfloat16")));
    });
  });
});

test.each([
  [32, { kernel: 3, stride: 2 }],
  [32, { kernel: 3, padding: 0 }],
  [32, { kernel: 3, groups: 2 }],
  [32, { kernel: 5 }],
  [32, { kernel: [3, 1] }],
  [40, { kernel: 3 }],
  [16, { kernel: 3 }],
])("canUseTiledConv rejects a convolution from 32 to %i channels with %j", (channelCount, options) => {
  expect(canUseTiledConv(conv(input(32, 8, 8), "conv", channelCount, options), BFLOAT16)).toBe(false);
});
