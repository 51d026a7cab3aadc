// Names the images of a prelabelled dataset. `findImageSourceName` recovers the video from each name, also after an
// annotation tool's export, so that automatic splits keep the frames of one video together.

import { dirname, parse } from "node:path";
import { findImageSourceName } from "../../../data/source-names.js";
import { parseSplitName } from "../../../data/splits.js";
import type { Candidate } from "./candidates.js";

/** Leaves room for a suffix within the usual limit of 255 bytes. */
const MAX_STEM_BYTES = 200;

/** Truncates `name`, and replaces the characters that Windows or an annotation file's path would not accept. */
function toPortableStem(name: string): string {
  const stem = name.normalize().replace(/[\p{Cc}\\:*?"<>|]|^\./gu, "_");
  return stem.slice(0, new TextEncoder().encodeInto(stem, new Uint8Array(MAX_STEM_BYTES)).read);
}

/** Returns the first `createName(0)`, `createName(1)`… that `usedNames` lacks in any letter case, and adds it. */
function reserveName(usedNames: Set<string>, createName: (attempt: number) => string): string {
  let attempt = 0;
  while (usedNames.has(createName(attempt).toLowerCase())) attempt++;
  usedNames.add(createName(attempt).toLowerCase());
  return createName(attempt);
}

const appendAttempt = (stem: string, attempt: number): string => (attempt > 0 ? `${stem}-${attempt + 1}` : stem);

/** Returns a unique JPEG file name for each of `frames`: VIDEO_frame_000123.jpg, or a still image's own name. */
export function createFileNames(frames: readonly Pick<Candidate, "input" | "frame">[]): string[] {
  const usedPrefixes = new Set<string>();
  const prefixesBySource = new Map<string, string>();
  const usedStems = new Set<string>();

  function createFrameStem(sourceKey: string, videoName: string, frame: number): string {
    // A prefix such as "test" would be read as a split, and not as a video.
    const stem = toPortableStem(parseSplitName(videoName) ? `${videoName}_video` : videoName);
    const prefix = prefixesBySource.getOrInsertComputed(sourceKey, () =>
      reserveName(usedPrefixes, (attempt) => appendAttempt(stem, attempt)),
    );
    return reserveName(usedStems, (attempt) => `${prefix}_frame_${String(frame + attempt).padStart(6, "0")}`);
  }

  function createStem(input: string, frame?: number): string {
    const { name } = parse(input);
    if (frame !== undefined) return createFrameStem(input, name, frame);
    const source = findImageSourceName(input);
    if (!source) return reserveName(usedStems, (attempt) => appendAttempt(toPortableStem(name), attempt));
    return createFrameStem(`${dirname(input)}\0${source}`, source, Number(/\d{1,9}$/.exec(name)?.[0] ?? 0));
  }

  return frames.map(({ input, frame }) => `${createStem(input, frame)}.jpg`);
}
