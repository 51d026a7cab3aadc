import { readdirSync, readFileSync, rmSync, statSync, truncateSync } from "node:fs";
import { dirname, join } from "node:path";
import { addKeyPrefix, mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import { mean, sum } from "../core/math.js";
import { type LogEntry, parseLog } from "../core/run-log.js";
import { appendToFile } from "../formats/files.js";
import { encodeFileStartEvents, encodeScalarEvent } from "../formats/tfevents.js";
import { getProcessGroup } from "../torch/process-group.js";
import { free } from "../torch/scope.js";
import type { Tensors } from "../torch/tensor.js";

const EVENT_FILE_PATTERN = /^events\.out\.tfevents\.\d+\.lissom$/;

function encodeLogEntry(entry: LogEntry): Uint8Array[] {
  const time = new Date(entry.time);
  switch (entry.type) {
    case "step": {
      const scalars = { loss: entry.loss, ...addKeyPrefix("loss/", entry.terms), lr: entry.lr };
      return [encodeScalarEvent(time, entry.step, scalars)];
    }
    case "validation":
      return [encodeScalarEvent(time, entry.step, addKeyPrefix("validation/", entry.metrics))];
    case "result":
      return [encodeScalarEvent(time, entry.selectedStep, addKeyPrefix("result/", entry.metrics))];
    case "note":
      return [];
  }
}

/** Writes a copy of a run's log as TensorBoard events. */
export class TensorBoardWriter {
  readonly #path: string;

  /** Replaces the run's event file with one of `logText`, under a new name, because TensorBoard never rereads a file. */
  constructor(directory: string, logText: string) {
    for (const name of readdirSync(directory)) if (EVENT_FILE_PATTERN.test(name)) rmSync(join(directory, name));
    const now = new Date();
    this.#path = join(directory, `events.out.tfevents.${now.getTime()}.lissom`);
    appendToFile(this.#path, Buffer.concat(encodeFileStartEvents(now)));
    this.appendLog(logText);
  }

  appendLog(logText: string): void {
    appendToFile(this.#path, Buffer.concat(parseLog(logText).flatMap(encodeLogEntry)));
  }
}

export const NON_FINITE_HINT = "Any earlier checkpoint is unchanged. Try a lower --lr";

interface StepRecord {
  /** The step number, counted from 1. */
  readonly step: number;
  readonly lr: number;
  readonly losses: Tensors;
  /** The duration of the step, including `waitedMs`. */
  readonly stepMs: number;
  /** The time spent waiting for the data loader. */
  readonly waitedMs: number;
}

/** Writes a run's log.jsonl. Losses stay on their device until `flush`, because reading one synchronizes the GPU. */
export class MetricsLogger {
  /** The mean total loss of the steps in the latest flush. */
  loss?: number;
  #pendingSteps: StepRecord[] = [];
  /** Undefined on ranks other than 0, which write nothing. */
  readonly #tensorBoard?: TensorBoardWriter;

  /** Opens the log at `path`, and truncates it to at most `maxByteLength`. */
  constructor(
    private readonly path: string,
    maxByteLength: number,
  ) {
    if (getProcessGroup().rank > 0) return;
    appendToFile(path, "");
    truncateSync(path, Math.min(maxByteLength, this.byteLength));
    this.#tensorBoard = new TensorBoardWriter(dirname(path), readFileSync(path, "utf8"));
  }

  get byteLength(): number {
    return statSync(this.path).size;
  }

  write(entry: { type: string } & Record<string, unknown>): void {
    if (!this.#tensorBoard) return;
    const line = `${JSON.stringify({ ...entry, time: new Date().toISOString() })}\n`;
    appendToFile(this.path, line);
    this.#tensorBoard.appendLog(line);
  }

  /** Takes ownership of `record.losses`. */
  recordStep(record: StepRecord): void {
    this.#pendingSteps.push(record);
  }

  /** Logs the mean of each loss since the previous flush. Throws if any loss is not finite. */
  flush(): void {
    const records = this.#pendingSteps.map((record) => ({
      ...record,
      losses: mapValues(record.losses, (loss) => loss.item()),
    }));
    free(this.#pendingSteps);
    this.#pendingSteps = [];
    if (records.length === 0) return;
    for (const { step, losses } of records) {
      const [name, value] = Object.entries(losses).find(([, loss]) => !Number.isFinite(loss)) ?? [];
      if (name !== undefined)
        throw new UserError(`The "${name}" loss became ${value} at step ${step}. ${NON_FINITE_HINT}.`);
    }
    const { step, lr, losses: latestLosses } = records[records.length - 1];
    const meanLosses = mapValues(latestLosses, (_, name) => mean(records.map(({ losses }) => losses[name] ?? 0)));
    this.loss = sum(Object.values(meanLosses));
    const [stepMs, waitedMs] = (["stepMs", "waitedMs"] as const).map((key) =>
      Number(mean(records.map((record) => record[key])).toFixed(1)),
    );
    this.write({ type: "step", step, lr, loss: this.loss, terms: meanLosses, stepMs, waitedMs });
  }
}
