import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { ModelProtoSchema, StringStringEntryProtoSchema, ValueInfoProtoSchema } from "onnx-buf";
import { mapValues } from "../../src/core/collections.js";
import { countElements, createFloat32Array } from "../../src/core/ndarray.js";
import { OnnxBuilder } from "../../src/onnx/builder.js";
import { createTempDirectory } from "../support/temp-directory.js";

/**
 * Writes an ONNX file without a model card, and returns its path. `emitOutputs` returns the graph's outputs by name,
 * and `editModel` may modify the `ModelProto` before it is written.
 */
export function writeThirdPartyOnnx(shape, emitOutputs, { dtype = "float32", editModel = () => {} } = {}) {
  const onnx = new OnnxBuilder({ name: "pixels", dtype, shape });
  const outputs = Object.entries(emitOutputs(onnx, "pixels"));
  const outputNames = outputs.map(([name, value]) => onnx.op("Identity", [value], {}, name));
  const model = fromBinary(ModelProtoSchema, onnx.serializeModel("pixels", { name: "unused", dtype, shape }, {}));
  const type = { value: { case: "tensorType", value: { elemType: 1 } } };
  model.graph.output = outputNames.map((name) => create(ValueInfoProtoSchema, { name, type }));
  const directory = createTempDirectory();
  editModel(model, directory);
  const path = join(directory, "third-party.onnx");
  writeFileSync(path, toBinary(ModelProtoSchema, model));
  return path;
}

export const createTempOnnxPath = () => join(createTempDirectory(), "model.onnx");

/**
 * Writes a model whose outputs do not depend on its pixels. Each entry of `outputs` is the shape of one sample and its
 * values, which are padded with zeros.
 */
export function writeConstantOnnx(inputShape, outputs, { dtype = "float32", metadata = {}, opset = 12 } = {}) {
  function emitOutputs(onnx, pixels) {
    const flatPixels = onnx.reshape(onnx.cast(pixels, "float32"), [0, -1]);
    const zeros = onnx.op("Mul", [onnx.op("ReduceMean", [flatPixels], { axes: [1] }), onnx.floatConstant(0)]);
    return mapValues(outputs, ([shape, values]) => {
      const data = new Float32Array(countElements(shape));
      data.set(values);
      return onnx.reshape(onnx.op("Add", [zeros, onnx.constant(createFloat32Array(data))]), [0, ...shape]);
    });
  }
  function editModel(model) {
    model.opsetImport[0].version = BigInt(opset);
    model.metadataProps = Object.entries(metadata).map(([key, value]) =>
      create(StringStringEntryProtoSchema, { key, value }),
    );
  }
  return writeThirdPartyOnnx(inputShape, emitOutputs, { dtype, editModel });
}
