import { describe, expect, test } from "vitest";
import { boxFromCorner, computeDistance } from "../../src/core/geometry.js";
import { range } from "../../src/core/math.js";
import { createFloat32Array, unstackArray } from "../../src/core/ndarray.js";
import { getKeypointCodec } from "../../src/runtime/pose/codecs.js";
import { createGaussianTargets } from "../../src/tasks/pose/losses.js";
import { tensor } from "../../src/torch/functional.js";
import { scope } from "../../src/torch/scope.js";

const input = { width: 96, height: 128 };
const crop = boxFromCorner(0, 0, input.width, input.height);
const points = range(20).map((index) => ({ x: 20 + 2.37 * index, y: 100 - 3.11 * index }));

function encodeKeypoints(card, keypoints) {
  const joints = () =>
    tensor(
      keypoints.flatMap(({ x, y }) => [x, y]),
      [1, keypoints.length, 2],
    );
  const labelled = () =>
    tensor(
      keypoints.map(() => 1),
      [1, keypoints.length],
    );
  return unstackArray(scope(() => createGaussianTargets(joints(), labelled(), card, {}).target.read()))[0];
}

const computeMaxError = (keypoints) =>
  Math.max(...keypoints.map((point, index) => computeDistance(point, points[index])));

describe.each([
  ["subpixel", { input, codec: "subpixel" }],
  ["UDP", { input, udp: true }],
])("the %s codec", (_, card) => {
  const codec = getKeypointCodec(card);

  test("decodes its own targets to within a tenth of an input pixel", () => {
    expect(computeMaxError(codec.decode(encodeKeypoints(card, points), crop))).toBeLessThan(0.1);
  });

  test("adds no offset in the flip test", () => {
    const flippedPoints = points.map(({ x, y }) => ({ x: input.width - 1 - x, y })).toReversed();
    const flipIndices = range(points.length).toReversed();
    const merged = codec.mergeFlipped(encodeKeypoints(card, points), encodeKeypoints(card, flippedPoints), flipIndices);
    expect(computeMaxError(codec.decode(merged, crop))).toBeLessThan(0.1);
  });
});

test("a card without a codec rounds its targets to a heatmap pixel", () => {
  const keypoints = getKeypointCodec({ input }).decode(encodeKeypoints({ input }, points), crop);
  expect(keypoints.map(({ x }) => x)).toEqual(points.map(({ x }) => 4 * Math.round(x / 4)));
});

test("the subpixel codec decodes an all-zero heatmap to a finite keypoint with score 0", () => {
  const heatmaps = createFloat32Array(Array(32 * 24).fill(0), [1, 32, 24]);
  expect(getKeypointCodec({ input, codec: "subpixel" }).decode(heatmaps, crop)).toEqual([{ x: 0, y: 0, score: 0 }]);
});

test("the keypoints codec averages nearby flip test predictions, and keeps the more confident of distant ones", () => {
  const codec = getKeypointCodec({ input, codec: "keypoints" });
  const output = createFloat32Array([10, 20, 0.5, 50, 60, 0.25], [2, 3]);
  const flippedOutput = createFloat32Array([15, 100, 0.75, 83, 22, 1], [2, 3]);
  expect(codec.decode(codec.mergeFlipped(output, flippedOutput, [1, 0]), boxFromCorner(100, 0, 192, 256))).toEqual([
    { x: 122, y: 42, score: 0.75 },
    { x: 260, y: 200, score: 0.5 },
  ]);
});
