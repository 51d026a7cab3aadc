import { mapValues } from "../core/collections.js";
import { matchesOutputPattern } from "../graph/graph.js";
import type { Model } from "../models/model-file.js";
import { withBackward } from "../torch/autograd.js";
import { full, tensor } from "../torch/functional.js";
import type { ProcessGroup } from "../torch/process-group.js";
import type { Tensor, Tensors } from "../torch/tensor.js";

/** A recipe's `distill` group. Each value overrides the method's default. */
export interface DistillConfig {
  /** The weight of the losses on teacher outputs. */
  readonly weight?: number;
  /** The weight of the losses on labels. */
  readonly labelWeight?: number;
  readonly temperature?: number;
  /** If true, only samples that the teacher classifies correctly are distilled. */
  readonly teacherCorrect?: boolean;
}

/** The inputs of an objective's losses. */
export interface Evidence {
  /** The student's outputs, by name. */
  readonly student: Tensors;
  /** The student's weights, by key. */
  readonly weights: Tensors;
  /** Each teacher's outputs. The list is empty in supervised training. */
  readonly teachers: readonly Tensors[];
  /** The task's inputs and labels. */
  readonly batch: Tensors;
  /**
   * Present if only this many leading samples have labels. In a classification task the other samples have the
   * teachers' pseudo-labels, whose confidence is in `batch.confidence` [B].
   */
  readonly labelledRows?: number;
  /** For a `divisible` objective: the shard of all local samples, and the shard of the labelled ones. */
  readonly shard?: Shard;
  readonly labelledShard?: Shard;
  /** The step number, counted from 0. */
  readonly step: number;
  /** The fractional number of completed epochs. It is a device scalar, so that a CUDA graph can replay its uses. */
  readonly epoch: Tensor;
}

/** The loss that a student minimizes, with any tensors that the loss owns. */
export interface Objective {
  /** The outputs that it reads from the student, and from each teacher. */
  readonly outputs: { readonly student: readonly string[]; readonly teacher: readonly string[] };
  /** The keys of the recipe's `distill` group that it reads. A recipe that sets any other key is rejected. */
  readonly settings?: readonly (keyof DistillConfig)[];
  /** The model to train, if the method changes the student's architecture. */
  readonly model?: Model;
  /** Learnable tensors that the optimizer updates together with the student's. */
  readonly parameters?: Tensors;
  /** Buffers that it updates in place. Like `parameters`, they are saved in checkpoints but not in the model. */
  readonly state?: Tensors;
  /** True if a CUDA graph can capture `terms`: it ignores `step`, and copies nothing to or from the host. */
  readonly repeatable?: boolean;
  /**
   * True if each loss is a mean over samples, or is computed from `shard.gather`. Each rank then receives only its local
   * samples. Otherwise the whole batch is all-gathered, which gives the same result more slowly.
   */
  readonly divisible?: boolean;
  /** Computes weighted scalar losses, by the names that the log shows. The total loss is their sum. */
  terms(evidence: Evidence): Tensors;
}

/** The samples of one micro-batch that are local to this rank. */
export interface Shard {
  /** Their fraction of the step's samples. Each loss is multiplied by it. */
  readonly share: number;
  /** A differentiable all-gather along axis 0: returns the values of all ranks, in batch order. */
  gather(localValues: Tensor): Tensor;
  /** The inverse of `gather`: selects this rank's samples. */
  own(gatheredValues: Tensor): Tensor;
}

export const FULL_BATCH_SHARD: Shard = { share: 1, gather: (values) => values, own: (values) => values };

/** Creates the shard of the samples at `localIndices` in a micro-batch of `sampleCount`. */
export function createShard(
  processGroup: ProcessGroup,
  localIndices: readonly number[],
  sampleCount: number,
  share: number,
): Shard {
  if (processGroup.worldSize === 1) return { ...FULL_BATCH_SHARD, share };
  const createIndexTensor = ({ device }: Tensor): Tensor => tensor(localIndices, undefined, { dtype: "int64", device });
  const selectLocal = (values: Tensor): Tensor => values.indexSelect(0, createIndexTensor(values));
  function allReduce(values: Tensor): Tensor {
    processGroup.allReduce([values]);
    return values;
  }
  const allGather = {
    forward(localValues: Tensor): { output: Tensor } {
      const zeros = full(localValues.shape.with(0, sampleCount), 0, localValues);
      return { output: allReduce(zeros.indexCopy_(0, createIndexTensor(localValues), localValues)) };
    },
    // The loss of every rank depends on every sample, so the gradients of all ranks are summed.
    backward: (gradient: Tensor): Tensor[] => [selectLocal(allReduce(gradient.contiguous().clone()))],
  };
  return { share, own: selectLocal, gather: (localValues) => withBackward(allGather, localValues) };
}

type PerSampleInputs = Pick<Evidence, "student" | "teachers" | "batch">;

/**
 * Returns the inputs that `objective` would receive in a single process. Teacher outputs that it does not read are not
 * gathered, because some have no batch axis.
 */
export function allGatherLossInputs(
  { student, teachers, batch }: PerSampleInputs,
  { outputs }: Objective,
  { gather }: Shard,
): PerSampleInputs {
  const isRead = (name: string): boolean => outputs.teacher.some((pattern) => matchesOutputPattern(pattern, name));
  const gatherTeacherOutputs = (teacherOutputs: Tensors): Tensors =>
    mapValues(teacherOutputs, (output, name) => (isRead(name) ? gather(output) : output));
  return {
    student: mapValues(student, gather),
    teachers: teachers.map(gatherTeacherOutputs),
    batch: mapValues(batch, gather),
  };
}
