import type { ActionCard, ClipInput, KeypointInput } from "../../core/card.js";
import type { Pixels } from "../../core/image.js";
import { range } from "../../core/math.js";
import { createLabelArray, type NdArray, stackArrays } from "../../core/ndarray.js";
import { computeFrameCacheKey, readCachedFrameCount, writeCachedFrames } from "../../data/frame-cache.js";
import { fromHashArray, type PerceptualHash } from "../../data/perceptual-hash.js";
import { createViewSeedKey } from "../../data/sampling.js";
import { WorkerPool } from "../../data/worker-pool.js";
import type { NamedArrays } from "../../graph/weights.js";
import type { VideoSource } from "../../media/video-source.js";
import type { NamedTeacher } from "../../models/model-file.js";
import type { Device } from "../../torch/tensor.js";
import type { StudentDefinition } from "../../train/unlabelled.js";
import { createFrameReader, type DecodingOptions, type FrameReader, selectFrames } from "./datasets/decoding.js";
import type { FramePatterns } from "./datasets/files.js";
import type { ClipRequest, HashRequest } from "./loader.worker.js";
import type { PoseModelPool } from "./pose-models.js";
import { getTrackPose, loadPoseTrack, type PoseTrack } from "./pose-tracks.js";
import type { ActionRecipe } from "./recipes.js";
import {
  type AugmentationParams,
  type ClipSpec,
  getBatchViews,
  getClipFrameIndices,
  transformClipFrames,
  transformClipPoses,
} from "./transforms.js";

/** A video source, optionally restricted to the range from which clips are taken. */
export type ClipSource = VideoSource & Pick<ClipSpec, "relativeRange">;

interface CachedVideo {
  /** The key of the decoded frames in the frame cache. */
  readonly cacheKey: string;
  readonly frameCount: number;
}

/** Optical flow is imported lazily because it loads libtorch, which inference with an RGB ONNX model does not need. */
const importFlowModule = (): Promise<typeof import("./flow/frames.js")> => import("./flow/frames.js");

/** Yields the frames of `reader`, converted to optical flow if `stream` is flow and the reader provides only RGB. */
export async function* readStreamFrames(
  reader: FrameReader,
  stream: ClipInput["stream"],
  device: Device,
): AsyncGenerator<Pixels> {
  if (stream !== "flow" || reader.stream === "flow") yield* reader.readFrames();
  else yield* (await importFlowModule()).generateFlowFrames(reader.readFrames(), device);
}

/**
 * The action data loader. It extracts pixel clips on worker threads, and caches decoded frames on disk while they fit.
 * Keypoints are small, so they also stay in memory, and are augmented on this thread.
 */
export class ClipLoader implements AsyncDisposable {
  readonly #device: Device;
  readonly #framePatterns?: FramePatterns;
  readonly #workerPool: WorkerPool<ClipRequest | HashRequest, NdArray[]>;
  readonly #preloadedVideos = new Map<string, Promise<CachedVideo>>();
  readonly #poseTracks = new Map<string, Promise<PoseTrack>>();

  /** The keypoint stream requires `poseModels`, which the loader disposes of. */
  constructor(
    device: Device,
    framePatterns?: FramePatterns,
    readonly poseModels?: PoseModelPool,
  ) {
    this.#device = device;
    this.#framePatterns = framePatterns;
    this.#workerPool = new WorkerPool(new URL("./loader.worker.js", import.meta.url), device);
  }

  /** Decodes the whole source into the cache, once. Rejects if any frame is unreadable. */
  preload(source: VideoSource, input: ClipInput): Promise<{ readonly frameCount: number }> {
    if (input.stream === "keypoints") return this.loadPoseTrack(source, input);
    return this.#cacheFrames(source, this.getDecodingOptions(input));
  }

  async loadPoseTrack({ path, start, end }: VideoSource, input: KeypointInput): Promise<PoseTrack> {
    if (!this.poseModels) throw new Error("ClipLoader requires poseModels for the keypoint stream.");
    const poseModel = await this.poseModels.resolve(input);
    const decoding = this.getDecodingOptions(input);
    const key = JSON.stringify([path, start, end, decoding, poseModel.fileDigest, input.skeleton.joints]);
    return this.#poseTracks.getOrInsertComputed(key, () =>
      loadPoseTrack({ path, start, end }, decoding, input, poseModel),
    );
  }

  /** Calls `preload` for each of `views`. */
  preloadViews(source: VideoSource, views: readonly ClipInput[]): Promise<unknown> {
    return Promise.all(views.map((view) => this.preload(source, view)));
  }

  /** Decodes the whole source into the cache, and returns the hash of its motion. */
  async computeHash(source: VideoSource, input: ClipInput): Promise<PerceptualHash | undefined> {
    if (input.stream === "keypoints") return (await this.loadPoseTrack(source, input)).hash;
    const decoding = this.getDecodingOptions(input);
    const cachedVideo = await this.#cacheFrames(source, decoding);
    const request = { ...cachedVideo, source, decoding };
    return fromHashArray((await this.#workerPool.run(cachedVideo.cacheKey, request))[0]);
  }

  /** Returns one clip as uint8 [T, H, W, C]: the center clip, unless `augmentation` is provided. */
  async loadClip(source: ClipSource, input: ClipInput, augmentation?: AugmentationParams): Promise<NdArray> {
    const { frameCount } = await this.preload(source, input);
    const spec = { sourceFrameCount: frameCount, augmentation, relativeRange: source.relativeRange };
    if (input.stream === "keypoints") {
      const track = await this.loadPoseTrack(source, input);
      const poses = getClipFrameIndices({ ...spec, input }).map((index) => getTrackPose(track, index));
      return transformClipPoses(poses, input, augmentation);
    }
    const decoding = this.getDecodingOptions(input);
    const { cacheKey } = await this.#cacheFrames(source, decoding);
    const request = { cacheKey, source, decoding, spec: { ...spec, input } };
    const [clip] = await this.#workerPool.run(cacheKey, request);
    return clip ?? this.#computeFlowClip(request);
  }

  /** Returns uint8 [B, T, H, W, C] for each of `views`. All views of a sample share its relative start and crop. */
  async loadBatch(
    samples: readonly ClipSource[],
    views: Readonly<Record<string, ClipInput>>,
    augmentations: readonly AugmentationParams[],
  ): Promise<NamedArrays> {
    const loadView = async ([key, view]: [string, ClipInput]): Promise<[string, NdArray]> => {
      const clips = await Promise.all(
        samples.map((sample, index) => this.loadClip(sample, view, augmentations[index])),
      );
      return [key, stackArrays(clips)];
    };
    return Object.fromEntries(await Promise.all(Object.entries(views).map(loadView)));
  }

  async close(): Promise<void> {
    await Promise.all([this.#workerPool.close(), this.poseModels?.[Symbol.asyncDispose]()]);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  getDecodingOptions({ stream, frameRate, shortSide }: DecodingOptions): DecodingOptions {
    return { stream, frameRate, shortSide, patterns: this.#framePatterns };
  }

  #cacheFrames({ path, start, end }: VideoSource, decoding: DecodingOptions): Promise<CachedVideo> {
    return this.#preloadedVideos.getOrInsertComputed(JSON.stringify([path, start, end, decoding]), async () => {
      const reader = await createFrameReader({ path, start, end }, decoding);
      const cacheKey = await computeFrameCacheKey(reader.files, [start, end, decoding]);
      const frameCount =
        (await readCachedFrameCount(cacheKey)) ??
        (await writeCachedFrames(cacheKey, readStreamFrames(reader, decoding.stream, this.#device)));
      return { cacheKey, frameCount };
    });
  }

  /** Computes optical flow for the frames of one clip, when the whole video's flow does not fit in the frame cache. */
  async #computeFlowClip({ source, decoding, spec }: ClipRequest): Promise<NdArray> {
    const reader = await createFrameReader(source, decoding);
    const frameIndices = getClipFrameIndices(spec);
    // A single flow frame may come from a one-frame video, which has no next frame to select.
    if (spec.sourceFrameCount === 1) {
      const flowFrames = await selectFrames(readStreamFrames(reader, "flow", this.#device), frameIndices, source);
      return transformClipFrames(flowFrames, spec);
    }
    const nextIndices = frameIndices.map((index) => index + 1);
    const frames = await selectFrames(reader.readFrames(), [...frameIndices, ...nextIndices], source);
    const clipLength = frameIndices.length;
    const pairs = range(clipLength).map((index): [Pixels, Pixels] => [frames[index], frames[clipLength + index]]);
    return transformClipFrames((await importFlowModule()).computeFlowFrames(pairs, this.#device), spec);
  }
}

/**
 * Loads one augmented clip of each sample, in the view of each model, and the labels. `seedKeys[i]` seeds the
 * augmentation of `samples[i]`. A sample's `detail` identifies it in the teacher output cache.
 */
export async function loadAugmentedBatch(
  samples: readonly (ClipSource & { detail: string; label?: number })[],
  seedKeys: readonly (string | number)[][],
  { recipe, card }: StudentDefinition<ActionRecipe, ActionCard>,
  teachers: readonly NamedTeacher<ActionCard>[],
  loader: ClipLoader,
): Promise<NamedArrays> {
  const augmentations = samples.map(({ detail }, index) => ({
    ...recipe.augment,
    seedKey: createViewSeedKey(seedKeys[index], detail, recipe.bank),
  }));
  const clips = await loader.loadBatch(samples, getBatchViews(card.input, teachers), augmentations);
  return { ...clips, labels: createLabelArray(samples.map(({ label = 0 }) => label)) };
}
