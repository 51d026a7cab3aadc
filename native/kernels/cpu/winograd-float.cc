// float32 3×3 convolutions with stride 1, and their gradients, by Winograd's algorithm on any CPU. The operators mirror
// those of convolution.cc. float32 is precise enough for 4×4 output tiles, which need a quarter of the multiplications.
#include <ATen/ops/empty_like.h>

#include <array>
#include <utility>

#include "float-gemm.h"
#include "tiling.h"

namespace {

// F(4×4, 3×3) of Lavin and Gray, with the members of `Winograd`.
struct FloatWinograd {
  using Element = float;
  static constexpr int KERNEL_SIZE = 3, INPUT_TILE_SIZE = 6, OUTPUT_TILE_SIZE = 4,
                       POINT_COUNT = INPUT_TILE_SIZE * INPUT_TILE_SIZE;
  static VectorArray<6> transformInput(const VectorArray<6>& x) {
    const FloatVector a = x[4] - 4 * x[2], b = x[3] - 4 * x[1], c = x[4] - x[2], d = x[3] - x[1];
    return {4 * x[0] - 5 * x[2] + x[4], a + b, a - b, c + 2 * d, c - 2 * d, 4 * x[1] - 5 * x[3] + x[5]};
  }
  static VectorArray<6> transformKernel(const VectorArray<3>& w) {
    const FloatVector a = (w[0] + w[2]) * -SIXTH, b = w[1] * SIXTH, c = (w[0] / 4 + w[2]) * SIXTH;
    return {w[0] / 4, a - b, a + b, c + b / 2, c - b / 2, w[2]};
  }
  static VectorArray<4> transformOutput(const VectorArray<6>& m) {
    const FloatVector a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = m[3] - m[4];
    return {m[0] + a + c, b + 2 * d, a + 4 * c, b + 8 * d + m[5]};
  }
  static VectorArray<6> transformGradient(const VectorArray<4>& g) {
    const FloatVector a = g[0] + g[2], b = g[1] + g[3], c = g[0] + 4 * g[2], d = g[1] + 4 * g[3];
    return {g[0], a + b, a - b, c + 2 * d, c - 2 * d, g[3]};
  }
  static VectorArray<3> transformKernelGradient(const VectorArray<6>& m) {
    const FloatVector a = m[1] + m[2], b = m[2] - m[1], c = m[3] + m[4], d = m[3] - m[4];
    return {m[0] / 4 + (c / 4 - a) * SIXTH, (b + d / 2) * SIXTH, (c - a) * SIXTH + m[5]};
  }
  static constexpr float SIXTH = 1.0f / 6;
};

using Tiles = TiledTensor<FloatWinograd>;
constexpr int POINT_COUNT = FloatWinograd::POINT_COUNT;
constexpr int64_t PANEL_WIDTH = 2 * TILE_VECTORS * LANES;

// One matrix per transform point. The extra row of each prevents cache set conflicts between points.
class PointMatrices {
 public:
  const int64_t rowCount;
  const ScratchRows rows;
  const int64_t pointStride = (rowCount | 1) * rows.stride;

  PointMatrices(int64_t rowCount, int64_t columnCount, bool isZeroed = true)
      : rowCount(rowCount), rows(POINT_COUNT * (rowCount | 1), columnCount, isZeroed) {}
  float* at(int64_t point, int64_t row = 0) const { return rows[row] + point * pointStride; }
};

// The transformed weights [points, panels, terms + 1, PANEL_WIDTH], in the order in which they are multiplied.
Tensor packWeights(const Tensor& weight, bool reversed) {
  WeightView view(weight);
  if (reversed) view.reverse();
  const int64_t termCount = view.countTerms();
  const Tensor packed =
      at::empty({POINT_COUNT, ceilDiv(view.outputChannels, PANEL_WIDTH), termCount + 1, PANEL_WIDTH}, at::kFloat);
  const int64_t pointStride = packed.stride(0), panelStride = packed.stride(1);
  parallelFor(termCount, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t term = begin; term < end; term++) {
      for (int64_t output = 0; output < view.outputChannels; output += LANES) {
        const float* kernel = view.getKernelData(output, term);
        float* destination =
            packed.data_ptr<float>() + output / PANEL_WIDTH * panelStride + term * PANEL_WIDTH + output % PANEL_WIDTH;
        transform2d<FloatWinograd::transformKernel>(
            [&](int position) { return view.loadOutputChannels(kernel + view.getOffset<3>(position)); },
            [&](int point, FloatVector value) { store(destination + point * pointStride, value); });
      }
    }
  });
  return packed;
}

// Transforms the input tile at each of `depth` frames into one row of `points`.
[[gnu::flatten, gnu::noinline]] void writeInputPoints(const Tiles& x, int64_t tile, int64_t depth,
                                                      const PointMatrices& points, int64_t row) {
  float* destination = points.at(0, row);
  const int64_t stride = points.pointStride, channels = x.channels;
  for (int64_t frame = 0; frame < depth; frame++) {
    const auto pixels = x.getPixels<FloatWinograd::INPUT_TILE_SIZE>(tile, frame - depth / 2);
    for (int64_t c = 0; c < channels; c += LANES, destination += LANES) {
      transform2d<FloatWinograd::transformInput>(
          [&](int position) { return load(pixels[position] + c); },
          [&](int point, FloatVector value) { store(destination + point * stride, value); });
    }
  }
}

// A block of tiles amortizes one pass over the weights, and with few channels it also fits in the L2 cache.
int64_t computeBlockSize(int64_t inputChannels, int64_t outputChannels) {
  return 8 * std::clamp<int64_t>(std::min(inputChannels, outputChannels) / 16, 3, 12);
}

struct Epilogue {
  const float* bias;
  std::optional<Tiles> residual;
  Clamp clamp;
};

// Each thread has copies of `y` and `epilogue`, because writes beyond an edge go to a tensor's padding pixel.
[[gnu::flatten]] void convolveTiles(const Tiles& x, const Tensor& weights, const Epilogue epilogue, const Tiles y,
                                    int64_t begin, int64_t end) {
  const int64_t termCount = weights.size(2) - 1, panelSize = weights.stride(1), channels = y.channels;
  const int64_t blockSize = computeBlockSize(x.channels, channels);
  const PointMatrices points(blockSize, termCount, false), products(blockSize, channels, false);
  const float* const weightsEnd = weights.data_ptr<float>() + weights.numel();
  for (int64_t first = begin; first < end; first += blockSize) {
    const int64_t count = std::min(blockSize, end - first);
    for (int64_t row = 0; row < count; row++) writeInputPoints(x, first + row, termCount / x.channels, points, row);
    const float* panel = weightsEnd - weights.numel();
    for (int point = 0; point < POINT_COUNT; point++) {
      for (int64_t column = 0; column < channels; column += PANEL_WIDTH, panel += panelSize) {
        Prefetcher prefetchers[] = {{panel, panelSize, 1, panel + panelSize < weightsEnd ? 2 : 1}};
        multiply({points.at(point), count, termCount, points.rows.stride, 1},
                 {panel, std::min(PANEL_WIDTH, channels - column), PANEL_WIDTH}, prefetchers,
                 [sums = products.at(point) + column, stride = products.rows.stride](
                     int64_t row, int64_t c, FloatVector sum) { store(sums + row * stride + c, sum); });
      }
    }
    for (int64_t row = 0; row < count; row++) {
      const auto pixels = y.getPixels<FloatWinograd::OUTPUT_TILE_SIZE>(first + row);
      const auto addends = epilogue.residual ? epilogue.residual->getPixels<FloatWinograd::OUTPUT_TILE_SIZE>(first + row)
                                             : decltype(pixels){};
      const float* sums = products.at(0, row);
      for (int64_t c = 0, stride = products.pointStride; c < channels; c += LANES) {
        const FloatVector bias = epilogue.bias ? load(epilogue.bias + c) : FloatVector{};
        transform2d<FloatWinograd::transformOutput>(
            [&](int point) { return load(sums + point * stride + c); },
            [&](int position, FloatVector sum) {
              store(pixels[position] + c,
                    epilogue.clamp.apply(addends[0] ? sum + bias + load(addends[position] + c) : sum + bias));
            });
      }
    }
  }
}

Tensor convolve(const Tensor& input, const Tensor& packed, int64_t outputChannels, const OptionalTensor& bias,
                const OptionalTensor& residual, bool relu) {
  const Tiles x(input);
  const Tiles y(
      at::empty(replaceChannelCount(input, outputChannels), input.options(), getChannelsLastFormat(input.dim())));
  const int64_t termCount = packed.size(2) - 1;
  TORCH_CHECK((termCount == x.channels || termCount == 3 * x.channels) && packed.size(0) == POINT_COUNT &&
                  packed.size(1) == ceilDiv(outputChannels, PANEL_WIDTH),
              "the packed weights do not match the input and output channels");
  TORCH_CHECK(!residual || residual->sizes() == y.features.sizes(), "the residual must have the output's shape");
  const Epilogue epilogue{bias ? getChannelData(*bias, outputChannels) : nullptr, std::optional<Tiles>(residual),
                          Clamp(relu ? 0 : -INFINITY)};
  parallelFor(ceilDiv(x.tileCount, TILE_ROWS), [&](int64_t begin, int64_t end) {
    convolveTiles(x, packed, epilogue, y, begin * TILE_ROWS, std::min(end * TILE_ROWS, x.tileCount));
  });
  return y.features;
}

[[gnu::flatten]] void writeGradientPoints(const Tiles& gradient, int64_t tile, const PointMatrices& points,
                                          int64_t row) {
  const auto pixels = gradient.getPixels<FloatWinograd::OUTPUT_TILE_SIZE>(tile);
  float* destination = points.at(0, row);
  for (int64_t c = 0, stride = points.pointStride, channels = gradient.channels; c < channels; c += LANES) {
    transform2d<FloatWinograd::transformGradient>(
        [&](int position) { return load(pixels[position] + c); },
        [&](int point, FloatVector value) { store(destination + point * stride + c, value); });
  }
}

// At each point, sums[outputs, terms] = gradientᵀ[outputs, tiles] · x[tiles, terms]. Threads divide the points, so they
// share one set of sums.
std::tuple<Tensor, Tensor> computeWeightGradients(const Tensor& input, const Tensor& outputGradient,
                                                  const Tensor& weight) {
  const Tiles x(input), gradient(outputGradient);
  const Tensor weightGradient = at::empty_like(toChannelsLast(weight));
  const WeightView view(weightGradient);
  const int64_t channels = view.outputChannels, termCount = view.countTerms();
  TORCH_CHECK(view.inputChannels == x.channels && outputGradient.sizes() == replaceChannelCount(input, channels),
              "the gradient does not match the shapes of the input and the weight");
  const int64_t blockSize = std::min<int64_t>(computeBlockSize(x.channels, channels) * at::get_num_threads(), 256);
  const PointMatrices inputPoints(blockSize, termCount, false), gradientPoints(blockSize, channels, false);
  const PointMatrices sums(channels, termCount);
  const Tensor biasGradient = at::empty({channels}, at::kFloat).zero_();
  float* const biasSums = biasGradient.data_ptr<float>();
  for (int64_t first = 0; first < x.tileCount; first += blockSize) {
    const int64_t count = std::min(blockSize, x.tileCount - first);
    parallelFor(count, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row++) {
        writeInputPoints(x, first + row, view.depth, inputPoints, row);
        writeGradientPoints(gradient, first + row, gradientPoints, row);
      }
    });
    parallelFor(POINT_COUNT, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
      for (int64_t point = begin; point < end; point++) {
        const int64_t stride = sums.rows.stride, nextCount = point + 1 < end ? count : 0;
        Prefetcher prefetchers[] = {{sums.at(point), stride, 0, channels},
                                    {inputPoints.at(point + 1), stride, 0, nextCount},
                                    {gradientPoints.at(point + 1), gradientPoints.rows.stride, 0, nextCount}};
        multiply({gradientPoints.at(point), channels, count, 1, gradientPoints.rows.stride},
                 {inputPoints.at(point), termCount, stride}, prefetchers,
                 [totals = sums.at(point), stride](int64_t output, int64_t term, FloatVector sum) {
                   store(totals + output * stride + term, load(totals + output * stride + term) + sum);
                 });
      }
    });
    // The point (1, 1) of a transformed gradient is the sum of its tile.
    for (int64_t c = 0; c < channels; c += LANES) {
      FloatVector sum{};
      for (int64_t row = 0; row < count; row++) sum += load(gradientPoints.at(7, row) + c);
      store(biasSums + c, load(biasSums + c) + sum);
    }
  }
  parallelFor(channels, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t output = begin; output < end; output++) {
      for (int64_t term = 0; term < termCount; term += LANES) {
        float* kernel = view.getKernelData(output, term);
        transform2d<FloatWinograd::transformKernelGradient>(
            [&](int point) { return load(sums.at(point, output) + term); },
            [&](int position, FloatVector value) { store(kernel + view.getOffset<3>(position), value); });
      }
    }
  });
  return {weightGradient, biasGradient};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lissom, library) {
  library.def("floatWinograd_pack", dispatchCpu(packWeights));
  library.def("floatWinograd_convolve", dispatchCpu(convolve));
  library.def("floatWinograd_weight_gradients", dispatchCpu(computeWeightGradients));
}
