import { basename, sep } from "node:path";
import type { PoseCard } from "../../core/card.js";
import { compareNatural } from "../../core/collections.js";
import { range } from "../../core/math.js";
import { selectStableHoldout } from "../../data/holdout.js";
import type { SampleIdentity } from "../../data/sample-identity.js";
import { computeHoldoutCount } from "../../data/splits.js";
import { fingerprint } from "../../formats/fingerprint.js";
import type { Person } from "./datasets/dataset.js";
import { computePersonDigest } from "./identities.js";

/** The holdout record in a model card. Its `samples` identify the dataset even after images are added or removed. */
export type PoseHoldout = NonNullable<PoseCard["heldOut"]>;

const HOLDOUT_DIGEST_COUNT = 16;

function listDatasetDigests(people: readonly Person[]): string[] {
  return people.map(computePersonDigest).sort().slice(0, HOLDOUT_DIGEST_COUNT);
}

/** Split version 1: holds out the `fraction` of the images whose names have the lowest digests. */
export function createLegacyHoldoutRecord(people: readonly Person[], fraction: number): PoseHoldout {
  const nameDigests = [...new Set(people.map(({ image }) => fingerprint([basename(image)])))].sort();
  const upTo = nameDigests[computeHoldoutCount(nameDigests.length, fraction) - 1] ?? "";
  return { samples: listDatasetDigests(people), upTo };
}

/** Returns "c.jpg", "b/c.jpg" and "a/b/c.jpg" for a/b/c.jpg. */
function listPathSuffixes(path: string): string[] {
  const components = path.split(sep);
  return range(components.length).map((index) => components.slice(-1 - index).join("/"));
}

/** Names each of `images` by the shortest suffix of its path that no other has, so that the dataset can be moved. */
function createUniqueNames(images: readonly string[]): Map<string, string> {
  const namesakes = Map.groupBy(images, (image) => basename(image));
  const names = new Map<string, string>();
  for (const paths of namesakes.values()) {
    const occurrences = Map.groupBy(paths.flatMap(listPathSuffixes), (suffix) => suffix);
    const isUnique = (suffix: string): boolean => occurrences.get(suffix)?.length === 1;
    for (const path of paths) names.set(path, listPathSuffixes(path).find(isUnique) ?? path);
  }
  return names;
}

/**
 * Holds out about `fraction` of the images, and keeps near-duplicates and the frames of one video together. If all
 * images are one such group, it holds out the last ones, which in a video have the fewest neighbors in training.
 */
export function createHoldoutRecord(
  people: readonly Person[],
  fraction: number,
  getIdentity: (person: Person) => SampleIdentity,
): PoseHoldout {
  const samples = listDatasetDigests(people);
  if (fraction === 0) return { samples, upTo: "", images: [] };
  const names = createUniqueNames([...new Set(people.map(({ image }) => image))]);
  const images = [...Map.groupBy(people, ({ image }) => image)]
    .sort(([first], [second]) => compareNatural(first, second))
    .map(([image, instances]) => ({ name: names.get(image) as string, identities: instances.map(getIdentity) }));
  const groupedHoldout = selectStableHoldout(images, fraction, {
    getName: ({ name, identities }) => identities[0].source ?? name,
    listIdentities: ({ identities }) => identities,
  });
  const holdout =
    groupedHoldout.length > 0
      ? groupedHoldout
      : images.slice(images.length - computeHoldoutCount(images.length, fraction));
  return { samples, upTo: "", images: holdout.map(({ name }) => fingerprint([name])) };
}

/** Returns a predicate that tests whether the run with this holdout record held out an image. */
export function createHoldoutPredicate({ upTo, images }: PoseHoldout): (image: string) => boolean {
  if (!images) return (image) => fingerprint([basename(image)]) <= upTo;
  const nameDigests = new Set(images);
  return (image) =>
    nameDigests.size > 0 && listPathSuffixes(image).some((name) => nameDigests.has(fingerprint([name])));
}

/** Returns whether `people` include the data that a holdout record was created from. */
export function matchesHoldoutRecord(people: readonly Person[], { samples }: PoseHoldout): boolean {
  return people.some((person) => samples.includes(computePersonDigest(person)));
}
