import { boundingBox, computeArea, type Point, type Rectangle, type Size } from "../../core/geometry.js";
import { escapeXml, formatSvgElement } from "../../core/markup.js";
import type { Person } from "./estimator.js";
import {
  isKeypointConfident,
  KEYPOINT_SCORE_THRESHOLD,
  type Keypoint,
  normalizeJointName,
  type Skeleton,
} from "./skeleton.js";

/** These colors are from the Okabe–Ito palette, which is safe for color-blind readers. */
const SIDE_COLORS = { left: "#e69f00", right: "#56b4e9", center: "#ffffff" } as const;
const OUTLINE_COLOR = "#1a1a1a";

export type OverlayPerson = Person & { readonly id?: number };
type BodySide = keyof typeof SIDE_COLORS;

/** A drawing primitive, which is rendered as SVG here and on a canvas in canvas.ts. Lengths are in image pixels. */
export type Shape = { readonly fill?: string; readonly stroke: string; readonly strokeWidth: number } & (
  | { readonly kind: "line"; readonly from: Point; readonly to: Point }
  | { readonly kind: "circle"; readonly center: Point; readonly radius: number }
  | { readonly kind: "box"; readonly box: Rectangle; readonly dashLength: number }
  | { readonly kind: "text"; readonly text: string; readonly origin: Point; readonly fontSize: number }
);

function inferJointSides({ joints, mirror }: Skeleton): BodySide[] {
  return joints.map((name, joint) => {
    const sideMatch = normalizeJointName(name).match(/\b(left|right)\b/);
    if (sideMatch) return sideMatch[0] as BodySide;
    // If the name has no side, the first joint of a flip pair is the left one, as in COCO.
    const flippedJoint = mirror?.[joint] ?? joint;
    if (flippedJoint === joint) return "center";
    return joint < flippedJoint ? "left" : "right";
  });
}

function getLimbSide(from: BodySide, to: BodySide): BodySide {
  if (from === "center") return to;
  return to === "center" || to === from ? from : "center";
}

/** The width is sublinear in the pose's size, so that small poses stay legible and large ones do not hide the image. */
export function computeLineWidth(points: readonly Point[]): number {
  const { width, height } = boundingBox(points);
  return Math.max(1.5, Math.hypot(width, height) ** 0.75 / 18);
}

export function isKeypointDrawn({ x, y, score }: Keypoint, minScore: number): boolean {
  return score >= minScore && Number.isFinite(x + y);
}

/** The left side is orange, the right side blue, and the center white. */
export function buildPoseShapes(pose: readonly Keypoint[], skeleton: Skeleton, minScore: number): Shape[] {
  const isDrawn = (keypoint: Keypoint): boolean => isKeypointDrawn(keypoint, minScore);
  const sides = inferJointSides(skeleton);
  const lineWidth = computeLineWidth(pose.filter(isDrawn));
  const limbs = skeleton.limbs.filter((limb) => limb.every((joint) => isDrawn(pose[joint])));
  const buildLimb = ([from, to]: readonly [number, number], stroke: string, strokeWidth: number): Shape => ({
    kind: "line",
    from: pose[from],
    to: pose[to],
    stroke,
    strokeWidth,
  });
  const outline = { stroke: OUTLINE_COLOR, strokeWidth: 0.3 * lineWidth };
  const buildJoint = (center: Point, fill: string): Shape => ({
    kind: "circle",
    center,
    radius: 1.2 * lineWidth,
    fill,
    ...outline,
  });
  return [
    ...limbs.map((limb) => buildLimb(limb, OUTLINE_COLOR, 1.5 * lineWidth)),
    ...limbs.map((limb) => buildLimb(limb, SIDE_COLORS[getLimbSide(sides[limb[0]], sides[limb[1]])], lineWidth)),
    ...pose.flatMap((keypoint, joint) => (isDrawn(keypoint) ? [buildJoint(keypoint, SIDE_COLORS[sides[joint]])] : [])),
  ];
}

/** Builds outlined white text. `origin` is the left end of its baseline. */
export function buildLabelShape(text: string, origin: Point, fontSize: number): Shape {
  return {
    kind: "text",
    text,
    origin,
    fontSize,
    fill: SIDE_COLORS.center,
    stroke: OUTLINE_COLOR,
    strokeWidth: fontSize / 5,
  };
}

/** Builds a dashed box, labelled with the track ID if there is one. A box that covers the whole image is omitted. */
export function buildBoxShapes({ box, id }: Pick<OverlayPerson, "box" | "id">, imageSize: Size): Shape[] {
  if (computeArea(box) === computeArea(imageSize)) return [];
  const fontSize = Math.max(10, Math.hypot(box.width, box.height) ** 0.75 / 4);
  const origin = { x: Math.max(0, box.x), y: Math.max(fontSize, box.y - fontSize / 4) };
  return [
    { kind: "box", box, dashLength: fontSize / 4, stroke: SIDE_COLORS.center, strokeWidth: fontSize / 16 },
    ...(id === undefined ? [] : [buildLabelShape(String(id), origin, fontSize)]),
  ];
}

function formatSvgShape(shape: Shape): string {
  const paint = { stroke: shape.stroke, "stroke-width": shape.strokeWidth };
  const fill = shape.fill ?? "none";
  switch (shape.kind) {
    case "line":
      return formatSvgElement("line", { x1: shape.from.x, y1: shape.from.y, x2: shape.to.x, y2: shape.to.y, ...paint });
    case "circle":
      return formatSvgElement("circle", { cx: shape.center.x, cy: shape.center.y, r: shape.radius, fill, ...paint });
    case "box":
      return formatSvgElement("rect", { ...shape.box, ...paint, "stroke-dasharray": shape.dashLength, fill });
    case "text": {
      const font = { "font-family": "sans-serif", "font-size": shape.fontSize, "font-weight": "bold" };
      const attributes = { ...shape.origin, ...font, fill, ...paint, "paint-order": "stroke" };
      return formatSvgElement("text", attributes, escapeXml(shape.text));
    }
  }
}

/** Returns the SVG elements of `pose`. */
export function drawPose(pose: readonly Keypoint[], skeleton: Skeleton, minScore: number): string[] {
  return buildPoseShapes(pose, skeleton, minScore).map(formatSvgShape);
}

/** Returns the SVG elements of each person's box and pose. */
export function drawPoseOverlay(imageSize: Size, people: readonly OverlayPerson[], skeleton: Skeleton): string[] {
  const boxes = people.flatMap((person) => buildBoxShapes(person, imageSize)).map(formatSvgShape);
  return [...boxes, ...people.flatMap(({ keypoints }) => drawPose(keypoints, skeleton, KEYPOINT_SCORE_THRESHOLD))];
}

/** Returns the reason why the overlay of `people` has no joints, or undefined if it has any. */
export function describeEmptyOverlay(people: readonly Person[]): string | undefined {
  if (people.length === 0) return "No person detected.";
  if (people.some(({ keypoints }) => keypoints.some(isKeypointConfident))) return undefined;
  return `No joint scores ${KEYPOINT_SCORE_THRESHOLD} or more, so none is drawn. The model may need more training, or a closer view.`;
}
