// Measures the frame rate of examples/pose-app in Chromium, on one WASM thread, with a video as its 30 fps camera.
// Usage, after `npm run build`: npx jiti bench/pose-app.ts VIDEO MODEL.onnx...
import { mkdirSync, mkdtempSync, rmSync } from "node:fs";
import { cpus, tmpdir } from "node:os";
import { basename, join } from "node:path";
import { launchChromium } from "../tests/support/chromium.js";
import { serveExampleApp, writeCameraFile } from "../tests/support/example-app.js";

const WARM_UP_MS = 3000;
const MEASURED_MS = 12_000;

interface FrameResult {
  readonly people: readonly unknown[];
  readonly seconds: number;
  readonly elapsedMs: number;
}

/** Runs in the page, and records the results of the app's worker in `frameResults`. */
const RECORDER_SCRIPT = `
  globalThis.frameResults = [];
  globalThis.Worker = class extends Worker {
    constructor(...args) {
      super(...args);
      this.addEventListener("message", ({ data }) => data.type === "people" && frameResults.push(data));
    }
  };`;

async function recordFrames(root: string, modelPath: string, cameraPath: string): Promise<FrameResult[]> {
  const site = await serveExampleApp(root, modelPath);
  const browser = await launchChromium({ cameraPath });
  try {
    const page = await browser.newPage();
    await page.addInitScript(RECORDER_SCRIPT);
    await page.goto(site.url);
    await page.click("#camera");
    await page.waitForTimeout(WARM_UP_MS);
    await page.evaluate("frameResults.length = 0");
    await page.waitForTimeout(MEASURED_MS);
    return await page.evaluate("frameResults");
  } finally {
    await Promise.all([browser.close(), site.close()]);
  }
}

function summarizeFrames(frames: readonly FrameResult[]): Record<string, number> {
  const durations = frames.map(({ elapsedMs }) => elapsedMs).sort((a, b) => a - b);
  const round = (value: number): number => Number(value.toFixed(1));
  return {
    "frames per second": round((frames.length - 1) / (frames[frames.length - 1].seconds - frames[0].seconds)),
    "median ms": round(durations[Math.floor(0.5 * durations.length)]),
    "95th percentile ms": round(durations[Math.floor(0.95 * durations.length)]),
    "% with a person": round((100 * frames.filter(({ people }) => people.length > 0).length) / frames.length),
  };
}

const [videoPath, ...modelPaths] = process.argv.slice(2);
if (modelPaths.length === 0) throw new Error("Usage: npx jiti bench/pose-app.ts VIDEO MODEL.onnx...");
const directory = mkdtempSync(join(tmpdir(), "lissom-bench-"));
try {
  const cameraPath = join(directory, "camera.y4m");
  writeCameraFile(videoPath, cameraPath);
  const rows = [];
  for (const [index, modelPath] of modelPaths.entries()) {
    const root = join(directory, String(index));
    mkdirSync(root);
    rows.push({ model: basename(modelPath), ...summarizeFrames(await recordFrames(root, modelPath, cameraPath)) });
  }
  console.log(`${cpus()[0].model}. Times are the worker's for one frame, from its pixels to its angles.`);
  console.table(rows);
} finally {
  rmSync(directory, { recursive: true });
}
