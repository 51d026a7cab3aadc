import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { renderContactSheet } from "../../src/report/contact-sheet.js";
import { createSolidImage } from "../support/images.js";
import { createTempDirectory } from "../support/temp-directory.js";

// Fontconfig is initialized once, for the first label, so every test in this file runs without fonts.
const fontConfig = join(createTempDirectory(), "fonts.conf");
writeFileSync(fontConfig, "<fontconfig/>");
vi.stubEnv("FONTCONFIG_FILE", fontConfig);

const findPixelPositions = ({ width, channels, data }, intensity) =>
  [...data.keys()]
    .filter((index) => index % channels === 0 && data[index] === intensity)
    .map((index) => ({ x: (index / channels) % width, y: Math.floor(index / channels / width) }));

test("renderContactSheet lays out uncropped images of any size and channel count in row-major order", async () => {
  const sheet = await renderContactSheet([
    { label: "", images: [createSolidImage(40, 30, 10), createSolidImage(21, 50, 20, 1)] },
    { label: "", images: [createSolidImage(40, 30, 30)] },
  ]);
  const [topLeft, topRight, bottomLeft] = [10, 20, 30].map((intensity) => findPixelPositions(sheet, intensity));
  expect(sheet.channels).toBe(3);
  expect([topLeft.length, topRight.length, bottomLeft.length]).toEqual([40 * 30, 21 * 50, 40 * 30]);
  expect(topRight[0].x).toBeGreaterThan(topLeft.at(-1).x);
  expect(bottomLeft[0].y).toBeGreaterThan(topRight.at(-1).y);
  expect(bottomLeft[0].x).toBe(topLeft[0].x);
});

test.each(['</text><rect width="999" height="999"/><text>', "R&D's <1>", "bell\u0007 \ud800", "日本 😀"])(
  "renderContactSheet renders the label %j as one line of text",
  async (label) => {
    const sheet = await renderContactSheet([{ label, images: [createSolidImage(40, 40, 255)] }]);
    const lastTextIndex = sheet.data.findLastIndex((value) => value !== 255);
    expect(lastTextIndex / (3 * sheet.width)).toBeLessThan(sheet.height - 40);
  },
);

test("renderContactSheet returns a white image for no rows", async () => {
  expect(new Set((await renderContactSheet([])).data)).toEqual(new Set([255]));
});
