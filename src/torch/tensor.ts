import {
  countElements,
  type DType,
  formatShape,
  getByteView,
  type NdArray,
  type Shape,
  TYPED_ARRAY_BY_DTYPE,
} from "../core/ndarray.js";
import { bridge, type TensorMetadata } from "./bridge.js";
import { ScopedHandle, scope } from "./scope.js";

/** A device in libtorch's notation, such as "cpu", "cuda:0" or "mps:0". */
export type Device = string;
export type Tensors = Record<string, Tensor>;
export type Operand = Tensor | number;
type Axes = number | readonly number[];
type OperatorArgument = Tensor | number | boolean | string | null | undefined | readonly OperatorArgument[];

/** The values of libtorch's `ScalarType` enum. */
export const SCALAR_TYPES: Record<DType, number> = {
  uint8: 0,
  int8: 1,
  int16: 2,
  int32: 3,
  int64: 4,
  float16: 5,
  float32: 6,
  float64: 7,
  bool: 11,
  bfloat16: 15,
};
const DTYPES_BY_SCALAR_TYPE = new Map(Object.entries(SCALAR_TYPES).map(([dtype, code]) => [code, dtype as DType]));
/** The values of libtorch's `MemoryFormat::ChannelsLast` and `ChannelsLast3d`. */
const CHANNELS_LAST_BY_RANK: Record<number, number> = { 4: 2, 5: 3 };

const operatorIds = new Map<string, number | null>();

function findOperatorId(name: string): number | null {
  let operatorId = operatorIds.get(name);
  if (operatorId === undefined) {
    const [baseName, overload = ""] = name.split(".");
    operatorId = bridge.findOperator(baseName.includes("::") ? baseName : `aten::${baseName}`, overload);
    operatorIds.set(name, operatorId);
  }
  return operatorId;
}

export function hasOperator(name: string): boolean {
  return findOperatorId(name) !== null;
}

function formatArgument(argument: OperatorArgument): string {
  if (!Array.isArray(argument)) return String(argument);
  return `[${argument.slice(0, 6).map(formatArgument).join(", ")}${argument.length > 6 ? ", …" : ""}]`;
}

/**
 * Calls any libtorch operator, such as "add.Tensor" or "mkldnn::_convolution_pointwise", with the
 * arguments of its schema in order. An `undefined` argument takes its default value.
 */
export function call<Result = Tensor>(name: string, ...args: OperatorArgument[]): Result {
  const operatorId = findOperatorId(name);
  if (operatorId === null) throw new Error(`This libtorch has no operator ${name}.`);
  try {
    return bridge.callOperator(operatorId, ...args) as Result;
  } catch (error) {
    throw new Error(`${name}(${args.map(formatArgument).join(", ")}): ${(error as Error).message}`);
  }
}

function toAxisList(axes?: Axes): readonly number[] {
  return typeof axes === "number" ? [axes] : (axes ?? []);
}

/** A libtorch tensor. Methods have PyTorch's meanings; those ending in `_` operate in place. */
export class Tensor extends ScopedHandle {
  #cachedMetadata?: TensorMetadata;

  get #metadata(): TensorMetadata {
    this.#cachedMetadata ??= bridge.getMetadata(this);
    return this.#cachedMetadata;
  }
  get shape(): Shape {
    return this.#metadata.shape;
  }
  get dtype(): DType {
    return DTYPES_BY_SCALAR_TYPE.get(this.#metadata.scalarType) as DType;
  }
  get device(): Device {
    return this.#metadata.device;
  }

  add(other: Operand): Tensor {
    return call("add.Tensor", this, other);
  }
  sub(other: Operand): Tensor {
    return call("sub.Tensor", this, other);
  }
  mul(other: Operand): Tensor {
    return call("mul.Tensor", this, other);
  }
  div(other: Operand): Tensor {
    return call("div.Tensor", this, other);
  }
  matmul(other: Tensor): Tensor {
    return call("matmul", this, other);
  }
  pow(exponent: Tensor): Tensor {
    return call("pow.Tensor_Tensor", this, exponent);
  }
  neg(): Tensor {
    return call("neg", this);
  }
  abs(): Tensor {
    return call("abs", this);
  }
  square(): Tensor {
    return call("square", this);
  }
  sqrt(): Tensor {
    return call("sqrt", this);
  }
  rsqrt(): Tensor {
    return call("rsqrt", this);
  }
  reciprocal(): Tensor {
    return call("reciprocal", this);
  }
  exp(): Tensor {
    return call("exp", this);
  }
  log(): Tensor {
    return call("log", this);
  }
  cos(): Tensor {
    return call("cos", this);
  }
  round(): Tensor {
    return call("round", this);
  }
  floor(): Tensor {
    return call("floor", this);
  }
  trunc(): Tensor {
    return call("trunc", this);
  }
  relu(): Tensor {
    return call("relu", this);
  }
  sigmoid(): Tensor {
    return call("sigmoid", this);
  }
  gt(other: Operand): Tensor {
    return call("gt.Tensor", this, other);
  }
  ge(other: Operand): Tensor {
    return call("ge.Tensor", this, other);
  }
  lt(other: Operand): Tensor {
    return call("lt.Tensor", this, other);
  }
  le(other: Operand): Tensor {
    return call("le.Tensor", this, other);
  }
  eq(other: Operand): Tensor {
    return call("eq.Tensor", this, other);
  }
  ne(other: Operand): Tensor {
    return call("ne.Tensor", this, other);
  }
  clamp(min: number, max: number): Tensor {
    return call("clamp", this, min, max);
  }
  /** Equivalent to PyTorch's `clamp_min`. */
  atLeast(min: number): Tensor {
    return call("clamp_min", this, min);
  }
  clampMax(max: number): Tensor {
    return call("clamp_max", this, max);
  }
  softmax(axis: number): Tensor {
    return call("softmax.int", this, axis);
  }
  logSoftmax(axis: number): Tensor {
    return call("log_softmax.int", this, axis);
  }

  // Without `axes`, a reduction covers all axes. `max` and `min` are PyTorch's `amax` and `amin`.
  sum(axes?: Axes, keepAxes = false): Tensor {
    return call("sum.dim_IntList", this, toAxisList(axes), keepAxes);
  }
  mean(axes?: Axes, keepAxes = false): Tensor {
    return call("mean.dim", this, toAxisList(axes), keepAxes);
  }
  max(axes?: Axes, keepAxes = false): Tensor {
    return call("amax", this, toAxisList(axes), keepAxes);
  }
  min(axes?: Axes, keepAxes = false): Tensor {
    return call("amin", this, toAxisList(axes), keepAxes);
  }
  logsumexp(axes: Axes): Tensor {
    return call("logsumexp", this, toAxisList(axes));
  }
  argmax(axis: number): Tensor {
    return call("argmax", this, axis);
  }
  argmin(axis: number): Tensor {
    return call("argmin", this, axis);
  }

  reshape(...shape: number[]): Tensor {
    return call("reshape", this, shape);
  }
  permute(...axes: number[]): Tensor {
    return call("permute", this, axes);
  }
  moveAxis(from: number, to: number): Tensor {
    return call("movedim.int", this, from, to);
  }
  unsqueeze(axis: number): Tensor {
    return call("unsqueeze", this, axis);
  }
  flip(axes: Axes): Tensor {
    return call("flip", this, toAxisList(axes));
  }
  repeat(...repeats: number[]): Tensor {
    return call("repeat", this, repeats);
  }
  slice(axis: number, start: number, end?: number, step?: number): Tensor {
    return call("slice.Tensor", this, axis, start, end, step);
  }
  indexSelect(axis: number, indices: Tensor): Tensor {
    return call("index_select", this, axis, indices);
  }
  unbind(axis = 0): Tensor[] {
    return call("unbind.int", this, axis);
  }
  /** Splits `axis` into views: chunks of one size, or one chunk for each size in a list. */
  split(sizes: number | readonly number[], axis = 0): Tensor[] {
    return call(typeof sizes === "number" ? "split.Tensor" : "split_with_sizes", this, sizes, axis);
  }

  to(dtype: DType): Tensor {
    return call("to.dtype", this, SCALAR_TYPES[dtype]);
  }
  toDevice(device: Device): Tensor {
    return call("to.device", this, device, SCALAR_TYPES[this.dtype]);
  }
  contiguous(): Tensor {
    return call("contiguous", this);
  }
  /** Makes the channel axis innermost in memory, where convolutions are fastest. The shape stays [B, C, …]. */
  channelsLast(): Tensor {
    return call("contiguous", this, CHANNELS_LAST_BY_RANK[this.shape.length]);
  }
  clone(): Tensor {
    return call("clone", this);
  }
  detach(): Tensor {
    return call("detach", this);
  }

  requireGradient_(): Tensor {
    return call("requires_grad_", this);
  }
  copy_(source: Tensor): Tensor {
    return call("copy_", this, source);
  }
  /** Adds alpha · other. */
  add_(other: Operand, alpha?: number): Tensor {
    return call("add_.Tensor", this, other, alpha);
  }
  /** Subtracts alpha · other. */
  sub_(other: Operand, alpha?: number): Tensor {
    return call("sub_.Tensor", this, other, alpha);
  }
  mul_(other: Operand): Tensor {
    return call("mul_.Tensor", this, other);
  }
  div_(other: Operand): Tensor {
    return call("div_.Tensor", this, other);
  }
  /** Adds left · right. */
  addcmul_(left: Tensor, right: Tensor): Tensor {
    return call("addcmul_", this, left, right);
  }
  lerp_(end: Tensor, weight: number): Tensor {
    return call("lerp_.Scalar", this, end, weight);
  }
  clamp_(min: number, max: number): Tensor {
    return call("clamp_", this, min, max);
  }
  round_(): Tensor {
    return call("round_", this);
  }
  square_(): Tensor {
    return call("square_", this);
  }
  sqrt_(): Tensor {
    return call("sqrt_", this);
  }
  relu_(): Tensor {
    return call("relu_", this);
  }
  indexAdd_(axis: number, indices: Tensor, source: Tensor): Tensor {
    return call("index_add_", this, axis, indices, source);
  }
  indexCopy_(axis: number, indices: Tensor, source: Tensor): Tensor {
    return call("index_copy_", this, axis, indices, source);
  }

  /** Copies the tensor to a row-major array in JavaScript memory. */
  read(): NdArray {
    const array = {
      dtype: this.dtype,
      shape: this.shape,
      data: new TYPED_ARRAY_BY_DTYPE[this.dtype](countElements(this.shape)),
    };
    scope(() => bridge.copyBytes(this.detach().toDevice("cpu").contiguous(), getByteView(array), false));
    return array;
  }
  /** Returns the elements as a flat list in row-major order. */
  numbers(): number[] {
    return scope(() => Array.from(this.toDevice("cpu").to("float64").read().data as Float64Array));
  }
  item(): number {
    return call<number>("item", this);
  }

  override toString(): string {
    try {
      const { shape, device } = bridge.getMetadata(this);
      return `${this.dtype}${formatShape(shape)}${device === "cpu" ? "" : ` on ${device}`}`;
    } catch {
      return "a freed tensor";
    }
  }
}

bridge.setTensorFactory((handle) => new Tensor(handle));
