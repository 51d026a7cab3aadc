import { UserError } from "../../core/errors.js";
import type { Point } from "../../core/geometry.js";

export interface Skeleton {
  readonly joints: readonly string[];
  /** The flip indices: each joint's index after a horizontal flip. It is null if they are unknown. */
  readonly mirror: readonly number[] | null;
  /** Pairs of joint indices to connect in visualizations. */
  readonly limbs: readonly (readonly [number, number])[];
  /** The flip indices of a run with `legacyConventions`. It is present only if they differ from `mirror`. */
  readonly legacyMirror?: readonly number[] | null;
}

/** A joint's predicted position and confidence. */
export interface Keypoint extends Point {
  readonly score: number;
}

/** A keypoint with a lower score is treated as occluded or absent. */
export const KEYPOINT_SCORE_THRESHOLD = 0.2;

export function isKeypointConfident({ score }: Keypoint): boolean {
  return score >= KEYPOINT_SCORE_THRESHOLD;
}

const SYNONYMS: Record<string, string> = { l: "left", r: "right", "neck upper": "neck" };
/** Matches the word boundaries in "leftWrist", "LWrist" and "finger2". */
const CAMEL_CASE_BOUNDARY = /(?<=\p{Ll})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll})|(?<=\p{L})(?=\p{N})/gu;

function resolveSynonym(text: string): string {
  return Object.hasOwn(SYNONYMS, text) ? SYNONYMS[text] : text;
}

/** Maps "left_wrist", "LeftWrist", "l-wrist" and "wrist.L" to the same string. */
export function normalizeJointName(name: string): string {
  const spacedName = name.replace(CAMEL_CASE_BOUNDARY, " ").normalize().toLowerCase();
  const tokens = spacedName.match(/[\p{L}\p{N}]+/gu) ?? [name];
  const numbers = tokens.filter((token) => /^\d/.test(token));
  const words = tokens.filter((token) => !/^\d/.test(token));
  return resolveSynonym([...words.map(resolveSynonym).sort(), ...numbers].join(" "));
}

/** Returns the index in `joints` of each of `names`, compared after normalization, or −1 if it is absent. */
export function findJointIndices(names: readonly string[], joints: readonly string[]): number[] {
  const normalizedJoints = joints.map(normalizeJointName);
  return names.map((name) => normalizedJoints.indexOf(normalizeJointName(name)));
}

export function isIdentityPermutation(indices: readonly number[]): boolean {
  return indices.every((value, index) => value === index);
}

const swapSideWord = (side: string): string => (side === "left" ? "right" : "left");
const swapSideLetter = (side: string): string => (side === "l" ? "r" : "l");

/**
 * Pairs the joints whose names have the word "left" or "right", and maps every other joint to itself. Returns null if a
 * pair is incomplete or there is none.
 */
function pairBySideWords(joints: readonly string[]): number[] | null {
  const flippedNames = joints.map((name) => normalizeJointName(name).replace(/\b(left|right)\b/g, swapSideWord));
  const flipIndices = findJointIndices(flippedNames, joints);
  return flipIndices.includes(-1) || isIdentityPermutation(flipIndices) ? null : flipIndices;
}

/** Lists the names that the joint opposite to `normalizedName` may have: for "leftear", "lf paw", "fl paw" or "lhip". */
function listOppositeNames(normalizedName: string): string[] {
  const swappedName = normalizedName.replace(/left|right/g, swapSideWord);
  if (swappedName !== normalizedName) return [swappedName];
  return [...normalizedName.matchAll(/\b[lr]|(?<=\b[fhb])[lr]\b/g)].map(
    ({ 0: side, index }) => normalizedName.slice(0, index) + swapSideLetter(side) + normalizedName.slice(index + 1),
  );
}

/** The parts of the body's axis, along which numbered joints are also on the midline, unlike those of a face contour. */
const AXIAL_PARTS = "spine neck back tail thorax abdomen";
const MIDLINE_PARTS =
  `${AXIAL_PARTS} head forehead crown skull nose snout muzzle beak bill mouth lip chin jaw throat nape chest breast ` +
  "sternum torso trunk body belly navel waist pelvis sacrum root withers rump center centre centroid";
const MIDLINE_QUALIFIERS = "top bottom upper lower front base tip start end mid middle of the";

const toAlternation = (words: string): string => `(${words.replaceAll(" ", "|")})`;
const AXIAL_PATTERN = new RegExp(`^${toAlternation(AXIAL_PARTS)}\\d+$`);
const [PART, QUALIFIER] = [MIDLINE_PARTS, MIDLINE_QUALIFIERS].map(toAlternation);
/** Matches midline parts and their qualifiers with no separators, as in "tailbase" and "upperlip". */
const MIDLINE_PATTERN = new RegExp(`^${QUALIFIER}*${PART}(${PART}|${QUALIFIER})*$`);

/** Whether a joint is a midline part, or is between a pair of `normalizedJoints`, as "mid hip" or "hip" is. */
function isMidlineJoint(normalizedName: string, normalizedJoints: readonly string[]): boolean {
  const joinedName = normalizedName.replaceAll(" ", "");
  if (MIDLINE_PATTERN.test(joinedName) || AXIAL_PATTERN.test(joinedName)) return true;
  const part = normalizedName.replace(/\b(mid|middle|center|centre)\b/, "");
  return ["left", "right"].every((side) => normalizedJoints.includes(normalizeJointName(`${side} ${part}`)));
}

/** Returns each joint's index after a horizontal flip, or −1 if its name is neither paired nor on the midline. */
export function inferFlippedJoints(joints: readonly string[]): number[] {
  const normalizedJoints = joints.map(normalizeJointName);
  const flipIndices = normalizedJoints.map((name, joint) => {
    const oppositeIndices = listOppositeNames(name).map((text) => normalizedJoints.indexOf(normalizeJointName(text)));
    return oppositeIndices.find((index) => index >= 0) ?? (isMidlineJoint(name, normalizedJoints) ? joint : -1);
  });
  return flipIndices.map((flipIndex, joint) => (flipIndices[flipIndex] === joint ? flipIndex : -1));
}

/** Derives flip indices from the names. Returns null unless every joint's is known, and there is at least one pair. */
function inferFlipIndices(joints: readonly string[]): number[] | null {
  const flipIndices = inferFlippedJoints(joints);
  return flipIndices.includes(-1) || isIdentityPermutation(flipIndices) ? null : flipIndices;
}

export function validateFlipIndices(
  joints: readonly string[],
  flipIndices: readonly number[],
  sourceName: string,
): void {
  const createError = (reason: string): Error =>
    new UserError(`${sourceName}: the flip list ${reason}. Correct or remove it.`);
  if (flipIndices.length !== joints.length) {
    throw createError(`has ${flipIndices.length} entries for ${joints.length} joints`);
  }
  const unpairedJoints = joints.filter((_, joint) => flipIndices[flipIndices[joint]] !== joint);
  if (unpairedJoints.length > 0) {
    throw createError(`must swap joints in pairs, by zero-based index, but does not for ${unpairedJoints.join(", ")}`);
  }
  const inferred = pairBySideWords(joints);
  const mismatchedJoints = joints.filter(
    (_, joint) => inferred && inferred[joint] !== joint && inferred[joint] !== flipIndices[joint],
  );
  if (mismatchedJoints.length > 0) {
    throw createError(`must swap left with right, but does not for ${mismatchedJoints.join(", ")}`);
  }
}

/** The pairs of body parts that are connected on each side of the body. */
const CONNECTED_PARTS = [
  "ankle knee hip shoulder elbow wrist".split(" "),
  "nose eye ear".split(" "),
  "shoulder neck head_top".split(" "),
].flatMap((chain) => chain.slice(1).map((part, index) => [chain[index], part]));

function inferLimbs(joints: readonly string[]): [number, number][] {
  // The nose and the neck have no side, so the bare part name is looked up too.
  const normalizedJoints = joints.map(normalizeJointName);
  const findJoint = (side: string, part: string): number =>
    Math.max(...[`${side} ${part}`, part].map((name) => normalizedJoints.indexOf(normalizeJointName(name))));
  const sameSideLimbs = ["left", "right"].flatMap((side) =>
    CONNECTED_PARTS.map(([from, to]) => [findJoint(side, from), findJoint(side, to)]),
  );
  const leftRightLimbs = ["hip", "shoulder"].map((part) => [findJoint("left", part), findJoint("right", part)]);
  const uniqueLimbs = new Map(
    [...sameSideLimbs, ...leftRightLimbs].map(([from, to]) => [`${from} ${to}`, [from, to] as [number, number]]),
  );
  return [...uniqueLimbs.values()].filter(([from, to]) => from >= 0 && to >= 0 && from !== to);
}

/** Validates `definition`, and infers a missing `mirror` or `limbs` from the joint names. Errors name `sourceName`. */
export function makeSkeleton(definition: Pick<Skeleton, "joints"> & Partial<Skeleton>, sourceName: string): Skeleton {
  const { joints, mirror, limbs, legacyMirror = mirror ?? pairBySideWords(joints) } = definition;
  const duplicateIndex = findJointIndices(joints, joints).findIndex((firstIndex, joint) => firstIndex !== joint);
  if (duplicateIndex >= 0) {
    throw new UserError(`${sourceName}: the joint "${joints[duplicateIndex]}" is named twice. Rename one.`);
  }
  if (mirror) validateFlipIndices(joints, mirror, sourceName);
  const validLimbs = limbs?.filter((limb) => limb.every((joint) => joint in joints));
  const flipIndices = mirror ?? inferFlipIndices(joints);
  return {
    joints,
    mirror: flipIndices,
    limbs: validLimbs?.length ? validLimbs : inferLimbs(joints),
    ...(String(legacyMirror) !== String(flipIndices) && { legacyMirror }),
  };
}

/** Returns the skeleton that a model card stores, with the flip indices that `legacyConventions` selects. */
export function toCardSkeleton({ joints, mirror, limbs, legacyMirror }: Skeleton, legacyConventions = false): Skeleton {
  return { joints, mirror: legacyConventions && legacyMirror !== undefined ? legacyMirror : mirror, limbs };
}

const LEG_JOINTS = "right_ankle right_knee right_hip left_hip left_knee left_ankle";
const ARM_JOINTS = "right_wrist right_elbow right_shoulder left_shoulder left_elbow left_wrist";
const COCO_PAIRED_JOINTS = "eye ear shoulder elbow wrist hip knee ankle".replace(/\w+/g, "left_$& right_$&");

export const SKELETONS = {
  lsp: makeSkeleton({ joints: `${LEG_JOINTS} ${ARM_JOINTS} neck head_top`.split(" ") }, "LSP"),
  mpii: makeSkeleton({ joints: `${LEG_JOINTS} pelvis thorax upper_neck head_top ${ARM_JOINTS}`.split(" ") }, "MPII"),
  coco: makeSkeleton({ joints: `nose ${COCO_PAIRED_JOINTS}`.split(" ") }, "COCO"),
} as const satisfies Record<string, Skeleton>;
