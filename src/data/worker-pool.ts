import { availableParallelism, totalmem } from "node:os";
import { Worker } from "node:worker_threads";
import { deserializeError, type SerializedError } from "../core/errors.js";
import { clamp } from "../core/math.js";
import { Random } from "../core/random.js";
import { getProcessGroup } from "../torch/process-group.js";
import type { Device } from "../torch/tensor.js";

/** Returns the memory of the machine or container, divided by the number of ranks that run on it. */
export function getMemoryBudgetBytes(): number {
  return Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY) / getProcessGroup().local.size;
}

const MAX_WORKER_COUNT = 12;
/** In CPU training, workers compete with libtorch for cores, so there is one worker for this many cores. */
const CPU_CORES_PER_WORKER = 4;
/** The fraction of this rank's memory that all workers together may use for decoded files. */
const DECODE_CACHE_MEMORY_FRACTION = 1 / 4;

export interface WorkerSettings {
  /** The number of bytes of decoded files that one worker may cache. */
  readonly cacheBytes: number;
}

export type WorkerReply<Result> = { id: number; result: Result } | { id: number; error: SerializedError };

function computeWorkerCount(device: Device): number {
  const coreCount = Math.floor(availableParallelism() / getProcessGroup().local.size);
  const availableCount = device === "cpu" ? Math.floor(coreCount / CPU_CORES_PER_WORKER) : coreCount - 1;
  return clamp(availableCount, 1, MAX_WORKER_COUNT);
}

/**
 * Worker threads that decode and augment samples while libtorch blocks the main thread, like the workers of PyTorch's
 * DataLoader. Each starts on its first job and runs `workerUrl`, a module that calls `serveWorkerJobs`.
 */
export class WorkerPool<Job, Result> implements AsyncDisposable {
  readonly #workerUrl: URL;
  readonly #workerCount: number;
  readonly #workers = new Map<number, Worker>();
  readonly #pendingJobs = new Map<number, PromiseWithResolvers<Result>>();
  #nextJobId = 0;

  constructor(workerUrl: URL, device: Device) {
    this.#workerUrl = workerUrl;
    this.#workerCount = computeWorkerCount(device);
  }

  /** Runs `job` on a worker. All jobs for one `file` go to the same worker, which therefore decodes it only once. */
  run(file: string, job: Job): Promise<Result> {
    const id = this.#nextJobId++;
    const workerIndex = new Random(file).integer(this.#workerCount);
    const worker = this.#workers.get(workerIndex) ?? this.#startWorker(workerIndex);
    worker.postMessage({ id, job });
    const pendingJob = Promise.withResolvers<Result>();
    this.#pendingJobs.set(id, pendingJob);
    return pendingJob.promise;
  }

  async close(): Promise<void> {
    await Promise.all(this.#workers.values().map((worker) => worker.terminate()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #startWorker(workerIndex: number): Worker {
    const cacheBytes = (getMemoryBudgetBytes() * DECODE_CACHE_MEMORY_FRACTION) / this.#workerCount;
    const worker = new Worker(this.#workerUrl, { workerData: { cacheBytes } satisfies WorkerSettings });
    worker.on("message", (reply: WorkerReply<Result>) => {
      const pendingJob = this.#pendingJobs.get(reply.id);
      this.#pendingJobs.delete(reply.id);
      if ("error" in reply) pendingJob?.reject(deserializeError(reply.error));
      else pendingJob?.resolve(reply.result);
    });
    worker.on("error", (error: Error) => {
      for (const { reject } of this.#pendingJobs.values()) reject(error);
    });
    this.#workers.set(workerIndex, worker);
    return worker;
  }
}
