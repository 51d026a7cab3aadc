import type * as Ort from "onnxruntime-web";
import pLimit from "p-limit";
import type { ModelCard, Predictor } from "../core/card.js";
import { chunk, mapValues } from "../core/collections.js";
import { UserError } from "../core/errors.js";
import { parseFileHeader } from "../core/file-metadata.js";
import { range } from "../core/math.js";
import { type DType, type NdArray, stackArrays, unstackArray } from "../core/ndarray.js";
import { parseOnnxMetadata } from "./onnx-file.js";

/** The ONNX Runtime backend. "native" is onnxruntime-node on the CPU. */
export type Backend = "native" | "webgpu" | "wasm";

/** A step of loading a model. "initialize" includes the download of ONNX Runtime, for the first model of a page. */
export type LoadProgress =
  | { readonly stage: "download"; readonly loadedBytes: number; readonly totalBytes?: number }
  | { readonly stage: "initialize" | "warmUp" };

export interface SessionOptions {
  /** The default is the fastest available backend that supports the model. */
  readonly backend?: Backend;
  /** The number of threads. The WASM backend keeps the value with which its first model was opened. */
  readonly threads?: number;
  readonly onProgress?: (progress: LoadProgress) => void;
  /** Receives the duration of each inference, which excludes the time that it waited for other models. */
  readonly onInference?: (elapsedMs: number) => void;
}

/** A file's path or URL, or its contents. */
export type FileSource = string | URL | Uint8Array | ArrayBuffer | Blob;

export interface NamedFile {
  /** The file's name in error messages. */
  readonly name: string;
  readonly bytes: Uint8Array;
}

/** An ONNX Runtime package, configured for one backend. */
export interface Provider {
  readonly ort: Pick<typeof Ort, "InferenceSession" | "Tensor">;
  readonly backend: Backend;
  readonly threads?: number;
}

export interface ValueMetadata {
  readonly name: string;
  readonly dtype: DType;
  /** A dynamic dimension is given by its symbolic name. */
  readonly shape: readonly (number | string)[];
}

/** An inference session for any ONNX model. */
export interface Session {
  readonly name: string;
  readonly backend: Backend;
  readonly metadata: Record<string, string>;
  readonly inputs: readonly ValueMetadata[];
  readonly outputs: readonly ValueMetadata[];
  run(feeds: Record<string, NdArray>): Promise<Record<string, NdArray>>;
  dispose(): Promise<void>;
}

const LOG_SEVERITY_ERROR = 3;

/** Serializes all calls, because onnxruntime-web fails on concurrent calls, even across sessions. */
const runExclusively = pLimit(1);

function toValueMetadata(value: Ort.InferenceSession.ValueMetadata): ValueMetadata {
  const { name, type, shape } = value as Ort.InferenceSession.TensorValueMetadata;
  return { name, dtype: type as DType, shape };
}

export async function createSession(
  { name, bytes }: NamedFile,
  loadProvider: () => Promise<Provider>,
  { onProgress, onInference }: SessionOptions = {},
): Promise<Session> {
  const metadata = parseOnnxMetadata(bytes);
  if (!metadata) {
    throw new UserError(`${name}: this is not an ONNX file, or it is truncated. Run \`lissom export\` to create one.`);
  }
  onProgress?.({ stage: "initialize" });
  const { ort, backend, threads } = await loadProvider();
  const executionProviders = [backend === "native" ? "cpu" : backend];
  const sessionOptions = {
    executionProviders,
    intraOpNumThreads: threads,
    logSeverityLevel: LOG_SEVERITY_ERROR,
  } as const;
  const session = await runExclusively(() => ort.InferenceSession.create(bytes, sessionOptions)).catch(
    (error: Error) => {
      throw new UserError(`${name}: ONNX Runtime cannot open it on ${backend} (${error.message ?? error}).`);
    },
  );
  return {
    name,
    backend,
    metadata,
    inputs: session.inputMetadata.map(toValueMetadata),
    outputs: session.outputMetadata.map(toValueMetadata),
    async run(feeds) {
      const tensors = mapValues(
        feeds,
        ({ dtype, data, shape }) => new ort.Tensor(dtype as Ort.Tensor.Type, data, shape),
      );
      const outputs = await runExclusively(async () => {
        const startMs = performance.now();
        const results = await session.run(tensors);
        onInference?.(performance.now() - startMs);
        return results;
      });
      return mapValues(outputs, ({ type, dims, data }) => ({ dtype: type, shape: dims, data }) as NdArray);
    },
    dispose: () => runExclusively(() => session.release()),
  };
}

export interface ExportHeader<Card extends ModelCard = ModelCard> {
  readonly card: Card;
  /** The fingerprint of the source weights, which lets the export and its source model share galleries. */
  readonly fingerprint: string;
}

/** A predictor for an ONNX file that `lissom export` wrote. */
export interface ExportedModel<Card extends ModelCard = ModelCard> extends Predictor<Card>, ExportHeader<Card> {
  readonly backend: Backend;
  readonly input: ValueMetadata;
  readonly outputShape: ValueMetadata["shape"];
  dispose(): Promise<void>;
}

/** Wraps `run` of a model with a fixed `batchSize`: splits the input into batches, and pads the last one. */
function wrapFixedBatchRun(batchSize: number, run: Predictor["run"]): Predictor["run"] {
  return async (pixels) => {
    const results: NdArray<Float32Array>[] = [];
    for (const samples of chunk(unstackArray(pixels), batchSize)) {
      const paddedBatch = stackArrays(range(batchSize).map((index) => samples[index] ?? samples[0]));
      results.push(...unstackArray(await run(paddedBatch)).slice(0, samples.length));
    }
    return stackArrays(results);
  };
}

/** Takes ownership of `session`, and disposes it on failure. `validateHeader` must throw on a malformed header. */
export async function toExportedModel(
  session: Session,
  validateHeader: (header: unknown, name: string) => ExportHeader,
): Promise<ExportedModel> {
  const { name, backend, metadata, inputs, outputs, dispose } = session;
  try {
    const header = parseFileHeader(metadata, "model", name);
    if (header === undefined) {
      throw new UserError(`${name}: this ONNX file has no model card. Run \`lissom import\` on it first.`);
    }
    const run = async (pixels: NdArray): Promise<NdArray<Float32Array>> =>
      (await session.run({ pixels }))[outputs[0].name] as NdArray<Float32Array>;
    const [batchSize] = inputs[0].shape;
    const runAnyBatchSize = typeof batchSize === "number" ? wrapFixedBatchRun(batchSize, run) : run;
    return {
      ...validateHeader(header, name),
      backend,
      input: inputs[0],
      outputShape: outputs[0].shape,
      run: runAnyBatchSize,
      dispose,
    };
  } catch (error) {
    await dispose();
    throw error;
  }
}
