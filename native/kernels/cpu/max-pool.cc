// Max pooling over up to three axes, for CPUs. libtorch stores an int64 index for each maximum, even for inference, and
// an Inception block pools its entire input. This kernel stores one byte: the tap, or index within the window.
//
// Inputs are channels-last float32, bfloat16 or uint8, with at least 16 channels. The last vector of a pixel may
// overlap the previous one, which is safe because nothing is accumulated in memory.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

#include "simd.h"

namespace {

using Axes = std::array<int64_t, 3>;
using Sizes = at::IntArrayRef;

Axes padToThreeAxes(Sizes sizes, int64_t fillValue) {
  TORCH_CHECK(sizes.size() <= 3, "a window has at most three axes");
  Axes axes{fillValue, fillValue, fillValue};
  std::copy(sizes.begin(), sizes.end(), axes.end() - sizes.size());
  return axes;
}

// A source pixel, given by its offset in memory, and the window tap that connects it to a target pixel.
struct Connection {
  int64_t offset;
  uint32_t tap;
};

// The source pixels of each target pixel. The target is the output in the forward pass, and the input's gradient in the
// backward pass.
class ConnectionTable {
 public:
  const int64_t channels;
  const Axes targetSize, sourceSize;

  ConnectionTable(const Tensor& source, Sizes spatialSize, Sizes kernelSizes, Sizes strides, Sizes frontPaddings,
                  bool forward)
      : channels(source.size(1)),
        targetSize(padToThreeAxes(spatialSize, 1)),
        sourceSize(padToThreeAxes(source.sizes().slice(2), 1)) {
    Axes kernel = padToThreeAxes(kernelSizes, 1), stride = padToThreeAxes(strides, 1),
         frontPadding = padToThreeAxes(frontPaddings, 0);
    TORCH_CHECK(channels >= LANES && kernel[0] * kernel[1] * kernel[2] <= 256,
                "max pooling needs at least 16 channels and at most 256 taps");
    for (int64_t axis = 2, memoryStride = channels, taps = 1; axis >= 0;
         memoryStride *= sourceSize[axis], taps *= kernel[axis], axis--) {
      connectionsByAxis[axis].resize(targetSize[axis]);
      for (int64_t out = 0; out < (forward ? targetSize : sourceSize)[axis]; out++) {
        for (int64_t k = 0; k < kernel[axis]; k++) {
          int64_t in = out * stride[axis] - frontPadding[axis] + k;
          if (in < 0 || in >= (forward ? sourceSize : targetSize)[axis]) continue;
          connectionsByAxis[axis][forward ? out : in].push_back(
              {(forward ? in : out) * memoryStride, uint32_t(k * taps)});
        }
      }
    }
  }

  // Calls `callback(offset, begin, end)` with the connections of each target pixel in the batch, in parallel.
  template <typename Callback>
  void forEach(int64_t batchSize, Callback callback) const {
    parallelFor(batchSize * targetSize[0] * targetSize[1], [&](int64_t firstRow, int64_t endRow) {
      std::array<Connection, 256> connections;
      for (int64_t row = firstRow; row < endRow; row++) {
        int64_t sample = row / targetSize[1] / targetSize[0] * sourceSize[0] * sourceSize[1] * sourceSize[2] * channels;
        for (int64_t column = 0; column < targetSize[2]; column++) {
          Connection* end = connections.data();
          for (Connection z : connectionsByAxis[0][row / targetSize[1] % targetSize[0]])
            for (Connection y : connectionsByAxis[1][row % targetSize[1]])
              for (Connection x : connectionsByAxis[2][column])
                *end++ = {sample + z.offset + y.offset + x.offset, z.tap + y.tap + x.tap};
          callback((row * targetSize[2] + column) * channels, connections.data(), end);
        }
      }
    });
  }

 private:
  std::array<std::vector<std::vector<Connection>>, 3> connectionsByAxis;
};

// Floats are compared as integer keys of the same width, so that a vector holds twice as many bfloat16 values. Keys
// have the order of the floats, except that every NaN wraps around to the maximum. A uint8 value is its own key.
template <typename Key, int64_t N>
struct SortKeys {
  using Keys = Vector<Key, N>;
  using Unsigned = std::make_unsigned_t<Key>;
  using Bits = Vector<Unsigned, N>;
  static constexpr Unsigned SIGN = std::numeric_limits<Key>::min();
  static constexpr Unsigned NAN_OFFSET = sizeof(Key) == 1 ? 0 : sizeof(Key) == 2 ? 1 << 7 : 1 << 23;

  // Converts between sign-magnitude and two's complement, in either direction.
  static Bits convertSignEncoding(const Bits& bits) { return (Keys)bits < 0 ? SIGN - bits : bits; }
  static Keys loadKeys(const Key* source) {
    return (Keys)(convertSignEncoding(readUnaligned<Bits>(source)) - NAN_OFFSET);
  }
  static Bits toFloatBits(const Keys& keys) { return convertSignEncoding((Bits)keys + NAN_OFFSET); }
};

// As in libtorch, ties select the first value, and NaN is greater than every number.
template <bool STORES_TAPS, int64_t N, typename Key>
void computeMaxima(const Key* x, Key* y, uint8_t* taps, int64_t channels, Connection* begin, Connection* end) {
  using Keys = Vector<Key, N>;
  for (int64_t start = 0; start < channels; start += N) {
    int64_t c = std::min(start, channels - N);
    Keys maximum = SortKeys<Key, N>::loadKeys(x + begin->offset + c);
    Keys tap = Keys{} + Key(begin->tap);
    for (Connection* connection = begin + 1; connection < end; connection++) {
      Keys keys = SortKeys<Key, N>::loadKeys(x + connection->offset + c);
      if (STORES_TAPS) tap = keys > maximum ? Keys{} + Key(connection->tap) : tap;
      maximum = keys > maximum ? keys : maximum;
    }
    writeUnaligned(y + c, SortKeys<Key, N>::toFloatBits(maximum));
    if (STORES_TAPS) writeUnaligned(taps + c, extractLowBytes<N>(tap));
  }
}

// Accumulates in float32. A 32-bit lane holds two bfloat16 values, so even and odd channels are summed separately.
template <int64_t N, typename Key>
void accumulateGradients(const Key* gradient, const uint8_t* taps, Key* out, int64_t channels, Connection* begin,
                         Connection* end) {
  constexpr bool PAIRED = sizeof(Key) == 2;
  using Keys = Vector<Key, N>;
  using Bits = Vector<uint32_t, sizeof(Keys) / 4>;
  using Sums = Vector<float, sizeof(Keys) / 4>;
  for (int64_t start = 0; start < channels; start += N) {
    int64_t c = std::min(start, channels - N);
    Sums even{}, odd{};
    for (Connection* connection = begin; connection < end; connection++) {
      auto tap =
          __builtin_convertvector(readUnaligned<Vector<uint8_t, N>>(taps + connection->offset + c), Vector<int16_t, N>);
      Keys gradientBits = readUnaligned<Keys>(gradient + connection->offset + c);
      Bits selected = (Bits)(__builtin_convertvector(tap, Keys) == Key(connection->tap) ? gradientBits : Keys{});
      even += (Sums)(PAIRED ? selected << 16 : selected);
      if (PAIRED) odd += (Sums)(selected & 0xffff0000);
    }
    writeUnaligned(out + c, PAIRED ? roundToBfloat16((Bits)even) | roundToBfloat16((Bits)odd) << 16 : (Bits)even);
  }
}

Tensor allocateChannelsLast(const Tensor& reference, Sizes spatialSize, at::ScalarType type) {
  std::vector<int64_t> shape{reference.size(0)};
  shape.insert(shape.end(), spatialSize.begin(), spatialSize.end());
  shape.push_back(reference.size(1));
  return at::empty(shape, type).movedim(-1, 1);
}

// Calls `callback(sourceData, targetData, laneCount)`, with whole registers if there are enough channels.
template <typename Key>
void dispatchLaneCount(const Tensor& source, const Tensor& target, auto callback) {
  constexpr int64_t MAX_LANES = VECTOR_BYTES / sizeof(Key);
  auto* sourceData = static_cast<Key*>(source.data_ptr());
  auto* targetData = static_cast<Key*>(target.data_ptr());
  if (source.size(1) >= MAX_LANES) callback(sourceData, targetData, std::integral_constant<int64_t, MAX_LANES>{});
  else callback(sourceData, targetData, std::integral_constant<int64_t, LANES>{});
}

void dispatchFloatType(const Tensor& source, const Tensor& target, auto callback) {
  TORCH_CHECK(source.scalar_type() == at::kBFloat16 || source.scalar_type() == at::kFloat,
              "expected float32 or bfloat16");
  if (source.scalar_type() == at::kBFloat16) dispatchLaneCount<int16_t>(source, target, callback);
  else dispatchLaneCount<int32_t>(source, target, callback);
}

// Returns the maxima, of size `spatialSize`, and their taps if the input requires a gradient.
std::tuple<Tensor, Tensor> maxPoolForward(const Tensor& x, Sizes spatialSize, Sizes kernel, Sizes stride,
                                          Sizes frontPadding) {
  ConnectionTable table(x, spatialSize, kernel, stride, frontPadding, true);
  bool storesTaps = x.requires_grad();
  auto y = allocateChannelsLast(x, spatialSize, x.scalar_type());
  auto tapTensor = storesTaps ? allocateChannelsLast(x, spatialSize, at::kByte) : at::empty({0}, at::kByte);
  uint8_t* taps = tapTensor.data_ptr<uint8_t>();
  auto callback = [&]<typename N>(auto* source, auto* target, N) {
    table.forEach(x.size(0), [&](int64_t offset, Connection* begin, Connection* end) {
      if (storesTaps) computeMaxima<true, N::value>(source, target + offset, taps + offset, table.channels, begin, end);
      else computeMaxima<false, N::value>(source, target + offset, taps, table.channels, begin, end);
    });
  };
  if (x.scalar_type() == at::kByte) dispatchLaneCount<uint8_t>(toChannelsLast(x), y, callback);
  else dispatchFloatType(toChannelsLast(x), y, callback);
  return {y, tapTensor};
}

// Returns the gradient of an input of size `spatialSize`.
Tensor maxPoolBackward(const Tensor& gradient, const Tensor& tapTensor, Sizes spatialSize, Sizes kernel, Sizes stride,
                       Sizes frontPadding) {
  TORCH_CHECK(gradient.sizes() == tapTensor.sizes(), "the gradient must have the output's shape");
  ConnectionTable table(gradient, spatialSize, kernel, stride, frontPadding, false);
  auto out = allocateChannelsLast(gradient, spatialSize, gradient.scalar_type());
  const uint8_t* taps = tapTensor.data_ptr<uint8_t>();
  dispatchFloatType(toChannelsLast(gradient), out, [&]<typename N>(auto* source, auto* target, N) {
    table.forEach(gradient.size(0), [&](int64_t offset, Connection* begin, Connection* end) {
      accumulateGradients<N::value>(source, taps, target + offset, table.channels, begin, end);
    });
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lissom, library) {
  library.def("pool_forward", dispatchCpu(maxPoolForward));
  library.def("pool_backward", dispatchCpu(maxPoolBackward));
}
