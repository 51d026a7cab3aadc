// Post-training int8 quantization of a frozen network on libtorch. ONNX files are quantized in onnx/quantization.

import { mapValues } from "../../core/collections.js";
import type { DType } from "../../core/ndarray.js";
import { findFloat32Nodes, type Graph, listNodes, type Node, type OpNode } from "../../graph/graph.js";
import { channelsOf, isUngroupedConv } from "../../graph/layers.js";
import { concat, full, stack, topk, where, zerosLike } from "../../torch/functional.js";
import { scope } from "../../torch/scope.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { canUseFusedInt8Conv, packInt8Panels } from "../kernels/conv-int8.js";
import { type GraphModule, getNodeWeights, replaceNodeWeights } from "./rewrite.js";

// An activation range is [2, C]: each channel's (-min, max), clamped at 0. One outlier sample can have several times
// the typical range, which would waste most of the 256 levels. So the observer keeps the RANGE_TOP_K largest
// per-sample ranges, and calibration uses the smallest nonzero one.
export const RANGE_TOP_K = 3;

/** Returns the RANGE_TOP_K largest values of `ranges` [N, 2, C] along axis 0, in descending order. */
export function selectLargestRanges(ranges: Tensor): Tensor {
  const [largestRanges] = topk(ranges, Math.min(RANGE_TOP_K, ranges.shape[0]), 0);
  return largestRanges;
}

/** Returns the largest per-sample ranges of `activations`. [B, C, …] → [min(B, RANGE_TOP_K), 2, C]. */
export function observeActivationRanges(activations: Tensor): Tensor {
  const [batchSize, channelCount] = activations.shape;
  const values = activations.moveAxis(1, -1).reshape(batchSize, -1, channelCount);
  const ranges = stack([values.min(1).neg(), values.max(1)], 1);
  return selectLargestRanges(ranges.to("float32").atLeast(0));
}

/** Returns the smallest nonzero value of `largestRanges` along axis 0. [K, 2, C] → [2, C]. */
export function selectCalibrationRange(largestRanges: Tensor): Tensor {
  return where(largestRanges.gt(0), largestRanges, largestRanges.max(0)).min(0);
}

/** Returns the convolutions that can run in int8. A graph output keeps its float precision. */
export function findQuantizableNodes(graph: Graph): Set<Node> {
  const floatOnlyNodes = new Set([...findFloat32Nodes(graph), ...Object.values(graph)]);
  return new Set(
    listNodes(graph).filter((node) => isUngroupedConv(node) && node.shape.length > 3 && !floatOnlyNodes.has(node)),
  );
}

/** A uint8 value q represents (q − zeroPoint) · scale. `scale` is per channel, [C]. */
interface ChannelQuantParams {
  readonly scale: Tensor;
  readonly zeroPoint: number;
}

/** A lower bound on a channel's range relative to the largest, since other data may exceed the calibrated range. */
const MIN_RELATIVE_CHANNEL_RANGE = 1 / 32;

function hasNegativeValues(range: Tensor): boolean {
  return range.slice(0, 0, 1).max().item() > 0;
}

function computeChannelQuantParams(range: Tensor): ChannelQuantParams {
  const channelMagnitudes = range.max(0);
  const zeroPoint = hasNegativeValues(range) ? 128 : 0;
  const maxMagnitude = channelMagnitudes.max().atLeast(1e-12);
  // A smaller input scale shrinks that channel's weights, which then quantize less precisely. The square root divides
  // the error between activations and weights.
  const relativeScales = channelMagnitudes.div(maxMagnitude).atLeast(MIN_RELATIVE_CHANNEL_RANGE).sqrt();
  return { scale: relativeScales.mul(maxMagnitude).div(255 - zeroPoint), zeroPoint };
}

/** Quantizes the weights of a convolution, and folds in `inputScale` and, for a uint8 output, `outputScale`. */
function quantizeConvWeights({ weight, bias }: Tensors, inputScale: Tensor, outputScale?: Tensor): Tensors {
  const [outputChannels, inputChannels] = weight.shape;
  const scaledWeight = weight.reshape(outputChannels, inputChannels, -1).mul(inputScale.unsqueeze(1));
  const weightScale = scaledWeight.abs().max([1, 2], true).atLeast(1e-20).div(127);
  const int8Weight = scaledWeight.div(weightScale).round().to("int8");
  return {
    weight: int8Weight.reshape(...weight.shape),
    scale: weightScale.reshape(-1).div(outputScale ?? 1),
    zeros: full([outputChannels], 0, { dtype: "int64" }),
    ...(bias && { bias: bias.div(outputScale ?? 1) }),
  };
}

/** Converts the result of `quantizeConvWeights` for the fused kernel, whose `shift` cancels the input's zero point. */
function toFusedKernelWeights({ weight, scale, bias }: Tensors, inputZeroPoint: number): Tensors {
  const zeroPointOffset = weight.reshape(weight.shape[0], -1).to("float32").sum(1).mul(scale).mul(-inputZeroPoint);
  return { weight: packInt8Panels(weight), scale, shift: zeroPointOffset.add(bias ?? 0) };
}

/** Whether `node` only selects or rearranges values, so that it can run on uint8 tensors. */
function isPassThrough(node: Node): boolean {
  return node.op === "maxPool" || (node.op === "concat" && node.axis === 1);
}

/** A node with a uint8 output, and the parameters that dequantize that output. */
interface QuantizedValue extends ChannelQuantParams {
  readonly node: Node;
}

/** Builds the quantized graph. Each node of the source graph may have a float form, a uint8 form, or both. */
class GraphQuantizer {
  readonly #graph: Graph;
  readonly #weights: Tensors;
  readonly #floatDtype: DType;
  readonly #ranges: Map<Node, Tensor>;
  readonly #quantizableNodes: Set<Node>;
  readonly #quantizedOnlyNodes: Set<Node>;
  readonly #floatNodes = new Map<Node, Node>();
  readonly #quantizedValues = new Map<Node, QuantizedValue>();

  constructor({ graph, weights }: GraphModule, activationRanges: readonly Tensor[], floatDtype: DType) {
    this.#graph = graph;
    this.#weights = { ...weights };
    this.#floatDtype = floatDtype;
    this.#ranges = new Map(listNodes(graph).map((node, index) => [node, activationRanges[index]]));
    this.#quantizableNodes = findQuantizableNodes(graph);
    this.#quantizedOnlyNodes = this.#findQuantizedOnlyNodes();
  }

  buildModule(): GraphModule {
    // Converting in topological order keeps the recursion shallow, so a deep network cannot overflow the stack.
    for (const node of listNodes(this.#graph)) {
      if (this.#quantizedOnlyNodes.has(node)) this.#getQuantizedValue(node);
      else this.#getFloatNode(node);
    }
    return { graph: mapValues(this.#graph, (node) => this.#getFloatNode(node)), weights: this.#weights };
  }

  #isSigned(node: Node): boolean {
    return hasNegativeValues(this.#ranges.get(node) as Tensor);
  }

  /** Finds the non-negative nodes that only int8 convolutions consume, directly or through pass-through nodes. */
  #findQuantizedOnlyNodes(): Set<Node> {
    const nodesConsumedAsFloat = new Set(Object.values(this.#graph));
    const quantizedOnlyNodes = new Set<Node>();
    for (const node of listNodes(this.#graph).toReversed()) {
      if (!nodesConsumedAsFloat.has(node) && !this.#isSigned(node)) quantizedOnlyNodes.add(node);
      if (isPassThrough(node) && quantizedOnlyNodes.has(node)) continue;
      // An int8 convolution consumes its residual as float.
      const floatInputs = this.#quantizableNodes.has(node) ? node.inputs.slice(1) : node.inputs;
      for (const input of floatInputs) nodesConsumedAsFloat.add(input);
    }
    return quantizedOnlyNodes;
  }

  #getFloatNode(node: Node): Node {
    return this.#floatNodes.getOrInsertComputed(node, () => {
      if (this.#quantizableNodes.has(node)) return this.#createInt8Conv(node as OpNode<"conv">);
      return { ...node, inputs: node.inputs.map((input) => this.#getFloatNode(input)) };
    });
  }

  #getQuantizedValue(node: Node): QuantizedValue {
    return this.#quantizedValues.getOrInsertComputed(node, () => this.#createQuantizedValue(node));
  }

  #createQuantizedValue(node: Node): QuantizedValue {
    const isQuantizedOnly = this.#quantizedOnlyNodes.has(node);
    if (isQuantizedOnly && isPassThrough(node) && !node.inputs.some((input) => this.#isSigned(input))) {
      const inputs = node.inputs.map((input) => this.#getQuantizedValue(input));
      const scale = concat(inputs.map((input) => input.scale));
      return { node: { ...node, inputs: inputs.map((input) => input.node) }, scale, zeroPoint: 0 };
    }
    const params = computeChannelQuantParams(this.#ranges.get(node) as Tensor);
    if (isQuantizedOnly && this.#quantizableNodes.has(node) && node.inputs.length === 1) {
      return { ...params, node: this.#createInt8Conv(node as OpNode<"conv">, params.scale) };
    }
    return { ...params, node: this.#createQuantizeNode(node, params) };
  }

  /** The convolution has a uint8 output if there is an `outputScale`, and otherwise a float output. */
  #createInt8Conv(node: OpNode<"conv">, outputScale?: Tensor): Node {
    const weights = this.#weights;
    const { node: input, scale, zeroPoint } = this.#getQuantizedValue(node.inputs[0]);
    const int8Weights = scope(() => quantizeConvWeights(getNodeWeights(node, weights), scale, outputScale));
    const residuals = node.inputs.slice(1).map((residual) => this.#getFloatNode(residual));
    const int8Conv: OpNode<"conv"> = {
      ...node,
      int8: { zero: zeroPoint, gives: outputScale ? "uint8" : this.#floatDtype },
      inputs: [input, ...residuals],
    };
    if (!canUseFusedInt8Conv(node, this.#floatDtype)) return replaceNodeWeights(int8Conv, int8Weights, weights);

    const fusedWeights = scope(() => toFusedKernelWeights(int8Weights, zeroPoint));
    if (input.op !== "affine") return replaceNodeWeights({ ...int8Conv, tiled: true }, fusedWeights, weights);
    // The fused kernel quantizes its input, so it replaces the quantize node.
    const { scale: inputScale, shift: inputShift } = getNodeWeights(input, weights);
    const fusedConv = { ...int8Conv, tiled: true, inputs: [input.inputs[0], ...residuals] };
    return replaceNodeWeights(fusedConv, { ...fusedWeights, inputScale, inputShift }, weights);
  }

  /** Quantizes the output of `node`. A frozen batch norm with no float consumer is merged into the new node. */
  #createQuantizeNode(node: Node, params: ChannelQuantParams): Node {
    const shouldMerge = this.#quantizedOnlyNodes.has(node) && node.op === "affine";
    const mergedWeights = shouldMerge ? getNodeWeights(node, this.#weights) : {};
    const { scale = full([channelsOf(node)], 1), shift = zerosLike(scale) } = mergedWeights;
    const nodeWeights = { scale: scale.div(params.scale), shift: shift.div(params.scale).add(params.zeroPoint) };
    const inputs = [this.#getFloatNode(shouldMerge ? node.inputs[0] : node)];
    return replaceNodeWeights({ op: "affine", toBytes: true, inputs, shape: node.shape }, nodeWeights, this.#weights);
  }
}

/**
 * Converts the ungrouped convolutions of a folded and fused `module` to int8. `activationRanges` has a
 * `selectCalibrationRange` result for each node, in `listNodes` order. An activation is uint8 where only int8
 * convolutions consume it. Residuals and all other values have `floatDtype`.
 */
export function quantizeGraph(
  module: GraphModule,
  activationRanges: readonly Tensor[],
  floatDtype: DType,
): GraphModule {
  return new GraphQuantizer(module, activationRanges, floatDtype).buildModule();
}
