// Applies the epilogue to a tile of accumulators.
#include "kernels/convolution/algorithms.h"
#include "kernels/targets/isa.h"

namespace qops {
namespace {

void write_nhwc(const Plan& plan, const Epilogue& epilogue, const AccumulatorTile& accumulators) {
  const int64_t row =
      accumulators.image * plan.shape.y.output * plan.shape.x.output + accumulators.pixels.begin;
  AffineTile tile = epilogue.tile;
  for (int slot = 0; slot < kSlots; ++slot) {
    TileOperand& operand = tile.operands[slot];
    operand.data += row * operand.stride + accumulators.channels.begin * epilogue.element_sizes[slot];
  }
  tile.rows = accumulators.pixels.size();
  tile.columns = accumulators.channels.size();
  tile.operands[kIn] = {
      .data = const_cast<uint8_t*>(accumulators.data), .stride = 4 * accumulators.stride, .varies = true};
  epilogue.kernel(tile);
}

// Transposes the accumulators in the L1 cache, so that the epilogue's rows are channels.
void write_nchw(const Plan& plan, const Epilogue& epilogue, const AccumulatorTile& accumulators) {
  constexpr int64_t kChunkChannels = 16;
  constexpr int64_t kChunkPixels = 256;
  alignas(
      kCacheLineBytes) float transposed[kChunkChannels * kChunkPixels + kBufferPaddingBytes / sizeof(float)];
  const ConvolutionShape& shape = plan.shape;
  const int64_t plane_size = shape.y.output * shape.x.output;
  const int64_t element_size = epilogue.element_sizes[kOut];
  const int64_t bias_stride = epilogue.element_sizes[kFloatBias];
  const uint8_t* const end =
      accumulators.data +
      4 * ((accumulators.pixels.size() - 1) * accumulators.stride + accumulators.channels.size()) +
      kBufferPaddingBytes;
  AffineTile tile = epilogue.tile;
  for_each_chunk(
      accumulators.pixels, get_even_part_size(accumulators.pixels.size(), kChunkPixels), [&](Range pixels) {
        for_each_chunk(accumulators.channels, kChunkChannels, [&](Range channels) {
          const int64_t first = (pixels.begin - accumulators.pixels.begin) * accumulators.stride +
                                channels.begin - accumulators.channels.begin;
          plan.isa->casts->gather_floats({.input = accumulators.data + 4 * first,
                                          .input_end = end,
                                          .dtype = DType::float32,
                                          .rows = channels.size(),
                                          .columns = pixels.size(),
                                          .row_stride = 1,
                                          .column_stride = accumulators.stride,
                                          .output = transposed,
                                          .output_stride = kChunkPixels});
          const int64_t plane = accumulators.image * shape.groups * shape.channels + channels.begin;
          tile.rows = channels.size();
          tile.columns = pixels.size();
          tile.operands[kIn] = {
              .data = reinterpret_cast<uint8_t*>(transposed), .stride = 4 * kChunkPixels, .varies = true};
          tile.operands[kFloatBias] = {
              .data = epilogue.tile.operands[kFloatBias].data + channels.begin * bias_stride,
              .stride = bias_stride};
          tile.operands[kOut] = {
              .data = epilogue.tile.operands[kOut].data + (plane * plane_size + pixels.begin) * element_size,
              .stride = plane_size * element_size,
              .varies = true};
          epilogue.kernel(tile);
        });
      });
}

}  // namespace

void write_outputs(const Plan& plan, const Epilogue& epilogue, const AccumulatorTile& accumulators) {
  const FloatMode mode(epilogue.mode);
  if (plan.shape.output_layout == Layout::nchw) return write_nchw(plan, epilogue, accumulators);
  write_nhwc(plan, epilogue, accumulators);
}

}  // namespace qops
