import { getNodeWeights } from "../../backend/passes/rewrite.js";
import { getInputNormalization } from "../../backend/predictor.js";
import type { Normalization } from "../../core/card.js";
import { createFileMetadata } from "../../core/file-metadata.js";
import { range } from "../../core/math.js";
import { createFloat32Array, type Shape } from "../../core/ndarray.js";
import { hashSubjectNames } from "../../formats/fingerprint.js";
import { listNodes, type Node } from "../../graph/graph.js";
import type { Model } from "../../models/model-file.js";
import type { ValueMetadata } from "../../runtime/session.js";
import { scope } from "../../torch/scope.js";
import type { Tensors } from "../../torch/tensor.js";
import { OnnxBuilder } from "../builder.js";
import { getClampMax, hasInt8Kernel, preservesQuantParams } from "../quantization/node-properties.js";
import type { QuantizationPlan } from "../quantization/plan.js";
import { emitDequantize, emitQuantize, emitQuantizedClip } from "../quantization/quant-params.js";
import { emitPackedStem, isPackableStem } from "../quantization/stem.js";
import { convertLayout, type OnnxValue, toChannelsLastOrder, ValueTable } from "./layouts.js";
import { emitNearestResize, emitNode, selectInputLayout } from "./operators.js";
import { type ExportModule, prepareForExport } from "./simplify.js";
import {
  createInt8WeightEncoder,
  encodeFloat32Weights,
  encodeWeightOnlyInt8,
  type WeightEncoder,
} from "./weight-encoding.js";

/** A float export has a weight encoder, and an int8 export has a quantization plan. */
type ExportEncoding =
  { readonly encodeWeights: WeightEncoder; readonly plan?: undefined } | { readonly plan: QuantizationPlan };

/** Names the batch axis "batch", and any other symbolic axis `dynamicAxisName`. */
function toPortShape([, ...sampleShape]: Shape, dynamicAxisName: string): ValueMetadata["shape"] {
  return ["batch", ...sampleShape.map((size) => (Number.isNaN(size) ? dynamicAxisName : size))];
}

/** Emits `normalizePixels`. The transpose precedes the cast, because uint8 data is smaller. */
function emitNormalization(onnx: OnnxBuilder, inputShape: Shape, { channels, mean, std }: Normalization): OnnxValue {
  const layout = inputShape.length === 5 ? "frames" : "channelsFirst";
  let pixels = convertLayout(onnx, onnx.input.name, inputShape, "channelsLast", layout);
  if (channels === "bgr") {
    pixels = onnx.op("Gather", [pixels, onnx.int64Constant(range(inputShape[1]).reverse())], { axis: 1 });
  }
  const width = inputShape.at(-1) as number;
  // Each value is repeated along a whole row. Otherwise a channels-last runtime would broadcast pixel by pixel.
  const emitRowConstant = (channelValues: readonly number[]): string => {
    const rows = channelValues.flatMap((value) => Array(width).fill(255 * value));
    return onnx.constant(createFloat32Array(rows, [channelValues.length, 1, width]));
  };
  const centered = onnx.op("Sub", [onnx.cast(pixels, "float32"), emitRowConstant(mean)]);
  return { name: onnx.op("Div", [centered, emitRowConstant(std)]), layout };
}

/** Emits `node`, after any layout conversion, quantization or dequantization that its inputs need. */
function emitLayer(
  onnx: OnnxBuilder,
  values: ValueTable,
  node: Node,
  weights: Tensors,
  encoding: ExportEncoding,
): OnnxValue {
  const [firstInput] = node.inputs;
  const { quantParams: inputParams, layout: currentLayout } = values.getOutput(firstInput);
  const inputLayout = selectInputLayout(node, currentLayout);
  const layout = node.op === "reduce" ? "channelsFirst" : inputLayout;
  const emitOperator = (inputs: string[], encodeWeights = encodeFloat32Weights): string =>
    emitNode(onnx, node, inputs, inputLayout, weights, encodeWeights);
  const { plan } = encoding;

  if (inputParams && preservesQuantParams(node)) {
    const input = values.getQuantizedValue(firstInput, inputLayout, inputParams).name;
    const output = { layout, quantParams: inputParams } as const;
    const clampMax = getClampMax(node);
    if (clampMax) return { ...output, name: emitQuantizedClip(onnx, input, inputParams, clampMax) };
    if (node.op === "resize" && node.mode === "nearest")
      return { ...output, name: emitNearestResize(onnx, node, input) };
    return { ...output, name: emitOperator([input]) };
  }

  if (plan?.int8Nodes.has(node)) {
    const inputs = node.inputs.map((input) => values.getQuantizedValue(input, inputLayout, plan.getQuantParams(input)));
    const quantParams = plan.getQuantParams(node);
    if (isPackableStem(node)) {
      return { name: emitPackedStem(onnx, node, inputs[0], weights, quantParams), layout, quantParams };
    }
    const dequantizedInputs = inputs.map((input) => emitDequantize(onnx, input.name, input.quantParams));
    const output = emitOperator(dequantizedInputs, createInt8WeightEncoder(inputs[0].quantParams));
    return { name: emitQuantize(onnx, output, quantParams), layout, quantParams };
  }

  const floatInputs = node.inputs.map((input) => values.getFloatValue(input, inputLayout).name);
  if (!plan) return { name: emitOperator(floatInputs, encoding.encodeWeights), layout };
  // A layer that has an int8 kernel was kept in float for accuracy, so its weights are not quantized either.
  return { name: emitOperator(floatInputs, hasInt8Kernel(node) ? encodeFloat32Weights : encodeWeightOnlyInt8), layout };
}

export function serializeOnnxModel(module: ExportModule, encoding: ExportEncoding): Uint8Array {
  const { card, fingerprint, graph, weights } = module;
  const [inputNode, ...layers] = listNodes(graph);
  const inputShape = toPortShape(toChannelsLastOrder(inputNode.shape), "frames");
  const onnx = new OnnxBuilder({ name: "pixels", dtype: "uint8", shape: inputShape });
  const values = new ValueTable(onnx);
  values.setOutput(inputNode, emitNormalization(onnx, inputNode.shape, getInputNormalization(card)));
  for (const node of layers) {
    const value = scope(() => emitLayer(onnx, values, node, getNodeWeights(node, weights), encoding));
    values.setOutput(node, value);
  }
  const [[outputName, outputNode]] = Object.entries(graph);
  return onnx.serializeModel(
    values.getFloatValue(outputNode, "channelsFirst").name,
    { name: outputName, dtype: "float32", shape: toPortShape(outputNode.shape, "steps") },
    createFileMetadata("model", { card: { ...hashSubjectNames(card), trainedOn: undefined }, fingerprint }),
  );
}

/** Exports `model` as an ONNX file: uint8 pixels in, the task's prediction out, and the card in the metadata. */
export function toOnnx(model: Model, encodeWeights = encodeFloat32Weights): Uint8Array {
  return scope(() => serializeOnnxModel(prepareForExport(model), { encodeWeights }));
}
