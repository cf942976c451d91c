// The primitives for AArch64 NEON with the dot product and BF16 extensions. They are documented in vector.h.
#pragma once

#define QOPS_NEON
#include "kernels/simd/unmasked.h"

namespace qops {
namespace {

QOPS_INLINE bool is_any_true(U8 mask) { return vmaxvq_u32(U32(mask)); }

template <int N>
QOPS_INLINE U8 load_low(const void* from) {
  if constexpr (N == 16) return load<U8>(from);
  if constexpr (N == 8) return U8(U64{load<uint64_t>(from)});
  if constexpr (N == 4) return U8(U32{load<uint32_t>(from)});
  if constexpr (N == 2) return U8(U16{load<uint16_t>(from)});
}

template <class To, class From>
QOPS_INLINE Vec<To> widen(U8 bytes) {
  if constexpr (sizeof(To) == sizeof(From)) {
    return Vec<To>(bytes);
  } else if constexpr (std::is_same_v<From, int8_t>) {
    return widen<To, int16_t>(U8(vmovl_s8(vget_low_s8(I8(bytes)))));
  } else if constexpr (std::is_same_v<From, int16_t>) {
    return vmovl_s16(vget_low_s16(I16(bytes)));
  } else if constexpr (sizeof(From) == 1) {
    return widen<To, uint16_t>(U8(vmovl_u8(vget_low_u8(bytes))));
  } else if constexpr (sizeof(From) == 2) {
    return widen<To, uint32_t>(U8(vmovl_u16(vget_low_u16(U16(bytes)))));
  } else {
    return vmovl_u32(vget_low_u32(U32(bytes)));
  }
}

QOPS_INLINE I16 narrow_to_int16(I32 a, I32 b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
QOPS_INLINE U8 narrow_to_int8(I16 a, I16 b) { return U8(vqmovn_high_s16(vqmovn_s16(a), b)); }
QOPS_INLINE U8 narrow_to_uint8(I16 a, I16 b) { return vqmovun_high_s16(vqmovun_s16(a), b); }
QOPS_INLINE I16 restore_order(I16 packed) { return packed; }
QOPS_INLINE U8 restore_order(U8 packed) { return packed; }
QOPS_INLINE F32 widen_biased_quarter(U8 bytes, int quarter) {
  return F32(vqtbx1q_u8(U8(splat<F32>(0x1p23f)), bytes, U8(U32{0, 1, 2, 3} + (0xffffff00 + 4 * quarter))));
}
QOPS_INLINE I16 add_saturating(I16 a, I16 b) { return vqaddq_s16(a, b); }

QOPS_INLINE F32 min(F32 a, F32 b) { return vminnmq_f32(a, b); }
QOPS_INLINE F32 max(F32 a, F32 b) { return vmaxnmq_f32(a, b); }
QOPS_INLINE F64 min(F64 a, F64 b) { return vminnmq_f64(a, b); }
QOPS_INLINE F64 max(F64 a, F64 b) { return vmaxnmq_f64(a, b); }
QOPS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
QOPS_INLINE F64 fused_multiply_add(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
QOPS_INLINE F32 round_even(F32 value) { return vrndnq_f32(value); }
QOPS_INLINE F64 round_even(F64 value) { return vrndnq_f64(value); }
QOPS_INLINE I32 round_to_int(F32 value) { return vcvtnq_s32_f32(value); }
QOPS_INLINE I32 round_to_int_saturating(F32 value) { return vcvtnq_s32_f32(value); }

QOPS_INLINE Doubles to_doubles(I32 v) {
  return {vcvtq_f64_s64(vmovl_s32(vget_low_s32(v))), vcvtq_f64_s64(vmovl_high_s32(v))};
}
QOPS_INLINE Doubles to_doubles(F32 v) { return {vcvt_f64_f32(vget_low_f32(v)), vcvt_high_f64_f32(v)}; }
QOPS_INLINE I32 get_low_words(Doubles v) { return vuzp1q_s32(I32(v.low), I32(v.high)); }
QOPS_INLINE F32 from_halves(U8 bytes, int half) {
  return vcvt_f32_f16(vreinterpret_f16_u8(half ? vget_high_u8(bytes) : vget_low_u8(bytes)));
}
QOPS_INLINE U16 deinterleave_words(U16 words) {
  return U16(vqtbl1q_u8(U8(words), load<U8>(kEvenWordsFirst)));
}
QOPS_INLINE U16 to_halves(F32 a, F32 b) {
  return vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(a), b));
}

QOPS_INLINE U32 load_permuted(const void* from, U32 indices) {
  return U32(vqtbl1q_u8(load_low<8>(from), U8(indices * 0x04040404 + 0x03020100)));
}

QOPS_INLINE void transpose(U32 (&rows)[kLanes]) {
  const uint32x4x2_t even = vzipq_u32(rows[0], rows[2]);
  const uint32x4x2_t odd = vzipq_u32(rows[1], rows[3]);
  QOPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    rows[2 * i] = vzip1q_u32(even.val[i], odd.val[i]);
    rows[2 * i + 1] = vzip2q_u32(even.val[i], odd.val[i]);
  }
}

QOPS_INLINE U8 shuffle_bytes(U8 pieces, U8 indices) { return vqtbl1q_u8(pieces, indices); }
QOPS_INLINE U8 repeat_piece(const uint8_t* piece) { return load<U8>(piece); }
QOPS_INLINE U8 lookup_64(const uint8_t* table, U8 indices) {
  return vqtbl4q_u8(vld1q_u8_x4(table), indices & 63);
}
QOPS_INLINE U8 lookup_128(const uint8_t* table, U8 indices) {
  return vqtbx4q_u8(lookup_64(table + 64, indices), vld1q_u8_x4(table), indices & 127);
}
QOPS_INLINE U16 join_bytes(U8 low, U8 high, int byte) {
  return U16(byte ? vtrn2q_u8(low, high) : vtrn1q_u8(low, high));
}

template <class Byte>
QOPS_INLINE I16 multiply_add_bytes(U8 a, U8 b, U8 factors, int half) {
  using Factor = std::conditional_t<std::is_signed_v<Byte>, uint8_t, int8_t>;
  const auto widen_half = [&](U8 bytes) {
    if (std::is_signed_v<Byte>)
      return I16(half ? vmovl_high_s8(I8(bytes)) : vmovl_s8(vget_low_s8(I8(bytes))));
    return I16(half ? vmovl_high_u8(bytes) : vmovl_u8(vget_low_u8(bytes)));
  };
  return widen_half(a) * int16_t(Factor(factors[0])) + widen_half(b) * int16_t(Factor(factors[1]));
}
QOPS_INLINE I16 multiply_high(I16 a, I16 b) { return vqdmulhq_s16(a, b) >> 1; }
QOPS_INLINE I16 multiply_high_rounded(I16 a, I16 b) { return vqrdmulhq_s16(a, b); }
QOPS_INLINE U8 lookup_by_sign_and_nibble(U8 low, U8 high, U8 indices) {
  return vqtbl2q_u8(uint8x16x2_t{{low, high}}, vsliq_n_u8(indices, indices >> 7, 4));
}
QOPS_INLINE U16 subtract_saturating(U16 a, U16 b) { return vqsubq_u16(a, b); }
QOPS_INLINE I8 apply_sign(I8 value, I8 sign) { return sign < 0 ? -value : value; }

QOPS_INLINE WordSums dot_words(WordSums sums, U32 a, U32 b) {
  return {vmlal_s16(sums.low, vget_low_s16(I16(a)), vget_low_s16(I16(b))),
          vmlal_high_s16(sums.high, I16(a), I16(b))};
}
QOPS_INLINE I32 reduce_word_sums(WordSums sums) { return vpaddq_s32(sums.low, sums.high); }
QOPS_INLINE I32 dot_words(I32 sum, U32 a, U32 b) {
  return I32(U32(sum) + U32(reduce_word_sums(dot_words(WordSums{}, a, b))));
}
QOPS_INLINE I16 dot_byte_pairs(I16 sum, U32 a, U32 b) {
  const I16 pairs = vpaddq_s16(vmull_s8(vget_low_s8(I8(a)), vget_low_s8(I8(b))), vmull_high_s8(I8(a), I8(b)));
  return I16(U16(sum) + U16(pairs));
}
QOPS_INLINE I32 dot_bytes(I32 sum, U32 a, U32 b) { return vdotq_s32(sum, I8(a), I8(b)); }

#ifdef QOPS_BFLOAT16_DOT
QOPS_INLINE F32 dot_bfloat16(F32 sum, U32 a, U32 b) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}
#endif

}  // namespace
}  // namespace qops
