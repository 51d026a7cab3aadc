import { countElements } from "../../core/ndarray.js";
import { Random } from "../../core/random.js";
import type { Activation, Node, OpNode } from "../../graph/graph.js";
import { arange, bitwiseAnd, bitwiseRightShift, bitwiseXor } from "../../torch/functional.js";
import type { ClampBounds } from "../../torch/fused-kernels.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensor } from "../../torch/tensor.js";
import type { FusedNode } from "../passes/fuse.js";

export const ACTIVATIONS: Record<Activation, (x: Tensor) => Tensor> = {
  relu6: (x) => F.hardtanh(x, 0, 6),
  leakyRelu: (x) => F.leakyRelu(x, 0.01),
  gelu: (x) => F.gelu(x),
  sigmoid: (x) => x.sigmoid(),
};

/** Returns the bounds of the activation that a fusion pass merged into `node`. */
export function getClampBounds({
  relu,
  reluLimit = Number.POSITIVE_INFINITY,
}: Pick<FusedNode, "relu" | "reluLimit">): ClampBounds {
  return [relu ? 0 : Number.NEGATIVE_INFINITY, reluLimit];
}

/** Applies the activation that a fusion pass merged into `node`, if any. It may overwrite `output`. */
export function applyFusedRelu({ relu, reluLimit }: FusedNode, output: Tensor): Tensor {
  if (reluLimit) return F.hardtanh(output, 0, reluLimit);
  return relu ? output.relu_() : output;
}

/** Applies the fused epilogue of `node` to `output` in place: the residual addition, then the ReLU. */
export function applyEpilogue(node: Node, output: Tensor, residual?: Tensor): Tensor {
  return applyFusedRelu(node, residual ? output.add_(residual) : output);
}

const GOLDEN_RATIO_32 = 0x9e3779b9;
const HASH_MULTIPLIER = 0x45d9f3b;

// The steps of a 32-bit integer hash, on int64 tensors.
const truncateTo32Bits = (x: Tensor): Tensor => bitwiseAnd(x, 0xffffffff);
const xorShift16 = (x: Tensor): Tensor => bitwiseXor(x, bitwiseRightShift(x, 16));
const mixBits = (x: Tensor): Tensor => truncateTo32Bits(xorShift16(x).mul(HASH_MULTIPLIER));

/**
 * Applies dropout with a mask that is a hash of the sample's seed, the layer's key and the element's index. A sample
 * therefore gets the same mask on any device, rank or micro-batch. `seeds` is int64, [B].
 */
export function applyDropout({ key, rate, wholeSamples }: OpNode<"dropout">, x: Tensor, seeds: Tensor): Tensor {
  const maskShape = x.shape.slice(1).map((size) => (wholeSamples ? 1 : size));
  const elementIndices = arange(countElements(maskShape), { dtype: "int64", device: x.device });
  const sampleHashes = mixBits(truncateTo32Bits(seeds.add(new Random(key).uint32())));
  const counters = truncateTo32Bits(sampleHashes.unsqueeze(1).add(elementIndices.mul(GOLDEN_RATIO_32)));
  const randomBits = xorShift16(mixBits(mixBits(counters)));
  const keepMask = randomBits.gt(Math.floor(rate * 2 ** 32)).reshape(-1, ...maskShape);
  return x.mul(keepMask).div(1 - rate);
}
