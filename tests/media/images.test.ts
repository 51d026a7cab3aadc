import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { fromPixels } from "../../src/media/canvas.js";
import { listImages, readGrayImage, readImage, readImageHeader } from "../../src/media/images.js";
import { createBlankJpeg, writeTempFiles } from "../support/pose-data.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { computeMaxColorError, createRgbFrame } from "../support/video.js";

const colorImage = createRgbFrame(16, 16, (x, y) => [100 + 4 * x, 100 + 4 * y, 120]);
const grayImage = createRgbFrame(16, 16, (x) => Array(3).fill(16 * x));

test.each([
  ["gray.PNG", grayImage, (image) => image.toColorspace("b-w"), 0],
  ["gray-alpha.png", grayImage, (image) => image.ensureAlpha().toColorspace("b-w"), 0],
  ["gray-16.png", grayImage, (image) => image.toColorspace("grey16"), 1],
  ["alpha.png", colorImage, (image) => image.ensureAlpha(0.5), 0],
  ["16-bit.png", colorImage, (image) => image.toColorspace("rgb16"), 0],
  ["lossless.WebP", colorImage, (image) => image.webp({ lossless: true }), 0],
  // Encoding with libvips's low-precision CMYK profile causes this error, for any decoder.
  ["cmyk.JPG", colorImage, (image) => image.withIccProfile("cmyk").toColorspace("cmyk").jpeg({ quality: 100 }), 20],
])("readImage decodes %s to the original RGB values", async (name, original, encode, tolerance) => {
  const directory = createTempDirectory();
  await encode(fromPixels(original)).toFile(join(directory, name));
  const { channels, data } = await readImage((await listImages(directory))[0]);
  expect(channels).toBe(3);
  expect(computeMaxColorError([...data], original.data)).toBeLessThanOrEqual(tolerance);
});

test("listImages lists each image once in natural order, following symlinks but not cycles", async () => {
  const directory = writeTempFiles({ "10.png": "", "a/2.png": "", "9.png": "", ".cache/1.png": "", "a/notes.txt": "" });
  mkdirSync(join(directory, "empty.png"));
  symlinkSync("..", join(directory, "a/up"));
  const otherDirectory = writeTempFiles({ "1.png": "" });
  symlinkSync(otherDirectory, join(directory, "linked"));
  symlinkSync(directory, join(otherDirectory, "back"));
  const names = ["9.png", "10.png", "a/2.png", "linked/1.png"];
  expect(await listImages(directory)).toEqual(names.map((name) => join(directory, name)));
});

test("readImage and readImageHeader reject an image whose header exceeds the pixel limit", async () => {
  const bytes = await createBlankJpeg(8, 8);
  const frameHeaderOffset = bytes.lastIndexOf(Buffer.from("ffc0001108", "hex"));
  for (const offset of [5, 7]) bytes.writeUInt16BE(16_000, frameHeaderOffset + offset);
  const path = join(writeTempFiles({ "oversized.jpg": bytes }), "oversized.jpg");
  for (const read of [readImage, readImageHeader])
    await expect(read(path)).rejects.toThrow(/oversized.*250 million pixels/);
});

/** Encodes one row of four RGB pixels, which needs no padding, as a 24-bit BMP. */
function encodeBmpRow(pixels) {
  const headerFields = Int32Array.of(66, 0, 54, 40, 4, 1, 1 | (24 << 16), 0, 12, 0, 0, 0, 0);
  const bgrValues = pixels.flatMap((pixel) => pixel.toReversed());
  return Buffer.concat([Buffer.from("BM"), Buffer.from(headerFields.buffer), Buffer.from(bgrValues)]);
}

test("BMP is decoded by its signature, and rejected if it is truncated", async () => {
  const pixels = [
    [255, 0, 0],
    [1, 2, 3],
    [0, 0, 0],
    [255, 255, 255],
  ];
  const bytes = encodeBmpRow(pixels);
  const directory = writeTempFiles({ "a.jpg": bytes, "b.bmp": bytes.subarray(0, 40) });
  expect([...(await readImage(join(directory, "a.jpg"))).data]).toEqual(pixels.flat());
  expect([...(await readGrayImage(bytes)).data.subarray(2)]).toEqual([0, 255]);
  await expect(readImage(join(directory, "b.bmp"))).rejects.toThrow(/b\.bmp: cannot be read .*invalid BMP/);
});

test.each(["a.jpg", "a.HEIC", "a.heif"])(
  "the HEIC file %s is listed, and rejected with its format's name",
  async (name) => {
    const [path] = await listImages(writeTempFiles({ [name]: "\0\0\0\x18ftypheic\0\0\0\0mif1heic" }));
    await expect(readImage(path)).rejects.toThrow(`${name}: this is a HEIC image, which is not supported. Convert it`);
  },
);

test("readImage rejects an SVG with a .jpg extension, which could embed another file", async () => {
  const directory = writeTempFiles({ "other.jpg": await createBlankJpeg(8, 8) });
  const svg = '<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8"><image href="other.jpg"/></svg>';
  writeFileSync(join(directory, "a.jpg"), svg);
  await expect(readImage(join(directory, "a.jpg"))).rejects.toThrow("cannot be read as an image");
});
