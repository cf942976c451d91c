// The 3x3 convolution of affine operands by exact integer Winograd F(4x4, 3x3): 36 matrix products of
// [tiles, depth] by [channels, depth]. Weights are transformed on each call, in cache: reading them already
// transformed would take eight times the bytes.
#pragma once

#include "kernels/convolution/algorithms.h"
#include "kernels/convolution/winograd_transforms.h"
#include "kernels/gemm/microkernel.h"

namespace qops {
namespace {

class WinogradWorker {
 public:
  WinogradWorker(const Plan& plan, const ConvolutionOperands& operands, ScratchAllocator& allocator)
      : plan_(plan), shape_(plan.shape), operands_(operands) {
    const int64_t max_tiles = count_winograd_tiles(plan.get_task(0));
    // The extra cache line keeps the 36 matrices in different cache sets.
    input_stride_ = max_tiles * kTileBytes + kCacheLineBytes;
    product_stride_ = (max_tiles | 1) * kPanelVectors;
    inputs_ = allocator.allocate(divide_up(shape_.depth, kDepth) * kWinogradPositions * input_stride_);
    weights_ = allocator.allocate<U32>(kPassRows * kWinogradInputs * kWeightStride);
    products_ = allocator.allocate<U32>(kWinogradPositions * product_stride_);
    accumulators_ =
        allocator.allocate<U32>(max_tiles * kTile * kTile * kEpilogueVectors + kBufferPaddingBytes / kBytes);
    rows_ = allocator.allocate<RowPointers>(max_tiles);
    padding_pixel_ = allocator.allocate(shape_.depth + kBytes);
    last_pixel_ = allocator.allocate(shape_.depth + kBytes);
  }

  void run_task(const Task& task) {
    task_ = task;
    tile_count_ = count_winograd_tiles(task);
    for (int64_t tile = 0; tile < tile_count_; ++tile)
      rows_[tile] = {.lhs = inputs_ + tile * kTileBytes,
                     .accumulator_offset = uint32_t(tile * kPanelVectors * kBytes)};
    operands_.input_zero_points.is_unsigned ? transform_all_inputs<uint16_t, uint8_t>()
                                            : transform_all_inputs<int16_t, int8_t>();
    for_each_chunk(task.channels, kEpilogueVectors * kLanes, [&](Range channels) {
      for_each_chunk(channels, kPanelVectors * kLanes, [&](Range panel_channels) {
        for_each_chunk({0, shape_.depth}, kDepth,
                       [&](Range k_tile) { multiply_k_tile(panel_channels, k_tile); });
        for (int64_t v = 0; v * kLanes < panel_channels.size(); ++v)
          transform_all_products(products_ + v,
                                 accumulators_ + (panel_channels.begin - channels.begin) / kLanes + v);
      });
      write_tiles(channels);
    });
  }

 private:
  static constexpr int kTile = kWinogradTileSize;
  static constexpr int kDepth = kCacheLineBytes;  // of a K tile
  static constexpr int kTileBytes = kDepth * sizeof(int16_t);
  static constexpr int kPanelVectors = 2;
  // The weights are transformed for this many rows of positions at a time, which fit the L1 cache.
  static constexpr int kPassRows = 2;
  static constexpr int kEpilogueVectors = 4;
  static constexpr int kWeightStride = kDepth / 2 * kPanelVectors + std::max(1, kCacheLineBytes / kBytes);

  template <int kRows, int kVectors>
  using Tile = Int32Tile<Int16Dot, kRows, kVectors, kPanelVectors>;

  // Calls visit(image, first_row, first_tile) for each row of tiles.
  template <class Visit>
  void for_each_tile_row(Visit visit) const {
    int64_t tile = 0;
    for (int64_t image = task_.images.begin; image < task_.images.end; ++image) {
      for (int64_t row = task_.rows.begin; row < task_.rows.end; row += kTile) {
        visit(image, row, tile);
        tile += divide_up(task_.columns.size(), kTile);
      }
    }
  }

  template <class Wide, class Byte>
  void transform_all_inputs() {
    const int64_t pixel_stride = shape_.groups * shape_.depth;
    const uint8_t* const first = operands_.input.data + task_.group * shape_.depth;
    // The last vector of a pixel may extend past its channels, and so past the tensor.
    const int64_t last_index = shape_.images * shape_.y.input * shape_.x.input - 1;
    std::memcpy(last_pixel_, first + last_index * pixel_stride, shape_.depth);
    std::memset(padding_pixel_, operands_.input_zero_points.get(0), shape_.depth);
    for_each_tile_row([&](int64_t image, int64_t row, int64_t tile) {
      for (int64_t column = task_.columns.begin; column < task_.columns.end; column += kTile) {
        const uint8_t* pixels[kWinogradInputs][kWinogradInputs];
        const int64_t y = row - shape_.y.pad;
        const int64_t x = column - shape_.x.pad;
        for (int i = 0; i < kWinogradInputs; ++i) {
          const int64_t row_index = (image * shape_.y.input + y + i) * shape_.x.input + x;
          const uint64_t width = uint64_t(y + i) < uint64_t(shape_.y.input) ? shape_.x.input : 0;
          QOPS_UNROLL
          for (int j = 0; j < kWinogradInputs; ++j) {
            const int64_t index = row_index + j;
            pixels[j][i] = uint64_t(x + j) >= width ? padding_pixel_
                           : index == last_index    ? last_pixel_
                                                    : first + index * pixel_stride;
          }
        }
        transform_tile_inputs<Wide, Byte>(pixels, inputs_ + tile++ * kTileBytes);
      }
    });
  }

  // `pixels` is indexed by column, then by row.
  template <class Wide, class Byte>
  void transform_tile_inputs(const uint8_t* (&pixels)[kWinogradInputs][kWinogradInputs],
                             uint8_t* tile) const {
    constexpr int kVectorSize = kBytes / 2;
    const U16 offset = splat<U16>(kOffsetGain * operands_.input_zero_points.get(0));
    const int64_t stride = input_stride_;
    const uint64_t depth = shape_.depth;
    for (uint64_t k = 0; k < depth; k += kVectorSize) {
      std::array<U16, kWinogradInputs> rows[kWinogradInputs];
      for (int j = 0; j < kWinogradInputs; ++j) {
        std::array<U16, kWinogradInputs> column;
        QOPS_UNROLL
        for (int i = 0; i < kWinogradInputs; ++i)
          column[i] = U16(widen<Wide, Byte>(load_low<kVectorSize>(pixels[j][i] + k)));
        const auto transformed = transform_inputs(column);
        QOPS_UNROLL
        for (int i = 0; i < kWinogradInputs; ++i) rows[i][j] = transformed[i];
      }
      uint8_t* destination = tile + k / kDepth * kWinogradPositions * stride + k % kDepth * sizeof(int16_t);
      QOPS_UNROLL
      for (int i = 0; i < kWinogradInputs; ++i) {
        const auto transformed = transform_inputs(rows[i]);
        QOPS_UNROLL
        for (int j = 0; j < kWinogradInputs; ++j) {
          store(destination,
                i * kWinogradInputs + j == kOffsetPosition ? transformed[j] - offset : transformed[j]);
          destination += stride;
        }
      }
    }
  }

  using TapWords = U32[9][kLineWords];

  // For one vector of channels, and two rows of positions.
  template <bool kIsSymmetric, int kFirstRow, int kSecondRow>
  static void transform_channel_weights(const TapWords& words, const ZeroPoints& zero_points, int word_count,
                                        U32* panel) {
    const RhsCenterer centerer(zero_points);
    for (int word = 0; word < word_count; ++word) {
      QOPS_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        const auto load_tap = [&](int tap) {
          return U16(centerer.center_bytes<kIsSymmetric>(words[tap][word], pair));
        };
        std::array<U16, kWinogradInputs> columns[3];
        QOPS_UNROLL
        for (int j = 0; j < 3; ++j)
          columns[j] = transform_weights(load_tap(j), load_tap(3 + j), load_tap(6 + j));
        QOPS_UNROLL
        for (int i = 0; i < kPassRows; ++i) {
          const int row = i ? kSecondRow : kFirstRow;
          const auto transformed = transform_weights(columns[0][row], columns[1][row], columns[2][row]);
          QOPS_UNROLL
          for (int j = 0; j < kWinogradInputs; ++j)
            panel[(i * kWinogradInputs + j) * kWeightStride + (2 * word + pair) * kPanelVectors] =
                U32(transformed[j]);
        }
      }
    }
  }

  // A 36th of the next K tile's weights. All at once, they would stall on the cache's miss queue.
  void prefetch_weights() {
    constexpr int kLineCount = 9 * kPanelVectors * kLanes / kWinogradPositions;
    QOPS_UNROLL
    for (int i = 0; i < kLineCount; ++i) __builtin_prefetch(next_weights_ + i * shape_.depth, 0, 2);
    next_weights_ += kLineCount * shape_.depth;
  }

  template <int kFirstRow, int kSecondRow>
  void multiply_position_rows(const TapWords* words, Range channels, Range k_tile) {
    for (int64_t v = 0; v * kLanes < channels.size(); ++v) {
      const ZeroPoints zero_points =
          operands_.weight_zero_points.advance(task_.group * shape_.channels + channels.begin + v * kLanes);
      const auto transform = zero_points.is_symmetric()
                                 ? transform_channel_weights<true, kFirstRow, kSecondRow>
                                 : transform_channel_weights<false, kFirstRow, kSecondRow>;
      transform(words[v], zero_points, divide_up(k_tile.size(), 4), weights_ + v);
    }
    MicrokernelParams params{.rows = rows_,
                             .row_count = tile_count_,
                             .outer = {.count = 1},
                             .inner = {.count = 1},
                             .depth = k_tile.size(),
                             .channel_count = channels.size(),
                             .accumulates = k_tile.begin > 0};
    for (int i = 0; i < kPassRows * kWinogradInputs; ++i) {
      const int position =
          (i < kWinogradInputs ? kFirstRow : kSecondRow) * kWinogradInputs + i % kWinogradInputs;
      params.lhs_offset = (k_tile.begin / kDepth * kWinogradPositions + position) * input_stride_;
      params.panel = reinterpret_cast<const uint8_t*>(weights_ + i * kWeightStride);
      params.accumulators = reinterpret_cast<uint8_t*>(products_ + position * product_stride_);
      prefetch_weights();
      multiply_panel<Tile, Int16Dot::kRows, kPanelVectors>(params);
    }
  }

  void multiply_k_tile(Range channels, Range k_tile) {
    TapWords words[kPanelVectors];
    for_each_chunk(channels, kLanes, [&](Range vector_channels) {
      const Rows rows =
          get_weight_rows(shape_, operands_, task_.group, vector_channels, k_tile.begin, k_tile.size());
      const ColumnSource source{
          .end = rows.elements.get_data_end(), .stride = rows.stride, .row_count = int(rows.count)};
      for (int tap = 0; tap < 9; ++tap)
        load_columns(words[(vector_channels.begin - channels.begin) / kLanes][tap],
                     rows.elements.data + tap * shape_.depth, rows.depth, source);
    });
    const int64_t next_channel =
        task_.group * shape_.channels + (k_tile.end < shape_.depth ? channels.begin : channels.end);
    next_weights_ = operands_.weight.data + next_channel * 9 * shape_.depth + k_tile.end % shape_.depth;
    // These pairs of rows share most of their terms.
    multiply_position_rows<0, 5>(words, channels, k_tile);
    multiply_position_rows<1, 2>(words, channels, k_tile);
    multiply_position_rows<3, 4>(words, channels, k_tile);
  }

  // For one vector of channels. Accumulators are [row in the tile][tile][column in the tile][vector].
  void transform_all_products(const U32* products, U32* accumulators) const {
    const int64_t stride = product_stride_;
    const int64_t tile_count = tile_count_;
    for (int64_t tile = 0; tile < tile_count; ++tile) {
      const U32* source = products + tile * kPanelVectors;
      std::array<U32, kWinogradInputs> columns[kTile];
      QOPS_UNROLL
      for (int i = 0; i < kWinogradInputs; ++i) {
        std::array<U32, kWinogradInputs> row;
        QOPS_UNROLL
        for (int j = 0; j < kWinogradInputs; ++j) {
          row[j] = *source * get_output_factor(i, j);
          source += stride;
        }
        const auto transformed = transform_products(row);
        QOPS_UNROLL
        for (int j = 0; j < kTile; ++j) columns[j][i] = transformed[j];
      }
      QOPS_UNROLL
      for (int j = 0; j < kTile; ++j) {
        const auto sums = transform_products(columns[j]);
        QOPS_UNROLL
        for (int i = 0; i < kTile; ++i)
          accumulators[((i * tile_count + tile) * kTile + j) * kEpilogueVectors] = U32(I32(sums[i]) >> 2);
      }
    }
  }

  void write_tiles(Range channels) const {
    for_each_tile_row([&](int64_t image, int64_t row, int64_t tile) {
      for (int64_t i = 0; i < std::min<int64_t>(kTile, task_.rows.end - row); ++i) {
        const int64_t pixel = (row + i) * shape_.x.output;
        write_outputs(plan_, operands_.epilogue,
                      {.data = reinterpret_cast<const uint8_t*>(accumulators_ + (i * tile_count_ + tile) *
                                                                                    kTile * kEpilogueVectors),
                       .stride = kEpilogueVectors * kLanes,
                       .image = image,
                       .pixels = {pixel + task_.columns.begin, pixel + task_.columns.end},
                       .channels = get_result_channels(shape_, task_.group, channels)});
      }
    });
  }

  const Plan& plan_;
  const ConvolutionShape& shape_;
  const ConvolutionOperands& operands_;
  int64_t input_stride_;    // in bytes
  int64_t product_stride_;  // in vectors
  uint8_t* inputs_;         // [K tile][position][tile][kDepth]
  U32* weights_;            // [position][step][vector]
  U32* products_;           // [position][tile][vector]
  U32* accumulators_;
  RowPointers* rows_;
  uint8_t* padding_pixel_;
  uint8_t* last_pixel_;

  Task task_;
  int64_t tile_count_;
  const uint8_t* next_weights_;
};

}  // namespace
}  // namespace qops
