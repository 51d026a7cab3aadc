import type { PoseCard, Predictor } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import type { JobEventListener } from "../../core/events.js";
import { range } from "../../core/math.js";
import type { SampleScore } from "../../core/metrics.js";
import { checkTrainingRecords, type EvaluatedSamples } from "../../data/training-record.js";
import { createUnreadableFilesHandler, validateCalibrationFiles } from "../../data/unreadable-files.js";
import { findJointIndices, type Keypoint } from "../../runtime/pose/skeleton.js";
import type { DetailedEvaluation, Evaluation } from "../../train/data-module.js";
import { listImagePaths, type PersonInstance, type PoseEstimate, type PoseEvalSplit } from "./datasets/dataset.js";
import { throwMissingJoints } from "./datasets/skeletons.js";
import { createBoxCompleter } from "./extension/boxes.js";
import { PersonIdentifier } from "./identities.js";
import { CropLoader } from "./loader.js";
import { describeLowConfidence } from "./metrics/confidence.js";
import { intersectJoints, type JointsOption, resolveScoredJoints } from "./metrics/scored-joints.js";
import { type EstimationContext, estimatePoses, type PoseInferenceContext } from "./predict/estimate.js";
import { type PoseEvaluationRequest, selectEvalSplit } from "./splits.js";
import type { PoseReportContext } from "./visualization.js";

const MAX_JACKKNIFE_BLOCKS = 50;

/**
 * Computes per-block scores for a metric that is not a mean over samples, such as average precision. They are Tukey's
 * jackknife pseudo-values, from omitting each block of consecutive `items` in turn, so the variance of their mean
 * estimates the variance of the metric. `computeMetric` returns undefined if the metric is undefined on a subset.
 */
export function computeJackknifeScores<T>(
  items: readonly T[],
  computeMetric: (isIncluded: (item: T) => boolean) => number | undefined,
): SampleScore[] {
  const blockCount = Math.min(items.length, MAX_JACKKNIFE_BLOCKS);
  const blockIndexByItem = new Map(items.map((item, index) => [item, Math.floor((index * blockCount) / items.length)]));
  const fullMetric = computeMetric(() => true) as number;
  return range(blockCount).flatMap((blockIndex) => {
    const leaveOutMetric = computeMetric((item) => blockIndexByItem.get(item) !== blockIndex);
    if (leaveOutMetric === undefined) return [];
    return { group: `${blockIndex}`, score: blockCount * fullMetric - (blockCount - 1) * leaveOutMetric, weight: 1 };
  });
}

/** The estimate of a joint that the model lacks. It is never scored. */
const MISSING_KEYPOINT = { x: Number.NaN, y: Number.NaN, score: 0 };

/** Scores `estimates`, which are in the split's joint order, on `joints`. */
function scoreEstimates(
  evalSplit: PoseEvalSplit,
  estimates: readonly PoseEstimate[],
  joints: readonly string[],
  context: EstimationContext,
): DetailedEvaluation {
  const { name, split, skeleton } = evalSplit;
  const subset = joints.length < skeleton.joints.length ? joints : undefined;
  const scores = split.score(estimates, subset);
  if (subset && !scores.joints) {
    throw new UserError(
      `The ${name} data's own score function ignores its \`joints\` argument, so it cannot score ${subset.length} of ` +
        `its ${skeleton.joints.length} joints. Use a model with all of them, and remove --joints.`,
    );
  }
  // The split's protocol lists its primary metric first.
  const primaryMetric = Object.keys(scores.metrics).at(0);
  if (primaryMetric === undefined) {
    throw new UserError(
      `No person in the ${name} data has the labels that the metrics require. Check the annotations.`,
    );
  }
  function computeSubsetMetric(isIncluded: (image: string) => boolean): number | undefined {
    const includedEstimates = estimates.filter(({ subject }) => isIncluded(subject.image));
    return split.select(isIncluded).score(includedEstimates, subset).metrics[primaryMetric as string];
  }
  return {
    ...scores,
    split: name,
    samples: estimates.length,
    getSampleScores: () => computeJackknifeScores(listImagePaths(split.people), computeSubsetMetric),
    selectJoints: (selectedJoints) => scoreEstimates(evalSplit, estimates, selectedJoints, context),
    async createFigures(reportContext: PoseReportContext) {
      const { createReportFigures } = await import("./visualization.js");
      return createReportFigures(reportContext, evalSplit, estimates, context);
    },
  };
}

interface SplitEvaluationContext extends EstimationContext {
  /** The result of `resolveScoredJoints`. The default is all of the split's joints. */
  readonly joints?: readonly string[];
}

/**
 * Evaluates a model on the joints that it shares with `evalSplit`. `instances` are the split's annotated people, or a
 * detector's boxes in its images.
 */
export async function evaluateSplit(
  predictor: Predictor<PoseCard>,
  evalSplit: PoseEvalSplit,
  context: SplitEvaluationContext,
  instances: readonly PersonInstance[] = evalSplit.split.people,
): Promise<DetailedEvaluation> {
  const { skeleton } = evalSplit;
  const { loader, notify } = context;
  const modelSkeleton = predictor.card.skeleton;
  const requestedJoints = intersectJoints(skeleton.joints, context.joints ?? skeleton.joints);
  const joints = intersectJoints(requestedJoints, modelSkeleton.joints);
  if (joints.length === 0) throwMissingJoints(requestedJoints, modelSkeleton, "The model");
  const jointIndices = findJointIndices(skeleton.joints, modelSkeleton.joints);
  const modelEstimates = await estimatePoses(predictor, instances, context).catch(
    createUnreadableFilesHandler("images", listImagePaths(instances), (image) => loader.preload(image), notify),
  );
  const estimates = modelEstimates.map((estimate) => ({
    ...estimate,
    keypoints: jointIndices.map((jointIndex) => estimate.keypoints[jointIndex] ?? MISSING_KEYPOINT),
  }));
  const { people } = evalSplit.split;
  const listLabelledKeypoints = (): (Keypoint | undefined)[][] =>
    people.map((person, index) =>
      person.joints.map((label, jointIndex) => (label ? estimates[index].keypoints[jointIndex] : undefined)),
    );
  return {
    ...scoreEstimates(evalSplit, estimates, joints, context),
    describeUnusable:
      instances === people
        ? () => describeLowConfidence(listLabelledKeypoints(), skeleton.joints, predictor.card)
        : undefined,
  };
}

async function filterReadableImages(
  evalSplit: PoseEvalSplit,
  loader: CropLoader,
  notify: JobEventListener,
): Promise<PoseEvalSplit> {
  const { split } = evalSplit;
  const imagePaths = listImagePaths(split.people);
  const unreadableFiles = await validateCalibrationFiles(
    "images",
    imagePaths,
    (image) => loader.preload(image),
    notify,
  );
  return { ...evalSplit, split: split.select((image) => !unreadableFiles.has(image)) };
}

/** Implements `lissom eval` for pose, and evaluates the calibration subset of an int8 export. */
export async function evaluatePoseModel(
  predictor: Predictor<PoseCard>,
  request: PoseEvaluationRequest & { readonly joints?: JointsOption },
  context: PoseInferenceContext,
): Promise<Evaluation> {
  const { data, boxes } = request;
  const { baseJointCount } = predictor.card;
  const completeBoxes = baseJointCount ? createBoxCompleter(predictor, baseJointCount) : undefined;
  const evalSplit = await selectEvalSplit(request, predictor.card, context.notify, completeBoxes);
  if (boxes && !evalSplit.split.detections) {
    throw new UserError(`--boxes requires a dataset that is scored by AP, such as COCO, but ${data[0]} is not.`);
  }
  const joints = await resolveScoredJoints(request.joints, evalSplit.skeleton, predictor.card.skeleton);
  const detectedInstances = boxes ? await evalSplit.split.detections?.(boxes) : undefined;
  await using loader = new CropLoader(context.hardware.device, false);
  const readableSplit = request.calibrationSubset
    ? await filterReadableImages(evalSplit, loader, context.notify)
    : evalSplit;
  const evaluation = await evaluateSplit(predictor, readableSplit, { ...context, loader, joints }, detectedInstances);
  if (request.calibrationSubset) return evaluation;

  async function identifyPeople(): Promise<EvaluatedSamples> {
    const { people } = evalSplit.split;
    const identifier = new PersonIdentifier(loader);
    await identifier.read(people, context.notify);
    return { noun: "people", identities: people.map((person) => identifier.getIdentity(person)) };
  }
  const models = [{ path: "The model", card: predictor.card }];
  return { ...evaluation, ...(await checkTrainingRecords(models, identifyPeople, context.notify)) };
}
