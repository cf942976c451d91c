// The general algorithm: packs an output tile's input, packs the weights a panel at a time, and multiplies
// the two. Each pixel is a row of the lhs whose taps are segments of the packed input, so there is no im2col.
#include "kernels/convolution/input_reader.h"
#include "kernels/convolution/packed_input.h"

namespace qops {
namespace {

// Rows that have the same taps off the padding. Grouping them lets borders use the same kernel as the rest.
struct PaddingRegion {
  Range rows;
  Range tap_rows;
  Range tap_columns;
};

class GemmWorker {
 public:
  GemmWorker(const Plan& plan, const ConvolutionOperands& operands, ScratchAllocator& allocator)
      : plan_(plan),
        shape_(plan.shape),
        blocking_(plan.blocking),
        kernel_(*plan.kernel),
        operands_(operands),
        reader_(plan, operands, allocator) {
    const int64_t lhs_depth = blocking_.packed_pixel_count * blocking_.k_tile_depth;
    const int64_t panel_depth =
        blocking_.panel_tap_rows * blocking_.panel_tap_columns * blocking_.k_tile_depth;
    panels_ = allocator.allocate(blocking_.panel_count * blocking_.panel_bytes);
    packed_input_ = allocator.allocate(kernel_.get_lhs_bytes(lhs_depth) + kLhsPaddingBytes);
    accumulators_ = allocator.allocate(4 * blocking_.tile_pixel_count * blocking_.accumulator_stride +
                                       kBufferPaddingBytes);
    rows_ = allocator.allocate<RowPointers>(blocking_.tile_pixel_count);
    regions_ = allocator.allocate<PaddingRegion>(blocking_.tile_pixel_count);
    if (!kernel_.has_residuals()) return;
    const int64_t row_blocks = shape_.count_taps() * blocking_.k_tile_depth / kBlock;
    microkernel_scratch_ = allocator.allocate(kernel_.microkernel_scratch_bytes);
    residual_blocks_ = allocator.allocate<ResidualBlock>(blocking_.tile_pixel_count * row_blocks + 1);
    residual_list_ends_ = allocator.allocate<uint32_t>(blocking_.tile_pixel_count * shape_.count_taps());
    lhs_state_.residuals =
        allocator.allocate<float>(lhs_depth / kBlock * kernel_.lhs_residual_bytes / sizeof(float));
    rhs_state_.residuals = allocator.allocate<float>(blocking_.panel_count * panel_depth / kBlock *
                                                     kernel_.panel_residual_bytes / sizeof(float));
  }

  void run_task(const Task& task) {
    reuses_panels_ = blocking_.keeps_panels && task.group == task_.group && task.channels == task_.channels;
    if (!reuses_panels_) reset_state(rhs_state_);
    // Without borders, equal tiles have the same list of rows.
    const bool has_uniform_rows =
        (operands_.is_affine() || shape_.is_pointwise()) && operands_.input_zero_points.stride == 0;
    const bool reuses_row_list = has_uniform_rows && blocking_.k_tile_depth == shape_.depth &&
                                 task.images.size() == task_.images.size() &&
                                 task.rows.size() == task_.rows.size() &&
                                 task.columns.size() == task_.columns.size();
    task_ = task;
    next_panel_ = panels_;
    const PackedInputAxis y(shape_.y, task.rows, operands_.is_affine());
    const PackedInputAxis x(shape_.x, task.columns, operands_.is_affine());
    for_each_chunk({0, shape_.depth}, blocking_.k_tile_depth, [&](Range k_tile) {
      k_tile_ = k_tile;
      pixel_bytes_ = kernel_.get_lhs_bytes(k_tile.size());
      pack_input(y, x);
      if (!reuses_row_list) list_rows(y, x);
      if (kernel_.add_row_terms) compute_row_terms(y, x);
      if (kernel_.has_residuals()) list_residual_blocks(y, x);
      for_each_chunk(task.channels, blocking_.epilogue_channels,
                     [&](Range channels) { compute_channels(channels, y, x); });
    });
  }

 private:
  static void reset_state(PackState& state) { state = {.residuals = state.residuals}; }

  void pack_padding(int64_t position, int64_t count) {
    const Rows rows{.count = count, .depth = k_tile_.size(), .zero_points = operands_.input_zero_points};
    kernel_.pack_lhs(
        kernel_,
        {.rows = rows, .packed = packed_input_ + position * pixel_bytes_, .packed_stride = pixel_bytes_},
        lhs_state_);
  }

  void pack_input(const PackedInputAxis& y, const PackedInputAxis& x) {
    reset_state(lhs_state_);
    const bool has_whole_rows = x.is_whole_input();
    for (int64_t image = task_.images.begin; image < task_.images.end; ++image) {
      const auto get_position = [&](int64_t row) {
        return ((image - task_.images.begin) * y.size() + row) * x.size();
      };
      const auto pack_pixels = [&](int64_t position, int64_t first, int64_t count, int64_t step) {
        reader_.pack_rows(task_.group, {.image = image, .first = first, .count = count, .step = step},
                          k_tile_, packed_input_ + position * pixel_bytes_, lhs_state_);
      };
      const auto pack_row = [&](int64_t position, int64_t first) {
        x.for_each_run(
            [&](Range columns, int64_t column, int64_t step) {
              pack_pixels(position + columns.begin, first + column, columns.size(), step);
            },
            [&](Range columns) { pack_padding(position + columns.begin, columns.size()); });
      };
      y.for_each_run(
          [&](Range rows, int64_t first_row, int64_t step) {
            if (has_whole_rows && step == 1)
              return pack_pixels(get_position(rows.begin), first_row * shape_.x.input, rows.size() * x.size(),
                                 1);
            for (int64_t i = 0; i < rows.size(); ++i)
              pack_row(get_position(rows.begin + i), (first_row + i * step) * shape_.x.input);
          },
          [&](Range rows) { pack_padding(get_position(rows.begin), rows.size() * x.size()); });
    }
  }

  void list_rows(const PackedInputAxis& y, const PackedInputAxis& x) {
    const ZeroPoints zero_points = operands_.input_zero_points;
    const int zero_point_offset = kernel_.get_affine_lhs_offset(zero_points.is_unsigned);
    const uint32_t accumulator_bytes = 4 * blocking_.accumulator_stride;
    int64_t row_count = 0;
    region_count_ = 0;
    y.for_each_region([&](Range rows, Range tap_rows) {
      x.for_each_region([&](Range columns, Range tap_columns) {
        const int64_t first = row_count;
        // Pixels that read only padding have no position in the packed input.
        const int64_t pixel_bytes = tap_rows.empty() || tap_columns.empty() ? 0 : pixel_bytes_;
        const int64_t lhs_step = (x.get_position(1, 0) - x.get_position(0, 0)) * pixel_bytes;
        for (int64_t image = 0; image < task_.images.size(); ++image) {
          for (int64_t row = rows.begin; row < rows.end; ++row) {
            const int64_t packed_row = image * y.size() + y.get_position(row, tap_rows.begin);
            const uint8_t* const lhs =
                packed_input_ +
                (packed_row * x.size() + x.get_position(columns.begin, tap_columns.begin)) * pixel_bytes;
            const int64_t pixel =
                (image * task_.rows.size() + row - task_.rows.begin) * task_.columns.size() + columns.begin -
                task_.columns.begin;
            for (int64_t i = 0; i < columns.size(); ++i) {
              rows_[row_count++] = {.lhs = lhs + i * lhs_step,
                                    .accumulator_offset = uint32_t(pixel + i) * accumulator_bytes,
                                    .term = zero_points.get(columns.begin + i) + zero_point_offset};
            }
          }
        }
        regions_[region_count_++] = {
            .rows = {first, row_count}, .tap_rows = tap_rows, .tap_columns = tap_columns};
      });
    });
  }

  // Calls visit(tap_rows, tap_columns) for each panel of some channels.
  template <class Visit>
  void for_each_panel_taps(Visit visit) const {
    for_each_chunk({0, shape_.y.kernel}, blocking_.panel_tap_rows, [&](Range tap_rows) {
      for_each_chunk({0, shape_.x.kernel}, blocking_.panel_tap_columns,
                     [&](Range tap_columns) { visit(tap_rows, tap_columns); });
    });
  }

  void compute_row_terms(const PackedInputAxis& y, const PackedInputAxis& x) {
    QOPS_DCHECK(region_count_ == 1);
    // The last segment's padding is added to weights, which must not overflow.
    std::memset(packed_input_ + task_.images.size() * y.size() * x.size() * pixel_bytes_, 0,
                kernel_.lhs_bytes);
    for (int64_t row = 0; row < task_.count_pixels(); ++row) rows_[row].term = 0;
    for_each_panel_taps([&](Range tap_rows, Range tap_columns) {
      kernel_.add_row_terms(locate_segments(regions_[0], tap_rows, tap_columns, y, x, panels_), rows_);
    });
  }

  // One list for each panel's taps and each region, in the order in which compute_channels visits them.
  void list_residual_blocks(const PackedInputAxis& y, const PackedInputAxis& x) {
    uint32_t* list_end = residual_list_ends_;
    int64_t count = 0;
    for_each_panel_taps([&](Range tap_rows, Range tap_columns) {
      for (const PaddingRegion& region : std::span(regions_, region_count_)) {
        if (lhs_state_.residual_count > 0)
          count += kernel_.list_residual_blocks(locate_segments(region, tap_rows, tap_columns, y, x, panels_),
                                                residual_blocks_ + count);
        *list_end++ = count;
      }
    });
  }

  // Accumulates the current K tile, and after the last one writes the outputs.
  void compute_channels(Range channels, const PackedInputAxis& y, const PackedInputAxis& x) {
    const bool has_one_k_tile = k_tile_.size() == shape_.depth;
    uint8_t* const accumulators =
        accumulators_ + (has_one_k_tile ? 0 : 4 * (channels.begin - task_.channels.begin));
    for_each_chunk(channels, kernel_.nr, [&](Range panel_channels) {
      const uint32_t* list_end = residual_list_ends_;
      const ResidualBlock* list = residual_blocks_;
      for_each_panel_taps([&](Range tap_rows, Range tap_columns) {
        const uint8_t* const panel = get_panel(panel_channels, tap_rows, tap_columns);
        for (const PaddingRegion& region : std::span(regions_, region_count_)) {
          MicrokernelParams params = locate_segments(region, tap_rows, tap_columns, y, x, panel);
          params.channel_count = panel_channels.size();
          params.accumulators = accumulators + 4 * (panel_channels.begin - channels.begin);
          if (list_end) {
            params.residual_blocks = {list, residual_blocks_ + *list_end++};
            list += params.residual_blocks.size();
          }
          if (params.depth > 0 || !params.accumulates) kernel_.run_microkernel(kernel_, params);
        }
      });
    });
    if (k_tile_.end < shape_.depth) return;
    for_each_pixel_run(shape_, task_, [&](int64_t image, Range pixels, int64_t index) {
      write_outputs(plan_, operands_.epilogue,
                    {.data = accumulators + 4 * index * blocking_.accumulator_stride,
                     .stride = blocking_.accumulator_stride,
                     .image = image,
                     .pixels = pixels,
                     .channels = get_result_channels(shape_, task_.group, channels)});
    });
  }

  const uint8_t* get_panel(Range channels, Range tap_rows, Range tap_columns) {
    uint8_t* const panel = next_panel_;
    if (blocking_.keeps_panels) {
      next_panel_ += blocking_.panel_bytes;
    } else {
      reset_state(rhs_state_);
    }
    if (reuses_panels_) return panel;
    const int64_t segment_taps = blocking_.merges_taps ? tap_columns.size() : 1;
    const int64_t offset =
        (tap_rows.begin * shape_.x.kernel + tap_columns.begin) * shape_.depth + k_tile_.begin;
    kernel_.pack_rhs(kernel_,
                     {.rows = get_weight_rows(shape_, operands_, task_.group, channels, offset,
                                              segment_taps * k_tile_.size()),
                      .segment_count = tap_rows.size() * tap_columns.size() / segment_taps,
                      .panel = panel},
                     rhs_state_);
    return panel;
  }

  // The taps of a region that a panel has.
  MicrokernelParams locate_segments(const PaddingRegion& region, Range tap_rows, Range tap_columns,
                                    const PackedInputAxis& y, const PackedInputAxis& x,
                                    const uint8_t* panel) const {
    const bool has_first_tap = tap_rows.begin == 0 && tap_columns.begin == 0;
    MicrokernelParams params{.rows = rows_ + region.rows.begin,
                             .row_count = region.rows.size(),
                             .panel = panel,
                             .accumulates = k_tile_.begin > 0 || !has_first_tap,
                             .adds_row_terms = has_first_tap,
                             .lhs_state = &lhs_state_,
                             .rhs_state = &rhs_state_,
                             .scratch = microkernel_scratch_};
    const Range rows = region.tap_rows & tap_rows;
    const Range columns = region.tap_columns & tap_columns;
    if (rows.empty() || columns.empty()) return params;
    const int64_t lhs_column_bytes = x.get_tap_step() * pixel_bytes_;
    const int64_t lhs_row_bytes = y.get_tap_step() * x.size() * pixel_bytes_;
    const int64_t panel_column_bytes = kernel_.get_panel_bytes(k_tile_.size());
    const int64_t panel_row_bytes = blocking_.merges_taps
                                        ? kernel_.get_panel_bytes(tap_columns.size() * k_tile_.size())
                                        : tap_columns.size() * panel_column_bytes;
    params.lhs_offset = (rows.begin - region.tap_rows.begin) * lhs_row_bytes +
                        (columns.begin - region.tap_columns.begin) * lhs_column_bytes;
    params.panel += (rows.begin - tap_rows.begin) * panel_row_bytes +
                    (columns.begin - tap_columns.begin) * panel_column_bytes;
    params.outer = {.count = rows.size(), .lhs_stride = lhs_row_bytes, .panel_stride = panel_row_bytes};
    params.inner = {.count = blocking_.merges_taps ? 1 : columns.size(),
                    .lhs_stride = lhs_column_bytes,
                    .panel_stride = panel_column_bytes};
    params.depth = k_tile_.size() * (blocking_.merges_taps ? columns.size() : 1);
    return params;
  }

  const Plan& plan_;
  const ConvolutionShape& shape_;
  const GemmBlocking& blocking_;
  const GemmKernel& kernel_;
  const ConvolutionOperands& operands_;
  const InputReader reader_;
  uint8_t* panels_;
  uint8_t* packed_input_;
  uint8_t* accumulators_;
  RowPointers* rows_;
  PaddingRegion* regions_;
  uint8_t* microkernel_scratch_ = nullptr;
  ResidualBlock* residual_blocks_ = nullptr;
  uint32_t* residual_list_ends_ = nullptr;
  PackState lhs_state_;
  PackState rhs_state_;

  Task task_{.group = -1};
  Range k_tile_{};
  int64_t pixel_bytes_ = 0;
  int64_t region_count_ = 0;
  uint8_t* next_panel_ = nullptr;
  bool reuses_panels_ = false;
};

}  // namespace

void assign_implicit_gemm_worker(Plan& plan, const ConvolutionOperands& operands) {
  assign_worker<GemmWorker>(plan, operands);
}

}  // namespace qops
