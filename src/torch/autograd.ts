import { bridge } from "./bridge.js";
import { free, scope } from "./scope.js";
import type { Tensor } from "./tensor.js";

function withGradientMode<Result>(isEnabled: boolean, callback: () => Result): Result {
  const wasEnabled = bridge.setGradientMode(isEnabled);
  try {
    return scope(callback);
  } finally {
    bridge.setGradientMode(wasEnabled);
  }
}

/** Runs `callback` in a scope with gradient tracking disabled, like `torch.no_grad`. */
export function withoutGradients<Result>(callback: () => Result): Result {
  return withGradientMode(false, callback);
}

/** Runs `callback` in a scope with gradient tracking enabled, like `torch.enable_grad`. */
export function withGradients<Result>(callback: () => Result): Result {
  return withGradientMode(true, callback);
}

/** Returns the gradient of `scalar` with respect to each of `inputs`, or null where it does not depend on one. */
export function gradients(scalar: Tensor, inputs: readonly Tensor[]): (Tensor | null)[] {
  return bridge.computeGradients(scalar, inputs);
}

/** An operation with a custom backward pass, like `torch.autograd.Function`. */
interface CustomFunction {
  /** Returns the output, and the tensors that `backward` needs. */
  forward(...inputs: Tensor[]): { output: Tensor; saved?: Tensor[] };
  /** Returns one gradient for each input. */
  backward(outputGradient: Tensor, saved: Tensor[]): (Tensor | null)[];
}

/** Applies `forward` to `inputs`, and registers `backward` as its backward pass. */
export function withBackward({ forward, backward }: CustomFunction, ...inputs: Tensor[]): Tensor {
  return scope(() => {
    const { output, saved = [] } = withoutGradients(() => forward(...inputs));
    return bridge.attachBackward(inputs, output, saved, (outputGradient, restored) => {
      scope(() => bridge.setInputGradients(backward(outputGradient, restored)));
      free([outputGradient, restored]);
    });
  });
}
