// Partial loads and stores for instruction sets that have no byte masks.
#pragma once

#include "kernels/simd/vector.h"

namespace qops {
namespace {

template <int N>
QOPS_INLINE U8 load_partial(const void* from, int bytes) {
  if (bytes == N) return load_low<N>(from);
  U8 value{};
  if (bytes) std::memcpy(&value, from, bytes);
  return value;
}

QOPS_INLINE void store_partial(void* to, U8 value, int bytes) {
  if (bytes == kBytes) return store(to, value);
  const U8 copy = value;  // so that `value` itself need not live in memory
  if (bytes) std::memcpy(to, &copy, bytes);
}

}  // namespace
}  // namespace qops
