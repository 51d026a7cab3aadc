// The contents of models.json, which `serve` sends to its page.

import type { TaskName } from "./card.js";

export interface PageModel {
  readonly name: string;
  readonly task: TaskName;
  readonly url: string;
  /** The fingerprint of the model's weights. */
  readonly fingerprint: string;
  /** The pose model that extracts the keypoints of a keypoint action model. */
  readonly poseModelUrl?: string;
}

export interface PageManifest {
  readonly models: readonly PageModel[];
  /** The URLs of the person detector and the segmenter. */
  readonly detector?: string;
  readonly segmenter?: string;
}
