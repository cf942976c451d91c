// The epilogues, which turn a tile of accumulators into results. AffineKernels states their formulas.
#pragma once

#include "kernels/elementwise/stages.h"
#include "kernels/elementwise/tile_loop.h"

namespace qops {
namespace {

template <DType kOutDType>
struct AddBias {
  RowCursor in;
  ParameterStage<float> bias;
  RowCursor out;

  QOPS_INLINE AddBias(const AffineTile& tile)
      : in(tile.operands[kIn]), bias(tile.operands[kFloatBias]), out(tile.operands[kOut]) {}
  QOPS_INLINE void next_row() {
    in.next_row();
    bias.next_row();
    out.next_row();
  }
  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    // A row of accumulators can be read to a whole step.
    Step<F32> values;
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) values.v[v] = load<F32>(in.data + index * sizeof(float) + v * kBytes);
    bias.apply<Apply::add>(values, index);
    store_floats(kOutDType, out.data, index, values, access);
  }
};

inline void run_add_bias(const AffineTile& tile) {
  if (tile.spec.out == DType::float32) return run_formula<AddBias<DType::float32>>(tile);
  if (tile.spec.out == DType::bfloat16) return run_formula<AddBias<DType::bfloat16>>(tile);
  run_formula<AddBias<DType::float16>>(tile);
}

// A stage for an operand that may have no data.
template <class Work>
struct OptionalStage : ParameterStage<Work> {
  bool is_present;

  QOPS_INLINE OptionalStage(const TileOperand& operand)
      : ParameterStage<Work>(operand.data ? operand : make_zero_operand()), is_present(operand.data) {}
};

template <class Work>
struct ScaleAccumulators {
  RowCursor in;
  ParameterStage<int32_t> integer_bias;
  ParameterStage<Work> scale;
  OptionalStage<Work> row_scale;
  OptionalStage<Work> float_bias;
  OutputStage<Work> out;

  QOPS_INLINE ScaleAccumulators(const AffineTile& tile)
      : in(tile.operands[kIn]),
        integer_bias(tile.operands[kIntegerBias]),
        scale(tile.operands[kInScale]),
        row_scale(tile.operands[kRowScale]),
        float_bias(tile.operands[kFloatBias]),
        out(tile) {}
  QOPS_INLINE void next_row() {
    in.next_row();
    if (row_scale.is_present) row_scale.next_row();
    out.out.next_row();
  }

  QOPS_INLINE Lanes<Work> add_and_convert(I32 sum, I32 bias) const {
    if (out.bounded) return convert<Work>(sum + bias);
    // The 33-bit sum, in two parts that convert exactly, so that it is rounded once.
    return convert<Work>((sum >> 12) + (bias >> 12)) * broadcast(Work(4096)) +
           convert<Work>((sum & 4095) + (bias & 4095));
  }

  template <class Access>
  QOPS_INLINE void store_values(const Step<Lanes<Work>>& values, int64_t index, Access access) const {
    const auto& [a, b, c, d] = values.v;
    if (out.dtype == DType::float64)
      return store_floats(out.dtype, out.out.data, index,
                          Step<Doubles>{to_doubles(a), to_doubles(b), to_doubles(c), to_doubles(d)}, access);
    store_floats(out.dtype, out.out.data, index,
                 Step<F32>{to_floats(a), to_floats(b), to_floats(c), to_floats(d)}, access);
  }

  template <class Access>
  QOPS_INLINE void step(int64_t index, Access access) const {
    const Step<I32> biases = integer_bias.load_step(index);
    const Step<Lanes<Work>> scales = scale.load_step(index);
    Step<Lanes<Work>> values;
    QOPS_UNROLL
    for (int v = 0; v < 4; ++v) {
      const I32 sum = load<I32>(in.data + index * sizeof(int32_t) + v * kBytes);
      const Lanes<Work> ratio =
          row_scale.is_present ? row_scale.uniform * scales.v[v] / out.scale.uniform : scales.v[v];
      values.v[v] = add_and_convert(sum, biases.v[v]) * ratio;
    }
    if (float_bias.is_present) float_bias.template apply<Apply::add>(values, index);
    if (is_float(out.dtype)) return store_values(values, index, access);
    out.round_and_store(values, index, access);
  }
};

// For a static 8-bit model, which has one kind of bias. The options are constants, and a step's parameters
// stay in registers for all rows.
template <DType kOutDType, bool kHasFloatBias>
QOPS_NOINLINE void run_scale_to_bytes(const AffineTile& tile) {
  ScaleAccumulators<float> formula(tile);
  formula.out.dtype = kOutDType;
  formula.out.rounding = Rounding::half_even;
  formula.out.bounded = true;
  formula.out.zero.varies = false;
  const int64_t columns = tile.columns;
  // Rows shorter than a step are overwritten in ascending order, as in for_each_step.
  const int64_t full_rows = columns < kStep ? std::max<int64_t>(0, count_overrunning_rows(tile)) : tile.rows;
  for (int64_t next = 0; next < columns; next += kStep) {
    const int64_t index = std::max<int64_t>(0, std::min(next, columns - kStep));
    const Step<F32> scales = formula.scale.load_step(index);
    const auto biases =
        std::get<kHasFloatBias>(std::pair{formula.integer_bias, formula.float_bias}).load_step(index);
    RowCursor in = formula.in;
    OutputStage<float> out = formula.out;
    const auto store_row = [&](auto access) __attribute__((always_inline)) {
      Step<F32> values;
      QOPS_UNROLL
      for (int v = 0; v < 4; ++v) {
        const I32 sum = load<I32>(in.data + index * sizeof(int32_t) + v * kBytes);
        if constexpr (kHasFloatBias) {
          values.v[v] = convert<float>(sum) * scales.v[v] + biases.v[v];
        } else {
          values.v[v] = convert<float>(sum + biases.v[v]) * scales.v[v];
        }
      }
      out.round_and_store(values, index, access);
      in.next_row();
      out.out.next_row();
    };
    for (int64_t row = 0; row < full_rows; ++row) store_row(FullAccess{});
    for (int64_t row = full_rows; row < tile.rows; ++row) store_row(MaskedAccess{int(columns)});
  }
}

inline void run_scale_accumulators(const AffineTile& tile) {
  const AffineSpec& spec = tile.spec;
  const bool has_float_bias = tile.operands[kFloatBias].data;
  if (spec.bounded && spec.rounding == Rounding::half_even && !tile.operands[kRowScale].data) {
    if (spec.out == DType::int8)
      return has_float_bias ? run_scale_to_bytes<DType::int8, true>(tile)
                            : run_scale_to_bytes<DType::int8, false>(tile);
    if (spec.out == DType::uint8)
      return has_float_bias ? run_scale_to_bytes<DType::uint8, true>(tile)
                            : run_scale_to_bytes<DType::uint8, false>(tile);
  }
  run_formula<ScaleAccumulators<float>>(tile);
}

}  // namespace
}  // namespace qops
