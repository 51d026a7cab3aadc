// The baseline methods that distill logits: KD, CTKD, LSKD and DKD.

import { getFullPrecision } from "../../backend/network.js";
import { poolToCommonSize } from "../../distill/losses/feature.js";
import { computeDecoupledLoss, computeSoftTargetLoss, standardizeLogits } from "../../distill/losses/logit.js";
import { full } from "../../torch/functional.js";
import type { Tensor } from "../../torch/tensor.js";
import type { Baseline, DistillationLoss, TeacherStudentOutputs } from "./baseline.js";
import { assertHasOutput, type BaselineContext, getClassOrders, throwUnmetRequirement } from "./requirements.js";

/** Returns a function that converts student and teacher logits to the same shape. Throws if their classes differ. */
export function createLogitAligner(
  context: BaselineContext,
): (studentLogits: Tensor, teacherLogits: Tensor) => [Tensor, Tensor] {
  const { task, recipe } = context;
  getClassOrders(context);
  assertHasOutput(context, [context.student], "logits");
  const toClassScores = (logits: Tensor): Tensor => task.toClassScores?.(logits, recipe) ?? logits;
  return (studentLogits, teacherLogits) => poolToCommonSize(toClassScores(studentLogits), toClassScores(teacherLogits));
}

function createLogitLoss(
  context: BaselineContext,
  computeLoss: (studentLogits: Tensor, teacherLogits: Tensor, outputs: TeacherStudentOutputs) => Tensor,
): DistillationLoss {
  const alignLogits = createLogitAligner(context);
  return {
    outputs: { student: ["logits"], teacher: ["logits"] },
    computeLosses: (outputs) => ({
      teacher: computeLoss(...alignLogits(outputs.student.logits, outputs.teacher.logits), outputs),
    }),
  };
}

/** Returns a factor that increases once per epoch, from 1 / `warmupEpochs` in the first epoch to 1. */
function computeWarmupFactor(epoch: Tensor, warmupEpochs: number): Tensor {
  return epoch.floor().add(1).div(warmupEpochs).clampMax(1);
}

/** Knowledge distillation (Hinton, Vinyals and Dean, 2015). */
export const kd: Baseline = {
  defaults: { weight: 0.9, labelWeight: 0.1, temperature: 4 },
  createLoss: (context, temperature) =>
    createLogitLoss(context, (studentLogits, teacherLogits) =>
      computeSoftTargetLoss(studentLogits, teacherLogits, temperature),
    ),
};

const CTKD_CURRICULUM_EPOCHS = 10;

/** Curriculum temperature (Li et al., AAAI 2023): the temperature is learned adversarially, by gradient reversal. */
export const ctkd: Baseline = {
  defaults: { weight: 0.9, labelWeight: 0.1 },
  createLoss(context) {
    const loss = createLogitLoss(context, (studentLogits, teacherLogits, { epoch }) => {
      // The gradient scale falls from 0 to −1 along a cosine.
      const gradientScale = computeWarmupFactor(epoch, CTKD_CURRICULUM_EPOCHS).mul(Math.PI).cos().sub(1).div(2);
      // This has the value of `rawTemperature`, and its gradient is multiplied by `gradientScale`.
      const reversed = rawTemperature.sub(rawTemperature.detach()).mul(gradientScale).add(rawTemperature.detach());
      return computeSoftTargetLoss(studentLogits, teacherLogits, reversed.sigmoid().mul(20).add(1));
    });
    const rawTemperature = full([1], 1, { device: context.device, dtype: getFullPrecision(context.precision) });
    // "heat" is the parameter's key in checkpoints.
    return { ...loss, parameters: { heat: rawTemperature } };
  },
};

/** Logit standardization (Sun et al., CVPR 2024). */
export const lskd: Baseline = {
  defaults: { weight: 9, labelWeight: 0.1, temperature: 2 },
  createLoss(context, temperature) {
    if (context.student.graph.logits?.shape[1] < 3) {
      throwUnmetRequirement(
        context,
        "at least 3 classes, because two logits always standardize to ±0.71 and give no gradient",
      );
    }
    return createLogitLoss(context, (studentLogits, teacherLogits) =>
      computeSoftTargetLoss(standardizeLogits(studentLogits), standardizeLogits(teacherLogits), temperature),
    );
  },
};

const DKD_NON_TARGET_WEIGHT = 8;
const DKD_WARMUP_EPOCHS = 20;

/** Decoupled knowledge distillation (Zhao et al., CVPR 2022). */
export const dkd: Baseline = {
  defaults: { weight: 1, labelWeight: 1, temperature: 4 },
  createLoss: (context, temperature) =>
    createLogitLoss(context, (studentLogits, teacherLogits, { batch, epoch }) => {
      const loss = computeDecoupledLoss(studentLogits, teacherLogits, batch.labels, temperature, DKD_NON_TARGET_WEIGHT);
      return loss.mul(computeWarmupFactor(epoch, DKD_WARMUP_EPOCHS));
    }),
};
