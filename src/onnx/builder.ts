import { createHash } from "node:crypto";
import { create, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import {
  type AttributeProtoSchema,
  AttributeProto_AttributeType as AttributeType,
  TensorProto_DataType as DataType,
  ModelProtoSchema,
  type NodeProtoSchema,
  type TensorProtoSchema,
  type ValueInfoProtoSchema,
} from "onnx-buf";
import { createFloat32Array, type DType, getByteView, type NdArray } from "../core/ndarray.js";
import type { ValueMetadata } from "../runtime/session.js";

/** ONNX Runtime 1.17 supports this opset, and it is the first to have LayerNormalization. */
const OPSET_VERSION = 17n;
const IR_VERSION = 8n;

export const ONNX_DATA_TYPES: Record<DType, number> = {
  float64: DataType.DOUBLE,
  float32: DataType.FLOAT,
  float16: DataType.FLOAT16,
  bfloat16: DataType.BFLOAT16,
  int64: DataType.INT64,
  int32: DataType.INT32,
  int16: DataType.INT16,
  int8: DataType.INT8,
  uint8: DataType.UINT8,
  bool: DataType.BOOL,
};

/** A number is an integer attribute. A float attribute is written as `{ float: value }`. */
type AttributeValue = number | readonly number[] | string | { float: number };
export type OnnxAttributes = Record<string, AttributeValue>;

function toAttributeProto([name, value]: [string, AttributeValue]): MessageInitShape<typeof AttributeProtoSchema> {
  if (typeof value === "number") return { name, type: AttributeType.INT, i: BigInt(value) };
  if (typeof value === "string") return { name, type: AttributeType.STRING, s: new TextEncoder().encode(value) };
  if ("float" in value) return { name, type: AttributeType.FLOAT, f: value.float };
  return { name, type: AttributeType.INTS, ints: value.map(BigInt) };
}

function toValueInfoProto({ name, dtype, shape }: ValueMetadata): MessageInitShape<typeof ValueInfoProtoSchema> {
  const dim = shape.map((size) => ({
    value:
      typeof size === "string"
        ? { case: "dimParam" as const, value: size }
        : { case: "dimValue" as const, value: BigInt(size) },
  }));
  const tensorType = { elemType: ONNX_DATA_TYPES[dtype], shape: { dim } };
  return { name, type: { value: { case: "tensorType", value: tensorType } } };
}

/** Builds an ONNX graph with one input and one output. Methods take and return the names of ONNX values. */
export class OnnxBuilder {
  readonly #nodes: MessageInitShape<typeof NodeProtoSchema>[] = [];
  /** The initializers are keyed by a digest of their contents, so that shared weights are stored once. */
  readonly #initializers = new Map<string, MessageInitShape<typeof TensorProtoSchema>>();
  readonly #valueInfos: ValueMetadata[] = [];

  constructor(readonly input: ValueMetadata) {}

  /** Appends a node. The node and its single output are both called `name`. */
  op(
    opType: string,
    inputs: string[],
    attributes: OnnxAttributes = {},
    name = `${opType}${this.#nodes.length}`,
  ): string {
    const attribute = Object.entries(attributes).map(toAttributeProto);
    this.#nodes.push({ opType, name, input: inputs, output: [name], attribute });
    return name;
  }

  /** Declares a shape that a runtime cannot infer. */
  declareValueInfo(valueInfo: ValueMetadata): void {
    this.#valueInfos.push(valueInfo);
  }

  constant(array: NdArray): string {
    const rawData = getByteView(array) as Uint8Array<ArrayBuffer>;
    const digest = createHash("sha256").update(`${array.dtype}[${array.shape}]`).update(rawData).digest("hex");
    const name = this.#initializers.get(digest)?.name ?? `c${this.#initializers.size}`;
    const dims = array.shape.map(BigInt);
    this.#initializers.set(digest, { name, dataType: ONNX_DATA_TYPES[array.dtype], dims, rawData });
    return name;
  }

  /** A number becomes a scalar, and a list becomes a vector. */
  int64Constant(values: number | readonly number[]): string {
    const shape = typeof values === "number" ? [] : [values.length];
    return this.constant({ dtype: "int64", shape, data: BigInt64Array.from([values].flat(), BigInt) });
  }

  floatConstant(value: number): string {
    return this.constant(createFloat32Array([value], []));
  }

  cast(x: string, dtype: DType): string {
    return this.op("Cast", [x], { to: ONNX_DATA_TYPES[dtype] });
  }

  /** In `shape`, 0 copies the input's size on that axis, and −1 is inferred. */
  reshape(x: string, shape: readonly number[]): string {
    return this.op("Reshape", [x, this.int64Constant(shape)]);
  }

  transpose(x: string, ...permutation: number[]): string {
    return this.op("Transpose", [x], { perm: permutation });
  }

  slice(x: string, axis: number, start: number, end: number, step = 1): string {
    return this.op("Slice", [x, ...[start, end, axis, step].map((value) => this.int64Constant([value]))]);
  }

  /** Reads the sizes of the axes [startAxis, endAxis) of `x` at run time. */
  shape(x: string, startAxis: number, endAxis = startAxis + 1): string {
    return this.op("Shape", [x], { start: startAxis, end: endAxis });
  }

  concat(inputs: string[], axis = 0): string {
    return this.op("Concat", inputs, { axis });
  }

  /** Exposes the value `result` as the graph's `output`, and returns the bytes of the ONNX file. */
  serializeModel(result: string, output: ValueMetadata, metadata: Record<string, string>): Uint8Array {
    this.op("Identity", [result], {}, output.name);
    const model = create(ModelProtoSchema, {
      irVersion: IR_VERSION,
      opsetImport: [{ version: OPSET_VERSION }],
      producerName: "lissom",
      graph: {
        name: "model",
        node: this.#nodes,
        initializer: [...this.#initializers.values()],
        input: [toValueInfoProto(this.input)],
        output: [toValueInfoProto(output)],
        valueInfo: this.#valueInfos.map(toValueInfoProto),
      },
      metadataProps: Object.entries(metadata).map(([key, value]) => ({ key, value })),
    });
    return toBinary(ModelProtoSchema, model);
  }
}
