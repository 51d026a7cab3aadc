// Detects repetitions as one angle's round trips between two thresholds.

import { UserError } from "../../core/errors.js";
import { median } from "../../core/math.js";
import type { AngleName } from "../pose/angles.js";
import type { Person } from "../pose/estimator.js";
import type { Interval, RepetitionDetector } from "./detector.js";

/** How long before the angle crosses the first threshold a repetition may start. */
const MAX_LEAD_SECONDS = 1;
/** A repetition starts at the last angle that is within this many degrees of the starting extreme. */
const START_TOLERANCE_DEGREES = 2;

export interface RepetitionOptions<Angle extends string = AngleName> {
  readonly angle: Angle;
  /** The angle must fall to `low` degrees and rise to `high` degrees in each repetition, in either order. */
  readonly low: number;
  readonly high: number;
}

export function validateRepetitionOptions({ angle, low, high }: RepetitionOptions<string>): void {
  if (typeof angle !== "string" || !(low > 0 && low < high && high < 180)) {
    throw new UserError(
      `Expected an angle's name and thresholds with 0 < low < high < 180, but angle is ${angle}, low is ${low} and high is ${high}.`,
    );
  }
}

/** A Schmitt trigger. The threshold that the angle reaches first is the resting side, on which repetitions end. */
export class ThresholdDetector implements RepetitionDetector {
  #recentDegrees: number[] = [];
  /** 1 for the high threshold, −1 for the low one, and 0 until either is reached. */
  #restSide = 0;
  #hasReachedFarSide = false;
  /** The latest samples on the resting side. */
  #restSamples: { readonly time: number; readonly degrees: number }[] = [];

  constructor(private readonly options: RepetitionOptions<string>) {}

  next({ angles }: Person<string>, time: number): Interval[] {
    const measuredDegrees = angles[this.options.angle];
    if (measuredDegrees === undefined) return [];
    this.#recentDegrees = [...this.#recentDegrees.slice(-2), measuredDegrees];
    // The median of three frames ignores a single-frame outlier.
    return this.#update(median(this.#recentDegrees), time);
  }

  /** The median lags by one frame, so the last angle is used as it is. */
  finish(time: number): Interval[] {
    return this.#recentDegrees.slice(-1).flatMap((degrees) => this.#update(degrees, time));
  }

  #update(degrees: number, time: number): Interval[] {
    const side = Number(degrees >= this.options.high) - Number(degrees <= this.options.low);
    if (side === 0) return [];
    this.#restSide ||= side;
    if (side !== this.#restSide) {
      this.#hasReachedFarSide = true;
      return [];
    }
    const intervals = this.#hasReachedFarSide ? [{ start: this.#findStartTime(), end: time }] : [];
    const recentSamples = this.#restSamples.filter((sample) => time - sample.time <= MAX_LEAD_SECONDS);
    this.#restSamples = [...(this.#hasReachedFarSide ? [] : recentSamples), { time, degrees }];
    this.#hasReachedFarSide = false;
    return intervals;
  }

  #findStartTime(): number {
    const depths = this.#restSamples.map(({ degrees }) => this.#restSide * degrees);
    const minDepth = Math.max(...depths) - START_TOLERANCE_DEGREES;
    return this.#restSamples[depths.findLastIndex((depth) => depth >= minDepth)].time;
  }
}
