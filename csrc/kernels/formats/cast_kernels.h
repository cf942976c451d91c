// The arguments of the casts to and from block-scaled formats.
#pragma once

#include "kernels/formats/formats.h"

namespace qops {

enum class ScaleRule : uint8_t { tosa, floor, even, rceil, ceil };
inline constexpr std::string_view kScaleRuleNames[] = {"tosa", "floor", "even", "rceil", "ceil"};

// With a smaller tensor scale, the reciprocal of a block's scale could overflow float32.
inline constexpr float kMinTensorScale = 0x1p-120f;

// With element_stride 1, `values` is `count` consecutive blocks. Otherwise block i starts at element i, and
// its own elements are element_stride apart. Block i is stored as block i * block_stride.
struct Encoding {
  const uint8_t* values;
  DType dtype;
  ScaleRule rule;
  float tensor_scale = 1;
  int64_t count;
  int64_t element_stride = 1;
  int64_t block_stride = 1;
  uint8_t* data;
  uint8_t* scale;
};

struct Decoding {
  const uint8_t* data;
  const uint8_t* scale;
  double tensor_scale = 1;
  int64_t count;
  DType dtype;
  uint8_t* values;
};

// Copies a strided matrix of float32, bfloat16 or float16 to float32 rows. Columns from `columns` to the next
// multiple of kBlock become zero. Memory up to `input_end` may be read.
struct FloatGatherParams {
  const uint8_t* input;
  const uint8_t* input_end;
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;  // in elements, as are the other strides
  int64_t column_stride;
  float* output;
  int64_t output_stride;
  int64_t matrix_count = 1;  // consecutive dense matrices, whose rows are appended
};

struct CastKernels {
  void (*gather_floats)(const FloatGatherParams&);
  // Both are indexed by Format, and need FloatMode::ieee.
  std::array<void (*)(const Encoding&), kFormatCount> encode;
  std::array<void (*)(const Decoding&), kFormatCount> decode;
};

}  // namespace qops
