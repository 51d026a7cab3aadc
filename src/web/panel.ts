import { formatInputSpec } from "../core/input-spec.js";
import { sum } from "../core/math.js";
import type { ActionModel, Backend, GaitModel, LoadProgress, PoseModel } from "../runtime/browser/index.js";
import { cloneTemplate, getElement } from "./dom.js";
import type { InputSource } from "./viewport.js";

interface ResultRow {
  readonly name: string;
  readonly value: string;
  /** The filled fraction of the row's bar, from 0 to 1. */
  readonly fraction: number;
}

/** Runs a model on `source` and displays the results, until it finishes or the source is replaced. */
export type TaskController = (source: InputSource) => Promise<void>;

const BACKEND_LABELS: Record<Backend, string> = { native: "Native", webgpu: "WebGPU", wasm: "WASM" };
const STAGE_LABELS = { download: "Downloading…", initialize: "Initializing…", warmUp: "Warming up…" };
/** The number of results over which the displayed inference time and frame rate are averaged. */
const TIMING_WINDOW_SIZE = 30;

function formatMeasurement(value: number): string {
  return value > 0 && value < Infinity ? value.toFixed(value < 10 ? 1 : 0) : "–";
}

/** One model's result panel and its caption in the viewport. All strings are inserted as text, never as markup. */
export class Panel {
  readonly element = getElement("#panels").appendChild(cloneTemplate("#panel"));
  readonly #caption = getElement("#captions").appendChild(
    Object.assign(document.createElement("p"), { className: "caption" }),
  );
  readonly #details = getElement<HTMLDetailsElement>("details", this.element);
  readonly #progressBar = getElement<HTMLProgressElement>("progress", this.element);
  #result: unknown;
  /** The time that the model has run for since the last call of `showSpeed`. */
  #inferenceMs = 0;
  #timings: { inferenceMs: number; frameCount: number }[] = [];

  constructor(name: string) {
    this.#setText("h2", name);
    this.#details.ontoggle = () => this.#renderJson();
  }

  showModelInfo({ task, backend, card }: PoseModel | GaitModel | ActionModel): void {
    this.element.classList.add(task);
    this.#setText(".model-info", `${task} · ${card.architecture} · ${formatInputSpec(card)}`);
    this.#setText(".backend", BACKEND_LABELS[backend]);
  }

  /** Adds a copy of a template to the panel, above the element that `selector` finds. */
  addSection(templateSelector: string, selector = "details"): HTMLElement {
    return this.element.insertBefore(cloneTemplate(templateSelector), getElement(selector, this.element));
  }

  /** Clears the result and the speed, and shows `status` instead. */
  showStatus(status: string, state?: "busy" | "failed"): void {
    this.showResult({ status, rows: [] });
    this.#inferenceMs = 0;
    this.#timings = [];
    this.#renderSpeed();
    this.setCaption("");
    this.element.ariaBusy = String(state === "busy");
    this.element.classList.toggle("failed", state === "failed");
    this.#progressBar.removeAttribute("value");
  }

  showProgress(fraction: number): void {
    this.#progressBar.value = fraction;
  }

  showLoadProgress(progress: LoadProgress): void {
    this.showStatus(STAGE_LABELS[progress.stage], "busy");
    if (progress.stage === "download" && progress.totalBytes)
      this.showProgress(progress.loadedBytes / progress.totalBytes);
  }

  showResult({ status, rows, result }: { status: string; rows: readonly ResultRow[]; result?: unknown }): void {
    this.element.ariaBusy = "false";
    this.element.classList.remove("failed");
    this.#setText(".status", status);
    const items = rows.map(({ name, value, fraction }) => {
      const item = cloneTemplate("#row");
      getElement(".name", item).textContent = name;
      getElement(".value", item).textContent = value;
      item.style.setProperty("--fill", `${100 * fraction}%`);
      return item;
    });
    getElement(".rows", this.element).replaceChildren(...items);
    this.#result = result;
    this.#details.hidden = result === undefined;
    this.#renderJson();
  }

  setCaption(text: string): void {
    this.#caption.textContent = text;
  }

  /** The model's `onInference` callback. Unlike the duration of a call, this excludes the wait for other models. */
  recordInference(elapsedMs: number): void {
    this.#inferenceMs += elapsedMs;
  }

  /** Shows the speed of the inferences since the last call, which made one result from `frameCount` frames. */
  showSpeed(frameCount: number): void {
    if (this.#timings.push({ inferenceMs: this.#inferenceMs, frameCount }) > TIMING_WINDOW_SIZE) this.#timings.shift();
    this.#inferenceMs = 0;
    this.#renderSpeed();
  }

  #renderSpeed(): void {
    const totalMs = sum(this.#timings.map(({ inferenceMs }) => inferenceMs));
    const totalFrameCount = sum(this.#timings.map(({ frameCount }) => frameCount));
    this.#setText(".latency", formatMeasurement(totalMs / this.#timings.length));
    this.#setText(".frame-rate", formatMeasurement((1000 * totalFrameCount) / totalMs));
  }

  /** An unchanged text is not set again, so that a screen reader does not repeat the status at each frame. */
  #setText(selector: string, text: string): void {
    const element = getElement(selector, this.element);
    if (element.textContent !== text) element.textContent = text;
  }

  #renderJson(): void {
    if (this.#details.open) this.#setText("pre", JSON.stringify(this.#result ?? null, null, 1));
  }
}
