import { parentPort, workerData } from "node:worker_threads";
import pLimit from "p-limit";
import { serializeError } from "../core/errors.js";
import type { NdArray } from "../core/ndarray.js";
import type { WorkerReply, WorkerSettings } from "./worker-pool.js";

// This module is the worker-thread side of `WorkerPool`.

/** Two concurrent jobs keep a decoder busy while this thread computes, and bound the memory that long clips use. */
const DEFAULT_JOB_CONCURRENCY = 2;

function postReply(reply: WorkerReply<NdArray[]>, transferList: ArrayBuffer[] = []): void {
  parentPort?.postMessage(reply, transferList);
}

/** Runs `runJob` on each job that the pool sends. The arrays that it returns are transferred, not copied. */
export function serveWorkerJobs<Job>(
  runJob: (job: Job) => Promise<NdArray[]>,
  concurrency = DEFAULT_JOB_CONCURRENCY,
): void {
  const runLimited = pLimit(concurrency);
  parentPort?.on("message", async ({ id, job }: { id: number; job: Job }) => {
    try {
      const result = await runLimited(runJob, job);
      const buffers = result.map(({ data }) => data.buffer as ArrayBuffer);
      postReply({ id, result }, buffers);
    } catch (error) {
      postReply({ id, error: serializeError(error) });
    }
  });
}

/**
 * Wraps `decode` in a memory cache of up to `WorkerSettings.cacheBytes`. The cache never evicts: when every file is
 * read once per epoch in random order, no eviction policy has a higher hit rate.
 */
export function createCachedDecoder<Decoded extends { data: ArrayBufferView }>(
  decode: (file: string, shouldCache: boolean) => Promise<Decoded>,
): (file: string, shouldCache: boolean) => Promise<Decoded> {
  const cache = new Map<string, Decoded>();
  let freeBytes = (workerData as WorkerSettings).cacheBytes;
  let latestDecode: { file: string; result: Promise<Decoded> } | undefined;
  return async (file, shouldCache) => {
    const cached = cache.get(file);
    if (cached) return cached;
    // Instances in one image tend to be requested consecutively, so the latest file is reused even if it is not cached.
    if (latestDecode?.file !== file) latestDecode = { file, result: decode(file, shouldCache) };
    const decoded = await latestDecode.result;
    if (shouldCache && !cache.has(file) && decoded.data.byteLength <= freeBytes) {
      freeBytes -= decoded.data.byteLength;
      cache.set(file, decoded);
    }
    return decoded;
  };
}
