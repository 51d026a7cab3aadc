import * as z from "zod";
import { type ModelCard, modelCardSchema, type Predictor } from "../core/card.js";
import { mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import { parseFileHeader } from "../core/file-metadata.js";
import { validateWithSchema } from "../core/validate.js";
import { readBytes } from "../formats/files.js";
import { fingerprintWeights } from "../formats/fingerprint.js";
import { VersionedFileFormat } from "../formats/safetensors.js";
import { type Graph, listNodes, type Node, SYMBOLIC } from "../graph/graph.js";
import { matchWeightsToGraph, type NamedArrays } from "../graph/weights.js";
import { isOnnxPath, parseOnnxMetadata } from "../runtime/onnx-file.js";

/** A model with its weights in JavaScript memory. It needs no libtorch. */
export interface Model<Card extends ModelCard = ModelCard> {
  readonly card: Card;
  readonly graph: Graph;
  readonly weights: NamedArrays;
  /** Replaces `graph` in training, to freeze layers: it has the same weights, with the frozen ones as buffers. */
  readonly trainingGraph?: Graph;
}

/** A model with the path that identifies it in messages. */
export type NamedModel<Card extends ModelCard = ModelCard> = Model<Card> & { readonly path: string };

/** An ONNX file that ONNX Runtime runs. Its owner disposes of `predictor`. */
export interface OnnxModel<Card extends ModelCard = ModelCard> {
  readonly card: Card;
  /** The output signature, for objectives that read a teacher's output shapes. It has no layers, and cannot run. */
  readonly graph: Graph;
  readonly predictor: Predictor;
  /** The digest of the weights that the file was exported from. */
  readonly fingerprint: string;
}

/** Any model that can run inference, and therefore serve as a teacher. */
export type TeacherModel<Card extends ModelCard = ModelCard> = Model<Card> | OnnxModel<Card>;

/** A teacher with the path that identifies it in messages. */
export type NamedTeacher<Card extends ModelCard = ModelCard> = TeacherModel<Card> & { readonly path: string };

export function isOnnxModel(model: TeacherModel): model is OnnxModel {
  return "predictor" in model;
}

/** Returns the digest that checkpoints and the teacher output cache store for `model`, so it must never change. */
export function fingerprintModel(model: TeacherModel): string {
  if (!isOnnxModel(model)) return fingerprintWeights(model.weights);
  const data = new TextEncoder().encode(model.fingerprint);
  return fingerprintWeights({ fingerprint: { dtype: "uint8", shape: [data.length], data } });
}

/** The architecture name of a model built by a user's module. Its file stores the graph, so opening it runs no code. */
export const CUSTOM_ARCHITECTURE = "custom";

/** A graph as JSON. A node refers to its inputs by their indices in `nodes`, and a symbolic size is null. */
const serializedGraphSchema = z.object({
  nodes: z.array(z.looseObject({ op: z.string(), inputs: z.array(z.int()), shape: z.array(z.int().nullable()) })),
  outputs: z.record(z.string(), z.int()),
});
type SerializedGraph = z.infer<typeof serializedGraphSchema>;

function serializeGraph(graph: Graph): SerializedGraph {
  const nodes = listNodes(graph);
  const nodeIndices = new Map(nodes.map((node, index) => [node, index]));
  const getNodeIndex = (node: Node): number => nodeIndices.get(node) as number;
  return {
    nodes: nodes.map((node) => ({ ...node, inputs: node.inputs.map(getNodeIndex), shape: [...node.shape] })),
    outputs: mapValues(graph, getNodeIndex),
  };
}

function deserializeGraph(serialized: SerializedGraph, path: string): Graph {
  const nodes: Node[] = [];
  const getNode = (index: number): Node => {
    if (index in nodes) return nodes[index];
    throw new UserError(`${path}: the model's graph is corrupt: it refers to node ${index} before defining it.`);
  };
  for (const { inputs, shape, ...layer } of serialized.nodes) {
    nodes.push({ ...layer, inputs: inputs.map(getNode), shape: shape.map((size) => size ?? SYMBOLIC) } as Node);
  }
  return mapValues(serialized.outputs, getNode);
}

const MODEL_FILE_FORMAT = new VersionedFileFormat(
  "model",
  z.object({ card: modelCardSchema, graph: serializedGraphSchema.optional() }),
);

export function writeModel(path: string, { card, graph, weights }: Model): Promise<void> {
  const isCustom = card.architecture === CUSTOM_ARCHITECTURE;
  return MODEL_FILE_FORMAT.write(path, { card, graph: isCustom ? serializeGraph(graph) : undefined }, weights);
}

/** Returns the card of a .safetensors or .onnx file, or undefined if it has none. */
export async function readModelCard(path: string): Promise<ModelCard | undefined> {
  if (!isOnnxPath(path)) return (await MODEL_FILE_FORMAT.read(path))?.header.card;
  const header = parseFileHeader(parseOnnxMetadata(await readBytes(path)) ?? {}, "model", path);
  return header ? validateWithSchema(z.object({ card: modelCardSchema }), header, path).card : undefined;
}

/** Returns undefined for a weights file without a card. `buildGraph` builds the graph of a named architecture. */
export async function readModel(path: string, buildGraph: (card: ModelCard) => Graph): Promise<Model | undefined> {
  const file = /\.(pth|pt|tar)$/i.test(path) ? undefined : await MODEL_FILE_FORMAT.read(path);
  if (!file) return undefined;
  const { card, graph: serializedGraph } = file.header;
  const graph = serializedGraph ? deserializeGraph(serializedGraph, path) : buildGraph(card);
  const weights = matchWeightsToGraph(graph, file.tensors, `${path}: the weights do not match the model card`);
  return { card, graph, weights };
}
