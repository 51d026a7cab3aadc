import { IMAGENET_NORMALIZATION, type PoseCard } from "../../core/card.js";
import { rethrowWithHint } from "../../core/errors.js";
import type { JobEventListener } from "../../core/events.js";
import type { Size } from "../../core/geometry.js";
import { fetchFromHub } from "../../platform/hub.js";
import { SKELETONS, type Skeleton, toCardSkeleton } from "../../runtime/pose/skeleton.js";
import type { DataContext } from "../../train/data-module.js";
import { computeDefaultStepCount, type ResolvedRecipe, selectByDevice } from "../../train/recipe.js";
import { computeDefaultSigma } from "./models/head.js";
import type { PoseRecipe } from "./recipes.js";

export type ResolvedPoseRecipe = ResolvedRecipe<PoseRecipe> & { size: Size };

/** The default student, which is small enough for browsers and edge devices. */
export const EDGE_MODEL = "mobilenetv2";
const IMAGENET_WEIGHTS = "hf:timm/mobilenetv2_100.ra_in1k";

/** At `edgeInputSize`, `EDGE_MODEL` runs at a camera's frame rate in a browser. Other models use `inputSize`. */
export const POSE_DEFAULTS = {
  cpu: { edgeInputSize: 128, inputSize: 128, batch: 16, epochs: 30, minSteps: 2000, maxSteps: 10_000 },
  gpu: { edgeInputSize: 160, inputSize: 256, batch: 32, epochs: 100, minSteps: 2000, maxSteps: 100_000 },
};

/** Whether `model` defaults to its teacher's input size. A large input would reduce the frame rate of `EDGE_MODEL`. */
export function inheritsTeacherSize(model = EDGE_MODEL): boolean {
  return model !== EDGE_MODEL;
}

/** Downloads the default initial weights and returns their name. A failure is an error: random weights score much lower. */
async function fetchImageNetWeights(notify: JobEventListener): Promise<string> {
  const hint = `Pass a local copy with --init, or pass --model ${EDGE_MODEL} to start from random weights.`;
  await fetchFromHub(IMAGENET_WEIGHTS, notify).catch(rethrowWithHint(`The ImageNet checkpoint of ${EDGE_MODEL}`, hint));
  return IMAGENET_WEIGHTS;
}

/** Returns the recipe's size, else that of the initial model, else that of the first teacher, else the default. */
export function resolvePoseInputSize(recipe: PoseRecipe, { init, teachers, device }: DataContext<PoseCard>): Size {
  const { edgeInputSize, inputSize } = selectByDevice(POSE_DEFAULTS, device);
  const { model = init?.card.architecture ?? EDGE_MODEL } = recipe;
  const defaultSize = model === EDGE_MODEL ? edgeInputSize : inputSize;
  const referenceModel = init ?? (inheritsTeacherSize(model) ? teachers.at(0) : undefined);
  const { width, height } = recipe.size ?? referenceModel?.card.input ?? { width: defaultSize, height: defaultSize };
  return { width, height };
}

export async function applyPoseDefaults(
  recipe: PoseRecipe,
  trainingSampleCount: number,
  context: DataContext<PoseCard>,
): Promise<ResolvedPoseRecipe> {
  const { init, device, notify } = context;
  const defaults = selectByDevice(POSE_DEFAULTS, device);
  const { model = init?.card.architecture ?? EDGE_MODEL, batch = defaults.batch } = recipe;
  const steps = recipe.steps ?? computeDefaultStepCount(defaults, trainingSampleCount, batch);
  // A saved recipe always has `model`, so resuming a run never changes its initial weights.
  const defaultInit = recipe.model || recipe.init ? {} : { init: await fetchImageNetWeights(notify) };
  const size = resolvePoseInputSize(recipe, context);
  return { ...recipe, ...defaultInit, model, size, batch, steps, legacyConventions: recipe.legacyConventions ?? false };
}

/** Returns the standard deviation, in heatmap pixels, and the peak value of the target Gaussians. */
export function computeGaussianParams(inputSize: Size, config: PoseRecipe["target"]): { sigma: number; peak: number } {
  const { sigma = computeDefaultSigma(inputSize), normalized } = config;
  return { sigma, peak: normalized ? 1 / (2 * Math.PI * sigma ** 2) : 1 };
}

export function createPoseCard(
  recipe: ResolvedPoseRecipe,
  skeleton: Skeleton,
  { init }: DataContext<PoseCard>,
): PoseCard {
  const input = { ...(init?.card.input ?? IMAGENET_NORMALIZATION), ...recipe.size };
  const { peak } = computeGaussianParams(input, recipe.target);
  return {
    task: "pose",
    architecture: recipe.model,
    input,
    skeleton: toCardSkeleton(skeleton, recipe.legacyConventions),
    peak,
    ...(recipe.target.sigma && { sigma: recipe.target.sigma }),
    ...(recipe.target.subpixel && { codec: "subpixel" }),
  };
}

/** Creates the card of a model in the standard MPII configuration, for benchmarks. */
export function createMpiiCard(architecture: string): PoseCard {
  const input = { width: 256, height: 256, ...IMAGENET_NORMALIZATION };
  return { task: "pose", architecture, input, skeleton: SKELETONS.mpii };
}
