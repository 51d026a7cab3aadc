// The per-channel arithmetic of batch norm in training mode, which follows each pass that sums over the batch.
#pragma once
#include <ATen/ops/empty.h>

#include <algorithm>

#include "simd.h"

namespace {

// Two sums for each channel, [2, C].
using ChannelSums = std::vector<double>;

// Adds up `partialSums` [blocks, 2, width] in double precision. `width` is a multiple of `channels`.
inline ChannelSums addPartialSums(const std::vector<float>& partialSums, int64_t channels, int64_t width) {
  ChannelSums sums(2 * channels);
  for (size_t i = 0; i < partialSums.size(); i += channels) {
    double* totals = &sums[i / width % 2 * channels];
    for (int64_t c = 0; c < channels; c++) totals[c] += partialSums[i + c];
  }
  return sums;
}

// The rows of the [4, C] tensor that the forward pass saves for the backward pass. The output is x·scale + shift.
struct SavedStatistics {
  Tensor tensor;
  int64_t channels;
  float *scale, *shift, *mean, *inverseStd;

  explicit SavedStatistics(const Tensor& rows)
      : tensor(rows),
        channels(rows.size(1)),
        scale(getChannelData(rows, 4 * channels)),
        shift(scale + channels),
        mean(shift + channels),
        inverseStd(mean + channels) {}
};

struct BatchNorm {
  Tensor weight, bias, runningMean, runningVariance;
  double momentum, epsilon;

  // `sums` holds Σ (x − center) and Σ (x − center)² over `count` values. This also updates the running statistics.
  SavedStatistics computeStatistics(const ChannelSums& sums, const float* center, int64_t count) const {
    TORCH_CHECK(count > 1, "batch norm needs more than one value for each channel");
    const int64_t channels = sums.size() / 2;
    const SavedStatistics saved(at::empty({4, channels}, at::kFloat));
    float *gamma = getChannelData(weight, channels), *beta = getChannelData(bias, channels);
    float *means = getChannelData(runningMean, channels), *variances = getChannelData(runningVariance, channels);
    for (int64_t c = 0; c < channels; c++) {
      const double offset = sums[c] / count;
      const double variance = std::max(sums[channels + c] / count - offset * offset, 0.0);
      saved.mean[c] = center[c] + offset;
      saved.inverseStd[c] = 1 / std::sqrt(variance + epsilon);
      saved.scale[c] = gamma[c] * saved.inverseStd[c];
      saved.shift[c] = beta[c] - saved.mean[c] * saved.scale[c];
      means[c] += momentum * (saved.mean[c] - means[c]);
      variances[c] += momentum * (variance * count / (count - 1) - variances[c]);
    }
    return saved;
  }
};

// The parameters' gradients, and the coefficients of dx = g·scale + (x − mean)·inputCoefficient + constantTerm.
struct NormGradients {
  Tensor weight, bias;
  std::vector<float> inputCoefficient, constantTerm;

  // `sums` holds Σ g and Σ g·(x − mean) over `count` values, where g is the gradient of the norm's output.
  NormGradients(const ChannelSums& sums, const SavedStatistics& saved, int64_t count)
      : weight(at::empty({saved.channels}, at::kFloat)),
        bias(at::empty({saved.channels}, at::kFloat)),
        inputCoefficient(saved.channels),
        constantTerm(saved.channels) {
    float *dGamma = weight.data_ptr<float>(), *dBeta = bias.data_ptr<float>();
    for (int64_t c = 0; c < saved.channels; c++) {
      dBeta[c] = sums[c];
      dGamma[c] = sums[saved.channels + c] * saved.inverseStd[c];
      inputCoefficient[c] = -saved.scale[c] * saved.inverseStd[c] * dGamma[c] / count;
      constantTerm[c] = -saved.scale[c] * dBeta[c] / count;
    }
  }
};

}  // namespace
