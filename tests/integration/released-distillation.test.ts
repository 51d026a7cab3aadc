import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, expect, test, vi } from "vitest";
import { resume } from "../../dist/api/index.js";
import { readSafetensors } from "../../src/formats/safetensors.js";
import { DATASET_WRITERS } from "../fixtures/data.js";
import { getFixturePath } from "../support/released-fixtures.js";
import { createTempDirectory } from "../support/temp-directory.js";
import "../support/warm-engine.js";

/** The allowed error of a tensor, as a fraction of its largest change after the checkpoint. */
const UPDATE_TOLERANCE = 2e-3;
/** The gradient of CTKD's temperature is a difference of nearly equal float32 terms, and varies by processor. */
const TEMPERATURE_UPDATE_TOLERANCE = 0.1;
/** The allowed float32 rounding error of a tensor, as a fraction of its largest value. */
const ROUNDING_TOLERANCE = 1e-5;
/** A batch norm follows this bias, so its gradient is rounding noise, which depends on the processor. */
const ZERO_GRADIENT_KEY = /regressor0\.conv\.bias$/;
/** The tallies include the measured int8 error, which depends on the processor. */
const INT8_TALLIES_KEY = "state/teacher0.tallies";

const readTensors = async (path) => (await readSafetensors(path)).tensors;
const readJsonFile = (path) => JSON.parse(readFileSync(path, "utf8"));

afterEach(() => vi.unstubAllEnvs());

/** Copies the distillation fixtures of `task` and writes their dataset. Returns the directory of the run `name`. */
async function copyStoppedRun(task, name) {
  const taskDirectory = createTempDirectory();
  cpSync(getFixturePath("distillation", task), taskDirectory, { recursive: true });
  await DATASET_WRITERS[task](join(taskDirectory, "data"));
  return join(taskDirectory, name);
}

/** Resumes the run or comparison in `directory` at step 3, and returns its log messages. */
async function resumeFromCheckpoint(directory) {
  const messages = [];
  await resume(directory, { onEvent: ({ text }) => text && messages.push(text) });
  expect(messages).toContainEqual(expect.stringContaining("from step 3"));
  return messages;
}

function computeMaxDifference(first, second) {
  return Math.max(...Array.from(first, (value, index) => Math.abs(Number(value) - Number(second?.[index] ?? 0))));
}

/** Compares all training state in the final checkpoint of `runDirectory` with that of the uninterrupted run. */
async function expectReleasedFinalState(runDirectory, fixtureDirectory) {
  const initial = await readTensors(join(fixtureDirectory, "checkpoint.safetensors"));
  const expected = await readTensors(join(fixtureDirectory, "expected.safetensors"));
  const actual = await readTensors(join(runDirectory, "checkpoint.safetensors"));
  expect(Object.keys(actual).sort()).toEqual(Object.keys(expected).sort());
  const comparedKeys = Object.keys(expected).filter(
    (key) => key.startsWith("state/") && key !== INT8_TALLIES_KEY && !ZERO_GRADIENT_KEY.test(key),
  );
  for (const key of comparedKeys) {
    const { shape, data } = expected[key];
    const updateTolerance = key.endsWith("/heat") ? TEMPERATURE_UPDATE_TOLERANCE : UPDATE_TOLERANCE;
    const tolerance =
      updateTolerance * computeMaxDifference(data, initial[key].data) + ROUNDING_TOLERANCE * computeMaxDifference(data);
    expect(actual[key].shape, key).toEqual(shape);
    expect(computeMaxDifference(actual[key].data, data), key).toBeLessThanOrEqual(tolerance);
  }
  return { initial, expected, actual };
}

/** Lists the dotted path of every value in a JSON document, without array indices. */
function listKeyPaths(value, prefix = "") {
  if (value === null || typeof value !== "object") return [prefix];
  const paths = Object.entries(value).flatMap(([key, child]) =>
    listKeyPaths(child, Array.isArray(value) ? prefix : `${prefix}.${key}`),
  );
  return [...new Set(paths)].sort();
}

test.each([
  ["pose", "fpd", "optimizer/meanSquare/conv.weight"],
  ["pose", "sgd", "optimizer/velocity/conv.weight"],
  ["gait", "gaitkd", "objective/projection0"],
  ["action", "lgkd", "objective/teacher0.sums"],
  ["action", "fitnets", "objective/regressor0.conv.weight"],
  ["action", "ctkd", "objective/heat"],
])("resume continues the released %s run %s to its recorded state, including %s", async (task, name, stateKey) => {
  const runDirectory = await copyStoppedRun(task, name);
  await resumeFromCheckpoint(runDirectory);
  const { initial } = await expectReleasedFinalState(runDirectory, getFixturePath("distillation", task, name));
  expect(computeMaxDifference(initial[`state/${stateKey}`].data)).toBeGreaterThan(0);
});

test("resume continues a released comparison, and keeps the results of its finished seed", async () => {
  const comparisonDirectory = await copyStoppedRun("gait", "comparison");
  const fixtureDirectory = getFixturePath("distillation/gait/comparison");
  // plan.json holds absolute paths, which the fixture has as relative ones.
  const planPath = join(comparisonDirectory, "plan.json");
  writeFileSync(planPath, readFileSync(planPath, "utf8").replaceAll('"../', `"${join(comparisonDirectory, "..")}/`));

  const messages = await resumeFromCheckpoint(comparisonDirectory);

  expect(messages.filter((text) => /\breport\b/i.test(text))).toEqual([]);
  for (const arm of ["control", "kd"]) {
    await expectReleasedFinalState(join(comparisonDirectory, "seed-1", arm), join(fixtureDirectory, "seed-1", arm));
    const releasedFindings = readJsonFile(join(fixtureDirectory, "seed-0", arm, "findings.json"));
    expect(readJsonFile(join(comparisonDirectory, "seed-0", arm, "findings.json"))).toEqual(releasedFindings);
    const newFindings = readJsonFile(join(comparisonDirectory, "seed-1", arm, "findings.json"));
    expect(listKeyPaths(newFindings)).toEqual(expect.arrayContaining(listKeyPaths(releasedFindings)));
    const report = readFileSync(join(comparisonDirectory, "seed-0", arm, "report.html"), "utf8");
    expect(report).toContain(releasedFindings.exhibits[0].title);
  }
  const comparison = readJsonFile(join(comparisonDirectory, "comparison.json"));
  expect(comparison).toMatchObject({ seeds: [0, 1], controls: [{ name: "control" }], students: [{ name: "kd" }] });
});

test("resume restores the calibration state of a released int8 teacher", async () => {
  vi.stubEnv("NODE_OPTIONS", `--import ${new URL("../support/force-int8.mjs", import.meta.url)}`);
  const runDirectory = await copyStoppedRun("pose", "int8");
  await resumeFromCheckpoint(runDirectory);
  const { initial, expected, actual } = await expectReleasedFinalState(
    runDirectory,
    getFixturePath("distillation/pose/int8"),
  );

  // Calibration ended at step 2, so the activation ranges can only have come from the checkpoint.
  expect(computeMaxDifference(initial["state/teacher0.reaches"].data)).toBeGreaterThan(0);
  expect(actual["state/teacher0.reaches"]).toEqual(initial["state/teacher0.reaches"]);
  expect([...actual["state/teacher0.steps"].data]).toEqual([6]);
  // The second tally counts the keypoints checked in steps 2 to 5, of which step 2 preceded the checkpoint.
  expect(actual[INT8_TALLIES_KEY].data[1]).toBe(expected[INT8_TALLIES_KEY].data[1]);
});
