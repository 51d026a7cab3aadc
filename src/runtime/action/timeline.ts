// Classifies a video window by window, and fuses the scores of several models.

import type { ActionCard, Predictor } from "../../core/card.js";
import { mean, range, sum } from "../../core/math.js";
import { stackArrays } from "../../core/ndarray.js";
import { createCenterClip, getClipSpan, type StreamFrame } from "./clips.js";

type Frames = AsyncIterable<StreamFrame> | Iterable<StreamFrame>;

export interface ScoredClass {
  readonly name: string;
  /** The class probability. */
  readonly score: number;
}

/** The quantity that is averaged over the models of an ensemble. */
export type Fusion = "probabilities" | "logits";

/** A time interval, in seconds. */
interface Interval {
  readonly start: number;
  readonly end: number;
}

export interface ScoredWindow extends Interval {
  readonly logits: readonly number[];
  /** Whether a keypoint model found no person in the window. Its logits are then all zero. */
  readonly isEmpty?: boolean;
}

interface Rejection {
  /** Present if the top probability is below the threshold, or if a keypoint model found no person. */
  readonly unknown?: true;
}

/** The result for a whole video, which is `unknown` if all of its windows are. */
export interface Activity extends Rejection {
  /** The class probabilities, averaged over the whole video, in descending order. */
  readonly classes: readonly ScoredClass[];
  /** The top-1 class of each window. */
  readonly timeline: readonly (Interval & ScoredClass & Rejection)[];
}

/** The result for one window. `name` and `score` are those of its top-1 class. */
export interface ActivityWindow extends Interval, ScoredClass, Rejection {
  /** The class probabilities, in descending order. */
  readonly classes: readonly ScoredClass[];
}

export function softmax(logits: readonly number[]): number[] {
  const maxLogit = Math.max(...logits);
  const exponentials = logits.map((logit) => Math.exp(logit - maxLogit));
  const total = sum(exponentials);
  return exponentials.map((value) => value / total);
}

function averageVectors(vectors: readonly (readonly number[])[]): number[] {
  return vectors[0].map((_, index) => mean(vectors.map((vector) => vector[index])));
}

/** Fuses the logits of several models, [models, classes], into probabilities [classes]. */
export function fuseLogits(logits: readonly (readonly number[])[], fusion: Fusion = "probabilities"): number[] {
  return fusion === "logits" ? softmax(averageVectors(logits)) : averageVectors(logits.map(softmax));
}

/** Returns the indices of `scores` in descending order of score. Ties resolve to the lower index. */
export function argsortDescending(scores: readonly number[]): number[] {
  return range(scores.length).sort((a, b) => scores[b] - scores[a]);
}

function rankClasses(scores: readonly number[], classNames: readonly string[]): ScoredClass[] {
  return argsortDescending(scores).map((index) => ({ name: classNames[index], score: scores[index] }));
}

/** Scores the center clip of `frames`, which must be at the model's frame rate. */
async function scoreCenterClip(
  predictor: Predictor<ActionCard>,
  frames: readonly StreamFrame[],
): Promise<Omit<ScoredWindow, keyof Interval>> {
  const clip = createCenterClip(frames, predictor.card.input);
  if (!clip) return { logits: predictor.card.classes.map(() => 0), isEmpty: true };
  return { logits: Array.from((await predictor.run(stackArrays([clip]))).data) };
}

/**
 * Scores a window of one clip span every `hopFrameCount` frames, as soon as its last frame arrives. Only one window of
 * `frames` is buffered. If frames remain at the end, the last window overlaps the previous one and has full length.
 */
export async function* iterateScoredWindows(
  predictor: Predictor<ActionCard>,
  frames: Frames,
  hopFrameCount = getClipSpan(predictor.card.input),
): AsyncGenerator<ScoredWindow> {
  const { input } = predictor.card;
  const span = getClipSpan(input);
  const buffer: StreamFrame[] = [];
  let frameCount = 0;
  let scoredFrameCount = 0;
  const scoreBuffer = async (): Promise<ScoredWindow> => {
    scoredFrameCount = frameCount;
    const start = (frameCount - buffer.length) / input.frameRate;
    const end = frameCount / input.frameRate;
    return { start, end, ...(await scoreCenterClip(predictor, buffer)) };
  };
  for await (const frame of frames) {
    if (buffer.push(frame) > span) buffer.shift();
    if (++frameCount >= span && (frameCount - span) % hopFrameCount === 0) yield await scoreBuffer();
  }
  if (scoredFrameCount < frameCount) yield await scoreBuffer();
}

/** Scores consecutive windows of one clip span each. */
export async function scoreWindows(predictor: Predictor<ActionCard>, frames: Frames): Promise<ScoredWindow[]> {
  const windows: ScoredWindow[] = [];
  for await (const window of iterateScoredWindows(predictor, frames)) windows.push(window);
  return windows;
}

interface DecisionOptions {
  readonly fusion?: Fusion;
  /** The top probability below which a window is unknown. The default is 0. */
  readonly threshold?: number;
}

/** Fuses the scores of one window from each model, at the times of the first. */
export function toActivityWindow(
  windows: readonly ScoredWindow[],
  classNames: readonly string[],
  { fusion, threshold = 0 }: DecisionOptions = {},
): ActivityWindow {
  const [{ start, end }] = windows;
  const classes = rankClasses(fuseWindows(windows, fusion), classNames);
  const isUnknown = classes[0].score < threshold || windows.every(({ isEmpty }) => isEmpty);
  return { start, end, ...classes[0], ...(isUnknown && { unknown: true }), classes };
}

function fuseWindows(windows: readonly ScoredWindow[], fusion?: Fusion): number[] {
  const logitsByModel = windows.map(({ logits }) => logits);
  return fuseLogits(logitsByModel, fusion);
}

/** Returns the window whose midpoint is nearest to that of each of `targets`. Both lists must be in time order. */
function findNearestWindows(targets: readonly Interval[], windows: readonly ScoredWindow[]): ScoredWindow[] {
  let nearestIndex = 0;
  return targets.map(({ start, end }) => {
    const getDistance = (index: number): number => Math.abs(windows[index].start + windows[index].end - start - end);
    while (nearestIndex + 1 < windows.length && getDistance(nearestIndex + 1) < getDistance(nearestIndex))
      nearestIndex++;
    return windows[nearestIndex];
  });
}

/** Fuses the windows of one or more models on the first model's timeline. Logits are in the order of `classNames`. */
export function summarizeActivity(
  windowsByModel: readonly (readonly ScoredWindow[])[],
  classNames: readonly string[],
  options: DecisionOptions = {},
): Activity {
  const [firstWindows] = windowsByModel;
  const alignedWindows = windowsByModel.map((windows) => findNearestWindows(firstWindows, windows));
  const windowGroups = firstWindows.map((_, index) => alignedWindows.map((windows) => windows[index]));
  const timeline = windowGroups.map((windows) => {
    const { classes, ...topClass } = toActivityWindow(windows, classNames, options);
    return topClass;
  });
  const probabilities = averageVectors(windowGroups.map((windows) => fuseWindows(windows, options.fusion)));
  const isUnknown = timeline.every(({ unknown }) => unknown);
  return { classes: rankClasses(probabilities, classNames), timeline, ...(isUnknown && { unknown: true }) };
}
