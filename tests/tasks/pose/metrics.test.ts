import { describe, expect, it } from "vitest";
import { boxFromCorner } from "../../../src/core/geometry.js";
import { range } from "../../../src/core/math.js";
import { makeSkeleton, SKELETONS } from "../../../src/runtime/pose/skeleton.js";
import { computeAveragePrecision } from "../../../src/tasks/pose/metrics/average-precision.js";
import { applyOksNms, computeOks, getOksSigmas } from "../../../src/tasks/pose/metrics/oks.js";
import { scoreTargets } from "../../../src/tasks/pose/metrics/pck.js";

const createPoint = (x, y = 0) => ({ x, y });
const shiftJoints = (joints, getError) => joints.map(({ x, y }, joint) => createPoint(x, y + getError(joint)));

describe("scoreTargets by PCK", () => {
  // The torso diagonal, from joint 2 to joint 9, is 700 pixels long.
  const joints = range(14).map((joint) => createPoint(100 * joint));
  const scoreLsp = (targets, poses) => scoreTargets(targets, poses, SKELETONS.lsp);

  it("accepts errors up to 0.2 of the torso size, and averages by joint group", () => {
    const { metrics, breakdown } = scoreLsp(
      [{ joints }],
      [shiftJoints(joints, (joint) => ([0, 13].includes(joint) ? 141 : 140))],
    );
    expect(metrics.pck).toBeCloseTo((100 * 12) / 14, 10);
    expect(breakdown).toEqual({ head: 50, shoulder: 100, elbow: 100, wrist: 100, hip: 100, knee: 100, ankle: 50 });
  });

  it("computes the AUC by the trapezoidal rule", () => {
    expect(scoreLsp([{ joints }], [shiftJoints(joints, () => 67)]).metrics.auc).toBeCloseTo(52.5, 10);
  });

  it("skips unlabelled joints and people with no labelled torso", () => {
    const targets = [{ joints: joints.with(0, null) }, { joints: joints.with(9, null) }];
    const poses = [joints.with(0, createPoint(999)), shiftJoints(joints, () => 999)];
    expect(scoreLsp(targets, poses).metrics).toEqual({ pck: 100, auc: 100 });
    expect(scoreLsp(targets.slice(1), poses.slice(1))).toEqual({ metrics: {}, breakdown: {} });
  });

  it("counts NaN as incorrect", () => {
    expect(scoreLsp([{ joints }], [joints.map(() => createPoint(NaN))]).metrics).toEqual({ pck: 0, auc: 0 });
  });
});

describe("scoreTargets by PCKh", () => {
  const joints = range(16).map((joint) => createPoint(joint));

  it("computes the pooled and the per-joint mean, excluding the pelvis and thorax", () => {
    const targets = [joints, joints.with(0, null)].map((labels) => ({ joints: labels, headSize: 100 }));
    const pose = shiftJoints(joints, (joint) => ([0, 6, 7].includes(joint) ? 51 : 10.5));
    expect(scoreTargets(targets, [pose, pose], SKELETONS.mpii).metrics).toEqual({
      pckh: expect.closeTo((100 * 26) / 27, 10),
      pckhJointMean: expect.closeTo((100 * 13) / 14, 10),
      auc: expect.closeTo((79 * 26) / 27, 10),
      pckh01: 0,
      pckh011: expect.closeTo((100 * 26) / 27, 10),
    });
  });
});

describe("OKS", () => {
  it("getOksSigmas matches joints by name, with a default for others", () => {
    expect(getOksSigmas(makeSkeleton({ joints: ["RightHip", "tail", "nose"] }, "test"))).toEqual([0.107, 0.067, 0.026]);
  });

  it("computeOks averages over labelled joints, and gives NaN similarity 0", () => {
    const similarity = computeOks(
      [createPoint(20), createPoint(NaN), createPoint(999)],
      [createPoint(0), createPoint(0), null],
      10000,
      [0.1, 0.1, 0.1],
    );
    expect(similarity).toBeCloseTo(Math.exp(-0.5) / 2, 12);
  });
});

describe("computeAveragePrecision", () => {
  const createInstance = (x, overrides) => ({
    joints: [createPoint(x)],
    box: boxFromCorner(x, 0, 10, 10),
    area: 10000,
    crowd: false,
    ...overrides,
  });
  const createDetection = (x, score, area = 10000) => ({ pose: [createPoint(x)], score, area });
  const computeAp = (instances, detections) => computeAveragePrecision([{ instances, detections }], [0.1]);

  it("interpolates precision at 101 recall levels, and omits empty area ranges", () => {
    const ap = expect.closeTo((100 * (51 + (50 * 2) / 3)) / 101, 10);
    const metrics = computeAp(
      [createInstance(0), createInstance(500)],
      [createDetection(0, 0.9), createDetection(0, 0.8), createDetection(500, 0.7)],
    );
    expect(metrics).toEqual({ ap, ap50: ap, ap75: ap, apLarge: ap, ar: 100 });
  });

  it("averages over OKS thresholds", () => {
    expect(computeAp([createInstance(0)], [createDetection(20, 1)])).toMatchObject({
      ap: 30,
      ap50: 100,
      ap75: 0,
      ar: 30,
    });
  });

  it("ignores all matches with a crowd, and one match with an unlabelled instance", () => {
    const detections = [createDetection(515, 0.9), createDetection(515, 0.8), createDetection(0, 0.7)];
    expect(computeAp([createInstance(0), createInstance(500, { joints: [null], crowd: true })], detections).ap).toBe(
      100,
    );
    expect(computeAp([createInstance(0), createInstance(500, { joints: [null] })], detections).ap).toBe(50);
  });

  it("matches a scored instance in preference to a nearer crowd", () => {
    expect(computeAp([createInstance(0, { crowd: true }), createInstance(10)], [createDetection(0, 1)]).ap75).toBe(100);
  });

  it("counts a false positive only in its area range", () => {
    expect(computeAp([createInstance(0)], [createDetection(500, 0.9, 2000), createDetection(0, 0.8)])).toMatchObject({
      ap: 50,
      apLarge: 100,
    });
  });

  it("keeps at most 20 detections per image", () => {
    const createRankedDetections = (falsePositiveCount) => [
      ...Array(falsePositiveCount).fill(createDetection(500, 0.9)),
      createDetection(0, 0.1),
    ];
    expect(
      [19, 20].map(
        (falsePositiveCount) => computeAp([createInstance(0)], createRankedDetections(falsePositiveCount)).ar,
      ),
    ).toEqual([100, 0]);
  });

  it("returns 0 with no detections, and no metrics with no ground truth", () => {
    expect(computeAp([createInstance(0)], [])).toEqual({ ap: 0, ap50: 0, ap75: 0, apLarge: 0, ar: 0 });
    expect(computeAp([], [createDetection(0, 1)])).toEqual({});
  });
});

describe("applyOksNms", () => {
  const createEstimate = (x, boxScore, jointScores) => ({
    subject: { score: boxScore },
    crop: boxFromCorner(0, 0, 100, 100),
    keypoints: jointScores.map((score) => ({ ...createPoint(x), score })),
  });

  it("rescores by confident joints, and suppresses duplicates above an OKS of 0.9", () => {
    const estimates = [
      createEstimate(9, 0.5, [0.6, 0.6]),
      createEstimate(0, undefined, [0.8, 0.2]),
      createEstimate(10, 0.5, [0.5, 0.3]),
      createEstimate(500, 1, [0.1, 0.1]),
    ];
    const survivors = applyOksNms(estimates, [0.1, 0.1]).map(({ pose, score }) => [pose[0].x, score]);
    expect(survivors).toEqual([
      [0, 0.8],
      [10, 0.2],
      [500, 0],
    ]);
  });
});
