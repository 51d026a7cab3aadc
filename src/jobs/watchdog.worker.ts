// A thread that kills its worker process when the parent exits, even while libtorch or a script blocks the main thread.
import { workerData as parentPid } from "node:worker_threads";

const POLL_INTERVAL_MS = 100;

setInterval(() => {
  if (process.ppid !== parentPid) process.kill(process.pid, "SIGKILL");
}, POLL_INTERVAL_MS);
