import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { vi } from "vitest";
import { createTempDirectory } from "./temp-directory.js";

const CLI_PATH = join(import.meta.dirname, "../../dist/cli/main.js");

export function runCli(args, options = {}) {
  return spawnSync(process.execPath, [CLI_PATH, ...args.map(String)], { encoding: "utf8", ...options });
}

/** Runs a command with `--json` and parses its output. If the command fails, the error includes its stderr. */
export function runCliJson(args, options) {
  const { status, stdout, stderr } = runCli([...args, "--json"], options);
  if (status !== 0) throw new Error(`lissom exited with status ${status}: ${stderr}`);
  return JSON.parse(stdout);
}

/** Spawns a command in a new process group, so that a test can kill it together with its child processes. */
export function spawnCli(args, options = {}) {
  return spawn(process.execPath, [CLI_PATH, ...args.map(String)], { detached: true, stdio: "ignore", ...options });
}

/** Runs a command, and kills its process group as soon as `file` exists. */
export async function killAfterFileWritten(file, args) {
  // The worker process inherits this pipe, so "close" fires only once both have exited and the run lock is released.
  const command = spawnCli(args, { stdio: ["ignore", "ignore", "pipe"] });
  await vi.waitUntil(() => existsSync(file), { timeout: 120_000, interval: 5 });
  process.kill(-command.pid, "SIGKILL");
  await once(command, "close");
}

export function readLog(runDirectory) {
  return readFileSync(join(runDirectory, "log.jsonl"), "utf8").trim().split("\n").map(JSON.parse);
}

/** Repeats the distillation `run` in a new directory, kills it once it has written `file`, and returns the directory. */
export async function rerunDistillationUntilFile(file, task, run) {
  const outputDirectory = createTempDirectory();
  const args = ["distill", task, "--recipe", join(run.out, "recipe.yaml"), "--out", outputDirectory];
  await killAfterFileWritten(join(outputDirectory, file), args);
  return outputDirectory;
}
