import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { findJointIndices } from "../../../runtime/pose/skeleton.js";
import { logNote, type ReaderOptions } from "./dataset.js";
import type { AnnotatedSkeleton } from "./skeletons.js";

/** A class of annotated instances: a COCO category, a YOLO class or an annotation tool's label. */
export interface KeypointCategory {
  readonly id: string;
  readonly name: string;
  readonly skeleton: AnnotatedSkeleton;
}

const MAX_LISTED_CATEGORIES = 20;

const normalizeName = (name: string): string => name.trim().normalize().toLowerCase();

function formatCategories(categories: readonly KeypointCategory[]): string {
  const descriptions = categories.map(
    ({ id, name, skeleton }) =>
      `${name} (${id === name ? "" : `id ${id}, `}${skeleton.joints.length} ${skeleton.joints.length === 1 ? "joint" : "joints"})`,
  );
  return formatTruncatedList(descriptions, MAX_LISTED_CATEGORIES);
}

/** Finds the categories named `nameOrId`, in any letter case, or else the one with that id. */
function findCategories<Category extends KeypointCategory>(
  categories: readonly Category[],
  nameOrId: string,
  file: string,
): Category[] {
  const matches = [
    categories.filter(({ name }) => name === nameOrId),
    categories.filter(({ name }) => normalizeName(name) === normalizeName(nameOrId)),
    categories.filter(({ id }) => id === nameOrId),
  ].find((candidates) => candidates.length > 0);
  if (matches) return matches;
  throw new UserError(
    `${file}: has no keypoint annotations of the category "${nameOrId}". ` +
      `Pass --category with one of ${formatCategories(categories)}.`,
  );
}

/** Finds the only one of `groups` whose joints a model, a prediction file or `--skeleton` identifies. */
function findExpectedGroup<Category extends KeypointCategory>(
  groups: readonly Category[][],
  { skeleton, jointCount = skeleton?.joints.length }: ReaderOptions,
): Category[] | undefined {
  const hasExpectedCount = ([first]: Category[]): boolean => first.skeleton.joints.length === jointCount;
  const hasExpectedNames = ([first]: Category[]): boolean =>
    !findJointIndices(first.skeleton.joints, skeleton?.joints ?? []).includes(-1);
  const namedGroups = groups.filter(hasExpectedNames);
  const candidates = [namedGroups.filter(hasExpectedCount), namedGroups, groups.filter(hasExpectedCount)];
  return candidates.find((matches) => matches.length === 1)?.[0];
}

/** Selects the categories to read as one class, which all have the same joints, and logs those that are not read. */
export function selectCategories<Category extends KeypointCategory>(
  categories: readonly Category[],
  options: ReaderOptions,
  file: string,
): Category[] {
  const candidates =
    options.category === undefined ? categories : findCategories(categories, String(options.category), file);
  const groups = [...Map.groupBy(candidates, ({ skeleton }) => JSON.stringify(skeleton.joints)).values()];
  const selected = groups.length === 1 ? groups[0] : findExpectedGroup(groups, options);
  if (!selected) {
    throw new UserError(
      `${file}: the categories ${formatCategories(candidates)} have different joints, and a model has one skeleton. ` +
        "Pass --category with the name or id of one.",
    );
  }
  const selectedSet = new Set(selected);
  const excluded = categories.filter((category) => !selectedSet.has(category));
  if (excluded.length > 0) {
    logNote(options, `${file}: reading ${formatCategories(selected)}, and not ${formatCategories(excluded)}.`);
  }
  if (selected.length > 1) {
    logNote(options, `${file}: ${formatCategories(selected)} are read as one class. Pass --category to read only one.`);
  }
  return selected;
}
