// What all instruction sets share: the compiler's vector types, kBytes wide, which come with arithmetic,
// comparisons and `?:`; and the primitives that each simd header must define.
#pragma once

#include "kernels/simd/config.h"

namespace qops {
namespace {

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class V>
using ElementOf = std::remove_cvref_t<decltype(V{}[0])>;

using I8 = Vec<int8_t>;
using U8 = Vec<uint8_t>;
using I16 = Vec<int16_t>;
using U16 = Vec<uint16_t>;
using I32 = Vec<int32_t>;
using U32 = Vec<uint32_t>;
using U64 = Vec<uint64_t>;
using F32 = Vec<float>;
using F64 = Vec<double>;

constexpr int kLanes = kBytes / 4;

// kLanes doubles.
struct Doubles {
  F64 low;
  F64 high;
};

template <class V>
QOPS_INLINE V splat(ElementOf<V> value) {
  return value - V{};
}
template <class V>
QOPS_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
QOPS_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}
template <class V>
QOPS_INLINE V min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
QOPS_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
QOPS_INLINE V shift_left(V value, int bits) {  // or right, if bits is negative
  return bits >= 0 ? value << bits : value >> -bits;
}

QOPS_INLINE I32 get_lane_indices() {
  I32 indices;
  QOPS_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// In each group of kGroup lanes: the even or odd units of kUnit lanes, first from `a` and then from `b`.
template <int kParity, int kUnit, int kGroup, class V, int... I>
QOPS_INLINE V select_alternate_units(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int kHalf = kGroup / 2;
  return __builtin_shufflevector(a, b,
                                 (I % kGroup / kHalf * kLanes + I / kGroup * kGroup +
                                  (I % kHalf / kUnit * 2 + kParity) * kUnit + I % kUnit)...);
}
// Lane i of the result combines all lanes of vectors[i], which are overwritten.
template <int kCount = kLanes / 2, class V, class Combine>
QOPS_INLINE V reduce_each(V (&vectors)[kLanes], Combine combine) {
  // The first two levels stay within pieces of 16 bytes, where shuffles are cheapest.
  constexpr int kUnit = kCount >= kLanes / 4 ? 1 : 4;
  constexpr int kGroup = kUnit == 1 ? 4 : kLanes;
  constexpr auto kIndices = std::make_integer_sequence<int, kLanes>{};
  QOPS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const V a = vectors[2 * i];
    const V b = vectors[2 * i + 1];
    vectors[i] = combine(select_alternate_units<0, kUnit, kGroup>(a, b, kIndices),
                         select_alternate_units<1, kUnit, kGroup>(a, b, kIndices));
  }
  if constexpr (kCount > 1) return reduce_each<kCount / 2>(vectors, combine);
  return vectors[0];
}

template <int kDistance, int... I>
QOPS_INLINE U32 swap_lanes(U32 value, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(value, value, (I ^ kDistance)...);
}
// Combines all lanes.
template <int kDistance = kLanes / 2, class Combine>
QOPS_INLINE U32 reduce_lanes(U32 value, Combine combine) {
  value = combine(value, swap_lanes<kDistance>(value, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (kDistance > 1) return reduce_lanes<kDistance / 2>(value, combine);
  return value;
}
QOPS_INLINE uint32_t reduce_or(U32 value) {
  return reduce_lanes(value, [](U32 a, U32 b) { return a | b; })[0];
}
QOPS_INLINE uint8_t reduce_max(U8 bytes) {
  const auto combine = [](U32 a, U32 b) { return U32(max(U8(a), U8(b))); };
  const U32 words = reduce_lanes(U32(bytes), combine);
  const U32 halves = combine(words, words >> 16);
  return combine(halves, halves >> 8)[0];
}

QOPS_INLINE bool is_any_true(U8 mask);  // of a comparison's result

// The first N bytes of the result come from memory. The partial forms touch only `bytes` <= N bytes of it,
// and load zeros for the rest.
template <int N>
QOPS_INLINE U8 load_low(const void* from);
template <int N>
QOPS_INLINE U8 load_partial(const void* from, int bytes);
QOPS_INLINE void store_partial(void* to, U8 value, int bytes);

// Extends the first elements of `bytes`, read as From, to fill a vector of To.
template <class To, class From>
QOPS_INLINE Vec<To> widen(U8 bytes);

// Saturating narrowing. They interleave their arguments in pieces of 16 bytes, as x86 does; restore_order
// undoes that for one level of narrowing (I16) or two (U8).
QOPS_INLINE I16 narrow_to_int16(I32 a, I32 b);
QOPS_INLINE U8 narrow_to_int8(I16 a, I16 b);
QOPS_INLINE U8 narrow_to_uint8(I16 a, I16 b);
QOPS_INLINE I16 restore_order(I16 packed);
QOPS_INLINE U8 restore_order(U8 packed);
// 2^23 + byte, for one quarter of the bytes, such that two levels of narrowing restore their order.
QOPS_INLINE F32 widen_biased_quarter(U8 bytes, int quarter);
QOPS_INLINE I16 add_saturating(I16 a, I16 b);
QOPS_INLINE I32 dot_words(I32 sum, U32 a, U32 b);  // of the two signed halves of each lane; it wraps

// Accumulates dot_words over many steps, until reduce_word_sums. NEON keeps a lane's two products apart.
#if defined(QOPS_NEON)
struct WordSums {
  I32 low;
  I32 high;
};
#else
using WordSums = I32;
QOPS_INLINE I32 reduce_word_sums(WordSums sums) { return sums; }
#endif

QOPS_INLINE F32 multiply_add(F32 a, F32 b, F32 c);  // fused or not
QOPS_INLINE F64 fused_multiply_add(F64 a, F64 b, F64 c);
QOPS_INLINE F32 round_even(F32 value);
QOPS_INLINE F64 round_even(F64 value);
// Ties to even. Unless kOverflowGivesInt32Min (which includes NaN), the value must be in range.
QOPS_INLINE I32 round_to_int(F32 value);
// As round_to_int, but NaN gives 0, and a magnitude over 2^30 gives one of at least 2^30.
QOPS_INLINE I32 round_to_int_saturating(F32 value);
QOPS_INLINE Doubles to_doubles(I32 value);
QOPS_INLINE Doubles to_doubles(F32 value);
QOPS_INLINE I32 get_low_words(Doubles value);         // the low 32 bits of each double
QOPS_INLINE F32 from_halves(U8 bytes, int half = 0);  // the first or second kLanes float16 values
QOPS_INLINE U16 deinterleave_words(U16 words);        // the even words, then the odd ones
QOPS_INLINE U16 to_halves(F32 a, F32 b);
QOPS_INLINE void transpose(U32 (&rows)[kLanes]);
QOPS_INLINE U32 load_permuted(const void* from, U32 indices);  // from[index], of kLanes / 2 elements

// Per piece of 16 bytes: piece[index] for indices under 16, and 0 for indices from 128 on.
QOPS_INLINE U8 shuffle_bytes(U8 pieces, U8 indices);
constexpr uint8_t kEvenWordsFirst[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
QOPS_INLINE U8 repeat_piece(const uint8_t* piece);
QOPS_INLINE U16 subtract_saturating(U16 a, U16 b);

// Stops the compiler from reloading the value for each use, or from regrouping a chain of integer sums into a
// tree, which needs too many registers.
template <class V>
QOPS_INLINE V pin_to_register(V value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// If kHasWideLookup:
inline U8 lookup_64(const uint8_t* table, U8 indices);   // ignores the top two index bits
inline U8 lookup_128(const uint8_t* table, U8 indices);  // ignores the top index bit
inline U16 join_bytes(U8 low, U8 high, int byte);        // byte number 0 or 1 of each word of both

// If kHasByteArithmetic:
// a * factors[0] + b * factors[1], which must fit int16, for half 0 or 1 of the bytes, such that narrowing
// restores their order. `factors` repeats one pair, which is signed if Byte, the type of a and b, is not.
template <class Byte>
inline I16 multiply_add_bytes(U8 a, U8 b, U8 factors, int half);
inline I16 multiply_high(I16 a, I16 b);          // a * b >> 16, for b >= 0
inline I16 multiply_high_rounded(I16 a, I16 b);  // (a * b + 2^14) >> 15, for b >= 0
// Per piece of 16 bytes: (index < 128 ? low : high)[index % 16].
inline U8 lookup_by_sign_and_nibble(U8 low, U8 high, U8 indices);
inline I8 apply_sign(I8 value, I8 sign);  // negates where `sign` is negative; unspecified where it is 0

// Dot products within each lane. For bytes, `a` is unsigned if kUnsignedDot; all else is signed.
inline I16 dot_byte_pairs(I16 sum, U32 a, U32 b);  // if kHasByteArithmetic; the pair's sum must fit int16
inline I32 dot_bytes(I32 sum, U32 a, U32 b);       // if kHasInt8Dot
inline F32 dot_bfloat16(F32 sum, U32 a, U32 b);    // if kHasBfloat16Dot

}  // namespace
}  // namespace qops
