// The primitives in plain C++, for any CPU. They are documented in vector.h.
#pragma once

#include "kernels/simd/unmasked.h"

namespace qops {
namespace {

QOPS_INLINE bool is_any_true(U8 mask) { return U64(mask)[0] | U64(mask)[1]; }
QOPS_INLINE U8 repeat_piece(const uint8_t* piece) { return load<U8>(piece); }
QOPS_INLINE U8 shuffle_bytes(U8 pieces, U8 indices) {
  U8 result;
  for (int i = 0; i < kBytes; ++i) result[i] = indices[i] < 128 ? pieces[indices[i] & 15] : 0;
  return result;
}
QOPS_INLINE U16 subtract_saturating(U16 a, U16 b) { return max(a, b) - b; }

template <int N>
QOPS_INLINE U8 load_low(const void* from) {
  uint64_t halves[2] = {};
  std::memcpy(halves, from, N);
  return U8(U64{halves[0], halves[1]});
}

template <class To, class From>
QOPS_INLINE Vec<To> widen(U8 bytes) {
  Vec<To> wide;
  QOPS_UNROLL
  for (size_t i = 0; i < kBytes / sizeof(To); ++i) wide[i] = Vec<From>(bytes)[i];
  return wide;
}

template <class To, class V>
QOPS_INLINE Vec<To> saturate(V a, V b) {
  const V low = splat<V>(std::numeric_limits<To>::min());
  const V high = splat<V>(std::numeric_limits<To>::max());
  const V both[2] = {min(max(a, low), high), min(max(b, low), high)};
  constexpr int kHalf = kBytes / sizeof(To) / 2;
  Vec<To> narrow;
  QOPS_UNROLL
  for (int i = 0; i < 2 * kHalf; ++i) narrow[i] = To(both[i / kHalf][i % kHalf]);
  return narrow;
}
QOPS_INLINE I16 narrow_to_int16(I32 a, I32 b) { return saturate<int16_t>(a, b); }
QOPS_INLINE U8 narrow_to_int8(I16 a, I16 b) { return U8(saturate<int8_t>(a, b)); }
QOPS_INLINE U8 narrow_to_uint8(I16 a, I16 b) { return saturate<uint8_t>(a, b); }
QOPS_INLINE I16 restore_order(I16 packed) { return packed; }
QOPS_INLINE U8 restore_order(U8 packed) { return packed; }

QOPS_INLINE F32 widen_biased_quarter(U8 bytes, int quarter) {
  return F32(widen<uint32_t, uint8_t>(U8(splat<U32>(U32(bytes)[quarter]))) | 0x4b000000);
}
QOPS_INLINE I16 add_saturating(I16 a, I16 b) {
  const I16 zero{};
  return min(max(a, INT16_MIN - min(b, zero)), INT16_MAX - max(b, zero)) + b;
}

QOPS_INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  const I32 low = (I32(a << 16) >> 16) * (I32(b << 16) >> 16);
  const I32 high = (I32(a) >> 16) * (I32(b) >> 16);
  return I32(U32(sum) + U32(low) + U32(high));
}

QOPS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
QOPS_INLINE F64 fused_multiply_add(F64 a, F64 b, F64 c) {
  return F64{std::fma(a[0], b[0], c[0]), std::fma(a[1], b[1], c[1])};
}

// Adding `threshold`, the smallest value that has no fraction bits, rounds away the fraction.
template <class V>
QOPS_INLINE V round_by_addition(V value, V threshold) {
  const V shift = value < 0 ? -threshold : threshold;
  return max(value, -value) < threshold ? (value + shift) - shift : value;
}
QOPS_INLINE F32 round_even(F32 value) { return round_by_addition(value, splat<F32>(0x1p23f)); }
QOPS_INLINE F64 round_even(F64 value) { return round_by_addition(value, splat<F64>(0x1p52)); }
QOPS_INLINE I32 round_to_int(F32 value) { return __builtin_convertvector(round_even(value), I32); }
QOPS_INLINE I32 round_to_int_saturating(F32 value) {
  const F32 limit = splat<F32>(0x1p30f);
  return round_to_int(value == value ? min(max(value, -limit), limit) : F32{});
}

QOPS_INLINE Doubles to_doubles(I32 v) {
  return {F64{double(v[0]), double(v[1])}, F64{double(v[2]), double(v[3])}};
}
QOPS_INLINE Doubles to_doubles(F32 v) { return {F64{v[0], v[1]}, F64{v[2], v[3]}}; }
QOPS_INLINE I32 get_low_words(Doubles v) {
  return I32{I32(v.low)[0], I32(v.low)[2], I32(v.high)[0], I32(v.high)[2]};
}

QOPS_INLINE F32 from_halves(U8 bytes, int half) {
  const U32 bits = widen<uint32_t, uint16_t>(U8(U64{U64(bytes)[half]}));
  const U32 fields = (bits & 0x7fff) << 13;
  // As in decode_magnitude, which forms no denormal.
  const F32 as_normal = F32(fields + (112 << 23));
  const F32 finite = min(as_normal, 2 * as_normal - 0x1p-14f);
  return F32((fields >= 0x7c00 << 13 ? fields | 0x7f800000 : U32(finite)) | (bits & 0x8000) << 16);
}
QOPS_INLINE U16 deinterleave_words(U16 words) {
  return __builtin_shufflevector(words, words, 0, 2, 4, 6, 1, 3, 5, 7);
}

QOPS_INLINE I32 to_half(F32 value) {
  const I32 bits = I32(value) & 0x7fffffff;
  const I32 magnitude = min(bits, I32(splat<F32>(65536)));
  // The sum's ULP is a float16 step of this binade.
  const I32 binade = max(magnitude & 0x7f800000, I32(splat<F32>(0x1p-14f)));
  const I32 shift = binade + (13 << 23);
  const I32 half = I32(F32(magnitude) + F32(shift)) - shift + ((binade - I32(splat<F32>(0x1p-14f))) >> 13);
  return (bits > 0x7f800000 ? splat<I32>(0x7e00) : half) | (I32(value) >> 31 & ~0x7fff);
}
QOPS_INLINE U16 to_halves(F32 a, F32 b) { return U16(narrow_to_int16(to_half(a), to_half(b))); }

QOPS_INLINE U32 load_permuted(const void* from, U32 indices) {
  const U32 values = U32(load_low<8>(from));
  return U32{values[indices[0]], values[indices[1]], values[indices[2]], values[indices[3]]};
}

QOPS_INLINE void transpose(U32 (&rows)[kLanes]) {
  const auto [a, b, c, d] = rows;
  QOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = U32{a[i], b[i], c[i], d[i]};
}

}  // namespace
}  // namespace qops
