import { beforeAll, describe, expect, test } from "vitest";
import { normalizePixels } from "../../../src/backend/predictor.js";
import { IMAGENET_NORMALIZATION } from "../../../src/core/card.js";
import { mapValues } from "../../../src/core/collections.js";
import {
  boxFromCorner,
  computeCropToImageAffine,
  computeDistance,
  expandToAspectRatio,
  invertAffine,
  transformPoint,
} from "../../../src/core/geometry.js";
import { warpAffine } from "../../../src/core/image.js";
import { mean, range } from "../../../src/core/math.js";
import { stackArrays, unstackArray } from "../../../src/core/ndarray.js";
import { Random } from "../../../src/core/random.js";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { averageFlipTest, decodeHeatmaps } from "../../../src/runtime/pose/codecs.js";
import { makeSkeleton, SKELETONS } from "../../../src/runtime/pose/skeleton.js";
import { createGaussianTargets } from "../../../src/tasks/pose/losses.js";
import { POSE_RECIPE_SPEC } from "../../../src/tasks/pose/recipes.js";
import { createPoseAdapter } from "../../../src/tasks/pose/teacher.js";
import { sampleAugmentedCrop, toLabelArrays, transformJointsToCrop } from "../../../src/tasks/pose/transforms.js";
import { copyToDevice, tensor } from "../../../src/torch/functional.js";
import { withTensorScope } from "../../support/engine.js";
import { computeMaxAbsError } from "../../support/golden.js";
import { getSharedPath, hasSharedData, readSharedJson } from "../../support/shared.js";

const getAugmentConfig = (name) => POSE_RECIPE_SPEC.schema.parse(POSE_RECIPE_SPEC.presets[name]).augment;
const toPoint = ([x, y]) => ({ x, y });
const toCoordinates = (points) => points.flatMap(({ x, y }) => [x, y]);

function createTargets(points, size, config, labelled = points.map(() => 1)) {
  const joints = tensor(toCoordinates(points), [1, points.length, 2]);
  return createGaussianTargets(joints, tensor(labelled, [1, points.length]), { input: size }, config);
}

describe("sampleAugmentedCrop", () => {
  const size = { width: 48, height: 64 };
  const box = boxFromCorner(20, 10, 60, 80);
  const sampleCrops = (person, skeleton, config) =>
    range(3000).map((i) => sampleAugmentedCrop(person, skeleton, size, config, new Random(i)));

  test("keeps keypoints aligned with the pixels, and swaps left and right on flip", () => {
    const skeleton = makeSkeleton({ joints: ["left_hand", "right_hand", "tail"] }, "test");
    const joints = [{ x: 40, y: 45 }, { x: 60, y: 55 }, null];
    const image = { width: 100, height: 100, channels: 2, data: new Uint8Array(20_000) };
    for (const i of range(20_000))
      image.data[i] = computeDistance(joints[i % 2], { x: (i >> 1) % 100, y: Math.floor(i / 200) }) < 3 ? 255 : 0;

    const crops = sampleCrops({ box, joints }, skeleton, getAugmentConfig("code-mpii")).slice(0, 40);
    expect(new Set(crops.map(({ flipped }) => flipped)).size).toBe(2);
    for (const crop of crops) {
      const { data } = warpAffine(image, computeCropToImageAffine(crop, size), size);
      const [left, right, tail] = transformJointsToCrop(joints, skeleton, crop, size);
      const getPixel = ({ x, y }, channel) => data[(Math.round(y) * size.width + Math.round(x)) * 2 + channel];
      expect(Math.min(getPixel(left, crop.flipped ? 1 : 0), getPixel(right, crop.flipped ? 0 : 1))).toBeGreaterThan(
        200,
      );
      expect(tail).toBeNull();
    }
  });

  test.each([
    ["code-mpii", 60, 0.6],
    ["paper-mpii", 30, 1],
  ])("%s rotates by up to %d degrees, with probability %d", (name, maxDegrees, probability) => {
    const crops = sampleCrops({ box, joints: [] }, SKELETONS.mpii, getAugmentConfig(name));
    const angles = crops.map(({ degrees }) => Math.abs(degrees));
    const scales = crops.map(({ width }) => width / 60);
    expect(Math.max(...angles)).toBeCloseTo(maxDegrees, 0);
    expect(mean(angles.map((angle) => Number(angle > 0)))).toBeCloseTo(probability, 1);
    expect(computeMaxAbsError([Math.min(...scales), Math.max(...scales)], [0.75, 1.25])).toBeLessThan(0.001);
    expect(mean(crops.map(({ flipped }) => Number(flipped)))).toBeCloseTo(0.5, 1);
  });

  test("centers half-body crops on the upper body more often than the lower, and requires nine joints", () => {
    const joints = range(17).map((joint) => ({ x: 40 + joint, y: 5 * joint }));
    const computeFractionCenteredAt = (crops, y) => mean(crops.map(({ center }) => Number(center.y === y)));
    const crops = sampleCrops({ box, joints }, SKELETONS.coco, getAugmentConfig("code-coco"));
    expect(
      computeMaxAbsError(
        [computeFractionCenteredAt(crops, 25), computeFractionCenteredAt(crops, 67.5)],
        [0.3 * 0.69, 0.3 * 0.31],
      ),
    ).toBeLessThan(0.02);
    const eightJoints = joints.map((joint, index) => (index < 8 ? joint : null));
    expect(
      computeFractionCenteredAt(
        sampleCrops({ box, joints: eightJoints }, SKELETONS.coco, getAugmentConfig("code-coco")),
        50,
      ),
    ).toBe(1);
  });

  test("never flips a skeleton with no left/right pairs", () => {
    const skeleton = makeSkeleton({ joints: ["1", "2"] }, "test");
    expect(sampleCrops({ box, joints: [] }, skeleton, getAugmentConfig("cpu")).some(({ flipped }) => flipped)).toBe(
      false,
    );
  });
});

test("warpAffine interpolates bilinearly, and pads with zeros", () => {
  const image = { width: 2, height: 1, channels: 1, data: Uint8Array.of(100, 200) };
  const { data } = warpAffine(image, [0.5, 0, -1, 0, 0.5, 0], { width: 7, height: 2 });
  expect([...data]).toEqual([0, 50, 100, 150, 200, 100, 0, 0, 25, 50, 75, 100, 50, 0]);
});

test(
  "normalizePixels applies the first mean and std to blue for a BGR model",
  withTensorScope(() => {
    const input = { channels: "bgr", mean: [0.5, 0, 0], std: [0.25, 1, 1] };
    expect(normalizePixels(tensor([0, 0, 255], [1, 1, 1, 3], { dtype: "uint8" }), input).numbers()).toEqual([2, 0, 0]);
  }),
);

test(
  "createPoseAdapter uses the teacher's input size, channel order and normalization",
  withTensorScope(() => {
    const createCard = (input) => ({ skeleton: { joints: ["nose"] }, input });
    const teacher = createCard({ width: 1, height: 1, channels: "bgr", mean: [0.5, 0, 0], std: [0.25, 1, 1] });
    const student = createCard({ width: 2, height: 2, ...IMAGENET_NORMALIZATION });
    const batch = {
      pixels1x1: tensor([0, 0, 255], [1, 1, 1, 3], { dtype: "uint8" }),
      pixels2x2: tensor(range(12), [1, 2, 2, 3], { dtype: "uint8" }),
    };
    expect(createPoseAdapter(teacher, student, "cpu").getInput(batch).numbers()).toEqual([2, 0, 0]);
  }),
);

test(
  "createGaussianTargets gives an unlabelled joint a zero target and zero weight",
  withTensorScope(() => {
    const { joints, labelled } = mapValues(toLabelArrays([[{ x: 8, y: 8 }, null]]), (array) => copyToDevice(array));
    const { target, weight } = createGaussianTargets(joints, labelled, { input: { width: 64, height: 64 } }, {});
    expect([...weight.numbers(), ...target.max([2, 3]).numbers()]).toEqual([1, 0, 1, 0]);
  }),
);

test(
  "createGaussianTargets normalizes a target to sum to 1, apart from its truncated tails",
  withTensorScope(() => {
    const { target } = createTargets([{ x: 128, y: 128 }], { width: 256, height: 256 }, { normalized: true });
    expect(target.sum().item()).toBeCloseTo(0.998, 3);
  }),
);

test(
  "createPoseAdapter aligns heatmaps of another size, aspect ratio and joint order with the student's",
  withTensorScope(() => {
    const createCard = (joints, width, height) => ({
      skeleton: { joints },
      input: { width, height, ...IMAGENET_NORMALIZATION },
    });
    const teacher = createCard(["Tail", "R-Hand", "nose"], 192, 256);
    const student = createCard(["nose", "right_hand"], 128, 128);
    const crop = boxFromCorner(100, 50, 200, 200);
    const nose = { x: 150, y: 75 };
    const hand = { x: 250, y: 200 };
    const createTargetHeatmaps = (joints, { input }) => {
      const cropJoints = transformJointsToCrop(joints, {}, expandToAspectRatio(crop, input), input);
      return createTargets(cropJoints, input, {}).target;
    };
    const aligned = createPoseAdapter(teacher, student, "cpu").alignOutputs({
      heatmaps: createTargetHeatmaps([crop.center, hand, nose], teacher),
    });
    const decoded = decodeHeatmaps(unstackArray(aligned.heatmaps.read())[0], crop);
    const rescaled = createPoseAdapter(student, { ...student, peak: 0.25 }, "cpu").alignOutputs(aligned);
    expect(rescaled.heatmaps.max().item()).toBe(aligned.heatmaps.max().item() / 4);
    expect(aligned.heatmaps.shape).toEqual([1, 2, 32, 32]);
    expect(computeMaxAbsError(toCoordinates(decoded), toCoordinates([nose, hand]))).toBeLessThan(200 / 32 / 2);
  }),
);

describe.skipIf(!hasSharedData)("preprocessing against the FPD code", () => {
  let golden;
  let tensors;
  beforeAll(async () => {
    golden = readSharedJson("golden/preprocess/pose.json");
    ({ tensors } = await readSafetensors(getSharedPath("golden/preprocess/pose.safetensors")));
  });
  const toCrop = ({ center, scale, degrees }) => ({
    center: toPoint(center),
    width: 200 * scale[0],
    height: 200 * scale[1],
    degrees,
  });
  const toSize = ([width, height]) => ({ width, height });
  const toFlipIndices = (pairs, jointCount) =>
    range(jointCount).map(
      (joint) => pairs.find((pair) => pair.includes(joint))?.find((other) => other !== joint) ?? joint,
    );

  test("computeCropToImageAffine matches in matrices and points", () => {
    for (const example of golden.affine) {
      const toImage = computeCropToImageAffine(toCrop(example), toSize(example.size));
      const points = example.points.map((xy) => transformPoint(invertAffine(toImage), toPoint(xy)));
      expect(computeMaxAbsError([...toImage], example.cropToImage.flat())).toBeLessThan(1e-4);
      expect(computeMaxAbsError([...invertAffine(toImage)], example.imageToCrop.flat())).toBeLessThan(1e-4);
      expect(computeMaxAbsError(toCoordinates(points), example.pointsInCrop.flat())).toBeLessThan(1e-4);
    }
  });

  test("warpAffine matches in cropped pixels", () => {
    for (const example of golden.crop) {
      const { shape, data } = tensors[example.image];
      const image = { height: shape[0], width: shape[1], channels: 3, data };
      const size = toSize(example.size);
      const cropped = warpAffine(image, computeCropToImageAffine(toCrop(example), size), size).data;
      const errors = Array.from(tensors[example.expected].data, (value, i) => Math.abs(value - cropped[i]));
      expect(Math.max(...errors)).toBeLessThanOrEqual(5);
      expect(mean(errors)).toBeLessThanOrEqual(0.3);
    }
  });

  test(
    "createGaussianTargets matches in targets and weights",
    withTensorScope(() => {
      for (const { sigma, cropSize, joints, annotated, heatmaps, weights } of golden.targets) {
        const { target, weight } = createTargets(joints.map(toPoint), toSize(cropSize), { sigma }, annotated);
        expect(weight.numbers()).toEqual(weights);
        expect(computeMaxAbsError(target, tensors[heatmaps])).toBeLessThan(1e-6);
      }
    }),
  );

  test("transformJointsToCrop matches in flipped joints", () => {
    const { imageWidth, pairs, joints, annotated, expectedJoints, expectedAnnotated } = golden.mirrorJoints;
    const toJoints = (points, flags) => points.map((xy, i) => (flags[i] ? toPoint(xy) : null));
    // This crop is the full image, flipped.
    const size = { width: imageWidth, height: 100 };
    const crop = { center: { x: imageWidth / 2 - 1, y: 50 }, ...size, flipped: true };
    const flipped = transformJointsToCrop(toJoints(joints, annotated), { mirror: toFlipIndices(pairs, 4) }, crop, size);
    expect(flipped).toEqual(toJoints(expectedJoints, expectedAnnotated));
  });

  test("averageFlipTest matches in averaged heatmaps", () => {
    const { direct, outputForMirroredCrop, pairs, merged } = golden.flipTest;
    const flipped = unstackArray(tensors[outputForMirroredCrop]);
    const averaged = unstackArray(tensors[direct]).map((sampleHeatmaps, i) =>
      averageFlipTest(sampleHeatmaps, flipped[i], toFlipIndices(pairs, 5)),
    );
    expect(computeMaxAbsError(stackArrays(averaged), tensors[merged])).toBeLessThan(1e-6);
  });

  test("decodeHeatmaps matches in keypoints and scores", () => {
    for (const { heatmaps, center, scale, imagePoints, scores } of golden.decode) {
      for (const [i, sampleHeatmaps] of unstackArray(tensors[heatmaps]).entries()) {
        const keypoints = decodeHeatmaps(sampleHeatmaps, toCrop({ center: center[i], scale: scale[i] }));
        expect(computeMaxAbsError(toCoordinates(keypoints), imagePoints[i].flat())).toBeLessThan(1e-3);
        expect(
          computeMaxAbsError(
            keypoints.map(({ score }) => score),
            scores[i],
          ),
        ).toBeLessThan(1e-6);
      }
    }
  });
});
