import { statSync } from "node:fs";
import { availableParallelism } from "node:os";
import { text as readStreamText } from "node:stream/consumers";
import pLimit from "p-limit";
import {
  createInputArguments,
  createUnreadableVideoError,
  NO_VIDEO_STREAM_MESSAGE,
  parseFailureReason,
  spawnFfmpeg,
} from "./ffmpeg.js";

interface VideoTiming {
  readonly durationSeconds: number;
  readonly frameRate: number;
}

interface StreamReport {
  readonly streams: readonly { avg_frame_rate: string; r_frame_rate: string; duration?: string }[];
}

// This limit is separate from the decoders' limit, so that code that holds a decoder slot can probe without deadlock.
const limitProbes = pLimit(availableParallelism());

export function isVideoPath(path: string): boolean {
  return /\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|m2?ts|wmv|flv|ogv|3gp|mxf)$/i.test(path);
}

/** Unlike `isVideoPath`, this excludes a frame directory that is named after its video. */
export function isVideoFile(path: string): boolean {
  return isVideoPath(path) && !statSync(path, { throwIfNoEntry: false })?.isDirectory();
}

/** Returns ffprobe's JSON output for the `entries` of a file and its first video stream. */
export function runFfprobe<Report>(path: string, entries: string): Promise<Report> {
  return limitProbes(async () => {
    const queryArguments = ["-select_streams", "V:0", "-show_entries", entries, "-of", "json=c=1"];
    const inputArguments = await createInputArguments(path);
    const ffprobe = spawnFfmpeg("ffprobe", ["-loglevel", "level+error", ...queryArguments, ...inputArguments]);
    const json = await readStreamText(ffprobe.output);
    if (!(await ffprobe.succeeded)) throw createUnreadableVideoError(path, parseFailureReason(ffprobe.log));
    return JSON.parse(json);
  });
}

function parseFraction(fraction: string): number {
  const [numerator, denominator] = fraction.split("/").map(Number);
  return numerator / denominator;
}

/**
 * Derives the timing from packet timestamps. The container's duration may be that of its audio, and a browser's
 * recording has no valid frame rate in its header.
 */
async function measurePacketTiming(path: string, headerFrameRate: number): Promise<VideoTiming> {
  const { packets } = await runFfprobe<{ packets: { pts_time?: string }[] }>(path, "packet=pts_time");
  const timestamps = Float64Array.from(packets, ({ pts_time }) => Number(pts_time))
    .filter(Number.isFinite)
    .sort();
  const spanSeconds = timestamps[timestamps.length - 1] - timestamps[0];
  if (!(spanSeconds > 0)) return { durationSeconds: packets.length / headerFrameRate, frameRate: headerFrameRate };
  const intervalCount = packets.length - 1;
  // Timestamps are rounded, so the header's frame rate is more precise if it is consistent with them.
  const isHeaderConsistent = Math.abs(spanSeconds * headerFrameRate - intervalCount) < 1;
  const frameRate = isHeaderConsistent ? headerFrameRate : intervalCount / spanSeconds;
  return { durationSeconds: spanSeconds + 1 / frameRate, frameRate };
}

/** Returns the duration and the mean frame rate of a file's video stream. */
export async function probeVideo(path: string): Promise<VideoTiming> {
  const [stream] = (await runFfprobe<StreamReport>(path, "stream=avg_frame_rate,r_frame_rate,duration")).streams;
  if (!stream) throw createUnreadableVideoError(path, NO_VIDEO_STREAM_MESSAGE);
  const headerTiming = {
    durationSeconds: Number(stream.duration),
    frameRate: parseFraction(stream.avg_frame_rate) || parseFraction(stream.r_frame_rate),
  };
  const timing = headerTiming.durationSeconds ? headerTiming : await measurePacketTiming(path, headerTiming.frameRate);
  if (timing.durationSeconds > 0 && timing.frameRate > 0) return timing;
  throw createUnreadableVideoError(path, "no frame can be decoded");
}
