// float32 matrix multiplication on the calling thread, for operands that are in the cache.
#pragma once
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

#include "simd.h"

namespace {

// Calls `callback(index)` for 0, …, N − 1, unrolled so that arrays of vectors stay in registers.
template <int N>
[[gnu::always_inline]] inline void unroll(auto callback) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (callback(std::integral_constant<int, I>()), ...);
  }(std::make_integer_sequence<int, N>());
}

// Aligned rows of floats. Each holds an odd number of vectors, which prevents cache set conflicts.
class ScratchRows {
 public:
  const int64_t stride;
  ScratchRows(int64_t rowCount, int64_t channels, bool isZeroed = true)
      : stride((ceilDiv(channels, LANES) | 1) * LANES), storage(at::empty({rowCount * stride}, at::kFloat)) {
    if (isZeroed) std::fill_n(data, rowCount * stride, 0);
  }
  float* operator[](int64_t row) const { return data + row * stride; }

 private:
  Tensor storage;
  float* data = storage.data_ptr<float>();
};

// Prefetches consecutive memory into the L2 cache, one vector for each step of a loop that computes on other memory.
struct Prefetcher {
  const float *next = nullptr, *end = nullptr;

  Prefetcher() = default;
  Prefetcher(const float* data, int64_t channels, int64_t firstRow, int64_t endRow)
      : next(data + std::min(firstRow, endRow) * channels), end(data + endRow * channels) {}

  bool isDone() const { return next >= end; }
  void advance() {
    if (!isDone()) __builtin_prefetch(next, 0, 2), next += LANES;
  }
};

// A tile of accumulators fills three quarters of the registers.
constexpr int TILE_ROWS = VECTOR_BYTES == 64 ? 8 : 4, TILE_VECTORS = 3;

// The element (i, k) is data[i·rowStride + k·columnStride]. Its rows are readable up to a multiple of TILE_ROWS.
struct LeftMatrix {
  const float* data;
  int64_t rowCount, columnCount, rowStride, columnStride;
};

// Its rows are readable up to a multiple of LANES.
struct RightMatrix {
  const float* data;
  int64_t columnCount, rowStride;
};

template <int VECTORS>
[[gnu::always_inline]] inline void multiplyTile(const LeftMatrix& left, int64_t row, const float* right,
                                                int64_t rightStride, Prefetcher& prefetcher, auto write) {
  FloatVector sums[TILE_ROWS][VECTORS] = {};
  const float* leftColumn = left.data + row * left.rowStride;
  Prefetcher localPrefetcher = prefetcher;
  for (int64_t k = 0; k < left.columnCount; k++, leftColumn += left.columnStride, right += rightStride) {
    localPrefetcher.advance();
    FloatVector rightRow[VECTORS];
    unroll<VECTORS>([&](int j) { rightRow[j] = load(right + j * LANES); });
    unroll<TILE_ROWS>([&](int i) {
      unroll<VECTORS>([&](int j) { sums[i][j] += leftColumn[i * left.rowStride] * rightRow[j]; });
    });
  }
  prefetcher = localPrefetcher;
  unroll<TILE_ROWS>([&](int i) {
    if (row + i < left.rowCount) unroll<VECTORS>([&](int j) { write(row + i, j * LANES, sums[i][j]); });
  });
}

// Calls `write(row, column, vector)` with left · right. Meanwhile it runs `prefetchers`, one after another.
[[gnu::always_inline]] inline void multiply(const LeftMatrix left, const RightMatrix right,
                                            std::span<Prefetcher> prefetchers, auto write) {
  for (int64_t column = 0, remaining = ceilDiv(right.columnCount, LANES); remaining > 0;) {
    // Two tiles of two vectors are faster than a tile of three and a tile of one.
    const int64_t vectorCount = remaining == 4 ? 2 : std::min<int64_t>(remaining, TILE_VECTORS);
    auto writeTile = [=](int64_t row, int64_t offset, const FloatVector& sum) { write(row, column + offset, sum); };
    for (int64_t row = 0; row < left.rowCount; row += TILE_ROWS) {
      while (prefetchers.size() > 1 && prefetchers[0].isDone()) prefetchers = prefetchers.subspan(1);
      unroll<TILE_VECTORS>([&](auto index) {
        if (vectorCount != index + 1) return;
        multiplyTile<index + 1>(left, row, right.data + column, right.rowStride, prefetchers[0], writeTile);
      });
    }
    column += vectorCount * LANES, remaining -= vectorCount;
  }
}

}  // namespace
