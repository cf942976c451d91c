// Force-included into the AVX-VNNI and AVX-512 translation units, to compile them for an AVX2 CPU through
// SIMDe.
#pragma once

#include "kernels/targets/target.h"

#undef QOPS_TARGET_BEGIN
#undef QOPS_TARGET_END
#define QOPS_TARGET_BEGIN(features)
#define QOPS_TARGET_END

// Inlining every emulated intrinsic into the unrolled kernels makes the build several times slower.
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The kernels' assembly statements are empty optimization barriers, whose constraints name zmm registers.
#define asm(...)

// The intrinsics that SIMDe 0.7.4 lacks.
namespace qops::emulation {

template <class To, class From, class Result, class Input>
Result convert_lanes(Input input) {
  std::array<To, sizeof(Result) / sizeof(To)> result;
  const auto lanes = std::bit_cast<std::array<From, sizeof(Input) / sizeof(From)>>(input);
  std::copy_n(lanes.begin(), result.size(), result.begin());
  return std::bit_cast<Result>(result);
}

// Applies a 256-bit intrinsic to both halves.
template <class Result, class Half, class Input>
Result map_halves(Input input, auto function) {
  const auto halves = std::bit_cast<std::array<Half, 2>>(input);
  return std::bit_cast<Result>(std::array{function(halves[0]), function(halves[1])});
}

// Accesses only the selected bytes, as the masked instructions do.
inline void copy_masked(void* destination, const void* source, uint64_t mask, int byte_count) {
  for (int i = 0; i < byte_count; ++i) {
    if (mask >> i & 1) static_cast<uint8_t*>(destination)[i] = static_cast<const uint8_t*>(source)[i];
  }
}

template <class Result>
Result load_masked(uint64_t mask, const void* source) {
  Result result{};
  copy_masked(&result, source, mask, sizeof result);
  return result;
}

inline void store_masked(void* destination, uint64_t mask, __m512i value) {
  copy_masked(destination, &value, mask, sizeof value);
}

}  // namespace qops::emulation

// SIMDe defines this alias with the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

#undef _mm512_cmpord_ps_mask
#undef _mm512_cvtps_ph
#undef _mm512_extractf32x8_ps
#define _bzhi_u64(bits, count) ((count) < 64 ? (bits) & ((1ull << (count)) - 1) : (bits))
#define _mm_maskz_loadu_epi8 emulation::load_masked<__m128i>
#define _mm256_maskz_loadu_epi8 emulation::load_masked<__m256i>
#define _mm512_maskz_loadu_epi8 emulation::load_masked<__m512i>
#define _mm512_mask_storeu_epi8 emulation::store_masked
#define _mm512_cmpord_ps_mask(a, b) _mm512_cmp_ps_mask(a, b, _CMP_ORD_Q)
#define _mm512_cvtepi8_epi32 emulation::convert_lanes<int32_t, int8_t, __m512i>
#define _mm512_cvtepi16_epi32 emulation::convert_lanes<int32_t, int16_t, __m512i>
#define _mm512_cvtepu8_epi16 emulation::convert_lanes<uint16_t, uint8_t, __m512i>
#define _mm512_cvtepu8_epi32 emulation::convert_lanes<uint32_t, uint8_t, __m512i>
#define _mm512_cvtepu8_epi64 emulation::convert_lanes<uint64_t, uint8_t, __m512i>
#define _mm512_cvtepu16_epi32 emulation::convert_lanes<uint32_t, uint16_t, __m512i>
#define _mm512_cvtepi32_pd emulation::convert_lanes<double, int32_t, __m512d>
#define _mm512_cvtps_pd emulation::convert_lanes<double, float, __m512d>
#define _mm512_extractf32x8_ps(value, half) std::bit_cast<std::array<__m256, 2>>(value)[half]
#define _mm512_cvtps_epi32(value) \
  emulation::map_halves<__m512i, __m256>(value, [](__m256 half) { return _mm256_cvtps_epi32(half); })
#define _mm512_cvtph_ps(value) \
  emulation::map_halves<__m512, __m128i>(value, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtps_ph(value, mode) \
  emulation::map_halves<__m256i, __m256>(value, [](__m256 half) { return _mm256_cvtps_ph(half, mode); })
