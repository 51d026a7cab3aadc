import { mapValues } from "../core/collections.js";
import { type Graph, listWeights, selectOutputs } from "../graph/graph.js";
import type { NamedArrays } from "../graph/weights.js";
import { adaptToContention } from "../torch/contention.js";
import type { Hardware, Precision } from "../torch/device.js";
import { copyToDevice } from "../torch/functional.js";
import { free, keep, scope } from "../torch/scope.js";
import { copyStateDict, type Stateful } from "../torch/stateful.js";
import type { Tensor, Tensors } from "../torch/tensor.js";
import { compileGraph, type ExecutionPlan } from "./compile.js";
import { type ExecutionOptions, executePlan } from "./executor.js";
import { type Target, usesSyncBatchNorm } from "./kernels/kernel.js";
import { createTarget } from "./target.js";

/** Returns the dtype of weights, outputs and losses under `precision`, which is at least float32. */
export function getFullPrecision(precision: Precision): Precision {
  return precision === "bfloat16" ? "float32" : precision;
}

/** A graph with its weights on a device, like PyTorch's `nn.Module`. It owns the weights until it is disposed. */
export class Network implements Stateful, Disposable {
  /** One plan for each batch norm mode and list of requested outputs. */
  readonly #plans = new Map<string, ExecutionPlan>();
  readonly #target: Target;

  constructor(
    readonly graph: Graph,
    readonly weights: Tensors,
    readonly hardware: Hardware,
  ) {
    keep(weights);
    this.#target = createTarget(hardware);
  }

  /** Copies `arrays` to the device as a trainable network. For inference alone, see `freezeNetwork`. */
  static load(graph: Graph, arrays: NamedArrays, hardware: Hardware): Network {
    const dtype = getFullPrecision(hardware.precision);
    const weights = listWeights(graph).map(({ key, statistic }): [string, Tensor] => [
      key,
      scope(() => {
        const weight = copyToDevice(arrays[key], hardware.device).to(dtype).channelsLast();
        return statistic ? weight : weight.requireGradient_();
      }),
    ]);
    return new Network(graph, Object.fromEntries(weights), hardware);
  }

  /** The trainable weights, without buffers such as running statistics. */
  get parameters(): Tensors {
    const trainableWeights = listWeights(this.graph).filter(({ statistic }) => !statistic);
    return Object.fromEntries(trainableWeights.map(({ key }) => [key, this.weights[key]]));
  }

  /** Computes `outputs`, by default all of them. Layers that no requested output depends on are skipped. */
  forward(
    input: Tensor,
    { outputs = Object.keys(this.graph), ...options }: ExecutionOptions & { outputs?: readonly string[] } = {},
  ): Tensors {
    const { training, processGroup, observe } = options;
    const target = { ...this.#target, training, processGroup, isObserved: observe !== undefined };
    const planKey = [training, usesSyncBatchNorm(target), target.isObserved, ...outputs].join();
    const plan = this.#plans.getOrInsertComputed(planKey, () =>
      compileGraph(selectOutputs(this.graph, outputs), this.weights, target),
    );
    const { device, precision } = this.hardware;
    if (device === "cpu") adaptToContention();
    const outputDtype = getFullPrecision(precision);
    return scope(() => mapValues(executePlan(plan, input.to(precision), options), (output) => output.to(outputDtype)));
  }

  stateDict(): Tensors {
    return this.weights;
  }

  loadStateDict(state: NamedArrays): void {
    copyStateDict(this.weights, state);
  }

  /** Copies the weights to JavaScript memory. */
  read(): NamedArrays {
    return mapValues(this.weights, (weight) => weight.read());
  }

  dispose(): void {
    free(this.weights);
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}
