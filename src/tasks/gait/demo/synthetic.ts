import { join } from "node:path";
import { chunk } from "../../../core/collections.js";
import type { Pixels } from "../../../core/image.js";
import { clamp, range } from "../../../core/math.js";
import { Random } from "../../../core/random.js";
import {
  type Capsule,
  computeBodyBounds,
  type ProjectedBody,
  positionBodyOnGround,
  projectBody,
} from "../../../data/synthetic/body-model.js";
import { writeImage } from "../../../media/images.js";
import { computePosture, perturbSubject, type SyntheticSubject, sampleSubject } from "./gait-cycle.js";

export interface SyntheticGaitOptions {
  readonly subjectCount: number;
  /** View angles in degrees: at 0 the subject walks toward the camera, and at 90 toward the camera's right. */
  readonly views: readonly number[];
  /** The number of sequences for each subject in each view. */
  readonly sequencesPerView: number;
  readonly frameCount: number;
}

const FRAME_SIZE = 96;
const GROUND_Y = FRAME_SIZE - 5;
/** The maximum random displacement of the contour, which simulates segmentation noise. */
const CONTOUR_NOISE_PIXELS = 0.4;
/** This concurrency saturates sharp's threads and the disk without opening a file for every frame. */
const WRITE_CONCURRENCY = 32;

function fillCapsule({ data, width, height }: Pixels, { from, to }: Capsule, random: Random): void {
  const maxRadius = Math.max(from.radius, to.radius) + CONTOUR_NOISE_PIXELS;
  const computeBounds = (a: number, b: number, size: number): [min: number, max: number] => [
    Math.max(Math.ceil(Math.min(a, b) - maxRadius), 0),
    Math.min(Math.max(a, b) + maxRadius, size - 1),
  ];
  const [left, right] = computeBounds(from.x, to.x, width);
  const [top, bottom] = computeBounds(from.y, to.y, height);
  const dx = to.x - from.x;
  const dy = to.y - from.y;
  const squaredLength = dx * dx + dy * dy || 1;
  for (let y = top; y <= bottom; y++) {
    for (let x = left; x <= right; x++) {
      const projection = clamp(((x - from.x) * dx + (y - from.y) * dy) / squaredLength, 0, 1);
      const axisDistance = Math.sqrt((x - from.x - projection * dx) ** 2 + (y - from.y - projection * dy) ** 2);
      const radius = from.radius + projection * (to.radius - from.radius);
      if (axisDistance < radius + random.uniform(-CONTOUR_NOISE_PIXELS, CONTOUR_NOISE_PIXELS))
        data[y * width + x] = 255;
    }
  }
}

/** Renders a one-channel mask that is 255 on the body and 0 elsewhere. */
function renderSilhouette({ capsules }: ProjectedBody, random: Random): Pixels {
  const pixels = { width: FRAME_SIZE, height: FRAME_SIZE, channels: 1, data: new Uint8Array(FRAME_SIZE * FRAME_SIZE) };
  for (const capsule of capsules) fillCapsule(pixels, capsule, random);
  return pixels;
}

function renderSequence(subject: SyntheticSubject, azimuth: number, frameCount: number, random: Random): Pixels[] {
  const { proportions, style } = perturbSubject(subject, random);
  const view = { azimuth: azimuth + random.uniform(-4, 4), elevation: random.uniform(2, 8) };
  const projectPhase = (phase: number): ProjectedBody => projectBody(proportions, computePosture(style, phase), view);
  const scale = (random.uniform(0.78, 0.85) * FRAME_SIZE) / computeBodyBounds(projectPhase(0)).height;
  const groundPoint = { x: random.uniform(0.46, 0.54) * FRAME_SIZE, y: GROUND_Y };
  const startPhase = random.uniform();
  return range(frameCount).map((frameIndex) => {
    const body = projectPhase(startPhase + frameIndex / style.framesPerCycle);
    return renderSilhouette(positionBodyOnGround(body, scale, groundPoint), random);
  });
}

const padNumber = (value: number, digitCount: number): string => String(value).padStart(digitCount, "0");

async function writeFrames(directory: string, frames: readonly Pixels[]): Promise<void> {
  for (const batch of chunk([...frames.entries()], WRITE_CONCURRENCY)) {
    await Promise.all(
      batch.map(([index, frame]) => writeImage(join(directory, `${padNumber(index + 1, 3)}.png`), frame)),
    );
  }
}

/** Writes silhouettes of subjects with random proportions and gait styles, at paths like `person-01/walk-1/090/001.png`. */
export async function writeSyntheticGaitDataset(
  directory: string,
  { subjectCount, views, sequencesPerView, frameCount }: SyntheticGaitOptions,
  seed = 0,
): Promise<void> {
  for (let subjectNumber = 1; subjectNumber <= subjectCount; subjectNumber++) {
    const subject = sampleSubject(new Random(seed, "synthetic walker", subjectNumber));
    const subjectDirectory = join(directory, `person-${padNumber(subjectNumber, 2)}`);
    for (let sequenceNumber = 1; sequenceNumber <= sequencesPerView; sequenceNumber++) {
      for (const view of views) {
        const random = new Random(seed, "synthetic walk", subjectNumber, sequenceNumber, view);
        const frames = renderSequence(subject, view, frameCount, random);
        await writeFrames(join(subjectDirectory, `walk-${sequenceNumber}`, padNumber(view, 3)), frames);
      }
    }
  }
}
