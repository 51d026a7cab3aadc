// float32 training of a chain of 1×1 and depthwise 3×3 convolutions that are each followed by batch norm and a clamp,
// such as a MobileNet block. These layers do little arithmetic for each byte, so passes over memory set their speed.
//
// Only the convolutions' outputs are stored. A convolution applies the previous norm and clamp as it reads, and sums
// its own norm's moments as it writes. Its backward pass does the same for gradients, and also computes the weight's.
#include <ATen/ops/empty_like.h>

#include "chain-depthwise.h"
#include "chain-pointwise.h"

namespace {

// Returns [4, C] statistics or coefficients that leave a tensor unchanged: a row of ones, and three rows of zeros.
Tensor createIdentityRows(int64_t channels) {
  Tensor rows = at::empty({4, channels}, at::kFloat);
  std::fill_n(std::fill_n(rows.data_ptr<float>(), channels, 1), 3 * channels, 0);
  return rows;
}

Tensor allocateOutput(const Tensor& x, const Tensor& weight, int64_t stride) {
  auto shape = x.sizes().vec();
  shape[1] = weight.size(0);
  for (int64_t axis : {x.dim() - 2, x.dim() - 1}) shape[axis] = ceilDiv(shape[axis], stride);
  return at::empty(shape, x.options(), getChannelsLastFormat(x.dim()));
}

NormalizedInput createNormalizedInput(const Tensor& x, const SavedStatistics& saved, Clamp clamp) {
  TORCH_CHECK(saved.channels == x.size(1), "expected statistics for each channel");
  return {x.data_ptr<float>(), saved.scale, saved.shift, saved.mean, saved.channels, clamp};
}

// Calls `callback` with the convolution that the shape of `weight` implies. The frames of a clip count as images.
void dispatchConv(const Tensor& x, const Tensor& weight, int64_t stride, bool isForward, auto callback) {
  const int64_t channels = x.size(1), height = x.size(-2), width = x.size(-1), rowCount = x.numel() / channels;
  const bool isDepthwise = weight.size(1) == 1 && weight.size(0) == channels && weight.numel() == channels * TAP_COUNT;
  const bool isPointwise = weight.size(1) == channels && weight.numel() == weight.size(0) * channels;
  TORCH_CHECK(x.dim() >= 4 && rowCount > 0 && channels % 8 == 0 && weight.size(0) % 8 == 0 && weight.is_contiguous() &&
                  (stride == 1 ? isDepthwise || isPointwise : isDepthwise && stride == 2),
              "expected a 1×1 or depthwise 3×3 convolution of images, with multiples of 8 channels");
  const int64_t imageCount = rowCount / height / width;
  if (isPointwise) callback(PointwiseConv(weight, rowCount, isForward));
  else if (stride == 1) callback(DepthwiseConv<1>(weight, imageCount, height, width, isForward));
  else callback(DepthwiseConv<2>(weight, imageCount, height, width, isForward));
}

int64_t countParts(const auto& conv) { return std::min<int64_t>(at::get_num_threads(), conv.unitCount); }

// Calls `callback(part, begin, end, sums)` for each thread's range of units, and returns the total of the sums.
ChannelSums sumOverParts(const auto& conv, int64_t channels, auto callback) {
  const int64_t partCount = countParts(conv);
  std::vector<PartialSums> partialSums(partCount, PartialSums(channels));
  parallelFor(partCount, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; part++) {
      callback(part, conv.unitCount * part / partCount, conv.unitCount * (part + 1) / partCount, partialSums[part]);
    }
  });
  ChannelSums sums(2 * channels);
  for (const PartialSums& part : partialSums) part.addTo(sums);
  return sums;
}

// Returns the convolution's output and its norm's saved statistics. `input` is the previous convolution's output, with
// its statistics and clamp, or without statistics the chain's input.
std::tuple<Tensor, Tensor> chainForward(const Tensor& input, const OptionalTensor& inputStatistics, double lowerBound,
                                        double upperBound, const Tensor& weight, int64_t stride, const Tensor& gamma,
                                        const Tensor& beta, const Tensor& runningMean, const Tensor& runningVariance,
                                        double momentum, double epsilon) {
  const Tensor x = toChannelsLast(input), y = allocateOutput(x, weight, stride);
  const SavedStatistics saved(inputStatistics ? *inputStatistics : createIdentityRows(x.size(1)));
  const NormalizedInput normalized = createNormalizedInput(x, saved, Clamp(lowerBound, upperBound));
  const int64_t channels = y.size(1);
  // Subtracting the running mean keeps the sum of squares small.
  const float* center = getChannelData(runningMean, channels);
  ChannelSums sums;
  dispatchConv(x, weight, stride, true, [&](const auto& conv) {
    sums = sumOverParts(conv, channels, [&](int64_t, int64_t begin, int64_t end, PartialSums& partialSums) {
      conv.forward(begin, end, normalized, y.data_ptr<float>(), center, partialSums);
    });
  });
  const BatchNorm norm{gamma, beta, runningMean, runningVariance, momentum, epsilon};
  return {y, norm.computeStatistics(sums, center, y.numel() / channels).tensor};
}

// `gradient` is that of the norm's output, with `coefficients` from the next convolution's backward pass, or without
// them that of the convolution's `output`. Returns the same two for the input, and the gradients of the convolution's
// weight and of the previous norm's weight and bias.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> chainBackward(const Tensor& input,
                                                                 const OptionalTensor& inputStatistics,
                                                                 double lowerBound, double upperBound,
                                                                 const Tensor& weight, int64_t stride,
                                                                 const Tensor& output, const Tensor& gradient,
                                                                 const OptionalTensor& coefficients) {
  TORCH_CHECK(gradient.sizes() == output.sizes(), "the gradient must have the output's shape");
  const Tensor x = toChannelsLast(input), g = toChannelsLast(gradient), y = coefficients ? toChannelsLast(output) : g;
  const int64_t channels = x.size(1), outputChannels = y.size(1);
  const SavedStatistics saved(inputStatistics ? *inputStatistics : createIdentityRows(channels));
  const NormalizedInput normalized = createNormalizedInput(x, saved, Clamp(lowerBound, upperBound));
  const Tensor coefficientRows = coefficients ? *coefficients : createIdentityRows(outputChannels);
  const OutputGradient outputGradient{g.data_ptr<float>(), y.data_ptr<float>(),
                                      getChannelData(coefficientRows, 4 * outputChannels), outputChannels};
  const Tensor inputGradient = at::empty_like(x), weightGradient = at::empty_like(weight).zero_();
  ChannelSums sums;
  dispatchConv(x, weight, stride, false, [&](const auto& conv) {
    std::vector<std::optional<ScratchRows>> partialGradients(countParts(conv));
    sums = sumOverParts(conv, channels, [&](int64_t part, int64_t begin, int64_t end, PartialSums& partialSums) {
      const ScratchRows& rows = partialGradients[part].emplace(conv.weightRowCount, conv.weightColumnCount);
      conv.backward(begin, end, normalized, outputGradient, inputGradient.data_ptr<float>(), rows, partialSums);
    });
    parallelFor(conv.weightRowCount, [&](int64_t begin, int64_t end) {
      for (const auto& rows : partialGradients) {
        conv.addWeightGradient(*rows, weightGradient.data_ptr<float>(), begin, end);
      }
    });
  });

  const NormGradients norm(sums, saved, x.numel() / channels);
  const Tensor inputCoefficients = at::empty({4, channels}, at::kFloat);
  float* next = inputCoefficients.data_ptr<float>();
  const float* rows[] = {saved.scale, saved.mean, norm.inputCoefficient.data(), norm.constantTerm.data()};
  for (const float* row : rows) next = std::copy_n(row, channels, next);
  return {inputGradient, inputCoefficients, weightGradient, norm.weight, norm.bias};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lissom, library) {
  library.def("chain_forward", dispatchCpu(chainForward));
  library.def("chain_backward", dispatchCpu(chainBackward));
}
