import { UserError } from "./errors.js";

/** The format version of model files, checkpoints and galleries. A new one needs a migration from each released one. */
export const FORMAT_VERSION = 1;

/** The file is valid but too new, so a caller must not treat it as corrupt and fall back to an older checkpoint. */
export class NewerFormatError extends UserError {}

type FileMetadata = Record<string, string>;

/** Creates the metadata that marks a safetensors or ONNX file as lissom's. `kind` is, for example, "model". */
export function createFileMetadata(kind: string, header: unknown): FileMetadata {
  return { lissom: kind, version: String(FORMAT_VERSION), header: JSON.stringify(header) };
}

/** Returns the unvalidated JSON header in `metadata`, or undefined if another program wrote the file. */
export function parseFileHeader(metadata: FileMetadata, expectedKind: string, fileName: string): unknown {
  if (metadata.lissom === undefined) return undefined;
  if (metadata.lissom !== expectedKind) {
    throw new UserError(`${fileName}: this is a ${metadata.lissom}, not a ${expectedKind}.`);
  }
  if (Number(metadata.version) > FORMAT_VERSION) {
    throw new NewerFormatError(
      `${fileName}: a newer lissom wrote this file in format ${metadata.version}, ` +
        `but this version reads up to format ${FORMAT_VERSION}. Upgrade lissom to open it.`,
    );
  }
  try {
    return JSON.parse(metadata.header);
  } catch {
    throw new UserError(`${fileName}: the ${expectedKind}'s header is corrupt.`);
  }
}
