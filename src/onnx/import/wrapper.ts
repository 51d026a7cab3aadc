// Wraps an imported graph in preprocessing and postprocessing, so that it has the interface of an exported model.

import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { ModelProtoSchema } from "onnx-buf";
import { getPredictionOutput, type ModelCard } from "../../core/card.js";
import { getRegistryEntry, UserError } from "../../core/errors.js";
import { createFileMetadata } from "../../core/file-metadata.js";
import { createNoiseArray, formatShape, type NdArray, type Shape } from "../../core/ndarray.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { openSession } from "../../runtime/node/session.js";
import type { ValueMetadata } from "../../runtime/session.js";
import { OnnxBuilder } from "../builder.js";
import { type ImportedOnnxModel, toImportedName } from "./imported-model.js";
import { emitPreprocessing, type PreprocessingSpec } from "./preprocessing.js";

/** An output of an imported model, with its value for a random input. */
export interface ProbedOutput extends NdArray {
  readonly name: string;
}

/** Describes how a task wraps an imported model. */
export interface OnnxImportSpec {
  readonly card: ModelCard;
  readonly preprocessing: PreprocessingSpec;
  /** The shape of the prediction for one sample. */
  readonly outputShape: Shape;
  /** Emits the nodes from the model's outputs to the prediction. `getOutput` returns an output, cast to float32. */
  emitPostprocessing(onnx: OnnxBuilder, getOutput: (output: ProbedOutput) => string): string;
}

/** From this IR version on, initializers need not be listed as graph inputs. */
const MIN_IR_VERSION = 4n;
const PROBE_BATCH_SIZE = 2;
const PROBE_FRAME_COUNT = 16;

/** Returns the wrapper's input shape. `batchSize` applies only if the imported model's batch size is dynamic. */
function getPixelShape(
  { axes, height, width }: PreprocessingSpec,
  batchSize: number | string,
  frameCount: number | string,
): ValueMetadata["shape"] {
  const timeAxis = axes.layout.includes("T") ? [frameCount] : [];
  return [axes.batchSize ?? batchSize, ...timeAxis, height, width, axes.channelCount];
}

/**
 * Returns an ONNX file with the preprocessing, the imported graph, and the nodes that `serializeWrapper` emits. With
 * `exposeImportedOutputs`, the file has the imported graph's outputs instead of the wrapper's.
 */
function buildWrappedModel(
  imported: ImportedOnnxModel,
  preprocessing: PreprocessingSpec,
  serializeWrapper: (onnx: OnnxBuilder) => Uint8Array,
  { exposeImportedOutputs = false } = {},
): Uint8Array {
  const inputShape = getPixelShape(preprocessing, "batch", "frames");
  const onnx = new OnnxBuilder({ name: "pixels", dtype: "uint8", shape: inputShape });
  emitPreprocessing(onnx, imported, preprocessing);
  const wrapperModel = fromBinary(ModelProtoSchema, serializeWrapper(onnx)) as ImportedOnnxModel["model"];
  const wrapperGraph = wrapperModel.graph;
  const { graph: importedGraph, irVersion } = imported.model;
  const importedInputName = toImportedName(imported.input.name);
  const splitIndex = wrapperGraph.node.findIndex(({ output }) => output[0] === importedInputName) + 1;
  return toBinary(ModelProtoSchema, {
    ...imported.model,
    irVersion: irVersion > MIN_IR_VERSION ? irVersion : MIN_IR_VERSION,
    graph: {
      ...wrapperGraph,
      node: [...wrapperGraph.node.slice(0, splitIndex), ...importedGraph.node, ...wrapperGraph.node.slice(splitIndex)],
      initializer: [...wrapperGraph.initializer, ...importedGraph.initializer],
      output: exposeImportedOutputs ? importedGraph.output : wrapperGraph.output,
    },
    metadataProps: wrapperModel.metadataProps,
  });
}

/**
 * Runs the model once on random pixels, because its declared output shapes may be absent or wrong. Returns those of
 * `outputNames`, by default all outputs, that have a batch axis.
 */
export async function probeOutputs(
  imported: ImportedOnnxModel,
  preprocessing: PreprocessingSpec,
  outputNames?: readonly string[],
  frameCount = PROBE_FRAME_COUNT,
): Promise<ProbedOutput[]> {
  const serializeWrapper = (onnx: OnnxBuilder): Uint8Array =>
    onnx.serializeModel(onnx.input.name, { ...onnx.input, name: "unused" }, {});
  const bytes = buildWrappedModel(imported, preprocessing, serializeWrapper, { exposeImportedOutputs: true });
  const session = await openSession(new File([bytes as Uint8Array<ArrayBuffer>], imported.name));
  const pixels = createNoiseArray(getPixelShape(preprocessing, PROBE_BATCH_SIZE, frameCount) as Shape);
  const results = await session
    .run({ pixels })
    .catch((error: Error) => {
      const shape = formatShape(pixels.shape);
      throw new UserError(`${imported.name}: the model fails on an input of shape ${shape} (${error.message}).`);
    })
    .finally(session.dispose);
  const outputs = Object.fromEntries(
    imported.outputs.map((name) => [name, { ...results[toImportedName(name)], name }]),
  );
  return (outputNames ?? imported.outputs)
    .map((name) => getRegistryEntry(outputs, name, "output"))
    .filter(({ shape }) => shape[0] === pixels.shape[0]);
}

/** `expected` is a noun phrase for the outputs that the task requires. */
export function throwUnsupportedOutputs(
  { name }: ImportedOnnxModel,
  outputs: readonly ProbedOutput[],
  expected: string,
): never {
  const actual = outputs.map((output) => `${output.name} ${formatShape(output.shape)}`).join(", ") || "none";
  const hint = outputs.length > 1 ? " Select with --output." : "";
  throw new UserError(`${name}: the model must output ${expected}, but its per-sample outputs are ${actual}.${hint}`);
}

/** Returns the only element of `outputs` or, if there are several, the only one whose name matches `namePattern`. */
export function findSingleOutput(outputs: readonly ProbedOutput[], namePattern: RegExp): ProbedOutput | undefined {
  const candidates = outputs.length > 1 ? outputs.filter(({ name }) => namePattern.test(name)) : outputs;
  return candidates.length === 1 ? candidates[0] : undefined;
}

/** Returns an ONNX file with the interface of an export: uint8 pixels in, the task's prediction out, and a card. */
export function wrapImportedModel(imported: ImportedOnnxModel, spec: OnnxImportSpec): Uint8Array {
  const { card, preprocessing, outputShape, emitPostprocessing } = spec;
  const output: ValueMetadata = {
    name: getPredictionOutput(card),
    dtype: "float32",
    shape: [preprocessing.axes.batchSize ?? "batch", ...outputShape],
  };
  const serializeWithMetadata = (metadata: Record<string, string>): Uint8Array =>
    buildWrappedModel(imported, preprocessing, (onnx) => {
      const prediction = emitPostprocessing(onnx, ({ name }) => onnx.cast(toImportedName(name), "float32"));
      return onnx.serializeModel(prediction, output, metadata);
    });
  const header = { card, fingerprint: fingerprint([serializeWithMetadata({})]) };
  return serializeWithMetadata(createFileMetadata("model", header));
}
