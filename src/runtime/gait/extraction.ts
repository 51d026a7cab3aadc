// Extracts a gait sequence from video: foreground masks → connected components → tracks → aligned silhouettes.

import { UserError } from "../../core/errors.js";
import {
  computeArea,
  computeDistance,
  intersectRectangles,
  type Point,
  type Rectangle,
  toCenterBox,
  translateRectangle,
} from "../../core/geometry.js";
import type { Frames, GrayFrame } from "../../core/image.js";
import type { NdArray } from "../../core/ndarray.js";
import { matchBoxesByIou } from "../detection/nms.js";
import type { Segmenter } from "../detection/segmenter.js";
import { subtractBackground } from "./background.js";
import { type ConnectedComponent, findBodyComponents, renderComponent } from "./components.js";
import { alignSilhouette, stackSilhouettes } from "./silhouettes.js";

/** The frame rate of the gait datasets, to which video is resampled. */
export const GAIT_FRAME_RATE = 25;
/** OpenGait's limit on the length of a test sequence. */
export const MAX_SEQUENCE_FRAMES = 720;
/** The shortest usable sequence is about one step long. */
const MIN_SEQUENCE_FRAMES = 12;
/** How long the track of an occluded person is kept. */
const MAX_TRACK_AGE_FRAMES = 2 * GAIT_FRAME_RATE;
const MIN_MATCH_IOU = 0.1;
/** A larger relative change in height indicates that a component has lost a fragment or merged with another body. */
const MAX_HEIGHT_CHANGE = 0.12;
/** The displacement, in body heights, that counts as movement. */
const MIN_DISPLACEMENT = 0.1;
const IMAGE_THIRDS = ["left", "middle", "right"] as const;

/** The frame index and the horizontal third of the image at which a person is first fully visible. */
export interface SequenceStart {
  readonly frame: number;
  readonly side: (typeof IMAGE_THIRDS)[number];
}

export interface ExtractedSequence {
  /** The aligned silhouettes, uint8 [T, H, H, 1]. */
  readonly silhouettes: NdArray<Uint8Array>;
  readonly start: SequenceStart;
  /** The number of other sequences in the video. A person who leaves and returns starts a new sequence. */
  readonly otherSequenceCount: number;
}

function getCenter(box: Rectangle): Point {
  return toCenterBox(box).center;
}

/** Computes a displacement in body heights. It includes the change in height, for motion towards the camera. */
function computeDisplacement(from: Rectangle, to: Rectangle): number {
  const centerDistance = computeDistance(getCenter(from), getCenter(to));
  return Math.hypot(centerDistance, to.height - from.height) / Math.max(from.height, to.height);
}

/** The track of one body through a video's masks. Times are frame indices. */
class SilhouetteTrack {
  /** The aligned silhouettes that have been recorded. */
  readonly silhouettes: Uint8Array[] = [];
  start?: SequenceStart;
  lastUpdateFrame: number;
  /** The box and frame at which the displacement last exceeded `MIN_DISPLACEMENT`. */
  lastMovement: { readonly box: Rectangle; readonly frame: number };
  readonly #initialCenter: Point;
  #box: Rectangle;
  #velocity: Point = { x: 0, y: 0 };
  #smoothedHeight: number;
  #maxHeight = 0;
  /** The largest distance from `#initialCenter` so far. */
  #maxDistance = 0;

  constructor({ pixels: _, ...box }: ConnectedComponent, frame: number) {
    this.lastUpdateFrame = frame;
    this.lastMovement = { box, frame };
    this.#initialCenter = getCenter(box);
    this.#box = box;
    this.#smoothedHeight = box.height;
  }

  /** For a stationary person, background subtraction yields only the moving limbs, which stay within a body height. */
  get hasMoved(): boolean {
    return this.#maxDistance > this.#maxHeight;
  }

  predictBox(frame: number): Rectangle {
    return translateRectangle(this.#box, this.#velocity, frame - this.lastUpdateFrame);
  }

  update({ pixels: _, ...box }: ConnectedComponent, frame: number): void {
    const previousCenter = getCenter(this.#box);
    const center = getCenter(box);
    const elapsedFrames = Math.max(1, frame - this.lastUpdateFrame);
    const smoothVelocity = (axis: keyof Point): number =>
      0.8 * this.#velocity[axis] + (0.2 * (center[axis] - previousCenter[axis])) / elapsedFrames;
    this.#velocity = { x: smoothVelocity("x"), y: smoothVelocity("y") };
    this.#box = box;
    this.lastUpdateFrame = frame;
    this.#smoothedHeight += (box.height - this.#smoothedHeight) / 8;
    this.#maxHeight = Math.max(this.#maxHeight, box.height);
    this.#maxDistance = Math.max(this.#maxDistance, computeDistance(this.#initialCenter, center));
    if (computeDisplacement(this.lastMovement.box, box) > MIN_DISPLACEMENT) this.lastMovement = { box, frame };
  }

  /** Appends the silhouette of `component`, if it is one fully visible, unoccluded body. */
  recordSilhouette(component: ConnectedComponent, frame: number, maskWidth: number, alignedHeight?: number): void {
    const { x, width, height } = component;
    const isFullyVisible = x > 1 && x + width < maskWidth - 1 && width < height;
    const isHeightStable = Math.abs(height / this.#smoothedHeight - 1) < MAX_HEIGHT_CHANGE;
    if (!isFullyVisible || !isHeightStable || this.silhouettes.length === MAX_SEQUENCE_FRAMES) return;
    const silhouette = alignSilhouette(renderComponent(component, maskWidth), alignedHeight);
    if (!silhouette) return;
    this.silhouettes.push(silhouette);
    this.start ??= {
      frame,
      side: IMAGE_THIRDS[Math.floor((IMAGE_THIRDS.length * getCenter(component).x) / maskWidth)],
    };
  }
}

/** Yields each track in `masks` when it ends. A component that covers two tracks updates neither. */
async function* trackBodies(
  masks: AsyncIterable<GrayFrame>,
  isCameraStatic: boolean,
  alignedHeight?: number,
): AsyncGenerator<SilhouetteTrack> {
  let tracks: SilhouetteTrack[] = [];
  let frame = 0;
  for await (const mask of masks) {
    const predictedBoxes = tracks.map((track) => track.predictBox(frame));
    const countCoveredTracks = (component: ConnectedComponent): number =>
      predictedBoxes.filter(
        (box, index) =>
          tracks[index].silhouettes.length >= MIN_SEQUENCE_FRAMES / 2 &&
          computeArea(intersectRectangles(component, box)) > computeArea(box) / 3,
      ).length;
    const components = findBodyComponents(mask).filter((component) => countCoveredTracks(component) < 2);
    for (const [index, trackIndex] of matchBoxesByIou(components, predictedBoxes, MIN_MATCH_IOU).entries()) {
      const track = tracks[trackIndex] ?? new SilhouetteTrack(components[index], frame);
      if (trackIndex < 0) tracks.push(track);
      track.update(components[index], frame);
      const isStationary = isCameraStatic && frame - track.lastMovement.frame > MIN_SEQUENCE_FRAMES;
      if (!isStationary) track.recordSilhouette(components[index], frame, mask.width, alignedHeight);
    }
    const isExpired = (track: SilhouetteTrack): boolean => frame - track.lastUpdateFrame > MAX_TRACK_AGE_FRAMES;
    yield* tracks.filter(isExpired);
    tracks = tracks.filter((track) => !isExpired(track));
    frame++;
  }
  yield* tracks;
}

async function* segmentFrames(frames: Frames, segmenter: Segmenter): AsyncGenerator<GrayFrame> {
  for await (const frame of frames) yield segmenter(frame);
}

/**
 * Ranks moving tracks first, then longer ones. Stationary tracks are ranked too: a segmenter also yields people who
 * stand, but a walking person whom the camera follows is equally stationary in the image.
 */
function computeTrackPriority(track: SilhouetteTrack): number {
  return Number(track.hasMoved) * MAX_SEQUENCE_FRAMES + track.silhouettes.length;
}

/** Extracts the longest gait sequence in `frames`. Without a `segmenter`, the camera must be static. */
export async function extractGaitSequence(
  frames: Frames,
  videoName: string,
  segmenter?: Segmenter,
  alignedHeight?: number,
): Promise<ExtractedSequence> {
  const masks = segmenter ? segmentFrames(frames, segmenter) : subtractBackground(frames, videoName);
  let bestTrack: SilhouetteTrack | undefined;
  let sequenceCount = 0;
  for await (const track of trackBodies(masks, !segmenter, alignedHeight)) {
    if (track.silhouettes.length < MIN_SEQUENCE_FRAMES || !(track.hasMoved || segmenter)) continue;
    sequenceCount++;
    if (!bestTrack || computeTrackPriority(track) > computeTrackPriority(bestTrack)) bestTrack = track;
  }
  if (!bestTrack?.start) {
    const subject = segmenter ? "person" : "moving person";
    const hint = segmenter ? "" : " For a moving camera or a stationary subject, use a segmenter (--segmenter).";
    throw new UserError(
      `${videoName}: no gait sequence found: no ${subject} is fully visible and unoccluded for at least ` +
        `${MIN_SEQUENCE_FRAMES} frames.${hint}`,
    );
  }
  return {
    silhouettes: stackSilhouettes(bestTrack.silhouettes),
    start: bestTrack.start,
    otherSequenceCount: sequenceCount - 1,
  };
}
