// The operations on rows (pixels) of float32 channels that both convolutions of conv-chain.cc share.
#pragma once

#include "float-gemm.h"
#include "norm-statistics.h"

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace {

// Channel counts are multiples of 8, so only with AVX-512 can the last vector of a row be partial.
#ifdef __AVX512F__
inline __mmask16 getLaneMask(int64_t remaining) { return remaining < LANES ? 0xff : 0xffff; }
inline FloatVector loadPartial(const float* source, int64_t remaining) {
  return _mm512_maskz_loadu_ps(getLaneMask(remaining), source);
}
inline void storePartial(float* destination, int64_t remaining, const FloatVector& values) {
  _mm512_mask_storeu_ps(destination, getLaneMask(remaining), values);
}
#else
inline FloatVector loadPartial(const float* source, int64_t) { return load(source); }
inline void storePartial(float* destination, int64_t, const FloatVector& values) { store(destination, values); }
#endif

// Sums over the rows that one thread processes, [2, C] with padding.
class PartialSums {
 public:
  explicit PartialSums(int64_t channels) : channels(channels), width(channels + LANES), sums(2 * width) {}

  void add(int64_t c, const FloatVector& first, const FloatVector& second) {
    for (int lane = 0; lane < LANES; lane++) sums[c + lane] += first[lane];
    for (int lane = 0; lane < LANES; lane++) sums[width + c + lane] += second[lane];
  }

  void addTo(ChannelSums& totals) const {
    for (int64_t i = 0; i < 2 * channels; i++) totals[i] += sums[i / channels * width + i % channels];
  }

 private:
  int64_t channels, width;
  std::vector<double> sums;
};

// A convolution's input, which is clamp(x·scale + shift) of the previous convolution's stored output x.
struct NormalizedInput {
  const float *x, *scale, *shift, *mean;
  int64_t channels;
  Clamp clamp;

  void stage(int64_t firstRow, int64_t rowCount, float* destination, int64_t stride) const {
    const auto [x, scale, shift, mean, channels, clamp] = *this;
    for (int64_t row = 0; row < rowCount; row++) {
      const float* source = x + (firstRow + row) * channels;
      for (int64_t c = 0; c < channels; c += LANES) {
        auto read = [remaining = channels - c, c](const float* values) { return loadPartial(values + c, remaining); };
        store(destination + row * stride + c, clamp.apply(read(source) * read(scale) + read(shift)));
      }
    }
  }
};

// The gradient of a convolution's output y, from the gradient g of its norm's output; see NormGradients.
struct OutputGradient {
  const float *g, *y, *coefficients;
  int64_t channels;

  void stage(int64_t firstRow, int64_t rowCount, float* destination, int64_t stride) const {
    const auto [g, y, scale, channels] = *this;
    const float *mean = scale + channels, *inputCoefficient = mean + channels;
    const float* constantTerm = inputCoefficient + channels;
    for (int64_t row = 0, i = firstRow * channels; row < rowCount; row++, i += channels) {
      for (int64_t c = 0; c < channels; c += LANES) {
        auto read = [remaining = channels - c, c](const float* values) { return loadPartial(values + c, remaining); };
        store(destination + row * stride + c,
              read(g + i) * read(scale) + (read(y + i) - read(mean)) * read(inputCoefficient) + read(constantTerm));
      }
    }
  }
};

// Accumulates Σ (y − center) and Σ (y − center)² for one vector of channels.
struct Moments {
  FloatVector center, sum{}, squareSum{};
  void add(const FloatVector& y) { sum += y - center, squareSum += (y - center) * (y - center); }
};

// Backpropagates through the clamp of a NormalizedInput for one vector of channels, and sums for NormGradients.
struct InputGradientSums {
  FloatVector scale, shift, mean, sum{}, productSum{};
  Clamp clamp;

  InputGradientSums(const NormalizedInput& input, int64_t c)
      : scale(loadPartial(input.scale + c, input.channels - c)),
        shift(loadPartial(input.shift + c, input.channels - c)),
        mean(loadPartial(input.mean + c, input.channels - c)),
        clamp(input.clamp) {}

  FloatVector normalize(const FloatVector& x) const { return clamp.apply(x * scale + shift); }

  FloatVector maskAndAdd(const FloatVector& x, const FloatVector& gradient) {
    const FloatVector g = clamp.maskGradient(x * scale + shift, gradient);
    sum += g, productSum += g * (x - mean);
    return g;
  }
};

}  // namespace
