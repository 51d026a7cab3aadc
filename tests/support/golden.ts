import { countElements } from "../../src/core/ndarray.js";
import { toFloat64 } from "../../src/formats/arrays.js";
import { listWeights } from "../../src/graph/graph.js";

/** Returns the generator of the golden data's inputs, which hashes `key` and an index to a uniform value in [−1, 1). */
export function createUniformGenerator(key) {
  let seed = 0x811c9dc5;
  for (const byte of Buffer.from(`golden:${key}`)) seed = Math.imul(seed ^ byte, 0x01000193);
  return (index) => {
    let hash = (seed + Math.imul(index, 0x9e3779b9)) | 0;
    hash = Math.imul(hash ^ (hash >>> 16), 0x85ebca6b);
    hash = Math.imul(hash ^ (hash >>> 13), 0xc2b2ae35);
    return ((hash ^ (hash >>> 16)) >>> 8) / 2 ** 23 - 1;
  };
}

export function createDeterministicArray(key, shape, fromUniform = (u) => u) {
  const uniform = createUniformGenerator(key);
  const data = new Float32Array(countElements(shape)).map((_, index) => fromUniform(uniform(index)));
  return { dtype: "float32", shape, data };
}

export function createDeterministicWeight({ key, shape }, gain) {
  if (/(^|\.)(bias|running_mean)$/.test(key)) return createDeterministicArray(key, shape, (u) => 0.1 * u);
  if (key.endsWith(".p")) return createDeterministicArray(key, shape, (u) => 6.5 + 0.5 * u);
  if (key.endsWith(".relative_position_bias_table")) return createDeterministicArray(key, shape);
  if (shape.length === 1) return createDeterministicArray(key, shape, (u) => 1 + 0.25 * u);
  const scale = Math.sqrt(gain / (key.endsWith(".fc_bin") ? shape[1] : countElements(shape.slice(1))));
  return createDeterministicArray(key, shape, (u) => u * scale);
}

export function createDeterministicWeights(graph, gain = 1.5) {
  return Object.fromEntries(listWeights(graph).map((weight) => [weight.key, createDeterministicWeight(weight, gain)]));
}

/** Each argument may be a `Tensor`, an `NdArray` or a list of numbers. */
function toValueLists(actual, expected) {
  const [actualValues, expectedValues] = [actual, expected].map((value) =>
    Array.isArray(value) ? value : (value.numbers?.() ?? toFloat64(value)),
  );
  if (actualValues.length === expectedValues.length) return { actualValues, expectedValues };
  throw new Error(`Expected ${expectedValues.length} values, but got ${actualValues.length}.`);
}

/** Returns ‖actual − expected‖ / ‖expected‖. */
export function computeRelativeError(actual, expected) {
  const { actualValues, expectedValues } = toValueLists(actual, expected);
  let squaredError = 0;
  let squaredNorm = 0;
  for (let index = 0; index < expectedValues.length; index++) {
    squaredError += (actualValues[index] - expectedValues[index]) ** 2;
    squaredNorm += expectedValues[index] ** 2;
  }
  return Math.sqrt(squaredError / squaredNorm);
}

export function computeMaxAbsError(actual, expected) {
  const { actualValues, expectedValues } = toValueLists(actual, expected);
  return actualValues.reduce(
    (maxError, value, index) => Math.max(maxError, Math.abs(value - expectedValues[index])),
    0,
  );
}
