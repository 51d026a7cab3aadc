import * as z from "zod";
import { commonFields, fraction, positiveInteger, type RecipeSpec } from "../../train/recipe.js";
import type { PublishedTable } from "../spec.js";
import { PROTOCOL_NAMES } from "./metrics/protocols.js";

const nonnegativeNumber = z.number().nonnegative();

export const protocolFields = {
  /** The path of a file that lists the training and test subjects, in OpenGait's format. */
  partition: z.string().min(1).optional(),
  /** The evaluation protocol. If omitted, a benchmark is detected from the labels, with "default" as the fallback. */
  protocol: z.enum(PROTOCOL_NAMES).optional(),
};

const gaitRecipeSchema = z.strictObject({
  task: z.literal("gait").default("gait"),
  ...commonFields,
  optimizer: commonFields.optimizer
    .unwrap()
    .extend({ lr: z.number().positive().default(8e-3) })
    .prefault({}),
  // A validation split of a few subjects is too noisy to select the best step.
  select: commonFields.select.unwrap().default("last"),
  ...protocolFields,
  /** The segmentation model for unlabelled videos. The default is background subtraction, for a fixed camera. */
  segmenter: z.string().min(1).optional(),
  /** The fraction of subjects in the test split, if there is no partition. */
  testShare: z.number().positive().lt(1).default(0.3),
  /** The number of sequences of each subject in a batch. */
  walksEach: positiveInteger.min(2).default(4),
  /** The number of frames in a training clip. */
  frames: positiveInteger.max(720).optional(),
  /**
   * The number of frames in the one central clip of each sequence that the teachers see, whose outputs are cached. With
   * 0, or if it is absent, they see the student's clips.
   */
  teacherFrames: z.union([z.int().min(0).max(720), z.literal("auto")], 'expected 0 to 720, or "auto"').optional(),
  sampling: z
    .strictObject({
      order: z.enum(["ordered", "unordered"]).default("ordered"),
      /** An ordered clip is sampled from a window of `frames + slack`, so that a short clip spans a gait cycle. */
      slack: z.int().nonnegative().default(24),
      /** If set, each clip's length is sampled between this and `frames`. */
      fewestFrames: positiveInteger.optional(),
    })
    .prefault({}),
  augment: z
    .strictObject({
      perspectiveChance: fraction.default(0.2),
      mirrorChance: fraction.default(0.5),
      rotateChance: fraction.default(0.2),
      degrees: z.number().min(0).max(180).default(10),
      eraseChance: fraction.default(0),
    })
    .prefault({}),
  method: z.string().default("gaitkd"),
  loss: z
    .strictObject({
      /** The margin of the triplet loss. */
      margin: nonnegativeNumber.default(0.2),
      /** `identity`, `decision` and `boundary` are loss weights. The triplet loss has weight 1. */
      identity: nonnegativeNumber.default(1),
      decision: nonnegativeNumber.default(1),
      boundary: nonnegativeNumber.default(0.05),
      /** The factor applied to the logits, which are cosine similarities. */
      scale: z.number().positive().default(16),
      smoothing: fraction.default(0.1),
      temperature: z.number().positive().default(4),
      boundaryMargin: nonnegativeNumber.default(1),
      decisionForm: z.enum(["kl", "mse", "dkd", "swap", "substitute"]).default("kl"),
      /** "boundary" is the paper's form, and "centered" subtracts the teacher's mean embedding before it. */
      boundaryForm: z.enum(["centered", "boundary", "mse"]).default("centered"),
      /** Pairs a teacher's parts with the student's by body region, or by index as the paper does, and if it is absent. */
      alignment: z.enum(["region", "index"]).optional(),
      /** With several teachers, whether to ensemble their outputs, or to average or sum their losses. */
      combine: z.enum(["ensemble", "mean", "sum"]).default("ensemble"),
    })
    .prefault({}),
});

export type GaitRecipe = z.output<typeof gaitRecipeSchema>;
export type GaitRecipeInput = z.input<typeof gaitRecipeSchema>;
export type GaitLossConfig = GaitRecipe["loss"];

export const PAPER_LOSS = { boundary: 0.003, boundaryForm: "boundary", alignment: "index" } as const;
const NO_AUGMENTATION = { perspectiveChance: 0, mirrorChance: 0, rotateChance: 0 };
const UNORDERED_SAMPLING = { order: "unordered" } as const;

/** Creates OpenGait's SGD recipe. `kiloSteps` and the learning rate `milestones` are in thousands of steps. */
function createOpenGaitRecipe(
  subjectsPerBatch: number,
  walksEach: number,
  kiloSteps: number,
  milestones: number[],
): GaitRecipeInput {
  return {
    model: "gaitbase",
    batch: subjectsPerBatch * walksEach,
    walksEach,
    frames: 30,
    steps: 1000 * kiloSteps,
    holdOut: 0,
    teacherPrecision: "float",
    teacherFrames: 0,
    loss: PAPER_LOSS,
    sampling: { slack: 4 },
    augment: { mirrorChance: 0.2 },
    optimizer: { name: "sgd", lr: 0.1, weightDecay: 5e-4 },
    schedule: { name: "step", warmupSteps: 0, milestones: milestones.map((milestone) => milestone / kiloSteps) },
  };
}

/**
 * Creates SwinGait's recipe, which fine-tunes a DeepGaitV2 passed as `init`. The learning rate decays during the first
 * `decayKiloSteps` thousand steps.
 */
function createSwinGaitRecipe(
  baseRecipe: GaitRecipeInput,
  model: string,
  decayKiloSteps: number,
  kiloSteps: number,
): GaitRecipeInput {
  const groups = [
    { keys: "^transformer\\..*(norm|patch_embed|downsample\\.0|bias_table)", weightDecay: 0 },
    { keys: "^(?!transformer\\.)", lrScale: 0.1 },
  ];
  return {
    ...baseRecipe,
    model,
    frames: 30,
    steps: 1000 * kiloSteps,
    optimizer: { name: "adamw", lr: 3e-4, weightDecay: 0.02, groups },
    schedule: { name: "cosine", warmupSteps: 0, span: decayKiloSteps / kiloSteps, floor: 1e-6 / 3e-4, every: 1000 },
  };
}

const GAIT3D_RECIPE: GaitRecipeInput = { ...createOpenGaitRecipe(32, 4, 60, [20, 40, 50]), protocol: "gait3d" };
const CCPG_RECIPE: GaitRecipeInput = { ...createOpenGaitRecipe(8, 16, 60, [20, 40, 50]), protocol: "ccpg" };
const CASIA_B_RECIPE: GaitRecipeInput = { ...CCPG_RECIPE, protocol: "casia-b" };
const SUSTECH1K_RECIPE: GaitRecipeInput = {
  ...createOpenGaitRecipe(8, 8, 50, [20, 30, 40]),
  frames: 10,
  protocol: "sustech1k",
};
/** The settings that the recipes of GaitSet, GaitPart and GaitGL have in common. */
const UNAUGMENTED_CASIA_B = { protocol: "casia-b", augment: NO_AUGMENTATION } as const;

export const GAIT_RECIPE_SPEC = {
  schema: gaitRecipeSchema,
  pathKeys: ["segmenter"],
  distillationKeys: [
    "loss.decision",
    "loss.boundary",
    "loss.temperature",
    "loss.boundaryMargin",
    "loss.decisionForm",
    "loss.boundaryForm",
    "loss.combine",
  ],
  getNewRunDefaults: () => ({ teacherFrames: "auto", loss: { alignment: "region" } }),
  presets: {
    gait3d: GAIT3D_RECIPE,
    ccpg: CCPG_RECIPE,
    "casia-b": CASIA_B_RECIPE,
    sustech1k: SUSTECH1K_RECIPE,
    "gait3d-gaitbase": { ...GAIT3D_RECIPE, frames: 50, sampling: { ...UNORDERED_SAMPLING, fewestFrames: 10 } },
    "ccpg-gaitbase": { ...CCPG_RECIPE, sampling: UNORDERED_SAMPLING, augment: NO_AUGMENTATION },
    "casia-b-gaitbase": {
      ...CASIA_B_RECIPE,
      sampling: UNORDERED_SAMPLING,
      augment: { ...NO_AUGMENTATION, rotateChance: 0.3, eraseChance: 0.3 },
    },
    "gait3d-skeletongait++": {
      ...createOpenGaitRecipe(32, 4, 60, [20, 30, 40]),
      protocol: "gait3d",
      model: "skeletongait++",
    },
    "gait3d-swingait": createSwinGaitRecipe(GAIT3D_RECIPE, "swingait", 60, 80),
    "ccpg-swingait": createSwinGaitRecipe(CCPG_RECIPE, "swingait-small", 60, 80),
    "sustech1k-swingait": createSwinGaitRecipe(SUSTECH1K_RECIPE, "swingait-small", 50, 60),
    "casia-b-gaitset": {
      ...createOpenGaitRecipe(8, 16, 40, [10, 20, 30]),
      ...UNAUGMENTED_CASIA_B,
      model: "gaitset",
      sampling: UNORDERED_SAMPLING,
    },
    "casia-b-gaitpart": {
      ...createOpenGaitRecipe(8, 16, 120, [100]),
      ...UNAUGMENTED_CASIA_B,
      model: "gaitpart",
      optimizer: { name: "adam", lr: 1e-4 },
      sampling: { slack: 10 },
    },
    "casia-b-gaitgl": {
      ...createOpenGaitRecipe(8, 8, 80, [70]),
      ...UNAUGMENTED_CASIA_B,
      model: "gaitgl",
      optimizer: { name: "adam", lr: 1e-4, weightDecay: 5e-4 },
      sampling: { slack: 0 },
      loss: { ...PAPER_LOSS, scale: 1, smoothing: 0 },
    },
    cpu: { model: "gaitbase-w8", batch: 32, frames: 4, teacherFrames: 0, loss: PAPER_LOSS, steps: 1000, holdOut: 0 },
  } satisfies Record<string, GaitRecipeInput>,
} satisfies RecipeSpec;

const GAIT3D_TABLE_BASE = { recipe: "gait3d", metrics: ["rank1", "map", "minp"], control: [61.5] };
const ONE_TEACHER_NOTE = "on Gait3D, with DeepGaitV2 as the teacher.";
const TWO_TEACHERS_NOTE = "on Gait3D, with DeepGaitV2 and then SwinGait as the teachers.";
const ENSEMBLE_METRICS = [65.8, 55.3, 37.1];

/** The results of GaitKD (arXiv 2604.26255). The values are from the paper's text; its tables were not available. */
export const GAIT_TABLES: Record<string, PublishedTable> = {
  "table-gait3d": {
    ...GAIT3D_TABLE_BASE,
    note: TWO_TEACHERS_NOTE,
    rows: [[{ teacher: [0] }, [63.3]], [{ teacher: [1] }], [{ teacher: [0, 1] }, ENSEMBLE_METRICS]],
  },
  "table-ccpg": {
    recipe: "ccpg",
    note: "on CCPG, with DeepGaitV2 and then SkeletonGait++ as the teachers. Rank-1 here is cross-view accuracy; the paper may report re-identification accuracy.",
    metrics: ["rank1"],
    control: [88.2],
    rows: [
      [{ teacher: [0] }, [91.9]],
      [{ teacher: [1] }, [91.7]],
      [{ teacher: [0, 1] }, [93.1]],
    ],
  },
  "table-sustech1k": {
    recipe: "sustech1k",
    note: "on SUSTech1K, with DeepGaitV2, SwinGait and then SkeletonGait++ as the teachers. The paper finds that SkeletonGait++ alone leaves Rank-1 unchanged.",
    metrics: ["rank1", "rank5"],
    rows: [[{ teacher: [0] }], [{ teacher: [1] }], [{ teacher: [2] }], [{ teacher: [0, 1] }, [78.6, 91.9]]],
  },
  "table-teachers": {
    ...GAIT3D_TABLE_BASE,
    note: `${TWO_TEACHERS_NOTE} The paper ranks the ensemble first, the mean of the losses second, and a single teacher last.`,
    rows: [
      [{ teacher: [0] }, [63.3]],
      [{ teacher: [1] }],
      [{ teacher: [0, 1], "loss.combine": "mean" }],
      [{ teacher: [0, 1], "loss.combine": "ensemble" }, ENSEMBLE_METRICS],
    ],
  },
  "table-terms": {
    ...GAIT3D_TABLE_BASE,
    note: `${ONE_TEACHER_NOTE} The paper finds that the two losses are complementary.`,
    rows: [[{ method: "decision" }], [{ method: "boundary" }], [{}, [63.3]]],
  },
  "table-forms": {
    ...GAIT3D_TABLE_BASE,
    note: `${ONE_TEACHER_NOTE} The paper finds the boundary loss more stable than embedding regression.`,
    rows: [
      [{}, [63.3]],
      [{ "loss.boundaryForm": "mse" }],
      ...["mse", "dkd", "swap", "substitute"].map((form) => [{ "loss.decisionForm": form }] as const),
    ],
  },
  "table-deepgait": {
    recipe: "gait3d",
    note: "not available. The paper finds that DeepGaitV2-22 as the teacher improves DeepGaitV2-14.",
    metrics: [],
    rows: [[{ model: "deepgaitv2-14" }]],
  },
};
