import { describe, expect, test } from "vitest";
import { range } from "../../src/core/math.js";
import { parseLog } from "../../src/core/run-log.js";
import { createRelativeLossChart, createScale, renderChart } from "../../src/report/html/charts.js";
import { renderRunPage } from "../../src/report/html/run-page.js";
import { SKELETONS } from "../../src/runtime/pose/skeleton.js";
import { computeConfusionMatrix } from "../../src/tasks/action/metrics.js";
import { computeClassicalMds } from "../../src/tasks/gait/visualization.js";
import { computePckCurve, scoreTargets } from "../../src/tasks/pose/metrics/pck.js";

describe("charts", () => {
  test("createScale ends on round numbers, and is logarithmic only for positive values", () => {
    expect(createScale({ name: "y" }, [3, 47]).ticks).toEqual([0, 10, 20, 30, 40, 50]);
    expect(createScale({ name: "y" }, [100, 100]).ticks).toEqual([0, 20, 40, 60, 80, 100]);
    expect(createScale({ name: "y", logarithmic: true }, [3, 47]).ticks).toEqual([2, 5, 10, 20, 50]);
    expect(createScale({ name: "y", logarithmic: true }, [0, 47]).normalize(25)).toBe(0.5);
  });

  test.each([[[0]], [[5, 5]], [[-2, 1e-9]], [[1e-30, 1e30]], [[1, Number.NaN, Infinity]]])(
    "renderChart keeps the markers of %j inside the viewBox",
    (yValues) => {
      const series = [{ name: "a", points: yValues.map((y, x) => ({ x, y })) }];
      const { text } = renderChart({
        kind: "lines",
        title: "",
        x: { name: "x" },
        y: { name: "y", logarithmic: true },
        series,
      });
      const markersInside = [...text.matchAll(/class="marker" d="M([^ ]+) ([^m]+)m/g)].map(
        ([, x, y]) => x >= 0 && x <= 340 && y >= 0 && y <= 230,
      );
      expect(markersInside).toEqual(yValues.filter(Number.isFinite).map(() => true));
    },
  );

  test("createRelativeLossChart draws losses that differ only in their weight as the same curve", () => {
    const createCurve = (weight) => ({ name: "", points: [0, 4, 2].map((loss, x) => ({ x, y: weight * loss })) });
    const { series } = createRelativeLossChart("labels", 3, [createCurve(1), createCurve(0.125)]);
    expect(series.map(({ points }) => points.map(({ y }) => y))).toEqual(Array(2).fill([0, 1, 0.5]));
  });

  test("renderRunPage shows a known leak beside the metrics", () => {
    const result = { type: "result", time: "2030-01-01T00:00:00Z", selectedStep: 1, split: "test", samples: 9 };
    const log = parseLog(JSON.stringify({ ...result, metrics: { ap: 1 }, breakdown: {}, leaks: ["2 duplicates."] }));
    expect(renderRunPage({ name: "", summary: "", recipe: "", steps: 1, log })).toContain("Known leak: 2 duplicates.");
  });

  test("renderRunPage output does not grow with the number of steps", () => {
    const createLogEntry = (step) => ({
      type: "step",
      time: "2030-01-01T00:00:00Z",
      step,
      lr: 1,
      loss: 1,
      terms: { a: 1 / step },
    });
    const computePageLength = (steps) =>
      renderRunPage({
        name: "",
        summary: "",
        recipe: "",
        steps,
        log: range(steps).map((step) => createLogEntry(step + 1)),
      }).length;
    expect(computePageLength(60_000)).toBeLessThan(1.1 * computePageLength(300));
  });
});

test("computePckCurve matches the benchmark's score when normalized by head size, torso size or neither", () => {
  const { mpii } = SKELETONS;
  const joints = mpii.joints.map((_, joint) => ({ x: 10 * joint, y: 0 }));
  const poses = [joints.map(({ x }, joint) => ({ x, y: 2 * joint }))];
  for (const targets of [[{ joints }], [{ joints, headSize: 20 }]]) {
    const { metric, threshold, points } = computePckCurve(targets, poses, mpii, mpii.joints);
    expect(points.find(({ x }) => x === threshold).y).toBe(scoreTargets(targets, poses, mpii).metrics[metric]);
  }
  const unnamedSkeleton = { ...mpii, joints: range(16).map(String) };
  expect(computePckCurve([{ joints }], poses, unnamedSkeleton, unnamedSkeleton.joints).score).toBe(50);
  expect(computePckCurve([{ joints }], poses, unnamedSkeleton, ["0", "1", "2", "15"]).score).toBe(75);
});

test("computeClassicalMds preserves the distances of coplanar points", () => {
  const computeDistances = (points) => points.map((a) => points.map((b) => Math.hypot(a.x - b.x, a.y - b.y)));
  const distances = computeDistances(range(9).map((index) => ({ x: index, y: (index * index) % 4 })));
  expect(computeDistances(computeClassicalMds(distances)).flat()).toEqual(
    distances.flat().map((value) => expect.closeTo(value, 6)),
  );
});

test("computeConfusionMatrix has true classes in rows, and keeps only the most confused of many classes", () => {
  const createPrediction = (classCount, label, predicted) => ({
    label,
    scores: range(classCount).map((index) => Number(index === predicted)),
  });
  const smallMatrix = computeConfusionMatrix(
    [createPrediction(2, 0, 1), createPrediction(2, 0, 1), createPrediction(2, 1, 1)],
    ["a", "b"],
  );
  expect(smallMatrix.counts).toEqual([
    [0, 2],
    [0, 1],
  ]);
  const largeMatrix = computeConfusionMatrix(
    [createPrediction(400, 399, 300), createPrediction(400, 200, 200)],
    range(400).map(String),
  );
  expect(largeMatrix.columns.slice(-3)).toEqual(["300", "399", "(other)"]);
  expect([largeMatrix.counts.length, largeMatrix.counts[23].slice(-3)]).toEqual([24, [1, 0, 0]]);
});
