// The exports of "lissom/runtime" that are the same in Node and in browsers.

export type { ActionCard, GaitCard, ModelCard, PoseCard, TaskName } from "../core/card.js";
export { UserError } from "../core/errors.js";
export type { PersonBox } from "../core/geometry.js";
export type { ClassifyOptions } from "./action/model.js";
export type { TimedImage } from "./action/resampler.js";
export type { Activity, ActivityWindow } from "./action/timeline.js";
export type { Detector } from "./detection/detector.js";
export type { Segmenter } from "./detection/segmenter.js";
export type { Identity } from "./gait/gallery.js";
export type { Embedding, Gallery, IdentifyOptions } from "./gait/memory-gallery.js";
export type { EmbedOptions } from "./gait/model.js";
export type { DecodeVideoOptions, LoadOptions } from "./load.js";
export type { RawImage } from "./platform.js";
export type { AngleName } from "./pose/angles.js";
export { type DrawOptions, drawPeople } from "./pose/canvas.js";
export type { Person } from "./pose/estimator.js";
export type { EstimateOptions } from "./pose/model.js";
export type { Keypoint } from "./pose/skeleton.js";
export type { TrackedPerson, TrackOptions } from "./pose/tracker.js";
export { type AngleRange, type Repetition, RepetitionCounter } from "./repetitions/counter.js";
export type { RepetitionOptions } from "./repetitions/thresholds.js";
export type { Backend, FileSource, LoadProgress } from "./session.js";
