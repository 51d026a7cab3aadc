// Joint angles, which are defined by the joint names of a skeleton.

import { UserError } from "../../core/errors.js";
import type { Point } from "../../core/geometry.js";
import { findJointIndices, KEYPOINT_SCORE_THRESHOLD, type Keypoint, normalizeJointName } from "./skeleton.js";

/** Each angle is measured at `vertex`, between `from` and the first name in `to` that the skeleton has. */
const ANGLE_DEFINITIONS = [
  { vertex: "shoulder", from: "hip", to: ["elbow"] },
  { vertex: "elbow", from: "shoulder", to: ["wrist", "paw"] },
  { vertex: "wrist", from: "elbow", to: ["hand", "index"] },
  { vertex: "hip", from: "shoulder", to: ["knee"] },
  { vertex: "knee", from: "hip", to: ["ankle", "paw"] },
  { vertex: "ankle", from: "knee", to: ["foot index", "big toe", "toe", "foot"] },
] as const;

/** The angle names of the built-in skeletons. In a custom skeleton, an angle has its vertex joint's name. */
export type AngleName = `${"left" | "right"}_${(typeof ANGLE_DEFINITIONS)[number]["vertex"]}`;

/** Values by angle name. An angle that could not be measured is absent. */
export type AngleRecord<Angle extends string, Value = number> = { readonly [Name in Angle]?: Value };

export interface JointAngles<Angle extends string = AngleName> {
  /** Joint angles in the image plane, in degrees, by the name of the vertex joint. A straight limb has 180. */
  readonly angles: AngleRecord<Angle>;
  /** The confidence of each of `angles`: the lowest score of its three keypoints. */
  readonly angleScores: AngleRecord<Angle>;
}

/** Returns the indices of the two joints that define the angle at `vertexName`, if `joints` has both. */
function findAngleEndpoints(vertexName: string, joints: readonly string[]): [from: number, to: number] | undefined {
  const words = normalizeJointName(vertexName).split(" ");
  const definition = ANGLE_DEFINITIONS.find(({ vertex }) => words.includes(vertex));
  if (!definition) return undefined;
  const side = words.filter((word) => word !== definition.vertex).join(" ");
  const names = [definition.from, ...definition.to].map((part) => `${side} ${part}`);
  const [from, ...toCandidates] = findJointIndices(names, joints);
  const to = toCandidates.find((joint) => joint >= 0);
  return from >= 0 && to !== undefined ? [from, to] : undefined;
}

function computeAngleDegrees(vertex: Point, ...endpoints: Point[]): number {
  const [from, to] = endpoints.map(({ x, y }) => Math.atan2(y - vertex.y, x - vertex.x));
  return (Math.acos(Math.cos(from - to)) * 180) / Math.PI;
}

/** Lists the angles of a skeleton, in the order of `joints`. Each has the joint indices [vertex, from, to]. */
export function listAngles(joints: readonly string[]): { name: string; jointIndices: number[] }[] {
  return joints.flatMap((name, vertex) => {
    const endpoints = findAngleEndpoints(name, joints);
    return endpoints ? [{ name, jointIndices: [vertex, ...endpoints] }] : [];
  });
}

/** Throws unless a skeleton with `joints` has an angle called `angle`. */
export function assertAngleExists(angle: string, joints: readonly string[]): void {
  const names = listAngles(joints).map(({ name }) => name);
  if (names.includes(angle)) return;
  const fix = names.length > 0 ? `Choose from ${names.join(", ")}` : "Its joint names define no angles";
  throw new UserError(`The model has no angle "${angle}". ${fix}.`);
}

/** Returns a function that computes a pose's angles. An angle is omitted if its score is below `minScore`. */
export function createAngleCalculator(
  joints: readonly string[],
  minScore = KEYPOINT_SCORE_THRESHOLD,
): (pose: readonly Keypoint[]) => JointAngles<string> {
  const definitions = listAngles(joints);
  return (pose) => {
    const angles: Record<string, number> = {};
    const angleScores: Record<string, number> = {};
    for (const { name, jointIndices } of definitions) {
      const [vertex, from, to] = jointIndices.map((joint) => pose[joint]);
      const score = Math.min(vertex.score, from.score, to.score);
      if (!(score >= minScore)) continue;
      angles[name] = computeAngleDegrees(vertex, from, to);
      angleScores[name] = score;
    }
    return { angles, angleScores };
  };
}
