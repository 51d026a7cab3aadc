// A teacher that outputs keypoints runs once on each person's unaugmented crop. Keypoints follow every augmentation
// exactly, so the loader transforms them as it does the labels, and adds them to the batch.

import type { PoseCard } from "../../core/card.js";
import { type Crop, composeAffine, invertAffine, transformPoint } from "../../core/geometry.js";
import { range } from "../../core/math.js";
import { createFloat32Array, getByteView, type NdArray } from "../../core/ndarray.js";
import { computeKeyPrefix, readCachedOutputs, writeCachedOutputs } from "../../distill/output-cache.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { isOnnxModel, type OnnxModel, type TeacherModel } from "../../models/model-file.js";
import type { Tensors } from "../../torch/tensor.js";
import type { CropLoader, CropSample } from "./loader.js";
import { computeInputToImageAffine } from "./transforms.js";

type KeypointTeacher = OnnxModel<PoseCard>;
type AugmentedPerson = CropSample & { readonly box: Crop };

export function isKeypointTeacher(teacher: TeacherModel<PoseCard>): teacher is KeypointTeacher {
  return isOnnxModel(teacher) && teacher.card.codec === "keypoints";
}

/** Returns the batch key of the keypoints [B, K, 3] of `teacher`, in pixels of each crop at the teacher's input size. */
export const getKeypointsKey = ({ fingerprint: digest }: KeypointTeacher): string => `keypoints/${digest}`;

/** See `Task.createBatchOutputReader`. */
export function createKeypointReader(teacher: TeacherModel<PoseCard>): ((batch: Tensors) => Tensors) | undefined {
  return isKeypointTeacher(teacher) ? (batch) => ({ keypoints: batch[getKeypointsKey(teacher)] }) : undefined;
}

/** One teacher's keypoints for each person, in memory and in the disk cache. */
export class KeypointCache {
  readonly #keypointsByView = new Map<string, Promise<Float32Array>>();
  #keyPrefix?: Promise<string>;

  constructor(
    readonly teacher: KeypointTeacher,
    private readonly loader: CropLoader,
  ) {}

  /** Returns the keypoints in each sample's augmented `crop`. See `getKeypointsKey`. */
  async loadBatch(samples: readonly AugmentedPerson[]): Promise<NdArray> {
    const { input, skeleton } = this.teacher.card;
    const { joints, mirror } = skeleton;
    const poses = samples.map(async (sample) => {
      // Without left/right pairs, keypoints cannot be flipped, so the flipped crop is a second view.
      const view = { ...sample.box, flipped: !mirror && sample.crop.flipped };
      const keypoints = await this.#getKeypoints({ image: sample.image, bytes: sample.bytes, crop: view });
      const imageToCrop = invertAffine(computeInputToImageAffine(sample.crop, input));
      const viewToCrop = composeAffine(computeInputToImageAffine(view, input), imageToCrop);
      return (sample.crop.flipped && mirror ? mirror : range(joints.length)).flatMap((joint) => {
        const [viewX, viewY, score] = keypoints.subarray(3 * joint);
        const { x, y } = transformPoint(viewToCrop, { x: viewX, y: viewY });
        return [x, y, score];
      });
    });
    return createFloat32Array((await Promise.all(poses)).flat(), [samples.length, joints.length, 3]);
  }

  #getKeypoints(view: CropSample): Promise<Float32Array> {
    const key = fingerprint([view.bytes ?? view.image, JSON.stringify(view.crop)]);
    return this.#keypointsByView.getOrInsertComputed(key, () => this.#readOrPredict(view));
  }

  async #readOrPredict(view: CropSample): Promise<Float32Array> {
    const { card, predictor } = this.teacher;
    const pixels = await this.loader.loadPixels([view], card.input);
    this.#keyPrefix ??= computeKeyPrefix(card, predictor, this.teacher.fingerprint);
    const key = (await this.#keyPrefix) + fingerprint([getByteView(pixels)]);
    const cachedOutputs = await readCachedOutputs(key);
    if (cachedOutputs) return (cachedOutputs.keypoints.data as Float32Array).slice();
    const keypoints = await predictor.run(pixels);
    await writeCachedOutputs(key, { keypoints });
    return keypoints.data.slice();
  }
}
