import { normalizePixels } from "../../backend/predictor.js";
import type { PoseCard } from "../../core/card.js";
import { range } from "../../core/math.js";
import { createNoiseArray } from "../../core/ndarray.js";
import { Random } from "../../core/random.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { Model, NamedModel } from "../../models/model-file.js";
import { findJointIndices } from "../../runtime/pose/skeleton.js";
import { createBenchmarkRecipe } from "../../train/benchmark.js";
import { remapHeadWeights } from "../../train/warm-start.js";
import type { TaskImplementation } from "../spec.js";
import { openPoseDataModule } from "./data-module.js";
import { createMpiiCard } from "./defaults.js";
import { extendPoseModel } from "./extension/model.js";
import { createKeypointReader } from "./keypoint-cache.js";
import { getPixelsKey } from "./loader.js";
import { createGaussianTargets, createPoseObjective } from "./losses.js";
import { POSE_RECIPE_SPEC, type PoseRecipe } from "./recipes.js";
import { createHeatmapWarp, createPoseAdapter, createPoseInt8Checks } from "./teacher.js";
import { toLabelArrays } from "./transforms.js";
import { POSE_UNLABELLED } from "./unlabelled.js";

/** Returns the axis of the weight `key` that has one entry for each joint, if there is one. */
function getJointAxis(key: string): number | undefined {
  if (/^(score\.\d+|head\.conv|final_layer)\./.test(key)) return 0;
  return /^score_\.\d+\.weight$/.test(key) ? 1 : undefined;
}

/** Returns the weights of `init` with its heads reordered by joint name. New joints keep the weights of `model`. */
export function warmStartPoseModel(model: Model<PoseCard>, init: NamedModel<PoseCard>): NamedArrays {
  const jointIndices = findJointIndices(model.card.skeleton.joints, init.card.skeleton.joints);
  return remapHeadWeights(model, init, jointIndices, getJointAxis);
}

export const POSE_TASK: TaskImplementation<PoseRecipe, PoseCard> = {
  openDataModule: openPoseDataModule,
  warmStart: warmStartPoseModel,
  extendModel: (init, card, { extend, seed }) => (extend ? extendPoseModel(init, card, seed) : undefined),
  onnxTeacherMethod: "fpd",
  methods: { fpd: ({ recipe }) => createPoseObjective(recipe.loss) },
  createLabelObjective: ({ recipe }) => createPoseObjective(recipe.loss),
  unlabelled: POSE_UNLABELLED,
  createAdapter: createPoseAdapter,
  createBatchOutputReader: createKeypointReader,
  createCachedOutputTransform: createHeatmapWarp,
  createInt8Checks: ({ student }) => createPoseInt8Checks(student.peak),

  prepareBatch(batch, recipe, card) {
    const { input } = card;
    const targets = createGaussianTargets(batch.joints, batch.labelled, card, recipe.target);
    return { ...batch, ...targets, input: normalizePixels(batch[getPixelsKey(input)], input) };
  },

  getBenchmarkConfig(device) {
    const student = createMpiiCard("hourglass-4x128");
    const teacher = createMpiiCard("hourglass-8x256");
    const recipe = createBenchmarkRecipe<PoseRecipe>(POSE_RECIPE_SPEC, "code-mpii", student, device === "cpu" ? 4 : 32);
    return { recipe, student, teacher };
  },

  createRandomBatch({ input, skeleton }, batchSize) {
    const random = new Random("noise");
    const { width, height } = input;
    const poses = range(batchSize).map(() =>
      skeleton.joints.map(() => ({ x: random.uniform(0, width), y: random.uniform(0, height) })),
    );
    return { [getPixelsKey(input)]: createNoiseArray([batchSize, height, width, 3]), ...toLabelArrays(poses) };
  },
};
