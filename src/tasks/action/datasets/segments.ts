import { formatTruncatedList, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import { computeFrameCacheKey } from "../../../data/frame-cache.js";
import { mapWithConcurrency } from "../../../data/prefetch.js";
import { isVideoPath, probeVideo } from "../../../media/video-probe.js";
import { getOrComputeCached } from "../../../platform/disk-cache.js";
import { ensureFfmpeg } from "../../../platform/install/ffmpeg.js";
import type { ActionDatasetOptions, AnnotationEntry } from "./dataset.js";

/** Annotated times are often rounded to whole seconds, so a gap or an overrun up to this length is ignored. */
const TIME_TOLERANCE_SECONDS = 1;

type Segment = AnnotationEntry & { readonly start: number; readonly end: number };

const isSegment = (entry: AnnotationEntry): entry is Segment => entry.start !== undefined;

/** Returns the video's duration in seconds, or undefined if it is unreadable, which dataset validation reports later. */
async function probeDuration({ path, location, exists }: Segment): Promise<number | undefined> {
  if (!exists) return undefined;
  if (!isVideoPath(path)) {
    throw new UserError(`${location}: ${path} is not a video, so it cannot have a start and end. Leave both empty.`);
  }
  try {
    const cacheKey = await computeFrameCacheKey([path], "seconds");
    return await getOrComputeCached("frames", cacheKey, async () => (await probeVideo(path)).durationSeconds);
  } catch (error) {
    const isUnreadableVideo = error instanceof UserError && error.message.startsWith(path);
    if (!isUnreadableVideo) throw error;
  }
}

/** Returns the entries of the split that `eval` uses: test, or else validation, or else all. */
function selectEvalEntries(entries: readonly AnnotationEntry[]): readonly AnnotationEntry[] {
  const entriesBySplit = Map.groupBy(entries, ({ split }) => split);
  return entriesBySplit.get("test") ?? entriesBySplit.get("validation") ?? entries;
}

/** Returns the result of `probeDuration` for each video that has `segments`, by path. */
async function probeDurations(
  segments: readonly Segment[],
  notify: JobEventListener,
): Promise<Map<string, number | undefined>> {
  await ensureFfmpeg(notify);
  const firstSegments = [...Map.groupBy(segments, ({ path }) => path).values()].map(([first]) => first);
  const durations = await mapWithConcurrency(firstSegments, probeDuration, {
    prefetchCount: 64,
    progress: { label: "Probing videos", notify },
  });
  return new Map(firstSegments.map(({ path }, index) => [path, durations[index]]));
}

function clampSegment(segment: Segment, durationSeconds: number): Segment {
  const { location, path, start, end } = segment;
  if (start < durationSeconds) return { ...segment, end: Math.min(end, durationSeconds) };
  const problem = `start is ${start} s, but the duration of ${path} is ${durationSeconds.toFixed(1)} s`;
  throw new UserError(`${location}: ${problem}. Times must be in seconds or h:mm:ss, not in frames.`);
}

/** Returns whether a video is no longer than its only excerpt, and so is already cut to it. */
function isTrimmedExcerpt(segments: readonly Segment[], durationSeconds: number): boolean {
  const [{ isExcerpt, start, end }] = segments;
  return Boolean(isExcerpt) && segments.length === 1 && durationSeconds <= end - start + TIME_TOLERANCE_SECONDS;
}

/** Creates a segment for each gap. It inherits the split and person of the preceding segment, or else of the first. */
function createGapSegments(segments: readonly Segment[], durationSeconds: number, label: string): Segment[] {
  const sortedSegments = segments.toSorted((a, b) => a.start - b.start);
  const endSentinel = { ...sortedSegments[0], start: durationSeconds, end: durationSeconds };
  const gaps: Segment[] = [];
  let previous = { ...sortedSegments[0], end: 0 };
  for (const next of [...sortedSegments, endSentinel]) {
    if (next.start > previous.end + TIME_TOLERANCE_SECONDS) {
      gaps.push({ ...previous, start: previous.end, end: next.start, label });
    }
    if (next.end > previous.end) previous = next;
  }
  return gaps;
}

/** Clamps segments to the durations of their videos, and adds the gaps between them with `backgroundClass`. */
export async function resolveSegments(
  entries: readonly AnnotationEntry[],
  backgroundClass: string | null,
  { evalSplitOnly, notify }: ActionDatasetOptions,
): Promise<AnnotationEntry[]> {
  const usedEntries = evalSplitOnly ? selectEvalEntries(entries) : entries;
  const durations = await probeDurations(usedEntries.filter(isSegment), notify);
  const overrunLocations: string[] = [];
  const resolvedEntries = [...Map.groupBy(entries, ({ path }) => path)].flatMap(([path, videoEntries]) => {
    const durationSeconds = durations.get(path);
    if (durationSeconds === undefined) return videoEntries;
    const segments = videoEntries.filter(isSegment);
    if (isTrimmedExcerpt(segments, durationSeconds)) return { ...segments[0], start: undefined, end: undefined };
    for (const { end, location } of segments) {
      if (end > durationSeconds + TIME_TOLERANCE_SECONDS) overrunLocations.push(location);
    }
    const clampedEntries = videoEntries.map((entry) =>
      isSegment(entry) ? clampSegment(entry, durationSeconds) : entry,
    );
    // A video that is also listed whole has no gaps.
    const hasGaps = segments.length === videoEntries.length && !segments[0].isExcerpt;
    if (backgroundClass === null || !hasGaps) return clampedEntries;
    return [...clampedEntries, ...createGapSegments(segments, durationSeconds, backgroundClass)];
  });
  if (overrunLocations.length > 0) {
    notify(createNoteEvent(`Truncated segments that end after their video: ${formatTruncatedList(overrunLocations)}.`));
  }
  return resolvedEntries;
}
