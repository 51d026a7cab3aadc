import { expect, test } from "vitest";
import { conv, input, relu } from "../../src/graph/layers.js";
import { initialWeights } from "../../src/graph/weights.js";
import { ACTION_TASK } from "../../src/tasks/action/task.js";
import { GAIT_TASK } from "../../src/tasks/gait/task.js";
import { capabilities } from "../../src/torch/device.js";
import { liveTensorCount } from "../../src/torch/scope.js";
import { createTeacher, shouldTryInt8 } from "../../src/train/teachers.js";

const hardware = { device: "cpu", precision: "float32" };
const output = conv(relu(conv(input(8, 4, 4), "inner", 8, { kernel: 3 })), "head", 2);
const graph = { logits: output, embeddings: output };
const weights = initialWeights(graph, 0);

test.skipIf(!capabilities.cpuInt8).each([
  ["gait with labels", true, GAIT_TASK, { data: ["walks"], unlabelled: ["more"] }, {}],
  ["gait with no labels", false, GAIT_TASK, { unlabelled: ["more"] }, {}],
  ["an action teacher with the student's classes", true, ACTION_TASK, {}, {}],
  ["an action teacher with other classes", false, ACTION_TASK, {}, { classes: ["a", "b"] }],
])("%s uses an int8 teacher: %s", (_, usesInt8, task, overrides, cardOverrides) => {
  const { recipe, student } = task.getBenchmarkConfig("cpu");
  const model = { card: { ...student, ...cardOverrides }, graph, weights };
  const longRecipe = { ...recipe, ...overrides, steps: 10_000, teacherPrecision: "int8" };
  const studentContext = { recipe: longRecipe, initialModel: { card: student }, hardware };
  expect(shouldTryInt8(task, [model], studentContext)).toBe(usesInt8);

  const notes = [];
  const initialTensorCount = liveTensorCount();
  using teacher = createTeacher(task, model, ["logits"], studentContext, { notify: ({ text }) => notes.push(text) });
  expect(notes).toEqual(usesInt8 ? [] : [expect.stringMatching(/is not quantized to int8: this run has no labels/)]);
  // Before its first step, an int8 teacher holds only its state and the adapter's class indices, and no weights.
  if (usesInt8)
    expect(liveTensorCount() - initialTensorCount).toBeLessThanOrEqual(Object.keys(teacher.stateDict()).length + 1);
});
