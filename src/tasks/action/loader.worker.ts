// The entry point of a `ClipLoader` worker thread. It must not load libtorch.

import type { Pixels } from "../../core/image.js";
import type { NdArray } from "../../core/ndarray.js";
import { readCachedFrames } from "../../data/frame-cache.js";
import { computeMotionHash, listHashedFrameIndices, toHashArray } from "../../data/perceptual-hash.js";
import { serveWorkerJobs } from "../../data/worker-thread.js";
import type { VideoSource } from "../../media/video-source.js";
import { createFrameReader, type DecodingOptions, selectFrames } from "./datasets/decoding.js";
import { type ClipSpec, getClipFrameIndices, transformClipFrames } from "./transforms.js";

export interface ClipRequest {
  /** The key of the source's decoded frames in the frame cache. */
  readonly cacheKey: string;
  readonly source: VideoSource;
  readonly decoding: DecodingOptions;
  readonly spec: ClipSpec;
}

/** Requests the motion hash of a whole source, which has `frameCount` frames. */
export type HashRequest = Omit<ClipRequest, "spec"> & { readonly frameCount: number };

/** Returns undefined if optical flow must be computed, which requires libtorch. */
async function readFrames(
  { cacheKey, source, decoding }: ClipRequest | HashRequest,
  frameIndices: readonly number[],
): Promise<Pixels[] | undefined> {
  const cachedFrames = await readCachedFrames(cacheKey, frameIndices);
  if (cachedFrames) return cachedFrames;
  const reader = await createFrameReader(source, decoding);
  return reader.stream === decoding.stream ? selectFrames(reader.readFrames(), frameIndices, source) : undefined;
}

/** Returns an array of one clip, or an empty array if optical flow must be computed. */
async function loadClip(request: ClipRequest): Promise<NdArray[]> {
  const frames = await readFrames(request, getClipFrameIndices(request.spec));
  return frames ? [transformClipFrames(frames, request.spec)] : [];
}

async function hashClip(request: HashRequest): Promise<NdArray[]> {
  const frames = await readFrames(request, listHashedFrameIndices(request.frameCount));
  return [toHashArray(frames && computeMotionHash(frames))];
}

serveWorkerJobs((request: ClipRequest | HashRequest) => ("spec" in request ? loadClip(request) : hashClip(request)));
