// The affine operators: each checks its arguments, converts its parameters, and runs one kernel.
#include "cpu/affine_call.h"
#include "cpu/integer_flow.h"
#include "cpu/runtime_flows.h"

namespace qops {
namespace {

Tensor quantize(const Call& call) {
  const Tensor& x = call.first().check_tensor(kFloatDtypes);
  const ScalarType dtype = call["dtype"].check_dtype(kIntegerDtypes);
  const ScalarType working = get_working_type(x, dtype);
  const AffineCall affine(call, x, dtype, working);
  constexpr std::string_view kModeNames[] = {"onnx"};
  const bool uses_division = call["compute"].has_value();
  if (uses_division) call["compute"].check_choice(kModeNames);
  const ParameterArray scale = uses_division
                                   ? affine.read_divisor("scale", working).convert(to_kernel_dtype(working))
                                   : affine.read_reciprocal("scale");
  const ParameterArray zero = affine.read_out_zero_point("zero_point");
  const AffineKernels& kernels = *get_current_isa().affine;
  return affine.run_kernel(uses_division ? kernels.onnx_quantize : kernels.quantize,
                           make_loop_operands({{kOutScale, scale}, {kOutZero, zero}}));
}

Tensor dequantize(const Call& call) {
  const Tensor& x = call.first().check_tensor(kIntegerDtypes);
  const ScalarType dtype = call["dtype"].check_dtype(kFloatDtypes);
  const AffineCall affine(call, x, dtype, get_working_type(x, dtype));
  const ParameterArray scale = affine.read_factor("scale");
  const ParameterArray zero = affine.read_in_zero_point("zero_point");
  return affine.run_kernel(get_current_isa().affine->dequantize,
                           make_loop_operands({{kInScale, scale}, {kInZero, zero}}));
}

template <ScalarType... kDtypes>
Tensor add(const Call& call) {
  const Tensor& a = call.first().check_tensor({kDtypes...});
  const Tensor& b = call["b"].check_tensor(a.scalar_type());
  if (const Argument compute = call["compute"]; compute.has_value()) {
    constexpr std::string_view kModeNames[] = {"xnnpack", "litert"};
    const bool is_xnnpack = compute.check_choice(kModeNames) == 0;
    RuntimeAddCall runtime_add(call, a, b);
    return is_xnnpack ? runtime_add.run_xnnpack() : runtime_add.run_litert();
  }
  AffineCall affine(call, a, a.scalar_type(), get_working_type(a, a.scalar_type()), &b);
  const ParameterArray a_scale = affine.read_factor("a_scale");
  const ParameterArray a_zero = affine.read_in_zero_point("a_zero_point");
  const ParameterArray b_scale = affine.read_factor("b_scale");
  const ParameterArray b_zero = affine.read_in_zero_point("b_zero_point");
  const ParameterArray out_scale = affine.read_reciprocal("out_scale");
  const ParameterArray out_zero = affine.read_out_zero_point("out_zero_point");
  affine.set_bounded(a_scale.get_range().max + b_scale.get_range().max, out_scale.get_range().max, out_zero);
  return affine.run_kernel(get_current_isa().affine->add, make_loop_operands({{kInScale, a_scale},
                                                                              {kInZero, a_zero},
                                                                              {kOtherScale, b_scale},
                                                                              {kOtherZero, b_zero},
                                                                              {kOutScale, out_scale},
                                                                              {kOutZero, out_zero}}));
}

Tensor requantize(const Call& call) {
  const Tensor& x = call.first().check_tensor(kIntegerDtypes);
  const ScalarType dtype = call["dtype"].check_dtype(kIntegerDtypes);
  const Rounding rounding = Rounding(call["rounding"].check_choice(kRoundingNames));
  const Compute compute =
      check_compute(call["compute"], rounding, get_working_type(x, dtype), Compute::tvm_float64);
  const ScalarType working =
      compute == Compute::float32 || compute == Compute::tvm_float32 ? at::kFloat : at::kDouble;
  AffineCall affine(call, x, dtype, working);
  affine.spec.rounding = rounding;
  if (compute >= Compute::tvm_float32) return run_tvm_requantize(affine, to_kernel_dtype(working));
  if (compute == Compute::int64) {
    const ParameterArray in_scale = affine.read_scale("in_scale", at::kFloat);
    const ParameterArray out_scale = affine.read_divisor("out_scale", at::kFloat);
    return run_integer_flow(affine, in_scale, out_scale, [](double in, double out) {
      return to_fixed_point(double(float(in)) / float(out));
    });
  }
  const ParameterArray in_scale = affine.read_factor("in_scale");
  const ParameterArray in_zero = affine.read_in_zero_point("in_zero_point");
  const ParameterArray out_scale = affine.read_reciprocal("out_scale");
  const ParameterArray out_zero = affine.read_out_zero_point("out_zero_point");
  affine.set_bounded(in_scale.get_range().max, out_scale.get_range().max, out_zero);
  return affine.run_kernel(
      get_current_isa().affine->requantize,
      make_loop_operands(
          {{kInScale, in_scale}, {kInZero, in_zero}, {kOutScale, out_scale}, {kOutZero, out_zero}}));
}

Tensor rescale(const Call& call) {
  const Tensor& x = call.first().check_tensor(kIntegerDtypes);
  AffineCall affine(call, x, call["dtype"].check_dtype(kIntegerDtypes), at::kDouble);
  affine.spec.rounding = Rounding(call["rounding"].check_choice(kRoundingNames));
  const ParameterArray multiplier = affine.read_integers("multiplier", at::kInt, {0, INT32_MAX});
  const ParameterArray shift = affine.read_integers("shift", at::kChar, {0, kMaxShift});
  return run_integer_flow(affine, multiplier, shift,
                          [](double m, double s) { return FixedPoint{int32_t(m), int(s)}; });
}

std::pair<Tensor, Tensor> quantize_multiplier(const Call& call) {
  const FloatMode mode(FloatMode::ieee);
  const Tensor& argument = call.first().check_tensor({at::kFloat, at::kDouble});
  Tensor multiplier = allocate_result_like(argument, at::kInt);
  Tensor shift = allocate_result_like(argument, at::kChar);
  if (argument.is_meta()) return {multiplier, shift};
  // In the results' layout, so that one index serves all three.
  const Tensor scale = argument.is_non_overlapping_and_dense() ? argument : argument.clone();
  const ScalarType dtype = scale.scalar_type();
  const auto convert = [&](const auto* scales) {
    int32_t* multipliers = multiplier.mutable_data_ptr<int32_t>();
    int8_t* shifts = shift.mutable_data_ptr<int8_t>();
    for (int64_t i = 0, count = scale.numel(); i < count; ++i) {
      if (!(scales[i] >= 0 && std::isfinite(scales[i])))
        expect_scale(call.first(), ParameterArray(scales[i]), dtype);
      const FixedPoint fixed = to_fixed_point(scales[i]);
      multipliers[i] = fixed.multiplier;
      shifts[i] = fixed.shift;
    }
  };
  if (dtype == at::kFloat) convert(scale.const_data_ptr<float>());
  if (dtype == at::kDouble) convert(scale.const_data_ptr<double>());
  return {multiplier, shift};
}

Tensor lookup_table(const Call& call) {
  const Tensor& x = call.first().check_tensor(kByteDtypes);
  const Tensor& table = call["table"].check_tensor(kByteDtypes);
  call["table"].expect(call["table"].has_sizes({256}), "have shape [256], got ", table.sym_sizes());
  // The kernel indexes by the byte as uint8.
  uint8_t entries[256];
  if (!table.is_meta()) {
    const Tensor contiguous = table.contiguous();
    const uint8_t* const first = get_bytes(contiguous);
    std::rotate_copy(first, first - get_limits(x.scalar_type()).first, first + 256, entries);
  }
  const AffineCall affine(call, x, table.scalar_type(), at::kFloat);
  return affine.run_kernel(
      [&](const AffineTile& tile) { get_current_isa().affine->lookup_table(tile, entries); }, {},
      FloatMode::ieee);
}

}  // namespace

TORCH_LIBRARY(torch_qops, library) {
  const std::string range = kQuantRangeKeywords;
  const std::string compute = ", str? compute=None";
  const std::pair<const char*, BoxedKernel> adds[] = {
      {"quantized_add_per_tensor", boxed<add<at::kChar, at::kByte, at::kShort, at::kInt>>},
      {"quantized_add_per_tensor_int8", boxed<add<at::kChar>>},
      {"quantized_add_per_tensor_uint8", boxed<add<at::kByte>>}};
  for (const auto& [name, kernel] : adds) {
    define_overloads(
        library,
        {.name = name,
         .arguments =
             "Tensor a, SCALE a_scale, ZERO a_zero_point, Tensor b, SCALE b_scale, ZERO b_zero_point, "
             "SCALE out_scale, ZERO out_zero_point",
         .keywords = compute + range,
         .has_axis = false},
        kernel);
  }
  define_overloads(library,
                   {.name = "requantize",
                    .arguments = "Tensor x, SCALE in_scale, ZERO in_zero_point, SCALE out_scale, ZERO "
                                 "out_zero_point, ScalarType dtype",
                    .keywords = compute + ", str rounding='half_even'" + range},
                   boxed<requantize>);
  define_overloads(library,
                   {.name = "quantize",
                    .arguments = "Tensor x, SCALE scale, ZERO zero_point, ScalarType dtype",
                    .keywords = compute + range},
                   boxed<quantize>);
  define_overloads(
      library,
      {.name = "dequantize", .arguments = "Tensor x, SCALE scale, ZERO zero_point, ScalarType dtype=float"},
      boxed<dequantize>, Results::floating);
  define(library, "lookup_table(Tensor x, Tensor table) -> Tensor", boxed<lookup_table>, Results::integer);
  define(library, "quantize_multiplier(Tensor scale) -> (Tensor multiplier, Tensor shift)",
         boxed<quantize_multiplier>, Results::integer);
  define(library,
         "rescale(Tensor x, Tensor multiplier, Tensor shift, SymInt in_zero_point, SymInt out_zero_point, "
         "ScalarType dtype, *, int? axis=None, str rounding='half_up'" +
             range + ") -> Tensor",
         boxed<rescale>, Results::integer);
}

}  // namespace qops
