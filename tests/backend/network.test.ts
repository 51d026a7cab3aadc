import { describe, expect, test } from "vitest";
import { createExecutor } from "../../src/backend/executor.js";
import { Network } from "../../src/backend/network.js";
import { mean } from "../../src/core/math.js";
import { add, batchNorm, dropout, input, relu, relu6 } from "../../src/graph/layers.js";
import { initialWeights } from "../../src/graph/weights.js";
import { gradients } from "../../src/torch/autograd.js";
import { copyToDevice, full, tensor } from "../../src/torch/functional.js";
import { devices, withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

test.each(devices)(
  "on %s, a dropout mask depends on the sample's seed and the layer's key, not on the index in the batch",
  withTensorScope((device) => {
    const runDropout = (key, seeds) => {
      const network = Network.load({ y: dropout(input(4000), key, 0.25) }, {}, { device, precision: "float32" });
      const options = { seeds: seeds && tensor(seeds, undefined, { dtype: "int64", device }) };
      return network.forward(full([2, 4000], 3, { device }), options).y.numbers();
    };
    const output = runDropout("a", [5, 6]);
    expect(new Set(output)).toEqual(new Set([0, 4]));
    expect(mean(output)).toBeCloseTo(3, 1);
    expect(runDropout("a", [6, 9]).slice(0, 4000)).toEqual(output.slice(4000));
    // Two independent masks agree on 0.75² + 0.25² of the elements.
    for (const otherOutput of [runDropout("b", [5, 6]), runDropout("a", [6, 5])]) {
      expect(mean(otherOutput.map((value, index) => Number(value === output[index])))).toBeCloseTo(0.625, 1);
    }
    expect(new Set(runDropout("a"))).toEqual(new Set([3]));
  }),
);

describe.each([
  ["float32", 1e-5],
  ["bfloat16", 5e-3],
])("the fused batch norm kernel in %s", (precision, tolerance) => {
  const epilogues = {
    none: (norm) => norm,
    relu,
    relu6,
    residual: add,
    "residual and relu": (norm, x) => relu(add(norm, x)),
  };
  test.each([
    [[3, 16, 5, 7], "relu", 0],
    [[5, 48, 31, 33], "relu6", 0],
    [[5, 48, 31, 33], "none", 100],
    [[2, 32, 3, 4, 5], "residual and relu", 0],
    [[9, 64], "residual", 0],
    [[2, 8, 3, 64, 44], "relu", 0],
    [[6, 24, 31, 33], "none", 100],
    [[4, 1, 4, 5], "relu", 0],
  ])(
    "matches libtorch's output, gradients and running statistics for %j (epilogue %s, offset %d)",
    withTensorScope((shape, epilogue, offset) => {
      const inputNode = input(...shape.slice(1));
      const graph = { y: epilogues[epilogue](batchNorm(inputNode, "norm"), inputNode) };
      const createRoundedTensor = (key, fromUniform) =>
        copyToDevice(createDeterministicArray(key, shape, fromUniform))
          .to(precision)
          .to("float32");
      const [actual, expected] = [precision, "float64"].map((dtype) => {
        const network = Network.load(graph, createDeterministicWeights(graph), { device: "cpu", precision: dtype });
        const x = createRoundedTensor("x", (uniform) => 4 * uniform + offset).requireGradient_();
        // The reference runs the graph without any fusion.
        const { y } =
          dtype === "float64"
            ? createExecutor(graph, network.weights)(x.to(dtype), { training: true })
            : network.forward(x, { training: true });
        const loss = y.mul(createRoundedTensor("dy")).sum();
        const runningStatistics = [network.weights["norm.running_mean"], network.weights["norm.running_var"]];
        return [y, ...gradients(loss, [x, ...Object.values(network.parameters)]), ...runningStatistics];
      });
      for (const [index, result] of actual.entries()) {
        expect(computeRelativeError(result, expected[index])).toBeLessThan(tolerance);
      }
    }),
  );

  test(
    "propagates a NaN through its ReLU",
    withTensorScope(() => {
      const graph = { y: relu(batchNorm(input(16), "norm")) };
      using network = Network.load(graph, initialWeights(graph, 0), { device: "cpu", precision });
      const { y } = network.forward(full([2, 16], Number.NaN), { training: true });
      expect(y.sum().item()).toBeNaN();
    }),
  );
});

test(
  "relu6 clamps to [0, 6], and has a nonzero gradient only inside that range",
  withTensorScope(() => {
    const network = Network.load({ y: relu6(input(4)) }, {}, { device: "cpu", precision: "float32" });
    const x = tensor([-1, 0.5, 5.5, 9], [1, 4]).requireGradient_();
    const { y } = network.forward(x);
    expect(y.numbers()).toEqual([0, 0.5, 5.5, 6]);
    expect(gradients(y.sum(), [x])[0].numbers()).toEqual([0, 1, 1, 0]);
  }),
);
