// Converts the teachers' outputs to the targets of the GaitKD losses: it aligns their parts with the student's,
// centers their embeddings, and computes logits from class prototypes if a teacher has no classifier for the training subjects.

import { computeL2Norm } from "../../backend/kernels/linear.js";
import { getFullPrecision } from "../../backend/network.js";
import type { GaitCard } from "../../core/card.js";
import { mergeNumbered } from "../../distill/losses/reductions.js";
import { type Evidence, FULL_BATCH_SHARD } from "../../distill/objective.js";
import type { TeacherModel } from "../../models/model-file.js";
import { withoutGradients } from "../../torch/autograd.js";
import { full, tensor } from "../../torch/functional.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import type { MethodContext } from "../../train/task.js";
import { findTeacherClassIndices } from "./defaults.js";
import { matchPartsByRegion } from "./part-alignment.js";
import type { GaitRecipe } from "./recipes.js";

export type GaitMethodContext = MethodContext<GaitRecipe, GaitCard>;

/** Whether `teacher` has logits for all of the student's training subjects. */
export function hasUsableClassifier(teacher: TeacherModel<GaitCard>, student: GaitCard): boolean {
  return "logits" in teacher.graph && findTeacherClassIndices(teacher.card, student) !== undefined;
}

/**
 * A nearest-class-mean classifier on one teacher's embeddings, built from the labelled samples seen so far.
 * The property names are checkpoint keys.
 */
type Prototypes = {
  /** The sum of each class's embeddings, [C, P, D]. */
  readonly sums: Tensor;
  /** The number of samples in each sum, [C]. */
  readonly counts: Tensor;
};

function accumulatePrototypes({ sums, counts }: Prototypes, embeddings: Tensor, labels: Tensor): void {
  sums.indexAdd_(0, labels, embeddings.permute(0, 2, 1));
  counts.indexAdd_(0, labels, full(labels.shape, 1, counts));
}

/**
 * Computes each part's cosine similarity to each class's mean, [B, D, P] → [B, C, P]. All vectors are centered first,
 * as BNNeck's are: otherwise their common offset makes every cosine close to 1. A class with no samples yet has 0.
 */
function computePrototypeLogits({ sums, counts }: Prototypes, embeddings: Tensor): Tensor {
  const center = sums.sum(0).div(counts.sum().atLeast(1)); // [P, D]
  const prototypes = sums.sub(counts.reshape(-1, 1, 1).mul(center)).permute(1, 0, 2); // [P, C, D]
  const samples = embeddings.permute(2, 1, 0).sub(center.unsqueeze(2)); // [P, D, B]
  const cosines = prototypes.matmul(samples.div(computeL2Norm(samples, 1))).div(computeL2Norm(prototypes, 2));
  return cosines.permute(2, 1, 0);
}

/** The running sum of one teacher's embeddings, [D, P], and their number. The property names are checkpoint keys. */
type RunningMean = { readonly embeddingSum: Tensor; readonly embeddingCount: Tensor };

/**
 * Adds `allEmbeddings`, those of all ranks, to the running mean and returns it. Most coordinates of a teacher may have
 * the same sign for every subject, so their signs identify a subject only after the mean is subtracted.
 */
function updateRunningMean({ embeddingSum, embeddingCount }: RunningMean, allEmbeddings: Tensor): Tensor {
  return embeddingSum.add_(allEmbeddings.sum(0)).div(embeddingCount.add_(allEmbeddings.shape[0]));
}

interface TeacherState {
  /** The index of the teacher's part for each of the student's. */
  readonly parts?: Tensor;
  readonly prototypes?: Prototypes;
  readonly runningMean?: RunningMean;
}

export interface TeacherTargets {
  /** The outputs that every teacher must compute. */
  readonly outputNames: readonly string[];
  /** Whether the logits come from prototypes, in which case the batch has no pseudo-labels. */
  readonly usesPrototypes: boolean;
  readonly state: Tensors;
  /** Returns each teacher's targets, after adding the batch to the prototypes and the running means. */
  compute(inputs: Evidence): Tensors[];
}

/** If any teacher needs prototypes then all use them, because an objective reads the same outputs from each. */
export function createTeacherTargets(
  { student, teachers, recipe, device, precision }: GaitMethodContext,
  targetNames: readonly ("embeddings" | "logits")[],
): TeacherTargets {
  const usesPrototypes =
    targetNames.includes("logits") && !teachers.every((teacher) => hasUsableClassifier(teacher, student.card));
  const outputNames = usesPrototypes ? ["embeddings"] : targetNames;
  const createZeros = (...shape: number[]): Tensor => full(shape, 0, { device, dtype: getFullPrecision(precision) });

  const isCentered = targetNames.includes("embeddings") && recipe.loss.boundaryForm === "centered";

  const teacherStates = teachers.map((teacher): TeacherState => {
    const partIndices = recipe.loss.alignment === "region" ? matchPartsByRegion(student, teacher) : undefined;
    const [, embeddingDim, teacherPartCount] = teacher.graph.embeddings.shape;
    const partCount = partIndices?.length ?? teacherPartCount;
    const { classes: classCount } = student.card;
    return {
      parts: partIndices && tensor(partIndices, undefined, { dtype: "int64", device }),
      prototypes: usesPrototypes
        ? { sums: createZeros(classCount, partCount, embeddingDim), counts: createZeros(classCount) }
        : undefined,
      runningMean: isCentered
        ? { embeddingSum: createZeros(embeddingDim, partCount), embeddingCount: createZeros() }
        : undefined,
    };
  });

  function computeTargets(
    outputs: Tensors,
    { parts, prototypes, runningMean }: TeacherState,
    inputs: Evidence,
  ): Tensors {
    const { batch, labelledRows, shard = FULL_BATCH_SHARD, labelledShard = shard } = inputs;
    const gatherLabelled = (values: Tensor): Tensor => labelledShard.gather(values.slice(0, 0, labelledRows));
    const targets: Tensors = Object.fromEntries(
      outputNames.map((name) => [name, parts ? outputs[name].indexSelect(2, parts) : outputs[name]]),
    );
    const { embeddings } = targets;
    if (prototypes) {
      accumulatePrototypes(prototypes, gatherLabelled(embeddings), gatherLabelled(batch.labels));
      targets.logits = computePrototypeLogits(prototypes, embeddings);
    }
    if (runningMean) targets.embeddings = embeddings.sub(updateRunningMean(runningMean, shard.gather(embeddings)));
    return targets;
  }

  const states = teacherStates.map(({ parts, prototypes, runningMean }) => ({
    ...(parts && { parts }),
    ...prototypes,
    ...runningMean,
  }));
  return {
    outputNames,
    usesPrototypes,
    state: mergeNumbered("target", states),
    compute: (inputs) =>
      withoutGradients(() =>
        inputs.teachers.map((outputs, index) => computeTargets(outputs, teacherStates[index], inputs)),
      ),
  };
}
