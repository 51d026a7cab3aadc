import { readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";

const SOURCE_DIRECTORY = join(import.meta.dirname, "../src");

/** The directories of `src`, from the top layer to the bottom one. Directories in one entry share a layer. */
const LAYERS = [
  "cli web",
  "api",
  "launcher",
  "jobs",
  "experiments",
  "tasks",
  "report",
  "train",
  "distill",
  "data",
  "onnx",
  "backend",
  "torch",
  "models",
  "graph",
  "runtime",
  "platform",
  "formats media",
  "core",
];

const getLayerIndex = (file) => LAYERS.findIndex((names) => names.split(" ").includes(file.split("/")[0]));
const findTaskName = (file) => /^tasks\/(\w+)\//.exec(file)?.[1];

function readImports(file) {
  const source = readFileSync(join(SOURCE_DIRECTORY, file), "utf8");
  const matches = source.matchAll(/^(?:import|export) (type )?(?:[^;"=]*from )?"([^"]+)";|import\("([^"]+)"\)/gm);
  return [...matches].map(([, typeKeyword, staticName, dynamicName]) => {
    const name = staticName ?? dynamicName;
    const target = name.startsWith(".") ? join(dirname(file), name).replace(/\.js$/, ".ts") : name;
    return { file, target, isEager: Boolean(staticName) && !typeKeyword };
  });
}

const sourceFiles = readdirSync(SOURCE_DIRECTORY, { recursive: true }).filter((file) => file.endsWith(".ts"));
const imports = sourceFiles.flatMap(readImports);
const localImports = imports.filter(({ target }) => target.endsWith(".ts"));
const importsByFile = Map.groupBy(localImports, ({ file }) => file);

/** Returns the shortest chain of imports from `start` to `goal`, following only those that `shouldFollow` accepts. */
function findImportChain(start, goal, shouldFollow = () => true) {
  const chains = new Map([[start, [start]]]);
  for (const [file, chain] of chains) {
    for (const { target } of (importsByFile.get(file) ?? []).filter(shouldFollow)) {
      if (target === goal) return [...chain, goal].join(" -> ");
      chains.getOrInsert(target, [...chain, target]);
    }
  }
}

test("imports point down the layers", () => {
  expect(localImports.length).toBeGreaterThan(100);
  expect(sourceFiles.filter((file) => getLayerIndex(file) < 0)).toEqual([]);
  expect(localImports.filter(({ file, target }) => getLayerIndex(target) < getLayerIndex(file))).toEqual([]);
});

test("no task imports another task", () => {
  const betweenTasks = localImports.filter(({ file, target }) => findTaskName(file) && findTaskName(target));
  expect(betweenTasks.filter(({ file, target }) => findTaskName(file) !== findTaskName(target))).toEqual([]);
});

test("there are no import cycles, including type-only and dynamic imports", () => {
  expect(sourceFiles.flatMap((file) => findImportChain(file, file) ?? [])).toEqual([]);
});

test("only the jobs that compute on tensors load libtorch", () => {
  const findLibtorchChain = (file) => findImportChain(file, "torch/bridge.ts", ({ isEager }) => isEager);
  const workerEntries = sourceFiles.filter((file) => file.endsWith("worker.ts"));
  const entries = ["cli/main.ts", "api/index.ts", "tasks/registry.ts", "runtime/node/index.ts", ...workerEntries];
  expect(sourceFiles).toEqual(expect.arrayContaining(entries));
  expect(entries.flatMap((file) => findLibtorchChain(file) ?? [])).toEqual([]);
  expect(findLibtorchChain("jobs/train.ts")).toBeDefined();
});

test("code that a browser runs imports no Node module", () => {
  const browserImports = imports.filter(({ file }) => /^(core|web|runtime(?!\/node))\//.test(file));
  expect(browserImports.filter(({ target }) => target.startsWith("node:"))).toEqual([]);
});
