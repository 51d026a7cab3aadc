// Layer builders. Each returns a graph node and computes nothing; the kernels are in backend/kernels.

import { range, sum } from "../core/math.js";
import { countElements, formatShape, isSameShape, type Shape } from "../core/ndarray.js";
import {
  type Activation,
  type Initializer,
  type Node,
  type SlidingWindow,
  SYMBOLIC,
  type WeightSpec,
} from "./graph.js";
import { computeOutputSize } from "./window.js";

/** Reshapes each sample in row-major order. A SYMBOLIC size is inferred at run time. */
export function reshape(x: Node, ...sampleShape: Shape): Node {
  const inputShape = x.shape.slice(1);
  if (!Object.is(countElements(sampleShape), countElements(inputShape))) {
    const shapes = `${formatShape(inputShape)} to ${formatShape(sampleShape)}`;
    throw new Error(`Cannot reshape samples of ${shapes}: the element counts must match.`);
  }
  return { op: "reshape", inputs: [x], shape: [x.shape[0], ...sampleShape] };
}

export function slice(x: Node, axis: number, start: number, end = x.shape[axis]): Node {
  return { op: "slice", axis, start, end, inputs: [x], shape: x.shape.with(axis, end - start) };
}

/** Splits `axis` into `chunkCount` equal chunks. */
export function split(x: Node, axis: number, chunkCount: number): Node[] {
  const chunkSize = x.shape[axis] / chunkCount;
  return range(chunkCount).map((index) => slice(x, axis, index * chunkSize, (index + 1) * chunkSize));
}

export function concat(inputs: readonly Node[], axis: number): Node {
  const shape = inputs[0].shape.with(axis, sum(inputs.map((input) => input.shape[axis])));
  if (inputs.some((input) => !isSameShape(input.shape.with(axis, shape[axis]), shape))) {
    const shapes = inputs.map((input) => formatShape(input.shape)).join(", ");
    throw new Error(`Cannot concatenate ${shapes} along axis ${axis}: the other axes must match.`);
  }
  return { op: "concat", axis, inputs, shape };
}

/** Reduces `axis` to its maximum or mean, and removes it from the shape. */
export function reduce(x: Node, reduction: "max" | "mean", axis: number): Node {
  return { op: "reduce", by: reduction, axis, inputs: [x], shape: x.shape.toSpliced(axis, 1) };
}

/** Generalized mean (GeM) pooling: reduces the last axis to (mean xᵖ)^(1/p), where p is learned. */
export function powerMean(x: Node, key: string, initialPower: number, minValue = 1e-6): Node {
  const weights = { power: { key, shape: [1], init: { constant: initialPower } } };
  return { op: "powerMean", floor: minValue, weights, inputs: [x], shape: x.shape.slice(0, -1) };
}

/** Repeats each clip a whole number of times, until it has at least `minFrameCount` frames. */
export function repeatFrames(clips: Node, minFrameCount: number): Node {
  return { op: "loop", frames: minFrameCount, inputs: [clips], shape: clips.shape.with(2, SYMBOLIC) };
}

/** Returns clips whose frame t is frame t − `offset` of `clips`, or zero if there is no such frame. */
export function shiftFrames(clips: Node, offset: number): Node {
  return { op: "shiftFrames", offset, inputs: [clips], shape: clips.shape };
}

/**
 * The aggregation of a graph convolution, [B, K·C, T, 1, V] → [B, C, T, 1, V]. `adjacency` [K, V, V] initializes the
 * weight, whose entry (k, v, w) is the contribution of channel group k of joint v to joint w.
 */
export function aggregateJoints(x: Node, key: string, adjacency: readonly (readonly (readonly number[])[])[]): Node {
  const jointCount = x.shape[4];
  const weight = { key, shape: [adjacency.length, jointCount, jointCount], init: { values: adjacency.flat(2) } };
  const shape = x.shape.with(1, channelsOf(x) / adjacency.length);
  return { op: "aggregateJoints", weights: { weight }, inputs: [x], shape };
}

/** One value for all spatial axes, or one value per axis. */
type PerAxis = number | readonly number[];

interface WindowOptions {
  readonly kernel?: PerAxis;
  readonly stride?: PerAxis;
  readonly padding?: PerAxis | "same";
}

interface LinearOptions {
  readonly bias?: boolean;
  /** Replaces PyTorch's default initializer of the weight. The bias then starts at 0. */
  readonly init?: Initializer;
}

export interface ConvOptions extends WindowOptions, LinearOptions {
  readonly groups?: number;
  readonly transposed?: boolean;
  /** Applies a 2D convolution to each frame of a clip. `kernel`, `stride` and `padding` are then 2D. */
  readonly framewise?: boolean;
}

/** Returns the channel count of `x`. */
export const channelsOf = (x: Node): number => x.shape[1];

/** Returns the spatial shape of `x`: the sizes after the channel axis. */
export const extentOf = (x: Node): Shape => x.shape.slice(2);

/** Whether `node` is a convolution that is neither grouped nor transposed. */
export function isUngroupedConv(node: Node): boolean {
  return node.op === "conv" && node.groups === 1 && !node.transposed;
}

function expandPerAxis(inputSize: Shape, value: PerAxis): readonly number[] {
  return typeof value === "number" ? inputSize.map(() => value) : value;
}

function resolveWindow(inputSize: Shape, options: WindowOptions & { kernel: PerAxis; stride: PerAxis }): SlidingWindow {
  const kernel = expandPerAxis(inputSize, options.kernel);
  const stride = expandPerAxis(inputSize, options.stride);
  const halfKernel = kernel.map((size) => size >> 1);
  if (options.padding !== "same") {
    return { kernel, stride, padding: expandPerAxis(inputSize, options.padding ?? halfKernel) };
  }
  const isSymmetric = kernel.every((size, axis) => size % 2 === 1 && stride[axis] === 1);
  if (isSymmetric) return { kernel, stride, padding: halfKernel };
  return { kernel, stride, padding: expandPerAxis(inputSize, 0), same: true };
}

export function declareWeightAndBias(
  key: string,
  weightShape: Shape,
  outputChannels: number,
  { bias = true, init }: LinearOptions,
): Record<string, WeightSpec> {
  const defaultInit = { uniform: countElements(weightShape.slice(1)) ** -0.5 };
  const weight = { key: `${key}.weight`, shape: weightShape, init: init ?? defaultInit };
  if (!bias) return { weight };
  return { weight, bias: { key: `${key}.bias`, shape: [outputChannels], init: init ? { constant: 0 } : defaultInit } };
}

function declareChannelWeight(x: Node, key: string, init: Initializer, { isBuffer = false } = {}): WeightSpec {
  return { key, shape: [channelsOf(x)], init, statistic: isBuffer };
}

/** Declares a batch of samples, each of `sampleShape`. The frame count of a clip may be SYMBOLIC. */
export function input(...sampleShape: number[]): Node {
  return { op: "input", inputs: [], shape: [SYMBOLIC, ...sampleShape] };
}

/** A convolution over all spatial axes of `x`. The default padding is ⌊kernel / 2⌋. */
export function conv(x: Node, key: string, outputChannels: number, options: ConvOptions = {}): Node {
  const { groups = 1, transposed = false, framewise = false } = options;
  const convolvedSize = extentOf(x).slice(framewise ? 1 : 0);
  let window = resolveWindow(convolvedSize, { ...options, kernel: options.kernel ?? 1, stride: options.stride ?? 1 });
  const { kernel, stride, padding } = window;
  if (framewise) window = { ...window, kernel: [1, ...kernel], stride: [1, ...stride], padding: [0, ...padding] };

  const channelShape = transposed ? [channelsOf(x), outputChannels / groups] : [outputChannels, channelsOf(x) / groups];
  const weights = declareWeightAndBias(key, [...channelShape, ...kernel], outputChannels, options);
  const shape = [x.shape[0], outputChannels, ...computeOutputSize(extentOf(x), { ...window, transposed })];
  return { op: "conv", ...window, groups, transposed, weights, inputs: [x], shape };
}

/** A linear layer over the channels at each position. */
export function linear(x: Node, key: string, outputChannels: number, options: LinearOptions = {}): Node {
  const weights = declareWeightAndBias(key, [outputChannels, channelsOf(x)], outputChannels, options);
  return { op: "linear", weights, inputs: [x], shape: x.shape.with(1, outputChannels) };
}

/** A separate linear layer for each of P parts. [B, I, P] → [B, outputChannels, P]. */
export function partLinear(x: Node, key: string, outputChannels: number, { unitColumns = false } = {}): Node {
  const weight: WeightSpec = { key, shape: [x.shape[2], channelsOf(x), outputChannels], init: { xavier: 1 } };
  return { op: "partLinear", unitColumns, weights: { weight }, inputs: [x], shape: x.shape.with(1, outputChannels) };
}

/** The cosine similarity of each part to a learned vector for each class. [B, I, P] → [B, classCount, P]. */
export function partCosineLinear(x: Node, key: string, classCount: number): Node {
  return partLinear({ op: "unitLength", inputs: [x], shape: x.shape }, key, classCount, { unitColumns: true });
}

interface BatchNormOptions {
  readonly epsilon?: number;
  readonly momentum?: number;
  /** The initializer of the per-channel scale. */
  readonly init?: Initializer;
}

export function batchNorm(x: Node, key: string, options: BatchNormOptions = {}): Node {
  const { epsilon = 1e-5, momentum = 0.1, init = { constant: 1 } } = options;
  const weights = {
    weight: declareChannelWeight(x, `${key}.weight`, init),
    bias: declareChannelWeight(x, `${key}.bias`, { constant: 0 }),
    mean: declareChannelWeight(x, `${key}.running_mean`, { constant: 0 }, { isBuffer: true }),
    variance: declareChannelWeight(x, `${key}.running_var`, { constant: 1 }, { isBuffer: true }),
  };
  return { op: "batchNorm", epsilon, momentum, weights, inputs: [x], shape: x.shape };
}

/** Layer normalization over the channels at each position. */
export function layerNorm(x: Node, key: string, epsilon = 1e-5): Node {
  const weights = {
    weight: declareChannelWeight(x, `${key}.weight`, { constant: 1 }),
    bias: declareChannelWeight(x, `${key}.bias`, { constant: 0 }),
  };
  return { op: "layerNorm", epsilon, weights, inputs: [x], shape: x.shape };
}

export function relu(x: Node): Node {
  return { op: "relu", inputs: [x], shape: x.shape };
}

function createActivationNode(name: Activation, x: Node): Node {
  return { op: "activation", name, inputs: [x], shape: x.shape };
}

export const relu6 = (x: Node): Node => createActivationNode("relu6", x);
export const leakyRelu = (x: Node): Node => createActivationNode("leakyRelu", x);
export const gelu = (x: Node): Node => createActivationNode("gelu", x);
export const sigmoid = (x: Node): Node => createActivationNode("sigmoid", x);

/** Upcasts `x`: every node that depends on the result computes in float32, even in a bfloat16 network. */
export function widen(x: Node): Node {
  return { op: "widen", inputs: [x], shape: x.shape };
}

function createElementwiseNode(op: "add" | "subtract" | "multiply", left: Node, right: Node): Node {
  if (!isSameShape(left.shape, right.shape)) {
    throw new Error(`Cannot ${op} ${formatShape(left.shape)} and ${formatShape(right.shape)}: the shapes must match.`);
  }
  return { op, inputs: [left, right], shape: left.shape };
}

export const add = (...operands: Node[]): Node =>
  operands.reduce((left, right) => createElementwiseNode("add", left, right));
export const subtract = (left: Node, right: Node): Node => createElementwiseNode("subtract", left, right);
export const multiply = (left: Node, right: Node): Node => createElementwiseNode("multiply", left, right);

function createPoolNode(op: "maxPool" | "averagePool", x: Node, options: WindowOptions = {}): Node {
  const { kernel = 2, stride = kernel, padding = 0 } = options;
  const inputSize = extentOf(x);
  const window = resolveWindow(inputSize, { kernel, stride, padding });
  if (window.padding.some((size, axis) => 2 * size > window.kernel[axis])) {
    throw new Error(
      `${op}: padding ${formatShape(window.padding)} must be at most half of kernel ${formatShape(window.kernel)}.`,
    );
  }
  return { op, ...window, inputs: [x], shape: [...x.shape.slice(0, 2), ...computeOutputSize(inputSize, window)] };
}

/** Max pooling. Padded positions count as −∞. */
export function maxPool(x: Node, options?: WindowOptions): Node {
  return createPoolNode("maxPool", x, options);
}

/** Average pooling. Padded positions count as zeros. */
export function averagePool(x: Node, options?: WindowOptions & { padding?: PerAxis }): Node {
  return createPoolNode("averagePool", x, options);
}

/** Resizes an image, or each frame of a clip, to `size`, [height, width]. */
export function resize(x: Node, size: Shape, mode: "nearest" | "bilinear" = "nearest", alignCorners = false): Node {
  return { op: "resize", mode, alignCorners, inputs: [x], shape: [...x.shape.slice(0, -2), ...size] };
}

/** `key` seeds the masks, so each dropout layer needs a different one. */
export function dropout(x: Node, key: string, rate: number): Node {
  return { op: "dropout", key, rate, inputs: [x], shape: x.shape };
}

/** Stochastic depth: zeroes a residual branch for whole samples. */
export function dropPath(x: Node, key: string, rate: number): Node {
  return { op: "dropout", key, rate, wholeSamples: true, inputs: [x], shape: x.shape };
}

interface WindowAttentionOptions {
  readonly heads: number;
  /** The window size, [frames, rows, columns]. */
  readonly window: Shape;
  /** Shifts the windows by half their size. */
  readonly shifted: boolean;
  readonly init: Initializer;
}

/** Self-attention within the windows of a clip, with a learned relative position bias and an output projection. */
export function windowAttention(x: Node, key: string, { heads, window, shifted, init }: WindowAttentionOptions): Node {
  const channelCount = channelsOf(x);
  const offsetCount = countElements(window.map((size) => 2 * size - 1));
  const weights = {
    ...declareWeightAndBias(`${key}.qkv`, [3 * channelCount, channelCount], 3 * channelCount, { init }),
    table: { key: `${key}.relative_position_bias_table`, shape: [offsetCount, heads], init },
  };
  const shift = window.map((size) => (shifted ? size >> 1 : 0));
  const attended: Node = { op: "windowAttention", window, shift, weights, inputs: [x], shape: x.shape };
  return linear(attended, `${key}.proj`, channelCount, { init });
}

/** Global attention. `qkv` holds the queries, keys and values. */
export function attention(qkv: readonly Node[], headCount: number): Node {
  return { op: "attention", heads: headCount, inputs: qkv, shape: qkv[0].shape };
}

/** Adds the position embeddings of a vision transformer. */
export function addPositionEmbeddings(x: Node, key: string, init: Initializer): Node {
  const table = { key, shape: [1, 1 + countElements(extentOf(x)), channelsOf(x)], init };
  return { op: "positions", weights: { table }, inputs: [x], shape: x.shape };
}
