import { join } from "node:path";
import { range } from "../../../core/math.js";
import { Random } from "../../../core/random.js";
import {
  type LimbAngles,
  type Posture,
  type ProjectedBody,
  positionBodyOnGround,
  projectBody,
  sampleBodyProportions,
} from "../../../data/synthetic/body-model.js";
import { createSceneRenderer } from "../../../data/synthetic/scene-renderer.js";
import { renderSvg } from "../../../media/canvas.js";
import { writeImage } from "../../../media/images.js";

/** Returns the posture after `phase` repetitions of an exercise, in a clip whose first frame is at `startPhase`. */
type Exercise = (phase: number, startPhase: number) => Posture;

/** Returns a raised cosine: 0 at integer phases, and 1 halfway between them. */
const computeAmplitude = (phase: number): number => (1 - Math.cos(2 * Math.PI * phase)) / 2;

const STRAIGHT_LIMB: LimbAngles = { swing: 0, spread: 8, twist: 0, bend: 0 };

function createSymmetricPosture(arms: Partial<LimbAngles>, legs: Partial<LimbAngles> = {}): Posture {
  const arm = { ...STRAIGHT_LIMB, ...arms };
  const leg = { ...STRAIGHT_LIMB, ...legs };
  return { lean: 0, tilt: 0, twist: 0, arms: { left: arm, right: arm }, legs: { left: leg, right: leg } };
}

function computeSquatPosture(phase: number): Posture {
  const depth = computeAmplitude(phase);
  const arms = { swing: 75 * depth, spread: 15, bend: 10 + 60 * depth };
  const legs = { swing: 75 * depth, spread: 10 + 22 * depth, twist: 10, bend: 120 * depth };
  return { ...createSymmetricPosture(arms, legs), lean: 30 * depth };
}

function computeJumpingJackPosture(phase: number): Posture {
  const amplitude = computeAmplitude(phase);
  return createSymmetricPosture(
    { spread: 12 + 145 * amplitude, twist: 90 * amplitude, bend: 12 },
    { spread: 2 + 24 * amplitude },
  );
}

function computeHighKneesPosture(phase: number): Posture {
  const [left, right] = [phase, phase + 0.5].map(computeAmplitude).map((lift) => ({
    arm: { swing: 45 - 80 * lift, spread: 20, twist: -15, bend: 90 },
    leg: { swing: 100 * lift ** 2, spread: 5 + 10 * lift, twist: 0, bend: 110 * lift ** 2 },
  }));
  return {
    ...createSymmetricPosture({}),
    arms: { left: left.arm, right: right.arm },
    legs: { left: left.leg, right: right.leg },
  };
}

/** The arms are extended while they rise, and bent while they fall. */
function computeArmCirclePosture(phase: number): Posture {
  return createSymmetricPosture({
    spread: 20 + 135 * computeAmplitude(phase),
    twist: 90,
    bend: 150 * computeAmplitude(phase - 0.25) ** 2,
  });
}

/**
 * The exercises by class name. A single frame distinguishes neither the two arm circles, nor "squats" from "freeze".
 * All classes are invariant to a horizontal flip.
 */
export const EXERCISES: Readonly<Record<string, Exercise>> = {
  "circles-inwards": computeArmCirclePosture,
  "circles-outwards": (phase) => computeArmCirclePosture(-phase),
  freeze: (_, startPhase) => computeSquatPosture(startPhase),
  "high-knees": computeHighKneesPosture,
  "jumping-jacks": computeJumpingJackPosture,
  squats: computeSquatPosture,
};

interface SyntheticActionOptions {
  readonly seed?: number;
  /** The width and height of a frame, in pixels. */
  readonly size?: number;
  /** The number of frames in a clip. */
  readonly frames?: number;
}

/** The approximate height of a body with raised arms, in meters. */
const MAX_BODY_HEIGHT_METERS = 2.2;

/** Samples a body and a camera, and returns the projected body for each frame of a clip. */
function sampleClipBodies(exercise: Exercise, size: number, frameCount: number, random: Random): ProjectedBody[] {
  const proportions = sampleBodyProportions(random);
  const view = { azimuth: random.uniform(-40, 40), elevation: random.uniform(0, 12) };
  const scale = (random.uniform(0.74, 0.88) * size) / MAX_BODY_HEIGHT_METERS;
  const ground = { x: random.uniform(0.42, 0.58) * size, y: random.uniform(0.88, 0.95) * size };
  const startPhase = random.uniform();
  const framesPerRepetition = random.uniform(10, 16);
  return range(frameCount).map((frameIndex) => {
    const posture = exercise(startPhase + frameIndex / framesPerRepetition, startPhase);
    return positionBodyOnGround(projectBody(proportions, posture, view), scale, ground);
  });
}

/**
 * Writes rendered clips of six exercises, with paths such as `train/squats/clip-6/1.jpg`. Classes are assigned
 * round-robin, so a split of six clips has one of each. A split with a count of 0 has no directory.
 */
export async function writeSyntheticActionDataset(
  directory: string,
  { train, validation, test }: { train: number; validation: number; test: number },
  { seed = 0, size = 64, frames = 16 }: SyntheticActionOptions = {},
): Promise<void> {
  const exercises = Object.entries(EXERCISES);
  const frameSize = { width: size, height: size };
  for (const [split, clipCount] of Object.entries({ train, val: validation, test })) {
    for (const clipIndex of range(clipCount)) {
      const [label, exercise] = exercises[clipIndex % exercises.length];
      const random = new Random(seed, "synthetic action", split, clipIndex);
      const renderScene = createSceneRenderer(frameSize, random);
      const writeFrame = async (body: ProjectedBody, frameIndex: number): Promise<void> => {
        const path = join(directory, split, label, `clip-${clipIndex + 1}`, `${frameIndex + 1}.jpg`);
        await writeImage(path, await renderSvg(frameSize, renderScene(body)));
      };
      await Promise.all(sampleClipBodies(exercise, size, frames, random).map(writeFrame));
    }
  }
}
