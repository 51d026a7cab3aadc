/** A position in pixels. Pixel centers have integer coordinates. */
export interface Point {
  readonly x: number;
  readonly y: number;
}

export interface Size {
  readonly width: number;
  readonly height: number;
}

/** An axis-aligned box, given by its center. */
export interface Box extends Size {
  readonly center: Point;
}

/** An axis-aligned box, given by its top-left corner. The public API uses this form. */
export interface Rectangle extends Point, Size {}

/** A tight bounding box of a person, with the detector's confidence. */
export interface PersonBox extends Rectangle {
  readonly score?: number;
}

/** The image region that is a model's input: a box, rotated about its center and optionally flipped horizontally. */
export interface Crop extends Box {
  readonly degrees?: number;
  readonly flipped?: boolean;
}

/** The affine transform (x, y) ↦ (a·x + b·y + c, d·x + e·y + f). */
export type Affine = readonly [a: number, b: number, c: number, d: number, e: number, f: number];

export function computeDistance(a: Point, b: Point): number {
  return Math.hypot(a.x - b.x, a.y - b.y);
}

export function transformPoint([a, b, c, d, e, f]: Affine, { x, y }: Point): Point {
  return { x: a * x + b * y + c, y: d * x + e * y + f };
}

export function invertAffine([a, b, c, d, e, f]: Affine): Affine {
  const det = a * e - b * d;
  return [e / det, -b / det, (b * f - e * c) / det, -d / det, a / det, (d * c - a * f) / det];
}

/** Returns the transform that applies the first argument and then the second. */
export function composeAffine([a, b, c, d, e, f]: Affine, [g, h, i, j, k, l]: Affine): Affine {
  return [g * a + h * d, g * b + h * e, g * c + h * f + i, j * a + k * d, j * b + k * e, j * c + k * f + l];
}

/** Maps pixels of `crop`, resampled to `outputSize`, to the source image. The crop's width alone sets the scale. */
export function computeCropToImageAffine(crop: Crop, outputSize: Size): Affine {
  const { center, width, degrees = 0, flipped = false } = crop;
  const scale = width / outputSize.width;
  const cos = scale * Math.cos((degrees * Math.PI) / 180);
  const sin = scale * Math.sin((degrees * Math.PI) / 180);
  const [a, b] = flipped ? [-cos, sin] : [cos, -sin];
  const halfWidth = outputSize.width / 2;
  const halfHeight = outputSize.height / 2;
  return [a, b, center.x - a * halfWidth - b * halfHeight, sin, cos, center.y - sin * halfWidth - cos * halfHeight];
}

export function computeArea({ width, height }: Size): number {
  return width * height;
}

export function scaleToShortSide({ width, height }: Size, shortSide: number): Size {
  const factor = shortSide / Math.min(width, height);
  return { width: Math.round(width * factor), height: Math.round(height * factor) };
}

/** Expands the width or the height of `box` to match the aspect ratio of `size`. */
export function expandToAspectRatio<B extends Box>(box: B, size: Size): B {
  const scale = Math.max(box.width / size.width, box.height / size.height);
  return { ...box, width: scale * size.width, height: scale * size.height };
}

export function scaleBox<B extends Box>(box: B, factor: number): B {
  return { ...box, width: factor * box.width, height: factor * box.height };
}

export function boxFromCorner(left: number, top: number, width: number, height: number): Box {
  return { center: { x: left + width / 2, y: top + height / 2 }, width, height };
}

export function boundingBox(points: readonly Point[]): Box {
  const xs = points.map(({ x }) => x);
  const ys = points.map(({ y }) => y);
  const left = Math.min(...xs);
  const top = Math.min(...ys);
  return boxFromCorner(left, top, Math.max(...xs) - left, Math.max(...ys) - top);
}

export function toCenterBox({ x, y, width, height }: Rectangle): Box {
  return boxFromCorner(x, y, width, height);
}

export function toRectangle({ center, width, height }: Box): Rectangle {
  return { x: center.x - width / 2, y: center.y - height / 2, width, height };
}

/** Returns the intersection of `a` and `b`. Its width or height is 0 if they are disjoint. */
export function intersectRectangles(a: Rectangle, b: Rectangle): Rectangle {
  const x = Math.max(a.x, b.x);
  const y = Math.max(a.y, b.y);
  const right = Math.min(a.x + a.width, b.x + b.width);
  const bottom = Math.min(a.y + a.height, b.y + b.height);
  return { x, y, width: Math.max(0, right - x), height: Math.max(0, bottom - y) };
}

export function computeEnclosingRectangle(a: Rectangle, b: Rectangle): Rectangle {
  const x = Math.min(a.x, b.x);
  const y = Math.min(a.y, b.y);
  const right = Math.max(a.x + a.width, b.x + b.width);
  const bottom = Math.max(a.y + a.height, b.y + b.height);
  return { x, y, width: right - x, height: bottom - y };
}

/** Translates `box` by `factor` × `offset`, such as an elapsed time × a velocity. */
export function translateRectangle(box: Rectangle, offset: Point, factor = 1): Rectangle {
  return { ...box, x: box.x + factor * offset.x, y: box.y + factor * offset.y };
}
