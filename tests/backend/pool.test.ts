import { expect, test } from "vitest";
import { selectPoolKernel } from "../../src/backend/kernels/pool.js";
import { createTarget } from "../../src/backend/target.js";
import { input, maxPool } from "../../src/graph/layers.js";
import { gradients } from "../../src/torch/autograd.js";
import { copyToDevice, full } from "../../src/torch/functional.js";
import { call } from "../../src/torch/tensor.js";
import { withTensorScope } from "../support/engine.js";
import { computeMaxAbsError, createDeterministicArray } from "../support/golden.js";

const applyPool = (node, x) => selectPoolKernel(node, {}, createTarget({ device: x.device }))([x]);

/** Small integers are exact in bfloat16, and produce many ties. */
const createSmallIntegers = (key, shape) =>
  copyToDevice(createDeterministicArray(key, shape, (uniform) => Math.round(4 * uniform)));

test.each([
  [[16, 6, 8], { kernel: 2 }],
  [[20, 7, 9], { kernel: 3, stride: 2, padding: 1 }],
  [[36, 5, 4, 7], { kernel: 3, stride: 1, padding: "same" }],
  [[17, 6, 5, 8], { kernel: 3, stride: 2, padding: "same" }],
  [[16, 3, 1, 5], { kernel: 2, stride: 2, padding: "same" }],
  [[70, 5, 6], { kernel: 3, stride: 1, padding: 1 }],
  [[32, 2, 9, 8], { kernel: [1, 3, 3], stride: [1, 2, 2], padding: "same" }],
])(
  "the fused max pool of %j with %j matches libtorch's output and gradient",
  withTensorScope((sampleShape, options) => {
    const node = maxPool(input(...sampleShape), options);
    const values = createSmallIntegers("x", [3, ...sampleShape]);
    // The float64 case runs libtorch's operators.
    const [expected, ...fusedResults] = ["float64", "float32", "bfloat16"].map((dtype) => {
      const x = values.clone().to(dtype).channelsLast().requireGradient_();
      const y = applyPool(node, x);
      const loss = y.mul(createSmallIntegers("g", y.shape).to(dtype)).sum();
      return [y, applyPool(node, x.detach()), ...gradients(loss, [x])];
    });
    for (const actual of fusedResults) {
      expect(actual[0].shape).toEqual(expected[0].shape);
      expect(actual.map((tensor, index) => computeMaxAbsError(tensor, expected[index]))).toEqual([0, 0, 0]);
    }
    const uint8Input = values.mul(30).add(128).to("uint8").channelsLast();
    expect(computeMaxAbsError(applyPool(node, uint8Input), expected[0].mul(30).add(128))).toBe(0);
  }),
);

test(
  "the separable 3D max pool matches libtorch's max_pool3d, including the gradient at ties",
  withTensorScope(() => {
    const x = createSmallIntegers("x", [2, 3, 5, 6, 7]).channelsLast().requireGradient_();
    const node = maxPool(input(3, 5, 6, 7), { kernel: 3, stride: [2, 1, 2], padding: 1 });
    const appendGradient = (y) => [y, ...gradients(y.mul(createSmallIntegers("g", y.shape)).sum(), [x])];
    const actual = appendGradient(applyPool(node, x));
    const expected = appendGradient(call("max_pool3d", x, node.kernel, node.stride, node.padding));
    expect(actual.map((tensor, index) => computeMaxAbsError(tensor, expected[index]))).toEqual([0, 0]);
  }),
);

test.each(["float32", "bfloat16"])(
  "the fused max pool in %s propagates a NaN of either sign and orders infinities",
  withTensorScope((dtype) => {
    const specialValues = [Number.NaN, Number.NaN, Number.NEGATIVE_INFINITY, Number.POSITIVE_INFINITY];
    const x = full([1, 32, 2, 8], -1, { dtype });
    for (const [i, value] of specialValues.entries()) call("fill_.Scalar", x.slice(3, 2 * i + 1, 2 * i + 2), value);
    call("copysign_.Scalar", x.slice(3, 3, 4), -1);
    const pooled = applyPool(maxPool(input(32, 2, 8)), x).numbers();
    expect(pooled.slice(0, 4)).toEqual(specialValues.with(2, -1));
  }),
);
