// Maps each byte through a table of 256 bytes.
#pragma once

#include "kernels/elementwise/stages.h"
#include "kernels/elementwise/tile_loop.h"

namespace qops {
namespace {

struct LookupTable {
  RowCursor in;
  RowCursor out;
  const uint8_t* table;

  QOPS_INLINE LookupTable(const AffineTile& tile, const uint8_t* table)
      : in(tile.operands[kIn]), out(tile.operands[kOut]), table(table) {}
  QOPS_INLINE void next_row() {
    in.next_row();
    out.next_row();
  }

  // A tree of selections by index bits 4 to 6, over shuffles by the other bits.
  template <int kBit>
  QOPS_INLINE U8 look_up(const uint8_t* entries, U8 indices) const {
    if constexpr (!kHasByteArithmetic) {
      for (int i = 0; i < kBytes; ++i) indices[i] = entries[indices[i]];
      return indices;
    } else if constexpr (kBit < 4) {
      return lookup_by_sign_and_nibble(repeat_piece(entries), repeat_piece(entries + 128), indices);
    } else {
      const U8 low = look_up<kBit - 1>(entries, indices);
      const U8 high = look_up<kBit - 1>(entries + (1 << kBit), indices);
      return I8(U16(indices) << (7 - kBit)) < 0 ? high : low;
    }
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    const U8 indices =
        in.varies ? access.template load_bytes<kBytes>(in.data + index, 0, 1) : splat<U8>(*in.data);
    access.store_bytes(out.data + index, 0, 1, look_up<6>(table, indices));
  }
};

inline void run_lookup_table(const AffineTile& tile, const uint8_t* table) {
  run_formula<LookupTable>(tile, table);
}

}  // namespace
}  // namespace qops
