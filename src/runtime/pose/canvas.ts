// Draws people on a 2D canvas.

import { computeDistance, type Point, type Size } from "../../core/geometry.js";
import { clamp } from "../../core/math.js";
import { type AngleName, listAngles } from "./angles.js";
import type { Person } from "./estimator.js";
import {
  buildBoxShapes,
  buildLabelShape,
  buildPoseShapes,
  computeLineWidth,
  isKeypointDrawn,
  type Shape,
} from "./overlay.js";
import { KEYPOINT_SCORE_THRESHOLD, type Skeleton } from "./skeleton.js";

/** The members of a 2D context that are used. Browsers' canvases and those of Node's canvas packages have them. */
interface DrawingContext {
  readonly canvas: Size;
  fillStyle: unknown;
  strokeStyle: unknown;
  lineWidth: number;
  lineCap: string;
  lineJoin: string;
  font: string;
  textAlign: string;
  textBaseline: string;
  save(): void;
  restore(): void;
  setLineDash(lengths: number[]): void;
  beginPath(): void;
  moveTo(x: number, y: number): void;
  lineTo(x: number, y: number): void;
  rect(x: number, y: number, width: number, height: number): void;
  arc(x: number, y: number, radius: number, start: number, end: number, counterclockwise?: boolean): void;
  fill(): void;
  stroke(): void;
  fillText(text: string, x: number, y: number): void;
  strokeText(text: string, x: number, y: number): void;
}

export interface DrawOptions<Angle extends string = AngleName> {
  /** The model's `card.skeleton`. */
  readonly skeleton: Skeleton;
  /** The size of the image that `people` were found in, which is scaled to the canvas. The default is the canvas's. */
  readonly imageSize?: Size;
  /** The angles to draw, or true for all. The default is none. */
  readonly angles?: boolean | readonly Angle[];
  /** Whether to draw each person's box and track ID. The default is false. */
  readonly boxes?: boolean;
  /** Flips the drawing horizontally, but not its text, to match a mirrored camera preview. */
  readonly mirror?: boolean;
  /** Keypoints with a lower score are not drawn. The default is 0.2. */
  readonly minScore?: number;
}

type DrawnPerson = Person<string> & { readonly id?: number };

const SECTOR_COLOR = "#ffffff73";

function drawShape(context: DrawingContext, shape: Shape): void {
  context.strokeStyle = shape.stroke;
  context.lineWidth = shape.strokeWidth;
  if (shape.fill) context.fillStyle = shape.fill;
  if (shape.kind === "text") {
    context.font = `bold ${Math.round(shape.fontSize)}px sans-serif`;
    context.strokeText(shape.text, shape.origin.x, shape.origin.y);
    context.fillText(shape.text, shape.origin.x, shape.origin.y);
    return;
  }
  context.setLineDash(shape.kind === "box" ? [shape.dashLength] : []);
  context.beginPath();
  if (shape.kind === "box") context.rect(shape.box.x, shape.box.y, shape.box.width, shape.box.height);
  if (shape.kind === "circle") context.arc(shape.center.x, shape.center.y, shape.radius, 0, 2 * Math.PI);
  if (shape.kind === "line") {
    context.moveTo(shape.from.x, shape.from.y);
    context.lineTo(shape.to.x, shape.to.y);
  }
  if (shape.fill) context.fill();
  context.stroke();
  context.setLineDash([]);
}

/** Fills the sector between two limbs. Returns the center of its label, which is on the opposite side of `vertex`. */
function drawSector(context: DrawingContext, [vertex, ...endpoints]: readonly Point[], fontSize: number): Point {
  const [start, end] = endpoints.map(({ x, y }) => Math.atan2(y - vertex.y, x - vertex.x));
  const sweep = Math.atan2(Math.sin(end - start), Math.cos(end - start));
  const radius = Math.min(1.5 * fontSize, ...endpoints.map((endpoint) => 0.6 * computeDistance(vertex, endpoint)));
  context.fillStyle = SECTOR_COLOR;
  context.beginPath();
  context.moveTo(vertex.x, vertex.y);
  context.arc(vertex.x, vertex.y, radius, start, end, sweep < 0);
  context.fill();
  const bisector = start + sweep / 2;
  const { width, height } = context.canvas;
  return {
    x: clamp(vertex.x - 1.7 * fontSize * Math.cos(bisector), 1.2 * fontSize, width - 1.2 * fontSize),
    y: clamp(vertex.y - 1.1 * fontSize * Math.sin(bisector), fontSize / 2, height - fontSize / 2),
  };
}

function toCanvasCoordinates(
  { box, keypoints, ...person }: DrawnPerson,
  canvas: Size,
  { imageSize = canvas, mirror = false }: DrawOptions<string>,
): DrawnPerson {
  const xScale = canvas.width / imageSize.width;
  const yScale = canvas.height / imageSize.height;
  const toCanvasX = (x: number): number => (mirror ? canvas.width - xScale * x : xScale * x);
  const x = toCanvasX(mirror ? box.x + box.width : box.x);
  return {
    ...person,
    box: { x, y: yScale * box.y, width: xScale * box.width, height: yScale * box.height },
    // A keypoint at (0, 0) is at the center of the first pixel.
    keypoints: keypoints.map((point) => ({ ...point, x: toCanvasX(point.x + 0.5), y: yScale * (point.y + 0.5) })),
  };
}

function drawPerson(context: DrawingContext, person: DrawnPerson, options: DrawOptions<string>): void {
  const { skeleton, angles = false, boxes = false, minScore = KEYPOINT_SCORE_THRESHOLD } = options;
  const { keypoints } = person;
  const fontSize = Math.max(
    11,
    3.2 * computeLineWidth(keypoints.filter((keypoint) => isKeypointDrawn(keypoint, minScore))),
  );
  Object.assign(context, { textAlign: "left", textBaseline: "alphabetic" });
  if (boxes) for (const shape of buildBoxShapes(person, context.canvas)) drawShape(context, shape);

  const labels: Shape[] = [];
  for (const { name, jointIndices } of angles ? listAngles(skeleton.joints) : []) {
    const degrees = person.angles[name];
    const points = jointIndices.map((joint) => keypoints[joint]);
    const isSelected = typeof angles === "boolean" || angles.includes(name);
    if (!isSelected || degrees === undefined || !points.every((point) => isKeypointDrawn(point, minScore))) continue;
    labels.push(buildLabelShape(`${degrees.toFixed(0)}°`, drawSector(context, points, fontSize), fontSize));
  }
  Object.assign(context, { textAlign: "center", textBaseline: "middle" });
  for (const shape of [...buildPoseShapes(keypoints, skeleton, minScore), ...labels]) drawShape(context, shape);
}

/** Draws skeletons and angles over the contents of a canvas. */
export function drawPeople<Angle extends string = AngleName>(
  context: DrawingContext,
  people: readonly (Person<Angle> & { readonly id?: number })[],
  options: DrawOptions<NoInfer<Angle>>,
): void {
  context.save();
  Object.assign(context, { lineCap: "round", lineJoin: "round" });
  for (const person of people as readonly DrawnPerson[]) {
    drawPerson(context, toCanvasCoordinates(person, context.canvas, options), options);
  }
  context.restore();
}
