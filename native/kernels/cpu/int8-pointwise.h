// An int8 1×1 convolution for inference, fused with the quantization of its input to uint8.
#pragma once

#include "gemm.h"

namespace {

// Computes values · scale + shift, with one scale and one shift per channel.
struct ChannelAffine {
  const float *scale, *shift;

  ChannelAffine(const Tensor& scales, const Tensor& shifts, int64_t channels)
      : scale(getChannelData(scales, channels)), shift(getChannelData(shifts, channels)) {}
  FloatVector apply(const FloatVector& values, int64_t c) const { return values * load(scale + c) + load(shift + c); }
};

// Rounds to uint8, saturating at 0 and 255.
inline void storeDowncast(uint8_t* destination, const FloatVector& values) {
  writeUnaligned(destination, _mm512_cvtusepi32_epi8(_mm512_cvtps_epu32(_mm512_max_ps(values, FloatVector{}))));
}

// `x` and `y` have one row per pixel. `x` is bfloat16 if there is an `inputQuantization`, and uint8 otherwise.
template <typename Output>
struct Int8GemmArguments {
  const void* x;
  std::optional<ChannelAffine> inputQuantization;
  const int8_t* weights;
  ChannelAffine outputAffine;
  Output* y;
  int64_t inputChannels, outputChannels;
  bool accumulates, relu;
};

template <typename Output>
[[gnu::flatten]] void multiplyInt8(const Int8GemmArguments<Output>& arguments, int64_t begin, int64_t end) {
  const auto [x, inputQuantization, weights, outputAffine, y, inputChannels, outputChannels, accumulates, relu] =
      arguments;
  std::vector<uint8_t> quantizedBuffer(inputQuantization ? ROW_BLOCK_SIZE * inputChannels : 0);
  alignas(64) int32_t accumulators[ROW_BLOCK_SIZE][PANEL_WIDTH];
  for (int64_t start = begin; start < end; start += ROW_BLOCK_SIZE) {
    const int64_t rows = std::min(ROW_BLOCK_SIZE, end - start);
    uint8_t* const quantized = quantizedBuffer.data();
    for (int64_t i = 0; inputQuantization && i < rows * inputChannels; i += inputChannels) {
      const auto source = static_cast<const BFloat16*>(x) + start * inputChannels + i;
      for (int64_t c = 0; c < inputChannels; c += LANES) {
        __builtin_prefetch(source + c + ROW_BLOCK_SIZE * inputChannels, 0, 2);
        storeDowncast(quantized + i + c, inputQuantization->apply(loadBfloat16(source + c), c));
      }
    }
    const uint8_t* left = inputQuantization ? quantized : static_cast<const uint8_t*>(x) + start * inputChannels;
    for (int64_t panel = 0; panel < outputChannels; panel += PANEL_WIDTH) {
      const int64_t columns = std::min(PANEL_WIDTH, outputChannels - panel);
      at::native::cpublas::brgemm(rows, columns, inputChannels, inputChannels, PANEL_WIDTH, PANEL_WIDTH, false, left,
                                  weights + panel * inputChannels, accumulators[0]);
      for (int64_t row = 0; row < rows; row++) {
        Output* destination = y + (start + row) * outputChannels + panel;
        for (int64_t c = 0; c < columns; c += LANES) {
          __builtin_prefetch(destination + c + ROW_BLOCK_SIZE * outputChannels, 0, 2);
          FloatVector sum =
              outputAffine.apply(_mm512_cvtepi32_ps(readUnaligned<__m512i>(&accumulators[row][c])), panel + c);
          if constexpr (std::is_same_v<Output, BFloat16>) sum = accumulates ? sum + loadBfloat16(destination + c) : sum;
          storeDowncast(destination + c, applyOptionalRelu(sum, relu));
        }
      }
    }
  }
}

// `weights` is [panels, inputChannels / 4, PANEL_WIDTH, 4]. If there is a `residual`, the result overwrites it.
Tensor convolveInt8Pointwise(const Tensor& input, const OptionalTensor& inputScale, const OptionalTensor& inputShift,
                             const Tensor& weights, const Tensor& scale, const Tensor& shift,
                             const OptionalTensor& residual, bool relu, bool toUint8) {
  const int64_t inputChannels = input.size(1);
  const int64_t outputChannels = scale.numel();
  const auto shape = replaceChannelCount(input, outputChannels);
  const Tensor x = toChannelsLast(input);
  const auto type = toUint8 ? at::kByte : at::kBFloat16;
  const Tensor y = residual ? toChannelsLast(*residual) : at::empty(shape, type, getChannelsLastFormat(x.dim()));
  TORCH_CHECK(inputChannels % LANES == 0 && outputChannels % LANES == 0 && y.sizes() == shape &&
                  weights.is_contiguous() &&
                  weights.numel() == ceilDiv(outputChannels, PANEL_WIDTH) * PANEL_WIDTH * inputChannels,
              "the packed weights do not match the input and output channels");
  auto runGemm = [&]<typename Output>(Output* destination) {
    const Int8GemmArguments<Output> arguments{
        inputScale ? static_cast<void*>(x.data_ptr<BFloat16>()) : x.data_ptr<uint8_t>(),
        inputScale ? std::optional(ChannelAffine(*inputScale, inputShift.value(), inputChannels)) : std::nullopt,
        weights.data_ptr<int8_t>(),
        ChannelAffine(scale, shift, outputChannels),
        destination,
        inputChannels,
        outputChannels,
        residual.has_value(),
        relu};
    parallelForRowBlocks(x.numel() / inputChannels,
                         [&](int64_t begin, int64_t end) { multiplyInt8(arguments, begin, end); });
  };
  toUint8 ? runGemm(y.data_ptr<uint8_t>()) : runGemm(y.data_ptr<BFloat16>());
  return y;
}

}  // namespace
