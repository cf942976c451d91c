// The table of affine kernels, and their specializations for common dtypes.
#pragma once

#include "kernels/elementwise/byte_add.h"
#include "kernels/elementwise/byte_requantize.h"
#include "kernels/elementwise/gather.h"
#include "kernels/elementwise/lookup_table.h"
#include "kernels/elementwise/parameters.h"
#include "kernels/elementwise/runtime_formulas.h"
#include "kernels/elementwise/tile_loop.h"
#include "kernels/gemm/epilogue.h"

namespace qops {
namespace {

// Instantiates a formula with the dtypes and the rounding as constants, which removes their branches.
template <class Formula, DType kInDType, DType kOutDType, bool kParametersVary>
QOPS_NOINLINE void run_specialized(const AffineTile& original) {
  AffineTile tile = original;
  tile.spec.in = kInDType;
  tile.spec.out = kOutDType;
  tile.spec.rounding = Rounding::half_even;
  tile.operands[kIn].varies = true;
  if constexpr (!kParametersVary) {
    QOPS_UNROLL
    for (int slot = kFirstParameter; slot < kSlots; ++slot) tile.operands[slot].varies = false;
  }
  for_each_step(original, Formula(tile));
}

template <class Formula, DType kInDType, DType kOutDType>
bool try_specialized(const AffineTile& tile) {
  const AffineSpec& spec = tile.spec;
  if (spec.in != kInDType || spec.out != kOutDType || spec.rounding != Rounding::half_even ||
      !tile.operands[kIn].varies) {
    return false;
  }
  if (has_parameter_with(tile, &TileOperand::varies)) {
    run_specialized<Formula, kInDType, kOutDType, true>(tile);
  } else {
    run_specialized<Formula, kInDType, kOutDType, false>(tile);
  }
  return true;
}

template <class Formula>
void run_float_quantize(const AffineTile& tile) {
  if (try_specialized<Formula, DType::float32, DType::int8>(tile)) return;
  if (try_specialized<Formula, DType::float32, DType::uint8>(tile)) return;
  run_formula<Formula>(tile);
}

inline void run_float_dequantize(const AffineTile& tile) {
  using Formula = Dequantize<float>;
  if (try_specialized<Formula, DType::int8, DType::float32>(tile)) return;
  if (try_specialized<Formula, DType::uint8, DType::float32>(tile)) return;
  run_formula<Formula>(tile);
}

inline void run_float_requantize(const AffineTile& tile) {
  using Formula = Requantize<float>;
  if (try_specialized<Formula, DType::int32, DType::int8>(tile)) return;
  if (try_specialized<Formula, DType::int32, DType::uint8>(tile)) return;
  run_requantize<Formula>(tile);
}

inline void run_float_add(const AffineTile& tile) {
  const bool any_varies = tile.operands[kIn].varies || tile.operands[kOther].varies;
  if (get_size(tile.spec.in) > 1 || !tile.spec.bounded || !any_varies) return run_formula<Add<float>>(tile);
  if (tile.spec.in == DType::int8) return run_byte_add<int8_t>(tile);
  run_byte_add<uint8_t>(tile);
}

constexpr AffineKernels kAffineKernels{
    .quantize = {run_float_quantize<Quantize<float>>, run_formula<Quantize<double>>},
    .dequantize = {run_float_dequantize, run_formula<Dequantize<double>>},
    .requantize = {run_float_requantize, run_requantize<Requantize<double>>},
    .add = {run_float_add, run_formula<Add<double>>},
    .rescale = {run_requantize<Rescale<Rounding::half_even>>, run_requantize<Rescale<Rounding::half_up>>,
                run_requantize<Rescale<Rounding::half_away>>, run_requantize<Rescale<Rounding::twice>>},
    .onnx_quantize = {run_float_quantize<OnnxQuantize<float>>, run_formula<OnnxQuantize<double>>},
    .tvm_requantize = {run_requantize<TvmRequantize<float>>, run_requantize<TvmRequantize<double>>},
    .xnnpack_add = run_xnnpack_add,
    .litert_add = run_formula<LitertAdd>,
    .add_bias = run_add_bias,
    .scale_accumulators = {run_scale_accumulators, run_formula<ScaleAccumulators<double>>},
    .lookup_table = run_lookup_table,
    .gather = gather,
    .find_range = find_range,
    .convert_parameters = convert_parameters,
};

}  // namespace
}  // namespace qops
