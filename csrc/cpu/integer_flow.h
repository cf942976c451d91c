// The integer flow of `requantize` and `rescale`. It runs in doubles; Rescale in
// kernels/elementwise/formulas.h says why that is exact.
#pragma once

#include "cpu/affine_call.h"
#include "kernels/elementwise/fixed_point.h"

namespace qops {

// Runs `kernel` on a tile whose kInScale and kOtherScale hold the arguments of `make_fixed_point`.
template <class MakeFixedPoint>
void rescale_in_chunks(const AffineTile& tile, AffineKernel kernel, MakeFixedPoint make_fixed_point) {
  constexpr int64_t kChunkColumns = 512;
  constexpr int64_t kPaddedColumns = kChunkColumns + kBufferPaddingBytes / sizeof(double);
  double scales[kPaddedColumns] = {};
  double rounding_offsets[kPaddedColumns] = {};
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t column = 0; column < tile.columns; column += kChunkColumns) {
      AffineTile chunk = tile;
      chunk.rows = 1;
      chunk.columns = std::min(kChunkColumns, tile.columns - column);
      const auto advance = [&](Slot slot, int64_t element_size) {
        TileOperand& operand = chunk.operands[slot];
        operand.data += row * operand.stride + column * operand.varies * element_size;
        return operand;
      };
      advance(kOut, get_size(tile.spec.out));
      advance(kIn, get_size(tile.spec.in));
      advance(kInZero, sizeof(double));
      advance(kOutZero, sizeof(int32_t));
      const TileOperand first = advance(kInScale, sizeof(double));
      const TileOperand second = advance(kOtherScale, sizeof(double));
      const bool varies = first.varies || second.varies;
      {
        const FloatMode mode(FloatMode::ieee);
        for (int64_t i = 0; i < (varies ? chunk.columns : 1); ++i) {
          const FixedPoint fixed =
              make_fixed_point(reinterpret_cast<const double*>(first.data)[i * first.varies],
                               reinterpret_cast<const double*>(second.data)[i * second.varies]);
          scales[i] = compute_scale(fixed);
          rounding_offsets[i] = compute_rounding_offset(fixed);
        }
      }
      chunk.operands[kInScale] = {.data = reinterpret_cast<uint8_t*>(scales), .varies = varies};
      chunk.operands[kRoundingOffset] = {.data = reinterpret_cast<uint8_t*>(rounding_offsets),
                                         .varies = varies};
      kernel(chunk);
    }
  }
}

// The scale make_fixed_point(first, second) must grow with `first` and shrink with `second`.
template <class MakeFixedPoint>
Tensor run_integer_flow(AffineCall& affine, const ParameterArray& first_argument,
                        const ParameterArray& second_argument, MakeFixedPoint make_fixed_point) {
  const ParameterArray first = first_argument.convert(DType::float64);
  const ParameterArray second = second_argument.convert(DType::float64);
  const ParameterArray in_zero = affine.read_in_zero_point("in_zero_point");
  const ParameterArray out_zero = affine.read_out_zero_point("out_zero_point");
  const Rounding rounding = affine.spec.rounding;
  const AffineKernel kernel = get_current_isa().affine->rescale[int(rounding)];
  const FloatMode::Mode mode = rounding == Rounding::half_even ? FloatMode::ieee : FloatMode::round_down;
  if (first.get_count() > 0 && second.get_count() > 0)
    affine.set_bounded(compute_scale(make_fixed_point(first.get_range().max, second.get_range().min)), 1,
                       out_zero);

  // The broadcast of shapes such as [1, C] and [N, 1] is as large as the data, so it is never stored.
  constexpr int64_t kMaxStoredBroadcast = 1 << 14;
  if (first.get_broadcast_count(second) >
      std::max({first.get_count(), second.get_count(), kMaxStoredBroadcast})) {
    return affine.run_kernel(
        [&](const AffineTile& tile) { rescale_in_chunks(tile, kernel, make_fixed_point); },
        make_loop_operands(
            {{kInScale, first}, {kOtherScale, second}, {kInZero, in_zero}, {kOutZero, out_zero}}),
        mode);
  }
  const auto map_fixed_points = [&](auto function) {
    return first.map_with(second, [&](double a, double b) { return function(make_fixed_point(a, b)); });
  };
  const ParameterArray scale = map_fixed_points(compute_scale);
  const ParameterArray rounding_offset =
      rounding == Rounding::twice ? map_fixed_points(compute_rounding_offset) : ParameterArray(0);
  return affine.run_kernel(
      kernel,
      make_loop_operands(
          {{kInScale, scale}, {kInZero, in_zero}, {kRoundingOffset, rounding_offset}, {kOutZero, out_zero}}),
      mode);
}

}  // namespace qops
