// Selects the files of one sequence by name, and reads frames from .pkl files.

import { dirname, join, resolve } from "node:path";
import { deserialize, serialize } from "node:v8";
import { gunzipSync, gzipSync } from "node:zlib";
import { compareNatural } from "../../../core/collections.js";
import { UserError } from "../../../core/errors.js";
import { formatShape, type NdArray, unstackArray } from "../../../core/ndarray.js";
import { toFloat64 } from "../../../formats/arrays.js";
import { readDirectory } from "../../../formats/directories.js";
import { fingerprint } from "../../../formats/fingerprint.js";
import { hasLegacyFileRules } from "../../../formats/legacy-files.js";
import { readPickle } from "../../../formats/pickle.js";
import { isNdArray } from "../../../formats/pickle-values.js";
import { isImagePath } from "../../../media/images.js";
import { CacheEntryWriter, getFileSignature, readCacheEntry } from "../../../platform/disk-cache.js";

const ALIGNED_SILHOUETTE_PATTERN = /aligned[-_]sil|sils?[-_]aligned/i;
const SILHOUETTE_PATTERN = /(?<![a-z])sil(houette)?s?(?![a-z])/i;
const HEATMAP_PATTERN = /heatmap/i;
const KEYPOINT_PATTERN = /(?<![a-z])(keypoint|pose)s?(?![a-z])/i;
/** GREW stores a sequence's gait energy image beside its frames. */
const ENERGY_IMAGE_PATTERN = /_gei\.png$/;
const FREEGAIT_SILHOUETTE_FILE = "image.pkl";
const FREEGAIT_LIDAR_FILE = "lidar.pkl";

/** The paths of the files that store one sequence. */
interface SequenceFiles {
  /** Images in temporal order, or one .pkl file. */
  readonly silhouettes: readonly string[];
  /** A file of heatmaps or keypoints. */
  readonly skeletons?: string;
}

export function isPickleName(name: string): boolean {
  return /\.pkl$/i.test(name);
}

/** Whether a file name states its modality, as "1_sil.pkl" does. Such a file belongs to its directory's sequence. */
export function hasSilhouetteKeyword(name: string): boolean {
  return SILHOUETTE_PATTERN.test(name);
}

/** Selects the silhouette files of one directory. OpenGait stores other modalities in the same directory. */
export function selectSilhouetteFileNames(names: readonly string[]): string[] {
  const pickleNames = names.filter(
    (name) => isPickleName(name) && !HEATMAP_PATTERN.test(name) && !KEYPOINT_PATTERN.test(name),
  );
  const candidatesByPriority = [
    pickleNames.filter((name) => ALIGNED_SILHOUETTE_PATTERN.test(name)),
    pickleNames.filter(hasSilhouetteKeyword),
    names.filter((name) => isImagePath(name) && (hasLegacyFileRules() || !ENERGY_IMAGE_PATTERN.test(name))),
    pickleNames.includes(FREEGAIT_LIDAR_FILE) ? pickleNames.filter((name) => name === FREEGAIT_SILHOUETTE_FILE) : [],
    pickleNames,
  ];
  return candidatesByPriority.find((candidates) => candidates.length > 0) ?? [];
}

function isKeypointsJsonName(name: string): boolean {
  return name.toLowerCase() === "keypoints.json";
}

/** Whether a file in a sequence directory stores frames of any modality. */
export function isSequenceFileName(name: string): boolean {
  return isImagePath(name) || isPickleName(name) || isKeypointsJsonName(name);
}

function findSkeletonFileName(names: readonly string[], silhouetteNames: readonly string[]): string | undefined {
  const pickleNames = names.filter((name) => isPickleName(name) && !silhouetteNames.includes(name));
  return (
    pickleNames.find((name) => HEATMAP_PATTERN.test(name)) ??
    names.find(isKeypointsJsonName) ??
    pickleNames.find((name) => KEYPOINT_PATTERN.test(name)) ??
    (pickleNames.length === 1 ? pickleNames[0] : undefined)
  );
}

export async function resolveSequenceFiles(sequencePath: string): Promise<SequenceFiles> {
  if (isPickleName(sequencePath)) return { silhouettes: [sequencePath] };
  const names = (await readDirectory(sequencePath)).files.sort(compareNatural);
  const silhouetteNames = selectSilhouetteFileNames(names);
  if (silhouetteNames.length === 0 || silhouetteNames.filter(isPickleName).length > 1) {
    throw new UserError(
      `${sequencePath}: a sequence directory must contain silhouette images or exactly one .pkl file of silhouettes.`,
    );
  }
  const skeletonName = findSkeletonFileName(names, silhouetteNames);
  return {
    silhouettes: silhouetteNames.map((name) => join(sequencePath, name)),
    skeletons: skeletonName && join(sequencePath, skeletonName),
  };
}

/** Reads the frames of a .pkl file that contains a NumPy array with time as its first axis, or a list of arrays. */
export async function readPickledFrames(path: string): Promise<NdArray[]> {
  const value = await readPickle(path);
  if (isNdArray(value) && value.shape.length > 0) return unstackArray(value);
  if (Array.isArray(value) && value.every(isNdArray)) return value;
  throw new UserError(
    `${path}: expected a NumPy array of frames, or a list of arrays. Pickle the array as the top-level object.`,
  );
}

/** Creates the error for `frames`, read from `path`, that do not have the `expected` shape. */
export function createShapeError(path: string, frames: readonly NdArray[], expected: string): UserError {
  const actualShape = formatShape([frames.length, ...frames[0].shape]);
  return new UserError(`${path}: the array has shape ${actualShape}, but expected ${expected}.`);
}

/** Converts a frame to uint8. Another dtype is scaled by 255 if no value exceeds 1, and is otherwise only clamped. */
export function toGrayBytes(frame: NdArray): Uint8Array {
  if (frame.data instanceof Uint8Array) return frame.data;
  const values = toFloat64(frame);
  const scale = values.some((value) => value > 1) ? 1 : 255;
  return new Uint8Array(new Uint8ClampedArray(values.map((value) => scale * value)).buffer);
}

/** Increment this when silhouette alignment or skeleton map rendering changes, to invalidate existing entries. */
const CACHE_VERSION = 1;

/** The serialized content of a cache entry. */
interface FrameCacheEntry<Frames> {
  /** A fingerprint of the cache version and of the signature of each source file. */
  readonly stamp: string;
  readonly frames: Frames;
}

/**
 * Returns the frames of `sourcePaths` from the disk cache if no source file has changed, else from `computeFrames`.
 * An entry is written only if `shouldCache`, so that identification leaves no copy of a subject's biometric data.
 * `keySuffix` distinguishes the entries of one sequence.
 */
export async function getOrComputeFrames<Frames>(
  sourcePaths: readonly string[],
  shouldCache: boolean,
  computeFrames: () => Promise<Frames>,
  keySuffix = "",
): Promise<Frames> {
  const key = fingerprint([resolve(sourcePaths.length === 1 ? sourcePaths[0] : dirname(sourcePaths[0])) + keySuffix]);
  const stamp = fingerprint([`${CACHE_VERSION}\n`, ...sourcePaths.map(getFileSignature)]);
  const entry = await readCacheEntry<FrameCacheEntry<Frames>>("gait", key, async (file) =>
    deserialize(gunzipSync(await file.readFile())),
  );
  if (entry?.stamp === stamp) return entry.frames;
  const frames = await computeFrames();
  if (shouldCache) {
    const writer = new CacheEntryWriter("gait", key);
    // Silhouettes have a high gzip compression ratio, and gzip's checksum detects a corrupt entry.
    await writer.append(gzipSync(serialize({ stamp, frames }), { level: 1 }));
    await writer.commit();
  }
  return frames;
}
