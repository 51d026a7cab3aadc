// The entry point of a worker process, which `launcher/launch.ts` starts to run one job.

import { enableCompileCache } from "node:module";
import { Worker } from "node:worker_threads";
import { stringifyChunked } from "@discoveryjs/json-ext";
import { serializeError } from "../core/errors.js";
import type { JobEvent, JobEventListener } from "../core/events.js";
import { assertEqualAcrossRanks } from "../torch/process-group.js";
import { JOB_LOADERS, type JobMessage, type WorkerMessage } from "./registry.js";

const RESULT_CHUNK_LENGTH = 2 ** 16;
const PROGRESS_INTERVAL_MS = 100;
let lastProgressTimeMs = Number.NEGATIVE_INFINITY;

/** Resolves when `message` has been sent. If the parent has exited, the "disconnect" handler ends this process. */
function sendMessage(message: WorkerMessage): Promise<unknown> {
  return new Promise((resolve) => process.send?.(message, resolve));
}

/** Sends `event` to the parent. Progress events are throttled, except for the final one. */
function sendEvent(event: JobEvent): void {
  if (event.type === "progress" && event.done < event.total) {
    if (performance.now() - lastProgressTimeMs < PROGRESS_INTERVAL_MS) return;
    lastProgressTimeMs = performance.now();
  }
  void sendMessage({ event });
}

async function runJob({ name, request, rendezvous, addonPath }: JobMessage): Promise<unknown> {
  const job: (request: never, notify: JobEventListener) => Promise<unknown> = await JOB_LOADERS[name]();
  if (!rendezvous || !addonPath) return job(request as never, sendEvent);
  const { runDistributed } = await import("../torch/distributed.js");
  return runDistributed(addonPath, rendezvous, sendEvent, () => {
    assertEqualAcrossRanks({ command: JSON.stringify([name, request]) });
    return job(request as never, rendezvous.rank === 0 ? sendEvent : () => {});
  });
}

enableCompileCache();
process.on("disconnect", () => process.exit(1));
// With this handler, a write beyond `ulimit -f` fails as on a full disk. The lock file library would make SIGXFSZ fatal.
process.on("SIGXFSZ", () => {});
new Worker(new URL("./watchdog.worker.js", import.meta.url), { workerData: process.ppid }).unref();

process.once("message", async (message: JobMessage) => {
  try {
    const result = await runJob(message);
    for (const resultChunk of stringifyChunked({ result }, { highWaterMark: RESULT_CHUNK_LENGTH })) {
      await sendMessage({ resultChunk });
    }
    // A user's script may have pending timers or I/O, so the process exits only when its event loop is empty.
    process.channel?.unref();
  } catch (error) {
    await sendMessage({ error: serializeError(error) });
    process.exit(1);
  }
});
