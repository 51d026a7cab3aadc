// ONNX Runtime's JavaScript API exposes neither metadata nor nodes, and a protobuf library with the ONNX schema would
// double the browser bundle, so these fields are read by number.
const MODEL_FIELDS = { graph: 7, metadata: 14 };
const GRAPH_FIELDS = { node: 1, weights: 5 };
const TENSOR_FIELDS = { type: 2 };
const FLOAT16_DATA_TYPE = 10;
const NODE_FIELDS = { operator: 4, attribute: 5 };
const ENTRY_FIELDS = { key: 1, value: 2 };
const ATTRIBUTE_FIELDS = { name: 1, integers: 8 };

const WIRE_TYPES = { varint: 0, fixed64: 1, lengthDelimited: 2, fixed32: 5 };

/** Returns a view of each encoded value of `field` in a protobuf message. Throws if the message is malformed. */
function getFieldValues(message: Uint8Array, field: number): Uint8Array[] {
  const values: Uint8Array[] = [];
  let offset = 0;
  function readVarint(): number {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = message[offset++];
      value += scale * (byte & 127);
      if (!(byte & 128)) return value;
    }
  }
  while (offset < message.length) {
    const tag = readVarint();
    const wireType = tag % 8;
    const byteCount = wireType === WIRE_TYPES.lengthDelimited ? readVarint() : 0;
    const start = offset;
    if (wireType === WIRE_TYPES.varint) readVarint();
    else if (wireType === WIRE_TYPES.lengthDelimited) offset += byteCount;
    else if (wireType === WIRE_TYPES.fixed32) offset += 4;
    else if (wireType === WIRE_TYPES.fixed64) offset += 8;
    else throw new RangeError(`Invalid protobuf wire type ${wireType}.`);
    if (tag < 8 || !(offset <= message.length)) throw new RangeError("The protobuf message is truncated or corrupt.");
    if (Math.floor(tag / 8) === field) values.push(message.subarray(start, offset));
  }
  return values;
}

const getStringField = (message: Uint8Array, field: number): string =>
  new TextDecoder().decode(getFieldValues(message, field)[0]);

export const isOnnxPath = (path: string): boolean => /\.onnx$/i.test(path);

/** Returns the model's metadata properties, or undefined if `file` is not a complete ONNX model. */
export function parseOnnxMetadata(file: Uint8Array): Record<string, string> | undefined {
  try {
    if (getFieldValues(file, MODEL_FIELDS.graph).length === 0) return undefined;
    const entries = getFieldValues(file, MODEL_FIELDS.metadata);
    return Object.fromEntries(
      entries.map((entry) => [getStringField(entry, ENTRY_FIELDS.key), getStringField(entry, ENTRY_FIELDS.value)]),
    );
  } catch {
    return undefined;
  }
}

function is3dKernelShape(attribute: Uint8Array): boolean {
  if (getStringField(attribute, ATTRIBUTE_FIELDS.name) !== "kernel_shape") return false;
  // Each kernel dimension is a one-byte varint, whether or not the field is packed.
  return getFieldValues(attribute, ATTRIBUTE_FIELDS.integers).flatMap((bytes) => [...bytes]).length === 3;
}

const getGraphFieldValues = (file: Uint8Array, field: number): Uint8Array[] =>
  getFieldValues(getFieldValues(file, MODEL_FIELDS.graph)[0], field);

/** WebGPU has no int8 kernels, and its 3D convolution and pooling kernels cover only some cases. */
export function isWebGpuCompatible(file: Uint8Array): boolean {
  return getGraphFieldValues(file, GRAPH_FIELDS.node).every(
    (node) =>
      getStringField(node, NODE_FIELDS.operator) !== "QuantizeLinear" &&
      !getFieldValues(node, NODE_FIELDS.attribute).some(is3dKernelShape),
  );
}

export function hasFloat16Weights(file: Uint8Array): boolean {
  return getGraphFieldValues(file, GRAPH_FIELDS.weights).some(
    (tensor) => getFieldValues(tensor, TENSOR_FIELDS.type)[0]?.[0] === FLOAT16_DATA_TYPE,
  );
}
