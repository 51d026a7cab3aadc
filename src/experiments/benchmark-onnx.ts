// The benchmark of ONNX files is separate from `benchmark.ts` because it must not import libtorch.

import { readBytes } from "../formats/files.js";
import { createNoiseInput } from "../models/model-size.js";
import { measureMedianMs } from "../platform/timing.js";
import { NODE_PLATFORM } from "../runtime/node/platform.js";
import { getDefaultThreadCount } from "../runtime/node/session.js";
import type { ExportedModel, SessionOptions } from "../runtime/session.js";
import { computeOnnxModelSize } from "../tasks/model-loading.js";
import { getTaskSpec } from "../tasks/registry.js";
import type { BenchResult } from "./benchmark.js";

/** V8 recompiles WASM with its optimizing compiler after the code has run for a while. */
const WARMUP_DURATION_MS = 1000;
const MEASUREMENT_DURATION_MS = 3000;

function createForwardStep(model: ExportedModel): () => Promise<unknown> {
  const input = createNoiseInput(model.card, 1);
  return () => model.run(input);
}

export async function runOnnxBenchmark({
  file,
  backend,
  threads = getDefaultThreadCount(),
}: SessionOptions & { file: string }): Promise<BenchResult> {
  const model = await NODE_PLATFORM.openExportedModel(file, { backend, threads });
  const step = (await getTaskSpec(model.card.task).createOnnxBenchmarkStep?.(model)) ?? createForwardStep(model);
  await step();
  const firstStepSeconds = performance.now() / 1000;
  await measureMedianMs(step, WARMUP_DURATION_MS);
  const stepMs = await measureMedianMs(step, MEASUREMENT_DURATION_MS);
  const peakMb = process.resourceUsage().maxRSS / 1024;
  await model.dispose();
  const fileBytes = await readBytes(file);
  return {
    job: "infer",
    model: model.card.architecture,
    batch: 1,
    device: "cpu",
    backend: model.backend,
    threads,
    stepMs,
    samplesPerSecond: 1000 / stepMs,
    firstStepSeconds,
    peakMb,
    bytes: fileBytes.length,
    ...(await computeOnnxModelSize(fileBytes, model.card)),
  };
}
