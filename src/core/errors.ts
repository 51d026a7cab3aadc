import { closest, distance } from "fastest-levenshtein";

/** An error that the user can fix. Its message names the file or option, the cause and the fix. */
export class UserError extends Error {
  override name = "UserError";
}

const MESSAGE_BY_ERROR_CODE: Record<string, string> = {
  ENOENT: "no such file or directory. Check the path",
  ENOTDIR: "a component of this path is a file, not a directory. Check the path",
  EISDIR: "this is a directory, but a file is expected",
  EEXIST: "the file already exists. Choose another path",
  EACCES: "permission denied. Choose another path, or change its permissions",
  EROFS: "the file system is read-only. Choose another path",
  ENOSPC: "the disk is full. Free disk space and retry; previously saved files are intact",
  EDQUOT: "the disk quota is exceeded. Free disk space and retry; previously saved files are intact",
  EFBIG: "the file is larger than this disk or `ulimit -f` allows. Previously saved files are intact",
  ENAMETOOLONG: "the file name is too long",
};

/** Converts a file system error that has a path to a `UserError`. Other errors are returned unchanged. */
export function toUserError(thrown: unknown): Error {
  // If a `using` resource also fails to close, the error that came first is the one to report.
  if (thrown instanceof Error && "suppressed" in thrown) return toUserError(thrown.suppressed);
  if (!(thrown instanceof Error)) return new Error(String(thrown));
  const { code = "", path } = thrown as { code?: string; path?: string };
  if (path === undefined || !(code in MESSAGE_BY_ERROR_CODE)) return thrown;
  return new UserError(`${path}: ${MESSAGE_BY_ERROR_CODE[code]}.`);
}

/** A promise rejection handler that applies `toUserError`. */
export function rethrowAsUserError(thrown: unknown): never {
  throw toUserError(thrown);
}

/** Returns a promise rejection handler that adds `resourceName` and a closing `hint` to a `UserError`. */
export function rethrowWithHint(resourceName: string, hint: string): (thrown: unknown) => never {
  return (thrown) => {
    if (!(thrown instanceof UserError)) throw thrown;
    throw new UserError(`${resourceName} is unavailable. ${thrown.message}\n${hint}`);
  };
}

/** Suggests the entry of `validNames` that is within a small edit distance of `name`, or else lists them all. */
export function formatSuggestion(name: string, validNames: readonly string[]): string {
  const nearest = closest(name, validNames);
  const isClose = nearest !== undefined && distance(name, nearest) <= Math.max(2, name.length / 3);
  return isClose ? `Did you mean "${nearest}"?` : `Choose from ${validNames.join(", ")}.`;
}

/** Returns `registry[name]`. For an unknown name, throws a `UserError` that calls the entries `kind`, such as "task". */
export function getRegistryEntry<T>(registry: Readonly<Record<string, T>>, name: string, kind: string): T {
  if (Object.hasOwn(registry, name)) return registry[name];
  throw new UserError(`There is no ${kind} "${name}". ${formatSuggestion(name, Object.keys(registry))}`);
}

/** Formats `items` as "a, b, c and 7 more". */
export function formatTruncatedList(items: readonly string[], maxCount = 5): string {
  const head = items.slice(0, maxCount).join(", ");
  return items.length > maxCount ? `${head} and ${items.length - maxCount} more` : head;
}

/** An error in a form that can be sent to another thread or process. */
export type SerializedError = Pick<Error, "name" | "message" | "stack">;

export function serializeError(thrown: unknown): SerializedError {
  const { name, message, stack } = toUserError(thrown);
  return { name, message, stack };
}

export function deserializeError(serialized: SerializedError): Error {
  return Object.assign(serialized.name === "UserError" ? new UserError() : new Error(), serialized);
}

/** Throws unless `seconds`, the timestamp of a frame of a stream, is finite. */
export function assertFiniteTime(seconds: number): void {
  if (!Number.isFinite(seconds)) {
    throw new UserError(`The frame time must be a finite number of seconds, but is ${seconds}.`);
  }
}
