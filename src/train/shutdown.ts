import { exitWithSignal, STOP_SIGNALS } from "../platform/subprocess.js";
import { getProcessGroup } from "../torch/process-group.js";

/** Defers SIGINT and SIGTERM while the process has completed steps that are in no checkpoint. */
class GracefulShutdown {
  #receivedSignal?: NodeJS.Signals;
  #isDeferring = false;
  #hasListeners = false;

  /** Returns whether any rank has received a signal, and if so records that signal on every rank. */
  isRequested(): boolean {
    const signal = getProcessGroup().allGatherObject(this.#receivedSignal).find(Boolean);
    this.#receivedSignal ??= signal;
    return signal !== undefined;
  }

  deferSignals(): void {
    this.#isDeferring = true;
    // The listeners are never removed, because removing one drops a signal that is queued but not yet delivered.
    if (this.#hasListeners) return;
    this.#hasListeners = true;
    for (const signal of STOP_SIGNALS) {
      process.on(signal, () => {
        this.#receivedSignal = signal;
        if (!this.#isDeferring) this.releaseSignals();
      });
    }
  }

  /** Ends the process if a signal was deferred. Any later signal ends it immediately. */
  releaseSignals(): void {
    this.#isDeferring = false;
    if (this.#receivedSignal) exitWithSignal(this.#receivedSignal);
  }
}

export const shutdown = new GracefulShutdown();
