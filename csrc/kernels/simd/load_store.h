// Moves elements of any dtype between memory and registers, a step of four vectors at a time. Four vectors
// narrow to one of bytes, and make a run-time switch on the dtype cheap enough that kernels need no copy for
// each dtype.
#pragma once

#include "kernels/simd/simd.h"

namespace qops {
namespace {

constexpr int kStep = 4 * kLanes;

template <class V>
struct Step {
  V v[4];
};

// How many elements of a step exist in memory.
struct FullAccess {
  int prefetch_bytes = 2048;  // the hardware's own prefetcher stops at each page

  template <int N>
  QOPS_INLINE U8 load_bytes(const uint8_t* from, int offset, int /*element_size*/) const {
    if (offset % 64 == 0) __builtin_prefetch(from + offset + prefetch_bytes);
    return load_low<N>(from + offset);
  }
  QOPS_INLINE void store_bytes(uint8_t* to, int offset, int /*element_size*/, U8 value) const {
    if (offset % 64 == 0) __builtin_prefetch(to + offset + prefetch_bytes, 1);
    store(to + offset, value);
  }
};

struct MaskedAccess {
  int count;

  template <int N>
  QOPS_INLINE U8 load_bytes(const uint8_t* from, int offset, int element_size) const {
    return load_partial<N>(from + offset, std::clamp(count * element_size - offset, 0, N));
  }
  QOPS_INLINE void store_bytes(uint8_t* to, int offset, int element_size, U8 value) const {
    store_partial(to + offset, value, std::clamp(count * element_size - offset, 0, int(kBytes)));
  }
};

// The elements of vector `v` of the step that starts at element `index`, still in their own type.
template <class T, class Access>
QOPS_INLINE U8 load_raw(const uint8_t* array, int64_t index, int v, Access access) {
  constexpr int kSize = sizeof(T) * kLanes;
  return access.template load_bytes<kSize>(array + index * sizeof(T), v * kSize, sizeof(T));
}

template <class T, class Access>
QOPS_INLINE Step<I32> load_widened(const uint8_t* array, int64_t index, Access access) {
  Step<I32> step;
  QOPS_UNROLL
  for (int v = 0; v < 4; ++v) {
    using Wide = std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>;
    step.v[v] = I32(widen<Wide, T>(load_raw<T>(array, index, v, access)));
  }
  return step;
}

template <class Access>
QOPS_INLINE Step<I32> load_integers(DType dtype, const uint8_t* array, int64_t index, Access access) {
  if (dtype == DType::int8) return load_widened<int8_t>(array, index, access);
  if (dtype == DType::uint8) return load_widened<uint8_t>(array, index, access);
  if (dtype == DType::int32) return load_widened<int32_t>(array, index, access);
  return load_widened<int16_t>(array, index, access);
}

QOPS_INLINE Step<I32> repeat_integer(DType dtype, const uint8_t* element) {
  const I32 value = splat<I32>(dtype == DType::int8    ? int8_t(*element)
                               : dtype == DType::uint8 ? *element
                               : dtype == DType::int16 ? load<int16_t>(element)
                                                       : load<int32_t>(element));
  return {value, value, value, value};
}

// One vector of float32, bfloat16 or float16.
template <class Access>
QOPS_INLINE F32 load_floats(DType dtype, const uint8_t* array, int64_t index, int v, Access access) {
  if (dtype == DType::float32) return F32(load_raw<float>(array, index, v, access));
  const U8 raw = load_raw<uint16_t>(array, index, v, access);
  return dtype == DType::bfloat16 ? F32(widen<uint32_t, uint16_t>(raw) << 16) : from_halves(raw);
}

// Stores `vectors`, which together hold one step, at element `index`.
template <class V, int N, class Access>
QOPS_INLINE void store_vectors(uint8_t* array, int64_t index, const V (&vectors)[N], Access access) {
  QOPS_UNROLL
  for (int v = 0; v < N; ++v) access.store_bytes(array + index * N, v * kBytes, N, U8(vectors[v]));
}

template <class V>
QOPS_INLINE V clamp(V value, V low, V high) {
  return min(max(value, low), high);
}

// Adding this to a byte, or flipping this bit, makes the byte unsigned.
template <class Byte>
constexpr uint8_t kUnsignedOffset = std::is_signed_v<Byte> ? 128 : 0;

template <class Byte>
QOPS_INLINE Vec<Byte> narrow_to_bytes(I16 low, I16 high) {
  return Vec<Byte>(std::is_signed_v<Byte> ? narrow_to_int8(low, high) : narrow_to_uint8(low, high));
}

QOPS_INLINE U8 narrow_step_to_int8(const Step<I32>& step) {
  return restore_order(
      narrow_to_int8(narrow_to_int16(step.v[0], step.v[1]), narrow_to_int16(step.v[2], step.v[3])));
}
QOPS_INLINE U8 narrow_step_to_uint8(const Step<I32>& step) {
  return restore_order(
      narrow_to_uint8(narrow_to_int16(step.v[0], step.v[1]), narrow_to_int16(step.v[2], step.v[3])));
}

// NaNs must have an empty payload, or rounding could carry out of it.
QOPS_INLINE I32 to_bfloat16(F32 value) {
  const U32 bits = U32(value);
  return I32(bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Access>
QOPS_INLINE void store_floats(DType dtype, uint8_t* array, int64_t index, const Step<F32>& step,
                              Access access) {
  const auto& [a, b, c, d] = step.v;
  if (dtype == DType::float32) {
    store_vectors(array, index, step.v, access);
  } else if (dtype == DType::bfloat16) {
    const I16 halves[] = {restore_order(narrow_to_int16(to_bfloat16(a), to_bfloat16(b))),
                          restore_order(narrow_to_int16(to_bfloat16(c), to_bfloat16(d)))};
    store_vectors(array, index, halves, access);
  } else {
    const U16 halves[] = {to_halves(a, b), to_halves(c, d)};
    store_vectors(array, index, halves, access);
  }
}

}  // namespace
}  // namespace qops
