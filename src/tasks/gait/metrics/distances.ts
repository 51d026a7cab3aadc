import { chunk } from "../../../core/collections.js";
import { clamp } from "../../../core/math.js";
import { computeMeanPartDistance } from "../../../runtime/gait/gallery.js";
import type { Device } from "../../../torch/tensor.js";
import type { SequenceLabel } from "../datasets/dataset.js";
import type { ProbeGallerySplit } from "./protocols.js";

interface HasEmbedding {
  /** The model's output for one sequence, [D, P] in row-major order. */
  readonly embedding: Float32Array;
}

export type EmbeddedSequence = SequenceLabel & HasEmbedding;

export interface DistanceOptions {
  /** P: the distance between two embeddings is the mean of the Euclidean distances between their parts. */
  readonly partCount: number;
  readonly device?: Device;
}

const MAX_BUFFERED_DISTANCES = 2 ** 25;
const MAX_PROBE_BATCH_SIZE = 512;

function fillDistanceRowsReference(
  rows: readonly Float32Array[],
  probeEmbeddings: readonly Float32Array[],
  galleryEmbeddings: readonly Float32Array[],
  partCount: number,
): void {
  for (const [galleryIndex, galleryEmbedding] of galleryEmbeddings.entries()) {
    for (const [probeIndex, probeEmbedding] of probeEmbeddings.entries()) {
      const distance = computeMeanPartDistance(probeEmbedding, galleryEmbedding, partCount);
      rows[probeIndex][galleryIndex] = Number.isNaN(distance) ? Infinity : distance;
    }
  }
}

/** libtorch computes the same distances faster, but a process that runs an ONNX model does not load it. */
const fillDistanceRows = process.env.LISSOM_BRIDGE
  ? (await import("./tensor-distances.js")).fillDistanceRows
  : fillDistanceRowsReference;

/**
 * Maps each probe and its distances to the gallery through `callback`.
 * The callback must not retain `distances`, because the buffer is reused.
 */
export function mapProbeDistances<Sequence extends HasEmbedding, Result>(
  { probes, gallery }: ProbeGallerySplit<Sequence>,
  { partCount, device }: DistanceOptions,
  callback: (probe: Sequence, distances: Float32Array) => Result,
): Result[] {
  const batchSize = clamp(Math.floor(MAX_BUFFERED_DISTANCES / gallery.length), 1, MAX_PROBE_BATCH_SIZE);
  const rows = probes.slice(0, batchSize).map(() => new Float32Array(gallery.length));
  const galleryEmbeddings = gallery.map(({ embedding }) => embedding);
  return chunk(probes, batchSize).flatMap((probeBatch) => {
    const probeEmbeddings = probeBatch.map(({ embedding }) => embedding);
    fillDistanceRows(rows, probeEmbeddings, galleryEmbeddings, partCount, device);
    return probeBatch.map((probe, probeIndex) => callback(probe, rows[probeIndex]));
  });
}
