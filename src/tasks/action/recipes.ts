import * as z from "zod";
import { COLUMN_ROLES } from "../../core/card.js";
import { commonFields, fraction, imageSize, positiveInteger, type RecipeSpec } from "../../train/recipe.js";
import type { PublishedTable, PublishedTableRow } from "../spec.js";
import { isKeypointModel, TSM_MOBILENET } from "./models/registry.js";

const lossWeightSchema = z.number().nonnegative();
const patternSchema = z.string().min(1).optional();

/** The dataset options that training and evaluation share. */
export const datasetFields = {
  /** The directory of UCF101's or HMDB51's split files, if it is not next to the videos. */
  partition: z.string().min(1).optional(),
  /** The number of the official UCF101 or HMDB51 split. */
  split: z.literal([1, 2, 3]).optional(),
  /** The class assigned to the gaps between annotated segments. With null, gaps are not used. */
  background: z.string().min(1).nullable().optional(),
  /** The roles of a table's columns, by heading. */
  columns: z.record(z.string(), z.enum(COLUMN_ROLES)).optional(),
  /** Regular expressions that select the files of a frame directory by name. */
  framePatterns: z.strictObject({ rgb: patternSchema, x: patternSchema, y: patternSchema }).optional(),
};

export const squareSizeSchema = imageSize.refine(
  ({ width, height }) => width === height,
  "expected a square size, such as 224",
);

const actionRecipeSchema = z.strictObject({
  task: z.literal("action").default("action"),
  ...commonFields,
  // Validation on a few clips is too noisy to select the best checkpoint.
  select: commonFields.select.unwrap().default("last"),
  ...datasetFields,
  /** Whether every clip is decoded before the first step. The default is true, except for very large datasets. */
  readFirst: z.boolean().optional(),
  /** Whether an automatic split keeps together clips whose file names suggest one subject. The default is true. */
  groupNamesakes: z.boolean().optional(),
  /** Whether unknown columns are an error. The default is true; false reads annotations as earlier releases did. */
  strictAnnotations: z.boolean().optional(),
  stream: z.enum(["rgb", "flow", "keypoints"]).optional(),
  /** The pose model that extracts keypoints. It implies `stream: keypoints`. */
  poseModel: z.string().min(1).optional(),
  size: squareSizeSchema.optional(),
  /** The short side to which frames are resized before cropping. The default is 8/7 of `size`. */
  shortSide: positiveInteger.max(4096).optional(),
  frameRate: z.number().positive().max(240).optional(),
  /** The frame count of a clip. Frames are `stride` apart, or with `sampling: spread` uniform over the sample. */
  frames: positiveInteger.max(1024).optional(),
  stride: positiveInteger.optional(),
  sampling: z.enum(["consecutive", "spread"]).optional(),
  augment: z
    .strictObject({
      /** The possible widths and heights of a crop, as fractions of the frame's short side. */
      scales: z.array(z.number().min(0.1).max(1)).min(1).default([1, 0.875, 0.75, 0.66]),
      /** The default is 0.5, or 0 if the class names show that a flip may change the class. */
      mirrorChance: fraction.optional(),
      /** See `AugmentationConfig`. These have defaults only for the keypoint stream. */
      speed: z.number().min(1).max(4).optional(),
      rotation: z.number().min(0).max(180).optional(),
      stretch: z.number().min(1).max(4).optional(),
      jointDropChance: z.number().min(0).lt(1).optional(),
    })
    .prefault({}),
  /** The fraction of correctly classified validation clips that the threshold rejects as unknown. 0 sets none. */
  rejectionRate: z.number().min(0).max(0.5).optional(),
  method: z.string().default("lgkd"),
  loss: z
    .strictObject({
      /** The weights of LGKD's sample-wise and class-wise losses: ten times the paper's, which suits small datasets. */
      alpha: lossWeightSchema.default(40),
      beta: lossWeightSchema.default(20),
      /** How the weight of each time step is computed from the teacher's logits. */
      weights: z.enum(["direct", "masked", "sum", "uniform"]).default("direct"),
      reduction: z.enum(["mean", "sum"]).default("mean"),
      /** The output that is distilled. */
      layer: z.string().default("features"),
      /** Whether a prototype is a globally pooled vector instead of a whole feature map. */
      pooled: z.boolean().default(false),
      /** Prototypes are accumulated for this many epochs, and used afterwards. */
      warmupEpochs: z.number().positive().default(1),
    })
    .prefault({}),
});

export type ActionRecipe = z.output<typeof actionRecipeSchema>;
export type ActionRecipeInput = z.input<typeof actionRecipeSchema>;
export type ActionLossConfig = ActionRecipe["loss"];
export type ActionDataConfig = Pick<ActionRecipe, "data" | keyof typeof datasetFields>;

const UCF101_RECIPE: ActionRecipeInput = {
  model: "top-i3d",
  size: 224,
  shortSide: 256,
  frames: 64,
  stride: 1,
  frameRate: 25,
  batch: 12,
  epochs: 200,
  holdOut: 0,
  teacherPrecision: "float",
  augment: { mirrorChance: 0.5 },
  loss: { alpha: 4, beta: 2 },
  optimizer: { name: "sgd", lr: 1e-3, weightDecay: 5e-4 },
  schedule: { name: "constant", warmupSteps: 0 },
};
const HMDB51_RECIPE: ActionRecipeInput = { ...UCF101_RECIPE, shortSide: 240, frameRate: 30 };
const TEACHER_OVERRIDES = { model: "i3d", epochs: 20 };

/** Whether `recipe` selects the keypoint stream, directly or through its pose model or architecture. */
export function selectsKeypoints({ stream, poseModel, model = "" }: Partial<ActionRecipe>): boolean {
  return stream ? stream === "keypoints" : poseModel !== undefined || isKeypointModel(model);
}

function getNewRunDefaults(config: Partial<ActionRecipe>): ActionRecipeInput {
  const commonDefaults = { rejectionRate: 0.05, schedule: { maxWarmupFraction: 0.2 } };
  if (config.optimizer?.name) return commonDefaults;
  if (selectsKeypoints(config)) return { ...commonDefaults, optimizer: { name: "adamw", lr: 3e-3, weightDecay: 0.1 } };
  const { model = config.stream === "flow" ? undefined : TSM_MOBILENET } = config;
  if (model !== TSM_MOBILENET) return commonDefaults;
  return { ...commonDefaults, optimizer: { name: "adamw", lr: 1e-3, weightDecay: 0.01 } };
}

export const ACTION_RECIPE_SPEC = {
  schema: actionRecipeSchema,
  pathKeys: ["poseModel"],
  getNewRunDefaults,
  distillationKeys: ["loss"],
  presets: {
    ucf101: UCF101_RECIPE,
    hmdb51: HMDB51_RECIPE,
    "ucf101-teacher": { ...UCF101_RECIPE, ...TEACHER_OVERRIDES },
    "hmdb51-teacher": { ...HMDB51_RECIPE, ...TEACHER_OVERRIDES },
    cpu: { model: "edgenet-w16", size: 64, frames: 16, stride: 2, batch: 16, steps: 600, holdOut: 0 },
    "keypoints-teacher": { stream: "keypoints", model: "stgcnpp-w24", batch: 16, steps: 600, holdOut: 0 },
    "cpu-teacher": {
      model: "resnet18",
      init: "hf:timm/resnet18.a1_in1k",
      size: 96,
      frames: 4,
      stride: 8,
      batch: 16,
      steps: 200,
      holdOut: 0,
      optimizer: { lr: 5e-4 },
      schedule: { warmupSteps: 30 },
    },
  } satisfies Record<string, ActionRecipeInput>,
} satisfies RecipeSpec;

const TWO_STREAM_NOTE =
  "with I3D as the teacher, and RGB and flow fused. A comparison trains one --stream; `eval --fuse` combines two.";
const UCF101_TABLE_BASE = {
  recipe: "ucf101",
  note: `on UCF101's first split, ${TWO_STREAM_NOTE}`,
  metrics: ["top1", "top5"],
  teacher: [90.35, 98.76],
  control: [63.36, 82.08],
};

/** The published top-1 and top-5 accuracy of each method on UCF101, then on HMDB51. */
const METHOD_SCORES = {
  kd: [67.2, 85.44, 53.0, 75.16],
  ctkd: [67.63, 88.37, 52.65, 75.01],
  lskd: [68.33, 86.36, 53.2, 75.1],
  feature: [69.92, 87.81, 53.14, 75.27],
  fn: [70.95, 88.54, 53.25, 75.34],
  mgd: [71.43, 89.39, 54.15, 76.07],
  simkd: [72.01, 89.6, 53.67, 75.95],
  at: [71.27, 88.57, 52.93, 75.14],
  collaborative: [71.77, 89.14, 53.91, 75.87],
  lgkd: [73.51, 90.3, 54.77, 76.41],
};

function createMethodRows(firstColumn: number): PublishedTableRow[] {
  return Object.entries(METHOD_SCORES).map(([method, scores]) => [
    { method },
    scores.slice(firstColumn, firstColumn + 2),
  ]);
}

/** The result tables of the LGKD paper (Shi, Zhao, Qi and Wang, arXiv 2609.13024). */
export const ACTION_TABLES: Record<string, PublishedTable> = {
  "table-ucf101": { ...UCF101_TABLE_BASE, rows: createMethodRows(0) },
  "table-hmdb51": {
    ...UCF101_TABLE_BASE,
    recipe: "hmdb51",
    note: `on HMDB51's first split, ${TWO_STREAM_NOTE}`,
    teacher: [69.02, 88.76],
    control: [52.35, 74.97],
    rows: createMethodRows(2),
  },
  "table-terms": {
    ...UCF101_TABLE_BASE,
    rows: [
      [{ method: "sample" }, [72.64, 89.53]],
      [{ method: "class" }, [70.47, 88.11]],
      [{ method: "lgkd" }, [73.51, 90.3]],
    ],
  },
  "table-weights": {
    ...UCF101_TABLE_BASE,
    note: `${UCF101_TABLE_BASE.note} The paper gives no alpha for this table; here every row has the same.`,
    rows: [
      [{ method: "sample", "loss.weights": "uniform" }, [69.92, 87.81]],
      [{ method: "sample", "loss.weights": "direct" }, [70.45, 87.74]],
      [{ method: "sample", "loss.weights": "masked" }, [70.24, 87.71]],
      [{ method: "sample", "loss.weights": "sum" }, [70.26, 87.55]],
    ],
  },
  "table-alpha": {
    ...UCF101_TABLE_BASE,
    rows: [
      [{ method: "sample", "loss.alpha": 1 }, [70.92, 88.5]],
      [{ method: "sample", "loss.alpha": 2 }, [71.56, 88.98]],
      [{ method: "sample", "loss.alpha": 4 }, [72.64, 89.53]],
      [{ method: "sample", "loss.alpha": 8 }, [72.32, 89.85]],
    ],
  },
  "table-beta": {
    ...UCF101_TABLE_BASE,
    rows: [
      [{ "loss.beta": 1 }, [73.38, 90.06]],
      [{ "loss.beta": 2 }, [73.51, 90.3]],
      [{ "loss.beta": 4 }, [73.35, 90.01]],
      [{ "loss.beta": 8 }, [72.91, 89.88]],
    ],
  },
  "table-students": {
    ...UCF101_TABLE_BASE,
    rows: [
      [{ model: "top-i3d" }, [73.51, 90.3]],
      [{ model: "bottom-i3d" }, [57.73, 76.87], [53.64, 72.69]],
      [{ model: "i2d" }, [64.98, 83.27], [56.07, 77.24]],
    ],
  },
  "table-correct": {
    ...UCF101_TABLE_BASE,
    rows: [
      [{ method: "kd" }, [67.2, 85.44]],
      [{ method: "kd", "distill.teacherCorrect": true }, [67.57, 86.18]],
      [{ method: "feature" }, [67.72, 86.47]],
      [{ method: "feature", "distill.teacherCorrect": true }, [68.2, 86.6]],
    ],
  },
};
