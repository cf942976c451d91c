// What the convolution tests share: random shapes, running a plan, and the definition's indices.
#pragma once

#include "support.h"

namespace qops::test {

inline Axis make_axis(Axis axis, int64_t end_pad) {
  axis.output =
      (axis.input + axis.pad + end_pad - (axis.kernel - 1) * axis.dilation - 1 + axis.stride) / axis.stride;
  return axis;
}

inline Axis make_random_axis() {
  const Axis axis = make_axis({.input = random_between(1, 9),
                               .kernel = random_choice({1, 1, 2, 3, 3, 5}),
                               .pad = random_between(0, 2),
                               .stride = random_choice({1, 1, 2, 4}),
                               .dilation = random_choice({1, 1, 1, 3})},
                              random_between(0, 2));
  return axis.output < 1 ? make_random_axis() : axis;
}

// The result and the scratch memory end at guard pages.
inline Buffer run_plan(const Plan& plan, ConvolutionOperands operands, DType dtype) {
  const int64_t filter_count = plan.shape.groups * plan.shape.channels;
  Buffer result(plan.shape.count_pixels() * filter_count * get_size(dtype));
  operands.epilogue.tile.spec.out = dtype;
  operands.epilogue.tile.operands[kOut] = {
      .data = result.data, .stride = filter_count * get_size(dtype), .varies = true};
  operands.epilogue.element_sizes[kOut] = get_size(dtype);
  const Buffer scratch(plan.scratch_bytes);
  for (int64_t thread = 0; thread < plan.thread_count; ++thread)
    plan.run_tasks(plan, operands, get_part(plan.count_tasks(), plan.thread_count, thread), scratch.data);
  return result;
}

// Calls visit(input_pixel, tap) for each tap of an output pixel. input_pixel is -1 on the padding.
inline void for_each_tap(const ConvolutionShape& shape, int64_t pixel, auto visit) {
  const int64_t image = pixel / shape.x.output / shape.y.output;
  for (int64_t tap = 0; tap < shape.count_taps(); ++tap) {
    const int64_t y = pixel / shape.x.output % shape.y.output * shape.y.stride +
                      tap / shape.x.kernel * shape.y.dilation - shape.y.pad;
    const int64_t x =
        pixel % shape.x.output * shape.x.stride + tap % shape.x.kernel * shape.x.dilation - shape.x.pad;
    const bool is_inside = y >= 0 && y < shape.y.input && x >= 0 && x < shape.x.input;
    visit(is_inside ? (image * shape.y.input + y) * shape.x.input + x : -1, tap);
  }
}

}  // namespace qops::test
