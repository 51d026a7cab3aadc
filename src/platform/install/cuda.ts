// Finds the NVIDIA GPUs of this machine, the CUDA release that they support, and CUDA's files beside libtorch.

import { existsSync, globSync } from "node:fs";
import { dirname, join } from "node:path";
import { compareNatural } from "../../core/collections.js";
import { findProgram, runProgram } from "../subprocess.js";

export interface NvidiaGpu {
  readonly name: string;
  readonly driver: string;
  readonly computeCapability: string;
  readonly uuid: string;
}

/** What libtorch's builds for each major CUDA release require, newest first. */
const CUDA_RELEASES = [
  { major: 13, minDriver: 580, minComputeCapability: 7.5 },
  { major: 12, minDriver: 525, minComputeCapability: 5 },
];

/** Returns the GPUs that `nvidia-smi` lists, or its error if it is installed and fails. */
export async function queryNvidiaGpus(): Promise<{ gpus: NvidiaGpu[]; error?: Error }> {
  const program = findProgram("nvidia-smi");
  if (!program) return { gpus: [] };
  try {
    const output = await runProgram(program, [
      "--query-gpu=driver_version,compute_cap,uuid,name",
      "--format=csv,noheader",
    ]);
    const rows = output.split("\n").map((line) => line.trim().split(", "));
    const gpus = rows
      .filter((fields) => fields.length >= 4)
      .map(([driver, computeCapability, uuid, name]) => ({ name, driver, computeCapability, uuid }));
    return { gpus };
  } catch (error) {
    return { gpus: [], error: error as Error };
  }
}

/** Returns the newest major CUDA release that supports `gpu` and its driver. */
export function findCudaRelease({ driver, computeCapability }: NvidiaGpu): number | undefined {
  return CUDA_RELEASES.find(
    ({ minDriver, minComputeCapability }) =>
      Number.parseInt(driver, 10) >= minDriver && Number(computeCapability) >= minComputeCapability,
  )?.major;
}

/** Explains why a libtorch at `root`, built for `cudaRelease` or without CUDA, might find no usable GPU. */
export function explainUnusableGpu(gpu: NvidiaGpu, root: string, cudaRelease: number | undefined): string {
  const description = `the ${gpu.name} (driver ${gpu.driver}, compute capability ${gpu.computeCapability})`;
  const supportedRelease = findCudaRelease(gpu);
  if (!supportedRelease) {
    const [{ minDriver, minComputeCapability }] = CUDA_RELEASES.slice(-1);
    return `libtorch needs driver ${minDriver} and compute capability ${minComputeCapability}.0 or later, unlike ${description}.`;
  }
  if (cudaRelease !== undefined && cudaRelease <= supportedRelease) {
    return `CUDA could not initialize ${description}. Check CUDA_VISIBLE_DEVICES and the permissions of /dev/nvidia*.`;
  }
  return (
    `The libtorch in ${root} is built ${cudaRelease ? `for CUDA ${cudaRelease}` : "without CUDA"}, but ${description} ` +
    `needs a build for CUDA ${supportedRelease}. Set LIBTORCH to one, or unset it, install micromamba and delete ` +
    "`libtorch-*` from the cache."
  );
}

/** Returns the files that match `pattern` in the layouts of pip, conda and the CUDA toolkit, in that order. */
function findCudaFiles(libtorchRoot: string, pattern: string): string[] {
  // Wheels for CUDA 13 share nvidia/cu13, and each wheel for CUDA 12 has its own directory.
  const layouts = [
    [join(libtorchRoot, "../nvidia"), "*/"],
    [libtorchRoot, "{targets/*/,}"],
    [process.env.CUDA_HOME ?? "/usr/local/cuda", "{targets/*/,}"],
  ];
  return layouts.flatMap(([cwd, prefix]) =>
    globSync(prefix + pattern, { cwd })
      .sort((left, right) => compareNatural(right, left))
      .map((path) => join(cwd, path)),
  );
}

/** Returns the include directories that together have all of `headers`, or undefined if one is missing. */
export function findCudaIncludeDirectories(libtorchRoot: string, headers: readonly string[]): string[] | undefined {
  const candidates = findCudaFiles(libtorchRoot, "include");
  const directories = headers.map((header) => candidates.find((directory) => existsSync(join(directory, header))));
  return directories.every((directory) => directory !== undefined) ? [...new Set(directories)] : undefined;
}

/** Returns the paths of NVRTC's library of built-in functions and of NVRTC itself, in the order to load them. */
export function findNvrtcLibraries(libtorchRoot: string): string[] {
  const [nvrtcPath] = findCudaFiles(libtorchRoot, "lib/libnvrtc.so.[0-9][0-9]");
  if (!nvrtcPath) throw new Error("libnvrtc was not found beside libtorch. Set CUDA_HOME to a CUDA toolkit.");
  const cwd = dirname(nvrtcPath);
  return [...globSync("libnvrtc-builtins.so.*", { cwd }).map((name) => join(cwd, name)), nvrtcPath];
}
