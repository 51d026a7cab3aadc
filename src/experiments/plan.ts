import { dirname, parse } from "node:path";
import { isDeepStrictEqual } from "node:util";
import type { TaskName } from "../core/card.js";
import { getRegistryEntry, UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import type { Metrics } from "../core/metrics.js";
import { isPathLike } from "../formats/files.js";
import { isOnnxModel } from "../models/model-file.js";
import { assertSourcesExist } from "../models/model-paths.js";
import { openTeacher, tryOpenModel } from "../tasks/model-loading.js";
import {
  expandDottedKey,
  getDottedValue,
  mergeConfig,
  type RawConfig,
  resolveRecipe,
} from "../tasks/recipe-resolution.js";
import { applyDefaultTeacher, getTaskSpec, listTaskSpecs } from "../tasks/registry.js";
import type { PublishedTable } from "../tasks/spec.js";
import type { Recipe } from "../train/recipe.js";
import { getRunFiles } from "../train/run-directory.js";

/** One arm of a comparison: a recipe that is trained once for each seed. plan.json stores these keys. */
export interface Arm {
  readonly name: string;
  readonly recipe: Recipe;
  /** The name of this arm's control. It is absent if the arm is itself a control. */
  readonly control?: string;
  readonly published?: Metrics;
}

/** The content of plan.json. */
export interface ComparisonPlan {
  /** The number of seeds. */
  readonly seeds: number;
  readonly arms: readonly Arm[];
  /** Present if the arms are the rows of a published table. */
  readonly table?: { readonly source: string; readonly note: string; readonly teacher?: Metrics };
}

/** One point of a sweep, or one row of a published table. */
interface Variant {
  /** Recipe overrides by dotted key, such as "loss.alpha". */
  readonly overrides: RawConfig;
  readonly published?: Metrics;
  readonly publishedControl?: Metrics;
}

const SWEEP_KEY_ALIASES: Record<string, string> = { alpha: "loss.alpha", beta: "loss.beta", lr: "optimizer.lr" };

/**
 * Sweeping one of these keys would evaluate the arms on different test data, or time them on different devices.
 * `minutes` limits the whole comparison.
 */
const UNSWEEPABLE_KEYS = [
  ...["task", "data", "holdOut", "splitVersion", "seed", "device", "minutes"],
  ...listTaskSpecs().flatMap((spec) => [...Object.keys(spec.optionFields.dataset), ...(spec.testSplitKeys ?? [])]),
];

/** Returns the Cartesian product of the values in `sweep`. */
export function expandSweep(sweep: Readonly<Record<string, readonly unknown[]>>): Variant[] {
  let variants: Variant[] = [{ overrides: {} }];
  for (const [key, values] of Object.entries(sweep)) {
    if (UNSWEEPABLE_KEYS.includes(key.split(".")[0])) {
      throw new UserError(`"${key}" cannot be swept: all models of a comparison must have the same value.`);
    }
    variants = variants.flatMap(({ overrides }) =>
      values.map((value) => ({ overrides: { ...overrides, [SWEEP_KEY_ALIASES[key] ?? key]: value } })),
    );
  }
  return variants;
}

/** Returns the file name of `path` without its extension or, for the model of a run, the name of the run directory. */
export function getShortName(path: string): string {
  return getRunFiles(dirname(path)).model === path ? parse(dirname(path)).base : parse(path).name;
}

function formatOverrideValue(value: unknown): string {
  if (Array.isArray(value)) return value.map(formatOverrideValue).join("+");
  if (typeof value !== "string") return JSON.stringify(value);
  return isPathLike(value) ? getShortName(value) : value;
}

/** Formats `overrides` as the name of an arm, such as "kd temperature=2". */
function formatOverrides(overrides: RawConfig): string {
  return Object.entries(overrides)
    .map(([key, value]) => (key === "method" ? "" : `${key.split(".").at(-1)}=`) + formatOverrideValue(value))
    .join(" ");
}

/** Returns the first of "name", "name 2", "name 3"… that is not in `usedNames`. */
export function makeUniqueName(name: string, usedNames: readonly string[]): string {
  let uniqueName = name;
  for (let suffix = 2; usedNames.includes(uniqueName); suffix++) uniqueName = `${name} ${suffix}`;
  return uniqueName;
}

/** Returns the recipe that `train` would run: `recipe` with all of its `distillationKeys` reset to their defaults. */
function createControlRecipe(recipe: Recipe, distillationKeys: readonly string[]): Recipe {
  const defaults = getTaskSpec(recipe.task).recipeSpec.schema.parse({});
  const { distill, bank, ...otherValues } = recipe;
  return distillationKeys.reduce<RawConfig>(
    (config, key) => mergeConfig(config, expandDottedKey(key, getDottedValue(defaults, key))),
    otherValues,
  ) as Recipe;
}

/** Sets the input `size` that the student would inherit from its first teacher, so that its control has the same size. */
async function applyTeacherInputSize(recipe: Recipe, notify: JobEventListener): Promise<Recipe> {
  const { task, init } = recipe;
  const teacherPath = recipe.teacher.at(0);
  if (!teacherPath || !getTaskSpec(task).inheritsTeacherInputSize?.(recipe)) return recipe;
  await assertSourcesExist(init ? [teacherPath, init] : [teacherPath]);
  // The input size of an initial model takes precedence, and the control has the same initial model.
  if (init && (await tryOpenModel(init, notify))) return recipe;
  const teacher = await openTeacher(task, teacherPath, notify);
  if (isOnnxModel(teacher)) await teacher.predictor.dispose();
  const { width, height } = teacher.card.input;
  return { ...recipe, size: { width, height } } as Recipe;
}

/** Plans one student for each of `variants`. Students whose control recipes are equal share one control. */
export async function planArms(
  task: TaskName,
  baseRecipe: string | undefined,
  sharedOverrides: RawConfig,
  variants: readonly Variant[],
  notify: JobEventListener = () => {},
): Promise<Arm[]> {
  const { recipeSpec } = getTaskSpec(task);
  const distillationKeys = ["teacher", "method", "distill", "bank", ...recipeSpec.distillationKeys];
  const isDistillationKey = (key: string): boolean =>
    distillationKeys.some((prefix) => `${key}.`.startsWith(`${prefix}.`));
  const arms: Arm[] = [];
  function addArm(name: string, fields: Omit<Arm, "name">): Arm {
    const usedNames = arms.map((existingArm) => existingArm.name);
    const arm = { name: makeUniqueName(name, usedNames), ...fields };
    arms.push(arm);
    return arm;
  }
  for (const { overrides, published, publishedControl } of variants) {
    const entries = Object.entries(overrides);
    const config = entries.reduce((merged, entry) => mergeConfig(merged, expandDottedKey(...entry)), sharedOverrides);
    const resolvedRecipe = applyDefaultTeacher(await resolveRecipe(task, baseRecipe, config));
    const recipe = await applyTeacherInputSize(resolvedRecipe, notify);
    const controlRecipe = createControlRecipe(recipe, distillationKeys);
    const controlOverrides = Object.fromEntries(entries.filter(([key]) => !isDistillationKey(key)));
    const controlName = `control ${formatOverrides(controlOverrides)}`.trim();
    const control =
      arms.find((arm) => isDeepStrictEqual(arm.recipe, controlRecipe)) ??
      addArm(controlName, { recipe: controlRecipe, published: publishedControl });
    addArm(formatOverrides({ method: recipe.method, ...overrides }), { recipe, control: control.name, published });
  }
  return arms;
}

/** Returns the published table called `recipeName`, or undefined if that is a preset or a path. */
export function findTable(task: TaskName, recipeName: string | undefined): PublishedTable | undefined {
  const { recipeSpec, publishedTables } = getTaskSpec(task);
  if (!recipeName || isPathLike(recipeName)) return undefined;
  // An unknown name throws here, so that the suggestion can be either a preset or a table.
  getRegistryEntry({ ...recipeSpec.presets, ...publishedTables }, recipeName, `${task} recipe`);
  return publishedTables[recipeName];
}

/** Plans the arms that reproduce the rows of `table`, each with its published scores. */
export async function planTable(
  task: TaskName,
  table: PublishedTable,
  sharedOverrides: RawConfig,
  notify?: JobEventListener,
): Promise<Omit<ComparisonPlan, "seeds">> {
  const { recipe, source = "the paper's", rows } = table;
  const note = `In this table, ${source} scores are ${table.note}`;
  const { teacher: teacherPaths } = await resolveRecipe(task, recipe, sharedOverrides);
  const teacherCount = 1 + Math.max(...rows.flatMap(([{ teacher = [0] }]) => teacher));
  if (teacherPaths.length !== teacherCount) {
    const expected = teacherCount === 1 ? "one --teacher" : `--teacher ${teacherCount} times, in that order`;
    throw new UserError(`${note} Pass ${expected}.`);
  }
  const toMetrics = (scores: readonly number[] = []): Metrics | undefined =>
    scores.length > 0 ? Object.fromEntries(scores.map((score, index) => [table.metrics[index], score])) : undefined;
  const variants = rows.map(([{ teacher, ...overrides }, studentScores, controlScores = table.control]) => ({
    overrides: { ...overrides, ...(teacher && { teacher: teacher.map((index) => teacherPaths[index]) }) },
    published: toMetrics(studentScores),
    publishedControl: toMetrics(controlScores),
  }));
  return {
    arms: await planArms(task, recipe, sharedOverrides, variants, notify),
    table: { source, note, teacher: toMetrics(table.teacher) },
  };
}
