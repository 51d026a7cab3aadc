// The one definition of "the same sample", for automatic splits, leak reports, unlabelled data and training records.

import { range } from "../core/math.js";
import { HashIndex } from "./hash-index.js";
import { flipHash, type PerceptualHash } from "./perceptual-hash.js";

/** Two samples count as the same if any one of these fields matches. */
export interface SampleIdentity {
  /** The video, original image or subject that the sample's name or annotation reveals. */
  readonly source?: string;
  /** A digest that only an exact copy has. */
  readonly digest?: string;
  /** The hash of what a model sees: one person's crop, or the motion in a clip or sequence. */
  readonly sampleHash?: PerceptualHash;
  /** The hash of the whole image that contains the sample. */
  readonly imageHash?: PerceptualHash;
}

export type IdentityField = keyof SampleIdentity;

/** The largest Hamming distances that match, of 256 bits. Unrelated samples are about 128 apart. */
const MAX_DISTANCES = {
  /** A person's crop matches that in the adjacent video frames. */
  crop: 40,
  /** A clip matches its re-encodings, but not another performance of its action, which can be as near as 39. */
  motion: 28,
  /** A whole image matches only its resized copies, since all images from a fixed camera are similar. */
  image: 16,
  /** Where the crop's hash finds resized copies, the image's only has to find a copy with other annotations. */
  annotatedImage: 4,
} as const;

function getMaxDistance(field: IdentityField, { sampleHash, imageHash }: SampleIdentity): number {
  if (field === "sampleHash") return imageHash ? MAX_DISTANCES.crop : MAX_DISTANCES.motion;
  return sampleHash ? MAX_DISTANCES.annotatedImage : MAX_DISTANCES.image;
}

const HASH_FIELDS = ["sampleHash", "imageHash"] as const;
const KEY_FIELDS = ["digest", "source"] as const;

interface IdentityMatch {
  /** The position of the matching identity, in order of insertion. */
  readonly position: number;
  readonly field: IdentityField;
}

/** Finds the same samples among up to `capacity` identities, in constant time per query. */
class IdentityIndex {
  readonly #positionsByKey = { digest: new Map<string, number>(), source: new Map<string, number>() };
  readonly #hashIndices = new Map<IdentityField, HashIndex<number>>();
  #size = 0;

  constructor(private readonly capacity: number) {}

  add(identity: SampleIdentity): void {
    const position = this.#size++;
    for (const field of KEY_FIELDS) if (identity[field]) this.#positionsByKey[field].set(identity[field], position);
    for (const field of HASH_FIELDS) {
      if (!identity[field]) continue;
      const createIndex = (): HashIndex<number> => new HashIndex(this.capacity);
      this.#hashIndices.getOrInsertComputed(field, createIndex).add(identity[field], position);
    }
  }

  /** Returns some of the identities that match `identity`. Matches by content precede a match by `source`. */
  findMatches(identity: SampleIdentity): IdentityMatch[] {
    const matches: IdentityMatch[] = [];
    for (const field of HASH_FIELDS) {
      if (!identity[field]) continue;
      // Offline augmentation adds flipped copies.
      for (const hash of [identity[field], flipHash(identity[field])]) {
        const positions = this.#hashIndices.get(field)?.findMatches(hash, getMaxDistance(field, identity));
        for (const position of positions ?? []) matches.push({ position, field });
      }
    }
    for (const field of KEY_FIELDS) {
      const position = this.#positionsByKey[field].get(identity[field] ?? "");
      if (position !== undefined) matches.push({ position, field });
    }
    return matches;
  }
}

/** Returns a function that gives the field by which an identity matches any of `identities`, or undefined. */
export function createIdentityMatcher(
  identities: readonly SampleIdentity[],
): (identity: SampleIdentity) => IdentityField | undefined {
  const index = new IdentityIndex(identities.length);
  for (const identity of identities) index.add(identity);
  return (identity) => index.findMatches(identity).at(0)?.field;
}

/** Partitions `items` into the connected components of "has the same sample", with union-find. The order is kept. */
export function groupBySharedSamples<Item>(
  items: readonly Item[],
  listIdentities: (item: Item) => readonly SampleIdentity[],
): Item[][] {
  const parents = range(items.length);
  function findRoot(itemIndex: number): number {
    let root = itemIndex;
    while (parents[root] !== root) {
      parents[root] = parents[parents[root]];
      root = parents[root];
    }
    return root;
  }
  const entries = items.flatMap((item, itemIndex) => listIdentities(item).map((identity) => ({ identity, itemIndex })));
  const index = new IdentityIndex(entries.length);
  for (const { identity, itemIndex } of entries) {
    for (const { position } of index.findMatches(identity)) {
      parents[findRoot(itemIndex)] = findRoot(entries[position].itemIndex);
    }
    index.add(identity);
  }
  return [...Map.groupBy(items, (_, itemIndex) => findRoot(itemIndex)).values()];
}
