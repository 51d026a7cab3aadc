import type { Dirent } from "node:fs";
import { readdir, realpath, stat } from "node:fs/promises";
import { basename, join, sep } from "node:path";
import { compareNatural } from "../core/collections.js";
import { rethrowAsUserError, UserError } from "../core/errors.js";

function isArchivePath(path: string): boolean {
  return /\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar)$/i.test(path);
}

/** Matches dotfiles, and the metadata directory that macOS adds to archives. */
function isHiddenName(name: string): boolean {
  return name.startsWith(".") || name === "__MACOSX";
}

/** Returns false for documentation, and for the files that Windows and Excel create. */
export function isPossibleDataFile(path: string): boolean {
  return !/^(readme|licen[cs]e|citation)\b|^(thumbs\.db|desktop\.ini)$|^~\$/i.test(basename(path));
}

export function assertNotArchive(path: string): void {
  if (isArchivePath(path)) throw new UserError(`${path}: this is an archive. Extract it, and pass the directory.`);
}

/** Call it when `directory` has none of the `expectedContent`, such as "clips": it may still be in archives. */
export async function assertNoArchives(directory: string, expectedContent: string): Promise<void> {
  const archive = (await readDirectory(directory)).files.find(isArchivePath);
  if (!archive) return;
  throw new UserError(`${directory}: found no ${expectedContent}, only archives such as ${archive}. Extract them.`);
}

export async function isDirectory(path: string): Promise<boolean> {
  return (await stat(path).catch(rethrowAsUserError)).isDirectory();
}

/** Datasets are often assembled from symlinks. A symlink to `directory` or one of its ancestors is not followed. */
async function isSubdirectoryLink(directory: string, link: Dirent): Promise<boolean> {
  const path = join(directory, link.name);
  if (!(await stat(path).catch(() => undefined))?.isDirectory()) return false;
  return !(await realpath(directory)).concat(sep).startsWith(join(await realpath(path), sep));
}

/** Returns the names of the entries in `directory`, except hidden ones. */
export async function readDirectory(directory: string): Promise<{ files: string[]; subdirectories: string[] }> {
  const entries = await readdir(directory, { withFileTypes: true }).catch(rethrowAsUserError);
  const files: string[] = [];
  const subdirectories: string[] = [];
  for (const entry of entries) {
    if (isHiddenName(entry.name)) continue;
    const isSubdirectory = entry.isSymbolicLink() ? await isSubdirectoryLink(directory, entry) : entry.isDirectory();
    (isSubdirectory ? subdirectories : files).push(entry.name);
  }
  return { files, subdirectories };
}

/** Recursively lists the non-hidden files under `root` whose names satisfy `predicate`, in natural order. */
export async function listFiles(root: string, predicate: (name: string) => boolean): Promise<string[]> {
  const paths: string[] = [];
  // Node's recursive `readdir` is not used, because it does not detect symlink cycles.
  async function visitDirectory(directory: string, ancestors: readonly string[]): Promise<void> {
    const realPath = await realpath(directory).catch(rethrowAsUserError);
    if (ancestors.includes(realPath)) return;
    const { files, subdirectories } = await readDirectory(directory);
    for (const name of files.filter(predicate)) paths.push(join(directory, name));
    for (const name of subdirectories) await visitDirectory(join(directory, name), [...ancestors, realPath]);
  }
  await visitDirectory(root, []);
  return paths.sort(compareNatural);
}
