import { availableParallelism } from "node:os";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import { setImmediate } from "node:timers/promises";
import pLimit from "p-limit";
import type { Pixels } from "../core/image.js";
import {
  createInputArguments,
  createUnreadableVideoError,
  parseFailureReason,
  spawnFfmpeg,
  TICKS_PER_SECOND,
} from "./ffmpeg.js";
import { MAX_PIXEL_COUNT } from "./limits.js";
import { formatVideoSource, type VideoFrame, type VideoSource } from "./video-source.js";

export interface DecodeOptions {
  /** Resamples to this many frames per second. By default, each decoded frame is returned once. */
  readonly frameRate?: number;
  /** Returns only the frames whose index is a multiple of this. The others are decoded, but not converted. */
  readonly frameStep?: number;
  /** Scales the shorter side to this many pixels. */
  readonly shortSide?: number;
  /** Sets each frame's `time`. */
  readonly timestamps?: boolean;
}

/** ffmpeg logs these messages for a truncated file, but still exits with code 0. */
const TRUNCATION_PATTERN = /\[(error|warning)\] .*(partial file|File ended prematurely|Packet corrupt)/;

/** These containers have no index, so a seek moves to the next keyframe, after the requested time. */
const UNINDEXED_EXTENSIONS = /\.(ts|m2?ts|mpe?g)$/i;
/** Decoding of an unindexed container starts this much earlier, so that it includes a keyframe. */
const PREROLL_SECONDS = 15;

const PPM_HEADER_PATTERN = /^P6\n(\d+) (\d+)\n255\n/;
const MAX_PPM_HEADER_BYTES = 32;

/**
 * The HLG and PQ transfer functions of ITU-R BT.2100, by ffmpeg's names. Each expression maps the signal in register 0
 * to linear light, as a fraction of 1,000 nits.
 */
const HDR_TRANSFER_EXPRESSIONS = {
  "arib-std-b67": "pow(if(lte(ld(0),0.5),ld(0)*ld(0)/3,(exp((ld(0)-0.55991073)/0.17883277)+0.28466892)/12),1.2)",
  smpte2084: "st(0,pow(ld(0),1/78.84375));10*pow(max(ld(0)-0.8359375,0)/(18.8515625-18.6875*ld(0)),1/0.1593017578125)",
};
type HdrTransfer = keyof typeof HDR_TRANSFER_EXPRESSIONS;

const BT2020_TO_BT709 = "colorchannelmixer=1.6605:-0.5876:-0.0728:0:-0.1246:1.1329:-0.0083:0:-0.0182:-0.1006:1.1187:0";

/** Maps 203 nits to white, compresses the highlights above 70% of that, and applies a display gamma of 2.4. */
const TONE_MAP_EXPRESSION = "st(0,ld(0)/0.203);pow(if(lte(ld(0),0.7),ld(0),1-0.09/(ld(0)-0.4)),1/2.4)";

const BICUBIC_SCALE_FLAGS = "flags=bicubic+accurate_rnd+full_chroma_int+bitexact";

/** Writes each frame's timestamp to `pipe:3`. The filter prints only frames that have metadata, so one key is added. */
const TIMESTAMP_FILTERS = [
  `settb=1/${TICKS_PER_SECOND}`,
  "metadata=mode=add:key=lissom:value=1",
  "metadata=mode=print:key=lissom:direct=1:file='pipe\\:3'",
];

const limitDecoders = pLimit(Math.max(2, availableParallelism()));

/**
 * Yields the frames of a video as RGB, with rotation applied and square pixels. Corruption throws when the decoder
 * reaches it. The number of concurrent decoders is limited, so iterate to the end or exit the loop.
 */
export async function* readVideo(source: VideoSource, options: DecodeOptions = {}): AsyncGenerator<VideoFrame> {
  if (source.end !== undefined && source.end <= (source.start ?? 0)) {
    throw createUnreadableVideoError(formatVideoSource(source), "its end is not after its start");
  }
  using _slot = await acquireDecoderSlot();
  yield* decodeFrames(source, options);
}

/** Like `readVideo`, but yields each frame of the whole file with its timestamp. Timestamps never decrease. */
export function readTimedFrames(path: string): AsyncGenerator<Required<VideoFrame>> {
  return readVideo({ path }, { timestamps: true }) as AsyncGenerator<Required<VideoFrame>>;
}

/** Waits until fewer than the maximum number of decoders are running. Disposing of the result releases the slot. */
function acquireDecoderSlot(): Promise<Disposable> {
  return new Promise((resolve) => {
    void limitDecoders(() => new Promise<void>((release) => resolve({ [Symbol.dispose]: release })));
  });
}

async function* decodeFrames(
  source: VideoSource,
  options: DecodeOptions,
  hdrTransfer?: HdrTransfer,
): AsyncGenerator<VideoFrame> {
  const args = await createDecoderArguments(source, buildFilterGraph(options, hdrTransfer));
  await using ffmpeg = spawnFfmpeg("ffmpeg", args);
  const readTimestamp = options.timestamps && createTimestampReader(ffmpeg.sideOutput);
  let frameCount = 0;
  for await (const frame of parsePpmStream(ffmpeg.output)) {
    if (frameCount++ === 0 && !hdrTransfer) {
      // Restarting for HDR video avoids probing every other video. ffmpeg writes its log before the first frame, but
      // to another pipe, so the event loop must run once.
      await setImmediate();
      const detectedTransfer = findHdrTransfer(ffmpeg.log);
      if (detectedTransfer) {
        await ffmpeg.kill();
        return yield* decodeFrames(source, options, detectedTransfer);
      }
    }
    yield readTimestamp ? { ...frame, time: await readTimestamp() } : frame;
  }
  const succeeded = await ffmpeg.succeeded;
  const sourceName = formatVideoSource(source);
  if (TRUNCATION_PATTERN.test(ffmpeg.log)) throw createUnreadableVideoError(sourceName, "it is truncated or corrupt");
  if (!succeeded) throw createUnreadableVideoError(sourceName, parseFailureReason(ffmpeg.log));
  if (frameCount === 0) {
    const reason = source.start ? "the video ends before that start time" : "no frame can be decoded";
    throw createUnreadableVideoError(sourceName, reason);
  }
}

/** Returns a function that reads the next frame's time, in seconds, from the output of `TIMESTAMP_FILTERS`. */
function createTimestampReader(input: Readable): () => Promise<number> {
  const lines = createInterface({ input })[Symbol.asyncIterator]();
  let time = 0;
  return async () => {
    for (let line = await lines.next(); !line.done; line = await lines.next()) {
      const ticks = /^frame:\d+ +pts:(\S+)/.exec(line.value)?.[1];
      if (ticks === undefined) continue;
      // A frame whose timestamp is missing or out of order is given that of the previous frame.
      time = Math.max(time, Number(ticks) / TICKS_PER_SECOND || 0);
      return time;
    }
    throw new Error("ffmpeg wrote a frame without a timestamp.");
  };
}

async function createDecoderArguments({ path, start = 0, end }: VideoSource, filterGraph: string): Promise<string[]> {
  const seekSeconds = Math.max(0, start - (UNINDEXED_EXTENSIONS.test(path) ? PREROLL_SECONDS : 0));
  const filters = [
    ...(seekSeconds < start ? [`trim=start=${(start - seekSeconds).toFixed(6)}`] : []),
    ...(end === undefined ? [] : [`trim=end=${(end - seekSeconds).toFixed(6)}`]),
    filterGraph,
  ];
  return [
    ...["-nostdin", "-nostats", "-loglevel", "level+info", "-filter_threads", "1", "-threads", "1"],
    ...(seekSeconds > 0 ? ["-ss", seekSeconds.toFixed(6)] : []),
    ...(await createInputArguments(path)),
    // The uppercase V excludes cover art.
    ...["-map", "0:V:0", "-vf", filters.join(), "-fps_mode", "passthrough", "-enc_time_base", `1:${TICKS_PER_SECOND}`],
    ...["-threads", "1", "-c:v", "ppm", "-f", "image2pipe", "pipe:1"],
  ];
}

/** Returns ffmpeg's filter graph from rotated frames to 8-bit RGB. */
function buildFilterGraph(options: DecodeOptions, hdrTransfer?: HdrTransfer): string {
  const { frameRate, frameStep, shortSide, timestamps } = options;
  return [
    ...(frameRate ? [`fps=${frameRate}:eof_action=pass`] : []),
    ...(frameStep ? [`select='not(mod(n,${frameStep}))'`] : []),
    buildScaleFilter(shortSide),
    ...(hdrTransfer ? buildToneMapFilters(hdrTransfer) : []),
    "format=rgb24",
    ...(timestamps ? TIMESTAMP_FILTERS : []),
  ].join(",");
}

function buildScaleFilter(shortSide?: number): string {
  // Non-square pixels are corrected by upscaling one axis, so that no detail is lost.
  const width = "iw*max(sar,1)";
  const height = "ih/min(sar,1)";
  const factor = shortSide ? `${shortSide}/min(${width},${height})` : 1;
  // Upscaling can take a small frame over the pixel limit. An invalid output width then makes ffmpeg fail.
  const isTooLarge = `gt(${width}*${height}*pow(${factor},2),${MAX_PIXEL_COUNT})`;
  const outputWidth = `if(${isTooLarge},2^30,round(${width}*${factor}))`;
  return `scale=w='${outputWidth}':h='round(${height}*${factor})':${BICUBIC_SCALE_FLAGS}`;
}

/** Uses only filters that every ffmpeg build has, which excludes zscale. */
function buildToneMapFilters(hdrTransfer: HdrTransfer): string[] {
  return [
    "format=rgb48le",
    buildLutFilter(HDR_TRANSFER_EXPRESSIONS[hdrTransfer]),
    BT2020_TO_BT709,
    buildLutFilter(TONE_MAP_EXPRESSION),
    `scale=${BICUBIC_SCALE_FLAGS}`,
  ];
}

/** Applies `expression` to each channel. It reads register 0, and its last statement is the result, both in [0, 1]. */
function buildLutFilter(expression: string): string {
  const channelExpression = `'st(0,val/maxval);${expression.replace(/[^;]*$/, "maxval*min(1,$&)")}'`;
  return `lutrgb=r=${channelExpression}:g=${channelExpression}:b=${channelExpression}`;
}

/** Returns the HDR transfer function of the output stream in ffmpeg's `log`, if it has one. */
function findHdrTransfer(log: string): HdrTransfer | undefined {
  const streamLine = /^\[info\] {3}Stream #.*: Video: ppm.*/m.exec(log)?.[0];
  return (Object.keys(HDR_TRANSFER_EXPRESSIONS) as HdrTransfer[]).find((name) => streamLine?.includes(name));
}

/** Splits ffmpeg's stream of concatenated PPM images into frames, each with a separate buffer. */
async function* parsePpmStream(chunks: AsyncIterable<Buffer>): AsyncGenerator<Pixels> {
  let pending: Buffer = Buffer.alloc(0);
  let frame: Pixels | undefined;
  let frameOffset = 0;
  for await (const chunk of chunks) {
    pending = pending.length > 0 ? Buffer.concat([pending, chunk]) : chunk;
    while (pending.length > 0) {
      if (!frame) {
        const header = PPM_HEADER_PATTERN.exec(pending.toString("latin1", 0, MAX_PPM_HEADER_BYTES));
        if (!header && pending.length >= MAX_PPM_HEADER_BYTES) throw new Error("ffmpeg's output is not a PPM stream.");
        if (!header) break;
        const width = Number(header[1]);
        const height = Number(header[2]);
        frame = { width, height, channels: 3, data: new Uint8Array(width * height * 3) };
        pending = pending.subarray(header[0].length);
        frameOffset = 0;
      }
      const copiedBytes = pending.copy(frame.data, frameOffset);
      pending = pending.subarray(copiedBytes);
      frameOffset += copiedBytes;
      if (frameOffset < frame.data.length) break;
      yield frame;
      frame = undefined;
    }
  }
}
