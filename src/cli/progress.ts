import { SingleBar } from "cli-progress";
import type { JobEvent } from "../core/events.js";

type ProgressEvent = Extract<JobEvent, { type: "progress" }>;

/** When stderr is not a terminal, a progress line is logged at this interval instead of a bar. */
const LOG_INTERVAL_MS = 20_000;

const BAR_OPTIONS = {
  format: "{label} {bar} {status}",
  barsize: 20,
  barCompleteChar: "█",
  barIncompleteChar: "░",
  clearOnComplete: true,
  linewrap: true,
};

/** Formats a duration as mm:ss or h:mm:ss. */
function formatDuration(seconds: number): string {
  const padDigits = (value: number): string => String(Math.floor(value)).padStart(2, "0");
  const hours = seconds >= 3600 ? `${Math.floor(seconds / 3600)}:` : "";
  return `${hours}${padDigits((seconds / 60) % 60)}:${padDigits(seconds % 60)}`;
}

/** Displays a job's events on stderr. */
class ProgressDisplay {
  #bar?: SingleBar;
  #stage?: { label: string; initialCount: number; startMs: number; lastLogMs: number };

  readonly show = (event: JobEvent): void => {
    if (event.type === "progress") {
      this.#updateProgress(event);
      return;
    }
    this.clear();
    if (event.type === "note") {
      console.error(event.text);
    } else {
      const { student, step, metric, metrics } = event;
      console.error(`${student}, step ${step}: validation ${metric} ${metrics[metric].toFixed(2)}`);
    }
  };

  clear(): void {
    this.#bar?.stop();
    this.#bar = undefined;
  }

  #updateProgress({ label, done, total, loss }: ProgressEvent): void {
    const nowMs = performance.now();
    if (this.#stage?.label !== label) this.#stage = { label, initialCount: done, startMs: nowMs, lastLogMs: nowMs };
    const itemsPerSecond = (1000 * (done - this.#stage.initialCount)) / (nowMs - this.#stage.startMs);
    const speedText =
      itemsPerSecond > 0
        ? `, ${itemsPerSecond.toFixed(1)}/s, ${formatDuration((total - done) / itemsPerSecond)} left`
        : "";
    const status = `${done}/${total}${speedText}${loss === undefined ? "" : `, loss ${loss.toPrecision(3)}`}`;

    if (done === total) {
      this.clear();
      this.#stage = undefined;
    } else if (process.stderr.isTTY) {
      if (!this.#bar) {
        this.#bar = new SingleBar({ ...BAR_OPTIONS });
        this.#bar.start(total, done, { label, status });
      }
      this.#bar.update(done, { label, status });
    } else if (nowMs - this.#stage.lastLogMs > LOG_INTERVAL_MS) {
      this.#stage.lastLogMs = nowMs;
      console.error(`${label} ${status}`);
    }
  }
}

export const progressDisplay = new ProgressDisplay();
