import type { ActionCard } from "../../core/card.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import { range, sum } from "../../core/math.js";
import { isSameShape, unstackArray } from "../../core/ndarray.js";
import type { StateDict } from "../../formats/state-dict.js";
import { listWeights } from "../../graph/graph.js";
import type { NamedArrays } from "../../graph/weights.js";
import { UnknownInputSizeError } from "../../models/input-size.js";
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
  type ProbedOutput,
  probeOutputs,
  throwUnsupportedOutputs,
} from "../../onnx/import/wrapper.js";
import { readClassNames } from "./datasets/class-file.js";
import { type ClipOptions, createActionCard } from "./defaults.js";
import { CLASSIFIER_KEY } from "./models/head.js";
import { buildActionModel, getModelNormalization, listActionModelNames } from "./models/registry.js";

export interface ActionImportOptions extends Omit<ClipOptions, "stream"> {
  readonly model?: string;
  /** The class names in the checkpoint's order, or the path of a file that lists them. */
  readonly classes?: string | readonly string[];
}

/** Returns the `classCount` class names that the option `classes` specifies. The default names are "0", "1", "2", … */
export async function resolveClassNames(
  classesOption: ActionImportOptions["classes"],
  classCount: number,
  path: string,
): Promise<readonly string[]> {
  const names =
    typeof classesOption === "string"
      ? await readClassNames(classesOption)
      : (classesOption ?? range(classCount).map(String));
  const distinctCount = new Set(names).size;
  if (names.length === classCount && distinctCount === classCount) return names;
  throw new UserError(
    `${path}: the model has ${classCount} classes, but --classes has ${names.length} names (${distinctCount} distinct). ` +
      "Pass one distinct name for each class.",
  );
}

/** Infers the architecture and the stream of a checkpoint with pytorch-i3d's keys from the shapes of its weights. */
async function inferActionModel(
  { weights }: StateDict,
  { model, classes: classesOption, ...clipOptions }: ActionImportOptions,
  path: string,
): Promise<{ card: ActionCard; weights: NamedArrays }> {
  const stem = weights["Conv3d_1a_7x7.conv3d.weight"] ?? weights["conv1.weight"];
  const classifier = weights[`${CLASSIFIER_KEY}.weight`];
  if (!stem || !classifier) {
    const keys = formatTruncatedList(Object.keys(weights), 3);
    throw new UserError(
      `${path} is not an action model: its keys are ${keys}. An image backbone needs no import; pass it to --init.`,
    );
  }
  const classes = await resolveClassNames(classesOption, classifier.shape[0], path);
  const createCard = (name: string): ActionCard =>
    createActionCard(name, classes, { ...clipOptions, stream: stem.shape[1] === 2 ? "flow" : "rgb" });
  const matchesWeights = (name: string): boolean =>
    listWeights(buildActionModel(name, classes.length, createCard(name).input)).every(({ key, shape }) =>
      isSameShape(weights[key]?.shape ?? [], shape),
    );
  // If no architecture matches, the caller's error reports how the weights differ from I3D's.
  return { card: createCard(model ?? listActionModelNames(stem.shape[0]).find(matchesWeights) ?? "i3d"), weights };
}

/** Describes a checkpoint. `options` must have the clip's size and frame count, unless it is pytorch-i3d's I3D. */
export async function describeActionCheckpoint(
  checkpoint: StateDict,
  options: ActionImportOptions,
  path: string,
): Promise<{ card: ActionCard; weights: NamedArrays }> {
  const description = await inferActionModel(checkpoint, options, path);
  if (description.card.architecture === "i3d") return description;
  if (!options.frames) {
    throw new UserError(
      `${path}: the file does not record its clip length. Pass the one it was trained at with --frames.`,
    );
  }
  if (!options.size) throw new UnknownInputSizeError(path);
  return description;
}

/** Describes a checkpoint only if it is I3D, whose input size pytorch-i3d fixes. Other models' sizes are unknown. */
export async function describePublishedActionCheckpoint(
  checkpoint: StateDict,
  path: string,
): Promise<{ card: ActionCard; weights: NamedArrays } | undefined> {
  const description = await inferActionModel(checkpoint, {}, path);
  return description.card.architecture === "i3d" ? description : undefined;
}

interface ActionOnnxImportOptions extends ActionImportOptions, NormalizationOptions {
  readonly output?: readonly string[];
  /** The labelled data on which the caller scores both channel orders. */
  readonly data?: readonly string[];
}

/** The supported input layouts. The last two are MMAction2's, with one clip per sample. */
const INPUT_LAYOUTS = ["NCTHW", "NTCHW", "NTHWC", "N1CTHW", "N1TCHW"];

/** Returns whether `output` is a softmax, which must be converted to logits before a temperature is applied. */
function areProbabilities(output: ProbedOutput): boolean {
  const rows = unstackArray(output).map(({ data }) => Array.from(data as Float32Array));
  return rows.every((scores) => scores.every((score) => score >= 0) && Math.abs(sum(scores) - 1) < 1e-3);
}

/** Infers the preprocessing and postprocessing of an ONNX model that outputs class scores per clip or per time step. */
export async function readActionOnnx(
  model: ImportedOnnxModel,
  options: ActionOnnxImportOptions,
): Promise<OnnxImportSpec> {
  const axes = detectInputAxes(model, INPUT_LAYOUTS, [3, 2]);
  const size = resolveImportedInputSize(model, axes, options.size);
  if (size.width !== size.height) {
    throw new UserError(
      `${model.name}: the input size is ${size.height}x${size.width}, but clips must be square. Export the model with a square input.`,
    );
  }
  const frameCount = options.frames ?? axes.frameCount;
  if (!frameCount)
    throw new UserError(`${model.name}: the input has a dynamic number of frames. Pass the clip length with --frames.`);
  const stream = axes.channelCount === 2 ? "flow" : "rgb";
  const normalization = resolveNormalization(model, options, getModelNormalization(IMPORTED_ONNX_ARCHITECTURE, stream));
  const preprocessing = { ...size, axes, normalization };
  const outputs = await probeOutputs(model, preprocessing, options.output, frameCount);
  const candidateOutputs = outputs.filter(({ shape }) => shape.length === 2 || shape.length === 3);
  const scores =
    findSingleOutput(candidateOutputs, /logit/i) ?? throwUnsupportedOutputs(model, outputs, "one score for each class");
  if (stream === "rgb" && !options.channels && !options.data) {
    throw new UserError(
      `${model.name}: the file does not record its channel order. Pass --channels rgb or bgr, or --data to choose by score.`,
    );
  }
  const classes = await resolveClassNames(options.classes, scores.shape[1], model.name);
  const card = createActionCard(IMPORTED_ONNX_ARCHITECTURE, classes, { ...options, size, frames: frameCount, stream });
  return {
    card: { ...card, input: { ...card.input, ...normalization } },
    preprocessing,
    outputShape: [classes.length],
    emitPostprocessing(onnx, getOutput) {
      const rawScores = getOutput(scores);
      const clipScores =
        scores.shape.length === 2 ? rawScores : onnx.op("Flatten", [onnx.op("GlobalAveragePool", [rawScores])]);
      return areProbabilities(scores)
        ? onnx.op("Log", [onnx.op("Add", [clipScores, onnx.floatConstant(1e-30)])])
        : clipScores;
    },
  };
}
