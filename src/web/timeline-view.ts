import { getElement } from "./dom.js";

/** The interval that ends at `end`, in seconds, and starts where the previous one ends. */
interface Segment {
  readonly name: string;
  end: number;
}

/** The golden angle, which keeps the hues of consecutive classes apart. */
const HUE_STEP_DEGREES = 137.5;

/** A strip that shows the top class over time. */
export class TimelineView {
  #segments: Segment[] = [];
  #startSeconds = 0;

  constructor(
    private readonly element: HTMLElement,
    private readonly classNames: readonly string[],
  ) {}

  reset(): void {
    this.#segments = [];
    this.#startSeconds = 0;
    this.element.hidden = true;
    this.element.style.removeProperty("--playhead");
  }

  /** Extends the timeline to `end`. A name that is not a class, such as "unknown", is gray. */
  append(name: string, end: number): void {
    const last = this.#segments.at(-1);
    if (last?.name === name) last.end = end;
    else this.#segments.push({ name, end });
  }

  /** Shows the last `maxSeconds`, and discards the segments before them. */
  render(maxSeconds = Infinity): void {
    const endSeconds = this.#segments.at(-1)?.end ?? 0;
    this.#startSeconds = Math.max(0, endSeconds - maxSeconds);
    this.#segments = this.#segments.filter(({ end }) => end > this.#startSeconds);
    const items = this.#segments.map(({ name, end }, index) => {
      const start = this.#segments[index - 1]?.end ?? this.#startSeconds;
      const title = `${name}: ${start.toFixed(1)} to ${end.toFixed(1)} s`;
      const item = Object.assign(document.createElement("span"), { textContent: name, title });
      const classIndex = this.classNames.indexOf(name);
      item.style.width = `${(100 * (end - start)) / (endSeconds - this.#startSeconds)}%`;
      if (classIndex >= 0) item.style.background = `oklch(0.78 0.11 ${240 + HUE_STEP_DEGREES * classIndex})`;
      return item;
    });
    getElement(".segments", this.element).replaceChildren(...items);
    getElement(".start", this.element).textContent = `${this.#startSeconds.toFixed(0)} s`;
    getElement(".end", this.element).textContent = `${endSeconds.toFixed(0)} s`;
    this.element.hidden = false;
  }

  setPlayhead(fraction: number): void {
    this.element.style.setProperty("--playhead", `${100 * Math.min(1, fraction)}%`);
  }
}
