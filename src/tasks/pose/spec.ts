import * as z from "zod";
import type { PoseCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { createNoiseArray } from "../../core/ndarray.js";
import { DEFAULT_POSE_MODEL } from "../../models/model-paths.js";
import type { ExportedModel } from "../../runtime/session.js";
import { imageSize } from "../../train/recipe.js";
import type { EvaluationRequest, ParsedOptions, TaskSpec } from "../spec.js";
import { inheritsTeacherSize } from "./defaults.js";
import { KEYPOINT_UNITS, KEYPOINT_VALUES } from "./import/keypoint-nodes.js";
import { buildPoseModel, listPoseModelNames } from "./models/registry.js";
import {
  flipTestFields,
  type PosePredictionRequest,
  predictFields,
  validatePredictionRequest,
} from "./predict/options.js";
import {
  categoryOptionSchema,
  POSE_RECIPE_SPEC,
  POSE_TABLES,
  type PoseRecipe,
  skeletonOptionSchema,
} from "./recipes.js";

const evaluateFields = {
  ...flipTestFields,
  /** Pose: a COCO file of detected boxes, to crop by instead of the ground-truth boxes. */
  boxes: z.string().optional(),
};

const importFields = {
  size: imageSize.optional(),
  channels: z.enum(["rgb", "bgr"]).optional(),
  skeleton: skeletonOptionSchema.optional(),
  udp: z.boolean().optional(),
  category: categoryOptionSchema.optional(),
};

const coordinateOutputFields = {
  /** Pose: the role of each value that the file outputs for one keypoint, in order. */
  keypointValues: z.array(z.enum(KEYPOINT_VALUES)).optional(),
  keypointUnits: z.enum(KEYPOINT_UNITS).optional(),
};

const scoreSchema = z.strictObject({
  data: z.string(),
  predictions: z.string(),
  category: categoryOptionSchema.optional(),
});

/** Throws if the flip test is explicitly requested for a model whose left/right joint pairs are unknown. */
function assertFlipSupported({ skeleton }: PoseCard, { model, flip }: { model: string; flip?: boolean }): void {
  if (flip && !skeleton.mirror) {
    throw new UserError(`--flip requires left/right joint pairs, but ${model} has none. Remove --flip.`);
  }
}

const BENCHMARK_FRAME_SIZE = { width: 640, height: 480 };
const BENCHMARK_PERSON_BOX = { x: 240, y: 60, width: 160, height: 360 };

/** Creates a step that runs the whole tracking pipeline, from a camera's RGBA frame to one person's keypoints. */
async function createOnnxBenchmarkStep(model: ExportedModel<PoseCard>): Promise<() => Promise<unknown>> {
  const { NODE_PLATFORM } = await import("../../runtime/node/platform.js");
  const { PoseModel } = await import("../../runtime/pose/model.js");
  const { width, height } = BENCHMARK_FRAME_SIZE;
  const frame = { width, height, data: createNoiseArray([height, width, 4]).data };
  const tracker = new PoseModel(model, NODE_PLATFORM).track();
  return () => tracker.next(frame, performance.now() / 1000, [BENCHMARK_PERSON_BOX]);
}

export const POSE_SPEC = {
  name: "pose",
  recipeSpec: POSE_RECIPE_SPEC,
  publishedTables: POSE_TABLES,
  modelNames: listPoseModelNames(),
  defaultModel: DEFAULT_POSE_MODEL,
  // It depends on the dataset's protocol, which lists it first: AP, PCKh, PCK, or the metric of a custom split.
  getPrimaryMetric: (metrics) => Object.keys(metrics)[0],
  // Heatmaps are sparse, so they tolerate a larger relative error than embeddings or logits.
  maxInt8RelativeError: 0.15,
  optionFields: {
    dataset: {
      skeleton: skeletonOptionSchema.optional(),
      joints: skeletonOptionSchema.optional(),
      category: categoryOptionSchema.optional(),
    },
    evaluate: evaluateFields,
    predict: predictFields,
    importCheckpoint: { ...importFields, origin: z.enum(["fpd", "pytorch-pose", "mmpose"]).optional() },
    importOnnx: { ...importFields, ...coordinateOutputFields },
  },

  importer: {
    commonInputSizes: ["256", "128", "256x192", "192", "384x288", "384", "128x96", "64"],
    describeCheckpoint: async (...args) => (await import("./import/checkpoint.js")).describePoseCheckpoint(...args),
    describePublishedCheckpoint: async (...args) =>
      (await import("./import/checkpoint.js")).describePublishedPoseCheckpoint(...args),
    describeOnnx: async (...args) => (await import("./import/onnx.js")).describePoseOnnx(...args),
    async describeTransformersModel(weights, readConfig, options, path) {
      const { describeVitPose, isVitPose } = await import("./import/vitpose.js");
      return isVitPose(weights) ? describeVitPose(weights, await readConfig(), path, options) : undefined;
    },
  },

  scorer: {
    optionsSchema: scoreSchema,
    needsLibtorch: false,
    async score({ data, predictions, category }: z.output<typeof scoreSchema>, notify) {
      const { scorePosePredictions } = await import("./score.js");
      return scorePosePredictions(data, predictions, { category, notify });
    },
  },

  buildGraph: ({ architecture, skeleton, input }) => buildPoseModel(architecture, skeleton.joints.length, input),
  load: async () => (await import("./task.js")).POSE_TASK,
  loadDemo: async (steps) => (await import("./demo/script.js")).createPoseDemo(steps),
  checkDataset: async (recipe, notify) => (await import("./validation.js")).checkPoseDataset(recipe, notify),
  checkUnlabelled: async (...args) => (await import("./unlabelled-check.js")).checkUnlabelledPoses(...args),

  async evaluate(predictor, request: EvaluationRequest & ParsedOptions<typeof evaluateFields>, { hardware, notify }) {
    assertFlipSupported(predictor.card, request);
    const { evaluatePoseModel } = await import("./evaluate.js");
    return evaluatePoseModel(predictor, request, { hardware, notify, flip: request.flip ?? true });
  },

  async predict(predictor, request: PosePredictionRequest, context) {
    assertFlipSupported(predictor.card, request);
    const { predictPoseInputs } = await import("./predict/predict-job.js");
    return predictPoseInputs(predictor, request, context);
  },

  async removePartialPredictions({ inputs, draw }: PosePredictionRequest) {
    if (draw) await (await import("./predict/predict-job.js")).removePartialOverlays(inputs, draw);
  },

  validatePredictionRequest,
  inheritsTeacherInputSize: ({ size, model }) => !size && inheritsTeacherSize(model),
  createOnnxBenchmarkStep,
} as const satisfies TaskSpec<PoseRecipe, PoseCard>;
