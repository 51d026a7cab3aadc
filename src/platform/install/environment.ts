import { existsSync } from "node:fs";
import { mkdir, symlink } from "node:fs/promises";
import { join } from "node:path";
import { UserError } from "../../core/errors.js";
import type { JobEventListener } from "../../core/events.js";
import { fingerprint } from "../../formats/fingerprint.js";
import { ensureCachedDirectory } from "../cache.js";
import { buildBridgeAddon, buildDistributedAddon } from "./addons.js";
import { explainUnusableGpu, queryNvidiaGpus } from "./cuda.js";
import { ensureLibtorch, type Libtorch, readCudaRelease } from "./libtorch.js";

/** Every step frees and reallocates the same large blocks. These stop glibc from unmapping and refaulting them. */
const GLIBC_MALLOC_TUNABLES = ["mmap_max=0", `trim_threshold=${2 ** 34}`, `top_pad=${2 ** 26}`, "hugetlb=1"];

/**
 * A thread of GNU's OpenMP runtime, which pip's libtorch uses, spins for 300,000 iterations by default, and cannot be
 * told otherwise once it has started. This many span the gap between two operators. See also torch/contention.ts.
 */
const OPENMP_SPIN_LIMITS = { GOMP_SPINCOUNT: "10000" };

/** conda's libtorch needs a newer C++ standard library than the one that Node would load at startup. */
const CPP_LIBRARY = "libstdc++.so.6";
/** oneDNN allocates many small aligned blocks in each call, which is slow with glibc's allocator. */
const ALLOCATOR_LIBRARY = "libtcmalloc_minimal.so.4";

function joinSearchPath(...entries: (string | undefined)[]): string {
  return entries.filter(Boolean).join(":");
}

/** Returns the variables that preload `CPP_LIBRARY` and `ALLOCATOR_LIBRARY`, where libtorch's directory has them. */
async function preparePreloadEnvironment({ root }: Libtorch): Promise<NodeJS.ProcessEnv> {
  const getLibraryPath = (name: string): string => join(root, "lib", name);
  const libraryNames = [CPP_LIBRARY, ALLOCATOR_LIBRARY].filter((name) => existsSync(getLibraryPath(name)));
  if (libraryNames.length === 0) return {};
  const { LD_PRELOAD, LD_LIBRARY_PATH } = process.env;
  // In this order, the user's LD_PRELOAD overrides the allocator but not the C++ standard library.
  const formatPreloadList = (toEntry: (name: string) => string): string => {
    const findEntry = (name: string): string | undefined => (libraryNames.includes(name) ? toEntry(name) : undefined);
    return joinSearchPath(findEntry(CPP_LIBRARY), LD_PRELOAD, findEntry(ALLOCATOR_LIBRARY));
  };
  if (!root.includes(" ")) return { LD_PRELOAD: formatPreloadList(getLibraryPath) };
  // The dynamic loader splits LD_PRELOAD at spaces, so the libraries are found by name in a directory of symlinks.
  // Adding conda's entire `lib` to LD_LIBRARY_PATH would shadow the libraries of other programs.
  const cacheName = `preloaded-${fingerprint(libraryNames.map(getLibraryPath))}`;
  const symlinkDirectory = await ensureCachedDirectory(cacheName, async (directory) => {
    await mkdir(directory);
    for (const name of libraryNames) await symlink(getLibraryPath(name), join(directory, name));
  });
  return { LD_PRELOAD: formatPreloadList(String), LD_LIBRARY_PATH: joinSearchPath(symlinkDirectory, LD_LIBRARY_PATH) };
}

/** Returns the variables that tell a worker which GPUs it can see, and what to report if libtorch finds none. */
async function prepareGpuEnvironment(libtorch: Libtorch): Promise<NodeJS.ProcessEnv> {
  const { gpus, error } = await queryNvidiaGpus();
  if (error) return { LISSOM_GPU_HINT: `Check the NVIDIA driver: ${error.message}` };
  if (gpus.length === 0) return {};
  return {
    LISSOM_GPU_HINT: explainUnusableGpu(gpus[0], libtorch.root, readCudaRelease(libtorch)),
    LISSOM_GPU_UUIDS: gpus.map(({ uuid }) => uuid).join(),
  };
}

/** Installs libtorch and builds the bridge if necessary. Returns the environment of a process that loads them. */
export async function prepareLibtorchEnvironment(onEvent: JobEventListener): Promise<NodeJS.ProcessEnv> {
  if (process.platform === "win32") {
    throw new UserError("The libtorch backend supports only Linux and macOS. On Windows, use WSL.");
  }
  if (process.platform === "darwin" && process.arch !== "arm64") {
    throw new UserError(
      `On macOS, the libtorch backend requires Apple silicon and Node's arm64 build, but this Node is ${process.arch}.`,
    );
  }
  const libtorch = await ensureLibtorch(onEvent);
  return {
    // libtorch prints a warning if it requests huge pages on a system without them.
    THP_MEM_ALLOC_ENABLE: existsSync("/sys/kernel/mm/transparent_hugepage") ? "1" : "0",
    TCMALLOC_RELEASE_RATE: "0",
    TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD: String(2 ** 50),
    GLIBC_TUNABLES: GLIBC_MALLOC_TUNABLES.map((tunable) => `glibc.malloc.${tunable}`).join(":"),
    ...(process.env.OMP_WAIT_POLICY ? {} : OPENMP_SPIN_LIMITS),
    ...process.env,
    ...(await prepareGpuEnvironment(libtorch)),
    LIBTORCH: libtorch.root,
    LISSOM_BRIDGE: await buildBridgeAddon(libtorch, onEvent),
    ...(await preparePreloadEnvironment(libtorch)),
  };
}

/** Returns the path of the addon that a distributed job needs in addition to the bridge, building it if necessary. */
export async function ensureDistributedAddon(onEvent: JobEventListener): Promise<string> {
  return buildDistributedAddon(await ensureLibtorch(onEvent), onEvent);
}
