import { execFileSync } from "node:child_process";
import { copyFileSync, cpSync, mkdirSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { build, preview } from "vite";

const ROOT = join(import.meta.dirname, "../..");

/** Builds a copy of examples/pose-app in the empty directory `root`, with the model at `modelPath`, and serves it. */
export async function serveExampleApp(root, modelPath) {
  cpSync(join(ROOT, "examples/pose-app"), root, {
    recursive: true,
    filter: (path) => !/(node_modules|public|dist)$/.test(path),
  });
  for (const directory of ["node_modules", "public"]) mkdirSync(join(root, directory));
  symlinkSync(ROOT, join(root, "node_modules/lissom"));
  symlinkSync(join(ROOT, "node_modules/vite"), join(root, "node_modules/vite"));
  copyFileSync(modelPath, join(root, "public/pose.onnx"));
  await build({ root, logLevel: "error" });
  const server = await preview({ root, preview: { host: "127.0.0.1", port: 0 } });
  return { url: server.resolvedUrls.local[0], close: () => server.close() };
}

/** Converts up to ten seconds of a video to what a 640×480 camera delivers, for `launchChromium`. */
export function writeCameraFile(videoPath, cameraPath) {
  const filters = "fps=30,scale=640:480:force_original_aspect_ratio=decrease,pad=640:480:-1:-1,format=yuv420p";
  execFileSync("ffmpeg", ["-loglevel", "error", "-i", videoPath, "-t", "10", "-vf", filters, cameraPath]);
}
