import { cpSync } from "node:fs";
import { join } from "node:path";
import { DATASET_WRITERS } from "../fixtures/data.js";
import { createTempDirectory } from "./temp-directory.js";

export const TASKS = ["pose", "gait", "action"];

export const getFixturePath = (...names) => join(import.meta.dirname, "../fixtures", ...names);

/** Copies a task's released files, writes their dataset to `data`, and returns a function that joins paths to the copy. */
export async function copyReleasedFixtures(task) {
  const directory = createTempDirectory();
  cpSync(getFixturePath(task), directory, { recursive: true });
  await DATASET_WRITERS[task](join(directory, "data"));
  return (...names) => join(directory, ...names);
}
