import { expect, test } from "vitest";
import { selectOutputs } from "../../src/graph/graph.js";
import { concat, conv, input, maxPool, multiply, relu, reshape } from "../../src/graph/layers.js";
import { initialWeights, matchWeightsToGraph } from "../../src/graph/weights.js";
import { createDeterministicArray } from "../support/golden.js";

test("reshape, concat and multiply reject incompatible shapes", () => {
  expect(() => reshape(input(4, 6), 5, 5)).toThrow("Cannot reshape samples of [4, 6] to [5, 5]");
  expect(() => concat([input(4, 6), input(4, 5)], 1)).toThrow(/Cannot concatenate .* along axis 1/);
  expect(() => multiply(input(4, 6), input(4, 5))).toThrow(/Cannot multiply/);
});

test("maxPool rejects a padding that could fill a whole window", () => {
  expect(() => maxPool(input(16, 4, 4), { kernel: 1, padding: 1 })).toThrow(
    "maxPool: padding [1, 1] must be at most half of kernel [1, 1].",
  );
});

test("initialWeights depends only on the seed and the key, and uses PyTorch's default bound", () => {
  const first = conv(input(4, 8, 8), "first", 50, { kernel: 5 });
  const values = initialWeights({ first }, 1)["first.weight"].data;
  expect(initialWeights({ y: conv(first, "second", 2) }, 1)["first.weight"].data).toEqual(values);
  expect(initialWeights({ first }, 2)["first.weight"].data).not.toEqual(values);
  expect(Math.max(...values)).toBeCloseTo(0.1, 3);
  expect(Math.min(...values)).toBeCloseTo(-0.1, 3);
});

test("matchWeightsToGraph reports wrong shapes, missing keys and unexpected keys", () => {
  const graph = { y: conv(input(3, 8, 8), "c", 4) };
  const arrays = { "c.weight": createDeterministicArray("w", [5, 3, 1, 1]), other: createDeterministicArray("o", [1]) };
  expect(() => matchWeightsToGraph(graph, arrays, "file")).toThrow(
    "file: c.weight has shape [5, 3, 1, 1] instead of [4, 3, 1, 1], c.bias is missing, other is unexpected.",
  );
});

test("selectOutputs suggests the closest name for an unknown output", () => {
  const inner = relu(input(4));
  expect(() => selectOutputs({ inner, out: relu(inner) }, ["iner"])).toThrow('Did you mean "inner"?');
});
