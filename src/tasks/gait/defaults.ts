import type { GaitCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import { range } from "../../core/math.js";
import { CUSTOM_ARCHITECTURE } from "../../models/model-file.js";
import { isModulePath } from "../../platform/user-modules.js";
import { GAIT_INPUT_SIZE } from "../../runtime/gait/silhouettes.js";
import type { DataContext } from "../../train/data-module.js";
import { computeDefaultStepCount, type ResolvedRecipe, selectByDevice } from "../../train/recipe.js";
import type { Modality } from "./datasets/dataset.js";
import { getModelModality } from "./models/registry.js";
import type { GaitRecipe } from "./recipes.js";

/** The default student needs under 1 GMAC for 30 frames, and trains in minutes on a CPU. */
export const GAIT_DEFAULTS = {
  cpu: {
    model: "gaitenergy-w16",
    subjectsPerBatch: 8,
    frames: 4,
    teacherFrames: 12,
    epochs: 50,
    minSteps: 1000,
    maxSteps: 5000,
  },
  gpu: {
    model: "gaitbase-w8",
    subjectsPerBatch: 16,
    frames: 30,
    teacherFrames: 0,
    epochs: 200,
    minSteps: 2000,
    maxSteps: 60_000,
  },
};

/** A model that averages its frames first costs no more on a longer clip, and needs one that covers a gait cycle. */
const MIN_ENERGY_CLIP_FRAMES = 16;

type ResolvedGaitRecipe = ResolvedRecipe<GaitRecipe> & { frames: number };

/** Creates a model's card. Its input has the size of OpenGait's 64 × 44 frames, unless it is given another. */
export function createGaitCard(
  architecture: string,
  classCount: number,
  frameCount = 30,
  modality: Modality = getModelModality(architecture),
  { width, height }: Size = GAIT_INPUT_SIZE,
): GaitCard {
  return {
    task: "gait",
    architecture,
    input: { width, height, frames: frameCount, modality },
    classes: classCount,
  };
}

/** The triplet loss requires each micro-batch to contain all `walksEach` sequences of at least two subjects. */
function assertBalancedBatchSize(batchSize: number, { walksEach, accumulate = 1 }: GaitRecipe): void {
  if (batchSize % walksEach !== 0 || batchSize < 2 * walksEach) {
    throw new UserError(
      `--batch (${batchSize}) must be a multiple of walksEach (${walksEach}), the number of sequences per subject, ` +
        `and at least ${2 * walksEach}. Change --batch, or pass --set walksEach=N.`,
    );
  }
  if (batchSize % (accumulate * walksEach) !== 0 || batchSize < 2 * accumulate * walksEach) {
    throw new UserError(
      `The number of subjects per batch (${batchSize / walksEach}) must be a multiple of --accumulate (${accumulate}) ` +
        `and at least ${2 * accumulate}, because triplets are mined within each micro-batch. ` +
        "Change --batch or --accumulate.",
    );
  }
}

/** Returns the length of the teachers' cached clip, or 0 if they see the student's clips. */
export function getTeacherFrameCount({ teacherFrames }: GaitRecipe): number {
  return typeof teacherFrames === "number" ? teacherFrames : 0;
}

/** `bank` and an int8 teacher are other ways to save the teachers' time, which apply to the student's clips. */
function resolveTeacherFrames(recipe: GaitRecipe, defaultFrameCount: number): number | undefined {
  const { teacherFrames, bank, teacherPrecision } = recipe;
  const conflictingOption = bank ? "--bank" : teacherPrecision === "int8" && "--teacher-precision int8";
  if (teacherFrames === "auto") return conflictingOption ? 0 : defaultFrameCount;
  if (teacherFrames && conflictingOption) {
    throw new UserError(`teacherFrames (${teacherFrames}) conflicts with ${conflictingOption}. Remove one of them.`);
  }
  return teacherFrames;
}

/** Resolves the model, clip length, batch size and step count. The two counts are those of the training split. */
export function applyGaitDefaults(
  recipe: GaitRecipe,
  subjectCount: number,
  sequenceCount: number,
  context: DataContext<GaitCard>,
): ResolvedGaitRecipe {
  const defaults = selectByDevice(GAIT_DEFAULTS, context.device);
  const model = recipe.model ?? context.init?.card.architecture ?? defaults.model;
  const frames =
    recipe.frames ?? Math.max(defaults.frames, model.startsWith("gaitenergy") ? MIN_ENERGY_CLIP_FRAMES : 0);
  const batch = recipe.batch ?? recipe.walksEach * Math.min(defaults.subjectsPerBatch, subjectCount);
  assertBalancedBatchSize(batch, recipe);
  const steps = recipe.steps ?? computeDefaultStepCount(defaults, sequenceCount, batch);
  const teacherFrames = resolveTeacherFrames(
    recipe,
    defaults.teacherFrames && Math.max(defaults.teacherFrames, recipe.frames ?? 0),
  );
  return { ...recipe, model, frames, teacherFrames, batch, steps };
}

/** Resolves the student's input modality. With no named architecture, it is that of the initial model (`--init`). */
export function resolveStudentModality(model: string | undefined, initialCard: GaitCard | undefined): Modality {
  if (model === undefined || model === CUSTOM_ARCHITECTURE) return initialCard?.input.modality ?? "silhouette";
  return isModulePath(model) ? "silhouette" : getModelModality(model);
}

/** Resolves the modality to load: it includes skeletons if the student or any teacher requires them. */
export function resolveLoaderModality(studentModality: Modality, teachers: readonly { card: GaitCard }[]): Modality {
  const teacherModalities = teachers.map(({ card }) => card.input.modality);
  return teacherModalities.find((modality) => modality !== "silhouette") ?? studentModality;
}

/**
 * Maps each student class to the teacher's class index of the same subject. Returns undefined if the teacher lacks one.
 * A teacher without subject IDs is assumed to index the training subjects in sorted order, as OpenGait does.
 */
export function findTeacherClassIndices(teacher: GaitCard, student: GaitCard): number[] | undefined {
  const { people: subjects, classes: classCount } = student;
  if (!subjects) return teacher.classes === classCount ? range(classCount) : undefined;
  const candidateOrders = [subjects.train, [...subjects.train, ...subjects.validation].sort()];
  const teacherSubjectIds =
    teacher.people?.train ?? candidateOrders.find(({ length }) => length === teacher.classes) ?? [];
  const classIndexBySubject = new Map(teacherSubjectIds.map((subjectId, index) => [subjectId, index]));
  const classIndices = subjects.train.flatMap((subjectId) => classIndexBySubject.get(subjectId) ?? []);
  return classIndices.length === classCount ? classIndices : undefined;
}
