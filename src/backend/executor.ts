import { mapValues } from "../core/collections.js";
import type { Graph, Node } from "../graph/graph.js";
import type { Precision } from "../torch/device.js";
import { free, scope } from "../torch/scope.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import { type ExecutionPlan, lowerGraph } from "./compile.js";
import type { BatchNormMode } from "./kernels/kernel.js";

export interface ExecutionOptions extends BatchNormMode {
  /** One int64 seed per sample, [B]. The seeds enable dropout and determine its masks. */
  readonly seeds?: Tensor;
  /** A forward hook that receives the output of each instruction, with its index in the plan. */
  readonly observe?: (output: Tensor, instructionIndex: number) => void;
}

/** Runs `plan` in the dtype of `input`, and frees each value after its last use. */
export function executePlan(plan: ExecutionPlan, input: Tensor, { seeds, observe }: ExecutionOptions): Tensors {
  return scope(() => {
    const values = new Map<Node, Tensor>();
    const getValue = (node: Node): Tensor => values.get(node) as Tensor;
    for (const [index, { node, inputs, kernel, deadInputs }] of plan.instructions.entries()) {
      const output = scope(() => kernel(node.op === "input" ? [input] : inputs.map(getValue), seeds));
      observe?.(output, index);
      values.set(node, output);
      free(deadInputs.map(getValue));
    }
    return mapValues(plan.outputs, getValue);
  });
}

/** Returns a function that runs each node of `graph` with libtorch's operators, on its input's device and dtype. */
export function createExecutor(graph: Graph, weights: Tensors): (input: Tensor, options: ExecutionOptions) => Tensors {
  return (input, options) => {
    const target = { ...options, device: input.device, precision: input.dtype as Precision };
    return executePlan(lowerGraph(graph, weights, target), input, options);
  };
}
