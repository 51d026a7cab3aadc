// Converts predictions to a COCO keypoints file, and to the label specification that CVAT needs to import that file.

import { round } from "es-toolkit";
import { intersectRectangles, type Point, type Size, toCenterBox } from "../../../core/geometry.js";
import { escapeXml, formatSvgElement } from "../../../core/markup.js";
import { clamp, median, range } from "../../../core/math.js";
import type { Person } from "../../../runtime/pose/estimator.js";
import { isKeypointConfident, type Skeleton } from "../../../runtime/pose/skeleton.js";
import { estimateArea } from "../datasets/dataset.js";
import { type Candidate, normalizePose } from "./candidates.js";

const CATEGORY = { id: 1, name: "person" };
/** COCO's visibility flags. CVAT imports an unlabelled keypoint as "outside", at the coordinates in the file. */
const UNLABELLED = 0;
const VISIBLE = 2;

const roundCoordinate = (value: number): number => round(value, 2);

/** Returns `count` points that are evenly spaced between `left` and `left + width`. */
function createPointRow(count: number, left: number, width: number, y: number): Point[] {
  return range(count).map((index) => ({ x: left + (width * (index + 1)) / (count + 1), y }));
}

/** Only confident keypoints inside the image are labels. Joints that the model lacks are spaced across the box. */
function createAnnotation({ box, keypoints }: Person, size: Size, jointCount: number): object {
  const visibleBox = intersectRectangles(box, { x: 0, y: 0, ...size });
  const { x: left, y: top, width, height } = visibleBox;
  const addedKeypoints = createPointRow(jointCount - keypoints.length, left, width, top + height / 2);
  const triplets = [...keypoints, ...addedKeypoints.map((point) => ({ ...point, score: 0 }))].map((keypoint) => {
    const x = clamp(keypoint.x, 0, size.width - 1);
    const y = clamp(keypoint.y, 0, size.height - 1);
    const isLabel = isKeypointConfident(keypoint) && x === keypoint.x && y === keypoint.y;
    return [roundCoordinate(x), roundCoordinate(y), isLabel ? VISIBLE : UNLABELLED];
  });
  return {
    category_id: CATEGORY.id,
    keypoints: triplets.flat(),
    num_keypoints: triplets.filter(([, , visibility]) => visibility === VISIBLE).length,
    bbox: [left, top, width, height].map(roundCoordinate),
    area: roundCoordinate(estimateArea(toCenterBox(visibleBox))),
    iscrowd: 0,
    segmentation: [],
  };
}

/** `skeleton` has the model's joints, followed by any added ones. */
export function createCocoDataset(
  frames: readonly Candidate[],
  fileNames: readonly string[],
  { joints, limbs }: Skeleton,
): object {
  const annotations = frames.flatMap(({ people, size }, index) =>
    people.map((person) => ({ image_id: index + 1, ...createAnnotation(person, size, joints.length) })),
  );
  return {
    info: { description: "Model-labelled by lissom prelabel" },
    licenses: [],
    categories: [
      { ...CATEGORY, supercategory: "", keypoints: joints, skeleton: limbs.map(([from, to]) => [from + 1, to + 1]) },
    ],
    images: frames.map(({ size }, index) => ({ id: index + 1, file_name: fileNames[index], ...size })),
    annotations: annotations.map((annotation, index) => ({ id: index + 1, ...annotation })),
  };
}

/** Returns each joint's position in CVAT's 100 × 100 template: the median pose, with the added joints below it. */
function computeTemplatePoints(people: readonly Person[], jointCount: number): Point[] {
  const poses = people.map(normalizePose);
  const medianPose = range(poses[0].length).map((joint) => ({
    x: 50 + 80 * median(poses.map((pose) => pose[joint].x)),
    y: 45 + 80 * median(poses.map((pose) => pose[joint].y)),
  }));
  const points = [...medianPose, ...createPointRow(jointCount - medianPose.length, 0, 100, 95)];
  return points.map(({ x, y }) => ({ x: roundCoordinate(x), y: roundCoordinate(y) }));
}

/**
 * Returns the JSON for the "Raw" tab of CVAT's label editor, because CVAT cannot create a skeleton label from a COCO
 * file. Its export takes the order of the keypoints from the circles, and the limbs from the lines.
 */
export function createCvatLabels(frames: readonly Candidate[], { joints, limbs }: Skeleton): object[] {
  const people = frames.flatMap((frame) => frame.people);
  const points = computeTemplatePoints(people, joints.length);
  const lines = limbs.map(([from, to]) =>
    formatSvgElement("line", {
      x1: points[from].x,
      y1: points[from].y,
      x2: points[to].x,
      y2: points[to].y,
      "data-type": "edge",
      "data-node-from": from + 1,
      "data-node-to": to + 1,
    }),
  );
  const circles = points.map(({ x, y }, joint) =>
    formatSvgElement("circle", {
      r: 0.75,
      cx: x,
      cy: y,
      "data-type": "element node",
      "data-element-id": joint + 1,
      "data-node-id": joint + 1,
      "data-label-name": escapeXml(joints[joint]),
    }),
  );
  const sublabels = joints.map((name) => ({ name, type: "points", attributes: [] }));
  return [{ name: CATEGORY.name, type: "skeleton", attributes: [], sublabels, svg: [...lines, ...circles].join("\n") }];
}
