// Everything that lets runs saved by earlier releases resume.

import { type Checkpoint, computeRunFingerprints, type RunFingerprints, UNLABELLED_DATA_KEY } from "./checkpoint.js";
import type { DataModule } from "./data-module.js";
import type { Recipe, ResolvedRecipe } from "./recipe.js";

/**
 * An action recipe without `groupNamesakes` or `readFirst` predates those keys, and keeps the split and the eager
 * validation that it started with. `skipUnreadable` takes effect only in a run that validates its clips lazily.
 * One without `strictAnnotations` keeps ignoring the table columns that it ignored.
 * A pose recipe without `legacyConventions` keeps its flip indices, joint names and teacher inputs.
 */
function migrateTaskKeys(savedRecipe: Recipe, skipUnreadable: boolean): Recipe {
  if (savedRecipe.task === "pose") return { legacyConventions: true, ...savedRecipe };
  if (savedRecipe.task !== "action") return savedRecipe;
  const recipe = { groupNamesakes: false, strictAnnotations: false, ...savedRecipe };
  if (recipe.readFirst !== false) return { ...recipe, readFirst: true };
  return { ...recipe, skipUnreadable: skipUnreadable || recipe.skipUnreadable };
}

/** A recipe without `splitVersion` keeps its automatic splits, and the files and unlabelled samples that it read. */
export function migrateSavedRecipe(savedRecipe: Recipe, skipUnreadable = false): Recipe {
  const recipe = migrateTaskKeys(savedRecipe, skipUnreadable);
  return recipe.splitVersion ? recipe : { ...recipe, splitVersion: 1, legacyFiles: true };
}

/**
 * Some saved controls have fingerprints that cover the unlabelled data of the students beside them. Returns the
 * fingerprints to compare such a `checkpoint` with, or undefined for any other.
 */
export function findLegacyControlFingerprints(
  dataModule: DataModule,
  recipe: ResolvedRecipe,
  checkpoint?: Checkpoint,
): RunFingerprints | undefined {
  const isLegacyControl = recipe.teacher.length === 0 && checkpoint?.pins[UNLABELLED_DATA_KEY];
  return isLegacyControl ? computeRunFingerprints(dataModule, recipe, []) : undefined;
}
