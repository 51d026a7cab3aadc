import type { GaitCard } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { createLabelArray, type NdArray, stackArrays } from "../../core/ndarray.js";
import { Random } from "../../core/random.js";
import { createViewSeedKey } from "../../data/sampling.js";
import { SpillFile, type SpillReader } from "../../data/spill-file.js";
import { WorkerPool } from "../../data/worker-pool.js";
import type { NamedArrays } from "../../graph/weights.js";
import { isVideoFile } from "../../media/video-probe.js";
import { MAX_SEQUENCE_FRAMES } from "../../runtime/gait/extraction.js";
import { GAIT_INPUT_SIZE } from "../../runtime/gait/silhouettes.js";
import type { Device } from "../../torch/tensor.js";
import type { StudentDefinition } from "../../train/unlabelled.js";
import type { GaitSequence, Modality } from "./datasets/dataset.js";
import { getTeacherFrameCount } from "./defaults.js";
import type { ClipConfig, ClipRequest, ClipSpec, LoadedClip, SequenceInfo } from "./loader.worker.js";
import type { GaitRecipe } from "./recipes.js";
import { sampleIndices } from "./transforms.js";

/** Extracts the gait sequence of a video, as uint8 [T, height, height, 1]. */
export type VideoSequenceReader = (path: string, height: number) => Promise<NdArray<Uint8Array>>;

interface SeededClip {
  readonly path: string;
  /** The seed key of the clip's frame sampling and augmentation. */
  readonly seedKey: readonly (string | number)[];
}

/**
 * The gait data loader, which reads and augments sequences in worker threads. A clip has one channel (the silhouette)
 * or three (the limb map, the joint map and the silhouette). Its frames have the input size of the requested `height`.
 */
export class SequenceLoader implements AsyncDisposable {
  readonly #workerPool: WorkerPool<ClipRequest, LoadedClip[]>;
  /** The sequences extracted from videos, by height and path. Their frames are stored in `#spillFile`. */
  readonly #videoSequences = new Map<string, { shape: readonly number[]; readFrames: SpillReader }>();
  readonly #spillFile = new SpillFile();

  /** With `shouldCache`, aligned sequences are cached in memory and on disk. Videos require `readVideoSequence`. */
  constructor(
    device: Device,
    private readonly modality: Modality,
    private readonly shouldCache: boolean,
    private readonly readVideoSequence?: VideoSequenceReader,
  ) {
    this.#workerPool = new WorkerPool(new URL("./loader.worker.js", import.meta.url), device);
  }

  /** Reads and aligns a sequence. Rejects if it is unreadable or all its frames are blank. */
  async preloadSequence(path: string): Promise<SequenceInfo> {
    return (await this.#loadClip(path, { maxFrameCount: 0 })).sequenceInfo as SequenceInfo;
  }

  /** Loads augmented clips as uint8 [B, T, H, W, C]. Each clip depends only on its sequence, its seed key and `config`. */
  async loadBatch(clips: readonly SeededClip[], config: ClipConfig, height?: number): Promise<NdArray> {
    return stackArrays(
      await Promise.all(clips.map(({ path, seedKey }) => this.#loadClip(path, { seedKey, config }, height))),
    );
  }

  /** Loads the central clip of each sequence without augmentation, as uint8 [B, T, H, W, C]. */
  async loadCentralClips(paths: readonly string[], centralFrameCount: number, height: number): Promise<NdArray> {
    return stackArrays(await Promise.all(paths.map((path) => this.#loadClip(path, { centralFrameCount }, height))));
  }

  /** Loads up to MAX_SEQUENCE_FRAMES frames without augmentation, for evaluation, as uint8 [T, H, W, C]. */
  async loadSequence(path: string, height?: number): Promise<NdArray> {
    const { dtype, shape, data } = await this.#loadClip(path, { maxFrameCount: MAX_SEQUENCE_FRAMES }, height);
    return { dtype, shape, data };
  }

  close(): Promise<void> {
    this.#spillFile.close();
    return this.#workerPool.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #loadClip(path: string, spec: ClipSpec, height = GAIT_INPUT_SIZE.height): Promise<LoadedClip> {
    const { modality, shouldCache } = this;
    const videoFrames = await this.#loadVideoFrames(path, height);
    const videoSequence = videoFrames && { ...videoFrames, blankFrameCount: 0 };
    const [clip] = await this.#workerPool.run(path, { path, modality, height, spec, videoSequence, shouldCache });
    return clip;
  }

  /** Returns the silhouettes extracted from the video at `path`, or undefined if `path` is not a video. */
  async #loadVideoFrames(path: string, height: number): Promise<NdArray<Uint8Array> | undefined> {
    const cacheKey = `${height} ${path}`;
    const cached = this.#videoSequences.get(cacheKey);
    if (cached) return { dtype: "uint8", shape: cached.shape, data: cached.readFrames() };
    if (!this.readVideoSequence || !isVideoFile(path)) return undefined;
    const frames = await this.readVideoSequence(path, height);
    if (this.shouldCache) {
      this.#videoSequences.set(cacheKey, { shape: frames.shape, readFrames: this.#spillFile.append(frames.data) });
    }
    return frames;
  }
}

/**
 * Creates a P × K sampler: each step's batch has `subjectsPerBatch` distinct subjects, each with
 * `sequencesPerSubject` adjacent sequences. A batch depends only on `seed` and the step.
 */
export function createBalancedBatchSampler(
  sequences: readonly GaitSequence[],
  subjectsPerBatch: number,
  sequencesPerSubject: number,
  seed: number,
): (step: number) => GaitSequence[] {
  const subjectGroups = [...Map.groupBy(sequences, ({ person }) => person).values()];
  if (subjectGroups.length < subjectsPerBatch) {
    throw new UserError(
      `A batch requires ${subjectsPerBatch} subjects (--batch / walksEach), but the training split has only ` +
        `${subjectGroups.length}. Reduce --batch.`,
    );
  }
  return (step) => {
    const random = new Random(seed, "batch", step);
    const sampleItems = <T>(items: readonly T[], count: number): T[] =>
      sampleIndices(items.length, count, random).map((index) => items[index]);
    return sampleItems(subjectGroups, subjectsPerBatch).flatMap((group) => sampleItems(group, sequencesPerSubject));
  };
}

/**
 * Loads `frames`, one augmented clip per sample seeded by its entry of `seedKeys`, and `labels`.
 * If the recipe has `teacherFrames`, it also loads the clips of that name, at the largest of the teachers' sizes.
 * A sample's `detail` identifies its sequence in the teacher output cache.
 */
export async function loadAugmentedBatch(
  samples: readonly { path: string; detail: string; label?: number }[],
  seedKeys: readonly (string | number)[][],
  { recipe, card }: StudentDefinition<GaitRecipe, GaitCard>,
  loader: SequenceLoader,
  teachers: readonly { card: GaitCard }[] = [],
): Promise<NamedArrays> {
  const { sampling, augment, bank } = recipe;
  const clips = samples.map(({ path, detail }, index) => ({
    path,
    seedKey: createViewSeedKey(seedKeys[index], detail, bank),
  }));
  const frames = await loader.loadBatch(clips, { frameCount: card.input.frames, sampling, augment }, card.input.height);
  const batch = { frames, labels: createLabelArray(samples.map(({ label = 0 }) => label)) };
  const teacherFrameCount = getTeacherFrameCount(recipe);
  if (teacherFrameCount === 0 || teachers.length === 0) return batch;
  const teacherHeight = Math.max(...teachers.map((teacher) => teacher.card.input.height));
  const paths = samples.map(({ path }) => path);
  return { ...batch, teacherFrames: await loader.loadCentralClips(paths, teacherFrameCount, teacherHeight) };
}
