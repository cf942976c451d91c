// The interface of the matrix engine: accumulators[M, N] = lhs[M, K] * rhs[N, K]^T.
//
// A caller packs rows of the lhs, packs nr rows of the rhs into a panel, and runs the microkernel on the two.
// K is called depth, and counts elements. Accumulators are float32 for block-scaled operands and int32 for
// affine ones. Block-scaled microkernels need FloatMode::flush_denormals.
#pragma once

#include "kernels/formats/formats.h"

namespace qops {

// Stored elements, from one of them to the end of their tensor.
struct ElementSpan {
  const uint8_t* data;
  const uint8_t* scale = nullptr;  // of a block-scaled operand
  int64_t size;
  int element_bits = 8;
  int scales_per_block = 1;  // for kBlock elements
  double tensor_scale = 1;

  ElementSpan advance(int64_t count) const {
    QOPS_DCHECK(count <= size && (!scale || count % kBlock == 0));
    ElementSpan rest = *this;
    rest.data += count * element_bits / 8;
    if (scale) rest.scale += count / kBlock * scales_per_block;
    rest.size -= count;
    return rest;
  }
  const uint8_t* get_data_end() const { return data + size * element_bits / 8; }
};

// What an affine operand's bytes mean.
struct ZeroPoints {
  bool is_unsigned = false;
  const int32_t* values = nullptr;  // null if all are 0; followed by kBufferPaddingBytes
  int64_t stride = 0;               // 0 if all rows have one zero point

  int32_t get(int64_t row) const { return values ? values[row * stride] : 0; }
  // Flipping these bits makes a byte signed, and its zero point get_signed(row).
  uint8_t get_sign_flip() const { return is_unsigned ? 128 : 0; }
  int32_t get_signed(int64_t row) const { return get(row) - get_sign_flip(); }
  int32_t center_byte(uint8_t byte, int64_t row) const {
    return int8_t(byte ^ get_sign_flip()) - get_signed(row);
  }
  bool is_symmetric() const { return !is_unsigned && !values; }
  ZeroPoints advance(int64_t row_count) const {
    return {.is_unsigned = is_unsigned, .values = values + row_count * stride, .stride = stride};
  }
};

struct Rows {
  ElementSpan elements;  // without data, lhs rows are convolution padding
  int64_t count;
  int64_t depth;
  int64_t stride;  // in elements
  ZeroPoints zero_points;
};

// What packing records about a block-scaled operand.
struct PackState {
  // An e8m0 byte that no scale exceeds, or kNanScale if an element is not finite.
  int max_scale = 0;
  // The elements that are not in the packed operands: see SplitInt16Dot.
  float* residuals = nullptr;
  uint32_t residual_count = 0;
};

struct PackLhsParams {
  Rows rows;
  uint8_t* packed;
  int64_t packed_stride;  // in bytes
};

// Each row is `segment_count` consecutive segments of rows.depth elements. The panel pads each to kr.
struct PackRhsParams {
  Rows rows;
  int64_t segment_count = 1;
  uint8_t* panel;  // aligned to a cache line
};

// One row of the product.
struct RowPointers {
  const uint8_t* lhs;
  uint32_t accumulator_offset;  // in bytes
  int32_t term;                 // of an affine lhs: its zero point, or what add_row_terms has summed
};

// An lhs block that has residuals, as one row reads it.
struct ResidualBlock {
  const uint8_t* lhs;
  uint32_t accumulator_offset;
  uint32_t panel_offset;  // from MicrokernelParams::panel
};

// One level of the loop over K.
struct SegmentLoop {
  int64_t count;
  int64_t lhs_stride;  // in bytes, as is panel_stride
  int64_t panel_stride;
};

// Multiplies rows by `outer.count * inner.count` segments of one panel.
struct MicrokernelParams {
  const RowPointers* rows;
  int64_t row_count;
  int64_t lhs_offset;  // in bytes, from each row's pointer to its first segment
  const uint8_t* panel;
  SegmentLoop outer;
  SegmentLoop inner;
  int64_t depth;          // of a segment
  int64_t channel_count;  // at most nr; accumulators are written to a whole vector
  uint8_t* accumulators;
  bool accumulates;     // whether to add to the accumulators rather than overwrite them
  bool adds_row_terms;  // true for one of the panels that add_row_terms has covered
  const PackState* lhs_state;
  const PackState* rhs_state;
  std::span<const ResidualBlock> residual_blocks;  // from list_residual_blocks
  uint8_t* scratch;                                // of microkernel_scratch_bytes
};

// Multiplies a few packed rows by an rhs that is not packed. Accumulators have any strides.
struct GemvParams {
  const uint8_t* lhs;  // the result of arrange_gemv_lhs
  int64_t row_count;
  const PackState* lhs_state;
  Rows rhs;  // contiguous
  uint8_t* accumulators;
  int64_t row_stride;  // in elements, as is channel_stride
  int64_t channel_stride;
  uint8_t* scratch;
};

struct GemmKernel {
  int nr;
  int kr;                   // a power of two
  int instructions_per_kr;  // of the dot products of one row and one vector of channels

  // Sizes for kr elements of depth. The residual sizes are upper bounds.
  int lhs_bytes;
  int panel_bytes;
  int lhs_residual_bytes = 0;
  int panel_residual_bytes = 0;
  int panel_header_bytes = 0;
  int microkernel_scratch_bytes = 0;
  int max_panel_depth;
  int max_gemv_rows = 0;

  // What packing needs to know about the other operand.
  int lhs_unsigned_offset = 0;  // added to each signed lhs element to make it unsigned
  bool rhs_has_nibbles = false;
  int max_fast_scale_sum = 0;  // up to this sum of two scale bytes, their product is a finite float32

  void (*pack_lhs)(const GemmKernel&, const PackLhsParams&, PackState&);
  void (*pack_rhs)(const GemmKernel&, const PackRhsParams&, PackState&);
  void (*run_microkernel)(const GemmKernel&, const MicrokernelParams&);
  // If there is one, it must run on the rows for each of their segments, after packing the lhs.
  void (*add_row_terms)(const MicrokernelParams&, RowPointers* rows) = nullptr;
  // If has_residuals(). Returns their count, and may write one more. The list serves all panels of these
  // taps.
  int64_t (*list_residual_blocks)(const MicrokernelParams&, ResidualBlock* blocks) = nullptr;
  // Reorders `rows`, which are packed, into get_gemv_row_bytes each.
  void (*arrange_gemv_lhs)(const GemmKernel&, const Rows& rows, uint8_t* arranged) = nullptr;
  void (*run_gemv)(const GemmKernel&, const GemvParams&) = nullptr;

  int64_t get_lhs_bytes(int64_t depth) const { return depth * lhs_bytes >> std::countr_zero(unsigned(kr)); }
  int64_t get_panel_bytes(int64_t depth) const {
    return ((depth + kr - 1) >> std::countr_zero(unsigned(kr))) * panel_bytes;
  }
  // What packing adds to the bytes of an affine lhs, if it does not center them.
  int get_affine_lhs_offset(bool is_unsigned) const { return lhs_unsigned_offset - 128 * is_unsigned; }
  bool has_residuals() const { return lhs_residual_bytes > 0; }
  bool needs_full_range(int lhs_max_scale, int rhs_max_scale) const {
    return std::max(lhs_max_scale, rhs_max_scale) == kNanScale ||
           lhs_max_scale + rhs_max_scale > max_fast_scale_sum;
  }
};

// Upper bounds for any kernel.
constexpr int64_t get_gemv_row_bytes(int64_t depth) { return 5 * round_up(depth, 4 * kBlock); }
constexpr int64_t get_gemv_scratch_bytes(int64_t depth) { return 4 * depth + 6 * kCacheLineBytes; }
// Packing may write, and the microkernel may read, this many bytes past a packed lhs.
inline constexpr int kLhsPaddingBytes = 2 * kCacheLineBytes;

struct GemmRegistry {
  using FormatTable = std::array<std::array<GemmKernel, kFormatCount>, kMxFormatCount>;  // [lhs][rhs]

  FormatTable block_scaled;        // whose time does not depend on the data
  FormatTable block_scaled_split;  // faster if few elements are residuals; else the same
  GemmKernel affine;               // for any operands
  GemmKernel affine_symmetric;     // faster, for an int8 rhs without zero points
};

// SplitInt16Dot's operands count units of 2^get_split_exponent(format). An 8-bit float then has 13 bits, so
// that a block's sum fits int32. Most rhs blocks can use one extra bit, which halves their residuals.
constexpr int get_split_exponent(const ElementType& format) { return format.emax() - 12; }

// For an 8-bit float.
constexpr bool is_residual(const ElementType& format, uint8_t code, int extra_bits) {
  // From this magnitude on, each code is a whole number of units.
  const uint8_t min_code = (get_split_exponent(format) - extra_bits + format.fraction_bits() + 1)
                           << format.mantissa_bits;
  const uint8_t max_code = format.has_infinity ? format.largest_code : 0x7f;
  const uint8_t magnitude = code & 0x7f;
  return (magnitude > 0) & ((magnitude < min_code) | (magnitude > max_code));
}

}  // namespace qops
