import { mapValues } from "../core/collections.js";
import { matchWeightsToGraph, type NamedArrays } from "../graph/weights.js";
import type { Model, NamedModel } from "../models/model-file.js";
import { copyMatchingRows } from "../models/transfer.js";

export function describeInitMismatch(untrainedModel: Model, init: NamedModel): string {
  return `--init ${init.path} is ${init.card.architecture}, which cannot initialize ${untrainedModel.card.architecture}`;
}

/**
 * Returns the weights of `init`, adapted to a model with other joints or classes. `sourceIndices` has the index in
 * `init` of each of those, or −1 for one that keeps its random initialization. `findClassAxis` returns the axis of a
 * weight that has one entry for each joint or class, if there is one.
 */
export function remapHeadWeights(
  untrainedModel: Model,
  init: NamedModel,
  sourceIndices: readonly number[],
  findClassAxis: (key: string) => number | undefined,
): NamedArrays {
  const weights = mapValues(init.weights, (trainedWeight, key) => {
    const axis = findClassAxis(key);
    const untrainedWeight = untrainedModel.weights[key];
    const isCompatible = untrainedWeight?.shape.every(
      (size, index) => index === axis || size === trainedWeight.shape[index],
    );
    if (axis === undefined || !isCompatible) return trainedWeight;
    return copyMatchingRows(untrainedWeight, trainedWeight, axis, sourceIndices);
  });
  return matchWeightsToGraph(untrainedModel.graph, weights, describeInitMismatch(untrainedModel, init));
}
