// Networks and weights that an objective trains together with the student, and that the final model does not contain.

import { getFullPrecision, Network } from "../backend/network.js";
import type { Shape } from "../core/ndarray.js";
import { Random } from "../core/random.js";
import { type Graph, listWeights } from "../graph/graph.js";
import { initializeWeight, initialWeights } from "../graph/weights.js";
import type { Hardware } from "../torch/device.js";
import { copyToDevice } from "../torch/functional.js";
import { getProcessGroup } from "../torch/process-group.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import { mergeNumbered } from "./losses/reductions.js";

type SeededHardware = Hardware & { readonly recipe: { readonly seed: number } };

/** The objective must list these tensors in its own `parameters` and `state`, so that the student frees them. */
export interface AuxiliaryNetwork {
  readonly parameters: Tensors;
  /** The running statistics of its batch norms. */
  readonly state: Tensors;
  /** Runs in training mode. Dropout is applied only if `seeds` is given. */
  forward(input: Tensor, seeds?: Tensor): Tensors;
}

export function createAuxiliaryNetwork(graph: Graph, { recipe, device, precision }: SeededHardware): AuxiliaryNetwork {
  // With the student's seed, a layer that has the key of one of the student's layers would start as a copy of it.
  const seed = new Random(recipe.seed, "auxiliary").uint32();
  const network = Network.load(graph, initialWeights(graph, seed), { device, precision });
  const buffers = listWeights(graph).filter(({ statistic }) => statistic);
  return {
    parameters: network.parameters,
    state: Object.fromEntries(buffers.map(({ key }) => [key, network.weights[key]])),
    forward: (input, seeds) => network.forward(input, { training: true, seeds, processGroup: getProcessGroup() }),
  };
}

/** Creates a network for each of `graphs`, each with its own seed. Checkpoints store their tensors under `keyPrefix`. */
export function createAuxiliaryNetworks(
  context: SeededHardware,
  keyPrefix: string,
  graphs: readonly Graph[],
): { networks: AuxiliaryNetwork[]; parameters: Tensors; state: Tensors } {
  const networks = graphs.map((graph, index) =>
    createAuxiliaryNetwork(graph, { ...context, recipe: { seed: context.recipe.seed + index } }),
  );
  const mergeTensors = (kind: "parameters" | "state"): Tensors =>
    mergeNumbered(
      keyPrefix,
      networks.map((network) => network[kind]),
    );
  return { networks, parameters: mergeTensors("parameters"), state: mergeTensors("state") };
}

/** Creates the weight of a linear projection, initialized uniformly within ±1/√`fanIn`. */
export function createProjectionWeight(
  key: string,
  shape: Shape,
  fanIn: number,
  { recipe, device, precision }: SeededHardware,
): Tensor {
  const weight = initializeWeight({ key, shape, init: { uniform: fanIn ** -0.5 } }, recipe.seed);
  return copyToDevice(weight, device).to(getFullPrecision(precision));
}
