import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { afterEach, expect, test, vi } from "vitest";
import { findCudaIncludeDirectories, findNvrtcLibraries } from "../../src/platform/install/cuda.js";
import { prepareLibtorchEnvironment } from "../../src/platform/install/environment.js";
import { ensureLibtorch } from "../../src/platform/install/libtorch.js";
import { capabilities, selectDevice } from "../../src/torch/device.js";
import { createTempDirectory } from "../support/temp-directory.js";

afterEach(() => vi.unstubAllEnvs());

/** Writes executable files into a new directory, and returns it. */
function writeFiles(contentsByPath) {
  const directory = createTempDirectory();
  for (const [path, contents] of Object.entries(contentsByPath)) {
    mkdirSync(dirname(join(directory, path)), { recursive: true });
    writeFileSync(join(directory, path), contents, { mode: 0o755 });
  }
  return directory;
}

const createNvidiaSmi = (driver, computeCapability) =>
  `#!/bin/sh\necho '${driver}, ${computeCapability}, GPU-1234, Test GPU'`;

test.runIf(process.platform === "linux").each([
  ["580.65", "9.0", undefined, "=cuda13*"],
  ["580.65", "7.0", 13, "=cuda12*"],
  ["550.54", "8.6", 13, "=cuda12*"],
  ["580.65", "8.6", 12, undefined],
  ["470.82", "8.6", undefined, undefined],
])(
  "with driver %s, compute capability %s and a PyTorch for CUDA %s, setup installs %s",
  async (driver, computeCapability, cudaRelease, expectedBuild) => {
    const directory = writeFiles({
      "nvidia-smi": createNvidiaSmi(driver, computeCapability),
      python3: `#!/bin/sh\necho "\${0%/*}/torch/__init__.py"`,
      conda: `#!/bin/sh\necho "$@" > "$0.log"; exit 1`,
      "torch/lib/libtorch_cpu.so": "",
      "torch/include/torch/headeronly/version.h": '"2.16.0"',
      ...(cudaRelease && {
        "torch/lib/libtorch_cuda.so": "",
        "torch/lib/libc10_cuda.so": `libcudart.so.${cudaRelease}`,
      }),
    });
    vi.stubEnv("PATH", directory).stubEnv("LIBTORCH", "").stubEnv("LISSOM_CACHE", createTempDirectory());
    const libtorch = await ensureLibtorch(() => {}).catch(() => undefined);
    if (expectedBuild) expect(readFileSync(join(directory, "conda.log"), "utf8")).toContain(expectedBuild);
    else expect(libtorch.root).toBe(join(directory, "torch"));
  },
);

test.runIf(capabilities.gpus === 0)("a job that finds no GPU on a machine that has one says why", async () => {
  vi.stubEnv("PATH", writeFiles({ "nvidia-smi": createNvidiaSmi("470.82", "8.6") }));
  vi.stubEnv("LISSOM_GPU_HINT", (await prepareLibtorchEnvironment(() => {})).LISSOM_GPU_HINT);
  using warn = vi.spyOn(process, "emitWarning").mockImplementation(() => {});
  expect(["cpu", "auto", "auto"].map(selectDevice)).toEqual(["cpu", "cpu", "cpu"]);
  expect(warn).toHaveBeenCalledExactlyOnceWith(expect.stringMatching(/runs on the CPU.*driver 525.*driver 470.82/));
  expect(() => selectDevice("cuda")).toThrow(/found no GPU.*driver 470.82/);
});

test.each([
  ["CUDA 13 wheels", "torch", "nvidia/cu13", "nvidia/cu13"],
  ["CUDA 12 wheels", "torch", "nvidia/cuda_runtime", "nvidia/cuda_nvrtc"],
  ["conda on Arm", "env", "env/targets/sbsa-linux", "env/targets/sbsa-linux"],
])("CUDA's headers and NVRTC are found in the layout of %s", (_, root, firstPackage, secondPackage) => {
  const libraries = ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"].map((name) => `${secondPackage}/lib/${name}`);
  const paths = [`${firstPackage}/include/a.h`, `${secondPackage}/include/crt/b.h`, ...libraries];
  const directory = writeFiles(Object.fromEntries(paths.map((path) => [path, ""])));
  const includeDirectories = [...new Set([firstPackage, secondPackage])].map((name) =>
    join(directory, name, "include"),
  );
  expect(findCudaIncludeDirectories(join(directory, root), ["a.h", "crt/b.h"])).toEqual(includeDirectories);
  expect(findCudaIncludeDirectories(join(directory, root), ["a.h", "absent.h"])).toBeUndefined();
  expect(findNvrtcLibraries(join(directory, root))).toEqual(libraries.map((path) => join(directory, path)));
});
