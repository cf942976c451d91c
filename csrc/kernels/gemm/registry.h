// Gives each pair of operand types the fastest dot product that is exact for it.
#pragma once

#include "kernels/gemm/gemv.h"
#include "kernels/gemm/microkernel.h"

namespace qops {
namespace {

template <class BaseDot, Format kLhs, Format kRhs>
constexpr GemmKernel make_block_scaled_kernel() {
  using Dot = std::conditional_t<kFormats[kRhs].block_size == kBlock, BaseDot, HalfBlockDot<BaseDot>>;
  using Layout = BlockLayout<Dot>;
  static_assert(kFormats[kLhs].block_size == kBlock && kFormats[kRhs].block_size * Dot::kScales == kBlock);
  GemmKernel kernel{
      .nr = Dot::kVectors * kLanes,
      .kr = kBlock,
      .instructions_per_kr = Layout::kSteps * Dot::kInstructions,
      .lhs_bytes = Layout::kLhsBytes,
      .panel_bytes = Layout::kPanelBytes,
      .max_panel_depth = kMaxPanelDepth<Dot>,
      .lhs_unsigned_offset = kUnsignedOperandOffset<Dot, kLhs>,
      .rhs_has_nibbles = kFormats[kRhs].storage_bits() == 4,
      .max_fast_scale_sum =
          3 * kScaleBias + Dot::template kFractionBits<kLhs> + Dot::template kFractionBits<kRhs>,
      .pack_lhs = pack_block_scaled_lhs<BaseDot, kLhs>,
      .pack_rhs = pack_block_scaled_rhs<Dot, kRhs>,
      .run_microkernel = Microkernels<Dot>::run_block_scaled,
  };
  if constexpr (Dot::kHasResiduals) {
    kernel.list_residual_blocks = list_lhs_residuals<Dot>;
    kernel.microkernel_scratch_bytes = Dot::kVectors * RhsResidualList::kCapacity * sizeof(RhsResidual);
    kernel.lhs_residual_bytes = kBlock * sizeof(float);
    kernel.panel_residual_bytes = kernel.nr * kBlock * sizeof(float);
  } else {
    // Byte operands are cheap to pack, and the gemv kernel spends most of its instructions on their scales.
    kernel.max_gemv_rows = Layout::kParts == 1 ? kGemvTileRows - 1 : kGemvTileRows;
    kernel.arrange_gemv_lhs = BlockScaledGemv<Dot, kRhs>::arrange_lhs;
    kernel.run_gemv = BlockScaledGemv<Dot, kRhs>::multiply_rows;
  }
  return kernel;
}

template <Format kLhs, Format kRhs, bool kAllowsResiduals>
constexpr GemmKernel select_block_scaled_kernel() {
  constexpr BlockFormat lhs = kFormats[kLhs];
  constexpr BlockFormat rhs = kFormats[kRhs];
  if constexpr (kHasInt8Dot && Int8Dot::is_exact_for(lhs, rhs)) {
    return make_block_scaled_kernel<Int8Dot, kLhs, kRhs>();
  } else if constexpr (kIsAvx && Int8PairDot<8>::is_exact_for(lhs, rhs)) {
    return make_block_scaled_kernel<Int8PairDot<8>, kLhs, kRhs>();
  } else if constexpr (kIsAvx && Int8PairDot<4>::is_exact_for(lhs, rhs)) {
    return make_block_scaled_kernel<Int8PairDot<4>, kLhs, kRhs>();
  } else if constexpr (kHasBfloat16Dot) {
    return make_block_scaled_kernel<Bfloat16Dot, kLhs, kRhs>();
  } else if constexpr (kHasByteArithmetic && Int16Dot::is_exact_for(lhs, rhs)) {
    return make_block_scaled_kernel<Int16Dot, kLhs, kRhs>();
  } else if constexpr (kIsAvx && kAllowsResiduals) {  // NEON multiplies int16 no faster than float32
    return make_block_scaled_kernel<SplitInt16Dot, kLhs, kRhs>();
  } else {
    return make_block_scaled_kernel<Float32Dot, kLhs, kRhs>();
  }
}

template <bool kAllowsResiduals, int... kPairs>
constexpr GemmRegistry::FormatTable make_format_table(std::integer_sequence<int, kPairs...>) {
  return {select_block_scaled_kernel<kPairs / kFormatCount, kPairs % kFormatCount, kAllowsResiduals>()...};
}

template <class Dot>
constexpr GemmKernel make_affine_kernel() {
  using Layout = AffineLayout<Dot>;
  constexpr int kSteps = Layout::kDepthMultiple / Layout::kStepSize;
  GemmKernel kernel{
      .nr = Layout::kVectors * kLanes,
      .kr = Layout::kDepthMultiple,
      .instructions_per_kr = kSteps * Dot::kInstructions,
      .lhs_bytes = kSteps * 4,
      .panel_bytes = kSteps * Layout::kVectors * kBytes,
      .panel_header_bytes = Layout::kHeaderVectors * kBytes,
      .max_panel_depth = kMaxPanelDepth<Dot>,
      .lhs_unsigned_offset = 128 * kUnsignedDot,
      .pack_lhs = pack_affine_lhs<Dot>,
      .pack_rhs = pack_affine_rhs<Dot>,
      .run_microkernel = Microkernels<Dot>::run_affine,
  };
  if constexpr (Layout::kIsInnerProduct) kernel.add_row_terms = add_inner_product_terms;
  if constexpr (std::is_same_v<Dot, Int16Dot>) {
    kernel.max_gemv_rows = kHasInt8Dot ? kGemvTileRows : 2 * kGemvTileRows;
    kernel.arrange_gemv_lhs = AffineGemv::arrange_lhs;
    kernel.run_gemv = AffineGemv::multiply_rows;
  }
  return kernel;
}

constexpr auto kFormatPairs = std::make_integer_sequence<int, kMxFormatCount * kFormatCount>{};
constexpr GemmRegistry kGemmRegistry{
    .block_scaled = make_format_table<false>(kFormatPairs),
    .block_scaled_split = make_format_table<true>(kFormatPairs),
    .affine = make_affine_kernel<Int16Dot>(),
    .affine_symmetric = make_affine_kernel<
        std::conditional_t<kHasInt8Dot, Int8Dot, std::conditional_t<kIsAvx, InnerProductDot, Int16Dot>>>(),
};

}  // namespace
}  // namespace qops
