// Rewrites affine convolutions whose groups would leave most of a vector's lanes empty.
#pragma once

#include "cpu/convolution.h"
#include "cpu/runtime.h"

namespace qops {

// The depthwise kernel has one input channel for each output channel. With a larger multiplier, it is slower
// than merged groups.
inline constexpr int64_t kMaxRepeatedMultiplier = 4;
// Input and output channels of a merged group: one panel of AVX2, and enough depth for Winograd's algorithm.
inline constexpr int64_t kMaxMergedChannels = 16;

// Merges each `factor` groups into one with block-diagonal weights. Off-diagonal weights are the zero point.
inline Tensor merge_groups(ConvolutionShape& shape, const Tensor& weight, const ZeroPoints& zero_points,
                           int64_t factor) {
  const int64_t filter_count = shape.groups * shape.channels;
  const int64_t tap_count = shape.count_taps();
  const int64_t merged_depth = factor * shape.depth;
  Tensor merged = allocate_result(weight, {filter_count, tap_count, merged_depth}, weight.scalar_type());
  const uint8_t* source = get_bytes(weight);
  uint8_t* destination = get_mutable_bytes(merged);
  for (int64_t filter = 0; filter < filter_count; ++filter) {
    const int64_t offset = filter / shape.channels % factor * shape.depth;
    std::memset(destination, zero_points.get(filter), tap_count * merged_depth);
    for (int64_t tap = 0; tap < tap_count; ++tap) {
      std::memcpy(destination + offset, source, shape.depth);
      source += shape.depth;
      destination += merged_depth;
    }
  }
  shape.groups /= factor;
  shape.channels *= factor;
  shape.depth = merged_depth;
  return merged;
}

// Replaces the contiguous `x` or `weight`, and updates `shape`. The result stays the same.
inline void widen_narrow_groups(ConvolutionShape& shape, Tensor& x, Tensor& weight,
                                const ZeroPoints& weight_zero_points) {
  if (shape.groups == 1) return;
  if (shape.depth == 1 && shape.channels <= kMaxRepeatedMultiplier) {
    if (shape.channels > 1) x = x.repeat_interleave(shape.channels, -1);
    shape.groups *= std::exchange(shape.channels, 1);
    return;
  }
  int64_t factor = std::min(kMaxMergedChannels / std::max(shape.channels, shape.depth),
                            kMaxAffineDepth / (shape.count_taps() * shape.depth));
  while (factor > 1 && shape.groups % factor != 0) --factor;
  if (factor > 1) weight = merge_groups(shape, weight, weight_zero_points, factor);
}

}  // namespace qops
