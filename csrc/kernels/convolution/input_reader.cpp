#include "kernels/convolution/input_reader.h"

#include "kernels/targets/isa.h"

namespace qops {
namespace {

// The part of a float input that becomes these rows, without the zeros that complete a group's last block.
FloatGatherParams locate_floats(const ConvolutionShape& shape, const FloatInput& input, int64_t group,
                                const PixelRun& pixels, Range depth) {
  const int64_t plane_size = shape.y.input * shape.x.input;
  const int64_t channel_count = shape.groups * input.depth;
  const int64_t pixel_stride = shape.input_layout == Layout::nhwc ? channel_count : 1;
  const int64_t channel_stride = shape.input_layout == Layout::nhwc ? 1 : plane_size;
  const int64_t first = pixels.image * plane_size * channel_count + pixels.first * pixel_stride +
                        (group * input.depth + depth.begin) * channel_stride;
  return {.input = input.values + first * get_size(input.dtype),
          .input_end = input.values + shape.images * plane_size * channel_count * get_size(input.dtype),
          .dtype = input.dtype,
          .rows = pixels.count,
          .columns = std::min(depth.end, input.depth) - depth.begin,
          .row_stride = pixels.step * pixel_stride,
          .column_stride = channel_stride,
          .output_stride = depth.size()};
}

constexpr int kSampleBlocks = 64;

// A low-discrepancy sequence in [0, count), which does not alias with the length of a row.
int64_t get_sample_index(int sample, int64_t count) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return __uint128_t(kGoldenRatio * (sample + 1)) * count >> 64;
}

int count_residuals(const ElementType format, const uint8_t* block, int extra_bits) {
  uint8_t count = 0;
  for (int i = 0; i < kBlock; ++i) count += is_residual(format, block[i], extra_bits);
  return count;
}

int count_sampled_residuals(Format format, const ElementSpan& elements, int extra_bits) {
  int count = 0;
  for (int sample = 0; sample < kSampleBlocks && kFormats[format].is_float8(); ++sample)
    count += count_residuals(kFormats[format],
                             elements.data + get_sample_index(sample, elements.size / kBlock) * kBlock,
                             extra_bits);
  return count;
}

int count_sampled_input_residuals(const Plan& plan, const ConvolutionOperands& operands) {
  const Format format = operands.input_format;
  const FloatInput& input = operands.float_input;
  if (!input.values || !kFormats[format].is_float8())
    return count_sampled_residuals(format, operands.input, /*extra_bits=*/0);
  const FloatMode mode(FloatMode::ieee);
  const ConvolutionShape& shape = plan.shape;
  const int64_t plane_size = shape.y.input * shape.x.input;
  const int64_t group_blocks = shape.depth / kBlock;
  float values[kSampleBlocks][kBlock];
  for (int sample = 0; sample < kSampleBlocks; ++sample) {
    const int64_t block = get_sample_index(sample, shape.images * plane_size * shape.groups * group_blocks);
    const int64_t pixel = block / (shape.groups * group_blocks);
    const int64_t channel = block % group_blocks * kBlock;
    FloatGatherParams params = locate_floats(
        shape, input, block / group_blocks % shape.groups,
        {.image = pixel / plane_size, .first = pixel % plane_size, .count = 1}, {channel, channel + kBlock});
    params.output = values[sample];
    plan.isa->casts->gather_floats(params);
  }
  uint8_t codes[kSampleBlocks][kBlock];
  uint8_t scales[kSampleBlocks];
  plan.isa->casts->encode[format]({.values = reinterpret_cast<uint8_t*>(values),
                                   .dtype = DType::float32,
                                   .rule = input.rule,
                                   .count = kSampleBlocks,
                                   .data = codes[0],
                                   .scale = scales});
  int count = 0;
  for (const uint8_t* block : codes) count += count_residuals(kFormats[format], block, /*extra_bits=*/0);
  return count;
}

}  // namespace

InputReader::InputReader(const Plan& plan, const ConvolutionOperands& operands, ScratchAllocator& allocator)
    : plan_(plan), operands_(operands) {
  if (!operands.float_input.values) return;
  floats_ = allocator.allocate<float>(kCastElements);
  codes_ = allocator.allocate(kCastElements);
  scales_ = allocator.allocate(kCastElements / kBlock);
}

Rows InputReader::get_rows(int64_t group, const PixelRun& pixels, Range depth) const {
  const ConvolutionShape& shape = plan_.shape;
  Rows rows{.count = pixels.count, .depth = depth.size()};
  if (!operands_.float_input.values) {
    const int64_t pixel = pixels.image * shape.y.input * shape.x.input + pixels.first;
    rows.elements = operands_.input.advance((pixel * shape.groups + group) * shape.depth + depth.begin);
    rows.stride = pixels.step * shape.groups * shape.depth;
    rows.zero_points = operands_.input_zero_points.advance(pixel);
    return rows;
  }
  const int64_t element_count = rows.count * rows.depth;
  QOPS_DCHECK(element_count <= kCastElements);
  const FloatMode mode(FloatMode::ieee);
  FloatGatherParams source = locate_floats(shape, operands_.float_input, group, pixels, depth);
  Encoding encoding{.values = source.input,
                    .dtype = source.dtype,
                    .rule = operands_.float_input.rule,
                    .count = element_count / kBlock,
                    .data = codes_,
                    .scale = scales_};
  const bool is_contiguous = source.column_stride == 1 && source.columns == rows.depth &&
                             (rows.count == 1 || source.row_stride == rows.depth);
  if (!is_contiguous) {
    source.output = floats_;
    plan_.isa->casts->gather_floats(source);
    encoding.values = reinterpret_cast<uint8_t*>(floats_);
    encoding.dtype = DType::float32;
  }
  plan_.isa->casts->encode[operands_.input_format](encoding);
  rows.elements = {.data = codes_,
                   .scale = scales_,
                   .size = element_count,
                   .element_bits = kFormats[operands_.input_format].storage_bits()};
  rows.stride = rows.depth;
  return rows;
}

void InputReader::pack_rows(int64_t group, const PixelRun& pixels, Range depth, uint8_t* packed,
                            PackState& state) const {
  const GemmKernel& kernel = *plan_.kernel;
  const int64_t packed_stride = kernel.get_lhs_bytes(depth.size());
  if (!operands_.float_input.values)
    return kernel.pack_lhs(
        kernel, {.rows = get_rows(group, pixels, depth), .packed = packed, .packed_stride = packed_stride},
        state);
  // A transposition reads whole cache lines of each plane.
  const int64_t min_pixels = plan_.shape.input_layout == Layout::nchw ? 16 : 1;
  const int64_t chunk_depth = std::min(depth.size(), kCastElements / min_pixels);
  for_each_chunk({0, pixels.count}, kCastElements / chunk_depth / min_pixels * min_pixels,
                 [&](Range indices) {
                   const PixelRun chunk{.image = pixels.image,
                                        .first = pixels.first + indices.begin * pixels.step,
                                        .count = indices.size(),
                                        .step = pixels.step};
                   for_each_chunk(depth, chunk_depth, [&](Range channels) {
                     const int64_t offset =
                         indices.begin * packed_stride + kernel.get_lhs_bytes(channels.begin - depth.begin);
                     kernel.pack_lhs(kernel,
                                     {.rows = get_rows(group, chunk, channels),
                                      .packed = packed + offset,
                                      .packed_stride = packed_stride},
                                     state);
                   });
                 });
}

bool has_few_residuals(const Plan& plan, const ConvolutionOperands& operands) {
  // A residual in the weights takes a whole vector of each row, and so about three times as long.
  constexpr int kWeightResidualCost = 3;
  // About where float32 becomes as fast. Two normally distributed operands cost about 14.
  constexpr int kMaxCost = 36;
  const int weight_count = count_sampled_residuals(operands.weight_format, operands.weight, /*extra_bits=*/1);
  return count_sampled_input_residuals(plan, operands) + kWeightResidualCost * weight_count <= kMaxCost;
}

}  // namespace qops
