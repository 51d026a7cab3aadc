import { dirname, resolve } from "node:path";
import type { TaskName } from "../core/card.js";
import { getRegistryEntry, UserError } from "../core/errors.js";
import { validateWithSchema } from "../core/validate.js";
import { isPathLike } from "../formats/files.js";
import { readYaml } from "../formats/text.js";
import { isHubName } from "../platform/hub.js";
import type { Recipe, RecipeSpec } from "../train/recipe.js";
import { getTaskSpec } from "./registry.js";

/** Recipe values before validation. */
export type RawConfig = Record<string, unknown>;

const RUN_LENGTH_KEYS = ["steps", "epochs", "minutes"] as const;

const isRawConfig = (value: unknown): value is RawConfig => value?.constructor === Object;

/** Deeply merges `overrides` into a copy of `base`. Undefined values are ignored. */
export function mergeConfig(base: RawConfig, overrides: RawConfig): RawConfig {
  const mergedEntries = Object.entries(overrides).flatMap(([key, value]) => {
    if (value === undefined) return [];
    return [[key, isRawConfig(value) ? mergeConfig(isRawConfig(base[key]) ? base[key] : {}, value) : value]];
  });
  return { ...base, ...Object.fromEntries(mergedEntries) };
}

/** "loss.alpha", 0.9 → { loss: { alpha: 0.9 } } */
export function expandDottedKey(key: string, value: unknown): RawConfig {
  return key.split(".").reduceRight((child, name) => ({ [name]: child }), value) as RawConfig;
}

export function getDottedValue(config: RawConfig, key: string): unknown {
  return key.split(".").reduce((parent: unknown, name) => (parent as RawConfig)[name], config);
}

/** Returns the paths of the teachers, the `init` model and the pose model. */
export const getSourceModelPaths = ({ teacher, init, poseModel }: Recipe): string[] =>
  [...teacher, init ?? [], poseModel ?? []].flat();

/** Resolves the paths in `config` against `directory`, so that the recipe is independent of the working directory. */
function resolveRecipePaths(config: RawConfig, directory: string, recipeSpec: RecipeSpec): RawConfig {
  function resolvePaths(value: unknown): unknown {
    if (Array.isArray(value)) return value.map(resolvePaths);
    return typeof value === "string" && value !== "" && !isHubName(value) ? resolve(directory, value) : value;
  }
  const nameOrPathKeys = ["model", "method", ...recipeSpec.pathKeys];
  const keysWithPaths = nameOrPathKeys.filter((key) => typeof config[key] === "string" && isPathLike(config[key]));
  const keys = ["data", "unlabelled", "teacher", "init", "partition", ...keysWithPaths];
  return mergeConfig(config, Object.fromEntries(keys.map((key) => [key, resolvePaths(config[key])])));
}

function parseRecipe(recipeSpec: RecipeSpec, config: RawConfig, source: string): Recipe {
  const recipe = validateWithSchema(recipeSpec.schema, config, source);
  const lengthKeys = RUN_LENGTH_KEYS.filter((key) => recipe[key] !== undefined);
  if (lengthKeys.length > 1)
    throw new UserError(`${source}: ${lengthKeys.join(" and ")} each set the run length. Set only one.`);
  const { milestones, name } = recipe.schedule;
  if (milestones.length > 0 && name !== "step") {
    throw new UserError(`${source}: "schedule.milestones" requires "schedule.name" to be step, not ${name}. Set both.`);
  }
  return recipe;
}

/** Reads a YAML or JSON recipe, whose paths are relative to its directory. Without `task`, the file must name one. */
export async function readRecipe(path: string, task?: TaskName): Promise<RawConfig> {
  const config = await readYaml(path);
  if (!isRawConfig(config))
    throw new UserError(`${path}: a recipe must be a mapping of keys to values, such as "steps: 2000".`);
  const { recipeSpec } = getTaskSpec(task ?? String(config.task));
  parseRecipe(recipeSpec, config, path);
  return resolveRecipePaths(config, dirname(path), recipeSpec);
}

/** Applies `overrides` to `base`, which is the name of a preset, the path of a recipe file, or undefined for defaults. */
export async function resolveRecipe(task: TaskName, base: string | undefined, overrides: RawConfig): Promise<Recipe> {
  const { recipeSpec } = getTaskSpec(task);
  let config: RawConfig = {};
  if (base) {
    config = isPathLike(base)
      ? await readRecipe(base, task)
      : { ...getRegistryEntry(recipeSpec.presets, base, `${task} recipe`) };
  }
  // A run length in `overrides` replaces that of `base`, even if it has another unit.
  if (RUN_LENGTH_KEYS.some((key) => overrides[key] !== undefined))
    for (const key of RUN_LENGTH_KEYS) delete config[key];
  config = mergeConfig(config, resolveRecipePaths(overrides, ".", recipeSpec));
  return parseRecipe(recipeSpec, mergeConfig(recipeSpec.getNewRunDefaults?.(config) ?? {}, config), "Options");
}

/** Reads the recipe of a run that is resumed, with `overrides`. It gets none of the defaults of a new run. */
export async function readSavedRecipe(task: TaskName, path: string, overrides: RawConfig): Promise<Recipe> {
  const { recipeSpec } = getTaskSpec(task);
  const config = mergeConfig(await readRecipe(path, task), resolveRecipePaths(overrides, ".", recipeSpec));
  return parseRecipe(recipeSpec, config, "Options");
}
