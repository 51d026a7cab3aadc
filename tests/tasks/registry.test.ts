import { expect, test } from "vitest";
import { isKeypointModel } from "../../src/tasks/action/models/registry.js";
import { buildGraph } from "../../src/tasks/model-loading.js";
import { getPrimaryMetric, getTaskSpec, listTaskSpecs, loadTask } from "../../src/tasks/registry.js";
import { TEST_KEYPOINT_INPUT } from "../onnx/models.js";

test.each([
  ["pose", { ap: 2, pck: 1 }, "ap"],
  ["pose", { pckh: 2, auc: 1 }, "pckh"],
  ["gait", { map: 1, rank1: 2 }, "rank1"],
  ["action", { top5: 1, top1: 2 }, "top1"],
  ["action", { agreement: 1 }, "agreement"],
  ["pose", { customScore: 1, pck: 2 }, "customScore"],
])("getPrimaryMetric ranks %s models with the metrics %j by %s", (task, metrics, expected) => {
  expect(getPrimaryMetric(task, metrics)).toBe(expected);
});

test("getTaskSpec suggests the nearest name for an unknown task", () => {
  expect(() => getTaskSpec("poze")).toThrow(/Did you mean "pose"/);
});

test.each(listTaskSpecs())("every model name of $name builds a graph", async ({ name, modelNames }) => {
  const { student } = (await loadTask(name)).getBenchmarkConfig("cpu");
  expect(modelNames.length).toBeGreaterThan(0);
  for (const architecture of modelNames) {
    const input = isKeypointModel(architecture) ? TEST_KEYPOINT_INPUT : student.input;
    expect(() => buildGraph({ ...student, architecture, input })).not.toThrow();
  }
});
