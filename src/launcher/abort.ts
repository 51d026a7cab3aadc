import { once } from "node:events";
import { UserError } from "../core/errors.js";
import type { JobEventListener } from "../core/events.js";
import { abortSignalStorage } from "../platform/subprocess.js";

export interface JobOptions {
  /** Receives progress, validation metrics and log messages. If it throws, the job ends with that error. */
  readonly onEvent?: JobEventListener;
  /** Aborts the job, which then rejects with the signal's reason. Training saves a checkpoint first. */
  readonly signal?: AbortSignal;
}

export function throwIfAborted(signal: AbortSignal | undefined): void {
  if (signal !== undefined && !(signal instanceof AbortSignal)) {
    throw new UserError('Options: "signal": expected an AbortSignal, such as an AbortController\'s signal.');
  }
  signal?.throwIfAborted();
}

/**
 * Runs `callback` in the calling process, and rejects as soon as `signal` aborts. The callback itself stops at its next
 * event, or immediately if it is downloading, installing or compiling, so it must not write any of the user's files.
 */
export async function runAbortable<T>(
  { onEvent, signal }: JobOptions,
  callback: (notify: JobEventListener) => Promise<T>,
): Promise<T> {
  throwIfAborted(signal);
  const listenerCleanup = new AbortController();
  const abortRejections = signal
    ? [once(signal, "abort", { signal: listenerCleanup.signal }).then(() => Promise.reject(signal.reason))]
    : [];
  const notify: JobEventListener = (event) => {
    signal?.throwIfAborted();
    onEvent?.(event);
  };
  try {
    return await Promise.race([...abortRejections, abortSignalStorage.run(signal, callback, notify)]);
  } finally {
    listenerCleanup.abort();
  }
}
