import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect } from "vitest";
import { UserError } from "../../src/core/errors.js";
import { readBinary } from "../../src/formats/binary.js";
import { parsePth } from "../../src/formats/pth.js";
import { createTempDirectory } from "../support/temp-directory.js";

export const readPth = (path) => readBinary(path, "a PyTorch checkpoint", parsePth);

export function writeTempFile(bytes) {
  const path = join(createTempDirectory(), "input.bin");
  writeFileSync(path, bytes);
  return path;
}

/** Expects `read` to reject a file of `bytes` with a `UserError` that contains its path and `expectedMessage`. */
export async function expectReadError(read, bytes, expectedMessage) {
  const path = writeTempFile(bytes);
  const error = await read(path).catch((thrown) => thrown);
  expect(error).toBeInstanceOf(UserError);
  expect(error.message).toContain(path);
  expect(error.message).toMatch(expectedMessage);
}

/** Assembles a safetensors file without validating it. `length` is the header length that the file declares. */
export function encodeRawSafetensors(header, data = new Uint8Array(), length = header.length) {
  return Buffer.concat([Buffer.from(BigInt64Array.of(BigInt(length)).buffer), Buffer.from(header), data]);
}
