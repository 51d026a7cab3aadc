import type { ActionCard, KeypointInput } from "../../core/card.js";
import { rethrowWithHint, UserError } from "../../core/errors.js";
import { fetchFromHub } from "../../platform/hub.js";
import { assertSkeletonMatches } from "../../runtime/action/keypoints.js";
import type { DataContext } from "../../train/data-module.js";
import { TSM_MOBILENET } from "./models/registry.js";
import { PoseModelPool } from "./pose-models.js";
import { type ActionRecipe, selectsKeypoints } from "./recipes.js";

const IMAGENET_WEIGHTS = "hf:timm/mobilenetv2_100.ra_in1k";

export type PoseSourceSpec = Pick<KeypointInput, "skeleton" | "poseModel">;

/** A `DataContext` with what `openActionContext` resolves before the dataset is read. */
export interface ActionContext extends DataContext<ActionCard> {
  /** Present if the student takes keypoints. */
  readonly poseSource?: PoseSourceSpec;
  /** The initial weights of a student whose recipe has neither `model` nor `init`. */
  readonly defaultInit?: string;
}

/** Creates the pool that has the pose models of a run's student and teachers. */
export function createRunPoseModels(recipe: ActionRecipe, context: DataContext<ActionCard>): PoseModelPool {
  const actionModelPaths = [...context.teachers, context.init ?? []].flat().map(({ path }) => path);
  return new PoseModelPool({ ...context, fallbackPath: recipe.poseModel, actionModelPaths });
}

/** The default pose model is that of the initial model, or else of the first keypoint teacher. */
async function resolvePoseSource(
  recipe: ActionRecipe,
  { init, teachers }: DataContext<ActionCard>,
  poseModels: PoseModelPool,
): Promise<PoseSourceSpec> {
  const initInput = init?.card.input.stream === "keypoints" ? init.card.input : undefined;
  const knownInput = initInput ?? teachers.map(({ card }) => card.input).find((input) => input.stream === "keypoints");
  const poseModel = await (recipe.poseModel
    ? poseModels.open(recipe.poseModel)
    : knownInput && poseModels.resolve(knownInput));
  if (!poseModel) throw new UserError("--stream keypoints requires a pose model. Pass one with --pose-model.");
  const { path: source, card, fingerprint } = poseModel;
  if (initInput) assertSkeletonMatches(initInput, card, source);
  return { skeleton: (initInput ?? card).skeleton, poseModel: { source, fingerprint } };
}

/** Opens the pose models and downloads the initial weights that the defaults of `recipe` depend on. */
export async function openActionContext(
  recipe: ActionRecipe,
  context: DataContext<ActionCard>,
  poseModels: PoseModelPool,
): Promise<ActionContext> {
  const { init, teachers, notify } = context;
  await poseModels.resolveAll(teachers.map(({ card }) => card));
  if (selectsKeypoints(recipe) || (!recipe.stream && init?.card.input.stream === "keypoints")) {
    return { ...context, poseSource: await resolvePoseSource(recipe, context, poseModels) };
  }
  // The control of a comparison has no teacher, and keeps the `poseModel` of its students.
  if (recipe.poseModel && teachers.length > 0 && teachers.every(({ card }) => card.input.stream !== "keypoints")) {
    throw new UserError(
      "--pose-model has no effect, because neither the student nor a teacher takes keypoints. Remove it.",
    );
  }
  // A saved recipe always has `model`, so resuming a run never changes its initial weights.
  if (recipe.model || recipe.init || recipe.stream === "flow") return context;
  const hint = `Pass a local copy with --init, or pass --model ${TSM_MOBILENET} to start from random weights.`;
  await fetchFromHub(IMAGENET_WEIGHTS, notify).catch(
    rethrowWithHint(`The ImageNet checkpoint of ${TSM_MOBILENET}`, hint),
  );
  return { ...context, defaultInit: IMAGENET_WEIGHTS };
}
