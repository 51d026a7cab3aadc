import type { AngleName, RepetitionOptions } from "lissom/runtime/wasm";

export interface Exercise {
  readonly name: string;
  /** The angle that is drawn, and whose range of motion is listed. */
  readonly angle: AngleName;
  /** A repetition must cross both, in degrees. Without them, any cyclic movement counts. */
  readonly thresholds?: Pick<RepetitionOptions, "low" | "high">;
}

// Angles are measured in the image, so an exercise with thresholds must be filmed from the side of its joint.
export const EXERCISES: readonly Exercise[] = [
  { name: "Any exercise", angle: "left_knee" },
  { name: "Squats (left side view)", angle: "left_knee", thresholds: { low: 110, high: 150 } },
  { name: "Push-ups (left side view)", angle: "left_elbow", thresholds: { low: 110, high: 145 } },
  { name: "Biceps curls (left side view)", angle: "left_elbow", thresholds: { low: 70, high: 140 } },
];
