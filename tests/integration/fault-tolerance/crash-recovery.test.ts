// Set LISSOM_KILLS=20 to run the full test, which kills each run 20 times.
import { once } from "node:events";
import { cpSync, existsSync, readdirSync, readFileSync, truncateSync, writeFileSync } from "node:fs";
import { memoize } from "es-toolkit";
import { describe, expect, test } from "vitest";
import { distill, resume } from "../../../dist/api/index.js";
import { range } from "../../../src/core/math.js";
import { Random } from "../../../src/core/random.js";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { readCheckpoint } from "../../../src/train/checkpoint.js";
import { getRunFiles } from "../../../src/train/run-directory.js";
import { readLog, runCli, spawnCli } from "../../support/cli.js";
import { copyReleasedFixtures, TASKS } from "../../support/released-fixtures.js";
import { computeWeightDigest } from "../../support/runs.js";
import { createTempDirectory } from "../../support/temp-directory.js";

const KILL_COUNT = Number(process.env.LISSOM_KILLS ?? 2);
const KILL_KINDS = ["kill-during-write", "kill-after-delay", "kill-before-rename", "kill-during-append"];
const VALIDATION_INTERVAL = 4;
/** Each kill falls in a separate segment of this many steps, and one more segment ends the run. */
const SEGMENT_STEP_COUNT = 3 * VALIDATION_INTERVAL;
const STEP_COUNT = (KILL_COUNT + 1) * SEGMENT_STEP_COUNT;
const TASK_OPTIONS = {
  pose: { size: 64 },
  // The fixture's gait model has no classifier.
  gait: { walksEach: 2, frames: 3, loss: { decision: 0 } },
  action: { size: 16, frames: 4, stride: 1, method: "kd" },
};

function createFaultSpawnOptions(fault) {
  const NODE_OPTIONS = `--import ${new URL("./fault-injection.mjs", import.meta.url)}`;
  return { env: { ...process.env, NODE_OPTIONS, INJECTED_FAULT: JSON.stringify(fault) } };
}

/** Returns the directory of an uninterrupted distillation, which is run once for each task. */
const getReferenceRun = memoize(async (task) => {
  const getPath = await copyReleasedFixtures(task);
  const { out } = await distill(task, {
    data: getPath("data"),
    model: getPath("network.ts"),
    teacher: getPath("custom.safetensors"),
    out: createTempDirectory(),
    batch: 4,
    steps: STEP_COUNT,
    validateEvery: VALIDATION_INTERVAL,
    schedule: { warmupSteps: 0 },
    device: "cpu",
    // This partition has validation subjects, which best.safetensors requires.
    ...(task === "gait" && { partition: getPath("run/partition.json") }),
    ...TASK_OPTIONS[task],
  });
  return out;
});

function createRerunArgs(task, referenceDirectory, runDirectory) {
  return ["distill", task, "--recipe", getRunFiles(referenceDirectory).recipe, "--out", runDirectory];
}

const readLogWithoutTimes = (directory) => readLog(directory).map(({ time, stepMs, waitedMs, ...entry }) => entry);

async function expectEqualRuns(runDirectory, referenceDirectory) {
  const actual = getRunFiles(runDirectory);
  const expected = getRunFiles(referenceDirectory);
  for (const name of ["model", "best", "last"]) {
    expect(readFileSync(actual[name]), name).toEqual(readFileSync(expected[name]));
  }
  expect(await computeWeightDigest(actual.checkpoint)).toBe(await computeWeightDigest(expected.checkpoint));
  expect(readLogWithoutTimes(runDirectory)).toEqual(readLogWithoutTimes(referenceDirectory));
  expect(readdirSync(runDirectory).filter((name) => /\.(partial|next)$/.test(name))).toEqual([]);
}

test.each(TASKS)(
  `resume of a %s run killed ${KILL_COUNT} times matches an uninterrupted run`,
  { timeout: 0 },
  async (task) => {
    const referenceDirectory = await getReferenceRun(task);
    const directory = createTempDirectory();
    const random = new Random("kills", task);
    for (const killIndex of range(KILL_COUNT)) {
      const kind = KILL_KINDS[(killIndex + KILL_COUNT * TASKS.indexOf(task)) % KILL_KINDS.length];
      const step = killIndex * SEGMENT_STEP_COUNT + 1 + random.integer(SEGMENT_STEP_COUNT);
      const fault = { kind, directory, step, skipCount: random.integer(6), fraction: random.uniform() };
      const args = killIndex === 0 ? createRerunArgs(task, referenceDirectory, directory) : ["resume", directory];
      const command = spawnCli(args, createFaultSpawnOptions(fault));
      expect(await once(command, "close"), JSON.stringify(fault)).toEqual([null, "SIGKILL"]);
    }
    await resume(directory);
    await expectEqualRuns(directory, referenceDirectory);
  },
);

describe("readCheckpoint", () => {
  test("returns the last complete checkpoint after a full disk, and the previous one after corruption", async () => {
    const referenceDirectory = await getReferenceRun("pose");
    const directory = createTempDirectory();
    const fault = { kind: "disk-full", directory, step: 3 * VALIDATION_INTERVAL, skipCount: 0, fraction: 0.5 };
    const { status, stderr } = runCli(
      createRerunArgs("pose", referenceDirectory, directory),
      createFaultSpawnOptions(fault),
    );
    expect([status, stderr]).toEqual([2, expect.stringMatching(/checkpoint.*the disk is full/)]);
    const files = getRunFiles(directory);
    expect((await readCheckpoint(files, () => {})).step).toBe(2 * VALIDATION_INTERVAL);

    truncateSync(files.checkpoint, 1000);
    const messages = [];
    await resume(directory, { onEvent: ({ text }) => messages.push(text) });
    expect(messages).toContainEqual(expect.stringMatching(/is corrupt.*previous checkpoint, at step 8/));
    await expectEqualRuns(directory, referenceDirectory);
  });

  async function copyReferenceRun() {
    const directory = createTempDirectory();
    cpSync(await getReferenceRun("pose"), directory, { recursive: true });
    return getRunFiles(directory);
  }

  test.each([
    ["a flipped bit", (bytes) => bytes.with(-100, bytes.at(-100) ^ 1)],
    ["a changed step", (bytes) => Buffer.from(bytes.toString("latin1").replace(/(step\\":)\d/, "$19"), "latin1")],
    ["no bytes", () => ""],
  ])("falls back to the previous checkpoint if the latest has %s", async (_, corruptBytes) => {
    const files = await copyReferenceRun();
    writeFileSync(files.checkpoint, corruptBytes(readFileSync(files.checkpoint)));
    const { logBytes } = JSON.parse((await readSafetensors(files.previousCheckpoint)).metadata.header);
    expect(await readCheckpoint(files, () => {})).toMatchObject({ step: STEP_COUNT, logBytes, isValidationDue: true });
    expect(existsSync(`${files.checkpoint}.damaged`)).toBe(true);
  });

  test("throws if both checkpoints are corrupt, so that a resume never silently restarts", async () => {
    const files = await copyReferenceRun();
    for (const file of [files.checkpoint, files.previousCheckpoint]) truncateSync(file, 1000);
    await expect(readCheckpoint(files, () => {})).rejects.toThrow(/There is no valid previous checkpoint/);
    expect(existsSync(files.checkpoint)).toBe(true);
  });
});
