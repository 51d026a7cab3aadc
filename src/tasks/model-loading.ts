import { getPredictionOutput, type ModelCard, type TaskName } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { restoreExportRecord } from "../data/export-records.js";
import { readStateDict } from "../formats/state-dict.js";
import { type Graph, SYMBOLIC } from "../graph/graph.js";
import { matchWeightsToGraph, type NamedArrays } from "../graph/weights.js";
import { type NamedModel, type NamedTeacher, readModel } from "../models/model-file.js";
import { getProvenance, readModelConfig, resolveModelFile } from "../models/model-paths.js";
import { createNoiseInput, type ModelSize } from "../models/model-size.js";
import { openExportedModel } from "../runtime/node/session.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import { getTaskSpec, listTaskSpecs } from "./registry.js";

/** Builds the graph of the architecture that `card` names. */
export function buildGraph(card: ModelCard): Graph {
  return getTaskSpec(card.task).buildGraph(card);
}

/** Combines `weights` with the graph of `card`, and throws if their keys or shapes differ. */
export function assembleModel(path: string, card: ModelCard, weights: NamedArrays): NamedModel {
  const graph = buildGraph(card);
  const errorPrefix = `${path}: the weights do not fit ${card.architecture}`;
  return { path, card, graph, weights: matchWeightsToGraph(graph, weights, errorPrefix) };
}

/** Opens a lissom model, or a model in the transformers library's layout. Returns undefined for any other weights. */
export async function tryOpenModel(path: string, notify: JobEventListener = () => {}): Promise<NamedModel | undefined> {
  const file = await resolveModelFile(path, notify);
  if (isOnnxPath(file)) {
    throw new UserError(`${path}: an ONNX file can only be a teacher or run inference. Pass a .safetensors model.`);
  }
  const model = await readModel(file, buildGraph);
  if (model) return { ...model, path };
  if (!file.endsWith(".safetensors")) return undefined;
  const { weights } = await readStateDict(file);
  for (const { importer } of listTaskSpecs()) {
    const card = await importer.describeTransformersModel?.(weights, () => readModelConfig(path, notify), {}, path);
    if (card) return assembleModel(path, { ...card, pretrained: getProvenance(path) }, weights);
  }
  return undefined;
}

/** Opens a model by its path or `hf:` name. */
export async function openModel(path: string, notify?: JobEventListener): Promise<NamedModel> {
  const model = await tryOpenModel(path, notify);
  if (model) return model;
  throw new UserError(`${path}: these weights have no model card. Run \`lissom import\` on them first.`);
}

/** Computes the size of the ONNX file `bytes`. Every value that the file stores counts as a parameter. */
export async function computeOnnxModelSize(bytes: Uint8Array, card: ModelCard): Promise<ModelSize> {
  const { countOnnxParametersAndMacs } = await import("../onnx/count.js");
  const { parameters, macs } = await countOnnxParametersAndMacs(bytes, createNoiseInput(card, 1));
  return { parameters, gmacs: macs / 1e9 };
}

async function openOnnxTeacher(path: string, file: string): Promise<NamedTeacher> {
  const predictor = await restoreExportRecord(await openExportedModel(file));
  const { card, fingerprint, outputShape } = predictor;
  const shape = outputShape.map((size, axis) => (axis > 0 && typeof size === "number" ? size : SYMBOLIC));
  const graph: Graph = { [getPredictionOutput(card)]: { op: "input", inputs: [], shape } };
  return { path, card, predictor, graph, fingerprint };
}

/** Opens another framework's published checkpoint, if its architecture and input format are unambiguous. */
async function openPublishedCheckpoint(
  task: TaskName,
  path: string,
  file: string,
  notify: JobEventListener,
  legacyConventions?: boolean,
): Promise<NamedModel> {
  const { importer } = getTaskSpec(task);
  const imported = await importer.describePublishedCheckpoint(await readStateDict(file), path, legacyConventions);
  if (!imported) {
    throw new UserError(`${path}: the input format of these weights is unknown. Run \`lissom import\` on them first.`);
  }
  const { card, weights } = imported;
  const channelOrder = card.task === "pose" ? ` ${card.input.channels}` : "";
  const description = `${card.architecture} at ${card.input.height}x${card.input.width}${channelOrder}`;
  notify(createNoteEvent(`${path} is loaded as ${description}. Use \`lissom import\` to override this.`));
  return assembleModel(path, { ...card, pretrained: getProvenance(path) }, weights);
}

/** Opens the model that `--teacher` names. The caller disposes of the predictor of an ONNX teacher. */
export async function openTeacher(
  task: TaskName,
  path: string,
  notify: JobEventListener,
  legacyConventions?: boolean,
): Promise<NamedTeacher> {
  const file = await resolveModelFile(path, notify);
  if (isOnnxPath(file)) return openOnnxTeacher(path, file);
  return (await tryOpenModel(path, notify)) ?? openPublishedCheckpoint(task, path, file, notify, legacyConventions);
}
