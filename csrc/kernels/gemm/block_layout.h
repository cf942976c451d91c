// How blocks and their scales are packed.
//
// A block is eight words of four codes. Step w * kParts + p of its dot product takes part p of word w. For
// 4-bit rhs elements, the low and the high nibbles of a stored word make two words, and the lhs is reordered
// alike.
#pragma once

#include "kernels/gemm/dot_product.h"

namespace qops {
namespace {

constexpr int kBlockWords = kBlock / 4;

// Bit byte * 8 + word of `mask` is set for each residual. Their values are in that order, from
// PackState::residuals + `index` on: floats for the lhs, and vectors over channels for the rhs.
struct ResidualHeader {
  uint32_t mask;
  uint32_t index;
};

template <class Dot>
struct BlockLayout {
  static constexpr int kParts = sizeof(typename Dot::Operand);
  static constexpr int kSteps = kParts * kBlockWords;
  static constexpr int kRuns = kSteps / Dot::kRunSteps;

  // A panel has its operands in the order of the steps. The lhs has them part by part, as they are decoded.
  static constexpr int get_lhs_word(int step) { return step % kParts * kBlockWords + step / kParts; }

  // An lhs block, in 32-bit words: the operands, the scale and the ResidualHeader.
  static constexpr int kScale = kSteps;
  static constexpr int kResiduals = kScale + 1;
  static constexpr int kLhsBytes = 4 * (kResiduals + 2 * Dot::kHasResiduals);

  // A panel block has these vectors for each vector of channels: the operands, the scales, and either the
  // ResidualHeader or the start of each run's sum.
  static constexpr int kStarts = kScale + Dot::kScales;
  static constexpr int kPanelResiduals = kStarts;
  static constexpr int kPanelVectors = kStarts + Dot::kHasResiduals + Dot::kHasUnsignedOperand * kRuns;
  static constexpr int kPanelBytes = Dot::kVectors * kPanelVectors * kBytes;
};

// A packed scale is a 9-bit exponent in float32's exponent and sign fields. The rhs's minus the lhs's,
// saturating at 0, is their product as a float32: one instruction, which needs no multiplier. The rhs's
// may have a mantissa, which passes through.
constexpr uint32_t kLhsNanScale = 0;
constexpr uint32_t kRhsNanScale = 511u << 23;
constexpr uint32_t kRhsMaxZeroScale = 32u << 23;  // a block scale or a tensor scale of 0 gives at most this
constexpr int kPackedScaleOffset = 192;

template <class Dot, Format F>
constexpr auto kLhsScales = [] {
  std::array<uint32_t, 256> scales{};
  for (uint32_t byte = 0; byte < kNanScale; ++byte)
    scales[byte] = (kPackedScaleOffset + kScaleBias + Dot::template kFractionBits<F> - byte) << 23;
  scales[kNanScale] = kLhsNanScale;
  return scales;
}();

// Packs scale bytes, one in each lane. pack_normal_scales is faster, for bytes from kMinNormalByte to under
// NaN.
template <class Dot, Format F, ScaleType = kFormats[F].scale_type>
struct RhsScalePacker {
  static constexpr uint8_t kMinNormalByte = 0;

  explicit RhsScalePacker(const ElementSpan&) {}

  QOPS_INLINE U32 pack_normal_scales(U32 bytes, int extra_bits = 0) const {
    return (bytes + (kPackedScaleOffset - Dot::template kFractionBits<F> - extra_bits)) << 23;
  }
  QOPS_INLINE U32 pack_scales(U32 bytes, int extra_bits = 0) const {
    return pack_normal_scales(bytes, extra_bits) | U32(bytes == kNanScale) << 23;
  }
  // For PackState::max_scale.
  int get_max_scale(int max_byte) const { return max_byte; }
};

// The packed scale includes the tensor scale, so that the accumulators have the range of the result.
template <class Dot, Format F>
struct RhsScalePacker<Dot, F, ScaleType::e4m3> {
  // With a smaller tensor scale, every product is 0 in float32.
  static constexpr int kMinExponent = -300;
  static constexpr ElementType kScaleType = kFormats[kE4m3];
  static constexpr uint8_t kMinNormalByte = 1 << kScaleType.mantissa_bits;

  int exponent;
  float significand;

  explicit RhsScalePacker(const ElementSpan& elements) {
    const double tensor_scale = std::max(elements.tensor_scale, power_of_two(kMinExponent));
    exponent = int(std::bit_cast<uint64_t>(tensor_scale) >> 52) - 1023;
    significand = tensor_scale * power_of_two(-exponent);
  }

  QOPS_INLINE U32 pack_values(F32 values, int values_exponent) const {
    const int offset = kPackedScaleOffset - Dot::template kFractionBits<F> + exponent + values_exponent;
    return U32(values * significand) + (uint32_t(offset) << 23);
  }
  QOPS_INLINE U32 pack_normal_scales(U32 bytes) const {
    return pack_values(F32(bytes << (23 - kScaleType.mantissa_bits)), kScaleBias - 1 + kScaleType.emin());
  }
  QOPS_INLINE U32 pack_scales(U32 bytes, int = 0) const {
    const U32 packed = pack_values(decode_magnitude<kE4m3>(bytes), 0) & U32(bytes != 0);
    return I32(bytes) < kFormats[F].get_nan_scale() ? packed : splat<U32>(kRhsNanScale);
  }
  int get_max_scale(int max_byte) const {
    if (max_byte >= kFormats[F].get_nan_scale()) return kNanScale;
    return std::clamp(kScaleBias + exponent + kScaleType.emax() + 2, 0, kNanScale);
  }
};

// total + sum * the product of two packed scales. Unless kFullRange, that product must be a finite float32,
// and `sum` finite or NaN. Where both forms apply, they give the same bits.
template <bool kFullRange, class V>
QOPS_INLINE F32 add_scaled(F32 total, V sum, U32 lhs_scale, U32 rhs_scale) {
  F32 value = __builtin_convertvector(sum, F32);
  U32 scale = U32(subtract_saturating(U16(rhs_scale), U16(lhs_scale)));
  if constexpr (kFullRange) {
    const U32 max_scale = splat<U32>(get_float_bits(0x1p127));
    const U32 excess = max(scale, max_scale) - max_scale;
    value *= F32(min(excess + get_float_bits(1), max_scale));
    scale = min(scale, max_scale);
    // An infinite sum stays infinite under a scale that has underflowed, but not under one that is 0.
    if constexpr (std::is_same_v<V, F32>) {
      const I32 stays_infinite = (U32(value) << 1 == 0xff000000) & (rhs_scale > kRhsMaxZeroScale);
      scale = stays_infinite ? max_scale : scale;
    }
    const I32 is_nan = (lhs_scale == kLhsNanScale) | (rhs_scale == kRhsNanScale);
    scale = is_nan ? U32(splat<F32>(NAN)) : scale;
  }
  return multiply_add(value, F32(scale), total);
}

// Detects the codes of NaN and infinity.
template <Format F>
struct NonFiniteDetector {
  U8 max_magnitudes{};

  QOPS_INLINE void update(U8 codes) {
    if constexpr (kFormats[F].has_nan()) max_magnitudes = max(max_magnitudes, codes & 0x7f);
  }
  QOPS_INLINE U8 get_mask() const { return U8(I8(max_magnitudes) > int8_t(kFormats[F].largest_code)); }
  QOPS_INLINE bool has_detected() const { return kFormats[F].has_nan() && is_any_true(get_mask()); }
};

// Such a format's NaN decodes as a number, so packing gives its block a NaN scale.
template <Format F>
constexpr bool kMovesNanToScale = kFormats[F].has_nan() && !kFormats[F].has_infinity;

}  // namespace
}  // namespace qops
