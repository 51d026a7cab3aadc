import { range } from "../core/math.js";
import { Random } from "../core/random.js";
import { computeHammingDistance, HASH_WORD_COUNT, haveSimilarColors, type PerceptualHash } from "./perceptual-hash.js";

/**
 * The number of hash bits in the key of each table. Short keys find distant neighbors. Long keys find close ones among
 * many similar hashes, which overflow the buckets of the short keys.
 */
const KEY_BIT_COUNTS = [32 * HASH_WORD_COUNT, ...range(8).map(() => 48), ...range(32).map(() => 16)];
/** A query reads only this many of the latest entries in each bucket, so that its time is bounded. */
const MAX_BUCKET_READS = 8;

const KEY_MASKS = KEY_BIT_COUNTS.map((bitCount, tableIndex) => {
  const mask = new Uint32Array(HASH_WORD_COUNT);
  const bits = new Random("hash index", tableIndex).toShuffled(range(32 * HASH_WORD_COUNT)).slice(0, bitCount);
  for (const bit of bits) mask[bit >> 5] |= 1 << (bit & 31);
  return mask;
});

/** An approximate index of hashes by Hamming distance: locality-sensitive hashing by bit sampling (Indyk and Motwani). */
export class HashIndex<Value> {
  readonly #hashes: PerceptualHash[] = [];
  readonly #values: Value[] = [];
  readonly #bucketCount: number;
  /** Each bucket is a linked list of entry indices that ends with −1. These are the heads, [table, bucket]. */
  readonly #latestEntries: Int32Array;
  /** The links, [entry, table]. */
  readonly #previousEntries: Int32Array;

  /** `capacity` is the maximum number of entries. */
  constructor(capacity: number) {
    this.#bucketCount = 2 * capacity + 1;
    this.#latestEntries = new Int32Array(KEY_MASKS.length * this.#bucketCount).fill(-1);
    this.#previousEntries = new Int32Array(KEY_MASKS.length * capacity);
  }

  add(hash: PerceptualHash, value: Value): void {
    const entry = this.#hashes.push(hash) - 1;
    this.#values.push(value);
    for (let table = 0; table < KEY_MASKS.length; table++) {
      const bucket = this.#computeBucket(hash, table);
      this.#previousEntries[entry * KEY_MASKS.length + table] = this.#latestEntries[bucket];
      this.#latestEntries[bucket] = entry;
    }
  }

  /** Returns the values within `maxDistance` bits of `hash`, with repetitions. Of very many, it returns only some. */
  findMatches(hash: PerceptualHash, maxDistance: number): Value[] {
    const matches: Value[] = [];
    for (let table = 0; table < KEY_MASKS.length; table++) {
      let entry = this.#latestEntries[this.#computeBucket(hash, table)];
      for (let readCount = 0; entry >= 0 && readCount < MAX_BUCKET_READS; readCount++) {
        const candidate = this.#hashes[entry];
        const isNear = computeHammingDistance(hash, candidate) <= maxDistance;
        if (isNear && haveSimilarColors(hash, candidate)) matches.push(this.#values[entry]);
        entry = this.#previousEntries[entry * KEY_MASKS.length + table];
      }
    }
    return matches;
  }

  #computeBucket(hash: PerceptualHash, table: number): number {
    const mask = KEY_MASKS[table];
    let key = 0;
    for (let word = 0; word < HASH_WORD_COUNT; word++) {
      key = Math.imul(key ^ (hash[word] & mask[word]), 0x9e3779b1);
      key ^= key >>> 15;
    }
    return table * this.#bucketCount + ((key >>> 1) % this.#bucketCount);
  }
}
