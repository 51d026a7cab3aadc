import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { type GraphProto, ModelProtoSchema, type NodeProto, NodeProtoSchema, ValueInfoProtoSchema } from "onnx-buf";
import { sum } from "../core/math.js";
import { countElements, type NdArray, type Shape } from "../core/ndarray.js";
import { openSession } from "../runtime/node/session.js";

/** Each function counts the multiply-accumulate operations (MACs) of one node for a whole batch. */
const MAC_COUNTERS: Record<string, (inputShape: Shape, weightShape: Shape, outputShape: Shape) => number> = {
  Conv: (_, weightShape, outputShape) => (countElements(weightShape) * countElements(outputShape)) / outputShape[1],
  ConvTranspose: (inputShape, weightShape) => (countElements(weightShape) * countElements(inputShape)) / inputShape[1],
  Gemm: (_, weightShape, outputShape) => countElements(weightShape) * outputShape[0],
  MatMul: (_, weightShape, outputShape) => (weightShape.length === 2 ? weightShape[0] * countElements(outputShape) : 0),
};

/** Returns the names of a node's input, weight and output. */
function listOperandNames({ input, output }: NodeProto): string[] {
  return [input[0], input[1], output[0]];
}

/**
 * Counts the initializer elements of an ONNX model with a card, and the MACs that `countMacs` would count for `sample`,
 * a batch of one. The model runs once, with the shapes of the operands as additional outputs.
 */
export async function countOnnxParametersAndMacs(
  bytes: Uint8Array,
  sample: NdArray,
): Promise<{ parameters: number; macs: number }> {
  const model = fromBinary(ModelProtoSchema, bytes);
  const graph = model.graph as GraphProto;
  const countedNodes = graph.node.filter(({ opType }) => Object.hasOwn(MAC_COUNTERS, opType));
  for (const name of new Set(countedNodes.flatMap(listOperandNames))) {
    graph.node.push(create(NodeProtoSchema, { opType: "Shape", input: [name], output: [`shape/${name}`] }));
    graph.output.push(create(ValueInfoProtoSchema, { name: `shape/${name}` }));
  }
  const session = await openSession(toBinary(ModelProtoSchema, model));
  const batchSize = Number(session.inputs[0].shape[0]) || 1;
  const data = new Uint8Array(batchSize * sample.data.length);
  const pixels = { ...sample, shape: sample.shape.with(0, batchSize), data };
  const outputs = await session.run({ pixels }).finally(session.dispose);
  const getShape = (name: string): Shape => Array.from(outputs[`shape/${name}`].data as BigInt64Array, Number);
  const macCounts = countedNodes.map((node) => {
    const [inputShape, weightShape, outputShape] = listOperandNames(node).map(getShape);
    return MAC_COUNTERS[node.opType](inputShape, weightShape, outputShape);
  });
  return {
    parameters: sum(graph.initializer.map(({ dims }) => countElements(dims.map(Number)))),
    macs: sum(macCounts) / batchSize,
  };
}
