import { describe, expect, onTestFinished, test, vi } from "vitest";
import { compileGraph } from "../../src/backend/compile.js";
import { createExecutor } from "../../src/backend/executor.js";
import { Network } from "../../src/backend/network.js";
import { freezeNetwork } from "../../src/backend/passes/freeze.js";
import { fuseGraph } from "../../src/backend/passes/fuse.js";
import { observeActivationRanges } from "../../src/backend/passes/quantize.js";
import { listNodes } from "../../src/graph/graph.js";
import { add, batchNorm, conv, dropout, input, relu, relu6 } from "../../src/graph/layers.js";
import { capabilities } from "../../src/torch/device.js";
import { copyToDevice } from "../../src/torch/functional.js";
import { keep } from "../../src/torch/scope.js";
import { devices, withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

const FLOAT32 = { device: "cpu", precision: "float32" };

test.runIf(process.arch === "x64" && capabilities.oneDnn).each([
  ["images", [16, 6, 6]],
  ["clips", [16, 3, 6, 6]],
])(
  "freezeNetwork prepacks int8 weights for %s on a CPU that emulates bfloat16",
  withTensorScope((_, sampleShape) => {
    const { cpuBfloat16 } = capabilities;
    onTestFinished(() => Object.assign(capabilities, { cpuBfloat16 }));
    capabilities.cpuBfloat16 = false;

    // The int8 convolutions cover each oneDNN operator: float output, uint8 output, and both kinds of residual.
    const stem = conv(input(...sampleShape), "stem", 16, { kernel: 3 });
    const pointwise = add(conv(relu(conv(stem, "a", 16)), "b", 16), stem);
    const spatial = relu(add(conv(pointwise, "c", 16, { kernel: 3 }), pointwise));
    const graph = { y: conv(spatial, "head", 4) };
    const weights = createDeterministicWeights(graph);
    const x = copyToDevice(createDeterministicArray("x", [2, ...sampleShape]));

    const ranges = [];
    using floatNetwork = freezeNetwork(graph, weights, FLOAT32);
    const observe = (output) => ranges.push(keep(observeActivationRanges(output).max(0)));
    const expected = floatNetwork.forward(x, { observe }).y;
    using int8Network = freezeNetwork(graph, weights, { device: "cpu", precision: "bfloat16" }, ranges);
    const actual = int8Network.forward(x).y;

    const convs = listNodes(int8Network.graph).filter(({ op }) => op === "conv");
    expect(convs.map((node) => Boolean(node.int8))).toEqual([true, true, true, true, false]);
    expect(convs.map((node) => Boolean(node.packed))).toEqual([true, true, true, true, false]);
    // Without VNNI, oneDNN's 16-bit intermediate sums can saturate, so only the shape is reliable.
    expect(actual.shape).toEqual(expected.shape);
    if (capabilities.cpuInt8) expect(computeRelativeError(actual, expected)).toBeLessThan(0.03);
  }),
);

test(
  "a fused residual addition does not overwrite a value that is used later",
  withTensorScope(() => {
    const inputNode = input(16, 4, 4);
    const first = add(conv(inputNode, "a", 16), inputNode);
    const second = add(conv(relu(first), "b", 16), first);
    const graph = { y: add(add(conv(second, "c", 16), second), first), second };
    const weights = createDeterministicWeights(graph);
    const x = copyToDevice(createDeterministicArray("x", [2, 16, 4, 4])).channelsLast();
    const originalInput = x.clone();
    using network = Network.load(graph, weights, FLOAT32);
    using frozen = freezeNetwork(graph, weights, FLOAT32);
    const expected = network.forward(x);
    const actual = frozen.forward(x);
    for (const name of Object.keys(graph)) {
      expect(computeRelativeError(actual[name], expected[name])).toBeLessThan(1e-5);
    }
    expect(computeRelativeError(x, originalInput)).toBe(0);
  }),
);

/** Covers the passes with a shared convolution, a standalone norm, a residual and a transposed convolution. */
function buildPassCoverageGraph() {
  const shared = conv(input(3, 8, 8), "shared", 16, { kernel: 3 });
  const standalone = relu(batchNorm(shared, "standalone"));
  const folded = batchNorm(conv(standalone, "grouped", 16, { kernel: 3, groups: 2, bias: false }), "folded");
  const inner = relu(add(shared, dropout(folded, "drop", 0.5)));
  const upsampled = conv(inner, "up", 6, { kernel: 4, stride: 2, padding: 1, transposed: true });
  return { inner, out: relu(batchNorm(upsampled, "last")) };
}

describe.each(devices)("on %s", (device) => {
  test.each([
    ["float64", 1e-12],
    ["float32", 1e-5],
    ["bfloat16", 2e-2],
  ])(
    "fuseGraph and freezeNetwork preserve the outputs in %s",
    withTensorScope((precision, tolerance) => {
      const graph = buildPassCoverageGraph();
      const weights = createDeterministicWeights(graph);
      const createInput = () => copyToDevice(createDeterministicArray("x", [2, 3, 8, 8]), device);
      using reference = Network.load(graph, weights, { device, precision: "float64" });
      const expected = createExecutor(graph, reference.weights)(createInput().to("float64"), {});
      for (const createNetwork of [Network.load, freezeNetwork]) {
        using network = createNetwork(graph, weights, { device, precision });
        const actual = network.forward(createInput());
        for (const name of ["inner", "out"]) {
          expect(computeRelativeError(actual[name], expected[name])).toBeLessThan(tolerance);
        }
      }
    }),
  );
});

test(
  "a frozen convolution fuses its ReLU6, unless a forward hook observes the nodes",
  withTensorScope(() => {
    const graph = { y: relu6(batchNorm(conv(input(16, 5, 5), "conv", 16, { kernel: 3, groups: 16 }), "norm")) };
    const x = copyToDevice(createDeterministicArray("x", [2, 16, 5, 5], (uniform) => 20 * uniform));
    using frozen = freezeNetwork(graph, createDeterministicWeights(graph), FLOAT32);
    expect(compileGraph(frozen.graph, frozen.weights, FLOAT32).instructions).toHaveLength(2);
    const observe = vi.fn();
    const expected = frozen.forward(x, { observe }).y;
    expect([observe.mock.calls.length, expected.min().item(), expected.max().item()]).toEqual([3, 0, 6]);
    expect(computeRelativeError(frozen.forward(x).y, expected)).toBeLessThan(1e-6);
  }),
);

test("freezeNetwork leaves no separate batch norm, addition or ReLU", () => {
  const graph = buildPassCoverageGraph();
  using frozen = freezeNetwork(graph, createDeterministicWeights(graph), FLOAT32);
  expect(listNodes(fuseGraph(frozen.graph)).map(({ op }) => op)).toEqual(["input", "conv", "affine", "conv", "conv"]);
});
