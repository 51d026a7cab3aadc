// Chooses the fused kernels of a device. On a GPU, they are used only if they reproduce libtorch's results there.

import { readFileSync } from "node:fs";
import { countElements, type Shape } from "../core/ndarray.js";
import { type Graph, listWeights } from "../graph/graph.js";
import { add, batchNorm, input, maxPool, relu, relu6 } from "../graph/layers.js";
import { findNvrtcLibraries } from "../platform/install/cuda.js";
import { gradients, withGradients } from "../torch/autograd.js";
import { CPU_KERNELS } from "../torch/cpu-operators.js";
import { createCudaKernels, createCudaLauncher } from "../torch/cuda-operators.js";
import { capabilities, type Hardware } from "../torch/device.js";
import { arange } from "../torch/functional.js";
import type { NormKernels, PoolKernels } from "../torch/fused-kernels.js";
import { scope } from "../torch/scope.js";
import type { Device, Tensor } from "../torch/tensor.js";
import { compileGraph } from "./compile.js";
import { executePlan } from "./executor.js";
import type { Target } from "./kernels/kernel.js";

type DeviceKernels = Pick<Target, "normKernels" | "poolKernels" | "epilogueKernels">;

export const CUDA_SOURCE_URL = new URL("../../native/kernels/cuda/kernels.cu", import.meta.url);
/** Rounding to bfloat16 gives a relative error of about 0.002. */
const MAX_RELATIVE_ERROR = 0.01;
const CHECK_SHAPE = [2, 24, 3, 7, 10];
const CHECK_INPUT = input(...CHECK_SHAPE.slice(1));
const NORM_CHECKS = [relu6(batchNorm(CHECK_INPUT, "norm")), relu(add(batchNorm(CHECK_INPUT, "norm"), CHECK_INPUT))].map(
  (y) => ({ y }),
);
const POOL_CHECKS = [{ y: maxPool(CHECK_INPUT, { kernel: 3, stride: [1, 2, 2], padding: "same" }) }];

/** Returns float32 values in [−4, 4] that bfloat16 represents exactly. */
function createCheckTensor(shape: Shape, seed: number, device: Device): Tensor {
  const angles = arange(countElements(shape), { device }).add(seed).square();
  const values = angles.cos().mul(4).to("bfloat16");
  return values.to("float32").reshape(...shape);
}

/** Runs a forward and a backward pass, and returns the output, the gradients and the running statistics. */
function runTrainingPass(graph: Graph, target: Target): Tensor[] {
  const specs = listWeights(graph);
  const weights = specs.map(({ shape }, index) => createCheckTensor(shape, index, target.device));
  const x = createCheckTensor(CHECK_SHAPE, 0, target.device);
  const variables = [x, ...weights.filter((_, index) => !specs[index].statistic)];
  for (const variable of variables) variable.requireGradient_();
  const plan = compileGraph(graph, Object.fromEntries(specs.map(({ key }, index) => [key, weights[index]])), target);
  const y = executePlan(plan, x.to(target.precision), {}).y.to("float32");
  const loss = y.mul(createCheckTensor(y.shape, 1, target.device)).sum();
  return [y, ...(gradients(loss, variables) as Tensor[]), ...weights];
}

/** Returns those of `kernels` whose bfloat16 results on `device` match libtorch's in float32, and warns of the rest. */
export function selectVerifiedKernels(kernels: NormKernels & PoolKernels, device: Device): DeviceKernels {
  function matchesReference(graph: Graph): boolean {
    const expected = runTrainingPass(graph, { device, precision: "float32", training: true });
    const target = { device, training: true, normKernels: kernels, poolKernels: kernels };
    return runTrainingPass(graph, { ...target, precision: "bfloat16" }).every((actual, index) => {
      const squaredError = actual.sub(expected[index]).square().sum().item();
      return squaredError <= MAX_RELATIVE_ERROR ** 2 * expected[index].square().sum().item();
    });
  }
  function passesChecks(name: string, graphs: readonly Graph[]): boolean {
    if (withGradients(() => graphs.every(matchesReference))) return true;
    process.emitWarning(`The fused ${name} kernels differ from libtorch's results on ${device}, so they are not used.`);
    return false;
  }
  return {
    ...(passesChecks("batch norm", NORM_CHECKS) && { normKernels: kernels, epilogueKernels: kernels }),
    ...(passesChecks("max pooling", POOL_CHECKS) && { poolKernels: kernels }),
  };
}

function loadCudaKernels(device: Device): DeviceKernels {
  try {
    const source = readFileSync(CUDA_SOURCE_URL, "utf8");
    const launcher = scope(() => createCudaLauncher(device, source, findNvrtcLibraries(process.env.LIBTORCH ?? "")));
    return selectVerifiedKernels(createCudaKernels(launcher), device);
  } catch (error) {
    const cause = (error as Error).message.split("\n").findLast(Boolean);
    process.emitWarning(`The fused CUDA kernels could not be loaded, so steps are slower: ${cause}`);
    return {};
  }
}

const cudaKernelsByDevice = new Map<Device, DeviceKernels>();

/** Returns the inference target of `hardware`. The first call for a GPU compiles and checks its kernels. */
export function createTarget(hardware: Hardware): Target {
  const { device, precision } = hardware;
  if (device === "cpu") return { ...hardware, normKernels: CPU_KERNELS, poolKernels: CPU_KERNELS };
  const isSupported = device.startsWith("cuda") && precision === "bfloat16" && capabilities.gpuBfloat16;
  if (!isSupported || process.env.LISSOM_CUDA_KERNELS === "0") return hardware;
  return { ...hardware, ...cudaKernelsByDevice.getOrInsertComputed(device, loadCudaKernels) };
}
