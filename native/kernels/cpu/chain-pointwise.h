// The 1×1 convolution of conv-chain.cc: matrix products on blocks of rows that stay in the cache.
#pragma once

#include "chain-rows.h"

namespace {

constexpr int64_t BLOCK_ROWS = 64;

class PointwiseConv {
 public:
  // Threads divide these units of work: here, groups of TILE_ROWS rows.
  const int64_t unitCount, weightRowCount, weightColumnCount;

  // `weight` is [O, I]. The forward pass multiplies by its transpose.
  PointwiseConv(const Tensor& weight, int64_t rowCount, bool isForward)
      : unitCount(ceilDiv(rowCount, TILE_ROWS)),
        weightRowCount(weight.size(0)),
        weightColumnCount(weight.size(1)),
        rowCount(rowCount),
        outputChannels(weight.size(0)),
        inputChannels(weight.size(1)),
        weights(isForward ? inputChannels : outputChannels, isForward ? outputChannels : inputChannels) {
    const float* source = weight.data_ptr<float>();
    parallelFor(outputChannels / 8, [&](int64_t begin, int64_t end) {
      for (int64_t o = 8 * begin; o < 8 * end; o += 8) {
        const float* rows = source + o * inputChannels;
        if (isForward) {
          for (int64_t i = 0; i < inputChannels; i++) {
            unroll<8>([&](int row) { weights[i][o + row] = rows[row * inputChannels + i]; });
          }
        } else {
          unroll<8>([&](int row) { std::copy_n(rows + row * inputChannels, inputChannels, weights[o + row]); });
        }
      }
    });
  }

  [[gnu::flatten]] void forward(int64_t begin, int64_t end, const NormalizedInput& input, float* y,
                                const float* center, PartialSums& sums) const {
    const int64_t I = inputChannels, O = outputChannels;
    const ScratchRows inputRows(BLOCK_ROWS, I);
    forEachBlock(begin, end, [&](int64_t first, int64_t count, auto prefetchNext) {
      input.stage(first, count, inputRows[0], inputRows.stride);
      float* outputRows = y + first * O;
      Prefetcher prefetchers[] = {prefetchNext(input.x, I), prefetchNext(y, O)};
      multiply({inputRows[0], count, I, inputRows.stride, 1}, {weights[0], O, weights.stride}, prefetchers,
               [=](int64_t row, int64_t c, FloatVector sum) { storePartial(outputRows + row * O + c, O - c, sum); });
      for (int64_t c = 0; c < O; c += LANES) {
        Moments moments{loadPartial(center + c, O - c)};
        for (int64_t row = 0; row < count; row++) moments.add(loadPartial(outputRows + row * O + c, O - c));
        sums.add(c, moments.sum, moments.squareSum);
      }
    });
  }

  [[gnu::flatten]] void backward(int64_t begin, int64_t end, const NormalizedInput& input,
                                 const OutputGradient& gradient, float* inputGradient,
                                 const ScratchRows& weightGradient, PartialSums& sums) const {
    const int64_t I = inputChannels, O = outputChannels;
    const ScratchRows inputRows(BLOCK_ROWS, I), gradientRows(BLOCK_ROWS, O);
    forEachBlock(begin, end, [&](int64_t first, int64_t count, auto prefetchNext) {
      input.stage(first, count, inputRows[0], inputRows.stride);
      gradient.stage(first, count, gradientRows[0], gradientRows.stride);
      Prefetcher prefetchers[] = {prefetchNext(gradient.g, O), prefetchNext(gradient.y, O), prefetchNext(input.x, I),
                                  prefetchNext(inputGradient, I)};
      multiply({gradientRows[0], O, count, 1, gradientRows.stride}, {inputRows[0], I, inputRows.stride},
               prefetchers,
               [dw = weightGradient[0], stride = weightGradient.stride](int64_t o, int64_t c, FloatVector sum) {
                 store(dw + o * stride + c, load(dw + o * stride + c) + sum);
               });
      const float* x = input.x + first * I;
      float* dx = inputGradient + first * I;
      multiply({gradientRows[0], count, O, gradientRows.stride, 1}, {weights[0], I, weights.stride}, prefetchers,
               [=](int64_t row, int64_t c, FloatVector sum) { storePartial(dx + row * I + c, I - c, sum); });
      for (int64_t c = 0; c < I; c += LANES) {
        InputGradientSums totals(input, c);
        for (int64_t i = c; i < count * I; i += I) {
          storePartial(dx + i, I - c, totals.maskAndAdd(loadPartial(x + i, I - c), loadPartial(dx + i, I - c)));
        }
        sums.add(c, totals.sum, totals.productSum);
      }
    });
  }

  // Adds one thread's `partialGradient` to `weightGradient`, for a range of output channels.
  void addWeightGradient(const ScratchRows& partialGradient, float* weightGradient, int64_t begin, int64_t end) const {
    for (int64_t o = begin; o < end; o++) {
      float* row = weightGradient + o * inputChannels;
      for (int64_t c = 0, left = inputChannels; left > 0; c += LANES, left -= LANES) {
        storePartial(row + c, left, loadPartial(row + c, left) + load(partialGradient[o] + c));
      }
    }
  }

 private:
  const int64_t rowCount, outputChannels, inputChannels;
  const ScratchRows weights;

  void forEachBlock(int64_t beginUnit, int64_t endUnit, auto callback) const {
    const int64_t endRow = std::min(endUnit * TILE_ROWS, rowCount);
    for (int64_t first = beginUnit * TILE_ROWS; first < endRow; first += BLOCK_ROWS) {
      callback(first, std::min(BLOCK_ROWS, endRow - first), [=](const float* data, int64_t channels) {
        return Prefetcher(data, channels, first + BLOCK_ROWS, std::min(first + 2 * BLOCK_ROWS, endRow));
      });
    }
  }
};

}  // namespace
