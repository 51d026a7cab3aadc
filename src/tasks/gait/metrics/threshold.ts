// Open-set identification. Each probe is tried twice: with its subject enrolled, and as an impostor without it.

import { computePercentAtMost, mean } from "../../../core/math.js";
import type { Metrics } from "../../../core/metrics.js";
import type { NearestDistances, ProbeResult } from "./ranking.js";

/** The open-set identification threshold, as the model card stores it. */
interface Threshold {
  /** A probe is rejected as unknown if the distance to its nearest gallery sequence exceeds this. */
  readonly distance: number;
  /** The false accept rate: the percentage of impostors that are identified as an enrolled subject. */
  readonly falseAccepts: number;
  /** The false reject rate: the percentage of enrolled subjects that are rejected as unknown. */
  readonly falseRejects: number;
}

type OpenSetResult = Pick<ProbeResult, "nearest">;

/** Keeps the probes that have both a true match and another subject in the gallery. */
function listNearestDistances(results: readonly OpenSetResult[]): NearestDistances[] {
  return results.map(({ nearest }) => nearest).filter(({ genuine, impostor }) => Number.isFinite(genuine + impostor));
}

/** Lists a threshold midway between each two consecutive distinct distances, and one at the largest distance. */
function listCandidateThresholds(probeDistances: readonly NearestDistances[]): Threshold[] {
  const sortedDistances = probeDistances
    .flatMap(({ genuine, impostor }) => [
      { distance: genuine, isGenuine: true },
      { distance: impostor, isGenuine: false },
    ])
    .sort((a, b) => a.distance - b.distance);
  const toPercent = (count: number): number => (100 * count) / probeDistances.length;
  let falseAcceptCount = 0;
  let falseRejectCount = probeDistances.length;
  return sortedDistances.flatMap(({ distance, isGenuine }, index) => {
    if (isGenuine) falseRejectCount--;
    else falseAcceptCount++;
    const nextDistance = sortedDistances[index + 1]?.distance;
    if (nextDistance === distance) return [];
    return {
      distance: (distance + (nextDistance ?? distance)) / 2,
      falseAccepts: toPercent(falseAcceptCount),
      falseRejects: toPercent(falseRejectCount),
    };
  });
}

/** Finds the threshold closest to the equal error rate (EER). Returns undefined without two subjects and a probe. */
export function calibrateThreshold(results: readonly OpenSetResult[]): Threshold | undefined {
  const probeDistances = listNearestDistances(results);
  if (probeDistances.length === 0) return undefined;
  const getErrorGap = ({ falseAccepts, falseRejects }: Threshold): number => Math.abs(falseAccepts - falseRejects);
  return listCandidateThresholds(probeDistances).reduce((best, candidate) =>
    getErrorGap(candidate) < getErrorGap(best) ? candidate : best,
  );
}

/** With fewer probes than this, one false accept is more than 1%. */
const PROBES_PER_FALSE_ACCEPT = 100;

/**
 * Computes, in percent, the true accept rate at the largest threshold that accepts at most 1% of the impostors, and the
 * rates at `thresholdDistance`. A true accept is a probe that is both accepted and identified as its own subject.
 */
export function computeOpenSetMetrics(results: readonly OpenSetResult[], thresholdDistance?: number): Metrics {
  const probeDistances = listNearestDistances(results);
  const genuineDistances = probeDistances.map(({ genuine }) => genuine);
  const impostorDistances = probeDistances.map(({ impostor }) => impostor).sort((a, b) => a - b);
  const computeTrueAcceptPercent = (isAccepted: (distance: number) => boolean): number =>
    100 * mean(probeDistances.map(({ genuine, impostor }) => Number(genuine < impostor && isAccepted(genuine))));

  const metrics: Record<string, number> = {};
  const maxFalseAcceptCount = Math.floor(probeDistances.length / PROBES_PER_FALSE_ACCEPT);
  if (maxFalseAcceptCount > 0) {
    metrics["TAR at 1% FAR"] = computeTrueAcceptPercent(
      (distance) => distance < impostorDistances[maxFalseAcceptCount],
    );
  }
  if (thresholdDistance !== undefined && probeDistances.length > 0) {
    metrics["threshold TAR"] = computeTrueAcceptPercent((distance) => distance <= thresholdDistance);
    metrics["threshold FAR"] = computePercentAtMost(impostorDistances, thresholdDistance);
    metrics["threshold FRR"] = 100 - computePercentAtMost(genuineDistances, thresholdDistance);
  }
  return metrics;
}
