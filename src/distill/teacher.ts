import { getFullPrecision, type Network } from "../backend/network.js";
import { freezeNetwork } from "../backend/passes/freeze.js";
import { getPredictionOutput, type Predictor } from "../core/card.js";
import { mapValues } from "../core/collections.js";
import { type Graph, selectOutputs } from "../graph/graph.js";
import type { NamedArrays } from "../graph/weights.js";
import { isOnnxModel, type TeacherModel } from "../models/model-file.js";
import { CudaGraphRunner } from "../torch/cuda-graph.js";
import type { Hardware } from "../torch/device.js";
import { copyToDevice, tensor } from "../torch/functional.js";
import { free, scope } from "../torch/scope.js";
import type { Stateful } from "../torch/stateful.js";
import type { Device, Tensor, Tensors } from "../torch/tensor.js";

export interface StepInfo {
  readonly step: number;
  /** The number of leading samples of the batch that have labels. */
  readonly labelledRows: number;
}

/** A source of named outputs for a batch. A teacher with state has it saved in its students' checkpoints. */
export interface Teacher extends Partial<Stateful>, Disposable {
  /** Asynchronous, because the outputs may come from ONNX Runtime or from disk. The caller frees the result. */
  forward(batch: Tensors, stepInfo?: StepInfo): Promise<Tensors>;
}

/** Connects a teacher to a student whose input size, normalization, joints or classes differ from the teacher's. */
export interface TeacherAdapter {
  /** Returns the teacher's uint8 pixels, in the layout of an exported model's input. */
  getPixels(batch: Tensors): Tensor;
  /** Returns the teacher's normalized input, in the layout of its graph's input. */
  getInput(batch: Tensors): Tensor;
  /** Converts the teacher's outputs to the student's resolution, joints and classes. */
  alignOutputs(outputs: Tensors): Tensors;
  /** Tensors that the adapter uses. The teacher takes ownership of them. */
  readonly constants?: Tensors;
}

/**
 * Creates the part of an adapter that reorders axis 1 of the outputs `logitNames` to the student's class order.
 * `classOrder` is undefined if the teacher lacks some of the student's classes, and those outputs are then empty.
 */
export function createClassOrderAlignment(
  classOrder: readonly number[] | undefined,
  logitNames: readonly string[],
  device: Device,
): Pick<TeacherAdapter, "constants" | "alignOutputs"> {
  const classIndices = tensor(classOrder ?? [], undefined, { dtype: "int64", device });
  return {
    // The collaborative method saves an adapter's constants in checkpoints, so the key "classes" is stored.
    constants: { classes: classIndices },
    alignOutputs: (outputs) =>
      mapValues(outputs, (output, name) => (logitNames.includes(name) ? output.indexSelect(1, classIndices) : output)),
  };
}

/** A teacher on ONNX Runtime. It has only the output that its task predicts from. */
class OnnxTeacher implements Teacher {
  constructor(
    private readonly predictor: Predictor,
    private readonly hardware: Hardware,
    private readonly adapter: TeacherAdapter,
  ) {}

  async forward(batch: Tensors): Promise<Tensors> {
    const hostOutput = await this.predictor.run(scope(() => this.adapter.getPixels(batch).read()));
    return scope(() => {
      const output = copyToDevice(hostOutput, this.hardware.device).to(getFullPrecision(this.hardware.precision));
      return this.adapter.alignOutputs({ [getPredictionOutput(this.predictor.card)]: output });
    });
  }

  [Symbol.dispose](): void {
    free(this.adapter.constants);
  }
}

/** A frozen network on libtorch. On a GPU, its forward pass is one CUDA graph. */
class FrozenTeacher implements Teacher {
  readonly #network: Network;
  readonly #cudaGraphRunner = new CudaGraphRunner();

  constructor(
    graph: Graph,
    weights: NamedArrays,
    hardware: Hardware,
    private readonly adapter: TeacherAdapter,
  ) {
    this.#network = freezeNetwork(graph, weights, hardware);
  }

  async forward(batch: Tensors): Promise<Tensors> {
    const { adapter } = this;
    return this.#cudaGraphRunner.run(batch, (inputs) =>
      adapter.alignOutputs(this.#network.forward(adapter.getInput(inputs))),
    );
  }

  [Symbol.dispose](): void {
    this.#cudaGraphRunner[Symbol.dispose]();
    this.#network[Symbol.dispose]();
    free(this.adapter.constants);
  }
}

/** Creates a teacher that runs `model` on every batch, and computes only the outputs `outputNames`. */
export function createOnlineTeacher(
  model: TeacherModel,
  outputNames: readonly string[],
  hardware: Hardware,
  adapter: TeacherAdapter,
): Teacher {
  // This also throws for an ONNX model that lacks one of the outputs.
  const graph = selectOutputs(model.graph, outputNames);
  if (isOnnxModel(model)) return new OnnxTeacher(model.predictor, hardware, adapter);
  return new FrozenTeacher(graph, model.weights, hardware, adapter);
}
