// Convolution of block-scaled or affine operands, on any instruction set. A matrix product is its 1x1 case.
// The caller makes a plan, and distributes the plan's tasks among its threads.
#pragma once

#include "kernels/base/float_mode.h"
#include "kernels/base/range.h"
#include "kernels/elementwise/affine_kernels.h"
#include "kernels/formats/cast_kernels.h"
#include "kernels/gemm/gemm_kernel.h"

namespace qops {

struct Isa;

struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t pad = 0;
  int64_t stride = 1;
  int64_t dilation = 1;

  int64_t get_input_index(int64_t output_index, int64_t tap) const {
    return output_index * stride + tap * dilation - pad;
  }
  // The taps of an output that are not on padding.
  Range find_taps(int64_t output_index) const {
    return find_in_bounds(get_input_index(output_index, 0), dilation, kernel, input);
  }
  bool is_pointwise() const { return kernel == 1 && pad == 0 && stride == 1 && input == output; }
};

enum class Layout { nhwc, nchw };

// No size is zero. Tensors are contiguous; weights are [groups, channels, y.kernel, x.kernel, depth].
struct ConvolutionShape {
  int64_t images = 1;
  Axis y;
  Axis x;
  int64_t groups = 1;
  int64_t depth;                        // input channels of one group, in whole blocks if block-scaled
  int64_t channels;                     // output channels of one group
  Layout input_layout = Layout::nhwc;   // nchw only for a FloatInput
  Layout output_layout = Layout::nhwc;  // nchw only for AffineKernels::add_bias

  int64_t count_taps() const { return y.kernel * x.kernel; }
  int64_t count_pixels() const { return images * y.output * x.output; }
  bool is_pointwise() const { return y.is_pointwise() && x.is_pointwise(); }
};

// An input that is cast to MX blocks while it is packed.
struct FloatInput {
  const uint8_t* values = nullptr;
  DType dtype;
  int64_t depth;  // without the zeros that complete the last block
  ScaleRule rule;
};

// `tile` has the result and the parameters of the whole convolution, with pixels as rows and channels as
// columns. Parameters that vary are followed by kBufferPaddingBytes.
struct Epilogue {
  AffineKernel kernel;
  FloatMode::Mode mode = FloatMode::ieee;
  AffineTile tile;
  std::array<uint8_t, kSlots> element_sizes{};  // of the operands that vary
};

struct ConvolutionOperands {
  ElementSpan input;  // unless there is a float_input
  FloatInput float_input;
  ElementSpan weight;
  Epilogue epilogue;

  // If block-scaled:
  Format input_format;
  Format weight_format;

  // If affine. The input's may vary by row only in a matrix product.
  ZeroPoints input_zero_points;
  ZeroPoints weight_zero_points;

  bool is_affine() const { return !weight.scale; }
};

// With a larger y.kernel * x.kernel * depth, an affine sum could overflow int32.
inline constexpr int64_t kMaxAffineDepth = 32768;

struct Machine {
  const Isa* isa;
  int64_t l2_cache_bytes;
  int64_t thread_count;
};

// What one thread computes at a time.
struct Task {
  int64_t group;
  Range channels;
  Range images;
  Range rows;
  Range columns;

  int64_t count_pixels() const { return images.size() * rows.size() * columns.size(); }
};

// Divides the outputs evenly. A task takes one part of each dimension, for one group.
struct Partition {
  int64_t channel_parts = 1;
  int64_t image_parts = 1;
  int64_t row_parts = 1;
  int64_t column_parts = 1;
  // Parts start at multiples of these.
  int64_t channel_step = 1;
  int64_t pixel_step = 1;

  int64_t count_tiles() const { return image_parts * row_parts * column_parts; }
  // Task 0 is the largest, apart from the truncation of the last steps.
  Task get_task(const ConvolutionShape& shape, int64_t index) const;
};

// The blocking of the implicit GEMM.
struct GemmBlocking {
  // These fix the order of summation, so they never depend on the thread count or the cache size.
  int64_t k_tile_depth;
  int64_t panel_tap_rows;
  int64_t panel_tap_columns;

  bool merges_taps;   // whether a row of taps is one segment
  bool keeps_panels;  // whether a task's panels all stay in cache, for the next task to use
  int64_t tile_pixel_count;
  int64_t packed_pixel_count;
  int64_t panel_bytes;
  int64_t panel_count;
  int64_t epilogue_channels;  // how many are accumulated before the epilogue runs
  int64_t accumulator_stride;
};

struct Plan;
using TaskRunner = void (*)(const Plan&, const ConvolutionOperands&, Range tasks, uint8_t* scratch);

struct Plan {
  ConvolutionShape shape;
  const Isa* isa;
  const GemmKernel* kernel;
  Partition partition;
  GemmBlocking blocking;
  int64_t thread_count;
  int64_t scratch_bytes;
  TaskRunner run_tasks;  // whose `scratch` has scratch_bytes, aligned to a cache line

  int64_t count_tasks() const { return shape.groups * partition.channel_parts * partition.count_tiles(); }
  Task get_task(int64_t index) const { return partition.get_task(shape, index); }
};

// How many threads `batch_size` convolutions of this shape can use efficiently.
int64_t count_convolution_threads(const ConvolutionShape& shape, int64_t batch_size);

// The plan also serves later elements of the operands' spans, as for a batch of matrix products.
Plan plan_convolution(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                      const Machine& machine);

}  // namespace qops
