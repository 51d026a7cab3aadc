import type { Person, Repetition } from "../runtime/browser/index.js";
import { getElement } from "./dom.js";

const PLOT_SECONDS = 10;
/** The plot's view box has one unit for each degree, and this many for each second. */
const UNITS_PER_SECOND = 100;

export function formatAngleName(name: string): string {
  return name.replaceAll("_", " ");
}

/** The repetition count, and a plot of one angle's last seconds on which the repetitions are shaded. */
export class RepetitionView {
  readonly #angleSelect: HTMLSelectElement;
  #isAnglePinned = false;
  #samples: { seconds: number; angles: Person<string>["angles"] }[] = [];
  #repetitions: Repetition<string>[] = [];

  constructor(
    private readonly element: HTMLElement,
    angleNames: readonly string[],
  ) {
    this.#angleSelect = getElement("select", element);
    this.#angleSelect.append(...angleNames.map((name) => new Option(formatAngleName(name), name)));
    this.#angleSelect.value = angleNames.find((name) => /knee/i.test(name)) ?? angleNames[0];
    this.#angleSelect.onchange = () => {
      this.#isAnglePinned = true;
      this.#render();
    };
    for (const part of element.querySelectorAll<HTMLElement>("select, figure")) part.hidden = angleNames.length === 0;
  }

  get angleName(): string {
    return this.#angleSelect.value;
  }

  reset(): void {
    this.#samples = [];
    this.#repetitions = [];
    this.element.hidden = true;
  }

  addFrame(seconds: number, person: Person<string> | undefined, repetitions: readonly Repetition<string>[]): void {
    this.#samples.push({ seconds, angles: person?.angles ?? {} });
    while (this.#samples[0].seconds < seconds - PLOT_SECONDS) this.#samples.shift();
    // Until the user selects an angle, the plot shows the one that moved most in the first repetition.
    if (this.#repetitions.length === 0 && repetitions.length > 0 && !this.#isAnglePinned) {
      const [widest] = Object.entries(repetitions[0].angles).sort(([, a], [, b]) => (b?.range ?? 0) - (a?.range ?? 0));
      if (widest) [this.#angleSelect.value] = widest;
    }
    this.#repetitions.push(...repetitions);
    this.element.hidden = false;
    this.#render();
  }

  #render(): void {
    const startSeconds = Math.max(0, (this.#samples.at(-1)?.seconds ?? 0) - PLOT_SECONDS);
    const toX = (seconds: number): string => (UNITS_PER_SECOND * (seconds - startSeconds)).toFixed(1);
    const lineCommands = this.#samples.map(({ seconds, angles }, index) => {
      const degrees = angles[this.angleName];
      const command = this.#samples[index - 1]?.angles[this.angleName] === undefined ? "M" : "L";
      return degrees === undefined ? "" : `${command}${toX(seconds)} ${(180 - degrees).toFixed(1)}`;
    });
    const bandCommands = this.#repetitions
      .filter(({ end }) => end > startSeconds)
      .map(({ start, end }) => `M${toX(start)} 0H${toX(end)}V180H${toX(start)}Z`);
    getElement(".line", this.element).setAttribute("d", lineCommands.join(""));
    getElement(".bands", this.element).setAttribute("d", bandCommands.join(""));
    getElement(".count", this.element).textContent = String(this.#repetitions.length);
    getElement(".summary", this.element).textContent = this.#formatLastRepetition();
  }

  #formatLastRepetition(): string {
    const repetition = this.#repetitions.at(-1);
    if (!repetition) return "";
    const range = repetition.angles[this.angleName];
    const rangeText = range ? `, from ${range.min.toFixed(0)}° to ${range.max.toFixed(0)}°` : "";
    return `Last repetition: ${(repetition.end - repetition.start).toFixed(1)} s${rangeText}`;
  }
}
