import { describe, expect, test } from "vitest";
import { gradients } from "../../src/torch/autograd.js";
import { arange, full, tensor } from "../../src/torch/functional.js";
import { computeLrFactor, Optimizer, WeightAverage } from "../../src/train/optimizers.js";
import { devices, withTensorScope } from "../support/engine.js";
import { computeMaxAbsError } from "../support/golden.js";

const OPTIMIZER_CONFIG = {
  weightDecay: 0.01,
  momentum: 0.9,
  betas: [0.9, 0.999],
  smoothing: 0.99,
  epsilon: 1e-8,
  groups: [],
};

/** torch.optim (2.14, float64) after three steps on Σ w³ + exp(weight) from [1, −2, 0.5], at learning factors 0.1, 0.05 and 0.02. */
const PYTORCH_WEIGHTS = {
  sgd: [-0.0867674756937865, -7.744720124792544, -0.011519099189783253],
  adam: [0.8306185302823919, -2.170130415239708, 0.33084750366382926],
  adamw: [0.8290086021494686, -2.1666511741366383, 0.33008341306426764],
  rmsprop: [-0.11859021951412115, -3.61116904798242, -0.8691491894458451],
};

describe.each(devices)("on %s", (device) => {
  const [dtype, tolerance] = device === "cpu" ? ["float64", 1e-12] : ["float32", 1e-5];

  test.each(Object.keys(PYTORCH_WEIGHTS))(
    "%s matches torch.optim",
    withTensorScope((name) => {
      const weight = tensor([1, -2, 0.5], [3], { dtype, device }).requireGradient_();
      const optimizer = new Optimizer({ weight }, { ...OPTIMIZER_CONFIG, name });
      for (const learningRate of [0.1, 0.05, 0.02]) {
        optimizer.step(
          gradients(weight.mul(weight).mul(weight).add(weight.exp()).sum(), [weight]),
          full([], learningRate, { dtype, device }),
        );
      }
      expect(computeMaxAbsError(weight, PYTORCH_WEIGHTS[name])).toBeLessThan(tolerance);
    }),
  );

  test.each([
    [2.5, [-1.5, -2]],
    [10, [-3, -4]],
  ])(
    "clipNorm %d limits the global norm of the gradients",
    withTensorScope((clipNorm, expected) => {
      const weights = [0, 1].map(() => full([1], 0, { dtype, device }).requireGradient_());
      const optimizer = new Optimizer({ ...weights }, { ...OPTIMIZER_CONFIG, name: "sgd", clipNorm });
      const loss = weights[0].mul(3).add(weights[1].mul(4)).sum();
      optimizer.step(gradients(loss, weights), full([], 1, { dtype, device }));
      for (const [index, weight] of weights.entries()) expect(weight.item()).toBeCloseTo(expected[index], 5);
    }),
  );

  test(
    "WeightAverage warms its decay up to the limit, and leaves the weights unchanged",
    withTensorScope(() => {
      const weight = full([1], 0, { dtype, device });
      using average = new WeightAverage({ weight }, 0.5);
      weight.add_(10);
      average.update(1);
      expect(average.stateDict().weight.item()).toBeCloseTo(9, 5);
      average.update(1000);
      expect(average.stateDict().weight.item()).toBeCloseTo(9.5, 5);
      expect(weight.item()).toBe(10);
    }),
  );

  test(
    "updates a channels-last weight element by element, and does not decay an unused weight",
    withTensorScope(() => {
      const weight = full([1, 2, 2, 2], 0, { device }).channelsLast().requireGradient_();
      const unused = full([1], 1, { device }).requireGradient_();
      const optimizer = new Optimizer({ weight, unused }, { ...OPTIMIZER_CONFIG, name: "sgd", momentum: 0 });
      const loss = weight.reshape(8).mul(arange(8, { device })).sum();
      optimizer.step(gradients(loss, [weight, unused]), full([], 1, { device }));
      expect([weight.numbers(), unused.item()]).toEqual([[0, -1, -2, -3, -4, -5, -6, -7], 1]);
    }),
  );
});

test(
  "the first matching parameter group sets the learning rate and the weight decay",
  withTensorScope(() => {
    const weights = { "body.norm": tensor([1]), "body.conv": tensor([1]), head: tensor([1]) };
    const groups = [
      { keys: "norm$", weightDecay: 0 },
      { keys: "^body", lrScale: 0.5 },
    ];
    const optimizer = new Optimizer(weights, { ...OPTIMIZER_CONFIG, name: "sgd", weightDecay: 0.5, groups });
    optimizer.step([tensor([1]), tensor([1]), tensor([1])], full([], 1));
    expect(Object.values(weights).map((weight) => weight.item())).toEqual([0, 0.25, -0.5]);
  }),
);

describe("computeLrFactor", () => {
  const computeFactors = (schedule, steps, stepIndices) =>
    stepIndices.map((step) =>
      computeLrFactor(
        { warmupSteps: 0, milestones: [], factor: 0.1, span: 1, floor: 0, every: 1, ...schedule },
        step,
        steps,
      ),
    );

  test("step decay applies exactly at its milestones", () => {
    const factors = computeFactors(
      { name: "step", milestones: [90 / 140, 120 / 140] },
      1400,
      [0, 899, 900, 1199, 1200],
    );
    expect(computeMaxAbsError(factors, [1, 1, 0.1, 0.1, 0.01])).toBeLessThan(1e-15);
  });

  test("cosine halves at the middle and ends near zero", () => {
    expect(computeMaxAbsError(computeFactors({ name: "cosine" }, 1000, [0, 500, 999]), [1, 0.5, 0])).toBeLessThan(1e-5);
  });

  test("cosine decay supports a step interval, a floor and a span", () => {
    const factors = computeFactors({ name: "cosine", span: 0.75, floor: 0.2, every: 10 }, 80, [9, 30, 39, 60, 79]);
    expect(computeMaxAbsError(factors, [1, 0.6, 0.6, 0.2, 0.2])).toBeLessThan(1e-12);
  });

  test("warm-up is linear, and starts above zero", () => {
    expect(computeFactors({ name: "constant", warmupSteps: 4 }, 100, [0, 1, 3, 50])).toEqual([0.25, 0.5, 1, 1]);
  });
});
