// Compiles the Node-API addons in native/ against the installed libtorch, and caches them.

import { readdirSync, readFileSync } from "node:fs";
import { mkdir, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { UserError } from "../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../core/events.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { ensureCachedDirectory } from "../cache.js";
import { abortSignalStorage, findProgram, ProgramError, runProgram } from "../subprocess.js";
import { findCudaIncludeDirectories } from "./cuda.js";
import type { Libtorch } from "./libtorch.js";

interface AddonSpec {
  readonly name: string;
  /** Names the addon in the log message that is shown while it builds. */
  readonly description: string;
  /** Directories relative to native/. The names of their `.cc` files must be distinct. */
  readonly sourceDirectories: readonly string[];
  readonly extraFlags?: readonly string[];
  /** Headers that libtorch includes but does not ship. The build creates them as empty files. */
  readonly stubHeaders?: readonly string[];
}

const NATIVE_DIRECTORY = join(import.meta.dirname, "../../../native");
/** scripts/bundle.js copies the headers here. */
const NODE_API_INCLUDE_DIRECTORY = join(import.meta.dirname, "../../../dist/include");
const COMPILER_INSTALL_COMMAND = process.platform === "darwin" ? "xcode-select --install" : "sudo apt install g++";
const GLOO_HEADERS = ["algorithm", "common/error", "context", "rendezvous/store", "transport/device"];
/** The x86-64 microarchitecture levels that the CPU kernels are compiled for, widest first. */
const X86_LEVELS = [
  { architecture: "x86-64-v4", capability: "avx512", requiredFlags: ["avx512bw", "avx512cd", "avx512dq", "avx512vl"] },
  { architecture: "x86-64-v3", capability: "avx2", requiredFlags: ["avx2", "bmi2", "f16c", "fma", "movbe"] },
  { architecture: "x86-64", capability: "default", requiredFlags: [] },
];

/** Without these headers, CUDA graphs are unavailable. */
const CUDA_GRAPH_HEADERS = ["cuda_runtime_api.h", "crt/host_config.h"];
/** libtorch's NCCL header includes these. */
const NCCL_HEADERS = [...CUDA_GRAPH_HEADERS, "nccl.h", "nv/target", "cublas_v2.h", "cusparse.h", "cusolverDn.h"];

/** Returns the flags that define `macro` and find `headers`, or none unless libtorch has CUDA and all are found. */
function getCudaFlags({ root, cuda }: Libtorch, macro: string, headers: readonly string[]): string[] {
  const directories = cuda && findCudaIncludeDirectories(root, headers);
  return directories ? [`-D${macro}`, ...directories.flatMap((directory) => ["-isystem", directory])] : [];
}

function getCompilerFlags({ root }: Libtorch): string[] {
  const includeFlags = [join(root, "include"), NODE_API_INCLUDE_DIRECTORY].flatMap((path) => ["-isystem", path]);
  return ["-std=c++23", "-O2", "-fPIC", "-DNAPI_VERSION=8", ...includeFlags];
}

function getLinkerFlags({ root, cuda }: Libtorch): string[] {
  const libraries = ["-ltorch_cpu", "-lc10", ...(cuda ? ["-ltorch_cuda", "-lc10_cuda"] : [])];
  // Node provides the Node-API symbols at load time. CUDA operators register themselves when their library loads.
  const platformFlags = process.platform === "darwin" ? ["-undefined", "dynamic_lookup"] : ["-Wl,--no-as-needed"];
  return ["-shared", ...platformFlags, `-L${join(root, "lib")}`, `-Wl,-rpath,${join(root, "lib")}`, ...libraries];
}

/**
 * Targets the widest vectors of this CPU, up to libtorch's own limit `ATEN_CPU_CAPABILITY`. The flags are part of the
 * cache key, so machines with different CPUs can share a cache.
 */
function getInstructionSetFlags(): string[] {
  if (process.platform !== "linux" || process.arch !== "x64") return [];
  const cpuFlags = /^flags\s*:(.*)/m.exec(readFileSync("/proc/cpuinfo", "utf8"))?.[1].split(" ") ?? [];
  const maxLevelIndex = X86_LEVELS.findIndex(({ capability }) => capability === process.env.ATEN_CPU_CAPABILITY);
  const level = X86_LEVELS.slice(Math.max(maxLevelIndex, 0)).find(({ requiredFlags }) =>
    requiredFlags.every((flag) => cpuFlags.includes(flag)),
  );
  return [`-march=${level?.architecture}`];
}

function listSourcePaths(directory: string): string[] {
  return readdirSync(join(NATIVE_DIRECTORY, directory))
    .filter((name) => /\.(cc|h)$/.test(name))
    .sort()
    .map((name) => join(NATIVE_DIRECTORY, directory, name));
}

function rethrowAsBuildError(error: Error): never {
  if (!(error instanceof ProgramError)) throw error;
  throw new UserError(
    "The bridge to libtorch could not be compiled. It needs C++23: install or update the compiler " +
      `(${COMPILER_INSTALL_COMMAND}), or set CXX to another compiler.\n${error.message}`,
  );
}

/** Returns the path of the addon, which is compiled once for each libtorch and each version of its sources. */
async function buildAddon(spec: AddonSpec, libtorch: Libtorch, onEvent: JobEventListener): Promise<string> {
  const { name, description, sourceDirectories, extraFlags = [], stubHeaders = [] } = spec;
  const sourcePaths = sourceDirectories.flatMap(listSourcePaths);
  const buildConfig = JSON.stringify([libtorch, ...extraFlags]);
  const cacheKey = fingerprint([buildConfig, ...sourcePaths.map((path) => readFileSync(path))]);

  const directory = await ensureCachedDirectory(`${name}-${cacheKey}`, async (buildDirectory) => {
    const compiler = process.env.CXX || findProgram("c++", "g++", "clang++");
    if (!compiler) {
      throw new UserError(
        `The bridge to libtorch needs a C++23 compiler. Install one (${COMPILER_INSTALL_COMMAND}), or set CXX.`,
      );
    }
    onEvent(createNoteEvent(`Building ${description}. This happens once.`));
    await mkdir(buildDirectory);
    for (const stubPath of stubHeaders.map((header) => join(buildDirectory, header))) {
      await mkdir(dirname(stubPath), { recursive: true });
      await writeFile(stubPath, "");
    }
    const runCompiler = (args: string[]): Promise<string> => runProgram(compiler, args, abortSignalStorage.getStore());
    const compilerFlags = [`-I${buildDirectory}`, ...getCompilerFlags(libtorch), ...extraFlags];
    const compileSource = async (sourcePath: string): Promise<string> => {
      const objectPath = join(buildDirectory, `${basename(sourcePath)}.o`);
      await runCompiler([...compilerFlags, "-c", sourcePath, "-o", objectPath]);
      return objectPath;
    };
    const objectPaths = await Promise.all(sourcePaths.filter((path) => path.endsWith(".cc")).map(compileSource));
    await runCompiler([...objectPaths, ...getLinkerFlags(libtorch), "-o", join(buildDirectory, `${name}.node`)]);
  }).catch(rethrowAsBuildError);
  return join(directory, `${name}.node`);
}

/** Builds the addon that exposes libtorch's tensors and operators, with lissom's fused kernels. */
export function buildBridgeAddon(libtorch: Libtorch, onEvent: JobEventListener): Promise<string> {
  const description = `the bridge to libtorch ${libtorch.version}`;
  const sourceDirectories = ["bridge", "kernels/cpu", ...(libtorch.cuda ? ["kernels/cuda"] : [])];
  const extraFlags = [...getInstructionSetFlags(), ...getCudaFlags(libtorch, "LISSOM_CUDA_GRAPHS", CUDA_GRAPH_HEADERS)];
  return buildAddon({ name: "bridge", description, sourceDirectories, extraFlags }, libtorch, onEvent);
}

/** Builds the addon that provides the rendezvous, the heartbeat and all-reduce. */
export function buildDistributedAddon(libtorch: Libtorch, onEvent: JobEventListener): Promise<string> {
  const spec = {
    name: "distributed",
    description: "the addon for distributed jobs",
    sourceDirectories: ["distributed"],
    // The addon only calls into libtorch, so compiler optimizations would only slow the build.
    extraFlags: [
      "-O0",
      "-isystem",
      join(libtorch.root, "include/torch/csrc/api/include"),
      ...getCudaFlags(libtorch, "USE_C10D_NCCL", NCCL_HEADERS),
    ],
    stubHeaders: GLOO_HEADERS.map((header) => `gloo/${header}.h`),
  };
  return buildAddon(spec, libtorch, onEvent);
}
