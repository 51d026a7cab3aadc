import { UserError } from "../core/errors.js";
import type { Size } from "../core/geometry.js";
import type { GrayFrame, Pixels } from "../core/image.js";
import type { ExportedModel, FileSource, NamedFile, Session, SessionOptions } from "./session.js";

/** A row-major uint8 image with 1, 3 or 4 channels (grayscale, RGB or RGBA), such as an `ImageData`. */
export interface RawImage extends Size {
  readonly data: Uint8Array | Uint8ClampedArray;
}

export type Images<Image> = Iterable<Image> | AsyncIterable<Image>;
/** A sequence of frames, or a video file. */
export type Clip<Image> = Images<Image> | FileSource;

export interface AbortOptions {
  /** Aborts the operation before the next frame is read. */
  readonly signal?: AbortSignal;
}

export interface ClipOptions extends AbortOptions {
  /** Receives the fraction of a video file that has been decoded, from 0 to 1. */
  readonly onProgress?: (fraction: number) => void;
}

export interface VideoOptions extends Pick<ClipOptions, "onProgress"> {
  readonly frameRate: number;
  /** The length of the frames' shorter side, in pixels. A platform may return smaller frames unscaled. */
  readonly shortSide?: number;
}

export async function* iterateUntilAborted<T>(
  signal: AbortSignal | undefined,
  items: AsyncIterable<T> | Iterable<T>,
): AsyncGenerator<T> {
  for await (const item of items) {
    signal?.throwIfAborted();
    yield item;
  }
}

/** The operations whose implementation differs between Node and browsers. */
export interface Platform<Image> {
  readSource(source: FileSource): Promise<NamedFile>;
  openSession(source: FileSource, options: SessionOptions): Promise<Session>;
  openExportedModel(source: FileSource, options: SessionOptions): Promise<ExportedModel>;
  /** Decodes to RGB, and applies the EXIF orientation. */
  decodeImage(image: Image): Promise<Pixels>;
  /** Decodes to grayscale, and applies the EXIF orientation. A file's transparent pixels become black. */
  decodeMask(image: Image): Promise<GrayFrame>;
  /** Decodes to RGB frames in display orientation. */
  decodeVideo(video: FileSource, options: VideoOptions): AsyncIterable<Pixels>;
}

export function isFileSource(value: unknown): value is FileSource {
  return typeof value === "string" || [URL, Uint8Array, ArrayBuffer, Blob].some((type) => value instanceof type);
}

/** Drops the alpha channel of four pixels at a time, as little-endian words. Returns the number of pixels converted. */
function packRgbaWords(rgba: RawImage["data"], rgb: Uint8Array): number {
  if (rgba.byteOffset % 4 !== 0) return 0;
  const groupCount = Math.floor(rgba.length / 16);
  const input = new Int32Array(rgba.buffer, rgba.byteOffset, 4 * groupCount);
  const output = new Int32Array(rgb.buffer, 0, 3 * groupCount);
  for (let source = 0, target = 0; source < input.length; source += 4, target += 3) {
    const second = input[source + 1];
    const third = input[source + 2];
    output[target] = (input[source] & 0xffffff) | (second << 24);
    output[target + 1] = ((second >> 8) & 0xffff) | (third << 16);
    output[target + 2] = ((third >> 16) & 0xff) | (input[source + 3] << 8);
  }
  return 4 * groupCount;
}

/** Converts to RGB. It always copies, because callers reuse their buffer for the next frame. */
export function toRgbPixels({ width, height, data: input }: RawImage): Pixels {
  const channelCount = input?.length / (width * height);
  if (![1, 3, 4].includes(channelCount) || input.BYTES_PER_ELEMENT !== 1) {
    throw new UserError("Expected an image, or { width, height, data } whose data is grayscale, RGB or RGBA bytes.");
  }
  if (channelCount === 3) return { width, height, channels: 3, data: new Uint8Array(input) };
  const data = new Uint8Array(3 * width * height);
  const channelStride = channelCount === 1 ? 0 : 1;
  const packedCount = channelCount === 4 ? packRgbaWords(input, data) : 0;
  for (
    let source = 4 * packedCount, target = 3 * packedCount;
    target < data.length;
    source += channelCount, target += 3
  ) {
    data[target] = input[source];
    data[target + 1] = input[source + channelStride];
    data[target + 2] = input[source + 2 * channelStride];
  }
  return { width, height, channels: 3, data };
}

/** Converts RGB to grayscale by taking each pixel's maximum over the channels. */
export function toGrayFrame({ width, height, data: rgb }: Pixels): GrayFrame {
  const data = new Uint8Array(width * height);
  for (let i = 0; i < data.length; i++) data[i] = Math.max(rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2]);
  return { width, height, data };
}

function trackDownload(response: Response, onProgress: NonNullable<SessionOptions["onProgress"]>): Response {
  // The length of a compressed response is not that of the bytes that are counted here.
  const isCompressed = response.headers.has("Content-Encoding");
  const totalBytes = (!isCompressed && Number(response.headers.get("Content-Length"))) || undefined;
  let loadedBytes = 0;
  const counter = new TransformStream<Uint8Array, Uint8Array>({
    transform(chunk, controller) {
      loadedBytes += chunk.length;
      onProgress({ stage: "download", loadedBytes, totalBytes: totalBytes && Math.max(totalBytes, loadedBytes) });
      controller.enqueue(chunk);
    },
  });
  return new Response(response.body?.pipeThrough(counter));
}

async function downloadBytes(url: string, onProgress?: SessionOptions["onProgress"]): Promise<Uint8Array> {
  const throwFetchError = (error: Error): never => {
    throw new UserError(`${url}: cannot be fetched (${error.message}).`);
  };
  const response = await fetch(url).catch(throwFetchError);
  if (!response.ok) throw new UserError(`${url}: the server returned HTTP ${response.status}. Check the URL.`);
  const trackedResponse = onProgress ? trackDownload(response, onProgress) : response;
  return new Uint8Array(await trackedResponse.arrayBuffer().catch(throwFetchError));
}

/** Returns the name of `source` for error messages. */
export function getSourceName(source: FileSource): string {
  if (typeof source === "string" || source instanceof URL) return String(source);
  return (source as { name?: string }).name ?? "The input bytes";
}

/** Reads `source` without the file system. A string is treated as a URL. */
export async function fetchFile(source: FileSource, onProgress?: SessionOptions["onProgress"]): Promise<NamedFile> {
  const name = getSourceName(source);
  if (typeof source === "string" || source instanceof URL)
    return { name, bytes: await downloadBytes(name, onProgress) };
  const contents = source instanceof Blob ? await source.arrayBuffer() : source;
  return { name, bytes: contents instanceof Uint8Array ? contents : new Uint8Array(contents) };
}
