import { spawnSync } from "node:child_process";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as library from "lissom";
import { loadModel } from "lissom/runtime";
import { expect, test } from "vitest";
import { runCli } from "./support/cli.js";
import { createTempDirectory } from "./support/temp-directory.js";

test("lissom/runtime throws the same UserError class that lissom exports", async () => {
  await expect(loadModel(join(createTempDirectory(), "missing.onnx"))).rejects.toThrow(library.UserError);
});

test("importing the library loads no native code", () => {
  const script = `await import("lissom");
    console.log(process.report.getReport().sharedObjects.filter((path) => path.endsWith(".node")));`;
  const options = { cwd: import.meta.dirname, encoding: "utf8" };
  expect(spawnSync(process.execPath, ["--input-type=module", "-e", script], options).stdout).toBe("[]\n");
});

test("the bundle excludes unused zod modules, such as other locales", () => {
  const chunkDirectory = join(import.meta.dirname, "../dist/chunks");
  const code = readdirSync(chunkDirectory).flatMap((name) =>
    name.endsWith(".js") ? readFileSync(join(chunkDirectory, name), "utf8") : [],
  );
  expect(code.join().match(/zod\/v4\/locales\/\w+/g)).toEqual(["zod/v4/locales/en"]);
});

test("with source maps, a stack trace from a worker process has source line numbers", () => {
  const script = join(createTempDirectory(), "script.js");
  writeFileSync(script, 'import { tensor } from "lissom/engine"; tensor([1, 2]).add(tensor([1, 2, 3]));');
  const { stderr } = runCli(["run", script], { env: { ...process.env, NODE_OPTIONS: "--enable-source-maps" } });
  expect(stderr).toMatch(/at Tensor\.add \(.*src\/torch\/tensor\.ts:\d+/);
});
