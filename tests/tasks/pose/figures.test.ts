import { describe, expect, test } from "vitest";
import { range } from "../../../src/core/math.js";
import { createFloat32Array } from "../../../src/core/ndarray.js";
import { readImage } from "../../../src/media/images.js";
import { createLabelDifferenceGrid } from "../../../src/tasks/pose/heatmap-figures.js";
import { describeLowConfidence } from "../../../src/tasks/pose/metrics/confidence.js";
import { createLargestErrorRows } from "../../../src/tasks/pose/visualization.js";
import { getPixelColor } from "../../support/images.js";

/** Loads black crops. `box` fills the 192 × 192 thumbnail, so image and thumbnail coordinates are equal. */
const loader = {
  loadPixels: async (_, { width, height }) => ({
    dtype: "uint8",
    shape: [1, height, width, 3],
    data: new Uint8Array(width * height * 3),
  }),
};
const box = { center: { x: 96, y: 96 }, width: 192, height: 192 };

test("the largest disagreements come from different groups first, with both skeletons", async () => {
  const createComparison = (image, error, time) => ({
    instance: { image, box, time },
    group: image,
    predicted: [
      { x: error, y: 0 },
      { x: 0, y: 0 },
    ],
    reference: [{ x: 0, y: 0 }, null],
  });
  const comparisons = [
    ...range(9).map((time) => createComparison("a.mp4", 96 - time, time)),
    createComparison("b.jpg", 2),
  ];
  const [{ pictures }] = await createLargestErrorRows(comparisons, [[0, 1]], loader);
  expect(pictures).toHaveLength(8);
  expect([pictures[0].caption, pictures[7].caption]).toEqual(["a.mp4 at 0.0 s: 50%", "b.jpg: 1%"]);
  expect(pictures[0].pose.joints).toMatchObject([{ found: { x: 96 }, label: { x: 0 } }, { label: null }]);
});

const heatmaps = createFloat32Array(
  range(2 * 16 * 16).map((index) => Number(index === 256 + 8 * 16 + 12)),
  [1, 2, 16, 16],
);

// In both outputs, the teacher's second joint is at (144, 96), and its first has no confidence.
test.each([
  ["heatmaps", undefined, heatmaps],
  ["keypoints", "keypoints", createFloat32Array([0, 0, 0, 48, 32, 1], [1, 2, 3])],
])(
  "the difference from a teacher of %s is blue at the label and orange at the prediction",
  async (_, codec, output) => {
    const card = { task: "pose", codec, input: { width: 64, height: 64 }, skeleton: { joints: ["nose", "neck"] } };
    const teacher = { name: "teacher", model: { card, predictor: { run: async () => output } } };
    const people = [144, 48].map((x) => ({ image: `${x}.jpg`, box, joints: [{ x, y: 96 }] }));
    const teacherPoses = people.map(() => [{ x: 144, y: 96, score: 1 }]);
    const { rows } = await createLabelDifferenceGrid(
      teacher,
      { people, teacherPoses },
      { joints: ["neck"] },
      { loader },
    );
    expect(rows.map(({ name }) => name)).toEqual(["image", "labels", "teacher", "difference"]);
    expect([rows[0].pictures[0].caption, rows[3].pictures[0].caption]).toEqual(["48.jpg", "neck"]);
    const [wrong, right] = await Promise.all(
      rows[3].pictures.map(({ jpeg }) => readImage(Buffer.from(jpeg, "base64"))),
    );
    const computeBlueness = (image, x) => getPixelColor(image, x, 96)[2] - getPixelColor(image, x, 96)[0];
    expect(computeBlueness(wrong, 48)).toBeGreaterThan(100);
    expect(computeBlueness(wrong, 144)).toBeLessThan(-100);
    expect(Math.abs(computeBlueness(right, 144))).toBeLessThan(30);
  },
);

describe("describeLowConfidence", () => {
  const joints = ["nose", "neck", "hip", "bar"];
  const describePose = (scores, card) =>
    describeLowConfidence([scores.map((score) => score && { x: 0, y: 0, score })], joints, {
      skeleton: { joints },
      ...card,
    });

  test("reports a model if more than half of the present keypoints are under the threshold", () => {
    expect(describePose([0.1, 0.1, 0.9, 0.9])).toBeUndefined();
    expect(describePose([0.1, 0.1, 0.9, undefined])).toMatch(/^67% of its keypoints score under 0.2.*--steps/);
  });

  test("judges an extended model by its added joints", () => {
    expect(describePose([0.9, 0.9, 0.9, 0.1], { baseJointCount: 3 })).toMatch(/^100% of its added keypoints/);
  });
});
