// Divides an implicit GEMM into tasks that fit the caches and fill the threads.
#include "kernels/convolution/algorithms.h"
#include "kernels/convolution/packed_input.h"

namespace qops {
namespace {

constexpr int64_t kMaxTilePixels = 512;
// With the panels kept, small output tiles cost nothing, and their accumulators stay in cache.
constexpr int64_t kKeptTileOutputs = 16 << 10;
constexpr int64_t kMinKeptTilePixels = 96;
// The epilogue's rows should fill its widest step.
constexpr int64_t kMinEpilogueChannels = 64;
constexpr int64_t kEpilogueOutputs = 16 << 10;
// Accumulators that persist between K tiles.
constexpr int64_t kMaxAccumulatorCount = 512 << 10;
constexpr int64_t kMaxReceptiveFieldBytes = 96 << 10;

// Costs per element of depth, in units of one pixel times one channel.
constexpr int64_t kPackRhsCost = 7;
constexpr int64_t kPackLhsCost = 10;
constexpr int64_t kCastCost = 20;

class GemmPlanner {
 public:
  GemmPlanner(Plan& plan, const ConvolutionOperands& operands, int64_t l2_cache_bytes)
      : plan_(plan),
        shape_(plan.shape),
        kernel_(*plan.kernel),
        blocking_(plan.blocking),
        partition_(plan.partition),
        operands_(operands),
        l2_cache_bytes_(l2_cache_bytes) {}

  void choose_blocking() {
    choose_summation_order();
    partition_.channel_step = kernel_.nr;
    // Whole register tiles of any height.
    if (shape_.y.output == 1 && shape_.x.output > kMaxTilePixels) partition_.pixel_step = 12;
    const int64_t panel_count = divide_up(shape_.channels, kernel_.nr);
    double best_cost = INFINITY;
    Partition best_partition;
    GemmBlocking best_blocking;
    for (int64_t parts = std::min(plan_.thread_count, panel_count); parts >= 1; parts /= 2) {
      for (int64_t tasks_per_thread = 1; tasks_per_thread <= (plan_.thread_count > 1 ? 3 : 1);
           ++tasks_per_thread) {
        partition_.channel_parts = std::min(panel_count, round_up(count_min_channel_parts(), parts));
        choose_tile_count(tasks_per_thread);
        const double cost = estimate_cost();
        if (cost >= best_cost) continue;
        best_cost = cost;
        best_partition = partition_;
        best_blocking = blocking_;
      }
    }
    partition_ = best_partition;
    blocking_ = best_blocking;
    const int64_t channels = count_task_channels();
    const int64_t max_channels =
        blocking_.keeps_panels
            ? channels
            : std::max(kMinEpilogueChannels, kEpilogueOutputs / blocking_.tile_pixel_count);
    blocking_.epilogue_channels =
        round_up(divide_up(channels, std::max<int64_t>(1, channels / max_channels)), kernel_.nr);
    blocking_.accumulator_stride = has_one_k_tile() ? blocking_.epilogue_channels : channels;
    // With a power of two, a panel's accumulators would map to few cache sets.
    if (blocking_.accumulator_stride % 128 == 0) blocking_.accumulator_stride += kCacheLineBytes / 4;
  }

 private:
  bool has_one_k_tile() const { return blocking_.k_tile_depth == shape_.depth; }

  void choose_summation_order() {
    // Even under a huge kernel, the packed input should have room for a few pixels.
    const int64_t field_blocks =
        kMaxReceptiveFieldBytes / (shape_.count_taps() * kernel_.get_lhs_bytes(kBlock));
    const int64_t max_blocks = std::clamp<int64_t>(field_blocks, 1, kernel_.max_panel_depth / kBlock);
    blocking_.k_tile_depth =
        std::min(shape_.depth, kBlock * get_even_part_size(divide_up(shape_.depth, kBlock), max_blocks));
    // A panel is packed from one contiguous run of each channel's weights.
    const int64_t max_taps = has_one_k_tile() ? kernel_.max_panel_depth / shape_.depth : 1;
    blocking_.panel_tap_columns = get_even_part_size(shape_.x.kernel, max_taps);
    blocking_.panel_tap_rows =
        get_even_part_size(shape_.y.kernel, std::max<int64_t>(1, max_taps / shape_.x.kernel));
    blocking_.merges_taps = shape_.x.dilation == 1;
    const int64_t segment_taps = blocking_.merges_taps ? blocking_.panel_tap_columns : 1;
    const int64_t segment_count = blocking_.panel_tap_rows * blocking_.panel_tap_columns / segment_taps;
    blocking_.panel_bytes =
        round_up(kernel_.panel_header_bytes +
                     segment_count * kernel_.get_panel_bytes(segment_taps * blocking_.k_tile_depth),
                 kCacheLineBytes);
  }

  int64_t count_min_channel_parts() const {
    if (has_one_k_tile()) return 1;
    return divide_up(shape_.channels, kMaxAccumulatorCount / std::min(shape_.count_pixels(), kMaxTilePixels));
  }

  int64_t count_task_channels() const {
    return divide_up(divide_up(shape_.channels, kernel_.nr), partition_.channel_parts) * kernel_.nr;
  }

  void partition_output(int64_t tile_count) {
    // Flat tiles would pack each input row many times.
    partition_pixels(plan_, tile_count, /*min_rows=*/shape_.y.kernel > shape_.y.stride ? 3 : 1);
    const Task task = plan_.get_task(0);
    blocking_.tile_pixel_count = task.count_pixels();
    blocking_.packed_pixel_count =
        task.images.size() *
        PackedInputAxis::get_max_size(shape_.y, task.rows.size(), operands_.is_affine()) *
        PackedInputAxis::get_max_size(shape_.x, task.columns.size(), operands_.is_affine());
  }

  // Finds the minimum tile count that fits the cache and divides evenly among the threads.
  void choose_tile_count(int64_t min_tasks_per_thread) {
    const int64_t channels = count_task_channels();
    const int64_t panel_count = channels / kernel_.nr * divide_up(shape_.depth, blocking_.k_tile_depth) *
                                divide_up(shape_.y.kernel, blocking_.panel_tap_rows) *
                                divide_up(shape_.x.kernel, blocking_.panel_tap_columns);
    const int64_t step =
        plan_.thread_count / std::gcd(plan_.thread_count, shape_.groups * partition_.channel_parts);
    const bool can_keep = panel_count * blocking_.panel_bytes <= l2_cache_bytes_ / 2 && channels <= 1024;
    // Tiles that overlap repeat the packing of their borders.
    const int64_t kept_outputs = kKeptTileOutputs * (shape_.count_taps() > 1 ? 2 : 1);
    const int64_t max_pixels =
        can_keep ? std::clamp(kept_outputs / channels, kMinKeptTilePixels, kMaxTilePixels) : kMaxTilePixels;
    int64_t tile_count = std::max(divide_up(shape_.count_pixels(), max_pixels), step * min_tasks_per_thread);
    while (true) {
      tile_count = round_up(tile_count, step);
      partition_output(tile_count);
      const bool fits = blocking_.packed_pixel_count * kernel_.get_lhs_bytes(blocking_.k_tile_depth) <=
                        l2_cache_bytes_ * 3 / 4;
      if (blocking_.tile_pixel_count <= partition_.pixel_step ||
          (fits && 2 * blocking_.tile_pixel_count <= 3 * max_pixels))
        break;
      tile_count += 1 + tile_count / 8;
    }
    blocking_.keeps_panels = can_keep && partition_.count_tiles() > step;
    blocking_.panel_count = blocking_.keeps_panels ? panel_count : 1;
  }

  // Of the thread that has the most tasks.
  double estimate_cost() const {
    const double task_count = divide_up(plan_.count_tasks(), plan_.thread_count);
    const double weight_count = count_task_channels() * shape_.count_taps();
    const double rhs_pack_count =
        blocking_.keeps_panels ? task_count / partition_.count_tiles() + 1 : task_count;
    const int64_t lhs_cost = kPackLhsCost + (operands_.float_input.values ? kCastCost : 0);
    return task_count *
               (blocking_.tile_pixel_count * weight_count + lhs_cost * blocking_.packed_pixel_count) +
           rhs_pack_count * kPackRhsCost * weight_count;
  }

  Plan& plan_;
  const ConvolutionShape& shape_;
  const GemmKernel& kernel_;
  GemmBlocking& blocking_;
  Partition& partition_;
  const ConvolutionOperands& operands_;
  const int64_t l2_cache_bytes_;
};

}  // namespace

void plan_implicit_gemm(Plan& plan, const ConvolutionOperands& operands, int64_t l2_cache_bytes) {
  GemmPlanner(plan, operands, l2_cache_bytes).choose_blocking();
  assign_implicit_gemm_worker(plan, operands);
}

}  // namespace qops
