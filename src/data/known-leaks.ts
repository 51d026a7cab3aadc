import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { sum } from "../core/math.js";

/** A reason why the score on an evaluated split is too high. */
export interface KnownLeak {
  /** One sentence. */
  readonly description: string;
  /** The fraction of the evaluated samples that it affects. */
  readonly fraction: number;
}

/** The leaks into an evaluated split, one sentence each. A key is absent if it has none. */
export interface LeakSummary {
  /**
   * The leaks that invalidate the score: from the training split, from the training data of a teacher or of the --init
   * model, or from the evaluated model's own training data.
   */
  readonly leaks?: readonly string[];
  /** The leaks that affect under 1% of the samples. The official splits of benchmarks such as LSP have them. */
  readonly minorLeaks?: readonly string[];
  /** The sum of the fractions of the samples that `minorLeaks` affect. */
  readonly minorLeakFraction?: number;
}

const MIN_MAJOR_FRACTION = 0.01;

export function summarizeLeaks(knownLeaks: readonly KnownLeak[]): LeakSummary {
  const groups = Map.groupBy(knownLeaks, ({ fraction }) => (fraction < MIN_MAJOR_FRACTION ? "minorLeaks" : "leaks"));
  const minorLeakFraction = sum(groups.get("minorLeaks")?.map(({ fraction }) => fraction) ?? []);
  return {
    ...Object.fromEntries([...groups].map(([key, leaks]) => [key, leaks.map(({ description }) => description)])),
    ...(minorLeakFraction > 0 && { minorLeakFraction }),
  };
}

export function logLeaks(knownLeaks: readonly KnownLeak[], notify: JobEventListener): void {
  for (const { description } of knownLeaks) notify(createNoteEvent(description));
}
