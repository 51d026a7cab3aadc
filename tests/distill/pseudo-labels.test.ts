import { expect, test } from "vitest";
import { createPseudoLabels } from "../../src/distill/pseudo-labels.js";
import { createLabelObjective } from "../../src/tasks/action/losses.js";
import { createPoseObjective } from "../../src/tasks/pose/losses.js";
import { POSE_RECIPE_SPEC } from "../../src/tasks/pose/recipes.js";
import { POSE_UNLABELLED } from "../../src/tasks/pose/unlabelled.js";
import { full, tensor } from "../../src/torch/functional.js";
import { withTensorScope } from "../support/engine.js";

test(
  "createPseudoLabels labels a clip with the teacher's top class, weighted by its probability",
  withTensorScope(() => {
    const teacherLogits = tensor([0, 9, 0, Math.log(3)], [2, 2]);
    const batch = createPseudoLabels(tensor([0, 0], undefined, { dtype: "int64" }), 1, [teacherLogits]);
    expect(batch.labels.numbers()).toEqual([0, 1]);
    const { label } = createLabelObjective().terms({ student: { logits: full([2, 2], 0) }, batch });
    expect(label.item()).toBeCloseTo((Math.log(2) * (1 + 0.75)) / 2, 6);
  }),
);

test(
  "pose pseudo-labels weight a joint by the teacher's heatmap peak, in the distillation loss only",
  withTensorScope(() => {
    const teachers = [{ heatmaps: tensor([0.5, 0.5, 0.25, 2], [2, 2, 1, 1]), known: full([1, 2], 1) }];
    const labels = { target: tensor([1, 0, 0, 0], [2, 2, 1, 1]), weight: tensor([1, 0, 0, 0], [2, 2]) };
    const batch = { ...labels, ...POSE_UNLABELLED.createPseudoLabels(labels, teachers, 1, { card: {} }) };
    const student = { "heatmaps.0": full([2, 2, 1, 1], 0) };
    const losses = createPoseObjective(POSE_RECIPE_SPEC.schema.parse({}).loss).terms({
      student,
      teachers,
      batch,
      labelledRows: 1,
    });
    expect(losses.labels.item()).toBeCloseTo((0.5 * 1) / 8, 6);
    // Both joints of the labelled sample are distilled, although the second has no label.
    expect(losses.teacher.item()).toBeCloseTo((0.5 * (2 * 0.5 ** 2 + 0.25 * 0.25 ** 2 + 2 ** 2)) / 8, 6);
  }),
);
