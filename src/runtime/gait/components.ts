import { computeArea, computeEnclosingRectangle, intersectRectangles, type Rectangle } from "../../core/geometry.js";
import type { GrayFrame } from "../../core/image.js";

/** A region of a mask, with its bounding box. */
export interface ConnectedComponent extends Rectangle {
  /** The flat indices of the region's pixels in the mask. */
  readonly pixels: readonly number[];
}

/** The minimum body height, in pixels, for a usable silhouette. */
const MIN_BODY_HEIGHT = 24;
/** A component of at most this many pixels is noise. */
const MAX_NOISE_AREA = 8;
/** The flood fill's marker. Masks contain only 0 and 255. */
const VISITED = 1;
/** The largest vertical gap between a body and a fragment of it, as a fraction of the sum of their heights. */
const MAX_FRAGMENT_GAP = 0.12;

/** Finds the 4-connected components of the pixels that equal `value`. */
function findConnectedComponents({ width, data }: GrayFrame, value: number): ConnectedComponent[] {
  const labels = data.slice();
  const components: ConnectedComponent[] = [];
  for (let seed = labels.indexOf(value); seed >= 0; seed = labels.indexOf(value, seed)) {
    const pixels: number[] = [];
    const visitPixel = (pixel: number): void => {
      if (labels[pixel] !== value) return;
      labels[pixel] = VISITED;
      pixels.push(pixel);
    };
    let left = width;
    let right = 0;
    let lastPixel = seed;
    visitPixel(seed);
    // `pixels` is also the queue of the breadth-first search.
    for (const pixel of pixels) {
      const x = pixel % width;
      if (x < left) left = x;
      if (x > right) right = x;
      if (pixel > lastPixel) lastPixel = pixel;
      if (x > 0) visitPixel(pixel - 1);
      if (x < width - 1) visitPixel(pixel + 1);
      if (pixel >= width) visitPixel(pixel - width);
      if (pixel + width < labels.length) visitPixel(pixel + width);
    }
    const top = Math.floor(seed / width);
    const bottom = Math.floor(lastPixel / width);
    components.push({ x: left, y: top, width: right - left + 1, height: bottom - top + 1, pixels });
  }
  return components;
}

/** Clothing of the background's color splits a body into vertically stacked fragments. */
function isBodyFragment(body: ConnectedComponent, fragment: ConnectedComponent): boolean {
  const maxGap = MAX_FRAGMENT_GAP * (body.height + fragment.height);
  const overlap = intersectRectangles(fragment, { ...body, y: body.y - maxGap, height: body.height + 2 * maxGap });
  return overlap.height > 0 && overlap.width >= fragment.width / 2;
}

/** Finds the bodies in a binary mask, largest first, and merges the fragments of each. */
export function findBodyComponents(mask: GrayFrame): ConnectedComponent[] {
  const fragments = findConnectedComponents(mask, 255).filter(({ pixels }) => pixels.length > MAX_NOISE_AREA);
  const bodies: ConnectedComponent[] = [];
  for (const fragment of fragments.sort((a, b) => b.pixels.length - a.pixels.length)) {
    const index = bodies.findIndex((body) => isBodyFragment(body, fragment));
    if (index < 0) {
      bodies.push(fragment);
    } else {
      const body = bodies[index];
      bodies[index] = { ...computeEnclosingRectangle(body, fragment), pixels: body.pixels.concat(fragment.pixels) };
    }
  }
  return bodies.filter(({ height }) => height >= MIN_BODY_HEIGHT);
}

/** Renders `component` into its own mask, and fills its small holes. `maskWidth` is the width of its source mask. */
export function renderComponent(component: ConnectedComponent, maskWidth: number): GrayFrame {
  // The border connects the whole exterior into one component, which starts at x = 0.
  const size = { width: component.width + 4, height: component.height + 2 };
  const frame = { ...size, data: new Uint8Array(computeArea(size)) };
  for (const pixel of component.pixels) {
    const x = (pixel % maskWidth) - component.x + 2;
    const y = Math.floor(pixel / maskWidth) - component.y + 1;
    frame.data[y * size.width + x] = 255;
  }
  const maxHoleArea = component.pixels.length / 40;
  const holes = findConnectedComponents(frame, 0).filter(({ x, pixels }) => x > 0 && pixels.length < maxHoleArea);
  for (const { pixels } of holes) for (const pixel of pixels) frame.data[pixel] = 255;
  return frame;
}
