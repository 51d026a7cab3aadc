import { mkdtempDisposable, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { UserError } from "../../core/errors.js";
import type { Size } from "../../core/geometry.js";
import type { GrayFrame, Pixels } from "../../core/image.js";
import { type ImageSource, readGrayImage, readImage } from "../../media/images.js";
import { probeVideo } from "../../media/video-probe.js";
import { readVideo } from "../../media/video-reader.js";
import {
  getSourceName,
  isFileSource,
  type Platform,
  type RawImage,
  toGrayFrame,
  toRgbPixels,
  type VideoOptions,
} from "../platform.js";
import type { FileSource } from "../session.js";
import { openExportedModel, openSession, readSource, toLocalPath } from "./session.js";

/** A canvas from the `canvas` or `@napi-rs/canvas` package. */
interface Canvas extends Size {
  getContext(kind: "2d"): { getImageData(x: number, y: number, width: number, height: number): RawImage };
}

export type Image = FileSource | RawImage | Canvas;

const toImageSource = async (file: FileSource): Promise<ImageSource> =>
  toLocalPath(file) ?? (await readSource(file)).bytes;

async function decodeImage(image: Image): Promise<Pixels> {
  if (isFileSource(image)) return readImage(await toImageSource(image));
  return toRgbPixels(
    "getContext" in image ? image.getContext("2d").getImageData(0, 0, image.width, image.height) : image,
  );
}

async function decodeMask(image: Image): Promise<GrayFrame> {
  return isFileSource(image) ? readGrayImage(await toImageSource(image)) : toGrayFrame(await decodeImage(image));
}

async function* readVideoFile(
  path: string,
  { frameRate, shortSide, onProgress }: VideoOptions,
): AsyncGenerator<Pixels> {
  const durationSeconds = onProgress ? (await probeVideo(path)).durationSeconds : Infinity;
  let frameCount = 0;
  for await (const frame of readVideo({ path }, { frameRate, shortSide })) {
    onProgress?.(Math.min(1, frameCount++ / frameRate / durationSeconds));
    yield frame;
  }
  onProgress?.(1);
}

/** A video that is not a local file is copied to a temporary one, because ffmpeg needs a seekable input. */
async function* decodeVideo(video: FileSource, options: VideoOptions): AsyncGenerator<Pixels> {
  const path = toLocalPath(video);
  if (path !== undefined) return yield* readVideoFile(path, options);
  await using tempDirectory = await mkdtempDisposable(join(tmpdir(), "lissom-"));
  const tempPath = join(tempDirectory.path, "video");
  try {
    await writeFile(tempPath, (await readSource(video)).bytes);
    yield* readVideoFile(tempPath, options);
  } catch (error) {
    throw error instanceof UserError
      ? new UserError(error.message.replace(tempPath, () => getSourceName(video)))
      : error;
  }
}

export const NODE_PLATFORM: Platform<Image> = {
  readSource,
  openSession,
  openExportedModel,
  decodeImage,
  decodeMask,
  decodeVideo,
};
