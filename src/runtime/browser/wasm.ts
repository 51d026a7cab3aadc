// The entry point of "lissom/runtime/wasm" in a browser. A bundler emits no WebGPU files for it.

import { createBrowserLoaders } from "./session.js";

export * from "./api.js";

export const { loadModel, loadDetector, loadSegmenter } = createBrowserLoaders({
  wasm: () => import("onnxruntime-web/wasm"),
});
