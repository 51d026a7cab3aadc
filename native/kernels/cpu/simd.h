// Shared by the fused CPU kernels: SIMD vectors of floats, stored as float32 or bfloat16, and a parallel loop.
#pragma once
#include <ATen/core/Tensor.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include <cmath>
#include <cstring>

namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// The build targets this CPU's instruction set. A vector is one register, because GCC scalarizes wider comparisons.
#if defined(__AVX512F__)
constexpr int64_t VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr int64_t VECTOR_BYTES = 32;
#else
constexpr int64_t VECTOR_BYTES = 16;
#endif
constexpr int64_t LANES = VECTOR_BYTES / sizeof(float);

template <typename T, int64_t N = LANES>
struct VectorType {
  typedef T Vector __attribute__((vector_size(sizeof(T) * N)));
};
template <typename T, int64_t N = LANES>
using Vector = typename VectorType<T, N>::Vector;
using FloatVector = Vector<float>;
using Uint32Vector = Vector<uint32_t>;

template <typename V>
V readUnaligned(const void* source) {
  V values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

template <typename V>
void writeUnaligned(void* destination, const V& values) {
  std::memcpy(destination, &values, sizeof values);
}

inline FloatVector load(const float* source) { return readUnaligned<FloatVector>(source); }

inline FloatVector load(const at::BFloat16* source) {
  return (FloatVector)(__builtin_convertvector(readUnaligned<Vector<uint16_t>>(source), Uint32Vector) << 16);
}

inline void store(float* destination, const FloatVector& values) { writeUnaligned(destination, values); }

// Rounds each float to the nearest bfloat16, with ties to even. The result is in the low 16 bits of each lane.
template <typename W>
W roundToBfloat16(const W& floatBits) {
  return (floatBits + 0x7fff + ((floatBits >> 16) & 1)) >> 16;
}

inline void store(at::BFloat16* destination, const FloatVector& values) {
  writeUnaligned(destination, __builtin_convertvector(roundToBfloat16((Uint32Vector)values), Vector<uint16_t>));
}

// Converts in two steps, because GCC scalarizes a direct conversion from 32 bits to 8.
template <int64_t N, typename V>
Vector<uint8_t, N> extractLowBytes(const V& values) {
  return __builtin_convertvector(__builtin_convertvector(values, Vector<uint16_t, N>), Vector<uint8_t, N>);
}

// Rounds to the nearest integer in [0, 255]. Adding 2²³ leaves a float's rounded value in its low mantissa bits.
inline void store(uint8_t* destination, const FloatVector& values) {
  FloatVector positive = values > 0 ? values : 0;
  FloatVector clamped = positive < 255 ? positive : 255;
  writeUnaligned(destination, extractLowBytes<LANES>((Uint32Vector)(clamped + 0x1p23f)));
}

// A fused activation: (0, ∞) is ReLU, (0, 6) is ReLU6 and (−∞, ∞) is none. NaN passes, so that divergence is detected.
struct Clamp {
  float lowerBound = -INFINITY, upperBound = INFINITY;

  FloatVector apply(const FloatVector& values) const {
    const FloatVector raised = lowerBound > values ? lowerBound : values;
    return upperBound < raised ? upperBound : raised;
  }

  // `values` may be the clamp's input or its output.
  FloatVector maskGradient(const FloatVector& values, const FloatVector& gradient) const {
    return values <= lowerBound || values >= upperBound ? 0 : gradient;
  }
};

inline int64_t ceilDiv(int64_t size, int64_t divisor) { return (size + divisor - 1) / divisor; }

inline at::MemoryFormat getChannelsLastFormat(int64_t rank) {
  return rank == 5 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::ChannelsLast;
}

inline Tensor toChannelsLast(const Tensor& tensor) {
  return tensor.is_contiguous(getChannelsLastFormat(tensor.dim())) ? tensor
                                                                   : tensor.movedim(1, -1).contiguous().movedim(-1, 1);
}

inline float* getChannelData(const Tensor& values, int64_t channels) {
  TORCH_CHECK(values.is_contiguous() && values.numel() == channels, "expected a value for each channel");
  return values.data_ptr<float>();
}

// Calls `callback(begin, end)` on libtorch's thread pool, for subranges of [0, count).
template <typename Callback>
void parallelFor(int64_t count, Callback callback) {
  auto trampoline = [](int64_t begin, int64_t end, void* context) { (*static_cast<Callback*>(context))(begin, end); };
  TORCH_CHECK(torch_parallel_for(0, count, 1, trampoline, &callback) == 0,
              "a worker thread failed, possibly out of memory");
}

inline auto dispatchCpu(auto* function) { return torch::dispatch(c10::DispatchKey::CPU, function); }

}  // namespace
