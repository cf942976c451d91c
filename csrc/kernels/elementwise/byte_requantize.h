// Requantization from 8 to 8 bits. With one set of parameters there are only 256 results, so the general
// kernel computes them, and the cheapest of three formulas that reproduces all of them is used.
#pragma once

#include "kernels/elementwise/stages.h"
#include "kernels/elementwise/tile_loop.h"

namespace qops {
namespace {

constexpr int kByteValues = 256;

// One row of the table of results: those whose input has the same high nibble.
using TableRow = uint8_t __attribute__((vector_size(16)));

QOPS_INLINE U8 get_high_nibbles(U8 bytes) { return U8(U16(bytes) >> 4) & 15; }

// A result is (input - zero point) * factor * multiplier / 2^15, rounded. Where ties make that differ from
// the general kernel, it is the product / 2^16, truncated, plus a bit from `corrections`.
struct LinearMapping {
  int factor;
  int multiplier;
  int in_zero;
  uint8_t corrections[2][16];  // for input byte q: bit (q >> 4) % 8 of corrections[q >> 7][q % 16]
};

template <class Out, bool kClamps, bool kCorrects>
struct LinearRequantize {
  RowCursor in;
  OutputStage<float> out;  // for the zero point and the range
  U8 in_offset;
  U8 in_zero;
  U8 factors;
  I16 multiplier;
  U8 corrections[2];

  QOPS_INLINE LinearRequantize(const AffineTile& tile, const LinearMapping& mapping)
      : in(tile.operands[kIn]),
        out(tile),
        in_offset(splat<U8>(tile.spec.in == DType::int8 ? kUnsignedOffset<int8_t> : 0)),
        in_zero(splat<U8>(mapping.in_zero) ^ in_offset),
        factors(U8(splat<U16>(uint8_t(-mapping.factor) << 8 | mapping.factor))),
        multiplier(splat<I16>(mapping.multiplier)),
        corrections{repeat_piece(mapping.corrections[0]), repeat_piece(mapping.corrections[1])} {}
  QOPS_INLINE void next_row() {
    in.next_row();
    out.out.next_row();
  }

  // 0xff where the bit is set.
  QOPS_INLINE U8 get_correction_mask(U8 bytes) const {
    static constexpr uint8_t kBits[] = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    const U8 bit = shuffle_bytes(repeat_piece(kBits), get_high_nibbles(bytes));
    return U8((lookup_by_sign_and_nibble(corrections[0], corrections[1], bytes) & bit) == bit);
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    const U8 bytes = access.template load_bytes<kBytes>(in.data + index, 0, 1);
    const I16 out_zero = narrow_to_int16(out.zero.uniform, out.zero.uniform);
    I16 halves[2];
    QOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const I16 centered = multiply_add_bytes<uint8_t>(bytes ^ in_offset, in_zero, factors, half);
      halves[half] =
          kCorrects ? multiply_high(centered, multiplier) : multiply_high_rounded(centered, multiplier);
    }
    Vec<Out> codes = add_and_narrow<Out>(halves, {out_zero, out_zero});
    if constexpr (kClamps) codes = out.clamp_to_range(codes);
    if constexpr (kCorrects) codes = Vec<Out>(U8(codes) - get_correction_mask(bytes));
    store_vectors(out.out.data, index, {codes}, access);
  }
};

// Splits `product` into factor * multiplier, with the least error among kLanes factors.
inline LinearMapping make_linear_mapping(float product, int in_zero) {
  I32 factors;
  for (int i = 0; i < kLanes; ++i) factors[i] = std::min<int>(product / INT16_MAX + 1 + i, INT8_MAX);
  const F32 real_factors = convert<float>(factors);
  const F32 multipliers = round_even(product / real_factors);
  const F32 differences = multipliers * real_factors - product;
  int best = 0;
  for (int i = 1; i < kLanes; ++i) {
    if (std::abs(differences[i]) < std::abs(differences[best])) best = i;
  }
  return {.factor = factors[best], .multiplier = int(multipliers[best]), .in_zero = in_zero};
}

// The results for all 256 input bytes, in the tile's first row's parameters.
struct ByteTable {
  alignas(kBytes) uint8_t values[kByteValues];

  QOPS_INLINE ByteTable(AffineTile tile, auto kernel) {
    std::iota(std::begin(values), std::end(values), 0);
    tile.rows = 1;
    tile.columns = sizeof values;
    tile.operands[kIn] = {.data = values, .varies = true};
    tile.operands[kOut] = tile.operands[kIn];
    kernel(tile);
  }
  QOPS_INLINE TableRow get_row(int row) const { return load<TableRow>(values + sizeof(TableRow) * row); }
};

// A result is row_bases[high nibble] + column_bases[low nibble], plus 1 if row_bits and column_bits have no
// common bit. That fits ratios such as 1/2 and 3/4, whose ties lie in alternate columns, unless they
// saturate.
struct NibbleMapping {
  uint8_t row_bases[16];
  uint8_t row_bits[16];
  uint8_t column_bases[16];
  uint8_t column_bits[16];

  // Returns whether the mapping is exact. `base_column` is 0 or 1, the first column without ties.
  QOPS_INLINE bool try_fit_table(const ByteTable& table, int base_column) {
    TableRow differences[16];
    TableRow minimum = ~TableRow{};
    for (int row = 0; row < 16; ++row) {
      row_bases[row] = table.values[16 * row + base_column] - 128;
      differences[row] = table.get_row(row) - row_bases[row];
      minimum = min(minimum, differences[row]);
    }
    // A column without ties has no bit, so it always adds 1.
    TableRow bits{};
    for (int column = 1 - base_column; column < 16; column += 2) bits[column] = 1 << column / 2;
    const TableRow max_excess = min(bits, TableRow{} + 1);
    TableRow mismatch_bits{};
    for (int row = 0; row < 16; ++row) {
      const TableRow excess = differences[row] - minimum;
      mismatch_bits |= excess & ~max_excess;
      // The bits are disjoint, so the multiplication merges them without a carry.
      const auto halves = std::bit_cast<std::array<uint64_t, 2>>(TableRow(excess == 0) & bits);
      row_bits[row] = (halves[0] | halves[1]) * 0x0101010101010101 >> 56;
    }
    store(column_bases, minimum + max_excess - 1);
    store(column_bits, bits);
    return std::bit_cast<unsigned __int128>(mismatch_bits) == 0;
  }
};

struct NibbleRequantize {
  RowCursor in;
  RowCursor out;
  U8 row_bases;
  U8 row_bits;
  U8 column_bases;
  U8 column_bits;

  QOPS_INLINE NibbleRequantize(const AffineTile& tile, const NibbleMapping& mapping)
      : in(tile.operands[kIn]),
        out(tile.operands[kOut]),
        row_bases(repeat_piece(mapping.row_bases)),
        row_bits(repeat_piece(mapping.row_bits)),
        column_bases(repeat_piece(mapping.column_bases)),
        column_bits(repeat_piece(mapping.column_bits)) {}
  QOPS_INLINE void next_row() {
    in.next_row();
    out.next_row();
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    const U8 bytes = access.template load_bytes<kBytes>(in.data + index, 0, 1);
    const U8 rows = get_high_nibbles(bytes);
    const U8 columns = bytes & 15;
    const U8 increment_mask = U8((shuffle_bytes(row_bits, rows) & shuffle_bytes(column_bits, columns)) == 0);
    const U8 codes = shuffle_bytes(row_bases, rows) + shuffle_bytes(column_bases, columns) - increment_mask;
    store_vectors(out.data, index, {codes}, access);
  }
};

// For a tile with one set of parameters. Returns false, having written nothing, if no mapping is exact.
template <class Out, bool kClamps>
bool try_byte_mapping(const AffineTile& tile, AffineKernel general_kernel, double ratio, int in_zero) {
  constexpr double kMaxRatio = 63;  // for a factor of int8 and a multiplier of int16
  if (!(ratio <= kMaxRatio)) return false;
  const ByteTable expected(tile, general_kernel);

  LinearMapping mapping = make_linear_mapping(ratio * 0x1p15, in_zero);
  const auto run_rounded = [&](const AffineTile& target) {
    run_formula<LinearRequantize<Out, kClamps, false>>(target, mapping);
  };
  if (std::memcmp(ByteTable(tile, run_rounded).values, expected.values, sizeof expected) == 0) {
    run_rounded(tile);
    return true;
  }

  if (NibbleMapping nibbles; nibbles.try_fit_table(expected, in_zero & 1)) {
    run_formula<NibbleRequantize>(tile, nibbles);
    return true;
  }

  mapping = make_linear_mapping(ratio * 0x1p16, in_zero);
  const auto run_corrected = [&](const AffineTile& target) {
    run_formula<LinearRequantize<Out, kClamps, true>>(target, mapping);
  };
  const ByteTable truncated(tile, run_corrected);
  TableRow corrections[2] = {};
  TableRow all_differences{};
  QOPS_UNROLL
  for (int row = 0; row < 16; ++row) {
    const TableRow differences = expected.get_row(row) - truncated.get_row(row);
    all_differences |= differences;
    corrections[row / 8] |= differences << row % 8;
  }
  if (std::bit_cast<unsigned __int128>(all_differences & 0xfe)) return false;
  std::memcpy(mapping.corrections, corrections, sizeof corrections);
  run_corrected(tile);
  return true;
}

// Runs a requantization through byte mappings where they apply. Formula::get_ratio approximates its slope.
template <class Formula>
void run_requantize(const AffineTile& tile) {
  const AffineKernel general_kernel = run_formula<Formula>;
  constexpr int64_t kMinMappingElements = 2048;  // to amortize the set-up
  const bool has_row_parameters = has_parameter_with(tile, &TileOperand::stride);
  AffineTile part = tile;
  part.rows = has_row_parameters ? 1 : tile.rows;
  if (!kHasByteArithmetic || part.rows * part.columns < kMinMappingElements || get_size(tile.spec.in) > 1 ||
      get_size(tile.spec.out) > 1 || !tile.operands[kIn].varies ||
      has_parameter_with(tile, &TileOperand::varies)) {
    return general_kernel(tile);
  }
  if constexpr (kHasByteArithmetic) {
    const bool clamps = needs_byte_clamp(tile.spec);
    const auto try_mapping =
        tile.spec.out == DType::int8
            ? (clamps ? try_byte_mapping<int8_t, true> : try_byte_mapping<int8_t, false>)
            : (clamps ? try_byte_mapping<uint8_t, true> : try_byte_mapping<uint8_t, false>);
    for (int64_t row = 0; row < tile.rows; row += part.rows) {
      const int in_zero = load<typename Formula::WorkingType>(part.operands[kInZero].data);
      if (!try_mapping(part, general_kernel, Formula::get_ratio(part), in_zero)) general_kernel(part);
      for (TileOperand& operand : part.operands) operand.data += operand.stride;
    }
  }
}

}  // namespace
}  // namespace qops
