// The one-dimensional transforms of Winograd's F(4, 3), in integers, at the points 0, 1, -1, 2, -1/2 and
// infinity.
//
// The output transform divides by 2, -6, 6, 30, -30 and 2. Modulo 2^32, dividing by an odd number is
// multiplying by its inverse, so only the factor 2 remains: a two-dimensional result is 4 times the sum, and
// exact if the sum is under 2^29 in magnitude. (The usual points, with -2 for -1/2, would lose six bits
// rather than two.) Transformed 8-bit operands are at most 100 * 255 and 49 * 255 in magnitude, which fit
// int16.
#pragma once

#include "kernels/simd/simd.h"

namespace qops {
namespace {

constexpr int kWinogradInputs = 6;
constexpr int kWinogradPositions = kWinogradInputs * kWinogradInputs;

// Only the transform at point 1 depends on an offset that all inputs share: it is multiplied by -6.
constexpr int kOffsetPosition = kWinogradInputs + 1;
constexpr int kOffsetGain = 36;

QOPS_INLINE std::array<U16, 6> transform_inputs(const std::array<U16, 6>& inputs) {
  U16 differences[4];  // times x^2 - 1
  U16 products[4];     // times (x - 2) * (2 * x + 1)
  QOPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    differences[i] = inputs[i + 2] - inputs[i];
    const U16 half = differences[i] - inputs[i + 1];
    products[i] = half + half - inputs[i + 1];
  }
  return {products[2] - products[0],           products[2] + products[1],
          products[2] - products[1],           2 * differences[2] + differences[1],
          differences[2] - 2 * differences[1], products[3] - products[1]};
}

QOPS_INLINE std::array<U16, 6> transform_weights(U16 first, U16 second, U16 third) {
  const U16 outer = first + third;
  const U16 sum = outer + second;
  return {first, sum, outer - second, first + 2 * (second + 2 * third), third + 2 * (2 * first - second),
          third};
}

// What multiplies each product before transform_products.
constexpr uint32_t get_output_factor(int row, int column) {
  constexpr uint32_t kInverseOf3 = 0xaaaaaaab;
  constexpr uint32_t kInverseOf15 = 0xeeeeeeef;
  constexpr uint32_t kFactors[] = {1, -kInverseOf3, kInverseOf3, kInverseOf15, -kInverseOf15, 1};
  return kFactors[row] * kFactors[column];
}

QOPS_INLINE std::array<U32, 4> transform_products(const std::array<U32, 6>& products) {
  const auto& [at_zero, at_one, at_minus_one, at_two, at_minus_half, at_infinity] = products;
  const U32 even = at_one + at_minus_one;
  const U32 odd = at_one - at_minus_one;
  const U32 first = at_two - 2 * at_minus_half;
  return {at_zero + even + at_two + 8 * at_minus_half, odd + 2 * first, even + 4 * at_two + 2 * at_minus_half,
          odd + 8 * at_two - at_minus_half + at_infinity};
}

}  // namespace
}  // namespace qops
