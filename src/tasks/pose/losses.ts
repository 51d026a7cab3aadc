import type { PoseCard } from "../../core/card.js";
import type { Objective } from "../../distill/objective.js";
import { getHeatmapStride } from "../../runtime/pose/codecs.js";
import { arange, concat, expectSameShape, full, total } from "../../torch/functional.js";
import type { Operand, Tensor, Tensors } from "../../torch/tensor.js";
import { computeGaussianParams } from "./defaults.js";
import { HEATMAP_STRIDE } from "./models/head.js";
import type { PoseLossConfig, PoseRecipe } from "./recipes.js";

/**
 * Encodes keypoints as the model of `card` outputs them: a Gaussian at each labelled joint, truncated at 3σ. `joints`
 * [B, K, 2] are in pixels of the model's input, and `labelled` [B, K] is their mask.
 * Returns `target` [B, K, h, w], and `weight` [B, K], which
 * is 0 for a joint that is unlabelled or whose Gaussian is entirely outside the heatmap.
 */
export function createGaussianTargets(
  joints: Tensor,
  labelled: Tensor,
  card: Pick<PoseCard, "input" | "codec" | "udp">,
  config: PoseRecipe["target"],
): { target: Tensor; weight: Tensor } {
  const { sigma, peak } = computeGaussianParams(card.input, config);
  const isRounded = !card.codec && !card.udp;
  // A 2D Gaussian is the outer product of its profiles along x and y.
  const [x, y] = (["width", "height"] as const).map((dimension, axis) => {
    const heatmapLength = card.input[dimension] / HEATMAP_STRIDE;
    const position = joints.slice(2, axis, axis + 1).div(getHeatmapStride(card, dimension, heatmapLength));
    const center = isRounded ? position.add(0.5).trunc() : position;
    const offsets = arange(heatmapLength, { device: joints.device }).sub(center);
    const gaussian = offsets
      .square()
      .div(-2 * sigma ** 2)
      .exp();
    const isInRange = center.lt(heatmapLength + 3 * sigma).mul(center.ge(-3 * sigma - 1));
    return { profile: gaussian.mul(offsets.abs().le(3 * sigma)), isInRange };
  });
  const weight = labelled.unsqueeze(2).mul(x.isInRange).mul(y.isInRange);
  const target = y.profile.mul(weight.mul(peak)).unsqueeze(3).mul(x.profile.unsqueeze(2));
  return { target: target.channelsLast(), weight: weight.reshape(...labelled.shape) };
}

/**
 * The weighted MSE loss of heatmaps: ½ · mean(`scale` · (`weight` · (`prediction` − `target`))²). The heatmaps are
 * [B, K, h, w] and `weight` is [B, K]. Masked joints still count in the denominator of the mean.
 */
export function heatmapError(prediction: Tensor, target: Tensor, weight: Tensor, scale: Operand = 1): Tensor {
  expectSameShape({ prediction, target });
  const jointErrors = prediction.sub(target).square().mean([2, 3]);
  return jointErrors.mul(weight.square().mul(scale)).mean().div(2);
}

/** Normalizes each heatmap of [B, K, h, w] to a probability distribution over its pixels. */
function toDistribution(heatmaps: Tensor): Tensor {
  const unnormalizedProbabilities = heatmaps.relu().add(1e-8);
  return unnormalizedProbabilities.div(unnormalizedProbabilities.sum([2, 3], true));
}

/** Computes the cross-entropy between normalized heatmaps, weighted by `weight` [B, K] and averaged over B and K. */
function computeHeatmapCrossEntropy(prediction: Tensor, target: Tensor, weight: Tensor): Tensor {
  expectSameShape({ prediction, target });
  const logLikelihoods = toDistribution(target).mul(toDistribution(prediction).log()).sum([2, 3]);
  return logLikelihoods.mul(weight).mean().neg();
}

/**
 * Computes the FPD (Fast Pose Distillation) loss: (1 − α) · label loss + α · distillation loss, each summed over the
 * student's stacks. Without `teacherHeatmaps`, it is the label loss alone.
 *
 * α is 0 for a joint that the teacher lacks, where `teacherJointMask` [1, K] is 0. Samples from index `labelledRows` on
 * are unlabelled, and their distillation loss is weighted by the teacher's `jointConfidence` [B, K].
 */
export function computeFpdLosses(
  studentStacks: readonly Tensor[],
  { target, weight, jointConfidence }: Tensors,
  teacherHeatmaps: Tensor | undefined,
  { alpha, form, maskTeacher, reduction }: PoseLossConfig,
  teacherJointMask = full([1, weight.shape[1]], 1, weight),
  labelledRows?: number,
): Tensors {
  const reductionScale = reduction === "sum" ? 2 * target.shape[2] * target.shape[3] : 1;
  const computeMse: typeof heatmapError = (...args) => heatmapError(...args).mul(reductionScale);
  const computeLabelLoss = (scale: Operand): Tensor =>
    total(studentStacks.map((heatmaps) => computeMse(heatmaps, target, weight, scale)));
  if (!teacherHeatmaps) return { labels: computeLabelLoss(1) };

  let distillationWeight = teacherJointMask.mul(maskTeacher ? weight : full(weight.shape, 1, weight));
  if (labelledRows !== undefined) {
    // The MSE squares its weights, so the square root makes it linear in the confidence.
    const confidence = form === "mse" ? jointConfidence.sqrt() : jointConfidence;
    distillationWeight = concat([distillationWeight.slice(0, 0, labelledRows), confidence.slice(0, labelledRows)]);
  }
  const computeLoss = form === "mse" ? computeMse : computeHeatmapCrossEntropy;
  const distillationLoss = total(
    studentStacks.map((heatmaps) => computeLoss(heatmaps, teacherHeatmaps, distillationWeight)),
  );
  return { labels: computeLabelLoss(teacherJointMask.mul(-alpha).add(1)), teacher: distillationLoss.mul(alpha) };
}

/**
 * Creates the FPD objective. Every student stack is trained on the teachers' final heatmaps. With several teachers,
 * each joint's heatmap is the mean over the teachers that have that joint.
 */
export function createPoseObjective(config: PoseLossConfig): Objective {
  return {
    outputs: { student: ["heatmaps.*"], teacher: ["heatmaps"] },
    repeatable: true,
    divisible: true,
    terms({ student, teachers, batch, labelledRows }) {
      const studentStacks = Object.values(student);
      if (teachers.length === 0) return computeFpdLosses(studentStacks, batch, undefined, config);
      const teacherCountPerJoint = total(teachers.map(({ known }) => known));
      const heatmapSum = total(teachers.map(({ heatmaps }) => heatmaps));
      const meanHeatmaps = heatmapSum.div(teacherCountPerJoint.atLeast(1).reshape(1, -1, 1, 1));
      const teacherJointMask = teacherCountPerJoint.gt(0).to(teacherCountPerJoint.dtype);
      return computeFpdLosses(studentStacks, batch, meanHeatmaps, config, teacherJointMask, labelledRows);
    },
  };
}
