// Tensor creation and general operators, with the meanings of the functions in PyTorch's `torch` namespace.
import { type DType, getByteView, isSameShape, type NdArray, type Shape } from "../core/ndarray.js";
import { bridge } from "./bridge.js";
import { scope } from "./scope.js";
import { call, type Device, type Operand, SCALAR_TYPES, type Tensor, type Tensors } from "./tensor.js";

interface TensorOptions {
  readonly dtype?: DType;
  readonly device?: Device;
}

/** Copies a host array to a new tensor. A copy to a GPU is asynchronous, so it does not wait for queued kernels. */
export function copyToDevice(array: NdArray, device: Device = "cpu"): Tensor {
  return scope(() => {
    const scalarType = SCALAR_TYPES[array.dtype];
    const usePinnedMemory = device.startsWith("cuda");
    const hostTensor = call("empty.memory_format", array.shape, scalarType, null, "cpu", usePinnedMemory);
    bridge.copyBytes(hostTensor, getByteView(array), true);
    return call("to.device", hostTensor, device, scalarType, /* non_blocking */ usePinnedMemory);
  });
}

export function tensor(
  values: ArrayLike<number>,
  shape: Shape = [values.length],
  { dtype = "float32", device = "cpu" }: TensorOptions = {},
): Tensor {
  return scope(() =>
    copyToDevice({ dtype: "float64", shape, data: new Float64Array(values) })
      .to(dtype)
      .toDevice(device),
  );
}

export function full(shape: Shape, value: number, { dtype = "float32", device = "cpu" }: TensorOptions = {}): Tensor {
  return call("full", shape, value, SCALAR_TYPES[dtype], null, device);
}

export function zerosLike(input: Tensor): Tensor {
  return call("zeros_like", input);
}

/** Returns 0, 1, …, count − 1. */
export function arange(count: number, { dtype = "float32", device = "cpu" }: TensorOptions = {}): Tensor {
  return call("arange", count, SCALAR_TYPES[dtype], null, device);
}

export function concat(tensors: readonly Tensor[], axis = 0): Tensor {
  return call("cat", tensors, axis);
}

export function stack(tensors: readonly Tensor[], axis = 0): Tensor {
  return call("stack", tensors, axis);
}

/** Returns the elementwise sum of `tensors`. */
export function total(tensors: readonly Tensor[]): Tensor {
  return tensors.reduce((sum, term) => sum.add(term));
}

export function where(condition: Tensor, ifTrue: Operand, ifFalse: Operand): Tensor {
  // The scalar overloads create a number's tensor on the device of `condition`, without a host-to-device copy.
  const overloads = typeof ifTrue === "number" ? ["Scalar", "ScalarSelf"] : ["ScalarOther", "self"];
  return call(`where.${overloads[typeof ifFalse === "number" ? 0 : 1]}`, condition, ifTrue, ifFalse);
}

/** Throws unless all `tensors` have the same shape, to prevent unintended broadcasting. */
export function expectSameShape(tensors: Tensors): void {
  const [first, ...others] = Object.values(tensors);
  if (others.every((other) => isSameShape(first.shape, other.shape))) return;
  const shapes = Object.entries(tensors).map(([name, tensor]) => `${name} is ${tensor}`);
  throw new Error(`Shapes must match, but ${shapes.join(" and ")}.`);
}

/** Returns a view of `input` with a separate handle, through which gradients flow. */
export function alias(input: Tensor): Tensor {
  return call("alias", input);
}

export function roll(input: Tensor, shifts: readonly number[], axes: readonly number[]): Tensor {
  return call("roll", input, shifts, axes);
}

/** Returns the `count` largest values along `axis`, in descending order, and their indices. */
export function topk(input: Tensor, count: number, axis: number): [values: Tensor, indices: Tensor] {
  return call("topk", input, count, axis);
}

export function minimum(input: Tensor, other: Tensor): Tensor {
  return call("minimum", input, other);
}

export function maximum(input: Tensor, other: Tensor): Tensor {
  return call("maximum", input, other);
}

/** Returns input + left · right. */
export function addcmul(input: Tensor, left: Tensor, right: Tensor): Tensor {
  return call("addcmul", input, left, right);
}

export function remainder(input: Tensor, divisor: number): Tensor {
  return call("remainder.Scalar", input, divisor);
}

export function floorDivide(input: Tensor, divisor: number): Tensor {
  return call("floor_divide.Scalar", input, divisor);
}

export function logicalOr(input: Tensor, other: Tensor): Tensor {
  return call("logical_or", input, other);
}

export function logicalNot(input: Tensor): Tensor {
  return call("logical_not", input);
}

export function bitwiseAnd(input: Tensor, mask: number): Tensor {
  return call("bitwise_and.Scalar", input, mask);
}

export function bitwiseXor(input: Tensor, other: Tensor): Tensor {
  return call("bitwise_xor.Tensor", input, other);
}

export function bitwiseRightShift(input: Tensor, bitCount: number): Tensor {
  return call("bitwise_right_shift.Tensor_Scalar", input, bitCount);
}

export function maskedFill(input: Tensor, mask: Tensor, value: number): Tensor {
  return call("masked_fill.Scalar", input, mask, value);
}

/** Replaces NaN with `nan` and +∞ with `posinf`. */
export function nanToNum(input: Tensor, { nan, posinf }: { nan: number; posinf: number }): Tensor {
  return call("nan_to_num", input, nan, posinf);
}

/** libtorch's code for the compute mode "use_mm_for_euclid_dist". */
const CDIST_USE_MATMUL = 1;

/** Pairwise Euclidean distances, always computed by a matrix product. [B, N, D] and [B, M, D] → [B, N, M]. */
export function cdist(left: Tensor, right: Tensor): Tensor {
  return call("cdist", left, right, 2, CDIST_USE_MATMUL);
}

// The following functions write their result to `out`, like PyTorch's `out=` argument, and allocate nothing.

/** out = input + alpha · other. */
export function addOut(out: Tensor, input: Tensor, other: Tensor, alpha = 1): void {
  call("add.out", input, other, alpha, out);
}

/** out = input − other. */
export function subOut(out: Tensor, input: Tensor, other: Tensor): void {
  call("sub.out", input, other, /* alpha */ 1, out);
}

/** out = input · other. */
export function mulOut(out: Tensor, input: Tensor, other: Tensor): void {
  call("mul.out", input, other, out);
}

/** out = input + left · right. */
export function addcmulOut(out: Tensor, input: Tensor, left: Tensor, right: Tensor): void {
  call("addcmul.out", input, left, right, /* value */ 1, out);
}
