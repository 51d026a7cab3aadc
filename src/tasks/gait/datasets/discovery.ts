import { dirname, join, parse } from "node:path";
import { partition } from "es-toolkit";
import { compareNatural } from "../../../core/collections.js";
import { UserError } from "../../../core/errors.js";
import type { JobEventListener } from "../../../core/events.js";
import { mapWithConcurrency } from "../../../data/prefetch.js";
import { logSkippedFiles } from "../../../data/skipped-files.js";
import {
  assertNoArchives,
  assertNotArchive,
  isDirectory,
  isPossibleDataFile,
  readDirectory,
} from "../../../formats/directories.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { hasSilhouetteKeyword, isPickleName, isSequenceFileName, selectSilhouetteFileNames } from "./files.js";

const SEQUENCE_FORMAT_HINT = "A gait sequence must be a directory of silhouette images, or a .pkl file of silhouettes.";

/** A directory that directly contains silhouette files. */
interface SilhouetteDirectory {
  readonly path: string;
  /** The names of the silhouette files that are .pkl files. */
  readonly pickleNames: readonly string[];
}

/**
 * Lists the deepest directories that contain silhouettes, so that a preview image or an index file at a higher level
 * is not mistaken for a sequence. Appends the path of every file that belongs to no sequence to `otherPaths`.
 */
async function listSilhouetteDirectories(directory: string, otherPaths: string[]): Promise<SilhouetteDirectory[]> {
  const { files, subdirectories } = await readDirectory(directory);
  // Concurrency is bounded because the directory listings of a large dataset do not fit in memory together.
  const descendants = (
    await mapWithConcurrency(subdirectories, (name) => listSilhouetteDirectories(join(directory, name), otherPaths))
  ).flat();
  const silhouetteNames = descendants.length > 0 ? [] : selectSilhouetteFileNames(files);
  for (const name of files) {
    if (silhouetteNames.length === 0 || !isSequenceFileName(name)) otherPaths.push(join(directory, name));
  }
  if (descendants.length > 0) return descendants;
  return silhouetteNames.length > 0 ? [{ path: directory, pickleNames: silhouetteNames.filter(isPickleName) }] : [];
}

function listSequencePaths(directories: readonly SilhouetteDirectory[]): string[] {
  // If any directory stores several sequences as .pkl files, a single .pkl file in another is also a sequence by itself.
  const hasFilePerSequence = directories.some(({ pickleNames }) => pickleNames.length > 1);
  return directories.flatMap(({ path, pickleNames }) => {
    const areFilesSequences =
      pickleNames.length > 1 || (hasFilePerSequence && pickleNames.some((name) => !hasSilhouetteKeyword(name)));
    return areFilesSequences ? pickleNames.map((name) => join(path, name)) : path;
  });
}

/** Whether a sequence was extracted from the video: the video is in its directory, or has its base name. */
function isSourceVideo(videoPath: string, sequencePaths: ReadonlySet<string>): boolean {
  const stemPath = join(dirname(videoPath), parse(videoPath).name);
  return [dirname(videoPath), stemPath, `${stemPath}.pkl`].some((path) => sequencePaths.has(path));
}

export interface DiscoveredPaths {
  /** Silhouette sequences, as directories or single .pkl files. */
  readonly sequencePaths: string[];
  /** Videos that are not the source of a silhouette sequence. */
  readonly videoPaths: string[];
}

/** Lists the sequences and videos at or under `path`, in natural order, without opening any file. Other files are reported to `notify`. */
export async function discoverSequences(path: string, notify: JobEventListener = () => {}): Promise<DiscoveredPaths> {
  if (!(await isDirectory(path))) {
    return { sequencePaths: [path].filter(isPickleName), videoPaths: [path].filter(isVideoPath) };
  }
  const otherPaths: string[] = [];
  const sequencePaths = listSequencePaths(await listSilhouetteDirectories(path, otherPaths)).sort(compareNatural);
  const [videoPaths, skippedPaths] = partition(otherPaths, isVideoPath);
  logSkippedFiles(
    path,
    skippedPaths.filter(isPossibleDataFile).sort(compareNatural),
    "a sequence is a directory of silhouette images or a .pkl file",
    notify,
  );
  const normalizedPaths = new Set(sequencePaths.map((sequencePath) => join(sequencePath, ".")));
  return {
    sequencePaths,
    videoPaths: videoPaths.filter((videoPath) => !isSourceVideo(videoPath, normalizedPaths)).sort(compareNatural),
  };
}

/** Throws the most specific error for a `path` that contains no sequences. */
export async function throwNoSequencesFound(path: string): Promise<never> {
  if (!(await isDirectory(path))) {
    assertNotArchive(path);
    throw new UserError(`${path}: this file is not a gait sequence. ${SEQUENCE_FORMAT_HINT}`);
  }
  await assertNoArchives(path, "gait sequences");
  throw new UserError(`${path}: found no gait sequences. ${SEQUENCE_FORMAT_HINT}`);
}
