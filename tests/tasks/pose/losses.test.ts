import { describe, expect, test } from "vitest";
import { mapValues } from "../../../src/core/collections.js";
import { computeFpdLosses, createPoseObjective } from "../../../src/tasks/pose/losses.js";
import { resolveRecipe } from "../../../src/tasks/recipe-resolution.js";
import { gradients } from "../../../src/torch/autograd.js";
import { full, tensor, total } from "../../../src/torch/functional.js";
import { devices, withTensorScope } from "../../support/engine.js";
import { computeMaxAbsError } from "../../support/golden.js";
import { hasSharedData, readSharedJson } from "../../support/shared.js";

const CODE_CONFIG = { alpha: 0.5, form: "mse", maskTeacher: true, reduction: "mean" };

/** Computes the FPD losses of one person with two joints and 1×2 heatmaps. The second joint is unlabelled. */
function computeExampleLosses(overrides, hasTeacher = true) {
  const createHeatmaps = (values) => tensor(values, [1, 2, 1, 2], { dtype: "float64" });
  const student = createHeatmaps([1, 3, 2, 2]).requireGradient_();
  const batch = { target: createHeatmaps([0, 1, 0, 0]), weight: tensor([1, 0], [1, 2]) };
  const losses = computeFpdLosses([student], batch, hasTeacher ? createHeatmaps([2, 2, 5, -1]) : undefined, {
    ...CODE_CONFIG,
    ...overrides,
  });
  return { student, losses, values: mapValues(losses, (loss) => loss.item()) };
}

test.each([
  ["halves the mean over all joints, as the authors' code does", {}, { labels: 0.5 * (5 / 8), teacher: 0.5 * (2 / 8) }],
  ["weights the two losses by α", { alpha: 0.75 }, { labels: 0.25 * (5 / 8), teacher: 0.75 * (2 / 8) }],
  ["distills unlabelled joints if maskTeacher is false", { maskTeacher: false }, { labels: 5 / 16, teacher: 20 / 16 }],
  [
    "sums over pixels with the paper's reduction",
    { reduction: "sum" },
    { labels: 0.5 * (5 / 2), teacher: 0.5 * (2 / 2) },
  ],
])(
  "computeFpdLosses %s",
  withTensorScope((_, overrides, expected) => expect(computeExampleLosses(overrides).values).toEqual(expected)),
);

test.each([
  [undefined, true],
  ["code-mpii", false],
  ["code-coco", false],
])("the recipe %s distills a joint that has no label: %s", async (preset, expected) => {
  const { loss } = await resolveRecipe("pose", preset, {});
  withTensorScope(() => {
    const { student, losses } = computeExampleLosses(loss);
    const [gradient] = gradients(losses.teacher, [student]);
    expect(gradient.slice(1, 1).abs().sum().item() > 0).toBe(expected);
  })();
});

test(
  "computeFpdLosses gives the label loss weight 1 if there is no teacher",
  withTensorScope(() => expect(computeExampleLosses({}, false).values).toEqual({ labels: 5 / 8 })),
);

test(
  "computeFpdLosses computes cross-entropy on normalized heatmaps, with negative values clamped",
  withTensorScope(() => {
    const firstJointLoss = -(Math.log(1 / 4) + Math.log(3 / 4)) / 2;
    const secondJointLoss = -Math.log(1 / 2);
    const { values } = computeExampleLosses({ form: "crossEntropy", maskTeacher: false, alpha: 1 });
    expect(values.teacher).toBeCloseTo((firstJointLoss + secondJointLoss) / 2, 7);
  }),
);

test.each(["mse", "crossEntropy"])(
  "computeFpdLosses backpropagates the %s distillation loss to the student",
  withTensorScope((form) => {
    const { student, losses } = computeExampleLosses({ form });
    expect(gradients(losses.teacher, [student])[0].abs().sum().item()).toBeGreaterThan(0.01);
  }),
);

test(
  "createPoseObjective distills a joint from the teachers that have it, and otherwise uses only its label",
  withTensorScope(() => {
    const createHeatmaps = (...values) => tensor(values, [1, 3, 1, 1]);
    const { labels, teacher } = createPoseObjective(CODE_CONFIG).terms({
      student: { "heatmaps.0": createHeatmaps(1, 2, 3) },
      teachers: [
        { heatmaps: createHeatmaps(3, 5, 0), known: tensor([1, 1, 0], [1, 3]) },
        { heatmaps: createHeatmaps(7, 0, 0), known: tensor([1, 0, 0], [1, 3]) },
      ],
      batch: { target: createHeatmaps(0, 0, 0), weight: full([1, 3], 1) },
    });
    expect(labels.item()).toBeCloseTo((0.5 * 1 + 0.5 * 4 + 9) / 6, 6);
    expect(teacher.item()).toBeCloseTo((0.5 * (16 + 9)) / 6, 6);
  }),
);

test(
  "createPoseObjective averages the teachers, and applies the loss to every stack",
  withTensorScope(() => {
    const createHeatmaps = (value) => full([1, 1, 2, 2], value);
    const { teacher } = createPoseObjective(CODE_CONFIG).terms({
      student: { "heatmaps.0": createHeatmaps(0), "heatmaps.1": createHeatmaps(1) },
      teachers: [1, 3].map((value) => ({ heatmaps: createHeatmaps(value), known: full([1, 1], 1) })),
      batch: { target: createHeatmaps(0), weight: full([1, 1], 1) },
    });
    expect(teacher.item()).toBe(0.5 * (4 / 2 + 1 / 2));
  }),
);

describe.skipIf(!hasSharedData)("computeFpdLosses against the FPD code", () => {
  test.each(devices)(
    "losses and gradients match on %s",
    withTensorScope((device) => {
      const cases = readSharedJson("golden/losses.json").cases.filter(({ name }) => name.startsWith("fpd"));
      expect(cases).toHaveLength(5);
      const expectClose = (actual, expected) =>
        expect(computeMaxAbsError(actual, expected)).toBeLessThan(1e-5 + 1e-4 * Math.max(...expected.map(Math.abs)));
      for (const { inputs, params, loss, gradients: expected } of cases) {
        const tensors = mapValues(inputs, ({ data, shape }) => tensor(data, shape, { device }));
        const stacks = Object.keys(expected).map((name) => tensors[name].requireGradient_());
        const actual = total(
          Object.values(computeFpdLosses(stacks, tensors, tensors.teacher, { ...CODE_CONFIG, ...params })),
        );
        expectClose(actual, [loss]);
        for (const [i, gradient] of gradients(actual, stacks).entries())
          expectClose(gradient, Object.values(expected)[i].data);
      }
    }),
  );
});
