// Gallery search, and the ranking metrics that are computed from it: Rank-k (CMC), mAP and mINP.

import { computePercentAtMost, mean, range, sum } from "../../../core/math.js";
import type { Metrics, SampleScore } from "../../../core/metrics.js";
import { Random } from "../../../core/random.js";
import type { SequenceLabel } from "../datasets/dataset.js";
import { type DistanceOptions, type EmbeddedSequence, mapProbeDistances } from "./distances.js";
import type { ProbeGallerySplit } from "./protocols.js";

/** The 1-based ranks of a probe's true matches when the gallery is sorted by distance. */
export interface ProbeResult {
  readonly probe: EmbeddedSequence;
  /** The rank of each true match, in ascending order. */
  readonly ranks: readonly number[];
  readonly nearest: NearestDistances;
}

/** The distances that decide open-set identification. They cover the entire gallery, except the probe itself. */
export interface NearestDistances {
  /** The distance from a probe to the nearest gallery sequence of the same subject. */
  readonly genuine: number;
  /** The distance to the nearest gallery sequence of another subject, as if the probe's subject were not enrolled. */
  readonly impostor: number;
}

function findNearestDistances(
  probe: EmbeddedSequence,
  gallery: readonly EmbeddedSequence[],
  distances: Float32Array,
): NearestDistances {
  let genuine = Infinity;
  let impostor = Infinity;
  for (let index = 0; index < gallery.length; index++) {
    if (gallery[index].person !== probe.person) impostor = Math.min(impostor, distances[index]);
    else if (gallery[index] !== probe) genuine = Math.min(genuine, distances[index]);
  }
  return { genuine, impostor };
}

export interface PerViewProbeResult extends ProbeResult {
  /** The rank of the first true match within each gallery view, or Infinity if the view has none. */
  readonly firstRankByView: ReadonlyMap<string, number>;
}

/** Decides whether a gallery sequence is included in a probe's `ranks`. */
type CandidateFilter = (probe: SequenceLabel, candidate: SequenceLabel) => boolean;

/**
 * Computes the rank of each of `matchIndices` among `candidateIndices`, which both index into `distances`.
 * It counts nearer candidates, because sorting a large gallery for every probe is slow.
 */
function computeMatchRanks(
  candidateIndices: readonly number[],
  matchIndices: readonly number[],
  distances: Float32Array,
): number[] {
  const compareByDistance = (a: number, b: number): number => distances[a] - distances[b] || a - b;
  const sortedMatches = matchIndices.toSorted(compareByDistance);
  // A binary search assigns each candidate to the first match that does not precede it.
  const counts = new Int32Array(sortedMatches.length + 1);
  for (const candidateIndex of candidateIndices) {
    let low = 0;
    let high = sortedMatches.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (compareByDistance(sortedMatches[middle], candidateIndex) < 0) low = middle + 1;
      else high = middle;
    }
    counts[low]++;
  }
  for (let i = 1; i < counts.length; i++) counts[i] += counts[i - 1];
  return Array.from(counts.subarray(0, -1));
}

/** Shuffles a gallery with a fixed seed. Ties are broken by index, so the dataset's order would favor some subjects. */
function shuffleGallery(sequences: readonly EmbeddedSequence[]): {
  gallery: EmbeddedSequence[];
  indices: number[];
  indicesBySubject: Map<string, number[]>;
} {
  const gallery = new Random("gallery order").toShuffled(sequences);
  const indices = range(gallery.length);
  return { gallery, indices, indicesBySubject: Map.groupBy(indices, (index) => gallery[index].person) };
}

/** Ranks each probe's true matches within the entire gallery. */
export function searchGallery(split: ProbeGallerySplit<EmbeddedSequence>, options: DistanceOptions): ProbeResult[] {
  const { gallery, indices, indicesBySubject } = shuffleGallery(split.gallery);
  return mapProbeDistances({ ...split, gallery }, options, (probe, distances) => ({
    probe,
    ranks: computeMatchRanks(indices, indicesBySubject.get(probe.person) ?? [], distances),
    nearest: findNearestDistances(probe, gallery, distances),
  }));
}

/** Ranks each probe's true matches within each gallery view, and among all sequences that pass `isCandidate`. */
export function searchGalleryPerView(
  split: ProbeGallerySplit<EmbeddedSequence>,
  options: DistanceOptions,
  isCandidate: CandidateFilter = (probe, candidate) => candidate.view !== probe.view,
): PerViewProbeResult[] {
  const { gallery, indices, indicesBySubject } = shuffleGallery(split.gallery);
  const indicesByView = [...Map.groupBy(indices, (index) => gallery[index].view)];
  return mapProbeDistances({ ...split, gallery }, options, (probe, distances) => {
    const matchIndices = indicesBySubject.get(probe.person) ?? [];
    const firstRanks = indicesByView.map(([view, viewIndices]): [string, number] => {
      const viewMatchIndices = matchIndices.filter((index) => gallery[index].view === view);
      return [view, computeMatchRanks(viewIndices, viewMatchIndices, distances)[0] ?? Infinity];
    });
    const isIncluded = (index: number): boolean => isCandidate(probe, gallery[index]);
    const ranks = computeMatchRanks(indices.filter(isIncluded), matchIndices.filter(isIncluded), distances);
    return {
      probe,
      ranks,
      nearest: findNearestDistances(probe, gallery, distances),
      firstRankByView: new Map(firstRanks),
    };
  });
}

export function hasMatch({ ranks }: ProbeResult): boolean {
  return ranks.length > 0;
}

/** Computes Rank-k accuracy, in percent, over the probes that have a true match. */
export function computeRankAccuracy(results: readonly ProbeResult[], k: number): number {
  const firstRanks = results.filter(hasMatch).map(({ ranks }) => ranks[0]);
  return computePercentAtMost(firstRanks, k);
}

/** Computes Rank-k accuracy, mAP and mINP, in percent, over the probes that have a true match. */
export function computeRankingMetrics(results: readonly ProbeResult[]): Metrics {
  const precisionsPerProbe = results
    .filter(hasMatch)
    .map(({ ranks }) => ranks.map((rank, index) => (index + 1) / rank));
  return {
    rank1: computeRankAccuracy(results, 1),
    rank5: computeRankAccuracy(results, 5),
    rank10: computeRankAccuracy(results, 10),
    map: 100 * mean(precisionsPerProbe.map(mean)),
    minp: 100 * mean(precisionsPerProbe.map((precisions) => precisions[precisions.length - 1])),
  };
}

/** Rounds half to even, like NumPy, which the benchmarks' evaluation code uses. */
function roundToHundredths(value: number): number {
  const scaled = 100 * value;
  return (scaled % 1 === 0.5 ? 2 * Math.round(scaled / 2) : Math.round(scaled)) / 100;
}

/**
 * Computes Rank-k accuracy for each pair of a probe view and a gallery view, and averages it over the pairs whose two
 * views are different, or the same. A probe without a true match counts as an error.
 */
export function computeViewPairAccuracy(
  results: readonly PerViewProbeResult[],
  k: number,
  pairKind: "different" | "same",
): number {
  const firstRanksPerPair = [...Map.groupBy(results, ({ probe }) => probe.view)].flatMap(([probeView, viewResults]) =>
    [...viewResults[0].firstRankByView.keys()]
      .filter((galleryView) => (galleryView === probeView) === (pairKind === "same"))
      .map((galleryView) => viewResults.map(({ firstRankByView }) => firstRankByView.get(galleryView) as number)),
  );
  return mean(firstRanksPerPair.map((firstRanks) => roundToHundredths(computePercentAtMost(firstRanks, k))));
}

/** Computes cross-view Rank-1 and Rank-5 accuracy, and mAP and mINP over each probe's candidates, in percent. */
export function computeCrossViewMetrics(results: readonly PerViewProbeResult[]): Metrics {
  const { map, minp } = computeRankingMetrics(results);
  const [rank1, rank5] = [1, 5].map((k) => computeViewPairAccuracy(results, k, "different"));
  return { rank1, rank5, map, minp };
}

/** Computes the per-probe scores, grouped by subject, whose mean is the Rank-1 of `computeRankingMetrics`. */
export function computeProbeScores(results: readonly ProbeResult[]): SampleScore[] {
  return results
    .filter(hasMatch)
    .map(({ probe, ranks }) => ({ group: probe.person, score: computePercentAtMost([ranks[0]], 1), weight: 1 }));
}

/**
 * Computes the per-probe scores, grouped by subject, whose weighted mean is the Rank-1 of `computeCrossViewMetrics`.
 * The weights sum to 1.
 */
export function computeCrossViewProbeScores(results: readonly PerViewProbeResult[]): SampleScore[] {
  const probeScores = [...Map.groupBy(results, ({ probe }) => probe.view).values()].flatMap((viewResults) =>
    viewResults.flatMap(({ probe, firstRankByView }) => {
      const firstRanks = [...firstRankByView].flatMap(([view, rank]) => (view === probe.view ? [] : rank));
      const weight = firstRanks.length / viewResults.length;
      return weight > 0 ? { group: probe.person, score: computePercentAtMost(firstRanks, 1), weight } : [];
    }),
  );
  const totalWeight = sum(probeScores.map(({ weight }) => weight));
  return probeScores.map((probeScore) => ({ ...probeScore, weight: probeScore.weight / totalWeight }));
}
