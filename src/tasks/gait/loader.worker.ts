// The worker-thread entry point of `SequenceLoader`: reads, aligns, samples and augments one clip per request.

import { unstackPixels } from "../../core/image.js";
import { countElements, type NdArray } from "../../core/ndarray.js";
import { Random } from "../../core/random.js";
import { computeMotionHash, listHashedFrameIndices } from "../../data/perceptual-hash.js";
import type { SampleIdentity } from "../../data/sample-identity.js";
import { createCachedDecoder, serveWorkerJobs } from "../../data/worker-thread.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { cropSilhouetteSides } from "../../runtime/gait/silhouettes.js";
import type { Modality } from "./datasets/dataset.js";
import { type AlignedSequence, readSequence } from "./datasets/sequence.js";
import {
  type AugmentationConfig,
  augmentClip,
  type FrameSamplingConfig,
  getCentralFrameIndices,
  getLeadingFrameIndices,
  sampleFrameIndices,
} from "./transforms.js";

export interface ClipConfig {
  readonly frameCount: number;
  readonly sampling: FrameSamplingConfig;
  readonly augment: AugmentationConfig;
}

/** Selects the first or the central frames without augmentation, or a random augmented clip seeded by `seedKey`. */
export type ClipSpec =
  | { readonly centralFrameCount: number }
  | { readonly maxFrameCount: number }
  | { readonly seedKey: readonly (string | number)[]; readonly config: ClipConfig };

export interface ClipRequest {
  readonly path: string;
  readonly modality: Modality;
  /** The height to which the frames are aligned. */
  readonly height: number;
  readonly spec: ClipSpec;
  /** The sequence that the main thread extracted, if `path` is a video. */
  readonly videoSequence?: AlignedSequence;
  /** Whether to cache the aligned sequence, in memory and on disk. */
  readonly shouldCache: boolean;
}

export interface SequenceInfo {
  /** The number of non-blank frames. */
  readonly frameCount: number;
  readonly blankFrameCount: number;
  /** The digest and the hash of the aligned frames. */
  readonly identity: SampleIdentity;
}

/** uint8 [T, H, W, C], cropped to a model's input size. */
export interface LoadedClip extends NdArray {
  /** Set only in the response to a request for zero frames. */
  readonly sequenceInfo?: SequenceInfo;
}

const readCachedSequence = createCachedDecoder((cacheKey, shouldCache) => {
  const [path, modality, height] = JSON.parse(cacheKey) as [string, Modality, number];
  return readSequence(path, modality, shouldCache, height);
});

function selectFrames(sequence: AlignedSequence, frameIndices: readonly number[]): NdArray<Uint8Array> {
  const frameShape = sequence.shape.slice(1);
  const frameBytes = countElements(frameShape);
  const data = new Uint8Array(frameIndices.length * frameBytes);
  for (const [outputIndex, frameIndex] of frameIndices.entries()) {
    data.set(sequence.data.subarray(frameIndex * frameBytes, (frameIndex + 1) * frameBytes), outputIndex * frameBytes);
  }
  return { dtype: "uint8", shape: [frameIndices.length, ...frameShape], data };
}

function extractClip(sequence: AlignedSequence, spec: ClipSpec): NdArray {
  const [sequenceLength] = sequence.shape;
  if ("maxFrameCount" in spec) {
    return cropSilhouetteSides(selectFrames(sequence, getLeadingFrameIndices(sequenceLength, spec.maxFrameCount)));
  }
  if ("centralFrameCount" in spec) {
    return cropSilhouetteSides(selectFrames(sequence, getCentralFrameIndices(sequenceLength, spec.centralFrameCount)));
  }
  const { frameCount, sampling, augment } = spec.config;
  const random = new Random(...spec.seedKey);
  const frameIndices = sampleFrameIndices(sequenceLength, frameCount, sampling, random);
  return augmentClip(selectFrames(sequence, frameIndices), augment, random);
}

serveWorkerJobs(async (request: ClipRequest): Promise<LoadedClip[]> => {
  const { path, modality, height, spec, videoSequence, shouldCache } = request;
  const sequence = videoSequence ?? (await readCachedSequence(JSON.stringify([path, modality, height]), shouldCache));
  const clip = extractClip(sequence, spec);
  if (clip.shape[0] > 0) return [clip];
  const { shape, blankFrameCount, data } = sequence;
  const sampleHash = computeMotionHash(unstackPixels(selectFrames(sequence, listHashedFrameIndices(shape[0]))));
  const identity = { digest: fingerprint([data]), sampleHash };
  return [{ ...clip, sequenceInfo: { frameCount: shape[0], blankFrameCount, identity } }];
});
