import type { ActionCard, ClipInput, PixelClipInput } from "../../core/card.js";
import { formatTruncatedList, UserError } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { arePlaceholderNames } from "../../core/names.js";
import { DEFAULT_FRAME_RATE } from "../../runtime/action/clips.js";
import { KEYPOINT_NORMALIZATION } from "../../runtime/action/keypoints.js";
import {
  computeDefaultStepCount,
  type DefaultRunLength,
  type ResolvedRecipe,
  selectByDevice,
} from "../../train/recipe.js";
import type { ActionContext, PoseSourceSpec } from "./context.js";
import { getModelNormalization, isEdgeNet, TSM_MOBILENET } from "./models/registry.js";
import type { ActionRecipe } from "./recipes.js";

type PixelStream = Exclude<ClipInput["stream"], "keypoints">;

export type ClipOptions = Pick<ActionRecipe, "size" | "shortSide" | "frameRate" | "frames" | "stride" | "sampling"> & {
  readonly stream?: PixelStream;
};

/** The clip geometry of I3D and of the LGKD paper. */
const PUBLISHED_CLIP = { width: 224, shortSide: 256, frames: 64, stride: 1 };

/** Resolves the input of the model `architecture` from `options`, taking missing values from `defaults`. */
export function resolveClipInput(
  architecture: string,
  options: ClipOptions,
  defaults: Partial<PixelClipInput> & typeof PUBLISHED_CLIP,
): PixelClipInput {
  const cropSize = options.size?.width ?? defaults.width;
  const shortSide = options.shortSide ?? Math.round((cropSize * defaults.shortSide) / defaults.width);
  if (shortSide < cropSize) {
    throw new UserError(
      `shortSide (${shortSide}) must be at least the crop size (${cropSize}). Increase shortSide, or reduce size.`,
    );
  }
  const stream = options.stream ?? defaults.stream ?? "rgb";
  // A model initialized from another keeps its normalization, which the architecture "custom" does not determine.
  const { channels, mean, std } = {
    ...getModelNormalization(architecture, stream),
    ...(defaults.stream === stream && defaults),
  };
  return {
    width: cropSize,
    height: cropSize,
    channels,
    mean,
    std,
    stream,
    frameRate: options.frameRate ?? defaults.frameRate ?? DEFAULT_FRAME_RATE,
    shortSide,
    frames: options.frames ?? defaults.frames,
    stride: options.stride ?? defaults.stride,
    sampling: options.sampling ?? defaults.sampling ?? "consecutive",
  };
}

export function createActionCard(
  architecture: string,
  classes: readonly string[],
  options: ClipOptions = {},
): ActionCard {
  return { task: "action", architecture, classes, input: resolveClipInput(architecture, options, PUBLISHED_CLIP) };
}

const SMALL_CLIP = { width: 64, shortSide: 73, frames: 16, stride: 2 };

/**
 * Defaults by device type, for models that train from random weights on pixels. `model` is the default for optical flow,
 * and needs under 1 GMAC on `edgeClip`. Architectures other than EdgeNet use `clip`.
 */
export const ACTION_DEFAULTS = {
  cpu: {
    model: "edgenet-w16",
    edgeClip: SMALL_CLIP,
    clip: SMALL_CLIP,
    batch: 16,
    epochs: 30,
    minSteps: 300,
    maxSteps: 3000,
  },
  gpu: {
    model: "edgenet-w24",
    edgeClip: { ...SMALL_CLIP, width: 112, shortSide: 128 },
    clip: PUBLISHED_CLIP,
    batch: 12,
    epochs: 100,
    minSteps: 1000,
    maxSteps: 160_000,
  },
};

/** Defaults of the RGB model, which starts from ImageNet weights and so needs fewer frames and steps. */
export const PRETRAINED_DEFAULTS = {
  cpu: {
    clip: { width: 96, shortSide: 110, frames: 4, stride: 12 },
    batch: 16,
    epochs: 10,
    minSteps: 150,
    maxSteps: 3000,
  },
  gpu: {
    clip: { width: 128, shortSide: 146, frames: 8, stride: 6 },
    batch: 16,
    epochs: 30,
    minSteps: 300,
    maxSteps: 50_000,
  },
};

/** Defaults of the keypoint stream, on any device. */
const KEYPOINT_DEFAULTS = {
  model: "tcn",
  clip: { frameRate: 6, frames: 18, stride: 1, sampling: "consecutive" },
  augment: { speed: 1.4, rotation: 15, stretch: 1.4, jointDropChance: 0.1 },
  batch: 32,
  epochs: 50,
  minSteps: 400,
  maxSteps: 50_000,
} as const;

/** Patterns of the sides and directions that a horizontal flip exchanges, in several languages. */
const SIDE_PATTERNS = [
  /(?<!c)left|(?<!b|f|w|up|copy|out)right|clockwise|\b(l|r|lh|rh|ltr|rtl|cw|ccw)\b|\b(east|west)(wards?|bound)?\b/,
  /izquierd|derech|esquerd|direit|gauche|droite|sinistr[ao]|destr[ao]\b|\blink(s|e[mnrs]?)\b|\brecht(s|e[mnrs]?)\b/,
  /лев[аоыу]|прав[аоыу]|左|右|时针|時針|時計回|왼|오른/,
];

function hasSideName(className: string): boolean {
  const spacedName = className.normalize().replace(/(?<=\p{Ll})(?=\p{Lu})|[_\d]/gu, " ");
  return SIDE_PATTERNS.some((pattern) => pattern.test(spacedName.toLowerCase()));
}

const DEFAULT_MIRROR_CHANCE = 0.5;

/** Returns the default probability of a horizontal flip. It is 0, with a note, if a flip may change a clip's class. */
function selectMirrorChance(classes: readonly string[], notify: JobEventListener): number {
  const sidedClasses = classes.filter(hasSideName);
  if (sidedClasses.length === 0 && !arePlaceholderNames(classes)) return DEFAULT_MIRROR_CHANCE;
  const reason =
    sidedClasses.length > 0
      ? `it would change the class of ${formatTruncatedList(sidedClasses)}`
      : "the class names do not show whether it changes a clip's class";
  const fix = `To enable it, pass --set augment.mirrorChance=${DEFAULT_MIRROR_CHANCE}.`;
  notify(createNoteEvent(`Horizontal flip is disabled: ${reason}. ${fix}`));
  return 0;
}

/** The defaults that depend on the stream and the architecture. */
interface ModelDefaults extends DefaultRunLength {
  readonly model: string;
  readonly input: ClipInput;
  readonly batch: number;
  readonly augment?: Partial<ActionRecipe["augment"]>;
}

function getKeypointDefaults(recipe: ActionRecipe, { init }: ActionContext, poseSource: PoseSourceSpec): ModelDefaults {
  if (recipe.size || recipe.shortSide)
    throw new UserError(
      "size and shortSide do not apply to --stream keypoints, whose pose model has its own size. Remove them.",
    );
  const clip = init?.card.input.stream === "keypoints" ? init.card.input : KEYPOINT_DEFAULTS.clip;
  const { frameRate = clip.frameRate, frames = clip.frames, stride = clip.stride, sampling = clip.sampling } = recipe;
  const size = { width: poseSource.skeleton.joints.length, height: 1 };
  return {
    ...KEYPOINT_DEFAULTS,
    model: recipe.model ?? init?.card.architecture ?? KEYPOINT_DEFAULTS.model,
    input: {
      ...size,
      ...KEYPOINT_NORMALIZATION,
      stream: "keypoints",
      frameRate,
      frames,
      stride,
      sampling,
      ...poseSource,
    },
  };
}

function getPixelDefaults(recipe: ActionRecipe, { init, device }: ActionContext): ModelDefaults {
  const stream = recipe.stream as PixelStream | undefined;
  const { edgeClip, model: flowModel, ...scratchDefaults } = selectByDevice(ACTION_DEFAULTS, device);
  const { model = init?.card.architecture ?? (stream === "flow" ? flowModel : TSM_MOBILENET) } = recipe;
  const defaults = model === TSM_MOBILENET ? selectByDevice(PRETRAINED_DEFAULTS, device) : scratchDefaults;
  const initInput = init?.card.input.stream === "keypoints" ? undefined : init?.card.input;
  const clip = initInput ?? (isEdgeNet(model) ? edgeClip : defaults.clip);
  return { ...defaults, model, input: resolveClipInput(model, { ...recipe, stream }, clip) };
}

/** A pose can be flipped only if its skeleton has flip indices. */
function resolveMirrorChance(
  { augment: { mirrorChance } }: ActionRecipe,
  classes: readonly string[],
  { poseSource, notify }: ActionContext,
): number {
  if (poseSource?.skeleton.mirror !== null) return mirrorChance ?? selectMirrorChance(classes, notify);
  const reason = `the skeleton of ${poseSource.poseModel.source} has no left and right pairs`;
  if (mirrorChance) throw new UserError(`augment.mirrorChance is ${mirrorChance}, but ${reason}. Set it to 0.`);
  if (mirrorChance === undefined) notify(createNoteEvent(`Horizontal flip is disabled: ${reason}.`));
  return 0;
}

/** Returns the recipe with every default filled in, and the model input that it specifies. */
export function applyActionDefaults(
  recipe: ActionRecipe,
  sampleCount: number,
  classes: readonly string[],
  context: ActionContext,
): [ResolvedRecipe<ActionRecipe>, ClipInput] {
  const { poseSource, defaultInit } = context;
  const defaults = poseSource ? getKeypointDefaults(recipe, context, poseSource) : getPixelDefaults(recipe, context);
  const { model, input } = defaults;
  const { batch = defaults.batch, groupNamesakes = true, strictAnnotations = true } = recipe;
  const steps = recipe.steps ?? computeDefaultStepCount(defaults, sampleCount, batch);
  const { width, height, stream, shortSide, frameRate, frames, stride, sampling } = input;
  const source = poseSource ? { poseModel: poseSource.poseModel.source } : { size: { width, height }, shortSide };
  const geometry = { ...source, stream, frameRate, frames, stride, sampling };
  const augment = {
    ...defaults.augment,
    ...recipe.augment,
    mirrorChance: resolveMirrorChance(recipe, classes, context),
  };
  const resolvedValues = { strictAnnotations, augment, model, batch, steps, groupNamesakes, ...geometry };
  return [{ ...recipe, ...(defaultInit && { init: defaultInit }), ...resolvedValues }, input];
}
