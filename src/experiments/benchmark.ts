import { getPredictionOutput, type ModelCard, type TaskName } from "../core/card.js";
import { mapValues } from "../core/collections.js";
import { supportsInt8, UNCHECKED_INT8_SCHEDULE } from "../distill/int8-teacher.js";
import { createOnlineTeacher, type Teacher } from "../distill/teacher.js";
import { readBytes } from "../formats/files.js";
import { initialWeights, type NamedArrays } from "../graph/weights.js";
import { isOnnxModel, type Model, type NamedTeacher, type TeacherModel } from "../models/model-file.js";
import { resolveModelFile } from "../models/model-paths.js";
import { computeModelSize, type ModelSize } from "../models/model-size.js";
import type { Backend } from "../runtime/session.js";
import { buildGraph, computeOnnxModelSize, openModel } from "../tasks/model-loading.js";
import { loadTask } from "../tasks/registry.js";
import {
  capabilities,
  getPeakMemoryBytes,
  type Hardware,
  type HardwareOptions,
  selectHardware,
  synchronize,
} from "../torch/device.js";
import { copyToDevice } from "../torch/functional.js";
import { free, scope } from "../torch/scope.js";
import type { Device, Tensors } from "../torch/tensor.js";
import { measureInterleavedMs, timeSteps } from "../train/benchmark.js";
import type { ResolvedRecipe } from "../train/recipe.js";
import type { Task } from "../train/task.js";
import { Trainer } from "../train/trainer.js";
import type { ModelProfile } from "./significance.js";

interface BenchRequest extends HardwareOptions {
  readonly target: { readonly task: TaskName } | { readonly file: string };
  /** "student" is "distill" with precomputed teacher outputs, and "infer" is the student's forward pass. */
  readonly job: "distill" | "student" | "infer";
  readonly batch?: number;
  readonly teacherPrecision?: "int8" | "float";
}

export interface BenchResult extends Pick<Hardware, "device">, Partial<ModelSize> {
  /** Only libtorch benchmarks have a `precision`. Only ONNX ones have `backend`, `bytes`, `parameters` and `gmacs`. */
  readonly precision?: Hardware["precision"];
  readonly teacherPrecision?: Hardware["precision"] | "int8";
  readonly backend?: Backend;
  readonly bytes?: number;
  readonly job: BenchRequest["job"];
  readonly model: string;
  readonly batch: number;
  readonly threads: number;
  readonly stepMs: number;
  readonly samplesPerSecond: number;
  /** The time from the start of the worker process to the end of the first step. */
  readonly firstStepSeconds: number;
  readonly peakMb: number;
}

type BenchmarkStep = () => Promise<void>;

function createRandomModel(card: ModelCard): Model {
  const graph = buildGraph(card);
  return { card, graph, weights: initialWeights(graph, 0) };
}

async function runTeacher(teacher: Teacher, hostBatch: NamedArrays, device: Device): ReturnType<Teacher["forward"]> {
  const batch = mapValues(hostBatch, (array) => copyToDevice(array, device));
  return teacher.forward(batch).finally(() => free(batch));
}

/** Wraps `teacher` so that it runs only on the first batch, and returns those outputs for every later batch. */
function createConstantTeacher(teacher: Teacher): Teacher {
  let outputs: Tensors | undefined;
  return {
    [Symbol.dispose]() {
      free(outputs);
      teacher[Symbol.dispose]();
    },
    async forward(...args) {
      outputs ??= await teacher.forward(...args);
      return mapValues(outputs, (output) => output.detach());
    },
  };
}

function createInferenceStep(
  task: Task,
  model: TeacherModel,
  batch: NamedArrays,
  hardware: Hardware,
  resources: DisposableStack,
): BenchmarkStep {
  const adapter = scope(() => task.createAdapter(model.card, model.card, hardware.device));
  const outputNames = [getPredictionOutput(model.card)];
  const teacher = createOnlineTeacher(model, outputNames, hardware, { ...adapter, alignOutputs: (outputs) => outputs });
  resources.use(teacher);
  return async () => free(await runTeacher(teacher, batch, hardware.device));
}

async function createTrainingStep(
  task: Task,
  job: BenchRequest["job"],
  batch: NamedArrays,
  hardware: Hardware,
  usesInt8: boolean,
): Promise<BenchmarkStep> {
  const config = task.getBenchmarkConfig(hardware.device);
  const recipe: ResolvedRecipe = {
    ...config.recipe,
    teacher: [config.teacher.architecture],
    teacherPrecision: usesInt8 ? "int8" : "float",
  };
  // With an epoch of one step, the warm-up of any objective ends before the timing starts.
  const student = { initialModel: createRandomModel(config.student), recipe, trainingSampleCount: recipe.batch };
  const trainer = await Trainer.create(task, [student], [createRandomModel(config.teacher)], hardware, {
    // Random weights have no accuracy to check, so the benchmark measures an int8 teacher that has passed its check.
    int8Schedule: UNCHECKED_INT8_SCHEDULE,
    wrapTeacher: job === "student" ? createConstantTeacher : undefined,
  });
  return async () => free(await trainer.trainStep(batch));
}

export async function runBenchmark({ target, job, ...request }: BenchRequest): Promise<BenchResult> {
  const hardware = selectHardware(request);
  const fileModel = "file" in target ? await openModel(target.file) : undefined;
  const task = await loadTask("task" in target ? target.task : (fileModel as Model).card.task);
  const { recipe, student, teacher } = task.getBenchmarkConfig(hardware.device);
  const card = fileModel?.card ?? student;
  const batchSize = request.batch ?? (fileModel ? 1 : recipe.batch);
  const batch = task.createRandomBatch(card, batchSize);

  const { teacherPrecision = request.precision === "auto" ? "int8" : "float" } = request;
  const usesInt8 = job === "distill" && teacherPrecision === "int8" && supportsInt8(buildGraph(teacher), hardware);
  using resources = new DisposableStack();
  const step =
    job === "infer"
      ? createInferenceStep(task, fileModel ?? createRandomModel(card), batch, hardware, resources)
      : await createTrainingStep(task, job, batch, hardware, usesInt8);
  const { stepMs, firstStepEndedMs } = await timeSteps(step, hardware.device);
  return {
    job,
    model: card.architecture,
    batch: batchSize,
    ...hardware,
    ...(job === "distill" && { teacherPrecision: usesInt8 ? "int8" : hardware.precision }),
    threads: capabilities.threads,
    stepMs,
    samplesPerSecond: (1000 * batchSize) / stepMs,
    firstStepSeconds: firstStepEndedMs / 1000,
    peakMb: getPeakMemoryBytes(hardware.device) / 2 ** 20,
  };
}

/** The latencies of each set of models that was measured together. */
const latencyCache = new Map<string, readonly number[]>();

async function measureLatenciesMs(models: readonly TeacherModel[], device: Device): Promise<number[]> {
  const task = await loadTask(models[0].card.task);
  using resources = new DisposableStack();
  const steps = models.map((model) => {
    const batch = task.createRandomBatch(model.card, 1);
    const step = createInferenceStep(task, model, batch, { device, precision: "float32" }, resources);
    return () => step().then(() => synchronize(device));
  });
  return await measureInterleavedMs(steps);
}

async function computeTeacherSize(model: NamedTeacher): Promise<ModelSize> {
  if (!isOnnxModel(model)) return computeModelSize(model);
  return computeOnnxModelSize(await readBytes(await resolveModelFile(model.path)), model.card);
}

/**
 * Returns the size of each of `models`, and its latency on one sample in float32. The latencies are measured in
 * interleaved rounds, once for each architecture, so that models with the same architecture report the same value.
 */
export async function profileModels(models: readonly NamedTeacher[], device: Device): Promise<ModelProfile[]> {
  const sizes = await Promise.all(models.map(computeTeacherSize));
  // The architecture name does not identify the graph of an ONNX file, so its path is part of the key.
  const keys = models.map((model, index) =>
    JSON.stringify([model.card.architecture, sizes[index], device, isOnnxModel(model) && model.path]),
  );
  const uniqueKeys = [...new Set(keys)].sort();
  const uniqueModels = uniqueKeys.map((key) => models[keys.indexOf(key)]);
  const latenciesMs = latencyCache.get(uniqueKeys.join()) ?? (await measureLatenciesMs(uniqueModels, device));
  latencyCache.set(uniqueKeys.join(), latenciesMs);
  return models.map(({ card: { architecture } }, index) => ({
    architecture,
    ...sizes[index],
    latencyMs: latenciesMs[uniqueKeys.indexOf(keys[index])],
  }));
}
