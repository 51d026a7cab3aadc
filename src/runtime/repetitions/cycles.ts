// Finds cycles in a sequence of feature vectors: excursions from a resting pose and back, along one direction.

import { clamp, mean, range } from "../../core/math.js";
import type { Interval } from "./detector.js";
import type { Features } from "./features.js";

/** A cycle must rise and fall by this fraction of the template's length. */
const MIN_RELATIVE_DEPTH = 0.4;
/** A cycle must also fall by this fraction of its rise, so that a dip at the far pose does not split it. */
const MIN_RETURN_FRACTION = 0.75;
/** The minimum cosine between the template and both the rise and the fall of a cycle. */
const MIN_SIMILARITY = 0.6;
const MIN_CYCLE_SECONDS = 0.2;
/** A descent stalls when the signal stops falling by this fraction of the template's length. */
const MIN_RELATIVE_DESCENT = 0.01;
/** A stall ends the descent if it lasts this fraction of the time from the peak, within `STALL_SECONDS_RANGE`. */
const STALL_FRACTION = 0.25;
const STALL_SECONDS_RANGE = [0.05, 0.6] as const;
/** The number of strokes per second that a body can make. A step of that speed does not count as abrupt. */
const MAX_STROKE_RATE = 4;
/** A sine wave's range is 2.8 standard deviations. */
const MAX_AMPLITUDE_IN_DEVIATIONS = 3.2;
const POWER_ITERATION_COUNT = 5;
/** Longer windows are subsampled for principal component analysis. */
const MAX_PCA_SAMPLE_COUNT = 60;

export interface Sample {
  readonly time: number;
  readonly features: Features;
}

/** A movement, as the features of its far pose minus those of its resting pose. */
export type Template = Features;

export interface Cycle extends Interval {
  readonly excursion: Template;
  /**
   * The largest fraction of the rise or the fall that one frame covers, beyond what a body can do in that time. It is
   * near 1 when a pose model alternates between two estimates of a static limb.
   */
  readonly abruptness: number;
}

function computeDotProduct(a: Features, b: Features): number {
  let total = 0;
  for (let i = 0; i < a.length; i++) total += a[i] * b[i];
  return total;
}

const subtract = (a: Features, b: Features): Features => a.map((value, i) => value - b[i]);

export const computeNorm = (vector: Features): number => Math.sqrt(computeDotProduct(vector, vector));

/** Computes the standard deviation. */
export function computeDeviation(values: readonly number[]): number {
  const center = mean(values);
  return Math.sqrt(mean(values.map((value) => (value - center) ** 2)));
}

export function computeWeightedSum(vectors: readonly Features[], weights: readonly number[]): Features {
  const total = vectors[0].map(() => 0);
  for (const [index, vector] of vectors.entries()) {
    for (let i = 0; i < total.length; i++) total[i] += weights[index] * vector[i];
  }
  return total;
}

export function computeMeanVector(vectors: readonly Features[]): Features {
  return computeWeightedSum(vectors, Array(vectors.length).fill(1 / vectors.length));
}

/** Returns the first principal component of `samples`. Its length and sign are arbitrary. */
export function computePrincipalComponent(samples: readonly Sample[]): Features {
  const stride = Math.ceil(samples.length / MAX_PCA_SAMPLE_COUNT);
  const vectors = samples.filter((_, index) => index % stride === 0).map(({ features }) => features);
  const center = computeMeanVector(vectors);
  const deviations = vectors.map((vector) => subtract(vector, center));
  let component = deviations.reduce((a, b) => (computeDotProduct(a, a) >= computeDotProduct(b, b) ? a : b));
  for (let iteration = 0; iteration < POWER_ITERATION_COUNT; iteration++) {
    const projections = deviations.map((deviation) => computeDotProduct(deviation, component));
    component = computeWeightedSum(deviations, projections);
  }
  return component;
}

/** Scales `direction` to the amplitude of `samples` along it: their range, unless a few outliers inflate that. */
export function scaleToAmplitude(direction: Features, samples: readonly Sample[]): Template {
  const signal = projectSamples(samples, direction);
  const deviation = computeDeviation(signal);
  const amplitude = Math.min(Math.max(...signal) - Math.min(...signal), MAX_AMPLITUDE_IN_DEVIATIONS * deviation);
  return computeWeightedSum([direction], [amplitude]);
}

/** Returns the position of each of `samples` along `template`, in units of its length. */
function projectSamples(samples: readonly Sample[], template: Template): number[] {
  const squaredNorm = computeDotProduct(template, template);
  return samples.map(({ features }) => computeDotProduct(features, template) / squaredNorm);
}

/**
 * Returns the cycles of `template` in `samples`, in order. A cycle that is still returning at the last sample is
 * included only if `isFinal`.
 */
export function findCycles(samples: readonly Sample[], template: Template, isFinal: boolean): Cycle[] {
  const signal = projectSamples(samples, template);
  const getSecondsBetween = (a: number, b: number): number => Math.abs(samples[a].time - samples[b].time);

  /** Descends from the index `first` to `limit`, away from `peak`. `hasStalled` is false if the descent ended at `limit`. */
  function findTrough(peak: number, first: number, limit: number): { index: number; hasStalled: boolean } {
    const step = Math.sign(limit - peak);
    let index = first;
    for (let next = index + step; next !== limit + step; next += step) {
      const stallSeconds = clamp(STALL_FRACTION * getSecondsBetween(peak, index), ...STALL_SECONDS_RANGE);
      if (signal[next] < signal[index] - MIN_RELATIVE_DESCENT) index = next;
      else if (getSecondsBetween(index, next) >= stallSeconds) return { index, hasStalled: true };
    }
    return { index, hasStalled: false };
  }

  function computeAbruptness(from: number, to: number): number {
    const computeExcessStep = (index: number): number =>
      (signal[index + 1] - signal[index]) / (signal[to] - signal[from]) -
      MAX_STROKE_RATE * getSecondsBetween(index, index + 1);
    return Math.max(...range(to - from).map((offset) => computeExcessStep(from + offset)));
  }

  const cycles: Cycle[] = [];
  for (let index = 0, trough = 0, peak = 0; index < signal.length; index++) {
    if (signal[index] > signal[peak]) peak = index;
    if (!(signal[peak] - signal[trough] >= MIN_RELATIVE_DEPTH)) {
      if (signal[index] < signal[trough]) trough = peak = index;
      continue;
    }
    const depth = Math.max(MIN_RELATIVE_DEPTH, MIN_RETURN_FRACTION * Math.min(1, signal[peak] - signal[trough]));
    const isLastSample = isFinal && index === signal.length - 1;
    if (signal[peak] - signal[index] < (isLastSample ? MIN_RELATIVE_DEPTH : depth)) continue;
    const riseIndex = signal.findLastIndex((value, i) => i < peak && signal[peak] - value >= depth);
    const start = findTrough(peak, riseIndex, trough).index;
    const { index: end, hasStalled } = findTrough(peak, index, signal.length - 1);
    if (!hasStalled && !isFinal) break;
    const strokes = [start, end].map((rest) => subtract(samples[peak].features, samples[rest].features));
    const minProduct = MIN_SIMILARITY * computeNorm(template);
    const isSimilar = strokes.every(
      (stroke) => computeDotProduct(stroke, template) >= minProduct * computeNorm(stroke),
    );
    if (isSimilar && getSecondsBetween(start, end) >= MIN_CYCLE_SECONDS) {
      const abruptness = Math.max(computeAbruptness(start, peak), computeAbruptness(peak, end));
      const excursion = computeMeanVector(strokes);
      cycles.push({ start: samples[start].time, end: samples[end].time, excursion, abruptness });
    }
    index = trough = peak = end;
  }
  return cycles;
}
