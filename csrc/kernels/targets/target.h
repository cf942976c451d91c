// What a translation unit includes before it enables an instruction set.
//
// Inline functions from these headers are shared between translation units, so they must be compiled for the
// baseline CPU. Per-file -m flags would not ensure that. Whatever follows QOPS_TARGET_BEGIN is in an unnamed
// namespace.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include "kernels/convolution/algorithms.h"
#include "kernels/targets/isa.h"

#if defined(__clang__)
#define QOPS_TARGET_BEGIN(features) \
  QOPS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define QOPS_TARGET_END QOPS_PRAGMA(clang attribute pop)
#else
#define QOPS_TARGET_BEGIN(features) QOPS_PRAGMA(GCC push_options) QOPS_PRAGMA(GCC target(features))
#define QOPS_TARGET_END QOPS_PRAGMA(GCC pop_options)
#endif
