// The schema of comparison.json, so property names are stored. Scores are in percent, and gains in percentage points.

import type { TaskName } from "../core/card.js";
import type { Metrics } from "../core/metrics.js";

export const COMPARISON_FILES = {
  plan: "plan.json",
  json: "comparison.json",
  csv: "comparison.csv",
  report: "report.html",
};

/** A verdict is "withheld" if the evaluated split has a known leak. */
export type Verdict = "better" | "worse" | "not distinguishable" | "withheld";

export interface ComparedRun {
  readonly seed: number;
  /** The run's directory, relative to the comparison's. */
  readonly folder: string;
  readonly metrics: Metrics;
}

export interface ComparedModel {
  /** The display name, which is unique in the comparison. It may contain user input, such as file names. */
  readonly name: string;
  readonly architecture: string;
  readonly parameters: number;
  readonly gmacs: number;
  /** The latency for one sample, in float32, on the comparison's device. */
  readonly latencyMs: number;
  /** The mean metrics over the seeds. They are empty for a teacher that cannot be scored like the other rows. */
  readonly metrics: Metrics;
  /** The published metrics of this model, if the recipe is a published table. */
  readonly published?: Metrics;
  /** The known leaks that inflate `metrics`. Absent if there is none. */
  readonly leaks?: readonly string[];
}

export interface ComparedTeacher extends ComparedModel {
  readonly model: string;
}

export interface ComparedControl extends ComparedModel {
  readonly steps: number;
  /** The labelled and unlabelled samples of one training step. */
  readonly samplesPerStep: number;
  /** The mean primary metric on the validation split. Absent unless that split is separate from the evaluated one. */
  readonly validationScore?: number;
  readonly runs: readonly ComparedRun[];
  /** The standard deviation of the primary metric over the seeds, or null with one seed. */
  readonly spread: number | null;
}

export interface Gain {
  /** The improvement over the control in percentage points, averaged over the seeds. */
  readonly gain: number;
  /** The 95% confidence interval of `gain`, or null if the test data has too few groups. */
  readonly interval: readonly [number, number] | null;
}

export interface ComparedStudent extends ComparedControl, Gain {
  /** The name of the control against which `gain` is measured. */
  readonly control: string;
  /**
   * `gain` in percent of the gap from the control to the best teacher, or null unless a teacher is clearly better
   * and there is no known leak.
   */
  readonly gapRecovered: number | null;
  readonly verdict: Verdict;
}

export interface Comparison {
  readonly version: 1;
  readonly task: TaskName;
  readonly out: string;
  /** The primary metric, to which every `spread`, `gain` and `verdict` refers. */
  readonly metric: string;
  /** The name of the evaluated split. */
  readonly split: string;
  readonly samples: number;
  /** Pose: the joints on which every row is scored, if they are not all of the data's. */
  readonly joints?: readonly string[];
  /** The number of independent groups of samples that the bootstrap resamples. */
  readonly groups: number;
  /** The seeds that have finished. The file is rewritten after each seed. */
  readonly seeds: readonly number[];
  readonly device: string;
  readonly teachers: readonly ComparedTeacher[];
  /** There is one control, unless a swept setting also affects training without a teacher. */
  readonly controls: readonly ComparedControl[];
  readonly students: readonly ComparedStudent[];
  /** The name of the student with the highest `validationScore`, if several students have one. */
  readonly selected?: string;
  /** The source of the `published` metrics: "the paper's", or "the code's" for its authors' code. */
  readonly publishedBy?: string;
  /** Warnings about the validity of the verdicts. */
  readonly cautions: readonly string[];
}

/** Returns how many times as many samples `student` trained on as `control`, over all steps. */
export function computeSampleRatio(student: ComparedControl, control: ComparedControl): number {
  return (student.steps * student.samplesPerStep) / (control.steps * control.samplesPerStep);
}
