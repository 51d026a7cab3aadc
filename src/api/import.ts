import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { extname, join } from "node:path";
import * as z from "zod";
import type { ModelCard, TaskName } from "../core/card.js";
import { rethrowWithHint, UserError } from "../core/errors.js";
import { createNoteEvent, deduplicateNotes, type JobEventListener } from "../core/events.js";
import { validateWithSchema } from "../core/validate.js";
import { writeAtomically } from "../formats/files.js";
import { readStateDict } from "../formats/state-dict.js";
import { type JobOptions, runAbortable, throwIfAborted } from "../launcher/abort.js";
import { launchInferenceJob } from "../launcher/launch.js";
import { writeModel } from "../models/model-file.js";
import {
  assertOutputAvailable,
  assertSourcesExist,
  getProvenance,
  readModelConfig,
  resolveModelFile,
} from "../models/model-paths.js";
import { computeModelSize, type ModelSize } from "../models/model-size.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import { assembleModel, computeOnnxModelSize } from "../tasks/model-loading.js";
import { getPrimaryMetric, getTaskSpec, type TaskSpecs } from "../tasks/registry.js";
import type { TaskSpec } from "../tasks/spec.js";
import { imageSize } from "../train/recipe.js";
import { type InputOptions, searchInputFormat } from "./import-search.js";
import { nonEmptyPathsSchema } from "./options.js";

const sharedFields = {
  overwrite: z.boolean().default(false),
  /** The licence of the weights, which is recorded in the model card. */
  licence: z.string().optional(),
  /** Labelled data, on which the input size and the channel order are chosen by score unless they are given. */
  data: nonEmptyPathsSchema.optional(),
};

const checkpointFields = {
  ...sharedFields,
  out: z.string().endsWith(".safetensors", "expected a path that ends in .safetensors"),
  model: z.string().optional(),
};

const createOneOrMoreSchema = <T>(itemSchema: z.ZodType<T, T>) =>
  z.union([itemSchema.transform((item) => [item]), z.array(itemSchema).min(1)]);

const onnxFields = {
  ...sharedFields,
  out: z.string().endsWith(".onnx", "expected a path that ends in .onnx, since the input is an ONNX file"),
  /** The names of the outputs to read, if the file has several candidates. */
  output: createOneOrMoreSchema(z.string()).optional(),
  /** The input of the file is (pixel × range / 255 − mean) / std. */
  range: z.number().positive().optional(),
  mean: createOneOrMoreSchema(z.number()).optional(),
  std: createOneOrMoreSchema(z.number().positive()).optional(),
};

type OptionsInput<Fields> = Fields extends z.ZodRawShape ? z.input<z.ZodObject<Fields>> : never;

export type ImportOptions<Task extends TaskName> = {
  [Name in TaskName]:
    | OptionsInput<typeof checkpointFields & TaskSpecs[Name]["optionFields"]["importCheckpoint"]>
    | OptionsInput<typeof onnxFields & TaskSpecs[Name]["optionFields"]["importOnnx"]>;
}[Task];

export interface ImportResult extends ModelSize {
  /** The path of the new model. */
  readonly model: string;
  readonly card: ModelCard;
}

/** The parsed options that do not depend on the task or on the file format. */
type SharedOptions = z.output<z.ZodObject<typeof sharedFields>> & { readonly out: string };

interface ImportRequest {
  /** The path or Hub name that the user passed. */
  readonly name: string;
  /** The local path of the file. */
  readonly file: string;
  readonly notify: JobEventListener;
  readonly signal?: AbortSignal;
}

interface ConvertedModel extends ModelSize {
  readonly card: ModelCard;
  writeTo(path: string): Promise<void>;
}

/** Converts the file of a request, which it has already read, with the parsed `options`. */
type ModelConverter = (options: SharedOptions) => Promise<ConvertedModel>;

function throwAlreadyImported(name: string): never {
  throw new UserError(`${name} is already a lissom model, and importing it would discard its card. Use it directly.`);
}

async function createCheckpointConverter({ importer }: TaskSpec, request: ImportRequest): Promise<ModelConverter> {
  const { name, file, notify } = request;
  const checkpoint = await readStateDict(file);
  if (checkpoint.metadata?.lissom === "model") throwAlreadyImported(name);
  const readConfig = (): Promise<unknown> => readModelConfig(name, notify);
  return async (options) => {
    const transformersCard = await importer.describeTransformersModel?.(checkpoint.weights, readConfig, options, name);
    const { card, weights } = transformersCard
      ? { card: transformersCard, weights: checkpoint.weights }
      : await importer.describeCheckpoint(checkpoint, options, name);
    const model = assembleModel(name, { ...card, pretrained: getProvenance(name, options.licence) }, weights);
    return { card: model.card, ...computeModelSize(model), writeTo: (path) => writeModel(path, model) };
  };
}

async function createOnnxConverter({ importer }: TaskSpec, { name, file }: ImportRequest): Promise<ModelConverter> {
  // Loading ONNX's schema would delay the start of every command.
  const { readImportedOnnxModel } = await import("../onnx/import/imported-model.js");
  const { wrapImportedModel } = await import("../onnx/import/wrapper.js");
  const onnxModel = (await readImportedOnnxModel(file, name)) ?? throwAlreadyImported(name);
  return async (options) => {
    const importSpec = await importer.describeOnnx(onnxModel, options);
    const card = { ...importSpec.card, pretrained: getProvenance(name, options.licence) };
    const bytes = wrapImportedModel(onnxModel, { ...importSpec, card });
    return {
      card,
      ...(await computeOnnxModelSize(bytes, card)),
      writeTo: (path) => writeAtomically(path, [bytes]),
    };
  };
}

/** Returns the channel order of a model that reads color images, and otherwise undefined. */
function findChannelOrder(card: ModelCard): InputOptions["channels"] {
  return card.task === "gait" || (card.task === "action" && card.input.stream === "flow")
    ? undefined
    : card.input.channels;
}

/** Candidates are scored on data that `eval` does not report on. */
const SEARCH_SUBSET = { split: "validation", maxSampleCount: 64 } as const;

interface SearchDataOptions {
  readonly data: string[];
  /** Pose: the category of `data` to score on. */
  readonly category?: string | number;
}

/** Writes `model` to `path`, and returns its primary metric on a subset of `data`. */
async function scoreCandidate(
  model: ConvertedModel,
  path: string,
  { data, category }: SearchDataOptions,
  { notify, signal }: ImportRequest,
): Promise<number> {
  await model.writeTo(path);
  const { card } = model;
  const request = {
    model: path,
    data,
    ...(category !== undefined && { category }),
    device: "auto",
    precision: "float32",
    calibrationSubset: SEARCH_SUBSET,
    // The flip test would double the time.
    ...("flip" in getTaskSpec(card.task).optionFields.evaluate && { flip: false }),
  } as const;
  const { metrics, samples } = await launchInferenceJob("evaluate", request, { onEvent: notify, signal }).catch(
    rethrowWithHint("The score on --data", "Pass --data with a training split, or --size and --channels instead."),
  );
  const metric = getPrimaryMetric(card.task, metrics);
  const format = `${card.input.height}x${card.input.width} ${findChannelOrder(card) ?? ""}`.trim();
  notify(createNoteEvent(`${format}: ${metric} ${metrics[metric].toFixed(1)} on ${samples} samples.`));
  return metrics[metric];
}

/** Converts the model with the best-scoring input format. `hasOpenChannels` is whether to choose the channel order. */
async function convertByScore(
  { importer: { commonInputSizes = [] } }: TaskSpec,
  convertModel: ModelConverter,
  options: SharedOptions & SearchDataOptions,
  hasOpenChannels: boolean,
  request: ImportRequest,
): Promise<ConvertedModel> {
  await using directory = await mkdtempDisposable(join(tmpdir(), "lissom-"));
  const path = join(directory.path, `candidate${extname(options.out)}`);
  // Each evaluation logs the same notes about the dataset.
  const quietRequest = { ...request, notify: deduplicateNotes(request.notify) };
  return await searchInputFormat({
    name: request.name,
    sizes: commonInputSizes.map((size) => imageSize.parse(size)),
    findOtherChannels(card) {
      const channels = hasOpenChannels ? findChannelOrder(card) : undefined;
      return channels && (channels === "rgb" ? "bgr" : "rgb");
    },
    convertModel: ({ size, channels }) =>
      convertModel({ ...options, ...(size && { size }), ...(channels && { channels }) }),
    scoreModel: (model) => scoreCandidate(model, path, options, quietRequest),
  });
}

/**
 * Converts a .pth, safetensors or ONNX file, given by its path or Hub name, into a model file with a card.
 * No code in the file is executed.
 */
export async function importModel<Task extends TaskName>(
  task: Task,
  name: string,
  { onEvent = () => {}, signal, ...options }: ImportOptions<Task> & JobOptions = {} as never,
): Promise<ImportResult> {
  const spec = getTaskSpec(task);
  const file = await runAbortable({ onEvent, signal }, (notify) => resolveModelFile(name, notify));
  const request = { name, file, notify: onEvent, signal };
  const isOnnx = isOnnxPath(file);
  const { importCheckpoint, importOnnx } = spec.optionFields;
  const fields = isOnnx ? { ...onnxFields, ...importOnnx } : { ...checkpointFields, ...importCheckpoint };
  const parsedOptions = validateWithSchema(z.strictObject(fields), options, "Options") as SharedOptions & InputOptions;
  const { data, out } = parsedOptions;
  if (data && !spec.importer.commonInputSizes) {
    throw new UserError(`--data has no effect on a ${task} model, which has one input format. Remove it.`);
  }
  if (!data && "category" in parsedOptions) throw new UserError("--category has no effect without --data. Remove it.");
  await assertSourcesExist(data ?? []);
  const convertModel = await (isOnnx ? createOnnxConverter : createCheckpointConverter)(spec, request);
  const hasOpenChannels = "channels" in fields && !parsedOptions.channels;
  if (data) assertOutputAvailable(parsedOptions);
  const { card, writeTo, ...size } = await (data
    ? convertByScore(spec, convertModel, { ...parsedOptions, data }, hasOpenChannels, request)
    : convertModel(parsedOptions));
  throwIfAborted(signal);
  assertOutputAvailable(parsedOptions);
  await writeTo(out);
  return { model: out, card, ...size };
}
