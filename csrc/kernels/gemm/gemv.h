// The product for a few rows, too few to amortize transposing the rhs. Lanes run along K, and each vector of
// the rhs is used as soon as it is decoded. Here the rhs is the side that is made unsigned.
#pragma once

#include "kernels/gemm/pack_lhs.h"
#include "kernels/gemm/pack_rhs.h"

namespace qops {
namespace {

constexpr int kGemvTileRows = 4;
constexpr int kGemvTileChannels = 2;  // which share the loads of the lhs
constexpr int kGemvPrefetchBytes = 2048;

// Reduces each channel's partial sums, and stores them as one row of accumulators.
template <class V>
QOPS_NOINLINE void store_gemv_row(const GemvParams& params, int64_t row, int64_t first_channel,
                                  V (&partial_sums)[kLanes]) {
  const V sums = reduce_each(partial_sums, [](V a, V b) { return a + b; });
  const int64_t channel_count = std::min<int64_t>(kLanes, params.rhs.count - first_channel);
  uint8_t* const first =
      params.accumulators + 4 * (row * params.row_stride + first_channel * params.channel_stride);
  if (params.channel_stride == 1) return store_partial(first, U8(sums), 4 * channel_count);
  for (int i = 0; i < channel_count; ++i) store(first + 4 * i * params.channel_stride, sums[i]);
}

template <class Dot, Format F>
struct BlockScaledGemv {
  using Layout = BlockLayout<Dot>;
  using Sum = typename Dot::Sum;
  static constexpr int kBlockBytes = kFormats[F].count_bytes(kBlock);
  static constexpr int kBytesPerScale = kFormats[F].block_bytes();
  static constexpr int kNibbles = 8 / kFormats[F].storage_bits();
  static constexpr int kSteps = kNibbles * Layout::kParts;
  static constexpr int kStoredWords = kBlockBytes / 4;
  static constexpr int kVectorBlocks = std::max(1, kBytes / kBlockBytes);
  // Within one block, the order of the operands is free.
  static constexpr bool kReorders =
      std::is_same_v<Dot, Float32Dot> && kFormats[F].is_float8() && kVectorBlocks == 1;

  // What one row has for one stored vector of the rhs: operands, the scale, and the start of the sum.
  static constexpr int kScale = kSteps;
  static constexpr int kStart = kScale + 1;
  static constexpr int kRowVectors = kStart + Dot::kHasUnsignedOperand;
  static_assert(kRowVectors * kBlockBytes <= get_gemv_row_bytes(4 * kBlock) / 4);

  // For each step and lane, the index of its word among the packed blocks that one stored vector spans.
  static constexpr int get_source_word(int step, int lane, int first_word) {
    const int block_offset = lane / kStoredWords * Layout::kLhsBytes / 4;
    if (step == kScale) return block_offset + Layout::kScale;
    const int part = step % Layout::kParts;
    if (kReorders) {
      const int byte = Float32Dot::get_reordered_byte(part, lane);
      return byte % 4 * kBlockWords + first_word + byte / 4;
    }
    return block_offset + part * kBlockWords + (first_word + lane % kStoredWords) * kNibbles +
           step / Layout::kParts;
  }

  static void arrange_lhs(const GemmKernel& kernel, const Rows& rows, uint8_t* arranged) {
    const uint64_t word_count = rows.depth / kBlock * kStoredWords;
    const uint32_t zero = 0x01010101u * kernel.lhs_unsigned_offset;
    for (int64_t row = 0; row < rows.count; ++row) {
      U32* vectors = reinterpret_cast<U32*>(arranged + row * get_gemv_row_bytes(rows.depth));
      for (uint64_t first = 0; first < word_count; first += kLanes) {
        const uint8_t* const block =
            rows.elements.data + row * rows.stride + first / kStoredWords * Layout::kLhsBytes;
        QOPS_UNROLL
        for (int i = 0; i < kStart * kLanes; ++i) {
          const int step = i / kLanes;
          const int lane = i % kLanes;
          const uint32_t padding = step == kScale ? kRhsNanScale : zero;
          const bool is_present = first + lane / kStoredWords * kStoredWords < word_count;
          store(reinterpret_cast<uint32_t*>(vectors) + i,
                is_present ? load<uint32_t>(block + 4 * get_source_word(step, lane, first % kStoredWords))
                           : padding);
        }
        if constexpr (Dot::kHasUnsignedOperand) {
          Sum compensation{};
          for (int step = 0; step < kSteps; ++step) {
            vectors[step] = U32(U8(vectors[step]) - uint8_t(kernel.lhs_unsigned_offset));
            compensation =
                Dot::dot(compensation, U32(splat<U8>(kUnsignedOperandOffset<Dot, F>)), vectors[step]);
          }
          vectors[kStart] = U32(-compensation);
        }
        vectors += kRowVectors;
      }
    }
  }

  // Returns the largest scale byte. If kAssumesNormal, a byte that is not normal gives get_nan_scale() or
  // more.
  template <bool kAssumesNormal>
  static int pack_scales(const Rows& rhs, const RhsScalePacker<Dot, F> packer, uint32_t* scales) {
    const uint8_t* const bytes = rhs.elements.scale;
    const int64_t count = uint64_t(rhs.count * rhs.depth) / kFormats[F].block_size;
    const int64_t readable_count = uint64_t(rhs.elements.size) / kFormats[F].block_size;
    constexpr uint8_t kMinByte = kAssumesNormal ? RhsScalePacker<Dot, F>::kMinNormalByte : 0;
    U8 max_bytes{};
    const auto pack_step = [&](int64_t index, const uint8_t* source) __attribute__((always_inline)) {
      max_bytes = max(max_bytes, load<U8>(source) - kMinByte);
      QOPS_UNROLL
      for (int i = 0; i < kBytes; i += kLanes) {
        const U32 widened = widen<uint32_t, uint8_t>(load_low<kLanes>(source + i));
        store(scales + index + i,
              kAssumesNormal ? packer.pack_normal_scales(widened) : packer.pack_scales(widened));
      }
    };
    // The last step may include later channels' scales, which can only raise the bound.
    int64_t index = 0;
    for (; index < std::min(count, readable_count - kBytes + 1); index += kBytes) {
      __builtin_prefetch(bytes + index + kGemvPrefetchBytes / 2);
      pack_step(index, bytes + index);
    }
    if (index < count) {
      const U8 rest = load_partial<kBytes>(bytes + index, count - index);
      pack_step(index, reinterpret_cast<const uint8_t*>(&rest));
    }
    return reduce_max(max_bytes) + kMinByte;
  }

  static QOPS_INLINE U32 load_scales(const uint32_t* scales) {
    if constexpr (kBytesPerScale >= kBytes) return splat<U32>(*scales);
    return load_permuted(scales, U32(get_lane_indices()) / (kBytesPerScale / 4));
  }

  static QOPS_INLINE Operands<kSteps> decode(U8 stored) {
    if constexpr (kReorders) {
      return Dot::template decode<F, 0, true>(stored);
    } else {
      Operands<kSteps> operands;
      QOPS_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const U8 codes = U8(U32(stored) >> step / Layout::kParts * 4);
        operands.parts[step] =
            Dot::template decode<F, kUnsignedOperandOffset<Dot, F>>(codes).parts[step % Layout::kParts];
      }
      return operands;
    }
  }

  template <int kRows, bool kFullRange>
  static QOPS_INLINE void accumulate(F32 (&totals)[kGemvTileChannels][kRows],
                                     const U8 (&stored)[kGemvTileChannels],
                                     const U32 (&scales)[kGemvTileChannels], const uint8_t* lhs,
                                     int64_t lhs_stride) {
    const Operands<kSteps> first = decode(stored[0]);
    const Operands<kSteps> second = decode(stored[1]);
    QOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto load_input = [&](int index) {
        return pin_to_register(load<U32>(lhs + row * lhs_stride + index * kBytes));
      };
      Sum first_sum{};
      if constexpr (Dot::kHasUnsignedOperand) first_sum = Sum(load_input(kStart));
      Sum second_sum = first_sum;
      QOPS_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const U32 inputs = load_input(step);
        first_sum = Dot::dot(first_sum, first.parts[step], inputs);
        second_sum = Dot::dot(second_sum, second.parts[step], inputs);
      }
      const U32 lhs_scales = load_input(kScale);
      totals[0][row] = add_scaled<kFullRange>(totals[0][row], Dot::reduce(first_sum), lhs_scales, scales[0]);
      totals[1][row] = add_scaled<kFullRange>(totals[1][row], Dot::reduce(second_sum), lhs_scales, scales[1]);
    }
  }

  // Leaves each channel's partial sums in partial_sums[row][channel]. Returns whether they are valid: a
  // channel that has an infinity needs kFullRange.
  template <int kRows, bool kFullRange>
  static bool multiply_channels(const Rows& rhs, const uint32_t* first_scale, const uint8_t* first_lhs,
                                F32 (*partial_sums)[kLanes]) {
    const uint64_t scale_count = uint64_t(rhs.depth) / kFormats[F].block_size;
    const uint64_t byte_count = scale_count * kBytesPerScale;
    const int64_t lhs_stride = get_gemv_row_bytes(rhs.depth);
    const int64_t prefetch_distance = round_up(kGemvPrefetchBytes, kGemvTileChannels * byte_count);
    for (int first = 0; first < rhs.count; first += kGemvTileChannels) {
      // An odd last channel is computed twice.
      const int64_t channel_step = first + 1 < rhs.count;
      const uint8_t* data = rhs.elements.data + first * byte_count;
      const uint8_t* const end = data + byte_count / kBytes * kBytes;
      const uint32_t* const scales = first_scale + first * scale_count;
      const uint8_t* lhs = first_lhs;
      NonFiniteDetector<F> detectors[kGemvTileChannels];
      F32 totals[kGemvTileChannels][kRows] = {};
      uint64_t position = 0;  // in bytes
      const auto add_vector = [&](auto load_stored, U32 scale_mask) __attribute__((always_inline)) {
        U8 stored[kGemvTileChannels];
        U32 vector_scales[kGemvTileChannels];
        QOPS_UNROLL
        for (int i = 0; i < kGemvTileChannels; ++i) {
          stored[i] = pin_to_register(load_stored(data + i * channel_step * byte_count));
          detectors[i].update(stored[i]);
          vector_scales[i] =
              load_scales(scales + i * channel_step * scale_count + position / kBytesPerScale) & scale_mask;
        }
        accumulate<kRows, kFullRange>(totals, stored, vector_scales, lhs, lhs_stride);
      };
      for (; data < end; data += kBytes) {
        add_vector(
            [&](const uint8_t* bytes) {
              __builtin_prefetch(bytes + prefetch_distance);
              return load<U8>(bytes);
            },
            ~U32{});
        lhs += kRowVectors * kBytes;
        position += kBytes;
      }
      if (const int remainder = byte_count % kBytes; kVectorBlocks > 1 && remainder)
        add_vector([&](const uint8_t* bytes) { return load_partial<kBytes>(bytes, remainder); },
                   U32(get_lane_indices() < remainder / 4));
      QOPS_UNROLL
      for (int i = 0; i < kGemvTileChannels; ++i) {
        const bool is_finite = !detectors[i].has_detected();
        if (!is_finite && kFormats[F].has_infinity && !kFullRange) return false;
        QOPS_UNROLL
        for (int row = 0; row < kRows; ++row)
          partial_sums[row][first + i] = is_finite || !kMovesNanToScale<F> ? totals[i][row] : splat<F32>(NAN);
      }
    }
    return true;
  }

  static void multiply_rows(const GemmKernel& kernel, const GemvParams& params) {
    static constexpr auto kKernels = []<int... I>(std::integer_sequence<int, I...>) {
      return std::array{multiply_channels<I + 1, false>...};
    }(std::make_integer_sequence<int, kGemvTileRows>{});
    QOPS_DCHECK(params.rhs.stride == params.rhs.depth && is_cache_line_aligned(params.lhs));
    uint32_t* const scales = reinterpret_cast<uint32_t*>(params.scratch);
    const int64_t lhs_stride = get_gemv_row_bytes(params.rhs.depth);
    const RhsScalePacker<Dot, F> packer(params.rhs.elements);
    F32 partial_sums[kGemvTileRows][kLanes] = {};
    Rows rhs = params.rhs;
    for (int64_t first = 0; first < params.rhs.count; first += kLanes) {
      rhs.count = std::min<int64_t>(kLanes, params.rhs.count - first);
      rhs.elements = params.rhs.elements.advance(first * rhs.stride);
      int max_byte = pack_scales<true>(rhs, packer, scales);
      if (max_byte >= kFormats[F].get_nan_scale()) max_byte = pack_scales<false>(rhs, packer, scales);
      const bool needs_full_range =
          kernel.needs_full_range(params.lhs_state->max_scale, packer.get_max_scale(max_byte));
      for (int64_t row = 0; row < params.row_count; row += kGemvTileRows) {
        const int row_count = std::min<int64_t>(kGemvTileRows, params.row_count - row);
        const uint8_t* const lhs = params.lhs + row * lhs_stride;
        if (needs_full_range || !kKernels[row_count - 1](rhs, scales, lhs, partial_sums)) {
          for (int i = 0; i < row_count; ++i)
            multiply_channels<1, true>(rhs, scales, lhs + i * lhs_stride, partial_sums + i);
        }
        for (int i = 0; i < row_count; ++i) store_gemv_row(params, row + i, first, partial_sums[i]);
      }
    }
  }
};

// On Int16Dot, whatever the CPU: with so few rows, reading the rhs takes longer than multiplying it.
struct AffineGemv {
  static constexpr int kVectorSize = kBytes / 2;

  // Pads each row with zeros.
  static void arrange_lhs(const GemmKernel&, const Rows& rows, uint8_t* arranged) {
    for (int64_t row = 0; row < rows.count; ++row) {
      uint8_t* const operands = arranged + row * get_gemv_row_bytes(rows.depth);
      std::memcpy(operands, rows.elements.data + row * rows.stride, 2 * rows.depth);
      std::memset(operands + 2 * rows.depth, 0, kBytes);
    }
  }

  template <int kRows, bool kIsSymmetric>
  static void multiply_channels(const Rows& rhs, const uint8_t* lhs, U32 (*partial_sums)[kLanes]) {
    const int64_t lhs_stride = get_gemv_row_bytes(rhs.depth);
    for (int64_t first = 0; first < rhs.count; first += kGemvTileChannels) {
      // An odd last channel is computed twice.
      const int64_t channels[] = {first, std::min(first + 1, rhs.count - 1)};
      const Centerer centerers[] = {{rhs.zero_points, channels[0]}, {rhs.zero_points, channels[1]}};
      const uint8_t* const data[] = {rhs.elements.data + channels[0] * rhs.stride,
                                     rhs.elements.data + channels[1] * rhs.stride};
      WordSums sums[kRows][kGemvTileChannels] = {};
      const auto accumulate = [&](int64_t index, auto load_bytes) __attribute__((always_inline)) {
        U32 weights[kGemvTileChannels];
        QOPS_UNROLL
        for (int i = 0; i < kGemvTileChannels; ++i) {
          const U8 bytes = load_bytes(data[i] + index);
          weights[i] = U32(kIsSymmetric ? widen<int16_t, int8_t>(bytes) : centerers[i].center_bytes(bytes));
        }
        QOPS_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const U32 inputs = pin_to_register(load<U32>(lhs + row * lhs_stride + 2 * index));
          QOPS_UNROLL
          for (int i = 0; i < kGemvTileChannels; ++i)
            sums[row][i] = dot_words(sums[row][i], weights[i], inputs);
        }
      };
      const auto load_vector = [](const uint8_t* bytes) { return load_low<kVectorSize>(bytes); };
      const int64_t prefetch_distance = round_up(kGemvPrefetchBytes, kGemvTileChannels * rhs.stride);
      int64_t index = 0;
      for (; index + kCacheLineBytes <= rhs.depth; index += kCacheLineBytes) {
        QOPS_UNROLL
        for (int i = 0; i < kGemvTileChannels; ++i) __builtin_prefetch(data[i] + index + prefetch_distance);
        QOPS_UNROLL
        for (int i = 0; i < kCacheLineBytes; i += kVectorSize) accumulate(index + i, load_vector);
      }
      const int64_t readable_count = rhs.elements.size - channels[1] * rhs.stride;
      for (; index < rhs.depth && index + kVectorSize <= readable_count; index += kVectorSize)
        accumulate(index, load_vector);
      if (index < rhs.depth)
        accumulate(index,
                   [&](const uint8_t* bytes) { return load_partial<kVectorSize>(bytes, rhs.depth - index); });
      QOPS_UNROLL
      for (int i = 0; i < kRows * kGemvTileChannels; ++i)
        partial_sums[i / kGemvTileChannels][first + i % kGemvTileChannels] =
            U32(reduce_word_sums(sums[i / kGemvTileChannels][i % kGemvTileChannels]));
    }
  }

  static void multiply_rows(const GemmKernel&, const GemvParams& params) {
    static constexpr auto kKernels = []<int... I>(std::integer_sequence<int, I...>) {
      return std::array{multiply_channels<I / 2 + 1, I % 2>...};
    }(std::make_integer_sequence<int, 2 * kGemvTileRows>{});
    U32 partial_sums[kGemvTileRows][kLanes] = {};
    Rows rhs = params.rhs;
    for (int64_t first = 0; first < params.rhs.count; first += kLanes) {
      rhs.count = std::min<int64_t>(kLanes, params.rhs.count - first);
      rhs.elements = params.rhs.elements.advance(first * rhs.stride);
      rhs.zero_points = params.rhs.zero_points.advance(first);
      for (int64_t row = 0; row < params.row_count; row += kGemvTileRows) {
        const int row_count = std::min<int64_t>(kGemvTileRows, params.row_count - row);
        kKernels[2 * (row_count - 1) + rhs.zero_points.is_symmetric()](
            rhs, params.lhs + row * get_gemv_row_bytes(rhs.depth), partial_sums);
        for (int i = 0; i < row_count; ++i) store_gemv_row(params, row + i, first, partial_sums[i]);
      }
    }
  }
};

}  // namespace
}  // namespace qops
