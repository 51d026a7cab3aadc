// Convolutions as matrix products. An input tile and a kernel are each transformed to POINT_COUNT values per channel.
// At each point the two are multiplied and summed over channels, and the sums are transformed to an output tile.
#pragma once

namespace {

using at::BFloat16;
template <size_t N>
using VectorArray = std::array<FloatVector, N>;

// Winograd's F(2×2, 3×3) algorithm (Lavin and Gray), with 16 multiplications instead of 36. Each function transforms
// one axis. `transformGradient` is the transpose of `transformOutput`, and `transformKernelGradient` is the transpose
// of `transformKernel`.
struct Winograd {
  using Element = BFloat16;
  static constexpr int KERNEL_SIZE = 3, INPUT_TILE_SIZE = 4, OUTPUT_TILE_SIZE = 2,
                       POINT_COUNT = INPUT_TILE_SIZE * INPUT_TILE_SIZE;
  static VectorArray<4> transformInput(const VectorArray<4>& x) {
    return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
  }
  static VectorArray<4> transformKernel(const VectorArray<3>& w) {
    return {w[0], (w[0] + w[2] + w[1]) / 2, (w[0] + w[2] - w[1]) / 2, w[2]};
  }
  static VectorArray<2> transformOutput(const VectorArray<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
  static VectorArray<4> transformGradient(const VectorArray<2>& g) { return {g[0], g[0] + g[1], g[0] - g[1], -g[1]}; }
  static VectorArray<3> transformKernelGradient(const VectorArray<4>& m) {
    return {m[0] + (m[1] + m[2]) / 2, (m[1] - m[2]) / 2, (m[1] + m[2]) / 2 + m[3]};
  }
};

// A 1×1 convolution is already a matrix product, so every transform is the identity.
struct Pointwise {
  using Element = BFloat16;
  static constexpr int KERNEL_SIZE = 1, INPUT_TILE_SIZE = 1, OUTPUT_TILE_SIZE = 1, POINT_COUNT = 1;
  static VectorArray<1> identity(const VectorArray<1>& x) { return x; }
  static constexpr auto transformInput = identity, transformKernel = identity, transformOutput = identity,
                        transformGradient = identity, transformKernelGradient = identity;
};

// Returns {generate(0), …, generate(N − 1)}, unrolled so that vectors stay in registers.
template <typename List, int N>
List generateUnrolled(auto generate) {
  auto expand = [&]<int... I>(std::integer_sequence<int, I...>) { return List{generate(I)...}; };
  return expand(std::make_integer_sequence<int, N>());
}

template <int N>
auto generateArray(auto generate) {
  return generateUnrolled<std::array<decltype(generate(0)), N>, N>(generate);
}

template <int N>
void forEachUnrolled(auto callback) {
  generateArray<N>([&](int i) { return callback(i), 0; });
}

template <auto transform1d>
struct TransformSizes;
template <size_t A, size_t B, VectorArray<B> (*transform1d)(const VectorArray<A>&)>
struct TransformSizes<transform1d> {
  static constexpr int INPUT_SIZE = A, OUTPUT_SIZE = B;
};

// Applies `transform1d` to both axes of the square tile that `getValue(position)` reads, and passes each result to
// `setValue(position, value)`.
template <auto transform1d>
void transform2d(auto getValue, auto setValue) {
  constexpr int INPUT_SIZE = TransformSizes<transform1d>::INPUT_SIZE,
                OUTPUT_SIZE = TransformSizes<transform1d>::OUTPUT_SIZE;
  auto rows = generateArray<INPUT_SIZE>([&](int y) {
    return transform1d(generateArray<INPUT_SIZE>([&](int x) { return getValue(y * INPUT_SIZE + x); }));
  });
  forEachUnrolled<OUTPUT_SIZE>([&](int x) {
    auto column = transform1d(generateArray<INPUT_SIZE>([&](int y) { return rows[y][x]; }));
    forEachUnrolled<OUTPUT_SIZE>([&](int y) { setValue(y * OUTPUT_SIZE + x, column[y]); });
  });
}

inline std::vector<int64_t> replaceChannelCount(const Tensor& features, int64_t channels) {
  auto shape = features.sizes().vec();
  shape[1] = channels;
  return shape;
}

// A channels-last batch of images or clips, divided into the tiles of `Algorithm`.
template <typename Algorithm>
class TiledTensor {
 public:
  using Element = Algorithm::Element;
  const Tensor features;
  const int64_t channels, frameCount, height, width, tileRows, tileColumns, tileCount;

  explicit TiledTensor(const Tensor& x)
      : features(toChannelsLast(x)),
        channels(x.size(1)),
        frameCount(x.dim() == 5 ? x.size(2) : 1),
        height(x.size(-2)),
        width(x.size(-1)),
        tileRows(ceilDiv(height, Algorithm::OUTPUT_TILE_SIZE)),
        tileColumns(ceilDiv(width, Algorithm::OUTPUT_TILE_SIZE)),
        tileCount(x.size(0) * frameCount * tileRows * tileColumns),
        data(features.data_ptr<Element>()),
        paddingPixel(channels, 0) {
    TORCH_CHECK(channels % LANES == 0, "the number of channels must be a multiple of ", LANES);
  }

  // Returns pointers to the SIZE × SIZE pixels centered on `tile`, `frameOffset` frames later. Positions beyond an edge
  // or beyond the last tile all point to `paddingPixel`, which holds zeros until it is written to.
  template <int SIZE>
  std::array<Element*, SIZE * SIZE> getPixels(int64_t tile, int64_t frameOffset = 0) const {
    if constexpr (Algorithm::KERNEL_SIZE == 1) {
      return {tile < tileCount ? data + tile * channels : paddingPixel.data()};
    } else {
      auto isWithin = [](uint64_t position, uint64_t size) { return position < size; };
      const int64_t margin = (SIZE - Algorithm::OUTPUT_TILE_SIZE) / 2;
      const int64_t tileRow = tile / tileColumns;
      const int64_t frame = tileRow / tileRows;
      const int64_t top = tileRow % tileRows * Algorithm::OUTPUT_TILE_SIZE - margin;
      const int64_t left = tile % tileColumns * Algorithm::OUTPUT_TILE_SIZE - margin;
      const bool exists =
          tile < tileCount && (frameOffset == 0 || isWithin(frame % frameCount + frameOffset, frameCount));
      return generateArray<SIZE * SIZE>([&](int position) {
        const int64_t y = top + position / SIZE, x = left + position % SIZE;
        const bool isInside = exists && isWithin(y, height) && isWithin(x, width);
        return isInside ? data + (((frame + frameOffset) * height + y) * width + x) * channels : paddingPixel.data();
      });
    }
  }

  // Prefetches approximately the memory of these tiles into the L2 cache, while other tiles are being multiplied.
  void prefetch(int64_t firstTile, int64_t prefetchCount) const {
    constexpr int64_t CACHE_LINE_ELEMENTS = 64 / sizeof(Element);
    const int64_t haloOffset = (Algorithm::INPUT_TILE_SIZE - 1) * width * channels;
    const int64_t begin = haloOffset + firstTile * elementsPerTile, end = begin + prefetchCount * elementsPerTile;
    for (int64_t i = begin; i < std::min(end, size); i += CACHE_LINE_ELEMENTS) __builtin_prefetch(data + i, 0, 2);
  }

 private:
  const int64_t size = features.numel();
  const double elementsPerTile = double(size) / tileCount;
  Element* const data;
  mutable std::vector<Element> paddingPixel;
};

// A view of float32 weights [outputChannels, inputChannels, (depth,) kernelSize, kernelSize]. A term is one index of
// the reduction: one input channel at one depth.
struct WeightView {
  int64_t outputChannels, inputChannels, depth, kernelSize, outputStride, inputStride, depthStride, rowStride,
      columnStride;
  float* data;

  explicit WeightView(const Tensor& w)
      : outputChannels(w.size(0)),
        inputChannels(w.size(1)),
        depth(w.dim() == 5 ? w.size(2) : 1),
        kernelSize(w.size(-1)),
        outputStride(w.stride(0)),
        inputStride(w.stride(1)),
        depthStride(w.stride(2)),
        rowStride(w.stride(-2)),
        columnStride(w.stride(-1)),
        data(w.data_ptr<float>()) {
    TORCH_CHECK(outputChannels % LANES == 0 && inputChannels % LANES == 0,
                "the numbers of channels must be multiples of ", LANES);
    TORCH_CHECK(w.size(-2) == kernelSize && (kernelSize == 3 || kernelSize * depth == 1),
                "the kernel must be 3×3 or 1×1");
  }

  // Transposes and flips the weights, so that they map the output's gradient to the input's gradient.
  void reverse() {
    std::swap(outputChannels, inputChannels);
    std::swap(outputStride, inputStride);
    data += (depth - 1) * depthStride + (kernelSize - 1) * (rowStride + columnStride);
    for (int64_t* stride : {&depthStride, &rowStride, &columnStride}) *stride = -*stride;
  }

  int64_t countTerms() const { return depth * inputChannels; }

  float* getKernelData(int64_t output, int64_t term) const {
    return data + output * outputStride + term / inputChannels * depthStride + term % inputChannels * inputStride;
  }

  // Returns the weight at `source` and the same weight of the next output channels.
  FloatVector loadOutputChannels(const float* source) const {
    if (outputStride == 1) return load(source);
    return generateUnrolled<FloatVector, LANES>([&](int lane) { return source[lane * outputStride]; });
  }

  template <int SIZE>
  int64_t getOffset(int position) const {
    return position / SIZE * rowStride + position % SIZE * columnStride;
  }
};

}  // namespace
