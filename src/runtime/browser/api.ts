// The exports of "lissom/runtime" and "lissom/runtime/wasm" that do not depend on ONNX Runtime's build.

import { createVideoDecoder, type Models } from "../load.js";
import type { AngleName } from "../pose/angles.js";
import type { ImageTracker } from "../pose/model.js";
import type { Image } from "./media.js";
import { decodeVideo as decodeBrowserVideo } from "./session.js";

export * from "../shared.js";
export type { Image };
export type PoseModel = Models<Image>["pose"];
export type Tracker<Angle extends string = AngleName> = ImageTracker<Image, Angle>;
export type GaitModel = Models<Image>["gait"];
export type ActionModel = Models<Image>["action"];

/** Yields the frames of a video file, in sequence. */
export const decodeVideo = createVideoDecoder(decodeBrowserVideo);
