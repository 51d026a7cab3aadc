import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import { join } from "node:path";
import { include_dir as nodeApiDirectory } from "node-api-headers";
import { beforeAll, describe, expect, inject, test, vi } from "vitest";
import { compileGraph } from "../../src/backend/compile.js";
import { executePlan } from "../../src/backend/executor.js";
import { Network } from "../../src/backend/network.js";
import { freezeNetwork } from "../../src/backend/passes/freeze.js";
import { createTarget, selectVerifiedKernels } from "../../src/backend/target.js";
import { getByteView } from "../../src/core/ndarray.js";
import { add, batchNorm, conv, input, maxPool, relu, relu6 } from "../../src/graph/layers.js";
import { gradients, withoutGradients } from "../../src/torch/autograd.js";
import { createCudaKernels } from "../../src/torch/cuda-operators.js";
import { copyToDevice, full } from "../../src/torch/functional.js";
import { call } from "../../src/torch/tensor.js";
import { devices, withTensorScope } from "../support/engine.js";
import { computeRelativeError, createDeterministicArray, createDeterministicWeights } from "../support/golden.js";

/** Compiles kernels.cu for the CPU. Its launcher copies every tensor to JavaScript memory and back. */
function createEmulatedKernels() {
  const addonPath = join(inject("suiteDirectory"), "cuda-emulation.node");
  const sourcePath = join(import.meta.dirname, "../support/cuda-emulation.cc");
  const flags = ["-std=c++23", "-fPIC", "-shared", "-isystem", nodeApiDirectory];
  execFileSync(process.env.CXX || "c++", [...flags, sourcePath, "-o", addonPath]);
  const addon = createRequire(import.meta.url)(addonPath);
  function launch(name, blockCount, tensors, integers, floats = []) {
    for (const tensor of tensors) expect(!tensor || call("sym_is_contiguous", tensor)).toBe(true);
    const arrays = tensors.map((tensor) => tensor?.read());
    addon[name](blockCount, ...arrays.map((array) => array && getByteView(array)), ...integers, ...floats);
    // Unlike `detach`, `data` has a separate version counter, so autograd does not see the copy.
    for (const [index, tensor] of tensors.entries()) {
      if (tensor) withoutGradients(() => void call("data", tensor).copy_(copyToDevice(arrays[index])));
    }
  }
  // With one multiprocessor, small tensors already make each thread loop over several rows.
  return createCudaKernels({ multiprocessorCount: 1, launch });
}

const createRounded = (key, shape, device, fromUniform) =>
  copyToDevice(createDeterministicArray(key, shape, fromUniform), device)
    .to("bfloat16")
    .to("float32");

describe.runIf(process.platform === "linux").each(devices)("the CUDA kernels on %s (emulated on a CPU)", (device) => {
  let kernels;
  let target;
  beforeAll(() => {
    const hardware = { device, precision: "bfloat16" };
    kernels = device === "cpu" ? createEmulatedKernels() : createTarget(hardware).normKernels;
    target = { ...hardware, ...selectVerifiedKernels(kernels, device) };
  });

  /** Returns the relative errors of the output, each gradient and each weight, against libtorch in float64. */
  function computeTrainingErrors(shape, buildOutput, fromUniform) {
    const graph = { y: buildOutput(input(...shape.slice(1))) };
    const [actual, expected] = [target, { device, precision: "float64" }].map((passTarget) => {
      const { weights, parameters } = Network.load(graph, createDeterministicWeights(graph), passTarget);
      const x = createRounded("x", shape, device, fromUniform).requireGradient_();
      const plan = compileGraph(graph, weights, { ...passTarget, training: true });
      const { y } = executePlan(plan, x.to(passTarget.precision), {});
      const loss = y.mul(createRounded("dy", y.shape, device, (uniform) => Math.round(4 * uniform))).sum();
      return [y, ...gradients(loss, [x, ...Object.values(parameters)]), ...Object.values(weights)];
    });
    return actual.map((result, index) => result && computeRelativeError(result, expected[index]));
  }

  test("pass the check at first use, which rejects a kernel with wrong results", () => {
    expect(Object.keys(target)).toEqual(expect.arrayContaining(["normKernels", "epilogueKernels", "poolKernels"]));
    using warn = vi.spyOn(process, "emitWarning").mockImplementation(() => {});
    const maxPoolBackward = (...args) => kernels.maxPoolBackward(...args).mul(1.05);
    expect(Object.keys(selectVerifiedKernels({ ...kernels, maxPoolBackward }, device))).not.toContain("poolKernels");
    expect(warn).toHaveBeenCalledExactlyOnceWith(expect.stringContaining("max pooling kernels differ"));
  });

  test.each([
    ["ReLU6", [3, 144, 9, 11], (x) => relu6(batchNorm(x, "norm")), 0],
    ["a large mean", [5, 8, 31, 33], (x) => batchNorm(x, "norm"), 100],
    ["a residual", [9, 264], (x) => add(batchNorm(x, "norm"), x), 0],
    ["a residual and ReLU", [2, 40, 3, 4, 5], (x) => relu(add(x, batchNorm(x, "norm"))), 0],
  ])(
    "compute batch norm with %s",
    withTensorScope((_, shape, buildOutput, offset) => {
      const errors = computeTrainingErrors(shape, buildOutput, (uniform) => 4 * uniform + offset);
      expect(Math.max(...errors)).toBeLessThan(5e-3);
    }),
  );

  test.each([
    [[2, 8, 6, 8], { kernel: 2 }],
    [[2, 24, 7, 9], { kernel: 3, stride: 2, padding: 1 }],
    [[2, 16, 5, 4, 7], { kernel: 3, stride: 1, padding: "same" }],
    [[2, 8, 6, 5, 8], { kernel: 3, stride: 2, padding: "same" }],
    [[2, 8, 7, 7], { kernel: 2, stride: 3 }],
  ])(
    "compute the max pool of %j with %j exactly, including the gradient at ties",
    withTensorScope((shape, options) => {
      const toInteger = (uniform) => Math.round(4 * uniform);
      expect(computeTrainingErrors(shape, (x) => maxPool(x, options), toInteger)).toEqual([0, 0]);
    }),
  );

  test(
    "apply a convolution's epilogue, and skip a bias that batch norm cancels",
    withTensorScope(() => {
      const buildOutput = (x) => add(conv(batchNorm(conv(x, "a", 16), "norm"), "b", 8), x);
      const errors = computeTrainingErrors([4, 8, 6, 6], buildOutput);
      expect(errors.filter((error) => error === null)).toHaveLength(1);
      expect(Math.max(...errors)).toBeLessThan(1e-2);
    }),
  );

  test(
    "run a frozen network",
    withTensorScope(() => {
      const inputNode = input(8, 6, 6);
      const hidden = relu(batchNorm(conv(relu(batchNorm(inputNode, "pre")), "a", 16, { kernel: 3 }), "norm"));
      const graph = { y: conv(relu(add(conv(hidden, "b", 8), inputNode)), "head", 3) };
      const x = createRounded("x", [2, 8, 6, 6], device);
      // In float64, freezing does not prepack weights for oneDNN.
      using frozen = freezeNetwork(graph, createDeterministicWeights(graph), { device, precision: "float64" });
      const weights = Object.fromEntries(Object.entries(frozen.weights).map(([key, w]) => [key, w.to("float32")]));
      const { y } = executePlan(compileGraph(frozen.graph, weights, target), x.to("bfloat16"), {});
      expect(computeRelativeError(y, frozen.forward(x).y)).toBeLessThan(1e-2);
    }),
  );

  test(
    "propagate NaN",
    withTensorScope(() => {
      const x = full([1, 8, 2, 2], 1, { dtype: "bfloat16", device });
      call("fill_.Scalar", x.slice(3, 1, 2).slice(2, 0, 1), Number.NaN);
      expect(
        kernels
          .affine(x, { bounds: [0, 6] })
          .numbers()
          .slice(0, 4),
      ).toEqual([1, Number.NaN, 1, 1]);
      const [pooled] = kernels.maxPoolForward(x, [1, 1], { kernel: [2, 2], stride: [2, 2], frontPadding: [0, 0] });
      expect(pooled.numbers()).toEqual(Array(8).fill(Number.NaN));
    }),
  );
});
