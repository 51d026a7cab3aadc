// The depthwise 3×3 convolution of conv-chain.cc, with a padding of 1. It processes one line of an image at a time.
#pragma once

#include <array>

#include "chain-rows.h"

namespace {

constexpr int TAP_COUNT = 9;

// The three most recently staged lines of a batch of images. Each has a zero pixel at either end.
template <typename Source>
class LineCache {
 public:
  LineCache(const Source& source, int64_t height, int64_t width)
      : source(source), height(height), width(width), pixels(4 * (width + 2), source.channels) {}

  int64_t getPixelStride() const { return pixels.stride; }

  // Returns the pixel before the line. A line outside the image is all zeros.
  const float* getLine(int64_t image, int64_t y) {
    if (y < 0 || y >= height) return pixels[3 * (width + 2)];
    const int64_t line = image * height + y, slot = line % 3;
    if (std::exchange(cachedLines[slot], line) != line) {
      source.stage(line * width, width, pixels[slot * (width + 2) + 1], pixels.stride);
    }
    return pixels[slot * (width + 2)];
  }

 private:
  const Source source;
  const int64_t height, width;
  const ScratchRows pixels;
  int64_t cachedLines[3] = {-1, -1, -1};
};

template <int STRIDE>
class DepthwiseConv {
 public:
  // Threads divide these units of work: the output's lines in the forward pass, and the input's in the backward pass.
  const int64_t unitCount, weightRowCount = TAP_COUNT, weightColumnCount;

  // `weight` is [C, 9].
  DepthwiseConv(const Tensor& weight, int64_t imageCount, int64_t height, int64_t width, bool isForward)
      : unitCount(imageCount * (isForward ? ceilDiv(height, STRIDE) : height)),
        weightColumnCount(weight.size(0)),
        channels(weight.size(0)),
        height(height),
        width(width),
        weights(TAP_COUNT, channels) {
    const float* source = weight.data_ptr<float>();
    for (int64_t i = 0; i < channels * TAP_COUNT; i++) weights[i % TAP_COUNT][i / TAP_COUNT] = source[i];
  }

  [[gnu::flatten]] void forward(int64_t begin, int64_t end, const NormalizedInput& input, float* y,
                                const float* center, PartialSums& sums) const {
    LineCache cache(input, height, width);
    const int64_t C = channels, pixelCount = outputWidth, pixelStride = cache.getPixelStride();
    for (int64_t line = begin; line < end; line++) {
      const int64_t image = line / outputHeight, top = line % outputHeight * STRIDE - 1;
      const float* lines[] = {cache.getLine(image, top), cache.getLine(image, top + 1), cache.getLine(image, top + 2)};
      const int64_t nextInputLine = image * height + top + 3;
      Prefetcher inputPrefetcher(input.x, width * C, nextInputLine, line + 2 < end ? nextInputLine + 1 : 0);
      Prefetcher outputPrefetcher(y, pixelCount * C, line + 1, std::min(line + 2, end));
      for (int64_t c = 0; c < C; c += LANES) {
        const Taps taps = loadTaps(weights, c);
        Moments moments{loadPartial(center + c, C - c)};
        for (int64_t x = 0; x < pixelCount; x++) {
          inputPrefetcher.advance(), outputPrefetcher.advance();
          FloatVector sum{};
          unroll<TAP_COUNT>(
              [&](int tap) { sum += taps[tap] * load(lines[tap / 3] + (x * STRIDE + tap % 3) * pixelStride + c); });
          storePartial(y + (line * pixelCount + x) * C + c, C - c, sum);
          moments.add(sum);
        }
        sums.add(c, moments.sum, moments.squareSum);
      }
    }
  }

  [[gnu::flatten]] void backward(int64_t begin, int64_t end, const NormalizedInput& input,
                                 const OutputGradient& gradient, float* inputGradient,
                                 const ScratchRows& weightGradient, PartialSums& sums) const {
    LineCache cache(gradient, outputHeight, outputWidth);
    const int64_t C = channels, pixelCount = width, pixelStride = cache.getPixelStride();
    // A pixel's phase, its coordinates modulo the stride, determines which taps connect it to an output.
    auto processLine = [&](int64_t line, auto linePhase) {
      const int64_t image = line / height, y = line % height;
      const float* lines[3];
      unroll<3>([&](auto row) {
        if constexpr (isConnected(linePhase, row)) lines[row] = cache.getLine(image, (y + 1 - row) / STRIDE);
      });
      Prefetcher inputPrefetcher(input.x, pixelCount * C, line + 1, std::min(line + 2, end));
      Prefetcher outputPrefetcher(inputGradient, pixelCount * C, line + 1, std::min(line + 2, end));
      for (int64_t c = 0; c < C; c += LANES) {
        const Taps taps = loadTaps(weights, c);
        Taps tapGradients{};
        InputGradientSums totals(input, c);
        const float* source = input.x + line * pixelCount * C + c;
        float* destination = inputGradient + line * pixelCount * C + c;
        for (int64_t outputX = 0; outputX * STRIDE < pixelCount; outputX++) {
          unroll<STRIDE>([&](auto phase) {
            const int64_t x = outputX * STRIDE + phase;
            if (x >= pixelCount) return;
            inputPrefetcher.advance(), outputPrefetcher.advance();
            const FloatVector values = loadPartial(source + x * C, C - c), normalized = totals.normalize(values);
            FloatVector sum{};
            unroll<TAP_COUNT>([&](int tap) {
              if (!isConnected(linePhase, tap / 3) || !isConnected(phase, tap % 3)) return;
              const int64_t paddedX = outputX + (phase + 1 - tap % 3) / STRIDE + 1;
              const FloatVector dy = load(lines[tap / 3] + paddedX * pixelStride + c);
              sum += dy * taps[tap], tapGradients[tap] += dy * normalized;
            });
            storePartial(destination + x * C, C - c, totals.maskAndAdd(values, sum));
          });
        }
        unroll<TAP_COUNT>(
            [&](int tap) { store(weightGradient[tap] + c, load(weightGradient[tap] + c) + tapGradients[tap]); });
        sums.add(c, totals.sum, totals.productSum);
      }
    };
    for (int64_t line = begin; line < end; line++) {
      unroll<STRIDE>([&](auto phase) {
        if (line % height % STRIDE == phase) processLine(line, phase);
      });
    }
  }

  // Adds one thread's `partialGradient` to `weightGradient`, for a range of taps.
  void addWeightGradient(const ScratchRows& partialGradient, float* weightGradient, int64_t begin, int64_t end) const {
    for (int64_t tap = begin; tap < end; tap++) {
      for (int64_t c = 0; c < channels; c++) weightGradient[c * TAP_COUNT + tap] += partialGradient[tap][c];
    }
  }

 private:
  using Taps = std::array<FloatVector, TAP_COUNT>;
  const int64_t channels, height, width, outputHeight = ceilDiv(height, STRIDE), outputWidth = ceilDiv(width, STRIDE);
  const ScratchRows weights;

  static constexpr bool isConnected(int phase, int kernelIndex) { return (phase + 1 - kernelIndex) % STRIDE == 0; }

  static Taps loadTaps(const ScratchRows& rows, int64_t c) {
    Taps taps;
    unroll<TAP_COUNT>([&](int tap) { taps[tap] = load(rows[tap] + c); });
    return taps;
  }
};

}  // namespace
