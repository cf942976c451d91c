// Packs a panel of the rhs, with one channel in each 32-bit lane.
#pragma once

#include "kernels/gemm/block_layout.h"

namespace qops {
namespace {

constexpr int kLineWords = kCacheLineBytes / 4;

struct ColumnSource {
  const uint8_t* end;  // of readable memory
  int64_t stride;      // in bytes, as is prefetch_distance
  int row_count;
  int64_t prefetch_distance;
};

// Word i of each of kLanes rows, in columns[i], for `byte_count` bytes rounded up to a vector. The words
// after byte_count and the lanes after row_count are unspecified copies of the operand's bytes, or zero.
QOPS_NOINLINE inline void load_columns(U32* columns, const uint8_t* first, int byte_count,
                                       const ColumnSource& source) {
  const int64_t stride = source.stride;
  const int64_t prefetch_distance = source.prefetch_distance;
  for (int offset = 0; offset < byte_count; offset += kBytes) {
    U32 words[kLanes];
    const uint8_t* row = first + offset;
    if (__builtin_expect((kLanes - 1) * stride + kBytes <= source.end - row, true)) {
      QOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        words[i] = load<U32>(row);
        if (offset % kCacheLineBytes == 0) __builtin_prefetch(row + prefetch_distance, 0, 2);
        row += stride;
      }
    } else {
      U32 loaded[kLanes] = {};
      for (int i = 0; i < source.row_count; ++i)
        loaded[i] = U32(load_partial<kBytes>(row + i * stride,
                                             std::min<int64_t>(kBytes, source.end - (row + i * stride))));
      QOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) words[i] = loaded[i];
    }
    transpose(words);
    QOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) columns[offset / 4 + i] = words[i];
  }
}

// Up to 144 KiB. The L2 cache has the bandwidth for the microkernel, and each further panel is a pass over
// the accumulators.
template <class Dot>
constexpr int kMaxPanelDepth = 72 * kBlock / sizeof(typename Dot::Operand);

// `flags` has bit w of a byte set if that byte of words[w] is a residual.
template <Format F, int kExtraBits>
QOPS_INLINE ResidualHeader append_rhs_residuals(const U32* words, U32 flags, PackState& state) {
  constexpr float kFactor =
      power_of_two(Int16Dot::kFractionBits<F> + kExtraBits - Float32Dot::kFractionBits<F>);
  const ResidualHeader header{.mask = reduce_or(flags), .index = state.residual_count};
  for (uint32_t bits = header.mask; bits; bits &= bits - 1) {
    const int bit = std::countr_zero(bits);
    const U32 codes = (flags >> bit & 1) != 0 ? words[bit % 8] >> (bit & 24) : U32{};
    store(state.residuals + state.residual_count, F32(Float32Dot::decode<F>(U8(codes)).parts[0]) * kFactor);
    state.residual_count += kLanes;
  }
  return header;
}

// Returns the largest scale bytes, with kNanScale for channels that have an element that is not finite.
// The low Dot::kScales bytes of each lane of `scale_bytes` are the block's scales.
template <class Dot, Format F, int kExtraBits = 0>
QOPS_INLINE U32 pack_rhs_block(const U32* words, U32 scale_bytes, const RhsScalePacker<Dot, F>& scale_packer,
                               U32 lhs_unsigned_offset, I32 is_channel, U32* panel, PackState& state) {
  using Layout = BlockLayout<Dot>;
  constexpr bool kHasNibbles = kFormats[F].storage_bits() == 4;
  constexpr bool kHasResiduals = Dot::kHasResiduals && kFormats[F].is_float8();
  if constexpr (kHasResiduals && kExtraBits == 0) {
    if (Dot::template can_use_extra_bit<F>(words, is_channel))
      return pack_rhs_block<Dot, F, 1>(words, scale_bytes, scale_packer, lhs_unsigned_offset, is_channel,
                                       panel, state);
  }
  NonFiniteDetector<F> detector;
  typename Dot::Sum compensation{};
  U32 residual_flags{};
  QOPS_UNROLL
  for (int word = 0; word < kBlockWords; ++word) {
    const U8 codes = U8(kHasNibbles ? words[word / 2] >> word % 2 * 4 : words[word]);
    detector.update(codes);
    Operands<Layout::kParts> operands;
    if constexpr (kHasResiduals) {
      operands = Dot::template decode<F, 0, kExtraBits>(codes);
      residual_flags |= U32(Dot::template find_residuals<F, kExtraBits>(codes) & splat<U8>(1 << word));
    } else {
      operands = Dot::template decode<F>(codes);
    }
    QOPS_UNROLL
    for (int part = 0; part < Layout::kParts; ++part)
      panel[word * Layout::kParts + part] = operands.parts[part];
    if constexpr (Dot::kHasUnsignedOperand) {
      compensation = Dot::dot(compensation, lhs_unsigned_offset, operands.parts[0]);
      if ((word + 1) % Dot::kRunSteps == 0) {
        panel[Layout::kStarts + word / Dot::kRunSteps] = U32(-compensation);
        compensation = typename Dot::Sum{};
      }
    }
  }
  if constexpr (Dot::kHasResiduals) {
    ResidualHeader header{};
    if constexpr (kHasResiduals)
      header = append_rhs_residuals<F, kExtraBits>(words, residual_flags & U32(is_channel), state);
    store(panel + Layout::kPanelResiduals, header);
  }
  U32 max_bytes{};
  if constexpr (kFormats[F].has_nan()) max_bytes = U32(U32(detector.get_mask()) != 0) & kNanScale;
  QOPS_UNROLL
  for (int i = 0; i < Dot::kScales; ++i) {
    const U32 bytes = scale_bytes >> 8 * i & 0xff;
    max_bytes = max(max_bytes, bytes);
    panel[Layout::kScale + i] = scale_packer.pack_scales(kMovesNanToScale<F> ? max_bytes : bytes, kExtraBits);
  }
  return max_bytes;
}

template <class Dot, Format F>
void pack_block_scaled_rhs(const GemmKernel& kernel, const PackRhsParams& params, PackState& shared_state) {
  using Layout = BlockLayout<Dot>;
  constexpr int kBlockBytes = kFormats[F].count_bytes(kBlock);
  constexpr int kLineBlocks = kCacheLineBytes / kBlockBytes;
  const Rows rows = params.rows;
  // Block-scaled segments need no padding.
  const int block_count = rows.depth * params.segment_count / kBlock;
  const int64_t block_stride = rows.stride / kBlock;
  QOPS_DCHECK(rows.count <= kernel.nr && block_count * kBlock <= kMaxPanelDepth<Dot> &&
              rows.depth % kBlock == 0);
  QOPS_DCHECK(is_cache_line_aligned(params.panel));
  const U32 lhs_unsigned_offset = U32(splat<U8>(kernel.lhs_unsigned_offset));
  const RhsScalePacker<Dot, F> scale_packer(rows.elements);
  PackState state = shared_state;
  U32 max_scales{};
  for (int first = 0; first < rows.count; first += kLanes) {
    const ElementSpan elements = rows.elements.advance(first * rows.stride);
    const int row_count = std::min<int64_t>(kLanes, rows.count - first);
    const I32 is_channel = get_lane_indices() < row_count;
    U32 scales[round_up(kMaxPanelDepth<Dot> / kFormats[F].block_size, kBytes) / 4];
    load_columns(scales, elements.scale, block_count * Dot::kScales,
                 {.end = elements.scale + elements.size / kFormats[F].block_size,
                  .stride = block_stride * Dot::kScales,
                  .row_count = row_count,
                  .prefetch_distance = kernel.nr * block_stride * Dot::kScales});
    const ColumnSource source{.end = elements.get_data_end(),
                              .stride = block_stride * kBlockBytes,
                              .row_count = row_count,
                              .prefetch_distance = kernel.nr * block_stride * kBlockBytes};
    U32* const panel = reinterpret_cast<U32*>(params.panel) + first / kLanes * Layout::kPanelVectors;
    U32 words[kLineWords];
    for (int block = 0; block < block_count; ++block) {
      if (block % kLineBlocks == 0) {
        const int byte_count = std::min(kLineBlocks, block_count - block) * kBlockBytes;
        load_columns(words, elements.data + block * kBlockBytes, byte_count, source);
      }
      const int first_scale = block * Dot::kScales;
      const U32 scale_bytes = pack_rhs_block<Dot, F>(
          words + block % kLineBlocks * kBlockBytes / 4, scales[first_scale / 4] >> first_scale % 4 * 8,
          scale_packer, lhs_unsigned_offset, is_channel,
          panel + block * Dot::kVectors * Layout::kPanelVectors, state);
      max_scales = max(max_scales, scale_bytes & U32(is_channel));
    }
  }
  state.max_scale = std::max(state.max_scale, scale_packer.get_max_scale(reduce_max(U8(max_scales))));
  shared_state = state;
}

// An affine panel starts with a term for each channel, if the dot product needs one: for Int8Dot the sum, and
// for InnerProductDot the sum of b0 * b1. Steps follow, each with one vector for each vector of channels.
template <class Dot>
struct AffineLayout {
  static constexpr bool kIsInnerProduct = std::is_same_v<Dot, InnerProductDot>;
  static constexpr int kVectors = kRegisters / 8 / (sizeof(typename Dot::Sum) / kBytes);
  static constexpr int kStepSize = 4 / sizeof(typename Dot::Operand);
  static constexpr int kDepthMultiple = kIsInnerProduct ? 2 * kStepSize : kStepSize;
  static constexpr int kHeaderVectors = kStepSize == 4 || kIsInnerProduct ? kVectors : 0;
};

// Centers a pair of bytes from each lane of transposed affine weights.
struct RhsCenterer {
  U8 sign_flips;
  U8 selectors[2];  // move a pair into the high bytes of the lane's two words
  I16 zero_points;

  QOPS_INLINE RhsCenterer(const ZeroPoints& source) : sign_flips(splat<U8>(source.get_sign_flip())) {
    static constexpr uint8_t kFirstPairs[] = {0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13};
    selectors[0] = repeat_piece(kFirstPairs);
    selectors[1] = selectors[0] + 2;
    const I32 values = (source.stride ? load<I32>(source.values) : splat<I32>(source.get(0))) - sign_flips[0];
    zero_points = I16((U32(values) & 0xffff) | U32(values) << 16);
  }
  template <bool kIsSymmetric>
  QOPS_INLINE I16 center_bytes(U32 word, int pair) const {
    if (kIsSymmetric) return I16(shuffle_bytes(U8(word), selectors[pair])) >> 8;
    return (I16(shuffle_bytes(U8(word) ^ sign_flips, selectors[pair])) >> 8) - zero_points;
  }
};

// Packs one vector of channels.
template <class Dot, bool kIsSymmetric>
void pack_affine_channels(const Rows rows, int64_t segment_count, const ColumnSource& source, U32* panel) {
  using Layout = AffineLayout<Dot>;
  constexpr int kWordSteps = 4 / Layout::kStepSize;
  const RhsCenterer centerer(rows.zero_points);
  I32 sums{};
  U32* step = panel + Layout::kHeaderVectors;
  for (int64_t segment = 0; segment < segment_count; ++segment) {
    for (int64_t first = 0; first < rows.depth; first += kCacheLineBytes) {
      const int byte_count = std::min<int64_t>(kCacheLineBytes, rows.depth - first);
      const int step_count = round_up(byte_count, Layout::kDepthMultiple) / Layout::kStepSize;
      U32 words[kLineWords];
      load_columns(words, rows.elements.data + segment * rows.depth + first, byte_count, source);
      U32 previous;
      const auto pack_step = [&](int index, uint32_t mask) {
        const U32 word = words[index / kWordSteps];
        const U32 operands =
            (kWordSteps == 1 ? word : U32(centerer.center_bytes<kIsSymmetric>(word, index % 2))) & mask;
        step[index * Layout::kVectors] = operands;
        if constexpr (kWordSteps == 1) sums = Dot::dot(sums, U32(splat<U8>(1)), operands);
        if (Layout::kIsInnerProduct && index % 2) sums = dot_words(sums, previous, operands);
        previous = operands;
      };
      if (byte_count == kCacheLineBytes) {
        QOPS_UNROLL
        for (int index = 0; index < kLineWords * kWordSteps; ++index) pack_step(index, ~0u);
      } else {
        for (int index = 0; index < step_count; ++index) {
          const int element_count = std::clamp(byte_count - index * Layout::kStepSize, 0, Layout::kStepSize);
          pack_step(index, (uint64_t(1) << element_count * 8 * kWordSteps) - 1);
        }
      }
      step += step_count * Layout::kVectors;
    }
  }
  if constexpr (Layout::kHeaderVectors > 0) *panel = U32(sums);
}

template <class Dot>
void pack_affine_rhs(const GemmKernel& kernel, const PackRhsParams& params, PackState&) {
  QOPS_DCHECK(params.rows.count <= kernel.nr && is_cache_line_aligned(params.panel));
  QOPS_DCHECK(AffineLayout<Dot>::kStepSize == 2 || params.rows.zero_points.is_symmetric());
  for (int first = 0; first < params.rows.count; first += kLanes) {
    Rows rows = params.rows;
    rows.elements = rows.elements.advance(first * rows.stride);
    rows.zero_points = rows.zero_points.advance(first);
    const ColumnSource source{.end = rows.elements.get_data_end(),
                              .stride = rows.stride,
                              .row_count = int(std::min<int64_t>(kLanes, rows.count - first)),
                              .prefetch_distance = kernel.nr * rows.stride};
    const auto pack_channels =
        rows.zero_points.is_symmetric() ? pack_affine_channels<Dot, true> : pack_affine_channels<Dot, false>;
    pack_channels(rows, params.segment_count, source, reinterpret_cast<U32*>(params.panel) + first / kLanes);
  }
}

}  // namespace
}  // namespace qops
