// Packs rows of the lhs, whose operands the microkernel broadcasts.
#pragma once

#include "kernels/gemm/block_layout.h"

namespace qops {
namespace {

template <Format F>
constexpr auto kResidualValues = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) {
    const double value = kFormats[F].value(code);
    // clang rejects arithmetic on NaN in a constant expression.
    values[code] = value == value ? value * power_of_two(Int16Dot::kFractionBits<F>) : value;
  }
  return values;
}();

// `flags` has 0xff for each of the block's `codes` that is a residual.
QOPS_NOINLINE inline uint32_t append_lhs_residuals(const uint8_t* codes, const uint8_t* flags,
                                                   const float* values, PackState& state) {
  uint32_t mask = 0;
  QOPS_UNROLL
  for (int word = 0; word < kBlockWords; ++word)
    mask |= load<uint32_t>(flags + 4 * word) & 0x01010101u << word;
  for (uint32_t bits = mask; bits; bits &= bits - 1) {
    const int bit = std::countr_zero(bits);
    state.residuals[state.residual_count++] = values[codes[bit % 8 * 4 + bit / 8]];
  }
  return mask;
}

template <class Dot, Format F>
struct LhsBlockPacker {
  using Layout = BlockLayout<Dot>;
  // A vector is up to two blocks, and a block up to two vectors.
  static constexpr int kPieceBytes = std::min(kBytes, kBlock);
  static constexpr int kPieces = kBlock / kPieceBytes;
  static constexpr int kVectorBlocks = kBytes / kPieceBytes;
  static constexpr int kStored = kStoredBytes<F, uint8_t>;

  U8 order;
  PackState& state;
  NonFiniteDetector<F> detector{};
  int max_scale = 0;

  template <int kBlocks>
  QOPS_INLINE void pack_blocks(const uint8_t* data, const uint8_t* scales, uint8_t* packed) {
    U8 codes[kPieces];
    QOPS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const U8 stored = kBlocks < kVectorBlocks ? load_partial<kStored>(data, kFormats[F].block_bytes())
                                                : load_low<kStored>(data + piece * kStored);
      codes[piece] = shuffle_bytes(spread_codes<F, uint8_t>(stored), order);
      detector.update(codes[piece]);
      const auto operands = Dot::template decode<F, kUnsignedOperandOffset<Dot, F>>(codes[piece]);
      QOPS_UNROLL
      for (int i = 0; i < kBlocks * Layout::kParts; ++i) {
        const int block = i / Layout::kParts;
        const int part = i % Layout::kParts;
        const U32 vector = operands.parts[part];
        std::memcpy(packed + block * Layout::kLhsBytes + part * kBlock + piece * kPieceBytes,
                    reinterpret_cast<const uint8_t*>(&vector) + block * kBlock, kPieceBytes);
      }
    }
    QOPS_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      max_scale = std::max<int>(max_scale, scales[block]);
      uint8_t* const packed_block = packed + block * Layout::kLhsBytes;
      store(packed_block + 4 * Layout::kScale, kLhsScales<Dot, F>[scales[block]]);
      if constexpr (Dot::kHasResiduals) store(packed_block + 4 * Layout::kResiduals, ResidualHeader{});
    }
    if constexpr (Dot::kHasResiduals && kFormats[F].is_float8()) pack_residuals<kBlocks>(codes[0], packed);
  }

  template <int kBlocks>
  QOPS_INLINE void pack_residuals(U8 codes, uint8_t* packed) {
    static_assert(kPieces == 1 || !Dot::kHasResiduals);
    const U8 flags = Dot::template find_residuals<F>(codes);
    if (__builtin_expect(!is_any_true(flags), true)) return;
    const U8 spilled[] = {codes, flags};
    const uint8_t* const bytes = reinterpret_cast<const uint8_t*>(spilled);
    for (int block = 0; block < kBlocks; ++block) {
      ResidualHeader header{.index = state.residual_count};
      header.mask = append_lhs_residuals(bytes + block * kBlock, bytes + kBytes + block * kBlock,
                                         kResidualValues<F>.data(), state);
      store(packed + block * Layout::kLhsBytes + 4 * Layout::kResiduals, header);
    }
  }
};

template <class Dot, Format F>
void move_lhs_nans_to_scales(const PackLhsParams params) {
  using Layout = BlockLayout<Dot>;
  for (int64_t row = 0; row < params.rows.count; ++row) {
    for (int64_t block = 0; block < params.rows.depth / kBlock; ++block) {
      const uint8_t* const codes = params.rows.elements.data + row * params.rows.stride + block * kBlock;
      NonFiniteDetector<F> detector;
      QOPS_UNROLL
      for (int i = 0; i < kBlock; i += kBytes)
        detector.update(load_partial<kBytes>(codes + i, std::min(kBytes, kBlock)));
      uint8_t* const packed = params.packed + row * params.packed_stride + block * Layout::kLhsBytes;
      if (detector.has_detected()) store(packed + 4 * Layout::kScale, kLhsNanScale);
    }
  }
}

template <class Dot, Format F>
void pack_block_scaled_lhs(const GemmKernel& kernel, const PackLhsParams& shared_params, PackState& state) {
  using Packer = LhsBlockPacker<Dot, F>;
  static constexpr uint8_t kOrders[2][16] = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
                                             {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15}};
  constexpr int kBlockBytes = kFormats[F].block_bytes();
  constexpr int kPackedBytes = BlockLayout<Dot>::kLhsBytes;
  const PackLhsParams params = shared_params;
  const Rows& rows = params.rows;
  QOPS_DCHECK(rows.depth % kBlock == 0 && rows.stride % kBlock == 0);
  QOPS_DCHECK((rows.count - 1) * rows.stride + rows.depth <= rows.elements.size);
  Packer packer{.order = repeat_piece(kOrders[kernel.rhs_has_nibbles]), .state = state};
  const uint64_t block_count = uint64_t(rows.depth) / kBlock;
  for (int64_t row = 0; row < rows.count; ++row) {
    const uint64_t first = uint64_t(row * rows.stride) / kBlock;
    const uint8_t* const data = rows.elements.data + first * kBlockBytes;
    const uint8_t* const scales = rows.elements.scale + first;
    uint8_t* const packed = params.packed + row * params.packed_stride;
    uint64_t block = 0;
    for (; block + Packer::kVectorBlocks <= block_count; block += Packer::kVectorBlocks) {
      packer.template pack_blocks<Packer::kVectorBlocks>(data + block * kBlockBytes, scales + block,
                                                         packed + block * kPackedBytes);
    }
    if (Packer::kVectorBlocks > 1 && block < block_count)
      packer.template pack_blocks<1>(data + block * kBlockBytes, scales + block,
                                     packed + block * kPackedBytes);
  }
  state.max_scale = std::max(state.max_scale, packer.max_scale);
  if (!packer.detector.has_detected()) return;
  state.max_scale = kNanScale;
  if constexpr (kMovesNanToScale<F>) move_lhs_nans_to_scales<Dot, F>(params);
}

// An affine operand's bytes, as int16 with the zero point subtracted.
struct Centerer {
  U8 sign_flips;  // make the bytes signed
  I16 zero_points;

  QOPS_INLINE Centerer(const ZeroPoints& source, int64_t row)
      : sign_flips(splat<U8>(source.get_sign_flip())), zero_points(splat<I16>(source.get_signed(row))) {}
  // The first kBytes / 2 of `bytes`.
  QOPS_INLINE I16 center_bytes(U8 bytes) const {
    return widen<int16_t, int8_t>(bytes ^ sign_flips) - zero_points;
  }
};

// Int16Dot's operands are centered. Int8Dot's keep a zero point, which the accumulator compensates for.
// Each row is written to a whole vector, so rows must be packed in ascending order.
template <class Dot>
void pack_affine_lhs(const GemmKernel& kernel, const PackLhsParams& shared_params, PackState&) {
  constexpr int kOperandSize = sizeof(typename Dot::Operand);
  constexpr int kVectorSize = kBytes / kOperandSize;
  const PackLhsParams params = shared_params;
  const Rows& rows = params.rows;
  QOPS_DCHECK(!rows.elements.data || (rows.count - 1) * rows.stride + rows.depth <= rows.elements.size);
  const uint8_t offset = kernel.get_affine_lhs_offset(rows.zero_points.is_unsigned);
  const bool is_one_run = rows.zero_points.stride == 0 && params.packed_stride == rows.depth * kOperandSize &&
                          (rows.stride == rows.depth || !rows.elements.data);
  const int64_t depth = is_one_run ? rows.count * rows.depth : rows.depth;
  for (int64_t row = 0; row < (is_one_run ? 1 : rows.count); ++row) {
    uint8_t* const packed = params.packed + row * params.packed_stride;
    if (!rows.elements.data) {
      std::memset(packed, kOperandSize == 1 ? rows.zero_points.get(row) + offset : 0, depth * kOperandSize);
      continue;
    }
    const Centerer centerer(rows.zero_points, row);
    const uint8_t* const data = rows.elements.data + row * rows.stride;
    const int64_t readable_count = rows.elements.size - row * rows.stride;
    const auto pack_vector = [&](int64_t index, U8 bytes) {
      store(packed + index * kOperandSize,
            kOperandSize == 1 ? bytes + offset : U8(centerer.center_bytes(bytes)));
    };
    int64_t index = 0;
    for (; index < std::min(depth, readable_count - kVectorSize + 1); index += kVectorSize)
      pack_vector(index, load_low<kVectorSize>(data + index));
    if (index < depth) pack_vector(index, load_partial<kVectorSize>(data + index, depth - index));
  }
}

}  // namespace
}  // namespace qops
