import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll } from "vitest";

const rootDirectory = mkdtempSync(join(tmpdir(), "lissom-test-"));
afterAll(() => rmSync(rootDirectory, { recursive: true, force: true }));

/** Creates an empty directory, which is removed after the last test of the file. */
export const createTempDirectory = () => mkdtempSync(join(rootDirectory, "case-"));
