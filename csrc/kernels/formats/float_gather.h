// Copies strided floats to contiguous float32 rows: for the casts, and for the epilogue's NCHW results.
#pragma once

#include "kernels/formats/cast_kernels.h"
#include "kernels/simd/load_store.h"

namespace qops {
namespace {

// Transposes kLanes rows of kLanes elements, which start `stride` elements apart.
template <class Access>
QOPS_INLINE void load_transposed(U32 (&columns)[kLanes], DType dtype, const uint8_t* values, int64_t first,
                                 int64_t stride, Access access) {
  QOPS_UNROLL
  for (int i = 0; i < kLanes; ++i)
    columns[i] = U32(load_floats(dtype, values, first + i * stride, 0, access));
  transpose(columns);
}

// A prefetch distance for reading many rows at once.
constexpr FullAccess kTransposedAccess{.prefetch_bytes = 192};

// For a row_stride of 1 and at least kLanes columns.
template <DType kDType, FullAccess kAccess>
QOPS_INLINE void gather_transposed(const FloatGatherParams params) {
  const int64_t readable_count = (params.input_end - params.input) / get_size(kDType);
  for (int64_t row = 0; row < params.rows; row += kLanes) {
    const int row_count = std::min<int64_t>(kLanes, params.rows - row);
    for (int64_t next = 0; next < params.columns; next += kLanes) {
      const int64_t column = std::min(next, params.columns - kLanes);
      const int64_t first = column * params.column_stride + row;
      U32 vectors[kLanes];
      if (first + (kLanes - 1) * params.column_stride + kLanes <= readable_count) {
        load_transposed(vectors, kDType, params.input, first, params.column_stride, kAccess);
      } else {
        load_transposed(vectors, kDType, params.input, first, params.column_stride, MaskedAccess{row_count});
      }
      float* const output = params.output + row * params.output_stride + column;
      QOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < row_count) store(output + i * params.output_stride, vectors[i]);
      }
    }
  }
}

template <DType kDType>
QOPS_INLINE void gather_matrix(const FloatGatherParams& params) {
  using Bits = std::conditional_t<kDType == DType::float32, uint32_t, uint16_t>;
  const int64_t padded_columns = round_up(params.columns, kBlock);
  for (int64_t row = 0; row < params.rows && params.columns < padded_columns; ++row)
    std::fill_n(params.output + row * params.output_stride + padded_columns - kBlock, kBlock, 0.0f);
  if (params.row_stride == 1 && params.columns >= kLanes) {
    // Short columns are adjacent, and so form one stream.
    if (params.column_stride < kBlock) return gather_transposed<kDType, FullAccess{}>(params);
    return gather_transposed<kDType, kTransposedAccess>(params);
  }

  for (int64_t row = 0; row < params.rows; ++row) {
    const uint8_t* const input = params.input + row * params.row_stride * sizeof(Bits);
    float* const output = params.output + row * params.output_stride;
    if (params.column_stride == 1 && params.columns >= kLanes) {
      for (int64_t next = 0; next < params.columns; next += kLanes) {
        const int64_t column = std::min(next, params.columns - kLanes);
        store(output + column, load_floats(kDType, input, column, 0, FullAccess{}));
      }
      continue;
    }
    for (int64_t column = 0; column < params.columns; column += kLanes) {
      Bits elements[kLanes];
      QOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const int64_t index = (column + i) * params.column_stride;
        elements[i] = column + i < params.columns ? load<Bits>(input + index * sizeof(Bits)) : 0;
      }
      store(output + column,
            load_floats(kDType, reinterpret_cast<uint8_t*>(elements), 0, 0, FullAccess{.prefetch_bytes = 0}));
    }
  }
}

template <DType kDType>
void gather_floats_of(FloatGatherParams params) {
  for (int64_t matrix = 0; matrix < params.matrix_count; ++matrix) {
    gather_matrix<kDType>(params);
    params.input += params.rows * params.columns * get_size(kDType);
    params.output += params.rows * params.output_stride;
  }
}

inline void gather_floats(const FloatGatherParams& params) {
  QOPS_DCHECK(params.output_stride >= round_up(params.columns, kBlock));
  if (params.dtype == DType::float32) return gather_floats_of<DType::float32>(params);
  if (params.dtype == DType::bfloat16) return gather_floats_of<DType::bfloat16>(params);
  gather_floats_of<DType::float16>(params);
}

}  // namespace
}  // namespace qops
