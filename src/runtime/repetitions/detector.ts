import type { Person } from "../pose/estimator.js";

/** How long samples are retained. It limits the duration of a repetition that is detected without thresholds. */
export const HISTORY_SECONDS = 40;

/** A time interval, in seconds. */
export interface Interval {
  readonly start: number;
  readonly end: number;
}

/** Finds the intervals of repetitions in one stream of poses, whose times increase. */
export interface RepetitionDetector {
  /** Returns the repetitions that `person`, at `time`, completes or confirms. */
  next(person: Person<string>, time: number): Interval[];
  /** Returns the repetitions that are pending at `time`, the end of the stream. */
  finish(time: number): Interval[];
}
