// What the baseline methods share: each defines a loss on one teacher, and this file turns it into an objective.

import { mapValues } from "../../core/collections.js";
import {
  averageLosses,
  computeSampleWeights,
  computeWeightedMean,
  isCorrect,
} from "../../distill/losses/reductions.js";
import type { DistillConfig, Evidence, Objective } from "../../distill/objective.js";
import { selectOutputs } from "../../graph/graph.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import { type BaselineContext, getClassOrders } from "./requirements.js";

/** The loss inputs for the student and one of its teachers. */
export interface TeacherStudentOutputs extends Omit<Evidence, "teachers"> {
  readonly teacher: Tensors;
  /** The teacher's index in the recipe. */
  readonly teacherIndex: number;
  /** [B]: the weight of each sample for this teacher. Undefined means 1 for all. */
  readonly sampleWeights?: Tensor;
}

/** The part of an objective that differs between baseline methods. */
export interface DistillationLoss extends Pick<Objective, "outputs" | "model" | "parameters" | "state"> {
  /**
   * Returns unweighted per-sample losses, [B], by the names that the log shows. A scalar entry is the loss of an
   * auxiliary network, and is neither weighted nor masked.
   */
  computeLosses(outputs: TeacherStudentOutputs): Tensors;
}

export interface Baseline {
  /** A recipe's `distill` group overrides these. A method without `labelWeight` does not use labels. */
  readonly defaults: { readonly weight: number; readonly labelWeight?: number; readonly temperature?: number };
  /** Must reject incompatible models before it allocates any network. */
  createLoss(context: BaselineContext, temperature: number): DistillationLoss;
}

/** Creates the task's supervised loss, for a student that also computes outputs that this loss must not receive. */
export function createLabelLoss({ task, ...context }: BaselineContext): Objective {
  const objective = task.createLabelObjective({ ...context, teachers: [] });
  const supervisedOutputs = selectOutputs(context.student.graph, objective.outputs.student);
  return {
    ...objective,
    terms(evidence) {
      const student = mapValues(supervisedOutputs, (_, name) => evidence.student[name]);
      return objective.terms({ ...evidence, student, teachers: [] });
    },
  };
}

/** The total loss is labelWeight · the supervised loss + weight · the baseline's losses, averaged over the teachers. */
export function createBaselineObjective({ defaults, createLoss }: Baseline, context: BaselineContext): Objective {
  const { weight, labelWeight = 0, temperature = 1, teacherCorrect } = { ...defaults, ...context.recipe.distill };
  if (teacherCorrect) getClassOrders(context, "teacherCorrect");
  const labelLoss = createLabelLoss(context);
  const { outputs, computeLosses, ...ownedMembers } = createLoss(context, temperature);

  return {
    ...ownedMembers,
    outputs: {
      student: [...(labelWeight > 0 ? labelLoss.outputs.student : []), ...outputs.student],
      teacher: [...outputs.teacher, ...(teacherCorrect ? ["logits"] : [])],
    },
    settings: [...(Object.keys(defaults) as (keyof DistillConfig)[]), "teacherCorrect"],
    repeatable: labelLoss.repeatable,
    divisible: labelLoss.divisible,
    terms(evidence) {
      const { batch, teachers } = evidence;
      const lossesByTeacher = teachers.map((teacher, teacherIndex) => {
        const correctMask = teacherCorrect ? isCorrect(teacher.logits, batch.labels) : undefined;
        const sampleWeights = computeSampleWeights(batch, correctMask);
        return mapValues(computeLosses({ ...evidence, teacher, teacherIndex, sampleWeights }), (loss) =>
          loss.shape.length > 0 ? computeWeightedMean(loss, sampleWeights).mul(weight) : loss,
        );
      });
      return {
        ...(labelWeight > 0 ? mapValues(labelLoss.terms(evidence), (loss) => loss.mul(labelWeight)) : {}),
        ...averageLosses(lossesByTeacher),
      };
    },
  };
}
