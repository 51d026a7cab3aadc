import { mkdtempDisposable, readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import * as z from "zod";
import { UserError } from "../core/errors.js";
import type { PageManifest, PageModel } from "../core/page-manifest.js";
import { validateWithSchema } from "../core/validate.js";
import { readBytes } from "../formats/files.js";
import { type JobOptions, runAbortable, throwIfAborted } from "../launcher/abort.js";
import { type Site, startServer } from "../launcher/server.js";
import { assertSourcesExist, resolveModelFile } from "../models/model-paths.js";
import { findPoseModel } from "../runtime/action/keypoints.js";
import { resolveLocalFile } from "../runtime/node/hub-models.js";
import { loadDetector, loadModel, loadSegmenter } from "../runtime/node/index.js";
import { openExportedModel } from "../runtime/node/session.js";
import { isOnnxPath } from "../runtime/onnx-file.js";
import type { ExportHeader } from "../runtime/session.js";
import { resolveDetectorFile } from "../tasks/pose/predict/boxes.js";
import { exportModel } from "./export.js";
import { nonEmptyPathsSchema } from "./options.js";

const serveOptionsSchema = z.strictObject({
  /** The TCP port. With 0, the system assigns a free port. */
  port: z.int().min(0).max(65535).default(0),
  /** Pose: the person detector, by path or `hf:` name. Without one, the page tracks a single person. */
  detector: z.string().optional(),
  /** Gait: the person segmenter, by path or `hf:` name. Without one, the camera must be fixed. */
  segmenter: z.string().min(1).optional(),
});

export type ServeOptions = z.input<typeof serveOptionsSchema> & JobOptions;

interface ServedModel extends ExportHeader {
  readonly path: string;
  readonly url: string;
  readonly bytes: Uint8Array<ArrayBuffer>;
}

const WEB_DIRECTORY = join(import.meta.dirname, "../web");
const ONNX_RUNTIME_DIRECTORY = dirname(createRequire(import.meta.url).resolve("onnxruntime-web"));
const STATIC_FILES = {
  "/": join(WEB_DIRECTORY, "index.html"),
  "/style.css": join(WEB_DIRECTORY, "style.css"),
  "/main.js": join(WEB_DIRECTORY, "main.js"),
  "/ort.wasm.bundle.min.mjs": join(ONNX_RUNTIME_DIRECTORY, "ort.wasm.bundle.min.mjs"),
  "/ort-wasm-simd-threaded.wasm": join(ONNX_RUNTIME_DIRECTORY, "ort-wasm-simd-threaded.wasm"),
  "/ort.webgpu.bundle.min.mjs": join(ONNX_RUNTIME_DIRECTORY, "ort.webgpu.bundle.min.mjs"),
  "/ort-wasm-simd-threaded.asyncify.wasm": join(ONNX_RUNTIME_DIRECTORY, "ort-wasm-simd-threaded.asyncify.wasm"),
};

async function exportToBytes(model: string, jobOptions: JobOptions): Promise<Uint8Array<ArrayBuffer>> {
  await using directory = await mkdtempDisposable(join(tmpdir(), "lissom-"));
  const out = join(directory.path, "model.onnx");
  await exportModel(model, { out, ...jobOptions });
  return await readBytes(out);
}

/** Reads the model at `path` as ONNX, exporting it if necessary. */
async function readServedModel(path: string, url: string, jobOptions: JobOptions): Promise<ServedModel> {
  const file = await runAbortable(jobOptions, (notify) => resolveModelFile(path, notify));
  const bytes = await (isOnnxPath(file) ? readBytes(file) : exportToBytes(path, jobOptions));
  await using model = await openExportedModel(new File([bytes], path), { threads: 1 });
  return { path, url, bytes, card: model.card, fingerprint: model.fingerprint };
}

/** Returns the model among `models` that extracts the keypoints of `model`, if it is a keypoint action model. */
function resolvePoseModel({ card, path }: ServedModel, models: readonly ServedModel[]): ServedModel | undefined {
  if (card.task !== "action" || card.input.stream !== "keypoints") return undefined;
  const candidates = models.flatMap(({ card, ...model }) => (card.task === "pose" ? [{ ...model, card }] : []));
  const poseModel = findPoseModel(card.input, candidates);
  if (poseModel) return poseModel;
  throw new UserError(
    `${path}: the model takes the keypoints of ${card.input.poseModel.source}. Serve that pose model beside it, or another with the same joints.`,
  );
}

/** Throws if the runtime cannot load `model`, as it cannot load an optical flow model. */
async function assertModelLoads({ path, bytes }: ServedModel, poseModel?: ServedModel): Promise<void> {
  const loadedPoseModel = poseModel && (await loadModel(poseModel.bytes, { task: "pose", threads: 1 }));
  try {
    await (await loadModel(new File([bytes], path), { threads: 1, poseModel: loadedPoseModel })).dispose();
  } finally {
    await loadedPoseModel?.dispose();
  }
}

/** Returns the ONNX file of a detector or segmenter. Throws if `load` rejects it, or it cannot process an image. */
async function readThirdPartyModel(
  name: string,
  load: typeof loadDetector | typeof loadSegmenter,
  jobOptions: JobOptions,
): Promise<Uint8Array<ArrayBuffer>> {
  const bytes = await readBytes(await runAbortable(jobOptions, (notify) => resolveLocalFile(name, notify)));
  await (await load(new File([bytes], name), { threads: 1, warmUp: true })).dispose();
  return bytes;
}

/** Serves a page on localhost that runs `models` on a camera or on dropped files. `signal` closes the server. */
export async function serve(
  models: string | readonly string[],
  { onEvent, signal, ...options }: ServeOptions = {},
): Promise<Site> {
  const { port, detector = "none", segmenter } = validateWithSchema(serveOptionsSchema, options, "Options");
  const modelPaths = validateWithSchema(nonEmptyPathsSchema, models, "The models");
  await assertSourcesExist(modelPaths);
  const routes = new Map<string, () => Promise<Uint8Array | string>>();
  for (const [route, file] of Object.entries(STATIC_FILES)) routes.set(route, () => readFile(file));
  const addRoute = (url: string, body: Uint8Array | string): string => {
    routes.set(url, async () => body);
    return url;
  };

  const jobOptions = { onEvent, signal };
  const servedModels: ServedModel[] = [];
  for (const [index, path] of modelPaths.entries()) {
    servedModels.push(await readServedModel(path, `/models/${index}.onnx`, jobOptions));
  }
  // The models of different runs have the same file name, so the page then lists full paths.
  const hasUniqueNames = new Set(modelPaths.map((path) => basename(path))).size === modelPaths.length;
  const pageModels: PageModel[] = [];
  for (const model of servedModels) {
    const { path, url, bytes, card, fingerprint } = model;
    const poseModel = resolvePoseModel(model, servedModels);
    await assertModelLoads(model, poseModel);
    const name = hasUniqueNames ? basename(path) : path;
    pageModels.push({ name, task: card.task, url: addRoute(url, bytes), fingerprint, poseModelUrl: poseModel?.url });
  }
  const manifest: PageManifest = {
    models: pageModels,
    detector:
      detector === "none"
        ? undefined
        : addRoute(
            "/detector.onnx",
            await readThirdPartyModel(resolveDetectorFile(detector), loadDetector, jobOptions),
          ),
    segmenter:
      segmenter && addRoute("/segmenter.onnx", await readThirdPartyModel(segmenter, loadSegmenter, jobOptions)),
  };
  addRoute("/models.json", JSON.stringify(manifest));

  const site = await startServer(routes, port);
  if (signal?.aborted) await site.close();
  throwIfAborted(signal);
  signal?.addEventListener("abort", () => void site.close());
  return site;
}
