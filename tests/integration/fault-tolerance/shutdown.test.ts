import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { resume, runScript, train } from "../../../dist/api/index.js";
import { readSafetensors } from "../../../src/formats/safetensors.js";
import { readLog, spawnCli } from "../../support/cli.js";
import { createSyntheticPoseDirectory, getExamplePath, TINY_POSE_RECIPE } from "../../support/runs.js";
import { createTempDirectory } from "../../support/temp-directory.js";

const data = await createSyntheticPoseDirectory({ train: 8, validation: 2, test: 2 });
const options = { ...TINY_POSE_RECIPE, data, model: getExamplePath("tiny-model.ts"), steps: 60, validateEvery: 60 };
const waitUntil = (condition) => vi.waitUntil(condition, { timeout: 120_000, interval: 5 });
const readCheckpointStep = async (out) =>
  JSON.parse((await readSafetensors(join(out, "checkpoint.safetensors"))).metadata.header).step;

/** Lists the command names of the processes in a group, except for zombies. */
const listLiveProcesses = (groupId) =>
  execFileSync("ps", ["-A", "-o", "pgid=,stat=,comm="], { encoding: "utf8" })
    .split("\n")
    .map((line) => line.trim().split(/\s+/))
    .filter(([id, state]) => Number(id) === groupId && !state.startsWith("Z"))
    .map(([, , command]) => command);

async function startEndlessRun() {
  const recipe = join(createTempDirectory(), "recipe.json");
  const out = createTempDirectory();
  writeFileSync(recipe, JSON.stringify({ ...options, steps: 1e6, validateEvery: 1e6 }));
  const command = spawnCli(["train", "pose", "--recipe", recipe, "--out", out]);
  const logPath = join(out, "log.jsonl");
  await waitUntil(() => existsSync(logPath) && readFileSync(logPath, "utf8").includes('"type":"step"'));
  return { command, out };
}

test.each([
  ["SIGINT", "the process group, as Ctrl+C is", -1],
  ["SIGTERM", "the CLI process only", 1],
])("%s, sent to %s, saves a checkpoint of the last completed step", async (signal, _, pidSign) => {
  const { command, out } = await startEndlessRun();
  process.kill(pidSign * command.pid, signal);
  expect(await once(command, "close")).toEqual([null, signal]);
  expect(listLiveProcesses(command.pid)).toEqual([]);
  expect(await readCheckpointStep(out)).toBe(readLog(out).at(-1).step);
});

test("an aborted run rejects with the reason, and resumes to the model of an uninterrupted run", async () => {
  const referenceRun = await train("pose", { ...options, out: createTempDirectory() });
  const controller = new AbortController();
  const out = createTempDirectory();
  const onEvent = ({ label }) => label === "Training" && controller.abort(new RangeError("aborted by the test"));
  await expect(train("pose", { ...options, out, onEvent, signal: controller.signal })).rejects.toThrow(RangeError);
  expect(await readCheckpointStep(out)).toBeLessThan(options.steps);
  expect(readFileSync((await resume(out)).model)).toEqual(readFileSync(referenceRun.model));
});

test("a run locks its directory, and the lock is released as soon as the run is killed", async () => {
  const { command, out } = await startEndlessRun();
  // Pausing the run frees the cores, and shows that the lock does not depend on a heartbeat.
  process.kill(-command.pid, "SIGSTOP");
  try {
    await expect(resume(out)).rejects.toThrow(/another run is using this directory/);
    await expect(train("pose", { ...options, out, overwrite: true })).rejects.toThrow(/another run is using/);
    expect(readFileSync(join(out, "recipe.yaml"), "utf8")).toMatch("steps: 1000000");
  } finally {
    process.kill(-command.pid, "SIGKILL");
  }
  expect((await train("pose", { ...options, out, overwrite: true, steps: 0 })).steps).toBe(0);
});

/** Writes a script that starts an endless ffmpeg process and then blocks its event loop forever. */
function writeBlockingScript() {
  const script = join(createTempDirectory(), "blocking.mjs");
  const markerPath = join(createTempDirectory(), "started");
  const ffmpegModule = JSON.stringify(join(import.meta.dirname, "../../../dist/media/ffmpeg.js"));
  writeFileSync(
    script,
    `import { writeFileSync } from "node:fs";
    import { spawnFfmpeg } from ${ffmpegModule};
    spawnFfmpeg("ffmpeg", ["-f", "lavfi", "-i", "testsrc", "-f", "rawvideo", "pipe:1"]);
    writeFileSync(${JSON.stringify(markerPath)}, "");
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);`,
  );
  return { script, hasStarted: () => existsSync(markerPath) };
}

test("a blocked worker process and its ffmpeg exit when only the CLI process is killed", async () => {
  const { script, hasStarted } = writeBlockingScript();
  const command = spawnCli(["run", script]);
  await waitUntil(hasStarted);
  expect(listLiveProcesses(command.pid)).toHaveLength(3);
  command.kill("SIGKILL");
  await waitUntil(() => listLiveProcesses(command.pid).length === 0);
});

test("an abort terminates a script that blocks its event loop", async () => {
  const { script, hasStarted } = writeBlockingScript();
  const controller = new AbortController();
  const pendingResult = runScript(script, [], { signal: controller.signal });
  await waitUntil(hasStarted);
  controller.abort();
  await expect(pendingResult).rejects.toMatchObject({ name: "AbortError" });
});
