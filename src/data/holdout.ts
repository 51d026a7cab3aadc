import { compareNatural } from "../core/collections.js";
import { clamp } from "../core/math.js";
import { fingerprint } from "../formats/fingerprint.js";
import { groupBySharedSamples, type SampleIdentity } from "./sample-identity.js";

/** The `splitVersion` of new runs. Version 1 shuffles the groups, and compares files only by their names and bytes. */
export const SPLIT_VERSION = 2;

export function hasLegacySplits({ splitVersion }: { readonly splitVersion?: number }): boolean {
  return splitVersion === 1;
}

/** Maps a group's name to a pseudo-random number in [0, 1), which depends on neither the seed nor the other groups. */
function computeHoldoutScore(name: string): number {
  return Number.parseInt(fingerprint(["holdout ", name]).slice(0, 12), 16) / 16 ** 12;
}

/** The minimum size of a holdout stops growing at this many groups, since a larger one would take trained groups. */
const STABLE_GROUP_COUNT = 10;

function computeMinGroupCount(groupCount: number, fraction: number): number {
  return Math.ceil(fraction * Math.min(groupCount, STABLE_GROUP_COUNT));
}

/** Selects about `fraction` of `names` by the rule of `selectStableHoldout`. Each `splitName` has independent scores. */
export function selectStableSubset(
  names: readonly string[],
  fraction: number,
  splitName: string,
  { minCount, maxCount }: { readonly minCount: number; readonly maxCount: number },
): Set<string> {
  const entries = names
    .map((name) => ({ name, score: computeHoldoutScore(`${splitName} ${name}`) }))
    .sort((first, second) => first.score - second.score);
  const selectedCount = entries.filter(({ score }) => score < fraction).length;
  const count = clamp(Math.max(selectedCount, computeMinGroupCount(names.length, fraction)), minCount, maxCount);
  return new Set(entries.slice(0, count).map(({ name }) => name));
}

export interface HoldoutAccessors<Item> {
  /** Returns a name that does not depend on the location of the dataset. */
  getName(item: Item): string;
  listIdentities(item: Item): readonly SampleIdentity[];
  /** Returns the class of `item`, if each class must be in both splits. */
  getClass?(item: Item): string;
}

/**
 * Holds out about `fraction` of the groups of same samples: those whose score is below `fraction`, and the next ones
 * while a class has too few. Added data therefore never moves a group from training to the holdout, unless the dataset
 * is tiny or the data joins two groups. The holdout has at most half of the items, and never all groups of a class.
 */
export function selectStableHoldout<Item>(
  items: readonly Item[],
  fraction: number,
  { getName, listIdentities, getClass = () => "" }: HoldoutAccessors<Item>,
): Item[] {
  if (fraction === 0) return [];
  const groups = groupBySharedSamples(items, listIdentities).map((members) => {
    const name = members.map(getName).reduce((first, next) => (compareNatural(next, first) < 0 ? next : first));
    return { members, score: computeHoldoutScore(name), classes: [...new Set(members.map(getClass))] };
  });
  const countsByClass = new Map<string, { total: number; heldOut: number }>();
  const getCounts = (name: string): { total: number; heldOut: number } =>
    countsByClass.getOrInsert(name, { total: 0, heldOut: 0 });
  for (const name of groups.flatMap(({ classes }) => classes)) getCounts(name).total++;

  const holdout = new Set<Item>();
  for (const { members, score, classes } of groups.toSorted((first, second) => first.score - second.score)) {
    const classCounts = classes.map(getCounts);
    const isNeeded = classCounts.some(({ total, heldOut }) => heldOut < computeMinGroupCount(total, fraction));
    const wouldEmptyClass = classCounts.some(({ total, heldOut }) => heldOut + 1 === total);
    const isTooLarge = holdout.size + members.length > items.length / 2;
    if ((score >= fraction && !isNeeded) || wouldEmptyClass || isTooLarge) continue;
    for (const counts of classCounts) counts.heldOut++;
    for (const item of members) holdout.add(item);
  }
  return items.filter((item) => holdout.has(item));
}
