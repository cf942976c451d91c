// The primitives for AVX-512 F, BW, DQ and VL, and for VNNI, BF16 and VBMI. They are documented in vector.h.
#pragma once

#define QOPS_AVX512
#include "kernels/simd/vector.h"

namespace qops {
namespace {

using M = __m512i;

QOPS_INLINE bool is_any_true(U8 mask) { return _mm512_movepi8_mask(M(mask)); }

template <int N>
QOPS_INLINE U8 load_low(const void* from) {
  if constexpr (N == 64) return load<U8>(from);
  if constexpr (N == 32) return U8(_mm512_castsi256_si512(load<__m256i>(from)));
  if constexpr (N == 16) return U8(_mm512_castsi128_si512(load<__m128i>(from)));
  if constexpr (N == 8) return U8(_mm512_castsi128_si512(_mm_cvtsi64_si128(load<int64_t>(from))));
}

template <int N>
QOPS_INLINE U8 load_partial(const void* from, int bytes) {
  const uint64_t mask = _bzhi_u64(~0ull, bytes);
  if constexpr (N == 64) return U8(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (N == 32) return U8(_mm512_castsi256_si512(_mm256_maskz_loadu_epi8(mask, from)));
  return U8(_mm512_castsi128_si512(_mm_maskz_loadu_epi8(mask, from)));
}
QOPS_INLINE void store_partial(void* to, U8 value, int bytes) {
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, bytes), M(value));
}

template <class To, class From>
QOPS_INLINE Vec<To> widen(U8 bytes) {
  const __m128i quarter = _mm512_castsi512_si128(M(bytes));
  const __m256i half = _mm512_castsi512_si256(M(bytes));
  if constexpr (sizeof(To) == sizeof(From)) return Vec<To>(bytes);
  if constexpr (std::is_same_v<To, int16_t>) return Vec<To>(_mm512_cvtepi8_epi16(half));
  if constexpr (std::is_same_v<From, int8_t>) return Vec<To>(_mm512_cvtepi8_epi32(quarter));
  if constexpr (std::is_same_v<From, int16_t>) return Vec<To>(_mm512_cvtepi16_epi32(half));
  if constexpr (std::is_same_v<From, uint16_t>) return Vec<To>(_mm512_cvtepu16_epi32(half));
  if constexpr (sizeof(To) == 2) return Vec<To>(_mm512_cvtepu8_epi16(half));
  if constexpr (sizeof(To) == 4) return Vec<To>(_mm512_cvtepu8_epi32(quarter));
  return Vec<To>(_mm512_cvtepu8_epi64(quarter));
}

QOPS_INLINE I16 narrow_to_int16(I32 a, I32 b) { return I16(_mm512_packs_epi32(M(a), M(b))); }
QOPS_INLINE U8 narrow_to_int8(I16 a, I16 b) { return U8(_mm512_packs_epi16(M(a), M(b))); }
QOPS_INLINE U8 narrow_to_uint8(I16 a, I16 b) { return U8(_mm512_packus_epi16(M(a), M(b))); }
QOPS_INLINE I16 restore_order(I16 packed) {
  return I16(_mm512_permutexvar_epi64(M(U64{0, 2, 4, 6, 1, 3, 5, 7}), M(packed)));
}
QOPS_INLINE U8 restore_order(U8 packed) {
  return U8(
      _mm512_permutexvar_epi32(M(I32{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}), M(packed)));
}
QOPS_INLINE F32 widen_biased_quarter(U8 bytes, int quarter) {
  // The index vector doubles as the bias: its masked-off bytes are those of 2^23.
  const M indices = M(I32{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} + (0x4b000000 + 4 * quarter));
  return F32(_mm512_mask_shuffle_epi8(indices, 0x1111111111111111, M(bytes), indices));
}
QOPS_INLINE I16 add_saturating(I16 a, I16 b) { return I16(_mm512_adds_epi16(M(a), M(b))); }

QOPS_INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
QOPS_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
QOPS_INLINE F64 min(F64 a, F64 b) { return _mm512_min_pd(a, b); }
QOPS_INLINE F64 max(F64 a, F64 b) { return _mm512_max_pd(a, b); }
QOPS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
QOPS_INLINE F64 fused_multiply_add(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
QOPS_INLINE F32 round_even(F32 value) { return _mm512_roundscale_ps(value, _MM_FROUND_NO_EXC); }
QOPS_INLINE F64 round_even(F64 value) { return _mm512_roundscale_pd(value, _MM_FROUND_NO_EXC); }
QOPS_INLINE I32 round_to_int(F32 value) { return I32(_mm512_cvtps_epi32(value)); }
QOPS_INLINE I32 round_to_int_saturating(F32 value) {
  // Negative overflow converts to INT32_MIN.
  return round_to_int(_mm512_maskz_min_ps(_mm512_cmpord_ps_mask(value, value), value, splat<F32>(0x1p30f)));
}

QOPS_INLINE Doubles to_doubles(I32 v) {
  return {_mm512_cvtepi32_pd(_mm512_castsi512_si256(M(v))),
          _mm512_cvtepi32_pd(_mm512_extracti64x4_epi64(M(v), 1))};
}
QOPS_INLINE Doubles to_doubles(F32 v) {
  return {_mm512_cvtps_pd(_mm512_castps512_ps256(v)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))};
}
QOPS_INLINE I32 get_low_words(Doubles v) {
  const I32 even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return I32(_mm512_permutex2var_epi32(M(v.low), M(even), M(v.high)));
}
QOPS_INLINE F32 from_halves(U8 bytes, int half) {
  return _mm512_cvtph_ps(half ? _mm512_extracti64x4_epi64(M(bytes), 1) : _mm512_castsi512_si256(M(bytes)));
}
QOPS_INLINE U16 deinterleave_words(U16 words) {
  return U16(restore_order(I16(shuffle_bytes(U8(words), repeat_piece(kEvenWordsFirst)))));
}
QOPS_INLINE U16 to_halves(F32 a, F32 b) {
  return U16(_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(a, 0)), _mm512_cvtps_ph(b, 0), 1));
}

QOPS_INLINE U32 load_permuted(const void* from, U32 indices) {
  return U32(_mm512_permutexvar_epi32(M(indices), M(load_low<32>(from))));
}

// Interleaving row i with row i + 8, four times over, is a transposition.
QOPS_INLINE void transpose(U32 (&rows)[kLanes]) {
  const I32 first{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  QOPS_UNROLL
  for (int round = 0; round < 4; ++round) {
    U32 next[kLanes];
    QOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      next[i] = U32(_mm512_permutex2var_epi32(M(rows[i / 2]), M(first + i % 2 * 8), M(rows[i / 2 + 8])));
    }
    QOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

QOPS_INLINE U8 shuffle_bytes(U8 pieces, U8 indices) { return U8(_mm512_shuffle_epi8(M(pieces), M(indices))); }
QOPS_INLINE U8 repeat_piece(const uint8_t* piece) { return U8(_mm512_broadcast_i32x4(load<__m128i>(piece))); }
QOPS_INLINE U16 subtract_saturating(U16 a, U16 b) { return U16(_mm512_subs_epu16(M(a), M(b))); }

template <class Byte>
QOPS_INLINE I16 multiply_add_bytes(U8 a, U8 b, U8 factors, int half) {
  const M pairs = half ? _mm512_unpackhi_epi8(M(a), M(b)) : _mm512_unpacklo_epi8(M(a), M(b));
  return I16(std::is_signed_v<Byte> ? _mm512_maddubs_epi16(M(factors), pairs)
                                    : _mm512_maddubs_epi16(pairs, M(factors)));
}
QOPS_INLINE I16 multiply_high(I16 a, I16 b) { return I16(_mm512_mulhi_epi16(M(a), M(b))); }
QOPS_INLINE I16 multiply_high_rounded(I16 a, I16 b) { return I16(_mm512_mulhrs_epi16(M(a), M(b))); }
QOPS_INLINE U8 lookup_by_sign_and_nibble(U8 low, U8 high, U8 indices) {
  // The shuffle gives 0 for an index with the top bit set.
  return shuffle_bytes(low, indices) | shuffle_bytes(high, indices ^ 0x80);
}
QOPS_INLINE I8 apply_sign(I8 value, I8 sign) { return sign < 0 ? -value : value; }

QOPS_INLINE I16 dot_byte_pairs(I16 sum, U32 a, U32 b) {
  return pin_to_register(I16(_mm512_add_epi16(M(sum), _mm512_maddubs_epi16(M(a), M(b)))));
}

#ifdef QOPS_INT8_DOT
QOPS_INLINE I32 dot_bytes(I32 sum, U32 a, U32 b) { return I32(_mm512_dpbusd_epi32(M(sum), M(a), M(b))); }
QOPS_INLINE I32 dot_words(I32 sum, U32 a, U32 b) { return I32(_mm512_dpwssd_epi32(M(sum), M(a), M(b))); }
#else
QOPS_INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return pin_to_register(I32(_mm512_add_epi32(M(sum), _mm512_madd_epi16(M(a), M(b)))));
}
#endif

#ifdef QOPS_BFLOAT16_DOT
QOPS_INLINE F32 dot_bfloat16(F32 sum, U32 a, U32 b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

#ifdef QOPS_VBMI
QOPS_INLINE U8 lookup_64(const uint8_t* table, U8 indices) {
  return U8(_mm512_permutexvar_epi8(M(indices), load<M>(table)));
}
QOPS_INLINE U8 lookup_128(const uint8_t* table, U8 indices) {
  return U8(_mm512_permutex2var_epi8(load<M>(table), M(indices), load<M>(table + 64)));
}
QOPS_INLINE U16 join_bytes(U8 low, U8 high, int byte) {
  const M swap = _mm512_set4_epi32(0x0e0f0c0d, 0x0a0b0809, 0x06070405, 0x02030001);
  return U16(byte ? _mm512_mask_shuffle_epi8(M(high), 0x5555555555555555, M(low), swap)
                  : _mm512_mask_shuffle_epi8(M(low), 0xaaaaaaaaaaaaaaaa, M(high), swap));
}
#endif

}  // namespace
}  // namespace qops
