import { compareNatural, mapValues } from "../../../core/collections.js";
import { UserError } from "../../../core/errors.js";
import { mean } from "../../../core/math.js";
import type { Metrics, SampleScore, Scores } from "../../../core/metrics.js";
import { hasLegacyFileRules } from "../../../formats/legacy-files.js";
import type { DetailedEvaluation } from "../../../train/data-module.js";
import type { SequenceLists } from "../datasets/dataset.js";
import type { GaitEvalSplit } from "../splits.js";
import type { DistanceOptions, EmbeddedSequence } from "./distances.js";
import {
  CASIA_B_CONDITIONS,
  CCPG_CONDITIONS,
  clearUnsharedViews,
  filterByCondition,
  GREW_CONDITIONS,
  hasMultiViewSubject,
  OUMVLP_CONDITIONS,
  type ProtocolName,
  SUSTECH1K_CONDITIONS,
  splitByHalves,
  splitByLists,
} from "./protocols.js";
import {
  computeCrossViewMetrics,
  computeCrossViewProbeScores,
  computeProbeScores,
  computeRankAccuracy,
  computeRankingMetrics,
  computeViewPairAccuracy,
  hasMatch,
  type PerViewProbeResult,
  type ProbeResult,
  searchGallery,
  searchGalleryPerView,
} from "./ranking.js";
import { computeOpenSetMetrics } from "./threshold.js";

interface RetrievalOptions extends DistanceOptions {
  readonly protocol: ProtocolName;
  readonly lists?: SequenceLists;
}

/** The cumulative match characteristic (CMC) curve. */
export interface CmcCurve {
  /** Computes Rank-k accuracy, in percent. For k = 1 it equals the metric `rank1`. */
  getRankAccuracy(k: number): number;
}

interface RetrievalScores extends Scores, CmcCurve {
  /** The number of probes that `metrics.rank1` is computed over. */
  readonly probeCount: number;
  readonly probeScores: SampleScore[];
  /** The search result of each probe. */
  readonly results: readonly ProbeResult[];
}

/** Scores one protocol. Returns undefined if no probe has a true match. */
type ProtocolScorer = (
  sequences: readonly EmbeddedSequence[],
  options: RetrievalOptions,
) => RetrievalScores | undefined;

/** The search results of each probe subset of a benchmark, such as CASIA-B's NM, BG and CL. */
type SubsetResults = Record<string, PerViewProbeResult[]>;

function dropUnmatchedSubsets(subsets: SubsetResults): SubsetResults {
  return Object.fromEntries(Object.entries(subsets).filter(([, results]) => results.some(hasMatch)));
}

/** Searches probe subsets that have a common gallery. A probe that belongs to several subsets is searched once. */
function searchSubsets(
  sequences: readonly EmbeddedSequence[],
  conditions: { gallery: RegExp; probes: Record<string, RegExp> },
  options: DistanceOptions,
): SubsetResults {
  const probes = new Set(Object.values(conditions.probes).flatMap((pattern) => filterByCondition(sequences, pattern)));
  const gallery = filterByCondition(sequences, conditions.gallery);
  const results = searchGalleryPerView({ probes: [...probes], gallery }, options);
  return dropUnmatchedSubsets(
    mapValues(conditions.probes, (pattern) => results.filter(({ probe }) => pattern.test(probe.condition))),
  );
}

/** Averages each cross-view metric over the subsets. The breakdown has the Rank-1 accuracy of each subset. */
function averageSubsets(subsets: SubsetResults): RetrievalScores | undefined {
  const metricsBySubset = mapValues(subsets, computeCrossViewMetrics);
  const subsetMetrics = Object.values(metricsBySubset);
  if (subsetMetrics.length === 0) return undefined;
  const subsetResults = Object.values(subsets);
  return {
    metrics: mapValues(subsetMetrics[0], (_, name) => mean(subsetMetrics.map((metrics) => metrics[name]))),
    breakdown: mapValues(metricsBySubset, ({ rank1 }) => rank1),
    probeCount: new Set(subsetResults.flatMap((results) => results.map(({ probe }) => probe))).size,
    results: subsetResults.flat(),
    probeScores: subsetResults.flatMap(computeCrossViewProbeScores),
    getRankAccuracy: (k) => mean(subsetResults.map((results) => computeViewPairAccuracy(results, k, "different"))),
  };
}

/** Applies `computeMetrics` to each subset, and prefixes each metric with the subset's name, as in "CL reid map". */
function computeSubsetBreakdown(
  subsets: SubsetResults,
  computeMetrics: (results: PerViewProbeResult[]) => Metrics,
): Metrics {
  const entries = Object.entries(subsets).flatMap(([subsetName, results]) =>
    Object.entries(computeMetrics(results)).map(([metricName, value]) => [`${subsetName} ${metricName}`, value]),
  );
  return Object.fromEntries(entries);
}

function summarizeResults(results: readonly ProbeResult[]): RetrievalScores | undefined {
  const probeCount = results.filter(hasMatch).length;
  if (probeCount === 0) return undefined;
  return {
    metrics: computeRankingMetrics(results),
    breakdown: {},
    probeCount,
    results,
    probeScores: computeProbeScores(results),
    getRankAccuracy: (k) => computeRankAccuracy(results, k),
  };
}

function summarizeCrossViewResults(results: readonly PerViewProbeResult[], breakdown: Metrics): RetrievalScores {
  return {
    metrics: computeCrossViewMetrics(results),
    breakdown,
    probeCount: results.length,
    results,
    probeScores: computeCrossViewProbeScores(results),
    getRankAccuracy: (k) => computeViewPairAccuracy(results, k, "different"),
  };
}

const scoreCasiaB: ProtocolScorer = (sequences, options) =>
  averageSubsets(searchSubsets(sequences, CASIA_B_CONDITIONS, options));

const scoreOumvlp: ProtocolScorer = (sequences, options) =>
  averageSubsets(searchSubsets(sequences, OUMVLP_CONDITIONS, options));

const scoreGrew: ProtocolScorer = (sequences, options) => {
  const split = mapValues(GREW_CONDITIONS, (pattern) => filterByCondition(sequences, pattern));
  return summarizeResults(searchGallery({ probes: split.probes, gallery: split.gallery }, options));
};

const scoreLists: ProtocolScorer = (sequences, { lists, ...options }) =>
  summarizeResults(searchGallery(splitByLists(sequences, lists), options));

const scoreCcpg: ProtocolScorer = (sequences, options) => {
  // The part of a CCPG view name before the underscore is the camera ID.
  const cameraSequences = sequences.map((sequence) => ({ ...sequence, view: sequence.view.split("_")[0] }));
  const subsets = dropUnmatchedSubsets(
    mapValues(CCPG_CONDITIONS, (conditions) => {
      const probes = filterByCondition(cameraSequences, conditions.probes);
      const gallery = filterByCondition(cameraSequences, conditions.gallery);
      return searchGalleryPerView(
        { probes, gallery },
        options,
        (probe, candidate) => probe.person !== candidate.person || probe.view !== candidate.view,
      );
    }),
  );
  const reidBreakdown = computeSubsetBreakdown(subsets, (results) => {
    const { rank1, map, minp } = computeRankingMetrics(results);
    return { "reid rank1": rank1, "reid map": map, "reid minp": minp };
  });
  const scores = averageSubsets(subsets);
  return scores && { ...scores, breakdown: { ...scores.breakdown, ...reidBreakdown } };
};

const scoreSustech1k: ProtocolScorer = (sequences, options) => {
  const subsets = searchSubsets(sequences, SUSTECH1K_CONDITIONS, options);
  if (!subsets.Overall) return undefined;
  const breakdown = {
    ...mapValues(subsets, (results) => computeViewPairAccuracy(results, 1, "different")),
    ...computeSubsetBreakdown(subsets, (results) => ({ rank5: computeViewPairAccuracy(results, 5, "different") })),
  };
  return summarizeCrossViewResults(subsets.Overall, breakdown);
};

const scoreSingleView: ProtocolScorer = (sequences, options) => {
  const scores = summarizeResults(searchGallery(splitByHalves(sequences), options));
  if (!scores) return undefined;
  const { rank10, ...metrics } = scores.metrics;
  return { ...scores, metrics };
};

const scoreCrossView: ProtocolScorer = (sequences, options) => {
  const split = splitByHalves(sequences);
  const results = searchGalleryPerView(split, options);
  // Same-view accuracy excludes a probe that is also in the gallery, because it would match itself.
  const gallerySet = new Set(split.gallery);
  const sameViewResults = results.filter(({ probe }) => !gallerySet.has(probe));
  const resultsByView = [...Map.groupBy(results, ({ probe }) => probe.view)].sort(([a], [b]) => compareNatural(a, b));
  const breakdown = {
    ...(sameViewResults.length > 0 && { "same view": computeViewPairAccuracy(sameViewResults, 1, "same") }),
    ...Object.fromEntries(
      resultsByView.map(([view, viewResults]) => [
        `view ${view}`,
        computeViewPairAccuracy(viewResults, 1, "different"),
      ]),
    ),
  };
  return summarizeCrossViewResults(results, breakdown);
};

const scoreDefaultProtocol: ProtocolScorer = (labelledSequences, options) => {
  const sequences = hasLegacyFileRules() ? labelledSequences : clearUnsharedViews(labelledSequences);
  return hasMultiViewSubject(sequences) ? scoreCrossView(sequences, options) : scoreSingleView(sequences, options);
};

const LIST_PROTOCOL = {
  score: scoreLists,
  requirement:
    "a partition file whose PROBE_SET lists a sequence, as person-condition-view, of a subject with another sequence",
};

const PROTOCOLS: Record<ProtocolName, { score: ProtocolScorer; requirement: string }> = {
  "casia-b": {
    score: scoreCasiaB,
    requirement:
      "a subject with a gallery sequence (nm-01 to nm-04) and, in another view, a probe sequence " +
      "(nm-05, nm-06, bg-01, bg-02, cl-01 or cl-02)",
  },
  gait3d: LIST_PROTOCOL,
  freegait: LIST_PROTOCOL,
  listed: LIST_PROTOCOL,
  oumvlp: { score: scoreOumvlp, requirement: "a subject with the sequence 01 and, in another view, the sequence 00" },
  grew: { score: scoreGrew, requirement: "a subject with the sequences 01 and 02" },
  ccpg: {
    score: scoreCcpg,
    requirement: "a subject with a probe and a gallery sequence, such as U0_D0 and U1_D1, from different cameras",
  },
  sustech1k: {
    score: scoreSustech1k,
    requirement: "a subject with the sequence 00-nm and, in another view, a sequence numbered 01 to 04",
  },
  default: { score: scoreDefaultProtocol, requirement: "a subject with at least two sequences" },
};

/** Splits `sequences` into probes and gallery, and scores identification, as `options.protocol` specifies. */
export function scoreRetrieval(sequences: readonly EmbeddedSequence[], options: RetrievalOptions): RetrievalScores {
  const { score, requirement } = PROTOCOLS[options.protocol];
  const scores = score(sequences, options);
  if (scores) return scores;
  throw new UserError(
    `No probe has a true match in the gallery. The ${options.protocol} protocol requires ${requirement}.`,
  );
}

/**
 * Scores the embedded sequences of an evaluation split by the split's protocol. The breakdown ends with the open-set
 * metrics, which include the error rates of `thresholdDistance` if there is one.
 */
export function computeRetrievalMetrics(
  { name, protocol, lists }: GaitEvalSplit,
  sequences: readonly EmbeddedSequence[],
  partCount: number,
  device: string,
  thresholdDistance?: number,
): Omit<DetailedEvaluation, "createFigures"> & CmcCurve {
  const { probeCount, probeScores, results, ...scores } = scoreRetrieval(sequences, {
    partCount,
    protocol,
    lists,
    device,
  });
  const breakdown = { ...scores.breakdown, ...computeOpenSetMetrics(results, thresholdDistance) };
  return { ...scores, breakdown, split: name, samples: probeCount, getSampleScores: () => probeScores };
}
