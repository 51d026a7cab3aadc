import { readdirSync } from "node:fs";
import { join } from "node:path";
import sharp from "sharp";
import { expect, test } from "vitest";
import { UserError } from "../../src/core/errors.js";
import { readImage, writeImage } from "../../src/media/images.js";
import { createSolidImage, getPixelColor } from "../support/images.js";
import { createTempDirectory } from "../support/temp-directory.js";

test.each([
  ["a.png", "png"],
  ["a.jpg", "jpeg"],
  ["a.JPEG", "jpeg"],
  ["new/a.webp", "webp"],
])("writeImage writes %s as %s", async (name, format) => {
  const path = join(createTempDirectory(), name);
  await writeImage(path, createSolidImage(12, 8, 90));
  expect(await sharp(path).metadata()).toMatchObject({ format, width: 12, height: 8 });
  expect(Math.abs(getPixelColor(await readImage(path), 5, 5)[0] - 90)).toBeLessThan(3);
});

test("writeImage rejects an unsupported extension, and names the file and the supported ones", async () => {
  const directory = createTempDirectory();
  const writePromise = writeImage(join(directory, "a.bmp"), createSolidImage(4, 4, 0));
  await expect(writePromise).rejects.toThrow(UserError);
  await expect(writePromise).rejects.toThrow(/a\.bmp.*\.png/);
  expect(readdirSync(directory)).toEqual([]);
});
