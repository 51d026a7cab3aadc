import type { Node } from "../../graph/graph.js";
import type { Hardware } from "../../torch/device.js";
import type { NormKernels, PoolKernels } from "../../torch/fused-kernels.js";
import type { ProcessGroup } from "../../torch/process-group.js";
import type { Tensor } from "../../torch/tensor.js";

export interface BatchNormMode {
  /** In training, batch norm normalizes with the batch statistics and updates its running statistics. */
  readonly training?: boolean;
  /** In training, the process group whose ranks hold the shards of the batch. It enables SyncBatchNorm. */
  readonly processGroup?: ProcessGroup;
}

/** Everything apart from the graph that determines which fusions and kernels an execution plan uses. */
export interface Target extends Hardware, BatchNormMode {
  /** For a forward hook, the plan has one instruction for each node that `fuseGraph` returns. */
  readonly isObserved?: boolean;
  /** The fused kernels of the device. Where they are absent, libtorch's operators run instead. */
  readonly normKernels?: NormKernels;
  readonly poolKernels?: PoolKernels;
  /** Applies a convolution's bias, residual and ReLU in one pass, on a device where libtorch makes a pass for each. */
  readonly epilogueKernels?: NormKernels;
}

/** Computes one instruction of a plan. `seeds`, one int64 per sample, enables dropout and determines its masks. */
export type Kernel = (inputs: Tensor[], seeds?: Tensor) => Tensor;

export function usesSyncBatchNorm({ training, processGroup }: BatchNormMode): boolean {
  return Boolean(training && processGroup && processGroup.worldSize > 1);
}

/** A batch norm whose scale is a buffer is frozen: it uses its running statistics in training too. */
export function isFrozenNorm({ weights }: Node): boolean {
  return Boolean(weights?.weight.statistic);
}
