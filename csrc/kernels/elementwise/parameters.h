// Scans and converts arrays of parameters. A per-token scale can have nearly as many elements as the data.
#pragma once

#include "kernels/elementwise/affine_kernels.h"
#include "kernels/simd/simd.h"

namespace qops {
namespace {

template <class Function>
QOPS_INLINE auto dispatch_parameter_dtype(DType dtype, Function function) {
  if (dtype == DType::float64) return function(double{});
  if (dtype == DType::float32) return function(float{});
  if (dtype == DType::int64) return function(int64_t{});
  if (dtype == DType::int32) return function(int32_t{});
  if (dtype == DType::int16) return function(int16_t{});
  if (dtype == DType::int8) return function(int8_t{});
  return function(uint8_t{});
}

template <class T>
ValueRange find_range_of(const T* values, int64_t count) {
  constexpr int kVectorSize = kBytes / sizeof(T);
  Vec<T> lows = splat<Vec<T>>(values[0]);
  Vec<T> highs = lows;
  auto is_nan = lows != lows;
  int64_t index = 0;
  for (; index + 2 * kVectorSize <= count; index += 2 * kVectorSize) {
    __builtin_prefetch(values + index + 2048 / sizeof(T));
    const Vec<T> first = load<Vec<T>>(values + index);
    const Vec<T> second = load<Vec<T>>(values + index + kVectorSize);
    lows = min(lows, min(first, second));
    highs = max(highs, max(first, second));
    is_nan |= (first != first) | (second != second);
  }
  T low = values[0];
  T high = values[0];
  for (int i = 0; i < kVectorSize; ++i) {
    low = std::min(low, T(lows[i]));
    high = std::max(high, T(highs[i]));
  }
  bool has_nan = is_any_true(U8(is_nan));
  for (; index < count; ++index) {
    low = std::min(low, values[index]);
    high = std::max(high, values[index]);
    has_nan |= values[index] != values[index];
  }
  return has_nan ? ValueRange{.min = NAN, .max = NAN} : ValueRange{.min = double(low), .max = double(high)};
}

inline ValueRange find_range(const void* values, DType dtype, int64_t count) {
  return dispatch_parameter_dtype(
      dtype, [&]<class T>(T) { return find_range_of(static_cast<const T*>(values), count); });
}

template <class To, class From>
void convert_array(const ConversionParams& params) {
  const From* __restrict source = static_cast<const From*>(params.source);
  To* __restrict destination = static_cast<To*>(params.destination);
  const int64_t count = params.count;
  if constexpr (std::is_integral_v<From>) {
    // AVX2 converts int32 to float, but not int64.
    for (int64_t i = 0; i < count; ++i) destination[i] = int32_t(source[i]);
  } else if (params.reciprocal) {
    // A float32 quotient of float32 values equals the float64 quotient rounded to float32.
    using Quotient = std::common_type_t<From, To>;
    for (int64_t i = 0; i < count; ++i) destination[i] = 1 / Quotient(source[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) destination[i] = source[i];
  }
}

inline void convert_parameters(const ConversionParams& params) {
  dispatch_parameter_dtype(params.source_dtype, [&]<class From>(From) {
    if (params.destination_dtype == DType::float32) return convert_array<float, From>(params);
    if (params.destination_dtype == DType::float64) return convert_array<double, From>(params);
    convert_array<int32_t, From>(params);
  });
}

}  // namespace
}  // namespace qops
