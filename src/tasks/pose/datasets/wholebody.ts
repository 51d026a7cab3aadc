// The joints that COCO-WholeBody (Jin et al., ECCV 2020) adds to COCO's, under MMPose's names.

import { range } from "../../../core/math.js";
import { makeSkeleton } from "../../../runtime/pose/skeleton.js";
import type { AnnotatedSkeleton } from "./skeletons.js";

/** Joints that an annotation stores under their own `key`, as x, y and visibility triples. */
export interface KeypointGroup {
  readonly key: string;
  readonly joints: readonly string[];
  /** Flip indices within the group. Without them, left and right are swapped in the names. */
  readonly mirror?: readonly number[];
  /** Sequences of joints in which each is connected to the next. */
  readonly chains: readonly (readonly string[])[];
  /** The OKS sigma of each joint in thousandths, from the benchmark's evaluation code. */
  readonly sigmas: readonly number[];
}

const FOOT_PARTS = ["big_toe", "small_toe", "heel"];
const FINGERS = ["thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger"];
const HAND_SIGMAS = [29, 22, 35, 37, 47, 26, 25, 24, 35, 18, 24, 22, 26, 17, 21, 21, 32, 20, 19, 22, 31];

const countDown = (first: number, last: number): number[] => range(first - last + 1).map((offset) => first - offset);

/** The parts of the 68-point iBUG face. */
const FACE_PARTS = {
  jaw: { mirror: countDown(16, 0), sigmas: [42, 43, 44, 43, 40, 35, 31, 25, 20, 23, 29, 32, 37, 38, 43, 41, 45] },
  eyebrows: { mirror: countDown(26, 17), sigmas: [13, 12, 11, 11, 12, 12, 11, 11, 13, 15] },
  nose: { mirror: [27, 28, 29, 30, ...countDown(35, 31)], sigmas: [9, 7, 7, 7, 12, 9, 8, 16, 10] },
  eyes: {
    mirror: [45, 44, 43, 42, 47, 46, 39, 38, 37, 36, 41, 40],
    sigmas: [17, 11, 9, 11, 9, 7, 13, 8, 11, 12, 10, 34],
  },
  outerLips: { mirror: [...countDown(54, 48), ...countDown(59, 55)], sigmas: [8, 8, 9, 8, 8, 7, 10, 8, 9, 9, 9, 7] },
  innerLips: { mirror: [...countDown(64, 60), ...countDown(67, 65)], sigmas: [7, 8, 11, 8, 8, 8, 10, 8] },
};

function createHandGroup(side: string): KeypointGroup {
  const root = `${side}_hand_root`;
  const fingers = FINGERS.map((finger) => range(4).map((index) => `${side}_${finger}${index + 1}`));
  const chains = fingers.map((finger) => [root, ...finger]);
  return { key: `${side}hand_kpts`, joints: [root, ...fingers.flat()], chains, sigmas: HAND_SIGMAS };
}

/** In the order in which they follow the body's joints. */
export const WHOLEBODY_GROUPS: readonly KeypointGroup[] = [
  {
    key: "foot_kpts",
    joints: ["left", "right"].flatMap((side) => FOOT_PARTS.map((part) => `${side}_${part}`)),
    chains: ["left", "right"].flatMap((side) => FOOT_PARTS.map((part) => [`${side}_ankle`, `${side}_${part}`])),
    sigmas: [68, 66, 66, 92, 94, 94],
  },
  {
    key: "face_kpts",
    joints: range(68).map((index) => `face-${index}`),
    mirror: Object.values(FACE_PARTS).flatMap(({ mirror }) => mirror),
    chains: [],
    sigmas: Object.values(FACE_PARTS).flatMap(({ sigmas }) => sigmas),
  },
  createHandGroup("left"),
  createHandGroup("right"),
];

/** Returns the benchmark's OKS sigmas by joint name, if `joints` has all of its joints. Otherwise the map is empty. */
export function getWholeBodySigmas(joints: readonly string[]): Map<string, number> {
  const entries = WHOLEBODY_GROUPS.flatMap((group) =>
    group.joints.map((name, index): [string, number] => [name, group.sigmas[index] / 1000]),
  );
  return new Map(entries.every(([name]) => joints.includes(name)) ? entries : []);
}

/** Appends the joints of `groups` to the `body` skeleton of `file`. */
export function appendKeypointGroups(
  body: AnnotatedSkeleton,
  groups: readonly KeypointGroup[],
  file: string,
): AnnotatedSkeleton {
  const { mirror: bodyMirror, limbs: bodyLimbs } = makeSkeleton(body, file);
  const joints = [...body.joints, ...groups.flatMap((group) => group.joints)];
  const swapSide = (name: string): string =>
    name.replace(/^(left|right)/, (side) => (side === "left" ? "right" : "left"));
  const groupMirror = groups
    .flatMap((group) => group.mirror?.map((index) => group.joints[index]) ?? group.joints.map(swapSide))
    .map((name) => joints.indexOf(name));
  const groupLimbs = groups
    .flatMap(({ chains }) => chains.map((chain) => chain.map((name) => joints.indexOf(name))))
    .flatMap((chain) => chain.slice(1).map((joint, index): [number, number] => [chain[index], joint]));
  const mirror = bodyMirror && !groupMirror.includes(-1) ? [...bodyMirror, ...groupMirror] : undefined;
  return { joints, mirror, limbs: [...bodyLimbs, ...groupLimbs] };
}
