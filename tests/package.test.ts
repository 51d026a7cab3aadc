import { spawnSync } from "node:child_process";
import { cpSync, existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";
import { createTempDirectory } from "./support/temp-directory.js";

const ROOT = join(import.meta.dirname, "..");
const readJson = (name) => JSON.parse(readFileSync(join(ROOT, name), "utf8"));
const manifest = readJson("package.json");

/** A project that has the published files of lissom, and only its declared dependencies. */
const project = createTempDirectory();
for (const path of ["package.json", ...manifest.files]) {
  cpSync(join(ROOT, path), join(project, "node_modules/lissom", path), { recursive: true });
}
for (const name of Object.keys(manifest.dependencies)) {
  const link = join(project, "node_modules", name);
  mkdirSync(dirname(link), { recursive: true });
  symlinkSync(join(ROOT, "node_modules", name), link);
}
writeFileSync(join(project, "package.json"), '{ "type": "module" }');

function runNode(args, env = {}) {
  const { stdout, stderr } = spawnSync(process.execPath, args, { cwd: project, env: { ...process.env, ...env } });
  return `${stdout}${stderr}`;
}

test("the packaged CLI runs a script that imports lissom/engine", () => {
  const main = join(project, "node_modules/lissom", manifest.bin.lissom);
  writeFileSync(
    join(project, "sum.ts"),
    'import { tensor } from "lissom/engine"; console.log(String(tensor([1, 2]).sum().item()));',
  );
  expect(runNode([main, "run", "sum.ts"])).toBe("3\n");
});

test("the only dependencies are those of lissom/runtime, because the trainer's are bundled", () => {
  expect(Object.keys(manifest.dependencies)).toEqual(["onnxruntime-web", "sharp", "zod"]);
  expect(existsSync(join(project, "node_modules/lissom/dist/include/napi.h"))).toBe(true);
  expect(existsSync(join(project, "node_modules/lissom/dist/include/node_api.h"))).toBe(true);
});

test.each([
  ["Node", ["--module", "nodenext"], ["lissom", "lissom/engine", "lissom/runtime"]],
  ["a bundler", ["--module", "preserve"], ["lissom/runtime", "lissom/runtime/wasm"]],
])("the types resolve for %s", (_, options, entries) => {
  const source = [
    ...entries.map((entry, index) => `export * as entry${index} from "${entry}";`),
    'import { loadModel } from "lissom/runtime";',
    "// @ts-expect-error: a pose model has no classes",
    '(await loadModel("pose.onnx", { task: "pose" })).classify;',
  ];
  writeFileSync(join(project, "main.ts"), source.join("\n"));
  const tsc = join(ROOT, "node_modules/typescript/bin/tsc");
  expect(runNode([tsc, "--noEmit", "--strict", "--target", "es2023", ...options, "main.ts"])).toBe("");
});

test("installation requires no install script, and lissom/runtime requires no external program", () => {
  const { packages } = readJson("package-lock.json");
  const packagesWithScripts = Object.keys(packages).filter(
    (path) => packages[path].hasInstallScript && !packages[path].dev,
  );
  // The install script of protobufjs only checks the format of version ranges.
  expect(packagesWithScripts).toEqual(["node_modules/protobufjs"]);
  const script = 'console.log(typeof (await import("lissom/runtime")).loadModel)';
  expect(runNode(["--input-type=module", "-e", script], { PATH: "", LISSOM_BRIDGE: "" })).toBe("function\n");
});
