import * as z from "zod";
import type { TaskName } from "../core/card.js";
import { clamp } from "../core/math.js";
import type { Device } from "../torch/tensor.js";

export const positiveInteger = z.int().positive();
export const fraction = z.number().min(0).max(1);
const decayRate = z.number().min(0).lt(1);
const pathSchema = z.string().min(1);
export const pathList = z.union(
  [pathSchema.transform((path) => [path]), z.array(pathSchema)],
  "expected a path, or a list of paths",
);

const regexSchema = z.string().refine((text) => {
  try {
    return Boolean(new RegExp(text));
  } catch {
    return false;
  }
}, "expected a regular expression");
const dimension = z.int().positive().max(4096);

/** Parses 256, or "256x192" with the height first, as in the papers. */
export const imageSize = z.union(
  [
    dimension.transform((size) => ({ width: size, height: size })),
    z
      .string()
      .regex(/^\d+([x×]\d+)?$/i)
      .transform((text) => text.split(/\D/).map(Number))
      .transform(([height, width = height]) => ({ width, height }))
      .pipe(z.object({ width: dimension, height: dimension })),
    z.strictObject({ width: dimension, height: dimension }),
  ],
  "expected a size such as 256, or a height and a width such as 256x192, up to 4096",
);

export const hardwareFields = {
  device: z.string().default("auto"),
  precision: z
    .enum(["auto", "bfloat16", "float32", "float64", "fp32"])
    .transform((name) => (name === "fp32" ? "float32" : name))
    .default("auto"),
};

/** The number of views of each sample in the teacher output cache when `bank` is true. */
export const DEFAULT_BANK_VIEW_COUNT = 16;

/** The recipe fields of every task. For a field with no default, the task derives one from the data and the device. */
export const commonFields = {
  data: pathList.default([]),
  /** Unlabelled data, on which the student learns from the teachers alone. */
  unlabelled: pathList.optional(),
  /** The unlabelled samples added to each `batch`. The default is proportional to the datasets, at most 2 × `batch`. */
  unlabelledBatch: positiveInteger.optional(),
  /** A model's name, or the path of a module that builds one. */
  model: pathSchema.optional(),
  teacher: pathList.default([]),
  /** With "int8", each teacher that passes an accuracy check on the run's first batches is quantized. */
  teacherPrecision: z.enum(["int8", "float"]).optional(),
  /** Caches the teachers' outputs for this many views of each sample, and trains on those views. */
  bank: z
    .union([positiveInteger, z.boolean()], "expected a number of views, true or false")
    .transform((views) => (views === true ? DEFAULT_BANK_VIEW_COUNT : views || undefined))
    .optional(),
  /** Overrides of the method's hyperparameters. Each method has its own defaults. */
  distill: z
    .strictObject({
      weight: z.number().nonnegative().optional(),
      labelWeight: z.number().nonnegative().optional(),
      temperature: z.number().positive().optional(),
      teacherCorrect: z.boolean().optional(),
    })
    .optional(),
  /** A model, or a backbone's weights, to initialize the student from. */
  init: pathSchema.optional(),
  seed: z.int().nonnegative().default(0),
  /** The global batch size: the samples of one step, over all ranks. */
  batch: positiveInteger.optional(),
  /** Gradient accumulation: the number of micro-batches in each step. */
  accumulate: positiveInteger.optional(),
  /** 0 gives the untrained model, as a baseline. */
  steps: z.int().nonnegative().optional(),
  epochs: z.number().positive().optional(),
  minutes: z.number().positive().optional(),
  optimizer: z
    .strictObject({
      name: z.enum(["sgd", "adam", "adamw", "rmsprop"]).default("adam"),
      lr: z.number().positive().default(2e-3),
      weightDecay: z.number().nonnegative().default(0),
      /** The momentum of SGD. */
      momentum: decayRate.default(0.9),
      /** The decay rates of Adam's and AdamW's moment estimates. */
      betas: z.tuple([decayRate, decayRate]).default([0.9, 0.999]),
      /** The decay rate of RMSProp's mean square: `alpha` in PyTorch. */
      smoothing: decayRate.default(0.99),
      epsilon: z.number().positive().default(1e-8),
      /** Scales the gradients of a step down so that their global L2 norm is at most this. */
      clipNorm: z.number().positive().optional(),
      /** Parameter groups. A weight belongs to the first group whose `keys` pattern matches its key. */
      groups: z
        .array(
          z.strictObject({
            keys: regexSchema,
            lrScale: z.number().positive().optional(),
            weightDecay: z.number().nonnegative().optional(),
          }),
        )
        .default([]),
    })
    .prefault({}),
  schedule: z
    .strictObject({
      name: z.enum(["constant", "step", "cosine"]).default("cosine"),
      /** The learning rate increases linearly over this many steps. */
      warmupSteps: z.int().nonnegative().default(100),
      /** Shortens the warm-up to at most this fraction of the run. */
      maxWarmupFraction: fraction.optional(),
      /** For "step": the fractions of the run at which the learning rate is multiplied by `factor`. */
      milestones: z.array(z.number().min(0).max(1, "expected a fraction of the run, such as 0.75")).default([]),
      factor: z.number().positive().default(0.1),
      /** For "cosine": the fraction of the run over which the learning rate decays. */
      span: z.number().positive().max(1).default(1),
      /** For "cosine": the final learning rate, as a fraction of the base rate. */
      floor: fraction.default(0),
      /** For "cosine": the number of steps between changes of the learning rate. */
      every: positiveInteger.default(1),
    })
    .prefault({}),
  /** The decay of an exponential moving average of the weights, which is then validated and saved instead of them. */
  ema: decayRate.optional(),
  /** The final model's weights: the best on validation data, or the last. "auto" is "best" if there is a test split. */
  select: z.enum(["auto", "best", "last"]).default("auto"),
  /** The fraction of the training data that is held out if the dataset has no validation split. */
  holdOut: z.number().min(0).max(0.5).default(0.1),
  /** The rule for automatic splits. New runs store 2. With 1, the splits are those of runs saved without this key. */
  splitVersion: z.literal([1, 2]).optional(),
  /** Whether files are read by the rules of runs saved without `splitVersion`. `resume` sets it for those runs. */
  legacyFiles: z.boolean().optional(),
  /** The number of steps between validations. Each validation also writes a checkpoint. */
  validateEvery: positiveInteger.optional(),
  /** If true, unreadable training files are skipped. Otherwise they are an error. */
  skipUnreadable: z.boolean().default(false),
  ...hardwareFields,
};

export type Recipe = z.output<z.ZodObject<typeof commonFields>> & {
  task: TaskName;
  /** A method's name, or the path of a module that creates an objective. */
  method: string;
  loss: object;
  /** Only some tasks have the following keys. */
  partition?: string;
  poseModel?: string;
  stream?: string;
  legacyConventions?: boolean;
  readFirst?: boolean;
  groupNamesakes?: boolean;
  strictAnnotations?: boolean;
};

/** A recipe with all defaults applied, as the run directory stores it. */
export type ResolvedRecipe<R extends Recipe = Recipe> = R & { model: string; batch: number; steps: number };

/** The run length of a recipe that sets none: `epochs`, clamped to a range of steps. */
export type DefaultRunLength = Readonly<Record<"epochs" | "minSteps" | "maxSteps", number>>;

export function computeDefaultStepCount(
  { epochs, minSteps, maxSteps }: DefaultRunLength,
  sampleCount: number,
  batchSize: number,
): number {
  return clamp(Math.ceil((epochs * sampleCount) / batchSize), minSteps, maxSteps);
}

/** Returns the number of labelled and unlabelled samples in one step. */
export const getTotalBatchSize = ({ batch, unlabelledBatch = 0 }: ResolvedRecipe): number => batch + unlabelledBatch;

/** A task's recipe schema and presets. It needs no libtorch, so recipes are validated before a worker process starts. */
export interface RecipeSpec {
  readonly schema: z.ZodType<Recipe>;
  readonly presets: Readonly<Record<string, object>>;
  /** The keys, besides the common ones, whose values may be names or paths. */
  readonly pathKeys: readonly string[];
  /** The dotted keys, besides the common ones, that have no effect in a run without a teacher. */
  readonly distillationKeys: readonly string[];
  /**
   * Returns the values that a new run has unless `config`, its unvalidated recipe, sets them. Unlike the defaults of
   * `schema`, they never apply to a saved run, so they may change between releases.
   */
  getNewRunDefaults?(config: Readonly<Record<string, unknown>>): Record<string, unknown>;
}

export function selectByDevice<T>(values: Readonly<Record<"cpu" | "gpu", T>>, device: Device): T {
  return device === "cpu" ? values.cpu : values.gpu;
}
