import * as z from "zod";
import type { GaitCard } from "../../core/card.js";
import { imageSize } from "../../train/recipe.js";
import type { ParsedOptions, PredictionRequest, TaskSpec } from "../spec.js";
import { buildGaitModel, listGaitModelNames } from "./models/registry.js";
import { GAIT_RECIPE_SPEC, GAIT_TABLES, type GaitRecipe, protocolFields } from "./recipes.js";

const predictFields = {
  /** Gait: the person segmentation model for video, by path or `hf:` name. Without one, the camera must be fixed. */
  segmenter: z.string().min(1).optional(),
};

const scoreSchema = z
  .strictObject({
    data: z.string(),
    predictions: z.string().optional(),
    /** Scores nearest-neighbor retrieval on gait energy images, instead of `predictions`. */
    baseline: z.literal("energy-image").optional(),
    ...protocolFields,
  })
  .refine(
    ({ predictions, baseline }) => Boolean(predictions) !== Boolean(baseline),
    "expected either --predictions or --baseline, but not both",
  );

export interface GaitPrediction {
  readonly input: string;
  /** One vector for each body part. The distance between two sequences is the mean Euclidean distance of their parts. */
  readonly embedding: readonly (readonly number[])[];
}

export const GAIT_SPEC = {
  name: "gait",
  recipeSpec: GAIT_RECIPE_SPEC,
  publishedTables: GAIT_TABLES,
  modelNames: listGaitModelNames(),
  getPrimaryMetric: () => "rank1",
  maxInt8RelativeError: 0.05,
  optionFields: {
    dataset: protocolFields,
    evaluate: {},
    predict: predictFields,
    importCheckpoint: { size: imageSize.optional() },
    importOnnx: { size: imageSize.optional() },
  },
  testSplitKeys: ["testShare"],
  // Each subject belongs to exactly one split.
  hasDisjointSplitLabels: true,

  importer: {
    describeCheckpoint: async (...args) => (await import("./import.js")).describeGaitCheckpoint(...args),
    describePublishedCheckpoint: async (checkpoint, path) =>
      (await import("./import.js")).describePublishedGaitCheckpoint(checkpoint, path),
    describeOnnx: async (...args) => (await import("./import.js")).readGaitOnnx(...args),
  },

  scorer: {
    optionsSchema: scoreSchema,
    // The distance matrices are computed with tensors.
    needsLibtorch: true,
    async score({ data, predictions, partition, protocol }: z.output<typeof scoreSchema>, notify) {
      const { selectHardware } = await import("../../torch/device.js");
      const { scoreEnergyImages, scoreGaitPredictions } = await import("./evaluate.js");
      const request = { data: [data], partition, protocol };
      const context = { hardware: selectHardware({ device: "auto", precision: "float32" }), notify };
      return predictions ? scoreGaitPredictions(request, predictions, context) : scoreEnergyImages(request, context);
    },
  },

  buildGraph: ({ architecture, classes, input }) => buildGaitModel(architecture, classes, input),
  load: async () => (await import("./task.js")).GAIT_TASK,
  loadDemo: async () => (await import("./demo/script.js")).GAIT_DEMO,
  checkDataset: async (recipe, notify) => (await import("./validation.js")).checkGaitDataset(recipe, notify),
  evaluate: async (...args) => (await import("./evaluate.js")).evaluateGaitModel(...args),

  async predict(
    predictor,
    { inputs, segmenter }: PredictionRequest & ParsedOptions<typeof predictFields>,
    context,
  ): Promise<GaitPrediction[]> {
    const { toPartVectors } = await import("../../runtime/gait/gallery.js");
    const { predictEmbeddings } = await import("./predict/embed.js");
    const { listPredictionPaths } = await import("./predict/inputs.js");
    const paths = await listPredictionPaths(inputs, context.notify);
    const { embeddings, partCount } = await predictEmbeddings(predictor, paths, context, segmenter);
    return paths.map((input, index) => ({ input, embedding: toPartVectors(embeddings[index], partCount) }));
  },
} as const satisfies TaskSpec<GaitRecipe, GaitCard>;
