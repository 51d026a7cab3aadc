import { compareNatural } from "../../core/collections.js";
import { UserError } from "../../core/errors.js";
import { createFileMetadata, parseFileHeader } from "../../core/file-metadata.js";
import { mean, range } from "../../core/math.js";
import { countElements, type NdArray, unstackArray } from "../../core/ndarray.js";
import type { NamedFile } from "../session.js";

/** The model that computed a gallery's embeddings. Embeddings of different models are not comparable. */
export interface GalleryOwner {
  readonly fingerprint: string;
  /** The number of body parts, P. */
  readonly parts: number;
}

export interface GalleryEntry {
  readonly person: string;
  /** The path or name of the enrolled sequence. */
  readonly source: string;
  /** The embedding, flattened from [D, P]. */
  readonly embedding: Float32Array;
}

export interface GalleryContents {
  readonly owner: GalleryOwner;
  readonly entries: readonly GalleryEntry[];
}

/** The JSON header of a gallery file. `walks` describes each row of the embeddings tensor. */
interface GalleryHeader {
  readonly owner: GalleryOwner;
  readonly walks: readonly Omit<GalleryEntry, "embedding">[];
}

export interface GalleryCandidate {
  readonly person: string;
  /** The distance from the probe to this person's nearest enrolled sequence. */
  readonly distance: number;
}

export interface GalleryIndex {
  /** Returns the `top` people nearest to `embedding`, in ascending order of distance. */
  rank(embedding: Float32Array, top: number): GalleryCandidate[];
}

export interface Identity {
  /** The nearest person, or null (unknown) if their distance exceeds the threshold. */
  readonly person: string | null;
  /** The candidates, in ascending order of distance. */
  readonly candidates: readonly GalleryCandidate[];
}

/** Computes the Euclidean distance between two [D, P] embeddings for each part, and averages over the parts. */
export function computeMeanPartDistance(a: Float32Array, b: Float32Array, partCount: number): number {
  const distances = new Array<number>(partCount);
  for (let part = 0; part < partCount; part++) {
    let squaredDistance = 0;
    for (let i = part; i < a.length; i += partCount) squaredDistance += (a[i] - b[i]) * (a[i] - b[i]);
    distances[part] = Math.sqrt(squaredDistance);
  }
  return mean(distances);
}

/** Transposes a model's flat [D, P] embedding to P vectors of length D. */
export function toPartVectors(embedding: Float32Array, partCount: number): number[][] {
  return range(partCount).map((part) =>
    range(embedding.length / partCount).map((d) => embedding[d * partCount + part]),
  );
}

/** Transposes P vectors of length D to a flat [D, P] embedding. */
export function fromPartVectors(vectors: readonly (readonly number[])[]): Float32Array {
  const embedding = new Float32Array(vectors.length * vectors[0].length);
  return embedding.map((_, i) => vectors[i % vectors.length][Math.floor(i / vectors.length)]);
}

function createNotGalleryError(path: string): UserError {
  return new UserError(`${path}: this is not a gallery. Choose another path.`);
}

/** Validates and combines the header and the embeddings tensor of the gallery file at `path`. */
export function createGalleryContents(path: string, header?: GalleryHeader, embeddings?: NdArray): GalleryContents {
  if (!header) throw createNotGalleryError(path);
  const { owner, walks: sequences } = header;
  if (embeddings?.dtype !== "float32" || embeddings.shape[0] !== sequences.length) {
    throw new UserError(`${path}: the gallery is corrupt. Enroll all people again in a new file.`);
  }
  const rows = unstackArray(embeddings as NdArray<Float32Array>);
  return { owner, entries: sequences.map((sequence, index) => ({ ...sequence, embedding: rows[index].data })) };
}

/**
 * Parses a gallery, which is a safetensors file with one tensor. The general safetensors reader is not used, because it
 * requires Node and a schema validator that is too large for the browser bundle.
 */
export function parseGallery({ name, bytes }: NamedFile): GalleryContents {
  try {
    const dataOffset = 8 + new DataView(bytes.buffer, bytes.byteOffset).getUint32(0, true);
    const { __metadata__: metadata, embeddings } = JSON.parse(new TextDecoder().decode(bytes.subarray(8, dataOffset)));
    const header = parseFileHeader(metadata, "gallery", name) as GalleryHeader | undefined;
    const tensorBytes = new Uint8Array(bytes.subarray(dataOffset));
    const { shape } = embeddings;
    if (tensorBytes.length !== 4 * countElements(shape)) return createGalleryContents(name, header, undefined);
    return createGalleryContents(name, header, { dtype: "float32", shape, data: new Float32Array(tensorBytes.buffer) });
  } catch (error) {
    throw error instanceof UserError ? error : createNotGalleryError(name);
  }
}

/** The inverse of `parseGallery`. */
export function encodeGallery({ owner, entries }: GalleryContents): Uint8Array<ArrayBuffer> {
  const walks = entries.map(({ person, source }) => ({ person, source }));
  const shape = entries.length > 0 ? [entries.length, entries[0].embedding.length] : [0];
  const dataByteCount = 4 * countElements(shape);
  const json = new TextEncoder().encode(
    JSON.stringify({
      __metadata__: createFileMetadata("gallery", { owner, walks } satisfies GalleryHeader),
      embeddings: { dtype: "F32", shape, data_offsets: [0, dataByteCount] },
    }),
  );
  // The format pads the header with spaces, to align the data.
  const dataOffset = 8 + 8 * Math.ceil(json.length / 8);
  const bytes = new Uint8Array(dataOffset + dataByteCount).fill(" ".charCodeAt(0), 8, dataOffset);
  new DataView(bytes.buffer).setUint32(0, dataOffset - 8, true);
  bytes.set(json, 8);
  const rows = new Float32Array(bytes.buffer, dataOffset);
  for (const [index, { embedding }] of entries.entries()) rows.set(embedding, index * embedding.length);
  return bytes;
}

export function groupEntriesByPerson(entries: readonly GalleryEntry[]): [string, GalleryEntry[]][] {
  return [...Map.groupBy(entries, ({ person }) => person)].sort(([a], [b]) => compareNatural(a, b));
}

export function assertGalleryOwner(
  path: string,
  { owner }: GalleryContents,
  model: Pick<GalleryOwner, "fingerprint">,
): void {
  if (owner.fingerprint === model.fingerprint) return;
  throw new UserError(`${path}: another model made this gallery. Use that model, or enroll again in a new file.`);
}

/** Rejects an embedding that has the wrong length or is not finite, since it would invalidate every ranking. */
export function assertEmbeddingComparable(
  embedding: Float32Array,
  entries: readonly GalleryEntry[],
  sourceName: string,
): void {
  const expectedLength = entries[0]?.embedding.length ?? embedding.length;
  if (embedding.length !== expectedLength) {
    throw new UserError(
      `${sourceName}: its embedding has ${embedding.length} values, but the gallery's embeddings have ${expectedLength}.`,
    );
  }
  if (!embedding.every(Number.isFinite)) {
    throw new UserError(`${sourceName}: its embedding is not finite. Check the model.`);
  }
}

export function createGalleryIndex(entries: readonly GalleryEntry[], partCount: number): GalleryIndex {
  const entriesByPerson = groupEntriesByPerson(entries);
  return {
    rank(probe, top) {
      assertEmbeddingComparable(probe, entries, "The probe sequence");
      const computeEntryDistance = (entry: GalleryEntry): number =>
        computeMeanPartDistance(probe, entry.embedding, partCount);
      return entriesByPerson
        .map(([person, personEntries]) => ({ person, distance: Math.min(...personEntries.map(computeEntryDistance)) }))
        .sort((a, b) => a.distance - b.distance)
        .slice(0, top);
    },
  };
}

/** Accepts the nearest candidate if its distance is at most `threshold`. A null `threshold` disables rejection. */
export function resolveIdentity(candidates: readonly GalleryCandidate[], threshold: number | null): Identity {
  const isAccepted = candidates.length > 0 && (threshold === null || candidates[0].distance <= threshold);
  return { person: isAccepted ? candidates[0].person : null, candidates };
}
