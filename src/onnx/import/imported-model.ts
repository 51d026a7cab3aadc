import { dirname, join, relative } from "node:path";
import { fromBinary } from "@bufbuild/protobuf";
import {
  type GraphProto,
  type ModelProto,
  ModelProtoSchema,
  type TensorProto,
  TensorProto_DataLocation,
} from "onnx-buf";
import { UserError } from "../../core/errors.js";
import type { DType } from "../../core/ndarray.js";
import { readBytes } from "../../formats/files.js";
import { parseOnnxMetadata } from "../../runtime/onnx-file.js";
import { ONNX_DATA_TYPES } from "../builder.js";

/** The architecture name in the card of a third-party ONNX model. */
export const IMPORTED_ONNX_ARCHITECTURE = "onnx";

/** A third-party ONNX model, patched so that ONNX Runtime can open it. */
export interface ImportedOnnxModel {
  /** The name of the file in error messages. */
  readonly name: string;
  /** @internal The public declarations must not import onnx-buf, which is bundled and not installed. */
  readonly model: ModelProto & { graph: GraphProto };
  /** A dynamic size in `shape` is undefined. */
  readonly input: { readonly name: string; readonly dtype: DType; readonly shape: readonly (number | undefined)[] };
  readonly outputs: readonly string[];
  readonly metadata: Readonly<Record<string, string>>;
}

/** Prefixes a name of the imported graph, so that it cannot collide with the wrapper's. An empty name stays empty. */
export function toImportedName(name: string): string {
  return name && `model/${name}`;
}

/** Returns `graph` and, recursively, the subgraphs of its If and Loop nodes. */
function listGraphs(graph: GraphProto): GraphProto[] {
  const subgraphs = graph.node.flatMap(({ attribute }) => attribute.flatMap(({ g, graphs }) => g ?? graphs));
  return [graph, ...subgraphs.flatMap(listGraphs)];
}

/** Prefixes every name in the graph, and removes attributes that ONNX Runtime rejects. */
function patchGraph({ node: nodes, input, output, initializer, valueInfo }: GraphProto): void {
  for (const entry of [...nodes, ...input, ...output, ...initializer, ...valueInfo]) {
    entry.name = toImportedName(entry.name);
  }
  for (const node of nodes) {
    node.input = node.input.map(toImportedName);
    node.output = node.output.map(toImportedName);
    // MXNet exports ordinary batch norms with spatial=0.
    if (node.opType === "BatchNormalization") node.attribute = node.attribute.filter(({ name }) => name !== "spatial");
  }
}

/** Loads the initializers that are stored as external data into the model. */
async function inlineExternalData(initializers: readonly TensorProto[], modelPath: string): Promise<void> {
  const modelDirectory = dirname(modelPath);
  const bytesByPath = new Map<string, Uint8Array>();
  for (const initializer of initializers) {
    if (initializer.dataLocation !== TensorProto_DataLocation.EXTERNAL) continue;
    const entries = Object.fromEntries(initializer.externalData.map(({ key, value }) => [key, value]));
    const { location = "", offset, length } = entries;
    const dataPath = join(modelDirectory, location);
    if (relative(modelDirectory, dataPath).startsWith("..")) {
      throw new UserError(
        `${modelPath}: the external data location "${location}" is outside the model's directory. Export the model with its weights in the same directory.`,
      );
    }
    const bytes = bytesByPath.get(dataPath) ?? (await readBytes(dataPath));
    bytesByPath.set(dataPath, bytes);
    const rawData = bytes.subarray(Number(offset ?? 0)).subarray(0, length ? Number(length) : undefined);
    Object.assign(initializer, { rawData, externalData: [], dataLocation: TensorProto_DataLocation.DEFAULT });
  }
}

function getSingleInput({ input, initializer }: GraphProto, modelName: string): ImportedOnnxModel["input"] {
  // Before IR version 4, initializers are also listed as inputs.
  const initializerNames = new Set(initializer.map(({ name }) => name));
  const inputs = input.filter(({ name }) => !initializerNames.has(name));
  const inputType = inputs[0]?.type?.value;
  if (inputs.length !== 1 || inputType?.case !== "tensorType") {
    const inputNames = inputs.map(({ name }) => name).join(", ");
    throw new UserError(
      `${modelName}: the model must have one tensor input, but its inputs are [${inputNames}]. Export it with the pixels as its only input.`,
    );
  }
  const { elemType, shape } = inputType.value;
  const dtypes = Object.keys(ONNX_DATA_TYPES) as DType[];
  const dtype = dtypes.find((candidate) => ONNX_DATA_TYPES[candidate] === elemType) ?? "float32";
  const sizes = shape?.dim.map(({ value: { value } }) =>
    typeof value === "bigint" && value > 0 ? Number(value) : undefined,
  );
  return { name: inputs[0].name, dtype, shape: sizes ?? [] };
}

/** Returns undefined if the file already has a model card. `name` identifies the file in error messages. */
export async function readImportedOnnxModel(path: string, name: string): Promise<ImportedOnnxModel | undefined> {
  const bytes = await readBytes(path);
  const metadata = parseOnnxMetadata(bytes);
  if (!metadata) throw new UserError(`${name}: this is not an ONNX file, or it is truncated.`);
  if (metadata.lissom) return undefined;
  const model = fromBinary(ModelProtoSchema, bytes) as ImportedOnnxModel["model"];
  const input = getSingleInput(model.graph, name);
  const outputs = model.graph.output.filter(({ type }) => type?.value.case === "tensorType").map((value) => value.name);
  const graphs = listGraphs(model.graph);
  const initializers = graphs.flatMap(({ initializer }) => initializer);
  await inlineExternalData(initializers, path);
  graphs.forEach(patchGraph);
  return { name, model, input, outputs, metadata };
}
