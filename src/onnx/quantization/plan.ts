import { sum } from "../../core/math.js";
import { type Graph, listNodes, type Node } from "../../graph/graph.js";
import type { ActivationCalibration, Calibration } from "./calibration.js";
import { createConsumerLookup, findFloatOnlyNodes, hasInt8Kernel, preservesQuantParams } from "./node-properties.js";
import type { QuantParams } from "./quant-params.js";

/** Decides which nodes of a graph run in int8, and how each activation is quantized. */
export interface QuantizationPlan {
  /** The nodes that use an int8 kernel, with uint8 inputs and a uint8 output. */
  readonly int8Nodes: ReadonlySet<Node>;
  getQuantParams(node: Node): QuantParams;
}

/** Selects the convolutions not in `excludedNodes`, and other nodes with int8 kernels that have a quantized input. */
function selectInt8Nodes(nodes: readonly Node[], excludedNodes: ReadonlySet<Node>): Set<Node> {
  const int8Nodes = new Set<Node>();
  const quantizedOutputs = new Set<Node>();
  for (const node of nodes) {
    if (node.op !== "conv" && !node.inputs.some((input) => quantizedOutputs.has(input))) continue;
    if (preservesQuantParams(node)) {
      quantizedOutputs.add(node);
    } else if (hasInt8Kernel(node) && !excludedNodes.has(node)) {
      int8Nodes.add(node);
      quantizedOutputs.add(node);
    }
  }
  return int8Nodes;
}

/** Quantizes all eligible nodes but the most sensitive, which have `floatFraction` of the total sensitivity. */
export function createQuantizationPlan(
  graph: Graph,
  calibration: Calibration,
  floatFraction: number,
): QuantizationPlan {
  const nodes = listNodes(graph);
  const getConsumers = createConsumerLookup(graph);
  const getActivation = (node: Node): ActivationCalibration =>
    calibration.activations.get(node) as ActivationCalibration;
  const listRequantizingConsumers = (node: Node): Node[] =>
    getConsumers(node).flatMap((consumer) =>
      preservesQuantParams(consumer) ? listRequantizingConsumers(consumer) : consumer,
    );

  const excludedNodes = findFloatOnlyNodes(graph);
  const eligibleNodes = selectInt8Nodes(nodes, excludedNodes);
  // An error source is a quantized activation or weight. Keeping all of its `layers` in float removes its error.
  const errorSources = nodes
    .filter((node) => !preservesQuantParams(node))
    .flatMap((node) => [
      {
        layers: [node, ...listRequantizingConsumers(node)].filter((layer) => eligibleNodes.has(layer)),
        sensitivity: getActivation(node).sensitivity,
      },
      { layers: eligibleNodes.has(node) ? [node] : [], sensitivity: calibration.weightSensitivities.get(node) ?? 0 },
    ])
    .filter(({ layers }) => layers.length > 0)
    .sort((a, b) => b.sensitivity / b.layers.length - a.sensitivity / a.layers.length);

  let sensitivityToRemove = floatFraction * sum(errorSources.map(({ sensitivity }) => sensitivity));
  for (const { layers, sensitivity } of errorSources) {
    if (sensitivityToRemove <= 0) break;
    for (const layer of layers) excludedNodes.add(layer);
    sensitivityToRemove -= sensitivity;
  }
  return {
    int8Nodes: selectInt8Nodes(nodes, excludedNodes),
    getQuantParams: (node) => getActivation(node).quantParams,
  };
}
