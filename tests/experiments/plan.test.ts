import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { expandSweep, planArms, planTable } from "../../src/experiments/plan.js";
import { getArmDirectory } from "../../src/experiments/storage.js";
import { applyEqualCompute, groupArmsByBatch } from "../../src/jobs/preflight.js";
import { buildGraph } from "../../src/tasks/model-loading.js";
import { resolveRecipe } from "../../src/tasks/recipe-resolution.js";
import { listTaskSpecs, loadTask, TASK_SPECS } from "../../src/tasks/registry.js";
import { resolveMethod } from "../../src/train/methods/registry.js";
import { getSharedPath, hasSharedData } from "../support/shared.js";

describe.each(listTaskSpecs())("the published tables of $name", ({ name: taskName, publishedTables: tables }) => {
  test.each(Object.keys(tables))(
    "planTable gives each row of %s a distinct student with a valid model and method",
    async (name) => {
      const { rows } = tables[name];
      const teacherCount = 1 + Math.max(...rows.flatMap(([overrides]) => overrides.teacher ?? 0));
      const teacher = ["/a.onnx", "/b.onnx", "/c.onnx"].slice(0, teacherCount);
      const students = (await planTable(taskName, tables[name], { teacher })).arms.filter(({ control }) => control);
      expect(new Set(students.map(({ recipe }) => JSON.stringify(recipe))).size).toBe(rows.length);
      const task = await loadTask(taskName);
      const { student } = task.getBenchmarkConfig("cpu");
      for (const { recipe } of students) await resolveMethod(task, recipe.method);
      for (const architecture of new Set(students.map(({ recipe }) => recipe.model)))
        buildGraph({ ...student, architecture });
    },
  );

  test.skipIf(!hasSharedData)("contain only scores that the paper reports", () => {
    const paperScores = readFileSync(getSharedPath(`methods/${taskName}.md`), "utf8")
      .match(/\d+\.\d+/g)
      .map(Number);
    const tableScores = Object.values(tables).flatMap(({ teacher = [], control = [], rows }) => [
      ...teacher,
      ...control,
      ...rows.flatMap(([, ...scores]) => scores.flat()),
    ]);
    expect(tableScores.filter((score) => !paperScores.includes(score))).toEqual([]);
  });
});

test("planTable gives each architecture its own control and published scores", async () => {
  const { arms } = await planTable("action", TASK_SPECS.action.publishedTables["table-students"], {
    teacher: "/a.onnx",
  });
  expect(arms.slice(2, 4)).toMatchObject([
    { name: "control model=bottom-i3d", published: { top1: 53.64, top5: 72.69 } },
    { name: "lgkd model=bottom-i3d", control: "control model=bottom-i3d", published: { top1: 57.73, top5: 76.87 } },
  ]);
});

test.each([
  ["table-ucf101", [11]],
  ["table-students", [2, 2, 2]],
])("groupArmsByBatch splits %s into groups of sizes %j", async (name, expectedSizes) => {
  const plan = await planTable("action", TASK_SPECS.action.publishedTables[name], { teacher: "/a.onnx" });
  expect(groupArmsByBatch(plan).map(({ length }) => length)).toEqual(expectedSizes);
});

test("planTable names the expected teachers if too few are passed", async () => {
  const planned = planTable("gait", TASK_SPECS.gait.publishedTables["table-gait3d"], { teacher: "/a.onnx" });
  await expect(planned).rejects.toThrow(/DeepGaitV2 and then SwinGait.*--teacher 2 times/);
});

test("planArms gives a control the recipe of train, and shares it unless the sweep changes that recipe", async () => {
  const overrides = { teacher: "/a.onnx", method: "kd", distill: { weight: 2 } };
  const arms = await planArms("pose", "cpu", overrides, expandSweep({ lr: [0.1, 0.2], alpha: [0, 1] }));
  expect(arms.map(({ name }) => name).slice(0, 4)).toEqual([
    "control lr=0.1",
    "kd lr=0.1 alpha=0",
    "kd lr=0.1 alpha=1",
    "control lr=0.2",
  ]);
  expect(arms[3].recipe).toEqual(await resolveRecipe("pose", "cpu", { optimizer: { lr: 0.2 } }));
});

test("getArmDirectory avoids case collisions and path traversal", () => {
  const arms = ["Loss", "loss", "..", "a/../b"].map((name) => ({ name }));
  const directories = arms.map((arm) => getArmDirectory({ arms }, arm, 0));
  expect(directories).toEqual(["loss", "loss_2", "--", "a-..-b"].map((name) => `seed-0/${name}`));
});

test("applyEqualCompute gives the control as many samples and validations as its student, in a separate group", () => {
  const recipe = { steps: 100, validateEvery: 10, batch: 4, unlabelled: ["videos"], unlabelledBatch: 8 };
  const student = { name: "kd", control: "control", recipe };
  const arms = [{ name: "control", recipe }, student].map(applyEqualCompute);
  expect(arms).toEqual([{ name: "control", recipe: { steps: 300, validateEvery: 30, batch: 4 } }, student]);
  expect(groupArmsByBatch({ arms })).toHaveLength(2);
});
