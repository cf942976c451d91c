// The depthwise convolution of affine operands. A lane is one channel, and holds two horizontally adjacent
// taps as int16, so that one dot product covers both.
#pragma once

#include "kernels/convolution/algorithms.h"
#include "kernels/simd/simd.h"

namespace qops {
namespace {

class DepthwiseWorker {
 public:
  DepthwiseWorker(const Plan& plan, const ConvolutionOperands& operands, ScratchAllocator& allocator)
      : plan_(plan), shape_(plan.shape), operands_(operands), pair_count_(divide_up(shape_.x.kernel, 2)) {
    max_channels_ = round_up(get_even_part_size(shape_.channels, kMaxChannels),
                             shape_.channels > kMaxChannels ? 4 * kLanes : kLanes);
    const int64_t column_bytes = (shape_.y.kernel + 1) * max_channels_ * 4;
    const int64_t max_tiles = std::max<int64_t>(kMinTiles, kWorkingSetBytes / (column_bytes * kTilePixels));
    max_columns_ = get_even_part_size(divide_up(shape_.x.output, kTilePixels), max_tiles) * kTilePixels;
    const int64_t pair_distance = 2 * shape_.x.dilation;
    shares_pairs_ = pair_distance % shape_.x.stride == 0 && pair_distance / shape_.x.stride <= max_columns_;
    pair_step_ = shares_pairs_ ? pair_distance / shape_.x.stride : max_columns_;
    position_count_ = max_columns_ + (pair_count_ - 1) * pair_step_;
    row_vectors_ = position_count_ * max_channels_ / kLanes;
    packed_rows_ = allocator.allocate<U32>(shape_.y.kernel * row_vectors_);
    packed_row_indices_ = allocator.allocate<int64_t>(shape_.y.kernel);
    taps_ = allocator.allocate<Tap>(shape_.y.kernel * pair_count_);
    weights_ = allocator.allocate<U32>(shape_.y.kernel * pair_count_ * max_channels_ / kLanes);
    accumulators_ = allocator.allocate(4 * max_columns_ * max_channels_ + kBufferPaddingBytes);
  }

  void run_task(const Task& task) {
    std::memset(padding_pixel_, operands_.input_zero_points.get(0), sizeof padding_pixel_);
    for_each_chunk(task.channels, max_channels_, [&](Range channels) {
      channels_ = channels;
      vector_count_ = divide_up(channels.size(), kLanes);
      pack_weights();
      for (int64_t image = task.images.begin; image < task.images.end; ++image) {
        for_each_chunk(task.columns, max_columns_, [&](Range columns) {
          std::fill_n(packed_row_indices_, shape_.y.kernel, -1);
          for (int64_t row = task.rows.begin; row < task.rows.end; ++row) compute_row(image, row, columns);
        });
      }
    });
  }

 private:
  static constexpr int kTilePixels = 7;  // divides the usual sizes of feature maps
  static constexpr int kMinTiles = 2;
  static constexpr int kMaxChannels = 128;
  static constexpr int kWorkingSetBytes = 24 << 10;

  struct Tap {
    const U32* inputs;
    const U32* weights;
  };

  // As [row][pair][vector].
  void pack_weights() {
    const ZeroPoints zero_points = operands_.weight_zero_points;
    const int64_t pair_stride = 2 * vector_count_ * kLanes;
    const int64_t kernel_width = shape_.x.kernel;
    int16_t* const packed = reinterpret_cast<int16_t*>(weights_);
    std::fill_n(packed, shape_.y.kernel * pair_count_ * pair_stride, 0);
    for (int64_t row = 0; row < shape_.y.kernel; ++row) {
      for (int64_t column = 0; column < kernel_width; ++column) {
        const uint8_t* const source = operands_.weight.data + row * kernel_width + column;
        int16_t* const destination = packed + (row * pair_count_ + column / 2) * pair_stride + column % 2;
        const int64_t tap_count = shape_.count_taps();
        for (int64_t channel = channels_.begin; channel < channels_.end; ++channel)
          destination[2 * (channel - channels_.begin)] =
              zero_points.center_byte(source[channel * tap_count], channel);
      }
    }
  }

  // As [vector][position], centered.
  void pack_row(const uint8_t* input_row, Range columns, U32* packed) const {
    // The bytes are zero-extended, so they are made unsigned.
    const U16 sign_flips = splat<U16>(operands_.input_zero_points.get_sign_flip() ^ 128);
    const U16 zero_points = splat<U16>(operands_.input_zero_points.get_signed(0) + 128);
    const Axis x = shape_.x;
    const int64_t pixel_stride = shape_.channels;
    const int64_t vector_count = vector_count_;
    const int64_t position_count = position_count_;
    const int64_t readable_bytes = operands_.input.get_data_end() - input_row;
    uint8_t copies[2][kMaxChannels + kLanes];
    const auto get_pixel = [&](int64_t column, uint8_t* copy) -> const uint8_t* {
      if (uint64_t(column) >= uint64_t(x.input)) return padding_pixel_;
      const int64_t offset = column * pixel_stride;
      if (__builtin_expect(offset + vector_count * kLanes <= readable_bytes, true)) return input_row + offset;
      return std::copy_n(input_row + offset, channels_.size(), copy) - channels_.size();
    };
    for (int64_t pair = 0; pair < (shares_pairs_ ? 1 : pair_count_); ++pair) {
      const int64_t count = columns.size() + (shares_pairs_ ? (pair_count_ - 1) * pair_step_ : 0);
      U32* const pair_positions = packed + pair * pair_step_;
      for (int64_t i = 0; i < count; ++i) {
        const int64_t column = x.get_input_index(columns.begin + i, 2 * pair);
        const uint8_t* const first = get_pixel(column, copies[0]);
        const uint8_t* const second = get_pixel(column + x.dilation, copies[1]);
        QOPS_PRAGMA(GCC unroll 2)
        for (int64_t v = 0; v < vector_count; ++v) {
          const U32 low = widen<uint32_t, uint8_t>(load_low<kLanes>(first + v * kLanes));
          const U32 high = widen<uint32_t, uint8_t>(load_low<kLanes>(second + v * kLanes));
          pair_positions[v * position_count + i] = U32((U16(low | high << 16) ^ sign_flips) - zero_points);
        }
      }
    }
  }

  // Packs the input rows that are not in the ring buffer yet, and returns the number of taps_.
  int64_t list_taps(int64_t image, int64_t row, Range columns) {
    const Range tap_rows = shape_.y.find_taps(row);
    int64_t tap_count = 0;
    for (int64_t tap_row = tap_rows.begin; tap_row < tap_rows.end; ++tap_row) {
      const int64_t input_row = shape_.y.get_input_index(row, tap_row);
      const int64_t slot = uint32_t(input_row) / uint32_t(shape_.y.dilation) % uint32_t(shape_.y.kernel);
      U32* const packed = packed_rows_ + slot * row_vectors_;
      if (std::exchange(packed_row_indices_[slot], input_row) != input_row) {
        const int64_t pixel = (image * shape_.y.input + input_row) * shape_.x.input;
        pack_row(operands_.input.data + pixel * shape_.channels + channels_.begin, columns, packed);
      }
      for (int64_t pair = 0; pair < pair_count_; ++pair)
        taps_[tap_count++] = {.inputs = packed + pair * pair_step_,
                              .weights = weights_ + (tap_row * pair_count_ + pair) * vector_count_};
    }
    return tap_count;
  }

  void compute_row(int64_t image, int64_t row, Range columns) {
    const Tap* const taps = taps_;
    const int64_t tap_count = list_taps(image, row, columns);
    const int64_t vector_count = vector_count_;
    const int64_t position_count = position_count_;
    I32* const accumulators = reinterpret_cast<I32*>(accumulators_);
    for (int64_t first = 0; first < columns.size(); first += kTilePixels) {
      for (int64_t v = 0; v < vector_count; ++v) {
        WordSums sums[kTilePixels] = {};
        for (int64_t tap = 0; tap < tap_count; ++tap) {
          const U32* const inputs = taps[tap].inputs + v * position_count + first;
          const U32 weights = taps[tap].weights[v];
          QOPS_UNROLL
          for (int i = 0; i < kTilePixels; ++i) sums[i] = dot_words(sums[i], weights, inputs[i]);
        }
        QOPS_UNROLL
        for (int i = 0; i < kTilePixels; ++i)
          accumulators[(first + i) * vector_count + v] = reduce_word_sums(sums[i]);
      }
    }
    const int64_t pixel = row * shape_.x.output;
    write_outputs(plan_, operands_.epilogue,
                  {.data = accumulators_,
                   .stride = vector_count * kLanes,
                   .image = image,
                   .pixels = {pixel + columns.begin, pixel + columns.end},
                   .channels = channels_});
  }

  const Plan& plan_;
  const ConvolutionShape& shape_;
  const ConvolutionOperands& operands_;
  const int64_t pair_count_;  // in a row of taps
  int64_t max_channels_;
  int64_t max_columns_;
  bool shares_pairs_;  // whether an output's next pair is a later output's first
  int64_t pair_step_;  // in positions
  int64_t position_count_;
  int64_t row_vectors_;
  U32* packed_rows_;  // a ring buffer
  int64_t* packed_row_indices_;
  Tap* taps_;
  U32* weights_;
  uint8_t* accumulators_;
  uint8_t padding_pixel_[kMaxChannels + kLanes];

  Range channels_;
  int64_t vector_count_;
};

}  // namespace
}  // namespace qops
