import { expect, test } from "vitest";
import { toRgbPixels } from "../../src/runtime/platform.js";

test.each([0, 1, 4])("toRgbPixels drops the alpha channel of RGBA bytes at byte offset %i", (byteOffset) => {
  const data = Uint8Array.from({ length: byteOffset + 5 * 3 * 4 }, (_, index) => 255 - 3 * index).subarray(byteOffset);
  expect(toRgbPixels({ width: 5, height: 3, data }).data).toEqual(data.filter((_, index) => index % 4 < 3));
});
