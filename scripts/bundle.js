// Bundles the entry points, replacing the compiler's output. Hundreds of small modules load slowly, and a project that
// installs lissom then needs only the packages that lissom/runtime imports.
import { cpSync, globSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, dirname, join, relative } from "node:path";
import { build } from "esbuild";

/** Rewrites `import.meta` so that code in a chunk resolves paths relative to its file in the compiler's output. */
function rewriteImportMeta(source, path) {
  const compiledPath = `../${relative("src", path).replace(/\.ts$/, ".js")}`;
  const toUrlExpression = (name) => `new URL(${JSON.stringify(name)}, import.meta.resolve("lissom"))`;
  return source
    .replaceAll("import.meta.url", `${toUrlExpression(compiledPath)}.href`)
    .replaceAll("import.meta.dirname", `bundledUrl.fileURLToPath(${toUrlExpression(dirname(compiledPath))})`);
}

const nodeBuild = await build({
  // One build gives these entries, and the custom modules that import them, a single copy of each class.
  entryPoints: [
    "cli/main.ts",
    "api/index.ts",
    "api/engine.ts",
    "jobs/worker.ts",
    "runtime/node/index.ts",
    "tasks/pose/loader.worker.ts",
    "tasks/gait/loader.worker.ts",
    "tasks/action/loader.worker.ts",
  ].map((name) => `src/${name}`),
  outdir: "dist",
  chunkNames: "chunks/[name]-[hash]",
  bundle: true,
  splitting: true,
  format: "esm",
  platform: "node",
  target: "node26",
  external: ["onnxruntime-node", "onnxruntime-web"],
  sourcemap: true,
  sourcesContent: false,
  metafile: true,
  banner: {
    js: 'import bundledModule from "node:module"; import bundledUrl from "node:url"; const require = bundledModule.createRequire(import.meta.url);',
  },
  plugins: [
    {
      name: "rewrite-import-meta",
      setup: ({ onLoad }) =>
        onLoad({ filter: /\.ts$/ }, ({ path }) => ({
          contents: rewriteImportMeta(readFileSync(path, "utf8"), path),
          loader: "ts",
        })),
    },
  ],
});

const browserBuild = await build({
  entryPoints: ["src/runtime/browser/index.ts", "src/runtime/browser/wasm.ts"],
  outdir: "dist/runtime/browser",
  chunkNames: "chunks/[name]-[hash]",
  bundle: true,
  splitting: true,
  format: "esm",
  target: "es2024",
  external: ["onnxruntime-web"],
  metafile: true,
});

// The native addons are compiled on the user's machine, against these headers.
const headerPaths = globSync(["node_modules/node-addon-api/*.h", "node_modules/node-api-headers/include/*.h"]);
for (const path of headerPaths) cpSync(path, join("dist/include", basename(path)));

const inputPaths = [nodeBuild, browserBuild].flatMap(({ metafile }) => Object.keys(metafile.inputs));
const packageDirectories = [...inputPaths, ...headerPaths].flatMap(
  (path) => /.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path) ?? [],
);
const notices = [...new Set(packageDirectories)].sort().map((directory) => {
  const { name, version, license } = JSON.parse(readFileSync(join(directory, "package.json"), "utf8"));
  const files = readdirSync(directory).filter((file) => /^(licen[cs]e|notice)/i.test(file));
  return [`${name} ${version} (${license})`, ...files.map((file) => readFileSync(join(directory, file), "utf8"))];
});
writeFileSync("dist/chunks/LICENSES.txt", notices.flat().join("\n\n"));
