// Between operators, OpenMP's threads spin, which is fastest while each has a core. Once another program competes for
// the cores, a spinning thread only delays the preempted thread that it waits for, so they should sleep instead.

import { existsSync, readdirSync, readFileSync } from "node:fs";
import { bridge } from "./bridge.js";
import { capabilities } from "./device.js";

const SAMPLE_INTERVAL_MS = 500;
/** The cores are contended if this process's threads together wait for one during this fraction of the time. */
const MIN_WAIT_FRACTION = 0.25;
/** The default of LLVM's OpenMP runtime. */
const SPIN_TIME_MS = 200;

/** Returns the total time that this process's threads have been runnable without a core. */
function readRunQueueWaitMs(): number {
  let waitNs = 0;
  for (const threadId of readdirSync("/proc/self/task")) {
    try {
      waitNs += Number(readFileSync(`/proc/self/task/${threadId}/schedstat`, "latin1").split(" ")[1]);
    } catch {
      // The thread has exited since the directory was read.
    }
  }
  return waitNs / 1e6;
}

/** Returns a function that samples the wait time at most once per interval, and then sets the threads' spin time. */
export function createContentionMonitor(
  readWaitMs: () => number,
  setSpinTimeMs: (milliseconds: number) => void,
): () => void {
  let previous = { timeMs: performance.now(), waitMs: readWaitMs() };
  return () => {
    const timeMs = performance.now();
    if (timeMs - previous.timeMs < SAMPLE_INTERVAL_MS) return;
    const waitMs = readWaitMs();
    setSpinTimeMs(waitMs - previous.waitMs > MIN_WAIT_FRACTION * (timeMs - previous.timeMs) ? 0 : SPIN_TIME_MS);
    previous = { timeMs, waitMs };
  };
}

const hasUserPolicy = Boolean(process.env.OMP_WAIT_POLICY || process.env.KMP_BLOCKTIME);

/** Call this regularly while libtorch computes on the CPU. It changes neither the thread count nor any result. */
export const adaptToContention: () => void =
  capabilities.threads > 1 && !hasUserPolicy && existsSync("/proc/self/schedstat")
    ? createContentionMonitor(readRunQueueWaitMs, bridge.setThreadSpinTime)
    : () => {};
