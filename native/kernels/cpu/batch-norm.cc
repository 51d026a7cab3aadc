// Batch norm fused with a residual addition and an activation, for CPUs. libtorch makes one pass over memory for each.
//
// Inputs are channels-last float32 or bfloat16, with a multiple of 16 elements; weights and statistics are float32. A
// row holds the channels of the smallest number of pixels that fills whole vectors, such as two pixels of 8 channels,
// so per-channel values are repeated to the `width` of a row.
#include <ATen/ops/empty_like.h>

#include <numeric>

#include "norm-statistics.h"

namespace {

// A range of consecutive rows, which is the unit of work for a thread.
template <typename T>
struct Block {
  int64_t index, begin, end, width;

  // Calls `callback(i, c)` for each vector, with its index in the tensor and its index in the row.
  void forEachVector(auto callback) const {
    for (int64_t row = begin, rowEnd = end, rowWidth = width; row < rowEnd; row += rowWidth) {
      for (int64_t c = 0; c < rowWidth; c += LANES) callback(row + c, c);
    }
  }

  static T* getData(const Tensor& tensor) { return tensor.defined() ? tensor.data_ptr<T>() : nullptr; }
};

// x·scale + shift.
struct Affine {
  const float *scale, *shift;
  FloatVector apply(const FloatVector& x, int64_t c) const { return x * load(scale + c) + load(shift + c); }
};

// Divides a tensor into blocks by size only, so that no sum depends on the thread count.
class BlockPartition {
 public:
  const Tensor x;
  const int64_t channels, width, blockSize, blockCount;

  explicit BlockPartition(const Tensor& input)
      : x(toChannelsLast(input)),
        channels(x.size(1)),
        width(std::lcm(channels, LANES)),
        blockSize(width * std::max<int64_t>(32, 32768 / width)),
        blockCount(ceilDiv(x.numel(), blockSize)) {
    TORCH_CHECK(x.numel() % LANES == 0, "the number of elements must be a multiple of ", LANES);
  }

  // Returns `operand` in the layout of x, or an undefined tensor if there is none.
  Tensor matchLayout(const OptionalTensor& operand) const {
    TORCH_CHECK(!operand || operand->sizes() == x.sizes(), "every operand must have the input's shape");
    return operand ? toChannelsLast(*operand) : Tensor();
  }

  // Repeats per-channel `values` to the width of a row. The pointer is valid for the lifetime of this object.
  const float* repeatToRowWidth(const auto* values) {
    auto& row = repeatedRows.emplace_back(width);
    for (int64_t c = 0; c < width; c += channels) std::copy_n(values, channels, &row[c]);
    return row.data();
  }

  Affine createAffine(const float* scale, const float* shift) {
    return {repeatToRowWidth(scale), repeatToRowWidth(shift)};
  }

  // Calls `callback(block)` for every block, in parallel.
  void forEach(auto callback) const {
    parallelFor(blockCount, [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; index++) {
        const int64_t begin = index * blockSize, end = std::min(begin + blockSize, x.numel());
        if (x.scalar_type() == at::kBFloat16) callback(Block<at::BFloat16>{index, begin, end, width});
        else callback(Block<float>{index, begin, end, width});
      }
    });
  }

  // Returns Σ g and Σ g·(x − center). `createReader(block)` returns the function (i, c, x) → g.
  ChannelSums computeSums(const float* center, auto createReader) const {
    std::vector<float> partialSums(blockCount * 2 * width);
    forEach([&](auto block) {
      float *sums = &partialSums[block.index * 2 * width], *productSums = sums + width;
      block.forEachVector([=, input = block.getData(x), read = createReader(block)](int64_t i, int64_t c) {
        const FloatVector values = load(input + i), g = read(i, c, values);
        store(sums + c, load(sums + c) + g);
        store(productSums + c, load(productSums + c) + g * (values - load(center + c)));
      });
    });
    return addPartialSums(partialSums, channels, width);
  }

  // Returns clamp(affine(x) + residual), in the dtype of x or rounded to uint8.
  Tensor applyAffine(Affine affine, const OptionalTensor& optionalResidual, Clamp clamp, bool toUint8 = false) const {
    const Tensor residual = matchLayout(optionalResidual), y = at::empty_like(x, toUint8 ? at::kByte : x.scalar_type());
    forEach([&](auto block) {
      auto writeTo = [&](auto* output) {
        block.forEachVector([=, input = block.getData(x), addend = block.getData(residual)](int64_t i, int64_t c) {
          const FloatVector values = affine.apply(load(input + i), c);
          store(output + i, clamp.apply(addend ? values + load(addend + i) : values));
        });
      };
      if (toUint8) writeTo(y.data_ptr<uint8_t>());
      else writeTo(block.getData(y));
    });
    return y;
  }

 private:
  std::vector<std::vector<float>> repeatedRows;
};

Tensor applyAffine(const Tensor& x, const Tensor& scale, const Tensor& shift, const OptionalTensor& residual,
                   double lowerBound, double upperBound, bool toUint8) {
  BlockPartition blocks(x);
  const Affine affine = blocks.createAffine(getChannelData(scale, x.size(1)), getChannelData(shift, x.size(1)));
  return blocks.applyAffine(affine, residual, Clamp(lowerBound, upperBound), toUint8);
}

// Returns the output and the saved statistics.
std::tuple<Tensor, Tensor> batchNormForward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                            const Tensor& runningMean, const Tensor& runningVariance, double momentum,
                                            double epsilon, const OptionalTensor& residual, double lowerBound,
                                            double upperBound) {
  BlockPartition blocks(x);
  // Subtracting the first pixel keeps the sum of squares small, however far the mean is from 0.
  const float* center = x.scalar_type() == at::kFloat ? blocks.repeatToRowWidth(blocks.x.data_ptr<float>())
                                                      : blocks.repeatToRowWidth(blocks.x.data_ptr<at::BFloat16>());
  const ChannelSums sums = blocks.computeSums(center, [=](auto) {
    return [=](int64_t, int64_t c, const FloatVector& values) { return values - load(center + c); };
  });
  const BatchNorm norm{weight, bias, runningMean, runningVariance, momentum, epsilon};
  const SavedStatistics saved = norm.computeStatistics(sums, center, x.numel() / blocks.channels);
  const Affine affine = blocks.createAffine(saved.scale, saved.shift);
  return {blocks.applyAffine(affine, residual, Clamp(lowerBound, upperBound)), saved.tensor};
}

// Returns the gradients of x, the weight, the bias and the clamp's input. The clamp's mask is recomputed from x, unless
// there is an `output`, as there must be after a residual addition. Only then is the last gradient defined.
std::tuple<Tensor, Tensor, Tensor, Tensor> batchNormBackward(const Tensor& outputGradient, const Tensor& x,
                                                             const Tensor& statistics, const OptionalTensor& output,
                                                             double lowerBound, double upperBound) {
  BlockPartition blocks(x);
  const Tensor gradient = blocks.matchLayout(outputGradient), y = blocks.matchLayout(output);
  const Tensor maskedGradient = output ? at::empty_like(blocks.x) : Tensor();
  const SavedStatistics saved(statistics);
  TORCH_CHECK(saved.channels == blocks.channels, "expected statistics for each channel");
  const Affine affine = blocks.createAffine(saved.scale, saved.shift);
  const Clamp clamp(lowerBound, upperBound);
  const float* mean = blocks.repeatToRowWidth(saved.mean);
  const ChannelSums sums = blocks.computeSums(mean, [&](auto block) {
    return [=, dy = block.getData(gradient), clamped = block.getData(y), masked = block.getData(maskedGradient)](
               int64_t i, int64_t c, const FloatVector& values) {
      const FloatVector g = clamp.maskGradient(clamped ? load(clamped + i) : affine.apply(values, c), load(dy + i));
      if (masked) store(masked + i, g);
      return g;
    };
  });

  const NormGradients gradients(sums, saved, x.numel() / blocks.channels);
  const float* inputCoefficient = blocks.repeatToRowWidth(gradients.inputCoefficient.data());
  const float* constantTerm = blocks.repeatToRowWidth(gradients.constantTerm.data());
  const Tensor inputGradient = at::empty_like(blocks.x);
  blocks.forEach([&](auto block) {
    block.forEachVector([=, input = block.getData(blocks.x), dy = block.getData(gradient),
                         masked = block.getData(maskedGradient),
                         dx = block.getData(inputGradient)](int64_t i, int64_t c) {
      const FloatVector values = load(input + i);
      const FloatVector g = masked ? load(masked + i) : clamp.maskGradient(affine.apply(values, c), load(dy + i));
      store(dx + i, g * load(affine.scale + c) + (values - load(mean + c)) * load(inputCoefficient + c) +
                        load(constantTerm + c));
    });
  });
  return {inputGradient, gradients.weight, gradients.bias, maskedGradient};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lissom, library) {
  library.def("affine", dispatchCpu(applyAffine));
  library.def("norm_forward", dispatchCpu(batchNormForward));
  library.def("norm_backward", dispatchCpu(batchNormBackward));
}
