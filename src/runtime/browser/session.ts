import type * as Ort from "onnxruntime-web";
import type { TaskName } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { createLoaders, type Loaders } from "../load.js";
import { hasFloat16Weights, isWebGpuCompatible } from "../onnx-file.js";
import { fetchFile, type Platform } from "../platform.js";
import {
  type Backend,
  createSession,
  type ExportHeader,
  type FileSource,
  type NamedFile,
  type Provider,
  type Session,
  type SessionOptions,
  toExportedModel,
} from "../session.js";
import { decodeImage, decodeMask, type Image } from "./media.js";

/** A fallback (software) adapter is rejected, because it is slower than WASM. */
async function canUseWebGpu({ bytes }: NamedFile): Promise<boolean> {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter || adapter.info?.isFallbackAdapter) return false;
  return isWebGpuCompatible(bytes) && (adapter.features.has("shader-f16") || !hasFloat16Weights(bytes));
}

/** ONNX Runtime's builds, by the backend that each provides. */
type OrtImporters = { readonly [Name in Backend]?: () => Promise<typeof Ort> };

async function loadProvider(importers: OrtImporters, backend: Backend, threads?: number): Promise<Provider> {
  const importOrt = Object.hasOwn(importers, backend) && importers[backend];
  if (!importOrt) {
    const backendNames = Object.keys(importers).join(", ");
    throw new UserError(`This browser build has no backend "${backend}". Choose from ${backendNames}.`);
  }
  const ort = await importOrt();
  // ONNX Runtime starts its threads from the script that contains it. If esbuild has inlined it into the app's script,
  // which leaves it without a module namespace, those threads run the app instead and loading never finishes.
  if (!(Symbol.toStringTag in ort)) (ort as typeof Ort).env.wasm.numThreads = 1;
  else if (threads) ort.env.wasm.numThreads = threads;
  return { ort, backend };
}

async function openBrowserSession(
  importers: OrtImporters,
  source: FileSource,
  options: SessionOptions,
): Promise<Session> {
  const file = await fetchFile(source, options.onProgress);
  const openOnBackend = (backend: Backend): Promise<Session> =>
    createSession(file, () => loadProvider(importers, backend, options.threads), options);
  if (options.backend) return openOnBackend(options.backend);
  try {
    if (importers.webgpu && (await canUseWebGpu(file))) return await openOnBackend("webgpu");
  } catch {
    // WASM supports more models than WebGPU, and reports the error if the model itself is invalid.
  }
  return openOnBackend("wasm");
}

const SUPPORTED_TASKS: Record<TaskName, true> = { pose: true, gait: true, action: true };

/** Validates only the essential fields, because the card's full schema would dominate the bundle size. */
function validateHeader(header: unknown, name: string): ExportHeader {
  const { card } = (header ?? {}) as Partial<ExportHeader>;
  if (card?.input && Object.hasOwn(SUPPORTED_TASKS, card.task)) return header as ExportHeader;
  throw new UserError(`${name}: the model's header is corrupt.`);
}

/** The decoder is loaded on first use, because an app that runs on a camera never needs it. */
export const decodeVideo: Platform<Image>["decodeVideo"] = async function* (source, options) {
  yield* (await import("./video/decoder.js")).decodeVideo(source, options);
};

export function createBrowserLoaders(importers: OrtImporters): Loaders<Image> {
  const openSession = (source: FileSource, options: SessionOptions): Promise<Session> =>
    openBrowserSession(importers, source, options);
  return createLoaders<Image>({
    readSource: fetchFile,
    openSession,
    openExportedModel: async (source, options) => toExportedModel(await openSession(source, options), validateHeader),
    decodeImage,
    decodeMask,
    decodeVideo,
  });
}
