import type { GaitCard, Predictor } from "../../../core/card.js";
import type { JobEventListener } from "../../../core/events.js";
import { type NdArray, stackArrays, unstackArray } from "../../../core/ndarray.js";
import { prefetch } from "../../../data/prefetch.js";
import { createUnreadableFilesHandler } from "../../../data/unreadable-files.js";
import { isVideoFile } from "../../../media/video-probe.js";
import type { Hardware } from "../../../torch/device.js";
import { mapAcrossRanks } from "../../../torch/process-group.js";
import { selectByDevice } from "../../../train/recipe.js";
import type { InferenceContext } from "../../../train/task.js";
import { SequenceLoader } from "../loader.js";
import type { EmbeddedSequence } from "../metrics/distances.js";
import type { GaitEvalSplit } from "../splits.js";
import { createCachedPredictor } from "./cached-predictor.js";
import { createVideoSequenceReader } from "./inputs.js";

export interface EmbeddingContext {
  readonly loader: Pick<SequenceLoader, "loadSequence">;
  readonly hardware: Hardware;
  readonly notify?: JobEventListener;
  /** The digest of each of a run's teachers, by its card. Their embeddings are cached. */
  readonly teacherDigests?: ReadonlyMap<GaitCard, string>;
}

export interface SequenceEmbeddings {
  /** One embedding per sequence, each [D, P] in row-major order. */
  readonly embeddings: Float32Array[];
  readonly partCount: number;
}

/** The labelled embeddings of an evaluation split. */
export interface EmbeddedSplit {
  readonly sequences: readonly EmbeddedSequence[];
  readonly partCount: number;
}

/** A loaded sequence that has not been embedded yet, with its index in the list of paths. */
interface PendingSequence {
  readonly index: number;
  readonly frames: NdArray;
}

/** When the length buckets hold more frames than this in total, all of them are flushed. */
const MAX_PENDING_FRAMES = 20_000;
const FRAMES_PER_BATCH = { cpu: 64, gpu: 1024 };
const PREFETCH_COUNT = 16;

/** Drops the skeleton channels of `clips` [B, T, H, W, C], loaded for a teacher, if the model uses only silhouettes. */
function selectModelChannels({ input }: GaitCard, clips: NdArray): NdArray {
  const channelCount = clips.shape[4];
  if (input.modality !== "silhouette" || channelCount === 1) return clips;
  const source = clips.data as Uint8Array;
  const data = new Uint8Array(source.length / channelCount);
  for (let pixel = 0; pixel < data.length; pixel++) data[pixel] = source[(pixel + 1) * channelCount - 1];
  return { ...clips, shape: clips.shape.with(4, 1), data };
}

/** Loads sequences and batches them by length, because padding would change their embeddings. */
async function* generateEqualLengthBatches(
  paths: readonly string[],
  height: number,
  { loader, hardware, notify }: EmbeddingContext,
): AsyncGenerator<PendingSequence[]> {
  const framesPerBatch = selectByDevice(FRAMES_PER_BATCH, hardware.device);
  const bucketsByLength = new Map<number, PendingSequence[]>();
  let pendingFrameCount = 0;
  const loadSequence = (index: number): Promise<NdArray> => loader.loadSequence(paths[index], height);
  for await (const [index, frames] of prefetch(0, paths.length, loadSequence, PREFETCH_COUNT)) {
    const [length] = frames.shape;
    const bucket = bucketsByLength.getOrInsert(length, []);
    bucket.push({ index, frames });
    pendingFrameCount += length;
    if (bucket.length * length >= framesPerBatch) {
      yield bucket;
      bucketsByLength.delete(length);
      pendingFrameCount -= bucket.length * length;
    }
    if (pendingFrameCount > MAX_PENDING_FRAMES || index === paths.length - 1) {
      yield* bucketsByLength.values();
      bucketsByLength.clear();
      pendingFrameCount = 0;
    }
    notify?.({ type: "progress", label: "Embedding", done: index + 1, total: paths.length });
  }
}

async function embedLocalSequences(
  predictor: Predictor<GaitCard>,
  paths: readonly string[],
  context: EmbeddingContext,
): Promise<NdArray<Float32Array>[]> {
  const embeddings = new Array<NdArray<Float32Array>>(paths.length);
  for await (const batch of generateEqualLengthBatches(paths, predictor.card.input.height, context)) {
    const clips = selectModelChannels(predictor.card, stackArrays(batch.map(({ frames }) => frames)));
    const batchEmbeddings = unstackArray(await predictor.run(clips));
    for (const [batchIndex, embedding] of batchEmbeddings.entries()) embeddings[batch[batchIndex].index] = embedding;
  }
  return embeddings;
}

/** Embeds the sequences at `paths`, sharded across the ranks of the process group. */
export async function embedSequences(
  predictor: Predictor<GaitCard>,
  paths: readonly string[],
  context: EmbeddingContext,
): Promise<SequenceEmbeddings> {
  const teacherDigest = context.teacherDigests?.get(predictor.card);
  const embedder = teacherDigest ? createCachedPredictor(predictor, teacherDigest) : predictor;
  const embeddings = await mapAcrossRanks(paths, (localPaths) => embedLocalSequences(embedder, localPaths, context));
  return { embeddings: embeddings.map(({ data }) => data), partCount: embeddings[0]?.shape[1] ?? 0 };
}

/** Creates a rejection handler that reports every unreadable sequence in `paths`, instead of only the first. */
export function createUnreadableSequenceHandler(
  paths: readonly string[],
  { loader, notify }: EmbeddingContext,
): (error: unknown) => Promise<never> {
  return createUnreadableFilesHandler("sequences", paths, (path) => loader.loadSequence(path), notify);
}

export async function embedSplit(
  predictor: Predictor<GaitCard>,
  { sequences }: GaitEvalSplit,
  context: EmbeddingContext,
): Promise<EmbeddedSplit> {
  const paths = sequences.map(({ path }) => path);
  const { embeddings, partCount } = await embedSequences(predictor, paths, context).catch(
    createUnreadableSequenceHandler(paths, context),
  );
  return {
    sequences: sequences.map((sequence, index) => ({ ...sequence, embedding: embeddings[index] })),
    partCount: partCount,
  };
}

/** Embeds silhouette sequences and videos. A video is segmented by `segmenter`, or else by background subtraction. */
export async function predictEmbeddings(
  predictor: Predictor<GaitCard>,
  paths: readonly string[],
  context: InferenceContext,
  segmenter?: string,
): Promise<SequenceEmbeddings> {
  const { modality } = predictor.card.input;
  const readVideoSequence = paths.some(isVideoFile)
    ? await createVideoSequenceReader(modality, segmenter, context.notify)
    : undefined;
  await using loader = new SequenceLoader(context.hardware.device, modality, false, readVideoSequence);
  return await embedSequences(predictor, paths, { ...context, loader });
}
