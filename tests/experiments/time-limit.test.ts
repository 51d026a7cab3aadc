import { expect, test } from "vitest";
import { sum } from "../../src/core/math.js";
import { computeRunLength, computeTrainingMs, repeatRunCosts } from "../../src/experiments/time-limit.js";

const LIMIT_MS = 600_000;
const costs = { stepMs: 100, validationMs: 2000, finishMs: 30_000 };

test.each([
  ["one run", [costs]],
  ["a run whose validation is slow", [{ ...costs, validationMs: 100_000 }]],
  ["a run that sets validateEvery", [{ ...costs, validateEvery: 7 }]],
  ["three seeds of two groups", [50, 50, 50, 400, 400, 400].map((stepMs) => ({ ...costs, stepMs, setupMs: 9000 }))],
])("computeRunLength fits all stages of %s in the limit, and uses most of it", (_, runs) => {
  const length = computeRunLength(runs, LIMIT_MS);
  const durationsMs = runs.map(({ stepMs, validationMs, finishMs, setupMs = 0, validateEvery }) => {
    const validationCount = Math.ceil(length.steps / (validateEvery ?? length.validateEvery));
    return setupMs + length.steps * stepMs + validationCount * validationMs + finishMs;
  });
  expect(sum(durationsMs)).toBeLessThanOrEqual(LIMIT_MS);
  expect(sum(durationsMs)).toBeGreaterThan(0.85 * LIMIT_MS);
});

test.each([500, 100_000])(
  "computeRunLength uses most of the limit with a cache that fills in %i steps",
  (stepCount) => {
    const runs = repeatRunCosts({ ...costs, cacheFill: { stepMs: 400, stepCount } }, 2);
    const { steps } = computeRunLength(runs, LIMIT_MS);
    const trainingMs = 2 * 100 * steps + 400 * Math.min(steps, stepCount);
    expect(computeTrainingMs(runs, steps)).toBe(trainingMs);
    const durationMs = trainingMs + 2 * (costs.finishMs + 10 * costs.validationMs);
    expect(durationMs).toBeLessThanOrEqual(LIMIT_MS);
    expect(durationMs).toBeGreaterThan(0.85 * LIMIT_MS);
  },
);

test("computeRunLength gives no steps if the final evaluation alone exceeds the limit", () => {
  expect(computeRunLength([costs], costs.finishMs).steps).toBeLessThan(1);
});
