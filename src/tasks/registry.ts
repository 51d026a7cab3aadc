import type * as z from "zod";
import type { TaskName } from "../core/card.js";
import { getRegistryEntry } from "../core/errors.js";
import type { Metrics } from "../core/metrics.js";
import type { Recipe } from "../train/recipe.js";
import type { Task } from "../train/task.js";
import { ACTION_SPEC } from "./action/spec.js";
import { GAIT_SPEC } from "./gait/spec.js";
import { POSE_SPEC } from "./pose/spec.js";
import type { TaskOptionFields, TaskSpec } from "./spec.js";

/** The task registry. The public option and result types of the commands are derived from its type. */
export const TASK_SPECS = {
  pose: POSE_SPEC,
  gait: GAIT_SPEC,
  action: ACTION_SPEC,
} satisfies { [Name in TaskName]: TaskSpec & { readonly name: Name } };

export type TaskSpecs = typeof TASK_SPECS;

/** The recipe values that each task accepts. */
export type RecipeInputs = { [Name in TaskName]: z.input<TaskSpecs[Name]["recipeSpec"]["schema"]> };

/** The type of one result of `predict`, by task. */
export type Predictions = { [Name in TaskName]: Awaited<ReturnType<TaskSpecs[Name]["predict"]>>[number] };

/** Throws a `UserError` if there is no task called `name`. */
export function getTaskSpec(name: string): TaskSpec {
  return getRegistryEntry<TaskSpec>(TASK_SPECS, name, "task");
}

export function listTaskSpecs(): TaskSpec[] {
  return Object.values(TASK_SPECS);
}

/** Loads the training code of a task, and with it libtorch. */
export async function loadTask(name: TaskName): Promise<Task> {
  const implementation = await getTaskSpec(name).load();
  return { ...implementation, getPrimaryMetric: (metrics) => getPrimaryMetric(name, metrics) };
}

/** Returns the name of the entry of `metrics` that ranks models. A run without labels reports only `agreement`. */
export function getPrimaryMetric(task: TaskName, metrics: Metrics): string {
  return Object.keys(metrics).join() === "agreement" ? "agreement" : getTaskSpec(task).getPrimaryMetric(metrics);
}

type Intersection<Union> = (Union extends unknown ? (member: Union) => void : never) extends (all: infer All) => void
  ? All
  : never;

export type MergedOptionFields<Group extends keyof TaskOptionFields> = Intersection<
  TaskSpecs[TaskName]["optionFields"][Group]
>;

/** Merges one group of option fields over all tasks, for a command whose task is unknown until its model is opened. */
export function mergeOptionFields<Group extends keyof TaskOptionFields>(group: Group): MergedOptionFields<Group> {
  return Object.assign({}, ...listTaskSpecs().map(({ optionFields }) => optionFields[group]));
}

/** Unlabelled data requires a teacher, so a recipe that has `unlabelled` but no `teacher` gets the default model. */
export function applyDefaultTeacher(recipe: Recipe): Recipe {
  const { defaultModel } = getTaskSpec(recipe.task);
  const needsTeacher = recipe.unlabelled && recipe.teacher.length === 0;
  return defaultModel && needsTeacher ? { ...recipe, teacher: [defaultModel] } : recipe;
}
