#include "kernels/convolution/algorithms.h"

namespace qops {

// Consecutive tasks share their weights.
Task Partition::get_task(const ConvolutionShape& shape, int64_t index) const {
  const auto take_part = [&](int64_t size, int64_t step, int64_t part_count) {
    if (part_count == 1) return Range{0, size};
    const Range steps = get_part(divide_up(size, step), part_count, index % part_count);
    index /= part_count;
    return Range{steps.begin * step, std::min(steps.end * step, size)};
  };
  Task task;
  task.columns = take_part(shape.x.output, pixel_step, column_parts);
  task.rows = take_part(shape.y.output, pixel_step, row_parts);
  task.images = take_part(shape.images, 1, image_parts);
  task.channels = take_part(shape.channels, channel_step, channel_parts);
  task.group = index;
  return task;
}

void partition_pixels(Plan& plan, int64_t tile_count, int64_t min_rows) {
  Partition& partition = plan.partition;
  const int64_t rows = divide_up(plan.shape.y.output, partition.pixel_step);
  const int64_t columns = divide_up(plan.shape.x.output, partition.pixel_step);
  partition.image_parts = std::min(plan.shape.images, tile_count);
  const int64_t tiles_per_image = divide_up(tile_count, partition.image_parts);
  partition.column_parts = std::min(columns, divide_up(tiles_per_image, divide_up(rows, min_rows)));
  partition.row_parts = std::min(rows, divide_up(tiles_per_image, partition.column_parts));
}

}  // namespace qops
