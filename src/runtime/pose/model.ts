import type { PoseCard } from "../../core/card.js";
import type { PersonBox } from "../../core/geometry.js";
import type { Detector } from "../detection/detector.js";
import { LoadedModel } from "../loaded-model.js";
import type { AngleName } from "./angles.js";
import { createPoseEstimator, estimateImagePoses, type Person } from "./estimator.js";
import { PoseTracker, type TrackedPerson, type TrackOptions } from "./tracker.js";

export interface EstimateOptions {
  /** A tight box for each person. Without boxes or a detector, the image is treated as one person's crop. */
  readonly boxes?: readonly PersonBox[];
  readonly detector?: Detector;
  /** Whether to average with the flipped crop, as `lissom predict` does. The default is true; it doubles the latency. */
  readonly flip?: boolean;
}

export interface ImageTracker<Image, Angle extends string> {
  /** Returns the people in the frame at time `seconds`. Await each call before the next. */
  next(frame: Image, seconds: number, boxes?: readonly PersonBox[]): Promise<TrackedPerson<Angle>[]>;
}

export class PoseModel<Image> extends LoadedModel<PoseCard, Image> {
  /** Estimates the pose of each person in `image`, in its pixel coordinates. `Angle` names a custom skeleton's angles. */
  async estimate<Angle extends string = AngleName>(
    image: Image,
    { boxes, detector, flip = true }: EstimateOptions = {},
  ): Promise<Person<NoInfer<Angle>>[]> {
    const estimator = createPoseEstimator(this.predictor, flip);
    const people = await estimateImagePoses(estimator, await this.platform.decodeImage(image), boxes ?? detector);
    return people as Person<string>[];
  }

  /** Creates a tracker for one video. It runs the model once per frame, without the flip test. */
  track<Angle extends string = AngleName>(options: TrackOptions = {}): ImageTracker<Image, Angle> {
    const tracker = new PoseTracker(createPoseEstimator(this.predictor, false), options);
    return {
      next: async (frame, seconds, boxes) =>
        (await tracker.next(await this.platform.decodeImage(frame), seconds, boxes)) as TrackedPerson<string>[],
    };
  }
}
