// Int8 convolutions. `quantizeGraph` folds every scale into the weight's scale, so inputs and outputs have scale 1.

import type { DType, Shape } from "../../core/ndarray.js";
import type { OpNode } from "../../graph/graph.js";
import { isPointwise } from "../../graph/window.js";
import { fusedInt8PointwiseConv } from "../../torch/cpu-operators.js";
import {
  packQuantizedConvWeight,
  packQuantizedLinearWeight,
  quantizedConv,
  quantizedConvAdd_,
  quantizedLinearAdd_,
} from "../../torch/fused-operators.js";
import * as F from "../../torch/nn-functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { canUseTiledConv } from "./conv-tiled.js";
import { applyEpilogue } from "./elementwise.js";
import { getConvGeometry, withChannelsLast } from "./layout.js";

type ConvNode = OpNode<"conv">;

function getInt8Attributes({ int8 }: ConvNode): { inputZeroPoint: number; outputDtype: DType } {
  const { zero, gives } = int8 as NonNullable<ConvNode["int8"]>;
  return { inputZeroPoint: zero, outputDtype: gives };
}

/** libtorch copies the result of an int8 convolution with a residual, but not that of the equivalent linear layer. */
function shouldRunAsLinear(node: ConvNode): boolean {
  return node.inputs.length > 1 && isPointwise(node);
}

/** Whether the kernel in native/kernels/cpu/int8-pointwise.h supports `node` in a network of `floatDtype`. */
export function canUseFusedInt8Conv(node: ConvNode, floatDtype: DType): boolean {
  if (!isPointwise(node) || floatDtype !== "bfloat16") return false;
  return canUseTiledConv(node, { device: "cpu", precision: floatDtype });
}

/** [O, I] → [⌈O / 64⌉, I / 4, 64, 4], because oneDNN's GEMM accumulates 4 input channels for 64 outputs at a time. */
export function packInt8Panels(weight: Tensor): Tensor {
  const [outputChannels, inputChannels] = weight.shape;
  const paddedWeight = F.pad(weight.reshape(outputChannels, inputChannels), [0, 0, 0, -outputChannels & 63]);
  return paddedWeight
    .reshape(-1, 64, inputChannels / 4, 4)
    .moveAxis(1, 2)
    .contiguous();
}

/** Runs the fused 1×1 kernel with a weight from `packInt8Panels`. The result overwrites `residual`. */
export function applyFusedInt8Conv(node: ConvNode, [x, residual]: Tensor[], weights: Tensors): Tensor {
  const { inputScale, inputShift, weight, scale, shift } = weights;
  const epilogue = { residual, relu: node.relu ?? false, toUint8: getInt8Attributes(node).outputDtype === "uint8" };
  return fusedInt8PointwiseConv(x, { inputScale, inputShift, weight, scale, shift }, epilogue);
}

export function packInt8Weight(node: ConvNode, weight: Tensor, scale: Tensor, inputShape: Shape): Tensor {
  if (shouldRunAsLinear(node)) return packQuantizedLinearWeight(weight.reshape(weight.shape[0], -1));
  const { inputZeroPoint } = getInt8Attributes(node);
  return packQuantizedConvWeight(weight.contiguous(), scale, inputZeroPoint, getConvGeometry(node), inputShape);
}

/** Runs oneDNN's int8 operators with a weight from `packInt8Weight`. The result may overwrite `residual`. */
export function applyInt8Conv(node: ConvNode, [x, residual]: Tensor[], weights: Tensors): Tensor {
  const { weight, scale, zeros, bias } = weights;
  const operands = { ...getInt8Attributes(node), weight, weightScale: scale, weightZeroPoints: zeros, bias };
  const relu = node.relu ?? false;
  if (shouldRunAsLinear(node)) {
    const toMatrix = (view: Tensor): Tensor => view.reshape(-1, view.shape[view.shape.length - 1]);
    return withChannelsLast(residual, (residualView) => {
      const inputMatrix = toMatrix(x.moveAxis(1, -1));
      const outputMatrix = quantizedLinearAdd_(toMatrix(residualView.contiguous()), inputMatrix, operands, relu);
      return outputMatrix.reshape(...residualView.shape);
    });
  }

  const geometry = getConvGeometry(node);
  // A uint8 output saturates at 0, so it needs no ReLU.
  if (operands.outputDtype === "uint8") return quantizedConv(x, operands, geometry, false);
  // libtorch has no fused post-ops for 3D convolutions.
  if (x.shape.length > 4) return applyEpilogue(node, quantizedConv(x, operands, geometry, false), residual);
  if (!residual) return quantizedConv(x, operands, geometry, relu);
  return quantizedConvAdd_(residual.channelsLast(), x, operands, geometry, relu);
}
