// The primitives of the instruction set that the translation unit selects. vector.h documents them.
#pragma once

#if defined(QOPS_AVX512)
#include "kernels/simd/avx512.h"
#elif defined(QOPS_AVX2)
#include "kernels/simd/avx2.h"
#elif defined(QOPS_NEON)
#include "kernels/simd/neon.h"
#else
#include "kernels/simd/portable.h"
#endif
