// The entry point of "lissom/runtime" in Node.

import { createLoaders, createVideoDecoder, type Models } from "../load.js";
import type { AngleName } from "../pose/angles.js";
import type { ImageTracker } from "../pose/model.js";
import { type Image, NODE_PLATFORM } from "./platform.js";

export * from "../shared.js";
export type { Image };
export type PoseModel = Models<Image>["pose"];
export type Tracker<Angle extends string = AngleName> = ImageTracker<Image, Angle>;
export type GaitModel = Models<Image>["gait"];
export type ActionModel = Models<Image>["action"];

export const { loadModel, loadDetector, loadSegmenter } = createLoaders(NODE_PLATFORM);
/** Yields the frames of a video file, in sequence. */
export const decodeVideo = createVideoDecoder(NODE_PLATFORM.decodeVideo);
