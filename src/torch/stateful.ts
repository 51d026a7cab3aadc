import type { NamedArrays } from "../graph/weights.js";
import { withoutGradients } from "./autograd.js";
import { copyToDevice } from "./functional.js";
import type { Tensors } from "./tensor.js";

/** An object whose tensors a checkpoint saves. The keys of its state dict are part of the checkpoint format. */
export interface Stateful {
  /** Returns the live tensors, not copies. The object still owns them. */
  stateDict(): Tensors;
  /** Overwrites those tensors in place with the arrays of the same keys. */
  loadStateDict(state: NamedArrays): void;
}

/** Copies `source[key]` into each `destination[key]` in place, so that captured CUDA graphs stay valid. */
export function copyStateDict(destination: Tensors, source: NamedArrays): void {
  for (const [key, tensor] of Object.entries(destination)) {
    withoutGradients(() => void tensor.copy_(copyToDevice(source[key])));
  }
}
