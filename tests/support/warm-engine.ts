// Importing this module makes a test file's library calls reuse one worker process, because starting a process takes
// longer than a small job. An error or a changed environment starts a new one. CLI commands are unaffected, so they
// still test the process lifecycle. The worker keeps the locks of its run directories, so no command can train there.
import childProcess from "node:child_process";
import { EventEmitter, once } from "node:events";
import { syncBuiltinESMExports } from "node:module";
import { afterAll, expect } from "vitest";

const { fork } = childProcess;
const pendingExits = [];
let idleWorker;

/** Lets the idle worker exit as it would after one job: by itself, which proves that it has no open handles. */
function stopIdleWorker() {
  if (!idleWorker) return;
  pendingExits.push(once(idleWorker.child, "close"));
  idleWorker.child.send("end");
  idleWorker = undefined;
}

childProcess.fork = (entryModule, options) => {
  const forkConfig = JSON.stringify([options, process.cwd()]);
  if (idleWorker?.forkConfig !== forkConfig) stopIdleWorker();
  const child =
    idleWorker?.child ?? fork(new URL("./warm-engine-process.mjs", import.meta.url), [String(entryModule)], options);
  idleWorker = undefined;
  const job = Object.assign(new EventEmitter(), { send: child.send.bind(child), kill: child.kill.bind(child) });
  child.on("close", (...exitStatus) => job.emit("close", ...exitStatus));
  child.on("message", (message) => {
    if (message !== "done") return void job.emit("message", message);
    if (child.killed) return;
    child.removeAllListeners("message").removeAllListeners("close");
    stopIdleWorker();
    idleWorker = { child, forkConfig };
    job.emit("close", 0, null);
  });
  return job;
};
syncBuiltinESMExports();

afterAll(async () => {
  stopIdleWorker();
  for (const exitStatus of await Promise.all(pendingExits)) expect(exitStatus).toEqual([0, null]);
});
