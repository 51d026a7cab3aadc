// The process group of the running job. This module does not load libtorch; distributed.ts does.

import { UserError } from "../core/errors.js";
import type { Tensor } from "./tensor.js";

/** The ranks of one job, as in `torch.distributed`. Every rank must call the same collectives in the same order. */
export interface ProcessGroup {
  readonly rank: number;
  readonly worldSize: number;
  /** The rank and the number of ranks on this machine. */
  readonly local: { readonly rank: number; readonly size: number };
  /** The same among the ranks on this machine that see the same GPUs. */
  readonly gpuPeers: ProcessGroup["local"];
  /** Replaces each tensor with its sum over all ranks. It is not differentiable. */
  allReduce(tensors: readonly Tensor[]): void;
  /** Concatenates every rank's tensor along axis 0, in rank order. Their sizes on that axis may differ. */
  allGather(localTensor: Tensor): Tensor;
  /** Returns every rank's `value`, in rank order. `value` may hold plain data and typed arrays. */
  allGatherObject<T>(value: T): T[];
}

/**
 * The rendezvous store is a `file`, or else a TCP server at rank 0's `host` and `port`. `size` is the world size, and
 * each rank listens only on its `address`. native/distributed reads these keys by name.
 */
export type RendezvousConfig = { readonly rank: number; readonly size: number; readonly address: string } & (
  | { readonly file: string }
  | { readonly host: string; readonly port: number }
);

export const SINGLE_PROCESS_GROUP: ProcessGroup = {
  rank: 0,
  worldSize: 1,
  local: { rank: 0, size: 1 },
  gpuPeers: { rank: 0, size: 1 },
  allReduce() {},
  allGather: (localTensor) => localTensor.detach(),
  allGatherObject: (value) => [value],
};

let currentGroup = SINGLE_PROCESS_GROUP;

export function getProcessGroup(): ProcessGroup {
  return currentGroup;
}

/** Makes `getProcessGroup` return `group` until `callback` settles. */
export async function withProcessGroup<T>(group: ProcessGroup, callback: () => Promise<T>): Promise<T> {
  const previousGroup = currentGroup;
  currentGroup = group;
  try {
    return await callback();
  } finally {
    currentGroup = previousGroup;
  }
}

/** Runs `callback` on rank 0 only, as all file writes must. The other ranks wait and receive its result. */
export async function runOnRankZero<T>(callback: () => Promise<T>): Promise<T> {
  const result = currentGroup.rank === 0 ? await withProcessGroup(SINGLE_PROCESS_GROUP, callback) : undefined;
  return currentGroup.allGatherObject(result)[0] as T;
}

/** Throws on every rank if any of `values` differs between ranks. The error message uses their keys as names. */
export function assertEqualAcrossRanks(values: Readonly<Record<string, string | number>>): void {
  const valuesByRank = currentGroup.allGatherObject(values);
  const [expected] = valuesByRank;
  for (const [rank, actual] of valuesByRank.entries()) {
    const name = Object.keys(expected).find((key) => expected[key] !== actual[key]);
    if (!name) continue;
    throw new UserError(
      `The ${name} differs between ranks: rank 0 has ${expected[name]}, rank ${rank} has ${actual[name]}. ` +
        "Run every rank with the same arguments, data and hardware.",
    );
  }
}

/** Shards `items` over the ranks round-robin, maps each shard, and returns all results in order on every rank. */
export async function mapAcrossRanks<Item, Result>(
  items: readonly Item[],
  mapShard: (localItems: readonly Item[]) => Promise<Result[]>,
): Promise<Result[]> {
  const { rank, worldSize, allGatherObject } = currentGroup;
  assertEqualAcrossRanks({ "sample count": items.length });
  const resultsByRank = allGatherObject(await mapShard(items.filter((_, index) => index % worldSize === rank)));
  return items.map((_, index) => resultsByRank[index % worldSize][Math.floor(index / worldSize)]);
}
