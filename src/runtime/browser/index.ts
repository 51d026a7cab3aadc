// The entry point of "lissom/runtime" in a browser.

import { createBrowserLoaders } from "./session.js";

export * from "./api.js";

// The dynamic imports download only the selected build.
export const { loadModel, loadDetector, loadSegmenter } = createBrowserLoaders({
  webgpu: () => import("onnxruntime-web/webgpu"),
  wasm: () => import("onnxruntime-web/wasm"),
});
