import { countElements } from "../../core/ndarray.js";
import type { OpNode, SlidingWindow } from "../../graph/graph.js";
import {
  computeOutputSize,
  computePadding,
  hasUnitKernel,
  lowerWindowTo2d,
  restrictWindowToAxes,
  toFrameShape,
  toTemporalShape,
} from "../../graph/window.js";
import { withBackward } from "../../torch/autograd.js";
import type { PoolKernels } from "../../torch/fused-kernels.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import type { Kernel, Target } from "./kernel.js";
import { runAs2d, subsample } from "./layout.js";

type PoolNode = OpNode<"maxPool" | "averagePool">;

function applyFusedMaxPool(kernels: PoolKernels, window: SlidingWindow, x: Tensor): Tensor {
  const inputSize = x.shape.slice(2);
  const { kernel, stride } = window;
  const geometry = { kernel, stride, frontPadding: computePadding(window, inputSize).front };
  const poolFunction = {
    forward() {
      const [output, indices] = kernels.maxPoolForward(x, computeOutputSize(inputSize, window), geometry);
      return { output, saved: [indices] };
    },
    backward: (outputGradient: Tensor, [indices]: Tensor[]) => [
      kernels.maxPoolBackward(outputGradient, indices, inputSize, geometry),
    ],
  };
  return withBackward(poolFunction, x);
}

/** Computes a 3D max pool as a spatial pass and then a temporal pass, both of which run as 2D operators. */
function applySeparableMaxPool(node: PoolNode, x: Tensor): Tensor {
  const spatialNode = { ...node, ...restrictWindowToAxes(node, [1, 2]), shape: node.shape.with(2, x.shape[2]) };
  const temporalNode = { ...node, ...restrictWindowToAxes(node, [0]) };
  return applyPool(temporalNode, applyPool(spatialNode, x));
}

/** Pools with libtorch's operators. */
function applyPool(node: PoolNode, x: Tensor): Tensor {
  if (hasUnitKernel(node)) return subsample(node, x);
  // libtorch tracks the index of each maximum in an integer as wide as the values, which is too narrow for uint8.
  if (x.dtype === "uint8") return applyPool(node, x.to("float32")).to("uint8");
  const frontPadding = computePadding(node, x.shape.slice(2)).front;
  const { clipView, kernel, stride, padding } = lowerWindowTo2d({ ...node, padding: frontPadding });
  if (node.op === "maxPool" && kernel.length === 3) return applySeparableMaxPool(node, x);
  return runAs2d(clipView, node, [x], (view) => {
    if (node.op === "averagePool") return F.avgPool(view, kernel, { stride, padding });
    // `ceilMode` is equivalent to the extra end padding of SAME.
    return F.maxPool(view, kernel, { stride, padding, ceilMode: node.same ?? false });
  });
}

export function selectPoolKernel(node: PoolNode, _weights: Tensors, { poolKernels }: Target): Kernel {
  const isFusable = node.op === "maxPool" && !hasUnitKernel(node) && countElements(node.kernel) <= 256;
  const kernels = isFusable ? poolKernels : undefined;
  return ([x]) => (kernels?.supportsPool(x) ? applyFusedMaxPool(kernels, node, x) : applyPool(node, x));
}

export function applyResize(node: OpNode<"resize">, x: Tensor): Tensor {
  const clipView = x.shape.length === 5 ? toFrameShape : undefined;
  return runAs2d(clipView, node, [x], (images) => F.interpolate(images, node.shape.slice(-2), node));
}

export function applyReduce(node: OpNode<"reduce">, x: Tensor): Tensor {
  const isTemporalMax = node.by === "max" && node.axis === 2 && x.shape.length > 3;
  if (!isTemporalMax) return x[node.by](node.axis);
  // Max pooling saves the index of each maximum, whereas the backward pass of `max` searches the whole clip again.
  return runAs2d(toTemporalShape, node, [x], (view) => F.maxPool(view, [x.shape[2], 1]));
}

/** Generalized mean (GeM) pooling over the last axis. */
export function applyPowerMean({ floor }: OpNode<"powerMean">, x: Tensor, { power }: Tensors): Tensor {
  return x.atLeast(floor).pow(power).mean(-1).pow(power.reciprocal());
}
