import { range } from "../../../core/math.js";
import type { Candidate } from "./candidates.js";

type Selectable = Pick<Candidate, "input" | "time" | "uncertainty" | "descriptor">;

/** Two descriptors that are closer than this show the same pose in the same colors. */
const DUPLICATE_DISTANCE = 1e-3;
/** An uncertain pose jumps between adjacent frames, so the distance of frames within this interval is scaled down. */
const DECORRELATION_SECONDS = 2;

function computeDescriptorDistance(a: Float32Array, b: Float32Array): number {
  let squaredDistance = 0;
  for (let i = 0; i < a.length; i++) squaredDistance += (a[i] - b[i]) ** 2;
  return Math.sqrt(squaredDistance);
}

/** Returns 0 for duplicates. */
function computeFrameDistance(a: Selectable, b: Selectable): number {
  const distance = computeDescriptorDistance(a.descriptor, b.descriptor);
  if (distance < DUPLICATE_DISTANCE) return 0;
  if (a.input !== b.input || a.time === undefined || b.time === undefined) return distance;
  return distance * Math.min(1, Math.abs(a.time - b.time) / DECORRELATION_SECONDS);
}

/**
 * Selects up to `count` of `candidates` by weighted greedy k-center: each pick maximizes its weight times its distance
 * from the nearest earlier pick. The weight is the percentile rank of the uncertainty, because the range of
 * scores differs between models. Duplicates are never selected. The result is in the order of `candidates`.
 */
export function selectDiverseUncertain<Item extends Selectable>(candidates: readonly Item[], count: number): Item[] {
  const ranked = candidates.toSorted((a, b) => b.uncertainty - a.uncertainty);
  const weights = range(ranked.length).map((rank) => 1 - rank / ranked.length);
  const nearestDistances = ranked.map(() => Infinity);
  const selected = new Set<Item>();
  let next = ranked.at(0);
  while (next && selected.size < count) {
    selected.add(next);
    const latest = next;
    let maxGain = 0;
    next = undefined;
    for (const [rank, candidate] of ranked.entries()) {
      const distance = Math.min(nearestDistances[rank], computeFrameDistance(candidate, latest));
      nearestDistances[rank] = distance;
      if (weights[rank] * distance <= maxGain) continue;
      maxGain = weights[rank] * distance;
      next = candidate;
    }
  }
  return candidates.filter((candidate) => selected.has(candidate));
}
