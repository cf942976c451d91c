// Adds the products that SplitInt16Dot leaves out. They are separate passes, so that the microkernel keeps
// its registers, and they walk flat lists, so that their branches are predictable.
#pragma once

#include "kernels/gemm/accumulator.h"

namespace qops {
namespace {

// The layout of every split lhs, and of every rhs that has residuals.
using SplitLayout = BlockLayout<SplitInt16Dot>;

// For a residual mask's `bit`, `word` is lhs word bit % 16 or its step of the panel, and `selector` is
// kSelectors[bit / 16].
QOPS_INLINE F32 extract_operand(U32 word, U32 selector) {
  return __builtin_convertvector(dot_words(I32{}, word, selector), F32);
}
constexpr uint32_t kSelectors[] = {1, 1 << 16};

template <class Layout, class Visit>
QOPS_INLINE void for_each_block(const MicrokernelParams& params, Visit visit) {
  for_each_segment(params, [&](int64_t offset, int64_t panel_offset) __attribute__((always_inline)) {
    for (int64_t block = 0; block < params.depth / kBlock; ++block)
      visit(offset + block * Layout::kLhsBytes, panel_offset + block * Layout::kPanelBytes);
  });
}

// The residuals at one index of K, in one vector of channels.
struct RhsResidual {
  int32_t operand_offset;  // in the lhs, as is block_offset
  int32_t block_offset;
  uint32_t selector;
  uint32_t bit_mask;
  const float* values;
  const U32* scales;
};

template <bool kFullRange, int kRows>
QOPS_INLINE void multiply_rhs_residuals(const RowPointers* rows, const RhsResidual* begin,
                                        const RhsResidual* end, uint8_t* accumulators) {
  const uint8_t* lhs[kRows];
  F32 totals[kRows];
  QOPS_UNROLL
  for (int row = 0; row < kRows; ++row) {
    lhs[row] = rows[row].lhs;
    totals[row] = load<F32>(accumulators + rows[row].accumulator_offset);
  }
  for (const RhsResidual* residual = begin; residual < end; ++residual) {
    const F32 values = load<F32>(residual->values);
    const U32 scales = *residual->scales;
    QOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uint8_t* const block = lhs[row] + residual->block_offset;
      // The operand of an lhs residual is 0, which must not multiply an infinity.
      if (kFullRange && load<ResidualHeader>(block + 4 * SplitLayout::kResiduals).mask & residual->bit_mask)
        continue;
      const F32 input = extract_operand(splat<U32>(load<uint32_t>(lhs[row] + residual->operand_offset)),
                                        splat<U32>(residual->selector));
      totals[row] = add_scaled<kFullRange>(
          totals[row], input * values, splat<U32>(load<uint32_t>(block + 4 * SplitLayout::kScale)), scales);
    }
  }
  QOPS_UNROLL
  for (int row = 0; row < kRows; ++row) store(accumulators + rows[row].accumulator_offset, totals[row]);
}

// The rhs residuals that a microkernel call reads, for one vector of channels.
struct RhsResidualList {
  static constexpr int kCapacity = kMaxPanelDepth<SplitInt16Dot>;

  RhsResidual* residuals = nullptr;
  RhsResidual* end = nullptr;

  void collect_residuals(const MicrokernelParams& params, int v) {
    residuals = reinterpret_cast<RhsResidual*>(params.scratch) + v * kCapacity;
    end = residuals;
    for_each_block<SplitLayout>(params, [&](int64_t offset, int64_t panel_offset) {
      const U32* const block =
          reinterpret_cast<const U32*>(params.panel + panel_offset) + v * SplitLayout::kPanelVectors;
      const ResidualHeader header = load<ResidualHeader>(block + SplitLayout::kPanelResiduals);
      const float* values = params.rhs_state->residuals + header.index;
      for (uint32_t bits = header.mask; bits; bits &= bits - 1) {
        const int bit = std::countr_zero(bits);
        *end++ = {.operand_offset = int32_t(offset + 4 * (bit % 16)),
                  .block_offset = int32_t(offset),
                  .selector = kSelectors[bit / 16],
                  .bit_mask = 1u << bit,
                  .values = values,
                  .scales = block + SplitLayout::kScale};
        values += kLanes;
      }
    });
  }

  // Adds the lhs operands times the residuals.
  template <bool kFullRange>
  void multiply_rows(const RowPointers* rows, int64_t row_count, uint8_t* accumulators) const {
    constexpr int kRows = SplitInt16Dot::kRows;
    if (end == residuals) return;
    int64_t row = 0;
    for (; row + kRows <= row_count; row += kRows)
      multiply_rhs_residuals<kFullRange, kRows>(rows + row, residuals, end, accumulators);
    for (; row < row_count; ++row)
      multiply_rhs_residuals<kFullRange, 1>(rows + row, residuals, end, accumulators);
  }
};

// Lists the blocks that have residuals, row by row, without branching on the data.
template <class Dot>
int64_t list_lhs_residuals(const MicrokernelParams& shared_params, ResidualBlock* blocks) {
  const MicrokernelParams params = shared_params;
  int64_t count = 0;
  for (int64_t row = 0; row < params.row_count; ++row) {
    const RowPointers pointers = params.rows[row];
    for_each_block<BlockLayout<Dot>>(params, [&](int64_t offset, int64_t panel_offset) {
      blocks[count] = {.lhs = pointers.lhs + offset,
                       .accumulator_offset = pointers.accumulator_offset,
                       .panel_offset = uint32_t(panel_offset)};
      count += load<ResidualHeader>(pointers.lhs + offset + 4 * SplitLayout::kResiduals).mask != 0;
    });
  }
  return count;
}

// The lhs residuals times the rhs, residuals included.
template <class Dot, bool kFullRange, int kVectors>
void add_lhs_residuals(const MicrokernelParams& shared_params) {
  using Layout = BlockLayout<Dot>;
  const MicrokernelParams params = shared_params;
  const float* const lhs_values = params.lhs_state->residuals;
  const float* const rhs_values = params.rhs_state->residuals;
  for (const ResidualBlock& block : params.residual_blocks) {
    const ResidualHeader header = load<ResidualHeader>(block.lhs + 4 * SplitLayout::kResiduals);
    const U32 lhs_scale = splat<U32>(load<uint32_t>(block.lhs + 4 * SplitLayout::kScale));
    const U32* const panel = reinterpret_cast<const U32*>(params.panel + block.panel_offset);
    F32* const accumulators = reinterpret_cast<F32*>(params.accumulators + block.accumulator_offset);
    const float* value = lhs_values + header.index;
    uint32_t bits = header.mask;
    do {
      const int bit = std::countr_zero(bits);
      const F32 input = splat<F32>(*value++);
      const int step = bit % kBlockWords * Layout::kParts + bit % 16 / kBlockWords;
      const int scale_index = Layout::kScale + step * Dot::kScales / Layout::kSteps;
      QOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const U32* const rhs = panel + v * Layout::kPanelVectors;
        F32 weights = extract_operand(rhs[step], splat<U32>(kSelectors[bit / 16]));
        const ResidualHeader rhs_header = load<ResidualHeader>(rhs + Layout::kPanelResiduals);
        if (__builtin_expect(rhs_header.mask >> bit & 1, false))
          weights += load<F32>(rhs_values + rhs_header.index +
                               std::popcount(rhs_header.mask & ((1u << bit) - 1)) * kLanes);
        accumulators[v] =
            add_scaled<kFullRange>(accumulators[v], input * weights, lhs_scale, rhs[scale_index]);
      }
      bits &= bits - 1;
    } while (bits);
  }
}

// multiply_operands(params) is the microkernel for the int16 operands.
template <class Dot, bool kFullRange>
void multiply_with_residuals(const MicrokernelParams& params, auto multiply_operands) {
  static_assert(SplitInt16Dot::kVectors == 2);
  const int vector_count = divide_up(params.channel_count, kLanes);
  RhsResidualList lists[SplitInt16Dot::kVectors];
  // An rhs with half blocks has 4-bit elements, and so no residuals.
  for (int v = 0; v < vector_count && Dot::kScales == 1; ++v) lists[v].collect_residuals(params, v);
  // A register tile at a time, whose lhs is then still in the L1 cache.
  MicrokernelParams tile = params;
  for (int64_t remaining = params.row_count; remaining > 0; remaining -= tile.row_count) {
    tile.row_count = remaining < 2 * SplitInt16Dot::kRows ? remaining : SplitInt16Dot::kRows;
    multiply_operands(tile);
    for (int v = 0; v < vector_count; ++v)
      lists[v].multiply_rows<kFullRange>(tile.rows, tile.row_count, params.accumulators + v * kBytes);
    tile.rows += tile.row_count;
  }
  vector_count == 2 ? add_lhs_residuals<Dot, kFullRange, 2>(params)
                    : add_lhs_residuals<Dot, kFullRange, 1>(params);
}

}  // namespace
}  // namespace qops
