// The stages that the affine operators are composed of: parameters, dequantization and quantization. Dtypes
// and options are run-time branches in each step, unless run_specialized makes them constants.
#pragma once

#include "kernels/elementwise/working_type.h"

namespace qops {
namespace {

// The row pointer of one operand. Stages hold copies, because a byte store may alias the tile.
struct RowCursor {
  uint8_t* data;
  int64_t stride;
  bool varies;

  QOPS_INLINE RowCursor(const TileOperand& operand)
      : data(operand.data), stride(operand.stride), varies(operand.varies) {}
  QOPS_INLINE void next_row() { data += stride; }
};

// A uniform parameter of 0, in any type.
inline TileOperand make_zero_operand() {
  static constexpr uint64_t kZero = 0;
  return {.data = reinterpret_cast<uint8_t*>(const_cast<uint64_t*>(&kZero))};
}

enum class Apply { add, subtract, multiply, divide };

template <class T>
struct ParameterStage : RowCursor {
  Lanes<T> uniform;

  QOPS_INLINE ParameterStage(const TileOperand& operand)
      : RowCursor(operand), uniform(broadcast(load<T>(data))) {}
  QOPS_INLINE void next_row() { uniform = broadcast(load<T>(data += stride)); }

  QOPS_INLINE Lanes<T> load_vector(int64_t index, int v) const {
    return load_lanes(reinterpret_cast<const T*>(data) + index + v * kLanes);
  }
  QOPS_INLINE Step<Lanes<T>> load_step(int64_t index) const {
    if (!varies) return {uniform, uniform, uniform, uniform};
    return {load_vector(index, 0), load_vector(index, 1), load_vector(index, 2), load_vector(index, 3)};
  }
  // Unlike load_step, this copies no registers.
  template <Apply kApply>
  QOPS_INLINE void apply(Step<Lanes<T>>& step, int64_t index) const {
    if (varies) {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) step.v[v] = apply_operation<kApply>(step.v[v], load_vector(index, v));
    } else {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) step.v[v] = apply_operation<kApply>(step.v[v], uniform);
    }
  }
  template <Apply kApply>
  static QOPS_INLINE Lanes<T> apply_operation(Lanes<T> a, Lanes<T> b) {
    if constexpr (kApply == Apply::divide) return a / b;
    return kApply == Apply::add ? a + b : kApply == Apply::subtract ? a - b : a * b;
  }
};

// An integer operand with its zero point and scale.
template <class Work>
struct InputStage {
  RowCursor codes;
  DType dtype;
  ParameterStage<Work> zero;
  ParameterStage<Work> scale;
  bool symmetric = !zero.varies && !zero.stride && load<Work>(zero.data) == 0;

  QOPS_INLINE InputStage(const AffineTile& tile, Slot data = kIn, Slot zero = kInZero, Slot scale = kInScale)
      : codes(tile.operands[data]),
        dtype(tile.spec.in),
        zero(tile.operands[zero]),
        scale(tile.operands[scale]) {}
  QOPS_INLINE void next_row() {
    codes.next_row();
    zero.next_row();
    scale.next_row();
  }

  template <class Access>
  QOPS_INLINE Step<I32> load_codes(int64_t index, Access access) const {
    return __builtin_expect(codes.varies, true) ? load_integers(dtype, codes.data, index, access)
                                                : repeat_integer(dtype, codes.data);
  }

  template <class Access>
  QOPS_INLINE Step<Lanes<Work>> load_centered(int64_t index, Access access) const {
    const Step<I32> integers = load_codes(index, access);
    Step<Lanes<Work>> step;
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) step.v[v] = convert<Work>(integers.v[v]);
    if (!symmetric) zero.template apply<Apply::subtract>(step, index);
    return step;
  }

  template <class Access>
  QOPS_INLINE Step<Lanes<Work>> dequantize_values(int64_t index, Access access) const {
    Step<Lanes<Work>> step = load_centered(index, access);
    scale.template apply<Apply::multiply>(step, index);
    return step;
  }
};

template <class Byte>
QOPS_INLINE Vec<Byte> add_and_narrow(const I16 (&halves)[2], const I16 (&zeros)[2]) {
  return narrow_to_bytes<Byte>(add_saturating(halves[0], zeros[0]), add_saturating(halves[1], zeros[1]));
}

// Adding this rounds a double to an integer, which then sits in the low bits of the sum.
constexpr double kIntegerShift = 0x1.8p52;

// The integer result, with its scale, zero point and range.
template <class Work>
struct OutputStage {
  RowCursor out;
  DType dtype;
  Rounding rounding;
  bool bounded;
  int32_t quant_min;
  int32_t quant_max;
  ParameterStage<Work> scale;
  ParameterStage<int32_t> zero;

  QOPS_INLINE OutputStage(const AffineTile& tile)
      : out(tile.operands[kOut]),
        dtype(tile.spec.out),
        rounding(tile.spec.rounding),
        bounded(tile.spec.bounded),
        quant_min(tile.spec.quant_min),
        quant_max(tile.spec.quant_max),
        scale(tile.operands[kOutScale]),
        zero(tile.operands[kOutZero]) {}
  QOPS_INLINE void next_row() {
    out.next_row();
    scale.next_row();
    zero.next_row();
  }

  template <class Access>
  QOPS_INLINE void quantize_values(Step<Lanes<Work>> step, int64_t index, Access access) const {
    scale.template apply<Apply::multiply>(step, index);
    round_and_store(step, index, access);
  }

  template <class Access>
  QOPS_INLINE void round_and_store(Step<Lanes<Work>> step, int64_t index, Access access) const {
    if (__builtin_expect(rounding != Rounding::half_even, false)) {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) step.v[v] = break_ties(step.v[v], rounding);
    }
    Step<Doubles> shifted;
    if constexpr (std::is_same_v<Work, float>) {
      if (__builtin_expect(dtype != DType::int32, true)) {
        return store_rounded(round_floats(step), index, access);
      }
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) shifted.v[v] = to_doubles(step.v[v]) + broadcast(kIntegerShift);
    } else {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) shifted.v[v] = step.v[v] + broadcast(kIntegerShift);
    }
    if (!bounded) {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) shifted.v[v] = replace_nan(shifted.v[v], kIntegerShift);
    }
    store_shifted(shifted, index, access);
  }

  QOPS_INLINE Step<I32> round_floats(const Step<F32>& step) const {
    Step<I32> rounded;
    if (bounded || kOverflowGivesInt32Min) {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) rounded.v[v] = round_to_int(step.v[v]);
      // Testing for overflow takes fewer instructions than preventing it.
      const auto& [a, b, c, d] = rounded.v;
      if (bounded || __builtin_expect(!is_any_true(U8(min(min(a, b), min(c, d)) == INT32_MIN)), true))
        return rounded;
    }
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) rounded.v[v] = round_to_int_saturating(step.v[v]);
    return rounded;
  }

  // Takes integers plus kIntegerShift.
  template <class Access>
  QOPS_INLINE void store_shifted(Step<Doubles> shifted, int64_t index, Access access) const {
    Step<I32> codes;
    if (!bounded && dtype == DType::int32) {
      const Doubles low = broadcast(kIntegerShift + quant_min);
      const Doubles high = broadcast(kIntegerShift + quant_max);
      const Step<I32> zeros = zero.load_step(index);
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v)
        codes.v[v] = get_low_words(clamp(shifted.v[v] + to_doubles(zeros.v[v]), low, high));
      return store_vectors(out.data, index, codes.v, access);
    }
    if (!bounded) {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) {
        shifted.v[v] = clamp(shifted.v[v], broadcast(kIntegerShift - kSaturationLimit),
                             broadcast(kIntegerShift + kSaturationLimit));
      }
    }
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) codes.v[v] = get_low_words(shifted.v[v]);
    store_rounded(codes, index, access);
  }

  template <class V>
  QOPS_INLINE V clamp_to_range(V codes) const {
    return clamp(codes, splat<V>(quant_min), splat<V>(quant_max));
  }

  // For an int32 result, adding the zero point to `codes` must not overflow.
  template <class Access>
  QOPS_INLINE void store_rounded(Step<I32> codes, int64_t index, Access access) const {
    const auto& [a, b, c, d] = codes.v;
    if (dtype == DType::int8 || dtype == DType::uint8) {
      const Step<I32> zeros = zero.load_step(index);
      const I16 halves[] = {narrow_to_int16(a, b), narrow_to_int16(c, d)};
      const I16 zero_halves[] = {narrow_to_int16(zeros.v[0], zeros.v[1]),
                                 narrow_to_int16(zeros.v[2], zeros.v[3])};
      const U8 bytes = dtype == DType::int8 ? U8(clamp_to_range(add_and_narrow<int8_t>(halves, zero_halves)))
                                            : clamp_to_range(add_and_narrow<uint8_t>(halves, zero_halves));
      store_vectors(out.data, index, {restore_order(bytes)}, access);
    } else if (dtype == DType::int16) {
      const I32 limit = splat<I32>(kSaturationLimit);
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) codes.v[v] = clamp(codes.v[v], -limit, limit);
      zero.template apply<Apply::add>(codes, index);
      const I16 words[] = {clamp_to_range(restore_order(narrow_to_int16(a, b))),
                           clamp_to_range(restore_order(narrow_to_int16(c, d)))};
      store_vectors(out.data, index, words, access);
    } else {
      zero.template apply<Apply::add>(codes, index);
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) codes.v[v] = clamp_to_range(codes.v[v]);
      store_vectors(out.data, index, codes.v, access);
    }
  }
};

}  // namespace
}  // namespace qops
