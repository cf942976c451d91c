// Copies a strided or broadcast tile into a contiguous buffer, which has kBufferPaddingBytes of padding.
#pragma once

#include "kernels/elementwise/affine_kernels.h"
#include "kernels/simd/simd.h"

namespace qops {
namespace {

// Copies kSize bytes of each row, however short, and returns how many rows it could do so for.
template <int kSize>
QOPS_INLINE int64_t copy_short_rows(const GatherParams& params, int64_t row_bytes) {
  const int64_t rows = params.row_stride ? params.rows - divide_up(kSize - row_bytes, params.row_stride) : 0;
#pragma GCC unroll 4
  for (int64_t row = 0; row < rows; ++row)
    std::memcpy(params.to + row * row_bytes, params.from + row * params.row_stride, kSize);
  return std::max<int64_t>(rows, 0);
}

// Broadcasts consecutive 32-bit values over rows of 2 to 2 * kLanes columns, kLanes rows at a time. Returns
// how many rows it wrote.
inline int64_t broadcast_short_rows(const GatherParams params) {
  const int columns = params.columns;
  // The loads reach up to kLanes / 2 values past a group of rows.
  const int64_t rows = (params.rows - kLanes / 2) / kLanes * kLanes;
  const U32 lane_indices = U32(get_lane_indices());
  const uint32_t reciprocal = (1 << 16) / columns + 1;
  for (int v = 0; v < columns; ++v) {
    const U32 row_indices = (lane_indices + v * kLanes) * reciprocal >> 16;
    const U32 indices = row_indices - row_indices[0];
    const uint8_t* const from = params.from + row_indices[0] * 4;
    uint8_t* const to = params.to + v * kBytes;
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; row += kLanes)
      store(to + row * columns * 4, load_permuted(from + row * 4, indices));
  }
  // The next tile continues where this one ends.
  for (int64_t row = 0; row < params.rows; row += 16)
    __builtin_prefetch(params.from + (params.rows + row) * 4);
  return rows;
}

template <class T>
void gather_elements(const GatherParams params) {
  const int64_t row_bytes = params.columns * sizeof(T);
  if (params.column_stride == 0) {
    const bool has_short_rows =
        sizeof(T) == 4 && params.row_stride == 4 && params.columns >= 2 && params.columns <= 2 * kLanes;
    for (int64_t row = has_short_rows ? broadcast_short_rows(params) : 0; row < params.rows; ++row) {
      const Vec<T> value = splat<Vec<T>>(load<T>(params.from + row * params.row_stride));
      for (int64_t i = 0; i < row_bytes; i += kBytes) store(params.to + row * row_bytes + i, value);
    }
  } else if (params.column_stride == sizeof(T)) {
    int64_t row = row_bytes <= 16       ? copy_short_rows<16>(params, row_bytes)
                  : row_bytes <= kBytes ? copy_short_rows<kBytes>(params, row_bytes)
                                        : 0;
    for (; row < params.rows; ++row) {
      for (int64_t i = 0; i < row_bytes; i += kBytes) {
        const int bytes = std::min<int64_t>(kBytes, row_bytes - i);
        store(params.to + row * row_bytes + i,
              load_partial<kBytes>(params.from + row * params.row_stride + i, bytes));
      }
    }
  } else {
    for (int64_t row = 0; row < params.rows; ++row) {
      const uint8_t* from = params.from + row * params.row_stride;
#pragma GCC unroll 4
      for (int64_t i = 0; i < params.columns; ++i)
        store(params.to + row * row_bytes + i * sizeof(T), load<T>(from + i * params.column_stride));
    }
  }
}

inline void gather(const GatherParams& params) {
  if (params.element_size == 1) return gather_elements<uint8_t>(params);
  if (params.element_size == 2) return gather_elements<uint16_t>(params);
  if (params.element_size == 4) return gather_elements<uint32_t>(params);
  gather_elements<uint64_t>(params);
}

}  // namespace
}  // namespace qops
