// Fused kernels for NVIDIA GPUs: batch norm, the epilogue of a convolution, and max pooling. NVRTC compiles this file at
// run time, so it has no includes. src/torch/cuda-operators.ts launches the kernels.
//
// Activations are bfloat16 matrices [rows, C] with one row per pixel, where C is a multiple of 8; everything else is
// float32. A kernel's parameters are its pointers, then its integers, then its floats. There are no atomics, so results
// are reproducible.

constexpr int BLOCK_SIZE = 256;
constexpr int LANES = 8;

// The bounds limit the registers, so that a multiprocessor runs at least three blocks at once.
#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK_SIZE, 3) void
#define FOR_EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; lane++)

// Eight adjacent channels, as they are stored and as they are computed.
struct alignas(16) Packed {
  unsigned pairs[LANES / 2];
};
struct Floats {
  float values[LANES];
  __device__ float& operator[](int lane) { return values[lane]; }
  __device__ float operator[](int lane) const { return values[lane]; }
};

__device__ Floats unpack(const Packed packed) {
  Floats floats;
  FOR_EACH_LANE floats[lane] = __uint_as_float(packed.pairs[lane / 2] >> lane % 2 * 16 << 16);
  return floats;
}

// Rounds to the nearest bfloat16, with ties to even.
__device__ Packed pack(const Floats& floats) {
  Packed packed = {};
  FOR_EACH_LANE {
#ifdef __CUDA_ARCH__
    if (lane % 2 == 0) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed.pairs[lane / 2]) : "f"(floats[lane | 1]), "f"(floats[lane]));
    }
#else
    const unsigned bits = __float_as_uint(floats[lane]);
    const unsigned rounded = floats[lane] != floats[lane] ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    packed.pairs[lane / 2] |= rounded << lane % 2 * 16;
#endif
  }
  return packed;
}

// A fused activation. NaN passes, so that divergence is detected.
struct Clamp {
  float lowerBound, upperBound;
  __device__ float apply(float x) const { return x < lowerBound ? lowerBound : x > upperBound ? upperBound : x; }
  __device__ float maskGradient(float x, float gradient) const {
    return x <= lowerBound || x >= upperBound ? 0 : gradient;
  }
};

// Assigns each thread eight channels of every n-th row, so that its per-channel constants stay in registers.
struct RowWalker {
  const int rowCount, channels;
  const int columnCount = channels / LANES, rowsPerBlock = BLOCK_SIZE / columnCount;
  const int column = threadIdx.x % columnCount, localRow = threadIdx.x / columnCount;

  // Returns this thread's channels of `row` of `matrix` [N, C], or `defaultValue` if there is no matrix.
  __device__ Floats loadChannels(const float* matrix, int row, float defaultValue = 0) const {
    Floats floats;
    FOR_EACH_LANE floats[lane] = matrix ? matrix[row * channels + column * LANES + lane] : defaultValue;
    return floats;
  }

  // Calls `callback(index)` for each of this thread's vectors.
  template <typename Callback>
  __device__ void forEach(Callback callback) const {
    if (localRow >= rowsPerBlock) return;
    const unsigned end = rowCount * columnCount, step = gridDim.x * rowsPerBlock * columnCount;
    unsigned index = blockIdx.x * rowsPerBlock * columnCount + threadIdx.x;
    // Without a branch between them, the loads of four vectors overlap.
    for (; index + 3 * step < end; index += 4 * step) {
#pragma unroll
      for (int i = 0; i < 4; i++) callback(index + i * step);
    }
#pragma unroll 1
    for (; index < end; index += step) callback(index);
  }

  // Adds the two sums of the block's threads, into this block's part of `partialSums` [blocks, 2, C].
  __device__ void writeBlockSums(const Floats& first, const Floats& second, float* partialSums) const {
    __shared__ float threadSums[2][BLOCK_SIZE * LANES];
    FOR_EACH_LANE {
      threadSums[0][threadIdx.x * LANES + lane] = first[lane];
      threadSums[1][threadIdx.x * LANES + lane] = second[lane];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * channels; i += BLOCK_SIZE) {
      const float* sums = i < channels ? threadSums[0] + i : threadSums[1] + i - channels;
      float total = 0;
      for (int row = 0; row < rowsPerBlock; row++) total += sums[row * channels];
      partialSums[blockIdx.x * 2 * channels + i] = total;
    }
  }
};

// Each block adds up eight channels of `partialSums` [partCount, 2, C], and one thread per channel then calls
// `callback(channel, firstSum, secondSum)`.
template <typename Callback>
__device__ void reducePartialSums(const float* partialSums, int partCount, int channels, Callback callback) {
  __shared__ float sliceSums[2][BLOCK_SIZE];
  const int channel = blockIdx.x * LANES + threadIdx.x % LANES;
  float first = 0, second = 0;
#pragma unroll 4
  for (int part = threadIdx.x / LANES; part < partCount; part += BLOCK_SIZE / LANES) {
    first += partialSums[2 * part * channels + channel];
    second += partialSums[(2 * part + 1) * channels + channel];
  }
  sliceSums[0][threadIdx.x] = first, sliceSums[1][threadIdx.x] = second;
  __syncthreads();
  if (threadIdx.x >= LANES) return;
  double totals[2] = {};
  for (int i = threadIdx.x; i < BLOCK_SIZE; i += LANES) totals[0] += sliceSums[0][i], totals[1] += sliceSums[1][i];
  callback(channel, totals[0], totals[1]);
}

// The rows of the statistics [4, C] that batch norm saves for its backward pass.
enum { SCALE, SHIFT, MEAN, INVERSE_STD };

// output = clamp(input · scale + shift + residual). `scales`, `shifts` and `residual` may be null.
KERNEL applyAffine(const Packed* __restrict__ input, const float* scales, const float* shifts,
                   const Packed* __restrict__ residual, Packed* __restrict__ output, int rowCount, int channels,
                   float lowerBound, float upperBound) {
  const RowWalker rows{rowCount, channels};
  const Clamp clamp{lowerBound, upperBound};
  const Floats scale = rows.loadChannels(scales, 0, 1), shift = rows.loadChannels(shifts, 0);
  rows.forEach([&](unsigned index) {
    Floats y = unpack(input[index]);
    const Floats addend = unpack(residual ? residual[index] : Packed{});
    FOR_EACH_LANE y[lane] = clamp.apply(fmaf(y[lane], scale[lane], shift[lane]) + addend[lane]);
    output[index] = pack(y);
  });
}

// Sums x − center and its square. The center is the first row, which keeps the squares small whatever the mean is.
KERNEL sumMoments(const Packed* __restrict__ input, float* partialSums, int rowCount, int channels) {
  const RowWalker rows{rowCount, channels};
  const Floats center = unpack(input[rows.column]);
  Floats sum = {}, squareSum = {};
  rows.forEach([&](unsigned index) {
    const Floats x = unpack(input[index]);
    FOR_EACH_LANE {
      const float offset = x[lane] - center[lane];
      sum[lane] += offset, squareSum[lane] += offset * offset;
    }
  });
  rows.writeBlockSums(sum, squareSum, partialSums);
}

// Converts the result of sumMoments to the saved statistics, and updates the running statistics.
KERNEL computeStatistics(const float* partialSums, const unsigned short* input, const float* weight, const float* bias,
                         float* runningMean, float* runningVariance, float* statistics, int partCount, int rowCount,
                         int channels, float momentum, float epsilon) {
  reducePartialSums(partialSums, partCount, channels, [&](int c, double sum, double squareSum) {
    const double offset = sum / rowCount, difference = squareSum / rowCount - offset * offset;
    const float variance = difference < 0 ? 0 : difference;
    const float mean = __uint_as_float(unsigned(input[c]) << 16) + offset;
    const float inverseStd = 1 / sqrtf(variance + epsilon), scale = weight[c] * inverseStd;
    statistics[SCALE * channels + c] = scale;
    statistics[SHIFT * channels + c] = bias[c] - mean * scale;
    statistics[MEAN * channels + c] = mean;
    statistics[INVERSE_STD * channels + c] = inverseStd;
    runningMean[c] += momentum * (mean - runningMean[c]);
    runningVariance[c] += momentum * (variance * rowCount / (rowCount - 1) - runningVariance[c]);
  });
}

// Sums g and g · (x − mean), where g is the gradient after the clamp's mask. The mask is recomputed from x or, after a
// residual addition, read from `output`, and then g is also stored in `maskedGradient`.
KERNEL sumGradients(const Packed* __restrict__ gradient, const Packed* __restrict__ input, const float* statistics,
                    const Packed* __restrict__ output, Packed* __restrict__ maskedGradient, float* partialSums,
                    int rowCount, int channels, float lowerBound, float upperBound) {
  const RowWalker rows{rowCount, channels};
  const Clamp clamp{lowerBound, upperBound};
  const Floats scale = rows.loadChannels(statistics, SCALE), shift = rows.loadChannels(statistics, SHIFT);
  const Floats mean = rows.loadChannels(statistics, MEAN);
  Floats sum = {}, productSum = {};
  rows.forEach([&](unsigned index) {
    Floats g = unpack(gradient[index]);
    const Floats x = unpack(input[index]), y = unpack(output ? output[index] : Packed{});
    FOR_EACH_LANE {
      g[lane] = clamp.maskGradient(output ? y[lane] : fmaf(x[lane], scale[lane], shift[lane]), g[lane]);
      sum[lane] += g[lane], productSum[lane] += g[lane] * (x[lane] - mean[lane]);
    }
    if (output) maskedGradient[index] = pack(g);
  });
  rows.writeBlockSums(sum, productSum, partialSums);
}

// Converts the result of sumGradients to the gradients of the norm's weight and bias.
KERNEL computeParameterGradients(const float* partialSums, const float* statistics, float* weightGradient,
                                 float* biasGradient, int partCount, int channels) {
  reducePartialSums(partialSums, partCount, channels, [&](int c, double sum, double productSum) {
    weightGradient[c] = productSum * statistics[INVERSE_STD * channels + c];
    biasGradient[c] = sum;
  });
}

// dx = scale · (g − (biasGradient + (x − mean) · inverseStd · weightGradient) / rowCount).
KERNEL computeInputGradient(const Packed* __restrict__ gradient, const Packed* __restrict__ input,
                            const float* statistics, const float* weightGradient, const float* biasGradient,
                            Packed* __restrict__ inputGradient, int rowCount, int channels, float lowerBound,
                            float upperBound) {
  const RowWalker rows{rowCount, channels};
  const Clamp clamp{lowerBound, upperBound};
  const Floats scale = rows.loadChannels(statistics, SCALE), shift = rows.loadChannels(statistics, SHIFT);
  const Floats mean = rows.loadChannels(statistics, MEAN), inverseStd = rows.loadChannels(statistics, INVERSE_STD);
  Floats slope = rows.loadChannels(weightGradient, 0), intercept = rows.loadChannels(biasGradient, 0);
  const float inverseCount = 1.0f / rowCount;
  FOR_EACH_LANE {
    slope[lane] *= inverseStd[lane] * inverseCount;
    intercept[lane] = intercept[lane] * inverseCount - slope[lane] * mean[lane];
  }
  rows.forEach([&](unsigned index) {
    Floats g = unpack(gradient[index]);
    const Floats x = unpack(input[index]);
    FOR_EACH_LANE {
      const float masked = clamp.maskGradient(fmaf(x[lane], scale[lane], shift[lane]), g[lane]);
      g[lane] = scale[lane] * (masked - fmaf(x[lane], slope[lane], intercept[lane]));
    }
    inputGradient[index] = pack(g);
  });
}

// For each of eight maxima, its tap, which is its index within the window.
struct alignas(8) Taps {
  unsigned words[LANES / 4];
  __device__ unsigned get(int lane) const { return words[lane / 4] >> lane % 4 * 8 & 0xff; }
};

// One spatial axis of a pooling layer. The "target" is the tensor that the kernel writes, and the "source" the other.
struct PoolAxis {
  int targetSize, sourceSize, kernel, stride, frontPadding;
};

#define POOL_AXIS_PARAMETERS(x) int x##Target, int x##Source, int x##Kernel, int x##Stride, int x##Padding
#define POOL_AXIS(x) PoolAxis{x##Target, x##Source, x##Kernel, x##Stride, x##Padding}

// Calls `callback(sourceIndex, tap)` for each source vector that shares a window with the target vector at `index`.
template <bool IS_FORWARD, typename Callback>
__device__ void forEachConnection(unsigned index, int columnCount, const PoolAxis (&axes)[3], Callback callback) {
  const unsigned column = index % columnCount;
  unsigned sample = index / columnCount;
  // Along each axis, the source position p is connected for p in [begin, end), by the tap tapOffset + p · tapStep.
  int begin[3], end[3], tapOffset[3], tapStep[3];
#pragma unroll
  for (int i = 2; i >= 0; i--) {
    const PoolAxis axis = axes[i];
    const int position = sample % axis.targetSize;
    sample /= axis.targetSize;
    if (IS_FORWARD) {
      const int first = position * axis.stride - axis.frontPadding;
      begin[i] = max(first, 0), end[i] = min(first + axis.kernel, axis.sourceSize);
      tapOffset[i] = -first, tapStep[i] = 1;
    } else {
      const int padded = position + axis.frontPadding;
      begin[i] = max(padded - axis.kernel + axis.stride, 0) / axis.stride;
      end[i] = min(padded / axis.stride + 1, axis.sourceSize);
      tapOffset[i] = padded, tapStep[i] = -axis.stride;
    }
  }
  for (int t = begin[0]; t < end[0]; t++) {
    for (int y = begin[1]; y < end[1]; y++) {
      const unsigned line = ((sample * axes[0].sourceSize + t) * axes[1].sourceSize + y) * axes[2].sourceSize;
      const int lineTap = (tapOffset[0] + t * tapStep[0]) * axes[1].kernel + tapOffset[1] + y * tapStep[1];
      for (int x = begin[2]; x < end[2]; x++) {
        callback((line + x) * columnCount + column, lineTap * axes[2].kernel + tapOffset[2] + x * tapStep[2]);
      }
    }
  }
}

// As in libtorch, ties select the first value, and NaN is greater than every number.
KERNEL maxPoolForward(const Packed* __restrict__ input, Packed* __restrict__ output, Taps* __restrict__ taps,
                      int vectorCount, int channels, POOL_AXIS_PARAMETERS(t), POOL_AXIS_PARAMETERS(y),
                      POOL_AXIS_PARAMETERS(x)) {
  const unsigned index = blockIdx.x * BLOCK_SIZE + threadIdx.x;
  if (index >= unsigned(vectorCount)) return;
  const PoolAxis axes[] = {POOL_AXIS(t), POOL_AXIS(y), POOL_AXIS(x)};
  Floats maximum = {};
  unsigned maximumTap[LANES] = {};
  bool isFirst = true;
  forEachConnection<true>(index, channels / LANES, axes, [&](unsigned sourceIndex, unsigned tap) {
    const Floats x = unpack(input[sourceIndex]);
    FOR_EACH_LANE {
      const bool isGreater = isFirst | (x[lane] > maximum[lane]) | (x[lane] != x[lane]);
      maximum[lane] = isGreater ? x[lane] : maximum[lane];
      maximumTap[lane] = isGreater ? tap : maximumTap[lane];
    }
    isFirst = false;
  });
  Taps packedTaps = {};
  FOR_EACH_LANE packedTaps.words[lane / 4] |= maximumTap[lane] << lane % 4 * 8;
  output[index] = pack(maximum), taps[index] = packedTaps;
}

// Each input vector gathers the gradients of the windows that selected it.
KERNEL maxPoolBackward(const Packed* __restrict__ gradient, Packed* __restrict__ inputGradient,
                       const Taps* __restrict__ taps, int vectorCount, int channels, POOL_AXIS_PARAMETERS(t),
                       POOL_AXIS_PARAMETERS(y), POOL_AXIS_PARAMETERS(x)) {
  const unsigned index = blockIdx.x * BLOCK_SIZE + threadIdx.x;
  if (index >= unsigned(vectorCount)) return;
  const PoolAxis axes[] = {POOL_AXIS(t), POOL_AXIS(y), POOL_AXIS(x)};
  Floats sum = {};
  forEachConnection<false>(index, channels / LANES, axes, [&](unsigned sourceIndex, unsigned tap) {
    const Taps selected = taps[sourceIndex];
    const Floats g = unpack(gradient[sourceIndex]);
    FOR_EACH_LANE sum[lane] += selected.get(lane) == tap ? g[lane] : 0;
  });
  inputGradient[index] = pack(sum);
}
