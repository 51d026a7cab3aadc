// A process group of several ranks, on libtorch's Gloo and NCCL backends.

import { createRequire } from "node:module";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { deserialize, serialize } from "node:v8";
import { toUserError, UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { range, sum } from "../core/math.js";
import { countElements } from "../core/ndarray.js";
import { withoutGradients } from "./autograd.js";
import { concat, copyToDevice, full, tensor } from "./functional.js";
import { type ProcessGroup, type RendezvousConfig, withProcessGroup } from "./process-group.js";
import { scope } from "./scope.js";
import { call, type Tensor } from "./tensor.js";

/** The exports of native/distributed/distributed.cc, which also registers the operator `lissom::all_reduce`. */
interface DistributedAddon {
  joinGroup(config: RendezvousConfig): void;
  /** The job ends when every rank has left, or when one has left with a non-empty `errorMessage`. */
  leaveGroup(errorMessage: string): void;
  getStatus(): { connected: boolean; ended: boolean; errorMessage: string };
}

/** The size of an all-reduce bucket: 25 MB of float32. */
const BUCKET_ELEMENT_COUNT = 6_250_000;
const POLL_INTERVAL_MS = 10;
const RENDEZVOUS_NOTICE_DELAY_MS = 15_000;
/** Marks a message that was sent between ranks as that of a `UserError`. */
const USER_ERROR_PREFIX = "UserError: ";

/** Groups `tensors` into buckets of one dtype and device, because each message has a fixed overhead. */
function groupIntoBuckets(tensors: readonly Tensor[]): Tensor[][] {
  let elementOffset = 0;
  const buckets = Map.groupBy(tensors, ({ shape, dtype, device }) => {
    elementOffset += countElements(shape);
    return `${dtype} ${device} ${Math.floor(elementOffset / BUCKET_ELEMENT_COUNT)}`;
  });
  return [...buckets.values()];
}

function allReduce(tensors: readonly Tensor[]): void {
  withoutGradients(() => {
    const buckets = groupIntoBuckets(tensors);
    const flatBuckets = buckets.map((bucket) => concat(bucket.map((member) => member.reshape(-1))));
    call("lissom::all_reduce", flatBuckets);
    for (const [index, bucket] of buckets.entries()) {
      call("_foreach_copy_", bucket, call<Tensor[]>("unflatten_dense_tensors", flatBuckets[index], bucket));
    }
  });
}

function createProcessGroup({ rank, size: worldSize }: RendezvousConfig): ProcessGroup {
  /** Implements all-gather as an all-reduce: each rank fills its slice of a tensor of zeros. */
  function gatherShards(localTensor: Tensor): { gathered: Tensor; shards: Tensor[] } {
    const localSizes = range(worldSize).map((index) => (index === rank ? localTensor.shape[0] : 0));
    const sizeTensor = tensor(localSizes, undefined, { dtype: "int64" });
    allReduce([sizeTensor]);
    const shardSizes = sizeTensor.numbers();
    const gathered = full(localTensor.shape.with(0, sum(shardSizes)), 0, localTensor);
    const shards = gathered.split(shardSizes);
    shards[rank].copy_(localTensor);
    allReduce([gathered]);
    return { gathered, shards };
  }

  function allGather(localTensor: Tensor): Tensor {
    return withoutGradients(() => gatherShards(localTensor).gathered);
  }

  function allGatherObject<T>(value: T): T[] {
    const bytes = serialize(value);
    const arrays = scope(() => {
      const { shards } = gatherShards(copyToDevice({ dtype: "uint8", shape: [bytes.length], data: bytes }));
      return shards.map((shard) => shard.read());
    });
    return arrays.map(({ data }) => deserialize(data));
  }

  /** Returns this rank's index among the ranks that have the same `key`, and their number. */
  function findPeers(key: string): ProcessGroup["local"] {
    const peerRanks = allGatherObject(key).flatMap((otherKey, index) => (otherKey === key ? index : []));
    return { rank: peerRanks.indexOf(rank), size: peerRanks.length };
  }

  const local = findPeers(hostname());
  // A scheduler may show each rank other GPUs, through a variable or, under the same indices, through a cgroup.
  const gpuPeers = findPeers([hostname(), process.env.CUDA_VISIBLE_DEVICES, process.env.LISSOM_GPU_UUIDS].join());
  return { rank, worldSize, local, gpuPeers, allReduce, allGather, allGatherObject };
}

/** Polls until the job reaches `stage` or ends. Returns the job's error message, which is empty if there is none. */
async function waitUntil(addon: DistributedAddon, stage: "connected" | "ended"): Promise<string> {
  while (!addon.getStatus()[stage] && !addon.getStatus().ended) await sleep(POLL_INTERVAL_MS);
  return addon.getStatus().errorMessage;
}

async function joinGroup(addon: DistributedAddon, config: RendezvousConfig, onEvent: JobEventListener): Promise<void> {
  addon.joinGroup(config);
  const notice = `Rank ${config.rank} of ${config.size} is waiting for the other ranks (timeout: 10 minutes).`;
  const noticeTimer = setTimeout(() => onEvent(createNoteEvent(notice)), RENDEZVOUS_NOTICE_DELAY_MS);
  const errorMessage = await waitUntil(addon, "connected");
  clearTimeout(noticeTimer);
  if (addon.getStatus().connected) return;
  throw new UserError(
    `The rendezvous of ${config.size} ranks failed: ${errorMessage}. ` +
      "Check that every rank is running and can reach MASTER_ADDR.",
  );
}

function parseRemoteError(message: string): Error {
  const isUserError = message.startsWith(USER_ERROR_PREFIX);
  return isUserError ? new UserError(message.slice(USER_ERROR_PREFIX.length)) : new Error(message);
}

/** Runs `callback` as one rank of a process group. If any rank throws or dies, every rank throws that error. */
export async function runDistributed<T>(
  addonPath: string,
  config: RendezvousConfig,
  onEvent: JobEventListener,
  callback: () => Promise<T>,
): Promise<T> {
  const addon: DistributedAddon = createRequire(import.meta.url)(addonPath);
  await joinGroup(addon, config, onEvent);
  let result: T;
  try {
    result = await withProcessGroup(createProcessGroup(config), callback);
  } catch (thrown) {
    const error = toUserError(thrown);
    const prefix = `${error instanceof UserError ? USER_ERROR_PREFIX : ""}Rank ${config.rank} on ${hostname()}: `;
    addon.leaveGroup(prefix + error.message);
    // The local error may be only a consequence of another rank's error.
    const rootCause = await waitUntil(addon, "ended");
    throw rootCause.startsWith(prefix) || rootCause.endsWith(error.message) ? error : parseRemoteError(rootCause);
  }
  addon.leaveGroup("");
  const errorMessage = await waitUntil(addon, "ended");
  if (errorMessage) throw parseRemoteError(errorMessage);
  return result;
}
