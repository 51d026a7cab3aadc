import { spawnSync } from "node:child_process";
import { copyFileSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { build as bundle } from "esbuild";
import { preview } from "vite";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { CHROMIUM, launchChromium, openPage } from "../support/chromium.js";
import { serveExampleApp } from "../support/example-app.js";
import { writeArmModel } from "../support/onnx-networks.js";
import { createCurlFrames } from "../support/scenes.js";
import { createTempDirectory } from "../support/temp-directory.js";
import { encodeClip } from "../support/video.js";

const ROOT = join(import.meta.dirname, "../..");

test("the browser bundle is under 30 KB gzipped, excluding ONNX Runtime and the lazy video decoder", async () => {
  const stdin = { contents: 'export * from "lissom/runtime"', resolveDir: ROOT };
  const buildOptions = { bundle: true, minify: true, format: "esm", external: ["onnxruntime-web"], write: false };
  const { outputFiles } = await bundle({ stdin, ...buildOptions, splitting: true, outdir: "out" });
  const eagerCode = outputFiles.flatMap(({ path, text }) => (/(decoder|mp4)-[^/]*$/.test(path) ? [] : text)).join("");
  expect(eagerCode).toContain("requestAdapter");
  expect(gzipSync(eagerCode).length).toBeLessThan(30_000);
});

describe.skipIf(!CHROMIUM)("in Chromium", () => {
  const model = writeArmModel();
  let browser;
  beforeAll(async () => {
    // A short forearm stays inside the tracked crop, however many frames are dropped.
    const cameraPath = encodeClip(createCurlFrames({ upperArmLength: 80, forearmLength: 13 }), {
      name: "camera.y4m",
      // A slow curl is still counted when a busy machine drops most frames.
      rate: 10,
      options: "-c:v wrapped_avframe -pix_fmt yuv420p",
    });
    browser = await launchChromium({ cameraPath });
  });
  afterAll(() => browser.close());

  test("the example app counts repetitions from the camera, in a worker and without WebGPU's files", async () => {
    const root = createTempDirectory();
    const site = await serveExampleApp(root, model);
    onTestFinished(site.close);
    const tsc = spawnSync(process.execPath, [join(ROOT, "node_modules/typescript/bin/tsc")], { cwd: root });
    expect(String(tsc.stdout)).toBe("");
    expect(readdirSync(join(root, "dist/assets")).filter((name) => name.endsWith(".wasm"))).toEqual([
      expect.stringMatching(/^ort-wasm-simd-threaded-/),
    ]);

    const { page, errors } = await openPage(browser, site.url);
    onTestFinished(() => page.close());
    await page.selectOption("select", "Biceps curls (left side view)");
    await page.click("#camera");
    await page.locator("li").first().waitFor();
    await page.getByText("Stop camera").click();
    expect(await page.textContent("output")).toBe(String(await page.locator("li").count()));
    expect(await page.textContent("li")).toMatch(/left elbow \d+° to \d+°/);
    await page.click("#reset");
    expect([await page.textContent("output"), errors]).toEqual(["0", []]);
  });

  // ONNX Runtime starts its threads from the script that contains it, which without splitting is the app's.
  test.each([
    [true, 1],
    [false, 0],
  ])(
    "esbuild's bundle with splitting: %s loads a model on an isolated page, with %i workers",
    async (splitting, workerCount) => {
      const root = createTempDirectory();
      const outdir = join(root, "dist");
      const contents = `import { loadModel } from "lissom/runtime";
      document.body.textContent = "Loading";
      document.body.textContent = "Ready on " + (await loadModel("pose.onnx", { threads: 2 })).backend;`;
      await bundle({ stdin: { contents, resolveDir: ROOT }, outdir, bundle: true, splitting, format: "esm" });
      writeFileSync(
        join(outdir, "index.html"),
        '<link rel="icon" href="data:,"><script type="module" src="stdin.js"></script>',
      );
      const wasmName = "ort-wasm-simd-threaded.wasm";
      copyFileSync(join(ROOT, "node_modules/onnxruntime-web/dist", wasmName), join(outdir, wasmName));
      copyFileSync(model, join(outdir, "pose.onnx"));
      const headers = { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" };
      const server = await preview({ root, preview: { host: "127.0.0.1", port: 0, headers } });
      const { page } = await openPage(browser, server.resolvedUrls.local[0]);
      onTestFinished(() => page.close().then(() => server.close()));
      await page.getByText("Ready on wasm").waitFor();
      expect(page.workers()).toHaveLength(workerCount);
    },
  );
});
