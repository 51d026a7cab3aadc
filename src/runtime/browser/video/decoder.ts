// Decodes a video file in sequence with WebCodecs. Playback would drop frames, and seeking to each one is slow.

import { UserError } from "../../../core/errors.js";
import { type Affine, scaleToShortSide } from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { getSourceName, toRgbPixels, type VideoOptions } from "../../platform.js";
import type { FileSource } from "../../session.js";
import { createReadableContext, toBlob } from "../media.js";
import { findMatroskaTrack } from "./matroska.js";
import { BlobReader, type VideoTrack } from "./track.js";

/** Limits the packets that wait in the decoder, and therefore the decoded frames in memory. */
const MAX_QUEUED_PACKETS = 4;
/** Containers round timestamps, at worst to milliseconds. */
const TIMESTAMP_TOLERANCE_SECONDS = 0.002;
const MATROSKA_SIGNATURE = 0x1a45dfa3;

async function openTrack(blob: Blob): Promise<VideoTrack> {
  const reader = new BlobReader(blob);
  const header = await reader.read(0, 8);
  const isMatroska = new DataView(header.buffer).getUint32(0) === MATROSKA_SIGNATURE;
  const isMp4 = new TextDecoder().decode(header.subarray(4)) === "ftyp";
  if (!isMatroska && !isMp4) throw new Error("it is not an MP4, MOV, WebM or MKV file");
  // The MP4 parser is larger than the rest of the runtime, so it is loaded on first use.
  const track = await (isMatroska ? findMatroskaTrack(reader) : (await import("./mp4.js")).findMp4Track(reader));
  if (!track) throw new Error("it has no video track, or is truncated");
  const { supported } = await VideoDecoder.isConfigSupported(track.config);
  if (!supported) throw new Error(`it has no decoder for ${track.config.codec}`);
  return track;
}

/** Yields the frames of `track` in presentation order. The caller must close them. */
async function* decodeTrack(track: VideoTrack, onProgress: VideoOptions["onProgress"]): AsyncGenerator<VideoFrame> {
  const frames: VideoFrame[] = [];
  let decodeError: Error | undefined;
  let resume = (): void => {};
  const decoder = new VideoDecoder({
    output(frame) {
      frames.push(frame);
      resume();
    },
    error(error) {
      decodeError = error;
      resume();
    },
  });
  decoder.ondequeue = () => resume();

  async function* yieldFramesUntil(isDone: () => boolean): AsyncGenerator<VideoFrame> {
    for (;;) {
      while (frames.length > 0) yield frames.shift() as VideoFrame;
      if (decodeError) throw decodeError;
      if (isDone()) return;
      await new Promise<void>((resolve) => {
        resume = resolve;
      });
    }
  }

  try {
    decoder.configure(track.config);
    let hasKeyframe = false;
    for await (const packet of track.packets) {
      hasKeyframe ||= packet.type === "key";
      if (hasKeyframe && !decodeError) decoder.decode(new EncodedVideoChunk(packet));
      onProgress?.(packet.progress);
      yield* yieldFramesUntil(() => decoder.decodeQueueSize < MAX_QUEUED_PACKETS);
    }
    let isFlushed = false;
    // A failure of the flush is also passed to the `error` callback.
    decoder.flush().then(
      () => {
        isFlushed = true;
        resume();
      },
      () => {},
    );
    yield* yieldFramesUntil(() => isFlushed);
  } finally {
    for (const frame of frames) frame.close();
    if (decoder.state !== "closed") decoder.close();
  }
}

/** Returns a function that converts frames to upright RGB, with the size of `firstFrame` or at most `shortSide`. */
function createFrameConverter(
  firstFrame: VideoFrame,
  [a, b, , d, e]: Affine,
  shortSide = Infinity,
): (frame: VideoFrame) => Pixels {
  const displaySize = { width: firstFrame.displayWidth, height: firstFrame.displayHeight };
  const { width, height } = scaleToShortSide(displaySize, Math.min(shortSide, displaySize.width, displaySize.height));
  const size = Math.abs(b) > Math.abs(a) ? { width: height, height: width } : { width, height };
  const context = createReadableContext(size);
  context.imageSmoothingQuality = "high";
  context.globalCompositeOperation = "copy";
  context.setTransform(Math.sign(a), Math.sign(d), Math.sign(b), Math.sign(e), size.width / 2, size.height / 2);
  return (frame) => {
    context.drawImage(frame, -width / 2, -height / 2, width, height);
    return toRgbPixels(context.getImageData(0, 0, size.width, size.height));
  };
}

/** Like ffmpeg's `fps` filter, this fills each output frame with the last frame that starts before its midpoint. */
async function* resampleTrack(track: VideoTrack, options: VideoOptions): AsyncGenerator<Pixels> {
  const { frameRate, shortSide, onProgress } = options;
  let convertFrame: ((frame: VideoFrame) => Pixels) | undefined;
  let outputCount = 0;

  /** Repeats `frame` for the output frames that start before `endSeconds`. A dropped frame is never converted. */
  function* repeatUntil(frame: VideoFrame, endSeconds: number): Generator<Pixels> {
    const trackEndSeconds = (track.durationSeconds ?? Infinity) - TIMESTAMP_TOLERANCE_SECONDS;
    convertFrame ??= createFrameConverter(frame, track.orientation, shortSide);
    let pixels: Pixels | undefined;
    for (; outputCount / frameRate < Math.min(endSeconds, trackEndSeconds); outputCount++) {
      pixels ??= convertFrame(frame);
      yield pixels;
    }
  }

  // These are the latest frame and, while that one is being yielded, its successor.
  const openFrames: VideoFrame[] = [];
  let inputCount = 0;
  let lastIntervalSeconds = Infinity;
  try {
    for await (const frame of decodeTrack(track, onProgress)) {
      inputCount++;
      if (openFrames.push(frame) === 1) continue;
      lastIntervalSeconds = (frame.timestamp - openFrames[0].timestamp) / 1e6;
      yield* repeatUntil(openFrames[0], frame.timestamp / 1e6 - 0.49 / frameRate);
      openFrames.shift()?.close();
    }
    if (inputCount === 0) throw new Error("no frame can be decoded");
    const lastSeconds = openFrames[0].timestamp / 1e6;
    const meanIntervalSeconds = lastSeconds / (inputCount - 1) || 1 / frameRate;
    const endSeconds = track.durationSeconds ?? lastSeconds + Math.min(meanIntervalSeconds, lastIntervalSeconds);
    yield* repeatUntil(openFrames[0], endSeconds - TIMESTAMP_TOLERANCE_SECONDS);
    onProgress?.(1);
  } finally {
    for (const frame of openFrames) frame.close();
  }
}

export async function* decodeVideo(source: FileSource, options: VideoOptions): AsyncGenerator<Pixels> {
  if (typeof VideoDecoder === "undefined") {
    throw new UserError("Decoding a video file needs WebCodecs, which browsers provide only on HTTPS and localhost.");
  }
  const blob = await toBlob(source);
  let frameCount = 0;
  try {
    for await (const frame of resampleTrack(await openTrack(blob), options)) {
      frameCount++;
      yield frame;
    }
  } catch (error) {
    const position = frameCount > 0 ? `after ${(frameCount / options.frameRate).toFixed(1)} s` : "as a video";
    const reason = (error as Error).message.replace(/\.$/, "");
    throw new UserError(
      `${getSourceName(source)}: this browser cannot read it ${position} (${reason}). Save it as H.264 MP4 or WebM.`,
    );
  }
}
