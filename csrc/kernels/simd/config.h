// The properties of the instruction set that the translation unit selects with QOPS_AVX2, QOPS_AVX512 or
// QOPS_NEON. QOPS_INT8_DOT, QOPS_BFLOAT16_DOT and QOPS_VBMI enable its extensions.
#pragma once

#include "kernels/base/common.h"

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace qops {
namespace {

#if defined(QOPS_AVX512)
constexpr int kBytes = 64;
#elif defined(QOPS_AVX2)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

#if defined(QOPS_AVX512) || defined(QOPS_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr bool kIsAvx = kBytes > 16;
constexpr bool kOverflowGivesInt32Min = kIsAvx;  // in round_to_int
constexpr bool kUnsignedDot = kIsAvx;  // whether the first operand of a byte dot product is unsigned

#if defined(QOPS_AVX2) || defined(QOPS_AVX512) || defined(QOPS_NEON)
constexpr bool kHasByteArithmetic = true;
#else
constexpr bool kHasByteArithmetic = false;
#endif

#if defined(QOPS_INT8_DOT)
constexpr bool kHasInt8Dot = true;
#else
constexpr bool kHasInt8Dot = false;
#endif

#if defined(QOPS_BFLOAT16_DOT)
constexpr bool kHasBfloat16Dot = true;
#else
constexpr bool kHasBfloat16Dot = false;
#endif

#if defined(QOPS_VBMI) || defined(QOPS_NEON)
constexpr bool kHasWideLookup = true;
#else
constexpr bool kHasWideLookup = false;
#endif

}  // namespace
}  // namespace qops
