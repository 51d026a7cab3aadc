/** Metric values by name, in percent. */
export type Metrics = Record<string, number>;

export interface Scores {
  /** The first entry is the primary metric, by which models are ranked. */
  readonly metrics: Metrics;
  /** The primary metric for each joint, class or condition, as in the benchmark's tables. */
  readonly breakdown: Metrics;
  /** Pose: the joints that were scored, if they are not all of the data's. */
  readonly joints?: readonly string[];
}

/** With fewer classes, a random guess is in the top five at least half of the time. */
const MIN_TOP5_CLASS_COUNT = 11;

/** Returns the metrics to display: all except top-5 accuracy, unless `breakdown` has enough classes for it. */
export function selectDisplayedMetrics(metrics: Metrics, breakdown: Metrics = {}): Metrics {
  const { top5, ...otherMetrics } = metrics;
  return Object.keys(breakdown).length < MIN_TOP5_CLASS_COUNT ? otherMetrics : metrics;
}

/** One sample's contribution to the primary metric, which is the weighted mean of the sample scores. */
export interface SampleScore {
  /** The subject or recording. Samples of one group are not independent, so the bootstrap resamples them together. */
  readonly group: string;
  readonly score: number;
  readonly weight: number;
}

/** Describes an evaluated split, such as "the test data (50 samples)". */
export function formatEvaluatedSplit({
  split,
  samples,
  joints,
}: { split: string; samples: number } & Pick<Scores, "joints">): string {
  const jointCount = joints ? `, ${joints.length} of its joints` : "";
  return `${split === "all" ? "all the data" : `the ${split} data`} (${samples} samples${jointCount})`;
}

/** Returns a sentence that names the scored joints, if they are not all of the data's. */
export function formatScoredJoints({ joints }: Pick<Scores, "joints">): string[] {
  return joints ? [`Scored joints: ${joints.join(", ")}.`] : [];
}
