import { formatTruncatedList, UserError } from "../core/errors.js";
import { countElements, formatShape, isSameShape, type NdArray, type Shape } from "../core/ndarray.js";
import { Random } from "../core/random.js";
import { type Graph, listWeights, type WeightSpec } from "./graph.js";

/** Arrays in JavaScript memory by key, such as the state dict of a model. */
export type NamedArrays = Record<string, NdArray>;

const MAX_LISTED_MISMATCHES = 3;

function computeXavierBound([outputChannels, inputChannels, ...kernel]: Shape): number {
  return Math.sqrt(6 / ((inputChannels + outputChannels) * countElements(kernel)));
}

/** The values depend only on `seed` and the weight's key, not on the device or on the other layers. */
export function initializeWeight({ key, shape, init }: WeightSpec, seed: number): NdArray {
  const random = new Random(seed, "init", key);
  const data = new Float32Array(countElements(shape));
  if ("constant" in init) {
    data.fill(init.constant);
  } else if ("values" in init) {
    data.set(init.values);
  } else if ("identity" in init) {
    const kernelVolume = countElements(shape.slice(2));
    for (let channel = 0; channel < shape[0]; channel++) {
      data[(channel * shape[1] + channel) * kernelVolume + (kernelVolume >> 1)] = 1;
    }
  } else if ("normal" in init) {
    for (let i = 0; i < data.length; i++) data[i] = (init.mean ?? 0) + random.normal() * init.normal;
  } else {
    const bound = "uniform" in init ? init.uniform : init.xavier * computeXavierBound(shape);
    for (let i = 0; i < data.length; i++) data[i] = random.uniform(-1, 1) * bound;
  }
  return { dtype: "float32", shape, data };
}

/** Initializes every weight of `graph`. */
export function initialWeights(graph: Graph, seed: number): NamedArrays {
  return Object.fromEntries(listWeights(graph).map((weight) => [weight.key, initializeWeight(weight, seed)]));
}

/**
 * Returns the arrays that `graph` uses, in graph order. A missing key, an unexpected key or a different shape throws
 * an error that starts with `errorPrefix` and lists the first mismatches.
 */
export function matchWeightsToGraph(graph: Graph, arrays: NamedArrays, errorPrefix: string): NamedArrays {
  const weights = listWeights(graph);
  const mismatches = weights.flatMap(({ key, shape }) => {
    if (!Object.hasOwn(arrays, key)) return `${key} is missing`;
    const actualShape = arrays[key].shape;
    if (isSameShape(actualShape, shape)) return [];
    return `${key} has shape ${formatShape(actualShape)} instead of ${formatShape(shape)}`;
  });
  const expectedKeys = new Set(weights.map(({ key }) => key));
  for (const key of Object.keys(arrays)) {
    // PyTorch saves a batch count for each batch norm, but never reads it when the momentum is fixed.
    if (!expectedKeys.has(key) && !key.endsWith(".num_batches_tracked")) mismatches.push(`${key} is unexpected`);
  }
  if (mismatches.length > 0) {
    throw new UserError(`${errorPrefix}: ${formatTruncatedList(mismatches, MAX_LISTED_MISMATCHES)}.`);
  }
  return Object.fromEntries(weights.map(({ key }) => [key, arrays[key]]));
}
