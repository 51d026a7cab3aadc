// A preload module (NODE_OPTIONS=--import) that injects the fault described by INJECTED_FAULT into a run's processes.
// Once the log reaches `step` and `skipCount` more writes to `directory` have started, the next write suffers a fault
// of that `kind`, at a `fraction` of its length.
import { spawn } from "node:child_process";
import fs from "node:fs";
import { syncBuiltinESMExports } from "node:module";

const { kind, directory, step, skipCount, fraction } = JSON.parse(process.env.INJECTED_FAULT);
const { appendFileSync } = fs;
const { open, rename } = fs.promises;
const MAX_KILL_DELAY_MS = 20;
let remainingWriteCount = step === 0 ? skipCount : Number.POSITIVE_INFINITY;

/** Counts a write to `path`, and returns whether it is the one to fail. */
const shouldInjectFault = (path) => String(path).startsWith(directory) && remainingWriteCount-- === 0;
/** The CLI process, which is the worker's parent, is the process group leader. A negative PID addresses the group. */
const groupPid = -process.ppid;
const killProcessGroup = () => process.kill(groupPid, "SIGKILL");

fs.appendFileSync = (path, content) => {
  const isLogLine = String(path).endsWith("log.jsonl") && content;
  if (remainingWriteCount > skipCount && isLogLine && JSON.parse(content).step >= step) remainingWriteCount = skipCount;
  if (kind === "kill-during-append" && shouldInjectFault(path)) {
    appendFileSync(path, content.slice(0, fraction * content.length));
    killProcessGroup();
  }
  appendFileSync(path, content);
};

fs.promises.rename = (oldPath, newPath) =>
  kind === "kill-before-rename" && shouldInjectFault(newPath) ? killProcessGroup() : rename(oldPath, newPath);

fs.promises.open = async (path, flags, mode) => {
  const file = await open(path, flags, mode);
  if (flags !== "w" || kind === "kill-during-append" || kind === "kill-before-rename") return file;
  if (kind === "disk-full" && !path.includes("checkpoint")) return file;
  if (!shouldInjectFault(path)) return file;
  if (kind === "kill-after-delay") {
    spawn("sh", ["-c", `sleep ${((fraction * MAX_KILL_DELAY_MS) / 1000).toFixed(4)}; kill -9 ${groupPid}`]);
    return file;
  }
  // The file's length is only known at `sync`, so it is truncated there to what an interrupted write would leave.
  file.sync = async () => {
    await file.truncate(Math.floor(fraction * (await file.stat()).size));
    if (kind === "kill-during-write") killProcessGroup();
    throw Object.assign(new Error("no space left on device"), { code: "ENOSPC" });
  };
  return file;
};

syncBuiltinESMExports();
