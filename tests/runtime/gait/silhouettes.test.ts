import { describe, expect, it } from "vitest";
import { areaFilter, resizePlane } from "../../../src/core/image.js";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { readGrayImage } from "../../../src/media/images.js";
import { alignSilhouette, cropSilhouetteSides } from "../../../src/runtime/gait/silhouettes.js";
import { computeMaxAbsError } from "../../support/golden.js";
import { getSharedPath, hasSharedData, readSharedJson } from "../../support/shared.js";
import { drawFrame, drawTestSilhouette } from "../../tasks/gait/sequence-fixtures.js";

const drawRectangle = (left, top, width, height, intensity = 255) =>
  drawFrame(120, 100, (x, y) => (x >= left && x < left + width && y >= top && y < top + height ? intensity : 0));

describe("alignSilhouette", () => {
  it.each([0, 50, 109])("centers a body that starts in column %i", (left) => {
    const centered = drawFrame(64, 64, (x) => (x >= 27 && x <= 37 ? 255 : 0));
    expect(alignSilhouette(drawRectangle(left, 20, 11, 64))).toEqual(centered.data);
  });

  it("scales a body to the full height, preserving its aspect ratio", () => {
    const aligned = alignSilhouette(drawRectangle(40, 20, 8, 32));
    const countWhitePixels = (row) =>
      aligned.subarray(64 * row, 64 * (row + 1)).filter((intensity) => intensity > 127).length;
    expect([0, 31, 63].map(countWhitePixels)).toEqual([16, 16, 16]);
  });

  it("treats a mask of 0 and 1 as one of 0 and 255", () => {
    expect(alignSilhouette(drawTestSilhouette(3, 1))).toEqual(alignSilhouette(drawTestSilhouette(3)));
  });

  it("returns null if the intensities sum to 10,000 or less", () => {
    expect(alignSilhouette(drawRectangle(50, 20, 4, 10, 250))).toBeNull();
    expect(alignSilhouette(drawRectangle(50, 20, 4, 10, 251))).toHaveLength(64 * 64);
  });

  it("returns null if the scaled width is 0, or the median column is the first", () => {
    expect(alignSilhouette(drawFrame(1, 200, () => 255))).toBeNull();
    expect(alignSilhouette(drawRectangle(0, 20, 1, 64))).toBeNull();
  });
});

it("cropSilhouetteSides removes ten columns from each side, in every channel", () => {
  const data = new Uint8Array(2 * 64 * 64 * 3).map((_, i) => i % 192);
  const cropped = cropSilhouetteSides({ dtype: "uint8", shape: [2, 64, 64, 3], data });
  expect(cropped.shape).toEqual([2, 64, 44, 3]);
  expect(cropped.data).toEqual(new Uint8Array(2 * 64 * 44 * 3).map((_, i) => 30 + (i % 132)));
});

it("resizePlane with areaFilter averages the covered source area", () => {
  const row = { width: 3, height: 1, data: Uint8Array.of(30, 60, 120) };
  expect([...resizePlane(row, { width: 2, height: 1 }, areaFilter)]).toEqual([40, 100]);
});

describe.skipIf(!hasSharedData)("alignSilhouette against OpenGait", () => {
  it("matches every reference frame within an intensity of 1", async () => {
    const { tensors } = await readSafetensors(getSharedPath("golden/preprocess/silhouettes.safetensors"));
    const { frames } = readSharedJson("golden/preprocess/silhouettes.json");
    expect(frames).toHaveLength(11);
    for (const { file, expected } of frames) {
      const aligned = alignSilhouette(await readGrayImage(getSharedPath(`golden/preprocess/${file}`)));
      if (expected === null) expect(aligned, file).toBeNull();
      else expect(computeMaxAbsError([...aligned], tensors[expected]), file).toBeLessThanOrEqual(1);
    }
  });
});
