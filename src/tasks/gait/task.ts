import type { GaitCard } from "../../core/card.js";
import { mapValues } from "../../core/collections.js";
import { UserError } from "../../core/errors.js";
import { MODALITY_CHANNELS } from "../../core/input-spec.js";
import { range } from "../../core/math.js";
import { createLabelArray, createNoiseArray, isSameShape } from "../../core/ndarray.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { Model, NamedModel } from "../../models/model-file.js";
import { createBenchmarkRecipe } from "../../train/benchmark.js";
import { describeInitMismatch } from "../../train/warm-start.js";
import type { TaskImplementation } from "../spec.js";
import { openGaitDataModule } from "./data-module.js";
import { createGaitCard, findTeacherClassIndices, getTeacherFrameCount } from "./defaults.js";
import { createGaitObjective } from "./losses.js";
import { GAIT_RECIPE_SPEC, type GaitRecipe } from "./recipes.js";
import { createGaitAdapter, createGaitInt8Checks, preprocessClips } from "./teacher.js";
import { GAIT_UNLABELLED } from "./unlabelled.js";

const CLASSIFIER_KEY_PATTERN = /^(BNNecks|Head1)\.fc_bin$/;

/**
 * Copies every weight of `init` that has the same key and shape in `model`, which is how SwinGait is initialized from
 * DeepGaitV2. The classifier is copied only if both models have the same subjects in the same order.
 */
export function warmStartGaitModel(model: Model<GaitCard>, init: NamedModel<GaitCard>): NamedArrays {
  const hasSameSubjects = findTeacherClassIndices(init.card, model.card)?.every(
    (initIndex, index) => initIndex === index,
  );
  const hasSameShape = (key: string): boolean =>
    key in init.weights && isSameShape(init.weights[key].shape, model.weights[key].shape);
  const [firstKey] = Object.keys(model.weights);
  if (!hasSameShape(firstKey)) throw new UserError(`${describeInitMismatch(model, init)}.`);
  const shouldCopy = (key: string): boolean =>
    hasSameShape(key) && (hasSameSubjects || !CLASSIFIER_KEY_PATTERN.test(key));
  return mapValues(model.weights, (value, key) => (shouldCopy(key) ? init.weights[key] : value));
}

export const GAIT_TASK: TaskImplementation<GaitRecipe, GaitCard> = {
  openDataModule: openGaitDataModule,
  warmStart: warmStartGaitModel,
  createAdapter: createGaitAdapter,
  prepareBatch: (batch, _recipe, { input }) => ({ ...batch, input: preprocessClips(batch.frames, input) }),
  // Feature maps must come from the student's clips, but embeddings and logits describe the whole sequence.
  listCachedOutputs: (recipe) => (getTeacherFrameCount(recipe) > 0 ? ["embeddings", "logits"] : []),
  createCachedOutputTransform: () => ({
    selectCachedViews: ({ frames, teacherFrames = frames }) => ({ frames: teacherFrames }),
    transformOutputs: (outputs) => outputs,
  }),
  createInt8Checks: ({ recipe }) => (recipe.unlabelled && recipe.data.length === 0 ? [] : createGaitInt8Checks()),

  createLabelObjective: createGaitObjective,
  unlabelled: GAIT_UNLABELLED,
  findClassOrder: findTeacherClassIndices,
  toClassScores: (cosines, { loss }) => cosines.mul(loss.scale),
  onnxTeacherMethod: "boundary",
  methods: {
    gaitkd: createGaitObjective,
    decision: (context) => createGaitObjective(context, { boundary: 0 }),
    boundary: (context) => createGaitObjective(context, { decision: 0 }),
  },

  getBenchmarkConfig(device) {
    const student = createGaitCard("gaitbase", 3000);
    const teacher = createGaitCard("deepgaitv2-22", 3000);
    const recipe = createBenchmarkRecipe<GaitRecipe>(GAIT_RECIPE_SPEC, "gait3d", student, device === "cpu" ? 4 : 128);
    return { recipe: { ...recipe, optimizer: { ...recipe.optimizer, lr: 1e-3 } }, student, teacher };
  },

  createRandomBatch({ input: { frames, height, width, modality } }, batchSize) {
    const shape = [batchSize, frames, height, width, MODALITY_CHANNELS[modality]];
    const sequencesPerSubject = batchSize > 4 ? 4 : 2;
    const labels = range(batchSize).map((index) => Math.floor(index / sequencesPerSubject));
    return { frames: createNoiseArray(shape), labels: createLabelArray(labels) };
  },
};
