import type { Random } from "../../../core/random.js";
import type { BodyProportions, LimbAngles, Posture } from "../../../data/synthetic/body-model.js";

/** The parameters of a subject's gait cycle. Angles are in degrees, and those that oscillate are amplitudes. */
interface GaitStyle {
  readonly framesPerCycle: number;
  readonly legSwing: number;
  /** The additional knee flexion at mid-swing. */
  readonly swingKneeFlexion: number;
  /** The knee flexion that is present throughout the cycle. */
  readonly baseKneeFlexion: number;
  readonly legAbduction: number;
  readonly toeOut: number;
  readonly armSwing: number;
  /** The fraction by which the left arm's swing is increased and the right arm's is reduced. */
  readonly armAsymmetry: number;
  readonly armAbduction: number;
  readonly elbowFlexion: number;
  readonly trunkLean: number;
  readonly trunkSway: number;
  readonly shoulderRotation: number;
}

export interface SyntheticSubject {
  readonly proportions: BodyProportions;
  readonly style: GaitStyle;
}

/** Samples lengths in meters. Alignment scales all silhouettes to one height, so only the ratios identify a subject. */
function sampleProportions(random: Random): BodyProportions {
  const applyJitter = (value: number, maxFraction = 0.12): number =>
    value * random.uniform(1 - maxFraction, 1 + maxFraction);
  const girthScale = applyJitter(1, 0.22);
  const armScale = applyJitter(1);
  const legScale = applyJitter(1);
  return {
    head: applyJitter(0.25, 0.16),
    trunk: applyJitter(0.5),
    shoulderWidth: applyJitter(0.35 * Math.sqrt(girthScale)),
    hipWidth: applyJitter(0.17 * Math.sqrt(girthScale)),
    upperArm: armScale * 0.29,
    forearm: armScale * 0.25,
    thigh: applyJitter(legScale * 0.43, 0.05),
    shin: applyJitter(legScale * 0.41, 0.05),
    foot: applyJitter(0.2),
    trunkRadius: applyJitter(girthScale * 0.115),
    armRadius: applyJitter(girthScale * 0.052),
    legRadius: applyJitter(girthScale * 0.088),
  };
}

function sampleGaitStyle(random: Random): GaitStyle {
  return {
    framesPerCycle: random.uniform(18, 26),
    legSwing: random.uniform(15, 27),
    swingKneeFlexion: random.uniform(42, 66),
    baseKneeFlexion: random.uniform(0, 10),
    legAbduction: random.uniform(-1, 5),
    toeOut: random.uniform(-5, 15),
    armSwing: random.uniform(8, 32),
    armAsymmetry: random.uniform(-0.35, 0.35),
    armAbduction: random.uniform(4, 16),
    elbowFlexion: random.uniform(8, 45),
    trunkLean: random.uniform(-2, 11),
    trunkSway: random.uniform(0.3, 2.5),
    shoulderRotation: random.uniform(2, 10),
  };
}

export function sampleSubject(random: Random): SyntheticSubject {
  return { proportions: sampleProportions(random), style: sampleGaitStyle(random) };
}

/** Adds within-subject variation to one sequence: walking speed, clothing thickness and trunk lean. */
export function perturbSubject({ proportions, style }: SyntheticSubject, random: Random): SyntheticSubject {
  const speedScale = random.uniform(0.92, 1.08);
  const clothingScale = random.uniform(0.96, 1.04);
  return {
    proportions: {
      ...proportions,
      trunkRadius: clothingScale * proportions.trunkRadius,
      armRadius: clothingScale * proportions.armRadius,
    },
    style: {
      ...style,
      framesPerCycle: style.framesPerCycle / speedScale,
      legSwing: speedScale * style.legSwing,
      armSwing: speedScale * style.armSwing,
      trunkLean: style.trunkLean + random.uniform(-1, 1),
    },
  };
}

/** A cosine with period 1. */
const computeCosine = (phase: number): number => Math.cos(2 * Math.PI * phase);

/** A von Mises pulse with period 1, which is 1 at integer phases and near 0 between them. */
const computePulse = (phase: number, concentration: number): number =>
  Math.exp(concentration * (computeCosine(phase) - 1));

/** Heel strike is at phase 0. The knee flexes slightly under load, and again, further, in the swing phase. */
function computeLegAngles(style: GaitStyle, phase: number): LimbAngles {
  return {
    swing: 6 + style.baseKneeFlexion / 2 + style.legSwing * computeCosine(phase + 0.06),
    spread: style.legAbduction,
    twist: style.toeOut,
    bend:
      style.baseKneeFlexion +
      14 * computePulse(phase - 0.14, 5) +
      style.swingKneeFlexion * computePulse(phase - 0.72, 2.2),
  };
}

/** An arm swings in antiphase with the leg on the same side, and its elbow flexes more when it is forward. */
function computeArmAngles(style: GaitStyle, phase: number, amplitudeScale: number): LimbAngles {
  const swing = -amplitudeScale * style.armSwing * computeCosine(phase);
  return {
    swing: swing - 4,
    spread: style.armAbduction,
    twist: 0,
    bend: style.elbowFlexion + 0.5 * Math.max(swing, 0),
  };
}

/** `phase` is in gait cycles, of two steps each, since a left heel strike. */
export function computePosture(style: GaitStyle, phase: number): Posture {
  return {
    lean: style.trunkLean,
    tilt: -style.trunkSway * computeCosine(phase - 0.25),
    twist: style.shoulderRotation * computeCosine(phase),
    arms: {
      left: computeArmAngles(style, phase, 1 + style.armAsymmetry),
      right: computeArmAngles(style, phase + 0.5, 1 - style.armAsymmetry),
    },
    legs: { left: computeLegAngles(style, phase), right: computeLegAngles(style, phase + 0.5) },
  };
}
