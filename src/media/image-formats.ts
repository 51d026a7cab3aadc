// Identifies the image formats that sharp cannot decode, and converts BMP with ffmpeg.

import { createReadStream } from "node:fs";
import { availableParallelism } from "node:os";
import { buffer as readStreamBytes } from "node:stream/consumers";
import pLimit from "p-limit";
import { UserError } from "../core/errors.js";
import { toBuffer } from "../formats/binary.js";
import { parseFailureReason, spawnFfmpeg } from "./ffmpeg.js";
import { MAX_PIXEL_COUNT } from "./limits.js";

const SIGNATURE_BYTE_COUNT = 32;

/** Patterns of a file's first bytes, decoded as Latin-1. AVIF, which sharp reads, shares the brand "mif1" with HEIC. */
const SIGNATURE_BY_FORMAT = {
  BMP: /^BM/,
  HEIC: /^.{4}ftyp(?!.*avi[fs])(he[iv][cxms]|m[is]f1)/s,
  "JPEG XL": /^(\xff\n|.{4}JXL )/s,
  "JPEG 2000": /^(\xffO\xffQ|.{4}jP {2})/s,
  Netpbm: /^P[1-6]\s/,
};
type ForeignFormat = keyof typeof SIGNATURE_BY_FORMAT;

/** Returns the format of a file or its contents by signature, if it is one that sharp cannot decode. */
export async function findForeignFormat(source: string | Uint8Array): Promise<ForeignFormat | undefined> {
  const bytes =
    typeof source === "string"
      ? await readStreamBytes(createReadStream(source, { end: SIGNATURE_BYTE_COUNT }))
      : toBuffer(source);
  const signature = bytes.toString("latin1", 0, SIGNATURE_BYTE_COUNT);
  return (Object.keys(SIGNATURE_BY_FORMAT) as ForeignFormat[]).find((format) =>
    SIGNATURE_BY_FORMAT[format].test(signature),
  );
}

const limitConversions = pLimit(availableParallelism());

/** Converts a BMP file's contents to PNG. The message of a `UserError` is the reason for the failure. */
export function convertBmpToPng(bytes: Uint8Array): Promise<Uint8Array> {
  return limitConversions(async () => {
    const inputArgs = ["-f", "bmp_pipe", "-max_pixels", `${MAX_PIXEL_COUNT}`, "-i", "pipe:0"];
    const outputArgs = ["-frames:v", "1", "-c:v", "png", "-compression_level", "0", "-f", "image2pipe", "pipe:1"];
    await using ffmpeg = spawnFfmpeg("ffmpeg", ["-loglevel", "level+error", ...inputArgs, ...outputArgs]);
    // ffmpeg closes its input early for an invalid file, which its exit code reports.
    ffmpeg.input.on("error", () => {}).end(bytes);
    const [png, succeeded] = await Promise.all([readStreamBytes(ffmpeg.output), ffmpeg.succeeded]).catch((error) => {
      throw error instanceof UserError
        ? new UserError("BMP needs ffmpeg on PATH; install it, or convert the file to PNG")
        : error;
    });
    if (succeeded && png.length > 0) return png;
    throw new UserError(`invalid BMP: ${parseFailureReason(ffmpeg.log)}`);
  });
}
