// The formulas that reproduce other runtimes, as stated at AffineKernels in affine_kernels.h.
#pragma once

#include "kernels/elementwise/byte_add.h"
#include "kernels/elementwise/formulas.h"

namespace qops {
namespace {

template <class Work>
using OnnxQuantize = Quantize<Work, Apply::divide>;

template <class Work>
struct TvmRequantize {
  using WorkingType = Work;

  InputStage<Work> in;
  ParameterStage<int32_t> out_zero;
  OutputStage<Work> out;
  bool rounds_half_up;

  QOPS_INLINE TvmRequantize(const AffineTile& tile)
      : in(tile),
        out_zero(tile.operands[kOutZero]),
        out(tile),
        rounds_half_up(out.rounding == Rounding::half_up) {
    // The zero point is added before rounding, so the output stage has none.
    out.zero = make_zero_operand();
    if (rounds_half_up) out.rounding = Rounding::half_even;
  }
  static double get_ratio(const AffineTile& tile) {
    return double(load<Work>(tile.operands[kInScale].data)) / load<Work>(tile.operands[kOutScale].data);
  }
  QOPS_INLINE void next_row() {
    in.next_row();
    out_zero.next_row();
    out.next_row();
  }

  // For float32 scales, dividing in float32 equals dividing in float64 and rounding to float32.
  static QOPS_INLINE Lanes<Work> compute_ratio(Lanes<Work> in_scale, Lanes<Work> out_scale) {
    return min(in_scale / out_scale, broadcast(std::numeric_limits<Work>::max()));
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    Step<Lanes<Work>> values = in.load_centered(index, access);
    if (in.scale.varies || out.scale.varies) {
      const Step<Lanes<Work>> in_scales = in.scale.load_step(index);
      const Step<Lanes<Work>> out_scales = out.scale.load_step(index);
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) values.v[v] = values.v[v] * compute_ratio(in_scales.v[v], out_scales.v[v]);
    } else {
      const Lanes<Work> ratio = compute_ratio(in.scale.uniform, out.scale.uniform);
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) values.v[v] = values.v[v] * ratio;
    }
    const Step<I32> zeros = out_zero.load_step(index);
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) values.v[v] = values.v[v] + convert<Work>(zeros.v[v]);
    if (rounds_half_up) {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) values.v[v] = round_down(values.v[v] + broadcast(Work(0.5)));
    }
    out.round_and_store(values, index, access);
  }
};

// xnnpack_add before its zero point and clamp: (multipliers[0] * a + multipliers[1] * b + offset) >> shift.
struct ShiftedSum {
  int32_t multipliers[2];
  int shift;
  int32_t offset;

  QOPS_INLINE ShiftedSum(const AffineTile& tile) {
    const auto get_parameter = [&](Slot slot) { return load<int32_t>(tile.operands[slot].data); };
    multipliers[0] = get_parameter(kInScale);
    multipliers[1] = get_parameter(kOtherScale);
    shift = get_parameter(kOutShift);
    offset = (1 << (shift - 1)) - multipliers[0] * get_parameter(kInZero) -
             multipliers[1] * get_parameter(kOtherZero);
  }
};

// In 32-bit lanes, for any parameters.
struct XnnpackAdd : Add<float> {
  ShiftedSum sum;

  QOPS_INLINE XnnpackAdd(const AffineTile& tile) : Add(tile), sum(tile) {}

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    Step<I32> sums = a.load_codes(index, access);
    const Step<I32> other = b.load_codes(index, access);
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v)
      sums.v[v] =
          (sums.v[v] * sum.multipliers[0] + other.v[v] * sum.multipliers[1] + sum.offset) >> sum.shift;
    out.store_rounded(sums, index, access);
  }
};

// In 16-bit lanes. uint8 operands and results are converted to and from int8.
// If kIsCommonCase, both operands vary and the result needs no clamp.
template <class Byte, bool kIsCommonCase>
struct XnnpackDigitAdd : Add<float> {
  using Digits = DigitSum<std::make_signed_t<Byte>>;
  static constexpr uint8_t kSignFlip = kUnsignedOffset<int8_t> - kUnsignedOffset<Byte>;

  Digits digit_sum;
  I16 shift_multiplier;
  I8 quant_min;
  I8 quant_max;

  QOPS_INLINE XnnpackDigitAdd(const AffineTile& tile) : Add(tile) {}

  // Returns false if the parameters are out of range for 16 bits.
  QOPS_INLINE bool initialize(const AffineTile& tile) {
    constexpr int kLowBits = 2 * Digits::kDigitBits;
    const ShiftedSum sum(tile);
    const int64_t offset = sum.offset + int64_t(kSignFlip) * (sum.multipliers[0] + sum.multipliers[1]) +
                           (int64_t(load<int32_t>(tile.operands[kOutZero].data) - kSignFlip) << sum.shift);
    // Above 8, a sum that saturates int16 would not saturate int8. Under 2, its multiplier exceeds int16.
    const int high_shift = sum.shift - kLowBits;
    const int leading_digit_sum = (sum.multipliers[0] >> kLowBits) + (sum.multipliers[1] >> kLowBits);
    if (high_shift < 2 || high_shift > 8 || leading_digit_sum > Digits::kMaxLeadingDigitSum ||
        std::abs(offset >> kLowBits) > INT16_MAX)
      return false;
    digit_sum.set_multipliers(sum.multipliers);
    digit_sum.offsets[0] = splat<I16>(offset & (Digits::kRadix - 1));
    digit_sum.offsets[1] = splat<I16>(offset >> Digits::kDigitBits & (Digits::kRadix - 1));
    digit_sum.offsets[2] = splat<I16>(offset >> kLowBits);
    shift_multiplier = splat<I16>(1 << (16 - high_shift));
    quant_min = splat<I8>(tile.spec.quant_min - kSignFlip);
    quant_max = splat<I8>(tile.spec.quant_max - kSignFlip);
    return true;
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    const U8 a_bytes = load_addend(a.codes, kIsCommonCase || a.codes.varies, index, access) ^ kSignFlip;
    const U8 b_bytes = load_addend(b.codes, kIsCommonCase || b.codes.varies, index, access) ^ kSignFlip;
    const auto compute_half = [&](int half) {
      return multiply_high(digit_sum.template compute_half<true>(a_bytes, b_bytes, half).high,
                           shift_multiplier);
    };
    I8 sums = narrow_to_bytes<int8_t>(compute_half(0), compute_half(1));
    if constexpr (!kIsCommonCase) sums = clamp(sums, quant_min, quant_max);
    store_vectors(out.out.data, index, {U8(sums) ^ kSignFlip}, access);
  }
};

template <class Byte, bool kIsCommonCase>
QOPS_NOINLINE void select_xnnpack_arithmetic(const AffineTile& tile) {
  if constexpr (kHasByteArithmetic) {
    XnnpackDigitAdd<Byte, kIsCommonCase> formula(tile);
    if (formula.initialize(tile)) return for_each_step(tile, formula);
  }
  run_formula<XnnpackAdd>(tile);
}

inline void run_xnnpack_add(const AffineTile& tile) {
  const bool is_common_case =
      tile.operands[kIn].varies && tile.operands[kOther].varies && !needs_byte_clamp(tile.spec);
  if (tile.spec.in == DType::int8)
    return is_common_case ? select_xnnpack_arithmetic<int8_t, true>(tile)
                          : select_xnnpack_arithmetic<int8_t, false>(tile);
  is_common_case ? select_xnnpack_arithmetic<uint8_t, true>(tile)
                 : select_xnnpack_arithmetic<uint8_t, false>(tile);
}

struct LitertAdd : Add<double> {
  Doubles a_offset;
  Doubles b_offset;
  Doubles out_offset;

  QOPS_INLINE LitertAdd(const AffineTile& tile)
      : Add(tile),
        a_offset(get_rounding_offset(tile, kInScale)),
        b_offset(get_rounding_offset(tile, kOtherScale)),
        out_offset(get_rounding_offset(tile, kOutScale)) {
    a.scale.uniform = a.scale.uniform * broadcast(kLitertInputFactor);
    b.scale.uniform = b.scale.uniform * broadcast(kLitertInputFactor);
  }
  static QOPS_INLINE Doubles get_rounding_offset(const AffineTile& tile, Slot scale) {
    return broadcast(compute_rounding_offset(to_fixed_point(load<double>(tile.operands[scale].data))));
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    constexpr auto round_product = Rescale<Rounding::twice>::round_product;
    const Doubles shift = broadcast(kIntegerShift);
    Step<Doubles> values = a.load_centered(index, access);
    const Step<Doubles> other = b.load_centered(index, access);
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) {
      const Doubles sum = round_product(values.v[v], a.scale.uniform, a_offset) - shift +
                          round_product(other.v[v], b.scale.uniform, b_offset) - shift;
      values.v[v] = round_product(sum, out.scale.uniform, out_offset);
    }
    out.store_shifted(values, index, access);
  }
};

}  // namespace
}  // namespace qops
