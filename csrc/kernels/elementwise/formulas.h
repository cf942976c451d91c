// The formulas of the affine operators, as stated at AffineKernels in affine_kernels.h.
#pragma once

#include "kernels/elementwise/stages.h"

namespace qops {
namespace {

template <class Work, Apply kScaleOperation = Apply::multiply>
struct Quantize {
  RowCursor in;
  DType dtype;
  OutputStage<Work> out;

  QOPS_INLINE Quantize(const AffineTile& tile) : in(tile.operands[kIn]), dtype(tile.spec.in), out(tile) {
    out.rounding = Rounding::half_even;
    out.bounded = false;
  }
  QOPS_INLINE void next_row() {
    in.next_row();
    out.next_row();
  }
  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    Step<Lanes<Work>> values = load_in_working_type<Work>(dtype, in.data, index, access);
    out.scale.template apply<kScaleOperation>(values, index);
    out.round_and_store(values, index, access);
  }
};

template <class Work>
struct Dequantize {
  InputStage<Work> in;
  RowCursor out;
  DType dtype;

  QOPS_INLINE Dequantize(const AffineTile& tile) : in(tile), out(tile.operands[kOut]), dtype(tile.spec.out) {}
  QOPS_INLINE void next_row() {
    in.next_row();
    out.next_row();
  }
  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    store_floats(dtype, out.data, index, in.dequantize_values(index, access), access);
  }
};

template <class Work>
struct Requantize {
  using WorkingType = Work;

  InputStage<Work> in;
  OutputStage<Work> out;

  QOPS_INLINE Requantize(const AffineTile& tile) : in(tile), out(tile) {}
  static double get_ratio(const AffineTile& tile) {
    return double(load<Work>(tile.operands[kInScale].data)) * load<Work>(tile.operands[kOutScale].data);
  }
  QOPS_INLINE void next_row() {
    in.next_row();
    out.next_row();
  }
  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    out.quantize_values(in.dequantize_values(index, access), index, access);
  }
};

template <class Work>
struct Add {
  InputStage<Work> a;
  InputStage<Work> b;
  OutputStage<Work> out;

  QOPS_INLINE Add(const AffineTile& tile) : a(tile), b(tile, kOther, kOtherZero, kOtherScale), out(tile) {
    out.rounding = Rounding::half_even;
    a.zero.varies = false;
    a.scale.varies = false;
    b.zero.varies = false;
    b.scale.varies = false;
    out.zero.varies = false;
    out.scale.varies = false;
  }
  QOPS_INLINE void next_row() {
    a.codes.next_row();
    b.codes.next_row();
    out.out.next_row();
  }
  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    Step<Lanes<Work>> sums = a.dequantize_values(index, access);
    const Step<Lanes<Work>> other = b.dequantize_values(index, access);
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) sums.v[v] = sums.v[v] + other.v[v];
    out.quantize_values(sums, index, access);
  }
};

// Integer arithmetic in doubles. The centered input and multiplier / 2^shift are exact, and a fused
// multiply-add rounds their 64-bit product only once: to the nearest even integer if the addend is
// kIntegerShift, and otherwise downward, which keeps the floor that the following addition takes.
template <Rounding kRounding>
struct Rescale : Requantize<double> {
  QOPS_INLINE Rescale(const AffineTile& tile) : Requantize(tile) {}
  static double get_ratio(const AffineTile& tile) { return load<double>(tile.operands[kInScale].data); }

  static QOPS_INLINE Doubles round_product(Doubles x, Doubles scale, Doubles rounding_offset) {
    const Doubles half = broadcast(0.5);
    const Doubles shift = broadcast(kIntegerShift);
    if (kRounding == Rounding::half_even) return fused_multiply_add(x, scale, shift);
    if (kRounding == Rounding::half_up) return fused_multiply_add(x, scale, half) + shift;
    if (kRounding == Rounding::twice)
      return fused_multiply_add(x, scale, half + flip_sign(rounding_offset, x)) + shift;
    const Doubles magnitude = fused_multiply_add(flip_sign(x, x), scale, half) + shift - shift;
    return flip_sign(magnitude, x) + shift;
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    Step<Doubles> values = in.load_centered(index, access);
    if (in.scale.varies || out.scale.varies) {
      const Step<Doubles> scales = in.scale.load_step(index);
      const Step<Doubles> rounding_offsets = out.scale.load_step(index);
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v)
        values.v[v] = round_product(values.v[v], scales.v[v], rounding_offsets.v[v]);
    } else {
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v)
        values.v[v] = round_product(values.v[v], in.scale.uniform, out.scale.uniform);
    }
    out.store_shifted(values, index, access);
  }
};

}  // namespace
}  // namespace qops
