import { expect, onTestFinished, test } from "vitest";
import { initialWeights } from "../../src/graph/weights.js";
import { buildGraph } from "../../src/tasks/model-loading.js";
import { loadTask } from "../../src/tasks/registry.js";
import { readCheckpoint } from "../../src/train/checkpoint.js";
import { Run } from "../../src/train/run.js";
import { getRunFiles } from "../../src/train/run-directory.js";
import { Trainer } from "../../src/train/trainer.js";
import { createTempDirectory } from "../support/temp-directory.js";

const task = await loadTask("pose");
const { recipe, student } = task.getBenchmarkConfig("cpu");
const card = { ...student, architecture: "hourglass-1x16", input: { ...student.input, width: 64, height: 64 } };
const initialModel = { card, graph: buildGraph(card), weights: initialWeights(buildGraph(card), 0) };
const batch = task.createRandomBatch(card, 2);

/** Trains for two steps, of which the first has the best validation score, and reports on `split`. */
async function trainRun({ select = "auto", split = "test", directory = createTempDirectory(), isOutOfTime }) {
  const runRecipe = { ...recipe, teacher: [], batch: 2, steps: 2, validateEvery: 1, select };
  const config = { initialModel, recipe: runRecipe, trainingSampleCount: 2 };
  const trainer = await Trainer.create(task, [config], [], { device: "cpu", precision: "float32" });
  onTestFinished(() => trainer[Symbol.dispose]());
  const run = new Run(directory, trainer.students[0], {}, await readCheckpoint(getRunFiles(directory), () => {}));
  const dataModule = {
    recipe: runRecipe,
    loadBatch: async () => batch,
    validate: async () => ({ metrics: { ap: 10 - run.student.step, auc: 0 } }),
    test: async () => ({ metrics: { ap: 1 }, breakdown: {}, split, samples: 1 }),
  };
  const events = [];
  await trainer.fit(
    dataModule,
    [run],
    (event) => events.push(event),
    async () => {},
    isOutOfTime,
  );
  return { ...(await run.finish(dataModule)), events, weights: run.student.toModel().weights };
}

test.each([
  ["auto", "test", 1, undefined],
  ["auto", "validation", 2, undefined],
  ["best", "validation", 1, [expect.stringContaining("selected on the evaluated split")]],
])("select: %s, reported on the %s split, takes the weights of step %d", async (select, split, selectedStep, leaks) => {
  const result = await trainRun({ select, split });
  expect([result.selectedStep, result.leaks]).toEqual([selectedStep, leaks]);
  expect(result.events[0]).toMatchObject({ type: "validation", metric: "ap" });
});

test("a run that stops at its time limit writes a model, and resumes to the weights of an uninterrupted run", async () => {
  const stopped = await trainRun({ isOutOfTime: () => true });
  expect(stopped.steps).toBe(1);
  expect(stopped.events.at(-1).text).toMatch(/^Stopped at step 1 of 2 to end within --minutes/);
  const resumed = await trainRun({ directory: stopped.out });
  expect(resumed.weights).toEqual((await trainRun({})).weights);
});
