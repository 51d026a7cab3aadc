import { normalizePixels } from "../../backend/predictor.js";
import type { ActionCard } from "../../core/card.js";
import { range } from "../../core/math.js";
import { createLabelArray, createNoiseArray } from "../../core/ndarray.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { Model, NamedModel } from "../../models/model-file.js";
import { adaptInputChannels } from "../../models/transfer.js";
import { createBenchmarkRecipe } from "../../train/benchmark.js";
import { remapHeadWeights } from "../../train/warm-start.js";
import type { TaskImplementation } from "../spec.js";
import { openActionDataModule } from "./data-module.js";
import { findClassIndices, findTeacherClassIndices } from "./datasets/class-names.js";
import { createActionCard } from "./defaults.js";
import { createActionObjective, createLabelObjective } from "./losses.js";
import { CLASSIFIER_KEY } from "./models/head.js";
import { ACTION_RECIPE_SPEC, type ActionRecipe } from "./recipes.js";
import { createActionAdapter, createActionInt8Checks } from "./teacher.js";
import { ACTION_UNLABELLED } from "./unlabelled.js";

/** Returns the weights of `init` with its classifier reordered by class name. New classes keep the weights of `model`. */
export function warmStartActionModel(model: Model<ActionCard>, init: NamedModel<ActionCard>): NamedArrays {
  const classIndices = findClassIndices(model.card.classes, init.card.classes);
  const adaptedInit = { ...init, weights: adaptInputChannels(init.weights, model) };
  return remapHeadWeights(model, adaptedInit, classIndices, (key) => (key.startsWith(CLASSIFIER_KEY) ? 0 : undefined));
}

export const ACTION_TASK: TaskImplementation<ActionRecipe, ActionCard> = {
  openDataModule: openActionDataModule,
  warmStart: warmStartActionModel,
  createAdapter: createActionAdapter,
  prepareBatch: (batch, _recipe, { input }) => ({ ...batch, input: normalizePixels(batch.clips, input) }),
  createInt8Checks: ({ student, teacher }) =>
    findTeacherClassIndices(teacher, student) ? createActionInt8Checks() : [],

  createLabelObjective,
  unlabelled: ACTION_UNLABELLED,
  findClassOrder: findTeacherClassIndices,
  onnxTeacherMethod: "kd",
  methods: {
    lgkd: createActionObjective,
    sample: (context) => createActionObjective(context, { beta: 0 }),
    class: (context) => createActionObjective(context, { alpha: 0 }),
    feature: (context) => createActionObjective(context, { beta: 0, weights: "uniform" }),
  },

  getBenchmarkConfig(device) {
    const classes = range(101).map(String);
    const student = createActionCard("top-i3d", classes);
    const teacher = createActionCard("i3d", classes);
    const recipe = createBenchmarkRecipe<ActionRecipe>(
      ACTION_RECIPE_SPEC,
      "ucf101",
      student,
      device === "cpu" ? 1 : 12,
    );
    return { recipe, student, teacher };
  },

  createRandomBatch: ({ input: { frames, height, width, mean }, classes }, batchSize) => ({
    clips: createNoiseArray([batchSize, frames, height, width, mean.length]),
    labels: createLabelArray(range(batchSize).map((index) => index % classes.length)),
  }),
};
