// Converts between MX element codes and float32, a vector at a time.
#pragma once

#include "kernels/formats/formats.h"
#include "kernels/simd/load_store.h"

namespace qops {
namespace {

constexpr uint32_t get_float_bits(double value) { return __builtin_bit_cast(uint32_t, float(value)); }

// Bytes of storage behind a vector that has one element in each Lane.
template <Format F, class Lane>
constexpr int kStoredBytes = kBytes / sizeof(Lane) * kFormats[F].storage_bits() / 8;

// Spreads stored elements over lanes, in order. Bits above each code are left unspecified.
template <Format F, class Lane>
QOPS_INLINE Vec<Lane> spread_codes(U8 stored) {
  if constexpr (kFormats[F].storage_bits() == 8) {
    return widen<Lane, uint8_t>(stored);
  } else {
    using Pair = std::conditional_t<sizeof(Lane) == 1, uint16_t,
                                    std::conditional_t<sizeof(Lane) == 2, uint32_t, uint64_t>>;
    const Vec<Pair> pairs = widen<Pair, uint8_t>(stored);
    return Vec<Lane>(pairs | pairs << (8 * sizeof(Lane) - 4));
  }
}

// The magnitude, times 2^exponent, of the code at bit `position` of each lane. NaN and infinity decode as if
// they were ordinary codes. No denormal arises on the way.
template <Format F>
QOPS_INLINE F32 decode_magnitude(U32 codes, int position = 0, int exponent = 0) {
  constexpr BlockFormat format = kFormats[F];
  constexpr int kShift = 23 - format.mantissa_bits;
  const float smallest_normal = power_of_two(format.emin() + exponent);
  const U32 fields = shift_left(codes, kShift - position) & format.magnitude_mask() << kShift;
  const F32 as_normal = F32(fields + get_float_bits(smallest_normal / 2));
  // The second expression decodes subnormal codes, and is the smaller one only for those.
  return min(as_normal, multiply_add(as_normal, splat<F32>(2), splat<F32>(-smallest_normal)));
}

// As decode_magnitude, but signed, and also for integer formats.
template <Format F>
QOPS_INLINE F32 decode_finite(U32 codes, int position = 0, int exponent = 0) {
  constexpr BlockFormat format = kFormats[F];
  const U32 at_top = codes << (32 - format.bits() - position);
  if constexpr (format.is_integer()) {
    return __builtin_convertvector(I32(at_top) >> 24, F32) *
           float(power_of_two(exponent - format.fraction_bits()));
  } else {
    return F32(U32(decode_magnitude<F>(codes, position, exponent)) | (at_top & 0x80000000));
  }
}

// The code at bit `position` of each word as a float16, whose hardware conversion handles subnormals. It is
// too small by a factor of 2^kHalfExponentOffset.
template <Format F>
constexpr int kHalfExponentOffset = kFormats[F].emin() + 14;
template <Format F>
QOPS_INLINE U16 to_half_bits(U16 codes, int position) {
  constexpr BlockFormat format = kFormats[F];
  constexpr uint16_t kFields = 0x8000 | format.magnitude_mask() << (10 - format.mantissa_bits);
  return U16(I16(codes << (8 - position)) >> (5 - format.exponent_bits)) & kFields;
}

// The first kLanes elements of `stored`.
template <Format F>
QOPS_INLINE F32 decode(U8 stored) {
  constexpr BlockFormat format = kFormats[F];
  if constexpr (kHalfExponentOffset<F> == 0)
    return from_halves(U8(to_half_bits<F>(widen<uint16_t, uint8_t>(stored), 0)));
  const U32 codes = spread_codes<F, uint32_t>(stored);
  const F32 value = decode_finite<F>(codes);
  if constexpr (!format.has_nan()) return value;
  return (I32(codes) & format.magnitude_mask()) > format.largest_code ? splat<F32>(NAN) : value;
}

// The code of the magnitude, rounded to even but not yet saturated, times 2^(7 - mantissa_bits).
template <Format F>
QOPS_INLINE I32 compute_shifted_code(F32 value) {
  constexpr int kMantissa = kFormats[F].mantissa_bits;
  constexpr int kShift = 23 - kMantissa;
  constexpr uint32_t kLowestBinade = get_float_bits(power_of_two(kFormats[F].emin()));
  const U32 binade = max(U32(value) & 0x7f800000, splat<U32>(kLowestBinade));
  // The sum's ULP is one step of the binade. So its low half counts steps and its high half counts
  // binades, and kStart cancels the count of the lowest binade. It is even, which keeps ties.
  constexpr uint32_t kStart = 0x10000 - (((kLowestBinade >> 23) + kShift) << kMantissa);
  const F32 factor = F32(splat<U32>(get_float_bits(power_of_two(kShift)) + kStart));
  const F32 sum = multiply_add(F32(binade), factor, F32(U32(value) & 0x7fffffff));
  return dot_words(I32{}, U32(sum), splat<U32>(1 << 16 | 1 << (7 - kMantissa)));
}

// One code per byte, rounded to even and saturated, for values that are already scaled.
template <Format F>
QOPS_INLINE U8 encode(const Step<F32>& values) {
  constexpr BlockFormat format = kFormats[F];
  const auto& [a, b, c, d] = values.v;
  if constexpr (format.is_integer()) {
    constexpr float kUnits = 1 << format.fraction_bits();
    const U8 codes = narrow_step_to_int8({round_to_int(a * kUnits), round_to_int(b * kUnits),
                                          round_to_int(c * kUnits), round_to_int(d * kUnits)});
    return U8(max(I8(codes), splat<I8>(-format.largest_code)));
  } else {
    constexpr int kShift = 7 - format.mantissa_bits;
    const U8 magnitudes =
        narrow_to_uint8(narrow_to_int16(compute_shifted_code<F>(a), compute_shifted_code<F>(b)) >> kShift,
                        narrow_to_int16(compute_shifted_code<F>(c), compute_shifted_code<F>(d)) >> kShift);
    const U16 signs = U16(narrow_to_int8(narrow_to_int16(I32(a), I32(b)), narrow_to_int16(I32(c), I32(d)))) >>
                      (8 - format.bits());
    return restore_order(min(magnitudes, splat<U8>(format.largest_code)) |
                         (U8(signs) & uint8_t(format.magnitude_mask() + 1)));
  }
}

}  // namespace
}  // namespace qops
