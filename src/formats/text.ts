// Readers for UTF-8 text, JSON and YAML files.

import { constants, isUtf8 } from "node:buffer";
import { parseChunked } from "@discoveryjs/json-ext";
import { parse as parseYaml } from "yaml";
import { UserError } from "../core/errors.js";
import { readBytes } from "./files.js";
import { hasLegacyFileRules } from "./legacy-files.js";

export interface TextLine {
  /** The line's content, trimmed. */
  readonly text: string;
  /** The file's path and the 1-based line number, for error messages. */
  readonly location: string;
}

const CHUNK_BYTES = 2 ** 24;
const LINE_FEED = 0x0a;
const STRING_OR_NON_FINITE = /"[^"\\]*(?:\\.[^"\\]*)*"|NaN|-?Infinity/g;

/** Null bytes are valid UTF-8, but indicate UTF-16 or a binary file. */
function isText(bytes: Uint8Array): boolean {
  return (isUtf8(bytes) || hasLegacyFileRules()) && !bytes.includes(0);
}

/** Returns the 1-based number of the first line that fails `isText`. `bytes` must have such a line. */
function findInvalidLineNumber(bytes: Uint8Array): number {
  for (let lineNumber = 1, start = 0; ; lineNumber++) {
    const end = bytes.indexOf(LINE_FEED, start) + 1 || bytes.length;
    if (!isText(bytes.subarray(start, end))) return lineNumber;
    start = end;
  }
}

/** Decodes in chunks, because a file may exceed the maximum string length. */
function* decodeChunks(bytes: Uint8Array, path: string): Generator<string> {
  if (!isText(bytes)) {
    throw new UserError(`${path}: this is not UTF-8 text (line ${findInvalidLineNumber(bytes)}). Save it as UTF-8.`);
  }
  const decoder = new TextDecoder();
  for (let start = 0; start < bytes.length; start += CHUNK_BYTES) {
    const end = start + CHUNK_BYTES;
    yield decoder.decode(bytes.subarray(start, end), { stream: end < bytes.length });
  }
}

function decodeText(bytes: Uint8Array, path: string): string {
  return [...decodeChunks(bytes, path)].join("");
}

export function normalizeLineEndings(text: string): string {
  return text.replace(/\r\n?/g, "\n");
}

export async function readText(path: string): Promise<string> {
  return decodeText(await readBytes(path), path);
}

/** Converts an error from `parse` to a one-line `UserError`. */
async function readAndParse(path: string, formatName: string, parse: (bytes: Uint8Array) => unknown): Promise<unknown> {
  const bytes = await readBytes(path);
  try {
    return await parse(bytes);
  } catch (error) {
    if (error instanceof UserError) throw error;
    // A YAML error ends with a source excerpt, which is dropped. A JSON error embeds one, which may span lines.
    const reason = (error as Error).message.split(/(?<=column \d+):\n/)[0].replace(/\s+/g, " ");
    throw new UserError(
      `${path}: this is not valid ${formatName}: ${bytes.length > 0 ? reason : "the file is empty"}.`,
    );
  }
}

/** `parseChunked` accepts truncated input, so the text is wrapped in an array that ends with a sentinel. */
async function parseJsonChunks(chunks: Iterable<string>): Promise<unknown> {
  function* wrapChunks(): Generator<string> {
    yield "[";
    yield* chunks;
    yield ",0]";
  }
  const items = await parseChunked(wrapChunks());
  if (items.length !== 2 || items[1] !== 0) throw new SyntaxError("it is truncated");
  return items[0];
}

function replaceNonFiniteWithNull(json: string): string {
  return json.replace(STRING_OR_NON_FINITE, (token) => (token.startsWith('"') ? token : "null"));
}

/** Python writes NaN and Infinity as literals. They are read as null, which is how JavaScript serializes them. */
export function readJson(path: string): Promise<unknown> {
  return readAndParse(path, "JSON", async (bytes) => {
    try {
      return await parseJsonChunks(decodeChunks(bytes, path));
    } catch (error) {
      if (bytes.length >= constants.MAX_STRING_LENGTH) throw error;
      return JSON.parse(replaceNonFiniteWithNull(decodeText(bytes, path)));
    }
  });
}

/** Also reads JSON, which is a subset of YAML. */
export function readYaml(path: string): Promise<unknown> {
  return readAndParse(path, "YAML or JSON", (bytes) =>
    parseYaml(normalizeLineEndings(decodeText(bytes, path)), { logLevel: "error" }),
  );
}

/** Splits the `text` of the file at `path` into lines, without blank lines and comments, which start with "# ". */
export function parseLines(text: string, path: string): TextLine[] {
  return normalizeLineEndings(text)
    .split("\n")
    .map((line, index) => ({ text: line.trim(), location: `${path}, line ${index + 1}` }))
    .filter((line) => !/^(#+(\s|$)|$)/.test(line.text));
}
