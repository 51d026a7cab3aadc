import { createRequire } from "node:module";
import { resolve } from "node:path";
import { UserError } from "../core/errors.js";
import { assertPathsExist } from "../formats/files.js";

/** Distinguishes the path of a custom model, loss or dataset module from the name of a built-in one. */
export function isModulePath(name: string): boolean {
  return /\.[cm]?[jt]s$/.test(name);
}

/** Runs a user's TypeScript or JavaScript file, and returns its exports. */
export async function loadUserModule(path: string): Promise<Record<string, unknown>> {
  await assertPathsExist([path]);
  const { createJiti } = await import("jiti/static");
  // The module must import the running copy of lissom, because another copy's tensors would be incompatible.
  const resolveExport = createRequire(import.meta.url).resolve;
  const alias = { "lissom/engine": resolveExport("lissom/engine"), lissom: resolveExport("lissom") };
  return createJiti(resolve(path), { fsCache: false, interopDefault: false, alias }).import(resolve(path));
}

/** Loads a user's module, and returns its default export, which must be a function. */
export async function loadUserFunction<Signature>(path: string): Promise<Signature> {
  const { default: defaultExport } = await loadUserModule(path).catch((error: Error) => {
    if (error instanceof UserError) throw error;
    throw new UserError(`${path}: the module failed to load. ${error.message.trim()}`);
  });
  if (typeof defaultExport !== "function") {
    throw new UserError(`${path}: its default export must be a function, but its type is ${typeof defaultExport}.`);
  }
  return defaultExport as Signature;
}
