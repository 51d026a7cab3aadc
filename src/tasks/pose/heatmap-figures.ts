// The figures of a report that show heatmaps: each model's own, and the teacher's beside the labels'.

import { basename } from "node:path";
import { withPredictor } from "../../backend/predictor.js";
import type { PoseCard, Predictor } from "../../core/card.js";
import {
  composeAffine,
  computeCropToImageAffine,
  computeDistance,
  expandToAspectRatio,
  invertAffine,
  transformPoint,
} from "../../core/geometry.js";
import { type Pixels, warpAffine } from "../../core/image.js";
import { clamp } from "../../core/math.js";
import { unstackArray } from "../../core/ndarray.js";
import type { GridImage, ImageGrid } from "../../core/report-data.js";
import { getHeatmapStride, getKeypointCodec } from "../../runtime/pose/codecs.js";
import { findJointIndices, type Keypoint, type Skeleton } from "../../runtime/pose/skeleton.js";
import { encodeReportImage, type ReportModel, selectEvenlySpaced } from "../../train/report-figures.js";
import type { Person, PersonInstance } from "./datasets/dataset.js";
import type { CropLoader } from "./loader.js";
import { computeDefaultSigma, HEATMAP_STRIDE } from "./models/head.js";
import type { EstimationContext } from "./predict/estimate.js";
import { FIGURE_SAMPLE_COUNT, loadThumbnail, THUMBNAIL_SIZE, type Thumbnail } from "./thumbnails.js";

/** One joint's heatmap at the thumbnail's size, in which a target's peak is 255. */
type HeatmapPlane = Pixels["data"];
type FigureContext = Omit<EstimationContext, "flip">;

const PLANE_LENGTH = THUMBNAIL_SIZE.width * THUMBNAIL_SIZE.height;
/** The colors of the labels and the predictions in every figure. */
const LABEL_COLOR = [86, 180, 233];
const PREDICTION_COLOR = [230, 159, 0];

/** Renders `keypoint`, in image coordinates, as a Gaussian as wide as the targets of the model of `card`. */
function renderGaussian(keypoint: Keypoint, { imageToThumbnail }: Thumbnail, card: PoseCard): HeatmapPlane {
  const { input, sigma: heatmapSigma = computeDefaultSigma(input) } = card;
  const sigma = (heatmapSigma * HEATMAP_STRIDE * THUMBNAIL_SIZE.width) / Math.max(input.width, input.height);
  const center = transformPoint(imageToThumbnail, keypoint);
  const [columns, rows] = [center.x, center.y].map((position) =>
    Array.from({ length: THUMBNAIL_SIZE.width }, (_, index) => Math.exp(-0.5 * ((index - position) / sigma) ** 2)),
  );
  const peak = 255 * clamp(keypoint.score, 0, 1);
  const plane = new Uint8Array(PLANE_LENGTH);
  for (const [y, rowValue] of rows.entries()) {
    if (peak * rowValue >= 1)
      plane.set(
        columns.map((value) => peak * rowValue * value),
        y * columns.length,
      );
  }
  return plane;
}

/** Returns the heatmap of each of the model's joints. Those of a model that outputs keypoints are Gaussians. */
async function predictHeatmapPlanes(
  predictor: Predictor<PoseCard>,
  instance: PersonInstance,
  thumbnail: Thumbnail,
  loader: CropLoader,
): Promise<HeatmapPlane[]> {
  const { card } = predictor;
  const { input, peak = 1 } = card;
  const crop = expandToAspectRatio(instance.box, input);
  const [output] = unstackArray(await predictor.run(await loader.loadPixels([{ ...instance, crop }], input)));
  if (card.codec === "keypoints") {
    const keypoints = getKeypointCodec(card).decode(output, crop);
    return keypoints.map((keypoint) => renderGaussian(keypoint, thumbnail, card));
  }
  const [, height, width] = output.shape;
  const xStride = getHeatmapStride(card, "width", width);
  const yStride = getHeatmapStride(card, "height", height);
  const heatmapToImage = composeAffine([xStride, 0, 0, 0, yStride, 0], computeCropToImageAffine(crop, input));
  const thumbnailToHeatmap = invertAffine(composeAffine(heatmapToImage, thumbnail.imageToThumbnail));
  return unstackArray(output).map((heatmap) => {
    const data = Uint8Array.from(heatmap.data, (value) => clamp((255 * value) / peak, 0, 255));
    return warpAffine({ width, height, channels: 1, data }, thumbnailToHeatmap, THUMBNAIL_SIZE).data;
  });
}

/** Returns the maximum over joints of `planes`, each less its entry of `subtractedPlanes`. It is at least 0. */
function computeMaxOverJoints(
  planes: readonly HeatmapPlane[],
  subtractedPlanes: readonly HeatmapPlane[] = [],
): HeatmapPlane {
  const maxima = new Uint8Array(PLANE_LENGTH);
  const zeros = new Uint8Array(PLANE_LENGTH);
  for (const [joint, plane] of planes.entries()) {
    const subtracted = subtractedPlanes[joint] ?? zeros;
    for (let i = 0; i < PLANE_LENGTH; i++) maxima[i] = Math.max(maxima[i], plane[i] - subtracted[i]);
  }
  return maxima;
}

/** Adds `getLight`, from 0 to 1 for each channel, to a darkened grayscale copy of `thumbnail`. */
function encodeOverlay(
  { pixels }: Thumbnail,
  getLight: (pixelIndex: number, channel: number) => number,
): Promise<GridImage> {
  const data = pixels.data.map((_, index) => {
    const offset = index - (index % 3);
    const gray = (pixels.data[offset] + pixels.data[offset + 1] + pixels.data[offset + 2]) / 9;
    return gray + (255 - gray) * clamp(getLight(offset / 3, index % 3), 0, 1);
  });
  return encodeReportImage({ ...pixels, data });
}

/** Overlays the maximum of `planes`, in a red-yellow-white colormap of increasing lightness. */
function encodeHeatmapOverlay(thumbnail: Thumbnail, planes: readonly HeatmapPlane[]): Promise<GridImage> {
  const heatmap = computeMaxOverJoints(planes);
  return encodeOverlay(thumbnail, (pixelIndex, channel) => (2.5 * heatmap[pixelIndex]) / 255 - 0.75 * channel);
}

function encodeDifferenceOverlay(
  thumbnail: Thumbnail,
  labelPlanes: readonly HeatmapPlane[],
  teacherPlanes: readonly HeatmapPlane[],
): Promise<GridImage> {
  const labelExcess = computeMaxOverJoints(labelPlanes, teacherPlanes);
  const teacherExcess = computeMaxOverJoints(teacherPlanes, labelPlanes);
  return encodeOverlay(
    thumbnail,
    (index, channel) =>
      (labelExcess[index] * LABEL_COLOR[channel] + teacherExcess[index] * PREDICTION_COLOR[channel]) / 255 ** 2,
  );
}

/** Creates a grid of heatmap overlays, with one row for each of `models` and one column for each sampled instance. */
export async function createHeatmapGrid(
  models: readonly ReportModel<PoseCard>[],
  instances: readonly PersonInstance[],
  { loader, hardware }: FigureContext,
): Promise<ImageGrid> {
  const sampledInstances = selectEvenlySpaced(instances, FIGURE_SAMPLE_COUNT);
  const thumbnails = await Promise.all(sampledInstances.map((instance) => loadThumbnail(instance, loader)));
  const renderRow = (predictor: Predictor<PoseCard>): Promise<GridImage[]> =>
    Promise.all(
      thumbnails.map(async (thumbnail, index) =>
        encodeHeatmapOverlay(
          thumbnail,
          await predictHeatmapPlanes(predictor, sampledInstances[index], thumbnail, loader),
        ),
      ),
    );
  const rows: ImageGrid["rows"] = [];
  for (const { name, model } of models) rows.push({ name, pictures: await withPredictor(model, hardware, renderRow) });
  const caption =
    "The maximum over all joints' heatmaps. Red is low confidence, and white is the peak value of a target.";
  return { kind: "album", title: "Heatmaps", caption, rows };
}

/** Returns the joint at which a confident teacher is furthest from the label, and that distance times its score. */
function findLargestDifference(
  { joints, box }: Person,
  teacherPose: readonly (Keypoint | undefined)[],
): { jointIndex: number; difference: number } {
  const differences = joints.map((label, jointIndex) => {
    const keypoint = teacherPose[jointIndex];
    return label && keypoint ? keypoint.score * computeDistance(label, keypoint) : 0;
  });
  const maxDifference = Math.max(...differences);
  const difference = maxDifference / Math.max(box.width, box.height);
  return { jointIndex: differences.indexOf(maxDifference), difference };
}

/**
 * Creates Figure 3 of the FPD paper: the labels' heatmaps, the teacher's, and their difference, for the `people` on
 * whom they differ most. `teacherPoses` are in the joint order of `skeleton`.
 */
export async function createLabelDifferenceGrid(
  { name, model }: ReportModel<PoseCard>,
  { people, teacherPoses }: { people: readonly Person[]; teacherPoses: readonly (readonly (Keypoint | undefined)[])[] },
  skeleton: Skeleton,
  { loader, hardware }: FigureContext,
): Promise<ImageGrid> {
  const samples = people
    .map((person, index) => ({ person, ...findLargestDifference(person, teacherPoses[index]) }))
    .sort((a, b) => b.difference - a.difference)
    .slice(0, FIGURE_SAMPLE_COUNT);
  const commonJoints = [...findJointIndices(skeleton.joints, model.card.skeleton.joints).entries()].filter(
    ([, teacherIndex]) => teacherIndex >= 0,
  );

  async function renderColumn(predictor: Predictor<PoseCard>, person: Person, joint: string): Promise<GridImage[]> {
    const thumbnail = await loadThumbnail(person, loader);
    const planes = await predictHeatmapPlanes(predictor, person, thumbnail, loader);
    const teacherPlanes = commonJoints.map(([, teacherIndex]) => planes[teacherIndex]);
    const labelPlanes = commonJoints.map(([jointIndex]) => {
      const label = person.joints[jointIndex];
      return label ? renderGaussian({ ...label, score: 1 }, thumbnail, model.card) : new Uint8Array(PLANE_LENGTH);
    });
    return [
      { ...(await encodeReportImage(thumbnail.pixels)), caption: basename(person.image) },
      await encodeHeatmapOverlay(thumbnail, labelPlanes),
      await encodeHeatmapOverlay(thumbnail, teacherPlanes),
      { ...(await encodeDifferenceOverlay(thumbnail, labelPlanes, teacherPlanes)), caption: joint },
    ];
  }

  const columns = await withPredictor(model, hardware, (predictor) =>
    Promise.all(samples.map(({ person, jointIndex }) => renderColumn(predictor, person, skeleton.joints[jointIndex]))),
  );
  return {
    kind: "album",
    title: `Labels and ${name}`,
    caption:
      `The people on whom the ${name} most confidently contradicts a label, and that joint. The difference is blue ` +
      `where a joint's label exceeds its heatmap, and orange where the heatmap does. It can reveal a wrong or missing label.`,
    rows: ["image", "labels", name, "difference"].map((rowName, row) => ({
      name: rowName,
      pictures: columns.map((column) => column[row]),
    })),
  };
}
