import { describe, expect, test, vi } from "vitest";
import { gradients, withBackward, withoutGradients } from "../../src/torch/autograd.js";
import { CudaGraphRunner } from "../../src/torch/cuda-graph.js";
import { selectDevice } from "../../src/torch/device.js";
import { copyToDevice, expectSameShape, full, tensor, where } from "../../src/torch/functional.js";
import { free, keep, liveTensorCount, scope } from "../../src/torch/scope.js";
import { call } from "../../src/torch/tensor.js";
import { devices, withTensorScope } from "../support/engine.js";

describe.each(devices)("on %s", (device) => {
  test.each(["float64", "float32", "bfloat16"])(
    "arithmetic with numbers preserves the dtype %s",
    withTensorScope((dtype) => {
      const result = tensor([1, 2, 3, 4], [2, 2], { dtype, device }).mul(0.5).add(1).sum(1);
      expect([result.dtype, result.device, result.numbers()]).toEqual([dtype, device, [3.5, 5.5]]);
    }),
  );

  test(
    "read returns row-major data for a channels-last tensor",
    withTensorScope(() => {
      const array = { dtype: "int64", shape: [1, 2, 1, 2], data: BigInt64Array.of(1n, -(2n ** 60n), 3n, 4n) };
      expect(copyToDevice(array, device).channelsLast().read()).toEqual(array);
    }),
  );

  test(
    "gradients applies the chain rule, and returns null for unused inputs",
    withTensorScope(() => {
      const [x, unused] = [[1, -2], [5]].map((values) => tensor(values, undefined, { device }).requireGradient_());
      const [gradient, unusedGradient] = gradients(where(x.gt(0), x.square(), x.mul(3)).sum(), [x, unused]);
      expect([gradient.numbers(), unusedGradient]).toEqual([[2, 3], null]);
    }),
  );

  test("withBackward uses the custom backward pass, and leaks no tensors", () => {
    const initialCount = liveTensorCount();
    const negatedGradientSquare = {
      forward: (x) => ({ output: x.square(), saved: [x] }),
      backward: (gradient, [x]) => [gradient.mul(x).mul(-2)],
    };
    const gradient = scope(() => {
      const x = tensor([1, 2], undefined, { device }).requireGradient_();
      return gradients(withBackward(negatedGradientSquare, x).mul(10).sum(), [x])[0].numbers();
    });
    expect([gradient, liveTensorCount()]).toEqual([[-20, -40], initialCount]);
  });

  test(
    "CudaGraphRunner uses each call's inputs and preserves state across a shape change",
    withTensorScope(() => {
      const callCount = full([], 0, { device });
      using runner = new CudaGraphRunner();
      const compute = ({ x }) => ({ y: x.sum().add(callCount.add_(1)) });
      const sizes = [1, 1, 1, 1, 1, 2, 2, 2, 2];
      const warnings = vi.spyOn(process, "emitWarning");
      const results = sizes.map((size, i) => runner.run({ x: full([size], 10 * i, { device }) }, compute).y);
      expect(results.map((y) => y.item())).toEqual(sizes.map((size, i) => 10 * i * size + i + 1));
      expect(warnings).not.toHaveBeenCalled();
    }),
  );
});

describe("scope", () => {
  test("frees all tensors except the returned ones, which move to the enclosing scope", () => {
    const initialCount = liveTensorCount();
    scope(() => {
      const { kept } = scope(() => ({ kept: [tensor([1]).add(1).add(1)] }));
      expect([kept[0].item(), liveTensorCount()]).toEqual([3, initialCount + 1]);
    });
    expect(liveTensorCount()).toBe(initialCount);
  });

  test("frees its tensors when the callback throws", () => {
    const initialCount = liveTensorCount();
    expect(() => scope(() => tensor([1, 2]).reshape(3))).toThrow();
    expect(liveTensorCount()).toBe(initialCount);
  });

  test("leaves a kept tensor alive until free, after which using it throws", () => {
    const kept = [];
    scope(() => scope(() => void kept.push(keep(tensor([7])))));
    const [keptTensor] = kept;
    expect(keptTensor.item()).toBe(7);
    free(keptTensor);
    expect(() => keptTensor.item()).toThrow(/used after its scope freed it/);
  });

  test("rejects an async callback", () => {
    expect(() => scope(async () => {})).toThrow(/cannot span an await/);
  });
});

describe("errors", () => {
  test(
    "call reports the operator and the shapes, without a C++ stack trace",
    withTensorScope(() => {
      const multiply = () => full([2, 3], 1).matmul(full([4, 5], 1));
      expect(multiply).toThrow(/^matmul\(float32\[2, 3\], float32\[4, 5\]\): [^\n]*cannot be multiplied[^\n]*$/);
      expect(() => call("no_such_thing")).toThrow(/no operator no_such_thing/);
      expect(() => call("relu", "text")).toThrow(/relu\(text\): expected a tensor/);
    }),
  );

  test(
    "gradients propagates an error from a backward pass",
    withTensorScope(() => {
      const x = tensor([1]).requireGradient_();
      const invalidBackward = { forward: (y) => ({ output: y.neg() }), backward: (gradient) => [gradient.reshape(2)] };
      expect(() => gradients(withBackward(invalidBackward, x).sum(), [x])).toThrow(/reshape/);
      const untracked = withoutGradients(() => x.sum());
      expect(() => gradients(untracked, [x])).toThrow(/does not require grad/);
    }),
  );

  test(
    "expectSameShape reports both shapes",
    withTensorScope(() => {
      const checkShapes = () => expectSameShape({ student: full([2], 0), teacher: full([1, 2], 0) });
      expect(checkShapes).toThrow("student is float32[2] and teacher is float32[1, 2]");
    }),
  );

  test("selectDevice lists the available devices", () => {
    expect(() => selectDevice("cuda:99")).toThrow(/no device "cuda:99".*cpu/);
  });
});
