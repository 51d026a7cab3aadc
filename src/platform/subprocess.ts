import { AsyncLocalStorage } from "node:async_hooks";
import { type ChildProcessByStdio, spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { constants } from "node:os";
import { delimiter, join } from "node:path";
import type { Readable } from "node:stream";

/** The signals on which a job saves a checkpoint and exits. */
export const STOP_SIGNALS = ["SIGINT", "SIGTERM"] as const;

/** Terminates this process by the signal `name`, so that a shell loop that runs it stops too. */
export function exitWithSignal(name: NodeJS.Signals): never {
  process.removeAllListeners(name);
  process.kill(process.pid, name);
  // PID 1 in a container ignores signals for which it has no handler.
  process.exit(128 + constants.signals[name]);
}

/** Holds the abort signal of the current library call, so that its downloads, installers and compilers can stop. */
export const abortSignalStorage = new AsyncLocalStorage<AbortSignal | undefined>();

export class ProgramError extends Error {}

const ERROR_LINE_COUNT = 12;

/** Returns the path of the first of `names` that is on PATH. An empty entry does not mean the working directory. */
export function findProgram(...names: string[]): string | undefined {
  const directories = (process.env.PATH ?? "").split(delimiter).filter(Boolean);
  const candidatePaths = names.flatMap((name) => directories.map((directory) => join(directory, name)));
  return candidatePaths.find((path) => existsSync(path));
}

/**
 * Starts `program` in a POSIX process group, which is terminated when `signal` aborts or this process exits, even by SIGKILL: a
 * watchdog shell waits for its stdin to close. Killing only a compiler driver would leave its children running.
 * The watchdog starts first, because starting a process takes long enough for this one to be killed meanwhile.
 */
function spawnWithWatchdog(
  program: string,
  args: readonly string[],
  signal?: AbortSignal,
): ChildProcessByStdio<null, Readable, Readable> {
  const script = 'read pid && { read line; kill -TERM "-$pid"; }';
  const watchdog = spawn("/bin/sh", ["-c", script], { detached: true, stdio: ["pipe", "ignore", "ignore"] });
  const leader = spawn(program, args, { detached: true, stdio: ["ignore", "pipe", "pipe"] });
  if (leader.pid) watchdog.stdin.write(`${leader.pid}\n`);
  else watchdog.stdin.destroy();
  watchdog.on("error", (error) => leader.emit("error", error));
  const onAbort = (): unknown => watchdog.stdin.destroy();
  signal?.addEventListener("abort", onAbort);
  leader.on("close", () => {
    signal?.removeEventListener("abort", onAbort);
    watchdog.kill();
  });
  return leader;
}

/** Runs `program` and returns its stdout. On failure, a `ProgramError` quotes the last lines of its output. */
export function runProgram(program: string, args: readonly string[], signal?: AbortSignal): Promise<string> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const child = spawnWithWatchdog(program, args, signal);
    let stdout = "";
    let stderr = "";
    child.stdout.setEncoding("utf8").on("data", (text: string) => (stdout += text));
    child.stderr.setEncoding("utf8").on("data", (text: string) => (stderr += text));
    child.on("error", ({ message }) => reject(new ProgramError(`${program} could not be started (${message}).`)));
    child.on("close", (exitCode) => {
      const lastLines = (stderr || stdout).trim().split("\n").slice(-ERROR_LINE_COUNT).join("\n");
      if (exitCode === 0) resolve(stdout);
      else reject(new ProgramError(`${program} failed:\n${lastLines}`));
    });
  });
}
