import { assertFiniteTime } from "../../core/errors.js";
import { median } from "../../core/math.js";
import { type AngleName, type AngleRecord, assertAngleExists } from "../pose/angles.js";
import type { Person } from "../pose/estimator.js";
import { CycleDetector } from "./cycle-detector.js";
import { HISTORY_SECONDS, type Interval, type RepetitionDetector } from "./detector.js";
import { type RepetitionOptions, ThresholdDetector, validateRepetitionOptions } from "./thresholds.js";

/** Frames that follow the previous sample more closely are skipped, which bounds the history's length. */
const MIN_SAMPLE_INTERVAL_SECONDS = 1 / 40;
/** An angle may reach its extreme just outside a repetition, so ranges cover this fraction more on either side. */
const RANGE_MARGIN_FRACTION = 0.1;

/** The extremes of an angle during one repetition, and their difference, in degrees. */
export interface AngleRange {
  readonly min: number;
  readonly max: number;
  readonly range: number;
}

/** One repetition. `start` and `end` are in seconds. */
export interface Repetition<Angle extends string = AngleName> extends Interval {
  /** The range of motion of each angle that was measured in at least half of the repetition's frames. */
  readonly angles: AngleRecord<Angle, AngleRange>;
}

interface AngleSample {
  readonly time: number;
  readonly angles: AngleRecord<string>;
}

/** Returns the median of three consecutive `values` around each one, which removes single-frame outliers. */
function applyMedianFilter(values: readonly number[]): number[] {
  return values.map((value, index) => median([values[index - 1] ?? value, value, values[index + 1] ?? value]));
}

function computeAngleRanges(samples: readonly AngleSample[]): AngleRecord<string, AngleRange> {
  const names = new Set(samples.flatMap(({ angles }) => Object.keys(angles)));
  const entries = [...names].flatMap((name) => {
    const values = applyMedianFilter(samples.flatMap(({ angles }) => angles[name] ?? []));
    const [min, max] = [Math.min(...values), Math.max(...values)];
    return 2 * values.length < samples.length ? [] : [[name, { min, max, range: max - min }]];
  });
  return Object.fromEntries(entries);
}

/** Counts one person's repetitions in a stream of poses, in bounded memory. */
export class RepetitionCounter<Angle extends string = AngleName> {
  readonly #options?: RepetitionOptions<string>;
  #count = 0;
  #detector: RepetitionDetector;
  #samples: AngleSample[] = [];

  /** Without `options`, any cyclic movement is counted. */
  constructor(options?: RepetitionOptions<NoInfer<Angle>>) {
    if (options) validateRepetitionOptions(options);
    this.#options = options;
    this.#detector = this.#createDetector();
  }

  /** The number of repetitions that have been returned. */
  get count(): number {
    return this.#count;
  }

  /**
   * Returns the repetitions that the frame at `seconds` completes or confirms. `person` is undefined if nobody is
   * visible. A decrease in `seconds` finishes the stream, and starts a new one.
   */
  next(person: Person<Angle> | undefined, seconds: number): Repetition<Angle>[] {
    assertFiniteTime(seconds);
    const elapsedSeconds = seconds - (this.#samples.at(-1)?.time ?? -Infinity);
    if (elapsedSeconds < 0) return [...this.finish(), ...this.next(person, seconds)];
    if (!person || elapsedSeconds < MIN_SAMPLE_INTERVAL_SECONDS) return [];
    if (this.#options && this.#samples.length === 0) {
      assertAngleExists(
        this.#options.angle,
        person.keypoints.map(({ name }) => name),
      );
    }
    this.#samples.push({ time: seconds, angles: person.angles });
    while (seconds - this.#samples[0].time > HISTORY_SECONDS) this.#samples.shift();
    return this.#toRepetitions(this.#detector.next(person as Person<string>, seconds));
  }

  /** Ends the stream, and returns the repetitions that were still pending. */
  finish(): Repetition<Angle>[] {
    const repetitions = this.#toRepetitions(this.#detector.finish(this.#samples.at(-1)?.time ?? 0));
    this.#detector = this.#createDetector();
    this.#samples = [];
    return repetitions;
  }

  #createDetector(): RepetitionDetector {
    return this.#options ? new ThresholdDetector(this.#options) : new CycleDetector();
  }

  #toRepetitions(intervals: readonly Interval[]): Repetition<Angle>[] {
    this.#count += intervals.length;
    return intervals.map(({ start, end }) => {
      const margin = RANGE_MARGIN_FRACTION * (end - start);
      const angles = computeAngleRanges(
        this.#samples.filter(({ time }) => time >= start - margin && time <= end + margin),
      );
      return { start, end, angles: angles as AngleRecord<Angle, AngleRange> };
    });
  }
}
