import { create, toBinary } from "@bufbuild/protobuf";
import { ModelProtoSchema } from "onnx-buf";

const FLOAT = 1;
const UINT8 = 2;
export const createValueInfo = (name, elemType, shape) => {
  const dim = shape.map((size) => ({
    value: typeof size === "string" ? { case: "dimParam", value: size } : { case: "dimValue", value: BigInt(size) },
  }));
  return { name, type: { value: { case: "tensorType", value: { elemType, shape: { dim } } } } };
};

export const createIntsAttribute = (name, values) => ({ name, type: 7, ints: values.map(BigInt) });

/** Builds an ONNX file that casts `pixels` to float32, then applies each [opType, ...attributes] in `operations`. */
export function buildChainModel(shape, operations, metadata = {}) {
  const allOperations = [["Cast", { name: "to", type: 2, i: BigInt(FLOAT) }], ...operations];
  const valueNames = ["pixels", ...operations.map((_, index) => `value${index}`), "result"];
  const node = allOperations.map(([opType, ...attribute], i) => ({
    opType,
    attribute,
    input: [valueNames[i]],
    output: [valueNames[i + 1]],
  }));
  const output = [{ name: "result", type: { value: { case: "tensorType", value: { elemType: FLOAT } } } }];
  const model = create(ModelProtoSchema, {
    irVersion: 8n,
    opsetImport: [{ version: 17n }],
    graph: { name: "chain", node, input: [createValueInfo("pixels", UINT8, shape)], output },
    metadataProps: Object.entries(metadata).map(([key, value]) => ({ key, value })),
  });
  return toBinary(ModelProtoSchema, model);
}
