// The gradients of a tiled convolution's weight and bias.
#pragma once

#include "gemm.h"

namespace {

// The reduction runs over tiles, in groups of 16 pairs.
constexpr int64_t TILE_GROUP_SIZE = 2 * LANES;

// The ranges of tiles and output channels that one thread processes.
struct Partition {
  int64_t firstTile, endTile, firstOutput, endOutput;
};

template <typename Algorithm>
void writeInputPair(const TiledTensor<Algorithm>& x, int64_t depth, int64_t tile, const MatrixBatch& right,
                    int64_t pair) {
  for (int64_t frame = 0, channels = x.channels; frame < depth; frame++) {
    const auto pixels = generateArray<2>(
        [&](int i) { return x.template getPixels<Algorithm::INPUT_TILE_SIZE>(tile + i, frame - depth / 2); });
    for (int64_t c = 0; c < channels; c += LANES) {
      auto getValue = [&](int pairMember, int position) { return loadBfloat16(pixels[pairMember][position] + c); };
      writePairs<Algorithm::transformInput>(getValue, right.at(0, pair, frame * channels + c), right.pointStride);
    }
  }
}

template <typename Algorithm>
void writeGradientGroup(const TiledTensor<Algorithm>& gradient, int64_t tile, const Partition& partition,
                        const MatrixBatch& left, int64_t pair, float* biasGradient) {
  alignas(64) float transposeBuffer[Algorithm::POINT_COUNT][LANES][LANES];
  std::array<BFloat16*, Algorithm::OUTPUT_TILE_SIZE * Algorithm::OUTPUT_TILE_SIZE> pixels[TILE_GROUP_SIZE];
  for (int i = 0; i < TILE_GROUP_SIZE; i++) {
    pixels[i] = gradient.template getPixels<Algorithm::OUTPUT_TILE_SIZE>(tile + i);
  }
  for (int64_t c = partition.firstOutput; c < partition.endOutput; c += LANES) {
    FloatVector totals[2] = {load(biasGradient + c)};
    for (int i = 0; i < LANES; i++) {
      auto getValue = [&](int pairMember, int position) {
        const FloatVector value = loadBfloat16(pixels[2 * i + pairMember][position] + c);
        return totals[pairMember] += value, value;
      };
      writePairs<Algorithm::transformGradient>(getValue, transposeBuffer[0][i], LANES * LANES);
    }
    store(biasGradient + c, totals[0] + totals[1]);
    for (int point = 0; point < Algorithm::POINT_COUNT; point++) {
      writeTransposed(transposeBuffer[point][0], left.at(point, c - partition.firstOutput) + pair, left.width);
    }
  }
}

// At each point, accumulators[outputs, terms] = gradientᵀ[outputs, tiles] · x[tiles, terms].
template <typename Algorithm>
[[gnu::flatten]] void accumulateTiles(const TiledTensor<Algorithm>& input, const TiledTensor<Algorithm>& outputGradient,
                                      int64_t depth, const Partition partition, const MatrixBatch& accumulators,
                                      float* biasGradient) {
  const auto x = input, gradient = outputGradient;
  constexpr int64_t MAX_PAIR_COUNT = 64;
  const int64_t termCount = depth * x.channels;
  const int64_t outputChannels = partition.endOutput - partition.firstOutput;
  const int64_t prefetchCount = ceilDiv(2 * MAX_PAIR_COUNT, Algorithm::POINT_COUNT * ceilDiv(termCount, PANEL_WIDTH));
  const MatrixBatch left(Algorithm::POINT_COUNT, outputChannels, MAX_PAIR_COUNT, MAX_PAIR_COUNT),
      right(Algorithm::POINT_COUNT, MAX_PAIR_COUNT, termCount);
  for (int64_t start = partition.firstTile; start < partition.endTile; start += 2 * MAX_PAIR_COUNT) {
    const int64_t pairCount = std::min(MAX_PAIR_COUNT, (partition.endTile - start) / 2);
    for (int64_t pair = 0; pair < pairCount; pair++) {
      writeInputPair(x, depth, start + 2 * pair, right, pair);
      if (pair % LANES == 0) writeGradientGroup(gradient, start + 2 * pair, partition, left, pair, biasGradient);
    }
    for (int64_t point = 0, next = start + 2 * MAX_PAIR_COUNT; point < Algorithm::POINT_COUNT; point++) {
      for (int64_t panel = 0; panel < termCount; panel += PANEL_WIDTH, next += prefetchCount) {
        x.prefetch(next, prefetchCount), gradient.prefetch(next, prefetchCount);
        multiplyPanel(outputChannels, pairCount, termCount - panel, left.at(point, 0), MAX_PAIR_COUNT,
                      right.at(point, 0, panel), accumulators.at(point, partition.firstOutput, panel),
                      start > partition.firstTile);
      }
    }
  }
}

template <typename Algorithm>
[[gnu::flatten]] void reducePartialSums(const std::vector<MatrixBatch>& partialSums, const WeightView weightView,
                                        int64_t begin, int64_t end) {
  for (int64_t output = begin; output < end; output++) {
    for (int64_t term = 0; term < weightView.countTerms(); term += LANES) {
      VectorArray<Algorithm::POINT_COUNT> totals{};
      for (const auto& part : partialSums) {
        forEachUnrolled<Algorithm::POINT_COUNT>(
            [&](int point) { totals[point] += load(part.at(point, output, term)); });
      }
      float* kernelData = weightView.getKernelData(output, term);
      auto setValue = [&](int position, FloatVector value) {
        store(kernelData + weightView.getOffset<Algorithm::KERNEL_SIZE>(position), value);
      };
      transform2d<Algorithm::transformKernelGradient>([&](int point) { return totals[point]; }, setValue);
    }
  }
}

// Each partition of the tiles needs separate accumulators. If there are few tiles, the output channels are also divided
// between threads, into the returned number of slices.
int64_t computeSliceCount(int64_t threadCount, int64_t tileCount, int64_t outputChannels) {
  int64_t sliceCount =
      std::clamp<int64_t>(std::min(threadCount * 1024 / tileCount, outputChannels / PANEL_WIDTH), 1, threadCount);
  while (threadCount % sliceCount) sliceCount--;
  return sliceCount;
}

template <typename Algorithm>
std::tuple<Tensor, Tensor> computeWeightGradients(const Tensor& input, const Tensor& outputGradient,
                                                  const Tensor& weight) {
  const TiledTensor<Algorithm> x(input), gradient(outputGradient);
  const Tensor weightGradient = at::empty_like(toChannelsLast(weight));
  const WeightView weightView(weightGradient);
  const int64_t outputChannels = weightView.outputChannels;
  const int64_t threadCount = at::get_num_threads();
  const int64_t groupCount = ceilDiv(x.tileCount, TILE_GROUP_SIZE);
  TORCH_CHECK(groupCount > 0 && weightView.inputChannels == x.channels &&
                  outputGradient.sizes() == replaceChannelCount(input, outputChannels),
              "the gradient does not match the shapes of the input and the weight");
  const int64_t sliceCount = computeSliceCount(threadCount, x.tileCount, outputChannels);
  const int64_t partCount = std::min(threadCount / sliceCount, groupCount);
  std::vector<MatrixBatch> partialSums;
  for (int64_t part = 0; part < partCount; part++) {
    partialSums.emplace_back(Algorithm::POINT_COUNT, outputChannels, weightView.countTerms());
  }
  std::vector<float> partialBiasSums(partCount * outputChannels);
  auto getFirstTile = [&](int64_t part) { return groupCount * part / partCount * TILE_GROUP_SIZE; };
  auto getFirstOutput = [&](int64_t slice) { return outputChannels / LANES * slice / sliceCount * LANES; };
  parallelFor(partCount * sliceCount, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; index++) {
      const int64_t part = index / sliceCount, slice = index % sliceCount;
      const Partition partition{getFirstTile(part), getFirstTile(part + 1), getFirstOutput(slice),
                                getFirstOutput(slice + 1)};
      accumulateTiles(x, gradient, weightView.depth, partition, partialSums[part],
                      &partialBiasSums[part * outputChannels]);
    }
  });
  parallelFor(outputChannels,
              [&](int64_t begin, int64_t end) { reducePartialSums<Algorithm>(partialSums, weightView, begin, end); });
  for (int64_t i = partialBiasSums.size() - 1; i >= outputChannels; i--) {
    partialBiasSums[i - outputChannels] += partialBiasSums[i];
  }
  const Tensor biasGradient = at::empty({outputChannels}, at::kFloat);
  std::copy_n(partialBiasSums.data(), outputChannels, biasGradient.data_ptr<float>());
  return {weightGradient, biasGradient};
}

}  // namespace
