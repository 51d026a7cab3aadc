// The public API of the "lissom" package. Each function mirrors one command.

// The type declarations use `Disposable`, which the `lib` of a consuming project may lack.
/// <reference lib="esnext.disposable" preserve="true" />

export type { ActionCard, GaitCard, ModelCard, PoseCard, TaskName } from "../core/card.js";
export { UserError } from "../core/errors.js";
export type { JobEvent } from "../core/events.js";
export type { Metrics } from "../core/metrics.js";
export type { BenchResult } from "../experiments/benchmark.js";
export type { CheckResult } from "../jobs/check.js";
export type { DemoResult } from "../jobs/demo.js";
export type { Diagnosis } from "../jobs/doctor.js";
export type { ExportResult } from "../jobs/export.js";
export type { IdentifyResult } from "../jobs/gallery.js";
export type { PrelabelResult } from "../jobs/prelabel.js";
export type { Site } from "../launcher/server.js";
export type { Comparison, Verdict } from "../report/comparison.js";
export type { Person } from "../runtime/pose/estimator.js";
export type { Keypoint, Skeleton } from "../runtime/pose/skeleton.js";
export type { ActionRecipeInput as ActionRecipe } from "../tasks/action/recipes.js";
export type { GallerySummary } from "../tasks/gait/predict/gallery.js";
export type { GaitRecipeInput as GaitRecipe } from "../tasks/gait/recipes.js";
export type { PoseRecipeInput as PoseRecipe } from "../tasks/pose/recipes.js";
export type { Predictions } from "../tasks/registry.js";
export type { Evaluation } from "../train/data-module.js";
export type { RunResult } from "../train/run.js";
export { type ExportOptions, exportModel } from "./export.js";
export { type EnrollOptions, enroll, gallery, type IdentifyOptions, identify } from "./gallery.js";
export { type ImportOptions, type ImportResult, importModel } from "./import.js";
export { type EvaluateOptions, evaluate, type PredictOptions, predict, type ScoreOptions, score } from "./inference.js";
export { type PrelabelOptions, prelabel } from "./prelabel.js";
export { type ResumeOptions, resume } from "./resume.js";
export { type ServeOptions, serve } from "./serve.js";
export {
  type BenchOptions,
  bench,
  type CheckOptions,
  check,
  type DemoOptions,
  demo,
  doctor,
  type ReportResult,
  report,
  runScript,
} from "./tools.js";
export {
  type CompareOptions,
  compare,
  distill,
  type ExtendOptions,
  extend,
  type TrainOptions,
  train,
} from "./training.js";
