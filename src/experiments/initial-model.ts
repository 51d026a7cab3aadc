import { getPredictionOutput, type ModelCard } from "../core/card.js";
import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { countElements, isSameShape } from "../core/ndarray.js";
import { readStateDict } from "../formats/state-dict.js";
import { type Graph, listNodes, type Node } from "../graph/graph.js";
import { initialWeights } from "../graph/weights.js";
import { CUSTOM_ARCHITECTURE, type Model, type NamedModel } from "../models/model-file.js";
import { getProvenance, resolveModelFile } from "../models/model-paths.js";
import { adaptInputChannels } from "../models/transfer.js";
import { isModulePath, loadUserFunction } from "../platform/user-modules.js";
import { buildGraph } from "../tasks/model-loading.js";
import type { ResolvedRecipe } from "../train/recipe.js";
import type { Task } from "../train/task.js";

async function createUntrainedModel(card: ModelCard, { model, seed }: ResolvedRecipe, init?: Model): Promise<Model> {
  const initializeModel = (graph: Graph, architecture: string): Model => ({
    card: { ...card, architecture },
    graph,
    weights: initialWeights(graph, seed),
  });
  if (model === init?.card.architecture && model === CUSTOM_ARCHITECTURE) return initializeModel(init.graph, model);
  if (!isModulePath(model)) return initializeModel(buildGraph({ ...card, architecture: model }), model);
  const buildCustomGraph = await loadUserFunction<(card: ModelCard) => Graph>(model);
  const graph = buildCustomGraph(card);
  const outputName = getPredictionOutput(card);
  if (!graph?.[outputName]?.op) {
    throw new UserError(`${model}: its function must return a graph with the output "${outputName}".`);
  }
  return initializeModel(graph, CUSTOM_ARCHITECTURE);
}

/** Returns `model` with the weights from the image classifier at `path` that match in key and shape. */
async function loadBackboneWeights(model: Model, path: string, notify: JobEventListener): Promise<Model> {
  const checkpoint = await readStateDict(await resolveModelFile(path, notify));
  const backboneWeights = adaptInputChannels(checkpoint.weights, model);
  const keys = Object.keys(model.weights);
  const matchingKeys = keys.filter(
    (key) => key in backboneWeights && isSameShape(backboneWeights[key].shape, model.weights[key].shape),
  );
  const coverage = `--init ${path} has ${matchingKeys.length} of the ${keys.length} weights of ${model.card.architecture}`;
  if (matchingKeys.length < keys.length / 2) throw new UserError(`${coverage}, so it is not that model's backbone.`);
  // A complete model may use another normalization or other joints, which only `import` determines.
  if (matchingKeys.length === keys.length) throw new UserError(`${coverage}. Run \`lissom import\` on it first.`);
  notify(
    createNoteEvent(
      `${matchingKeys.length} of the ${keys.length} weights are loaded from ${path}, and the others are initialized randomly.`,
    ),
  );
  return {
    ...model,
    weights: { ...model.weights, ...Object.fromEntries(matchingKeys.map((key) => [key, backboneWeights[key]])) },
    card: { ...model.card, pretrained: getProvenance(path) },
  };
}

function assertBatchNormHasVariance({ graph, card }: Model, { batch, accumulate = 1 }: ResolvedRecipe): void {
  const microbatchSize = Math.floor(batch / accumulate);
  const normalizesOneValue = ({ op, shape }: Node): boolean =>
    op === "batchNorm" && microbatchSize * countElements(shape.slice(2)) === 1;
  if (!listNodes(graph).some(normalizesOneValue)) return;
  throw new UserError(
    `At this input size, a batch norm of ${card.architecture} has one value per sample, so --batch (${batch}) is too small. Use --batch ${2 * accumulate} or more.`,
  );
}

/** Creates the student at step 0. `init` is the model that the recipe's `init` names, unless that is a bare backbone. */
export async function createInitialModel(
  task: Task,
  card: ModelCard,
  recipe: ResolvedRecipe,
  init: NamedModel | undefined,
  notify: JobEventListener,
): Promise<Model> {
  const extendedModel = init && task.extendModel?.(init, card, recipe);
  if (extendedModel) return extendedModel;
  const model = await createUntrainedModel(card, recipe, init);
  assertBatchNormHasVariance(model, recipe);
  if (!init) return recipe.init ? loadBackboneWeights(model, recipe.init, notify) : model;
  return { ...model, weights: task.warmStart(model, init), card: { ...model.card, pretrained: init.card.pretrained } };
}
