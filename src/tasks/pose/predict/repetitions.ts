import { type Repetition, RepetitionCounter } from "../../../runtime/repetitions/counter.js";
import type { RepetitionOptions } from "../../../runtime/repetitions/thresholds.js";
import type { InputPredictions } from "../datasets/predictions.js";

export interface TrackedRepetition extends Repetition {
  /** The person's track ID at `start`. */
  readonly id: number;
}

interface CountingOptions {
  readonly thresholds?: RepetitionOptions<string>;
  /** Whether all tracks are the same person, who got a new ID after being lost. */
  readonly isOnePerson: boolean;
}

/** Counts the repetitions of each person in one video's `people`. The result is in order of end time. */
export function countRepetitions(
  people: InputPredictions["people"],
  { thresholds, isOnePerson }: CountingOptions,
): TrackedRepetition[] {
  const tracks = Map.groupBy(people, ({ id }) => (isOnePerson ? 1 : id)).values();
  const repetitions = tracks.flatMap((track) => {
    const counter = new RepetitionCounter<string>(thresholds);
    const idByTime = new Map(track.map(({ time, id }) => [time, id]));
    const completed = [...track.flatMap((person) => counter.next(person, person.time ?? 0)), ...counter.finish()];
    return completed.map((repetition) => ({ id: idByTime.get(repetition.start) ?? 1, ...repetition }));
  });
  return [...repetitions].sort((a, b) => a.end - b.end);
}
