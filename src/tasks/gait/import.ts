import type { GaitCard } from "../../core/card.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import { range } from "../../core/math.js";
import { type NdArray, stackArrays, unstackArray } from "../../core/ndarray.js";
import type { StateDict } from "../../formats/state-dict.js";
import { listWeights } from "../../graph/graph.js";
import type { NamedArrays } from "../../graph/weights.js";
import { IMPORTED_ONNX_ARCHITECTURE, type ImportedOnnxModel } from "../../onnx/import/imported-model.js";
import {
  detectInputAxes,
  type NormalizationOptions,
  resolveImportedInputSize,
  resolveNormalization,
} from "../../onnx/import/preprocessing.js";
import {
  findSingleOutput,
  type OnnxImportSpec,
  probeOutputs,
  throwUnsupportedOutputs,
} from "../../onnx/import/wrapper.js";
import { GAIT_INPUT_SIZE, GAIT_INPUT_SIZES } from "../../runtime/gait/silhouettes.js";
import type { Modality } from "./datasets/dataset.js";
import { createGaitCard } from "./defaults.js";
import { PYRAMID_PART_COUNTS } from "./models/gaitset.js";
import { getFramewiseKey } from "./models/layers.js";
import { buildGaitModel, FULL_WIDTH, getModelModality, listGaitModelNames } from "./models/registry.js";

/** GaitKD checkpoints include the teachers' weights. The two buffers are a counter and a function of the window size. */
const IGNORED_KEY_PATTERN = /^teacher_models\.|\.(num_batches_tracked|relative_position_index)$/;
const STEM_KEY_PATTERN =
  /^(Backbone\.forward_block\.conv1\.conv|(sil_)?layer0\.forward_block\.0|set_block1\.forward_block\.0\.conv|energy\.0\.0)\.weight$/;

/** The GaitSet authors number the convolutions of each branch from 1. OpenGait groups each two into a block. */
const GAITSET_LAYER_PATTERN = /^(set|gl)_layer(\d)\..*weight$/;
const GAITSET_HEAD_KEY = "fc_bin.0";

/** Reorders the head [62, C, D] from the authors' order, by ascending strip count and then by branch, to OpenGait's. */
function reorderGaitSetParts(head: NdArray): NdArray {
  const partWeights = unstackArray(head);
  const sourceIndices = [0, 1].flatMap((branch) =>
    PYRAMID_PART_COUNTS.flatMap((count) => range(count).map((strip) => 2 * (count - 1) + branch * count + strip)),
  );
  // A head with another part count is left as it is, and is reported when the weights are matched to the graph.
  return partWeights.length === sourceIndices.length
    ? stackArrays(sourceIndices.map((index) => partWeights[index]))
    : head;
}

/** Converts a weight of the GaitSet authors' code (AbnerHqC/GaitSet) to OpenGait's. Any other is returned unchanged. */
function convertGaitSetWeight([key, weight]: [string, NdArray]): [string, NdArray] {
  if (key === GAITSET_HEAD_KEY) return ["Head.fc_bin", reorderGaitSetParts(weight)];
  const [, branch, layerNumber] = GAITSET_LAYER_PATTERN.exec(key) ?? [];
  if (!branch) return [key, weight];
  const layerIndex = Number(layerNumber) - 1;
  const blockIndex = layerIndex >> 1;
  const block = branch === "set" ? getFramewiseKey(`set_block${blockIndex + 1}`) : `gl_block${blockIndex + 2}`;
  return [`${block}.${2 * (layerIndex % 2)}.conv.weight`, weight];
}

/** Finds the architecture whose weight keys have the highest Jaccard similarity to `weights`, if that exceeds 0.5. */
function detectArchitecture(weights: NamedArrays, path: string): string | undefined {
  const checkpointKeys = Object.keys(weights);
  const stemKey = checkpointKeys.find((key) => STEM_KEY_PATTERN.test(key));
  const width = stemKey === undefined ? undefined : weights[stemKey].shape[0];
  if (width !== undefined && width > FULL_WIDTH) {
    throw new UserError(`${path}: the stem has ${width} channels, but gait models support at most ${FULL_WIDTH}.`);
  }
  const names = new Set([...listGaitModelNames(width, weights["Head.fc_bin"]?.shape[2]), ...listGaitModelNames()]);
  const candidates = [...names].map((name) => {
    const requiredWeights = listWeights(buildGaitModel(name, 1));
    const commonCount = requiredWeights.filter(({ key }) => Object.hasOwn(weights, key)).length;
    return { name, similarity: commonCount / (requiredWeights.length + checkpointKeys.length - commonCount) };
  });
  const best = candidates.reduce((a, b) => (b.similarity > a.similarity ? b : a));
  return best.similarity > 0.5 ? best.name : undefined;
}

function isSupportedInputSize({ width, height }: Size): boolean {
  return GAIT_INPUT_SIZES.some((size) => size.width === width && size.height === height);
}

function assertInputSizeSupported(size: Size, modality: Modality): void {
  const sizeText = `${size.height}x${size.width}`;
  if (!isSupportedInputSize(size)) {
    throw new UserError(`--size (${sizeText}) must be 64x44 or 128x88, the sizes of OpenGait's cropped silhouettes.`);
  }
  if (modality !== "silhouette" && size.height !== GAIT_INPUT_SIZE.height) {
    throw new UserError(`--size (${sizeText}) must be 64x44 for a model that reads skeleton maps.`);
  }
}

/**
 * Infers the model card of a checkpoint from OpenGait, GaitKD or GaitSet's authors. A checkpoint without a classifier
 * has 0 classes. The weights have the same shapes at every `size`.
 */
export function describeGaitCheckpoint(
  checkpoint: StateDict,
  { model, size = GAIT_INPUT_SIZE }: { readonly model?: string; readonly size?: Size },
  path: string,
): { card: GaitCard; weights: NamedArrays } {
  const weights = Object.fromEntries(
    Object.entries(checkpoint.weights)
      .filter(([key]) => !IGNORED_KEY_PATTERN.test(key))
      .map(convertGaitSetWeight),
  );
  const architecture = model ?? detectArchitecture(weights, path);
  if (!architecture) {
    throw new UserError(
      `${path}: the checkpoint matches none of the gait models ${listGaitModelNames().join(", ")}. ` +
        `Its keys are ${formatTruncatedList(Object.keys(weights), 3)}.`,
    );
  }
  const modality = getModelModality(architecture);
  assertInputSizeSupported(size, modality);
  const classifierWeight = weights["BNNecks.fc_bin"] ?? weights["Head1.fc_bin"];
  return { card: createGaitCard(architecture, classifierWeight?.shape[2] ?? 0, undefined, modality, size), weights };
}

/** Describes a checkpoint without import options, at the input size of nearly all published gait models. */
export async function describePublishedGaitCheckpoint(
  checkpoint: StateDict,
  path: string,
): Promise<{ card: GaitCard; weights: NamedArrays }> {
  return describeGaitCheckpoint(checkpoint, {}, path);
}

interface GaitOnnxImportOptions extends NormalizationOptions {
  readonly size?: Size;
  readonly output?: readonly string[];
}

const SUPPORTED_INPUT_LAYOUTS = ["NTHW", "NCTHW", "NTCHW", "NTHWC"];

/**
 * Infers the preprocessing and the embedding output of a third-party ONNX model whose input is aligned silhouettes.
 * An output of shape [B, D] is treated as an embedding with one part.
 */
export async function readGaitOnnx(model: ImportedOnnxModel, options: GaitOnnxImportOptions): Promise<OnnxImportSpec> {
  const axes = detectInputAxes(model, SUPPORTED_INPUT_LAYOUTS, [1]);
  const defaultSize = axes.height && axes.width ? undefined : GAIT_INPUT_SIZE;
  const size = resolveImportedInputSize(model, axes, options.size ?? defaultSize);
  const resizeTo = isSupportedInputSize(size) ? undefined : size;
  const inputSize = resizeTo ? GAIT_INPUT_SIZE : size;
  const normalization = resolveNormalization(model, options, { channels: "rgb", mean: [0], std: [1] });
  const preprocessing = { ...inputSize, axes, normalization, resizeTo };

  const outputs = await probeOutputs(model, preprocessing, options.output);
  const candidateOutputs = outputs.filter(({ shape }) => shape.length === 2 || shape.length === 3);
  const embeddingOutput =
    findSingleOutput(candidateOutputs, /embed/i) ?? throwUnsupportedOutputs(model, outputs, "one embedding");
  const [, embeddingDim, partCount = 1] = embeddingOutput.shape;
  return {
    card: createGaitCard(IMPORTED_ONNX_ARCHITECTURE, 0, axes.frameCount, "silhouette", inputSize),
    preprocessing,
    outputShape: [embeddingDim, partCount],
    emitPostprocessing: (builder, getOutput) =>
      builder.reshape(getOutput(embeddingOutput), [0, embeddingDim, partCount]),
  };
}
