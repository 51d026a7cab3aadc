import { withPredictor } from "../../backend/predictor.js";
import type { PoseCard } from "../../core/card.js";
import { computeCropToImageAffine, expandToAspectRatio, invertAffine, transformPoint } from "../../core/geometry.js";
import { unstackPixels } from "../../core/image.js";
import type { SamplePreview } from "../../data/dataset.js";
import { SpillFile } from "../../data/spill-file.js";
import type { CheckedUnlabelledData } from "../../data/validation.js";
import { isPoseConfident } from "../../runtime/pose/estimator.js";
import { isKeypointConfident, type Skeleton } from "../../runtime/pose/skeleton.js";
import { type DataContext, getEvalHardware } from "../../train/data-module.js";
import { selectEvenlySpaced } from "../../train/report-figures.js";
import type { PoseEstimate } from "./datasets/dataset.js";
import { extractPersonCrops, readSpilledCrops, type UnlabelledCrop } from "./datasets/unlabelled-crops.js";
import { resolvePoseInputSize } from "./defaults.js";
import { CropLoader } from "./loader.js";
import { estimatePoses } from "./predict/estimate.js";
import type { PoseRecipe } from "./recipes.js";

const PREVIEW_COUNT = 20;
const PREVIEW_SIZE = { width: 304, height: 304 };

async function createPreview(
  { image, bytes, box, time }: UnlabelledCrop,
  { keypoints }: PoseEstimate,
  skeleton: Skeleton,
  loader: CropLoader,
): Promise<SamplePreview> {
  const crop = expandToAspectRatio(box, PREVIEW_SIZE);
  const imageToPreview = invertAffine(computeCropToImageAffine(crop, PREVIEW_SIZE));
  const joints = keypoints.map((point) => (isKeypointConfident(point) ? transformPoint(imageToPreview, point) : null));
  const timestamp = time === undefined ? "" : `, ${time.toFixed(1)}s`;
  return {
    label: `${joints.filter(Boolean).length}/${joints.length}${timestamp}`,
    file: image,
    images: unstackPixels(await loader.loadPixels([{ image, bytes, crop }], PREVIEW_SIZE)),
    poses: { skeleton, joints: [joints] },
  };
}

/** Extracts the unlabelled crops as `distill` would, and previews a sample of them with the first teacher's keypoints. */
export async function checkUnlabelledPoses(
  recipe: PoseRecipe,
  context: DataContext<PoseCard>,
): Promise<CheckedUnlabelledData> {
  const [teacher] = context.teachers;
  const hardware = getEvalHardware(context.device);
  using spillFile = new SpillFile();
  const inputSize = resolvePoseInputSize(recipe, context);
  const { crops, ...fileSummary } = await extractPersonCrops(
    recipe.unlabelled ?? [],
    { ...recipe, skipUnreadable: true },
    inputSize,
    spillFile,
    context,
  );
  const samples = readSpilledCrops(selectEvenlySpaced(crops, PREVIEW_COUNT));
  await using loader = new CropLoader(context.device, false);
  const estimates = await withPredictor(teacher, hardware, (predictor) =>
    estimatePoses(predictor, samples, { loader, hardware, flip: false }),
  );
  return {
    ...fileSummary,
    sampleCount: crops.length,
    confidentPreviewCount: estimates.filter(({ keypoints }) => isPoseConfident(keypoints)).length,
    previews: await Promise.all(
      samples.map((sample, index) => createPreview(sample, estimates[index], teacher.card.skeleton, loader)),
    ),
  };
}
