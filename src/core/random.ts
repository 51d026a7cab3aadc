/**
 * A pseudorandom generator that is seeded by a list of keys, such as (seed, "augment", step, sampleIndex). There is no
 * global state, so a resumed run or another rank draws the same values.
 */
export class Random {
  // The state of Doty-Humphrey's small fast counting generator (sfc32).
  private a = 0x811c9dc5 | 0;
  private b = 0x9e3779b9 | 0;
  private c = 0x243f6a88;
  private counter = 1;

  constructor(...keys: (string | number)[]) {
    const text = keys.join("\0");
    for (let i = 0; i < text.length; i++) {
      this.a ^= text.charCodeAt(i);
      this.uint32();
      this.uint32();
    }
    for (let i = 0; i < 12; i++) this.uint32();
  }

  /** Draws an unsigned 32-bit integer. */
  uint32(): number {
    const result = (this.a + this.b + this.counter++) | 0;
    this.a = this.b ^ (this.b >>> 9);
    this.b = (this.c + (this.c << 3)) | 0;
    this.c = (((this.c << 21) | (this.c >>> 11)) + result) | 0;
    return result >>> 0;
  }

  /** Draws uniformly from [low, high). */
  uniform(low = 0, high = 1): number {
    return low + (high - low) * (this.uint32() / 2 ** 32);
  }

  /** Draws uniformly from 0 … count − 1. */
  integer(count: number): number {
    return Math.floor(this.uniform(0, count));
  }

  bernoulli(probability: number): boolean {
    return this.uniform() < probability;
  }

  /** Draws from N(0, 1) by the Box–Muller transform. */
  normal(): number {
    return Math.sqrt(-2 * Math.log(1 - this.uniform())) * Math.cos(this.uniform(0, 2 * Math.PI));
  }

  toShuffled<T>(items: readonly T[]): T[] {
    const result = [...items];
    for (let i = result.length - 1; i > 0; i--) {
      const j = this.integer(i + 1);
      [result[i], result[j]] = [result[j], result[i]];
    }
    return result;
  }
}
