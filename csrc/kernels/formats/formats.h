// The block-scaled formats. Everything else about a format is derived from its row in kFormats.
#pragma once

#include "kernels/base/common.h"

namespace qops {

// The MX block size, and the unit of depth in all block-scaled products.
inline constexpr int kBlock = 32;
inline constexpr int kScaleBias = 127;
inline constexpr int kNanScale = 255;

struct ElementType {
  int exponent_bits;  // 0 for two's complement
  int mantissa_bits;
  int largest_code;  // magnitudes above it are not finite
  bool has_infinity;

  constexpr bool is_integer() const { return exponent_bits == 0; }
  constexpr bool is_float8() const { return !is_integer() && bits() == 8; }
  constexpr int bits() const { return is_integer() ? 8 : 1 + exponent_bits + mantissa_bits; }
  constexpr int storage_bits() const { return bits() <= 4 ? 4 : 8; }
  constexpr int magnitude_mask() const { return (1 << (bits() - 1)) - 1; }
  constexpr bool has_nan() const { return largest_code < magnitude_mask(); }
  constexpr int emin() const { return is_integer() ? 0 : 2 - (1 << (exponent_bits - 1)); }
  constexpr int emax() const { return is_integer() ? 0 : emin() + (largest_code >> mantissa_bits) - 1; }

  // Every finite element is a whole number of units of 2^-fraction_bits.
  constexpr int fraction_bits() const { return mantissa_bits - emin(); }
  constexpr int64_t units(int code) const {
    if (is_integer()) return int8_t(code);
    const int exponent = (code & magnitude_mask()) >> mantissa_bits;
    const int64_t mantissa = code & ((1 << mantissa_bits) - 1);
    const int64_t magnitude = exponent ? (mantissa + (1 << mantissa_bits)) << (exponent - 1) : mantissa;
    return code & (magnitude_mask() + 1) ? -magnitude : magnitude;
  }
  constexpr int64_t max_units() const { return is_integer() ? 128 : units(largest_code); }

  constexpr bool is_finite(int code) const { return (code & magnitude_mask()) <= largest_code; }
  constexpr double value(int code) const {
    const double finite = units(code) * power_of_two(-fraction_bits());
    if (is_finite(code)) return finite;
    if (has_infinity && is_finite(code - 1)) return finite * std::numeric_limits<double>::infinity();
    return std::numeric_limits<double>::quiet_NaN();
  }
  constexpr double largest() const { return value(largest_code); }
};

// An e4m3 scale is unsigned, and is multiplied by one scale for the whole tensor.
enum class ScaleType { e8m0, e4m3 };

// Its base is the type of its elements.
struct BlockFormat : ElementType {
  std::string_view name;
  ScaleType scale_type = ScaleType::e8m0;
  int block_size = kBlock;

  constexpr int count_bytes(int element_count) const { return element_count * storage_bits() / 8; }
  constexpr int block_bytes() const { return count_bytes(block_size); }
  constexpr bool has_tensor_scale() const { return scale_type == ScaleType::e4m3; }
  // This scale byte and all above it are NaN.
  constexpr int get_nan_scale() const { return scale_type == ScaleType::e4m3 ? 0x7f : kNanScale; }
};

// The element types are {exponent_bits, mantissa_bits, largest_code, has_infinity}.
inline constexpr BlockFormat kFormats[] = {
    {{4, 3, 0x7e, false}, "mxfp8_e4m3"},
    {{5, 2, 0x7b, true}, "mxfp8_e5m2"},
    {{2, 3, 0x1f, false}, "mxfp6_e2m3"},
    {{3, 2, 0x1f, false}, "mxfp6_e3m2"},
    {{2, 1, 0x07, false}, "mxfp4"},
    {{0, 6, 0x7f, false}, "mxint8"},
    {{2, 1, 0x07, false}, "nvfp4", ScaleType::e4m3, 16},
};

using Format = int;  // an index into kFormats
inline constexpr int kFormatCount = sizeof(kFormats) / sizeof(kFormats[0]);
// The MX formats come first. The others can only be the rhs of a product.
inline constexpr int kMxFormatCount = std::ranges::count(kFormats, ScaleType::e8m0, &BlockFormat::scale_type);
// The format whose elements have the type of an e4m3 scale.
inline constexpr Format kE4m3 = 0;

}  // namespace qops
