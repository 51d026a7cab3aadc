import { countElements, isSameShape } from "../../core/ndarray.js";
import type { OpNode } from "../../graph/graph.js";
import { computePadding, hasUnitKernel, lowerWindowTo2d } from "../../graph/window.js";
import { withBackward } from "../../torch/autograd.js";
import type { NormKernels } from "../../torch/fused-kernels.js";
import { packConvWeight, packedConv, packedConvAdd_ } from "../../torch/fused-operators.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { applyFusedInt8Conv, applyInt8Conv, packInt8Weight } from "./conv-int8.js";
import { applyPackedTiledConv, applyTiledConv, canUseTiledConv, hasEnoughTiles } from "./conv-tiled.js";
import { applyEpilogue, getClampBounds } from "./elementwise.js";
import type { Kernel, Target } from "./kernel.js";
import { broadcastChannels, getConvGeometry, reshapeChannelsLast, runAs2d, subsample } from "./layout.js";

type ConvNode = OpNode<"conv">;

/** oneDNN chooses a weight layout from the input shape. The batch size does not affect it, so the value is arbitrary. */
const PLACEHOLDER_AXIS_SIZE = 8;

/** Reshapes `weight` to the rank of the kernel of `node`, which 2D lowering may have changed. */
function reshapeToKernelRank(weight: Tensor, { kernel }: ConvNode): Tensor {
  if (weight.shape.length === 2 + kernel.length) return weight;
  return reshapeChannelsLast(weight, [...weight.shape.slice(0, 2), ...kernel]);
}

/** Prepacks the weight of `node` in oneDNN's layout. */
export function packOneDnnWeight(node: ConvNode, { weight, scale }: Tensors): Tensor {
  const { clipView, ...window } = lowerWindowTo2d(node);
  const loweredNode = { ...node, ...window };
  const loweredWeight = reshapeToKernelRank(weight, loweredNode);
  const inputShape = node.inputs[0].shape.map((size) => (Number.isNaN(size) ? PLACEHOLDER_AXIS_SIZE : size));
  const loweredShape = clipView?.(inputShape) ?? inputShape;
  if (node.int8) return packInt8Weight(loweredNode, loweredWeight, scale, loweredShape);
  return packConvWeight(loweredWeight, getConvGeometry(loweredNode), loweredShape);
}

/** Runs oneDNN's convolution with a prepacked weight. The result may overwrite `residual`. */
function applyPackedConv(node: ConvNode, [x, residual]: Tensor[], { weight, bias }: Tensors): Tensor {
  const geometry = getConvGeometry(node);
  if (!residual) return packedConv(x, weight, bias, geometry, node.relu ? getClampBounds(node) : undefined);
  // libtorch cannot fuse the addition for a grouped convolution or a 1×1 feature map, and its fallback does not
  // support bfloat16.
  if (node.groups > 1 || countElements(x.shape.slice(2)) === 1) {
    return applyEpilogue(node, packedConv(x, weight, bias, geometry), residual);
  }
  return packedConvAdd_(residual.channelsLast(), x, weight, bias, geometry, node.relu ?? false);
}

/** In oneDNN, the bfloat16 gradient of a strided depthwise convolution takes 20 times as long as the float32 one. */
function selectComputeDtype({ groups, stride }: ConvNode, { device, dtype }: Tensor): Tensor["dtype"] {
  return device === "cpu" && dtype === "bfloat16" && groups > 1 && Math.max(...stride) > 1 ? "float32" : dtype;
}

/** Runs libtorch's general convolution, which supports every device and autograd. */
function applyReferenceConv(node: ConvNode, [x, residual]: Tensor[], { weight, bias }: Tensors): Tensor {
  const dtype = selectComputeDtype(node, x);
  const kernel = reshapeToKernelRank(weight, node);
  const output = F.convolution(x.to(dtype), kernel.to(dtype), bias?.to(dtype), getConvGeometry(node), node.transposed);
  return applyEpilogue(node, output.to(x.dtype), residual);
}

/** libtorch pads both ends of an axis equally, so the extra end padding of SAME is applied to the input first. */
function toSymmetricPadding(node: ConvNode, [x, ...residuals]: Tensor[]): [ConvNode, Tensor[]] {
  const { front, back } = computePadding(node, x.shape.slice(2));
  const extraPadding = front.flatMap((size, axis) => [back[axis] - size, 0]).reverse();
  return [{ ...node, padding: front, same: false }, [F.pad(x, extraPadding, node.int8?.zero), ...residuals]];
}

/**
 * oneDNN's bfloat16 weight gradient can be wrong when it pads an axis that is shorter than the kernel, if that axis is
 * strided or is the time axis of a 3D convolution.
 */
function needsExplicitPadding({ kernel, stride, padding, transposed, packed }: ConvNode, x: Tensor): boolean {
  const isStridedOrTemporal = (axis: number): boolean => stride[axis] > 1 || (kernel.length === 3 && axis === 0);
  const isAffected = (size: number, axis: number): boolean =>
    padding[axis] > 0 && size < kernel[axis] && isStridedOrTemporal(axis);
  return !transposed && !packed && x.shape.slice(2).some(isAffected);
}

function toExplicitPadding(node: ConvNode, [x, ...residuals]: Tensor[]): [ConvNode, Tensor[]] {
  const padding = node.padding.flatMap((size) => [size, size]).reverse();
  return [{ ...node, padding: node.padding.map(() => 0) }, [F.pad(x, padding), ...residuals]];
}

/**
 * oneDNN overruns a buffer in the weight gradient of a strided 1×1 convolution whose input channel count is not a
 * multiple of 16, if the batch size is not a multiple of the thread count.
 */
function needsExplicitStride(node: ConvNode, x: Tensor): boolean {
  const isStrided1x1 = hasUnitKernel(node) && Math.max(...node.stride) > 1;
  return isStrided1x1 && !node.transposed && !node.packed && x.shape[1] % 16 > 0;
}

function toExplicitStride(node: ConvNode, [x, ...residuals]: Tensor[]): [ConvNode, Tensor[]] {
  return [{ ...node, stride: node.stride.map(() => 1) }, [subsample(node, x), ...residuals]];
}

/** Runs one of libtorch's convolutions, after the rewrites that the shape of the input requires. */
function applyConv(node: ConvNode, inputs: Tensor[], weights: Tensors): Tensor {
  if (node.same) return applyConv(...toSymmetricPadding(node, inputs), weights);
  if (needsExplicitPadding(node, inputs[0])) return applyConv(...toExplicitPadding(node, inputs), weights);
  if (needsExplicitStride(node, inputs[0])) return applyConv(...toExplicitStride(node, inputs), weights);

  const { clipView, ...window } = lowerWindowTo2d(node);
  const loweredNode = { ...node, ...window };
  return runAs2d(clipView, node, inputs, (...views) => {
    if (node.int8) return applyInt8Conv(loweredNode, views, weights);
    if (node.packed) return applyPackedConv(loweredNode, views, weights);
    return applyReferenceConv(loweredNode, views, weights);
  });
}

/** Adds the bias and the residual to `product` and applies the ReLU, in one pass if `kernels` support the operands. */
function applyConvEpilogue(
  kernels: NormKernels,
  node: ConvNode,
  product: Tensor,
  { bias, residual }: Partial<Tensors>,
): Tensor {
  const matchesProduct = !residual || (residual.dtype === product.dtype && isSameShape(residual.shape, product.shape));
  if (!kernels.supportsNorm(product) || !matchesProduct) {
    return applyEpilogue(
      node,
      bias ? product.add(broadcastChannels(product, bias.to(product.dtype))) : product,
      residual,
    );
  }
  const nonChannelAxes = [...product.shape.keys()].filter((axis) => axis !== 1);
  const epilogueFunction = {
    forward() {
      const output = kernels.affine(product, { shift: bias?.to("float32"), residual, bounds: getClampBounds(node) });
      return { output, saved: node.relu ? [output] : [] };
    },
    backward(outputGradient: Tensor, [output]: Tensor[]): Tensor[] {
      const gradient = output ? F.clampBackward(outputGradient, output, getClampBounds(node)) : outputGradient;
      return [gradient, ...(residual ? [gradient] : []), ...(bias ? [gradient.sum(nonChannelAxes)] : [])];
    },
  };
  return withBackward(epilogueFunction, ...[product, residual, bias].filter((operand) => operand !== undefined));
}

/** The kernel's inputs are the convolution's input and, after fusion, an optional residual. */
export function selectConvKernel(node: ConvNode, weights: Tensors, target: Target): Kernel {
  if (node.tiled) return (inputs) => (node.int8 ? applyFusedInt8Conv : applyPackedTiledConv)(node, inputs, weights);
  const { epilogueKernels } = target;
  if (epilogueKernels && (weights.bias || node.inputs.length > 1)) {
    const bareNode = { ...node, inputs: node.inputs.slice(0, 1), relu: false, reluLimit: undefined };
    return ([x, residual]) => {
      const product = applyConv(bareNode, [x], { weight: weights.weight });
      return applyConvEpilogue(epilogueKernels, node, product, { bias: weights.bias, residual });
    };
  }
  const isFloat32 = target.precision === "float32";
  // Outside training, a sample's result does not depend on the size of its batch.
  if (node.packed || (isFloat32 && !target.training) || !canUseTiledConv(node, target)) {
    return (inputs) => applyConv(node, inputs, weights);
  }
  return (inputs) => {
    const { shape } = inputs[0];
    const isSupported = inputs.every(({ dtype }) => dtype === target.precision) && shape[0] > 0;
    return (isSupported && (!isFloat32 || hasEnoughTiles(shape)) ? applyTiledConv : applyConv)(node, inputs, weights);
  };
}
