// The arguments and formulas of the affine kernels.
#pragma once

#include "kernels/elementwise/fixed_point.h"

namespace qops {

enum class Rounding { half_even, half_up, half_away, twice };
inline constexpr std::string_view kRoundingNames[] = {"half_even", "half_up", "half_away", "double"};

// The operands of an affine kernel. Parameters have the working type, except kOutZero, which is int32.
enum Slot { kOut, kIn, kOther, kInZero, kInScale, kOtherZero, kOtherScale, kOutScale, kOutZero, kSlots };
inline constexpr int kFirstParameter = kInZero;
// What rescale, xnnpack_add and the epilogues keep in the slots that they do not need.
inline constexpr Slot kRoundingOffset = kOutScale;
inline constexpr Slot kOutShift = kOutScale;
inline constexpr Slot kIntegerBias = kInZero;
inline constexpr Slot kFloatBias = kOtherZero;
inline constexpr Slot kRowScale = kOtherScale;

// Kernels may read, and gather may write, this many bytes past a parameter array or staging buffer.
inline constexpr int kBufferPaddingBytes = 512;

struct TileOperand {
  uint8_t* data = nullptr;
  int64_t stride = 0;   // bytes from one row to the next
  bool varies = false;  // one value per column, not one per row. Always so for the result and for floats.
};

// Clamp limit before a zero point is added in int32: 2^30 exceeds the int16 range, and adding a zero point
// of smaller magnitude cannot overflow.
inline constexpr float kSaturationLimit = 0x1p30f;

inline constexpr double kLitertInputFactor = 1 << 20;

struct AffineSpec {
  DType in;
  DType out;
  Rounding rounding = Rounding::half_even;
  int32_t quant_min = 0;
  int32_t quant_max = 0;
  // Whether no step overflows, and kOutZero and the value that is rounded are under kSaturationLimit.
  bool bounded = false;
};

struct AffineTile {
  AffineSpec spec;
  int64_t rows;
  int64_t columns;
  TileOperand operands[kSlots];
};

using AffineKernel = void (*)(const AffineTile&);

struct GatherParams {
  uint8_t* to;
  const uint8_t* from;
  int element_size;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;  // in bytes, as is column_stride
  int64_t column_stride;
};

// Both are NaN if any value is.
struct ValueRange {
  double min;
  double max;
};

// The destination is float32, float64 or int32. Integer sources must fit int32, and have no reciprocal.
struct ConversionParams {
  const void* source;
  DType source_dtype;
  void* destination;
  DType destination_dtype;
  int64_t count;
  bool reciprocal;
};

// With real(q) = (q - zero) * scale and code(t) = clamp(round(t) + kOutZero). Arrays are indexed by whether
// the working type is double.
struct AffineKernels {
  AffineKernel quantize[2];    // code(in * kOutScale)
  AffineKernel dequantize[2];  // real(in)
  AffineKernel requantize[2];  // code(real(in) * kOutScale)
  AffineKernel add[2];         // code((real(in) + real(other)) * kOutScale); one set of parameters per tile
  // code(real(in)) with an exact product. Rounding::twice first moves it away from zero by kRoundingOffset.
  // Indexed by Rounding. Needs FloatMode::round_down, except for Rounding::half_even.
  AffineKernel rescale[4];
  // The arithmetic of other runtimes. The adds take 8-bit tensors, and one set of parameters per tile.
  AffineKernel onnx_quantize[2];   // code(in / kOutScale)
  AffineKernel tvm_requantize[2];  // clamp(round((in - kInZero) * (kInScale / kOutScale) + kOutZero))
  // code((real(in) + real(other)) / 2^kOutShift), rounded half up. All parameters are int32.
  AffineKernel xnnpack_add;
  // code((real(2^20 in) + real(2^20 other)) * kOutScale), where each product is rounded as by rescale with
  // Rounding::twice. Parameters are double. Needs FloatMode::round_down.
  AffineKernel litert_add;
  // The epilogues of the matrix engine, whose `in` is a tile of accumulators.
  AffineKernel add_bias;  // in + kFloatBias, for float32 accumulators
  // v = (in + kIntegerBias) * ratio + kFloatBias, stored as a float or as code(v). `ratio` is kInScale, or
  // kRowScale * kInScale / kOutScale. kIntegerBias is int32. kFloatBias and kRowScale may have no data;
  // if kFloatBias has any, kIntegerBias is 0.
  AffineKernel scale_accumulators[2];
  void (*lookup_table)(const AffineTile&, const uint8_t* table);  // table[in], for `in` as uint8
  void (*gather)(const GatherParams&);  // copies a strided tile into a contiguous buffer
  // Parameters have any dtype but float16 and bfloat16, and `count` is at least 1.
  ValueRange (*find_range)(const void* values, DType dtype, int64_t count);
  void (*convert_parameters)(const ConversionParams&);
};

}  // namespace qops
