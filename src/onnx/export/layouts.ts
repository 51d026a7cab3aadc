import { range } from "../../core/math.js";
import { countElements, isSameShape, type Shape } from "../../core/ndarray.js";
import { type Node, toReshapeSizes } from "../../graph/graph.js";
import type { OnnxBuilder } from "../builder.js";
import { emitFloatDequantize, emitQuantize, type QuantParams } from "../quantization/quant-params.js";

/**
 * The axis order of a node's output in the ONNX graph: `channelsFirst` [B, C, …] or `channelsLast` [B, …, C]. Clips
 * also have `frames` [B·T, C, H, W] and `temporal` [B, C, T, H·W], for 2D operators, and `sequence` [B, T, C, H, W].
 */
export type TensorLayout = "channelsFirst" | "channelsLast" | "frames" | "temporal" | "sequence";

/** For each axis of an ONNX value, the axes of the node's shape that it merges. */
type AxisGroups = number[][];

export function toChannelsLastOrder<T>([batch, channels, ...spatial]: readonly T[]): T[] {
  return [batch, ...spatial, channels];
}

const toSingletonGroups = (axes: number[]): AxisGroups => axes.map((axis) => [axis]);

function getAxisGroups(layout: TensorLayout, rank: number): AxisGroups {
  const channelsFirst = toSingletonGroups(range(rank));
  return {
    channelsFirst,
    channelsLast: toChannelsLastOrder(channelsFirst),
    frames: [[0, 2], [1], [3], [4]],
    temporal: [[0], [1], [2], [3, 4]],
    sequence: [[0], [2], [1], [3], [4]],
  }[layout];
}

/** Returns the index of a node's `axis` in `layout`, or −1 if the layout merges it with another axis. */
export function getAxisIndex(axis: number, layout: TensorLayout, rank: number): number {
  return getAxisGroups(layout, rank).findIndex((group) => isSameShape(group, [axis]));
}

/** Emits a reshape between two groupings of the same axis order. `shape` is the node's shape. */
function emitRegroup(onnx: OnnxBuilder, x: string, shape: Shape, source: AxisGroups, target: AxisGroups): string {
  const [, ...sampleShape] = toReshapeSizes(target.map((group) => countElements(group.map((axis) => shape[axis]))));
  if (target[0].length > 1) return onnx.reshape(x, [-1, ...sampleShape]);
  if (source[0].length === 1) return onnx.reshape(x, [0, ...sampleShape]);
  return onnx.op("Reshape", [x, onnx.concat([onnx.shape(onnx.input.name, 0), onnx.int64Constant(sampleShape)])]);
}

/** Converts `x`, the output of a node with `shape`, between two layouts, with at most one transpose. */
export function convertLayout(
  onnx: OnnxBuilder,
  x: string,
  shape: Shape,
  sourceLayout: TensorLayout,
  targetLayout: TensorLayout,
): string {
  const sourceGroups = getAxisGroups(sourceLayout, shape.length);
  const targetGroups = getAxisGroups(targetLayout, shape.length);
  const sourceOrder = sourceGroups.flat();
  const targetOrder = targetGroups.flat();
  const regroupIfNeeded = (y: string, source: AxisGroups, target: AxisGroups): string =>
    source.join(" ") === target.join(" ") ? y : emitRegroup(onnx, y, shape, source, target);
  if (isSameShape(sourceOrder, targetOrder)) return regroupIfNeeded(x, sourceGroups, targetGroups);
  const ungrouped = regroupIfNeeded(x, sourceGroups, toSingletonGroups(sourceOrder));
  const transposed = onnx.transpose(ungrouped, ...targetOrder.map((axis) => sourceOrder.indexOf(axis)));
  return regroupIfNeeded(transposed, toSingletonGroups(targetOrder), targetGroups);
}

/**
 * Like `convertLayout`, for a uint8 value or for a float value that `quantize` converts to uint8. Runtimes run
 * quantized operators channels-last, where the clip layouts differ only by a reshape. So the conversion passes through
 * that order, and its transposes cancel the runtime's. The reshape is emitted even if it changes nothing: without it,
 * ONNX Runtime propagates a float layer's axis order along a residual stream and transposes at every block.
 */
function convertQuantizedLayout(
  onnx: OnnxBuilder,
  x: string,
  shape: Shape,
  sourceLayout: TensorLayout,
  targetLayout: TensorLayout,
  quantize = (value: string): string => value,
): string {
  const hasChannelsAtAxis1 = (layout: TensorLayout): boolean => getAxisIndex(1, layout, shape.length) === 1;
  if (!hasChannelsAtAxis1(sourceLayout) || !hasChannelsAtAxis1(targetLayout)) {
    return convertLayout(onnx, quantize(x), shape, sourceLayout, targetLayout);
  }
  const sourceGroups = toChannelsLastOrder(getAxisGroups(sourceLayout, shape.length));
  const targetGroups = toChannelsLastOrder(getAxisGroups(targetLayout, shape.length));
  const channelsLast = quantize(onnx.transpose(x, ...toChannelsLastOrder(range(sourceGroups.length))));
  const regrouped = emitRegroup(onnx, channelsLast, shape, sourceGroups, targetGroups);
  const lastAxis = targetGroups.length - 1;
  return onnx.transpose(regrouped, ...range(lastAxis).toSpliced(1, 0, lastAxis));
}

/** One representation of a node's output in the ONNX graph. It is uint8 if it has `quantParams`, else float32. */
export interface OnnxValue {
  readonly name: string;
  readonly layout: TensorLayout;
  readonly quantParams?: QuantParams;
}

export type QuantizedOnnxValue = Required<OnnxValue>;

/** Maps each node to its output, and caches the conversions to other layouts and dtypes that consumers request. */
export class ValueTable {
  readonly #onnx: OnnxBuilder;
  /** The first value of each list is the one that the node produced. */
  readonly #valuesByNode = new Map<Node, OnnxValue[]>();

  constructor(onnx: OnnxBuilder) {
    this.#onnx = onnx;
  }

  setOutput(node: Node, value: OnnxValue): void {
    this.#valuesByNode.set(node, [value]);
  }

  getOutput(node: Node): OnnxValue {
    return (this.#valuesByNode.get(node) as OnnxValue[])[0];
  }

  getFloatValue(node: Node, layout: TensorLayout): OnnxValue {
    return this.#getOrConvert(node, layout, false, (output) => {
      const { name, quantParams } = output;
      const floatName = quantParams ? emitFloatDequantize(this.#onnx, name, quantParams) : name;
      return { name: convertLayout(this.#onnx, floatName, node.shape, output.layout, layout), layout };
    });
  }

  /** A float output is quantized with `quantParams`. A uint8 output keeps the parameters that it has. */
  getQuantizedValue(node: Node, layout: TensorLayout, quantParams: QuantParams): QuantizedOnnxValue {
    return this.#getOrConvert(node, layout, true, (output) => {
      const quantize = output.quantParams ? undefined : (x: string): string => emitQuantize(this.#onnx, x, quantParams);
      const name = convertQuantizedLayout(this.#onnx, output.name, node.shape, output.layout, layout, quantize);
      return { name, layout, quantParams: output.quantParams ?? quantParams };
    }) as QuantizedOnnxValue;
  }

  #getOrConvert(
    node: Node,
    layout: TensorLayout,
    isQuantized: boolean,
    convertOutput: (output: OnnxValue) => OnnxValue,
  ): OnnxValue {
    const values = this.#valuesByNode.get(node) as OnnxValue[];
    const cached = values.find((value) => value.layout === layout && Boolean(value.quantParams) === isQuantized);
    if (cached) return cached;
    const converted = convertOutput(values[0]);
    values.push(converted);
    return converted;
  }
}
