import { type ChildProcess, fork } from "node:child_process";
import { once } from "node:events";
import { parseChunked } from "@discoveryjs/json-ext";
import { modelCardSchema } from "../core/card.js";
import { deserializeError, type SerializedError } from "../core/errors.js";
import type { JobEvent, JobEventListener } from "../core/events.js";
import { parseFileHeader } from "../core/file-metadata.js";
import { readBytes } from "../formats/files.js";
import type { JobMessage, JobName, JobRequest, JobResult, WorkerMessage } from "../jobs/registry.js";
import { resolveModelFile } from "../models/model-paths.js";
import { ensureDistributedAddon, prepareLibtorchEnvironment } from "../platform/install/environment.js";
import { isOnnxPath, parseOnnxMetadata } from "../runtime/onnx-file.js";
import { getTaskSpec } from "../tasks/registry.js";
import { type JobOptions, runAbortable, throwIfAborted } from "./abort.js";
import { type ParallelOptions, planRanks } from "./distributed.js";

/** These jobs save a checkpoint on SIGTERM, so the shutdown timeout does not apply to them. */
const CHECKPOINTING_JOBS: readonly JobName[] = ["train", "compare", "demo"];
const SHUTDOWN_TIMEOUT_MS = 2000;
/** V8 counts the bytes of a video frame against its heap, so a small heap triggers a full GC for most large frames. */
const LARGE_HEAP_FLAG = "--initial-old-space-size=64";

interface WorkerExit {
  readonly result?: unknown;
  readonly error?: SerializedError;
  readonly exitCode: number | null;
  readonly exitSignal: NodeJS.Signals | null;
}

/** Yields and removes each element of `chunks`, so that parsed chunks can be garbage-collected. */
function* drainChunks(chunks: string[]): Generator<string> {
  while (chunks.length > 0) yield chunks.shift() as string;
}

/** A child process that runs one job. Its entry point is `jobs/worker.ts`. */
export class WorkerProcess {
  readonly exited: Promise<WorkerExit>;
  readonly #child: ChildProcess;
  readonly #jobName: JobName;
  readonly #resultChunks: string[] = [];
  #error?: SerializedError;

  constructor(job: JobMessage, env: NodeJS.ProcessEnv, onEvent: JobEventListener) {
    this.#jobName = job.name;
    // Only a user's script writes to stdout. Other jobs are redirected to stderr, which keeps the caller's JSON valid.
    const stdout = job.name === "run" ? "inherit" : 2;
    this.#child = fork(new URL("../jobs/worker.js", import.meta.url), {
      env,
      execArgv: job.name === "predict" ? [LARGE_HEAP_FLAG] : [],
      stdio: ["inherit", stdout, "inherit", "ipc"],
    });
    // The callback ignores the send error of a worker that is stopped before it reads the message.
    this.#child.send(job, () => {});
    this.#child.on("message", (message: WorkerMessage) => {
      if ("event" in message) onEvent(message.event);
      else if ("resultChunk" in message) this.#resultChunks.push(message.resultChunk);
      else this.#error = message.error;
    });
    this.exited = this.#waitForExit();
  }

  /** Sends SIGTERM. Unless the job saves checkpoints, SIGKILL follows after `SHUTDOWN_TIMEOUT_MS`. */
  stop(): void {
    this.#child.kill();
    // A process that never yields to its event loop may not handle SIGTERM.
    if (!CHECKPOINTING_JOBS.includes(this.#jobName)) setTimeout(() => this.kill(), SHUTDOWN_TIMEOUT_MS).unref();
  }

  kill(): void {
    this.#child.kill("SIGKILL");
  }

  async #waitForExit(): Promise<WorkerExit> {
    const [exitCode, exitSignal] = await once(this.#child, "close");
    const hasResult = exitCode === 0 && this.#resultChunks.length > 0;
    const result = hasResult ? (await parseChunked(drainChunks(this.#resultChunks))).result : undefined;
    return { result, error: this.#error, exitCode, exitSignal };
  }
}

/**
 * Waits until all `workers` exit, and kills the remaining ones `SHUTDOWN_TIMEOUT_MS` after the first failure.
 * Returns the index of the worker whose failure ended the job, or 0 if none failed.
 */
export async function waitForFailedRank(workers: readonly WorkerProcess[]): Promise<number> {
  const failures: (WorkerExit & { index: number })[] = [];
  let killTimer: NodeJS.Timeout | undefined;
  let hasTimedOut = false;
  function killAll(): void {
    hasTimedOut = true;
    for (const worker of workers) worker.kill();
  }
  const exits = workers.map(async ({ exited }, index) => {
    const exit = await exited;
    if (exit.exitCode === 0 || hasTimedOut) return;
    failures.push({ ...exit, index });
    killTimer ??= setTimeout(killAll, SHUTDOWN_TIMEOUT_MS);
  });
  await Promise.all(exits).finally(() => clearTimeout(killTimer));
  // A worker that a signal killed is the cause, since the other ranks only report that they lost the connection to it.
  return (failures.find(({ exitSignal, error }) => exitSignal && !error) ?? failures[0])?.index ?? 0;
}

const DISTRIBUTED_JOBS: readonly JobName[] = ["train", "compare", "evaluate"];

/**
 * Runs a job in a worker process, or in one for each local rank. A separate process can start with the environment that
 * libtorch requires, does not block the caller's event loop, and isolates native crashes.
 */
export async function launchJob<Name extends JobName>(
  name: Name,
  request: JobRequest<Name>,
  { onEvent = () => {}, signal, processes }: JobOptions & ParallelOptions,
  { needsLibtorch = true } = {},
): Promise<JobResult<Name>> {
  throwIfAborted(signal);
  await using ranks = DISTRIBUTED_JOBS.includes(name) ? await planRanks({ processes }) : undefined;
  const env =
    needsLibtorch || ranks ? await runAbortable({ onEvent, signal }, prepareLibtorchEnvironment) : process.env;
  const addonPath = ranks && (await runAbortable({ onEvent, signal }, ensureDistributedAddon));
  throwIfAborted(signal);

  const listenerErrors: unknown[] = [];
  function forwardEvent(event: JobEvent): void {
    try {
      onEvent(event);
    } catch (error) {
      listenerErrors.push(error);
      stopWorkers();
    }
  }
  function stopWorkers(): void {
    for (const worker of workers) worker.stop();
  }
  const messages = ranks?.rendezvousConfigs.map((rendezvous) => ({ name, request, rendezvous, addonPath }));
  const workers = (messages ?? [{ name, request }]).map(
    (message) => new WorkerProcess(message, { ...ranks?.env, ...env }, forwardEvent),
  );
  signal?.addEventListener("abort", stopWorkers);
  const workerIndex = await waitForFailedRank(workers).finally(() => signal?.removeEventListener("abort", stopWorkers));

  const { result, error, exitCode, exitSignal } = await workers[workerIndex].exited;
  if (listenerErrors.length > 0) throw listenerErrors[0];
  if (error) throw deserializeError(error);
  if (exitCode === 0) return result as JobResult<Name>;
  signal?.throwIfAborted();
  const workerName = ranks ? `Process ${ranks.rendezvousConfigs[workerIndex].rank}` : "The worker process";
  if (exitSignal === "SIGKILL") throw new Error(`${workerName} was killed (SIGKILL), possibly for lack of memory.`);
  throw new Error(`${workerName} exited with ${exitSignal ?? `status ${exitCode}`}.`);
}

/** Whether running the model called `name` needs libtorch. An ONNX file needs it only to preprocess some inputs. */
async function modelNeedsLibtorch(name: string, options: JobOptions): Promise<boolean> {
  const file = await runAbortable(options, (notify) => resolveModelFile(name, notify));
  if (!isOnnxPath(file)) return true;
  const header = parseFileHeader(parseOnnxMetadata(await readBytes(file)) ?? {}, "model", file);
  // The worker reports a missing or invalid card when it opens the file.
  const card = modelCardSchema.safeParse((header as { card?: unknown } | undefined)?.card).data;
  return Boolean(card && getTaskSpec(card.task).inputNeedsLibtorch?.(card));
}

/** Launches a job that only runs inference, and installs libtorch only if one of its models needs it. */
export async function launchInferenceJob<Name extends JobName>(
  name: Name,
  request: JobRequest<Name> & {
    readonly model: string;
    readonly fuse?: readonly string[];
    readonly poseModel?: string;
  },
  options: JobOptions & ParallelOptions,
): Promise<JobResult<Name>> {
  const models = [request.model, request.fuse ?? [], request.poseModel ?? []].flat();
  const needsLibtorch = (await Promise.all(models.map((model) => modelNeedsLibtorch(model, options)))).includes(true);
  return launchJob(name, request, options, { needsLibtorch });
}
