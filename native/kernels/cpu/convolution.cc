// bfloat16 3×3 and 1×1 convolutions with stride 1, and their gradients, for CPUs with AVX-512. oneDNN computes the
// matrix products. These kernels fuse the transforms before and after them, on blocks that stay in the cache.
#if defined(__AVX512F__) && !defined(__clang__)
#include <ATen/Parallel.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <immintrin.h>

#include <array>
#include <utility>

#include "simd.h"

// Only lissom's code may be use bfloat16 instructions, so the headers below include no system or libtorch header.
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")
#include "gemm.h"
#include "int8-pointwise.h"
#include "weight-gradients.h"

namespace {

template <typename Algorithm>
[[gnu::flatten]] void packOutputChannels(const WeightView weightView, const MatrixBatch packed, int64_t begin,
                                         int64_t end) {
  for (int64_t output = begin; output < end; output += LANES) {
    for (int64_t term = 0; term < weightView.countTerms(); term += 2) {
      const float* kernelData = weightView.getKernelData(output, term);
      auto getValue = [&](int pairMember, int position) {
        return weightView.loadOutputChannels(kernelData + pairMember * weightView.inputStride +
                                             weightView.getOffset<Algorithm::KERNEL_SIZE>(position));
      };
      writePairs<Algorithm::transformKernel>(getValue, packed.at(0, term / 2, output), packed.pointStride);
    }
  }
}

// Returns the transformed weights: one matrix [term pairs, output channels] per point.
template <typename Algorithm>
Tensor packWeights(const Tensor& weight, bool reversed) {
  WeightView weightView(weight);
  if (reversed) weightView.reverse();
  const MatrixBatch packed(Algorithm::POINT_COUNT, weightView.countTerms() / 2, weightView.outputChannels);
  parallelFor(weightView.outputChannels / LANES, [&](int64_t begin, int64_t end) {
    packOutputChannels<Algorithm>(weightView, packed, begin * LANES, end * LANES);
  });
  return packed.storage;
}

// The operations that are fused after the matrix product: bias, residual and ReLU.
template <typename Algorithm>
struct Epilogue {
  const float* bias;
  std::optional<TiledTensor<Algorithm>> residual;
  bool relu;
};

template <typename Algorithm>
void writePoints(const TiledTensor<Algorithm>& x, int64_t tile, const MatrixBatch& points, int64_t row) {
  auto destination = reinterpret_cast<BFloat16*>(points.at(0, row));
  const int64_t channels = x.channels;
  const int64_t depth = 2 * points.width / channels;
  const int64_t stride = 2 * points.pointStride;
  for (int64_t frame = 0; frame < depth; frame++) {
    const auto pixels = x.template getPixels<Algorithm::INPUT_TILE_SIZE>(tile, frame - depth / 2);
    for (int64_t c = 0; c < channels; c += LANES, destination += LANES) {
      transform2d<Algorithm::transformInput>(
          [&](int position) { return loadBfloat16(pixels[position] + c); },
          [&](int point, FloatVector value) { storeDowncast(destination + point * stride, value); });
    }
  }
}

template <typename Algorithm>
void writeOutputs(const float* accumulators, int64_t stride, const Epilogue<Algorithm>& epilogue,
                  const TiledTensor<Algorithm>& y, int64_t tile, int64_t panel) {
  const auto pixels = y.template getPixels<Algorithm::OUTPUT_TILE_SIZE>(tile);
  const auto residualPixels =
      epilogue.residual ? epilogue.residual->template getPixels<Algorithm::OUTPUT_TILE_SIZE>(tile) : decltype(pixels){};
  for (int64_t c = panel, end = std::min(panel + PANEL_WIDTH, y.channels); c < end; c += LANES, accumulators += LANES) {
    const FloatVector bias = epilogue.bias ? load(epilogue.bias + c) : FloatVector{};
    transform2d<Algorithm::transformOutput>(
        [&](int point) { return load(accumulators + point * stride); },
        [&](int position, FloatVector product) {
          const FloatVector sum =
              residualPixels[0] ? product + bias + loadBfloat16(residualPixels[position] + c) : product + bias;
          storeDowncast(pixels[position] + c, applyOptionalRelu(sum, epilogue.relu));
        });
  }
}

template <typename Algorithm>
[[gnu::flatten]] void convolveTiles(const TiledTensor<Algorithm>& input, const MatrixBatch& weights,
                                    const Epilogue<Algorithm>& sharedEpilogue, const TiledTensor<Algorithm>& output,
                                    int64_t begin, int64_t end) {
  // Local copies can stay in registers, and give each thread a separate padding pixel.
  const auto x = input, y = output;
  const auto epilogue = sharedEpilogue;
  constexpr int64_t TILE_BLOCK_SIZE = 4 * ROW_BLOCK_SIZE;
  constexpr bool isPointwise = Algorithm::KERNEL_SIZE == 1;
  const int64_t pairCount = weights.rows;
  const int64_t prefetchCount = ceilDiv(TILE_BLOCK_SIZE, Algorithm::POINT_COUNT * ceilDiv(y.channels, PANEL_WIDTH));
  const MatrixBatch points(Algorithm::POINT_COUNT, isPointwise ? 0 : TILE_BLOCK_SIZE, 1, pairCount);
  const MatrixBatch accumulators(Algorithm::POINT_COUNT, TILE_BLOCK_SIZE, PANEL_WIDTH);
  for (int64_t start = begin; start < end; start += TILE_BLOCK_SIZE) {
    const int64_t rows = std::min(TILE_BLOCK_SIZE, end - start);
    for (int64_t row = 0; row < rows && !isPointwise; row++) writePoints(x, start + row, points, row);
    for (int64_t panel = 0; panel < y.channels; panel += PANEL_WIDTH) {
      for (int point = 0; point < Algorithm::POINT_COUNT; point++) {
        const void* left = isPointwise ? (void*)x.template getPixels<1>(start)[0] : points.at(point, 0);
        const int64_t next =
            start + TILE_BLOCK_SIZE + (panel / PANEL_WIDTH * Algorithm::POINT_COUNT + point) * prefetchCount;
        x.prefetch(next, prefetchCount), y.prefetch(next, prefetchCount);
        if (epilogue.residual) epilogue.residual->prefetch(next, prefetchCount);
        multiplyPanel(rows, pairCount, y.channels - panel, left, pairCount, weights.at(point, 0, panel),
                      accumulators.at(point, 0));
      }
      for (int64_t row = 0; row < rows; row++) {
        writeOutputs(accumulators.at(0, row), accumulators.pointStride, epilogue, y, start + row, panel);
      }
    }
  }
}

template <typename Algorithm>
Tensor convolve(const Tensor& input, const Tensor& packed, int64_t outputChannels, const OptionalTensor& bias,
                const OptionalTensor& residual, bool relu) {
  const TiledTensor<Algorithm> x(input);
  const TiledTensor<Algorithm> y(
      at::empty(replaceChannelCount(input, outputChannels), input.options(), getChannelsLastFormat(input.dim())));
  const MatrixBatch weights(packed);
  const bool hasMatchingTermCount =
      weights.rows * 2 == x.channels || (Algorithm::KERNEL_SIZE > 1 && weights.rows * 2 == 3 * x.channels);
  TORCH_CHECK(hasMatchingTermCount && packed.size(0) == Algorithm::POINT_COUNT &&
                  packed.size(1) == ceilDiv(outputChannels, PANEL_WIDTH),
              "the packed weights do not match the input and output channels");
  TORCH_CHECK(!residual || residual->sizes() == y.features.sizes(), "the residual must have the output's shape");
  const Epilogue<Algorithm> epilogue{bias ? getChannelData(*bias, outputChannels) : nullptr,
                                     std::optional<TiledTensor<Algorithm>>(residual), relu};
  parallelForRowBlocks(x.tileCount,
                       [&](int64_t begin, int64_t end) { convolveTiles(x, weights, epilogue, y, begin, end); });
  return y.features;
}

}  // namespace
#pragma GCC pop_options

// `could_pack` means that the CPU has AMX, whose matrix products cost less than the transforms. The trial product
// detects a oneDNN that was built without BRGEMM or is restricted to a smaller instruction set.
static bool shouldUseTiledKernels() try {
  if (!__builtin_cpu_supports("avx512bf16") || at::native::cpublas::could_pack(at::kBFloat16)) return false;
  const at::BFloat16 pair[2] = {};
  float sum;
  at::native::cpublas::brgemm(1, 1, 2, 2, 1, 1, false, pair, pair, &sum);
  return true;
} catch (const std::exception&) {
  return false;
}

TORCH_LIBRARY_FRAGMENT(lissom, library) {
  if (!shouldUseTiledKernels()) return;
  auto registerAlgorithm = [&]<typename Algorithm>(Algorithm, const std::string& name) {
    library.def((name + "_pack").c_str(), dispatchCpu(packWeights<Algorithm>));
    library.def((name + "_convolve").c_str(), dispatchCpu(convolve<Algorithm>));
    library.def((name + "_weight_gradients").c_str(), dispatchCpu(computeWeightGradients<Algorithm>));
  };
  registerAlgorithm(Winograd{}, "winograd");
  registerAlgorithm(Pointwise{}, "pointwise");
  library.def("pointwise_integers", dispatchCpu(convolveInt8Pointwise));
}
#endif
