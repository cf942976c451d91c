// The dot products that the microkernel can run on. All of them multiply exactly. Each one defines:
//
//   Operand, Sum     a 32-bit lane holds 4 / sizeof(Operand) operands, and `dot` adds their products to a Sum
//   reduce           a Sum as I32 or F32
//   kInstructions    in `dot`
//   kRows            of the register tile
//
// and, for block-scaled formats:
//
//   is_exact_for     whether it can serve a pair of formats, if it cannot serve all
//   decode           one code per byte to operands, without the block's scale
//   kFractionBits    an operand is its element times 2^kFractionBits
//   kRunSteps        how many dot products a Sum can hold
//   kScales          how many scales an rhs block has
//   kVectors         of channels, in the register tile
#pragma once

#include "kernels/formats/elements.h"
#include "kernels/gemm/gemm_kernel.h"

namespace qops {
namespace {

// A decoded vector of codes. Operand i of each lane of part p comes from that lane's byte i * kPartCount + p.
template <int kPartCount>
struct Operands {
  U32 parts[kPartCount];
};

struct DotDefaults {
  static constexpr bool kHasResiduals = false;
  static constexpr bool kHasUnsignedOperand = false;
  static constexpr int kInstructions = 1;
  static constexpr int kScales = 1;
  static constexpr int kRows = 6;
  static constexpr int kVectors = 2;
  template <Format F>
  static constexpr int kFractionBits = kFormats[F].fraction_bits();

  template <class Sum>
  static QOPS_INLINE Sum reduce(Sum sum) {
    return sum;
  }
};

// Where one side of the dot product must be unsigned, that side is offset, and sums start at minus the
// offset's compensation.
struct Int8Dot : DotDefaults {
  using Operand = uint8_t;
  using Sum = I32;
  static constexpr bool kHasUnsignedOperand = kUnsignedDot;
  static constexpr int kRunSteps = 8;

  static constexpr bool is_exact_for(const ElementType& a, const ElementType& b) {
    return a.max_units() <= 128 && b.max_units() <= 128;
  }

  template <Format F, int kOffset>
  alignas(64) static constexpr auto kTable = [] {
    std::array<uint8_t, 64> table{};
    for (int code = 0; code < 64; ++code) table[code] = kFormats[F].units(code) + kOffset;
    return table;
  }();

  template <Format F, int kOffset = 0>
  static QOPS_INLINE Operands<1> decode(U8 codes) {
    if constexpr (kFormats[F].is_integer()) {
      return {U32(codes + uint8_t(kOffset))};
    } else if constexpr (kFormats[F].bits() == 4) {
      return {U32(shuffle_bytes(repeat_piece(kTable<F, kOffset>.data()), codes & 15))};
    } else if constexpr (kHasWideLookup) {
      return {U32(lookup_64(kTable<F, kOffset>.data(), codes))};
    } else {
      // Codes under 16 are their own magnitude, and no magnitude is less than its code.
      static_assert(kFormats[F].bits() == 6 && kFormats[F].units(15) == 15);
      const U8 magnitude_codes = codes & 31;
      const U8 large = shuffle_bytes(repeat_piece(kTable<F, 0>.data() + 16), magnitude_codes - 16);
      return {U32(U8(apply_sign(I8(max(large, magnitude_codes)), I8(U16(codes) << 2))) + uint8_t(kOffset))};
    }
  }
  template <class V>
  static QOPS_INLINE I32 dot(I32 sum, V a, V b) {
    return dot_bytes(sum, a, b);
  }
};

// Without a byte dot product: sums of 16 bits, which may wrap as long as the run's true sum fits.
template <int kSteps>
struct Int8PairDot : Int8Dot {
  using Sum = I16;
  static constexpr int kInstructions = 2;
  static constexpr int kRunSteps = kSteps;

  static constexpr bool is_exact_for(const ElementType& a, const ElementType& b) {
    return Int8Dot::is_exact_for(a, b) && 2 * kSteps * a.max_units() * b.max_units() <= INT16_MAX;
  }
  static QOPS_INLINE I16 dot(I16 sum, U32 a, U32 b) { return dot_byte_pairs(sum, a, b); }
  static QOPS_INLINE I32 reduce(I16 sum) { return dot_words(I32{}, U32(sum), U32(splat<I16>(1))); }
};

struct Int16Dot : DotDefaults {
  using Operand = uint16_t;
  using Sum = WordSums;
  static constexpr int kInstructions = kIsAvx && kHasInt8Dot ? 1 : 2;
  static constexpr int kRunSteps = 16;
  template <Format F>
  static constexpr int kFractionBits =
      kFormats[F].is_float8() ? -get_split_exponent(kFormats[F]) : kFormats[F].fraction_bits();

  static constexpr bool is_exact_for(const ElementType& a, const ElementType& b) {
    return !a.is_float8() && !b.is_float8();
  }

  // A float's operand is significand * multiplier, each of which fits a byte. Of the 16 largest exponents,
  // those that are flagged take the significand from the second half of its table: with the leading one if
  // the format's subnormals are operands, and else shifted left.
  struct Tables {
    uint8_t multipliers[16];  // 0 for residuals
    uint8_t flags[16];        // 0 or 8
    uint8_t significands[16];
  };
  template <Format F>
  static constexpr int kFirstExponent = std::max(0, (1 << kFormats[F].exponent_bits) - 16);
  template <Format F, int kExtraBits>
  static constexpr Tables kTables = [] {
    constexpr BlockFormat format = kFormats[F];
    constexpr int kLeadingOne = 1 << format.mantissa_bits;
    constexpr int kShift = format.is_float8() ? 6 + kExtraBits - format.mantissa_bits : 0;
    Tables tables{};
    for (int mantissa = 0; mantissa < kLeadingOne; ++mantissa) {
      tables.significands[mantissa] = mantissa + (format.is_float8() ? kLeadingOne : 0);
      tables.significands[8 + mantissa] = (mantissa + kLeadingOne) << kShift;
    }
    for (int index = 0; index < std::min(16, 1 << format.exponent_bits); ++index) {
      const int code = ((kFirstExponent<F> + index) << format.mantissa_bits) + 1;
      if (format.is_float8() && is_residual(format, code, kExtraBits)) continue;
      const int operand = format.value(code) * power_of_two(kFractionBits<F> + kExtraBits);
      tables.flags[index] = operand >= tables.significands[9] ? 8 : 0;
      tables.multipliers[index] = operand / tables.significands[tables.flags[index] + 1];
    }
    return tables;
  }();

  template <Format F>
  static QOPS_INLINE U8 look_up_exponents(const uint8_t* table, U8 codes) {
    const U8 exponents =
        U8(U16(codes) >> kFormats[F].mantissa_bits) & uint8_t((1 << kFormats[F].exponent_bits) - 1);
    return shuffle_bytes(repeat_piece(table), exponents - uint8_t(kFirstExponent<F>));
  }

  static QOPS_INLINE Operands<2> widen_signed(U8 bytes) {
    return {U32(I16(U16(bytes) << 8) >> 8), U32(I16(bytes) >> 8)};
  }

  template <Format F, int = 0, int kExtraBits = 0>
  static QOPS_INLINE Operands<2> decode(U8 codes) {
    constexpr BlockFormat format = kFormats[F];
    if constexpr (format.is_integer()) {
      return widen_signed(codes);
    } else if constexpr (format.max_units() <= INT8_MAX) {
      return widen_signed(U8(Int8Dot::decode<F>(codes).parts[0]));
    } else {
      const U8 mantissas = codes & uint8_t((1 << format.mantissa_bits) - 1);
      const U32 significands =
          U32(shuffle_bytes(repeat_piece(kTables<F, kExtraBits>.significands),
                            mantissas | look_up_exponents<F>(kTables<F, kExtraBits>.flags, codes)));
      const U32 multipliers =
          U32(apply_sign(I8(look_up_exponents<F>(kTables<F, kExtraBits>.multipliers, codes)),
                         I8(U16(codes) << (8 - format.bits()))));
      return {U32(dot_byte_pairs(I16{}, significands, multipliers & 0x00ff00ff)),
              U32(dot_byte_pairs(I16{}, significands, multipliers & 0xff00ff00))};
    }
  }
  static QOPS_INLINE Sum dot(Sum sum, U32 a, U32 b) { return dot_words(sum, a, b); }
  static QOPS_INLINE I32 reduce(Sum sum) { return reduce_word_sums(sum); }
};

struct Float32Dot : DotDefaults {
  using Operand = uint32_t;
  using Sum = F32;
  static constexpr int kRunSteps = 32;
  static constexpr int kVectors = kRegisters / 8;
  template <Format F>
  static constexpr int kFractionBits =
      kFormats[F].is_float8() ? -kHalfExponentOffset<F> : kFormats[F].fraction_bits();

  // If kReorders, an 8-bit float skips a shuffle, and get_reordered_byte gives each operand's source.
  template <Format F, int = 0, bool kReorders = false>
  static QOPS_INLINE Operands<4> decode(U8 codes) {
    if constexpr (kFormats[F].is_float8()) {
      const U16 words = kReorders ? U16(codes) : deinterleave_words(U16(codes));
      const U8 even = U8(to_half_bits<F>(words, 0));
      const U8 odd = U8(to_half_bits<F>(words, 8));
      return {U32(from_halves(even, 0)), U32(from_halves(odd, 0)), U32(from_halves(even, 1)),
              U32(from_halves(odd, 1))};
    } else if constexpr (kHasByteArithmetic && !kFormats[F].is_integer()) {
      // Table lookups on bytes take fewer instructions than decoding each part.
      const auto [even, odd] = Int16Dot::decode<F>(codes).parts;
      const auto convert = [](I32 values) { return U32(__builtin_convertvector(values, F32)); };
      return {convert(I32(even << 16) >> 16), convert(I32(odd << 16) >> 16), convert(I32(even) >> 16),
              convert(I32(odd) >> 16)};
    } else {
      const auto decode_byte = [&](int byte) {
        return U32(decode_finite<F>(U32(codes), 8 * byte, kFractionBits<F>));
      };
      return {decode_byte(0), decode_byte(1), decode_byte(2), decode_byte(3)};
    }
  }
  static constexpr int get_reordered_byte(int part, int lane) {
    return 2 * (part / 2 * kLanes + lane) + part % 2;
  }

  static QOPS_INLINE F32 dot(F32 sum, U32 a, U32 b) { return multiply_add(F32(a), F32(b), sum); }
};

struct Bfloat16Dot : DotDefaults {
  using Operand = uint16_t;
  using Sum = F32;
  static constexpr int kRunSteps = 16;
  static constexpr int kVectors = kRegisters / 8;
  template <Format F>
  static constexpr int kFractionBits = kFormats[F].is_integer() ? kFormats[F].fraction_bits() : 0;

  // Byte 0 or 1 of each code's bfloat16 value.
  template <Format F, int kByte>
  alignas(64) static constexpr auto kTable = [] {
    std::array<uint8_t, 128> table{};
    for (int code = 0; code < 128; ++code)
      table[code] = get_float_bits(kFormats[F].value(code)) >> (16 + 8 * kByte);
    return table;
  }();

  template <Format F, int = 0>
  static QOPS_INLINE Operands<2> decode(U8 codes) {
    if constexpr (kFormats[F].is_integer()) {
      const auto& [a, b, c, d] = Float32Dot::decode<F>(codes).parts;
      return {a >> 16 | c, b >> 16 | d};
    } else {
      const auto lookup = [&](const uint8_t* table) {
        return kFormats[F].is_float8() ? lookup_128(table, codes) : lookup_64(table, codes);
      };
      const U8 low = lookup(kTable<F, 0>.data());
      const U8 high = lookup(kTable<F, 1>.data()) | (kFormats[F].is_float8() ? codes & 0x80 : U8{});
      return {U32(join_bytes(low, high, 0)), U32(join_bytes(low, high, 1))};
    }
  }
  template <class V>
  static QOPS_INLINE F32 dot(F32 sum, V a, V b) {
    return dot_bfloat16(sum, a, b);
  }
};

// Int16Dot for 8-bit floats, whose range exceeds int16. Elements that are far smaller than the format's
// largest, or not finite, are residuals: their operand is 0, and the accumulator adds their products in
// float32. In normally distributed data, about one element in 400 is a residual.
struct SplitInt16Dot : Int16Dot {
  static constexpr bool kHasResiduals = true;

  // For each exponent, its largest operand with an extra bit, in units of kMagnitudeUnit and rounded up.
  static constexpr int kMagnitudeUnit = 512;
  template <Format F>
  static constexpr auto kMaxMagnitudes = [] {
    std::array<uint8_t, 16> magnitudes{};
    for (int index = 0; index < 16; ++index) {
      const int code = std::min(((kFirstExponent<F> + index + 1) << kFormats[F].mantissa_bits) - 1,
                                kFormats[F].largest_code);
      magnitudes[index] =
          divide_up(kFormats[F].value(code) * power_of_two(kFractionBits<F> + 1), kMagnitudeUnit);
    }
    return magnitudes;
  }();

  // Whether, with an extra bit, each channel's sum fits int32 for any lhs. `words` is a block of each
  // channel.
  template <Format F>
  static QOPS_INLINE bool can_use_extra_bit(const U32* words, I32 is_channel) {
    constexpr int kMaxLhsOperand = 7 << 10;
    U8 magnitudes{};
    QOPS_UNROLL
    for (int word = 0; word < kBlock / 4; ++word)
      magnitudes += look_up_exponents<F>(kMaxMagnitudes<F>.data(), U8(words[word]));
    const I32 sums = Int8PairDot<1>::reduce(dot_byte_pairs(I16{}, U32(magnitudes), U32(splat<U8>(1))));
    return !is_any_true(U8((sums > INT32_MAX / kMaxLhsOperand / kMagnitudeUnit) & is_channel));
  }

  // 0xff in the bytes for which is_residual holds.
  template <Format F, int kExtraBits = 0>
  static QOPS_INLINE U8 find_residuals(U8 codes) {
    static_assert(kFormats[F].is_float8());
    return U8((look_up_exponents<F>(kTables<F, kExtraBits>.multipliers, codes) == 0) &
              (I8(codes & 0x7f) > 0));
  }
};

// Int16Dot for affine operands, by Winograd's inner product: a0 * b0 + a1 * b1 is (a0 + b1) * (a1 + b0) less
// a0 * a1 and b0 * b1, which depend on one operand each. It takes as many instructions, but half the
// multiplications, which have fewer ports.
struct InnerProductDot : Int16Dot {
  static constexpr int kRows = 4;
};

// For an rhs that has a scale for each half of a block. Each half is one run.
template <class Dot>
struct HalfBlockDot : Dot {
  static constexpr int kScales = 2;
  static constexpr int kRunSteps = kBlock / kScales * sizeof(typename Dot::Operand) / 4;
  static_assert(kRunSteps <= Dot::kRunSteps);
};

// What decode adds to the side that must be unsigned.
template <class Dot, Format F>
constexpr int kUnsignedOperandOffset = Dot::kHasUnsignedOperand ? kFormats[F].max_units() : 0;

}  // namespace
}  // namespace qops
