// Detects any cyclic movement. It is discovered as the principal component of a recent window in which it repeats, and
// is then matched one cycle at a time, at any tempo.

import { mean } from "../../core/math.js";
import type { Person } from "../pose/estimator.js";
import {
  type Cycle,
  computeDeviation,
  computeMeanVector,
  computeNorm,
  computePrincipalComponent,
  computeWeightedSum,
  findCycles,
  type Sample,
  scaleToAmplitude,
  type Template,
} from "./cycles.js";
import { HISTORY_SECONDS, type Interval, type RepetitionDetector } from "./detector.js";
import { computeShapeNorm, getBounce, getBounceDirection, PoseFeatureExtractor } from "./features.js";

/** Longer windows come first, so that a slow movement takes precedence over a faster part of it. */
const WINDOW_SECONDS = [1, 2, 4, 8, 16].map((divisor) => HISTORY_SECONDS / divisor);
const DISCOVERY_INTERVAL_SECONDS = 0.2;
/** A cycle cannot span a longer time without a pose. */
const MAX_GAP_SECONDS = 3;
/** The weight of each new cycle in the template, which follows fatigue and changes of viewpoint. */
const TEMPLATE_UPDATE_WEIGHT = 0.25;

/** The change of shape, in body lengths, from which a movement is distinct from jitter. */
const LARGE_SHAPE_NORM = 0.18;
const MIN_SHAPE_NORM = 0.1;
/** A hop is brief and mostly vertical displacement. It changes the shape little, but more than camera shake does. */
const HOP = { minShapeNorm: 0.04, minNorm: 0.1, maxSeconds: 1 };
/** Hops are not sought during a movement of this size, of which they may be a part, as in a jumping jack. */
const MAX_SHAPE_NORM_FOR_HOPS = 0.25;

/** The number of cycles that discovery needs. Those of a small movement must also be regular. */
const MIN_CYCLE_COUNTS = { large: 2, small: 4 };
/** Abrupt cycles may be a model's flicker, unless the whole body moves too, or they are many and regular. */
const MAX_ABRUPTNESS = { uncorroborated: 0.28, corroborated: 0.55 };
/** The whole body moves if its vertical displacement has at least this standard deviation. */
const MIN_BOUNCE_DEVIATION = 0.02;
/** An abrupt cycle is a glitch if it is shorter than this fraction of the movement's cycles. */
const MAX_GLITCH_FRACTION = 0.6;
/** Cycles are regular if their longest period is at most this multiple of their shortest. */
const MAX_PERIOD_RATIO = 1.6;
/** A small movement has ended if its next cycle takes more than this multiple of the last one's duration. */
const MAX_SMALL_CYCLE_DELAY = 3;

const getDuration = ({ start, end }: Interval): number => end - start;

/** Returns undefined for a movement that is too small to count. Its cycles last about `cycleSeconds`. */
function classifySize(template: Template, cycleSeconds: number): keyof typeof MIN_CYCLE_COUNTS | undefined {
  const shapeNorm = computeShapeNorm(template);
  if (shapeNorm >= LARGE_SHAPE_NORM) return "large";
  const isHop = shapeNorm >= HOP.minShapeNorm && computeNorm(template) >= HOP.minNorm && cycleSeconds <= HOP.maxSeconds;
  return isHop || shapeNorm >= MIN_SHAPE_NORM ? "small" : undefined;
}

/** Tests whether `cycle` is a pose model's brief error, in a movement whose cycles last `cycleSeconds`. */
function isGlitch(cycle: Cycle, cycleSeconds: number): boolean {
  return cycle.abruptness > MAX_ABRUPTNESS.corroborated && getDuration(cycle) < MAX_GLITCH_FRACTION * cycleSeconds;
}

function areRegular(cycles: readonly Cycle[]): boolean {
  const periods = cycles
    .slice(1)
    .map(({ start, end }, index) => (start + end - cycles[index].start - cycles[index].end) / 2);
  return Math.max(...periods) <= MAX_PERIOD_RATIO * Math.min(...periods);
}

/** Returns the cycles of `template` or of its negation: the resting pose is the end from which they begin earlier. */
function findEarliestCycles(samples: readonly Sample[], template: Template, isFinal: boolean): Cycle[] {
  const [a, b] = [1, -1].map((sign) => findCycles(samples, computeWeightedSum([template], [sign]), isFinal));
  return (a[0]?.start ?? Infinity) <= (b[0]?.start ?? Infinity) ? a : b;
}

const computeMeanExcursion = (cycles: readonly Cycle[]): Template =>
  computeMeanVector(cycles.map(({ excursion }) => excursion));

/** Lists the movements to try in `samples`: their principal component, and then a hop, if nothing large moves. */
function listInitialTemplates(samples: readonly Sample[]): Template[] {
  const principalTemplate = scaleToAmplitude(computePrincipalComponent(samples), samples);
  if (computeShapeNorm(principalTemplate) >= MAX_SHAPE_NORM_FOR_HOPS) return [principalTemplate];
  return [principalTemplate, scaleToAmplitude(getBounceDirection(principalTemplate), samples)];
}

/** Returns the cycles near `initialTemplate`, if there are `evidenceFactor` times as many as discovery needs. */
function discoverCycles(
  samples: readonly Sample[],
  initialTemplate: Template,
  isFinal: boolean,
  evidenceFactor: number,
): Cycle[] {
  if (!(computeNorm(initialTemplate) >= MIN_SHAPE_NORM)) return [];
  const initialCycles = findEarliestCycles(samples, initialTemplate, isFinal);
  if (initialCycles.length === 0) return [];
  const matches = findEarliestCycles(samples, computeMeanExcursion(initialCycles), isFinal);
  const cycles = matches.filter((cycle) => !isGlitch(cycle, Math.max(...matches.map(getDuration))));
  const size = cycles.length > 0 && classifySize(computeMeanExcursion(cycles), mean(cycles.map(getDuration)));
  if (!size || cycles.length < evidenceFactor * MIN_CYCLE_COUNTS[size]) return [];
  const isCorroborated =
    computeDeviation(samples.map(({ features }) => getBounce(features))) >= MIN_BOUNCE_DEVIATION ||
    (cycles.length >= 2 * MIN_CYCLE_COUNTS[size] && areRegular(cycles));
  const maxAbruptness = MAX_ABRUPTNESS[isCorroborated ? "corroborated" : "uncorroborated"];
  const isSmooth = mean(cycles.map(({ abruptness }) => abruptness)) <= maxAbruptness;
  return isSmooth && (size === "large" || areRegular(cycles)) ? cycles : [];
}

export class CycleDetector implements RepetitionDetector {
  #extractor?: PoseFeatureExtractor;
  /** The samples since the end of the last cycle. */
  #samples: Sample[] = [];
  #movement?: { readonly template: Template; readonly lastCycle: Cycle };
  #lastDiscoveryTime = -Infinity;

  next({ keypoints }: Person<string>, time: number): Interval[] {
    const pendingCycles = time - (this.#samples.at(-1)?.time ?? time) > MAX_GAP_SECONDS ? this.#flush() : [];
    this.#extractor ??= new PoseFeatureExtractor(keypoints, time);
    const features = this.#extractor.next(keypoints, time);
    if (!features) return pendingCycles;
    this.#samples.push({ time, features });
    while (time - this.#samples[0].time > HISTORY_SECONDS) this.#samples.shift();
    const cycles = this.#matchMovement(false);
    if (cycles.length > 0 || time - this.#lastDiscoveryTime < DISCOVERY_INTERVAL_SECONDS) {
      return [...pendingCycles, ...cycles];
    }
    this.#lastDiscoveryTime = time;
    return [...pendingCycles, ...this.#discoverMovement(false, 1)];
  }

  /** In a stream with no repetition so far, half the usual number of cycles suffices, so a lone repetition counts. */
  finish(): Interval[] {
    const cycles = this.#findFinalCycles();
    return this.#movement ? cycles : this.#discoverMovement(true, 0.5);
  }

  #findFinalCycles(): Cycle[] {
    return [...this.#matchMovement(true), ...this.#discoverMovement(true, 1)];
  }

  /** Returns the pending cycles, and discards the samples. The known movement is retained. */
  #flush(): Cycle[] {
    const cycles = this.#findFinalCycles();
    this.#samples = [];
    this.#extractor = undefined;
    return cycles;
  }

  /** Returns the new cycles of the known movement. */
  #matchMovement(isFinal: boolean): Cycle[] {
    if (!this.#movement) return [];
    const { template, lastCycle } = this.#movement;
    const size = classifySize(template, getDuration(lastCycle));
    const deadline = size === "large" ? Infinity : lastCycle.end + MAX_SMALL_CYCLE_DELAY * getDuration(lastCycle);
    const matches = size ? findCycles(this.#samples, template, isFinal) : [];
    const cycles = matches.filter((cycle) => cycle.end <= deadline && !isGlitch(cycle, getDuration(lastCycle)));
    if (cycles.length === 0) return [];
    const weights = [1 - TEMPLATE_UPDATE_WEIGHT, TEMPLATE_UPDATE_WEIGHT];
    return this.#acceptCycles(cycles, computeWeightedSum([template, computeMeanExcursion(cycles)], weights));
  }

  /** Returns the cycles of a new movement that has at least `evidenceFactor` times the usual number of them. */
  #discoverMovement(isFinal: boolean, evidenceFactor: number): Cycle[] {
    const time = this.#samples.at(-1)?.time ?? 0;
    const windowStarts = WINDOW_SECONDS.map((seconds) =>
      this.#samples.findIndex((sample) => time - sample.time <= seconds),
    );
    for (const windowStart of new Set(windowStarts.filter((index) => index >= 0))) {
      const samples = this.#samples.slice(windowStart);
      const cycles = listInitialTemplates(samples)
        .map((initialTemplate) => discoverCycles(samples, initialTemplate, isFinal, evidenceFactor))
        .find(({ length }) => length > 0);
      if (!cycles) continue;
      // Earlier cycles of a large movement may precede the window.
      const template = computeMeanExcursion(cycles);
      const isLarge = computeShapeNorm(template) >= LARGE_SHAPE_NORM;
      const allCycles = isLarge ? findEarliestCycles(this.#samples, template, isFinal) : [];
      return this.#acceptCycles(allCycles.length >= cycles.length ? allCycles : cycles);
    }
    return [];
  }

  #acceptCycles(cycles: Cycle[], template = computeMeanExcursion(cycles)): Cycle[] {
    const lastCycle = cycles[cycles.length - 1];
    this.#movement = { template, lastCycle };
    this.#samples = this.#samples.filter(({ time }) => time >= lastCycle.end);
    return cycles;
  }
}
