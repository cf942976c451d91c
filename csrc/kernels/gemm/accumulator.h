// The register tiles: kRows rows by kVectors vectors of channels. Each one has `totals`, and defines:
//
//   start_tile    sets the totals, and returns the panel's first segment
//   add_segment   multiplies `depth` elements of each row, from a byte offset on, by a segment of the panel
//   get_result    one vector of the result
#pragma once

#include "kernels/gemm/pack_lhs.h"
#include "kernels/gemm/pack_rhs.h"

namespace qops {
namespace {

// Calls visit(lhs_offset, panel_offset) for each segment.
template <class Visit>
QOPS_INLINE void for_each_segment(const MicrokernelParams& params, Visit visit) {
  for (int64_t outer = 0; outer < params.outer.count; ++outer) {
    for (int64_t inner = 0; inner < params.inner.count; ++inner) {
      visit(params.lhs_offset + outer * params.outer.lhs_stride + inner * params.inner.lhs_stride,
            outer * params.outer.panel_stride + inner * params.inner.panel_stride);
    }
  }
}

template <class Dot, int kRows, int kVectors>
struct TileBase {
  using Sum = typename Dot::Sum;

  const uint8_t* lhs[kRows];

  QOPS_INLINE U32 broadcast_lhs(int row, int64_t offset) const {
    return splat<U32>(load<uint32_t>(lhs[row] + offset));
  }

  // One step: the outer product of a word of each row with rhs[v * vector_stride].
  QOPS_INLINE void add_step(Sum (&sums)[kRows][kVectors], int64_t offset, const U32* rhs,
                            int vector_stride) const {
    U32 weights[kVectors];
    QOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = rhs[v * vector_stride];
    QOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const U32 inputs = broadcast_lhs(row, offset);
      QOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Dot::dot(sums[row][v], inputs, weights[v]);
    }
  }
};

// Sums each block in the dot product's own type, and adds the scaled sum to a float32 total.
template <class Dot, bool kFullRange, int kRows, int kVectors>
struct BlockScaledTile : TileBase<Dot, kRows, kVectors> {
  using Layout = BlockLayout<Dot>;
  using Sum = typename Dot::Sum;
  using Result = F32;

  F32 totals[kRows][kVectors];

  QOPS_INLINE const uint8_t* start_tile(const MicrokernelParams& params, const RowPointers*) {
    QOPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) totals[i / kVectors][i % kVectors] = F32{};
    return params.panel;
  }
  QOPS_INLINE F32 get_result(int row, int v) const { return totals[row][v]; }

  QOPS_INLINE void add_segment(int64_t offset, const uint8_t* panel, int64_t depth) {
    const int64_t end = offset + uint64_t(depth) / kBlock * Layout::kLhsBytes;
    do {
      add_block(offset, reinterpret_cast<const U32*>(panel));
      panel += Layout::kPanelBytes;
      offset += Layout::kLhsBytes;
    } while (offset < end);
  }

  template <class V>
  QOPS_INLINE void add_sum(int row, int v, V sum, int64_t offset, const U32* scales) {
    totals[row][v] =
        add_scaled<kFullRange>(totals[row][v], sum, this->broadcast_lhs(row, offset + 4 * Layout::kScale),
                               scales[v * Layout::kPanelVectors]);
  }

  QOPS_INLINE void add_block(int64_t offset, const U32* panel) {
    QOPS_UNROLL
    for (int scale = 0; scale < Dot::kScales; ++scale) {
      // Hides the offset, or the compiler would keep the lhs scales in registers between groups, and spill
      // sums.
      if (scale > 0) asm("" : "+r"(offset));
      add_scale_group(offset, panel, scale);
    }
  }

  // The runs of a block that have this rhs scale.
  QOPS_INLINE void add_scale_group(int64_t offset, const U32* panel, int scale) {
    constexpr int kRuns = Layout::kRuns / Dot::kScales;
    constexpr int kSteps = Layout::kSteps / Dot::kScales;
    const int64_t operands_offset = offset + 4 * (scale * kSteps / Layout::kParts);
    const U32* const operands = panel + scale * kSteps;
    decltype(Dot::reduce(Sum{})) group_sums[kRows][kVectors];
    QOPS_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Sum sums[kRows][kVectors];
      QOPS_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const U32* const starts = panel + i % kVectors * Layout::kPanelVectors + Layout::kStarts;
        if constexpr (Dot::kHasUnsignedOperand) {
          sums[i / kVectors][i % kVectors] = Sum(starts[scale * kRuns + run]);
        } else {
          sums[i / kVectors][i % kVectors] = Sum{};
        }
      }
      // Float32's 32 steps would not fit the micro-op cache if they were all unrolled.
      constexpr int kUnrolledSteps = Layout::kSteps > 16 ? 8 : Dot::kRunSteps;
      for (int first = run * Dot::kRunSteps; first < (run + 1) * Dot::kRunSteps; first += kUnrolledSteps) {
        QOPS_UNROLL
        for (int i = 0; i < kUnrolledSteps; ++i) {
          const int word = first / Layout::kParts + Layout::get_lhs_word(i);
          this->add_step(sums, operands_offset + 4 * word, operands + first + i, Layout::kPanelVectors);
        }
      }
      QOPS_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int row = i / kVectors;
        const int v = i % kVectors;
        group_sums[row][v] =
            run == 0 ? Dot::reduce(sums[row][v]) : group_sums[row][v] + Dot::reduce(sums[row][v]);
        if (run == kRuns - 1) add_sum(row, v, group_sums[row][v], offset, panel + Layout::kScale + scale);
      }
    }
  }
};

// Sums all of K in int32, modulo 2^32.
template <class Dot, int kRows, int kVectors, int kPanelVectors = AffineLayout<Dot>::kVectors>
struct Int32Tile : TileBase<Dot, kRows, kVectors> {
  using Layout = AffineLayout<Dot>;
  using Sum = typename Dot::Sum;
  using Result = U32;

  Sum totals[kRows][kVectors];

  QOPS_INLINE void clear() {
    QOPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) totals[i / kVectors][i % kVectors] = Sum{};
  }
  QOPS_INLINE const uint8_t* start_tile(const MicrokernelParams& params, const RowPointers* rows) {
    if constexpr (Layout::kHeaderVectors == 0) {
      clear();
    } else {
      const I32* const channel_sums = reinterpret_cast<const I32*>(params.panel);
      QOPS_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i)
        totals[i / kVectors][i % kVectors] = channel_sums[i % kVectors] * -rows[i / kVectors].term;
    }
    return params.panel + Layout::kHeaderVectors * kBytes;
  }
  QOPS_INLINE U32 get_result(int row, int v) const { return U32(Dot::reduce(totals[row][v])); }

  QOPS_INLINE void add_segment(int64_t offset, const uint8_t* panel, int64_t depth) {
    const U32* rhs = reinterpret_cast<const U32*>(panel);
    const int64_t end = offset + depth * sizeof(typename Dot::Operand);
    // The last step may be partial.
    for (; offset + 4 < end; offset += 8) {
      this->add_step(totals, offset, rhs, 1);
      this->add_step(totals, offset + 4, rhs + kPanelVectors, 1);
      rhs += 2 * kPanelVectors;
    }
    if (offset < end) this->add_step(totals, offset, rhs, 1);
  }
};

template <int kRows, int kVectors>
struct InnerProductTile : TileBase<InnerProductDot, kRows, kVectors> {
  using Layout = AffineLayout<InnerProductDot>;
  using Result = U32;

  I32 totals[kRows][kVectors];

  QOPS_INLINE const uint8_t* start_tile(const MicrokernelParams& params, const RowPointers* rows) {
    const U32* const channel_terms = reinterpret_cast<const U32*>(params.panel);
    static constexpr RowPointers kRowsWithoutTerms[kRows] = {};
    if (!params.adds_row_terms) rows = kRowsWithoutTerms;
    QOPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      totals[i / kVectors][i % kVectors] =
          I32(splat<U32>(rows[i / kVectors].term) - channel_terms[i % kVectors]);
    return params.panel + Layout::kHeaderVectors * kBytes;
  }
  QOPS_INLINE U32 get_result(int row, int v) const { return U32(totals[row][v]); }

  QOPS_INLINE void add_step_pair(int64_t offset, const U16* rhs) {
    U16 weights[2][kVectors];
    QOPS_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i)
      weights[i / kVectors][i % kVectors] =
          pin_to_register(rhs[i / kVectors * Layout::kVectors + i % kVectors]);
    QOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const U16 first = U16(this->broadcast_lhs(row, offset));
      const U16 second = U16(this->broadcast_lhs(row, offset + 4));
      QOPS_UNROLL
      for (int v = 0; v < kVectors; ++v)
        totals[row][v] = dot_words(totals[row][v], U32(first + weights[1][v]), U32(second + weights[0][v]));
    }
  }

  QOPS_INLINE void add_segment(int64_t offset, const uint8_t* panel, int64_t depth) {
    const U16* rhs = reinterpret_cast<const U16*>(panel);
    const int64_t end = offset + depth * sizeof(int16_t);
    for (; offset + 24 < end; offset += 32) {
      QOPS_UNROLL
      for (int i = 0; i < 4; ++i) add_step_pair(offset + 8 * i, rhs + 2 * i * Layout::kVectors);
      rhs += 8 * Layout::kVectors;
    }
    for (; offset < end; offset += 8) {
      add_step_pair(offset, rhs);
      rhs += 2 * Layout::kVectors;
    }
  }
};

// Adds minus the sum of a0 * a1 over the segments of `params` to each row's term.
inline void add_inner_product_terms(const MicrokernelParams& params, RowPointers* rows) {
  const int64_t byte_count = round_up(params.depth, 4) * sizeof(int16_t);
  const int64_t last_vector = (byte_count - 1) / kBytes * kBytes;
  const U32 last_mask = U32(get_lane_indices() * 4 < int(byte_count - last_vector));
  for (int64_t first = 0; first < params.row_count; first += kLanes) {
    const int row_count = std::min<int64_t>(kLanes, params.row_count - first);
    U32 sums[kLanes] = {};
    const auto add_vector = [&](int64_t offset, U32 mask) __attribute__((always_inline)) {
      QOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const U32 words = load<U32>(rows[first + std::min(i, row_count - 1)].lhs + offset) & mask;
        sums[i] = U32(dot_words(I32(sums[i]), words, U32(U64(words) >> 32)));
      }
    };
    for_each_segment(params, [&](int64_t segment, int64_t) __attribute__((always_inline)) {
      for (int64_t offset = 0; offset < last_vector; offset += kBytes) add_vector(segment + offset, ~U32{});
      add_vector(segment + last_vector, last_mask);
    });
    const U32 terms = reduce_each(sums, [](U32 a, U32 b) { return a + b; });
    for (int i = 0; i < row_count; ++i) rows[first + i].term = uint32_t(rows[first + i].term) - terms[i];
  }
}

}  // namespace
}  // namespace qops
