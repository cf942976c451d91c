// Multiplies a list of rows by one panel, a register tile at a time.
#pragma once

#include "kernels/gemm/residuals.h"

namespace qops {
namespace {

template <class Tile, int kRows, int kVectors>
void multiply_tiles(const MicrokernelParams& params, const RowPointers* rows, int64_t tile_count) {
  using Result = typename Tile::Result;
  const bool has_one_segment = params.outer.count == 1 && params.inner.count == 1;
  for (; tile_count > 0; --tile_count) {
    Tile tile;
    QOPS_UNROLL
    for (int row = 0; row < kRows; ++row) tile.lhs[row] = rows[row].lhs;
    const uint8_t* panel = tile.start_tile(params, rows);
    // for_each_segment, without its multiplications, which would dominate a tile of little depth.
    int64_t offset = params.lhs_offset;
    int64_t inner = 0;
    for (int64_t outer = 0; outer < params.outer.count;) {
      tile.add_segment(offset, panel, params.depth);
      if (has_one_segment) break;
      offset += params.inner.lhs_stride;
      panel += params.inner.panel_stride;
      if (++inner < params.inner.count) continue;
      offset += params.outer.lhs_stride - inner * params.inner.lhs_stride;
      panel += params.outer.panel_stride - inner * params.inner.panel_stride;
      inner = 0;
      ++outer;
    }
    uint8_t* const first_accumulator = params.accumulators;
    const auto store_tile = [&](bool accumulates) __attribute__((always_inline)) {
      QOPS_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Result* const accumulators =
            reinterpret_cast<Result*>(first_accumulator + rows[row].accumulator_offset);
        QOPS_UNROLL
        for (int v = 0; v < kVectors; ++v)
          accumulators[v] = accumulates ? accumulators[v] + tile.get_result(row, v) : tile.get_result(row, v);
      }
    };
    params.accumulates ? store_tile(true) : store_tile(false);
    rows += kRows;
  }
}

// Calls multiply_rows(row_count, first_row, tile_count) until register tiles cover `row_count` rows.
template <int kTileRows, class Multiply>
QOPS_INLINE void for_each_tile_size(int64_t row_count, Multiply multiply_rows) {
  // A tile of very few rows stalls on its own sums, so the last two tiles divide the remainder evenly.
  int64_t remainder = row_count % kTileRows;
  if (remainder && row_count > kTileRows) remainder += kTileRows;
  const int64_t full_rows = row_count - remainder;
  const int64_t last_rows = remainder > kTileRows ? remainder / 2 : 0;
  if (full_rows) multiply_rows(kTileRows, 0, full_rows / kTileRows);
  if (remainder) multiply_rows(remainder - last_rows, full_rows, 1);
  if (last_rows) multiply_rows(last_rows, row_count - last_rows, 1);
}

// Tile<rows, vectors> is instantiated for each size up to kTileRows by kMaxVectors.
template <template <int, int> class Tile, int kTileRows, int kMaxVectors>
void multiply_panel(const MicrokernelParams& params) {
  static constexpr auto kKernels = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{
        multiply_tiles<Tile<I % kTileRows + 1, I / kTileRows + 1>, I % kTileRows + 1, I / kTileRows + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kMaxVectors>{});
  QOPS_DCHECK(params.channel_count > 0 && params.channel_count <= kMaxVectors * kLanes);
  QOPS_DCHECK(reinterpret_cast<uintptr_t>(params.accumulators) % kBytes == 0);
  const auto* const kernels = &kKernels[(params.channel_count - 1) / kLanes * kTileRows];
  for_each_tile_size<kTileRows>(params.row_count,
                                [&](int64_t row_count, int64_t first_row, int64_t tile_count) {
                                  kernels[row_count - 1](params, params.rows + first_row, tile_count);
                                });
}

template <class Dot>
struct Microkernels {
  template <int kRows, int kVectors>
  using FastTile = BlockScaledTile<Dot, false, kRows, kVectors>;
  template <int kRows, int kVectors>
  using AffineRegisterTile =
      std::conditional_t<AffineLayout<Dot>::kIsInnerProduct, InnerProductTile<kRows, kVectors>,
                         Int32Tile<Dot, kRows, kVectors>>;

  // Rarely needed, so few tile sizes are instantiated.
  static void multiply_full_range(const MicrokernelParams& params) {
    constexpr int kRows = Dot::kRows;
    const int64_t full_rows = params.row_count / kRows * kRows;
    for (int v = 0; v * kLanes < params.channel_count; ++v) {
      MicrokernelParams column = params;
      column.panel += v * BlockLayout<Dot>::kPanelVectors * kBytes;
      column.accumulators += v * kBytes;
      multiply_tiles<BlockScaledTile<Dot, true, kRows, 1>, kRows, 1>(column, params.rows, full_rows / kRows);
      multiply_tiles<BlockScaledTile<Dot, true, 1, 1>, 1, 1>(column, params.rows + full_rows,
                                                             params.row_count - full_rows);
    }
  }

  static void run_block_scaled(const GemmKernel& kernel, const MicrokernelParams& params) {
    QOPS_DCHECK(params.depth % kBlock == 0 && (params.depth > 0 || params.outer.count == 0));
    const bool needs_full_range =
        kernel.needs_full_range(params.lhs_state->max_scale, params.rhs_state->max_scale);
    constexpr auto multiply_fast = multiply_panel<FastTile, Dot::kRows, Dot::kVectors>;
    if constexpr (Dot::kHasResiduals) {
      needs_full_range ? multiply_with_residuals<Dot, true>(params, multiply_full_range)
                       : multiply_with_residuals<Dot, false>(params, multiply_fast);
    } else {
      needs_full_range ? multiply_full_range(params) : multiply_fast(params);
    }
  }

  static void run_affine(const GemmKernel&, const MicrokernelParams& params) {
    multiply_panel<AffineRegisterTile, Dot::kRows, AffineLayout<Dot>::kVectors>(params);
  }
};

}  // namespace
}  // namespace qops
