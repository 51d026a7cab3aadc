import type { ClipInput } from "../../../core/card.js";
import { UserError } from "../../../core/errors.js";
import type { JobEventListener } from "../../../core/events.js";
import { type Size, scaleToShortSide } from "../../../core/geometry.js";
import type { Pixels } from "../../../core/image.js";
import { prefetch } from "../../../data/prefetch.js";
import { isDirectory } from "../../../formats/directories.js";
import { fromPixels, toPixels } from "../../../media/canvas.js";
import { readGrayImage, readImage } from "../../../media/images.js";
import { readVideo } from "../../../media/video-reader.js";
import { formatVideoSource, type VideoSource } from "../../../media/video-source.js";
import { getImageFrameRate } from "../../../runtime/action/clips.js";
import { ZERO_FLOW_VALUE } from "../transforms.js";
import { type FramePatterns, listFrameFiles, listVideoPaths } from "./files.js";

/** These options are serialized into frame cache keys, so renaming a property invalidates the cache. */
export interface DecodingOptions extends Pick<ClipInput, "stream" | "frameRate" | "shortSide"> {
  readonly patterns?: FramePatterns;
}

/** A video source whose files have been listed. Nothing is decoded until `readFrames` is called. */
export interface FrameReader {
  readonly files: readonly string[];
  /** The stream that `readFrames` yields. It is "flow" only if that was requested and is stored in the source. */
  readonly stream: ClipInput["stream"];
  readFrames(): AsyncIterable<Pixels>;
}

/** Lists the videos and frame directories at or under `inputs`. Other files are reported to `notify`. */
export async function listVideoSources(inputs: readonly string[], notify?: JobEventListener): Promise<VideoSource[]> {
  return (await Promise.all(inputs.map((input) => listVideoPaths(input, notify)))).flat().map((path) => ({ path }));
}

async function resizeFrame(frame: Pixels, { width, height }: Size): Promise<Pixels> {
  if (frame.width === width && frame.height === height) return frame;
  const image = fromPixels(frame).resize(width, height, { fit: "fill", kernel: "cubic" });
  return toPixels(frame.channels === 1 ? image.toColorspace("b-w") : image);
}

/** Reads the x and y images of one flow frame at `size`. Flow is measured in pixels, so its values are rescaled too. */
async function readFlowFrame(componentPaths: readonly string[], size: Size): Promise<Pixels> {
  const data = new Uint8ClampedArray(2 * size.width * size.height);
  for (const [component, path] of componentPaths.entries()) {
    const image = await readGrayImage(path);
    const scale = component === 0 ? size.width / image.width : size.height / image.height;
    const { data: values } = await resizeFrame(image, size);
    for (let pixel = 0; pixel < values.length; pixel++) {
      data[2 * pixel + component] = ZERO_FLOW_VALUE + scale * (values[pixel] - ZERO_FLOW_VALUE);
    }
  }
  return { ...size, channels: 2, data: new Uint8Array(data.buffer) };
}

/** Yields frames at the size of the first. Each element of `framePaths` is one RGB image, or two flow components. */
async function* readFrameFiles(framePaths: readonly string[][], shortSide?: number): AsyncGenerator<Pixels> {
  const { width, height } = await readImage(framePaths[0][0]);
  const size = shortSide ? scaleToShortSide({ width, height }, shortSide) : { width, height };
  const readFrame = async (paths: string[]): Promise<Pixels> =>
    paths.length === 2 ? readFlowFrame(paths, size) : resizeFrame(await readImage(paths[0]), size);
  for await (const [, frame] of prefetch(0, framePaths.length, (index) => readFrame(framePaths[index]))) yield frame;
}

/** A frame directory has no frame rate, so that of `getImageFrameRate` is assumed. */
async function createDirectoryReader(
  source: VideoSource,
  { stream, frameRate, shortSide, patterns }: DecodingOptions,
): Promise<FrameReader> {
  const { rgb, x, y } = await listFrameFiles(source.path, patterns);
  const usesStoredFlow = stream === "flow" && x.length > 0;
  const allFramePaths = usesStoredFlow ? x.map((path, index) => [path, y[index]]) : rgb.map((path) => [path]);
  const sourceFrameRate = getImageFrameRate({ stream, frameRate });
  const toFrameIndex = (seconds?: number): number | undefined => seconds && Math.round(seconds * sourceFrameRate);
  const countOutputFrames = (frameCount: number): number => Math.ceil((frameCount * frameRate) / sourceFrameRate);
  const framePaths = allFramePaths
    .slice(toFrameIndex(source.start), toFrameIndex(source.end))
    .filter((_, index) => countOutputFrames(index + 1) > countOutputFrames(index));
  if (framePaths.length === 0) {
    const cause =
      allFramePaths.length === 0
        ? "the directory contains only optical flow. Use --stream flow"
        : `the directory has only ${allFramePaths.length} frames. Correct the start and end times`;
    throw new UserError(`${formatVideoSource(source)}: no frames to read, because ${cause}.`);
  }
  return {
    files: framePaths.flat(),
    stream: usesStoredFlow ? "flow" : "rgb",
    readFrames: () => readFrameFiles(framePaths, shortSide),
  };
}

export async function createFrameReader(source: VideoSource, decoding: DecodingOptions): Promise<FrameReader> {
  if (await isDirectory(source.path)) return createDirectoryReader(source, decoding);
  return { files: [source.path], stream: "rgb", readFrames: () => readVideo(source, decoding) };
}

/** Returns the `frames` at `indices`. Other frames are not retained, and reading stops after the last requested one. */
export async function selectFrames(
  frames: AsyncIterable<Pixels>,
  indices: readonly number[],
  source: VideoSource,
): Promise<Pixels[]> {
  const requestedIndices = new Set(indices);
  const selectedFrames = new Map<number, Pixels>();
  let frameIndex = 0;
  for await (const frame of frames) {
    if (requestedIndices.has(frameIndex)) selectedFrames.set(frameIndex, frame);
    if (selectedFrames.size === requestedIndices.size) {
      return indices.map((index) => selectedFrames.get(index) as Pixels);
    }
    frameIndex++;
  }
  throw new UserError(
    `${formatVideoSource(source)}: the video became shorter while it was in use, and now has ${frameIndex} frames. ` +
      "Restore the original file and try again.",
  );
}
