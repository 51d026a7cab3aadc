// Reads and writes image files.

import { extname } from "node:path";
import type { Sharp } from "sharp";
import { UserError } from "../core/errors.js";
import type { Size } from "../core/geometry.js";
import type { Pixels } from "../core/image.js";
import { listFiles } from "../formats/directories.js";
import { assertPathsExist, readBytes, writeAtomically } from "../formats/files.js";
import { hasLegacyFileRules } from "../formats/legacy-files.js";
import { createSharp, fromPixels, toPixels } from "./canvas.js";
import { convertBmpToPng, findForeignFormat } from "./image-formats.js";
import { MAX_PIXEL_COUNT, PIXEL_LIMIT_MESSAGE } from "./limits.js";

/** The path or the contents of an image file. */
export type ImageSource = string | Uint8Array;

export interface ImageHeader {
  /** The size after applying the EXIF orientation, which is the size that `readImage` returns. */
  readonly orientedSize: Size;
  readonly storedSize: Size;
  /** The EXIF orientation, 1 to 8. */
  readonly orientation: number;
}

/** Stored in the metadata of the images and videos that lissom generates, so that it may later overwrite them. */
export const GENERATED_FILE_TAG = "lissom drawing";

const ENCODERS_BY_EXTENSION: Record<string, (image: Sharp) => Sharp> = {
  ".png": (image) => image.png(),
  ".jpg": encodeJpeg,
  ".jpeg": encodeJpeg,
  ".webp": (image) => image.webp({ quality: 90 }),
};

/** Chroma subsampling is disabled, because it blurs thin colored lines. */
function encodeJpeg(image: Sharp): Sharp {
  return image.jpeg({ quality: 90, chromaSubsampling: "4:4:4" });
}

export function isImagePath(path: string): boolean {
  return /\.(jpe?g|png|webp|tiff?|gif|avif|bmp|heic)$/i.test(path) || (/\.heif$/i.test(path) && !hasLegacyFileRules());
}

export function isWritableImagePath(path: string): boolean {
  return extname(path).toLowerCase() in ENCODERS_BY_EXTENSION;
}

/** Recursively lists the image paths under `directory`, in natural order. */
export function listImages(directory: string): Promise<string[]> {
  return listFiles(directory, isImagePath);
}

/** Warnings are ignored, because many cameras' JPEGs cause harmless ones. Truncated files are still rejected. */
function openImage(source: ImageSource): Sharp {
  return createSharp(source, { failOn: "error", limitInputPixels: MAX_PIXEL_COUNT });
}

/** Converts a decoding error in `callback` to a `UserError`. The signature is read only after sharp has failed. */
async function withImage<T>(source: ImageSource, callback: (image: Sharp) => Promise<T>): Promise<T> {
  const sourceName = typeof source === "string" ? source : "The input bytes";
  const createError = (reason: string): UserError =>
    new UserError(`${sourceName}: cannot be read as an image (${reason}).`);
  try {
    return await callback(openImage(source));
  } catch (error) {
    if (typeof source === "string") await assertPathsExist([source]);
    const format = await findForeignFormat(source).catch(() => undefined);
    if (format === "BMP" && !hasLegacyFileRules()) {
      const png = await convertBmpToPng(typeof source === "string" ? await readBytes(source) : source).catch(
        (cause) => {
          throw cause instanceof UserError ? createError(cause.message) : cause;
        },
      );
      return callback(openImage(png));
    }
    if (format) {
      throw new UserError(
        `${sourceName}: this is a ${format} image, which is not supported. ` +
          "Convert it to JPEG or PNG, for example with ImageMagick: `magick mogrify -format jpg FILES`. Then move the original away.",
      );
    }
    const [firstLine] = (error as Error).message.replace(`: ${sourceName}`, "").split("\n");
    throw createError(firstLine.includes("pixel limit") ? PIXEL_LIMIT_MESSAGE : firstLine);
  }
}

/** Decodes an image to 8-bit RGB, applying its EXIF orientation. */
export function readImage(source: ImageSource): Promise<Pixels> {
  return withImage(source, (image) => toPixels(image.autoOrient().removeAlpha().toColorspace("srgb")));
}

/** Decodes an image to 8-bit grayscale, applying its EXIF orientation. Transparent pixels become black. */
export function readGrayImage(source: ImageSource): Promise<Pixels> {
  return withImage(source, (image) => toPixels(image.autoOrient().flatten().toColorspace("b-w")));
}

export function readImageHeader(source: ImageSource): Promise<ImageHeader> {
  return withImage(source, async (image) => {
    const { width, height, autoOrient, orientation = 1 } = await image.metadata();
    return { orientedSize: autoOrient, storedSize: { width, height }, orientation };
  });
}

/** The extension of `path` selects the format. With `drawing`, the file is tagged for `isGeneratedImage`. */
export async function writeImage(path: string, pixels: Pixels, { drawing = false } = {}): Promise<void> {
  const encode = ENCODERS_BY_EXTENSION[extname(path).toLowerCase()];
  if (!encode) {
    const extensions = Object.keys(ENCODERS_BY_EXTENSION).join(", ");
    throw new UserError(`${path}: cannot write this image format. Use one of the extensions ${extensions}.`);
  }
  const image = drawing ? fromPixels(pixels).withExif({ IFD0: { Software: GENERATED_FILE_TAG } }) : fromPixels(pixels);
  await writeAtomically(path, [await encode(image).toBuffer()]);
}

/** Returns whether the file has `GENERATED_FILE_TAG`, so that it can be regenerated and is safe to overwrite. */
export async function isGeneratedImage(path: string): Promise<boolean> {
  const metadata = await createSharp(path)
    .metadata()
    .catch(() => undefined);
  return metadata?.exif?.includes(GENERATED_FILE_TAG) ?? false;
}
