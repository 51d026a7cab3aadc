import { createRequire } from "node:module";
import { availableParallelism } from "node:os";
import { fileURLToPath } from "node:url";
import * as z from "zod";
import { modelCardSchema } from "../../core/card.js";
import { UserError } from "../../core/errors.js";
import { validateWithSchema } from "../../core/validate.js";
import { readBytes } from "../../formats/files.js";
import { fetchFile } from "../platform.js";
import {
  createSession,
  type ExportedModel,
  type FileSource,
  type NamedFile,
  type Provider,
  type Session,
  type SessionOptions,
  toExportedModel,
} from "../session.js";

/** Returns the path that a file: URL or a string refers to. A string that starts with http(s):// is not a path. */
export function toLocalPath(source: FileSource): string | undefined {
  if (source instanceof URL) return source.protocol === "file:" ? fileURLToPath(source) : undefined;
  return typeof source === "string" && !/^https?:\/\//.test(source) ? source : undefined;
}

export async function readSource(source: FileSource, onProgress?: SessionOptions["onProgress"]): Promise<NamedFile> {
  const path = toLocalPath(source);
  return path === undefined ? fetchFile(source, onProgress) : { name: path, bytes: await readBytes(path) };
}

function isNativeBackendInstalled(): boolean {
  try {
    return Boolean(createRequire(import.meta.url).resolve("onnxruntime-node"));
  } catch {
    return false;
  }
}

/** ONNX Runtime's default counts all of the machine's cores, and ignores this process's CPU affinity and quota. */
export const getDefaultThreadCount = (): number => Number(process.env.OMP_NUM_THREADS) || availableParallelism();

async function loadProvider({
  backend = isNativeBackendInstalled() ? "native" : "wasm",
  threads = getDefaultThreadCount(),
}: SessionOptions): Promise<Provider> {
  if (backend === "wasm") {
    const ort = await import("onnxruntime-web");
    ort.env.wasm.numThreads = threads;
    return { ort, backend };
  }
  if (backend !== "native") throw new UserError(`Node has no backend "${backend}". Choose from native, wasm.`);
  if (!isNativeBackendInstalled())
    throw new UserError("The native backend is not installed. Run `npm install onnxruntime-node`.");
  process.env.ORT_DISABLE_TELEMETRY = "1";
  return { ort: await import("onnxruntime-node"), backend, threads };
}

/** Opens any ONNX model. */
export async function openSession(source: FileSource, options: SessionOptions = {}): Promise<Session> {
  const file = await readSource(source, options.onProgress);
  return createSession(file, () => loadProvider(options), options);
}

const exportHeaderSchema = z.object({ card: modelCardSchema, fingerprint: z.string() });

/** Opens a model that `lissom export` wrote. */
export async function openExportedModel(
  source: FileSource,
  options?: SessionOptions,
): Promise<ExportedModel & AsyncDisposable> {
  const model = await toExportedModel(await openSession(source, options), (header, name) =>
    validateWithSchema(exportHeaderSchema, header, name),
  );
  return { ...model, [Symbol.asyncDispose]: model.dispose };
}
