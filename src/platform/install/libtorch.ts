import { existsSync, readFileSync, realpathSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { compareNatural } from "../../core/collections.js";
import { UserError } from "../../core/errors.js";
import type { JobEventListener } from "../../core/events.js";
import { ensureCachedDirectory } from "../cache.js";
import { runProgram } from "../subprocess.js";
import { findCudaRelease, queryNvidiaGpus } from "./cuda.js";
import { createCondaCommands, type InstallCommand, runInstallCommands } from "./package-manager.js";

export interface Libtorch {
  readonly version: string;
  /** The directory that contains `include` and `lib`. */
  readonly root: string;
  readonly cuda: boolean;
}

/** The versions differ because conda-forge lags PyPI, whose older releases have wheels only for older Pythons. */
const PINNED_VERSIONS = { conda: "2.14.1", pip: "2.16.0" };
/** These match the CUDA release of the pinned wheel. */
const CUDA_HEADER_WHEELS = ["nvidia-cuda-crt==13.2.*", "nvidia-cuda-cccl==13.2.*"];
const MIN_VERSION = "2.11";
const LIBRARY_SUFFIX = process.platform === "darwin" ? "dylib" : "so";

/** Returns undefined unless `directory` contains libtorch `MIN_VERSION` or later. */
function findLibtorch(directory: string): Libtorch | undefined {
  const libraryPath = join(directory, "lib", `libtorch_cpu.${LIBRARY_SUFFIX}`);
  if (!existsSync(libraryPath)) return undefined;
  // conda's PyTorch has symlinks into the environment's prefix, which also contains the libraries it depends on.
  const root = dirname(dirname(realpathSync(libraryPath)));
  const headerPath = join(root, "include/torch/headeronly/version.h");
  const version = existsSync(headerPath) && /"(\d+\.\d+\.\d+)/.exec(readFileSync(headerPath, "utf8"))?.[1];
  if (!version || compareNatural(version, MIN_VERSION) < 0) return undefined;
  return { version, root, cuda: existsSync(join(root, "lib/libtorch_cuda.so")) };
}

/** Returns the major CUDA release that `libtorch` was built for, from the name of the runtime library that it links. */
export function readCudaRelease({ root, cuda }: Libtorch): number | undefined {
  if (!cuda) return undefined;
  return Number(/libcudart[-\w]*\.so\.(\d+)/.exec(readFileSync(join(root, "lib/libc10_cuda.so"), "latin1"))?.[1] ?? 0);
}

/** `label` and `hint` begin and end the error message. */
function requireLibtorch(directory: string, label: string, hint: string): Libtorch {
  const libtorch = findLibtorch(directory);
  if (libtorch) return libtorch;
  throw new UserError(
    `${label}: ${directory} has no include and lib directories of libtorch ${MIN_VERSION} or later. ${hint}.`,
  );
}

async function findPyTorchLibtorch(): Promise<Libtorch | undefined> {
  // The script locates the package without importing it, and without searching the working directory.
  const script = "import sys, importlib.util as u; del sys.path[0]; print(u.find_spec('torch').origin)";
  const origin = await runProgram("python3", ["-c", script]).catch(() => undefined);
  return origin ? findLibtorch(dirname(origin.trim())) : undefined;
}

/** Debian's Python has no pip, and Apple's Python is too old for PyTorch. */
function hasPip(): Promise<boolean> {
  const script = "import sys; del sys.path[0]; import pip; sys.exit(sys.version_info < (3, 11))";
  return runProgram("python3", ["-c", script]).then(
    () => true,
    () => false,
  );
}

/** Returns the commands that can install libtorch into `directory`, best first. `cuda` is a major release. */
async function createInstallCommands(directory: string, cuda: number | undefined): Promise<InstallCommand[]> {
  const cpuVariant = process.platform === "linux" && process.arch === "x64" ? "cpu_mkl*" : "cpu*";
  // Only the headers of these packages are used: the first two for CUDA graphs, and the others for NCCL.
  const cudaPackages = ["cuda-cudart-dev", "cuda-crt", "libcublas-dev", "libcusparse-dev", "libcusolver-dev"];
  const packages = [
    `libtorch=${PINNED_VERSIONS.conda}=${cuda ? `cuda${cuda}*` : cpuVariant}`,
    ...(cuda ? cudaPackages : []),
  ];
  // gperftools provides tcmalloc.
  if (process.platform === "linux") packages.push("gperftools");
  const wheels = [`torch==${PINNED_VERSIONS.pip}`, ...(cuda ? CUDA_HEADER_WHEELS : [])];
  const commands = createCondaCommands(directory, packages);
  if (await hasPip()) {
    commands.push(["python3", ["-m", "pip", "install", "--no-compile", "--target", directory, ...wheels]]);
  }
  return commands;
}

function formatInstallHint(hasInstaller: boolean): string {
  const hint = hasInstaller
    ? "Check the network and the free disk space, and try again"
    : "Install micromamba, conda or pip (with Python 3.11 or later)";
  return `${hint}, or set LIBTORCH to the directory of an existing installation.`;
}

async function installLibtorch(cuda: number | undefined, onEvent: JobEventListener): Promise<Libtorch> {
  const cacheName = `libtorch-${PINNED_VERSIONS.conda}-${cuda ? `cuda${cuda}` : "cpu"}`;
  const directory = await ensureCachedDirectory(cacheName, async (prefix) =>
    runInstallCommands(await createInstallCommands(prefix, cuda), "libtorch", formatInstallHint, onEvent),
  );
  // pip installs into the subdirectory `torch`, and conda into the directory itself.
  return (
    findLibtorch(join(directory, "torch")) ??
    requireLibtorch(directory, "The cache is corrupt", "Delete this directory and try again")
  );
}

/**
 * Returns the libtorch at `LIBTORCH`, else that of an installed PyTorch unless it cannot use this machine's GPU, else a
 * pinned version in the cache.
 */
export async function ensureLibtorch(onEvent: JobEventListener): Promise<Libtorch> {
  const { LIBTORCH } = process.env;
  if (LIBTORCH) return requireLibtorch(resolve(LIBTORCH), "LIBTORCH", "Correct the path, or unset LIBTORCH");
  const [installed, { gpus }] = await Promise.all([findPyTorchLibtorch(), queryNvidiaGpus()]);
  const cuda = gpus.length > 0 ? findCudaRelease(gpus[0]) : undefined;
  const isUsable = installed && (!cuda || (readCudaRelease(installed) ?? Number.POSITIVE_INFINITY) <= cuda);
  return isUsable ? installed : installLibtorch(cuda, onEvent);
}
