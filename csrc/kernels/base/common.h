// What all kernels use: the standard headers, macros, dtypes and index arithmetic.
// Kernels work on pointers and sizes. They do not allocate, start threads or validate arguments.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#define QOPS_PRAGMA(text) _Pragma(#text)
#define QOPS_NOINLINE __attribute__((noinline))

#ifdef QOPS_DEBUG
// Instrumented or emulated kernels would take minutes to compile if they were unrolled.
#define QOPS_INLINE inline
#define QOPS_UNROLL
#define QOPS_DCHECK(condition) assert(condition)
#else
// Arrays of vectors stay in registers only if every function is inlined and every loop over them unrolled.
#define QOPS_INLINE inline __attribute__((always_inline))
#define QOPS_UNROLL QOPS_PRAGMA(GCC unroll 36)
// A precondition, which only debug builds check.
#define QOPS_DCHECK(condition) static_cast<void>(sizeof(condition))
#endif

namespace qops {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

constexpr double power_of_two(int exponent) {
  return __builtin_bit_cast(double, uint64_t(exponent + 1023) << 52);
}

enum class DType { int8, uint8, int16, int32, float16, bfloat16, float32, float64, int64 };

constexpr int get_size(DType dtype) {
  constexpr int sizes[] = {1, 1, 2, 4, 2, 2, 4, 8, 8};
  return sizes[int(dtype)];
}

constexpr bool is_float(DType dtype) { return dtype >= DType::float16 && dtype <= DType::float64; }

inline constexpr int kCacheLineBytes = 64;

inline bool is_cache_line_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kCacheLineBytes == 0;
}

// The size of the largest part, if `size` is divided evenly into the fewest parts of at most `max_size`.
constexpr int64_t get_even_part_size(int64_t size, int64_t max_size) {
  return divide_up(size, divide_up(size, max_size));
}

}  // namespace qops
