import { expect, test } from "vitest";
import { mean, range } from "../../src/core/math.js";
import { Random } from "../../src/core/random.js";

test("Random's first draws for consecutive keys are uniform and uncorrelated", () => {
  const draws = range(20_000).map((step) => new Random(0, "augment", step).uniform() - 0.5);
  expect(Math.abs(mean(draws))).toBeLessThan(0.006);
  expect(mean(draws.map((draw) => draw ** 2))).toBeCloseTo(1 / 12, 2);
  expect(Math.abs(12 * mean(draws.slice(1).map((draw, i) => draw * draws[i])))).toBeLessThan(0.025);
});

test("Random distinguishes keys whose concatenations are equal", () => {
  expect(new Random(1, 23).uint32()).not.toBe(new Random(12, 3).uint32());
});

test("Random.normal has mean 0 and variance 1", () => {
  const random = new Random("normal");
  const draws = range(50_000).map(() => random.normal());
  expect(mean(draws)).toBeCloseTo(0, 1);
  expect(mean(draws.map((draw) => draw ** 2))).toBeCloseTo(1, 1);
});
