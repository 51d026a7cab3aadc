import type { SerializedError } from "../core/errors.js";
import type { JobEvent } from "../core/events.js";
import type { RendezvousConfig } from "../torch/process-group.js";

async function runScriptJob({ script, args }: { script: string; args: readonly string[] }): Promise<void> {
  const { loadUserModule } = await import("../platform/user-modules.js");
  process.argv = [process.execPath, script, ...args];
  await loadUserModule(script);
}

/** The loaders of the jobs that a worker process can run. Only the requested job's code is imported. */
export const JOB_LOADERS = {
  check: async () => (await import("./check.js")).runCheckJob,
  train: async () => (await import("./train.js")).runTrainJob,
  compare: async () => (await import("./compare.js")).runCompareJob,
  evaluate: async () => (await import("./inference.js")).runEvaluateJob,
  predict: async () => (await import("./inference.js")).runPredictJob,
  prelabel: async () => (await import("./prelabel.js")).runPrelabelJob,
  score: async () => (await import("./inference.js")).runScoreJob,
  enroll: async () => (await import("./gallery.js")).runEnrollJob,
  identify: async () => (await import("./gallery.js")).runIdentifyJob,
  bench: async () => (await import("../experiments/benchmark.js")).runBenchmark,
  benchOnnx: async () => (await import("../experiments/benchmark-onnx.js")).runOnnxBenchmark,
  export: async () => (await import("./export.js")).runExportJob,
  demo: async () => (await import("./demo.js")).runDemoJob,
  doctor: async () => (await import("./doctor.js")).runDoctorJob,
  run: async () => runScriptJob,
};

export type JobName = keyof typeof JOB_LOADERS;

type JobFunction<Name extends JobName> = Awaited<ReturnType<(typeof JOB_LOADERS)[Name]>>;
export type JobRequest<Name extends JobName> = Parameters<JobFunction<Name>>[0];
export type JobResult<Name extends JobName> = Awaited<ReturnType<JobFunction<Name>>>;

/** The IPC message that starts a job in a worker process. */
export interface JobMessage {
  readonly name: JobName;
  readonly request: unknown;
  /** In a distributed job: how this rank connects to the others. */
  readonly rendezvous?: RendezvousConfig;
  /** In a distributed job: the path of the native addon that implements the collectives. */
  readonly addonPath?: string;
}

/** An IPC message from a worker. The JSON of a result is sent in chunks, since it may exceed V8's maximum string length. */
export type WorkerMessage = { event: JobEvent } | { resultChunk: string } | { error: SerializedError };
