import { UserError } from "../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../core/events.js";
import { mapWithConcurrency } from "./prefetch.js";

/** The error message of each unreadable file, by file name. Each message also names its file. */
export type FileErrors = Map<string, string>;

/** Decodes `file`, and throws a `UserError` if it is unreadable. */
type FileReader = (file: string) => Promise<unknown>;

export interface FileValidationOptions {
  /** The plural noun for the files in messages, such as "images". */
  readonly fileKind: string;
  /** Files that may be skipped if they are unreadable. */
  readonly trainingFiles: readonly string[];
  /** Files that may never be skipped, since that would change what the metrics measure. */
  readonly evaluationFiles: readonly string[];
  readonly skipUnreadable: boolean;
  /** Replaces the default hint in the error, for a run to which `--skip-unreadable` does not apply. */
  readonly unreadableFileHint?: string;
}

const READ_PREFETCH_COUNT = 64;
const DEFAULT_UNREADABLE_FILE_HINT = "Fix them, or pass --skip-unreadable";

/** Reads each of `files`, and returns the errors of the unreadable ones in the same order. */
export async function findUnreadableFiles(
  files: readonly string[],
  readFile: FileReader,
  notify: JobEventListener,
): Promise<FileErrors> {
  async function findReadError(file: string): Promise<[file: string, message: string] | undefined> {
    try {
      await readFile(file);
      return undefined;
    } catch (error) {
      if (error instanceof UserError) return [file, error.message];
      throw error;
    }
  }
  const progress = { label: "Reading", notify };
  const readErrors = await mapWithConcurrency(files, findReadError, { prefetchCount: READ_PREFETCH_COUNT, progress });
  return new Map(readErrors.filter((readError) => readError !== undefined));
}

/** Lists all `fileErrors` among `fileCount` files: in a log message if they may be skipped, and otherwise in an error. */
export function assertFilesSkippable(
  fileErrors: FileErrors,
  fileCount: number,
  options: Omit<FileValidationOptions, "trainingFiles">,
  notify: JobEventListener,
): void {
  if (fileErrors.size === 0) return;
  const { fileKind, evaluationFiles, skipUnreadable, unreadableFileHint = DEFAULT_UNREADABLE_FILE_HINT } = options;
  const errorList = [...fileErrors.values()].map((message) => `\n  ${message}`).join("");
  const summary = `${fileErrors.size} of ${fileCount} ${fileKind} cannot be read`;
  if (evaluationFiles.some((file) => fileErrors.has(file))) {
    throw new UserError(`${summary}, and evaluation files cannot be skipped. Fix or remove them:${errorList}`);
  }
  if (fileErrors.size === fileCount) throw new UserError(`${summary}. Fix them:${errorList}`);
  if (!skipUnreadable) throw new UserError(`${summary}. ${unreadableFileHint}:${errorList}`);
  notify(createNoteEvent(`${summary}, and are skipped:${errorList}`));
}

/** Reads every file before a job starts, so that none can fail during it. Returns the errors of the files to skip. */
export async function validateFiles(
  options: FileValidationOptions,
  readFile: FileReader,
  notify: JobEventListener,
): Promise<FileErrors> {
  const files = [...new Set([...options.trainingFiles, ...options.evaluationFiles])];
  const fileErrors = await findUnreadableFiles(files, readFile, notify);
  assertFilesSkippable(fileErrors, files.length, options, notify);
  return fileErrors;
}

/**
 * Returns the errors of the files to skip in a calibration subset. Skipping is always allowed there, because its
 * metrics are not reported, and the model's run may have skipped the same files.
 */
export function validateCalibrationFiles(
  fileKind: string,
  trainingFiles: readonly string[],
  readFile: FileReader,
  notify: JobEventListener,
): Promise<FileErrors> {
  return validateFiles({ fileKind, trainingFiles, evaluationFiles: [], skipUnreadable: true }, readFile, notify);
}

/**
 * Creates a `catch` handler for an evaluation, which replaces the error of the first unreadable file with one that
 * lists them all. An evaluation without such an error therefore reads each file only once.
 */
export function createUnreadableFilesHandler(
  fileKind: string,
  evaluationFiles: readonly string[],
  readFile: FileReader,
  notify: JobEventListener = () => {},
): (error: unknown) => Promise<never> {
  return async (error) => {
    if (error instanceof UserError) {
      await validateFiles({ fileKind, trainingFiles: [], evaluationFiles, skipUnreadable: false }, readFile, notify);
    }
    throw error;
  };
}
