// Runs a formula over a tile. A formula has step(index, access) and next_row().
#pragma once

#include "kernels/elementwise/affine_kernels.h"
#include "kernels/simd/load_store.h"

namespace qops {
namespace {

// The number of rows shorter than a step that can be processed with a full step. The excess is written into
// the following rows, which then overwrite it.
inline int64_t count_overrunning_rows(const AffineTile& tile) {
  const int64_t columns = tile.columns;
  if (columns >= kStep || tile.rows == 1 || tile.operands[kOut].stride != columns * get_size(tile.spec.out))
    return 0;
  for (const Slot slot : {kIn, kOther}) {
    const TileOperand& in = tile.operands[slot];
    if (in.varies && in.stride < columns * get_size(tile.spec.in)) return 0;
  }
  return tile.rows - (kStep - 1) / columns;
}

template <class Formula>
QOPS_INLINE void for_each_step(const AffineTile& tile, Formula formula) {
  const int64_t columns = tile.columns;
  const int64_t rows = tile.rows;
  QOPS_DCHECK(rows > 0 && columns > 0 && tile.spec.quant_min <= tile.spec.quant_max);
  const uint8_t* out = tile.operands[kOut].data;
  // A masked step is slow. Unless the result overwrites an input, some elements are computed twice instead.
  const bool in_place = out == tile.operands[kIn].data || out == tile.operands[kOther].data;
  const int64_t overrunning_rows = in_place ? 0 : count_overrunning_rows(tile);
  const int64_t remainder = columns > kStep && !in_place ? 0 : columns % kStep;
  for (int64_t row = 0;; formula.next_row()) {
    const int64_t last = row < overrunning_rows ? 0 : columns - remainder - kStep;
    for (int64_t index = 0; last >= 0; index = last) {
      do {
        // Hides the index, or the compiler would set up a pointer for each dtype's branch in each row.
        asm("" : "+r"(index));
        formula.step(index, FullAccess{});
      } while ((index += kStep) <= last);
      if (index == last + kStep) break;
    }
    if (__builtin_expect(remainder && row >= overrunning_rows, false))
      formula.step(columns - remainder, MaskedAccess{int(remainder)});
    if (++row == rows) break;
  }
}

template <class Formula, class... Arguments>
QOPS_NOINLINE void run_formula(const AffineTile& tile, const Arguments&... arguments) {
  for_each_step(tile, Formula(tile, arguments...));
}

// Whether `varies` or `stride` is set in any parameter.
inline bool has_parameter_with(const AffineTile& tile, auto member) {
  for (int slot = kFirstParameter; slot < kSlots; ++slot) {
    if (tile.operands[slot].*member) return true;
  }
  return false;
}

// Whether quant_min and quant_max are narrower than an 8-bit result's range.
inline bool needs_byte_clamp(const AffineSpec& spec) { return spec.quant_max - spec.quant_min < UINT8_MAX; }

}  // namespace
}  // namespace qops
