// The casts to and from block-scaled formats.
#pragma once

#include "kernels/formats/cast_kernels.h"
#include "kernels/formats/elements.h"
#include "kernels/formats/float_gather.h"

namespace qops {
namespace {

template <int kBlockSize>
constexpr int kBlockVectors = kBlockSize / kLanes;

// Added to the bits of a block's largest magnitude, this carries into the exponent when the rule increments
// it.
constexpr uint32_t get_rounding_carry(const BlockFormat& format, ScaleRule rule) {
  constexpr uint32_t kFraction = (1 << 23) - 1;
  const uint32_t half_step = 1 << (22 - format.mantissa_bits);
  const uint32_t above_largest = kFraction - (get_float_bits(format.largest()) & kFraction);
  switch (rule) {
    case ScaleRule::tosa:  // a tie rounds past the largest element only if its code is odd
      return above_largest - half_step + format.largest_code % 2;
    case ScaleRule::even:
      return half_step;
    case ScaleRule::rceil:
      return above_largest;
    case ScaleRule::ceil:
      return kFraction;
    default:
      return 0;
  }
}

// kLanes blocks, so that their scales fill a vector.
template <int kBlockSize>
struct BlockGroup {
  const uint8_t* values;  // consecutive float32 values: the input itself, or else `copy`
  F32 copy[kLanes * kBlockVectors<kBlockSize>];
  I32 scales;
  float factors[kLanes];  // 1 / scale
};

template <int kBlockSize>
QOPS_INLINE void copy_consecutive(BlockGroup<kBlockSize>& group, DType dtype, const uint8_t* values,
                                  int count) {
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) {
    QOPS_UNROLL
    for (int v = 0; v < kBlockVectors<kBlockSize>; ++v)
      group.copy[i * kBlockVectors<kBlockSize> + v] =
          load_floats(dtype, values, i * kBlockSize, v, FullAccess{});
  }
  std::fill(group.copy + count * kBlockVectors<kBlockSize>, std::end(group.copy), F32{});
}

template <int kBlockSize, class Access>
QOPS_INLINE void copy_transposed(BlockGroup<kBlockSize>& group, const Encoding params, int64_t first,
                                 Access access) {
  for (int v = 0; v < kBlockVectors<kBlockSize>; ++v) {
    U32 rows[kLanes];
    load_transposed(rows, params.dtype, params.values, first + v * kLanes * params.element_stride,
                    params.element_stride, access);
    QOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) group.copy[i * kBlockVectors<kBlockSize> + v] = F32(rows[i]);
  }
}

// Loads the blocks from `first` on, and returns the bits of their largest magnitudes. NaN is the largest.
template <int kBlockSize>
QOPS_NOINLINE I32 load_group(BlockGroup<kBlockSize>& group, const Encoding& params, int64_t first,
                             int count) {
  group.values = reinterpret_cast<const uint8_t*>(group.copy);
  if (params.element_stride == 1) {
    const uint8_t* values = params.values + first * kBlockSize * get_size(params.dtype);
    if (params.dtype == DType::float32 && count == kLanes) {
      group.values = values;
    } else if (params.dtype == DType::bfloat16 && count == kLanes) {
      copy_consecutive(group, DType::bfloat16, values, kLanes);  // with constants, to drop the branches
    } else {
      copy_consecutive(group, params.dtype, values, count);
    }
  } else if (count == kLanes) {
    copy_transposed(group, params, first, kTransposedAccess);
  } else {
    copy_transposed(group, params, first, MaskedAccess{count});
  }
  U32 largest[kLanes] = {};
  QOPS_UNROLL
  for (int i = 0; i < kLanes * kBlockVectors<kBlockSize>; ++i) {
    largest[i / kBlockVectors<kBlockSize>] =
        max(largest[i / kBlockVectors<kBlockSize>], load<U32>(group.values + i * kBytes) & 0x7fffffff);
  }
  return I32(reduce_each(largest, [](U32 a, U32 b) { return max(a, b); }));
}

// The scale bytes of finite blocks, and what their elements are multiplied by.
struct BlockScales {
  I32 bytes;
  F32 factors;
};

template <Format F>
QOPS_INLINE BlockScales compute_e8m0_scales(I32 largest, uint32_t carry) {
  // Doubling a denormal's bits shifts out its leading one, as if exponent field 0 were an ordinary binade.
  const I32 normalized = largest < 1 << 23 ? max(I32(U32(largest) * 2 - (1 << 23)), I32{}) : largest;
  const I32 exponents =
      clamp(I32((U32(normalized) + carry) >> 23) - kFormats[F].emax(), I32{}, splat<I32>(254));
  return {.bytes = exponents,
          .factors = F32(max((254 - exponents) << 23, splat<I32>(get_float_bits(0x1p-127))))};
}

// The order of the divisions is torchao's, whose bytes this reproduces.
template <Format F>
QOPS_INLINE BlockScales compute_e4m3_scales(I32 largest, float tensor_scale) {
  constexpr ElementType kScaleType = kFormats[kE4m3];
  constexpr int kShift = 23 - kScaleType.mantissa_bits;
  constexpr int32_t kMinScale = get_float_bits(power_of_two(kScaleType.emin()));
  constexpr int32_t kMaxScale = get_float_bits(kScaleType.largest());
  constexpr float kLargestElement = kFormats[F].largest();
  const I32 bits =
      clamp(I32(F32(largest) / kLargestElement / tensor_scale), splat<I32>(kMinScale), splat<I32>(kMaxScale));
  const I32 rounded = (bits + ((1 << (kShift - 1)) - 1) + (bits >> kShift & 1)) >> kShift;
  return {.bytes = rounded - ((kMinScale - (1 << 23)) >> kShift),
          .factors = (1 / tensor_scale) / F32(rounded << kShift)};
}

template <Format F>
QOPS_INLINE void encode_group(const BlockGroup<kFormats[F].block_size>& group, const Encoding& params,
                              int64_t first, int count) {
  constexpr int kSize = kFormats[F].block_bytes();
  constexpr uint8_t kNan = kFormats[F].get_nan_scale();
  constexpr int kVectors = kLanes * kFormats[F].block_size / kBytes;
  U8 codes[kVectors];
  for (uint64_t i = 0; i < kVectors; ++i) {
    Step<F32> step;
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) {
      // The next group has been read already, so this prefetches the one after it.
      const FullAccess access{.prefetch_bytes = std::max<int>(2048, 2 * sizeof group.copy)};
      const F32 values = load_floats(DType::float32, group.values, i * kStep, v, access);
      step.v[v] = values * group.factors[(4 * i + v) / kBlockVectors<kFormats[F].block_size>];
    }
    codes[i] = encode<F>(step);
  }
  if constexpr (kFormats[F].storage_bits() == 4) {
    QOPS_UNROLL
    for (int i = 0; i < kVectors / 2; ++i) {
      const U16 a = U16(codes[2 * i]);
      const U16 b = U16(codes[2 * i + 1]);
      codes[i] = U8(restore_order(I16(narrow_to_uint8(I16((a | a >> 4) & 0xff), I16((b | b >> 4) & 0xff)))));
    }
  }
  if (params.block_stride == 1 && count == kLanes) {
    const U8 scales = narrow_step_to_uint8({group.scales});
    std::memcpy(params.scale + first, &scales, kLanes);
    QOPS_UNROLL
    for (int i = 0; i < kLanes * kSize / kBytes; ++i)
      FullAccess{}.store_bytes(params.data + first * kSize, i * kBytes, 1, codes[i]);
    if (__builtin_expect(!is_any_true(U8(scales == kNan)), true)) return;
  }
  for (int i = 0; i < count; ++i) {
    const int64_t block = (first + i) * params.block_stride;
    params.scale[block] = group.scales[i];
    std::memcpy(params.data + block * kSize, reinterpret_cast<uint8_t*>(codes) + i * kSize, kSize);
    if (__builtin_expect(group.scales[i] == kNan, false)) std::memset(params.data + block * kSize, 0, kSize);
  }
}

// Each group's scales are chosen an iteration ahead, so that their long chain of steps overlaps other work.
template <Format F>
void encode_blocks(const Encoding& shared_params) {
  const Encoding params = shared_params;
  QOPS_DCHECK(params.element_stride > 0 && params.block_stride > 0);
  const uint32_t carry = get_rounding_carry(kFormats[F], params.rule);
  const float tensor_scale = std::max(params.tensor_scale, kMinTensorScale);
  BlockGroup<kFormats[F].block_size> groups[2];
  for (int64_t next = 0; next < params.count + kLanes; next += kLanes) {
    const int current = next / kLanes % 2;
    if (next < params.count) {
      auto& group = groups[current];
      const I32 largest = load_group(group, params, next, std::min<int64_t>(kLanes, params.count - next));
      const BlockScales scales = kFormats[F].has_tensor_scale()
                                     ? compute_e4m3_scales<F>(largest, tensor_scale)
                                     : compute_e8m0_scales<F>(largest, carry);
      group.scales = largest < 0x7f800000 ? scales.bytes : splat<I32>(kFormats[F].get_nan_scale());
      store(group.factors, scales.factors);
    }
    const int64_t first = next - kLanes;
    if (first >= 0)
      encode_group<F>(groups[current ^ 1], params, first, std::min<int64_t>(kLanes, params.count - first));
  }
}

// A scale as two normal factors: 2^-127 alone is a denormal, which is slow on some CPUs.
struct ScaleFactors {
  float first;
  float second;
};
using ScaleTable = std::array<ScaleFactors, 256>;
constexpr ScaleTable kE8m0Factors = [] {
  ScaleTable factors{};
  for (int byte = 0; byte < kNanScale; ++byte) {
    factors[byte] = {byte ? 1.0f : 0.5f, float(power_of_two(std::max(byte, 1) - kScaleBias))};
  }
  factors[kNanScale] = {NAN, NAN};
  return factors;
}();

inline ScaleTable compute_e4m3_factors(double tensor_scale) {
  static constexpr auto kValues = [] {
    std::array<double, 256> values{};
    for (int byte = 0; byte < 256; ++byte) values[byte] = kFormats[kE4m3].value(std::min(byte, 0x7f));
    return values;
  }();
  ScaleTable factors;
  for (int byte = 0; byte < 256; ++byte)
    factors[byte] = {.first = 1, .second = float(kValues[byte] * tensor_scale)};
  return factors;
}

template <Format F, class Access>
QOPS_INLINE void decode_step(const Decoding& params, const ScaleTable& factors, int64_t index, int vectors,
                             Access access) {
  constexpr int kSize = kStoredBytes<F, uint32_t>;
  Step<F32> step{};
  QOPS_UNROLL
  for (int v = 0; v < 4; ++v) {
    if (v >= vectors) break;
    const uint64_t vector = uint64_t(index) / kLanes + v;
    const ScaleFactors& scale = factors[params.scale[vector / kBlockVectors<kFormats[F].block_size>]];
    step.v[v] = decode<F>(load_low<kSize>(params.data + vector * kSize)) * scale.first * scale.second;
  }
  store_floats(params.dtype, params.values, index, step, access);
}

// With an e8m0 scale, the float32 product is exact unless it overflows, so narrowing it is the only rounding.
template <Format F>
void decode_blocks(const Decoding& shared_params) {
  const Decoding params = shared_params;
  const auto decode_with = [&](const ScaleTable& factors) {
    const int64_t size = params.count * kFormats[F].block_size;
    int64_t index = 0;
    for (; index + kStep <= size; index += kStep) decode_step<F>(params, factors, index, 4, FullAccess{});
    if constexpr (kStep > kFormats[F].block_size) {
      const int remainder = size - index;
      if (remainder) decode_step<F>(params, factors, index, remainder / kLanes, MaskedAccess{remainder});
    }
  };
  if constexpr (kFormats[F].has_tensor_scale()) {
    decode_with(compute_e4m3_factors(params.tensor_scale));
  } else {
    decode_with(kE8m0Factors);
  }
}

template <Format... F>
constexpr CastKernels make_cast_kernels(std::integer_sequence<Format, F...>) {
  return {.gather_floats = gather_floats, .encode = {encode_blocks<F>...}, .decode = {decode_blocks<F>...}};
}
constexpr CastKernels kCastKernels = make_cast_kernels(std::make_integer_sequence<Format, kFormatCount>{});

}  // namespace
}  // namespace qops
