// Pointwise convolutions with a few pixels or, with the operands swapped, a few channels.
#include "kernels/convolution/input_reader.h"

namespace qops {
namespace {

// How many rhs rows are multiplied before the epilogue runs.
constexpr int64_t kChunkRows = 512;
// A multiple of every vector's lanes, and of a cache line of results.
constexpr int64_t kTaskStep = 64;

template <bool kIsTransposed>
class GemvWorker {
 public:
  GemvWorker(const Plan& plan, const ConvolutionOperands& operands, ScratchAllocator& allocator)
      : plan_(plan),
        shape_(plan.shape),
        kernel_(*plan.kernel),
        operands_(operands),
        reader_(plan, operands, allocator),
        row_count_(kIsTransposed ? shape_.channels : shape_.count_pixels()),
        packed_stride_(kernel_.get_lhs_bytes(shape_.depth)),
        packed_(allocator.allocate(row_count_ * packed_stride_ + kLhsPaddingBytes)),
        arranged_(allocator.allocate(row_count_ * get_gemv_row_bytes(shape_.depth))),
        accumulators_(allocator.allocate(4 * row_count_ * kChunkRows + kBufferPaddingBytes)),
        kernel_scratch_(allocator.allocate(get_gemv_scratch_bytes(shape_.depth))) {}

  void run_task(const Task& task) {
    pack_lhs(task.group);
    if (!kIsTransposed) {
      return for_each_chunk(task.channels, kChunkRows, [&](Range channels) {
        multiply_rhs(get_weight_rows(shape_, operands_, task.group, channels, 0, shape_.depth), 0);
        write_chunk(0, {0, row_count_}, get_result_channels(shape_, task.group, channels));
      });
    }
    const int64_t cast_rows =
        operands_.float_input.values ? InputReader::kCastElements / shape_.depth : kChunkRows;
    for_each_pixel_run(shape_, task, [&](int64_t image, Range run, int64_t) {
      for_each_chunk(run, kChunkRows, [&](Range pixels) {
        for_each_chunk(pixels, cast_rows, [&](Range rows) {
          multiply_rhs(reader_.get_rows(0, {.image = image, .first = rows.begin, .count = rows.size()},
                                        {0, shape_.depth}),
                       rows.begin - pixels.begin);
        });
        write_chunk(image, pixels, {0, row_count_});
      });
    });
  }

 private:
  void pack_lhs(int64_t group) {
    lhs_state_ = {};
    if (kIsTransposed) {
      const Rows weights = get_weight_rows(shape_, operands_, group, {0, row_count_}, 0, shape_.depth);
      kernel_.pack_lhs(kernel_, {.rows = weights, .packed = packed_, .packed_stride = packed_stride_},
                       lhs_state_);
    } else {
      reader_.pack_rows(group, {.count = row_count_}, {0, shape_.depth}, packed_, lhs_state_);
    }
    kernel_.arrange_gemv_lhs(
        kernel_,
        {.elements = {.data = packed_}, .count = row_count_, .depth = shape_.depth, .stride = packed_stride_},
        arranged_);
  }

  int64_t get_pixel_stride() const { return kIsTransposed ? row_count_ : kChunkRows; }

  void multiply_rhs(const Rows& rhs, int64_t first_pixel) const {
    kernel_.run_gemv(kernel_, {.lhs = arranged_,
                               .row_count = row_count_,
                               .lhs_state = &lhs_state_,
                               .rhs = rhs,
                               .accumulators = accumulators_ + 4 * first_pixel * get_pixel_stride(),
                               .row_stride = kIsTransposed ? 1 : get_pixel_stride(),
                               .channel_stride = kIsTransposed ? get_pixel_stride() : 1,
                               .scratch = kernel_scratch_});
  }

  void write_chunk(int64_t image, Range pixels, Range channels) const {
    write_outputs(plan_, operands_.epilogue,
                  {.data = accumulators_,
                   .stride = get_pixel_stride(),
                   .image = image,
                   .pixels = pixels,
                   .channels = channels});
  }

  const Plan& plan_;
  const ConvolutionShape& shape_;
  const GemmKernel& kernel_;
  const ConvolutionOperands& operands_;
  const InputReader reader_;
  const int64_t row_count_;
  const int64_t packed_stride_;
  uint8_t* const packed_;
  uint8_t* const arranged_;
  uint8_t* const accumulators_;
  uint8_t* const kernel_scratch_;
  PackState lhs_state_;
};

}  // namespace

void plan_gemv(Plan& plan, const ConvolutionOperands& operands) {
  plan.partition.channel_step = kTaskStep;
  plan.partition.channel_parts = std::min(plan.thread_count, divide_up(plan.shape.channels, kTaskStep));
  assign_worker<GemvWorker<false>>(plan, operands);
}

void plan_transposed_gemv(Plan& plan, const ConvolutionOperands& operands) {
  partition_pixels(plan, plan.thread_count, /*min_rows=*/1);
  assign_worker<GemvWorker<true>>(plan, operands);
}

}  // namespace qops
