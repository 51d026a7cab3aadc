import { extname } from "node:path";
import { formatTruncatedList } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";

/** Logs the number, types and first few of the `paths` under `directory` that a command does not read, and why. */
export function logSkippedFiles(
  directory: string,
  paths: readonly string[],
  reason: string,
  notify: JobEventListener,
): void {
  if (paths.length === 0) return;
  const extensions = new Set(paths.map((path) => extname(path).toLowerCase() || "no extension"));
  const summary = paths.length === 1 ? "1 file" : `${paths.length} files (${formatTruncatedList([...extensions], 10)})`;
  notify(createNoteEvent(`${directory}: skipped ${summary}, because ${reason}: ${formatTruncatedList(paths, 3)}.`));
}
