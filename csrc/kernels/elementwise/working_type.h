// Lets one formula serve both working types: Doubles gets the operations that F32 has.
#pragma once

#include "kernels/elementwise/affine_kernels.h"
#include "kernels/simd/load_store.h"

namespace qops {
namespace {

QOPS_INLINE Doubles operator+(Doubles a, Doubles b) { return {a.low + b.low, a.high + b.high}; }
QOPS_INLINE Doubles operator-(Doubles a, Doubles b) { return {a.low - b.low, a.high - b.high}; }
QOPS_INLINE Doubles operator*(Doubles a, Doubles b) { return {a.low * b.low, a.high * b.high}; }
QOPS_INLINE Doubles operator/(Doubles a, Doubles b) { return {a.low / b.low, a.high / b.high}; }
QOPS_INLINE Doubles min(Doubles a, Doubles b) { return {min(a.low, b.low), min(a.high, b.high)}; }
QOPS_INLINE Doubles max(Doubles a, Doubles b) { return {max(a.low, b.low), max(a.high, b.high)}; }
QOPS_INLINE Doubles fused_multiply_add(Doubles a, Doubles b, Doubles c) {
  return {fused_multiply_add(a.low, b.low, c.low), fused_multiply_add(a.high, b.high, c.high)};
}

// kLanes values of type T.
template <class T>
using Lanes = std::conditional_t<std::is_same_v<T, double>, Doubles, Vec<T>>;

template <class T>
QOPS_INLINE Lanes<T> broadcast(T value) {
  if constexpr (std::is_same_v<T, double>) {
    return {splat<F64>(value), splat<F64>(value)};
  } else {
    return splat<Vec<T>>(value);
  }
}

template <class T>
QOPS_INLINE Lanes<T> load_lanes(const T* from) {
  if constexpr (std::is_same_v<T, double>) {
    return {load<F64>(from), load<F64>(from + kLanes / 2)};
  } else {
    return load<Vec<T>>(from);
  }
}

template <class Work, class V>
QOPS_INLINE Lanes<Work> convert(V value) {
  if constexpr (std::is_same_v<Work, double>) {
    return to_doubles(value);
  } else {
    return __builtin_convertvector(value, F32);
  }
}

QOPS_INLINE Doubles to_doubles(Doubles value) { return value; }
QOPS_INLINE F32 to_floats(F32 value) { return value; }
QOPS_INLINE F32 to_floats(Doubles value) {
  F32 floats;
  QOPS_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) {
    floats[i] = value.low[i];
    floats[kLanes / 2 + i] = value.high[i];
  }
  return floats;
}

// `value`, negated where `sign` is negative.
template <class V>
QOPS_INLINE V flip_sign(V value, V sign) {
  return V(U64(value) ^ (U64(sign) & U64(-V{})));
}
QOPS_INLINE Doubles flip_sign(Doubles value, Doubles sign) {
  return {flip_sign(value.low, sign.low), flip_sign(value.high, sign.high)};
}

QOPS_INLINE Doubles replace_nan(Doubles value, double other) {
  const auto [low, high] = value;
  return {low == low ? low : splat<F64>(other), high == high ? high : splat<F64>(other)};
}

template <class V>
QOPS_INLINE V round_down(V value) {
  const V nearest = round_even(value);
  return nearest > value ? nearest - 1 : nearest;
}
QOPS_INLINE Doubles round_down(Doubles value) { return {round_down(value.low), round_down(value.high)}; }

// Moves each tie to the integer that `rounding` picks, so that rounding to even gives that integer.
template <class V>
QOPS_INLINE V break_ties(V value, Rounding rounding) {
  const V half = splat<V>(0.5);
  const V distance = value - round_even(value);
  const V rounding_offset = rounding == Rounding::half_up ? half : flip_sign(half, value);
  return flip_sign(distance, distance) == half ? value + rounding_offset : value;
}
QOPS_INLINE Doubles break_ties(Doubles value, Rounding rounding) {
  return {break_ties(value.low, rounding), break_ties(value.high, rounding)};
}

template <class Work, class Access>
QOPS_INLINE Step<Lanes<Work>> load_in_working_type(DType dtype, const uint8_t* array, int64_t index,
                                                   Access access) {
  Step<Lanes<Work>> step;
  QOPS_UNROLL
  for (int v = 0; v < 4; ++v) {
    if constexpr (std::is_same_v<Work, double>) {
      if (dtype == DType::float64) {
        step.v[v] = {F64(access.template load_bytes<kBytes>(array + index * 8, 2 * v * kBytes, 8)),
                     F64(access.template load_bytes<kBytes>(array + index * 8, (2 * v + 1) * kBytes, 8))};
        continue;
      }
    }
    step.v[v] = convert<Work>(load_floats(dtype, array, index, v, access));
  }
  return step;
}

template <class Access>
QOPS_INLINE void store_floats(DType, uint8_t* array, int64_t index, const Step<Doubles>& step,
                              Access access) {
  const auto& [a, b, c, d] = step.v;
  const F64 vectors[] = {a.low, a.high, b.low, b.high, c.low, c.high, d.low, d.high};
  store_vectors(array, index, vectors, access);
}

}  // namespace
}  // namespace qops
