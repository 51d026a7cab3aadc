// Validates the output paths of `predict` before inference, so that a bad path loses neither results nor inputs.

import { existsSync, statSync } from "node:fs";
import { mkdtempDisposable } from "node:fs/promises";
import { dirname, join, resolve, sep } from "node:path";
import { UserError } from "../../../core/errors.js";
import { getPartialPath, rethrowWithPath } from "../../../formats/files.js";
import { readJson } from "../../../formats/text.js";

function findExistingAncestor(path: string): string {
  const parent = dirname(resolve(path));
  return existsSync(parent) ? parent : findExistingAncestor(parent);
}

/** Throws unless each of `paths` can be written as a file. Missing parent directories are allowed, but not created. */
export async function assertFilesWritable(paths: readonly string[]): Promise<void> {
  for (const [ancestor, [path]] of Map.groupBy(paths, findExistingAncestor)) {
    await using _probe = await mkdtempDisposable(join(ancestor, ".lissom-")).catch(rethrowWithPath(path));
  }
  for (const path of paths) {
    // The temporary file has the longer name, so it is the first to exceed the file system's limit.
    await Promise.try(() => statSync(getPartialPath(path), { throwIfNoEntry: false })).catch(rethrowWithPath(path));
    if (path.endsWith(sep) || statSync(path, { throwIfNoEntry: false })?.isDirectory()) {
      throw new UserError(`${path}: this is a directory, but the output is a file. Choose another path.`);
    }
  }
}

/** Identifies a file regardless of links and of the spelling of `path`. */
function getFileIdentity(path: string): string {
  if (!existsSync(path)) return resolve(path);
  const { dev, ino } = statSync(path, { bigint: true });
  return `${dev}:${ino}`;
}

/** Throws if `outputPath`, the value of the flag `optionName`, is one of `protectedPaths`. */
export function assertPathReplaceable(optionName: string, outputPath: string, protectedPaths: readonly string[]): void {
  const identity = getFileIdentity(outputPath);
  const replacedPath = protectedPaths.find((path) => getFileIdentity(path) === identity);
  if (replacedPath === undefined) return;
  throw new UserError(
    `${optionName} would replace ${replacedPath}, which is an input or another output. Pass another path.`,
  );
}

/**
 * Throws if writing results to `cocoPath` would replace one of `protectedPaths`, or a `boxesPath` of ground-truth
 * annotations. A `boxesPath` of earlier results may be updated in place.
 */
export async function assertCocoPathReplaceable(
  cocoPath: string,
  protectedPaths: readonly string[],
  boxesPath?: string,
): Promise<void> {
  assertPathReplaceable("--coco", cocoPath, protectedPaths);
  if (!boxesPath || getFileIdentity(boxesPath) !== getFileIdentity(cocoPath)) return;
  if (!Array.isArray(await readJson(boxesPath))) assertPathReplaceable("--coco", cocoPath, [boxesPath]);
}
