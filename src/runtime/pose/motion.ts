// Frame differencing, which tells the tracker where to search, and distinguishes people from furniture.

import { type Rectangle, type Size, scaleToShortSide } from "../../core/geometry.js";
import type { Pixels } from "../../core/image.js";

/** The number of grid cells along the shorter side of a frame. */
const GRID_SHORT_SIDE = 60;
/** A cell's intensity is the mean of this many samples on each axis, which suppresses sensor noise. */
const SAMPLES_PER_AXIS = 3;
/** A frame is compared with one that is between one and two such intervals older. */
const REFERENCE_INTERVAL_SECONDS = 0.25;
/** The intensity difference, of 255, at which a cell has changed, or is on an edge. */
const MIN_INTENSITY_DIFFERENCE = 12;
const MIN_CHANGED_CELL_COUNT = 4;
/** The camera is moving if the background has more changed cells than this fraction of its edge cells. */
const MAX_BACKGROUND_CHANGE_RATIO = 0.25;
/** The fraction of changed cells that the motion region excludes on each side. */
const OUTLIER_FRACTION = 0.03;

/** Returns the mean green value of each cell of `frame`, [grid.height, grid.width]. */
function sampleIntensities({ data, width, height, channels }: Pixels, grid: Size): Float32Array {
  const intensities = new Float32Array(grid.width * grid.height);
  const columnCount = SAMPLES_PER_AXIS * grid.width;
  const rowCount = SAMPLES_PER_AXIS * grid.height;
  for (let row = 0; row < rowCount; row++) {
    const rowOffset = Math.floor(((row + 0.5) * height) / rowCount) * width;
    const cellOffset = Math.floor(row / SAMPLES_PER_AXIS) * grid.width;
    for (let column = 0; column < columnCount; column++) {
      const green = data[(rowOffset + Math.floor(((column + 0.5) * width) / columnCount)) * channels + 1];
      intensities[cellOffset + Math.floor(column / SAMPLES_PER_AXIS)] += green / SAMPLES_PER_AXIS ** 2;
    }
  }
  return intensities;
}

/** Returns the start and length of the interval that holds all of `cells` but the outliers. */
function findInlierInterval(cells: readonly number[]): [start: number, length: number] {
  const sortedCells = Int32Array.from(cells).sort();
  const outlierCount = Math.floor(OUTLIER_FRACTION * cells.length);
  const start = sortedCells[outlierCount];
  return [start, sortedCells[cells.length - 1 - outlierCount] + 1 - start];
}

/** Finds the changes between the latest frame of a video and a slightly older one. Rectangles are in frame pixels. */
export class MotionDetector {
  #grid: Size = { width: 0, height: 0 };
  #cellSize = 1;
  #intensities: Float32Array = new Float32Array();
  /** The last two reference frames, oldest first. */
  #references: { readonly time: number; readonly intensities: Float32Array }[] = [];

  update(frame: Pixels, time: number): void {
    const grid = scaleToShortSide(frame, GRID_SHORT_SIDE);
    if (grid.width !== this.#grid.width || grid.height !== this.#grid.height) this.#references = [];
    this.#grid = grid;
    this.#cellSize = frame.width / grid.width;
    this.#intensities = sampleIntensities(frame, grid);
    if (time - (this.#references.at(-1)?.time ?? -Infinity) >= REFERENCE_INTERVAL_SECONDS) {
      this.#references = [...this.#references.slice(-1), { time, intensities: this.#intensities }];
    }
  }

  /** Returns the bounding box of the changed cells, or undefined if the scene is static. */
  findMotionRegion(): Rectangle | undefined {
    const cells = [...this.#intensities.keys()].filter((cell) => this.#hasCellChanged(cell));
    if (cells.length < MIN_CHANGED_CELL_COUNT) return undefined;
    const toPixels = (interval: number[]): number[] => interval.map((value) => value * this.#cellSize);
    const [x, width] = toPixels(findInlierInterval(cells.map((cell) => cell % this.#grid.width)));
    const [y, height] = toPixels(findInlierInterval(cells.map((cell) => Math.floor(cell / this.#grid.width))));
    return { x, y, width, height };
  }

  /** Classifies the change inside `box`. With "camera", the background has changed too, so the cause is unknown. */
  classifyMotion(box: Rectangle): "none" | "camera" | "object" {
    let insideChangeCount = 0;
    let outsideChangeCount = 0;
    let outsideEdgeCount = 0;
    for (let cell = 0; cell < this.#intensities.length; cell++) {
      const x = ((cell % this.#grid.width) + 0.5) * this.#cellSize - box.x;
      const y = (Math.floor(cell / this.#grid.width) + 0.5) * this.#cellSize - box.y;
      const change = Number(this.#hasCellChanged(cell));
      if (x >= 0 && x <= box.width && y >= 0 && y <= box.height) {
        insideChangeCount += change;
      } else {
        outsideChangeCount += change;
        outsideEdgeCount += Number(this.#isEdgeCell(cell));
      }
    }
    if (insideChangeCount < MIN_CHANGED_CELL_COUNT) return "none";
    return outsideChangeCount > MAX_BACKGROUND_CHANGE_RATIO * outsideEdgeCount ? "camera" : "object";
  }

  #hasCellChanged(cell: number): boolean {
    return Math.abs(this.#intensities[cell] - this.#references[0].intensities[cell]) >= MIN_INTENSITY_DIFFERENCE;
  }

  #isEdgeCell(cell: number): boolean {
    const differsFrom = (neighbor: number): boolean =>
      Math.abs(this.#intensities[cell] - this.#intensities[neighbor]) >= MIN_INTENSITY_DIFFERENCE;
    return (cell % this.#grid.width > 0 && differsFrom(cell - 1)) || differsFrom(cell - this.#grid.width);
  }
}
