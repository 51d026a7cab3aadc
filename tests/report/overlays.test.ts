import { expect, test } from "vitest";
import { range } from "../../src/core/math.js";
import { drawPoses } from "../../src/report/overlays.js";
import { makeSkeleton } from "../../src/runtime/pose/skeleton.js";
import { createSolidImage, getPixelColor } from "../support/images.js";

const ORANGE = [230, 159, 0];
const BLUE = [86, 180, 233];
const WHITE = [255, 255, 255];
const GRAY = [100, 100, 100];
const image = createSolidImage(200, 200, 100);
const createKeypoint = (x, y, score = 1) => ({ x, y, score });
const createSkeleton = (definition) => makeSkeleton(definition, "test");
const triangle = createSkeleton({ joints: ["RShoulder", "shoulder.L", "neck"] });
const corners = [createKeypoint(20, 160), createKeypoint(180, 160), createKeypoint(100, 20)];
const getCornerColors = (pixels) => corners.map(({ x, y }) => getPixelColor(pixels, x, y));

test("drawPoses colors joints and limbs by body side, without modifying the input", async () => {
  const overlay = await drawPoses(image, [corners], triangle);
  expect(getCornerColors(overlay)).toEqual([BLUE, ORANGE, WHITE]);
  expect([getPixelColor(overlay, 60, 90), getPixelColor(overlay, 140, 90), getPixelColor(overlay, 100, 160)]).toEqual([
    BLUE,
    ORANGE,
    WHITE,
  ]);
  expect(getCornerColors(image)).toEqual([GRAY, GRAY, GRAY]);
});

test.each([
  [
    [1, 0, 2],
    [ORANGE, BLUE, WHITE],
  ],
  [null, [WHITE, WHITE, WHITE]],
])("drawPoses infers body sides from the mirror list %j if joint names have none", async (mirror, expectedColors) => {
  const overlay = await drawPoses(image, [corners], createSkeleton({ joints: ["a", "b", "c"], mirror }));
  expect(getCornerColors(overlay)).toEqual(expectedColors);
  expect(getPixelColor(overlay, 100, 160)).toEqual(GRAY);
});

test("drawPoses omits joints below the score threshold, and their limbs", async () => {
  const person = corners.with(2, createKeypoint(100, 20, 0.1));
  const overlay = await drawPoses(image, [person], triangle);
  expect([getPixelColor(overlay, 100, 20), getPixelColor(overlay, 60, 90), getPixelColor(overlay, 100, 160)]).toEqual([
    GRAY,
    GRAY,
    WHITE,
  ]);
  expect(getPixelColor(await drawPoses(image, [person], triangle, 0.05), 100, 20)).toEqual(WHITE);
});

test("drawPoses returns an unchanged image if no joint is visible", async () => {
  const invisiblePose = [createKeypoint(5, 5, 0), createKeypoint(Number.NaN, 5), createKeypoint(9, 9, 0)];
  const { data } = await drawPoses(image, [invisiblePose], triangle);
  expect(Buffer.compare(data, image.data)).toBe(0);
});

test("drawPoses centers a joint on the pixel at its coordinates", async () => {
  const overlay = await drawPoses(
    createSolidImage(21, 21, 0, 1),
    [[createKeypoint(8, 12)]],
    createSkeleton({ joints: ["tip"] }),
  );
  const pixels = range(21 * 21).map((index) => [index % 21, Math.floor(index / 21)]);
  const computeMoment = (getWeight) =>
    pixels.reduce((total, [x, y]) => total + getWeight(x, y) * getPixelColor(overlay, x, y)[0], 0);
  expect(computeMoment((x) => x) / computeMoment(() => 1)).toBeCloseTo(8, 1);
  expect(computeMoment((_, y) => y) / computeMoment(() => 1)).toBeCloseTo(12, 1);
});

test("drawPoses scales the line width with the size of the pose", async () => {
  const oneLimbSkeleton = createSkeleton({ joints: ["a", "b"], limbs: [[0, 1]] });
  const measureLineWidth = async (halfLength) => {
    const overlay = await drawPoses(
      createSolidImage(800, 40, 100),
      [[createKeypoint(400 - halfLength, 20), createKeypoint(400 + halfLength, 20)]],
      oneLimbSkeleton,
    );
    return range(40).filter((y) => getPixelColor(overlay, 400, y)[0] !== 100).length;
  };
  expect(await measureLineWidth(350)).toBeGreaterThan(2 * (await measureLineWidth(30)));
});
