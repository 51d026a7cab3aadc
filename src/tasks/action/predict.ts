import type { ActionCard, Predictor } from "../../core/card.js";
import type { JobEventListener } from "../../core/events.js";
import { clamp } from "../../core/math.js";
import { stackArrays, unstackArray } from "../../core/ndarray.js";
import { mapWithConcurrency, predictInBatches } from "../../data/prefetch.js";
import type { VideoSource } from "../../media/video-source.js";
import { generatePoses } from "../../runtime/action/keypoints.js";
import {
  type Activity,
  type Fusion,
  fuseLogits,
  type ScoredWindow,
  scoreWindows,
  summarizeActivity,
} from "../../runtime/action/timeline.js";
import type { Device } from "../../torch/tensor.js";
import type { InferenceContext } from "../../train/task.js";
import { resolveClassIndices } from "./datasets/class-names.js";
import { createFrameReader, listVideoSources } from "./datasets/decoding.js";
import { ensureVideoDecoder } from "./datasets/unreadable-clips.js";
import { type ClipLoader, readStreamFrames } from "./loader.js";
import type { PoseModelPool } from "./pose-models.js";

/** A loaded model. `path` identifies it in error messages. */
export type EnsembleMember = Predictor<ActionCard> & { readonly path: string };

/** One model, or several whose predictions are fused, such as an RGB model and an optical flow model. */
export interface Ensemble {
  readonly members: readonly EnsembleMember[];
  readonly fusion?: Fusion;
  /** Replaces the threshold of a single model's card. Several models have none by default. */
  readonly threshold?: number;
  /** Required if a member takes keypoints, unless the clips come from a run's loader. */
  readonly poseModels?: PoseModelPool;
}

const PIXELS_PER_BATCH = 2 ** 20;
const MAX_CLIPS_PER_BATCH = 16;

/** Returns, for each member, the index in its logits of each class of the first member. Throws if a class is missing. */
function resolveMemberClassIndices(members: readonly EnsembleMember[]): number[][] {
  return members.map(({ card, path }) => resolveClassIndices(members[0].card.classes, card.classes, path));
}

export function reorderLogits(logits: ArrayLike<number>, classIndices: readonly number[]): number[] {
  return classIndices.map((index) => logits[index]);
}

/** Returns the logits of each sample's center clip. */
export function classifyClips(
  predictor: Predictor<ActionCard>,
  samples: readonly VideoSource[],
  loader: ClipLoader,
  notify?: JobEventListener,
): Promise<Float32Array[]> {
  const { input } = predictor.card;
  const pixelsPerClip = input.frames * input.width * input.height;
  return predictInBatches(
    samples,
    {
      batchSize: clamp(Math.floor(PIXELS_PER_BATCH / pixelsPerClip), 1, MAX_CLIPS_PER_BATCH),
      loadBatch: async (batchSamples) =>
        stackArrays(await Promise.all(batchSamples.map((sample) => loader.loadClip(sample, input)))),
      predictBatch: async (clips) => unstackArray(await predictor.run(clips)).map(({ data }) => data),
    },
    notify,
  );
}

/** Returns the ensemble's class scores for each sample, in the class order of its first member. */
export async function predictEnsembleScores(
  { members, fusion }: Ensemble,
  samples: readonly VideoSource[],
  loader: ClipLoader,
  notify?: JobEventListener,
): Promise<number[][]> {
  const classIndices = resolveMemberClassIndices(members);
  const logitsByMember: number[][][] = [];
  for (const [memberIndex, member] of members.entries()) {
    const memberLogits = await classifyClips(member, samples, loader, notify);
    logitsByMember.push(memberLogits.map((logits) => reorderLogits(logits, classIndices[memberIndex])));
  }
  // A single model's logits are returned as they are, because softmax could round its lowest scores to ties.
  if (members.length === 1) return logitsByMember[0];
  const logitsBySample = samples.map((_, sampleIndex) => logitsByMember.map((logits) => logits[sampleIndex]));
  return logitsBySample.map((logits) => fuseLogits(logits, fusion));
}

/** Classifies a video or frame directory, as a whole and for each time window, without using the frame cache. */
async function classifyVideo(ensemble: Ensemble, path: string, device: Device): Promise<Activity> {
  const {
    members,
    fusion,
    poseModels,
    threshold = members.length === 1 ? members[0].card.threshold?.score : 0,
  } = ensemble;
  const classIndices = resolveMemberClassIndices(members);
  const windowsByMember: ScoredWindow[][] = [];
  for (const [memberIndex, member] of members.entries()) {
    const { input, reading } = member.card;
    const reader = await createFrameReader({ path }, { ...input, patterns: reading?.framePatterns });
    const frames = readStreamFrames(reader, input.stream, device);
    const windows = await scoreWindows(
      member,
      input.stream === "keypoints" && poseModels
        ? generatePoses(frames, await poseModels.resolve(input), input)
        : frames,
    );
    windowsByMember.push(
      windows.map((window) => ({ ...window, logits: reorderLogits(window.logits, classIndices[memberIndex]) })),
    );
  }
  return summarizeActivity(windowsByMember, members[0].card.classes, { fusion, threshold });
}

type VideoPrediction = { input: string } & Activity;

/** Classifies every video and frame directory at or under `inputs`. */
export async function predictActions(
  ensemble: Ensemble,
  inputs: readonly string[],
  { hardware, notify }: InferenceContext,
): Promise<VideoPrediction[]> {
  const sources = await listVideoSources(inputs, notify);
  await ensureVideoDecoder(sources, notify);
  const predictVideo = async ({ path }: VideoSource): Promise<VideoPrediction> => ({
    input: path,
    ...(await classifyVideo(ensemble, path, hardware.device)),
  });
  return mapWithConcurrency(sources, predictVideo, { prefetchCount: 1, progress: { label: "Classifying", notify } });
}
