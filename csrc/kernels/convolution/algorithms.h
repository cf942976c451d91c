// What the convolution algorithms share, and how plan_convolution reaches each of them.
#pragma once

#include "kernels/convolution/convolution.h"

namespace qops {

// Each completes a plan that has its shape, isa, kernel and thread_count.
void plan_implicit_gemm(Plan& plan, const ConvolutionOperands& operands, int64_t l2_cache_bytes);
void plan_gemv(Plan& plan, const ConvolutionOperands& operands);
void plan_transposed_gemv(Plan& plan, const ConvolutionOperands& operands);
void plan_winograd(Plan& plan, const ConvolutionOperands& operands, int64_t l2_cache_bytes);
void plan_depthwise(Plan& plan, const ConvolutionOperands& operands);

// `plan` has the int16 kernel, and `direct` is the one that the implicit GEMM would use.
bool prefers_winograd(const Plan& plan, const GemmKernel& direct, bool is_symmetric);
bool is_depthwise(const ConvolutionShape& shape);
void assign_implicit_gemm_worker(Plan& plan, const ConvolutionOperands& operands);

inline constexpr int kWinogradTileSize = 4;
inline int64_t count_winograd_tiles(const Task& task) {
  return task.images.size() * divide_up(task.rows.size(), kWinogradTileSize) *
         divide_up(task.columns.size(), kWinogradTileSize);
}

// Divides the pixels into at least `tile_count` tiles, if there are that many steps. Tiles keep min_rows
// steps of rows where they can.
void partition_pixels(Plan& plan, int64_t tile_count, int64_t min_rows);

// Allocates consecutive buffers. Without a base, it only measures them.
class ScratchAllocator {
 public:
  explicit ScratchAllocator(uint8_t* base = nullptr) : base_(base) {}

  template <class T = uint8_t>
  T* allocate(int64_t count) {
    uint8_t* const buffer = base_ ? base_ + size_ : nullptr;
    size_ += round_up(count * sizeof(T), kCacheLineBytes);
    return reinterpret_cast<T*>(buffer);
  }
  int64_t get_size() const { return size_; }

 private:
  uint8_t* base_;
  int64_t size_ = 0;
};

// A worker allocates its buffers in its constructor, and has run_task(task).
template <class Worker>
void assign_worker(Plan& plan, const ConvolutionOperands& operands) {
  ScratchAllocator measurement;
  const Worker unallocated(plan, operands, measurement);
  plan.scratch_bytes = measurement.get_size();
  plan.run_tasks = [](const Plan& plan, const ConvolutionOperands& operands, Range tasks, uint8_t* scratch) {
    QOPS_DCHECK(is_cache_line_aligned(scratch) && tasks.end <= plan.count_tasks());
    const FloatMode mode(operands.is_affine() ? operands.epilogue.mode : FloatMode::flush_denormals);
    ScratchAllocator allocator(scratch);
    Worker worker(plan, operands, allocator);
    for (int64_t index = tasks.begin; index < tasks.end; ++index) worker.run_task(plan.get_task(index));
  };
}

// Accumulators for consecutive pixels. They are followed by kBufferPaddingBytes.
struct AccumulatorTile {
  const uint8_t* data;
  int64_t stride;  // in elements
  int64_t image;
  Range pixels;    // from the start of `image`; in NHWC they may continue into the next images
  Range channels;  // of all groups
};

// Runs the epilogue. Nothing else writes to the result.
void write_outputs(const Plan& plan, const Epilogue& epilogue, const AccumulatorTile& accumulators);

// Calls visit(image, pixels, index) for each run of a task's pixels that is consecutive in the result.
// `index` counts the task's pixels before the run.
template <class Visit>
void for_each_pixel_run(const ConvolutionShape& shape, const Task& task, Visit visit) {
  const int64_t run_rows = task.columns.size() == shape.x.output ? task.rows.size() : 1;
  const int64_t run_size = run_rows * task.columns.size();
  int64_t index = 0;
  for (int64_t image = task.images.begin; image < task.images.end; ++image) {
    for (int64_t row = task.rows.begin; row < task.rows.end; row += run_rows) {
      const int64_t first = row * shape.x.output + task.columns.begin;
      visit(image, Range{first, first + run_size}, index);
      index += run_size;
    }
  }
}

inline Range get_result_channels(const ConvolutionShape& shape, int64_t group, Range channels) {
  return {group * shape.channels + channels.begin, group * shape.channels + channels.end};
}

// The weights of some channels of a group, from element `offset` of each on.
inline Rows get_weight_rows(const ConvolutionShape& shape, const ConvolutionOperands& operands, int64_t group,
                            Range channels, int64_t offset, int64_t depth) {
  const int64_t stride = shape.count_taps() * shape.depth;
  const int64_t first = get_result_channels(shape, group, channels).begin;
  return {.elements = operands.weight.advance(first * stride + offset),
          .count = channels.size(),
          .depth = depth,
          .stride = stride,
          .zero_points = operands.weight_zero_points.advance(first)};
}

}  // namespace qops
