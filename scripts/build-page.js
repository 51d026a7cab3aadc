// Bundles the page that `lissom serve` shows, replacing the compiler's output.
import { rmSync } from "node:fs";
import { build } from "esbuild";

// ONNX Runtime's code must match its .wasm files, so both are served from the package that is installed.
const servedPaths = Object.fromEntries(
  ["wasm", "webgpu"].map((name) => [`onnxruntime-web/${name}`, `./ort.${name}.bundle.min.mjs`]),
);

rmSync("dist/web", { recursive: true, force: true });
await build({
  entryPoints: ["index.html", "style.css", "main.ts"].map((name) => `src/web/${name}`),
  outdir: "dist/web",
  bundle: true,
  format: "esm",
  target: "es2024",
  loader: { ".html": "copy" },
  plugins: [
    {
      name: "external-onnxruntime",
      setup: ({ onResolve }) =>
        onResolve({ filter: /^onnxruntime-web/ }, ({ path }) => ({ path: servedPaths[path], external: true })),
    },
  ],
});
