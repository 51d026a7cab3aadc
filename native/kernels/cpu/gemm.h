// bfloat16 matrix multiplication with oneDNN's BRGEMM kernels, one block at a time on the calling thread.
#pragma once

#include "tiling.h"

namespace {

constexpr int64_t PANEL_WIDTH = 64;
constexpr int64_t ROW_BLOCK_SIZE = 24;

// Each thread compiles and caches a kernel for every row count that it uses, so rows are divided between threads in
// multiples of ROW_BLOCK_SIZE.
void parallelForRowBlocks(int64_t rows, auto callback) {
  parallelFor(ceilDiv(rows, ROW_BLOCK_SIZE), [&](int64_t begin, int64_t end) {
    callback(begin * ROW_BLOCK_SIZE, std::min(end * ROW_BLOCK_SIZE, rows));
  });
}

// One matrix per transform point, stored in panels of `width` columns. An element is a float, or a pair of bfloat16
// values that are adjacent along the reduction axis.
struct MatrixBatch {
  // The shape is [points, panels, rows + 1, width]. The extra row prevents cache set conflicts between points.
  Tensor storage;
  int64_t rows, width, pointStride, panelStride;
  float* data;

  explicit MatrixBatch(const Tensor& tensor)
      : storage(tensor),
        rows(tensor.size(2) - 1),
        width(tensor.size(3)),
        pointStride(tensor.stride(0)),
        panelStride(tensor.stride(1)),
        data(tensor.data_ptr<float>()) {}
  MatrixBatch(int64_t points, int64_t rows, int64_t columns, int64_t width = PANEL_WIDTH)
      : MatrixBatch(at::empty({points, ceilDiv(columns, width), rows + 1, width}, at::kFloat)) {}

  float* at(int64_t point, int64_t row, uint64_t column = 0) const {
    return data + point * pointStride + row * width + column / PANEL_WIDTH * panelStride + column % PANEL_WIDTH;
  }
};

// accumulators = left · right, for the first panel of `columns`. The row stride of `left` is `leftWidth` pairs.
inline void multiplyPanel(int64_t rows, int64_t pairCount, int64_t columns, const void* left, int64_t leftWidth,
                          const void* right, float* accumulators, bool accumulates = false) {
  at::native::cpublas::brgemm(rows, std::min(columns, PANEL_WIDTH), 2 * pairCount, 2 * leftWidth, PANEL_WIDTH,
                              PANEL_WIDTH, accumulates, static_cast<const BFloat16*>(left),
                              static_cast<const BFloat16*>(right), accumulators);
}

// These compile to single instructions, which the portable `load` and `store` do not.
inline FloatVector loadBfloat16(const BFloat16* source) {
  return (FloatVector)((Uint32Vector)_mm512_cvtepu16_epi32(readUnaligned<__m256i>(source)) << 16);
}

inline void storeDowncast(BFloat16* destination, const FloatVector& values) {
  writeUnaligned(destination, _mm512_cvtneps_pbh(values));
}

// This operand order propagates NaN, so that divergence is detected.
inline FloatVector applyOptionalRelu(const FloatVector& values, bool relu) {
  return _mm512_max_ps(_mm512_set1_ps(relu ? 0 : -INFINITY), values);
}

inline __m512i generateIndices(auto generate) { return (__m512i)generateUnrolled<Uint32Vector, LANES>(generate); }

// Transforms the two tiles that `getValue(pairMember, position)` reads, and writes one bfloat16 pair per point,
// `stride` apart.
template <auto transform1d>
void writePairs(auto getValue, float* destination, int64_t stride) {
  const __m512i alternating = generateIndices([](uint32_t lane) { return lane | (lane + 16) << 16; });
  VectorArray<TransformSizes<transform1d>::OUTPUT_SIZE * TransformSizes<transform1d>::OUTPUT_SIZE> firstPoints;
  transform2d<transform1d>([&](int position) { return getValue(0, position); },
                           [&](int point, FloatVector value) { firstPoints[point] = value; });
  transform2d<transform1d>(
      [&](int position) { return getValue(1, position); },
      [&](int point, FloatVector secondPoint) {
        writeUnaligned(
            destination + point * stride,
            _mm512_permutexvar_epi16(alternating, (__m512i)_mm512_cvtne2ps_pbh(secondPoint, firstPoints[point])));
      });
}

// Transposes a 16×16 matrix with four rounds of interleaving.
inline void writeTransposed(const float* source, float* destination, int64_t stride) {
  auto interleave = [](const VectorArray<LANES>& rows) {
    return generateArray<LANES>([&](uint32_t row) -> FloatVector {
      const __m512i order = generateIndices([&](uint32_t lane) { return lane % 2 * 16 + row % 2 * 8 + lane / 2; });
      return _mm512_permutex2var_ps(rows[row / 2], order, rows[row / 2 + 8]);
    });
  };
  const auto rows = generateArray<LANES>([&](int row) { return load(source + row * LANES); });
  const auto columns = interleave(interleave(interleave(interleave(rows))));
  forEachUnrolled<LANES>([&](int column) { store(destination + column * stride, columns[column]); });
}

}  // namespace
