import { basename } from "node:path";
import { partition } from "es-toolkit";
import type { PoseCard } from "../../core/card.js";
import type { JobEventListener } from "../../core/events.js";
import { computeDistance, type Point } from "../../core/geometry.js";
import { mean } from "../../core/math.js";
import { mapWithConcurrency } from "../../data/prefetch.js";
import type { SampleIdentity } from "../../data/sample-identity.js";
import { sampleSubset } from "../../data/sampling.js";
import { SpillFile } from "../../data/spill-file.js";
import { overrideLabelledConfidence } from "../../distill/pseudo-labels.js";
import { isVideoPath } from "../../media/video-probe.js";
import { findJointIndices, isKeypointConfident, type Keypoint, type Skeleton } from "../../runtime/pose/skeleton.js";
import { total } from "../../torch/functional.js";
import { type DataContext, getEvalHardware } from "../../train/data-module.js";
import type {
  AgreementPredictions,
  StudentDefinition,
  UnlabelledDataset,
  UnlabelledSample,
  UnlabelledSupport,
} from "../../train/unlabelled.js";
import { createBatchLoader } from "./batches.js";
import { listImagePaths } from "./datasets/dataset.js";
import { resolveSkeleton } from "./datasets/skeletons.js";
import { extractPersonCrops, readSpilledCrops, type SpilledCrop } from "./datasets/unlabelled-crops.js";
import { applyPoseDefaults, createPoseCard, POSE_DEFAULTS } from "./defaults.js";
import { createHeatmapGrid } from "./heatmap-figures.js";
import { identifyUnlabelledFile } from "./identities.js";
import { CropLoader } from "./loader.js";
import { describeLowConfidence } from "./metrics/confidence.js";
import { resolveScoredJoints } from "./metrics/scored-joints.js";
import { estimatePoses } from "./predict/estimate.js";
import { listPredictionInputs } from "./predict/inputs.js";
import type { PoseRecipe } from "./recipes.js";
import { createLargestErrorRows, type PoseComparison } from "./visualization.js";

/** Keypoints in the student's joint order, in units of the crop's longer side. A joint that the model lacks is undefined. */
type NormalizedPose = (Keypoint | undefined)[];

/** Two keypoints agree within this fraction of the crop's longer side, which is about PCK's 0.2 × torso size. */
const AGREEMENT_THRESHOLD = 0.05;
/** A video is divided into segments of this duration, and each segment is held out whole or not at all. */
const SEGMENT_SECONDS = 10;
/** The approximate number of samples in a short video, by which `sampleInputs` limits the number of videos. */
const SAMPLES_PER_VIDEO = 10;

/** Computes the percentage of the teacher's confident keypoints that the student agrees with. */
function computeAgreement(studentPoses: readonly NormalizedPose[], teacherPoses: readonly NormalizedPose[]): number {
  const agreementFlags = teacherPoses.flatMap((teacherPose, sampleIndex) =>
    teacherPose.flatMap((teacherKeypoint, jointIndex) => {
      if (!teacherKeypoint || !isKeypointConfident(teacherKeypoint)) return [];
      const studentKeypoint = studentPoses[sampleIndex][jointIndex] as Keypoint;
      return Number(computeDistance(studentKeypoint, teacherKeypoint) <= AGREEMENT_THRESHOLD);
    }),
  );
  return agreementFlags.length > 0 ? 100 * mean(agreementFlags) : 0;
}

/** Returns the student's keypoints at the joints that the teacher is confident of, or all of them if there is none. */
function selectPresentKeypoints({ student, teacher }: AgreementPredictions<NormalizedPose>): NormalizedPose[] {
  const isPresent = (keypoint?: Keypoint): boolean => keypoint !== undefined && isKeypointConfident(keypoint);
  if (!teacher.some((pose) => pose.some(isPresent))) return [...student];
  return student.map((pose, index) =>
    pose.map((keypoint, joint) => (isPresent(teacher[index][joint]) ? keypoint : undefined)),
  );
}

/** Converts both models' predictions back to image coordinates. The teacher's uncertain keypoints are omitted. */
function createComparisons(
  samples: readonly (SpilledCrop & UnlabelledSample)[],
  { student, teacher }: AgreementPredictions<NormalizedPose>,
): PoseComparison[] {
  return readSpilledCrops(samples).map((instance, index) => {
    const boxSize = Math.max(instance.box.width, instance.box.height);
    const toImagePoint = ({ x, y }: Point): Point => ({ x: x * boxSize, y: y * boxSize });
    return {
      instance,
      group: samples[index].group,
      predicted: student[index].map((keypoint) => toImagePoint(keypoint as Keypoint)),
      reference: teacher[index].map((keypoint) =>
        keypoint && isKeypointConfident(keypoint) ? toImagePoint(keypoint) : null,
      ),
    };
  });
}

/** Returns the limbs of `skeleton` that connect two of `jointNames`, as indices into those. */
function selectLimbs({ joints, limbs }: Skeleton, jointNames: readonly string[]): Skeleton["limbs"] {
  const indices = findJointIndices(joints, jointNames);
  return limbs.map(([from, to]) => [indices[from], indices[to]] as const).filter((limb) => !limb.includes(-1));
}

async function sampleInputs(
  paths: readonly string[],
  sampleCount: number,
  notify: JobEventListener,
): Promise<string[]> {
  const files = (await Promise.all(paths.map((path) => listPredictionInputs(path, notify)))).flat();
  const [videos, images] = partition(files, isVideoPath);
  return [...sampleSubset(videos, sampleCount / SAMPLES_PER_VIDEO), ...sampleSubset(images, sampleCount)];
}

async function openUnlabelledDataset(
  paths: readonly string[],
  definition: StudentDefinition<PoseRecipe, PoseCard>,
  context: DataContext<PoseCard>,
): Promise<UnlabelledDataset<SpilledCrop & UnlabelledSample, PoseCard, NormalizedPose>> {
  const { teachers, device } = context;
  const { skeleton } = definition.card;
  const jointNames = (await resolveScoredJoints(definition.recipe.joints, skeleton, skeleton)) ?? skeleton.joints;

  await using resources = new AsyncDisposableStack();
  const spillFile = resources.use(new SpillFile());
  const { crops } = await extractPersonCrops(paths, definition.recipe, definition.card.input, spillFile, context);
  const loader = resources.use(new CropLoader(device, true));
  const estimationContext = { loader, hardware: getEvalHardware(device), flip: false };
  const emptyJoints = skeleton.joints.map(() => null);
  const mediaPaths = listImagePaths(crops);
  const identities = await mapWithConcurrency(mediaPaths, (path) => identifyUnlabelledFile(path, loader));
  const identitiesByPath = new Map(mediaPaths.map((path, index) => [path, identities[index]]));
  const loadAugmentedBatch = createBatchLoader(definition, teachers, loader);
  const datasetResources = resources.move();
  return {
    samples: crops.map((crop) => ({
      ...crop,
      path: crop.image,
      identity: identitiesByPath.get(crop.image) as SampleIdentity,
      detail: JSON.stringify([basename(crop.image), crop.time, crop.box]),
      group: `${crop.image} ${Math.floor((crop.time ?? 0) / SEGMENT_SECONDS)}`,
    })),
    loadBatch(samples, seedKeys, progress) {
      const people = readSpilledCrops(samples).map((crop) => ({ ...crop, joints: emptyJoints }));
      return loadAugmentedBatch(people, seedKeys, progress);
    },
    async predict(predictor, samples) {
      const jointIndices = findJointIndices(jointNames, predictor.card.skeleton.joints);
      const estimates = await estimatePoses(predictor, readSpilledCrops(samples), estimationContext);
      return estimates.map(({ subject: { box }, keypoints }) => {
        const boxSize = Math.max(box.width, box.height);
        const normalized = keypoints.map(({ x, y, score }) => ({ x: x / boxSize, y: y / boxSize, score }));
        return jointIndices.map((jointIndex) => normalized[jointIndex]);
      });
    },
    computeAgreement,
    describeUnusable: (predictions) =>
      describeLowConfidence(selectPresentKeypoints(predictions), jointNames, definition.card),
    async createReportFigures({ student, teachers, hardware }, samples, predictions) {
      const comparisons = createComparisons(samples, predictions);
      const instances = comparisons.map(({ instance }) => instance);
      const caption =
        "The teacher's confident keypoints are blue, and the student's are orange. Each percentage is their mean distance relative to the crop size.";
      const rows = await createLargestErrorRows(comparisons, selectLimbs(skeleton, jointNames), loader);
      const heatmaps = await createHeatmapGrid([student, ...teachers], instances, { loader, hardware });
      if (rows[0].pictures.length === 0) return [heatmaps];
      return [{ kind: "album", title: "Largest disagreements", caption, rows }, heatmaps];
    },
    close: () => datasetResources.disposeAsync(),
  };
}

export const POSE_UNLABELLED: UnlabelledSupport<PoseRecipe, PoseCard> = {
  async defineStudent(inputRecipe, context) {
    const skeleton = (await resolveSkeleton(inputRecipe.skeleton)) ?? context.teachers[0].card.skeleton;
    const recipe = await applyPoseDefaults(inputRecipe, 0, context);
    return { recipe, card: createPoseCard(recipe, skeleton, context) };
  },
  defaultLengths: POSE_DEFAULTS,
  openDataset: openUnlabelledDataset,
  sampleInputs,
  requiredOutputs: ["heatmaps"],
  // A joint's confidence is its heatmap maximum, averaged over the teachers that have it, relative to a target's peak.
  createPseudoLabels(_batch, teachers, labelledRows, { card: { peak = 1 } }) {
    const teacherCountPerJoint = total(teachers.map(({ known }) => known)).atLeast(1);
    const maximumSum = total(teachers.map(({ heatmaps }) => heatmaps.max([2, 3])));
    const relativeMaxima = maximumSum.div(teacherCountPerJoint.mul(peak));
    const jointConfidence = overrideLabelledConfidence(relativeMaxima.clamp(0, 1), labelledRows);
    return { jointConfidence, confidence: jointConfidence.mean(1) };
  },
};
