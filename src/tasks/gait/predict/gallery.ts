import { constants, existsSync } from "node:fs";
import { access, mkdir, realpath } from "node:fs/promises";
import { dirname } from "node:path";
import lockfile from "proper-lockfile";
import * as z from "zod";
import { formatSuggestion, rethrowAsUserError, toUserError, UserError } from "../../../core/errors.js";
import { sum } from "../../../core/math.js";
import { createFloat32Array, getByteView, type NdArray, stackArrays } from "../../../core/ndarray.js";
import { removePartialFile } from "../../../formats/files.js";
import { fingerprint } from "../../../formats/fingerprint.js";
import { VersionedFileFormat } from "../../../formats/safetensors.js";
import {
  assertEmbeddingComparable,
  assertGalleryOwner,
  createGalleryContents,
  createGalleryIndex,
  type GalleryContents,
  type GalleryEntry,
  type GalleryIndex,
  type GalleryOwner,
  groupEntriesByPerson,
} from "../../../runtime/gait/gallery.js";

export interface GallerySummary {
  /** The enrolled subjects in natural order, each with its number of sequences. */
  readonly people: readonly { readonly person: string; readonly walks: number }[];
  /** The total number of enrolled sequences. */
  readonly walks: number;
}

const galleryHeaderSchema = z.object({
  owner: z.object({ fingerprint: z.string(), parts: z.int().positive() }),
  walks: z.array(z.object({ person: z.string(), source: z.string() })),
});

/** Embeddings are biometric data, so only the file's owner may read a gallery. */
const GALLERY_FILE_MODE = 0o600;
const GALLERY_FORMAT = new VersionedFileFormat("gallery", galleryHeaderSchema, GALLERY_FILE_MODE);
/** The embeddings and the header together must stay below 2 GiB, the largest file that can be read. */
const MAX_EMBEDDING_BYTES = 2e9;
/** Retries every 100 ms for 60 s. */
const LOCK_RETRY_OPTIONS = { retries: 600, minTimeout: 100, maxTimeout: 100 };
/** The lock of a killed process expires after this time. */
const LOCK_STALE_MS = 10_000;

export async function readGallery(path: string): Promise<GalleryContents> {
  const file = await GALLERY_FORMAT.read(path);
  return createGalleryContents(path, file?.header, file?.tensors.embeddings);
}

function writeGallery(path: string, { owner, entries }: GalleryContents): Promise<void> {
  if (sum(entries.map(({ embedding }) => embedding.byteLength)) > MAX_EMBEDDING_BYTES) {
    throw new UserError(
      `${path}: a gallery can store at most ${MAX_EMBEDDING_BYTES / 1e9} GB of embeddings. Enroll into another gallery file.`,
    );
  }
  const rows = entries.map(({ embedding: data }): NdArray => ({ dtype: "float32", shape: [data.length], data }));
  const embeddings = rows.length > 0 ? stackArrays(rows) : createFloat32Array([]);
  const walks = entries.map(({ person, source }) => ({ person, source }));
  return GALLERY_FORMAT.write(path, { owner, walks }, { embeddings });
}

/** Acquires the gallery's inter-process lock. Disposing of the result releases it. */
async function acquireLock(path: string): Promise<AsyncDisposable> {
  try {
    // Without this check, a missing or read-only directory would be retried until the timeout.
    await access(dirname(path), constants.W_OK);
    const releaseLock = await lockfile.lock(path, {
      realpath: false,
      stale: LOCK_STALE_MS,
      retries: LOCK_RETRY_OPTIONS,
    });
    return { [Symbol.asyncDispose]: () => releaseLock() };
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "ELOCKED") throw toUserError(error);
    throw new UserError(
      `${path}: timed out after 60 s waiting for another process to unlock the gallery. Try again later.`,
    );
  }
}

/** Replaces a gallery with the result of `update`, under a lock. `current` is undefined if the file does not exist. */
export async function updateGallery(
  path: string,
  update: (current?: GalleryContents) => GalleryContents,
): Promise<GalleryContents> {
  // Replacing a symbolic link would leave the previous contents in its target.
  const targetPath = await realpath(path).catch(() => path);
  await using _lock = await acquireLock(targetPath);
  const current = existsSync(targetPath) ? await readGallery(path) : undefined;
  // This precedes `update`, which may throw: the request may be to remove a subject whose enrollment was interrupted.
  await removePartialFile(targetPath);
  const updated = update(current);
  await writeGallery(targetPath, updated);
  return updated;
}

/** Converts to Unicode NFC, because an accented letter may be decomposed (NFD) in a directory name. */
const normalizeSubjectId = (subjectId: string): string => subjectId.normalize();

function summarizeContents({ entries }: GalleryContents): GallerySummary {
  return {
    people: groupEntriesByPerson(entries).map(([person, subjectEntries]) => ({ person, walks: subjectEntries.length })),
    walks: entries.length,
  };
}

/** Keeps the first of each group of entries with identical embeddings. Throws if a group has different subjects. */
function deduplicateEntries(entries: readonly GalleryEntry[]): GalleryEntry[] {
  const entriesByDigest = Map.groupBy(entries, ({ embedding }) =>
    fingerprint([getByteView(createFloat32Array(embedding))]),
  );
  return [...entriesByDigest.values()].map(([first, ...duplicates]) => {
    const conflict = duplicates.find(({ person }) => person !== first.person);
    if (!conflict) return first;
    throw new UserError(
      `${conflict.source}: this sequence is already enrolled as "${first.person}", so it cannot be enrolled as "${conflict.person}".`,
    );
  });
}

/** Adds `entries` to the gallery at `path`, which is created if necessary. Skips sequences that are already enrolled. */
export async function enrollSequences(
  path: string,
  owner: GalleryOwner,
  entries: readonly GalleryEntry[],
): Promise<GallerySummary> {
  const unnamedEntry = entries.find(({ person }) => person.trim() === "");
  if (unnamedEntry)
    throw new UserError(`${unnamedEntry.source}: the subject name is empty. Provide a name to enroll under.`);
  await mkdir(dirname(path), { recursive: true }).catch(rethrowAsUserError);
  const updated = await updateGallery(path, (current = { owner, entries: [] }) => {
    assertGalleryOwner(path, current, owner);
    const newEntries = entries.map((entry) => ({ ...entry, person: normalizeSubjectId(entry.person) }));
    const allEntries = [...current.entries, ...newEntries];
    for (const { embedding, source } of entries) assertEmbeddingComparable(embedding, allEntries, source);
    return { owner, entries: deduplicateEntries(allEntries) };
  });
  return summarizeContents(updated);
}

export async function removeSubject(path: string, subjectId: string): Promise<GallerySummary> {
  const updated = await updateGallery(path, (current) => {
    if (!current) throw new UserError(`${path}: no such gallery file. Check the path.`);
    const entries = current.entries.filter(({ person }) => person !== normalizeSubjectId(subjectId));
    if (entries.length < current.entries.length) return { ...current, entries };
    const enrolledIds = groupEntriesByPerson(entries).map(([enrolledId]) => enrolledId);
    const hint = enrolledIds.length > 0 ? formatSuggestion(subjectId, enrolledIds) : "The gallery is empty.";
    throw new UserError(`${path}: the subject "${subjectId}" is not enrolled. ${hint}`);
  });
  return summarizeContents(updated);
}

export async function summarizeGallery(path: string): Promise<GallerySummary> {
  return summarizeContents(await readGallery(path));
}

/** Loads a gallery for searching. Throws unless its embeddings are from the model with `owner.fingerprint`. */
export async function loadGallery(path: string, owner: Pick<GalleryOwner, "fingerprint">): Promise<GalleryIndex> {
  const contents = await readGallery(path);
  assertGalleryOwner(path, contents, owner);
  return createGalleryIndex(contents.entries, contents.owner.parts);
}
