import { describe, expect, test } from "vitest";
import { freezeNetwork } from "../../../src/backend/passes/freeze.js";
import { range } from "../../../src/core/math.js";
import { createFloat32Array, unstackArray } from "../../../src/core/ndarray.js";
import { countMacs } from "../../../src/graph/count.js";
import { aggregateJoints, input, shiftFrames } from "../../../src/graph/layers.js";
import { initialWeights } from "../../../src/graph/weights.js";
import {
  assertSkeletonMatches,
  computeParentJoints,
  encodePoseClip,
  findPoseModel,
  generatePoses,
} from "../../../src/runtime/action/keypoints.js";
import { scoreWindows, summarizeActivity } from "../../../src/runtime/action/timeline.js";
import { makeSkeleton, SKELETONS } from "../../../src/runtime/pose/skeleton.js";
import { applyActionDefaults } from "../../../src/tasks/action/defaults.js";
import { calibrateThreshold, listErrors } from "../../../src/tasks/action/metrics.js";
import { buildActionModel } from "../../../src/tasks/action/models/registry.js";
import { augmentPoses, getClipFrameIndices, getTeacherView } from "../../../src/tasks/action/transforms.js";
import { resolveRecipe } from "../../../src/tasks/recipe-resolution.js";
import { copyToDevice } from "../../../src/torch/functional.js";
import { scope } from "../../../src/torch/scope.js";
import { computeLrFactor } from "../../../src/train/optimizers.js";
import { buildTestModel, TEST_KEYPOINT_INPUT } from "../../onnx/models.js";

const skeleton = makeSkeleton(
  {
    joints: ["left_wrist", "neck", "right_wrist"],
    limbs: [
      [0, 1],
      [1, 2],
    ],
  },
  "test",
);
const INPUT = { ...TEST_KEYPOINT_INPUT, width: 3, frames: 2, skeleton };
const toPose = (...points) => points.map(([x, y, score = 1]) => ({ x, y, score }));
const POSES = [toPose([0, 0], [3, 4], [6, 2]), toPose([1, 0], [4, 4], [7, 5])];

/** Returns the decoded features, [T, V, 9]. */
function encodeFeatures(poses) {
  const { data } = encodePoseClip(poses, INPUT);
  const frames = unstackArray(
    createFloat32Array(
      Array.from(data, (byte) => (byte - 128) / 32),
      [poses.length, 3, 9],
    ),
  );
  return frames.map((frame) => unstackArray(frame).map((joint) => Array.from(joint.data)));
}

describe("encodePoseClip", () => {
  test("does not depend on the person's position or size", () => {
    const movedPoses = POSES.map((pose) => pose.map(({ x, y, score }) => ({ x: 8 * x + 500, y: 8 * y - 70, score })));
    expect(encodeFeatures(movedPoses)).toEqual(encodeFeatures(POSES));
  });

  test("gives each joint its bone direction, velocity and score", () => {
    const [[first], [second]] = encodeFeatures(POSES);
    expect(first.slice(4)).toEqual([0, 0, expect.closeTo(-0.6, 1), expect.closeTo(-0.8, 1), 1]);
    expect([Math.sign(second[4]), second[5]]).toEqual([1, 0]);
  });

  test("ignores the coordinates of missing keypoints, and zeroes their features and frames with no person", () => {
    const createPoses = (x) => [POSES[0].with(2, { x, y: 0, score: 0 }), []];
    const features = encodeFeatures(createPoses(1000));
    expect(encodeFeatures(createPoses(Number.NaN))).toEqual(features);
    expect([features[0][2], features[1]].flat(2)).toEqual(Array(36).fill(0));
    expect(encodeFeatures([[], []]).flat(2)).toEqual(Array(54).fill(0));
  });
});

test("computeParentJoints roots each connected part at its center", () => {
  expect(
    computeParentJoints({
      joints: [..."abcd"],
      limbs: [
        [0, 1],
        [1, 2],
      ],
    }),
  ).toEqual([1, -1, 1, -1]);
});

test("augmentPoses swaps left and right on flip, and flips only a skeleton with flip indices", () => {
  const augmentation = { scales: [1], mirrorChance: 1, seedKey: [0] };
  const listPoints = ([pose]) => pose.map(({ x, y }) => [x + 0, y + 0]);
  expect(listPoints(augmentPoses(POSES, INPUT, augmentation))).toEqual([
    [-6, 2],
    [-3, 4],
    [0, 0],
  ]);
  const unpairedInput = { ...INPUT, skeleton: { ...skeleton, mirror: null } };
  expect(listPoints(augmentPoses(POSES, unpairedInput, augmentation))).toEqual(listPoints(POSES));
});

test("a keypoint teacher's clip covers the same seconds as an RGB student's, at any speed", () => {
  const student = { stream: "rgb", frameRate: 25, frames: 4, stride: 25, sampling: "consecutive" };
  const teacher = getTeacherView(INPUT, student);
  for (const seed of range(20)) {
    const augmentation = { scales: [1], speed: 1.5, seedKey: [seed] };
    const [studentTimes, teacherTimes] = [student, teacher].map((view) =>
      getClipFrameIndices({ input: view, sourceFrameCount: 20 * view.frameRate, augmentation }).map(
        (index) => index / view.frameRate,
      ),
    );
    for (const [step, seconds] of studentTimes.entries()) {
      expect(Math.abs(teacherTimes[(step * teacher.frames) / 4] - seconds)).toBeLessThan(0.25);
    }
  }
});

describe("pose models", () => {
  const createCandidate = (joints, fingerprint) => ({ card: { skeleton: { joints } }, fingerprint });
  const superset = createCandidate(["RightWrist", "nose", "neck", "left wrist"], "other");

  test("a skeleton that lacks a joint is refused, and the training model is preferred", () => {
    const [partial, original] = [createCandidate(["neck"], "abc"), createCandidate(skeleton.joints, "abc")];
    expect(() => assertSkeletonMatches(INPUT, partial.card, "p.onnx")).toThrow(/p.onnx.*left_wrist, right_wrist/);
    expect([[partial], [partial, superset], [superset, original]].map((list) => findPoseModel(INPUT, list))).toEqual([
      undefined,
      superset,
      original,
    ]);
  });

  test("generatePoses selects joints by name, and tracks a repeated frame once", async () => {
    const times = [];
    const next = async ({ hasPerson }, seconds) =>
      times.push(seconds) && (hasPerson ? [{ keypoints: [..."rxnl"] }] : []);
    const frame = { hasPerson: true };
    const poses = await Array.fromAsync(
      generatePoses([frame, frame, {}], { ...superset, track: () => ({ next }) }, INPUT),
    );
    expect([poses, times]).toEqual([
      [[..."lnr"], [..."lnr"], []],
      [0, 0.25],
    ]);
  });
});

describe("unknown actions", () => {
  const createPrediction = (probability, label = 0) => ({
    scores: [probability, 1 - probability].map(Math.log),
    label,
  });

  test("calibrateThreshold takes a quantile of the correct predictions, and needs nine", () => {
    const predictions = range(39).map((index) => createPrediction(0.6 + index / 100));
    const threshold = calibrateThreshold([...predictions, createPrediction(0.55, 1)], 0.1);
    expect(threshold).toEqual({ score: expect.closeTo(0.63), falseRejects: 10 });
    expect(calibrateThreshold(predictions.slice(0, 8), 0.1)).toBeUndefined();
  });

  test("listErrors puts the most confident error first", () => {
    const errors = listErrors([createPrediction(0.6, 1), createPrediction(0.99), createPrediction(0.1)]);
    expect(errors.map(({ sampleIndex, predictedClass }) => [sampleIndex, predictedClass])).toEqual([
      [2, 1],
      [0, 0],
    ]);
  });

  test("a window is unknown below the threshold or with no person, and a video if all its windows are", async () => {
    const card = { input: INPUT, classes: ["a", "b"] };
    const run = async () => createFloat32Array([0.8, 0.2].map(Math.log));
    const windows = await scoreWindows({ card, run }, [...POSES, [], []]);
    const listUnknown = (threshold) => {
      const activity = summarizeActivity([windows], card.classes, { threshold });
      return [activity, ...activity.timeline].map(({ unknown }) => unknown);
    };
    expect(listUnknown(0)).toEqual([undefined, undefined, true]);
    expect(listUnknown(0.9)).toEqual([true, true, true]);
  });
});

describe("models", () => {
  function runGraph(graph, array, weights = initialWeights(graph, 0)) {
    using network = freezeNetwork(graph, weights, { device: "cpu", precision: "float32" });
    return scope(() => Object.values(network.forward(copyToDevice(array)))[0].numbers());
  }

  test.each([
    [1, [0, 1, 2]],
    [-2, [3, 0, 0]],
    [4, [0, 0, 0]],
  ])("shiftFrames by %d fills with zeros", (offset, expected) => {
    const clip = createFloat32Array([1, 2, 3], [1, 1, 3, 1, 1]);
    expect(runGraph({ y: shiftFrames(input(1, 3, 1, 1), offset) }, clip)).toEqual(expected);
  });

  test("aggregateJoints applies each adjacency matrix to its own channels", () => {
    const adjacency = [
      [
        [1, 0],
        [0, 1],
      ],
      [
        [0, 10],
        [0, 0],
      ],
    ];
    const features = createFloat32Array([1, 2, 3, 4, 5, 6, 7, 8], [1, 4, 1, 1, 2]);
    expect(runGraph({ y: aggregateJoints(input(4, 1, 1, 2), "A", adjacency) }, features)).toEqual([1, 52, 3, 74]);
  });

  test("a step of tsm-mobilenetv2 depends on earlier frames, and not on later ones", () => {
    const { graph, weights } = buildTestModel("action", "tsm-mobilenetv2");
    const computeStepLogits = (frameValues) => {
      const data = range(3).flatMap(() => frameValues.flatMap((value) => Array(36 * 48).fill(value)));
      return runGraph({ y: graph.stepLogits }, createFloat32Array(data, [1, 3, 2, 36, 48]), weights).slice(0, 2);
    };
    const [first, second] = computeStepLogits([1, 1]);
    expect(computeStepLogits([1, -1])[0]).toBe(first);
    expect(computeStepLogits([-1, 1])[1]).not.toBe(second);
  });

  test("the default keypoint student has under 20 MMACs, and its warm-up ends early in a short run", async () => {
    const recipe = await resolveRecipe("action", undefined, { poseModel: "pose.onnx" });
    const poseSource = { skeleton: SKELETONS.coco, poseModel: INPUT.poseModel };
    const [{ model, schedule }, clipInput] = applyActionDefaults(recipe, 90, ["a", "b"], { poseSource, notify() {} });
    expect(countMacs(buildActionModel(model, 100, clipInput), clipInput.frames)).toBeLessThan(20e6);
    expect(computeLrFactor({ ...schedule, name: "constant" }, 9, 50)).toBe(1);
  });
});
