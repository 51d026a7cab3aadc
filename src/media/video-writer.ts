import { text as readStreamText } from "node:stream/consumers";
import { UserError } from "../core/errors.js";
import type { Pixels } from "../core/image.js";
import { getPartialPath, withAtomicFile } from "../formats/files.js";
import { type FfmpegProcess, parseFirstError, spawnFfmpeg, TICKS_PER_SECOND, toFileArgument } from "./ffmpeg.js";
import { GENERATED_FILE_TAG } from "./images.js";
import { encodeMatroskaFrame, encodeMatroskaHeader } from "./video-matroska.js";
import { runFfprobe } from "./video-probe.js";
import type { VideoFrame } from "./video-source.js";

type VideoFrames = AsyncIterable<VideoFrame> | Iterable<VideoFrame>;

/** MP4 requires strictly increasing timestamps. */
const MIN_FRAME_INTERVAL_SECONDS = 1e-4;

/** H.264 needs even dimensions, and OpenH264 at least 16 pixels. Padding, unlike scaling, preserves coordinates. */
const YUV_FILTER_GRAPH = [
  "format=rgb24",
  "pad='max(16,ceil(iw/2)*2)':'max(16,ceil(ih/2)*2)'",
  "scale=out_color_matrix=bt709:flags=bicubic+accurate_rnd",
  "format=yuv420p",
  "setparams=range=tv:colorspace=bt709:color_primaries=bt709:color_trc=bt709",
].join(",");

/** GPL builds of ffmpeg have x264. The others have OpenH264, which needs a bit rate. */
async function selectCodecArguments(path: string, pixelsPerSecond: number): Promise<string[]> {
  const ffmpeg = spawnFfmpeg("ffmpeg", ["-encoders"]);
  const [encoders] = await Promise.all([readStreamText(ffmpeg.output), ffmpeg.succeeded]);
  if (encoders.includes(" libx264 ")) return ["-c:v", "libx264", "-preset", "veryfast", "-crf", "20"];
  const bitRate = Math.round(Math.max(500_000, pixelsPerSecond / 4));
  if (encoders.includes(" libopenh264 ")) return ["-c:v", "libopenh264", "-b:v", `${bitRate}`];
  throw new UserError(`${path}: this ffmpeg cannot write H.264. Install one that has libx264 or libopenh264.`);
}

function formatFrameShape({ width, height, channels }: Pixels): string {
  return `${width}×${height}×${channels}`;
}

async function spawnEncoder(path: string, firstFrame: Pixels, frameRate: number): Promise<FfmpegProcess> {
  const { width, height } = firstFrame;
  const ffmpeg = spawnFfmpeg("ffmpeg", [
    ...["-loglevel", "level+error", "-copyts", "-f", "matroska", "-i", "pipe:0", "-vf", YUV_FILTER_GRAPH],
    ...["-fps_mode", "passthrough", "-enc_time_base", `1:${TICKS_PER_SECOND}`],
    ...(await selectCodecArguments(path, width * height * frameRate)),
    ...["-metadata", `comment=${GENERATED_FILE_TAG}`, "-movflags", "+faststart"],
    ...["-f", "mp4", "-y", toFileArgument(getPartialPath(path))],
  ]);
  // A broken pipe is ignored here, because the exit code also reports it and the log has the cause.
  ffmpeg.input.on("error", () => {});
  ffmpeg.input.write(encodeMatroskaHeader(firstFrame, frameRate));
  return ffmpeg;
}

async function encodeFrames(path: string, frames: VideoFrames, frameRate: number): Promise<void> {
  await using resources = new AsyncDisposableStack();
  let ffmpeg: FfmpegProcess | undefined;
  let expectedShape: string | undefined;
  let frameIndex = 0;
  let time = -MIN_FRAME_INTERVAL_SECONDS;
  for await (const frame of frames) {
    const shape = formatFrameShape(frame);
    expectedShape ??= shape;
    if (shape !== expectedShape) {
      throw new UserError(`${path}: all frames must have one size, but a frame of ${shape} follows ${expectedShape}.`);
    }
    ffmpeg ??= resources.use(await spawnEncoder(path, frame, frameRate));
    const { input } = ffmpeg;
    time = Math.max(frame.time ?? frameIndex / frameRate, time + MIN_FRAME_INTERVAL_SECONDS);
    frameIndex++;
    const writeError = await new Promise((resolve) => input.write(encodeMatroskaFrame(frame, time), resolve));
    if (writeError) break;
  }
  if (!ffmpeg) throw new UserError(`${path}: there are no frames to write.`);
  ffmpeg.input.end();
  const hasFailed = !(await ffmpeg.succeeded) || /\[(error|fatal)\]/.test(ffmpeg.log);
  if (hasFailed) throw new UserError(`${path}: cannot be written (${parseFirstError(ffmpeg.log)}).`);
}

/**
 * Atomically writes equally sized `frames` as an H.264 MP4 that browsers can play, tagged for `isGeneratedVideo`.
 * A frame is shown at its `time`, or else at its index divided by `frameRate`.
 */
export function writeVideo(path: string, frames: VideoFrames, frameRate: number): Promise<void> {
  return withAtomicFile(path, () => encodeFrames(path, frames, frameRate));
}

/** Returns whether `writeVideo` created the file, so that it can be regenerated and is safe to overwrite. */
export async function isGeneratedVideo(path: string): Promise<boolean> {
  const report = runFfprobe<{ format: { tags?: { comment?: string } } }>(path, "format_tags=comment");
  return (await report.catch(() => undefined))?.format.tags?.comment === GENERATED_FILE_TAG;
}
