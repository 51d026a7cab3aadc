// The host side of native/kernels/cuda/kernels.cu: it allocates each kernel's outputs and chooses its grid.

import { countElements, type DType, type Shape } from "../core/ndarray.js";
import type { ClampBounds, MaxPoolGeometry, NormKernels, PoolKernels } from "./fused-kernels.js";
import { call, SCALAR_TYPES, type Tensor } from "./tensor.js";

export interface KernelLauncher {
  readonly multiprocessorCount: number;
  /** Runs `blockCount` blocks of the kernel. Tensors are contiguous, and an undefined one is a null pointer. */
  launch(
    name: string,
    blockCount: number,
    tensors: readonly (Tensor | undefined)[],
    integers: readonly number[],
    floats?: readonly number[],
  ): void;
}

const BLOCK_SIZE = 256;
const LANES = 8;
/** The kernels index vectors with 32 bits. */
const MAX_ELEMENT_COUNT = LANES * 2 ** 30;
/** A block sets up its per-channel constants once, so each of its threads should process several rows. */
const MIN_ROWS_PER_THREAD = 4;
/** The grid's size per multiprocessor. A reduction has fewer blocks, because each one adds a row of partial sums. */
const BLOCKS_PER_MULTIPROCESSOR = { map: 12, reduction: 3 };
const NO_CLAMP: ClampBounds = [Number.NEGATIVE_INFINITY, Number.POSITIVE_INFINITY];

function isSupported({ dtype, shape }: Tensor): boolean {
  const elementCount = countElements(shape);
  return dtype === "bfloat16" && shape[1] % LANES === 0 && elementCount > 0 && elementCount <= MAX_ELEMENT_COUNT;
}

/** [B, C, …] → contiguous [B, …, C], aligned for 16-byte loads. */
function toRows(x: Tensor): Tensor {
  const rows = x.moveAxis(1, -1).contiguous();
  return call<number>("sym_storage_offset", rows) % LANES === 0 ? rows : rows.clone();
}

function fromRows(rows: Tensor): Tensor {
  return rows.moveAxis(-1, 1);
}

function allocateTensor({ device }: Tensor, shape: Shape, dtype: DType): Tensor {
  return call("empty.memory_format", shape, SCALAR_TYPES[dtype], null, device);
}

function getMatrixSize({ shape }: Tensor): [rowCount: number, channelCount: number] {
  return [countElements(shape.slice(0, -1)), shape[shape.length - 1]];
}

function createNormKernels({ launch, multiprocessorCount }: KernelLauncher): NormKernels {
  function computeBlockCount(rows: Tensor, kind: keyof typeof BLOCKS_PER_MULTIPROCESSOR): number {
    const [rowCount, channelCount] = getMatrixSize(rows);
    const rowsPerBlock = MIN_ROWS_PER_THREAD * Math.floor((BLOCK_SIZE * LANES) / channelCount);
    return Math.min(Math.ceil(rowCount / rowsPerBlock), BLOCKS_PER_MULTIPROCESSOR[kind] * multiprocessorCount);
  }

  const affine: NormKernels["affine"] = (input, { scale, shift, residual, bounds }) => {
    const x = toRows(input);
    const output = allocateTensor(x, x.shape, "bfloat16");
    const tensors = [x, scale, shift, residual && toRows(residual), output];
    launch("applyAffine", computeBlockCount(x, "map"), tensors, getMatrixSize(x), bounds);
    return fromRows(output);
  };

  return {
    // Batch norm of a single row is an error, which libtorch's operator reports.
    supportsNorm: (input) =>
      isSupported(input) && input.shape[1] <= BLOCK_SIZE * LANES && countElements(input.shape) > input.shape[1],
    affine,

    batchNormForward(input, { weight, bias, mean, variance }, { momentum, epsilon, ...epilogue }) {
      const x = toRows(input);
      const size = getMatrixSize(x);
      const partCount = computeBlockCount(x, "reduction");
      const partialSums = allocateTensor(x, [partCount, 2, size[1]], "float32");
      const statistics = allocateTensor(x, [4, size[1]], "float32");
      launch("sumMoments", partCount, [x, partialSums], size);
      const tensors = [partialSums, x, weight, bias, mean, variance, statistics];
      launch("computeStatistics", size[1] / LANES, tensors, [partCount, ...size], [momentum, epsilon]);
      const [scale, shift] = statistics.unbind();
      return [affine(fromRows(x), { scale, shift, ...epilogue }), statistics];
    },

    batchNormBackward(outputGradient, { input, statistics, output }, bounds) {
      const [gradient, x] = [outputGradient, input].map(toRows);
      const size = getMatrixSize(x);
      const partCount = computeBlockCount(x, "reduction");
      const partialSums = allocateTensor(x, [partCount, 2, size[1]], "float32");
      const maskedGradient = output && allocateTensor(x, x.shape, "bfloat16");
      const sumTensors = [gradient, x, statistics, output && toRows(output), maskedGradient, partialSums];
      launch("sumGradients", partCount, sumTensors, size, bounds);

      const [weightGradient, biasGradient] = [0, 1].map(() => allocateTensor(x, [size[1]], "float32"));
      const parameterTensors = [partialSums, statistics, weightGradient, biasGradient];
      launch("computeParameterGradients", size[1] / LANES, parameterTensors, [partCount, size[1]]);

      const inputGradient = allocateTensor(x, x.shape, "bfloat16");
      const tensors = [maskedGradient ?? gradient, x, statistics, weightGradient, biasGradient, inputGradient];
      launch("computeInputGradient", computeBlockCount(x, "map"), tensors, size, output ? NO_CLAMP : bounds);
      return [fromRows(inputGradient), weightGradient, biasGradient, maskedGradient ? fromRows(maskedGradient) : null];
    },
  };
}

function createPoolKernels({ launch }: KernelLauncher): PoolKernels {
  /** Runs the kernel `name` with one thread per vector of `target`. A missing leading axis has size 1. */
  function launchPool(name: string, [source, target, taps]: Tensor[], geometry: MaxPoolGeometry): void {
    const { kernel, stride, frontPadding } = geometry;
    const axes = [-3, -2, -1].flatMap((offset) => {
      const axis = kernel.length + offset;
      if (axis < 0) return [1, 1, 1, 1, 0];
      return [target.shape[axis + 1], source.shape[axis + 1], kernel[axis], stride[axis], frontPadding[axis]];
    });
    const vectorCount = countElements(target.shape) / LANES;
    const integers = [vectorCount, getMatrixSize(target)[1], ...axes];
    launch(name, Math.ceil(vectorCount / BLOCK_SIZE), [source, target, taps], integers);
  }

  return {
    supportsPool: isSupported,
    maxPoolForward(input, outputSize, geometry) {
      const shape = [input.shape[0], ...outputSize, input.shape[1]];
      const [output, taps] = [allocateTensor(input, shape, "bfloat16"), allocateTensor(input, shape, "uint8")];
      launchPool("maxPoolForward", [toRows(input), output, taps], geometry);
      return [fromRows(output), taps];
    },
    maxPoolBackward(outputGradient, taps, inputSize, geometry) {
      const [batchSize, channelCount] = outputGradient.shape;
      const inputGradient = allocateTensor(taps, [batchSize, ...inputSize, channelCount], "bfloat16");
      launchPool("maxPoolBackward", [toRows(outputGradient), inputGradient, taps], geometry);
      return fromRows(inputGradient);
    },
  };
}

export function createCudaKernels(launcher: KernelLauncher): NormKernels & PoolKernels {
  return { ...createNormKernels(launcher), ...createPoolKernels(launcher) };
}

/** Compiles `source` for the GPU `device` with NVRTC, which is the last of `libraryPaths`. */
export function createCudaLauncher(device: string, source: string, libraryPaths: readonly string[]): KernelLauncher {
  // An allocation makes the device's context current.
  call("empty.memory_format", [1], SCALAR_TYPES.float32, null, device);
  return {
    multiprocessorCount: call<number>("lissom::cuda_load", source, libraryPaths),
    launch: (name, blockCount, tensors, integers, floats = []) =>
      call("lissom::cuda_launch", name, blockCount, tensors, integers, floats),
  };
}
