// When the Winograd and depthwise algorithms apply, and their tasks.
#include "kernels/convolution/algorithms.h"
#include "kernels/targets/isa.h"

namespace qops {
namespace {

// Transforming a pair of weights takes as long as multiplying it by this many tiles, with one instruction
// each.
constexpr double kWeightTransformTiles = 5;

}  // namespace

bool prefers_winograd(const Plan& plan, const GemmKernel& direct, bool is_symmetric) {
  const ConvolutionShape& shape = plan.shape;
  const auto is_dense_3_tap = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (!is_dense_3_tap(shape.y) || !is_dense_3_tap(shape.x) || shape.depth < 16 || shape.depth % 2)
    return false;
  const bool is_exact = shape.count_taps() * shape.depth * 255 * (is_symmetric ? 128 : 255) < 1 << 29;
  // In instructions per element of depth and vector of channels.
  const double tile_count = count_winograd_tiles(Partition{}.get_task(shape, 0));
  const double transform_cost = 2 * 10.0 / shape.depth + 2 * 8.0 / shape.channels;
  const double winograd_cost =
      36 * (tile_count * (plan.kernel->instructions_per_kr + transform_cost) + kWeightTransformTiles) /
      plan.kernel->kr;
  return is_exact && winograd_cost < 9.0 * shape.count_pixels() * direct.instructions_per_kr / direct.kr;
}

void plan_winograd(Plan& plan, const ConvolutionOperands& operands, int64_t l2_cache_bytes) {
  constexpr int64_t kMinTiles = 24;
  constexpr int64_t kMaxTiles = 56;
  constexpr int64_t kMinTilesPerThread = 40;
  const ConvolutionShape& shape = plan.shape;
  Partition& partition = plan.partition;
  partition.pixel_step = kWinogradTileSize;
  partition.channel_step = 2 * plan.kernel->nr;
  const int64_t tile_count = count_winograd_tiles(plan.get_task(0));
  // With few tiles, threads repeat the input transform rather than the larger weight transform.
  const int64_t threads = divide_up(plan.thread_count, shape.groups);
  const int64_t pixel_threads =
      std::clamp<int64_t>(tile_count * shape.depth / shape.channels / kMinTilesPerThread, 1, threads);
  partition.channel_parts =
      std::min(threads / pixel_threads, divide_up(shape.channels, partition.channel_step));
  const int64_t step = threads / partition.channel_parts;
  const int64_t max_tiles = std::clamp(l2_cache_bytes / (2 * 36 * shape.depth), kMinTiles, kMaxTiles);
  for (int64_t task_count = round_up(divide_up(tile_count, max_tiles), step);;
       task_count = round_up(task_count + 1 + task_count / 8, step)) {
    partition_pixels(plan, task_count, /*min_rows=*/1);
    if (count_winograd_tiles(plan.get_task(0)) <= max_tiles) break;
  }
  plan.isa->assign_winograd_worker(plan, operands);
}

bool is_depthwise(const ConvolutionShape& shape) { return shape.depth == 1 && shape.channels == 1; }

void plan_depthwise(Plan& plan, const ConvolutionOperands& operands) {
  constexpr int64_t kMinChannelsPerThread = 256;
  // The worker's lanes are the groups.
  plan.shape.channels = std::exchange(plan.shape.groups, 1);
  plan.partition.channel_step = kCacheLineBytes;
  if (plan.shape.channels >= kMinChannelsPerThread * plan.thread_count) {
    plan.partition.channel_parts = plan.thread_count;
  } else {
    partition_pixels(plan, plan.thread_count, /*min_rows=*/1);
  }
  plan.isa->assign_depthwise_worker(plan, operands);
}

}  // namespace qops
