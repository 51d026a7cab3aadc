import * as z from "zod";
import { commonFields, fraction, imageSize, type RecipeSpec } from "../../train/recipe.js";
import type { PublishedTable } from "../spec.js";

/** A built-in skeleton's name, the path of a file that lists joint names, or a list of joint names. */
export const skeletonOptionSchema = z.union(
  [z.string(), z.array(z.string()).min(1)],
  "expected a name, a path or a list",
);

/** The name or id of a category in the annotation files. */
export const categoryOptionSchema = z.union([z.string().min(1), z.int()], "expected a name or an id");

const poseRecipeSchema = z.strictObject({
  task: z.literal("pose").default("pose"),
  ...commonFields,
  /** Names the joints of the dataset, and sets their flip indices. */
  skeleton: skeletonOptionSchema.optional(),
  /** The joints to score: their names, or a skeleton or a model that has them. Training uses all joints. */
  joints: skeletonOptionSchema.optional(),
  /** The only category to read from a dataset that has several. */
  category: categoryOptionSchema.optional(),
  /**
   * True in a resumed run that predates this key. It then flips joints of unknown side onto themselves, applies
   * `skeleton` only to numbered joints, and feeds RGB to every published checkpoint that is a teacher. It also
   * reads no COCO-WholeBody groups or CVAT subset keys, and accepts the merged poses of Label Studio's COCO export.
   */
  legacyConventions: z.boolean().optional(),
  /** Whether to freeze `init`, and train a branch for the joints of `data` that it lacks. */
  extend: z.boolean().optional(),
  size: imageSize.optional(),
  /** Whether to sample the first dataset more often if the others are much larger. */
  oversample: z.boolean().optional(),
  /** The person detector for unlabelled data: a model's path or hub name, or "none". */
  detector: z.string().min(1).optional(),
  /** A COCO file of the person boxes in the unlabelled data, to use instead of a detector. */
  boxes: z.string().min(1).optional(),
  /** With the detector "none": whether the teacher locates the one person. Otherwise the whole image is the crop. */
  locatePeople: z.boolean().optional(),
  /** Whether to cache the teachers' heatmaps of each unaugmented crop, and warp them to each augmented crop. */
  bank: z
    .literal(
      [true, false, 1],
      "expected true or false, since the pose teacher output cache holds one view of each person",
    )
    .transform((isEnabled): number | undefined => (isEnabled ? 1 : undefined))
    .optional(),
  method: z.string().default("fpd"),
  loss: z
    .strictObject({
      /** The weight of the distillation loss. The label loss has weight 1 − alpha. */
      alpha: fraction.default(0.5),
      /** The loss function between the student's heatmaps and the teacher's. */
      form: z.enum(["mse", "crossEntropy"]).default("mse"),
      /** Whether unlabelled joints are also masked out of the distillation loss, as in the authors' code. */
      maskTeacher: z.boolean().default(false),
      /** The reduction over heatmap pixels: half the mean, as in the authors' code, or the sum, as in the paper. */
      reduction: z.enum(["mean", "sum"]).default("mean"),
    })
    .prefault({}),
  target: z
    .strictObject({
      /** The Gaussian's standard deviation in heatmap pixels. The default is the longer input side / 128, at least 1. */
      sigma: z.number().positive().optional(),
      /** Whether each Gaussian is centered on the joint itself, instead of on the nearest heatmap pixel. */
      subpixel: z.boolean().optional(),
      /** Whether each Gaussian integrates to 1, as in the paper, instead of having a peak of 1. */
      normalized: z.boolean().default(false),
    })
    .prefault({}),
  augment: z
    .strictObject({
      /** "normal" follows the authors' code, where rotations reach 2 × `degrees`. "uniform" follows the paper. */
      distribution: z.enum(["normal", "uniform"]).default("normal"),
      scale: z.number().min(0).lt(1).default(0.25),
      degrees: z.number().min(0).max(180).default(30),
      rotateChance: fraction.default(0.6),
      mirrorChance: fraction.default(0.5),
      halfBodyChance: fraction.default(0),
      /** The translation, as a fraction of the crop's size. It is distributed as `degrees` is. */
      shift: z.number().min(0).max(0.5).optional(),
      /** Brightness, contrast and saturation are each multiplied by a factor within 1 ± this. */
      color: z.number().min(0).lt(1).optional(),
      eraseChance: fraction.optional(),
      /** The fraction of the run, at its end, in which nothing is erased and the other augmentations are halved. */
      weakFraction: fraction.optional(),
    })
    .prefault({}),
});

export type PoseRecipe = z.output<typeof poseRecipeSchema>;
export type PoseRecipeInput = z.input<typeof poseRecipeSchema>;
export type PoseLossConfig = PoseRecipe["loss"];

/** Published runs train on the whole official split, and report their last weights. */
const PUBLISHED_RECIPE_BASE = {
  model: "hourglass-4x128",
  size: 256,
  batch: 4,
  select: "last",
  holdOut: 0,
  teacherPrecision: "float",
  oversample: false,
  target: { subpixel: false },
} as const;

const PAPER_RECIPE: PoseRecipeInput = {
  ...PUBLISHED_RECIPE_BASE,
  optimizer: { name: "rmsprop", lr: 2.5e-4 },
  schedule: { name: "constant", warmupSteps: 0 },
  loss: { maskTeacher: false, reduction: "sum" },
  target: { normalized: true, subpixel: false },
  augment: { distribution: "uniform", rotateChance: 1 },
};

/** Creates a recipe of the authors' code, whose learning rate decays at each of `decayEpochs`. */
function createCodeRecipe(lr: number, epochs: number, decayEpochs: number[]): PoseRecipeInput {
  const milestones = decayEpochs.map((epoch) => epoch / epochs);
  return {
    ...PUBLISHED_RECIPE_BASE,
    epochs,
    optimizer: { lr },
    schedule: { name: "step", warmupSteps: 0, milestones },
    loss: { maskTeacher: true },
  };
}

export const POSE_RECIPE_SPEC = {
  schema: poseRecipeSchema,
  pathKeys: ["skeleton", "joints", "detector", "boxes"],
  distillationKeys: ["loss.alpha", "loss.form", "loss.maskTeacher"],
  getNewRunDefaults: ({ detector }) => ({
    oversample: true,
    target: { subpixel: true },
    ...(detector === "none" && { locatePeople: true }),
  }),
  presets: {
    "paper-mpii": { ...PAPER_RECIPE, epochs: 130 },
    "paper-lsp": { ...PAPER_RECIPE, epochs: 70 },
    "code-mpii": createCodeRecipe(2.5e-4, 140, [90, 120]),
    "code-mpii-teacher": { ...createCodeRecipe(2.5e-4, 150, [120, 140]), model: "hourglass-8x256" },
    "code-coco": {
      ...createCodeRecipe(1e-3, 210, [170, 200]),
      model: "hrnet-w32",
      size: "256x192",
      batch: 96,
      augment: { scale: 0.35, degrees: 45, halfBodyChance: 0.3 },
    },
    cpu: { model: "hourglass-2x64", size: 128, batch: 16, steps: 2000, select: "last", holdOut: 0 },
  } satisfies Record<string, PoseRecipeInput>,
} satisfies RecipeSpec;

const MPII_SETUP = "on MPII's validation split, with hourglass-8x256 as the teacher";
const PAPER_MPII_TABLE = {
  recipe: "paper-mpii",
  note: `${MPII_SETUP}.`,
  metrics: ["pckh", "auc"],
  teacher: [91.9, 63.7],
  control: [90.1, 62.4],
};
const CODE_MPII_TABLE = {
  recipe: "code-mpii",
  source: "the code's",
  metrics: ["pckh", "pckh011"],
  teacher: [90.52, 38.275],
};

/** The published results of FPD (Zhang, Zhu and Ye, CVPR 2019), from the paper and from the README of its code. */
export const POSE_TABLES: Record<string, PublishedTable> = {
  "table-mpii": {
    ...PAPER_MPII_TABLE,
    note: `${MPII_SETUP}. On the test split, whose labels are private, the student has 91.1 and the teacher 90.9.`,
    rows: [[{}, [90.9, 63.3]]],
  },
  "table-lsp": {
    recipe: "paper-lsp",
    note: "on LSP's test half, with hourglass-8x256 as the teacher.",
    metrics: ["pck", "auc"],
    rows: [[{}, [90.8, 64.3]]],
  },
  "table-loss": {
    ...PAPER_MPII_TABLE,
    rows: [
      [{ "loss.form": "mse" }, [90.9, 63.3]],
      [{ "loss.form": "crossEntropy" }, [90.7, 63.0]],
    ],
  },
  "table-alpha": {
    ...PAPER_MPII_TABLE,
    note: `${MPII_SETUP}. The control is alpha 0.`,
    rows: [
      [{ "loss.alpha": 0.05 }, [90.8, 63.2]],
      [{ "loss.alpha": 0.1 }, [90.8, 63.2]],
      [{ "loss.alpha": 0.5 }, [90.9, 63.3]],
      [{ "loss.alpha": 0.95 }, [90.7, 63.0]],
      [{ "loss.alpha": 0.99 }, [90.7, 63.0]],
    ],
  },
  "table-size": {
    ...PAPER_MPII_TABLE,
    note: `${MPII_SETUP}. The paper distils only hourglass-4x128.`,
    rows: [
      [{ model: "hourglass-4x256" }, [], [91.4, 63.9]],
      [{ model: "hourglass-2x256" }, [], [90.5, 63.0]],
      [{ model: "hourglass-1x256" }, [], [86.4, 58.3]],
      [{ model: "hourglass-4x128" }, [90.9, 63.3]],
      [{ model: "hourglass-4x64" }, [], [87.9, 59.5]],
      [{ model: "hourglass-4x32" }, [], [83.4, 54.9]],
    ],
  },
  "table-pyranet": {
    ...PAPER_MPII_TABLE,
    note: "on MPII's validation split, with pyranet-8x256 as the teacher.",
    teacher: [],
    rows: [[{ model: "pyranet-4x128" }, [90.4, 62.4], [89.4, 61.4]]],
  },
  "table-code-mpii": {
    ...CODE_MPII_TABLE,
    note: `${MPII_SETUP}, from random weights.`,
    control: [87.934, 34.634],
    rows: [[{}, [87.598, 34.359]]],
  },
  "table-code-mpii-warm": {
    ...CODE_MPII_TABLE,
    note: `${MPII_SETUP}, from a trained student (87.934), passed as --init. The control continues from the same weights.`,
    rows: [[{}, [89.04, 36.144]]],
  },
  "table-code-coco": {
    recipe: "code-coco",
    source: "the code's",
    note: "on COCO val2017 with detected boxes, whereas ground-truth boxes are used here. The teacher is hrnet-w48, and the student starts from a trained model (74.4), passed as --init.",
    metrics: ["ap"],
    teacher: [75.0],
    rows: [[{}, [75.1]]],
  },
};
