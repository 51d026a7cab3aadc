import type { PoseCard, Predictor } from "../../../core/card.js";
import type { JobEventListener } from "../../../core/events.js";
import { expandToAspectRatio } from "../../../core/geometry.js";
import { mapWithConcurrency, predictInBatches } from "../../../data/prefetch.js";
import { readImageHeader } from "../../../media/images.js";
import {
  createFullImageRoi,
  createPersonFactory,
  type Person,
  predictCropKeypoints,
} from "../../../runtime/pose/estimator.js";
import type { Hardware } from "../../../torch/device.js";
import { selectByDevice } from "../../../train/recipe.js";
import type { InferenceContext } from "../../../train/task.js";
import type { PersonInstance, PoseEstimate } from "../datasets/dataset.js";
import { CropLoader } from "../loader.js";

export interface EstimationContext {
  readonly loader: CropLoader;
  readonly hardware: Hardware;
  /** Whether to average with the heatmaps of the flipped crop. It has no effect without left/right joint pairs. */
  readonly flip: boolean;
  readonly notify?: JobEventListener;
}

export type PoseInferenceContext = InferenceContext & Pick<EstimationContext, "flip">;

/** The input pixels in one batch: enough to saturate the device, and on a CPU few enough to fit in its caches. */
const PIXELS_PER_BATCH = { cpu: 2 ** 17, gpu: 2 ** 22 };

/** Predicts the keypoints of each of `instances`, in image coordinates. */
export async function estimatePoses(
  predictor: Predictor<PoseCard>,
  instances: readonly PersonInstance[],
  { loader, hardware, flip, notify }: EstimationContext,
): Promise<PoseEstimate[]> {
  const { input } = predictor.card;
  const samples = instances.map((instance) => ({ ...instance, crop: expandToAspectRatio(instance.box, input) }));
  const poses = await predictInBatches(
    samples,
    {
      batchSize: Math.ceil(selectByDevice(PIXELS_PER_BATCH, hardware.device) / (input.width * input.height)),
      loadBatch: (batchSamples) => loader.loadPixels(batchSamples, input),
      predictBatch(pixels, batchSamples) {
        const crops = batchSamples.map(({ crop }) => crop);
        return predictCropKeypoints(predictor, pixels, crops, flip);
      },
    },
    notify,
  );
  return poses.map((keypoints, index) => ({ subject: instances[index], crop: samples[index].crop, keypoints }));
}

/** Predicts one pose for each of `imagePaths`, treating each full image as the crop of one person. */
export async function predictImagePoses(
  predictor: Predictor<PoseCard>,
  imagePaths: readonly string[],
  context: PoseInferenceContext,
): Promise<Person[]> {
  const headers = await mapWithConcurrency(imagePaths, readImageHeader);
  const rois = headers.map(({ orientedSize }) => createFullImageRoi(orientedSize));
  const instances = imagePaths.map((image, index) => ({ image, box: rois[index].crop }));
  await using loader = new CropLoader(context.hardware.device, false);
  const estimates = await estimatePoses(predictor, instances, { ...context, loader });
  const createPerson = createPersonFactory(predictor.card.skeleton.joints);
  return estimates.map(({ keypoints }, index) => createPerson(rois[index].box, keypoints));
}
