import { mapValues } from "../core/collections.js";
import { bridge, type CapturedGraph } from "./bridge.js";
import { free, keep, scope } from "./scope.js";
import { type Device, Tensor, type Tensors } from "./tensor.js";

/** cuDNN selects its algorithms and libtorch allocates workspaces in the first calls, which cannot be captured. */
const WARMUP_CALL_COUNT = 2;

export function supportsCudaGraphs(device: Device): boolean {
  return bridge.captureGraph !== undefined && device.startsWith("cuda");
}

/** Tensors nested in arrays and plain objects. */
type TensorTree = Tensor | readonly TensorTree[] | { readonly [key: string]: TensorTree };

function listLeaves(tree: TensorTree, path = ""): [path: string, tensor: Tensor][] {
  if (tree instanceof Tensor) return [[path, tree]];
  return Object.entries(tree).flatMap(([key, child]) => listLeaves(child, `${path}/${key}`));
}

function cloneTree(tree: TensorTree): TensorTree {
  if (tree instanceof Tensor) return tree.clone();
  return Array.isArray(tree) ? tree.map(cloneTree) : mapValues(tree as Record<string, TensorTree>, cloneTree);
}

function runWithCudnnBenchmark(compute: () => Tensors): Tensors {
  bridge.tuneConvolutions(true);
  try {
    return scope(compute);
  } finally {
    bridge.tuneConvolutions(false);
  }
}

/** A CUDA graph, with the tensors that each replay reads and writes. */
interface Capture {
  readonly graph: CapturedGraph;
  readonly staticInputs: readonly Tensor[];
  readonly staticOutputs: Tensors;
}

/**
 * Runs a computation that launches the same kernels whenever its inputs have the same shapes. On an NVIDIA GPU it is
 * captured as a CUDA graph and replayed, which avoids thousands of kernel launches. Elsewhere it runs eagerly.
 */
export class CudaGraphRunner implements Disposable {
  #isCapturable: boolean;
  /** The paths, types and shapes of the latest inputs, and the number of consecutive calls that had them. */
  #inputSignature = "";
  #callCount = 0;
  #capture?: Capture;

  /** A computation that is not capturable still runs with cuDNN's benchmark mode. */
  constructor(isCapturable = true) {
    this.#isCapturable = isCapturable;
  }

  /** Returns `compute(inputs)`. A replay does not call `compute`, so every call must pass an equivalent function. */
  run<Inputs extends TensorTree>(inputs: Inputs, compute: (inputs: Inputs) => Tensors): Tensors {
    if (this.#shouldReplay(inputs)) this.#capture ??= this.#tryCapture(inputs, compute);
    if (!this.#capture) return runWithCudnnBenchmark(() => compute(inputs));
    const { graph, staticInputs, staticOutputs } = this.#capture;
    for (const [index, [, input]] of listLeaves(inputs).entries()) staticInputs[index].copy_(input);
    graph.replay();
    return mapValues(staticOutputs, (output) => output.clone());
  }

  [Symbol.dispose](): void {
    free([this.#capture?.staticInputs, this.#capture?.staticOutputs]);
    this.#capture?.graph.release();
    this.#capture = undefined;
  }

  #shouldReplay(inputs: TensorTree): boolean {
    if (!this.#isCapturable) return false;
    const leaves = listLeaves(inputs);
    if (!supportsCudaGraphs(leaves[0][1].device)) return false;
    const signature = leaves.join();
    if (signature !== this.#inputSignature) {
      this[Symbol.dispose]();
      this.#inputSignature = signature;
      this.#callCount = 0;
    }
    return ++this.#callCount > WARMUP_CALL_COUNT;
  }

  #tryCapture<Inputs extends TensorTree>(inputs: Inputs, compute: (inputs: Inputs) => Tensors): Capture | undefined {
    const inputCopies = keep(cloneTree(inputs)) as Inputs;
    const staticInputs = listLeaves(inputCopies).map(([, tensor]) => tensor);
    let staticOutputs: Tensors = {};
    try {
      const graph = bridge.captureGraph?.(() => {
        staticOutputs = keep(runWithCudnnBenchmark(() => compute(inputCopies)));
      });
      return graph && { graph, staticInputs, staticOutputs };
    } catch (error) {
      // A capture launches no kernel, so the same computation can still run eagerly.
      process.emitWarning(`CUDA graph capture failed, so steps run eagerly: ${(error as Error).message}`);
      free([staticInputs, staticOutputs]);
      this.#isCapturable = false;
      return undefined;
    }
  }
}
