// An articulated 3D body made of capsules, from which the synthetic datasets are rendered.
import { type Box, boundingBox, type Point } from "../../core/geometry.js";
import type { Random } from "../../core/random.js";

/** The lengths of the body segments and the largest radii of the trunk and limbs, all in the same unit. */
export interface BodyProportions {
  readonly head: number;
  readonly trunk: number;
  readonly shoulderWidth: number;
  readonly hipWidth: number;
  readonly upperArm: number;
  readonly forearm: number;
  readonly thigh: number;
  readonly shin: number;
  readonly foot: number;
  readonly trunkRadius: number;
  readonly armRadius: number;
  readonly legRadius: number;
}

/** A limb's angles in degrees, relative to pointing straight down. Equal angles on both sides are symmetric. */
export interface LimbAngles {
  /** Flexion: the forward rotation at the shoulder or hip. */
  readonly swing: number;
  /** Abduction: the rotation away from the body. */
  readonly spread: number;
  /** The external rotation about the limb's long axis. */
  readonly twist: number;
  /** The flexion of the elbow or knee. */
  readonly bend: number;
}

export type Side = "left" | "right";

/** The body's angles in degrees, relative to standing upright. */
export interface Posture {
  /** The forward lean of the trunk. */
  readonly lean: number;
  /** The tilt of the whole body to its right. */
  readonly tilt: number;
  /** The rotation of the shoulders relative to the hips, to the body's left. */
  readonly twist: number;
  readonly arms: Readonly<Record<Side, LimbAngles>>;
  readonly legs: Readonly<Record<Side, LimbAngles>>;
}

/** The camera angles in degrees. At (0, 0) the body faces a level camera; at azimuth 90 it faces the image's right. */
interface CameraView {
  readonly azimuth: number;
  readonly elevation: number;
}

export type Material = "skin" | "hair" | "eye" | "shirt" | "sleeve" | "trousers" | "shoe";

export interface Sphere extends Point {
  readonly radius: number;
  /** The z coordinate, which increases towards the viewer. */
  readonly depth: number;
}

/** The convex hull of two spheres. */
export interface Capsule {
  readonly material: Material;
  readonly from: Sphere;
  readonly to: Sphere;
}

/** A body in orthographic projection, in the unit of its proportions, with the origin between the hips. */
export interface ProjectedBody {
  /** The joint positions, in the order of `SKELETONS.lsp`. */
  readonly joints: readonly Point[];
  /** The capsules, sorted back to front for the painter's algorithm. */
  readonly capsules: readonly Capsule[];
}

/** A limb or the head, with its joints in order from the trunk outwards. */
interface BodyPart {
  readonly joints: readonly Sphere[];
  readonly capsules: readonly Capsule[];
}

/** A 3D position. x points right, y down and z towards the viewer. */
type Vector3 = readonly [x: number, y: number, z: number];

/** Maps a body part's local coordinates to those of its parent. */
type Transform3d = (local: Vector3) => Vector3;

/** Composes a kinematic chain, in which each transform is the parent of the next. */
function composeTransforms(...transforms: Transform3d[]): Transform3d {
  return (local) => transforms.reduceRight((point, transform) => transform(point), local);
}

function translate(dx: number, dy: number, dz: number): Transform3d {
  return ([x, y, z]) => [x + dx, y + dy, z + dz];
}

function computeCosSin(degrees: number): [number, number] {
  return [Math.cos((degrees * Math.PI) / 180), Math.sin((degrees * Math.PI) / 180)];
}

/** Rotates about the x axis: +y (down) moves towards +z (the viewer). */
function rotatePitch(degrees: number): Transform3d {
  const [cos, sin] = computeCosSin(degrees);
  return ([x, y, z]) => [x, cos * y - sin * z, sin * y + cos * z];
}

/** Rotates about the y axis: +z (the viewer) moves towards +x (right). */
function rotateYaw(degrees: number): Transform3d {
  const [cos, sin] = computeCosSin(degrees);
  return ([x, y, z]) => [cos * x + sin * z, y, cos * z - sin * x];
}

/** Rotates about the z axis: +y (down) moves towards +x (right). */
function rotateRoll(degrees: number): Transform3d {
  const [cos, sin] = computeCosSin(degrees);
  return ([x, y, z]) => [cos * x + sin * y, cos * y - sin * x, z];
}

function createSphere(transform: Transform3d, radius: number, center: Vector3 = [0, 0, 0]): Sphere {
  const [x, y, depth] = transform(center);
  return { x, y, radius, depth };
}

function createCapsule(material: Material, from: Sphere, to: Sphere = from): Capsule {
  return { material, from, to };
}

function createBallJointRotation({ swing, spread, twist }: LimbAngles): Transform3d {
  return composeTransforms(rotatePitch(swing), rotateRoll(spread), rotateYaw(twist));
}

function buildArm(chest: Transform3d, proportions: BodyProportions, angles: LimbAngles): BodyPart {
  const { armRadius: radius } = proportions;
  const upper = composeTransforms(
    chest,
    translate(proportions.shoulderWidth / 2, 0, 0),
    createBallJointRotation(angles),
  );
  const lower = composeTransforms(upper, translate(0, proportions.upperArm, 0), rotatePitch(angles.bend));
  const shoulder = createSphere(upper, radius);
  const elbow = createSphere(lower, 0.8 * radius);
  const wrist = createSphere(lower, 0.55 * radius, [0, proportions.forearm, 0]);
  const fist = createSphere(lower, 0.8 * radius, [0, proportions.forearm + radius, 0]);
  return {
    joints: [shoulder, elbow, wrist],
    capsules: [
      createCapsule("sleeve", shoulder, elbow),
      createCapsule("skin", elbow, wrist),
      createCapsule("skin", wrist, fist),
    ],
  };
}

function buildLeg(pelvis: Transform3d, proportions: BodyProportions, angles: LimbAngles): BodyPart {
  const { legRadius: radius, shin, foot } = proportions;
  const upper = composeTransforms(pelvis, translate(proportions.hipWidth / 2, 0, 0), createBallJointRotation(angles));
  const lower = composeTransforms(upper, translate(0, proportions.thigh, 0), rotatePitch(-angles.bend));
  const hip = createSphere(upper, radius);
  const knee = createSphere(lower, 0.75 * radius);
  const ankle = createSphere(lower, 0.5 * radius, [0, shin, 0]);
  const heel = createSphere(lower, 0.28 * foot, [0, shin + 0.2 * foot, 0]);
  const toe = createSphere(lower, 0.22 * foot, [0.2 * foot, shin + 0.35 * foot, 0.7 * foot]);
  return {
    joints: [hip, knee, ankle],
    capsules: [
      createCapsule("trousers", hip, knee),
      createCapsule("trousers", knee, ankle),
      createCapsule("shoe", heel, toe),
    ],
  };
}

function buildHead(neck: Transform3d, { head: length }: BodyProportions): BodyPart {
  const createHeadSphere = (radius: number, x: number, y: number, z: number): Sphere =>
    createSphere(neck, radius * length, [x * length, y * length, z * length]);
  return {
    joints: [createHeadSphere(0, 0, -0.35, 0), createHeadSphere(0, 0, -1.35, 0)],
    capsules: [
      createCapsule("skin", createHeadSphere(0.17, 0, -0.2, -0.05), createHeadSphere(0.17, 0, -0.6, -0.05)),
      createCapsule("hair", createHeadSphere(0.43, 0, -0.92, -0.06)),
      createCapsule("skin", createHeadSphere(0.35, 0, -0.8, 0.1), createHeadSphere(0.29, 0, -0.62, 0.12)),
      ...[-0.14, 0.14].map((x) => createCapsule("eye", createHeadSphere(0.055, x, -0.82, 0.3))),
    ],
  };
}

function buildTorsoHalf(
  pelvis: Transform3d,
  chest: Transform3d,
  { trunkRadius: radius, shoulderWidth, hipWidth }: BodyProportions,
): Capsule {
  const waist = createSphere(pelvis, 0.8 * radius, [0.35 * hipWidth, -0.8 * radius, 0]);
  const ribs = createSphere(chest, radius, [0.2 * shoulderWidth, 0.4 * radius, 0]);
  return createCapsule("shirt", waist, ribs);
}

function getCapsuleDepth({ from, to }: Capsule): number {
  return (from.depth + to.depth) / 2;
}

export function projectBody(
  proportions: BodyProportions,
  posture: Posture,
  { azimuth, elevation }: CameraView,
): ProjectedBody {
  const pelvis = composeTransforms(rotatePitch(-elevation), rotateYaw(azimuth), rotateRoll(posture.tilt));
  const chest = composeTransforms(
    pelvis,
    rotatePitch(-posture.lean),
    rotateYaw(posture.twist),
    translate(0, -proportions.trunk, 0),
  );
  const [left, right] = (["left", "right"] as const).map((side) => {
    // The parts are defined for the left side, and reflected for the right side.
    const reflect: Transform3d = ([x, y, z]) => [side === "left" ? x : -x, y, z];
    const hips = composeTransforms(pelvis, reflect);
    const shoulders = composeTransforms(chest, reflect);
    return {
      leg: buildLeg(hips, proportions, posture.legs[side]),
      arm: buildArm(shoulders, proportions, posture.arms[side]),
      torso: buildTorsoHalf(hips, shoulders, proportions),
    };
  });
  // The head stays level regardless of the trunk's lean.
  const head = buildHead(composeTransforms(chest, rotatePitch(posture.lean)), proportions);
  const pelvisCapsule = createCapsule("trousers", left.leg.joints[0], right.leg.joints[0]);
  const listJointsRightToLeft = (limb: "leg" | "arm"): Point[] => [
    ...right[limb].joints.toReversed(),
    ...left[limb].joints,
  ];
  const capsules = [left, right].flatMap((half) => [...half.leg.capsules, ...half.arm.capsules, half.torso]);
  return {
    joints: [...listJointsRightToLeft("leg"), ...listJointsRightToLeft("arm"), ...head.joints],
    capsules: [...capsules, ...head.capsules, pelvisCapsule].sort((a, b) => getCapsuleDepth(a) - getCapsuleDepth(b)),
  };
}

/** Scales a body about its origin, then translates that origin to `origin`. */
export function positionBody({ joints, capsules }: ProjectedBody, scale: number, origin: Point): ProjectedBody {
  const transformPosition = ({ x, y }: Point): Point => ({ x: origin.x + scale * x, y: origin.y + scale * y });
  const transformSphere = (sphere: Sphere): Sphere => ({
    ...transformPosition(sphere),
    radius: scale * sphere.radius,
    depth: scale * sphere.depth,
  });
  return {
    joints: joints.map(transformPosition),
    capsules: capsules.map(({ material, from, to }) =>
      createCapsule(material, transformSphere(from), transformSphere(to)),
    ),
  };
}

/** Computes the bounding box of a body's capsules. */
export function computeBodyBounds({ capsules }: ProjectedBody): Box {
  const spheres = capsules.flatMap(({ from, to }) => [from, to]);
  return boundingBox(
    spheres.flatMap(({ x, y, radius }) => [-radius, radius].map((offset) => ({ x: x + offset, y: y + offset }))),
  );
}

/** Scales `body` and moves its lowest point to `ground`, so the hip height varies as the legs bend. */
export function positionBodyOnGround(body: ProjectedBody, scale: number, ground: Point): ProjectedBody {
  const { center, height } = computeBodyBounds(body);
  return positionBody(body, scale, { x: ground.x, y: ground.y - scale * (center.y + height / 2) });
}

/** Samples proportions in meters. The limbs and head are enlarged so that they stay visible at low resolution. */
export function sampleBodyProportions(random: Random): BodyProportions {
  const sampleJitteredLength = (mean: number): number => mean * random.uniform(0.93, 1.07);
  const radiusScale = random.uniform(0.9, 1.2);
  return {
    head: sampleJitteredLength(0.31),
    trunk: sampleJitteredLength(0.48),
    shoulderWidth: sampleJitteredLength(0.37),
    hipWidth: sampleJitteredLength(0.18),
    upperArm: sampleJitteredLength(0.29),
    forearm: sampleJitteredLength(0.26),
    thigh: sampleJitteredLength(0.42),
    shin: sampleJitteredLength(0.4),
    foot: sampleJitteredLength(0.21),
    trunkRadius: radiusScale * 0.115,
    armRadius: radiusScale * 0.062,
    legRadius: radiusScale * 0.092,
  };
}
