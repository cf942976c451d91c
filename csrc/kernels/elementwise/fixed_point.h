// Scales as an integer multiplier and a shift.
#pragma once

#include "kernels/base/common.h"

namespace qops {

inline constexpr int kMaxShift = 62;

// multiplier / 2^shift
struct FixedPoint {
  int32_t multiplier;
  int shift;
};

// The scale is finite and not negative. Its 53-bit significand is rounded to 31 bits, ties away from zero.
inline FixedPoint to_fixed_point(double scale) {
  const uint64_t rounded = (std::bit_cast<uint64_t>(scale) & INT64_MAX) + (1 << 21);
  const int shift = 1023 + 30 - int(rounded >> 52);
  if (shift > kMaxShift) return {0, kMaxShift};
  if (shift < 0) return {INT32_MAX, 0};
  return {int32_t((rounded >> 22 & ((1 << 30) - 1)) | 1 << 30), shift};
}

inline double compute_scale(FixedPoint fixed) { return fixed.multiplier * power_of_two(-fixed.shift); }

// What the first of two roundings adds to the product's magnitude.
inline double compute_rounding_offset(FixedPoint fixed) {
  return fixed.shift > 31 ? power_of_two(30 - fixed.shift) : 0;
}

}  // namespace qops
