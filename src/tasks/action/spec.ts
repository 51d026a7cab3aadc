import * as z from "zod";
import type { ActionCard, Predictor } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { isHubName } from "../../platform/hub.js";
import { isOnnxPath } from "../../runtime/onnx-file.js";
import { fraction, pathList, positiveInteger } from "../../train/recipe.js";
import type { EvaluationRequest, ParsedOptions, PredictionRequest, PredictorContext, TaskSpec } from "../spec.js";
import { buildActionModel, KEYPOINT_MODEL_NAMES, listActionModelNames } from "./models/registry.js";
import type { Ensemble, EnsembleMember } from "./predict.js";
import { ACTION_RECIPE_SPEC, ACTION_TABLES, type ActionRecipe, datasetFields, squareSizeSchema } from "./recipes.js";

const ensembleFields = {
  /** Action: additional models, such as an optical flow model, whose predictions are averaged with the first model's. */
  fuse: pathList.optional(),
  fusion: z.enum(["probabilities", "logits"]).optional(),
};

const poseModelFields = {
  /** Action: the pose model of a keypoint model. The default is the one that it was trained with. */
  poseModel: z.string().min(1).optional(),
};

const predictFields = {
  ...ensembleFields,
  ...poseModelFields,
  /** Action: the top probability below which a window is unknown. The default is the model's. */
  threshold: fraction.optional(),
};

const importFields = {
  classes: z.union([z.string(), z.array(z.string())]).optional(),
  size: squareSizeSchema.optional(),
  frames: positiveInteger.optional(),
  stride: positiveInteger.optional(),
};

const scoreSchema = z.strictObject({ data: z.string(), predictions: z.string(), ...datasetFields });

type EnsembleOptions = ParsedOptions<typeof predictFields>;

async function loadEnsemble(
  firstPredictor: Predictor<ActionCard>,
  { model, fuse = [], fusion, threshold, poseModel }: EnsembleOptions & { readonly model: string },
  context: PredictorContext,
): Promise<Ensemble> {
  const members: EnsembleMember[] = [{ ...firstPredictor, path: model }];
  for (const path of fuse) {
    const predictor = await context.loadPredictor(path);
    const { card } = predictor;
    if (card.task !== "action") {
      throw new UserError(`--fuse ${path} is a ${card.task} model, but only action models can be fused.`);
    }
    members.push({ ...predictor, card, path });
  }
  const cards = members.map(({ card }) => card);
  if (poseModel && cards.every(({ input }) => input.stream !== "keypoints")) {
    throw new UserError(`--pose-model does not apply to ${model}, which takes ${cards[0].input.stream}. Remove it.`);
  }
  const { PoseModelPool } = await import("./pose-models.js");
  const poseModels = new PoseModelPool({ ...context, overridePath: poseModel, actionModelPaths: [model, ...fuse] });
  await poseModels.resolveAll(cards);
  return { members, fusion, threshold, poseModels };
}

export const ACTION_SPEC = {
  name: "action",
  recipeSpec: ACTION_RECIPE_SPEC,
  publishedTables: ACTION_TABLES,
  modelNames: [...KEYPOINT_MODEL_NAMES, ...listActionModelNames()],
  getPrimaryMetric: () => "top1",
  maxInt8RelativeError: 0.05,
  optionFields: {
    dataset: { ...datasetFields, ...poseModelFields },
    evaluate: ensembleFields,
    predict: predictFields,
    importCheckpoint: importFields,
    importOnnx: { ...importFields, channels: z.enum(["rgb", "bgr"]).optional() },
  },

  importer: {
    commonInputSizes: ["224", "256", "160", "128", "112", "96", "64"],
    describeCheckpoint: async (...args) => (await import("./import.js")).describeActionCheckpoint(...args),
    describePublishedCheckpoint: async (checkpoint, path) =>
      (await import("./import.js")).describePublishedActionCheckpoint(checkpoint, path),
    describeOnnx: async (...args) => (await import("./import.js")).readActionOnnx(...args),
  },

  scorer: {
    optionsSchema: scoreSchema,
    needsLibtorch: false,
    async score({ data, predictions, ...datasetOptions }: z.output<typeof scoreSchema>, notify) {
      const { scoreActionPredictions } = await import("./evaluate.js");
      return scoreActionPredictions({ data: [data], ...datasetOptions }, predictions, notify);
    },
  },

  buildGraph: ({ architecture, classes, input }) => buildActionModel(architecture, classes.length, input),
  load: async () => (await import("./task.js")).ACTION_TASK,
  loadDemo: async () => (await import("./demo/script.js")).ACTION_DEMO,
  checkDataset: async (...args) => (await import("./validation.js")).checkActionDataset(...args),

  async evaluate(predictor, request: EvaluationRequest & EnsembleOptions, context) {
    const { evaluateActionModel } = await import("./evaluate.js");
    return evaluateActionModel(await loadEnsemble(predictor, request, context), request, context);
  },

  async predict(predictor, request: PredictionRequest & EnsembleOptions, context) {
    const { predictActions } = await import("./predict.js");
    return predictActions(await loadEnsemble(predictor, request, context), request.inputs, context);
  },

  backboneTask: "pose",
  // Optical flow is computed with tensors, and so are the keypoints of a pose model that is not an ONNX file.
  recipeNeedsLibtorch: ({ stream, poseModel }) =>
    stream === "flow" || (poseModel !== undefined && !isOnnxPath(poseModel)),
  inputNeedsLibtorch: ({ input }) =>
    input.stream === "keypoints"
      ? isHubName(input.poseModel.source) && !isOnnxPath(input.poseModel.source)
      : input.stream === "flow",
} as const satisfies TaskSpec<ActionRecipe, ActionCard>;
