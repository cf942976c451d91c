// The float32 add of 8-bit tensors, for bounded tiles.
#pragma once

#include "kernels/elementwise/stages.h"
#include "kernels/elementwise/tile_loop.h"

namespace qops {
namespace {

template <class Access>
QOPS_INLINE U8 load_addend(const RowCursor& codes, bool varies, int64_t index, Access access) {
  return varies ? access.template load_bytes<kBytes>(codes.data + index, 0, 1) : splat<U8>(*codes.data);
}

// Evaluates the float formula without a conversion: each byte is shuffled into the mantissa of 2^23, and
// subtracting 2^23 + zero point centers it.
template <class Byte, bool kBothVary, bool kClamps>
struct FloatByteAdd {
  struct Addend {
    RowCursor codes;
    F32 zero;
    F32 scale;

    QOPS_INLINE Addend(const AffineTile& tile, Slot data, Slot zero, Slot scale)
        : codes(tile.operands[data]),
          zero(broadcast(load<float>(tile.operands[zero].data) + (0x1p23f + kUnsignedOffset<Byte>))),
          scale(broadcast(load<float>(tile.operands[scale].data))) {}

    QOPS_INLINE F32 dequantize_quarter(U8 bytes, int quarter) const {
      return (widen_biased_quarter(bytes ^ kUnsignedOffset<Byte>, quarter) - zero) * scale;
    }
  };

  Addend a;
  Addend b;
  OutputStage<float> out;

  QOPS_INLINE FloatByteAdd(const AffineTile& tile)
      : a(tile, kIn, kInZero, kInScale), b(tile, kOther, kOtherZero, kOtherScale), out(tile) {}
  QOPS_INLINE void next_row() {
    a.codes.next_row();
    b.codes.next_row();
    out.out.next_row();
  }

  QOPS_INLINE Vec<Byte> compute_sums(U8 a_bytes, U8 b_bytes) const {
    I32 rounded[4];
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) {
      const F32 sum = a.dequantize_quarter(a_bytes, v) + b.dequantize_quarter(b_bytes, kBothVary ? v : 0);
      rounded[v] = round_to_int(sum * out.scale.uniform);
    }
    const I16 zero = narrow_to_int16(out.zero.uniform, out.zero.uniform);
    return add_and_narrow<Byte>(
        {narrow_to_int16(rounded[0], rounded[1]), narrow_to_int16(rounded[2], rounded[3])}, {zero, zero});
  }

  template <class Access>
  QOPS_INLINE void store_sums(Vec<Byte> sums, int64_t index, Access access) const {
    store_vectors(out.out.data, index, {kClamps ? out.clamp_to_range(sums) : sums}, access);
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    const U8 a_bytes = load_addend(a.codes, true, index, access);
    const U8 b_bytes = load_addend(b.codes, kBothVary, index, access);
    store_sums(compute_sums(a_bytes, b_bytes), index, access);
  }
};

// multiplier_a * a + multiplier_b * b + offset in 16-bit lanes. Each multiplier is three base-128 digits.
template <class Byte>
struct DigitSum {
  static constexpr int kDigitBits = 7;
  static constexpr int kRadix = 1 << kDigitBits;
  // These keep the digits' dot products within int16. Digits are signed only if the operands are not.
  static constexpr int kMinDigit = std::is_signed_v<Byte> ? 0 : -kRadix / 2;
  static constexpr int kMaxLeadingDigitSum = std::is_signed_v<Byte> ? 253 : 127;

  U8 digits[3];    // least significant first; even lanes for a, odd lanes for b
  I16 offsets[3];  // one for each digit

  QOPS_INLINE void set_multipliers(const int32_t (&multipliers)[2]) {
    uint16_t digit_pairs[3] = {};
    for (int operand = 0; operand < 2; ++operand) {
      int32_t multiplier = multipliers[operand];
      for (int i = 0; i < 3; ++i) {
        const int32_t carry = i < 2 ? (multiplier - kMinDigit) >> kDigitBits : 0;
        digit_pairs[i] |= uint8_t(multiplier - carry * kRadix) << 8 * operand;
        multiplier = carry;
      }
    }
    for (int i = 0; i < 3; ++i) digits[i] = U8(splat<U16>(digit_pairs[i]));
  }

  struct Result {
    I16 middle;  // whose low kDigitBits are the sum's middle digit
    I16 high;    // the sum / kRadix^2, rounded down and saturated
  };
  // For half 0 or 1 of the bytes.
  template <bool kHasLowOffset>
  QOPS_INLINE Result compute_half(U8 a, U8 b, int half) const {
    const I16 low = multiply_add_bytes<Byte>(a, b, digits[0], half) + (kHasLowOffset ? offsets[0] : I16{});
    const I16 middle =
        I16(U16(multiply_add_bytes<Byte>(a, b, digits[1], half)) + U16(offsets[1]) + U16(low >> kDigitBits));
    const I16 high = multiply_add_bytes<Byte>(a, b, digits[2], half) + (middle >> kDigitBits);
    return {.middle = middle, .high = add_saturating(high, offsets[2])};
  }
};

// ratio_a * a + ratio_b * b + offset as a DigitSum, which takes two thirds of the float formula's time. A
// unit is 2^-(shift + 7) of a result's LSB. The offset includes the largest difference from the float
// formula, so a sum is never below that formula's, and rounds to the same integer unless it is under
// `tie_margin` units above a tie.
template <class Byte>
struct FixedPointAdd : DigitSum<Byte> {
  using DigitSum<Byte>::kDigitBits;
  using DigitSum<Byte>::kRadix;
  using DigitSum<Byte>::kMaxLeadingDigitSum;
  // With a smaller shift, too many values are within the margin of a tie.
  static constexpr int kMinShift = 4;

  I16 integer_multiplier;   // 2^(15 - shift)
  U16 fraction_multiplier;  // 2^(16 - shift)
  I16 tie_threshold;        // INT16_MIN + tie_margin

  // Returns false if the ratios or zero points are too large for 16 bits.
  QOPS_INLINE bool initialize(const AffineTile& tile) {
    const auto get_parameter = [&](Slot slot) { return double(load<float>(tile.operands[slot].data)); };
    const double ratios[2] = {get_parameter(kInScale) * get_parameter(kOutScale),
                              get_parameter(kOtherScale) * get_parameter(kOutScale)};
    const double real_offset = load<int32_t>(tile.operands[kOutZero].data) -
                               ratios[0] * get_parameter(kInZero) - ratios[1] * get_parameter(kOtherZero);
    // Rounding may add 1 to each leading digit. The highest offset must fit int16.
    const double magnitude =
        std::max((ratios[0] + ratios[1]) / (kMaxLeadingDigitSum - 2), std::abs(real_offset) / 32000);
    int shift = kDigitBits;
    for (; magnitude * (1 << shift) > 1; --shift) {
      if (shift == kMinShift) return false;
    }

    const double units_per_lsb = kRadix << shift;
    // The float formula rounds the two terms, and then twice a sum that saturates beyond 256 LSBs.
    double error = (UINT8_MAX * (ratios[0] + ratios[1]) + 2 * 257) * 0x1.001p-24 * units_per_lsb;
    double offset = real_offset * units_per_lsb;
    int32_t multipliers[2];
    for (int operand = 0; operand < 2; ++operand) {
      multipliers[operand] = ratios[operand] * units_per_lsb * kRadix + 0.5;
      // Centers the multiplier's rounding error on the operand's range.
      const double residual = ratios[operand] * units_per_lsb - double(multipliers[operand]) / kRadix;
      offset += residual * (127.5 - kUnsignedOffset<Byte>);
      error += std::abs(residual) * 127.5;
    }
    // Truncating the lowest digit's product subtracts under 1 unit. Rounding the offset up compensates for
    // that, so that no sum is below the float formula's.
    const int32_t integer_offset = std::floor(offset + error) + 1;
    const int tie_margin = std::floor(integer_offset - offset + error) + 1;
    tie_threshold = splat<I16>(INT16_MIN + tie_margin);
    this->set_multipliers(multipliers);
    // The middle offset is in [128, 255], which keeps the middle sum within int16.
    this->offsets[1] = splat<I16>((integer_offset & (kRadix - 1)) + kRadix);
    this->offsets[2] = splat<I16>((integer_offset >> kDigitBits) - 1);
    integer_multiplier = splat<I16>(1 << (15 - shift));
    fraction_multiplier = splat<U16>(1 << (16 - shift));
    return true;
  }

  // Returns whether `sums` holds the float formula's results.
  QOPS_INLINE bool compute_sums(U8 a, U8 b, Vec<Byte>& sums) const {
    I16 integers[2];
    I16 fractions[2];
    QOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [middle, high] = this->template compute_half<false>(a, b, half);
      integers[half] = multiply_high_rounded(high, integer_multiplier);
      // INT16_MIN plus the units above a tie, if those are under 128; otherwise larger.
      fractions[half] = I16(U16(high) * fraction_multiplier | (U16(middle) & uint16_t(kRadix - 1)));
    }
    sums = narrow_to_bytes<Byte>(integers[0], integers[1]);
    return !is_any_true(U8(tie_threshold > min(fractions[0], fractions[1])));
  }

  // Scales such as 0.05, 0.05 and 0.1 put many sums on ties. This detects them on pseudorandom operands.
  QOPS_INLINE bool has_frequent_ties() const {
    constexpr int kSampleCount = 16;
    U32 state;
    for (int i = 0; i < kLanes; ++i) state[i] = 0x9e3779b9u * (i + 1) * (i + 1);
    int tie_count = 0;
    for (int i = 0; i < kSampleCount; ++i) {
      const U8 a = U8(state);
      state ^= state << 13;
      state ^= state >> 17;
      state ^= state << 5;
      Vec<Byte> sums;
      tie_count += !compute_sums(a, U8(state), sums);
    }
    return tie_count > kSampleCount / 4;
  }
};

template <class Byte, bool kBothVary, bool kClamps>
struct FixedPointByteAdd : FloatByteAdd<Byte, kBothVary, kClamps> {
  using Fallback = FloatByteAdd<Byte, kBothVary, kClamps>;
  FixedPointAdd<Byte> fixed_point;

  QOPS_INLINE FixedPointByteAdd(const AffineTile& tile, const FixedPointAdd<Byte>& fixed_point)
      : Fallback(tile), fixed_point(fixed_point) {}

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    const U8 a_bytes = load_addend(this->a.codes, true, index, access);
    const U8 b_bytes = load_addend(this->b.codes, kBothVary, index, access);
    Vec<Byte> sums;
    if (__builtin_expect(!fixed_point.compute_sums(a_bytes, b_bytes, sums), false))
      sums = Fallback::compute_sums(a_bytes, b_bytes);
    this->store_sums(sums, index, access);
  }
};

template <class Byte, bool kBothVary, bool kClamps>
void select_add_arithmetic(const AffineTile& tile) {
  if constexpr (kHasByteArithmetic) {
    constexpr int64_t kMinFixedPointElements = 2048;  // to amortize the set-up
    FixedPointAdd<Byte> fixed_point;
    if (tile.rows * tile.columns >= kMinFixedPointElements && fixed_point.initialize(tile) &&
        !fixed_point.has_frequent_ties()) {
      return run_formula<FixedPointByteAdd<Byte, kBothVary, kClamps>>(tile, fixed_point);
    }
  }
  run_formula<FloatByteAdd<Byte, kBothVary, kClamps>>(tile);
}

// At least one operand must vary along the rows.
template <class Byte>
void run_byte_add(AffineTile tile) {
  if (!tile.operands[kIn].varies) {
    std::swap(tile.operands[kIn], tile.operands[kOther]);
    std::swap(tile.operands[kInZero], tile.operands[kOtherZero]);
    std::swap(tile.operands[kInScale], tile.operands[kOtherScale]);
  }
  if (!tile.operands[kOther].varies) return select_add_arithmetic<Byte, false, true>(tile);
  if (needs_byte_clamp(tile.spec)) return select_add_arithmetic<Byte, true, true>(tile);
  select_add_arithmetic<Byte, true, false>(tile);
}

}  // namespace
}  // namespace qops
