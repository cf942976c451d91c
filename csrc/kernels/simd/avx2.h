// The primitives for AVX2 with FMA and F16C, and for AVX-VNNI. They are documented in vector.h.
#pragma once

#define QOPS_AVX2
#include "kernels/simd/unmasked.h"

namespace qops {
namespace {

using M = __m256i;

QOPS_INLINE bool is_any_true(U8 mask) { return _mm256_movemask_epi8(M(mask)); }

template <int N>
QOPS_INLINE U8 load_low(const void* from) {
  if constexpr (N == 32) return load<U8>(from);
  if constexpr (N == 16) return U8(_mm256_castsi128_si256(load<__m128i>(from)));
  if constexpr (N == 8) return U8(_mm256_castsi128_si256(_mm_cvtsi64_si128(load<int64_t>(from))));
  if constexpr (N == 4) return U8(_mm256_castsi128_si256(_mm_cvtsi32_si128(load<int32_t>(from))));
}

template <class To, class From>
QOPS_INLINE Vec<To> widen(U8 bytes) {
  const __m128i low = _mm256_castsi256_si128(M(bytes));
  if constexpr (sizeof(To) == sizeof(From)) return Vec<To>(bytes);
  if constexpr (std::is_same_v<To, int16_t>) return Vec<To>(_mm256_cvtepi8_epi16(low));
  if constexpr (std::is_same_v<From, int8_t>) return Vec<To>(_mm256_cvtepi8_epi32(low));
  if constexpr (std::is_same_v<From, int16_t>) return Vec<To>(_mm256_cvtepi16_epi32(low));
  if constexpr (std::is_same_v<From, uint16_t>) return Vec<To>(_mm256_cvtepu16_epi32(low));
  if constexpr (sizeof(To) == 2) return Vec<To>(_mm256_cvtepu8_epi16(low));
  if constexpr (sizeof(To) == 4) return Vec<To>(_mm256_cvtepu8_epi32(low));
  return Vec<To>(_mm256_cvtepu8_epi64(low));
}

QOPS_INLINE I16 narrow_to_int16(I32 a, I32 b) { return I16(_mm256_packs_epi32(M(a), M(b))); }
QOPS_INLINE U8 narrow_to_int8(I16 a, I16 b) { return U8(_mm256_packs_epi16(M(a), M(b))); }
QOPS_INLINE U8 narrow_to_uint8(I16 a, I16 b) { return U8(_mm256_packus_epi16(M(a), M(b))); }
QOPS_INLINE I16 restore_order(I16 packed) { return I16(_mm256_permute4x64_epi64(M(packed), 0xd8)); }
QOPS_INLINE U8 restore_order(U8 packed) {
  return U8(_mm256_permutevar8x32_epi32(M(packed), M(I32{0, 4, 1, 5, 2, 6, 3, 7})));
}
QOPS_INLINE F32 widen_biased_quarter(U8 bytes, int quarter) {
  const M words = quarter < 2 ? _mm256_unpacklo_epi8(M(bytes), M{}) : _mm256_unpackhi_epi8(M(bytes), M{});
  const M bias = _mm256_set1_epi16(0x4b00);
  return F32(quarter % 2 ? _mm256_unpackhi_epi16(words, bias) : _mm256_unpacklo_epi16(words, bias));
}
QOPS_INLINE I16 add_saturating(I16 a, I16 b) { return I16(_mm256_adds_epi16(M(a), M(b))); }

QOPS_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
QOPS_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
QOPS_INLINE F64 min(F64 a, F64 b) { return _mm256_min_pd(a, b); }
QOPS_INLINE F64 max(F64 a, F64 b) { return _mm256_max_pd(a, b); }
QOPS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
QOPS_INLINE F64 fused_multiply_add(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }
QOPS_INLINE F32 round_even(F32 value) { return _mm256_round_ps(value, _MM_FROUND_NO_EXC); }
QOPS_INLINE F64 round_even(F64 value) { return _mm256_round_pd(value, _MM_FROUND_NO_EXC); }
QOPS_INLINE I32 round_to_int(F32 value) { return I32(_mm256_cvtps_epi32(value)); }
QOPS_INLINE I32 round_to_int_saturating(F32 value) {
  // Negative overflow converts to INT32_MIN.
  return round_to_int(min(value, splat<F32>(0x1p30f))) & (value == value);
}

QOPS_INLINE Doubles to_doubles(I32 v) {
  return {_mm256_cvtepi32_pd(_mm256_castsi256_si128(M(v))),
          _mm256_cvtepi32_pd(_mm256_extracti128_si256(M(v), 1))};
}
QOPS_INLINE Doubles to_doubles(F32 v) {
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
}
QOPS_INLINE I32 get_low_words(Doubles v) {
  return I32(restore_order(I16(_mm256_shuffle_ps(F32(v.low), F32(v.high), 0x88))));
}
QOPS_INLINE F32 from_halves(U8 bytes, int half) {
  if (half == 0) return _mm256_cvtph_ps(_mm256_castsi256_si128(M(bytes)));
  // Through memory, neither the extraction nor the conversion occupies the lane-crossing unit.
  const U8 spilled = bytes;
  const uint8_t* address = reinterpret_cast<const uint8_t*>(&spilled);
  asm("" : "+r"(address));
  return _mm256_cvtph_ps(load<__m128i>(address + 16));
}
QOPS_INLINE U16 deinterleave_words(U16 words) {
  return U16(restore_order(I16(shuffle_bytes(U8(words), repeat_piece(kEvenWordsFirst)))));
}
QOPS_INLINE U16 to_halves(F32 a, F32 b) {
  return U16(_mm256_set_m128i(_mm256_cvtps_ph(b, 0), _mm256_cvtps_ph(a, 0)));
}

QOPS_INLINE U32 load_permuted(const void* from, U32 indices) {
  return U32(_mm256_permutevar_ps(F32(_mm256_broadcastsi128_si256(load<__m128i>(from))), M(indices)));
}

QOPS_INLINE void transpose(U32 (&rows)[kLanes]) {
  M columns[kLanes];
  QOPS_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const M a = M(rows[i]);
    const M b = M(rows[i + 1]);
    const M c = M(rows[i + 2]);
    const M d = M(rows[i + 3]);
    const M ac[2] = {_mm256_unpacklo_epi32(a, c), _mm256_unpackhi_epi32(a, c)};
    const M bd[2] = {_mm256_unpacklo_epi32(b, d), _mm256_unpackhi_epi32(b, d)};
    QOPS_UNROLL
    for (int j = 0; j < 2; ++j) {
      columns[i + 2 * j] = _mm256_unpacklo_epi32(ac[j], bd[j]);
      columns[i + 2 * j + 1] = _mm256_unpackhi_epi32(ac[j], bd[j]);
    }
  }
  QOPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = U32(_mm256_permute2x128_si256(columns[i], columns[i + 4], 0x20));
    rows[i + 4] = U32(_mm256_permute2x128_si256(columns[i], columns[i + 4], 0x31));
  }
}

QOPS_INLINE U8 shuffle_bytes(U8 pieces, U8 indices) { return U8(_mm256_shuffle_epi8(M(pieces), M(indices))); }
QOPS_INLINE U8 repeat_piece(const uint8_t* piece) {
  return U8(_mm256_broadcastsi128_si256(load<__m128i>(piece)));
}
QOPS_INLINE U16 subtract_saturating(U16 a, U16 b) { return U16(_mm256_subs_epu16(M(a), M(b))); }

template <class Byte>
QOPS_INLINE I16 multiply_add_bytes(U8 a, U8 b, U8 factors, int half) {
  const M pairs = half ? _mm256_unpackhi_epi8(M(a), M(b)) : _mm256_unpacklo_epi8(M(a), M(b));
  return I16(std::is_signed_v<Byte> ? _mm256_maddubs_epi16(M(factors), pairs)
                                    : _mm256_maddubs_epi16(pairs, M(factors)));
}
QOPS_INLINE I16 multiply_high(I16 a, I16 b) { return I16(_mm256_mulhi_epi16(M(a), M(b))); }
QOPS_INLINE I16 multiply_high_rounded(I16 a, I16 b) { return I16(_mm256_mulhrs_epi16(M(a), M(b))); }
QOPS_INLINE U8 lookup_by_sign_and_nibble(U8 low, U8 high, U8 indices) {
  // The shuffle gives 0 for an index with the top bit set.
  return shuffle_bytes(low, indices) | shuffle_bytes(high, indices ^ 0x80);
}
QOPS_INLINE I8 apply_sign(I8 value, I8 sign) { return I8(_mm256_sign_epi8(M(value), M(sign))); }

QOPS_INLINE I16 dot_byte_pairs(I16 sum, U32 a, U32 b) {
  return pin_to_register(I16(_mm256_add_epi16(M(sum), _mm256_maddubs_epi16(M(a), M(b)))));
}

#ifdef QOPS_INT8_DOT
QOPS_INLINE I32 dot_bytes(I32 sum, U32 a, U32 b) { return I32(_mm256_dpbusd_avx_epi32(M(sum), M(a), M(b))); }
QOPS_INLINE I32 dot_words(I32 sum, U32 a, U32 b) { return I32(_mm256_dpwssd_avx_epi32(M(sum), M(a), M(b))); }
#else
QOPS_INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return pin_to_register(I32(_mm256_add_epi32(M(sum), _mm256_madd_epi16(M(a), M(b)))));
}
#endif

}  // namespace
}  // namespace qops
