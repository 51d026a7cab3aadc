import { existsSync, realpathSync, statSync } from "node:fs";
import { mkdir, rm } from "node:fs/promises";
import { basename, join } from "node:path";
import { mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";

const RUN_FILE_NAMES = {
  recipe: "recipe.yaml",
  partition: "partition.json",
  log: "log.jsonl",
  checkpoint: "checkpoint.safetensors",
  previousCheckpoint: "previous-checkpoint.safetensors",
  best: "best.safetensors",
  last: "last.safetensors",
  findings: "findings.json",
  report: "report.html",
  model: "model.safetensors",
};

/** The paths of a run's files. */
export type RunFiles = Record<keyof typeof RUN_FILE_NAMES, string>;

export function getRunFiles(directory: string): RunFiles {
  return mapValues(RUN_FILE_NAMES, (name) => join(directory, name)) as RunFiles;
}

export const isRunDirectory = (directory: string): boolean => existsSync(getRunFiles(directory).recipe);

export const RESUME_OR_OVERWRITE_HINT = "Continue it with `lissom resume`, choose another --out, or pass --overwrite";

export function assertNotRegularFile(directory: string): void {
  if (existsSync(directory) && !statSync(directory).isDirectory()) {
    throw new UserError(`${directory}: this is a file, but --out must be a directory. Choose another --out.`);
  }
}

/** Throws if a run in `directory` would replace files without `overwrite`, or would replace one of its `inputModels`. */
export function assertRunDirectoryWritable(
  directory: string,
  overwrite: boolean,
  inputModels: readonly string[],
): void {
  const existingFiles = Object.values(getRunFiles(directory)).filter((file) => existsSync(file));
  // An input model may also be a Hub name, or a directory that contains the weights.
  const inputFiles = inputModels
    .flatMap((model) => [model, getRunFiles(model).model])
    .filter((file) => existsSync(file));
  const conflict = existingFiles.find((file) => inputFiles.some((input) => realpathSync(input) === realpathSync(file)));
  if (conflict) throw new UserError(`${conflict} is an input of the run that would replace it. Choose another --out.`);
  if (existingFiles.length > 0 && !overwrite) {
    throw new UserError(
      `${directory} contains an earlier run's ${basename(existingFiles[0])}. ${RESUME_OR_OVERWRITE_HINT}.`,
    );
  }
  assertNotRegularFile(directory);
}

/** Removes an earlier run's files, and leaves all other files in `directory`. */
export async function removeRunFiles(directory: string): Promise<void> {
  await Promise.all(Object.values(getRunFiles(directory)).map((file) => rm(file, { force: true })));
}

/** Creates the first of runs/NAME, runs/NAME-2, runs/NAME-3, … that does not exist. */
export async function createRunDirectory(name: string): Promise<string> {
  for (let attempt = 1; ; attempt++) {
    const directory = join("runs", attempt === 1 ? name : `${name}-${attempt}`);
    if (await mkdir(directory, { recursive: true })) return directory;
  }
}
